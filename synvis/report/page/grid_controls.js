// The grid's kind selector, filters, trusted examples and confirmation dialog.

const GRID_TRUSTED_IMAGE_COUNT = 8;

function createGridKindSelector(source, getQuery) {
  const createOption = (text, count, isSelected, changes) =>
    createElement("button", { ariaPressed: isSelected, onclick: () => urlState.updateParams(changes) }, text, count !== null && createElement("small", {}, formatNumber(count)));
  return createReactiveView(async () => {
    const { kind, tag, issue } = getQuery(), { kinds, issues } = await source.getCounts(tag);
    const kindOptions = Object.entries(GRID_KINDS).filter(([name]) => kinds[name] > 0 || name === kind || (name === "tag" && data.images > 0))
      .map(([name, { title }]) => createOption(title, name === "tag" && tag === null ? null : kinds[name], name === kind, { grid: name, issue: null }));
    const issueOptions = Object.entries(issues).filter(([name, count]) => count > 0 || name === issue)
      .map(([name, count]) => createOption(formatIssueName(name), count, name === issue, { issue: name }));
    return [createElement("div", { className: "grid-options kinds" }, kindOptions),
      kind === "quality" && createElement("div", { className: "grid-options issues" }, createOption("any issue", null, issue === null, { issue: null }), issueOptions)];
  }, ["grid", "tag", "issue"]);
}

// Returns the filter's `node`, with `chooseTag` and `openNextTag` for their keys.
function createGridTagFilter(source, getQuery) {
  const visitedKeys = new Set();

  async function chooseTag() {
    const tag = await promptForTag("Show only the tag:");
    if (tag !== null) urlState.updateParams({ tag });
  }

  // A tag that was left unfinished is offered again only after the others.
  async function openNextTag() {
    const query = getQuery(), getKey = (tag) => JSON.stringify([query.kind, tag]);
    if (!isEditable || !GRID_KINDS[query.kind].isRanked) return;
    const tags = (await source.getRankedTags(query)).filter((tag) => tag !== query.tag);
    if (!tags.length) return showNotification(false, "No other tag has such items.");
    visitedKeys.add(getKey(query.tag));
    if (tags.every((tag) => visitedKeys.has(getKey(tag)))) visitedKeys.clear();
    urlState.updateParams({ tag: tags.find((tag) => !visitedKeys.has(getKey(tag))) });
  }

  const node = createReactiveView(async () => {
    const { kind, tag } = getQuery(), { layout, isRanked } = GRID_KINDS[kind];
    const gallery = tag !== null && layout === "image" && (await createGallery(tag, GRID_TRUSTED_IMAGE_COUNT, true)).node;
    return createElement("div", { className: "grid-filter" },
      knownTags.size > 0 && createGridButton("F", tag === null ? "Filter by tag…" : ["Tag: ", createElement("b", {}, getDisplayName(tag))], chooseTag),
      tag !== null && createLinkButton("Show every tag", () => urlState.updateParams({ tag: null })),
      isEditable && isRanked && createGridButton("J", "Next tag, by count", openNextTag),
      gallery && gallery.hasChildNodes() && createElement("div", { className: "grid-trusted" }, createElement("small", {}, "Best fitting"), gallery));
  }, ["grid", "tag"]);
  return { node, chooseTag, openNextTag };
}

const createGridButton = (key, caption, onclick) =>
  createElement("button", { className: "grid-button", onclick }, createElement("span", {}, caption), createElement("kbd", {}, key));

// Resolves to whether the user confirms `question` in a modal dialog.
function confirmGridBatch(question) {
  const { promise, resolve } = Promise.withResolvers();
  const finish = (isConfirmed) => { dialog.close(); dialog.remove(); resolve(isConfirmed); };
  const createButton = (text, isConfirmed) =>
    createElement("button", { type: "button", className: isConfirmed ? "tool primary" : "tool", autofocus: isConfirmed, onclick: ignoreRepeatedClicks(() => finish(isConfirmed)) }, text);
  const dialog = createElement("dialog", { id: "prompt", role: "alertdialog", ariaLabel: question, onclose: () => finish(false) },
    createElement("form", {}, createElement("label", {}, question),
      createElement("div", { className: "buttons" }, createButton("Cancel", false), createButton("Save", true))));
  document.body.appendChild(dialog).showModal();
  return promise;
}
