// The grid: select items of one list, and answer them, and optionally all the others, in one batch.

const GRID_PAGE_SIZE = 100, GRID_MAX_CACHED_PAGES = 20, GRID_SEQUENCE_LENGTH = 1000;
const GRID_MAX_UNCONFIRMED_UNSEEN = 50;
// Each action is [key, answer for the selected items, answer for the rest].
const GRID_ACTIONS = [["Y", "yes"], ["N", "no"], ["R", "suggested"], ["T", "retag"], ["⇧Y", "yes", "no"], ["⇧N", "no", "yes"]];

function openGrid(kind, { tag = null, issue = null } = {}) {
  urlState.updateParams({ grid: kind, tag, issue, at: "grid", image: null });
}

class GridController {
  source = isEditable ? createServerGridSource() : createEmbeddedGridSource(data.answers.grids);
  viewport = new GridViewport((...args) => this.updateCell(...args));
  description = createElement("p");
  message = createElement("p", { className: "grid-message" });
  status = createElement("span", { className: "grid-status", role: "status" });
  buttons = GRID_ACTIONS.map(([key, answer, rest]) => createGridButton(key, "", (event) => event.detail > 1 || this.answerSelection(answer, rest)));
  fillButton = createLinkButton("Fill between the last two", () => this.changeSelection((s) => { s.extendRange(s.previousAnchorIndex); s.clearAnchor(); }));
  bar = createElement("div", { className: "grid-bar", hidden: true },
    createElement("div", { className: "grid-actions" }, this.buttons),
    createElement("div", { className: "grid-summary" }, this.status, this.fillButton,
      createLinkButton("Select all", () => this.changeSelection((s) => s.setAll(true))),
      createLinkButton("Clear", () => this.changeSelection((s) => s.setAll(false)))));
  defaultKind = "noise";
  list = null; // {query, header, selection, pages}: what the cells show
  latestLoadId = 0;
  isBusy = false;

  getQuery = () => {
    const kind = Object.hasOwn(GRID_KINDS, urlState.getParam("grid")) ? urlState.getParam("grid") : this.defaultKind;
    return { kind, tag: urlState.getParam("tag"), issue: kind === "quality" ? urlState.getParam("issue") : null };
  };

  isCurrentQuery = (query) => JSON.stringify(query) === JSON.stringify(this.getQuery());

  // Loads the list that the URL names. If it is a new version of the displayed list, the selection follows its items.
  async loadList() {
    const query = this.getQuery(), loadId = ++this.latestLoadId, previous = this.list && this.isCurrentQuery(this.list.query) ? this.list : null;
    const header = await this.source.getHeader(query, previous?.header.digest);
    const list = { query, header, selection: new GridSelection(header), pages: new Map() };
    const { columnCount, rowHeight, top } = this.viewport.measure();
    const firstIndex = previous ? Math.min(Math.floor(top / rowHeight) * columnCount, header.total) : 0;
    await this.loadPage(list, Math.floor(firstIndex / GRID_PAGE_SIZE));
    if (loadId !== this.latestLoadId) return;
    if (previous) list.selection.inheritState(previous.selection, header.runs ?? []);
    else this.viewport.node.scrollTop = 0;
    this.list = list;
    this.description.textContent = GRID_KINDS[query.kind].note;
    this.message.textContent = this.describeList();
    this.viewport.focusIndex = list.selection.focusIndex;
    this.viewport.reset(header.total, GRID_KINDS[query.kind].layout);
    this.updateBar();
  }

  describeList() {
    const { query: { kind, tag }, header: { total, isTruncated } } = this.list;
    if (kind === "tag" && tag === null) return "Choose a tag to see its images.";
    if (isTruncated) return `This file holds ${formatNumber(total)} of these, and there may be more. synvis review has them all.`;
    if (tag !== null && !total && !knownTags.has(tag) && !indexByLabel.has(tag)) return `There is no tag “${tag}”.`;
    return total ? "" : `Nothing is left here${tag === null ? "" : ` for ${getDisplayName(tag)}`}.`;
  }

