"""A sorted list of items that are answered in bulk, and the decisions for a selection of them."""

import enum
import functools
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from synvis.errors import require
from synvis.results.tagged_images import find_indices
from synvis.review.corrected import CorrectedResults
from synvis.review.decisions import Decision


class Scope(enum.IntEnum):
    """When an answer applies to an item."""

    NEVER = 0
    SELECTED = 1
    SELECTED_OR_REST = 2


class Answer(NamedTuple):
    caption: str
    changes_rows: bool = False  # whether it drops, relabels or adds rows of the dataset
    is_applicable: np.ndarray | bool = True  # per item


class Selection(NamedTuple):
    digest: str  # of the grid that the page shows
    ranges: Sequence[tuple[int, int]]  # of item indices, each as [start, stop)
    answer: str
    rest_answer: str | None = None  # for the other items
    new_tag: str = ""  # for the answer `retag`


def _encode_digits(values: np.ndarray) -> str:
    return (values.astype(np.uint8) + ord("0")).tobytes().decode()


def _count_common_prefix(a: np.ndarray, b: np.ndarray) -> int:
    length = min(len(a), len(b))
    return int(np.append(a[:length] != b[:length], True).argmax())


def find_common_runs(old_keys: np.ndarray, keys: np.ndarray) -> list[list[int]]:
    """Return [old index, index, length] of each run of `old_keys` that is also in `keys`.

    Most answers change a short range, so only that range is hashed.
    """
    start = _count_common_prefix(old_keys, keys)
    suffix_length = _count_common_prefix(old_keys[start:][::-1], keys[start:][::-1])
    old_stop, stop = len(old_keys) - suffix_length, len(keys) - suffix_length
    indices = find_indices(pa.array(old_keys[start:old_stop]), pa.array(keys[start:stop]))
    pairs = start + np.column_stack([np.flatnonzero(indices >= 0), indices[indices >= 0]])
    starts = np.flatnonzero((np.diff(pairs, axis=0, prepend=-2) != 1).any(axis=1))
    runs = np.column_stack([pairs[starts], np.diff(starts, append=len(pairs))]).tolist()
    return [run for run in ([0, 0, start], *runs, [old_stop, stop, suffix_length]) if run[2]]


class Grid(ABC):
    """Every grid has the answers `yes` and `no`. The arrays have one element per item."""

    def __init__(
        self,
        results: CorrectedResults,
        ids: Sequence[np.ndarray],
        answers: dict[str, Answer],
        is_protected: np.ndarray | bool = False,
        is_decided: np.ndarray | bool = False,
    ) -> None:
        """`ids` are the columns of image or tag indices that together identify an item."""
        self.results, self.ids, self.answers = results, ids, answers
        self.is_protected = np.broadcast_to(is_protected, len(self))
        self.is_decided = np.broadcast_to(is_decided, len(self))

    def __len__(self) -> int:
        return len(self.ids[0])

    @abstractmethod
    def serialize_items(self, indices: np.ndarray) -> list[dict[str, Any]]:
        """Return the `images`, `splits`, `tags`, `score`, `status` and `note` that apply."""

    @abstractmethod
    def create_decisions(self, indices: np.ndarray, answer: str, new_tag: str) -> list[Decision]:
        """Return the lines that give `answer` to the items at `indices`."""

    def filter_rest(self, selected: np.ndarray, rest: np.ndarray, rest_answer: str) -> np.ndarray:
        """Return the indices in `rest` whose `rest_answer` contradicts no other decision."""
        return rest

    def count_image_tags(self) -> np.ndarray:
        """Return the number of items per entry of `results.images.tags`; empty for tag items."""
        return np.empty(0, int)

    @functools.cached_property
    def scopes(self) -> dict[str, np.ndarray]:
        """Each answer's Scope per item. The rest overrides no decision and no protected row."""
        return {
            name: answer.is_applicable
            * np.where(
                self.is_decided | (self.is_protected & answer.changes_rows),
                Scope.SELECTED,
                Scope.SELECTED_OR_REST,
            )
            for name, answer in self.answers.items()
        }

    @functools.cached_property
    def digest(self) -> str:
        """Changes with the items, their order, and the items that an answer applies to."""
        hasher = hashlib.sha256(type(self).__name__.encode())
        for column in (*self.ids, *(scope.astype(np.uint8) for scope in self.scopes.values())):
            hasher.update(column.tobytes())
        return hasher.hexdigest()

    def serialize_header(self) -> dict[str, Any]:
        """Return what the page needs to count a selection's items, as one digit per item."""
        answers = {
            name: {
                "caption": answer.caption,
                "changesRows": answer.changes_rows,
                "scopes": _encode_digits(self.scopes[name]),
            }
            for name, answer in self.answers.items()
        }
        protected = _encode_digits(self.is_protected)
        return {"total": len(self), "answers": answers, "protected": protected}

    @functools.cached_property
    def keys(self) -> np.ndarray:
        """An integer per item, which is the same in every version of the list."""
        return np.asarray(self.ids[0].astype(np.int64) << 32 | self.ids[-1])

    def serialize_page(self, start: int, count: int) -> dict[str, Any]:
        indices = np.arange(start, min(start + count, len(self)))
        return {"total": len(self), "items": self.serialize_items(indices)}

    def resolve_selection(self, selection: Selection) -> list[Decision]:
        """Return the decisions of `selection`. Raises SynvisError if it is stale or invalid."""
        digest, ranges, answer, rest_answer, new_tag = selection
        require(digest == self.digest, "the list has changed, so nothing was saved; select again")
        require(answer in self.answers, f"`answer` must be one of {', '.join(self.answers)}")
        require(
            rest_answer is None or {answer, rest_answer} == {"yes", "no"},
            "`answer` and `rest` must be `yes` and `no`, in either order",
        )
        require(bool(new_tag) == (answer == "retag"), "`newTag` and the answer `retag` go together")
        is_selected = np.zeros(len(self), bool)
        for start, stop in ranges:
            require(0 <= start < stop <= len(self), f"`ranges` must be within 0 to {len(self)}")
            is_selected[start:stop] = True
        selected = np.flatnonzero(is_selected & (self.scopes[answer] != Scope.NEVER))
        decisions = self.create_decisions(selected, answer, new_tag)
        if rest_answer is not None:
            is_rest = ~is_selected & (self.scopes[rest_answer] == Scope.SELECTED_OR_REST)
            rest = self.filter_rest(selected, np.flatnonzero(is_rest), rest_answer)
            decisions += self.create_decisions(rest, rest_answer, new_tag)
        require(decisions, f"the answer `{answer}` applies to no selected item")
        return decisions
