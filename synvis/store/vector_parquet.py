"""Writes standard Parquet files of ternary or float32 embeddings, and decodes their pages.

Arrow's writer and reader handle list levels value by value, and the writer hashes every ternary
value. Here the levels are constant runs, and a vector's bytes are copied to each of its rows: as
2-bit dictionary indices if it is ternary, else unencoded. Each column chunk has one version 1 data
page.
"""

import struct
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from synvis.features.fne import is_ternary
from synvis.store import storage, tables
from synvis.store.parquet_encoding import (
    BYTE_ARRAY,
    FLOAT,
    INT32,
    INT_8,
    LIST,
    MAGIC,
    OPTIONAL,
    REPEATED,
    UTF8,
    Dictionary,
    Struct,
    describe_column,
    describe_row_group,
    describe_strings,
    encode_bit_packed_run,
    encode_rle_run,
    encode_varint,
    prefix_length,
    write_chunk,
    write_footer,
)

_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_CREATED_BY = "synvis vectors 1"  # identifies the page layout that `read_packed_rows` decodes
_DICTIONARY = Dictionary(3, struct.pack("<3i", -1, 0, 1))
_BIT_WIDTH = b"\2"  # of the dictionary indices

_VALUES_BY_BYTE = ((np.arange(256)[:, None] >> [0, 2, 4, 6] & 3) - 1).astype(np.int8).view("u4")


class Page(NamedTuple):
    """The embedding data page of one row group."""

    offset: int
    size: int
    row_count: int
    dim: int
    is_ternary: bool


def _pack_indices(values: np.ndarray) -> np.ndarray:
    """Pack `values` + 1 at four per byte, low bits first. The last axis is a multiple of 4."""
    words = np.add(values, 1, order="C").view("<u4")
    words *= 0x01041040  # gathers the low two bits of each byte in the top byte
    words >>= 24
    return words.astype(np.uint8)


def _pack_rows(vectors: np.ndarray, vector_indices: np.ndarray) -> np.ndarray:
    if vectors.shape[1] % 4 == 0:  # each row starts on a byte boundary
        return np.asarray(_pack_indices(vectors)[vector_indices])
    values = vectors[vector_indices].ravel()
    return _pack_indices(np.pad(values, (0, -len(values) % 4)))


def _write_string_chunk(sink: pa.NativeFile, name: str, column: pa.ChunkedArray) -> Struct:
    values = column.drop_null().cast(pa.binary()).to_pylist()
    levels = np.packbits(column.is_valid().to_numpy(), bitorder="little")
    data = b"".join(map(prefix_length, [encode_bit_packed_run(levels, 1), *values]))
    statistics = describe_strings(values, column.null_count)
    return write_chunk(sink, [name.encode()], BYTE_ARRAY, len(column), data, None, statistics)


def _encode_levels(row_count: int, dim: int) -> bytes:
    """Encode the repetition and definition levels of `row_count` lists of `dim` values."""
    repetition_levels = (encode_rle_run(0, 1) + encode_rle_run(1, dim - 1)) * row_count
    definition_levels = encode_rle_run(3, row_count * dim)  # no list or element is null
    return prefix_length(repetition_levels) + prefix_length(definition_levels)


def _write_embedding_chunk(
    sink: pa.NativeFile, vectors: np.ndarray, vector_indices: np.ndarray
) -> Struct:
    row_count, dim = len(vector_indices), vectors.shape[1]
    path, levels = [b"embedding", b"list", b"element"], _encode_levels(row_count, dim)
    if vectors.dtype == np.float32:
        data = levels + vectors[vector_indices].tobytes()
        return write_chunk(sink, path, FLOAT, row_count * dim, data)
    data = levels + _BIT_WIDTH + encode_bit_packed_run(_pack_rows(vectors, vector_indices), 2)
    return write_chunk(sink, path, INT32, row_count * dim, data, _DICTIONARY)


def _describe_columns(schema: pa.Schema) -> list[Struct]:
    """Return the SchemaElements below the root of a file with `schema`."""
    is_float = schema[-1].type.value_type == pa.float32()
    physical_type, converted_type = (FLOAT, None) if is_float else (INT32, INT_8)
    return [
        *(describe_column(name, BYTE_ARRAY, UTF8) for name in schema.names[:-1]),
        {3: OPTIONAL, 4: b"embedding", 5: 1, 6: LIST},
        {3: REPEATED, 4: b"list", 5: 1},
        describe_column("element", physical_type, converted_type),
    ]


