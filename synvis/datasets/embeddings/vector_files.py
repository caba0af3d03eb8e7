"""Streams a user's vectors from Parquet or .npy files."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from synvis.datasets.labels.columns import LABEL_COLUMNS
from synvis.datasets.source import expand_pattern
from synvis.errors import SynvisError, require
from synvis.store import records, storage, tables
from synvis.store.node_cache import fetch_local_copy

_VALUES_PER_BATCH, _MAX_BATCH_ROWS = 1 << 22, 1 << 16
_VECTOR_NAME = re.compile(r"emb|vec|feat", re.IGNORECASE)
_NUMBERED_NAME = re.compile(r"(.*?)([0-9]+)")


class VectorFile(NamedTuple):
    file: storage.File
    row_count: int
    width: int  # 0 if every vector is null or empty
    columns: tuple[str, ...]  # one list column or `width` scalar columns; empty for .npy
    table: str | None  # the Parquet file whose rows describe these vectors, if there is one

    def iter_batches(self) -> Iterator[np.ndarray]:
        """Yield all rows as float32 [rows, width]. A null vector or value becomes NaN."""
        location, width = self.file.location, self.width
        batch_size = min(max(_VALUES_PER_BATCH // max(width, 1), 1), _MAX_BATCH_ROWS)
        if not self.columns:
            for start in range(0, self.row_count, batch_size):
                # A map per batch releases the pages of the earlier ones.
                yield _cast_to_float32(_map_array(location)[start : start + batch_size])
            return
        with tables.open_parquet(location) as file:
            for batch in file.iter_batches(batch_size, columns=list(self.columns)):
                if _get_item_type(batch[0].type):
                    yield _decode_lists(batch[0], width, location)
                else:
                    yield np.column_stack([_decode_numbers(batch[name]) for name in self.columns])


def _cast_to_float32(values: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return np.array(values, np.float32, order="C")


def _decode_numbers(values: pa.Array) -> np.ndarray:
    return np.asarray(values.cast(pa.float32(), safe=False).to_numpy(zero_copy_only=False))


def _get_lengths(column: pa.Array) -> np.ndarray:
    lengths = pc.list_value_length(getattr(column, "storage", column))
    return np.asarray(lengths.fill_null(0))


def _decode_lists(column: pa.Array, width: int, location: str) -> np.ndarray:
    lengths = _get_lengths(column)
    widths = sorted({width, *np.unique(lengths[lengths > 0]).tolist()})
    require(len(widths) == 1, f"{location} has vectors of mixed widths: {widths[:5]}")
    values = _decode_numbers(getattr(column, "storage", column).flatten())
    if lengths.all():
        return values.reshape(-1, width)
    vectors = np.full((len(column), width), np.nan, np.float32)
    vectors[lengths > 0] = values.reshape(np.count_nonzero(lengths), width)
    return vectors


def _is_number(data_type: pa.DataType) -> bool:
    return bool(pa.types.is_floating(data_type) or pa.types.is_integer(data_type))


def _get_item_type(data_type: pa.DataType) -> pa.DataType | None:
    data_type = getattr(data_type, "storage_type", data_type)
    return getattr(data_type, "value_type", None) if data_type.num_fields else None


def find_vector_columns(schema: pa.Schema) -> dict[str, tuple[str, ...]]:
    """Return the columns of each possible vector in `schema`, by its name or column prefix."""
    candidates: dict[str, tuple[str, ...]] = {}
    numbered = defaultdict[str, dict[int, str]](dict)
    for field in schema:
        item_type = _get_item_type(field.type)
        number_type, is_named = item_type or field.type, _VECTOR_NAME.search(field.name)
        if not _is_number(number_type) or tables.match_column([field.name], LABEL_COLUMNS):
            continue
        is_vector_type = is_named or pa.types.is_floating(number_type)
        if item_type and (is_vector_type or item_type.bit_width == 8):
            candidates[field.name] = (field.name,)
        elif not item_type and is_vector_type and (match := _NUMBERED_NAME.fullmatch(field.name)):
            numbered[match[1]][int(match[2])] = field.name
    for prefix, name_by_index in numbered.items():
        if min(name_by_index) <= 1 and (len(name_by_index) > 1 or _VECTOR_NAME.search(prefix)):
            candidates[prefix or "0"] = tuple(name_by_index[n] for n in sorted(name_by_index))
    return candidates


def _select_vector_columns(
    schema: pa.Schema, requested: str | None, location: str
) -> tuple[str, ...]:
    candidates = find_vector_columns(schema)
    columns = ", ".join(f"{field.name} ({field.type})" for field in list(schema)[:20])
    if requested:
        name = tables.match_column(candidates, [requested, f"{requested}_"])
        require(
            name, f"--vector-column: {location} has no vectors in {requested}; it has {columns}"
        )
        return candidates[str(name)]
    require(
        candidates,
        f"{location} has no vectors: expected a column of lists of numbers, or numbered columns "
        f"such as emb_0, emb_1. It has {columns}",
    )
    names = list(filter(_VECTOR_NAME.search, candidates)) or list(candidates)
    require(
        len(names) == 1,
        f"{location} has several vector columns, {' and '.join(names)}; "
        "choose one with --vector-column",
    )
    return candidates[names[0]]


def _map_array(location: str) -> np.ndarray:
    """Memory-map the .npy file at `location`, which never unpickles."""
    try:
        return np.lib.format.open_memmap(str(fetch_local_copy(location)), "r")
    except (ValueError, EOFError) as error:
        raise SynvisError(
            f"--embeddings {location} is neither Parquet nor a plain numeric .npy array ({error}). "
            "Save it with numpy.save(FILE, numpy.stack(vectors))"
        ) from error


def _open_array(file: storage.File, table: str | None) -> VectorFile:
    array = _map_array(file.location)
    require(array.dtype.kind in "fiu", f"{file.location} has the non-real dtype {array.dtype}")
    require(
        array.ndim == 2,
        f"{file.location} has the shape {array.shape}, but must be 2-D: [rows, width]",
    )
    return VectorFile(file, len(array), array.shape[1], (), table)


def _open_file(file: storage.File, vector_column: str | None) -> VectorFile:
    if not records.is_parquet(file.location):
        return _open_array(file, None)
    with tables.open_parquet(file.location) as parquet:
        columns = _select_vector_columns(parquet.schema_arrow, vector_column, file.location)
        width = len(columns)
        if _get_item_type(parquet.schema_arrow.field(columns[0]).type):
            batches = parquet.iter_batches(64, columns=list(columns))
            width = next(filter(None, (int(_get_lengths(b[0]).max()) for b in batches)), 0)
        return VectorFile(file, parquet.metadata.num_rows, width, columns, file.location)


def _open_directory(directory: str, vector_column: str | None) -> list[VectorFile]:
    arrays = storage.list_files(storage.join(directory, "img_emb"), recursive=False)
    vector_files = []
    for file in arrays:  # clip-retrieval's layout
        if match := re.search(r"/img_emb_([0-9]+)\.npy$", file.location):
            table = storage.join(directory, "metadata", f"metadata_{match[1]}.parquet")
            require(storage.find_file(table), f"{file.location} needs {table}, which is missing")
            vector_files.append(_open_array(file, table))
    return vector_files or [
        _open_file(file, vector_column) for file in tables.list_table_files(directory)
    ]


def open_vector_files(location: str, vector_column: str | None) -> list[VectorFile]:
    """Open the file, directory or pattern `location`, without reading its vectors."""
    vector_files = []
    for match in expand_pattern(location):
        if file := storage.find_file(match):
            vector_files.append(_open_file(file, vector_column))
        else:
            require(storage.is_directory(match), f"--embeddings {match} does not exist")
            vector_files += _open_directory(match, vector_column)
    require(vector_files, f"--embeddings {location} contains no Parquet files")
    vector_files = [file for file in vector_files if file.row_count]
    require(any(file.width for file in vector_files), f"--embeddings {location} has no vectors")
    return vector_files


def get_common_width(vector_files: Sequence[VectorFile]) -> int:
    """Return the width of `vector_files`. Raises SynvisError if they differ."""
    location_by_width = {file.width: file.file.location for file in vector_files if file.width}
    widths = ", ".join(f"{width} in {name}" for width, name in location_by_width.items())
    require(len(location_by_width) == 1, f"the vectors have mixed widths: {widths}")
    return next(iter(location_by_width))
