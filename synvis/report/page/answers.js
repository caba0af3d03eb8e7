// The answers that the review queues and the viewer share: their decisions, buttons and keys.

// A tag row is [score, status, input tag, current tag, suggested tag]. Decisions address a row by its input tag, which is unique in an image.
const buildDropDecision = (uri, [, , inputTag]) => ["drop", inputTag, "", uri];
const buildTagDecision = (uri, [, , inputTag], tag) => tag === inputTag ? ["keep", tag, "", uri] : ["retag", inputTag, tag, uri];
const buildKeepDecision = (uri, tagRow) => buildTagDecision(uri, tagRow, tagRow[3]);
const isScored = ([score]) => score !== null;
const listCurrentTags = (tagRows) => [...new Set(tagRows.filter((tagRow) => isScored(tagRow) && tagRow[1] !== "drop").map((tagRow) => tagRow[3]))];

// Returns the decisions after which the image `uri`, which has `tagRows`, has exactly `tags`.
function buildTagSetDecisions(uri, tagRows, tags) {
  const scoredRows = tagRows.filter(isScored), decisions = [];
  const missingTags = new Set(tags).difference(new Set(scoredRows.map((tagRow) => tagRow[2])));
  for (const tagRow of scoredRows) {
    const [, status, inputTag, tag] = tagRow;
    if (tags.includes(inputTag)) decisions.push(buildTagDecision(uri, tagRow, inputTag));
    else if (status !== "drop") decisions.push(missingTags.delete(tag) ? buildKeepDecision(uri, tagRow) : buildDropDecision(uri, tagRow));
  }
  return [...decisions, ...[...missingTags].map((tag) => ["add", tag, "", uri])];
}

// Returns the decisions that give `tagRow` the tag that the user enters, or null if the prompt is cancelled.
async function promptForRetag(uri, tagRow) {
  const tag = await promptForTag(`The right tag, in place of ${getDisplayName(tagRow[3])}:`, { defaultValue: tagRow[4] ?? "", allowNew: true });
  return tag ? [buildTagDecision(uri, tagRow, tag)] : null;
}

// Returns {question, options} about `tagRow`. An option is [key, caption, getDecisions], and getDecisions may resolve to null.
function buildRowQuestion(uri, tagRow) {
  const [, , , tag, suggested] = tagRow;
  return {
    question: ["Is ", createElement("q", {}, getDisplayName(tag)), " right for this image?"],
    options: [
      ["y", "Yes, keep it", () => [buildKeepDecision(uri, tagRow)]], ["n", "No, drop it", () => [buildDropDecision(uri, tagRow)]],
      suggested && suggested !== tag ? ["r", `No, it is ${getDisplayName(suggested)}`, () => [buildTagDecision(uri, tagRow, suggested)]]
        : ["r", "No, retag…", () => promptForRetag(uri, tagRow)],
    ],
  };
}

// The second click of a double click would answer the question that replaced the first.
const ignoreRepeatedClicks = (onclick) => (event) => event.detail > 1 || onclick();

const createKeyButton = (key, caption, onclick, className = "") =>
  createElement("button", { className: `answer ${className}`, value: key, onclick: ignoreRepeatedClicks(onclick) }, createElement("kbd", {}, key.toUpperCase()), caption);

const isShortcutEvent = (event) => !(event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input, select, textarea"));

// Clicks the key button in `container` that `event` presses. U is skipped because it has a global handler.
function clickKeyButton(container, event) {
  const key = event.key.toLowerCase(), button = [...container.querySelectorAll(".answer")].find(({ value }) => value === key);
  if (!button || event.repeat || key === "u") return;
  event.preventDefault(); // or the letter is typed into a prompt that the button opens
  button.click();
}

// Replaces the children of `container`, which takes the focus if one of them has it.
function replaceKeepingFocus(container, ...children) {
  if (container.contains(document.activeElement)) container.focus({ preventScroll: true });
  container.replaceChildren(...flattenTruthy(children));
}
