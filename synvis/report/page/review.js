// The review queues, which ask one question at a time. They need the server.

// Each builder returns {question, body, options}, where an option is [key, caption, getDecisions].
async function buildTagQuestion(pair) {
  const [tag, other] = pair;
  const rowCounts = await Promise.all([tag, other].map(async (memberTag) => (await dataSource.getGallery(memberTag, 0))[0]));
  const tagsByFrequency = rowCounts[1] > rowCounts[0] ? [other, tag] : [tag, other]; // if the synsets have equal size, the first keeps its name
  return {
    question: ["Do ", createElement("q", {}, getDisplayName(tag)), " and ", createElement("q", {}, getDisplayName(other)), " mean the same?"],
    body: await renderTagPair(pair, 8),
    options: [["y", "Yes, the same", () => [["merge", ...tagsByFrequency, ""]]], ["n", "No, different", () => [["separate", tag, other, ""]]]],
  };
}

async function buildNoiseQuestion([image, ...tagRow]) {
  const [score, , , tag, suggested] = tagRow;
  const [[uri, , tagRows], ...examples] = await Promise.all([dataSource.getImage(image),
    ...flattenTruthy([tag, suggested]).map((memberTag) => renderTagSummary(memberTag, 6))]);
  const others = listCurrentTags(tagRows).filter((other) => other !== tag).map(getDisplayName).join(", ");
  const caption = joinParts(`score ${score.toFixed(2)}`, others && `also tagged ${others}`, uri.split("/").at(-1));
  return {
    ...buildRowQuestion(uri, tagRow),
    body: createElement("div", { className: "sides" },
      createElement("div", { className: "asked" }, createTile(image, null, "fits", tag), createElement("p", { className: "path" }, caption)),
      createElement("div", { className: "examples" }, examples)),
  };
}

async function buildDuplicateQuestion(pair) {
  const [duplicate, original, isConflict, , isExact] = pair;
  const records = await Promise.all([original, duplicate].map((image) => dataSource.getImage(image)));
  const buildPairDecision = (action) => [action, "", records[0][0], records[1][0]];
  const [leftTags, rightTags] = records.map(([, , tagRows]) => listCurrentTags(tagRows));
  const createTagSetOption = (key, caption, tags) => [key, `${isExact ? "Use" : "Yes, with"} ${caption}`,
    () => [buildPairDecision("duplicate"), ...records.flatMap(([uri, , tagRows]) => buildTagSetDecisions(uri, tagRows, tags))]];
  const tagSetOptions = isConflict && leftTags.length && rightTags.length && [
    createTagSetOption("1", "the left tags", leftTags), createTagSetOption("2", "the right tags", rightTags),
    createTagSetOption("3", "the tags of both", [...new Set([...leftTags, ...rightTags])]),
  ];
  return {
    question: isExact ? "These files are identical. Which tags should both have?" : "Are these the same picture?",
    body: await renderImagePair(pair),
    options: [
      ["y", isExact ? "Leave the tags as they are" : "Yes, a copy", () => [buildPairDecision("duplicate")]],
      ...isExact ? [] : [["n", "No, different", () => [buildPairDecision("distinct")]]], ...tagSetOptions || [],
    ],
  };
}

// `getKey` gives an item an identity that lasts while the queue shrinks and reorders.
const getPairKey = (pair) => JSON.stringify(pair.slice(0, 2).sort());
const QUEUES = {
  merges: { title: "Suggested merges", buildQuestion: buildTagQuestion, getKey: getPairKey, gridKind: "merges" },
  doubts: { title: "Doubtful merges", buildQuestion: buildTagQuestion, getKey: getPairKey, gridKind: "doubts" },
  noise: { title: "Likely noise", buildQuestion: buildNoiseQuestion, getKey: ([image, , , inputTag]) => `${image} ${inputTag}`, gridKind: "noise" },
  unconfirmed: { title: "Duplicates", buildQuestion: buildDuplicateQuestion, getKey: getPairKey, gridKind: "duplicates" },
};
const QUEUE_LOOKAHEAD_COUNT = 50, MAX_QUEUE_PAGE_SIZE = 5000;
// How long answers are ignored after a change from elsewhere replaces the question, since they were meant for the previous one.
const REPLACED_QUESTION_DELAY_MS = 500;

