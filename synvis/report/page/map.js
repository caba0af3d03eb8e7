// The label map and the details panel of the selected label. A view is [x, y, zoom] on the unit square.

const SMALL_LABEL_COUNT = 30, LABELS_PER_VIEW = 100, FULL_VIEW = [0.5, 0.5, 1], MAX_ZOOM = 1e4;
const SELECTED_GROUP_COLOUR = "#1c2330", OTHER_GROUPS_COLOUR = "#b4bac4";
const MIN_DETAILS_HEIGHT = 200; // the heading and two rows of images
const layoutCache = new Map();

// Returns the labels' [xs, ys] in the selected layout, scaled to the unit square with a margin.
function getLayout() {
  const prefix = urlState.getParam("layout") === "pca" && data.map.pca_x ? "pca_" : "";
  function normalizeAxis(values) {
    const low = values.reduce((a, b) => Math.min(a, b)), high = values.reduce((a, b) => Math.max(a, b));
    return values.map((value) => high > low ? 0.08 + 0.84 * (value - low) / (high - low) : 0.5);
  }
  if (!layoutCache.has(prefix)) layoutCache.set(prefix, [normalizeAxis(data.map[`${prefix}x`]), normalizeAxis(data.map[`${prefix}y`].map((y) => -y))]);
  return layoutCache.get(prefix);
}

function parseView() {
  const view = urlState.getParam("view")?.split("_").map(Number);
  return view?.length === 3 && view.every(Number.isFinite) && view[2] > 0 ? view : FULL_VIEW;
}

const formatView = (view) => view.map((value) => Number(value.toFixed(6))).join("_");

// Returns the `view` URL parameter that centres the label at `index` among its neighbours.
function getViewForLabel(index) {
  const zoom = Math.max(parseView()[2], Math.sqrt(indexByLabel.size / LABELS_PER_VIEW));
  return zoom > 1 ? formatView([...getLayout().map((axis) => axis[index]), zoom]) : null;
}

function isLabelInView(index) {
  const view = parseView();
  return getLayout().every((values, axis) => Math.abs(values[index] - view[axis]) * view[2] < 0.5);
}

// Formats `distance` with only the digits that are significant given `interval`.
function formatDistance(distance, interval) {
  if (!interval || interval.includes(null)) return distance.toFixed(3);
  const [low, high, stability] = interval, digits = high - low < 0.02 ? 3 : 2;
  return `${distance.toFixed(digits)} (${low.toFixed(digits)}–${high.toFixed(digits)}) · ${Math.round(100 * stability)}%`;
}

async function renderLabelDetails(map, index) {
  const label = map.label[index], images = await createGallery(label, 12);
  const nearest = map.neighbors[index].map((other, rank) =>
    createLabelRow(map.label[other], formatDistance(map.distances[index][rank], map.intervals?.[index][rank])));
  return [
    createElement("h2", {}, getDisplayName(label)),
    createElement("p", {}, joinParts(getDisplayName(label) !== label && label, `cluster ${map.cluster[index]}`, map.family?.[index]), " ", images.countLabel),
    images.node,
    knownTags.has(label) && [createElement("h3", {}, "Its synset"), await renderSynsetCard(label, { withImages: false, withSuggestions: true })],
    nearest.length > 0 && createElement("h3", {}, "Nearest by visual distance"),
    map.intervals && createElement("p", {}, "With its interval, and how often it stays a neighbour when the images are resampled."),
    createElement("div", { className: "nearest" }, nearest),
  ];
}

