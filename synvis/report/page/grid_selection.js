// The selected, seen and focused items of one version of a grid's list, by index.

const ANSWER_SCOPES = { never: "0", selectedOrRest: "2" }; // Scope in grid_base.py

class GridSelection {
  focusIndex = 0;
  anchorIndex = null; // where a range starts
  previousAnchorIndex = null;
  #selectedAtAnchor = null;

  constructor(header) {
    this.header = header;
    this.selected = new Uint8Array(header.total);
    this.seen = new Uint8Array(header.total);
  }

  // Copies the state of `previous`. A run is [index in its list, index in this list, length].
  inheritState(previous, runs) {
    for (const [oldStart, start, length] of runs) {
      for (const name of ["selected", "seen"]) this[name].set(previous[name].subarray(oldStart, oldStart + length), start);
      if (previous.focusIndex >= oldStart) this.focusIndex = Math.min(start + Math.min(previous.focusIndex - oldStart, length), this.header.total - 1);
    }
  }

  toggleItem(index) {
    this.selected[index] ^= 1;
    [this.previousAnchorIndex, this.anchorIndex, this.#selectedAtAnchor] = [this.anchorIndex, index, this.selected.slice()];
  }

  // Gives the items from the anchor to `index` the anchor's state, replacing the previous range from that anchor.
  extendRange(index, defaultAnchorIndex) {
    if (this.anchorIndex === null) {
      [this.anchorIndex, this.#selectedAtAnchor] = [defaultAnchorIndex, this.selected.slice()];
      this.#selectedAtAnchor[defaultAnchorIndex] = 1;
    }
    this.selected.set(this.#selectedAtAnchor);
    this.selected.fill(this.selected[this.anchorIndex], Math.min(this.anchorIndex, index), Math.max(this.anchorIndex, index) + 1);
  }

  get canFillRange() {
    return this.anchorIndex !== null && this.previousAnchorIndex !== null && Math.abs(this.anchorIndex - this.previousAnchorIndex) > 1;
  }

  clearAnchor() {
    this.anchorIndex = this.previousAnchorIndex = null;
  }

  setAll(isSelected) {
    this.selected.fill(Number(isSelected));
    this.clearAnchor();
  }

  // Returns the selected indices as [start, stop) ranges.
  listRanges() {
    const ranges = [];
    for (let start, stop = 0; (start = this.selected.indexOf(1, stop)) >= 0;) {
      stop = this.selected.indexOf(0, start);
      if (stop < 0) stop = this.selected.length;
      ranges.push([start, stop]);
    }
    return ranges;
  }

  // Counts the items that `answer` applies to: the selected ones, or else the rest.
  countItems(answer, isRest = false) {
    const { scopes, changesRows } = this.header.answers[answer], counts = { total: 0, unseen: 0, unseenProtected: 0, omittedProtected: 0 };
    for (let index = 0; index < scopes.length; index++) {
      if (this.selected[index] === Number(isRest) || scopes[index] === ANSWER_SCOPES.never) continue;
      const isProtected = changesRows && this.header.protected[index] === "1";
      if (isRest && scopes[index] !== ANSWER_SCOPES.selectedOrRest) {
        counts.omittedProtected += isProtected;
        continue;
      }
      counts.total++;
      if (this.seen[index]) continue;
      counts.unseen++;
      counts.unseenProtected += isProtected;
    }
    return counts;
  }
}
