"""Recognises train, validation and test splits in file and directory names."""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Collection

import pyarrow as pa
import pyarrow.compute as pc

from synvis.text.normalization import normalize_label

_WORDS_BY_SPLIT = {
    "train": ("train", "training", "trainval"),
    "val": ("val", "valid", "validation", "validate", "dev", "eval", "evaluation"),
    "test": ("test", "testing", "holdout"),
    "other": ("unlabeled", "unlabelled", "unsupervised"),
}
_SPLIT_BY_WORD = {word: split for split, words in _WORDS_BY_SPLIT.items() for word in words}
_STOP_WORDS = {
    "set",
    "split",
    "data",
    "dataset",
    "image",
    "images",
    "img",
    "imgs",
    "jpg",
    "part",
    "v",
}
_COMPOUND_PATTERN = re.compile(
    r"(train|training|val|valid|validation|test|testing)(set|data|images)"
)


# Evaluation splits that are named only in a table's split column, or by several words.
_EVALUATION_PATTERN = re.compile(r"minival|devtest|testdev|valtest|h[eo]ld ?out")


def _split_words(name: str) -> list[str]:
    spaced = _COMPOUND_PATTERN.sub(r"\1 \2", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    return re.findall(r"[^\W\d_]+", spaced)


@functools.lru_cache(4096)
def _parse_name(name: str) -> tuple[str | None, tuple[str, ...]]:
    """Return the split word in `name` (None unless there is exactly one), and its other words."""
    words = _split_words(name)
    split_words = {word for word in words if word in _SPLIT_BY_WORD}
    other_words = tuple(
        word for word in words if word not in split_words and word not in _STOP_WORDS
    )
    return (split_words.pop() if len(split_words) == 1 else None), other_words


def normalize_split(split: str | None) -> str | None:
    """Return the canonical name of `split`: "val" for both val and validation."""
    return _SPLIT_BY_WORD.get(find_split(split or "") or "")


def unify_split_names(splits: pa.ChunkedArray) -> pa.ChunkedArray:
    """Lower-case the `splits` that have several spellings, such as TRAIN and train."""
    names = splits.unique().drop_null()
    keys = [normalize_label(name).lower() for name in names.to_pylist()]
    spelling_counts = Counter(keys)
    if len(spelling_counts) == len(names):
        return splits
    unified_names = [
        key if spelling_counts[key] > 1 else name
        for name, key in zip(names.to_pylist(), keys, strict=True)
    ]
    return pc.take(pa.array(unified_names, pa.string()), pc.index_in(splits, names))


def is_evaluation_split(split: str) -> bool:
    """Return whether `split` is for validation or test, as test-dev is and train_val is not."""
    words = _split_words(split)
    kinds = set(map(_SPLIT_BY_WORD.get, words))
    is_validation = "val" in kinds and "train" not in kinds
    return is_validation or "test" in kinds or bool(_EVALUATION_PATTERN.search(" ".join(words)))


def find_split(name: str) -> str | None:
    """Return the split in a `name` such as instances_val2017.json or train-00000.parquet."""
    return _parse_name(name)[0]


def parse_split(name: str) -> str | None:
    """Return the split if `name` has no other meaningful word, as in train2017 or Test_Set."""
    word, other_words = _parse_name(name)
    return None if other_words else word


def find_sibling_splits(names: Collection[str]) -> dict[str, str]:
    """Map sibling `names` to splits: cars_train next to cars_test, but not bullet_train."""
    groups: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
    for name in names:
        word, other_words = _parse_name(name)
        if word:
            groups[other_words][name] = word
    return {
        name: word
        for other_words, group in groups.items()
        if not other_words or len(set(map(normalize_split, group.values()))) > 1
        for name, word in group.items()
    }
