// The larger view of one image, with next, previous and the answer keys. The URL parameter `image` opens it.

const MIN_SWIPE_DISTANCE = 60;

const viewerState = {
  sequence: null, // {getLength(), getItem(index) -> Promise<{image, tag}>, index}
  item: null, // of `sequence`, at `index`
  index: 0,
  opener: null,
  openerSection: null,
  openerHash: null,
  hasHistoryEntry: false, // whether the previous history entry is the same view without the viewer
  isBusy: false,
  renderId: 0,
};
const viewerDialog = document.getElementById("viewer");
const viewerContent = createElement("div", { className: "viewer-content", tabIndex: -1, autofocus: true });
const getViewerImage = () => /^\d+$/.test(urlState.getParam("image")) ? Number(urlState.getParam("image")) : null;

function setViewerImage(image, addToHistory) {
  urlState.updateParams({ image }, addToHistory);
  // The flag in history.state survives a reload and Forward.
  history.replaceState({ ...history.state, isViewerEntry: viewerState.hasHistoryEntry }, "");
}

// Shows `image`, which is at `sequence.index`. Without `sequence`, the viewer has no next, previous or answer keys.
async function openViewer(image, sequence = null) {
  const opener = document.activeElement, item = sequence ? { ...await sequence.getItem(sequence.index), image } : null;
  if (viewerDialog.open) return;
  Object.assign(viewerState, {
    sequence, item, index: sequence?.index ?? 0, opener, openerSection: opener?.closest("section"), openerHash: location.hash, hasHistoryEntry: true,
  });
  setViewerImage(image, true);
}

// Ignores other actions until `runAction` has finished and the viewer shows its result.
async function runViewerAction(runAction) {
  if (viewerState.isBusy) return;
  viewerState.isBusy = true;
  try { await runAction(); } finally { viewerState.isBusy = false; }
}

// Moves to `index` of `sequence`, if it is in range and the viewer still shows `sequence`.
async function moveViewer(sequence, index) {
  const item = sequence && index >= 0 && index < sequence.getLength() && await sequence.getItem(index);
  if (!item || !viewerDialog.open || viewerState.sequence !== sequence) return;
  const isSameImage = item.image === getViewerImage();
  Object.assign(viewerState, { item, index });
  setViewerImage(item.image, false);
  await (isSameImage ? renderViewer() : viewerContent.renderPromise);
}

const stepViewer = (offset) => runViewerAction(() => moveViewer(viewerState.sequence, viewerState.index + offset));

// Saves the decisions from `getDecisions` and moves `offset` items on. Undo returns to the answered item.
const saveViewerDecisions = (getDecisions, offset = 0) => runViewerAction(async () => {
  const { sequence, index } = viewerState, decisions = await getDecisions();
  const isSaved = decisions && await saveDecisions(decisions, { onUndo: () => { moveViewer(sequence, index); } });
  if (isSaved && offset) await moveViewer(sequence, index + offset);
});

const createViewerButton = (text, getDecisions) => createToolButton(text, ignoreRepeatedClicks(() => saveViewerDecisions(getDecisions)));

function renderImageTag(uri, tagRow) {
  const [score, status, inputTag, tag, suggested] = tagRow;
  return createElement("li", { className: status },
    createElement("span", {}, createTagLink(tag), " ", createElement("small", {}, joinParts(
      score !== null && (tag === inputTag ? score.toFixed(2) : `was ${inputTag}`), STATUS_CAPTIONS[status],
      status === "noise" && suggested && `perhaps ${getDisplayName(suggested)}`))),
    isEditable && score !== null && [createViewerButton("Keep", () => [buildKeepDecision(uri, tagRow)]),
      createViewerButton("Drop", () => [buildDropDecision(uri, tagRow)]), createViewerButton("Retag…", () => promptForRetag(uri, tagRow))]);
}

async function promptForAddedTag(uri, tagRows) {
  const tag = await promptForTag("The tag to add:", { allowNew: true });
  if (!tag) return null;
  // Input tags must stay unique, so a row that was retagged from `tag` gets it back, and its current tag is added.
  const retaggedRow = tagRows.find(([, status, inputTag, currentTag]) => inputTag === tag && currentTag !== tag && status !== "drop");
  return retaggedRow ? [buildTagDecision(uri, retaggedRow, tag), ["add", retaggedRow[3], "", uri]] : [["add", tag, "", uri]];
}

// Returns {question, options} about the row that a sequence's item identifies, or null if it identifies none.
function buildItemQuestion(uri, tagRows, { tag = null, score = null }) {
  const matchingRows = tagRows.filter((tagRow) => tag === null ? score !== null && tagRow[0] === score : tagRow[2] === tag || tagRow[3] === tag);
  const tagRow = matchingRows.find(([rowScore]) => rowScore === score) ?? matchingRows.find(([, , inputTag]) => inputTag === tag) ?? matchingRows[0];
  if (tagRow) return isScored(tagRow) ? buildRowQuestion(uri, tagRow) : null;
  return tag === null ? null : { // a label suggestion, which has no row yet
    question: ["Add ", createElement("q", {}, getDisplayName(tag)), " to this image?"],
    options: [["y", "Yes, add it", () => [["add", tag, "", uri]]], ["n", "No", () => [["drop", tag, "", uri]]]],
  };
}

