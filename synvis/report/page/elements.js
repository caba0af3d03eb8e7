// Shared DOM helpers. User text is only inserted as text nodes, or escaped by escapePlotText.

const PALETTE = ["#4269d0", "#efb118", "#ff725c", "#3ca951", "#a463f2", "#6cc5b0", "#ff8ab7", "#9c6b4e", "#97bbf5", "#1b7f79", "#b5bd3a", "#b0306b"];

const flattenTruthy = (children) => children.flat(Infinity).filter(Boolean);

function createElement(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...flattenTruthy(children));
  return node;
}

const formatNumber = (number) => number.toLocaleString("en");
const formatCount = (number, singular, plural = `${singular}s`) => `${formatNumber(number)} ${number === 1 ? singular : plural}`;
const joinParts = (...parts) => flattenTruthy(parts).join(" · ");
const createToolButton = (text, onclick, title = "") => createElement("button", { className: "tool", title, ariaLabel: title || null, onclick }, text);
const createLinkButton = (text, onclick) => createElement("button", { className: "link", onclick }, text);

function appendSection(id, title, note, ...children) {
  appendMenuEntry(id, title);
  const node = createElement("section", { id, tabIndex: -1, ariaLabel: title },
    createElement("h2", {}, title), createElement("div", { className: "note" }, note), ...children);
  return document.querySelector("main").appendChild(node);
}

const createErrorMessage = (error) => createElement("p", { className: "render-error", role: "alert" }, `This could not be displayed: ${error.message}`);

// A <select> whose value is stored in the URL parameter `key`.
function createSelect(title, key, options, onchange) {
  const entries = Object.entries(options).map(([value, text]) => createElement("option", { value }, text));
  const select = createElement("select", { onchange: () => urlState.updateParams({ [key]: select.value }) }, entries);
  const syncValue = () => { select.value = Object.hasOwn(options, urlState.getParam(key)) ? urlState.getParam(key) : entries[0].value; };
  syncValue();
  urlState.watchParams([key], () => { syncValue(); onchange(); });
  return { node: createElement("label", {}, `${title} `, select), get value() { return select.value; } };
}

function createTable({ columns, rows }) {
  const formatCell = (value) => typeof value !== "number" ? String(value ?? "") : Number.isInteger(value) ? formatNumber(value) : value.toFixed(3);
  const createRow = (tag, values) => createElement("tr", {}, values.map((value) => createElement(tag, {}, formatCell(value))));
  return createElement("div", { className: "scroll", tabIndex: 0 }, createElement("table", {}, createRow("th", columns), rows.map((values) => createRow("td", values))));
}

const createTitledTable = (content) => createElement("div", {}, createElement("h3", {}, content.title), createTable(content));

function showNotification(isError, ...content) {
  const notice = document.getElementById("notice");
  notice.className = isError ? "error" : "";
  notice.replaceChildren(createElement("span", {}, content), createToolButton("×", () => notice.hidePopover(), "Dismiss"));
  notice.hidePopover(); // reopening moves it above an open dialog
  notice.showPopover();
}

addEventListener("unhandledrejection", (event) => {
  showNotification(true, event.reason.message);
  if (event.reason instanceof RequestError) event.preventDefault(); // an expected error, so do not log it
});

// Views that `draw` renders again when one of the URL parameters `keys`, or a decision, changes.
const reactiveViews = [];

function createReactiveView(draw, keys = []) {
  const node = createElement("div");
  let latestRenderId = 0;
  node.renderContent = () => node.renderPromise = (async (renderId) => {
    try {
      const content = await draw();
      if (renderId === latestRenderId) node.replaceChildren(...flattenTruthy([content]));
    } catch (error) {
      if (!node.hasChildNodes()) node.append(createErrorMessage(error));
      throw error;
    }
  })(++latestRenderId);
  urlState.watchParams(keys, node.renderContent);
  reactiveViews.push(node);
  node.renderContent();
  return node;
}

// Stale views outside the viewport are rendered when they scroll into view.
const staleViewObserver = new IntersectionObserver((entries) => {
  for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
    staleViewObserver.unobserve(target);
    target.renderContent();
  }
});

// Renders a list lazily, `pageSize` items at a time.
// `fetchPage(start, count)` returns {items, total}, plus `availableCount` if the embedded list is truncated.
async function createPagedList(fetchPage, pageSize, renderItem, className = "", initialCount = pageSize) {
  const list = createElement("div", { className }), truncationNotice = createElement("p");
  const moreButton = createElement("button", { className: "more", onclick: () => loadItems(pageSize) });
  list.dataset.list = ""; // for handleListKey
  async function loadItems(requestedCount) {
    moreButton.onclick = null;
    const { items, total, availableCount = total } = await fetchPage(list.childElementCount, requestedCount);
    const nodes = await Promise.all(items.map(renderItem));
    list.append(...nodes);
    if (document.activeElement === moreButton && nodes.length > 0) focusElement(findTabStops(nodes[0])[0] ?? nodes[0]);
    moreButton.textContent = `Show more: ${formatNumber(list.childElementCount)} of ${formatNumber(total)} are shown`;
    moreButton.onclick = () => loadItems(Math.max(pageSize, Math.min(list.childElementCount, 10 * pageSize)));
    moreButton.hidden = list.childElementCount >= availableCount;
    truncationNotice.hidden = availableCount === total;
    truncationNotice.textContent = `This file holds the first ${formatNumber(availableCount)} of ${formatNumber(total)}. synvis review has them all.`;
  }
  await loadItems(initialCount);
  return createElement("div", {}, list, moreButton, truncationNotice);
}

const createArrayPager = (items) => (start, requestedCount) => ({ total: items.length, items: items.slice(start, start + requestedCount) });

// A paged catalog list. `getQuery` returns its [kind, tag], which depend on the URL parameters `keys`.
function createCatalogList(getQuery, keys, pageSize, renderItem, className) {
  let loadedCount = pageSize;
  urlState.watchParams(keys, () => { loadedCount = pageSize; });
  return createReactiveView(() => {
    const [kind, tag] = getQuery();
    const fetchPage = (start, requestedCount) => { loadedCount = start + requestedCount; return dataSource.getItems(kind, start, requestedCount, tag); };
    return createPagedList(fetchPage, pageSize, renderItem, className, Math.min(loadedCount, 100 * pageSize));
  }, keys);
}

// Whether the viewport, below the sticky header, shows less than MIN_VISIBLE_HEIGHT of `node` (or less than all of a shorter node).
const MIN_VISIBLE_HEIGHT = 100;

function isOutOfView(node) {
  const { top, bottom, height } = node.getBoundingClientRect();
  const visibleHeight = Math.min(bottom, innerHeight) - Math.max(top, document.querySelector("header").getBoundingClientRect().bottom);
  return height === 0 || visibleHeight < Math.min(height, MIN_VISIBLE_HEIGHT) - 1;
}
