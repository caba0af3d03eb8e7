"""Manifests: tables with one row per image that reference the image files by path."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from synvis.datasets import rows
from synvis.datasets.containers import embedded
from synvis.datasets.fetch import read_contents
from synvis.datasets.labels import huggingface
from synvis.datasets.labels.columns import LABEL_COLUMNS, URI_COLUMNS, ColumnReader
from synvis.datasets.paths import splits
from synvis.datasets.paths.path_resolution import PathResolver, get_search_root
from synvis.datasets.paths.relocation import find_relocation
from synvis.datasets.paths.resolvers import StorageResolver
from synvis.datasets.reader import (
    DatasetReader,
    JsonFile,
    RawFile,
    RecordFile,
    SingleFile,
    SourceContext,
    Stage,
)
from synvis.datasets.source import Source
from synvis.errors import SynvisError
from synvis.store import records, storage, tables
from synvis.store.records import Record

_EXPORTED_COLUMNS = ("uri", "label", "score")
_SAMPLE_SIZE = 200


class Manifest:
    """A table of image paths. `content` is the file's bytes if `location` is in an archive.

    `documents` lists the other files of the dataset, if the table was found among its images.
    """

    def __init__(
        self,
        location: str,
        context: SourceContext,
        content: bytes | None = None,
        documents: pa.Table | None = None,
    ) -> None:
        self.location, self._content, self._context = location, content, context
        self._source = source = context.source
        self._header_names = [*filter(None, [source.uri_column]), *URI_COLUMNS, *LABEL_COLUMNS]
        self.columns = ColumnReader(location, source, context.diagnostics)
        self._documents = documents
        self.reader: DatasetReader[Any, Any] | None = None  # unless it is a plain table

    @property
    def format_name(self) -> str:
        return f"{self.reader.name} file" if self.reader else "manifest"

    def _read_related_files(self, pattern: str) -> Iterator[tuple[str, bytes]]:
        """Yield the location and content of the dataset's files whose path matches `pattern`."""
        if self._documents is not None:
            files = self._documents.filter(rows.match_regex(self._documents["uri"], pattern))
        else:
            directory = storage.get_parent(self.location)
            root = get_search_root(directory)
            files = rows.to_table(
                rows.create_file_row(file)
                for parent in sorted({directory, root, storage.join(root, "metadata")})
                if storage.is_directory(parent)
                for file in storage.list_files(parent, recursive=False)
                if re.search(pattern, file.location, re.IGNORECASE)
            )
        for location, data in zip(files["uri"].to_pylist(), read_contents(files), strict=True):
            if not isinstance(data, bytes):
                raise SynvisError(f"{location} cannot be read ({data})")
            yield location, data

    def _convert_records(self) -> Iterator[Record]:
        """Return the records, converted by the reader of Stage.RECORDS that detects them."""
        remaining = self._iterate_records()
        sample = list(itertools.islice(remaining, _SAMPLE_SIZE))
        all_records = itertools.chain(sample, remaining)
        file = RecordFile(
            self.location, sample, all_records, self._context, self._read_related_files
        )
        if not self.reader and (reader := self._context.find_reader(Stage.RECORDS, file)):
            self.reader = reader
            return iter(reader.read_rows(file))
        return all_records

    def _parse_json_records(self, document: Any) -> Iterable[Any]:
        file = JsonFile(self.location, document)
        if reader := self._context.find_reader(Stage.JSON, file):
            self.reader = reader
            return iter(reader.read_rows(file))
        first_key = next(iter(document), "") if isinstance(document, dict) else ""
        if first_key.lower().endswith(rows.IMAGE_SUFFIXES):  # {"1.jpg": "cat"}
            fields = (
                value if isinstance(value, dict) else {"label": value}
                for value in document.values()
            )
            return (record | {"uri": path} for path, record in zip(document, fields, strict=True))
        return records.extract_json_rows(document)

    def _configure_for_export(self, column_names: Sequence[str]) -> None:
        """Read each label of an exported manifest verbatim, unless an option says to split it."""
        if not (self._source.label_separator or self._source.hashtags):
            self.columns.class_columns = ["label"]
        if "file_name" in column_names:  # an imagefolder, whose `uri` is only an identifier
            self.columns.uri_column = "file_name"

    def _iterate_records(self) -> Iterator[Record]:
        content = self._content
        if content is None and records.is_parquet(self.location):
            with tables.open_parquet(self.location) as file:
                self.columns.class_columns = list(huggingface.read_class_names(file.schema_arrow))
                if records.MANIFEST_METADATA.items() <= (file.schema_arrow.metadata or {}).items():
                    self._configure_for_export(file.schema_arrow.names)
                yield from huggingface.iterate_records(file, select_columns(file, self._source))
            return
        if content is None and (array_records := records.stream_json_array(self.location)):
            yield from array_records
            return
        content = records.read_content(self.location) if content is None else content
        raw_file = RawFile(self.location, content, self._context, self._documents is None)
        if reader := self._context.find_reader(Stage.CONTENT, raw_file):
            self.reader, self.columns.is_text = reader, True
            yield from reader.read_rows(raw_file)
            return
        if records.is_exported_csv(content, _EXPORTED_COLUMNS):
            self._configure_for_export(_EXPORTED_COLUMNS)
        table = records.parse_table(
            content, self.location, self._header_names, self._parse_json_records
        )
        self.columns.is_text = table.is_text
        yield from table.records

    def read_batches(self, resolver: PathResolver[Any]) -> Iterator[pa.Table]:
        """Yield the listing rows in batches, with paths resolved by `resolver`."""
        split = splits.find_split(storage.get_basename(self.location))
        relocate_path = None
        for index, batch in enumerate(rows.iterate_batches(self._convert_records())):
            paths, values = self.columns.read_paths(batch), self.columns.read_columns(batch)
            if not self.columns.uri_column:
                expected_column = self._source.uri_column or "uri or path"
                raise SynvisError(
                    f"{self.location} has no {expected_column} column; "
                    f"it has {list(self.columns.names)}. Select one with --uri-column"
                )
            if not index and (self.reader or self._source.image_folder):
                relocate_path = find_relocation(paths, resolver)
            local_paths = (
                [path and relocate_path(path) for path in paths] if relocate_path else paths
            )
            resolved = resolver.resolve_paths(local_paths, values["split"].to_pylist())
            values["split"] = values["split"].fill_null(pa.scalar(split, pa.string()))
            yield rows.assign_columns(resolved, path=paths, **values)
        resolver.report_search(self._context.diagnostics)