// The position in the queue `kind`, filtered by `tag`.
class QueueCursor {
  skippedKeys = new Set();
  current = null; // the {key, index} of the item to show for as long as it is in the queue

  constructor(kind, tag) {
    Object.assign(this, { kind, tag });
  }

  // Returns {total, item, key, index, previous}: the current item, or else the first that is not skipped. `previous` is the last one skipped.
  async fetchPosition() {
    const requiredCount = Math.max(this.skippedKeys.size, this.current?.index ?? 0) + QUEUE_LOOKAHEAD_COUNT, items = [];
    let total = Infinity;
    while (items.length < Math.min(requiredCount, total)) {
      const page = await dataSource.getItems(this.kind, items.length, Math.min(requiredCount - items.length, MAX_QUEUE_PAGE_SIZE), this.tag);
      items.push(...page.items);
      total = page.total;
    }
    const indexByKey = new Map(items.map((item, index) => [QUEUES[this.kind].getKey(item), index]));
    const key = indexByKey.has(this.current?.key) ? this.current.key : [...indexByKey.keys()].find((other) => !this.skippedKeys.has(other));
    const previousKey = [...this.skippedKeys].findLast((other) => indexByKey.has(other)), index = indexByKey.get(key);
    return { total, item: items[index], key, index, previous: previousKey && { key: previousKey, index: indexByKey.get(previousKey) } };
  }

  moveTo({ key, index }) {
    this.skippedKeys.delete(key);
    this.current = { key, index };
  }

  skipItem(key) {
    this.skippedKeys.add(key);
    this.current = null;
  }

  resetSkips() {
    this.skippedKeys.clear();
    this.current = null;
  }
}

async function fetchQueueTotals(tag) {
  return Object.fromEntries(await Promise.all(Object.keys(QUEUES).map(async (kind) => [kind, (await dataSource.getItems(kind, 0, 0, tag)).total])));
}

const findDefaultQueue = (totals) => Object.keys(QUEUES).find((kind) => totals[kind]) ?? "merges";

