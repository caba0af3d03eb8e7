"""All (image, tag) rows, each with one status that the report and the exports share."""

import enum
import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

SCORES_SCHEMA = pa.schema(
    {
        "uri": pa.string(),
        "tag": pa.string(),
        "score": pa.float64(),
        "noise": pa.bool_(),
        "suggested_tag": pa.string(),
    }
)


class TagStatus(enum.IntEnum):
    FITS = 0
    NOISE = 1
    # Set by a review decision:
    KEEP = 2
    DROP = 3
    RETAG = 4
    ADD = 5


def find_indices(
    values: pa.Array | pa.ChunkedArray, unique_values: pa.Array | pa.ChunkedArray
) -> np.ndarray:
    """Return the index of each of `values` in `unique_values`, or -1 if it is absent."""
    return np.asarray(pc.index_in(values, unique_values).fill_null(-1).to_numpy())


def encode_pairs(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return an int64 key for each unordered index pair (`a[i]`, `b[i]`)."""
    return np.asarray(np.minimum(a, b).astype(np.int64) << 32 | np.maximum(a, b))


def find_unique_pair_indices(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the sorted indices of the first occurrence of each unordered pair in `a` and `b`."""
    return np.sort(np.unique(encode_pairs(a, b), return_index=True)[1])


@dataclass(frozen=True)
class TaggedImages:
    """Parallel arrays with one element per row. Images and tags index `uris` and `tags`."""

    uris: pa.Array
    tags: list[str]
    image: np.ndarray
    input_tag: np.ndarray  # the tag in the input data, or the one that an appended row started with
    tag: np.ndarray  # `input_tag`, unless a decision changed it
    score: np.ndarray  # of `input_tag`; NaN if the row is unscored
    status: np.ndarray
    suggested_tag: np.ndarray  # a tag index, or -1

    @classmethod
    def from_tables(
        cls, scored: pa.Table | None, extracted: pa.Table | None = None
    ) -> TaggedImages:
        """Combine the `scored` rows with the `extracted` rows whose tags have no scores."""
        rows = SCORES_SCHEMA.empty_table() if scored is None else scored
        if extracted is not None:
            unscored = extracted.filter(pc.invert(pc.is_in(extracted["tag"], rows["tag"].unique())))
            rows = pa.concat_tables([rows, unscored], promote_options="default")
        uris = rows["uri"].unique()
        rows = rows.filter(rows["tag"].is_valid())
        tags = pa.concat_arrays([rows[n].unique() for n in ("tag", "suggested_tag")])
        tags = tags.unique().drop_null()
        # Presorting makes the stable sort by tag after each decision nearly free.
        rows = rows.take(np.argsort(find_indices(rows["tag"], tags), kind="stable"))
        input_tag = find_indices(rows["tag"], tags)
        return cls(
            uris,
            tags.to_pylist(),
            find_indices(rows["uri"], uris),
            input_tag,
            input_tag,
            rows["score"].to_numpy(),
            rows["noise"].fill_null(False).to_numpy().astype(np.int8),
            find_indices(rows["suggested_tag"], tags),
        )

    def append_rows(
        self, tags: list[str], image: np.ndarray, tag: np.ndarray, score: np.ndarray
    ) -> TaggedImages:
        """Return a copy with more rows, of status FITS. `tags` must start with `self.tags`."""
        new_values = {"image": image, "input_tag": tag, "tag": tag, "score": score}
        new_values["status"] = np.full(len(image), TagStatus.FITS)
        new_values["suggested_tag"] = np.full(len(image), -1)
        columns: dict[str, Any] = {
            name: np.append(column := getattr(self, name), values.astype(column.dtype))
            for name, values in new_values.items()
        }
        return replace(self, tags=tags, **columns)

    @functools.cached_property
    def index_by_tag(self) -> dict[str, int]:
        return {tag: index for index, tag in enumerate(self.tags)}

    def replace_columns(self, **columns: Any) -> TaggedImages:
        """Return a copy with the row arrays `columns`, which shares `index_by_tag`."""
        updated = replace(self, **columns)
        vars(updated)["index_by_tag"] = self.index_by_tag
        return updated

    @functools.cached_property
    def is_rejected(self) -> np.ndarray:
        return np.asarray((self.status == TagStatus.NOISE) | (self.status == TagStatus.DROP))

    @functools.cached_property
    def row_counts(self) -> np.ndarray:
        """The number of rows per tag."""
        return np.bincount(self.tag, minlength=len(self.tags))

    @functools.cached_property
    def noise_counts(self) -> np.ndarray:
        return np.bincount(self.tag[self.status == TagStatus.NOISE], minlength=len(self.tags))

    @functools.cached_property
    def _tag_order_and_offsets(self) -> tuple[np.ndarray, np.ndarray]:
        return np.argsort(self.tag, kind="stable"), np.cumsum(self.row_counts) - self.row_counts

    def get_tag_rows(self, tag: str) -> np.ndarray:
        """Return the row indices of `tag` by descending score, with rejected rows last."""
        if (index := self.index_by_tag.get(tag)) is None:
            return np.empty(0, int)
        order, starts = self._tag_order_and_offsets
        rows = order[starts[index] : starts[index] + self.row_counts[index]]
        return np.asarray(rows[np.lexsort((-self.score[rows], self.is_rejected[rows]))])

    def select_example_rows(self, tag: str, max_count: int) -> list[int]:
        """Return up to `max_count` rows of `tag`, interleaving its best and its worst rejected.

        The ratio is two to one while both kinds remain, so any prefix is a valid smaller sample.
        """
        rows = self.get_tag_rows(tag)
        accepted_count = len(rows) - np.count_nonzero(self.is_rejected[rows])
        ranked_rows = [
            (float(n), row) for n, row in enumerate(rows[:accepted_count][:max_count].tolist())
        ]
        ranked_rows += [
            (2 * n + 1.5, row)
            for n, row in enumerate(rows[accepted_count:][::-1][:max_count].tolist())
        ]
        return [row for _, row in sorted(ranked_rows)[:max_count]]

    def group_rows_by_image(self, images: Sequence[int]) -> dict[int, list[int]]:
        """Map each image index in `images` to its row indices."""
        rows = np.flatnonzero(np.isin(self.image, images, kind="table" if len(images) else None))
        rows_by_image: dict[int, list[int]] = defaultdict(list)
        for row, image in zip(rows.tolist(), self.image[rows].tolist(), strict=True):
            rows_by_image[image].append(row)
        return rows_by_image
