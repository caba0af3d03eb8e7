"""Saves an in-memory table as a Parquet manifest, with a file for each in-memory image.

An image's file is named by its content, so its uri, its features and the review decisions about it
stay valid when rows are added, removed or reordered.
"""

import dataclasses
import io
import itertools
import os
import posixpath
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from synvis.api.frames import Column, Frame, convert_to_arrow
from synvis.api.input_store import IMAGE_DIRECTORY, InputStore, compute_content_name
from synvis.datasets.containers import embedded
from synvis.datasets.labels.columns import LABEL_COLUMNS, ColumnReader
from synvis.datasets.source import ListingDiagnostics, Source
from synvis.errors import SynvisError, require
from synvis.images.decoding import convert_to_oriented_rgb
from synvis.jobs.run.settings import RunSettings
from synvis.store import storage
from synvis.store.tables import match_column

_TABLE_NAME = "dataframe.parquet"
_SAMPLE_SIZE = 100
_IMAGES_PER_BATCH = 256


def _iterate_values(column: Column) -> Iterator[Any]:
    return iter(column) if isinstance(column, list) else (cell.as_py() for cell in column)


def _detect_suffix(content: bytes) -> str:
    """Return the file extension of the image `content`; empty if Pillow cannot identify it."""
    try:
        image_format = str(Image.open(io.BytesIO(content)).format).lower()
    except OSError, ValueError, Image.DecompressionBombError:
        return ""
    return ".jpg" if image_format in ("jpeg", "mpo") else f".{image_format}"


def _is_image(value: Any) -> bool:
    if isinstance(value, bytes):
        return bool(_detect_suffix(value))
    if isinstance(value, dict):  # Hugging Face's Image
        return value.keys() == {"bytes", "path"}
    return isinstance(value, Image.Image) or (isinstance(value, np.ndarray) and value.ndim > 1)


def _list_image_columns(columns: dict[str, Column]) -> list[str]:
    def list_candidates(column: Column) -> list[Any]:
        if isinstance(column, list):
            is_candidate = (isinstance(v, bytes | dict | np.ndarray | Image.Image) for v in column)
            values: Iterator[Any] = itertools.compress(column, is_candidate)
        else:
            values = filter(None, _iterate_values(column))
        return list(itertools.islice(values, _SAMPLE_SIZE))

    return [
        name
        for name, column in columns.items()
        if (isinstance(column, list) or embedded.is_binary_type(column.type))
        and any(map(_is_image, list_candidates(column)))
    ]


def _select_image_column(
    names: list[str], candidates: list[str], requested: str | None
) -> str | None:
    if requested and match_column(names, [requested]):
        return match_column(candidates, [requested])
    if (column := match_column(candidates, embedded.IMAGE_COLUMNS)) or not candidates:
        return column
    require(len(candidates) == 1, f"`input` has images in {candidates}; choose with `uri_column`")
    return candidates[0]


def _encode_image(row_index: int, value: Any) -> bytes | str | None:
    """Return the file content of the cell `value`, its path, or None if it is missing."""
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("path")
    if isinstance(value, np.ndarray):
        require(
            value.dtype == np.uint8 and value.size and value.shape[2:] in ((), (3,), (4,)),
            f"row {row_index} must be uint8 [height, width, 3], not {value.dtype} {value.shape}",
        )
        value = Image.fromarray(value)
    if isinstance(value, Image.Image):
        buffer = io.BytesIO()
        try:
            convert_to_oriented_rgb(value).save(buffer, "PNG", compress_level=1, icc_profile=None)
        except (OSError, ValueError) as error:
            raise SynvisError(f"the image in row {row_index} cannot be read: {error}") from error
        return buffer.getvalue()
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    return os.fsdecode(value) if isinstance(value, str | os.PathLike) else None


