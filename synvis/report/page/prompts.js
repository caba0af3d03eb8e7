// Modal dialogs that ask for a tag or a text.

// A member tag for each synset name that is not a tag. An entry may be stale; see isCurrentName.
const tagBySynsetName = new Map((data.renames ?? []).map(([tag, name]) => [name, tag]).filter(([name]) => !knownTags.has(name)));
const confirmedNewTags = new Set();
let cachedTagSpellings;

function rememberSynsetName(name, tag) {
  if (!knownTags.has(name)) tagBySynsetName.set(name, tag);
}

const isCurrentName = async (name) => (await dataSource.getSynset(tagBySynsetName.get(name)))[0] === name;

// Returns the [name, key] pairs for findMatches. `withLabels` adds the labels that are in no synset.
function listPromptSpellings(withLabels) {
  const createSpellings = (names) => names.flatMap((name) => [...new Set([name, getDisplayName(name)])].map((text) => [name, normalizeSearchText(text)]));
  cachedTagSpellings ??= createSpellings([...knownTags]);
  const labels = withLabels ? [...indexByLabel.keys(), ...confirmedNewTags].filter((label) => !knownTags.has(label)) : [];
  return cachedTagSpellings.concat(createSpellings([...tagBySynsetName.keys(), ...labels]));
}

// Opens a dialog with one text input, and returns its parts. `result` resolves to the argument of
// `finish`, or to null on Cancel or Escape. The browser returns the focus to the previous element.
function openPromptDialog(question, defaultValue, submitText) {
  const { promise: result, resolve } = Promise.withResolvers();
  const input = createElement("input", { id: "prompt-input", value: defaultValue ?? "", autocomplete: "off", autocapitalize: "none", spellcheck: false });
  const body = createElement("div");
  const finish = (value) => { dialog.close(); dialog.remove(); resolve(value); };
  const onsubmit = (event) => {
    event.preventDefault();
    if (input.value.trim()) submitText(input.value.trim());
  };
  const buttons = createElement("div", { className: "buttons" },
    createElement("button", { type: "button", className: "tool", onclick: () => finish(null) }, "Cancel"),
    createElement("button", { className: "tool primary" }, "OK"));
  const dialog = createElement("dialog", { id: "prompt", ariaLabel: question, onclose: () => finish(null) },
    createElement("form", { onsubmit }, createElement("label", { htmlFor: input.id }, question), input, body, buttons));
  dialog.onkeydown = (event) => {
    event.stopPropagation(); // the page's answer keys must not act behind the dialog
    if (event.key === "Enter" && event.repeat) event.preventDefault();
  };
  // The second click of the double click that opened the dialog must not activate a control.
  dialog.addEventListener("click", (event) => {
    if (event.detail > 1 && event.target !== input) { event.preventDefault(); event.stopPropagation(); }
  }, true);
  document.body.appendChild(dialog).showModal();
  input.select();
  return { input, body, buttons, finish, result };
}

const isPromptOpen = () => document.getElementById("prompt") !== null;

// Resolves to the entered text, trimmed and not empty, or to null if the dialog is cancelled.
async function promptForText(question, defaultValue = "") {
  if (isPromptOpen()) return null;
  const { finish, result } = openPromptDialog(question, defaultValue, (text) => finish(text));
  return result;
}

// Resolves to an existing tag, to a new tag that the user confirmed if `allowNew`, or to null.
// A synset's name completes to one of its tags.
async function promptForTag(question, { defaultValue = "", allowNew = false } = {}) {
  if (isPromptOpen()) return null;
  const { input, body, buttons, finish, result } = openPromptDialog(question, defaultValue, submitText);
  const list = createElement("ul", { id: "prompt-options", role: "listbox", ariaLabel: "Matching tags" });
  const status = createElement("p", { role: "status" });
  const createButton = createElement("button", { type: "button", className: "tool create", hidden: true, onclick: confirmNewTag });
  const spellings = listPromptSpellings(allowNew);
  let matches = [], activeIndex = -1, pendingUpdate;
  const selectMatch = (name) => finish(tagBySynsetName.get(name) ?? name);

  function confirmNewTag() {
    confirmedNewTags.add(input.value.trim());
    finish(input.value.trim());
  }

  function setActiveIndex(index) {
    activeIndex = index;
    [...list.children].forEach((option, optionIndex) => { option.ariaSelected = optionIndex === index; });
    input.setAttribute("aria-activedescendant", list.children[index]?.id ?? "");
    list.children[index]?.scrollIntoView({ block: "nearest" });
  }

  function createOption(name, index) {
    const caption = tagBySynsetName.has(name) ? `synset of ${getDisplayName(tagBySynsetName.get(name))}` : getDisplayName(name) !== name && name;
    return createElement("li", { id: `prompt-option-${index}`, role: "option", onclick: () => selectMatch(name) },
      createElement("span", {}, getDisplayName(name)), caption && createElement("small", {}, caption));
  }

  async function updateMatches() {
    const text = input.value.trim(), [names, isSubstring] = text ? findMatches(spellings, text) : [[], true];
    const isValid = await Promise.all(names.map((name) => !tagBySynsetName.has(name) || isCurrentName(name)));
    if (text !== input.value.trim()) return;
    matches = names.filter((_, index) => isValid[index]);
    list.replaceChildren(...matches.map(createOption));
    input.ariaExpanded = matches.length > 0;
    const hasMatch = isSubstring && matches.length > 0; // an approximate match is never preselected
    setActiveIndex(hasMatch ? 0 : -1);
    status.textContent = hasMatch || !text ? "" : `“${text}” is not a tag or a synset's name.${matches.length ? " Did you mean:" : ""}`;
    createButton.hidden = !allowNew || !text || matches.includes(text);
    createButton.textContent = `Create the new tag “${text}”`;
  }

  async function submitText() {
    await pendingUpdate;
    if (activeIndex >= 0) selectMatch(matches[activeIndex]);
    else (createButton.hidden ? input : createButton).focus();
  }

  Object.assign(input, { role: "combobox", ariaAutoComplete: "list", oninput: () => { pendingUpdate = updateMatches(); } });
  input.setAttribute("aria-controls", list.id);
  input.onkeydown = (event) => {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (!step || !matches.length) return;
    event.preventDefault();
    setActiveIndex(activeIndex < 0 && step < 0 ? matches.length - 1 : (activeIndex + step + matches.length) % matches.length);
  };
  body.append(status, list);
  buttons.prepend(createButton);
  input.oninput();
  return result;
}
