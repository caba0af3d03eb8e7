// The first screen: the open problems, the default export, the evaluation and the next commands.

const DEFERRED_VIEW_MARGIN = 120;

// A view that shows `render(await fetchValue())` without delaying the page. It keeps its previous content while
// it updates, and has at most one request in flight.
function createDeferredView(fetchValue, render, placeholder) {
  const node = createElement("div", { className: "deferred" }, createElement("p", {}, placeholder));
  let isOutdated = false, shownJson;
  async function updateContent() {
    isOutdated = true;
    if (node.ariaBusy === "true") return;
    node.ariaBusy = "true";
    try {
      while (isOutdated) {
        isOutdated = false;
        const value = await fetchValue(), json = JSON.stringify(value);
        if (json !== shownJson) node.replaceChildren(...flattenTruthy([render(value)]));
        shownJson = json;
      }
    } finally {
      node.ariaBusy = "false";
    }
  }
  // A strip that is behind the sticky header does not count as visible: an update would slow the answers below it.
  const observer = new IntersectionObserver((entries) => {
    if (!entries.at(-1).isIntersecting) return;
    observer.disconnect();
    updateContent();
  }, { rootMargin: `-${DEFERRED_VIEW_MARGIN}px 0px 0px 0px` });
  return createReactiveView(() => { shownJson === undefined ? updateContent() : observer.observe(node); return node; });
}

// Renders the `quoted` parts of one of synvis's own messages as code.
const renderMessage = (text) => text.split("`").map((part, index) => index % 2 ? createElement("code", {}, part) : part);

async function renderDatasetSizes() {
  const { tags, synsets, decisions, idle: unmatchedCount } = await dataSource.getCounts();
  const sizes = [
    [data.images, "image"], [indexByLabel.size === tags ? 0 : indexByLabel.size, "label"], [tags, "tag"],
    [synsets, "synset of several tags", "synsets of several tags"], [decisions - unmatchedCount, "decision applied", "decisions applied"],
    [unmatchedCount, "decision about a missing tag or image", "decisions about missing tags or images"],
  ];
  return sizes.map((size) => size[0] > 0 && createElement("span", {}, formatCount(...size)));
}

function renderProblemExample(kind, { images, names, note }) {
  const [firstName, secondName] = names.map(getDisplayName);
  const caption = [firstName, secondName && `${{ noise: "→", merges: "≈" }[kind] ?? "/"} ${secondName}`];
  return createElement("li", { title: joinParts(flattenTruthy(caption).join(" "), note) }, images.map((image) => createTile(image)),
    createElement("div", {}, caption.map((line) => line && createElement("span", {}, line)), createElement("small", {}, note)));
}

function renderProblem({ kind, title, unit, description, count, note, breakdown, examples }, hasDecisions) {
  const state = count === null ? "unchecked" : count ? "open" : "clear";
  const openProblem = () => kind === "failures" ? urlState.updateParams({ at: kind }) : openGrid(kind);
  const link = count > 0 && Object.assign(createLinkButton(isEditable && kind !== "failures" ? "Review" : "Show", openProblem), { title });
  const parts = Object.entries(breakdown).map(([name, partCount]) => `${formatNumber(partCount)} ${name}`);
  const status = count === null ? "Not checked." : hasDecisions && kind !== "failures" ? "None left." : "None found.";
  return createElement("li", { id: `problem-${kind}`, className: `problem ${state}` },
    createElement("div", { className: "amount" }, createElement("b", {}, count === null ? "–" : formatNumber(count)),
      count > 0 && createElement("small", {}, count === 1 ? unit : `${unit}s`)),
    createElement("div", { className: "about" }, createElement("h3", {}, title, " ", link),
      createElement("p", {}, description, parts.length > 0 && createElement("span", { className: "breakdown" }, ` ${parts.join(", ")}.`),
        count > 0 && note && ` ${note}`)),
    count > 0 ? createElement("ul", { className: "samples" }, examples.map((example) => renderProblemExample(kind, example)))
      : createElement("p", { className: "status" }, createElement("b", {}, status), note && [" ", renderMessage(note)]));
}

