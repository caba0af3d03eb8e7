"""Label tables in an image directory: metadata.csv, Roboflow's, COCO's, Kaggle's train.csv."""

import re
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from synvis.datasets import rows
from synvis.datasets.fetch import fetch_rows, read_contents
from synvis.datasets.formats import directory_labels, imagenet
from synvis.datasets.formats.manifests import Manifest
from synvis.datasets.labels.columns import HASHTAG_FIELD_PREFIX
from synvis.datasets.paths.resolvers import ListingIndex, ListingResolver
from synvis.datasets.reader import DatasetReader, FileSet, RawFile, SourceContext, Stage
from synvis.datasets.rows import Row
from synvis.datasets.source import ListingDiagnostics, OptionRequiredError
from synvis.datasets.unread_annotations import LABEL_FILE_PATTERN, NON_ANNOTATION_PATTERN
from synvis.errors import ImageError, SynvisError
from synvis.store import records, storage

_TABLE_PATTERN = r"\.(csv|tsv|jsonl?|ndjson|xlsx?|ods|parquet|pq)(\.(gz|bz2|xz|zst|zip))?$"
# Conventional names of label tables. Any other table must reference images to be used.
_CONVENTIONAL_NAME = re.compile(r"metadata\.|_annotations\.|_classes\.|instances_", re.IGNORECASE)
_EXCLUDED_NAME = re.compile(
    rf"submission|_stats\.json$|_comments\.json$|{imagenet.SOLUTION_FILE}", re.I
)
_COCO_AUXILIARY_NAME = re.compile(r"(person_keypoints|captions|stuff|panoptic)_")
_MAX_JSON_FILES, _MAX_UNRELATED_TABLES = 30, 100
_MAX_TEXT_FILES = 300


class _ParsedTable(NamedTuple):
    file: Row
    rows: pa.Table
    manifest: Manifest
    diagnostics: ListingDiagnostics
    overrides_directories: bool = False


def _has_label_name(file: Row) -> bool:
    return bool(re.search(LABEL_FILE_PATTERN, file.uri, re.IGNORECASE))


def _create_manifest(file: Row, documents: pa.Table, context: SourceContext) -> Manifest:
    content = None
    if file.container:
        if isinstance(data := next(fetch_rows([file])), ImageError):
            raise SynvisError(f"{file.uri} cannot be read ({data}); extract its archive first")
        content = records.unwrap_content(data, file.uri)
    return Manifest(file.uri, context, content, documents)


def _is_annotation_format(manifest: Manifest) -> bool:
    return bool(manifest.reader and manifest.reader.overrides_directories)


def _read_rows(manifest: Manifest, images: ListingIndex, is_probe: bool) -> pa.Table | None:
    """Return the rows of `manifest`, or None if its first batch references none of `images`.

    With `is_probe`, only the first batch of a plain table is read.
    """
    parts: list[pa.Table] = []
    for part in manifest.read_batches(ListingResolver(manifest.location, images)):
        if not parts and not part["error"].null_count:
            return None
        parts.append(part)
        if is_probe and not _is_annotation_format(manifest):
            break
    return rows.concat_tables(parts) if parts else None


def _find_text_candidates(files: FileSet) -> list[Row]:
    """Return the text and XML files that a reader of Stage.CONTENT detects."""
    table = files.table.filter(rows.match_regex(files.table["path"], r"\.(txt|lst|xml)$"))
    table = table.filter(~rows.match_regex(table["path"], NON_ANNOTATION_PATTERN))
    order = np.argsort(~rows.match_regex(table["path"], LABEL_FILE_PATTERN), kind="stable")
    table = table.take(order[:_MAX_TEXT_FILES])
    context = files.context._replace(diagnostics=ListingDiagnostics())
    return [
        file
        for file, data in zip(rows.from_table(table), read_contents(table), strict=True)
        if isinstance(data, bytes)
        and context.find_reader(Stage.CONTENT, RawFile(file.uri, data, context, False))
    ]