  async loadPage(list, pageIndex) {
    const { pages, query, header } = list;
    pages.set(pageIndex, null);
    if (pages.size > GRID_MAX_CACHED_PAGES) pages.delete(pages.keys().next().value);
    const { items, digest } = await this.source.getItems(query, pageIndex * GRID_PAGE_SIZE, GRID_PAGE_SIZE);
    if (digest !== header.digest) return this.loadList();
    pages.set(pageIndex, items);
    if (list === this.list) this.viewport.render();
  }

  updateCell(cell, index, isVisible) {
    const { query, header, selection, pages } = this.list, pageIndex = Math.floor(index / GRID_PAGE_SIZE);
    if (isEditable) cell.ariaSelected = selection.selected[index] === 1;
    if (!cell.hasChildNodes()) {
      if (!pages.has(pageIndex)) this.loadPage(this.list, pageIndex);
      const item = pages.get(pageIndex)?.[index % GRID_PAGE_SIZE];
      if (!item) return;
      cell.append(...renderGridItem(item, query.kind, header.protected[index] === "1"));
    }
    if (isVisible) selection.seen[index] = 1;
  }

  formatAction(answer, rest) {
    const { query, header: { answers }, selection } = this.list, count = formatNumber(selection.countItems(answer).total);
    const { caption } = answers[answer], suffix = { suggested: " as suggested", retag: " to…" }[answer] ?? "";
    const restCount = rest && formatNumber(selection.countItems(rest, true).total);
    if (GRID_KINDS[query.kind].hasNounAnswers) return `${caption} (${count})${rest ? `; the rest: ${answers[rest].caption} (${restCount})` : ""}`;
    return `${caption} ${count}${suffix}${rest ? `, ${answers[rest].caption.toLowerCase()} the rest (${restCount})` : ""}`;
  }

  updateBar() {
    const { header, selection } = this.list;
    this.bar.hidden = !isEditable || !header.total;
    if (this.bar.hidden) return;
    GRID_ACTIONS.forEach(([, answer, rest], index) => {
      const button = this.buttons[index];
      button.hidden = !header.answers[answer];
      if (button.hidden) return;
      button.firstChild.textContent = this.formatAction(answer, rest);
      button.ariaDisabled = !selection.countItems(rest ?? answer, Boolean(rest)).total;
    });
    const selectedCount = selection.listRanges().reduce((sum, [start, stop]) => sum + stop - start, 0);
    const changingAnswer = header.answers.yes.changesRows ? "yes" : "no", { omittedProtected } = selection.countItems(changingAnswer, true);
    this.status.textContent = joinParts(`${formatNumber(selectedCount)} of ${formatNumber(header.total)} selected`, omittedProtected > 0
      && `“${header.answers[changingAnswer].caption} the rest” skips ${formatNumber(omittedProtected)} in validation or test`);
    this.fillButton.hidden = !selection.canFillRange;
  }

  changeSelection(change) {
    if (!this.list || !isEditable) return;
    change(this.list.selection);
    this.viewport.render();
    this.updateBar();
  }

  moveFocus(index) {
    this.viewport.focusIndex = this.list.selection.focusIndex = index;
    this.viewport.render();
    this.viewport.focusCell();
  }

  confirmUnseenItems(answer, rest) {
    const { selection } = this.list, counts = selection.countItems(answer);
    const unseenCount = counts.unseen + (rest ? selection.countItems(rest, true).unseen : 0);
    if (unseenCount <= GRID_MAX_UNCONFIRMED_UNSEEN && !counts.unseenProtected) return true;
    return confirmGridBatch(`${this.formatAction(answer, rest)}? You have not seen ${formatNumber(unseenCount)} of these.`
      + (counts.unseenProtected ? ` Of those, ${formatNumber(counts.unseenProtected)} would change validation or test rows.` : ""));
  }

