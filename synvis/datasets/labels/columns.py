"""Detects and reads a table's path, label, split and kept columns."""

import re
import shlex
from collections.abc import Iterable, Sequence
from typing import Any

import pyarrow as pa

from synvis.datasets.labels import hashtags, label_cells
from synvis.datasets.rows import IMAGE_SUFFIXES, KEPT_COLUMN_PREFIX, serialize_value
from synvis.datasets.source import ListingDiagnostics, OptionRequiredError, Source
from synvis.errors import SynvisError, require
from synvis.store.records import MISSING_VALUE_MARKERS, Record
from synvis.store.tables import match_column

_PATH_COLUMNS = ("uri", "path", "file_name", "filename", "filepath", "file_path", "image_path")
_ID_COLUMNS = ("file", "image", "img", "image_name", "img_name", "image_id", "imageid", "id")
# exiftool's FileName column has no directory.
_EXIFTOOL_PATH_COLUMNS = ("SourceFile", "Source File", "source_file", "source-file")
_EXIFTOOL_KEYWORD_PATTERN = re.compile(r"([\w-]+:)*((XP[ _-]?)?Keywords|Subject)", re.IGNORECASE)
_URL_COLUMNS = ("url", "image_url")
URI_COLUMNS = (*_PATH_COLUMNS, *_ID_COLUMNS, *_EXIFTOOL_PATH_COLUMNS, *_URL_COLUMNS)
LABEL_COLUMNS = ("label", "tag", "wnid", "labels", "tags")
CAPTION_COLUMNS = ("caption", "txt", "text", "description", "hashtags")
HASHTAG_FIELD_PREFIX = "#"  # prefix of `field` for cells from which hashtags are extracted
MULTI_HOT_FIELD = "columns of 0 and 1"
_LABEL_NAME_PATTERN = re.compile(
    r"((?!n_|num|is_|has_)\w+[_ ])?labels?|(class|category|label)([_ ]?name)?|classes|categories"
    r"|target|species|breed|genres?|keywords|hashtags",
    re.IGNORECASE,
)
_CLASS_ID_PATTERN = re.compile(r"(class|category|label)[_ ]?(ids?|idx|index)", re.IGNORECASE)
SPLIT_COLUMNS = ("split", "subset", "partition", "data set")
_INDEX_PATTERN = (
    r"((image|img|photo|post)[_ ]?)?id|index|k?fold|unnamed: \d+|__.*|is_(valid|train|test)"
)
_METADATA_PATTERN = re.compile(
    rf"{_INDEX_PATTERN}|(\w+_)?(url|width|height)|key|size|sha256|md5|license|status|error_message|exif",
    re.IGNORECASE,
)
_TRUE_VALUES = {"1", "1.0", "true", "yes", "y", "x"}
_FLAG_VALUES = _TRUE_VALUES | {
    "0",
    "0.0",
    "-1",
    "-1.0",
    "false",
    "no",
    "n",
    "",
    "none",
    "nan",
    "na",
}


def _get_values(records: Sequence[Record], column: str) -> list[Any]:
    """Return the cells of `column`, which may be a nested field such as `objects.category`."""
    if "." not in column or any(column in record for record in records):
        return [record.get(column) for record in records]

    def get_nested_value(value: Any, keys: list[str]) -> Any:
        if isinstance(value, list) and keys:
            return [get_nested_value(item, keys) for item in value]
        if not keys:
            return value
        return get_nested_value(value.get(keys[0]), keys[1:]) if isinstance(value, dict) else None

    return [get_nested_value(record, column.split(".")) for record in records]


def _find_requested_column(
    records: Sequence[Record], names: Sequence[str], requested: str | None
) -> str | None:
    if not requested or (match := match_column(names, [requested])):
        return match if requested else None
    return (
        requested if any(value is not None for value in _get_values(records, requested)) else None
    )


def _match_columns(names: Sequence[str], candidates: Sequence[str]) -> list[str]:
    return [name for candidate in candidates if (name := match_column(names, [candidate]))]