def _contradicts_directories(table_rows: pa.Table) -> bool:
    """Return whether the labels are neither directory names nor class numbers for them."""
    pairs = table_rows.select(["label", "default_label"]).drop_null()
    pairs = pairs.group_by(["label", "default_label"]).aggregate([])
    labels = {label.strip().casefold() for label in pairs["label"].to_pylist()}
    directories = {name.casefold() for name in pairs["default_label"].to_pylist()}
    is_numbering = all(map(str.isdecimal, labels)) and len(labels) == len(directories) == len(pairs)
    return labels.isdisjoint(directories) and not is_numbering


def _is_conventional(file: Row) -> bool:
    return bool(_CONVENTIONAL_NAME.match(re.split("[/#]", file.uri)[-1]))


def _find_candidates(files: pa.Table) -> list[Row]:
    is_table = rows.match_regex(files["path"], _TABLE_PATTERN) & np.asarray(
        files["column"].is_null()
    )
    table_files = [row for row in rows.from_table(files.filter(is_table)) if not row.error]
    table_files = [
        row for row in table_files if not _EXCLUDED_NAME.search(storage.get_basename(row.uri))
    ]
    if any("instances_" in storage.get_basename(row.uri) for row in table_files):
        table_files = [
            row
            for row in table_files
            if not _COCO_AUXILIARY_NAME.match(storage.get_basename(row.uri))
        ]
    # FiftyOne's samples.json comes with a metadata.json that describes the dataset.
    schema_uris = {
        row.uri.replace("samples.json", "metadata.json")
        for row in table_files
        if row.uri.endswith("samples.json")
    }
    table_files = [row for row in table_files if row.uri not in schema_uris]
    others = [row for row in table_files if not _is_conventional(row)]
    json_uris = {row.uri for row in others if re.search(r"(?i)\.json(\.\w{2,3})?$", row.uri)}
    if len(json_uris) > _MAX_JSON_FILES:  # per-post files, which sidecars.py reads
        others = [row for row in others if row.uri not in json_uris or _has_label_name(row)]
    others.sort(key=lambda row: not _has_label_name(row))
    return [*filter(_is_conventional, table_files), *others]


def _require_agreement(labelled: list[_ParsedTable]) -> None:
    """Raise if two tables, such as train.csv and train_folds.csv, label an image differently."""
    if len(labelled) < 2:
        return
    parts = [parsed.rows.filter(parsed.rows["error"].is_null()) for parsed in labelled]
    parts = [part.select(["key", "label"]).drop_null() for part in parts]
    parts = [
        rows.assign_columns(part_rows, table=entry.file.uri)
        for part_rows, entry in zip(parts, labelled, strict=True)
    ]
    joined = pa.concat_tables(parts)
    aggregations = [("table", "count_distinct"), ("table", "min"), ("table", "max")]
    by_image = joined.group_by("key").aggregate(aggregations)
    by_label = joined.group_by(["key", "label"]).aggregate(aggregations[:1])
    image_counts = by_image.take(pc.index_in(by_label["key"], by_image["key"].combine_chunks()))
    differs = pc.not_equal(by_label["table_count_distinct"], image_counts["table_count_distinct"])
    for conflict in image_counts.filter(differs).slice(0, 1).to_pylist():
        raise SynvisError(
            f"{conflict['table_min']} and {conflict['table_max']} label the same images "
            "differently; give one of them as --input"
        )


def _is_requested(parsed: _ParsedTable) -> bool:
    fields = parsed.rows["field"].unique().drop_null().to_pylist()
    return "label_column" in parsed.diagnostics.options or any(
        field.startswith(HASHTAG_FIELD_PREFIX) for field in fields
    )


def _clear_labels(parsed: _ParsedTable, mask: pa.ChunkedArray) -> _ParsedTable:
    null = pa.scalar(None, pa.string())
    cleared = {name: pc.if_else(mask, null, parsed.rows[name]) for name in ("label", "field")}
    return parsed._replace(rows=rows.assign_columns(parsed.rows, **cleared))