function drawReview(counts) {
  const panel = createElement("div", { className: "queue", tabIndex: -1 });
  const cursorByQuery = new Map(), defaultQueueByTag = new Map([[null, findDefaultQueue(counts)]]);
  let isBusy = false, isReturning = false, latestRenderId = 0, renderPromise, visibleKey, answerableTime = 0;

  async function getCursor() {
    const tag = urlState.getParam("tag"), queue = urlState.getParam("queue");
    if (!defaultQueueByTag.has(tag)) defaultQueueByTag.set(tag, findDefaultQueue(await fetchQueueTotals(tag)));
    const kind = Object.hasOwn(QUEUES, queue) ? queue : defaultQueueByTag.get(tag), query = JSON.stringify([kind, tag]);
    if (!cursorByQuery.has(query)) cursorByQuery.set(query, new QueueCursor(kind, tag));
    return cursorByQuery.get(query);
  }

  // Other actions are ignored until `runAction` has finished and the next question has rendered.
  function createActionButton(key, caption, runAction, className) {
    return createKeyButton(key, caption, async () => {
      if (isBusy || performance.now() < answerableTime) return;
      isBusy = true;
      panel.focus({ preventScroll: true });
      try { await runAction(); } finally { await renderQuestion().finally(() => { isBusy = false; }); }
    }, className);
  }

  async function returnToQuestion(cursor, position) {
    cursor.moveTo(position);
    if (cursor !== await getCursor()) urlState.updateParams({ queue: cursor.kind, tag: cursor.tag }, false);
    isReturning = true; // the change listener runs next, and renders the question
    if (viewerDialog.open) return;
    if (!isQuestionInView()) section.scrollIntoView();
    panel.focus({ preventScroll: true });
  }

  async function buildContent(cursor, position) {
    const { total, item, key, index, previous } = position;
    const navigationButtons = [previous && createActionButton("b", "Back", () => cursor.moveTo(previous)), createKeyButton("u", "Undo", () => undoLastBatch())];
    if (!item) {
      const message = total ? `That was the last. ${formatNumber(total)} skipped.` : "Nothing is left in this queue.";
      return [createElement("h3", { className: "question" }, message),
        createElement("div", { className: "answers" }, total > 0 && createActionButton("s", "Start again", () => cursor.resetSkips()), navigationButtons)];
    }
    const { question, body, options } = await QUEUES[cursor.kind].buildQuestion(item);
    async function saveAnswer(getDecisions) {
      const decisions = await getDecisions();
      if (decisions) await saveDecisions(decisions, { onUndo: () => returnToQuestion(cursor, position) });
    }
    return [
      createElement("h3", { className: "question" }, question, createElement("small", {}, ` ${formatNumber(index + 1)} of ${formatNumber(total)}`)),
      createElement("div", { className: "answers" },
        options.map(([letter, caption, getDecisions]) => createActionButton(letter, caption, () => saveAnswer(getDecisions), "main")),
        createActionButton("s", "Skip", () => cursor.skipItem(key)), navigationButtons),
      createElement("div", { className: "subject" }, body),
    ];
  }

  function renderQuestion(isExternalChange = false) {
    return renderPromise = (async (renderId) => {
      const cursor = await getCursor(), position = await cursor.fetchPosition(), content = await buildContent(cursor, position);
      if (renderId !== latestRenderId) return renderPromise;
      if (position.item) cursor.moveTo(position);
      if (!isExternalChange) answerableTime = 0;
      else if (position.key !== visibleKey) answerableTime = performance.now() + REPLACED_QUESTION_DELAY_MS;
      visibleKey = position.key;
      replaceKeepingFocus(panel, content);
    })(++latestRenderId);
  }

  async function renderHeader() {
    await Promise.allSettled([renderPromise]); // the question renders first
    const { kind, tag } = await getCursor(), totals = await fetchQueueTotals(tag);
    const updateQuery = (changes) => { panel.focus({ preventScroll: true }); urlState.updateParams(changes); };
    return [
      createElement("div", { className: "tabs" }, Object.entries(QUEUES).map(([queue, { title }]) =>
        createElement("button", { ariaPressed: queue === kind, onclick: () => updateQuery({ queue }) }, title, createElement("small", {}, formatNumber(totals[queue]))))),
      createElement("p", { className: "queue-filter" },
        tag !== null && [createElement("b", {}, `Only questions about ${getDisplayName(tag)}.`), createLinkButton("Show every tag", () => updateQuery({ queue: kind, tag: null }))],
        createLinkButton("Decide these in a grid", () => openGrid(QUEUES[kind].gridKind, { tag }))),
    ];
  }

  const isQuestionInView = () => panel.childElementCount > 0 && ![...panel.querySelectorAll(".question, .subject")].some(isOutOfView);

  function handleKeydown(event) {
    const focusedSection = document.activeElement?.closest("section") ?? section;
    const hasOtherFocus = document.querySelector("dialog[open]") || focusedSection !== section && !isOutOfView(focusedSection);
    if (!hasOtherFocus && isShortcutEvent(event) && isQuestionInView()) clickKeyButton(panel, event);
  }

  // A queue that is out of view renders when it scrolls into view, so that it delays no answer in another section.
  const visibilityObserver = new IntersectionObserver((entries) => {
    if (!entries.at(-1).isIntersecting) return;
    visibilityObserver.disconnect();
    renderQuestion(true);
  });
  onDecisionsChange(() => {
    const isExternalChange = !isReturning;
    isReturning = false;
    if (isBusy) return; // the running action renders when it ends
    return isExternalChange && isOutOfView(panel) ? visibilityObserver.observe(panel) : renderQuestion(isExternalChange);
  });
  urlState.watchParams(["queue", "tag"], () => renderQuestion());
  renderQuestion();
  const section = appendSection("review", "Review", `One key answers and moves on. Each answer is saved at once in ${data.decisionsFile}.`,
    createReactiveView(renderHeader, ["queue", "tag"]), panel);
  addEventListener("keydown", handleKeydown);
}
