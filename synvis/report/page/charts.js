// The heatmap, the comparison with WordNet or the user's reference, and the training curves.

const AXIS_STYLE = { gridcolor: "#eef0f4", zeroline: false, automargin: true };
const MAX_HEATMAP_TICKS = 50;

const escapePlotText = (text) => String(text).replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");

const isTouchScreen = () => matchMedia("(pointer: coarse)").matches;

function drawPlot(node, traces, layout) {
  const font = { family: getComputedStyle(document.body).fontFamily, size: 12, color: "#1c2330" };
  const buttons = [["zoomIn2d", "zoomOut2d", "resetScale2d"]];
  const dragmode = isTouchScreen() ? false : "zoom"; // touch input scrolls the page
  return Plotly.react(node, traces, { font, dragmode, showlegend: false, hovermode: "closest", ...layout },
    { responsive: true, displaylogo: false, doubleClick: "reset", showTips: false, displayModeBar: isTouchScreen() || "hover", modeBarButtons: buttons });
}

// WebGL renders many points faster, if it is hardware-accelerated.
function chooseScatterType(points) {
  const options = { failIfMajorPerformanceCaveat: true };
  return points > 3000 && document.createElement("canvas").getContext("webgl", options) ? "scattergl" : "scatter";
}

async function drawHeatmap(heatmap) {
  const chart = createElement("div", { className: "wide" }), labelCount = heatmap.labels.length;
  const selectedPair = createElement("p", { className: "selected-pair", role: "status" }, "Click a cell for links to its two labels.");
  const subsampleNote = labelCount < heatmap.of ? ` It shows ${labelCount} of the ${formatNumber(heatmap.of)} labels, evenly spaced along the tree.` : "";
  appendSection("heatmap", "Distances", `The visual distance of each pair, in the order of the average-linkage tree. Dark is near. Drag to zoom in, and double-click to zoom out.${subsampleNote}`,
    selectedPair, createElement("div", { className: "scroll", tabIndex: 0 }, chart));
  const names = heatmap.labels.map((label) => escapePlotText(getDisplayName(label).slice(0, 28)));
  // Exclude the diagonal and the lowest distances from the colour range, to preserve contrast.
  const sorted = Float32Array.from(heatmap.matrix.flatMap((matrixRow, index) => matrixRow.slice(0, index))).sort();
  // Returns the ticks that name the labels within an axis's `range`: all of them, or evenly spaced ones if there are too many.
  function selectTicks(range) {
    const indices = [...names.keys()].filter((index) => index >= Math.min(...range) && index <= Math.max(...range));
    const tickvals = indices.filter((_, offset) => offset % Math.ceil(indices.length / MAX_HEATMAP_TICKS) === 0);
    return { tickvals, ticktext: tickvals.map((index) => names[index]), tickfont: { size: indices.length > 30 ? 9 : 12 } };
  }
  const fullRange = [-0.5, labelCount - 0.5];
  const labelAxis = { ...selectTicks(fullRange), tickmode: "array", ticks: "", showgrid: false, zeroline: false, automargin: true };
  await drawPlot(chart, [
    { x: heatmap.x, y: heatmap.y, yaxis: "y2", mode: "lines", line: { color: "#66707f", width: 1 }, hoverinfo: "skip" },
    {
      type: "heatmap", z: heatmap.matrix, zmin: sorted[Math.floor(sorted.length * 0.005)], zmax: sorted.at(-1),
      colorscale: [[0, "#0d2259"], [0.35, "#2166ac"], [0.65, "#6fc2c5"], [1, "#fbfde8"]],
      text: names.map((a) => names.map((b) => `${a} – ${b}`)), hovertemplate: "%{text}: %{z:.3f}<extra></extra>",
      colorbar: { thickness: 12, len: 0.8, y: 0.4, outlinewidth: 0 },
    },
  ], {
    height: labelCount > 30 ? 900 : 620, margin: { t: 10, r: 10 },
    xaxis: { ...labelAxis, range: [...fullRange], tickangle: -45 },
    yaxis: { ...labelAxis, domain: [0, 0.8], range: fullRange.toReversed() },
    yaxis2: { ...AXIS_STYLE, domain: [0.805, 1], fixedrange: true, nticks: 4 },
  });
  chart.on("plotly_relayout", (changes) => {
    if (!Object.keys(changes).some((key) => key.includes("range"))) return;
    const updates = ["xaxis", "yaxis"].flatMap((axis) =>
      Object.entries(selectTicks(chart.layout[axis].range)).map(([key, value]) => [`${axis}.${key}`, value]));
    const [left, right] = chart.layout.xaxis.range;
    if (isTouchScreen()) updates.push(["dragmode", right - left < labelCount - 0.5 && "pan"]); // touch input pans only a zoomed chart
    Plotly.relayout(chart, Object.fromEntries(updates));
  });
  // The browser's click count follows the system's double-click interval; Plotly's own has a fixed 300 ms.
  chart.addEventListener("mousedown", (event) => {
    if (event.detail !== 2 || !event.target.matches(".nsewdrag")) return;
    event.stopPropagation();
    Plotly.relayout(chart, { "xaxis.range": [...fullRange], "yaxis.range": fullRange.toReversed() });
  }, true);
  // A click must not navigate, since it may be the first of a double click.
  chart.on("plotly_click", ({ points: [{ x, y, z }] }) =>
    selectedPair.replaceChildren(createTagLink(heatmap.labels[y]), " – ", createTagLink(heatmap.labels[x]), `: ${z.toFixed(3)}`));
}

