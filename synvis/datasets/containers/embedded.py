"""Parquet files that hold image bytes, as Hugging Face and img2dataset write them."""

import itertools
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from synvis.datasets.rows import Row
from synvis.errors import require
from synvis.store import tables

IMAGE_COLUMNS = ("image", "img", "jpg", "png", "webp", "bytes")


def is_binary_type(data_type: pa.DataType) -> bool:
    if pa.types.is_struct(data_type):
        return "bytes" in data_type.names
    return data_type in (pa.binary(), pa.large_binary(), pa.binary_view())


def find_image_column(location: str, requested_column: str | None) -> str | None:
    """Return the image column of the Parquet file at `location`, or None if it has none."""
    with tables.open_parquet(location) as file:
        schema = file.schema_arrow
    candidates = [field.name for field in schema if is_binary_type(field.type)]
    if requested_column and (column := tables.match_column(schema.names, [requested_column])):
        return column if column in candidates else None
    if (column := tables.match_column(candidates, IMAGE_COLUMNS)) or not candidates:
        return column
    require(len(candidates) == 1, f"{location}: choose one of {candidates} with --uri-column")
    return candidates[0]


def count_rows(location: str) -> int:
    with tables.open_parquet(location) as file:
        return int(file.metadata.num_rows)


def create_row(file: Row, column: str, row_index: int, path: str | None = None) -> Row:
    """Return the listing row for `column` at `row_index` in the Parquet `file`."""
    uri, path = f"{file.uri}#{row_index}", path or f"{file.path}#{row_index}"
    return Row(uri, None, file.version, 0, file.uri, row_index, column, None, 0, 0, path)


def _iterate_null_flags(file: pq.ParquetFile, leaf_path: str) -> Iterator[bool]:
    """Yield whether `leaf_path` is null in each row, from row group statistics if possible."""
    for group_index in range(file.num_row_groups):
        group = file.metadata.row_group(group_index)
        chunks = map(group.column, range(group.num_columns))
        statistics = next(chunk for chunk in chunks if chunk.path_in_schema == leaf_path).statistics
        if (
            statistics
            and statistics.has_null_count
            and statistics.null_count in (0, group.num_rows)
        ):
            yield from itertools.repeat(statistics.null_count > 0, group.num_rows)
        else:
            for batch in file.iter_batches(32, [group_index], [leaf_path]):
                yield from np.asarray(batch[0].flatten()[0].is_null())


def iterate_paths(file: pq.ParquetFile, column: str) -> Iterator[tuple[str | None, bool]]:
    """Yield each row's path in `column`, and whether the image is external to `file`."""
    data_type = file.schema_arrow.field(column).type
    if (
        not pa.types.is_struct(data_type)
        or "path" not in data_type.names
        or data_type["path"].type == pa.null()
    ):
        yield from itertools.repeat((None, False), file.metadata.num_rows)
        return
    batches = file.iter_batches(columns=[f"{column}.path"])
    image_paths = (path for batch in batches for path in batch[0].flatten()[0].to_pylist())
    for path, is_null in zip(
        image_paths, _iterate_null_flags(file, f"{column}.bytes"), strict=True
    ):
        yield path, bool(path and is_null)


def _iterate_cells(location: str, column: str, first_row: int) -> Iterator[tuple[int, pa.Scalar]]:
    """Yield (row index, cell), starting at the row group that contains `first_row`."""
    with tables.open_parquet(location) as file:
        start = 0
        for group in range(file.num_row_groups):
            row_count = file.metadata.row_group(group).num_rows
            if start + row_count > first_row:
                batches = file.iter_batches(32, [group], [column])
                yield from enumerate((cell for batch in batches for cell in batch[0]), start)
            start += row_count


class EmbeddedReader:
    """Reads images from one file. Reads at increasing positions reuse the open iterator."""

    def __init__(self, location: str, column: str) -> None:
        self._source = location, column
        self._iterate_cells: Iterator[tuple[int, pa.Scalar]] | None = None
        self._last_position = -1

    def read_image(self, position: int) -> bytes | None:
        if (
            self._iterate_cells is None
            or not self._last_position < position < self._last_position + 1000
        ):
            self._iterate_cells = _iterate_cells(*self._source, position)
        cells, self._iterate_cells = (
            self._iterate_cells,
            None,
        )  # discard the iterator if the read fails
        value = next((cell.as_py() for row_index, cell in cells if row_index == position), None)
        self._iterate_cells, self._last_position = cells, position
        return value["bytes"] if isinstance(value, dict) else value
