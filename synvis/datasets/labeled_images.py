"""All labelled images of a features directory, with feature readers that run on workers."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from synvis.datasets.tag_images import TagImages, read_array
from synvis.runtime import cluster
from synvis.store import storage
from synvis.store.feature_table import FeatureTable, RowReader
from synvis.store.imported_table import Standardization

_FILES_PER_TASK = 256
# Returns a row range's features: the backbone's, then the image-text model's if present.
FeatureReader = Callable[[], list[np.ndarray]]


class LabeledImages(NamedTuple):
    """The first four arrays have one entry per (image, label) pair, sorted by label."""

    labels: np.ndarray  # indices into the directory's labels
    rows: np.ndarray
    ids: np.ndarray  # random image ids, independent of row order
    canonical_indices: np.ndarray  # the entry that represents an image and its duplicates
    unlabelled_rows: np.ndarray  # sorted
    # Returns one reader per span of the sorted row indices that it takes.
    create_readers: Callable[[np.ndarray], list[tuple[slice, FeatureReader]]]
    read_uris: Callable[[np.ndarray], pa.Array]  # takes sorted row indices


def _read_rows(tables: list[RowReader], standardization: Standardization) -> list[np.ndarray]:
    convert = standardization.compute_directions
    return [
        np.concatenate([convert(vectors) for _, vectors, _ in rows.iter_vectors()])
        for rows in tables
    ]


def _index_table(table: FeatureTable) -> LabeledImages:
    # Only extract guarantees that both tables have the same row order.
    clip_tables = [FeatureTable(table.root, "clip")] if "clip" in table.get_weights() else []
    standardization = Standardization.from_run(table.run)

    def create_readers(rows: np.ndarray) -> list[tuple[slice, FeatureReader]]:
        return [
            (
                span,
                functools.partial(
                    _read_rows,
                    [source.select_rows(rows[span]) for source in (table, *clip_tables)],
                    standardization,
                ),
            )
            for span in table.partition_rows(rows)
        ]

    def read_uris(rows: np.ndarray) -> pa.Array:
        return table.select_rows(rows).read_uris()

    labels, ids, rows = table.entries
    return LabeledImages(
        labels, rows, ids, table.canonical_entries, table.unlabelled_rows, create_readers, read_uris
    )


def _count_array_rows(files: list[str]) -> list[int]:
    return storage.map_in_threads(lambda file: len(read_array(file)), files)


def _read_files(files: list[str], rows: np.ndarray) -> list[np.ndarray]:
    vectors = storage.map_in_threads(read_array, files)
    return [np.concatenate(vectors)[rows].astype(np.float32)]


def _index_arrays(files: list[str]) -> LabeledImages:
    shards = [
        files[start : start + _FILES_PER_TASK] for start in range(0, len(files), _FILES_PER_TASK)
    ]
    row_counts = np.concatenate(
        list(cluster.run_tasks("Counting images", _count_array_rows, shards))
    )
    labels, starts = np.repeat(np.arange(len(files)), row_counts), np.cumsum([0, *row_counts])

    def create_readers(rows: np.ndarray) -> list[tuple[slice, FeatureReader]]:
        shard_starts = starts[:-1:_FILES_PER_TASK]
        boundaries = [*rows.searchsorted(shard_starts).tolist(), len(rows)]
        return [
            (span, functools.partial(_read_files, shard, rows[span] - shard_start))
            for shard, shard_start, span in zip(
                shards, shard_starts, map(slice, boundaries, boundaries[1:]), strict=True
            )
            if span.stop > span.start
        ]

    def read_uris(rows: np.ndarray) -> pa.Array:
        index_pairs = zip(labels[rows], rows - starts[labels[rows]], strict=True)
        return pa.array([f"{files[label]}#{index}" for label, index in index_pairs], pa.string())

    rows = np.arange(len(labels))
    ids = np.random.default_rng(0).permutation(len(rows))
    return LabeledImages(labels, rows, ids, rows, rows[:0], create_readers, read_uris)


def index_labeled_images(features: TagImages) -> LabeledImages:
    """Return the labels and row indices of all images in `features`, without their vectors."""
    if features.table:
        return _index_table(features.table)
    return _index_arrays([features.array_locations[label] for label in features.labels])
