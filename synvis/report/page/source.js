// The data source for catalog.py's responses: the review server, or JSON embedded in this file.

const data = JSON.parse(document.getElementById("data").textContent);
const isEditable = "decisionsFile" in data;

class RequestError extends Error {}

const buildUrl = (route, query = {}) => `${route}?${new URLSearchParams(Object.entries(query).filter(([, value]) => value != null))}`;

// Rejects with a RequestError, whose `status` is the HTTP status if there was a response.
async function fetchJson(url, options) {
  const response = await fetch(url, options).catch(() => { throw new RequestError("The review has stopped. Run synvis review again."); });
  if (response.ok) return response.json();
  const body = await response.json().catch(() => ({ error: `The server responded with status ${response.status}.` }));
  throw Object.assign(new RequestError(body.error), { status: response.status });
}

const getJson = (route, query) => fetchJson(buildUrl(route, query));
const postJson = (route, body) => fetchJson(route, { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) });

function createServerSource() {
  return {
    tags: data.tags,
    getCounts: () => getJson("counts"),
    getSynset: (tag) => getJson("synset", { tag }),
    getRelatedSynsets: (tag) => getJson("related", { tag }),
    getGallery: (name, maxCount) => getJson("gallery", { name, most: maxCount }),
    getItems: (kind, start, count, tag) => getJson("items", { kind, start, count, tag }),
    getImage: (image) => getJson("image", { image }),
    getThumbnailUrl: (image, large) => buildUrl("picture", { image, large }),
    getCoverUrl: (name) => data.images > 0 && buildUrl("picture", { name }),
  };
}

function createEmbeddedSource({ counts, synsets, lists, galleries, prefix, images }) {
  const synsetByTag = new Map(synsets.flatMap((synset) => synset[1].map(([tag]) => [tag, synset])));
  const galleryByName = new Map(galleries.map(([name, ...entry]) => [name, entry]));
  const recordByImage = new Map(images.map(([image, ...record]) => [image, record]));
  const getThumbnailUrl = (image) => recordByImage.get(image)?.[4];
  const tagFilters = {
    noise: (items, tag) => items.filter((tagRow) => tagRow[4] === tag),
    merges: (items, tag) => items.flatMap(([a, b, ...rest]) =>
      [[a, b, ...rest], [b, a, ...rest]].filter(([memberTag]) => synsetByTag.get(memberTag) === synsetByTag.get(tag))),
  };
  return {
    tags: [...synsetByTag.keys()],
    getCounts: () => counts,
    getSynset: (tag) => synsetByTag.get(tag),
    getRelatedSynsets: (tag) => synsetByTag.get(tag).slice(2),
    getGallery(name, maxCount) {
      const [rowCount, noiseCount, tagRows] = galleryByName.get(name) ?? [0, 0, []];
      return [rowCount, noiseCount, tagRows.slice(0, maxCount).filter(([image]) => recordByImage.has(image))];
    },
    getItems(kind, start, count, tag) {
      const embeddedItems = tag == null ? lists[kind].items : tagFilters[kind](lists[kind].items, tag);
      const total = tag == null ? lists[kind].total : kind === "noise" ? galleryByName.get(tag)?.[1] ?? 0 : embeddedItems.length;
      return { total, availableCount: embeddedItems.length, items: embeddedItems.slice(start, start + count) };
    },
    getImage(image) {
      const [path, split, tagRows, issues] = recordByImage.get(image) ?? [];
      return tagRows ? [prefix + path, split, tagRows, issues] : ["This file had no room for the image. synvis review shows it.", null, []];
    },
    getThumbnailUrl,
    getCoverUrl: (name) => getThumbnailUrl(galleryByName.get(name)?.[2][0]?.[0]),
  };
}

const dataSource = isEditable ? createServerSource() : createEmbeddedSource(data.answers);
const knownTags = new Set(dataSource.tags);
const indexByLabel = new Map((data.map?.label ?? []).map((label, index) => [label, index]));
const wordByLabel = new Map(data.words);
const getDisplayName = (label) => data.map?.name?.[indexByLabel.get(label)] ?? wordByLabel.get(label) ?? label;
