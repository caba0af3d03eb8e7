"""Listing rows (an image, one label, and the location of its bytes) and helpers for them."""

import hashlib
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from synvis.store.objects import UnsupportedKeyError
from synvis.store.storage import File, is_remote

MAX_FILE_BYTES = 256 << 20
MISSING_FILE_ERROR = "missing: no such file"
IMAGE_SUFFIXES = (
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".heic", ".heif", ".gif",
    ".bmp", ".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm",
)  # fmt: skip
KEPT_COLUMN_PREFIX = "kept:"  # prefix of the --keep-columns columns in a listing
_DOCUMENT_SUFFIXES = (
    ".txt", ".md", ".html", ".pdf", ".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".xlsx", ".xls",
    ".ods", ".parquet", ".pq", ".xml", ".yaml", ".yml", ".cls", ".names", ".labels", ".data",
    ".cache", ".gz", ".bz2", ".xz", ".zst", ".py", ".sh", ".ipynb", ".xmp", ".aae", ".mp4", ".mov",
)  # fmt: skip
_WORDNET_ID_PATTERN = re.compile(r"n\d{8}(?!\d)")
# Arrow's error text for denied access in S3 or Cloud Storage, and for an archived object.
_ACCESS_DENIED_PATTERN = re.compile(
    r"ACCESS_DENIED|PERMISSION_DENIED|HTTP status 403|INVALID_OBJECT_STATE|InvalidObjectState"
)
_IGNORED_NAMES = {
    "thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r", "__macosx", "@eadir", "$recycle.bin",
    "system volume information", "lost+found", "_success", ".git", ".svn", ".cache", ".thumbnails",
    ".ipynb_checkpoints", ".spotlight-v100", ".fseventsd", ".temporaryitems", ".appledouble",
}  # fmt: skip


class Row(NamedTuple):
    uri: str
    label: str | None
    version: str  # of the file that holds the image
    size: int = 0
    container: str | None = None  # the archive or Parquet file, unless `uri` is itself a file
    position: int = 0  # an archive's byte offset, or a Parquet file's row
    column: str | None = None  # of a Parquet file
    error: str | None = None  # an error detected during listing
    packed: int = 0  # a zip member's compressed size
    crc: int = 0  # a zip member's CRC-32
    path: str | None = None  # as written in the input


_NUMERIC_TYPES = {
    "size": pa.int64(),
    "position": pa.int64(),
    "packed": pa.uint32(),
    "crc": pa.uint32(),
}
SCHEMA = pa.schema((name, _NUMERIC_TYPES.get(name, pa.string())) for name in Row._fields)
# The columns that a worker needs to read an image and record its results.
LOCATOR_COLUMNS = [
    "key",
    *(name for name in Row._fields if name not in ("label", "version", "path")),
]
# Set during listing. `field` is the origin of `label`, or null until a reader assigns one.
# `folder` is a file's directory within the input, and `inner` a member's within its archive.
_DERIVED_COLUMNS = ("field", "split", "folder", "inner")


def iterate_batches[Item](items: Iterable[Item]) -> Iterator[list[Item]]:
    """Yield `items` in lists of at most 16,384."""
    items = iter(items)
    while batch := list(itertools.islice(items, 16384)):
        yield batch


def compute_journal_key(uri: str, version: str) -> str:
    """Return the journal key of the image at `uri`, which changes with `version`."""
    return hashlib.blake2s(f"{uri}\n{version}".encode(), digest_size=12).hexdigest()


def _convert_batch(rows: list[Row]) -> pa.Table:
    columns = list(zip(*rows, strict=True)) or [()] * len(SCHEMA)
    # A digest in place of the version keeps the driver's copy of a long listing small.
    table = pa.table(columns, schema=SCHEMA).drop_columns("version")
    keys = pa.array([compute_journal_key(row.uri, row.version) for row in rows], pa.string())
    return assign_columns(table, key=keys, **dict.fromkeys(_DERIVED_COLUMNS))


def to_table(rows: Iterable[Row]) -> pa.Table:
    """Convert `rows` to a listing table, in which `key` replaces `version`."""
    return pa.concat_tables(
        list(map(_convert_batch, iterate_batches(rows))) or [_convert_batch([])]
    )


