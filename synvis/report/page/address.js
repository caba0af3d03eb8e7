// The view state is stored in the URL fragment, so Back, reload and copied links restore it.

const urlState = {
  watchers: [],

  getParam: (key) => new URLSearchParams(location.hash.slice(1)).get(key),

  // A null value removes its key. `at` names the section that is scrolled to and focused, unless `shouldReveal` is false.
  updateParams(changes, addToHistory = true, shouldReveal = true) {
    const state = new URLSearchParams(location.hash.slice(1));
    for (const [key, value] of Object.entries(changes)) value === null ? state.delete(key) : state.set(key, value);
    if (`#${state}` !== (location.hash || "#")) {
      if (addToHistory) saveHistoryFocus();
      // An entry's state is null only if the user opened its URL and this page has not yet handled it.
      addToHistory ? history.pushState({}, "", `#${state}`) : history.replaceState(history.state ?? {}, "", `#${state}`);
    }
    this.notifyWatchers();
    if (changes.at && shouldReveal) revealSection(changes.at, Boolean(changes.show));
  },

  // Calls `listener` whenever the value of one of `keys` changes.
  watchParams(keys, listener) {
    const serializeValues = () => JSON.stringify(keys.map(this.getParam));
    this.watchers.push({ serializeValues, listener, lastValue: serializeValues() });
  },

  notifyWatchers() {
    for (const watcher of this.watchers) {
      const previous = watcher.lastValue;
      watcher.lastValue = watcher.serializeValues();
      if (watcher.lastValue !== previous) watcher.listener();
    }
  },
};

// Displays the view that the URL describes, when the page loads or the user edits the fragment.
function openUrl() {
  if (history.state === null) {
    history.replaceState({}, "");
    resolveLinkParams();
  }
  urlState.notifyWatchers();
  const name = urlState.getParam("show");
  if (name && !isKnownName(name)) reportUnknownName(name);
  revealSection(urlState.getParam("at"), Boolean(name));
}

addEventListener("popstate", () => {
  if (history.state === null) return openUrl();
  urlState.notifyWatchers();
  restoreHistoryFocus(); // the browser restores the scroll position
});
