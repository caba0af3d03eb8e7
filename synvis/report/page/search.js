// Searches labels and tags with the normalization of `lookup`, and by substring.

const MAX_MATCHES = 10;

// Upper-casing first folds ß to ss. In `surface||id`, only the surface form is used.
const normalizeSearchText = (text) => text.split("||")[0].normalize("NFKD").toUpperCase().toLowerCase().replace(/[\s_\p{M}]/gu, "").replace(/^#+(?=.)/, "");

// Dice coefficient of `bigrams` and the character bigrams of `key`, which tolerates typos.
function computeBigramSimilarity(bigrams, key) {
  return 2 * bigrams.filter((bigram) => ` ${key} `.includes(bigram)).length / (bigrams.length + key.length + 1);
}

function findMatches(spellings, text) {
  const query = normalizeSearchText(text), bigrams = [...` ${query}`].map((_, offset) => ` ${query} `.slice(offset, offset + 2));
  const scoreMatch = ([name, key]) => name === text ? 4 : key === query ? 3 : (key.startsWith(query) ? 2 : key.includes(query) ? 1 : -1) + 1 / (2 + key.length);
  function selectTopMatches(computeScore, minScore) {
    const scored = spellings.map((spelling) => [spelling[0], computeScore(spelling)]).filter(([, value]) => value >= minScore);
    return [...new Set(scored.sort((a, b) => b[1] - a[1]).map(([name]) => name))].slice(0, MAX_MATCHES);
  }
  const results = selectTopMatches(scoreMatch, 0);
  return results.length ? [results, true] : [selectTopMatches(([, key]) => computeBigramSimilarity(bigrams, key), 0.4), false];
}

// Each [name, normalized spelling] of the labels and tags. It is rebuilt when a decision has added a tag or a name.
const spellingCache = { version: null, spellings: [] };

function getSpellings() {
  const version = JSON.stringify([knownTags.size, ...tagBySynsetName]);
  if (version === spellingCache.version) return spellingCache.spellings;
  const names = [...new Set([...indexByLabel.keys(), ...knownTags])];
  const synsetNames = [...tagBySynsetName].map((entry) => entry.toReversed());
  const spellings = [...names.flatMap((name) => [...new Set([name, getDisplayName(name)])].map((text) => [name, text])), ...data.nouns, ...synsetNames]
    .map(([name, text]) => [name, normalizeSearchText(text)]);
  return Object.assign(spellingCache, { version, spellings }).spellings;
}

function enableSearch() {
  const [container, input, matches] = ["finder", "search", "matches"].map((id) => document.getElementById(id));
  container.hidden = indexByLabel.size + knownTags.size === 0;
  input.oninput = () => {
    const [results, isExact] = input.value ? findMatches(getSpellings(), input.value) : [[], true];
    const rows = results.map((name) => createLabelRow(name, joinParts(getDisplayName(name) !== name && name, knownTags.has(name) ? "tag" : "label")));
    matches.replaceChildren(...flattenTruthy([!isExact && createElement("p", {}, rows.length ? "Did you mean:" : "No label or tag has that in its name."), rows]));
    matches.hidden = !input.value;
  };
  container.onkeydown = (event) => {
    const focusTargets = [input, ...matches.querySelectorAll("a")], step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (step) focusTargets[focusTargets.indexOf(event.target) + step]?.focus();
    else if (event.key === "Enter" && event.target === input) focusTargets[1]?.click();
    else if (event.key === "Escape") { input.focus(); matches.hidden = true; } else return;
    event.preventDefault();
  };
  document.querySelector("main").onpointerdown = () => { matches.hidden = true; };
  addEventListener("focusin", (event) => { matches.hidden ||= !container.contains(event.target); });
}
