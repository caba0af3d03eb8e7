"""Reads per-image metadata files, and converts their records to label columns."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from synvis.datasets import rows
from synvis.datasets.containers import archives
from synvis.datasets.labels import xmp
from synvis.datasets.labels.columns import HASHTAG_FIELD_PREFIX, ColumnReader
from synvis.datasets.reader import FileSet
from synvis.datasets.small_files import read_small_files
from synvis.datasets.source import ListingDiagnostics, Source
from synvis.errors import ImageError, SynvisError
from synvis.store import unpacking
from synvis.store.records import Record


def _parse_json_fields(data: bytes, path: str) -> Record:
    fields = json.loads(unpacking.decompress_content(data, path) if path[-2:] == "xz" else data)
    if not isinstance(fields, dict):
        return {}
    if isinstance(post := fields.get("node"), dict):  # instaloader
        try:
            caption: Any = post["edge_media_to_caption"]["edges"][0]["node"]["text"]
        except LookupError, TypeError:
            caption = post.get("caption")
        return post | {"caption": caption.get("text") if isinstance(caption, dict) else caption}
    return fields


def _parse_sidecar(data: bytes, path: str) -> Record:
    if path.endswith((".json", ".xz")):
        return _parse_json_fields(data, path)
    if path.endswith(".xmp"):
        return xmp.parse_packet(data)
    text = data.decode(errors="backslashreplace").removeprefix("\ufeff")
    return {path.rpartition(".")[2]: text if "\n" in text else text.replace("\r", "\n")}


def report_unreadable(diagnostics: ListingDiagnostics, kind: str, path: str, cause: object) -> None:
    """Count the file `path` of `kind`, and record the `cause` if it is the first of that kind."""
    reason = f"{kind} that cannot be read"
    if not diagnostics.excluded_counts[reason]:
        diagnostics.hints.add(f"not read: {path} ({cause})")
    diagnostics.excluded_counts[reason] += 1


def read_sidecars(files: pa.Table, diagnostics: ListingDiagnostics) -> Iterator[Record]:
    """Yield the record in each of `files`. An unreadable file is reported and has no fields."""
    is_small = files["size"].to_numpy() <= archives.MAX_SIDECAR_BYTES
    contents = read_small_files(files if is_small.all() else files.filter(is_small))
    oversized_error = ImageError(f"over {archives.MAX_SIDECAR_BYTES:,} bytes")
    for path, has_content in zip(files["path"].to_pylist(), is_small.tolist(), strict=True):
        try:
            if isinstance(data := next(contents) if has_content else oversized_error, ImageError):
                raise ValueError(data)
            record = _parse_sidecar(data, path.lower())
        except (ValueError, RecursionError, SynvisError) as error:
            report_unreadable(diagnostics, "sidecar files", path, error)
            record = {}
        yield record


def iterate_merged_records(
    sidecar_indices: Iterable[Sequence[int]], sidecars: pa.Table, diagnostics: ListingDiagnostics
) -> Iterator[Record]:
    """Yield one record per item of `sidecar_indices`, merged from those rows of `sidecars`."""
    for batch in rows.iterate_batches(sidecar_indices):
        unique_indices = sorted({index for indices in batch for index in indices})
        records = read_sidecars(rows.select_rows(sidecars, unique_indices), diagnostics)
        record_by_index = dict(zip(unique_indices, records, strict=True))
        for indices in batch:
            merged: Record = {}
            for index in indices:
                merged |= record_by_index[index]
            yield merged


def is_field_requested(source: Source) -> bool:
    """Return whether an option of `source` selects a field of the images' records."""
    return bool(source.label_column or source.hashtags or source.keep_columns)


def apply_records(
    images: pa.Table,
    records: Iterable[Record],
    source: Source,
    diagnostics: ListingDiagnostics,
    prefer_directories: bool = False,
) -> pa.Table:
    """Set the label, split and kept columns of `images` from one of `records` each.

    With `prefer_directories`, only a field that an option selects becomes the label.
    """
    columns = ColumnReader("the sidecar files", source, diagnostics)
    parts, start = [images.slice(0, 0)], 0
    for batch in rows.iterate_batches(records):
        part, values = images.slice(start, len(batch)), columns.read_columns(batch, True)
        field = str(values["field"][0].as_py() or "")
        is_requested = (
            field.startswith(HASHTAG_FIELD_PREFIX)
            or field.casefold() == str(source.label_column).casefold()
        )
        uses_record = pc.and_(values["label"].is_valid(), is_requested or not prefer_directories)
        for name in ("label", "field"):
            values[name] = pc.if_else(uses_record, values[name], part[name])
        values["split"] = pc.coalesce(values["split"], part["split"])
        parts.append(rows.assign_columns(part, **values))
        start += len(batch)
    return rows.concat_tables(parts)


def disable_directory_labels(images: pa.Table, source: Source, field: str) -> pa.Table:
    """Assign `field` to unlabelled `images`, unless --label-depth selects their directories."""
    if source.label_depth:
        return images
    return rows.assign_columns(images, field=images["field"].fill_null(field))


def probe_sidecars(files: pa.Table, predicate: Callable[[Record], object]) -> bool:
    """Return whether one of the first few `files` has a record that satisfies `predicate`."""
    return any(map(predicate, read_sidecars(files.slice(0, 3), ListingDiagnostics())))


def select_remaining_files(files: FileSet, is_metadata: np.ndarray) -> pa.Table:
    """Return the `files` that are neither images nor marked in `is_metadata`."""
    return files.table.filter(~files.is_image & ~is_metadata)
