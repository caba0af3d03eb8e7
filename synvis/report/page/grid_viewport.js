// A scrolling grid of equal cells. Only the cells near the viewport, and the focused one, are in the DOM.

const GRID_MAX_SCROLL_HEIGHT = 10_000_000; // browsers limit an element's height
const GRID_OVERSCAN_ROWS = 2, GRID_GAP = 6, GRID_CELL_PADDING = 5, GRID_CAPTION_HEIGHT = 17;
// A cell's minimum width, and the number of square thumbnails across it.
const GRID_LAYOUTS = { "image": [132, 1], "image-pair": [250, 2], "tag": [340, 6], "tag-pair": [340, 6] };

class GridViewport {
  #cells = new Map();
  #canvas = createElement("div", { className: "grid-canvas", role: "listbox", ariaLabel: "Items", ariaMultiSelectable: isEditable });
  node = createElement("div", { className: "grid-viewport", tabIndex: -1, onscroll: () => this.render() }, this.#canvas);
  total = 0;
  layout = "image";
  focusIndex = 0;

  // `updateCell(cell, index, isVisible)` fills a cell, and is called again at every render.
  constructor(updateCell) {
    this.updateCell = updateCell;
    new ResizeObserver(() => requestAnimationFrame(() => this.render())).observe(this.node);
  }

  measure() {
    const [minWidth, thumbnailCount] = GRID_LAYOUTS[this.layout], width = this.node.clientWidth;
    const columnCount = Math.max(Math.floor(width / minWidth), this.layout === "image" ? 3 : 1), columnWidth = width / columnCount;
    const thumbnailSide = data.images > 0 ? (columnWidth - GRID_GAP - 2 * GRID_CELL_PADDING) / thumbnailCount : 0;
    const rowHeight = Math.ceil(thumbnailSide) + 2 * (GRID_CAPTION_HEIGHT + GRID_CELL_PADDING) + GRID_GAP;
    const contentHeight = Math.ceil(this.total / columnCount) * rowHeight, scrollHeight = Math.min(contentHeight, GRID_MAX_SCROLL_HEIGHT);
    this.#canvas.style.height = `${scrollHeight}px`;
    const height = this.node.clientHeight, scale = contentHeight > scrollHeight ? (contentHeight - height) / (scrollHeight - height) : 1;
    return { columnCount, columnWidth, rowHeight, height, scale, top: this.node.scrollTop * scale };
  }

  // Replaces every cell, for a new list.
  reset(total, layout) {
    const hadFocus = this.node.contains(document.activeElement);
    Object.assign(this, { total, layout });
    this.#cells.clear();
    if (hadFocus) this.node.focus({ preventScroll: true });
    this.#canvas.replaceChildren();
    this.render();
    if (hadFocus) this.focusCell();
  }

  render() {
    const { columnCount, columnWidth, rowHeight, height, top } = this.measure();
    const start = Math.max(Math.floor(top / rowHeight) - GRID_OVERSCAN_ROWS, 0) * columnCount;
    const stop = Math.min((Math.ceil((top + height) / rowHeight) + GRID_OVERSCAN_ROWS) * columnCount, this.total);
    const indices = new Set(Array.from({ length: stop - start }, (_, offset) => start + offset));
    if (this.focusIndex < this.total) indices.add(this.focusIndex);
    for (const [index, cell] of this.#cells) {
      if (indices.has(index) || cell.contains(document.activeElement)) continue;
      cell.remove();
      this.#cells.delete(index);
    }
    const viewportTop = this.node.getBoundingClientRect().top, scrollOffset = this.node.scrollTop;
    for (const index of indices) {
      const cell = this.#cells.get(index) ?? this.#insertCell(index), y = Math.floor(index / columnCount) * rowHeight - top;
      cell.style.cssText = `left: ${index % columnCount * columnWidth + GRID_GAP / 2}px; top: ${y + scrollOffset + GRID_GAP / 2}px;`
        + `width: ${columnWidth - GRID_GAP}px; height: ${rowHeight - GRID_GAP}px`;
      const center = y + rowHeight / 2;
      this.updateCell(cell, index, center > Math.max(-viewportTop, 0) && center < Math.min(height, innerHeight - viewportTop));
    }
    for (const [index, cell] of this.#cells) cell.tabIndex = index === this.focusIndex ? 0 : -1;
  }

  #insertCell(index) {
    const cell = createElement("div", { className: `grid-cell ${this.layout}`, role: "option", ariaPosInSet: index + 1, ariaSetSize: this.total });
    this.#canvas.insertBefore(cell, [...this.#canvas.children].find((other) => this.getCellIndex(other) > index) ?? null);
    this.#cells.set(index, cell);
    return cell;
  }

  getCellIndex = (cell) => Number(cell.ariaPosInSet) - 1;
  getFocusedCell = () => this.#cells.get(this.focusIndex);
  focusCell = () => (this.getFocusedCell() ?? this.node).focus({ preventScroll: true });

  scrollToFocus() {
    const { columnCount, rowHeight, height, scale, top } = this.measure(), y = Math.floor(this.focusIndex / columnCount) * rowHeight;
    this.node.scrollTop = Math.min(Math.max(top, y + rowHeight - height), y) / scale;
    this.render();
  }

  // Returns the index that the navigation key `key` moves the focus to, or undefined for another key.
  findAdjacentIndex(key) {
    const { columnCount, rowHeight, height } = this.measure(), pageSize = Math.max(Math.floor(height / rowHeight), 1) * columnCount;
    const steps = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columnCount, ArrowDown: columnCount, PageUp: -pageSize, PageDown: pageSize, Home: -Infinity, End: Infinity };
    if (key === "ArrowUp" && this.focusIndex < columnCount) return this.focusIndex;
    if (Object.hasOwn(steps, key)) return Math.min(Math.max(this.focusIndex + steps[key], 0), this.total - 1);
  }
}
