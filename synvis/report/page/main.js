// Draws the sections that have data.

const CHART_DELAY_MS = 1000;

function drawFailures(causes) {
  const lists = causes.map((cause) => createElement("details", {},
    createElement("summary", {}, createElement("b", {}, formatNumber(cause.count)), ` ${cause.title}`,
      cause.count > cause.rows.length && ` (the first ${cause.rows.length} are listed)`),
    createTable(cause)));
  appendSection("failures", "Failed images", causes.length ? "These rows have no features. The errors table lists them all." : "None: every image was read.", lists);
}

function drawExperiments({ tables, figures }) {
  appendSection("experiments", "Experiments", "Test scores in percent: mean and deviation over seeds.", tables.map(createTitledTable),
    figures.map((src) => createElement("img", { src, className: "figure", alt: "A figure of the study" })));
}

// Calls `draw` if `hasData`. An error is displayed in the section `id`, and affects no other section.
async function drawSection(id, title, hasData, draw) {
  try {
    if (hasData) await draw();
  } catch (error) {
    console.error(error);
    (findSection(id) ?? appendSection(id, title)).append(createErrorMessage(error));
  }
}

async function drawPage() {
  enableMenu();
  enableScrollTarget();
  enableFocusRestoration();
  enableSearch();
  openUrl();
  let counts = {};
  try {
    counts = await dataSource.getCounts();
  } catch (error) {
    document.querySelector("main").append(createErrorMessage(error));
  }
  if (data.imagesWithoutFiles) {
    document.querySelector("main").append(createElement("p", { id: "without-files" },
      `${formatCount(data.imagesWithoutFiles, "image")} came as vectors without a file. Select a gray placeholder to see its id.`));
  }
  // Each of these appends its section synchronously, so they load concurrently and stay in order.
  const drawPromises = [
    drawSection("overview", "Overview", true, drawOverview),
    drawSection("review", "Review", isEditable, () => drawReview(counts)),
    drawSection("grid", "Grid", data.images || counts.tags, drawGrid),
    drawSection("synsets", "Synsets", counts.tags, drawSynsets),
    drawSection("suggestions", "Suggestions", counts.merges, drawSuggestions),
    drawSection("noise", "Noise", counts.rows, drawNoise),
    drawSection("duplicates", "Duplicates", data.deduplicated, drawDuplicates),
    drawSection("hierarchy", "Hierarchy", counts.tags, drawHierarchy),
    drawSection("tags", "Tags", counts.tags, drawTagTable),
    drawSection("map", "Map", data.map, () => drawMap(data.map)),
  ];
  enableViewer();
  enableListKeys(); // after the sections' listeners, which take precedence
  // Plotly blocks the main thread, so the first screen is painted before it starts, unless one of its views is slow.
  const waitForViews = () => Promise.allSettled([...drawPromises, ...reactiveViews.map((view) => view.renderPromise)]);
  await Promise.race([waitForViews(), new Promise((resolve) => setTimeout(resolve, CHART_DELAY_MS))]);
  await new Promise((resolve) => setTimeout(resolve));
  await drawSection("heatmap", "Distances", data.heatmap, () => drawHeatmap(data.heatmap));
  await drawSection("lexical", "Comparison", data.lexical, () => drawLexical(data.lexical));
  await drawSection("training", "Training", data.training?.length, () => drawTraining(data.training));
  await drawSection("experiments", "Experiments", data.experiments, () => drawExperiments(data.experiments));
  await drawSection("failures", "Failed images", data.failures, () => drawFailures(data.failures));
  await drawSection("decisions", "Decisions", isEditable, drawDecisions);
  await waitForViews();
  if (scrollTarget && !findSection(scrollTarget.id)) showNotification(true, "This page has no section ", createElement("q", {}, scrollTarget.id), ".");
  alignScrollTarget();
  markCurrentSection();
  document.body.dataset.ready = "true";
}

drawPage();