async function drawLexical({ reference, measures, pairs, disagreements, tables }) {
  const chart = createElement("div");
  const kinds = { "look alike": [`Look alike, far apart in ${reference}`, PALETTE[2]], "look different": [`Near in ${reference}, look different`, PALETTE[3]] };
  const filterByKind = (kind) => disagreements.filter((pair) => pair.kind === kind);
  const formatPair = (a, b) => escapePlotText(`${getDisplayName(a)} – ${getDisplayName(b)}`);

  function drawScatter() {
    const measure = menu.value;
    const highlightTraces = Object.entries(kinds).map(([kind, [name, color]]) => {
      const examples = filterByKind(kind).slice(0, Math.min(20, Math.ceil(pairs.visual.length / 12)));
      return { name, x: examples.map((pair) => pair[measure]), y: examples.map((pair) => pair.visual),
        text: examples.map((pair) => formatPair(pair.label_a, pair.label_b)), marker: { color, size: 9 } };
    });
    const isSparse = pairs.visual.length < 500;
    const baseTrace = {
      name: pairs.sampled[0] ? `A sample of ${formatNumber(pairs.visual.length)} pairs` : "All pairs", type: chooseScatterType(pairs.visual.length),
      x: pairs[measure], y: pairs.visual, text: pairs.label_a.map((label, index) => formatPair(label, pairs.label_b[index])),
      marker: { color: PALETTE[0], size: isSparse ? 8 : 4, opacity: isSparse ? 0.6 : 0.3 },
    };
    return drawPlot(chart, [baseTrace, ...highlightTraces].map((trace) => ({ mode: "markers", hoverinfo: "text", ...trace })), {
      height: 460, margin: { t: 30, r: 10 }, showlegend: true, legend: { orientation: "h", y: 1.02, yanchor: "bottom" },
      xaxis: { ...AXIS_STYLE, title: { text: `${measures[measure]} distance` } }, yaxis: { ...AXIS_STYLE, title: { text: "visual distance" } },
    });
  }

  const [[primaryMeasure, title]] = Object.entries(measures);
  const renderPair = (pair) => createElement("div", { className: "pair" },
    [pair.label_a, pair.label_b].map((label) => createLabelRow(label, "")),
    createElement("small", {}, `visual ${pair.visual.toFixed(2)} · ${title} ${pair[primaryMeasure].toFixed(2)}`));
  const lists = await Promise.all(Object.entries(kinds).map(async ([kind, [title]]) =>
    createElement("div", {}, createElement("h3", {}, title), await createPagedList(createArrayPager(filterByKind(kind)), 6, renderPair))));
  const menu = createSelect("Measure", "measure", measures, drawScatter);
  appendSection("lexical", `Against ${reference}`, `How far apart two labels look, against how far apart ${reference} puts them.`,
    createElement("div", { className: "columns" }, pairs && createElement("div", {}, menu.node, chart), tables.slice(0, 1).map(createTitledTable)),
    createElement("div", { className: "columns" }, lists), createElement("div", { className: "columns" }, tables.slice(1).map(createTitledTable)));
  if (pairs) await drawScatter();
}

async function drawTraining(history) {
  const bestEpoch = history.findLast((epoch) => epoch.best).epoch;
  const curves = { loss: "triplet loss", validation_precision: "validation average precision" };
  const charts = Object.keys(curves).map(() => createElement("div"));
  appendSection("training", "Training", `Epoch ${bestEpoch} was kept. Epoch 0 is the model's start, before any step.`,
    createElement("div", { className: "columns" }, charts));
  await Promise.all(Object.entries(curves).map(([column, text], index) =>
    drawPlot(charts[index], [{ x: history.map((epoch) => epoch.epoch), y: history.map((epoch) => epoch[column]), mode: "lines+markers",
      line: { color: PALETTE[index * 3] } }], {
      height: 280, margin: { t: 10, r: 10 }, yaxis: { ...AXIS_STYLE, title: { text } },
      xaxis: { ...AXIS_STYLE, title: { text: "epoch" }, range: [-0.3, history.length - 0.7], dtick: Math.ceil(history.length / 12) },
    })));
}