def select_columns(file: pq.ParquetFile, source: Source) -> list[str]:
    """Return the columns of `file`, without binary and float-list ones that are not requested."""
    requested_columns = [source.label_column or "", *source.keep_columns, *LABEL_COLUMNS]

    def is_large_type(data_type: pa.DataType) -> bool:
        item_type = getattr(data_type, "value_type", pa.null())
        return (
            embedded.is_binary_type(data_type)
            or pa.types.is_floating(item_type)
            or embedded.is_binary_type(item_type)
        )

    return [
        field.name
        for field in file.schema_arrow
        if not is_large_type(field.type) or tables.match_column([field.name], requested_columns)
    ]


def read_manifest(location: str, context: SourceContext) -> pa.Table:
    """Return the listing rows of the manifest at `location`."""
    manifest = Manifest(location, context)
    parts = list(manifest.read_batches(StorageResolver(location, context.source, context.job)))
    manifest.columns.require_labels(captions_may_be_labels=not context.source.hashtags)
    context.diagnostics.layouts.add(manifest.format_name)
    context.diagnostics.options.add("image_folder")
    return rows.concat_tables(parts)


class ManifestReader(DatasetReader[SingleFile]):
    name = "manifest"
    stage = Stage.FILE

    def detect_format(self, files: SingleFile) -> bool:
        return files.is_input

    def read_rows(self, files: SingleFile) -> pa.Table:
        return read_manifest(files.location, files.context)