def write_file(
    location: str, strings: pa.Table, vectors: np.ndarray, vector_indices: np.ndarray
) -> None:
    """Write the string columns `strings` and an `embedding` column to `location`, atomically.

    Row i's embedding is `vectors[vector_indices[i]]`, where `vectors` [vectors, dim] is float32, or
    int8 with values -1, 0 and 1. It is fastest if `vector_indices` is sorted.
    """
    if not 0 < len(vector_indices) == len(strings):
        raise ValueError(f"{len(vector_indices)} vector_indices for {len(strings)} rows of strings")
    if set(strings.schema.types) != {pa.string()}:
        raise ValueError(f"strings must have only string columns, not {strings.schema.types}")
    if vectors.dtype != np.float32 and not (vectors.dtype == np.int8 and is_ternary(vectors)):
        raise ValueError("vectors must be float32, or int8 with only the values -1, 0 and 1")
    dim, sink, row_groups = vectors.shape[1], pa.BufferOutputStream(), []
    sink.write(MAGIC)
    group_size = tables.compute_row_group_size(dim)
    for start in range(0, len(strings), group_size):
        rows, indices = strings.slice(start, group_size), vector_indices[start : start + group_size]
        chunks = [_write_string_chunk(sink, name, rows[name]) for name in rows.column_names]
        used_vectors = vectors[indices.min() : indices.max() + 1]
        chunks.append(_write_embedding_chunk(sink, used_vectors, indices - indices.min()))
        row_groups.append(describe_row_group(chunks, len(rows)))
    list_type = pa.list_(pa.from_numpy_dtype(vectors.dtype), dim)
    schema = strings.schema.append(pa.field("embedding", list_type))
    write_footer(sink, _describe_columns(schema), row_groups, _CREATED_BY, schema)
    storage.write_bytes(location, sink.getvalue())


def locate_pages(file: pq.ParquetFile) -> list[Page | None]:
    """Return each row group's page if `write_file` wrote `file` and 8 divides its dim, or None."""
    metadata = file.metadata
    if metadata.created_by != _CREATED_BY or (dim := file.schema_arrow[-1].type.list_size) % 8:
        return [None] * metadata.num_row_groups
    pages: list[Page | None] = []
    for row_group in map(metadata.row_group, range(metadata.num_row_groups)):
        chunk = row_group.column(row_group.num_columns - 1)
        start_offset = chunk.dictionary_page_offset or chunk.data_page_offset
        size = start_offset + chunk.total_compressed_size - chunk.data_page_offset
        is_indexed = chunk.has_dictionary_page
        pages.append(Page(chunk.data_page_offset, size, row_group.num_rows, dim, is_indexed))
    return pages


def read_packed_rows(file: Any, page: Page, location: str) -> np.ndarray:
    """Read `page` from `file`, which is open at `location`, as uint8 [rows, bytes per row]."""
    file.seek(page.offset)
    encoded, value_count = bytes(file.read(page.size)), page.row_count * page.dim
    prefix, packed_size = _encode_levels(page.row_count, page.dim), 4 * value_count
    if page.is_ternary:
        packed_size = value_count // 4
        prefix += _BIT_WIDTH + encode_varint(packed_size | 1)
    try:
        frame = encoded[encoded.index(_ZSTD_MAGIC) :]  # never occurs in the page's Thrift header
        data = pa.decompress(frame, len(prefix) + packed_size, "zstd")
        if data[: len(prefix)].to_pybytes() != prefix:
            raise ValueError(f"the page at offset {page.offset} has unexpected levels")
    except (OSError, ValueError) as error:
        message = f"{location} is not a readable Parquet file: {error}"
        raise tables.CorruptParquetError(message) from error
    return np.frombuffer(data, np.uint8, offset=len(prefix)).reshape(page.row_count, -1)


def unpack_rows(packed: np.ndarray, page: Page) -> np.ndarray:
    """Convert the rows `packed` of `page` to int8 or float32 vectors [rows, dim]."""
    if page.is_ternary:
        return np.asarray(_VALUES_BY_BYTE.take(packed).view(np.int8))
    return packed.view(np.float32)
