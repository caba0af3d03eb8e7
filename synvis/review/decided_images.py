"""Applies the `keep`, `drop`, `retag` and `add` decisions to the (image, tag) rows."""

import copy
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow.compute as pc

from synvis.results.stored import StoredResults
from synvis.results.tagged_images import TaggedImages, TagStatus, find_indices
from synvis.review.decisions import IMAGE_TAG_ACTIONS, Decision

_STATUS_BY_ACTION = {action: int(TagStatus[action.upper()]) for action in IMAGE_TAG_ACTIONS}
_ROW_COLUMNS = ("image", "input_tag", "tag", "score", "status", "suggested_tag")


@dataclasses.dataclass(slots=True)
class _Row:
    index: int  # in the stored rows; -1 for an appended row
    image: int
    input_tag: str
    tag: str
    score: float
    status: int


def _select_rows(rows: list[_Row], line: Decision) -> list[_Row]:
    """Return which of one image's `rows` the tag of `line` refers to.

    That is the row with that input tag, preferably one that still has it, and otherwise the rows
    that were retagged to it. `add` never refers to a row that has lost the tag.
    """
    tag = line.tag
    return (
        [row for row in rows if row.input_tag == tag == row.tag]
        or [row for row in rows if row.input_tag == tag and line.action != "add"]
        or [row for row in rows if row.tag == tag]
    )


class _LineReplay:
    """Applies lines in order to the stored rows of `images`, which are image indices."""

    def __init__(self, stored: StoredResults, images: np.ndarray) -> None:
        self._stored, self._images, source = stored, images, stored.images
        self.rows_by_image: dict[int, list[_Row]] = {image: [] for image in images.tolist()}
        indices = np.flatnonzero(np.isin(source.image, images))
        columns = source.image, source.tag, source.score, source.status
        for index, image, tag_index, score, status in zip(
            indices.tolist(), *(column[indices].tolist() for column in columns), strict=True
        ):
            tag = source.tags[tag_index]
            self.rows_by_image[image].append(_Row(index, image, tag, tag, score, status))

    @functools.cached_property
    def _suggestions(self) -> set[tuple[int, str]]:
        table, uris = self._stored.label_suggestions, self._stored.images.uris.take(self._images)
        table = table.filter(pc.is_in(table["uri"], uris))
        images = self._images[find_indices(table["uri"], uris)].tolist()
        return set(zip(images, table["tag"].to_pylist(), strict=True))

    def apply_line(self, line: Decision, image: int) -> str:
        """Apply `line` to `image`. Return the input tag of its row, or "" if there is none."""
        rows, is_add = _select_rows(self.rows_by_image[image], line), line.action == "add"
        if not rows and (is_add or (image, line.tag) in self._suggestions):
            rows = [_Row(-1, image, line.tag, line.tag, 1, TagStatus.FITS)]
            self.rows_by_image[image] += rows
        for row in rows:
            row.tag, row.status = line.other or line.tag, _STATUS_BY_ACTION[line.action]
            if is_add and math.isnan(row.score):
                row.score = 1
        return rows[0].input_tag if rows else ""


def _replace_rows(
    source: TaggedImages, current: TaggedImages, images: np.ndarray, rows: list[_Row]
) -> TaggedImages:
    """Return `current`, which derives from `source`, with `rows` as the rows of `images`.

    Appended rows are sorted by image and new tags by name, whatever the order of the updates.
    """
    row_count, tag_count = len(source.image), len(source.tags)
    appended_images = current.image[row_count:]
    retained_rows = row_count + np.flatnonzero(~np.isin(appended_images, images))
    new_indices = {tag: index for index, tag in enumerate(current.tags[tag_count:], tag_count)}

    def find_tag_index(tag: str) -> int:
        if (index := source.index_by_tag.get(tag)) is not None:
            return index
        return new_indices.setdefault(tag, tag_count + len(new_indices))

    indices = np.array([row.index for row in rows], int)
    is_stored = indices >= 0
    values: dict[str, Any] = {
        "image": [row.image for row in rows],
        "input_tag": [find_tag_index(row.input_tag) for row in rows],
        "tag": [find_tag_index(row.tag) for row in rows],
        "score": [row.score for row in rows],
        "status": [row.status for row in rows],
        "suggested_tag": np.full(len(rows), -1),
    }
    values["suggested_tag"][is_stored] = source.suggested_tag[indices[is_stored]]
    columns: dict[str, Any] = {}
    for name in _ROW_COLUMNS:
        column = getattr(current, name)
        new_values = np.array(values[name], column.dtype)
        parts = column[:row_count], column[retained_rows], new_values[~is_stored]
        columns[name] = np.concatenate(parts)
        columns[name][indices[is_stored]] = new_values[is_stored]
    order = row_count + np.argsort(columns["image"][row_count:], kind="stable")
    for column in columns.values():
        column[row_count:] = column[order]

    new_tags = list(new_indices)
    tag_columns = columns["tag"], columns["input_tag"]
    used_indices = np.unique(np.concatenate([c[c >= tag_count] for c in tag_columns])) - tag_count
    sorted_indices = sorted(used_indices.tolist(), key=new_tags.__getitem__)
    final_indices = np.zeros(len(new_tags), int)
    final_indices[sorted_indices] = tag_count + np.arange(len(sorted_indices))
    for column in tag_columns:
        is_new = column >= tag_count
        column[is_new] = final_indices[column[is_new] - tag_count]
    added_tags = [new_tags[index] for index in sorted_indices]
    if added_tags != current.tags[tag_count:]:
        return TaggedImages(source.uris, source.tags + added_tags, **columns)
    return current.replace_columns(**columns)