function renderExportSummary(summary) {
  if (!summary) return createElement("p", {}, renderMessage("A training set needs the output of `induce --features`."));
  const { keptRows, keptImages, droppedImages, dropped, protectedSplits, protectedFlaggedRows } = summary;
  const droppedRows = dropped.reduce((sum, [, count]) => sum + count, 0), totalRows = keptRows + droppedRows;
  const renderReason = ([reason, count, description]) => createElement("tr", {},
    createElement("td", {}, formatNumber(count)), createElement("td", {}, description), createElement("td", {}, createElement("code", {}, reason)));
  return [
    createElement("p", { className: "outcome" }, "It keeps ", createElement("b", {}, formatNumber(keptRows)), ` of ${formatCount(totalRows, "row")} and drops `,
      createElement("b", {}, formatNumber(droppedRows)), `, which leaves ${formatNumber(keptImages)} of ${formatCount(keptImages + droppedImages, "image")}.`),
    createElement("div", { className: "bar" }, createElement("i", { style: `width: ${100 * keptRows / (totalRows || 1)}%` })),
    dropped.length > 0 && createElement("table", {}, dropped.map(renderReason)),
    protectedSplits.length > 0 && createElement("p", {}, `Predictions drop nothing from the ${protectedSplits.length > 1 ? "splits" : "split"} ${protectedSplits.join(", ")}`,
      protectedFlaggedRows > 0 && `, so ${formatCount(protectedFlaggedRows, "flagged row there is", "flagged rows there are")} kept`, "."),
    createElement("p", {}, renderMessage("Other duplicates, quality issues and non-visual tags stay, unless you drop them in the review or pass `--dedupe`, `--drop-issues` or `--min-visualness`.")),
  ];
}

const renderCommand = (command) => createElement("code", { className: "command" }, command);

function renderEvaluation({ lines: [verdict, ...details], options, note, command }) {
  const [headline, scores] = verdict?.split(/(?<=:)/) ?? [];
  return [
    verdict && createElement("p", { className: "outcome" }, createElement("b", {}, headline), scores),
    verdict && createElement("p", {}, details.join(" "), options && [" Options: ", createElement("code", {}, options)]),
    note && createElement("p", { className: verdict ? "outdated" : "" }, renderMessage(note), command && verdict && " To update it:"),
    command && renderCommand(command),
  ];
}

function renderNextSteps({ directory, commands }) {
  const renderStep = ([name, purpose, command]) => !(isEditable && name === "review") && createElement("li", {}, purpose, renderCommand(command));
  const steps = flattenTruthy(commands.map(renderStep));
  return steps.length > 0 && [createElement("h3", {}, "Next"),
    directory && createElement("p", {}, "In the directory that contains ", createElement("code", {}, directory), ":"), createElement("ol", {}, steps)];
}

const renderProblems = ({ problems, hasDecisions }) => createElement("ul", { className: "problems" }, problems.map((problem) => renderProblem(problem, hasDecisions)));

function renderOutcomes(overview) {
  return createElement("div", { className: "outcomes" },
    createElement("div", { id: "export-summary" }, createElement("h3", {}, "The default export"), renderExportSummary(overview.export)),
    createElement("div", { id: "evaluation" }, createElement("h3", {}, "Did cleaning help?"), renderEvaluation(overview.evaluation)),
    createElement("div", { id: "next-steps" }, renderNextSteps(overview.nextSteps)));
}

function drawOverview() {
  document.title = `${data.datasetName} · synvis ${isEditable ? "review" : "report"}`;
  const sizes = Object.assign(createReactiveView(renderDatasetSizes), { className: "sizes" });
  const definitions = ["A ", createElement("dfn", {}, "synset"), " is a set of tags that mean the same, such as plane and aeroplane; exports give them one label. A ",
    createElement("dfn", {}, "row"), " is an image with one of its tags."];
  const createPart = (part, render, placeholder) =>
    Object.assign(createDeferredView(() => isEditable ? getJson("overview", { part }) : data.answers.overview, render, placeholder), { id: `overview-${part}` });
  const heading = appendSection("overview", "Overview", definitions, createPart("problems", renderProblems, "Counting the problems…"),
    createPart("outcomes", renderOutcomes, "Counting the rows of the default export…")).querySelector("h2");
  heading.textContent = data.datasetName;
  heading.after(sizes);
}