def tabulate_files(files: list[File], root_length: int) -> pa.Table:
    """Return the table of each `create_file_row`, whose path starts at `root_length`."""
    locations, sizes, versions = zip(*files, strict=True) if files else ((), (), ())
    try:
        uris = pa.array(locations, pa.string())
    except UnicodeError:
        uris = None
    if uris is None or not all(versions):  # some rows have errors
        return to_table(create_file_row(file, file.location[root_length:]) for file in files)
    paths = pc.utf8_slice_codeunits(uris, root_length)
    columns = {"uri": uris, "size": pa.array(sizes, pa.int64()), "path": paths}
    table = pa.table(
        {
            field.name: columns[field.name]
            if field.name in columns
            else pa.repeat(pa.scalar(Row._field_defaults.get(field.name), field.type), len(files))
            for field in SCHEMA
            if field.name != "version"
        }
    )
    keys = list(map(compute_journal_key, locations, versions))
    return assign_columns(table, key=keys, **dict.fromkeys(_DERIVED_COLUMNS))


def iterate_values(column: pa.ChunkedArray) -> Iterator[Any]:
    """Yield the values of `column`, without holding all of them as Python objects."""
    batches = (column.slice(start, 16384).to_pylist() for start in range(0, len(column), 16384))
    return itertools.chain.from_iterable(batches)


def select_rows(table: pa.Table, indices: Sequence[int] | np.ndarray) -> pa.Table:
    """Return the rows at the ascending `indices`. `Table.take` would first copy all of `table`."""
    is_selected = np.zeros(len(table), bool)
    is_selected[indices] = True
    return table.filter(is_selected)


def from_table(table: pa.Table) -> list[Row]:
    """Convert a listing `table` to rows with an empty `version`."""
    defaults = {"label": None, "version": ""} | Row._field_defaults
    columns = (
        table[name].to_pylist() if name in table.column_names else [defaults[name]] * len(table)
        for name in Row._fields
    )
    return list(map(Row._make, zip(*columns, strict=True)))


def assign_columns(table: pa.Table, /, **columns: Any) -> pa.Table:
    """Add or replace `columns` in `table`. A string or None is broadcast to all rows."""
    for name, values in columns.items():
        if values is None or isinstance(values, str):
            values = pa.repeat(pa.scalar(values, pa.string()), table.num_rows)
        elif isinstance(values, list):
            values = pa.array(values, pa.string())
        index = table.schema.get_field_index(name)
        table = (
            table.set_column(index, name, values)
            if index >= 0
            else table.append_column(name, values)
        )
    return table


def serialize_value(value: Any) -> str | None:
    """Return `value` as JSON, except that strings and None are not encoded."""
    if value is None or isinstance(value, str):
        return value and escape_invalid_utf8(value)
    return json.dumps(value, default=str)


def concat_tables(parts: Sequence[pa.Table]) -> pa.Table:
    """Concatenate `parts`. Kept columns may be absent; conflicting types become strings."""
    parts = list(parts) or [to_table([])]
    for name in {
        name for part in parts for name in part.column_names if name.startswith(KEPT_COLUMN_PREFIX)
    }:
        part_indices = [index for index, part in enumerate(parts) if name in part.column_names]
        try:
            schemas = [parts[index].select([name]).schema for index in part_indices]
            pa.unify_schemas(schemas, promote_options="permissive")
        except pa.ArrowException:
            for index in part_indices:
                texts = list(map(serialize_value, parts[index][name].to_pylist()))
                parts[index] = assign_columns(parts[index], **{name: texts})
    return pa.concat_tables(parts, promote_options="permissive")


def match_regex(texts: pa.ChunkedArray, pattern: str) -> np.ndarray:
    """Return a mask of the `texts` that contain the regex `pattern`, ignoring case."""
    is_match = pc.match_substring_regex(texts, pattern, ignore_case=True)
    return np.asarray(is_match.fill_null(False))


def _build_suffix_pattern(suffixes: Iterable[str], *patterns: str) -> str:
    """Return a regex with one final anchor, which lets RE2 scan only the end of a text."""
    return f"({'|'.join([*map(re.escape, suffixes), *patterns])})$"


