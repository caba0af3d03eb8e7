"""The grids whose items are (image, tag) rows, images, or pairs of images."""

from typing import Any

import numpy as np
import pyarrow as pa

from synvis.report.catalog import STATUS_NAMES, round_or_none
from synvis.report.grid_base import Answer, Grid
from synvis.results.stored import StoredResults
from synvis.results.tagged_images import TaggedImages, TagStatus
from synvis.review.corrected import CorrectedResults
from synvis.review.decisions import Decision
from synvis.review.image_queues import get_default_splits, mask_images
from synvis.review.tag_queues import get_tag_indices, map_image_tags


def _get_image_names(stored: StoredResults, image: np.ndarray) -> list[str]:
    return stored.get_portable_names(stored.image_metadata.take(image))


def _serialize_images(stored: StoredResults, *images: int) -> dict[str, Any]:
    splits = get_default_splits(stored)
    names = [splits.names[index] if index >= 0 else None for index in splits.split[list(images)]]
    return {"images": list(map(int, images)), "splits": names}


def _list_image_tags(images: TaggedImages, image: np.ndarray) -> list[list[str]]:
    """Return the tags of each of `image` that no decision drops."""
    rows = images.group_rows_by_image(image.tolist())
    return [
        [
            images.tags[images.tag[row]]
            for row in rows[index]
            if images.status[row] != TagStatus.DROP
        ]
        for index in image.tolist()
    ]


def _count_tags(images: TaggedImages, *columns: np.ndarray) -> np.ndarray:
    """Return the number of times that each tag is on an image in `columns`."""
    weights = np.bincount(np.concatenate(columns), minlength=len(images.uris))[images.image]
    return np.bincount(images.tag, weights, len(images.tags)).astype(int)


def _create_row_decisions(
    results: CorrectedResults, rows: np.ndarray, answer: str, new_tag: str = ""
) -> list[Decision]:
    """Return one line per row. It names the input tag, which stays unique after a retag."""
    images, decisions = results.images, []
    columns = [column[rows].tolist() for column in (images.input_tag, images.tag)]
    names = _get_image_names(results.stored, images.image[rows])
    for input_tag, tag, suggested, name in zip(
        *columns, images.suggested_tag[rows].tolist(), names, strict=True
    ):
        if answer == "no":
            action, other = "drop", ""
        elif answer == "yes":
            action, other = ("keep", "") if tag == input_tag else ("retag", images.tags[tag])
        else:
            action, other = "retag", new_tag or images.tags[suggested]
        decisions.append(Decision(action, images.tags[input_tag], other, name))
    return decisions


class RowGrid(Grid):
    """The rows of `results.images` at the indices `rows`."""

    def __init__(self, results: CorrectedResults, rows: np.ndarray) -> None:
        images, self._rows = results.images, rows
        status = images.status[rows]
        has_suggestion = (images.suggested_tag[rows] >= 0) & (status == TagStatus.NOISE)
        answers = {
            "yes": Answer("Keep"),
            "no": Answer("Drop", True),
            "suggested": Answer("Retag", True, has_suggestion),
            "retag": Answer("Retag", True),
        }
        is_protected = get_default_splits(results.stored).is_protected[images.image[rows]]
        ids = images.image[rows], images.input_tag[rows]
        super().__init__(results, ids, answers, is_protected, status > TagStatus.NOISE)

    def serialize_items(self, indices: np.ndarray) -> list[dict[str, Any]]:
        images, has_suggestion = self.results.images, self.scopes["suggested"][indices] > 0
        return [
            _serialize_images(self.results.stored, images.image[row])
            | {
                "tags": [images.tags[images.tag[row]]],
                "score": round_or_none(images.score[row]),
                "status": STATUS_NAMES[images.status[row]],
                "suggested": images.tags[images.suggested_tag[row]] if is_suggested else None,
            }
            for row, is_suggested in zip(self._rows[indices], has_suggestion, strict=True)
        ]

    def create_decisions(self, indices: np.ndarray, answer: str, new_tag: str) -> list[Decision]:
        return _create_row_decisions(self.results, self._rows[indices], answer, new_tag)

    def count_image_tags(self) -> np.ndarray:
        return np.bincount(self.results.images.tag[self._rows])


