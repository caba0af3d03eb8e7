// Saves, lists and undoes decisions, and follows changes of the file. A decision is [action, tag, other, uri].

const POLL_INTERVAL_MS = 1000, REFRESH_DELAY_MS = 500;
const undoStack = []; // {batch, onUndo} for each batch that this tab saved
const decisionListeners = [];
let seenVersion = data.version; // the version of the decisions that this tab shows
let refreshTimer, unconfirmedRequest, isWriting = false, isRepeatedClick = false;

const formatDecision = ([action, tag, other, uri]) => joinParts(action.replace("_", " "), tag, other.includes("/") && !tag ? other.split("/").at(-1) : other, uri.split("/").at(-1));
const formatBatch = ({ first, count }) => `${formatDecision(first)}${count > 1 ? `, and ${formatNumber(count - 1)} more` : ""}`;

// Registers `listener`, which is awaited after every save, undo and external change.
function onDecisionsChange(listener) {
  decisionListeners.push(listener);
}

async function refreshViews(version) {
  // Debounce the reactive views, so that the next question renders first. Skip those that a listener renders.
  const promiseByView = new Map(reactiveViews.map((view) => [view, view.renderPromise]));
  clearTimeout(refreshTimer);
  try {
    await Promise.all(decisionListeners.map((listener) => listener()));
  } finally {
    seenVersion = Math.max(seenVersion, version);
    const staleViews = reactiveViews.filter((view) => view.renderPromise === promiseByView.get(view));
    refreshTimer = setTimeout(() => staleViews.forEach((view) => staleViewObserver.observe(view)), REFRESH_DELAY_MS);
  }
}

// Runs `write` unless another is in flight or the event is the second click of a double click. Resolves to whether it ran.
async function runExclusiveWrite(write) {
  if (isWriting || isRepeatedClick) return false;
  isWriting = true;
  try {
    await write();
    return true;
  } catch (error) {
    if (error.status === 409) await refreshViews((await getJson("state")).version);
    throw error;
  } finally {
    isWriting = false;
  }
}

// Posts `body` to `route`, which saves one batch. `onUndo` is called after the batch is undone.
function saveBatch(route, body, { onUndo } = {}) {
  return runExclusiveWrite(async () => {
    // A request whose response was lost keeps its id, so that repeating it writes once.
    const key = JSON.stringify([route, body]);
    if (unconfirmedRequest?.key !== key) unconfirmedRequest = { key, id: crypto.randomUUID() };
    const saved = await postJson(route, { ...body, version: seenVersion, requestId: unconfirmedRequest.id });
    unconfirmedRequest = null;
    const entry = { batch: saved.batch, onUndo };
    undoStack.push(entry);
    showNotification(false, `Saved: ${formatBatch(saved)} `, createLinkButton("Undo", () => undoBatch(entry)));
    await refreshViews(saved.version);
  });
}

const saveDecisions = (decisions, options) => saveBatch("decide", { decisions }, options);

function removeUndoEntry(batch) {
  const index = undoStack.findIndex((entry) => entry.batch === batch);
  if (index >= 0) undoStack.splice(index, 1);
}

// `body` is {batch} or {line, decision}.
function postUndo(body, onUndo) {
  return runExclusiveWrite(async () => {
    const undone = await postJson("undo", body);
    unconfirmedRequest = null;
    if (!undone.remaining) removeUndoEntry(undone.batch);
    showNotification(false, `Undone: ${formatBatch(undone)}`);
    await onUndo?.();
    await refreshViews(undone.version);
  });
}

// The entry stays on the stack after a failure, so that U cannot reach an earlier answer by accident.
async function undoBatch({ batch, onUndo }) {
  try {
    return await postUndo({ batch }, onUndo);
  } catch (error) {
    if (!(error instanceof RequestError)) throw error;
    const skipEntry = () => { removeUndoEntry(batch); showNotification(false, "Skipped. U now undoes the answer before it."); };
    showNotification(true, `Not undone: ${error.message} `, createLinkButton("Skip this answer", skipEntry));
    return false;
  }
}

async function undoLastBatch() {
  if (undoStack.length) return undoBatch(undoStack.at(-1));
  showNotification(false, "Nothing to undo here. Earlier answers are under Decisions.");
  return false;
}

