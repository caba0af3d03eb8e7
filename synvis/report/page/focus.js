// Scroll position and keyboard focus: after a navigation, after a re-render, and within lists.

// For each section that displays the `show` label: selectors of the element to scroll to, and of the one to focus.
const LABEL_TARGETS = { map: [".explorer", "#details"], synsets: ["#found", "#found"] };
const CONTROL_SELECTOR = "a[href], button, input, select, textarea, summary, [tabindex]";
const LIST_SELECTOR = "[data-list], .gallery";

const findTabStops = (node) => [node, ...node.querySelectorAll(CONTROL_SELECTOR)]
  .filter((control) => control.matches(CONTROL_SELECTOR) && control.tabIndex >= 0 && !control.disabled && control.checkVisibility());

function focusElement(node) {
  if (!node.matches(CONTROL_SELECTOR)) node.tabIndex = -1;
  node.focus({ preventScroll: true });
}

// The target of the last navigation. It is realigned whenever the page's height changes, until the user scrolls or acts.
let scrollTarget = null;

const findSection = (id) => [...document.querySelectorAll("main > section")].find((section) => section.id === id);

function revealSection(id, isLabelTarget) {
  scrollTarget = id ? { id, isLabelTarget } : null;
  alignScrollTarget();
}

function alignScrollTarget() {
  const section = scrollTarget && findSection(scrollTarget.id);
  if (!section) return; // it may not have been drawn yet
  const selectors = scrollTarget.isLabelTarget && LABEL_TARGETS[section.id] || [];
  const [node = section, focusNode = section] = selectors.map((selector) => section.querySelector(selector) ?? section);
  if (!scrollTarget.node) focusElement(focusNode); // first, since the scroll padding is 0 while the header has the focus
  node.scrollIntoView();
  Object.assign(scrollTarget, { node, top: node.getBoundingClientRect().top, pageHeight: document.body.offsetHeight });
  markCurrentSection();
}

function enableScrollTarget() {
  new ResizeObserver(alignScrollTarget).observe(document.body);
  let hasUserInput = false; // a screen reader scrolls without these events, and must keep its position
  for (const type of ["wheel", "pointerdown", "keydown"]) {
    addEventListener(type, () => { [scrollTarget, hasUserInput] = [null, true]; }, { capture: true, passive: true });
  }
  // When the user scrolls the focused section out of view, Tab and the answer keys go to the section in view.
  addEventListener("scrollend", () => {
    const section = document.activeElement.closest("main > section");
    if (hasUserInput && !scrollTarget && section && isOutOfView(section) && isOutOfView(document.activeElement)) focusElement(findCurrentSection());
    hasUserInput = false;
  });
  addEventListener("scroll", () => {
    const { node, top, pageHeight } = scrollTarget ?? {};
    if (pageHeight === document.body.offsetHeight && Math.abs(node.getBoundingClientRect().top - top) > 2) scrollTarget = null;
  });
}

// Controls with equal keys are equivalent. Counts in a caption, and a tile's caption, change between renders.
const getControlKey = (node) => node.matches(".tile") ? "tile"
  : `${node.tagName} ${node.matches("button") && node.value || (node.ariaLabel || node.textContent).replace(/[\d,.]/g, "")}`;

// Returns the key of `node`, and each of its ancestors with the index of the child that leads to `node`.
function describeFocus(node) {
  const path = [];
  for (let child = node; child.parentElement; child = child.parentElement) path.unshift([child.parentElement, [...child.parentElement.children].indexOf(child)]);
  return { node, path, key: getControlKey(node) };
}

// Returns `node` if it is still in the document; otherwise the nearest control with its key, or the container at its position.
function findEquivalentControl({ node, path, key }) {
  if (node.isConnected) return node;
  const remainingPath = path.slice(path.findLastIndex(([ancestor]) => ancestor.isConnected)), containers = [remainingPath[0][0]];
  for (const [, index] of remainingPath) {
    const child = containers[0].children[index] ?? containers[0].lastElementChild;
    if (!child) break;
    containers.unshift(child);
  }
  for (const container of containers) {
    const control = [container, ...container.querySelectorAll(node.localName)].find((other) => getControlKey(other) === key && other.checkVisibility());
    if (control) return control;
  }
  return containers.find((container) => !container.closest("a, button, summary") && container.checkVisibility()) ?? containers.at(-1);
}