  async answerSelection(answer, rest) {
    const { list } = this, { query, header, selection } = list;
    if (this.isBusy || !header.answers[answer] || !header.total || !this.isCurrentQuery(query)) return;
    if (!selection.countItems(answer).total && !(rest && selection.countItems(rest, true).total)) {
      return showNotification(false, selection.selected.includes(1) ? "That answer applies to no selected item." : "Select items first, with a click or Space.");
    }
    const body = { ...query, digest: header.digest, ranges: selection.listRanges(), answer, rest };
    this.isBusy = true;
    try {
      if (!await this.confirmUnseenItems(answer, rest)) return;
      if (answer === "retag") {
        body.newTag = await promptForTag(`The right tag for ${formatCount(selection.countItems(answer).total, "image")}:`, { allowNew: true });
        if (body.newTag === null) return;
      }
      if (!await saveBatch("grid/decide", body, { onUndo: () => this.restoreSelection(body, selection) })) return;
      this.changeSelection((current) => current.setAll(false));
      this.viewport.scrollToFocus();
      if (!document.querySelector("dialog[open]")) this.viewport.focusCell();
    } catch (error) {
      if (error instanceof RequestError) await this.loadList();
      throw error;
    } finally {
      this.isBusy = false;
    }
  }

  // After an undo, returns to the list of the request `body`, and selects its items again if that list is unchanged.
  async restoreSelection({ kind, tag, issue, digest, ranges }, { seen, focusIndex }) {
    if (!isOutOfView(this.viewport.node.parentElement)) urlState.updateParams({ grid: kind, tag, issue }, false);
    await this.loadList();
    if (this.list.header.digest !== digest) return;
    this.viewport.focusIndex = focusIndex;
    this.changeSelection((selection) => {
      Object.assign(selection, { seen, focusIndex }).setAll(false);
      for (const range of ranges) selection.selected.fill(1, ...range);
    });
    const hadFocus = this.viewport.node.contains(document.activeElement);
    this.viewport.scrollToFocus();
    if (hadFocus) this.viewport.focusCell();
  }

  // The viewer steps through a copy of the nearby items, because its answers remove items from the list.
  async enlargeImage(cell, button = cell?.querySelector(".grid-enlarge")) {
    if (!button) return;
    const { query } = this.list, image = Number(button.value), index = this.viewport.getCellIndex(cell);
    const start = Math.max(index - GRID_SEQUENCE_LENGTH / 2, 0);
    const items = GRID_KINDS[query.kind].layout.startsWith("image") ? (await this.source.getItems(query, start, GRID_SEQUENCE_LENGTH)).items : [];
    const listEntries = ({ images, tags }) => images.map((other) => ({ image: other, tag: images.length === 1 && tags.length === 1 ? tags[0] : null }));
    const entries = items.flatMap(listEntries), offset = items.slice(0, index - start).flatMap(listEntries).length;
    const entryIndex = entries.findIndex((entry, other) => other >= offset && entry.image === image);
    openViewer(image, entryIndex < 0 ? null : { getLength: () => entries.length, getItem: async (other) => entries[other], index: entryIndex });
  }

  handleClick(event) {
    const cell = event.target.closest(".grid-cell"), button = event.target.closest(".grid-thumbnail")?.querySelector(".grid-enlarge");
    if (!cell) return;
    const index = this.viewport.getCellIndex(cell), previousIndex = this.viewport.focusIndex;
    this.moveFocus(index);
    if (!isEditable || event.target === button) return this.enlargeImage(cell, button);
    this.changeSelection((selection) => event.shiftKey ? selection.extendRange(index, previousIndex) : selection.toggleItem(index));
  }