def compute_document_mask(files: pa.Table) -> np.ndarray:
    """Return a mask of the `files` whose name marks them as not images."""
    extensionless_pattern = r"(^|[/#])(readme|licen[cs]e|copying|id)"
    has_document_name = match_regex(
        files["path"], _build_suffix_pattern(_DOCUMENT_SUFFIXES, extensionless_pattern)
    )
    return has_document_name & np.asarray(files["column"].is_null())


def compute_image_mask(files: pa.Table) -> np.ndarray:
    """Return a mask of the `files` that layout detection treats as images. Decoding ignores it."""
    has_image_suffix = match_regex(files["path"], _build_suffix_pattern(IMAGE_SUFFIXES))
    if has_image_suffix.all():
        return has_image_suffix
    is_candidate = ~has_image_suffix
    if has_image_suffix.any():
        is_candidate &= match_regex(files["path"], r"(^|[/#])[^./]*$")  # no extension
    candidates = files.select(["path", "column"]).filter(is_candidate)
    is_candidate[is_candidate] = ~compute_document_mask(candidates)
    return has_image_suffix | np.asarray(files["column"].is_valid()) | is_candidate


def get_parent_paths(paths: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return the parent directory of each of `paths`."""
    rooted_paths = pc.binary_join_element_wise("", paths, "/")
    parts = pc.split_pattern(rooted_paths, "/", max_splits=1, reverse=True)
    return pc.utf8_slice_codeunits(pc.list_element(parts, 0), 1)


def strip_extension(name: str) -> str:
    """Return the path `name` without its last extension."""
    prefix, dot, suffix = name.rpartition(".")
    return prefix if dot and "/" not in suffix else name


def get_sample_key(name: str) -> str:
    """Return the WebDataset key of `name`: the path up to the first dot in its basename."""
    directory, slash, basename = name.rpartition("/")
    return directory + slash + basename.partition(".")[0]


def escape_invalid_utf8(text: str) -> str:
    """Replace the non-UTF-8 bytes in `text` with backslash escapes, so that Arrow accepts it."""
    if text.isascii():
        return text
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")


def create_file_row(file: File, path: str | None = None) -> Row:
    """Return the unlabelled row for `file`, whose path within the input is `path`."""
    uri = escape_invalid_utf8(file.location)
    if uri != file.location:
        cause = "unreadable: the file's name is not UTF-8; rename it"
        return Row(uri, None, "", error=cause, path=path and escape_invalid_utf8(path))
    error = None if file.version else MISSING_FILE_ERROR
    return Row(uri, None, file.version, file.size, None, 0, None, error, 0, 0, path)


def format_read_error(location: str, error: OSError) -> str:
    """Return the errors/ text for `error` at `location`. Re-raise an outage, to stop the job."""
    if is_remote(location) and not (
        isinstance(error, PermissionError | UnsupportedKeyError)
        or _ACCESS_DENIED_PATTERN.search(str(error))
    ):
        raise error
    return escape_invalid_utf8(f"unreadable: {error}")


def parse_wordnet_id(name: str) -> str | None:
    """Return the WordNet id that starts `name`, or None."""
    match = _WORDNET_ID_PATTERN.match(name)
    return match[0] if match else None


def extract_wordnet_ids(paths: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return the WordNet id that starts each file name, or null."""
    pattern = r"(?:^|[/#])(?P<id>n\d{8})(?:[^\d/#][^/#]*)?$"
    return pc.struct_field(pc.extract_regex(paths, pattern), "id")


def is_ignored_directory(name: str) -> bool:
    return name.lower() in _IGNORED_NAMES or name.lower().startswith(".trash")


def is_ignored_file(name: str) -> bool:
    name = name.lower()
    is_hidden = name.startswith(".") and not name.endswith(IMAGE_SUFFIXES)
    return is_hidden or name.startswith("._") or name in _IGNORED_NAMES


def is_ignored_path(path: str) -> bool:
    *directories, basename = path.split("/")
    return is_ignored_file(basename) or any(map(is_ignored_directory, directories))
