"""Parsers for user-supplied tables: CSV, TSV, JSON, JSON Lines, workbooks and Parquet."""

import csv
import io
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from synvis.errors import SynvisError, require
from synvis.store import json_arrays, storage, tables, unpacking
from synvis.store.spreadsheet import unescape_formulas

Record = dict[str, Any]
# How R, pandas, databases and spreadsheets write a missing value as text.
MISSING_VALUE_MARKERS = frozenset(
    ["NA", "N/A", "n/a", "#N/A", "NaN", "nan", "<NA>", "None", "NULL", "null", "\\N"]
)
# Schema metadata of an exported Parquet manifest, in which a label cell is exactly one label.
MANIFEST_METADATA = {b"synvis": b"manifest"}
_SEPARATORS = "\t,;|"
_MAX_PREAMBLE_LINES = 20
_JSON_START = re.compile(rb"(\xef\xbb\xbf)?\s*(\{|\[\s*[{\]])")
_CODE_FENCE = re.compile(
    rb"(\xef\xbb\xbf)?(.*\n){0,%d}?```\w*\r?\n(?=\s*\S)" % (_MAX_PREAMBLE_LINES // 2)
)
_ESCAPED_CHARACTER_AT_END = re.compile(r"[\xc2-\xf4][\x80-\xbf]+[ \t\r\n]*$")


class MissingHeaderError(SynvisError):
    """The file has no header with one of the expected columns."""


class Table(NamedTuple):
    records: Iterator[Record]
    is_text: bool  # if so, missing values can only appear as marker strings


def unwrap_content(raw_content: bytes, name: str) -> bytes:
    """Decompress `raw_content` and strip an enclosing Markdown fence, preserving line numbers."""
    content = unpacking.decompress_content(raw_content, name)
    if content[-99:].rstrip().endswith(b"\n```") and (fence := _CODE_FENCE.match(content)):
        padding = b"\n" * content.count(b"\n", 0, fence.end())
        return padding + content[fence.end() : content.rindex(b"```")]
    return content


def read_content(location: str) -> bytes:
    """Read the file at `location` and apply `unwrap_content`."""
    file = storage.find_file(location)
    if file is None:
        raise SynvisError(f"{location} does not exist or is not a file")
    limit = unpacking.MAX_TEXT_BYTES
    require(file.size <= limit, f"{location} is over the {limit >> 30} GiB limit for text files")
    return unwrap_content(storage.read_bytes(location), location)


def decode_utf8(content: bytes, name: str) -> str:
    """Decode `content` as UTF-8, dropping a byte order mark. `name` is for error messages."""
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise SynvisError(f"{name} is not UTF-8 text; save it as UTF-8 ({error})") from error


def read_text(location: str) -> str:
    return decode_utf8(read_content(location), location)


def is_parquet(location: str) -> bool:
    with storage.open_file(location) as file:
        return bool(file.read(4) == b"PAR1")


def is_exported_csv(content: bytes, columns: Sequence[str]) -> bool:
    """Whether `content` starts as `export` writes it: a byte order mark, then quoted `columns`."""
    return content.startswith(",".join(f'"{name}"' for name in columns).encode("utf-8-sig"))


def split_line(line: str, separator: str) -> list[str]:
    cells = next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def _score_header(cells: Sequence[str]) -> int:
    """Score `cells` as a header by its non-empty cells. pandas leaves its index column unnamed."""
    return 1 + sum(map(bool, cells[1:]))


def find_header(lines: Sequence[str], key_columns: Sequence[str]) -> tuple[int, str] | None:
    """Return the line index and separator of the best header with one of `key_columns`."""
    candidates = [
        (_score_header(cells), -line_index, line.count(separator), separator)
        for line_index, line in enumerate(lines[:_MAX_PREAMBLE_LINES])
        for separator in _SEPARATORS
        if tables.match_column(cells := split_line(line, separator), key_columns)
    ]
    if not candidates:
        return None
    _, negated_line, _, separator = max(candidates)
    return -negated_line, separator


def _create_missing_header_error(
    name: str, key_columns: Sequence[str], leading_lines: Iterable[str]
) -> MissingHeaderError:
    first_line = next((line.strip()[:80] for line in leading_lines if line.strip()), "")
    expected_names = " or ".join(key_columns[:3])
    return MissingHeaderError(
        f"{name} has no header with a {expected_names} column; it starts {first_line!r}"
    )


def _strip_cell(cell: str) -> str:
    """Trim `cell`, except for a final U+0085 or U+00A0 that may be a byte of an escaped caption."""
    if _ESCAPED_CHARACTER_AT_END.search(cell[-16:]):
        return cell.strip(" \t\r\n")
    return cell.strip()


def _build_records(names: list[str], rows: Iterable[list[str]], name: str) -> Iterator[Record]:
    names = list(map(unescape_formulas, names))
    folded_names = [column.casefold() for column in names if column]
    require(len(set(folded_names)) == len(folded_names), f"{name} repeats a column name: {names}")
    for raw_cells in rows:
        cells = [
            (cell.strip() if cell.isascii() else _strip_cell(cell)) or None
            for raw_cell in raw_cells
            for cell in [unescape_formulas(raw_cell) if "'" in raw_cell else raw_cell]
        ]
        if any(cells[len(names) :]):
            raise csv.Error(f"{len(cells)} cells under {len(names)} columns; quote the value")
        if (cells and cells[0] and cells[0] != names[0]) or any(
            cell and cell != column_name for cell, column_name in zip(cells, names, strict=False)
        ):
            yield dict(itertools.zip_longest(names, cells[: len(names)]))


def _iter_lines(content: bytes, name: str, newline: str | None) -> Iterator[str]:
    decode_utf8(content, name)  # rejects other encodings before any row is used
    return io.TextIOWrapper(io.BytesIO(content), "utf-8-sig", newline=newline)


def _parse_delimited(content: bytes, name: str, key_columns: Sequence[str]) -> Iterator[Record]:
    lines = _iter_lines(content, name, "")
    leading_lines = list(itertools.islice(lines, _MAX_PREAMBLE_LINES))
    if (header := find_header(leading_lines, key_columns)) is None:
        raise _create_missing_header_error(name, key_columns, leading_lines)
    start, separator = header
    body = itertools.chain(leading_lines[start + 1 :], lines)
    reader = csv.reader(body, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        yield from _build_records(split_line(leading_lines[start], separator), reader, name)
    except csv.Error as error:
        raise SynvisError(f"{name}, line {start + 1 + reader.line_num}: {error}") from error


def _parse_workbook(content: bytes, name: str, key_columns: Sequence[str]) -> Iterator[Record]:
    """Yield the records of every sheet whose header has one of `key_columns`."""
    leading_lines: list[str] = []
    has_header = False
    for _, rows in unpacking.iter_sheets(content, name):
        leading_lines += map(", ".join, rows[:1])
        headers = [
            row for row in rows[:_MAX_PREAMBLE_LINES] if tables.match_column(row, key_columns)
        ]
        if headers:
            has_header, header = True, max(headers, key=_score_header)
            yield from _build_records(header, rows[rows.index(header) + 1 :], name)
    if not has_header:
        raise _create_missing_header_error(name, key_columns, leading_lines)


def parse_json(content: bytes | str, name: str) -> Any:
    try:
        return json.loads(content if isinstance(content, str) else decode_utf8(content, name))
    except (ValueError, RecursionError) as error:
        raise SynvisError(f"{name}: not JSON ({error})") from error


def extract_json_rows(document: Any) -> Iterable[Any]:
    """Return the rows of the JSON `document`, in any orientation of pandas' `to_json`."""
    if not isinstance(document, dict):
        return document
    values = list(document.values())
    if isinstance(rows := document.get("data"), list):
        names = document.get("columns")
        return (dict(zip(names, row, strict=False)) for row in rows) if names else rows
    if values and all(isinstance(value, dict) for value in values):
        return ({name: cells.get(row) for name, cells in document.items()} for row in values[0])
    if len(values) > 1 and all(isinstance(v, list) and len(v) == len(values[0]) for v in values):
        return (dict(zip(document, row, strict=True)) for row in zip(*values, strict=True))
    return [document]


def _parse_json_records(
    content: bytes, name: str, extract_rows: Callable[[Any], Iterable[Any]]
) -> Iterator[Record]:
    if json_arrays.is_object_array(content):
        items = json_arrays.iterate_items(io.BytesIO(content).read, name)
        return _require_objects((name, item) for item in items)
    lines = (
        (n, line) for n, line in enumerate(_iter_lines(content, name, None), 1) if line.strip()
    )
    leading_lines = list(itertools.islice(lines, 2))
    if len(leading_lines) == 2 and _is_json_line(leading_lines[0][1], leading_lines[1][1]):
        located_lines = (
            (f"{name}, line {n}", line) for n, line in itertools.chain(leading_lines, lines)
        )
        return _require_objects(
            (source, parse_json(line, source)) for source, line in located_lines
        )
    return _require_objects((name, row) for row in extract_rows(parse_json(content, name)))


def _is_json_line(line: str, next_line: str) -> bool:
    """Return whether `line` is an object that `next_line` does not continue."""
    return bool(re.fullmatch(r"\s*\{.*\}\s*", line)) and next_line.lstrip()[0] not in ",]}"


def stream_json_array(location: str) -> Iterator[Record] | None:
    """Return the records of the file at `location`, or None unless it is an array of objects."""

    def iterate_located_items() -> Iterator[tuple[str, Any]]:
        with storage.open_file(location) as file:
            items = json_arrays.iterate_items(lambda size: bytes(file.read(size)), location)
            yield from zip(itertools.repeat(location), items)

    with storage.open_file(location) as file:
        is_array = json_arrays.is_object_array(bytes(file.read(json_arrays.HEAD_BYTES)))
    return _require_objects(iterate_located_items()) if is_array else None


def _require_objects(rows: Iterable[tuple[str, Any]]) -> Iterator[Record]:
    """Yield the second item of each of `rows`. The first is its location, for error messages."""
    for source, row in rows:
        if not isinstance(row, dict):
            raise SynvisError(f"{source}: a row is not a JSON object")
        yield row


def _iter_parquet_records(file: pq.ParquetFile) -> Iterator[Record]:
    for batch in file.iter_batches(4096):
        yield from batch.to_pylist()


def parse_table(
    content: bytes,
    name: str,
    key_columns: Sequence[str],
    extract_rows: Callable[[Any], Iterable[Any]] = extract_json_rows,
) -> Table:
    """Parse the decompressed `content` as a table, detecting its format from the bytes."""
    if content.startswith(b"PAR1"):
        try:
            return Table(_iter_parquet_records(pq.ParquetFile(pa.BufferReader(content))), False)
        except pa.ArrowInvalid as error:
            raise SynvisError(f"{name} is not a readable Parquet file: {error}") from error
    if unpacking.is_workbook(content):
        return Table(_parse_workbook(content, name, key_columns), True)
    if _JSON_START.match(content):
        return Table(_parse_json_records(content, name, extract_rows), False)
    return Table(_parse_delimited(content, name, key_columns), True)


def read_records(location: str, key_columns: Sequence[str]) -> Iterator[Record]:
    """Yield each non-empty row of the table at `location`. Text cells remain strings."""
    require(storage.find_file(location), f"{location} does not exist or is not a file")
    if is_parquet(location):
        with tables.open_parquet(location) as file:
            yield from _iter_parquet_records(file)
    else:
        yield from parse_table(read_content(location), location, key_columns).records