class DecidedImages:
    """The stored (image, tag) rows after a list of decisions. Immutable.

    A line appends a row if it is an `add` of a tag that the image lacks, or is about a row of
    `stored.label_suggestions`. Appended rows, and unscored ones that `add` refers to, score 1.
    """

    def __init__(self, stored: StoredResults) -> None:
        self._stored, self.images = stored, stored.images
        # One entry per line and image that it names, in line order. An unknown image is -1.
        self._line_indices = self._image_indices = np.empty(0, np.int32)
        self._tag_ids = np.empty(0, np.int32)  # identifies the input tag of its row; -1 if none
        self._id_by_tag = {"": -1}  # only grows, and is shared with derived copies

    def replace_suffix(self, lines: Sequence[Decision], start: int) -> DecidedImages:
        """Return a copy for `lines`, which differ from the previous ones from index `start`.

        Only the images that the removed or the new lines name are recomputed.
        """
        offset = int(np.searchsorted(self._line_indices, np.int32(start)))
        indices = [n for n in range(start, len(lines)) if lines[n].action in IMAGE_TAG_ACTIONS]
        if not indices and offset == len(self._line_indices):
            return self
        names = [lines[index].uri for index in indices]
        images_by_name = self._stored.resolve_image_names(names)
        line_images = [images_by_name.get(name, (-1,)) for name in names]
        new_images = np.fromiter(itertools.chain.from_iterable(line_images), np.int32)
        new_lines = np.array(indices, np.int32).repeat(np.fromiter(map(len, line_images), int))
        updated = copy.copy(self)
        updated._line_indices = np.append(self._line_indices[:offset], new_lines)
        updated._image_indices = np.append(self._image_indices[:offset], new_images)
        updated._tag_ids = np.append(self._tag_ids[:offset], np.full_like(new_images, -1))
        affected_images = np.union1d(self._image_indices[offset:], new_images)
        updated._replay_images(lines, affected_images[affected_images >= 0])
        return updated

    def _replay_images(self, lines: Sequence[Decision], images: np.ndarray) -> None:
        """Recompute the rows and the entries of `images` from all of their `lines`."""
        if not len(images):
            return
        replay, id_by_tag = _LineReplay(self._stored, images), self._id_by_tag
        entries = np.flatnonzero(np.isin(self._image_indices, images))
        entry_lines = map(lines.__getitem__, self._line_indices[entries].tolist())
        tags = map(replay.apply_line, entry_lines, self._image_indices[entries].tolist())
        self._tag_ids[entries] = [id_by_tag.setdefault(tag, len(id_by_tag)) for tag in tags]
        rows = list(itertools.chain.from_iterable(replay.rows_by_image.values()))
        self.images = _replace_rows(self._stored.images, self.images, images, rows)

    def find_unmatched_line_indices(self) -> np.ndarray:
        """Return the indices of the lines that refer to no row."""
        is_matched = self._tag_ids >= 0
        indices = np.unique(self._line_indices[~is_matched])
        if len(indices):  # a line that names several images may match one of them
            indices = indices[~np.isin(indices, self._line_indices[is_matched])]
        return np.asarray(indices)

    def iter_rows(self, line_indices: np.ndarray) -> Iterator[tuple[int, int, int]]:
        """Yield (line index, image, id of the input tag) for the rows of `line_indices`."""
        entries = np.flatnonzero(np.isin(self._line_indices, line_indices) & (self._tag_ids >= 0))
        columns = self._line_indices, self._image_indices, self._tag_ids
        return zip(*(column[entries].tolist() for column in columns), strict=True)