  // Returns the handler of the keyboard event, or a falsy value if the key is not the grid's.
  findKeyHandler({ key, shiftKey, ctrlKey, metaKey, altKey, repeat, target }) {
    const { viewport } = this, letter = key.toUpperCase(), isOnControl = target.matches("button, a"), isOnCell = target.matches(".grid-cell");
    if (!this.list || altKey || target.matches("input, select, textarea")) return null;
    if (ctrlKey || metaKey) return letter === "A" && isEditable && (() => this.changeSelection((selection) => selection.setAll(true)));
    const nextIndex = viewport.total && !target.closest(".grid-trusted") ? viewport.findAdjacentIndex(key) : undefined;
    if (nextIndex !== undefined) {
      return () => {
        const previousIndex = viewport.focusIndex;
        this.moveFocus(isOnCell || shiftKey ? nextIndex : previousIndex);
        viewport.scrollToFocus();
        viewport.getFocusedCell().scrollIntoView({ block: "nearest" });
        if (shiftKey) this.changeSelection((selection) => selection.extendRange(nextIndex, previousIndex));
        else if (!this.list.selection.selected[viewport.focusIndex]) this.changeSelection((selection) => selection.clearAnchor());
      };
    }
    const action = GRID_ACTIONS.find(([actionKey]) => actionKey === `${shiftKey ? "⇧" : ""}${letter}`);
    if (action) return isEditable && !repeat && (() => this.answerSelection(action[1], action[2]));
    if (key === " " && isEditable && viewport.total && !isOnControl) {
      return () => {
        this.moveFocus(viewport.focusIndex);
        if (!repeat) this.changeSelection((selection) => selection.toggleItem(viewport.focusIndex));
      };
    }
    if (key === "Enter") return isOnCell && !repeat && (() => this.enlargeImage(target));
    if (key === "Escape") return () => this.changeSelection((selection) => selection.setAll(false));
    return !repeat && { F: knownTags.size > 0 && this.filter.chooseTag, J: this.filter.openNextTag }[letter];
  }
}

async function drawGrid() {
  const grid = new GridController(), body = createElement("div", { className: "grid-body" }, grid.bar, grid.message, grid.viewport.node);
  const help = isEditable && createElement("p", { className: "grid-help" },
    "Click or Space selects; Shift extends; Ctrl+A selects all; Escape clears; arrows move; Enter enlarges; U undoes a whole batch.");
  const section = appendSection("grid", "Grid", isEditable ? "Select some items, then answer them, or them and all the rest." : "To answer these in bulk, run synvis review.", body, help);
  const { kinds } = await grid.source.getCounts(null);
  grid.defaultKind = Object.keys(GRID_KINDS).find((kind) => kinds[kind]) ?? grid.defaultKind;
  grid.filter = createGridTagFilter(grid.source, grid.getQuery);
  body.before(createGridKindSelector(grid.source, grid.getQuery), grid.description, grid.filter.node);
  grid.viewport.node.onclick = (event) => grid.handleClick(event);

  addEventListener("keydown", (event) => {
    const focusedSection = event.target.closest("section, dialog, header");
    const isActive = focusedSection ? focusedSection === section : document.elementFromPoint(innerWidth / 2, innerHeight / 2)?.closest("section") === section;
    const handleKey = isActive && !isOutOfView(section) && (!isOutOfView(body) || !/^[ynrt]$/i.test(event.key)) && grid.findKeyHandler(event);
    if (!handleKey) return;
    event.preventDefault();
    event.stopImmediatePropagation();
    handleKey();
  }, true);

  // A list that is out of view is loaded when it scrolls into view, so that it delays no other answer.
  let isIntersecting = true, isStale = false;
  const refreshList = () => (isStale = !isIntersecting) || grid.loadList();
  new IntersectionObserver((entries) => {
    ({ isIntersecting } = entries.at(-1));
    if (isStale) refreshList();
  }).observe(section);
  addEventListener("scroll", () => isIntersecting && grid.viewport.render(), { passive: true });
  urlState.watchParams(["grid", "tag", "issue"], refreshList);
  let refreshTimerId;
  if (isEditable) onDecisionsChange(() => {
    clearTimeout(refreshTimerId);
    if ((document.activeElement?.closest("section") ?? section) === section) return refreshList();
    refreshTimerId = setTimeout(refreshList, REFRESH_DELAY_MS); // the section with the focus renders first
  });
  await grid.loadList();
}