def _find_url_column(
    records: Sequence[Record], names: Sequence[str], requested: str | None
) -> str | None:
    """Return the column that most likely holds the images' URLs, or None."""
    urls_by_column = {
        name: urls
        for name in names
        if (urls := [str(value).lower() for value in _get_values(records[:100], name) if value])
        and 2 * sum(url.startswith(("http://", "https://")) for url in urls) > len(urls)
    }
    candidates = sorted(
        urls_by_column, key=lambda name: not urls_by_column[name][0].endswith(IMAGE_SUFFIXES)
    )
    preferred = [requested or "uri", "image_url", *candidates]
    return match_column(candidates, preferred)


def _find_exiftool_columns(names: Sequence[str]) -> list[str]:
    """Return the keyword columns of exiftool's output, in which `Label` is a colour."""
    is_exiftool = match_column(names, _EXIFTOOL_PATH_COLUMNS)
    return list(filter(_EXIFTOOL_KEYWORD_PATTERN.fullmatch, names)) if is_exiftool else []


def _normalize_flag(value: Any) -> str:
    return str(value).lower()


def _convert_to_array(values: list[Any]) -> pa.Array:
    try:
        array = pa.array(values)
    except pa.ArrowException, OverflowError, UnicodeError:
        return pa.array(map(serialize_value, values), pa.string())
    # Parquet cannot store an object without fields.
    return pa.array(map(serialize_value, values), pa.string()) if "<>" in str(array.type) else array


