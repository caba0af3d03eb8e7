"""Monolingual and cross-lingual word alignment of tag pairs, and its features.

Words with the same lemma are aligned first. The remainders are then matched as two phrases, or word
by word. "car crash" and "auto crash" align fully; "red dress" and "blue dress" do not.
"""

import re
from collections.abc import Sequence

import numpy as np

from synvis.synsets.decorations import strip_decorations
from synvis.synsets.tag_words import AnalyzedTag, TagWords
from synvis.synsets.terms import (
    MATCH_CODES,
    Columns,
    Term,
    Terms,
    compute_log_frequency,
    compute_overlap,
)
from synvis.text.languages import ENGLISH, LANGUAGES

_MAX_MATCHED_WORDS = 5  # per remainder
_MIN_VARIANT_COSINE = 0.7  # chosen on two dozen English plurals that WordNet lists
_MAX_NOUN_ADJECTIVE_USE = 0.25
_Remainder = list[int]  # indices into a tag's content words
_PAIR_COLUMNS = (
    "words/common", "words/rarest common", "words/reordered", "words/same head",
    "words/other function words", "words/preposition", "words/other numbers",
    "language/differs", "language/english tags",
    "context/uses of the common words", "context/uses of the remainder",
)  # fmt: skip
_DECORATION_COLUMNS = "bases", "base fraction", "length", "prefix", "both tags"


def _find_remainders(first: AnalyzedTag, second: AnalyzedTag) -> tuple[_Remainder, _Remainder]:
    """Return the content words of each tag that the other one lacks, counting repetitions."""
    left, right = [], list(range(len(second.lemmas)))
    for index, lemma in enumerate(first.lemmas):
        for other in right if lemma in second.lemmas else ():
            if second.lemmas[other] == lemma:
                right.remove(other)
                break
        else:
            left.append(index)
    return left, right


def extract_term(tag: AnalyzedTag, indices: Sequence[int]) -> Term:
    """Return the content words `indices` of `tag`; with their function words if they adjoin."""
    if indices[-1] - indices[0] == len(indices) - 1:
        return tag.parts[tag.positions[indices[0]] : tag.positions[indices[-1]] + 1]
    return tuple(tag.parts[tag.positions[index]] for index in indices)


