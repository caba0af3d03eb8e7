"""The grids whose items are tags or pairs of tags."""

from typing import Any

import numpy as np
import pyarrow as pa

from synvis.report.catalog import round_or_none
from synvis.report.grid_base import Answer, Grid
from synvis.review.corrected import CorrectedResults
from synvis.review.decisions import Decision
from synvis.review.image_queues import get_default_splits
from synvis.review.tag_queues import (
    get_decided_pairs,
    get_synset_indices,
    get_tag_indices,
    map_image_tags,
)


def _count_rows_per_tag(results: CorrectedResults, row_tags: np.ndarray) -> np.ndarray:
    """Return how often each of `results.tags` is in `row_tags`, which index the images' tags."""
    return np.bincount(map_image_tags(results)[row_tags] + 1, minlength=len(results.tags) + 1)[1:]


class NonVisualGrid(Grid):
    def __init__(self, results: CorrectedResults, queue: pa.Table) -> None:
        tag, self._visualness = get_tag_indices(queue), queue["visualness"].to_numpy()
        images, splits = results.images, get_default_splits(results.stored)
        protected_counts = _count_rows_per_tag(
            results, images.tag[splits.is_protected[images.image]]
        )
        answers = {"yes": Answer("Keep"), "no": Answer("Drop", True)}
        super().__init__(results, [tag], answers, protected_counts[tag] > 0)

    def serialize_items(self, indices: np.ndarray) -> list[dict[str, Any]]:
        return [
            {
                "tags": [self.results.tags[self.ids[0][index]]],
                "score": round_or_none(self._visualness[index]),
                "note": "has validation or test rows" if self.is_protected[index] else None,
            }
            for index in indices
        ]

    def create_decisions(self, indices: np.ndarray, answer: str, new_tag: str) -> list[Decision]:
        action = "keep_tag" if answer == "yes" else "drop_tag"
        return [Decision(action, self.results.tags[tag]) for tag in self.ids[0][indices]]


class _PairGrid(Grid):
    _CAPTIONS: tuple[str, str]

    def __init__(self, results: CorrectedResults, queue: pa.Table) -> None:
        self._queue, (yes, no) = queue, map(Answer, self._CAPTIONS)
        ids = get_tag_indices(queue), get_tag_indices(queue, "other")
        super().__init__(results, ids, {"yes": yes, "no": no})

    def serialize_items(self, indices: np.ndarray) -> list[dict[str, Any]]:
        rows = self._queue.select(["probability", "reason"]).take(indices).to_pylist()
        return [
            {
                "tags": [self.results.tags[column[index]] for column in self.ids],
                "score": round_or_none(row["probability"]),
                "note": row["reason"],
            }
            for index, row in zip(indices, rows, strict=True)
        ]


class ParentGrid(_PairGrid):
    _CAPTIONS = "Is a kind of", "Is not"

    def create_decisions(self, indices: np.ndarray, answer: str, new_tag: str) -> list[Decision]:
        tags, pairs = self.results.tags, zip(*(c[indices] for c in self.ids), strict=True)
        return [Decision("parent", tags[a], tags[b] if answer == "yes" else "") for a, b in pairs]


class DoubtGrid(_PairGrid):
    _CAPTIONS = "Merge", "Separate"

    def create_decisions(self, indices: np.ndarray, answer: str, new_tag: str) -> list[Decision]:
        """The more frequent tag is first, so that its synset keeps its name on a tie."""
        tags, (a, b) = self.results.tags, (column[indices] for column in self.ids)
        row_counts = _count_rows_per_tag(self.results, self.results.images.tag)
        pairs = np.where(row_counts[b] > row_counts[a], [b, a], [a, b]).T.tolist()
        action = "merge" if answer == "yes" else "separate"
        return [Decision(action, tags[first], tags[second]) for first, second in pairs]


class MergeGrid(DoubtGrid):
    def filter_rest(self, selected: np.ndarray, rest: np.ndarray, rest_answer: str) -> np.ndarray:
        """Omit the pairs whose answer would contradict the selected ones, or a separation."""
        from scipy.sparse import coo_array, csgraph

        synset, _, sizes = get_synset_indices(self.results)
        a, b = (synset[column] for column in self.ids)
        merged = rest if rest_answer == "yes" else selected
        graph = coo_array((np.ones(len(merged)), (a[merged], b[merged])), (len(sizes), len(sizes)))
        component = csgraph.connected_components(graph, directed=False)[1]
        if rest_answer == "no":
            return np.asarray(rest[component[a[rest]] != component[b[rest]]])
        first, second = (
            component[np.append(column[selected], synset[tags])]
            for column, tags in zip(
                (a, b), get_decided_pairs(self.results, "separate"), strict=True
            )
        )
        return np.asarray(rest[~np.isin(component[a[rest]], first[first == second])])
