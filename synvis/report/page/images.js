// Thumbnails, tiles and galleries.

const STATUS_CAPTIONS = { noise: "noise", keep: "kept", drop: "dropped", retag: "retagged", add: "added" };
const isRejected = (status) => status === "noise" || status === "drop";

const createPlaceholder = () => createElement("i", { className: "blank" });
const createThumbnail = (src) => src && data.imagesWithoutFiles !== data.images ? createElement("img", {
  loading: isEditable ? "lazy" : "eager", src, alt: "", draggable: false, onerror: (event) => event.target.replaceWith(createPlaceholder()),
}) : createPlaceholder();

// `tag`, or else `score`, identifies the row of `image` that the viewer's answer keys refer to.
function createTile(image, score = null, status = "fits", tag = null) {
  const caption = STATUS_CAPTIONS[status] ?? score?.toFixed(2);
  const tile = createElement("button", {
    className: `tile ${status}`, ariaLabel: joinParts("Enlarge the image", caption), viewerItem: { image, tag, score },
    onclick: () => openViewer(image, createTileSequence(tile)),
  }, createThumbnail(dataSource.getThumbnailUrl(image)), caption && createElement("small", {}, caption));
  return tile;
}

// Returns the viewer's sequence of `tile` and its siblings. It is a copy, so an answer that re-renders the tiles shifts no index.
function createTileSequence(tile) {
  const parent = tile.parentElement, isOnlyTile = parent.querySelectorAll(".tile").length === 1;
  const tiles = [...(tile.closest(".gallery, .asked") ?? (isOnlyTile ? parent.parentElement : parent)).querySelectorAll(".tile")];
  return { getLength: () => tiles.length, getItem: async (index) => tiles[index].viewerItem, index: tiles.indexOf(tile) };
}

// Returns {node, countLabel}: up to `maxCount` images of the label `name`, and its image count.
async function createGallery(name, maxCount, acceptedOnly = false) {
  const [rowCount, noiseCount, tagRows] = await dataSource.getGallery(name, acceptedOnly ? 2 * maxCount : maxCount);
  const visibleRows = tagRows.filter(([, , status]) => !(acceptedOnly && isRejected(status))).slice(0, maxCount);
  visibleRows.sort((a, b) => isRejected(a[2]) - isRejected(b[2]));
  const node = createElement("div", { className: "gallery" }, visibleRows.map((tagRow) => createTile(...tagRow, name)));
  if (!acceptedOnly && tagRows.length === maxCount && rowCount > maxCount && (isEditable || (await dataSource.getGallery(name, maxCount + 1))[2].length > maxCount)) {
    const onclick = async () => node.replaceWith((await createGallery(name, Math.min(4 * maxCount, 9000))).node);
    node.append(createElement("button", { className: "link", title: `More images of ${getDisplayName(name)}`, onclick }, "more"));
  }
  const noiseLink = noiseCount > 0 && [", ", createLinkButton(`${formatNumber(noiseCount)} likely noise`, () => urlState.updateParams({ tag: name, at: "noise" }))];
  return { node, countLabel: createElement("small", {}, rowCount > 0 && [formatCount(rowCount, "image"), noiseLink]) };
}