function renderFileBanner({ problem, erased }) {
  if (problem) {
    return [createElement("b", {}, "The decisions file has an error. "), problem,
      createElement("p", {}, "The page shows the last valid state, and saves nothing until you correct the file.")];
  }
  const resolveErased = (route) => runExclusiveWrite(async () => {
    const state = await postJson(route, { version: seenVersion });
    await refreshViews(state.version);
    showFileState(state);
  });
  return erased && [
    createElement("b", {}, `An edit of the decisions file erased ${formatCount(erased.count, "answer")}: `), formatBatch(erased),
    erased.overrides > 0 && createElement("p", {}, `Restoring overrides ${formatCount(erased.overrides, "line")} of the file about the same tags or images.`),
    createElement("p", {}, createToolButton("Restore", () => resolveErased("restore")), " ", createToolButton("Dismiss", () => resolveErased("dismiss"))),
  ];
}

function showFileState(state) {
  const banner = document.getElementById("file-banner"), key = JSON.stringify([state.problem, state.erased]);
  if (banner.dataset.key === key) return;
  banner.dataset.key = key;
  banner.replaceChildren(...flattenTruthy([renderFileBanner(state)]));
  banner.hidden = !banner.hasChildNodes();
}

async function pollFileState() {
  const state = await getJson("state");
  // An open prompt was asked about `seenVersion`, so its answer must be checked against that version.
  if (isWriting || state.version < seenVersion || document.querySelector("dialog[open]:not(#viewer)")) return;
  showFileState(state);
  if (state.version === seenVersion) return;
  showNotification(false, "Another tab or an edit of the file changed the decisions. The page is up to date.");
  await runExclusiveWrite(() => refreshViews(state.version));
}

async function pollUntilStopped() {
  try {
    if (!document.hidden) await pollFileState();
  } catch (error) {
    if (!(error instanceof RequestError)) throw error;
    if (!error.status || error.status === 403) return showNotification(true, error.message);
  }
  setTimeout(pollUntilStopped, POLL_INTERVAL_MS);
}

// A modal dialog makes everything outside it inert, so the notice and the banner move into the open viewer.
function keepOverlaysInteractive(viewer, notice, banner) {
  function moveOverlays() {
    const isNoticeOpen = notice.matches(":popover-open");
    (viewer.open ? viewer : document.body).append(banner, notice);
    if (isNoticeOpen) notice.showPopover();
  }
  new MutationObserver(moveOverlays).observe(viewer, { attributeFilter: ["open"] });
  moveOverlays();
}

function enableDecisionControls() {
  const banner = createElement("div", { id: "file-banner", role: "alert", hidden: true });
  keepOverlaysInteractive(document.getElementById("viewer"), document.getElementById("notice"), banner);
  addEventListener("click", (event) => {
    isRepeatedClick = event.detail > 1;
    setTimeout(() => { isRepeatedClick = false; });
  }, true);
  addEventListener("keydown", (event) => {
    const isTyping = event.target.matches("input:not([type=checkbox]), select, textarea") || document.querySelector("dialog[open]:not(#viewer)");
    if (event.key?.toLowerCase() === "u" && !(isTyping || event.repeat || event.ctrlKey || event.metaKey || event.altKey)) undoLastBatch();
  });
  pollUntilStopped();
}

function renderDecisionLine({ decision, line, isUnmatched, isOverridden, batch, batchSize }) {
  return createElement("div", { className: "line" },
    createElement("span", { title: decision[3] }, createElement("small", {}, `line ${line} `), formatDecision(decision),
      isUnmatched && createElement("small", {}, " (not in these results)"), isOverridden && createElement("small", {}, " (overridden by a later line)")),
    batchSize > 1 && createToolButton(`Undo all ${formatNumber(batchSize)}`, () => undoBatch({ batch })),
    createToolButton("Undo", () => postUndo({ line, decision }), `Undo line ${line}`));
}

function drawDecisions() {
  const pageSize = 20;
  let loadedCount = pageSize;
  const filter = createElement("input", { type: "search", placeholder: "Filter by action, tag or image", ariaLabel: "Filter the decisions" });
  const list = createReactiveView(() => {
    const text = filter.value;
    const fetchPage = (start, count) => { loadedCount = start + count; return getJson("decisions", { start, count, text }); };
    return createPagedList(fetchPage, pageSize, renderDecisionLine, "decisions", Math.min(loadedCount, 25 * pageSize));
  });
  let filterTimer;
  filter.oninput = () => {
    clearTimeout(filterTimer);
    filterTimer = setTimeout(() => { loadedCount = pageSize; list.renderContent(); }, REFRESH_DELAY_MS);
  };
  appendSection("decisions", "Decisions", "The latest first. Of those about one pair or image, the latest stands.", filter, list);
}

if (isEditable) enableDecisionControls();