class Aligner:
    def __init__(self, tags: Sequence[str], vocabulary: TagWords) -> None:
        self.vocabulary = vocabulary
        self.whole_tags = Terms((tag.words for tag in vocabulary.tags), vocabulary)
        # A word that a space or a hyphen sets apart is a modifier, such as a trim level or a brand.
        # So is any affix in a language with closed compounds.
        can_be_decorated = [
            not re.search(r"\w[\s-]+\w", tag) and not LANGUAGES[analysis.language].min_compound_part
            for tag, analysis in zip(tags, vocabulary.tags, strict=True)
        ]
        spellings = self.whole_tags.spellings.tolist()
        self.bases = strip_decorations(spellings, can_be_decorated, vocabulary.lexicon)
        heads = Terms(((t.parts[t.positions[t.head]],) for t in vocabulary.tags), vocabulary)
        adjective_probabilities = heads.senses @ vocabulary.lexicon.is_adjective
        self._has_noun_head = heads.is_known & (adjective_probabilities < _MAX_NOUN_ADJECTIVE_USE)
        self._frequencies = {
            lemma: compute_log_frequency(lemma) for lemma in vocabulary.lemma_counts
        }

    def _compute_pair_row(
        self, first: AnalyzedTag, second: AnalyzedTag, left: _Remainder, right: _Remainder
    ) -> tuple[float, ...]:
        common = [lemma for index, lemma in enumerate(first.lemmas) if index not in left]
        remainder = [first.lemmas[n] for n in left] + [second.lemmas[n] for n in right]
        use_counts, prepositions = self.vocabulary.lemma_counts, self.vocabulary.prepositions
        return (
            len(common),
            min(map(self._frequencies.__getitem__, common), default=np.nan),
            common != [lemma for index, lemma in enumerate(second.lemmas) if index not in right],
            first.lemmas[first.head] == second.lemmas[second.head],
            len(first.parts) - len(first.lemmas) != len(second.parts) - len(second.lemmas),
            not prepositions[first.language].isdisjoint(common),
            first.numbers != second.numbers,
            first.language != second.language,
            (first.language == ENGLISH) + (second.language == ENGLISH),
            min(map(use_counts.__getitem__, common), default=np.nan),
            min(map(use_counts.__getitem__, remainder), default=np.nan),
        )

    def _compute_decoration_features(self, a: np.ndarray, b: np.ndarray) -> Columns:
        """Describe the least productive decoration that separates two tags with one base."""
        rows = np.full((len(a), len(_DECORATION_COLUMNS)), np.nan, np.float32)
        for index, (first, second) in enumerate(zip(a.tolist(), b.tolist(), strict=True)):
            left, right = self.bases[first], self.bases[second]
            for base in sorted(left.keys() & right.keys()) if len(left) + len(right) > 2 else ():
                found = list(filter(None, (left[base], right[base])))
                if found and left[base] != right[base]:
                    affix, is_prefix, base_count, use_count = min(found, key=lambda d: d.base_count)
                    fraction = base_count / use_count
                    rows[index] = base_count, fraction, len(affix), is_prefix, len(found) - 1
        return {f"decoration/{n}": c for n, c in zip(_DECORATION_COLUMNS, rows.T, strict=True)}

    def _match_remainders(
        self,
        pairs: list[tuple[AnalyzedTag, AnalyzedTag]],
        remainders: list[tuple[_Remainder, _Remainder]],
        a: np.ndarray,
    ) -> Columns:
        """Count the words without a match, and describe the weakest match."""
        term_ids: dict[Term, int] = {}
        phrases: list[tuple[int, ...]] = []  # pair, term, term
        words: list[tuple[int, int, int]] = []  # pair, side, term
        links: list[tuple[int, int]] = []  # indices into `words`
        for pair, (tags, remainder) in enumerate(zip(pairs, remainders, strict=True)):
            start, phrase = len(words), []
            for side, (tag, indices) in enumerate(zip(tags, remainder, strict=True)):
                for index in indices:
                    term = (tag.parts[tag.positions[index]],)
                    words.append((pair, side, term_ids.setdefault(term, len(term_ids))))
                if indices:
                    phrase.append(term_ids.setdefault(extract_term(tag, indices), len(term_ids)))
            if len(phrase) == 2:
                phrases.append((pair, *phrase))
                middle = start + len(remainder[0])
                if len(words) > start + 2 and max(map(len, remainder)) <= _MAX_MATCHED_WORDS:
                    links += [
                        (i, j) for i in range(start, middle) for j in range(middle, len(words))
                    ]
        terms, pair_count = Terms(term_ids, self.vocabulary), len(pairs)
        word_pairs, sides, word_terms = np.array(words, np.int64).reshape(-1, 3).T
        phrase_pairs, *phrase_terms = np.array(phrases, np.int64).reshape(-1, 3).T
        link_words = np.array(links, np.int64).reshape(-1, 2).T

        # Each word takes its strongest link, unless the remainders match as phrases.
        link_terms = word_terms[link_words]
        keys, key_indices = np.unique([len(term_ids), 1] @ link_terms, return_inverse=True)
        key_matches = terms.match_terms(*np.divmod(keys, max(len(term_ids), 1)))
        link_codes, strengths = (values[key_indices] for values in key_matches)
        word_strengths = np.zeros(len(words))
        np.maximum.at(word_strengths, link_words.ravel(), np.tile(strengths, 2))
        weakest_codes = np.full(pair_count, MATCH_CODES["none"])
        weakest_codes[phrase_pairs] = terms.match_terms(*phrase_terms)[0]
        is_phrase_match = weakest_codes != MATCH_CODES["none"]
        is_used = (strengths > 0) & (strengths == word_strengths[link_words].min(axis=0))
        is_used &= ~is_phrase_match[word_pairs[link_words[0]]]
        weakest_terms = np.full((2, pair_count), -1)
        weakest_terms[:, phrase_pairs] = phrase_terms
        used = np.flatnonzero(is_used)[np.argsort(strengths[is_used], kind="stable")]
        linked_pairs, first_links = np.unique(word_pairs[link_words[0, used]], return_index=True)
        weakest_terms[:, linked_pairs] = link_terms[:, used[first_links]]
        weakest_codes[linked_pairs] = link_codes[used[first_links]]
        features, codes = {}, weakest_codes[phrase_pairs]
        left_terms, right_terms = weakest_terms[:, phrase_pairs]
        for name, values in terms.compute_features(left_terms, right_terms, codes, "link").items():
            features[name] = np.full(pair_count, np.nan, np.float32)
            features[name][phrase_pairs] = values

        is_unmatched = (word_strengths == 0) & ~is_phrase_match[word_pairs]
        unmatched_pairs, unmatched_terms = word_pairs[is_unmatched], word_terms[is_unmatched]
        counts = [
            np.bincount(word_pairs[is_unmatched & (sides == n)], None, pair_count) for n in (0, 1)
        ]
        senses, lexicon = terms.senses[unmatched_terms], self.vocabulary.lexicon
        # In "tuna fish", the extra word only names the class of the other tag.
        is_extra = (counts[0][unmatched_pairs] == 0) & (counts[1][unmatched_pairs] == 1)
        is_hypernym = np.zeros(len(unmatched_pairs))
        ancestors = lexicon.compute_ancestors(self.whole_tags.senses[a[unmatched_pairs[is_extra]]])
        is_hypernym[is_extra] = compute_overlap(ancestors, senses[is_extra].sign())
        word_values = {
            "known": terms.is_known[unmatched_terms],
            "adjective": senses @ lexicon.is_adjective,
            "name": senses @ lexicon.is_name,
            "hypernym": is_hypernym,
            "frequency": list(map(compute_log_frequency, terms.lemmas[unmatched_terms])),
            "length": terms.lengths[unmatched_terms],
        }
        total_counts = np.where(counts[0] + counts[1] > 0, counts[0] + counts[1], np.nan)
        return features | {
            "words/matched": np.bincount(word_pairs[~is_unmatched], None, pair_count),
            "unmatched/fewer": np.minimum(*counts),
            "unmatched/more": np.maximum(*counts),
            **{
                f"unmatched/{name}": np.bincount(unmatched_pairs, values, pair_count) / total_counts
                for name, values in word_values.items()
            },
        }

    def compute_features(self, a: np.ndarray, b: np.ndarray) -> Columns:
        """Return the features of the tag pairs (`a`, `b`), each named "group/name"."""
        tags, whole_tags = self.vocabulary.tags, self.whole_tags
        word_counts = np.array([len(tag.lemmas) for tag in tags])
        is_swapped = word_counts[a] > word_counts[b]
        a, b = np.where(is_swapped, b, a), np.where(is_swapped, a, b)
        features = whole_tags.compute_features(a, b, whole_tags.match_terms(a, b)[0], "tag")
        features["words/noun heads"] = self._has_noun_head[a] & self._has_noun_head[b]
        features["same/letters"] = whole_tags.spellings[a] == whole_tags.spellings[b]
        pairs = [(tags[i], tags[j]) for i, j in zip(a.tolist(), b.tolist(), strict=True)]
        # Tags with the same letters may be split at different boundaries.
        is_same = features["tag/match"] == MATCH_CODES["lemma"]
        pairs = [
            (p[0], p[0]._replace(numbers=p[1].numbers)) if same else p
            for p, same in zip(pairs, is_same, strict=True)
        ]
        remainders = [_find_remainders(*pair) for pair in pairs]
        rows = [self._compute_pair_row(*p, *r) for p, r in zip(pairs, remainders, strict=True)]
        features |= dict(zip(_PAIR_COLUMNS, np.array(rows, np.float32).T, strict=True))
        features |= self._match_remainders(pairs, remainders, a)
        features |= self._compute_decoration_features(a, b)
        return features | {"words/conflict": _detect_conflicts(features)}