async function renderViewerContent(image) {
  const { sequence, item, index } = viewerState, [uri, split, tagRows, issues] = await dataSource.getImage(image);
  const { question, options } = isEditable && item && buildItemQuestion(uri, tagRows, item) || {};
  const currentPreview = viewerContent.querySelector(".viewer-image");
  const createStepButton = (text, offset, title) => Object.assign(createToolButton(text, () => stepViewer(offset), title),
    { disabled: index + offset < 0 || index + offset >= sequence.getLength() });
  return [
    createElement("div", { className: "viewer-toolbar" },
      sequence?.getLength() > 1 && [createStepButton("‹", -1, "Previous image (←)"), createStepButton("›", 1, "Next image (→)"),
        createElement("small", { className: "position" }, `${formatNumber(index + 1)} of ${formatNumber(sequence.getLength())}`)],
      createToolButton("Close", () => viewerDialog.close())),
    // Reusing the element avoids loading the image again after each answer about it.
    currentPreview?.image === image ? currentPreview
      : createElement("div", { className: "viewer-image", image }, createThumbnail(dataSource.getThumbnailUrl(image, true))),
    question && [createElement("h3", {}, question), createElement("div", { className: "answers" },
      options.map(([key, caption, getDecisions]) => createKeyButton(key, caption, () => saveViewerDecisions(getDecisions, 1), "main")),
      createKeyButton("u", "Undo", () => undoLastBatch()))],
    createElement("p", { className: "path" }, uri), split && createElement("p", {}, `Split: ${split}`),
    issues?.length > 0 && createElement("p", { className: "issues" }, "Quality issues: ",
      issues.map((issue) => createElement("b", { className: "flag" }, issue.replaceAll("_", " ")))),
    createElement("ul", { className: "tags" }, tagRows.map((tagRow) => renderImageTag(uri, tagRow))),
    isEditable && createViewerButton("Add a tag…", () => promptForAddedTag(uri, tagRows)),
  ];
}

const renderViewer = () => viewerContent.renderPromise = (async (renderId) => {
  const content = getViewerImage() !== null && await renderViewerContent(getViewerImage());
  if (renderId === viewerState.renderId) replaceKeepingFocus(viewerContent, content);
})(++viewerState.renderId);

function syncViewerDialog() {
  const image = getViewerImage();
  if (image === null) viewerDialog.close();
  else {
    if (viewerState.item?.image !== image) Object.assign(viewerState, { sequence: null, item: null });
    viewerState.hasHistoryEntry ||= Boolean(history.state?.isViewerEntry);
    if (!viewerDialog.open) viewerDialog.showModal();
  }
  renderViewer();
}

// Focuses the tile of the last image shown, or else the opener or its section, since an answer may have removed the tile.
function restoreTileFocus() {
  const { item, opener, openerSection } = viewerState;
  if (!openerSection) return;
  const findTile = (container) => [...container?.querySelectorAll(".tile") ?? []].find(({ viewerItem }) => item && viewerItem?.image === item.image);
  const tile = opener.isConnected && findTile(opener.closest(".gallery")) || findTile(openerSection);
  if (tile) tile.focus();
  else if (!openerSection.contains(document.activeElement)) (opener.isConnected ? opener : openerSection).focus({ preventScroll: true });
}

// Removes the viewer's history entry, so that Back after Close leaves for the view before.
async function handleViewerClose() {
  if (viewerDialog.open) return;
  const { hasHistoryEntry } = viewerState;
  viewerState.hasHistoryEntry = false;
  if (getViewerImage() !== null && !hasHistoryEntry) urlState.updateParams({ image: null }, false);
  else if (getViewerImage() !== null) {
    await new Promise((resolve) => { addEventListener("popstate", resolve, { once: true }); history.back(); });
  }
  if (location.hash === viewerState.openerHash) restoreTileFocus();
}

function enableViewerSwipes() {
  let startEvent = null;
  viewerDialog.onpointerdown = (event) => { startEvent = event.pointerType === "touch" && event.isPrimary && event.target.closest(".viewer-image") ? event : null; };
  viewerDialog.onpointerup = (event) => {
    const distance = startEvent ? startEvent.clientX - event.clientX : 0;
    if (Math.abs(distance) >= MIN_SWIPE_DISTANCE) stepViewer(Math.sign(distance));
  };
}

function enableViewer() {
  viewerDialog.append(viewerContent);
  viewerDialog.onclick = (event) => event.target === viewerDialog && event.detail < 2 && viewerDialog.close();
  viewerDialog.onclose = handleViewerClose;
  enableViewerSwipes();
  addEventListener("keydown", (event) => {
    if (!viewerDialog.open || document.querySelector("dialog[open]:not(#viewer)") || !isShortcutEvent(event)) return;
    const offset = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    offset ? stepViewer(offset) : clickKeyButton(viewerDialog, event);
  });
  if (isEditable) onDecisionsChange(() => viewerDialog.open && renderViewer());
  urlState.watchParams(["image"], syncViewerDialog);
  syncViewerDialog();
}