class _ImageWriter:
    """Writes the cells of an image column to `store`, across batches."""

    def __init__(self, store: InputStore) -> None:
        self._store, self._row_count = store, 0
        self._count_by_digest = Counter[str]()
        self.written_paths: set[str] = set()

    def _create_path(self, content: bytes) -> str:
        """Identical images get separate files, so that they are reported as duplicates."""
        count = self._count_by_digest[digest := compute_content_name(content)]
        self._count_by_digest[digest] += 1
        return f"{IMAGE_DIRECTORY}/{digest}{f'_{count}' if count else ''}{_detect_suffix(content)}"

    def write_column(self, column: Column) -> pa.Array:
        """Return the path of each cell of `column`."""
        paths = []
        for values in itertools.batched(_iterate_values(column), _IMAGES_PER_BATCH):
            content_by_path = {}
            for cell in map(_encode_image, itertools.count(self._row_count), values):
                if isinstance(cell, bytes):
                    content_by_path[path := self._create_path(cell)] = cell
                paths.append(path if isinstance(cell, bytes) else cell)
            self._row_count += len(values)
            self._store.write_images(content_by_path)
            self.written_paths.update(content_by_path)
        return pa.array(paths, pa.string())


def _convert_batches(
    frame: Frame, writer: _ImageWriter, settings: RunSettings
) -> tuple[pa.Table, str | None]:
    """Return `frame` with paths instead of images, and the name of its image column."""
    parts, image_column = [], None
    for columns in frame.batches:
        candidates = _list_image_columns(columns)
        image_column = image_column or _select_image_column(
            list(columns), candidates, settings.uri_column
        )
        arrays = {
            name: writer.write_column(column) if name == image_column else convert_to_arrow(column)
            for name, column in columns.items()
            if name == image_column or name not in candidates
        }
        parts.append(pa.table(arrays))
    require(any(map(len, parts)), "`input` has no rows")
    try:
        table = pa.concat_tables(parts, promote_options="permissive")
    except pa.ArrowException as error:
        raise SynvisError(f"the splits of `input` have different column types: {error}") from error
    return table, image_column


def _read_paths(table: pa.Table, uri_column: str | None) -> tuple[list[str], str | None]:
    """Return the paths that `extract` will read from `table`, and their column, if any."""
    reader = ColumnReader("`input`", Source("", uri_column), ListingDiagnostics())
    reader.read_paths(table.slice(0, _SAMPLE_SIZE).to_pylist())
    if not (name := reader.uri_column):
        return [], None
    column_name = name if name in table.column_names else name.partition(".")[0]
    return list(filter(None, reader.read_paths(table.select([column_name]).to_pylist()))), name


def save_frame(frame: Frame, store: InputStore, settings: RunSettings) -> RunSettings:
    """Write `frame` to `store`, and return `settings` with the options that read it."""
    writer = _ImageWriter(store)
    table, image_column = _convert_batches(frame, writer, settings)
    paths, path_column = _read_paths(table, image_column or settings.uri_column)
    store.retain_files(paths)  # a table of the results names stored images
    image_directory = settings.image_folder
    if not image_directory and any(
        not (posixpath.isabs(path) or "://" in path or path in writer.written_paths)
        for path in paths
    ):
        image_directory = os.getcwd()
    if image_directory and writer.written_paths:
        locations = [
            storage.join(store.directory, path) if path in writer.written_paths else path
            for path in table[image_column].to_pylist()
        ]
        table = table.set_column(table.column_names.index(image_column), image_column, [locations])

    index_columns = frame.index_columns
    if writer.written_paths and not index_columns:  # only this identifies an image's row
        index_columns = (match_column(table.column_names, ["index"]) or "index",)
        if index_columns[0] not in table.column_names:
            table = table.append_column("index", [np.arange(len(table))])
    used_names = [path_column, settings.label_column, *LABEL_COLUMNS, *settings.keep_columns]
    index_columns = tuple(
        n for n in index_columns if not match_column([n], filter(None, used_names))
    )

    # A binary column of hashes would otherwise be read as the images.
    has_binary_column = any(embedded.is_binary_type(field.type) for field in table.schema)
    buffer = io.BytesIO()
    pq.write_table(table.replace_schema_metadata(frame.metadata), buffer)
    return dataclasses.replace(
        settings,
        input=store.write_input(_TABLE_NAME, buffer.getvalue(), settings.append),
        uri_column=path_column if image_column or has_binary_column else settings.uri_column,
        image_folder=image_directory,
        keep_columns=(*settings.keep_columns, *index_columns),
    )