def detect_variants(features: Columns) -> tuple[np.ndarray, np.ndarray]:
    """Flag the pairs that differ only in inflection, orthography, separators or function words.

    Returns those that are equivalent, and those in which one form has a meaning of its own, such
    as "glasses". WordNet lists such meanings, and the encoder tells whether they dominate.
    """
    is_respelled = features["link/match"] == MATCH_CODES["spelling"]
    is_variant = (features["words/matched"] == 0) | (is_respelled & (features["link/length"] > 4))
    is_variant &= features["unmatched/more"] + features["words/reordered"] == 0
    is_variant &= features["words/conflict"] == 0
    has_other_sense = features["tag/known terms"] == 2
    has_other_sense &= features["tag/shared sense, lower coverage"] < 0.9
    has_other_sense &= features["encoder/cosine"] < _MIN_VARIANT_COSINE
    return is_variant & ~has_other_sense, is_variant & has_other_sense


def _detect_conflicts(features: Columns) -> np.ndarray:
    """Flag the pairs whose words rule out equivalence, however similar their embeddings are."""
    has_aligned_words = features["words/common"] + features["words/matched"] > 0
    has_unmatched_words = features["unmatched/more"] > 0
    are_both_known = features["tag/known terms"] == 2
    is_contained = np.maximum(features["tag/prefix"], features["tag/suffix"]) == 1
    is_conflict = has_unmatched_words & (has_aligned_words | are_both_known | is_contained)
    # The lexicon has gaps in other languages, where a word may be an unknown translation.
    is_conflict &= ~(
        (features["language/differs"] > 0)
        & (features["unmatched/fewer"] == features["unmatched/more"])
        & (features["unmatched/known"] < 1)
    )
    is_conflict &= ~(features["unmatched/hypernym"] > 0) & np.isnan(features["decoration/bases"])
    is_conflict |= features["words/other numbers"] > 0
    # Order matters around a preposition, and where it changes the head: "table lamp", "lamp table".
    changes_head = features["words/noun heads"] & (features["words/same head"] == 0)
    is_conflict |= (features["words/reordered"] > 0) & (
        (features["words/preposition"] > 0) | changes_head
    )
    is_whole_match = np.isin(features["tag/match"], [MATCH_CODES["sense"], MATCH_CODES["acronym"]])
    return np.asarray(is_conflict & ~is_whole_match)
