"""Per-tag image features, from extract's primary table or MMAI's .npy file per tag."""

import functools
import io
import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from synvis.clustering.metric import sample_sorted_indices
from synvis.errors import SynvisError, require
from synvis.runtime import cluster
from synvis.store import storage
from synvis.store.content_digest import compute_files_digest
from synvis.store.feature_table import FeatureTable, RowReader
from synvis.store.imported_table import Standardization, find_primary_table
from synvis.store.spool import Spool, SpooledRows
from synvis.text.keys import make_match_key

IMAGES_PER_TAG = 50  # as in the VENUE paper
_MIN_VALUES_FOR_RAY = 1 << 28
_FILES_PER_BATCH = 128
# The uris of the spooled rows, in chunks, and each label's row indices.
_SpoolIndex = tuple[list[pa.Array], list[np.ndarray]]


class ImageSet(NamedTuple):
    vectors: SpooledRows
    spooled_uris: pa.Array

    def get_uris(self) -> list[str]:
        return list(self.spooled_uris.take(self.vectors.row_indices).to_pylist())


def _convert_to_float16(vectors: np.ndarray, source: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        converted = vectors.astype(np.float16)
    require(
        np.isfinite(converted).all(), f"{source} has values that are not finite or exceed 65,504"
    )
    return converted


def _read_rows(rows: RowReader, standardization: Standardization) -> tuple[pa.Array, np.ndarray]:
    uris, vectors = [], np.empty((len(rows.row_indices), rows.dim), np.float16)
    for span, batch, batch_uris in rows.iter_vectors(with_uris=True):
        vectors[span] = _convert_to_float16(
            standardization.standardize_vectors(batch), "the table of features"
        )
        uris.append(batch_uris)
    return pa.chunked_array(uris, pa.string()).combine_chunks(), vectors


def _spool_table(
    table: FeatureTable, labels: list[str], max_images: int, spool: Spool
) -> _SpoolIndex:
    """Spool each label's first `max_images` entries, with duplicates replaced by originals.

    The selection does not depend on the table's row order.
    """
    spans = (table.label_offsets[table.index_by_label[label] :][:2] for label in labels)
    rows_by_label = [
        table.entries.rows[table.canonical_entries[start:stop][:max_images]]
        for start, stop in spans
    ]
    row_indices = np.unique(np.concatenate([np.empty(0, np.int64), *rows_by_label]))
    shards, uris = (
        [table.select_rows(row_indices[span]) for span in table.partition_rows(row_indices)],
        [],
    )
    is_large = len(row_indices) * table.dim > _MIN_VALUES_FOR_RAY
    standardization = Standardization.from_run(table.run)
    results = (
        cluster.run_tasks("Reading images", _read_rows, shards, standardization)
        if is_large
        else (_read_rows(shard, standardization) for shard in shards)
    )
    for shard_uris, vectors in results:
        uris.append(shard_uris)
        spool.append_vectors(vectors)
    return uris, list(map(row_indices.searchsorted, rows_by_label))


def read_array(location: str) -> np.ndarray:
    """Read the .npy file at `location` as float16 [images, feature_dim]."""
    try:
        array = np.atleast_2d(np.load(io.BytesIO(storage.read_bytes(location)), allow_pickle=False))
    except (ValueError, EOFError) as error:
        raise SynvisError(f"{location} is not a plain .npy array: {error}") from error
    is_valid_shape = array.dtype.kind in "fiu" and array.size == len(array) * max(array.shape[1:])
    require(is_valid_shape, f"{location} must be a numeric [images, dim] array, not {array.shape}")
    return _convert_to_float16(array.reshape(len(array), max(array.shape[1:])), location)


def _spool_arrays(files: list[str], spool: Spool) -> _SpoolIndex:
    uris, rows = [], []
    for batch in itertools.batched(files, _FILES_PER_BATCH):
        for file, vectors in zip(batch, storage.map_in_threads(read_array, batch), strict=True):
            dims = sorted({vectors.shape[1], spool.dim})
            require(
                len(dims) == 1, f"{storage.get_parent(file)} has vectors of mixed lengths: {dims}"
            )
            uris.append(pa.array([f"{file}#{row}" for row in range(len(vectors))], pa.string()))
            rows.append(spool.append_vectors(vectors).row_indices)
    return uris, rows


def _pool_rows(rows: list[np.ndarray], ranks: np.ndarray, max_images: int) -> np.ndarray:
    """Return at most `max_images` unique indices from `rows`, ordered by their uris' `ranks`."""
    unique_rows = np.unique(np.concatenate([np.empty(0, np.int64), *rows]))
    unique_rows = unique_rows[np.argsort(ranks[unique_rows])]
    if len(unique_rows) <= max_images:
        return unique_rows
    return unique_rows[sample_sorted_indices(len(unique_rows), max_images)]


class TagImages:
    def __init__(self, argument: str, name: str | None = None) -> None:
        self.directory = storage.locate_input(argument)
        name = name or find_primary_table(self.directory)
        files = (
            storage.list_files(self.directory, recursive=False)
            if storage.is_directory(self.directory)
            else []
        )
        files = [
            file
            for file in files
            if file.location.lower().endswith(".npy") and "/._" not in file.location
        ]
        self.array_locations = {
            storage.get_basename(file.location)[:-4]: file.location for file in files
        }
        self.table = None if files else FeatureTable(argument, name, " and no .npy files")
        self.labels = sorted(self.table.image_counts if self.table else self.array_locations)
        self.feature_dim = self.table.dim if self.table else read_array(files[0].location).shape[1]
        self.files = self.table.files if self.table else files
        backbone = self.table.get_weights().get(name) if self.table else None
        self.identity: dict[str, Any] = {"width": self.feature_dim, "backbone": backbone}

    @functools.cached_property
    def fingerprint(self) -> str:
        """A digest of the features, independent of their location."""
        return (
            self.table.fingerprint
            if self.table
            else compute_files_digest(self.files, self.directory)
        )

    def match_labels(self, tags: Sequence[str]) -> list[list[str]]:
        """Return the matching labels for each of `tags`."""
        labels_by_key = defaultdict(list)
        for label in self.labels:
            labels_by_key[make_match_key(label)].append(label)
        # A tag with an exact match does not also take a label that exactly matches another tag.
        exact_matches = set(tags) & set(self.labels)
        return [
            [
                label
                for label in labels_by_key.get(make_match_key(tag), [])
                if label == tag or tag not in exact_matches or label not in exact_matches
            ]
            for tag in tags
        ]

    def count_images(self, tags: Sequence[str]) -> list[int]:
        """Return the image count of each of `tags`, or zeros if the features are .npy files."""
        image_counts = self.table.image_counts if self.table else Counter()
        return [sum(image_counts[label] for label in labels) for labels in self.match_labels(tags)]

    def load_image_sets(
        self, tags: Sequence[str], max_images: int = IMAGES_PER_TAG
    ) -> list[ImageSet]:
        """Load up to `max_images` images for each of `tags`. An unmatched tag gets an empty set."""
        matches = self.match_labels(tags)
        labels, spool = (
            sorted({label for tag_labels in matches for label in tag_labels}),
            Spool(self.feature_dim),
        )
        if self.table:
            parts, rows = _spool_table(self.table, labels, max_images, spool)
        else:
            parts, rows = _spool_arrays([self.array_locations[label] for label in labels], spool)
        uris = pa.chunked_array(parts, pa.string()).combine_chunks()
        ranks, rows_by_label = pc.rank(uris).to_numpy(), dict(zip(labels, rows, strict=True))
        pooled = (
            _pool_rows([rows_by_label[label] for label in tag_labels], ranks, max_images)
            for tag_labels in matches
        )
        return [ImageSet(SpooledRows(spool, row_indices), uris) for row_indices in pooled]
