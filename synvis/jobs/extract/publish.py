"""Writes the published feature tables from the journal."""

import functools
import hashlib
import operator
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from synvis.features.fne import Float16Discretiser, Moments
from synvis.jobs.extract.journal import read_outputs
from synvis.models.feature_sets import FNE, FeatureSet
from synvis.store import tables, vector_parquet
from synvis.store.runs import compute_digest

ROWS_PER_FILE = 8192
_IMAGES_PER_FILE = 1 << 20
_BATCH_ROWS = 128


class TableSpec(NamedTuple):
    directory: str
    feature_set: FeatureSet  # selects the journal column to read
    parameters: dict[str, Any]  # of its postprocessor


def select_unique_images(rows: pa.Table) -> pa.Table:
    """Return the first of `rows` for each key. Rows with the same key must be adjacent."""
    keys = rows["key"]
    is_new_key = pc.not_equal(keys[1:], keys[:-1]).chunks
    return (
        tables.filter_rows(rows, pa.chunked_array([pa.array([True]), *is_new_key]))
        if len(keys)
        else rows
    )


def compute_table_digest(table: pa.Table, columns: Sequence[str]) -> str:
    """Hash the values of `columns` in `table`, independently of its memory layout."""
    hasher = hashlib.sha256()
    for start in range(0, table.num_rows, 16384):
        batch = table.slice(start, 16384).select(columns)
        hasher.update(repr([column.to_pylist() for column in batch.columns]).encode())
    return hasher.hexdigest()


def _compact_part_dictionary(parts: pa.ChunkedArray) -> pa.Array:
    """Re-encode `parts`, since a slice would send every journal path to its worker."""
    return parts.cast(pa.string()).combine_chunks().dictionary_encode()


def _find_shard_size(uris: pa.ChunkedArray) -> int:
    """Return the size of the first shard of `uris`, from half of `ROWS_PER_FILE` to all of it."""
    if len(uris) <= ROWS_PER_FILE:
        return len(uris)
    min_size = -(-ROWS_PER_FILE // 2)
    candidates = uris[min_size : ROWS_PER_FILE + 1]
    # Only the file name is hashed, so that the shards do not depend on the dataset's location.
    boundary = min(
        candidates.unique().to_pylist(), key=lambda uri: zlib.crc32(uri.rpartition("/")[2].encode())
    )
    return min_size + int(pc.index(candidates, boundary).as_py())


def split_into_shards(rows: pa.Table) -> list[pa.Table]:
    """Split `rows` into shards of at most `ROWS_PER_FILE` rows, at content-defined boundaries.

    A shard ends before the uri with the lowest hash in a window. Inserting or deleting a range of
    rows therefore changes only the shards near it.
    """
    rows, shards = rows.select(["uri", "label", "part", "slot"]), []
    while rows.num_rows:
        size = _find_shard_size(rows["uri"])
        shard, rows = rows.slice(0, size), rows.slice(size)
        shards.append(shard.set_column(2, "part", _compact_part_dictionary(shard["part"])))
    return shards


def compute_shard_digest(shard: pa.Table) -> str:
    """Hash the rows of `shard`. A part's path identifies its networks and its images' keys."""
    parts = shard["part"].combine_chunks()
    return compute_digest(
        compute_table_digest(shard, ["uri", "label"]),
        parts.dictionary.to_pylist(),
        hashlib.sha256(np.stack([parts.indices.to_numpy(), shard["slot"].to_numpy()])).hexdigest(),
    )


def write_images(directory: str, images: pa.Table) -> None:
    """Write the per-image table `images` to `directory`, in files of `_IMAGES_PER_FILE` rows."""
    for shard_index, start in enumerate(range(0, images.num_rows, _IMAGES_PER_FILE)):
        tables.write_table(directory, images.slice(start, _IMAGES_PER_FILE), shard_index)


def compute_shard_moments(rows: pa.Table) -> Moments:
    """Return the per-feature moments of the FNE activations of `rows`."""
    outputs = read_outputs(rows, FNE.name, _BATCH_ROWS)
    moments = (Moments.from_activations(values) for _, values in outputs)
    return functools.reduce(operator.add, moments)


def _iter_vectors(
    images: pa.Table, feature_set: FeatureSet, parameters: dict[str, Any]
) -> Iterator[np.ndarray]:
    """Yield batches of the postprocessed outputs of `images`."""
    if feature_set == FNE:
        discretise = Float16Discretiser(**parameters)
        for _, values in read_outputs(images, FNE.name, _BATCH_ROWS, np.float16):
            yield discretise(values)
    else:
        for _, values in read_outputs(images, feature_set.name, _BATCH_ROWS):
            yield feature_set.postprocess_outputs(values, **parameters)


def write_shard(shard: tuple[int, pa.Table], specs: Sequence[TableSpec]) -> np.ndarray:
    """Write `shard` to each table in `specs`, and return the FNE's counts of -1, 0 and +1.

    An image's vector is computed once, however many rows it has.
    """
    shard_index, rows = shard
    part_indices = rows["part"].combine_chunks().indices.to_numpy()
    is_new_image = np.diff([part_indices, rows["slot"].to_numpy()], prepend=-1).any(axis=0)
    images, image_indices = rows.filter(is_new_image), np.cumsum(is_new_image) - 1
    counts = np.zeros(3, np.int64)
    for directory, feature_set, parameters in specs:
        batches = _iter_vectors(images, feature_set, parameters)
        vectors = tables.scatter_rows(batches, np.arange(len(images)))
        location = tables.get_part_location(directory, shard_index)
        vector_parquet.write_file(location, rows.select(["uri", "label"]), vectors, image_indices)
        if feature_set == FNE:
            by_image = [[np.count_nonzero(row == value) for value in (-1, 0, 1)] for row in vectors]
            counts += np.bincount(image_indices) @ np.array(by_image)
    return counts