class ColumnReader:
    """Converts batches of a table's records to `label`, `field`, `split` and kept columns.

    `field` is the name of the label column, or null if the table has none.
    """

    def __init__(self, table: str, source: Source, diagnostics: ListingDiagnostics) -> None:
        self._table, self._source, self._diagnostics = table, source, diagnostics
        self._flag_columns: list[str] | None = None
        self._caption_columns: list[str] = []
        self.names: dict[str, None] = {}
        self.uri_column: str | None = None
        self.class_columns: list[str] = []  # declared as class labels by the file's metadata
        self.is_text = False  # if set, NA and NaN are missing values
        self.has_labels = False

    def _record_column_names(self, records: Sequence[Record]) -> list[str]:
        key_tuples = dict.fromkeys(map(tuple, records))
        names = [
            name for name in dict.fromkeys(name for keys in key_tuples for name in keys) if name
        ]
        self.names.update(dict.fromkeys(names))
        self._diagnostics.columns.update(names[:50])
        return names

    def _coalesce_columns(self, records: Sequence[Record], columns: Sequence[str]) -> list[Any]:
        values = _get_values(records, columns[0])
        for other in (_get_values(records, column) for column in columns[1:]):
            values = [
                fallback if value is None else value
                for value, fallback in zip(values, other, strict=True)
            ]
        return values

    def _find_case_variants(self, names: Sequence[str], column: str) -> list[str]:
        """Return the `names` that equal `column` ignoring case, which may vary across JSON rows."""
        variants = [name for name in names if name.casefold() == column.casefold()]
        return sorted(variants, key=column.__ne__) or [column]

    def read_paths(self, records: Sequence[Record]) -> list[str | None]:
        """Return the unresolved path of each of `records`."""
        names = self._record_column_names(records)
        url_column = _find_url_column(records, names, self._source.uri_column)
        if url_column:
            self._diagnostics.url_tables[self._table] = url_column, names
        if column := _find_requested_column(records, names, self._source.uri_column):
            self._diagnostics.options.add("uri_column")
        elif not (column := self._find_path_column(records, names) or url_column):
            return [None] * len(records)
        self.uri_column = column
        return list(
            map(
                self._parse_path,
                self._coalesce_columns(records, self._find_case_variants(names, column)),
            )
        )

    def _find_path_column(self, records: Sequence[Record], names: Sequence[str]) -> str | None:
        """Find the path column by name, or as the only column of image file names."""

        def is_image(value: Any) -> bool:
            return isinstance(value, str) and value.lower().endswith(IMAGE_SUFFIXES)

        # In other tables, a column such as source_file may name a video or a document.
        exiftool_columns = _EXIFTOOL_PATH_COLUMNS[: None if _find_exiftool_columns(names) else 1]
        if column := match_column(
            names, [self.uri_column or "uri", *exiftool_columns, *_PATH_COLUMNS]
        ):
            return column
        if any(map(is_image, names)):  # a table without a header
            return None
        values_by_column = {
            name: list(filter(None, _get_values(records[:100], name))) for name in names
        }
        candidates = [
            name
            for name, values in values_by_column.items()
            if values and all(map(is_image, values))
        ]
        candidates = [
            name for name in candidates if not values_by_column[name][0].startswith("http")
        ] or candidates
        return candidates[0] if len(candidates) == 1 else match_column(names, _ID_COLUMNS)

    def _parse_path(self, value: Any) -> str | None:
        if type(value) is str and value.isascii():
            return value.strip() or None
        if isinstance(value, dict) and "path" in value:  # Hugging Face's Image
            value = value["path"]
        if isinstance(value, list | dict | bytes):
            raise SynvisError(f"{self._table}: a path must be text, not {str(value)[:60]}")
        return label_cells.encode_cell(value)

    def list_unrecognized_columns(self) -> list[str]:
        """Return the columns with no known role, which may hold labels."""
        known = [self.uri_column or "", *self._source.keep_columns, *CAPTION_COLUMNS]
        return [
            name
            for name in self.names
            if not match_column([name], [*known, *URI_COLUMNS, *SPLIT_COLUMNS])
            and not _METADATA_PATTERN.fullmatch(name)
        ]

    def _find_label_columns(self, names: Sequence[str], in_sidecars: bool) -> list[str]:
        if in_sidecars:  # fields vary between samples
            return _match_columns(names, (*LABEL_COLUMNS, "cls", "keywords"))
        if keyword_columns := _find_exiftool_columns(names):
            return keyword_columns
        if column := match_column(names, LABEL_COLUMNS):
            return self._find_case_variants(names, column)
        candidates = self.class_columns or list(filter(_LABEL_NAME_PATTERN.fullmatch, names))
        candidates = candidates or list(filter(_CLASS_ID_PATTERN.fullmatch, names))
        not_kept = [
            name for name in candidates if not match_column([name], self._source.keep_columns)
        ]
        if len(not_kept) > 1:
            raise OptionRequiredError(
                f"{self._table} has labels in {' and '.join(not_kept)}; choose with --label-column"
            )
        return not_kept or candidates[: len(candidates) == 1]

    def _find_hashtag_columns(self, records: Sequence[Record], names: Sequence[str]) -> list[str]:
        """Return the columns to extract hashtags from. A rare # in class names does not count."""
        labels = _match_columns(names, LABEL_COLUMNS)
        captions = _match_columns(names, CAPTION_COLUMNS)
        for column in labels + captions:
            min_count = len(records) / 10 if labels else 1
            if self._count_cells_with_hashtags(_get_values(records, column)) >= min_count:
                return [column] if column in labels else sorted(captions, key=column.__ne__)
        return []

    def _count_cells_with_hashtags(self, values: Iterable[Any]) -> int:
        return sum(
            bool(hashtags.find_hashtags(hashtags.repair_caption(str(value))[:3000]))
            for value in values
        )

    def _read_multi_hot_labels(self, records: Sequence[Record]) -> list[str | None] | None:
        """Return the label cells of a table with one binary column per label, or else None."""
        if self._flag_columns is None:
            reserved = [self.uri_column or "", *self._source.keep_columns, *SPLIT_COLUMNS]
            candidates = [
                name
                for name in self.names
                if not match_column([name], reserved)
                and not re.fullmatch(_INDEX_PATTERN, name, re.I)
            ]
            unique_values = {
                name: set(map(_normalize_flag, _get_values(records, name))) for name in candidates
            }
            flags = [name for name in candidates if unique_values[name] <= _FLAG_VALUES]
            is_multi_hot = len(flags) > max(
                1, 2 * len(set(self.list_unrecognized_columns()) - set(flags))
            )
            is_multi_hot = is_multi_hot and any(
                unique_values[name] & _TRUE_VALUES for name in flags
            )
            self._flag_columns = flags if is_multi_hot else []
        if not self._flag_columns:
            return None
        label_lists: list[list[str]] = [[] for _ in records]
        for name in self._flag_columns:
            values = list(map(_normalize_flag, _get_values(records, name)))
            invalid = set(values) - _FLAG_VALUES
            require(not invalid, f"{self._table}: binary column {name} has the values {invalid}")
            for labels in (
                row_labels
                for row_labels, value in zip(label_lists, values, strict=True)
                if value in _TRUE_VALUES
            ):
                labels.append(name)
        return [label_cells.encode_labels(*labels) for labels in label_lists]

    def _remove_missing_values(self, cells: list[str | None]) -> list[str | None]:
        """Replace the `cells` such as NA with None, except the source's `literal_labels`."""
        markers = MISSING_VALUE_MARKERS.intersection(cells).difference(self._source.literal_labels)
        if not markers:
            return cells
        self._diagnostics.excluded_counts["labels such as NA and NaN, which mean none"] += sum(
            cell in markers for cell in cells
        )
        self._diagnostics.hints.update(
            f"{marker} is read as no label; if it is a class, pass --literal-labels "
            + shlex.join([*self._source.literal_labels, marker])
            for marker in markers
        )
        return [None if cell in markers else cell for cell in cells]

    def _read_labels(
        self, records: Sequence[Record], names: Sequence[str], in_sidecars: bool
    ) -> tuple[list[str | None], str | None]:
        requested = _find_requested_column(records, names, self._source.label_column)
        columns = self._find_case_variants(names, requested) if requested else []
        if requested:
            self._diagnostics.options.add("label_column")
        if self._source.hashtags and (in_sidecars or not self._caption_columns):
            if not requested:
                self._caption_columns = (
                    self._find_hashtag_columns(records, names) or self._caption_columns
                )
            elif any(
                self._count_cells_with_hashtags([cell_value])
                for cell_value in self._coalesce_columns(records, columns)
            ):
                self._caption_columns = columns
        columns = self._caption_columns or columns or self._find_label_columns(names, in_sidecars)
        if not columns:
            multi_hot_cells = None if in_sidecars else self._read_multi_hot_labels(records)
            return (
                (multi_hot_cells, MULTI_HOT_FIELD)
                if multi_hot_cells
                else ([None] * len(records), None)
            )
        values = self._coalesce_columns(records, columns)
        if self._caption_columns:  # before trimming, as the bytes 0x85 and 0xA0 are whitespace
            values = [
                hashtags.repair_caption(value) if isinstance(value, str) else value
                for value in values
            ]
        elif columns[0] in _find_exiftool_columns(names) and not self._source.label_separator:
            values = [
                re.split("[,;|]", value) if isinstance(value, str) else value for value in values
            ]
        if columns[0] in self.class_columns:
            values = [value if isinstance(value, list) else [value] for value in values]
        cells = list(map(label_cells.encode_cell, values))
        if self.is_text:
            cells = self._remove_missing_values(cells)
        return cells, HASHTAG_FIELD_PREFIX * bool(self._caption_columns) + columns[0]

    def read_columns(
        self, records: Sequence[Record], in_sidecars: bool = False
    ) -> dict[str, pa.Array]:
        """Return the `label`, `field`, `split` and kept columns of `records`."""
        names = self._record_column_names(records)
        labels, field = self._read_labels(records, names, in_sidecars)
        self.has_labels |= field is not None
        arrays = {
            "label": pa.array(labels, pa.string()),
            "field": pa.repeat(pa.scalar(field, pa.string()), len(records)),
            "split": pa.nulls(len(records), pa.string()),
        }
        if column := match_column(names, SPLIT_COLUMNS):
            arrays["split"] = pa.array(
                map(label_cells.encode_cell, _get_values(records, column)), pa.string()
            )
        for requested in self._source.keep_columns:
            if column := _find_requested_column(records, names, requested):
                arrays[KEPT_COLUMN_PREFIX + requested] = _convert_to_array(
                    _get_values(records, column)
                )
        return arrays

    def require_labels(self, captions_may_be_labels: bool) -> None:
        """Raise if there is no label column but an unrecognised column may hold labels."""
        expected_column = self._source.label_column or " or ".join(LABEL_COLUMNS[:3])
        not_kept = [
            name for name in self.names if not match_column([name], self._source.keep_columns)
        ]
        has_captions = match_column(not_kept, CAPTION_COLUMNS)
        require(
            self.has_labels
            or not (self.list_unrecognized_columns() or (has_captions and captions_may_be_labels)),
            f"{self._table} has no {expected_column} column; it has {list(self.names)}. "
            f"Select one with --label-column{', or pass --hashtags' if has_captions else ''}",
        )
