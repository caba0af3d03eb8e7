// Synset cards, with the parent and children, and the confidence, reason and visualness of each member.

// A button that saves the decision from `getDecision`, unless that is falsy.
// It ignores clicks while it runs, and after a save, when its card is stale.
function createCardButton(text, title, getDecision) {
  const button = createToolButton(text, async (event) => {
    if (event.detail > 1 || button.ariaDisabled === "true") return;
    let isSaved = false;
    button.ariaDisabled = true;
    try {
      const decision = await getDecision();
      isSaved = decision && await saveDecisions([decision]);
    } finally {
      button.ariaDisabled = Boolean(isSaved);
    }
  }, title);
  return button;
}

const createMergeButton = (tag, other) => createCardButton("Merge", `Merge with ${other}`, () => ["merge", tag, other, ""]);

function createSynsetButtons(name, tag) {
  const createPromptButton = (text, action, promptForOther) => createCardButton(text, "", async () => {
    const other = await promptForOther();
    return other && [action, tag, other, ""];
  });
  const displayName = getDisplayName(name);
  return createElement("span", { className: "tools" },
    createPromptButton("Rename…", "rename", () => promptForText("The synset's name:", name)),
    createPromptButton("Merge…", "merge", () => promptForTag(`Merge ${displayName} with the tag or synset:`)),
    createPromptButton("Parent…", "parent", () => promptForTag(`${displayName} is a kind of:`)));
}

function createMemberButtons([tag, , , , isDropped], members) {
  return createElement("span", { className: "tools" },
    members.length > 1 && createCardButton("Take out", `Take out ${tag}; the other tags stay together`, () => ["detach", tag, "", ""]),
    isDropped ? createCardButton("Keep", `Keep ${tag} in exports`, () => ["keep_tag", tag, "", ""])
      : createCardButton("Drop", `Drop ${tag} from exports`, () => ["drop_tag", tag, "", ""]));
}

// The reason to doubt that a tag is alone: its most probable open suggestion.
function renderSingletonDoubt([tag, other, probability, reason], withButton) {
  return createElement("div", { className: "line doubt" },
    createElement("span", { className: "why" }, "Alone, but perhaps the same as ", createTagLink(other), ` (${joinParts(reason, probability?.toFixed(2))})`),
    withButton && createElement("span", { className: "tools" }, createMergeButton(tag, other)));
}

async function renderMember(members, member, withImages) {
  const [tag, confidence, nearest, reason, isDropped, visualness] = member;
  const images = await createGallery(tag, 5);
  const explanation = members.length > 1 && nearest !== null ? [reason ?? "closest", reason ? ", with " : " to ", getDisplayName(nearest)] : reason;
  return createElement("div", { className: "member" },
    createElement("div", { className: "line" },
      createElement("span", {}, createElement(isDropped ? "s" : "b", { title: tag }, getDisplayName(tag)), " ", images.countLabel,
        images.countLabel.hasChildNodes() && createElement("small", {}, " · ",
          Object.assign(createLinkButton("grid", () => openGrid("tag", { tag })), { ariaLabel: `Open the grid of ${getDisplayName(tag)}` })),
        visualness !== null && createElement("small", { className: "visualness", title: "How much the tag says about the picture, from 0 to 1" },
          ` · visualness ${visualness.toFixed(2)}`)),
      confidence !== null && [createElement("meter", { value: confidence, low: 0.6, optimum: 1, title: "confidence" }),
        createElement("small", {}, confidence.toFixed(2))]),
    createElement("div", { className: "line" }, createElement("span", { className: "why" }, explanation, isDropped && " (left out of exports)"),
      isEditable && createMemberButtons(member, members)),
    withImages && images.node);
}

// Renders `synsets`, each a [tag, name], as links after `caption` and before `button`.
async function renderRelatedSynsets(className, caption, synsets, button) {
  const createLink = ([tag, name]) => createLabelLink(tag, getDisplayName(name));
  synsets.forEach(([tag, name]) => rememberSynsetName(name, tag));
  return synsets.length > 0 && createElement("div", { className: `related ${className}` }, createElement("small", {}, caption),
    await createPagedList(createArrayPager(synsets), 12, createLink, "links"),
    button && createElement("span", { className: "tools" }, button));
}

async function renderSynsetCard(tag, { withImages = true, withSuggestions = false } = {}) {
  const [[name, members], [parents, children]] = await Promise.all([dataSource.getSynset(tag), dataSource.getRelatedSynsets(tag)]);
  const isSingleton = members.length === 1, firstTag = members[0][0];
  const suggestions = withSuggestions || isSingleton ? (await dataSource.getItems("merges", 0, 5, tag)).items : [];
  const removeParentButton = isEditable && createCardButton("Remove", `Remove the parent of ${name}`, () => ["parent", firstTag, "", ""]);
  rememberSynsetName(name, firstTag);
  const initialCount = Math.max(8, withSuggestions ? members.findIndex(([member]) => member === tag) + 1 : 0);
  const renderSuggestion = ([memberTag, other, probability, reason]) => createElement("div", { className: "line" },
    createLabelRow(other, joinParts(reason, probability?.toFixed(2))),
    isEditable && createMergeButton(memberTag, other));
  return createElement("div", { className: "card" },
    createElement("div", { className: "line" }, createElement("h3", {}, getDisplayName(name)), isEditable && createSynsetButtons(name, firstTag)),
    await renderRelatedSynsets("parent", "Parent", parents, removeParentButton), await renderRelatedSynsets("children", "Children", children),
    await createPagedList(createArrayPager(members), 8, (member) => renderMember(members, member, withImages), "", initialCount),
    isSingleton && suggestions.length > 0 && renderSingletonDoubt(suggestions[0], isEditable && !withSuggestions),
    withSuggestions && suggestions.length > 0 && [createElement("h4", {}, "Suggested, not merged"), suggestions.map(renderSuggestion)]);
}

function drawSynsets() {
  const note = createReactiveView(async () => {
    const { synsets, alone: singletonCount } = await dataSource.getCounts();
    return `${formatCount(synsets, "synset")}, and ${formatCount(singletonCount, "tag")} alone. The bar is the confidence that a tag belongs with its synonyms.`
      + (data.images ? " The number on an image is how well it fits its tag; likely noise is framed in red." : "");
  });
  const order = createSelect("Order", "order", { largest: "largest first", doubtful: "doubtful first", noisiest: "noisiest first" }, () => {});
  const selectedCard = createReactiveView(() => knownTags.has(urlState.getParam("show")) && renderSynsetCard(urlState.getParam("show"),
    { withSuggestions: true }), ["show"]);
  selectedCard.id = "found";
  appendSection("synsets", "Synsets", note, selectedCard, createElement("div", { className: "controls" }, order.node),
    createCatalogList(() => [order.value], ["order"], 12, (tag) => renderSynsetCard(tag), "cards"), data.metrics.map(createTitledTable));
}
