"""Parquet's pages, column chunks and footer, for writers that encode their own values.

The numeric field ids and enum values are those of parquet.thrift.
"""

import base64
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

MAGIC = b"PAR1"
INT32, FLOAT, BYTE_ARRAY = 1, 4, 6  # Type
UTF8, LIST, INT_8 = 0, 3, 15  # ConvertedType
OPTIONAL, REPEATED = 1, 2  # FieldRepetitionType
_PLAIN, _RLE, _RLE_DICTIONARY = 0, 3, 8  # Encoding
_DATA_PAGE, _DICTIONARY_PAGE = 0, 2  # PageType
_UNCOMPRESSED, _ZSTD = 0, 6  # CompressionCodec

Struct = dict[int, Any]  # a Thrift struct, by ascending field id; None omits a field


class _Int64(int):
    """A Thrift i64. A plain int is an i32."""


_THRIFT_TYPES = {int: 5, _Int64: 6, bytes: 8, list: 9, dict: 12}


class Dictionary(NamedTuple):
    value_count: int
    data: bytes  # in the PLAIN encoding


def encode_varint(number: int) -> bytes:
    encoded = bytearray()
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*encoded, number])


def _encode_thrift(value: Any) -> bytes:
    """Serialise `value` with Thrift's compact protocol. Integers must be non-negative."""
    if isinstance(value, int):
        return encode_varint(value << 1)
    if isinstance(value, bytes):
        return encode_varint(len(value)) + value
    if isinstance(value, list):
        item_type = type(value[0]) if value else dict  # only a list of row groups can be empty
        header = bytes([min(len(value), 15) << 4 | _THRIFT_TYPES[item_type]])
        size = encode_varint(len(value)) if len(value) >= 15 else b""
        return b"".join([header, size, *map(_encode_thrift, value)])
    encoded, previous_id = b"", 0
    for field_id, field in value.items():
        if field is not None:
            encoded += bytes([(field_id - previous_id) << 4 | _THRIFT_TYPES[type(field)]])
            encoded += _encode_thrift(field)
            previous_id = field_id
    return encoded + b"\0"


def encode_rle_run(value: int, count: int, byte_width: int = 1) -> bytes:
    return encode_varint(count << 1) + value.to_bytes(byte_width, "little") if count else b""


def encode_bit_packed_run(packed: np.ndarray, bit_width: int) -> bytes:
    """Encode the bytes `packed` as one run, padded to whole groups of eight values."""
    group_count = -(-packed.size // bit_width)
    padded = packed.tobytes().ljust(group_count * bit_width, b"\0")
    return encode_varint(group_count << 1 | 1) + padded


def prefix_length(data: bytes) -> bytes:
    return struct.pack("<I", len(data)) + data


def _write_page(sink: pa.NativeFile, data: bytes, header: Struct, codec: int) -> int:
    """Write a page of `data` to `sink`, and return its uncompressed size, with the header."""
    compressed = pa.compress(data, "zstd") if codec == _ZSTD else data
    fields = header | {2: len(data), 3: len(compressed)}
    header_size = sink.write(_encode_thrift(dict(sorted(fields.items()))))
    sink.write(compressed)
    return int(header_size) + len(data)


def write_chunk(
    sink: pa.NativeFile,
    path: list[bytes],
    physical_type: int,
    value_count: int,
    data: bytes,
    dictionary: Dictionary | None = None,
    statistics: Struct | None = None,
    should_compress: bool = True,
) -> Struct:
    """Write a column chunk with the version 1 data page `data`, and return its ColumnChunk."""
    start_offset, size, encoding = sink.tell(), 0, _PLAIN
    codec = _ZSTD if should_compress else _UNCOMPRESSED
    if dictionary is not None:
        header = {1: _DICTIONARY_PAGE, 7: {1: dictionary.value_count, 2: _PLAIN}}
        size, encoding = _write_page(sink, dictionary.data, header, codec), _RLE_DICTIONARY
    data_offset = sink.tell()
    header = {1: _DATA_PAGE, 5: {1: value_count, 2: encoding, 3: _RLE, 4: _RLE}}
    size += _write_page(sink, data, header, codec)
    metadata = {
        1: physical_type,
        2: sorted({_PLAIN, _RLE, encoding}),
        3: path,
        4: codec,
        5: _Int64(value_count),
        6: _Int64(size),  # total_uncompressed_size
        7: _Int64(sink.tell() - start_offset),  # total_compressed_size
        9: _Int64(data_offset),
        11: None if dictionary is None else _Int64(start_offset),
        12: statistics,
    }
    return {2: _Int64(0), 3: metadata}  # file_offset is deprecated, but required


def describe_strings(values: Sequence[bytes], null_count: int = 0) -> Struct:
    """Return the Statistics of a column chunk with the non-null `values`."""
    return {3: _Int64(null_count), 5: max(values, default=None), 6: min(values, default=None)}


def describe_column(name: str, physical_type: int, converted_type: int | None = None) -> Struct:
    """Return the SchemaElement of a nullable leaf column."""
    return {1: physical_type, 3: OPTIONAL, 4: name.encode(), 6: converted_type}


def describe_row_group(chunks: list[Struct], row_count: int) -> Struct:
    """Return the RowGroup of the ColumnChunks `chunks`."""
    uncompressed_size = sum(chunk[3][6] for chunk in chunks)
    return {1: chunks, 2: _Int64(uncompressed_size), 3: _Int64(row_count)}


def write_footer(
    sink: pa.NativeFile,
    elements: list[Struct],
    row_groups: list[Struct],
    created_by: str,
    schema: pa.Schema,
) -> None:
    """End the file in `sink`. `elements` describe `schema`, with one leaf for each field."""
    metadata = {
        1: 2,  # version
        2: [{4: b"schema", 5: len(schema)}, *elements],
        3: _Int64(sum(row_group[3] for row_group in row_groups)),  # num_rows
        4: row_groups,
        5: [{1: b"ARROW:schema", 2: base64.b64encode(schema.serialize())}],  # has a list's size
        6: created_by.encode(),
        7: [{1: {}}] * len(schema),  # column_orders, without which readers ignore the statistics
    }
    footer = _encode_thrift(metadata)
    sink.write(footer + struct.pack("<I", len(footer)) + MAGIC)
