// The sortable table of tags. A row is [tag, synset, images, flagged, fraction, visualness, parent], as in tag_table.py.

const TAG_PAGE_SIZE = 20;
const TAG_COLUMN_TITLES = { tag: "Tag", synset: "Synset", images: "Images", flagged: "Flagged", fraction: "Flagged %", visualness: "Visualness", parent: "Parent" };
const isTextColumn = (column) => ["tag", "synset", "parent"].includes(column);

// The offline rows are derived from the embedded synsets and galleries, so that they add nothing to the file's size.
function listEmbeddedTagRows() {
  const rowByTag = new Map();
  for (const [name, members, parents] of data.answers.synsets) {
    for (const [tag, , , , , visualness] of members) rowByTag.set(tag, [tag, name, 0, 0, null, visualness, parents[0]?.[1] ?? null]);
  }
  for (const [tag, imageCount, flaggedCount] of data.answers.galleries.filter(([, imageCount]) => imageCount > 0)) {
    rowByTag.set(tag, (rowByTag.get(tag) ?? [tag, ...Array(6).fill(null)]).toSpliced(2, 3, imageCount, flaggedCount, flaggedCount / imageCount));
  }
  return [...rowByTag.values()].sort(([a], [b]) => (a > b) - (a < b));
}

function createTagSource() {
  if (isEditable) return (sort, descending, start) => getJson("tags", { sort, descending: descending ? 1 : null, start, count: TAG_PAGE_SIZE });
  const rows = listEmbeddedTagRows(), rowsByOrder = new Map();
  function sortRows(column, isDescending) {
    const index = Object.keys(TAG_COLUMN_TITLES).indexOf(column), sign = isDescending ? -1 : 1;
    const entries = rows.map((row) => [isTextColumn(column) ? row[index]?.toLowerCase() ?? null : row[index], row]);
    return entries.sort(([a], [b]) => (a === null) - (b === null) || sign * ((a > b) - (a < b))).map(([, row]) => row);
  }
  return (column, isDescending, start) => {
    const key = `${column} ${isDescending}`;
    if (!rowsByOrder.has(key)) rowsByOrder.set(key, sortRows(column, isDescending));
    return createArrayPager(rowsByOrder.get(key))(start, TAG_PAGE_SIZE);
  };
}

// The URL parameter `tag_order` is a column, with a leading minus if descending; `tag_page` counts from 1.
function getTagOrder() {
  const [, minus, column] = (urlState.getParam("tag_order") ?? "").match(/^(-?)(.*)/);
  return Object.hasOwn(TAG_COLUMN_TITLES, column) ? [column, minus === "-"] : ["images", true];
}

function renderTagRow([tag, synset, imageCount, flaggedCount, fraction, visualness, parent]) {
  const createGridAnchor = (kind, text) => createAnchor({ grid: kind, tag }, () => openGrid(kind, { tag }), { className: "link" }, text);
  const cells = [
    imageCount > 0 ? createGridAnchor("tag", getDisplayName(tag)) : getDisplayName(tag),
    synset !== null && createLabelLink(tag, getDisplayName(synset), "synsets"),
    formatNumber(imageCount),
    flaggedCount > 0 ? createGridAnchor("noise", formatNumber(flaggedCount)) : "0",
    fraction !== null && `${(100 * fraction).toFixed(1)}%`, visualness?.toFixed(2), parent !== null && getDisplayName(parent),
  ];
  return createElement("tr", {}, cells.map((cell) => createElement("td", {}, cell)));
}

function drawTagTable() {
  const fetchRows = createTagSource(), body = createElement("tbody");
  const headers = Object.entries(TAG_COLUMN_TITLES).map(([column, title]) => {
    const onclick = () => {
      const [currentColumn, isDescending] = getTagOrder();
      const minus = (column === currentColumn ? isDescending : isTextColumn(column)) ? "" : "-";
      urlState.updateParams({ tag_order: minus + column, tag_page: null }, false);
    };
    return createElement("th", { scope: "col", column }, createElement("button", { onclick }, title));
  });
  let page = 1, pageCount = 1, latestRequestId = 0;
  const createPageButton = (text, step) => createToolButton(text, () => urlState.updateParams({ tag_page: Math.min(Math.max(page + step, 1), pageCount) }, false));
  const pageButtons = [createPageButton("Previous", -1), createPageButton("Next", 1)], range = createElement("small", { role: "status" });

  async function updateRows() {
    const requestId = ++latestRequestId, [column, isDescending] = getTagOrder();
    const requestedPage = /^[1-9]\d{0,6}$/.test(urlState.getParam("tag_page")) ? Number(urlState.getParam("tag_page")) : 1;
    const start = (requestedPage - 1) * TAG_PAGE_SIZE, { items, total } = await fetchRows(column, isDescending, start);
    if (requestId !== latestRequestId) return;
    [page, pageCount] = [requestedPage, Math.max(Math.ceil(total / TAG_PAGE_SIZE), 1)];
    if (page > pageCount) return urlState.updateParams({ tag_page: pageCount }, false);
    body.replaceChildren(...items.map(renderTagRow));
    for (const header of headers) header.ariaSort = header.column === column ? (isDescending ? "descending" : "ascending") : null;
    range.textContent = `${formatNumber(Math.min(start + 1, total))}–${formatNumber(start + items.length)} of ${formatCount(total, "tag")}`;
    pageButtons.forEach((button, index) => Object.assign(button, { hidden: pageCount === 1, ariaDisabled: String(page === [1, pageCount][index]) }));
  }

  // The table and its buttons are not replaced by an update, so they keep the focus.
  const view = createReactiveView(async () => { await updateRows(); return content; }, ["tag_order", "tag_page"]);
  const content = createElement("div", {},
    createElement("div", { className: "scroll" }, createElement("table", {}, createElement("thead", {}, createElement("tr", {}, headers)), body)),
    createElement("div", { className: "pager" }, pageButtons, range));
  appendSection("tags", "Tags", "Select a heading to sort, or a tag to see its images. Flagged rows probably have a wrong tag. "
    + "Visualness, from 0 to 1, is how much a tag says about the picture.", view);
}