// Restores the focus when a re-render removes the focused control, or the control that opened a dialog.
function enableFocusRestoration() {
  const lastFocus = { page: null, dialog: null }, getScope = (node) => node.closest("dialog") ? "dialog" : "page";
  function restoreFocus() {
    const focus = lastFocus[document.querySelector("dialog[open]") ? "dialog" : "page"];
    if (focus && document.activeElement.matches("body, dialog:not([open]) *")) focusElement(findEquivalentControl(focus));
  }
  addEventListener("focusin", ({ target }) => { if (!target.closest("#notice")) lastFocus[getScope(target)] = describeFocus(target); });
  addEventListener("pointerdown", ({ target }) => { if (!target.closest(`${CONTROL_SELECTOR}, #notice`)) lastFocus[getScope(target)] = null; });
  addEventListener("close", restoreFocus, true);
  new MutationObserver(restoreFocus).observe(document.body, { childList: true, subtree: true });
  // Otherwise a held Enter key would also activate each replacement of a button.
  addEventListener("keydown", (event) => { if (event.repeat && event.key === "Enter") event.preventDefault(); });
}

// The visible control, or else the section, at which the user left each URL.
const focusByUrl = new Map();

function saveHistoryFocus() {
  const { activeElement } = document, node = activeElement.closest("main") && !isOutOfView(activeElement) ? activeElement : findCurrentSection();
  if (node) focusByUrl.set(location.href, describeFocus(node));
}

// Moves the focus after Back or Forward, if that leads to another section.
function restoreHistoryFocus() {
  scrollTarget = null;
  const savedFocus = focusByUrl.get(location.href);
  const node = savedFocus ? findEquivalentControl(savedFocus) : findSection(urlState.getParam("at"));
  if (node && !node.closest("section")?.contains(document.activeElement)) focusElement(node);
}

// Returns the element of `items` that the arrow, Home or End `key` moves to from `item`.
function findAdjacentItem(items, item, key) {
  const index = items.indexOf(item), direction = { ArrowUp: -1, ArrowDown: 1 }[key];
  if (!direction) return items[{ ArrowLeft: index - 1, ArrowRight: index + 1, Home: 0, End: items.length - 1 }[key]];
  const origin = item.getBoundingClientRect();
  return items.map((other) => [other, other.getBoundingClientRect()])
    .filter(([, box]) => direction * (box.top - origin.top) > Math.min(origin.height, box.height) / 2)
    .map(([other, box]) => [other, Math.hypot(2 * (box.left - origin.left), box.top - origin.top)])
    .sort((a, b) => a[1] - b[1])[0]?.[0];
}

// Tab passes through one item of a list and then leaves it. The arrow keys, Home and End move between items.
function handleListKey(event) {
  const { target, key } = event, isTab = key === "Tab";
  if (event.defaultPrevented || event.ctrlKey || event.metaKey || event.altKey || !target.closest("main")) return;
  if (!isTab && (!/^(Arrow|Home$|End$)/.test(key) || event.shiftKey || target.matches("input, select, textarea"))) return;
  const getLastStop = (node) => findTabStops(node).at(event.shiftKey ? 0 : -1);
  for (let list = target; list = list.parentElement.closest(LIST_SELECTOR);) {
    const item = [...list.children].find((child) => child.contains(target));
    if (isTab) {
      if (getLastStop(item) !== document.activeElement) return;
      focusElement(getLastStop(list)); // the browser's default action continues from there
      continue;
    }
    const items = [...list.children].filter((child) => child.matches(CONTROL_SELECTOR) || child.querySelector(CONTROL_SELECTOR));
    const adjacentItem = findAdjacentItem(items, item, key), control = adjacentItem && findTabStops(adjacentItem)[0];
    if (!control) continue;
    event.preventDefault();
    return control.focus();
  }
}

function enableListKeys() {
  const hint = document.getElementById("list-hint");
  addEventListener("keydown", handleListKey);
  addEventListener("focusin", ({ target }) => { hint.hidden = !target.matches(`main :is(${LIST_SELECTOR}) :focus-visible`); });
}
