"""The interface of an input format, and the arguments that a reader receives."""

import enum
import functools
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
import pyarrow as pa

from synvis.datasets import rows
from synvis.datasets.source import ListingContext, ListingDiagnostics, Source
from synvis.store.records import Record


class Stage(enum.Enum):
    """When a reader is called, which determines the type of its `files` argument."""

    FILE = enum.auto()  # SingleFile: a table given as --input, or a Parquet file in a directory
    CONTENT = enum.auto()  # RawFile: an annotation file's bytes; the reader returns its records
    JSON = enum.auto()  # JsonFile: a parsed JSON object; the reader returns its records
    RECORDS = enum.auto()  # RecordFile: a table's records; the reader returns converted records
    DIRECTORY = enum.auto()  # FileSet: the files outside archives, or one archive's members
    EXPORT = enum.auto()  # FileSet: a whole tree, whose metadata may be in another archive
    DATASET = enum.auto()  # FileSet: a whole tree, to apply its tables and directory names
    HEADERS = enum.auto()  # FileSet: a whole tree with those labels, before its cells are parsed
    LABELS = enum.auto()  # FileSet: the final listing, with one row per image and label


def normalize_format_name(name: str) -> str:
    """Return a reader's `name` as --format spells it."""
    return re.sub(r"[ _]", "-", name.lower())


class DatasetReader[Files = FileSet, Rows = pa.Table](ABC):
    """One input format. Each `files` gets a new instance, so `detect_format` may store state."""

    name: ClassVar[str]
    stage: ClassVar[Stage]
    # An --input file with one of these suffixes selects its parent directory as the dataset.
    config_suffixes: ClassVar[tuple[str, ...]] = ()
    # If set, an annotation file in this format takes precedence over class directories.
    overrides_directories: ClassVar[bool] = False

    @classmethod
    def is_selected_by(cls, source: Source) -> bool:
        """Return whether --format names this reader."""
        return normalize_format_name(source.format or "") == normalize_format_name(cls.name)

    @classmethod
    def find_data_directories(cls, config_location: str) -> list[str]:
        """Return the directories that a file with one of `config_suffixes` refers to."""
        return []

    @abstractmethod
    def detect_format(self, files: Files) -> bool:
        """Return whether `files` are in this format."""

    @abstractmethod
    def read_rows(self, files: Files) -> Rows:
        """Return the rows that replace `files`. Called only if `detect_format` returned True."""


class SourceContext(NamedTuple):
    """The state that all readers of one source share."""

    source: Source
    job: ListingContext
    diagnostics: ListingDiagnostics
    readers: Sequence[type[DatasetReader[Any, Any]]]

    def find_reader(self, stage: Stage, files: Any) -> DatasetReader[Any, Any] | None:
        """Return the first reader of `stage` that detects `files`."""
        candidates = (reader() for reader in self.readers if reader.stage is stage)
        reader = next((reader for reader in candidates if reader.detect_format(files)), None)
        if reader and reader.is_selected_by(self.source):
            self.diagnostics.options.add("format")
        return reader


class SingleFile(NamedTuple):
    location: str
    row: rows.Row
    context: SourceContext
    is_input: bool = False  # named by --input, not found in a directory

    def read_rows(self) -> pa.Table:
        """Return the rows from the file's reader, or `row` if there is no reader."""
        reader = self.context.find_reader(Stage.FILE, self)
        return reader.read_rows(self) if reader else rows.to_table([self.row])


class JsonFile(NamedTuple):
    location: str
    document: Any


class RawFile(NamedTuple):
    location: str
    content: bytes
    context: SourceContext
    is_input: bool


class RecordFile(NamedTuple):
    location: str
    sample: list[Record]  # the first records
    records: Iterator[Record]  # all records, including `sample`
    context: SourceContext
    # Yields the location and content of each file of the dataset whose path matches a regex.
    read_related_files: Callable[[str], Iterator[tuple[str, bytes]]]


@dataclass(frozen=True)
class FileSet:
    """Files below `root`. A reader that labels a row sets its `label` and `field` columns."""

    table: pa.Table  # as `rows.to_table` returns it
    root: str
    context: SourceContext
    archive_type: Literal["tar", "zip"] | None = None  # if `root` is an archive
    containers: Sequence[rows.Row] = ()  # the archives and Parquet files below `root`

    @functools.cached_property
    def is_image(self) -> np.ndarray:
        return rows.compute_image_mask(self.table)

    @property
    def is_mixed(self) -> bool:
        """Whether there are both images and other files."""
        return bool(self.is_image.any() and not self.is_image.all())

    def read_rows(self, stage: Stage) -> pa.Table:
        """Return the rows from the first matching reader of `stage`, or else `table`."""
        reader = self.context.find_reader(stage, self)
        return reader.read_rows(self) if reader else self.table