// Returns each label's colour by `column`, and the legend entries. A colour identifies one group: the largest groups and
// the group of the label at `selectedIndex` have their own, and all others are grey.
function assignColours(map, column, selectedIndex) {
  const groups = [...Map.groupBy(map[column].filter((key) => key !== null), (key) => key)].sort((a, b) => b[1].length - a[1].length);
  const colourByKey = new Map(), legend = [];
  const appendEntry = (colour, text) => legend.push(createElement("span", {}, createElement("i", { style: `background: ${colour}` }), text));
  for (const [rank, [key, members]] of groups.entries()) {
    if (rank >= PALETTE.length && key !== map[column][selectedIndex]) continue;
    colourByKey.set(key, PALETTE[rank] ?? SELECTED_GROUP_COLOUR);
    appendEntry(colourByKey.get(key), `${column === "cluster" ? "cluster " : ""}${key} (${formatNumber(members.length)})`);
  }
  const otherGroupCount = groups.length - colourByKey.size, otherLabelCount = map[column].filter((key) => !colourByKey.has(key)).length;
  const otherGroups = [
    otherGroupCount > 0 && formatCount(otherGroupCount, `other ${column}`, column === "cluster" ? "other clusters" : "other families"),
    map[column].includes(null) && `no ${column}`,
  ];
  if (otherLabelCount > 0) appendEntry(OTHER_GROUPS_COLOUR, `${flattenTruthy(otherGroups).join(", or ")} (${formatNumber(otherLabelCount)})`);
  return [map[column].map((key) => colourByKey.get(key) ?? OTHER_GROUPS_COLOUR), legend];
}

// Greedily assigns non-overlapping pins of size `side` to `positions`, in priority order.
function positionPins(positions, side, width, height) {
  const positioned = [];
  const isFree = ({ left, top }) => positioned.every((other) => Math.abs(other.left - left) > side + 12 || Math.abs(other.top - top) > side + 20);
  const isInside = ({ left, top }) => Math.min(left - 5, top, width - left - 5, height - top - 16) > side / 2;
  for (const [rank, { index, left, top }] of positions.entries()) {
    // On overlap, the selected label's pin (or any pin, with few labels) moves along a spiral instead of being omitted.
    for (let step = 0; step < (rank === 0 || positions.length <= SMALL_LABEL_COUNT ? 300 : 1); step++) {
      const position = { index, left: left + 12 * Math.sqrt(step) * Math.cos(2.4 * step), top: top + 12 * Math.sqrt(step) * Math.sin(2.4 * step) };
      if (isInside(position) && isFree(position)) { positioned.push(position); break; }
    }
  }
  return positioned;
}

// Pans on drag, and zooms on a pinch or Ctrl+wheel. The wheel alone scrolls the page.
function enableGestures(node, { panView, zoomView, commitView }) {
  const lastEventByPointer = new Map();
  let isDragging = false;
  node.onpointerdown = (event) => {
    if (event.isPrimary) lastEventByPointer.clear();
    lastEventByPointer.set(event.pointerId, event);
  };
  node.onpointermove = (event) => {
    const lastEvent = lastEventByPointer.get(event.pointerId);
    if (!lastEvent || !event.buttons) return;
    const getDistance = (a, b) => Math.hypot(a.clientX - b.clientX, a.clientY - b.clientY);
    if (!(isDragging ||= getDistance(event, lastEvent) > 5)) return;
    node.setPointerCapture(event.pointerId); // prevents the click that ends a drag from selecting
    lastEventByPointer.set(event.pointerId, event);
    const otherEvent = [...lastEventByPointer.values()].find((other) => other !== event), pointerCount = lastEventByPointer.size;
    panView((event.clientX - lastEvent.clientX) / pointerCount, (event.clientY - lastEvent.clientY) / pointerCount);
    if (!otherEvent) return;
    const box = node.getBoundingClientRect(), factor = Math.max(getDistance(event, otherEvent), 1) / Math.max(getDistance(lastEvent, otherEvent), 1);
    zoomView(factor, (event.clientX + otherEvent.clientX) / 2 - box.left, (event.clientY + otherEvent.clientY) / 2 - box.top);
  };
  node.onpointerup = node.onpointercancel = (event) => {
    lastEventByPointer.delete(event.pointerId);
    if (!isDragging || lastEventByPointer.size > 0) return;
    isDragging = false;
    commitView();
  };
  node.addEventListener("wheel", (event) => {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    const box = node.getBoundingClientRect();
    zoomView(2 ** Math.max(-0.6, Math.min(0.6, -event.deltaY / 100)), event.clientX - box.left, event.clientY - box.top);
  }, { passive: false });
  node.onkeydown = (event) => {
    // On a pin, the arrow keys move the focus instead.
    const step = event.target === node && { ArrowLeft: [80, 0], ArrowRight: [-80, 0], ArrowUp: [0, 80], ArrowDown: [0, -80] }[event.key];
    const factor = { "+": 2, "=": 2, "-": 0.5 }[event.key];
    if (event.ctrlKey || event.metaKey || event.altKey || !(step || factor)) return;
    event.preventDefault();
    step ? panView(...step) : zoomView(factor);
    commitView();
  };
}

