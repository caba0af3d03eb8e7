"""A multilingual WordNet as sparse matrices: each spelling's senses, and their relations."""

import copy
import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
from scipy import sparse

from synvis.text.languages import ENGLISH, LANGUAGES
from synvis.text.words import split_at_delimiters, strip_accents

RELATIONS = ("parents", "wholes", "opposites", "similar", "derived")
_PLURAL_ENDINGS = (("ies", "y"), ("s", ""), ("es", ""), ("ves", "f"), ("men", "man"))
_SEPARATORS = re.compile(r"[\s!-/:-@\[-`{-~\u2019]")
_LIGATURES = str.maketrans({"œ": "oe", "æ": "ae"})
# Of the recognised words. Below this, matches in a language are taken for coincidences.
_MIN_LANGUAGE_FRACTION = 0.02


def normalize_spelling(text: str) -> str:
    """Return `text` case-folded, without accents, spaces or ASCII punctuation."""
    return _SEPARATORS.sub("", strip_accents(text.casefold().translate(_LIGATURES)))


def _unpack_lines(packed: np.ndarray) -> list[str]:
    return packed.tobytes().decode().split("\n")


class SenseTable:
    """One language's spellings and senses, from the arrays that training/lexicon.py writes."""

    def __init__(self, arrays: Mapping[str, np.ndarray], code: str, synset_count: int) -> None:
        self._arrays, self._code, self._synset_count = arrays, code, synset_count

    @functools.cached_property
    def rows(self) -> dict[str, int]:
        spellings = _unpack_lines(self._arrays[f"{self._code}/spellings"])
        return dict(zip(spellings, range(len(spellings)), strict=True))

    @functools.cached_property
    def senses(self) -> sparse.csr_array:
        """P(synset | spelling) [rows + 1, synsets]. The last row is empty."""
        counts, synsets, weights = (
            self._arrays[f"{self._code}/{name}"] for name in ("sense_counts", "senses", "weights")
        )
        offsets = np.cumsum(np.pad(counts, 1), dtype=np.int32)
        shape = len(offsets) - 1, self._synset_count
        return sparse.csr_array((weights / np.float32(255), synsets, offsets), shape)


class Lexicon:
    """It is English only until `select_languages` is called."""

    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Build the matrices from the `arrays` that training/lexicon.py writes."""
        self.is_name, self.is_adjective = (
            arrays[name].astype(np.float32) for name in ("is_name", "is_adjective")
        )
        shape = (len(self.is_name),) * 2
        self.tables = {code: SenseTable(arrays, code, shape[0]) for code in LANGUAGES}
        self.english_words = self.tables[ENGLISH].rows
        self.language_weights = {ENGLISH: 1.0}  # in decreasing order
        self.relations = {
            name: sparse.csr_array((np.ones(len(pairs[0]), np.float32), tuple(pairs)), shape)
            for name in RELATIONS
            for pairs in [arrays[name]]
        }
        self._irregular = dict(map(str.split, _unpack_lines(arrays["irregular"])))
        self.is_hidden: Callable[[str], bool] = lambda _: False
        # The last result of `count_language_words`, which copies share.
        self._language_counts: dict[tuple[str, ...], tuple[dict[str, int], int]] = {}

    def hide_senses(self, is_hidden: Callable[[str], bool] = lambda _: True) -> Lexicon:
        """Return a copy in which spellings have no senses if `is_hidden`. They still inflect."""
        masked = copy.copy(self)
        masked.is_hidden = is_hidden
        return masked

    def count_language_words(self, tags: Iterable[str]) -> tuple[dict[str, int], int]:
        """Cover the distinct words of `tags` with languages, greedily.

        Returns the number of words that each selected language adds, and the number of all words.
        """
        if (result := self._language_counts.get(key := tuple(tags))) is None:
            self._language_counts.clear()
            result = self._language_counts[key] = self._cover_words(key)
        return dict(result[0]), result[1]

    def _cover_words(self, tags: Iterable[str]) -> tuple[dict[str, int], int]:
        spellings = (normalize_spelling(word) for tag in tags for word in split_at_delimiters(tag))
        words = {word for word in spellings if len(word) > 3 or not word.isascii()}
        known = {ENGLISH: {word for word in words if self.is_english_word(word)}}
        if len(words - known[ENGLISH]):
            for code in LANGUAGES.keys() - {ENGLISH}:
                rows = self.tables[code].rows
                known[code] = {w for w in words if w in rows or w.removesuffix("s") in rows}
        min_count = max(_MIN_LANGUAGE_FRACTION * len(set().union(*known.values())), 1)
        counts: dict[str, int] = {}
        while True:
            code = max(LANGUAGES, key=lambda code: len(known.get(code, ())))
            if len(covered := known.get(code, set())) < min_count:
                return counts, len(words)
            counts[code] = len(covered)
            known = {other: other_words - covered for other, other_words in known.items()}

    def select_languages(self, tags: Iterable[str]) -> Lexicon:
        """Return a copy that knows English and the languages of `tags`, weighted by their use."""
        counts, selected = self.count_language_words(tags)[0], copy.copy(self)
        counts.setdefault(ENGLISH, 1)
        selected.language_weights = {code: n / sum(counts.values()) for code, n in counts.items()}
        return selected

    def is_english_word(self, word: str) -> bool:
        return word in self.english_words or self.singularize_word(word) in self.english_words

    def singularize_word(self, word: str) -> str:
        """Return the English singular of `word`, or `word` if it is not a plural."""
        known = self.english_words
        if word in self._irregular and word not in known:
            return self._irregular[word]
        if len(word) < 4 or word.endswith("ss"):
            return word
        bases = [
            word[: -len(suffix)] + base for suffix, base in _PLURAL_ENDINGS if word.endswith(suffix)
        ]
        if known_bases := [base for base in bases if base in known and len(base) > 2]:
            # Prefer removing only the last letter: "movies" gives "movie".
            return word[:-1] if word[:-1] in known_bases else known_bases[0]
        return word[:-1] if word.endswith("s") and word not in known else word

    def get_sense_probabilities(
        self, spellings: Sequence[str], lemmas: Sequence[str]
    ) -> sparse.csr_array:
        """Return P(synset) [spellings, synsets], from `spellings` and their `lemmas` together."""
        total = sparse.csr_array((len(spellings), len(self.is_name)), dtype=np.float32)
        for forms, form_weight in ((spellings, 2), (lemmas, 1)):
            visible = ["" if self.is_hidden(form) else form for form in forms]
            for code, weight in self.language_weights.items():
                table = self.tables[code]
                rows = np.array([table.rows.get(form, -1) for form in visible], np.int64)
                total += np.float32(form_weight * weight) * table.senses[rows]
        return sparse.csr_array(total / np.maximum(total.sum(axis=1), 1e-9)[:, None])

    def compute_ancestors(self, senses: sparse.csr_array, decay: float = 1) -> sparse.csr_array:
        """Return the probability of each proper hypernym of `senses`, times `decay` per level."""
        level = ancestors = senses @ self.relations["parents"]
        while level.nnz:
            level = np.float32(decay) * (level @ self.relations["parents"])
            ancestors = ancestors.maximum(level)
        return sparse.csr_array(ancestors)
