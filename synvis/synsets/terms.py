"""Lexical and spelling features of pairs of terms. A term is a word, a phrase or a whole tag."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
from rapidfuzz import distance
from rapidfuzz.process import cpdist
from scipy import sparse

from synvis.synsets.tag_words import SHORTHAND, TagWords
from synvis.text.words import get_word_counts

Columns = dict[str, np.ndarray]
Term = tuple[str, ...]
# How two terms match, in order of precedence, and a strength that ranks competing matches.
MATCH_STRENGTHS = {
    "none": 0, "lemma": 1, "spelling": 0.9, "acronym": 0.5, "sense": 0.2, "stem": 0.6,
    "typo": 0.4,
}  # fmt: skip
MATCH_CODES = {name: code for code, name in enumerate(MATCH_STRENGTHS)}
# Graphemes that alternate between orthographies: colour, organise, foetus, centre, grey, kalzium.
_ALTERNATIONS = {
    "our": "or", "z": "s", "oe": "e", "ae": "e", "ph": "f", "th": "t", "k": "c", "y": "i",
    "re": "er", "ogue": "og",
}  # fmt: skip
_ALTERNATION = re.compile(r"(?<=..)our|ogue|re$|[oa]e|[pt]h|[zky]")
_ENGLISH_FUNCTION_WORDS = {"the", "of", "and", "for", "to", "in", "on", "a"}


def fold_spelling(spelling: str) -> str:
    """Return a key that orthographic variants of `spelling` share."""
    folded = _ALTERNATION.sub(lambda match: _ALTERNATIONS[match[0]], spelling)
    return re.sub(r"([a-z])\1+", r"\1", folded)


def list_acronyms(term: Term) -> set[str]:
    """Return the initials of `term`: of all words, with shorthand, and of the content words."""
    if len(term) < 2:
        return set()
    initials = [word if word.isdigit() else word[0] for word in term]
    return {
        "".join(initials),
        "".join(map(SHORTHAND.get, term, initials)),
        "".join(
            n for n, word in zip(initials, term, strict=True) if word not in _ENGLISH_FUNCTION_WORDS
        ),
    } - set(initials)


def compute_log_frequency(word: str) -> float:
    """Return log10 of the count of `word` in an English web corpus; 4 if it is rarer than that."""
    return float(np.log10(get_word_counts().get(word, 1e4)))


def compute_overlap(left: sparse.csr_array, right: sparse.csr_array) -> np.ndarray:
    return np.asarray((left * right).sum(axis=1))


class Terms:
    """The senses and spellings of `terms`. The methods take arrays of indices into them."""

    def __init__(self, terms: Iterable[Term], vocabulary: TagWords) -> None:
        self.terms, self._lexicon = list(terms), vocabulary.lexicon
        self.spellings, self.lemmas, self._stems = (
            np.array(["".join(map(convert, term)) for term in self.terms], object)
            for convert in (str, vocabulary.get_lemma, vocabulary.get_stem)
        )
        # Segmentation may cut a plural inside its last word: "self" + "ies".
        singularize = self._lexicon.singularize_word
        self._singulars = np.array(
            [singularize("".join(t)) if len(t[-1]) > 2 else "".join(t) for t in self.terms], object
        )
        self._word_counts = np.array(list(map(len, self.terms)), np.int64)
        self.folded = np.array(list(map(fold_spelling, self.lemmas)), object)
        self.senses = self._lexicon.get_sense_probabilities(list(self.spellings), list(self.lemmas))
        self.is_known = np.diff(self.senses.indptr) > 0
        self._main_senses = self.senses.copy()
        maxima = (
            np.repeat(self.senses.max(axis=1).toarray(), np.diff(self.senses.indptr))
            if self.terms
            else 0
        )
        self._main_senses.data *= self.senses.data >= maxima
        self._is_word = np.array(
            [len(t) == 1 and bool(vocabulary.get_languages(t[0])) for t in self.terms], bool
        )
        self.lengths = np.array(list(map(len, self.lemmas)), np.int64)
        self._has_digit = np.array([bool(re.search(r"\d", s)) for s in self.spellings], bool)
        self._is_letter = np.array([len(s) == 1 and s.isascii() for s in self.spellings], bool)
        self.acronyms = list(map(list_acronyms, self.terms))

    def _order_by_length(self, a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        is_swapped = self.lengths[a] > self.lengths[b]
        return np.where(is_swapped, b, a), np.where(is_swapped, a, b)

    def _compare_lemmas(self, scorer: Any, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        left, right = self.lemmas[a].tolist(), self.lemmas[b].tolist()
        return cpdist(left, right, scorer=scorer, dtype=np.float32)

    def match_terms(self, a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return how each pair (`a`, `b`) may be equivalent, as MATCH_CODES, and the strength."""
        short, long = self._order_by_length(a, b)
        shared = compute_overlap(self.senses[short], self.senses[long])
        length, prefix = self.lengths[short], self._compare_lemmas(distance.Prefix.similarity, a, b)
        edits = self._compare_lemmas(distance.OSA.distance, a, b)
        # Similar spellings prove nothing about numbers, or about words with different meanings.
        are_distinct = self.is_known[a] & self.is_known[b] & (shared == 0)
        are_distinct |= self._has_digit[a] | self._has_digit[b]
        has_inner_edit = (prefix > 0) & (prefix < length)  # an affix changes the meaning
        are_words = self._is_word[a] & self._is_word[b] & (shared == 0)
        # Two minor senses, such as slang, are rarely both intended.
        shares_main_sense = compute_overlap(self._main_senses[a], self.senses[b]) > 0
        shares_main_sense |= compute_overlap(self.senses[a], self._main_senses[b]) > 0
        is_resegmented = self._singulars[a] == self._singulars[b]
        is_resegmented &= self._word_counts[a] != self._word_counts[b]
        is_acronym = [
            self.spellings[first] in self.acronyms[second]
            for first, second in zip(short.tolist(), long.tolist(), strict=True)
        ]
        conditions = {
            "lemma": (edits == 0) | (self.spellings[a] == self.spellings[b]) | is_resegmented,
            "spelling": (self.folded[a] == self.folded[b]) & (length > 3) & ~are_distinct,
            "acronym": np.array(is_acronym, bool),
            "sense": shares_main_sense & ~self._is_letter[a] & ~self._is_letter[b],
            "stem": self._stems[a] == self._stems[b],
            "typo": (edits <= np.minimum(length // 4, 2))
            & has_inner_edit
            & ~are_distinct
            & ~are_words,
        }
        codes = np.select(list(conditions.values()), [MATCH_CODES[name] for name in conditions])
        strengths = np.array(list(MATCH_STRENGTHS.values()))[codes]
        return codes, strengths + (codes == MATCH_CODES["sense"]) * 0.7 * np.sqrt(shared)

    def compute_features(
        self, a: np.ndarray, b: np.ndarray, match_codes: np.ndarray, group: str
    ) -> Columns:
        """Return the features of the pairs (`a`, `b`), named "`group`/name".

        `match_codes` are those that `match_terms` returns for the pairs.
        """
        short, long = self._order_by_length(a, b)
        left, right, relations = self.senses[short], self.senses[long], self._lexicon.relations
        shared, length = compute_overlap(left, right), np.maximum(self.lengths[short], 1)
        coverage = compute_overlap(left, right.sign()), compute_overlap(left.sign(), right)
        parents = left @ relations["parents"], right @ relations["parents"]
        frequencies = [list(map(compute_log_frequency, self.lemmas[side])) for side in (a, b)]

        def compute_relation(name: str) -> np.ndarray:
            forward = compute_overlap(left @ relations[name], right)
            return forward + compute_overlap(left, right @ relations[name])

        features = {
            "match": match_codes,
            "shared sense": shared,
            "shared sense, lower coverage": np.minimum(*coverage),
            "shared sense, higher coverage": np.maximum(*coverage),
            "known terms": self.is_known[a].astype(int) + self.is_known[b],
            "siblings": compute_overlap(*parents) * (shared == 0),
            **{name: compute_relation(name) for name in relations},
            "name": np.maximum(left @ self._lexicon.is_name, right @ self._lexicon.is_name),
            "length": length,
            "same stem": self._stems[a] == self._stems[b],
            "edits": self._compare_lemmas(distance.OSA.distance, a, b),
            "similarity": self._compare_lemmas(distance.Indel.normalized_similarity, a, b),
            "prefix": self._compare_lemmas(distance.Prefix.similarity, a, b) / length,
            "suffix": self._compare_lemmas(distance.Postfix.similarity, a, b) / length,
            "subsequence": self._compare_lemmas(distance.LCSseq.similarity, a, b) / length,
            "frequency, lower": np.min(frequencies, axis=0),
            "frequency, higher": np.max(frequencies, axis=0),
        }
        return {f"{group}/{name}": values for name, values in features.items()}