def _read_if_relevant(
    file: Row,
    images: ListingIndex,
    documents: pa.Table,
    labelled_keys: pa.Array,
    all_have_class: bool,
    context: SourceContext,
) -> _ParsedTable | None:
    """Parse `file` if it references `images`. `labelled_keys` already have a class name."""
    is_conventional, diagnostics = _is_conventional(file), context.diagnostics
    source, table_diagnostics, manifest = context.source, ListingDiagnostics(), None
    has_options = source.uri_column or source.label_column or source.hashtags or source.keep_columns
    may_override = is_conventional or _has_label_name(file) or source.format
    is_probe = all_have_class and not (has_options or may_override)
    try:
        manifest = _create_manifest(
            file, documents, context._replace(diagnostics=table_diagnostics)
        )
        table_rows = _read_rows(manifest, images, is_probe)
    except SynvisError as error:
        if manifest and _is_annotation_format(manifest):
            raise
        if _has_label_name(file) and isinstance(error, OptionRequiredError):
            raise
        # Never skip a table that may be the only source of labels.
        is_label_table = is_conventional and not isinstance(error, records.MissingHeaderError)
        if not all_have_class and (is_label_table or isinstance(error, OptionRequiredError)):
            raise
        if not isinstance(error, records.MissingHeaderError) and ".json" not in file.uri[-8:]:
            diagnostics.hints.add(f"not read: {error}")
        return None
    if table_rows is None:
        diagnostics.hints.add(f"not read: {file.path} names none of the images")
        return None
    is_selected = "format" in table_diagnostics.options or AdjacentTableReader.is_selected_by(
        source
    )
    if source.format and not is_selected:
        return None
    parsed = _ParsedTable(file, table_rows, manifest, table_diagnostics)
    if (
        not is_conventional
        and manifest.columns.has_labels
        and (
            is_selected
            or _is_annotation_format(manifest)
            or (_has_label_name(file) and _contradicts_directories(table_rows))
        )
    ):
        return parsed._replace(overrides_directories=True)
    if is_conventional or _is_requested(parsed):
        if not all_have_class:
            parsed.manifest.columns.require_labels(captions_may_be_labels=False)
        return parsed
    has_class = pc.is_in(parsed.rows["key"], labelled_keys)
    if (
        not parsed.manifest.columns.has_labels
        and parsed.manifest.columns.list_unrecognized_columns()
    ):
        names = parsed.manifest.columns.list_unrecognized_columns()[:10]
        diagnostics.hints.add(f"--label-column takes labels from {file.path}, which has {names}")
        if _has_label_name(file) and not source.keep_columns:
            return None  # so that `check_unread_files` reports it
    elif pc.any(has_class).as_py():
        diagnostics.hints.add(
            f"the labels in {file.path} are not used; give it as --input for them"
        )
    return None if is_probe else _clear_labels(parsed, has_class)


def _apply_tables(
    files: FileSet, table: pa.Table, candidates: list[Row], is_file: np.ndarray
) -> pa.Table:
    """Return `table` merged with the rows of the `candidates` that reference its images."""
    diagnostics, documents = files.context.diagnostics, files.table.filter(~files.is_image)
    has_class = np.asarray(table["has_class_name"])
    all_have_class = bool(has_class[is_file].all())
    images = ListingIndex(table.filter(is_file).combine_chunks(), files.root)
    pa.default_memory_pool().release_unused()
    parsed_tables: list[_ParsedTable] = []
    labelled_keys = table["key"].filter(has_class).combine_chunks()
    for index, file in enumerate(candidates):
        if index - len(parsed_tables) >= _MAX_UNRELATED_TABLES:
            remaining_count = len(candidates) - index
            diagnostics.hints.add(
                f"{remaining_count:,} more tables are not read, "
                f"as {_MAX_UNRELATED_TABLES} named no image"
            )
            break
        if parsed := _read_if_relevant(
            file, images, documents, labelled_keys, all_have_class, files.context
        ):
            parsed_tables.append(parsed)
    labelled = [
        parsed for parsed in parsed_tables if parsed.rows["field"].null_count < len(parsed.rows)
    ]
    if requested := list(filter(_is_requested, labelled)):
        parsed_tables = [
            entry if _is_requested(entry) else _clear_labels(entry, entry.rows["key"].is_valid())
            for entry in parsed_tables
        ]
    _require_agreement(requested or labelled)
    for parsed in parsed_tables:
        diagnostics.merge_from(parsed.diagnostics)
    if labelled:
        names = sorted({re.split("[/#]", parsed.file.uri)[-1] for parsed in requested or labelled})
        diagnostics.layouts.add(f"labels in {', '.join(names[:4])}{', ...' * (len(names) > 4)}")
    images.close()
    return _merge_tables(table, parsed_tables) if parsed_tables else table