function drawMap(map) {
  const dots = createElement("canvas"), pins = createElement("div", { className: "pins" }), legend = createElement("div", { className: "legend" });
  const frame = createElement("div", { className: "canvas", tabIndex: 0, role: "group", ariaLabel: "The map. Arrow keys move it; plus and minus zoom." }, dots, pins);
  const labelCount = map.label.length, pinByIndex = new Map();
  // A golden-ratio (low-discrepancy) order, so that any prefix samples the labels evenly.
  const priorityOrder = map.label.map((_, index) => index).sort((a, b) => (a * 0.618034) % 1 - (b * 0.618034) % 1);
  // The first label is selected by default. It is undefined if `show` names something that is not on the map.
  const getSelectedIndex = () => urlState.getParam("show") ? indexByLabel.get(urlState.getParam("show")) : 0;
  const getNeighbors = () => map.neighbors[getSelectedIndex()] ?? [];
  let view = parseView(), colours, visible = [], commitTimer;
  pins.dataset.list = ""; // for handleListKey

  // The focus stays on the map. The page scrolls only if the label's images would be outside the viewport.
  function selectLabel(index) {
    urlState.updateParams({ show: map.label[index], at: "map", view: formatView(view) }, true, false);
    const { top } = details.getBoundingClientRect();
    if (top < document.querySelector("header").offsetHeight || top > innerHeight - MIN_DETAILS_HEIGHT) explorer.scrollIntoView();
  }

  function renderDetails() {
    const name = urlState.getParam("show");
    details.scrollTop = 0;
    if (getSelectedIndex() !== undefined) return renderLabelDetails(map, getSelectedIndex());
    return createElement("p", {}, knownTags.has(name) ? ["The tag ", createLabelLink(name), " is not on the map."] : describeUnknownName(name));
  }

  function drawPoints(positions) {
    const { clientWidth: width, clientHeight: height } = frame, context = dots.getContext("2d");
    Object.assign(dots, { width: width * devicePixelRatio, height: height * devicePixelRatio });
    context.scale(devicePixelRatio, devicePixelRatio);
    context.strokeStyle = "#1c233055";
    for (const { left, top } of positions.slice(1, 1 + Math.min(getNeighbors().length, 5))) {
      context.moveTo(positions[0].left, positions[0].top);
      context.lineTo(left, top);
    }
    context.stroke();
    for (const { index, left, top } of visible) {
      context.fillStyle = colours[index];
      context.beginPath();
      context.arc(left, top, visible.length > 3000 ? 2 : 4.5, 0, 2 * Math.PI);
      context.fill();
    }
  }

  function renderPin({ index, left, top }, side) {
    const label = map.label[index], src = dataSource.getCoverUrl(label);
    if (!pinByIndex.has(index)) pinByIndex.set(index,
      createAnchor({ show: label }, () => selectLabel(index), { title: getDisplayName(label), draggable: false }, src && createThumbnail(src),
        createElement("span", {}, getDisplayName(label))));
    const style = `left: ${left}px; top: ${top}px; color: ${colours[index]}; --width: ${side + 12}px; --side: ${src ? side : -10}px`;
    return Object.assign(pinByIndex.get(index), { className: index === getSelectedIndex() ? "pin chosen" : "pin", style });
  }

  function drawView(withPins = true) {
    const { clientWidth: width, clientHeight: height } = frame, [xs, ys] = getLayout();
    const positions = [...new Set([getSelectedIndex() ?? 0, ...getNeighbors(), ...priorityOrder])].map((index) =>
      ({ index, left: width * (0.5 + (xs[index] - view[0]) * view[2]), top: height * (0.5 + (ys[index] - view[1]) * view[2]) }));
    visible = positions.filter(({ left, top }) => left > 0 && left < width && top > 0 && top < height);
    drawPoints(positions);
    pins.style.visibility = withPins ? "" : "hidden";
    if (!withPins) return;
    const side = labelCount > 300 || width < 500 ? 44 : labelCount > SMALL_LABEL_COUNT ? 52 : 76, focused = document.activeElement;
    pins.replaceChildren(...positionPins(visible, side, width, height).sort((a, b) => a.left - b.left).map((position) => renderPin(position, side)));
    if (focused.classList.contains("pin")) (focused.isConnected ? focused : frame).focus({ preventScroll: true });
  }

  function commitView() {
    urlState.updateParams({ view: formatView(view) }, false);
    drawView();
  }

  function panView(dx, dy) {
    view = [view[0] - dx / frame.clientWidth / view[2], view[1] - dy / frame.clientHeight / view[2], view[2]];
    drawView(false);
  }

  // Zooms by `factor` about the fixed point (left, top).
  function zoomView(factor, left = frame.clientWidth / 2, top = frame.clientHeight / 2) {
    const newZoom = Math.min(Math.max(view[2] * factor, 0.5), MAX_ZOOM), shift = 1 / view[2] - 1 / newZoom;
    view = [view[0] + (left / frame.clientWidth - 0.5) * shift, view[1] + (top / frame.clientHeight - 0.5) * shift, newZoom];
    drawView(false);
    clearTimeout(commitTimer);
    commitTimer = setTimeout(commitView, 150);
  }

  function findPointAt({ offsetX, offsetY }) {
    const getDistance = ({ left, top }) => Math.hypot(left - offsetX, top - offsetY);
    return visible.filter((position) => getDistance(position) < 12).sort((a, b) => getDistance(a) - getDistance(b))[0];
  }

  function updateColours() {
    let entries;
    [colours, entries] = assignColours(map, colourBy.value, getSelectedIndex());
    legend.replaceChildren(...entries);
    drawView();
  }

  const resetView = () => { view = FULL_VIEW; commitView(); };
  const colourBy = createSelect("Colour by", "colour",
    { cluster: "visual cluster", ...(map.family && { family: data.lexical?.reference === "WordNet" ? "WordNet family" : "family" }) }, updateColours);
  const controls = createElement("div", { className: "controls" }, colourBy.node,
    map.pca_x && createSelect("Layout", "layout", { mds: "MDS", pca: "PCA" }, () => drawView()).node,
    createElement("span", {}, createToolButton("+", () => { zoomView(2); commitView(); }, "Zoom in"),
      createToolButton("−", () => { zoomView(0.5); commitView(); }, "Zoom out"), createToolButton("Show all", resetView)));
  const details = createElement("aside", { id: "details", tabIndex: 0, ariaLabel: "The selected label" });
  details.append(createReactiveView(renderDetails, ["show"]));
  const explorer = createElement("div", { className: "explorer" }, createElement("div", {}, controls, frame, legend), details);
  appendSection("map", "Map", "Labels that look alike lie close together. Click to choose and drag to move. To zoom in and see more, pinch, or hold Ctrl while you scroll.", explorer);

  updateColours();
  enableGestures(frame, { panView, zoomView, commitView });
  dots.onclick = (event) => findPointAt(event) && selectLabel(findPointAt(event).index);
  dots.onmousemove = (event) => { dots.title = findPointAt(event) ? getDisplayName(map.label[findPointAt(event).index]) : ""; };
  urlState.watchParams(["show", "view"], () => { clearTimeout(commitTimer); view = parseView(); updateColours(); });
  new ResizeObserver(() => drawView()).observe(frame);
}
