// Links to a label or tag. The URL parameter `show` names it, and the map or its synset's card displays it.

const isKnownName = (name) => indexByLabel.has(name) || knownTags.has(name);

// Returns the URL parameters that display `name` in `section` if it is there, and otherwise on the map or as a synset.
function getLabelParams(name, section = "map") {
  const isOnMap = indexByLabel.has(name) && (section === "map" || !knownTags.has(name));
  return isOnMap ? { show: name, at: "map", view: getViewForLabel(indexByLabel.get(name)) } : { show: name, at: "synsets" };
}

function navigateToName(name, section) {
  if (isKnownName(name)) urlState.updateParams({ ...getLabelParams(name, section), image: null });
  else reportUnknownName(name);
}

// An anchor to the URL parameters `params`. A plain click calls `navigate`; the browser handles a modified click.
function createAnchor(params, navigate, properties, ...children) {
  function onclick(event) {
    if (event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
    event.preventDefault();
    navigate();
  }
  return createElement("a", { href: `#${new URLSearchParams(params)}`, onclick, ...properties }, children);
}

const createLabelLink = (name, text = getDisplayName(name), section = undefined) =>
  createAnchor({ show: name, ...section && { at: section } }, () => navigateToName(name, section), { className: "link" }, text);
const createTagLink = (tag) => isKnownName(tag) ? createLabelLink(tag) : tag;

function createLabelRow(name, caption) {
  const image = data.images > 0 && createThumbnail(dataSource.getCoverUrl(name));
  return createAnchor({ show: name }, () => navigateToName(name), { className: "row", title: name },
    image, createElement("span", {}, getDisplayName(name)), createElement("small", {}, caption));
}

// Returns the label or tag that the URL parameter `key` names, or undefined if none or several match.
// A typed URL may differ in case, and may leave "+" and "&" unescaped, so the undecoded text is also tried.
function findLinkedName(key, undecodedText) {
  const decode = (text) => new URLSearchParams(`text=${text.replaceAll("&", "%26")}`).get("text");
  const texts = [decode(undecodedText), decode(undecodedText.replaceAll("+", "%2B"))];
  const exactName = [...texts, urlState.getParam(key)].find(isKnownName);
  if (exactName !== undefined) return exactName;
  const findNames = (text) => new Set(getSpellings().filter(([name, spelling]) => spelling === normalizeSearchText(text) && isKnownName(name)).map(([name]) => name));
  const matches = [...texts.toReversed().map(findNames).find((names) => names.size > 0) ?? []];
  return matches.length === 1 ? matches[0] : undefined;
}

// Replaces the value of the URL parameter `key` with the exact name that it matches, and returns that name.
function resolveNameParam(key) {
  const match = new RegExp(`(?<=[#&]${key}=)(?:[^&]|&(?!\\w+=))+`).exec(location.hash), name = match ? findLinkedName(key, match[0]) : undefined;
  if (name === undefined) return;
  history.replaceState(history.state, "", location.hash.slice(0, match.index) + encodeURIComponent(name) + location.hash.slice(match.index + match[0].length));
  return name;
}

// Rewrites a URL that the user opened, so that its names are exact, and `at` and `view` display what it links to.
function resolveLinkParams() {
  const [name] = ["show", "tag"].map(resolveNameParam), state = new URLSearchParams(location.hash.slice(1));
  const impliedSection = state.has("show") ? "map" : state.has("queue") ? "review" : state.has("grid") || state.has("tag") ? "grid" : null;
  const section = state.get("at") ?? impliedSection;
  const params = name !== undefined && Object.hasOwn(LABEL_TARGETS, section) ? getLabelParams(name, section) : { at: section };
  if (params.at === "map" && name !== undefined && state.has("view") && isLabelInView(indexByLabel.get(name))) delete params.view;
  if (state.has("show") && name === undefined) delete params.at; // an unknown label implies no section
  urlState.updateParams(params, false, false);
}

function describeUnknownName(name) {
  const links = findMatches(getSpellings(), name)[0].filter(isKnownName).slice(0, 5).map((other, index) => [index > 0 && ", ", createLabelLink(other)]);
  return ["No label or tag is named ", createElement("q", {}, name), ".", links.length > 0 && [" Did you mean ", links, "?"]];
}

function reportUnknownName(name) {
  showNotification(true, createElement("span", { id: "unknown-name" }, describeUnknownName(name)));
}

// The error no longer applies when another label is displayed.
urlState.watchParams(["show"], () => document.getElementById("unknown-name")?.closest("[popover]").hidePopover());