def _merge_tables(files: pa.Table, parsed_tables: list[_ParsedTable]) -> pa.Table:
    """Replace rows of `files` with the tables' rows.

    An image that a conventional table in its directory omits has no label.
    """
    # A table without labels adds columns to the images that exist, and no rows.
    parts = [
        entry.rows.filter(pc.field("field").is_valid() | pc.field("error").is_null())
        for entry in parsed_tables
    ]
    table_rows = rows.concat_tables(parts)
    file_indices = pc.index_in(table_rows["key"], files["key"].combine_chunks())
    file_rows = files.select(["label", "field"]).take(file_indices)
    uses_file_label = table_rows["field"].is_null()
    label_columns = {
        name: pc.if_else(uses_file_label, file_rows[name], table_rows[name])
        for name in ("label", "field")
    }
    table_rows = rows.assign_columns(table_rows, **label_columns)
    table_uris = pa.array([parsed.file.uri for parsed in parsed_tables])
    is_used = pc.or_(
        pc.is_in(files["key"], table_rows["key"].combine_chunks()),
        pc.is_in(files["uri"], table_uris),
    )
    unmatched = files.filter(pc.invert(is_used))
    for parsed in parsed_tables:
        if _is_conventional(parsed.file) and parsed.manifest.columns.has_labels:
            directory = re.sub(r"[^/#]*$", "", parsed.file.uri)
            is_below = pc.and_(
                pc.starts_with(unmatched["uri"], directory), unmatched["field"].is_null()
            )
            fields = pc.if_else(is_below, parsed.rows["field"][0], unmatched["field"])
            labels = pc.if_else(is_below, pa.scalar(None, pa.string()), unmatched["label"])
            unmatched = rows.assign_columns(unmatched, field=fields, label=labels)
        elif parsed.overrides_directories:  # the directories of its images are not classes
            directories = parsed.rows["default_label"].unique().drop_null()
            has_class = pc.and_not(
                unmatched["has_class_name"], pc.is_in(unmatched["default_label"], directories)
            )
            unmatched = rows.assign_columns(unmatched, has_class_name=has_class)
    return rows.concat_tables([table_rows, unmatched])


class AdjacentTableReader(DatasetReader):
    """An image keeps its class name, unless the table is conventional or an option selects it."""

    name = "adjacent tables"
    stage = Stage.DATASET

    def detect_format(self, files: FileSet) -> bool:
        source = files.context.source
        if (source.label_depth and not source.keep_columns) or files.is_image.all():
            return False
        self._is_file = files.is_image & np.asarray(files.table["column"].is_null())
        self._candidates = (
            [*_find_candidates(files.table), *_find_text_candidates(files)]
            if self._is_file.any()
            else []
        )
        return bool(self._candidates)

    def read_rows(self, files: FileSet) -> pa.Table:
        table = directory_labels.add_defaults(files)
        table = _apply_tables(files, table, self._candidates, self._is_file)
        return directory_labels.apply_defaults(table, files.context)
