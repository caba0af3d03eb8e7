// Lists of suggested merges, likely noise and duplicates. The review queues use the same items.

async function renderTagSummary(tag, maxCount) {
  const [[, members], images] = await Promise.all([knownTags.has(tag) ? dataSource.getSynset(tag) : [tag, []], createGallery(tag, maxCount, true)]);
  const others = members.map(([member]) => getDisplayName(member)).filter((member) => member !== getDisplayName(tag));
  const memberSummary = others.length > 0 && `with ${others.slice(0, 5).join(", ")}${others.length > 5 ? ` and ${formatNumber(others.length - 5)} more` : ""}`;
  return createElement("div", {}, createElement("h3", {}, createTagLink(tag), " ", images.countLabel), createElement("p", {}, memberSummary), images.node);
}

async function renderTagPair([tag, other, probability, reason], maxCount) {
  return [
    createElement("div", { className: "sides" }, await Promise.all([renderTagSummary(tag, maxCount), renderTagSummary(other, maxCount)])),
    createElement("p", { className: "why" }, joinParts(reason, probability !== null && `${Math.round(100 * probability)}% likely`)),
  ];
}

async function renderImagePair([duplicate, original, conflict, leak, exact]) {
  async function renderImage(image, role) {
    const [uri, split, tagRows] = await dataSource.getImage(image);
    const tags = tagRows.map(([, status, , tag]) => createElement(status === "drop" ? "s" : "span", { className: "chip" }, getDisplayName(tag)));
    return createElement("div", {}, createTile(image), createElement("div", {}, tags),
      createElement("p", { className: "path", title: uri }, joinParts(role, split, uri.split("/").at(-1))));
  }
  return [
    createElement("div", { className: "sides copies" }, await Promise.all([renderImage(original, "kept"), renderImage(duplicate, "copy")])),
    createElement("p", {}, conflict && createElement("b", { className: "flag" }, "label conflict"),
      leak && createElement("b", { className: "flag" }, "leak across splits"), exact ? "exact copy" : "near copy"),
  ];
}

const createGridLink = (kind) => createLinkButton(isEditable ? "Decide in bulk" : "Open as a grid", () => openGrid(kind, { tag: urlState.getParam("tag") }));

// A list of the queue `kind`, under a note about the `tag` filter.
function createFilteredList(kind, pageSize, renderItem, className) {
  const filterNote = createReactiveView(() => urlState.getParam("tag") !== null && createElement("p", {},
    createElement("b", {}, `Only ${getDisplayName(urlState.getParam("tag"))} is shown. `, createLinkButton("Show every tag", () => urlState.updateParams({ tag: null })))), ["tag"]);
  return createElement("div", {}, filterNote, createCatalogList(() => [kind, urlState.getParam("tag")], ["tag"], pageSize, renderItem, className));
}

function drawSuggestions() {
  const renderCard = async (pair) => createElement("div", { className: "card" }, await renderTagPair(pair, 3));
  appendSection("suggestions", "Suggestions", ["Tags that may mean the same, and were not merged. The likeliest come first. ", createGridLink("merges")],
    createFilteredList("merges", 9, renderCard, "cards"));
}

function drawNoise() {
  const note = createReactiveView(async () => {
    const { noise, rows, noisyImages } = await dataSource.getCounts();
    return [
      `${formatNumber(noise)} of ${formatCount(rows, "row")}, on ${formatCount(noisyImages, "image")}; a row is an image with one of its tags. By default, exports leave these rows out of all splits but validation and test. The least fitting come first. `,
      createGridLink("noise"),
    ];
  });
  const renderFigure = ([image, score, status, , tag, suggested]) => createElement("figure", {}, createTile(image, score, status),
    createElement("figcaption", {}, createElement("s", { title: tag }, getDisplayName(tag)),
      suggested && createElement("span", { title: suggested }, `→ ${getDisplayName(suggested)}`)));
  appendSection("noise", "Noise", note, createFilteredList("noise", 48, renderFigure, "wall"));
}

function drawDuplicates() {
  const note = createReactiveView(async () => {
    const { duplicates, conflicts, leaks } = await dataSource.getCounts();
    if (!duplicates) return "None: no image is a copy of another.";
    return [`${formatCount(duplicates, "image is a copy", "images are copies")} of another. By default, exports keep validation and test images and leave out their copies in other splits; --dedupe keeps one image of each other group. `
      + `Of those, ${formatCount(conflicts, "shares", "share")} no label with the original, and ${formatCount(leaks, "lies", "lie")} in another split. `,
      createGridLink("duplicates")];
  });
  const renderCard = async (pair) => createElement("div", { className: "card" }, await renderImagePair(pair));
  appendSection("duplicates", "Duplicates", note, createCatalogList(() => ["duplicates"], [], 8, renderCard, "cards narrow"));
}
