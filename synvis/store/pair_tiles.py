"""A distance matrix as Parquet files of pairs, one for each tile of its upper triangle."""

import logging
import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from synvis.errors import require
from synvis.store import parquet_encoding as parquet
from synvis.store import storage, tables

logger = logging.getLogger(__name__)

_ROWS_PER_GROUP = 256
_INDEX_BITS = 16
_LABEL_BYTES = 0.1  # per pair, for two dictionary-encoded and compressed labels
_MAX_DISK_FRACTION = 0.9


def check_disk_space(directory: str, label_count: int, column_count: int, optional: bool) -> bool:
    """Whether all pairs fit on the disk of `directory`. If not, raise, or warn if `optional`."""
    if storage.is_remote(directory):
        return True
    pair_count, existing_directory = label_count * (label_count - 1) // 2, directory
    while not os.path.isdir(existing_directory):
        existing_directory = storage.get_parent(existing_directory)
    free_bytes = shutil.disk_usage(existing_directory).free + sum(
        file.size for file in storage.list_files(directory)
    )
    if (
        required_bytes := pair_count * (_LABEL_BYTES + 4 * column_count)
    ) <= _MAX_DISK_FRACTION * free_bytes:
        return True
    reason = (
        f"the {pair_count:,} pairs of {label_count:,} labels take {required_bytes / 1e9:.1f} GB, "
        f"too large for the {free_bytes / 1e9:.1f} GB free on the disk of {existing_directory}"
    )
    require(optional, f"{reason}. Pass --no-pairs: the other tables and lookups do not need them")
    logger.warning(f"Leaving out {storage.get_basename(directory)}/: {reason}")
    return False


def _write_label_chunk(
    sink: pa.NativeFile, name: str, labels: list[bytes], row_count: int, indices: bytes
) -> parquet.Struct:
    """Write a chunk whose dictionary is `labels`. `indices` are runs of `_INDEX_BITS` values."""
    dictionary = parquet.Dictionary(len(labels), b"".join(map(parquet.prefix_length, labels)))
    data = _encode_definition_levels(row_count) + bytes([_INDEX_BITS]) + indices
    statistics = parquet.describe_strings(labels)
    return parquet.write_chunk(
        sink, [name.encode()], parquet.BYTE_ARRAY, row_count, data, dictionary, statistics
    )


def _encode_definition_levels(row_count: int) -> bytes:
    return parquet.prefix_length(parquet.encode_rle_run(1, row_count))  # no value is null


def _write_row_group(
    sink: pa.NativeFile,
    row_labels: pa.Array,
    column_labels: pa.Array,
    tiles: Mapping[str, np.ndarray],
    mask: np.ndarray,
) -> parquet.Struct:
    """Write the cells of `tiles` in `mask`, and return the RowGroup."""
    counts, is_used = np.count_nonzero(mask, axis=1), mask.any(axis=0)
    row_count = int(counts.sum())
    cells = slice(None) if row_count == mask.size else mask
    row_runs = b"".join(
        parquet.encode_rle_run(index, count, _INDEX_BITS // 8)
        for index, count in enumerate(counts[counts > 0].tolist())
    )
    # Each row repeats these indices, so zstd reduces them to almost nothing.
    indices = np.broadcast_to((is_used.cumsum() - 1).astype("<u2"), mask.shape)[cells]
    column_run = parquet.encode_bit_packed_run(indices.ravel().view(np.uint8), _INDEX_BITS)
    chunks = [
        _write_label_chunk(sink, name, labels.cast(pa.binary()).to_pylist(), row_count, runs)
        for name, labels, runs in (
            ("label_a", row_labels.filter(counts > 0), row_runs),
            ("label_b", column_labels.filter(is_used), column_run),
        )
    ]
    for name, tile in tiles.items():
        data = _encode_definition_levels(row_count) + np.ascontiguousarray(tile[cells], "<f4").data
        chunks.append(  # the floats barely shrink
            parquet.write_chunk(
                sink, [name.encode()], parquet.FLOAT, row_count, data, should_compress=False
            )
        )
    return parquet.describe_row_group(chunks, row_count)


def write_pairs(
    location: str,
    labels: pa.Array,
    rows: range,
    columns: range,
    tiles: Mapping[str, np.ndarray],
    mask: np.ndarray | None = None,
) -> None:
    """Write the cells in `mask` (default: above the diagonal), one column for each of `tiles`.

    `labels` is sorted, so row group statistics let readers skip nearly all files. Arrow's writer
    would encode the labels pair by pair, which takes as long as computing the distances.
    """
    if len(columns) > 1 << _INDEX_BITS:
        raise ValueError(f"{len(columns)} columns exceed {_INDEX_BITS}-bit dictionary indices")
    if mask is None:
        shape = len(rows), len(columns)
        mask = ~np.tri(*shape, dtype=bool) if rows == columns else np.ones(shape, bool)
    row_labels, column_labels = labels[rows.start : rows.stop], labels[columns.start : columns.stop]
    sink, row_groups = pa.BufferOutputStream(), []
    sink.write(parquet.MAGIC)
    for start in range(0, len(rows), _ROWS_PER_GROUP):
        span = slice(start, start + _ROWS_PER_GROUP)
        if mask[span].any():
            blocks = {name: tile[span] for name, tile in tiles.items()}
            row_groups.append(
                _write_row_group(sink, row_labels[span], column_labels, blocks, mask[span])
            )
    label_types = dict.fromkeys(["label_a", "label_b"], pa.string())
    elements = [
        *(parquet.describe_column(name, parquet.BYTE_ARRAY, parquet.UTF8) for name in label_types),
        *(parquet.describe_column(name, parquet.FLOAT) for name in tiles),
    ]
    schema = pa.schema(label_types | dict.fromkeys(tiles, pa.float32()))
    parquet.write_footer(sink, elements, row_groups, "synvis pairs 1", schema)
    storage.write_bytes(location, sink.getvalue())


@dataclass(frozen=True)
class StoredDistanceMatrix:
    """A distance matrix backed by its Parquet files. Each block must be within one tile."""

    directory: str
    label_count: int
    tile_size: int

    def __len__(self) -> int:
        return self.label_count

    def compute_block(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        (tile_row, top), (tile_column, left) = (
            divmod(rows[0], self.tile_size),
            divmod(columns[0], self.tile_size),
        )
        part_index = (
            tile_row * -(-self.label_count // self.tile_size)
            - tile_row * (tile_row + 1) // 2
            + tile_column
        )
        with tables.open_parquet(tables.get_part_location(self.directory, part_index)) as file:
            values = file.read(["distance"])[0].to_numpy()
        width = min(self.tile_size, self.label_count - tile_column * self.tile_size)
        if tile_row == tile_column:
            from scipy.spatial.distance import squareform

            values = squareform(values, checks=False)
        return values.reshape(-1, width)[top : top + len(rows), left : left + len(columns)]