class QualityGrid(Grid):
    """Images with quality issues. An image without a tag has no row to decide."""

    def __init__(self, results: CorrectedResults, queue: pa.Table) -> None:
        image, self._issues = queue["image"].to_numpy(), queue["issues"]
        images = results.images
        has_row = mask_images(images, images.status != TagStatus.DROP)[image]
        answers = {"yes": Answer("Keep", False, has_row), "no": Answer("Drop", True, has_row)}
        is_protected = get_default_splits(results.stored).is_protected[image]
        is_decided = (images.status > TagStatus.NOISE) & (images.status != TagStatus.DROP)
        super().__init__(
            results, [image], answers, is_protected, mask_images(images, is_decided)[image]
        )

    def serialize_items(self, indices: np.ndarray) -> list[dict[str, Any]]:
        image, all_issues = self.ids[0][indices], self._issues.take(indices).to_pylist()
        all_tags = _list_image_tags(self.results.images, image)
        return [
            _serialize_images(self.results.stored, index) | {"tags": tags, "issues": issues}
            for index, tags, issues in zip(image, all_tags, all_issues, strict=True)
        ]

    def create_decisions(self, indices: np.ndarray, answer: str, new_tag: str) -> list[Decision]:
        """`yes` leaves an image's noise flags in force, unless it has no other undecided row."""
        images = self.results.images
        mask = images.status != TagStatus.DROP
        if answer == "yes":
            mask = images.status == TagStatus.FITS
            mask |= (images.status == TagStatus.NOISE) & ~mask_images(images, mask)[images.image]
        mask &= np.isin(images.image, self.ids[0][indices])
        return _create_row_decisions(self.results, np.flatnonzero(mask), answer)

    def count_image_tags(self) -> np.ndarray:
        return _count_tags(self.results.images, *self.ids)


class LabelSuggestionGrid(Grid):
    def __init__(self, results: CorrectedResults, queue: pa.Table) -> None:
        image, self._probability = queue["image"].to_numpy(), queue["probability"].to_numpy()
        answers = {"yes": Answer("Add", True), "no": Answer("Reject")}
        is_protected = get_default_splits(results.stored).is_protected[image]
        super().__init__(results, (image, get_tag_indices(queue)), answers, is_protected)

    def serialize_items(self, indices: np.ndarray) -> list[dict[str, Any]]:
        image, tag = self.ids
        return [
            _serialize_images(self.results.stored, image[index])
            | {"tags": [self.results.tags[tag[index]]]}
            | {"score": round_or_none(self._probability[index])}
            for index in indices
        ]

    def create_decisions(self, indices: np.ndarray, answer: str, new_tag: str) -> list[Decision]:
        (image, tag), action = self.ids, "add" if answer == "yes" else "drop"
        names = _get_image_names(self.results.stored, image[indices])
        return [
            Decision(action, self.results.tags[index], "", name)
            for index, name in zip(tag[indices].tolist(), names, strict=True)
        ]

    def count_image_tags(self) -> np.ndarray:
        counts = np.bincount(self.ids[1], minlength=len(self.results.tags) + 1)
        return np.asarray(counts[map_image_tags(self.results)])


class DuplicateGrid(Grid):
    def __init__(self, results: CorrectedResults, queue: pa.Table) -> None:
        self._flags = queue.select(["conflict", "leak", "exact"])
        ids = queue["original"].to_numpy(), queue["copy"].to_numpy()
        can_differ = ~queue["exact"].to_numpy()  # no decision separates identical files
        answers = {"yes": Answer("Copy"), "no": Answer("Different", False, can_differ)}
        super().__init__(results, ids, answers)

    def serialize_items(self, indices: np.ndarray) -> list[dict[str, Any]]:
        pairs = np.stack([column[indices] for column in self.ids], axis=1)
        tags = _list_image_tags(self.results.images, pairs.ravel())
        return [
            _serialize_images(self.results.stored, *pairs[index])
            | {"tags": tags[2 * index], "copyTags": tags[2 * index + 1]}
            | flags
            for index, flags in enumerate(self._flags.take(indices).to_pylist())
        ]

    def create_decisions(self, indices: np.ndarray, answer: str, new_tag: str) -> list[Decision]:
        action = "duplicate" if answer == "yes" else "distinct"
        names = (_get_image_names(self.results.stored, column[indices]) for column in self.ids)
        return [Decision(action, "", *pair) for pair in zip(*names, strict=True)]

    def count_image_tags(self) -> np.ndarray:
        return _count_tags(self.results.images, *self.ids)
