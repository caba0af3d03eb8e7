// The grid's data source: the review server, or the first items of each kind, embedded in this file.
// A query is {kind, tag, issue}, and grid_base.py describes the header and the items.

function createServerGridSource() {
  return {
    getHeader: (query, previous) => getJson("grid", { ...query, previous }),
    getItems: (query, start, count) => getJson("grid/items", { ...query, start, count }),
    getCounts: (tag) => getJson("grid/counts", { tag }),
    getRankedTags: ({ kind, issue }) => getJson("grid/tags", { kind, issue }),
  };
}

function createEmbeddedGridSource({ counts, pages }) {
  function findItems({ kind, tag = null, issue = null }) {
    if (kind === "noise") {
      const { total, items } = dataSource.getItems(kind, 0, Infinity, tag);
      return { total, items: items.map(([image, score, status, , rowTag, suggested]) => ({ images: [image], tags: [rowTag], score, status, suggested })) };
    }
    if (kind === "tag") {
      const [total, , tagRows] = dataSource.getGallery(tag, Infinity);
      return { total, items: tagRows.map(([image, score, status]) => ({ images: [image], tags: [tag], score, status })).sort((a, b) => a.score - b.score) };
    }
    const page = pages[kind], isTagPair = GRID_KINDS[kind].layout === "tag-pair";
    const tags = new Set(isTagPair && knownTags.has(tag) ? dataSource.getSynset(tag)[1].map(([member]) => member) : [tag]);
    const items = page.items.filter((item) => (issue === null || item.issues.includes(issue))
      && (tag === null || [...item.tags, ...item.copyTags ?? []].some((itemTag) => tags.has(itemTag))));
    const total = tag !== null ? items.length : issue !== null ? counts.issues[issue] : page.total;
    return { total, items, isTruncated: page.items.length < page.total };
  }

  return {
    getHeader(query) {
      const { total, items, isTruncated } = findItems(query);
      return { total: items.length, isTruncated: isTruncated || items.length < total, answers: {}, protected: "" };
    },
    getItems: (query, start, count) => ({ items: findItems(query).items.slice(start, start + count) }),
    getCounts(tag) {
      const countEach = (names, createQuery) => Object.fromEntries(Object.keys(names).map((name) => [name, findItems(createQuery(name)).total]));
      return { kinds: countEach(counts.kinds, (kind) => ({ kind, tag })), issues: countEach(counts.issues, (issue) => ({ kind: "quality", tag, issue })) };
    },
  };
}
