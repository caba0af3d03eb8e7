"""Reads the path or id of each row of a table, and writes manifests for tables that need one."""

import csv
import io
import itertools
import json
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from synvis.datasets import rows
from synvis.datasets.containers import embedded
from synvis.datasets.embeddings.vector_files import find_vector_columns
from synvis.datasets.labels.columns import LABEL_COLUMNS, URI_COLUMNS, ColumnReader
from synvis.datasets.source import ListingDiagnostics, Source
from synvis.store import records, tables


class RowIds(NamedTuple):
    ids: pa.ChunkedArray  # of strings; `LOCATION#ROW` if `column` is None
    column: str | None


def _list_metadata_columns(schema: pa.Schema, source: Source) -> list[str]:
    """Return the columns without vectors or image bytes, and those that `source` requests."""
    vector_columns = set(itertools.chain(*find_vector_columns(schema).values()))
    requested = [source.label_column or "", *source.keep_columns]
    return [
        field.name
        for field in schema
        if not (field.name in vector_columns or embedded.is_binary_type(field.type))
        or tables.match_column([field.name], requested)
    ]


def _get_header_names(source: Source) -> list[str]:
    return [*filter(None, [source.uri_column, source.label_column]), *URI_COLUMNS, *LABEL_COLUMNS]


def _number_rows(location: str, row_count: int) -> pa.Array:
    return pa.array((f"{location}#{index}" for index in range(row_count)), pa.string())


def _read_metadata(location: str, source: Source) -> pa.Table:
    with tables.open_parquet(location) as file:
        return file.read(_list_metadata_columns(file.schema_arrow, source))


def read_row_ids(location: str, source: Source) -> RowIds:
    """Return the id of each row of the table `location`, from the column that a manifest uses."""
    if records.is_parquet(location):
        table = _read_metadata(location, source)
        table_records = (row for batch in table.to_batches(4096) for row in batch.to_pylist())
        if not table.num_columns:
            return RowIds(pa.chunked_array([_number_rows(location, table.num_rows)]), None)
    else:
        table_records = (row for row in records.read_records(location, _get_header_names(source)))
    reader = ColumnReader(location, source, ListingDiagnostics())
    batches = map(reader.read_paths, rows.iterate_batches(table_records))
    ids = pa.chunked_array((pa.array(paths, pa.string()) for paths in batches), pa.string())
    if reader.uri_column is None:
        ids = pa.chunked_array([_number_rows(location, len(ids))])
    return RowIds(ids, reader.uri_column)


def read_self_ids(location: str, source: Source) -> RowIds:
    """Like `read_row_ids`, but a Parquet row that holds its image is named `LOCATION#ROW`."""
    if records.is_parquet(location) and embedded.find_image_column(location, source.uri_column):
        ids = _number_rows(location, embedded.count_rows(location))
        return RowIds(pa.chunked_array([ids]), None)
    return read_row_ids(location, source)


def restore_empty_rows(ids: pa.ChunkedArray, location: str, source: Source) -> pa.ChunkedArray:
    """Return `ids` with a null for each row of empty cells in the CSV or TSV file `location`.

    The manifest reader skips such a row, whereas pandas counts it. Both skip a blank line.
    """
    if records.is_parquet(location):
        return ids
    text = records.read_content(location).decode("utf-8-sig", "replace")
    lines = list(io.StringIO(text, newline=""))
    if (header := records.find_header(lines, _get_header_names(source))) is None:
        return ids
    try:
        parsed_rows = csv.reader(lines[header[0] + 1 :], delimiter=header[1], skipinitialspace=True)
        has_values = [any(map(str.strip, cells)) for cells in parsed_rows if cells]
    except csv.Error:  # another format
        return ids
    if sum(has_values) != len(ids):
        return ids
    indices = itertools.count()
    return ids.take(pa.array([next(indices) if x else None for x in has_values], pa.int64()))


def write_manifest(location: str, row_ids: RowIds, source: Source, target: Path) -> None:
    """Copy the table `location` to `target`, without vectors and with a column of `row_ids`."""
    if records.is_parquet(location):
        table = _read_metadata(location, source)
        if row_ids.column is None:
            table = rows.assign_columns(table, **{source.uri_column or "uri": row_ids.ids})
        pq.write_table(table, target)
        return
    parsed = records.parse_table(
        records.read_content(location), location, _get_header_names(source)
    )
    pairs = zip(parsed.records, row_ids.ids.to_pylist(), strict=True)
    named_records = [record | {"uri": uri} for record, uri in pairs]
    with target.open("w", encoding="utf-8", newline="") as file:
        if parsed.is_text:  # in which NA means no label
            writer = csv.DictWriter(file, dict.fromkeys(itertools.chain(*named_records)))
            writer.writeheader()
            writer.writerows(named_records)
        else:
            json.dump(named_records, file)
