"""Parses the cells of a label column, each of which holds zero or more labels.

Until a source is fully listed, a cell is one string: raw text or, if it starts with
`_UNIT_SEPARATOR`, labels that are already split. The separator of raw text is inferred from the
entire column.
"""

import ast
import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any

from synvis.datasets.labels import hashtags
from synvis.datasets.rows import escape_invalid_utf8
from synvis.datasets.source import OptionRequiredError
from synvis.errors import SynvisError
from synvis.store.records import MISSING_VALUE_MARKERS
from synvis.text.normalization import normalize_label

_UNIT_SEPARATOR = "\x1f"
_SAMPLE_SIZE = 20_000
_NAMED_SEPARATORS = {
    "space": " ",
    "tab": "\t",
    "comma": ",",
    "semicolon": ";",
    "bar": "|",
    "newline": "\n",
}
_COMMA_OR_NEWLINE = ",\n"
_TAG_COLUMN = re.compile(r"(tags|keywords|genres|attributes|objects)$", re.IGNORECASE)
_PLURAL_COLUMN = re.compile(r"(labels|classes|categories|targets|ids)$", re.IGNORECASE)
_FREE_TEXT_COLUMN = re.compile(
    r"caption|description|title|prompt|(?<![a-z])(te?xt|alt)$", re.IGNORECASE
)
_BRACKETED = re.compile(r"\[(.*)\]|\{(.*)\}|(?:c|set|list)?\((.*)\)", re.DOTALL)
_QUOTED = re.compile(r"""("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')""", re.DOTALL)
_BETWEEN_QUOTES = re.compile(r"(?:[\s,()]|np\.str_|None|null|nan|NaN|NA|[-\d.])*")
_Splitter = Callable[[str], list[str]]


def _convert_to_text(value: Any) -> str:
    if type(value) is str and value.isascii():
        return value
    if isinstance(value, float):  # pandas stores integer columns with nulls as floats
        return "" if value != value else str(int(value) if value.is_integer() else value)
    if isinstance(value, dict):
        raise OptionRequiredError(
            f"a label is an object with the fields {list(value)[:8]}; "
            "select one with --label-column COLUMN.FIELD"
        )
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return "" if value is None else escape_invalid_utf8(str(value))


def encode_labels(*labels: Any) -> str:
    """Encode `labels` as one cell, in which no label is split further."""
    return _UNIT_SEPARATOR + _UNIT_SEPARATOR.join(map(_convert_to_text, labels))


def encode_cell(value: Any) -> str | None:
    """Encode a table's `value` as a cell, or return None if it is empty."""
    if isinstance(value, list):
        return _UNIT_SEPARATOR + _UNIT_SEPARATOR.join(map(_convert_to_text, value))
    return None if value is None else _convert_to_text(value).strip() or None


def _parse_string_literal(literal: str) -> str:
    if "\\" not in literal:
        return literal[1:-1]
    try:
        return _convert_to_text(json.loads(literal))
    except ValueError:
        return _convert_to_text(ast.literal_eval(literal))


def _parse_list(
    cell: str, allow_unquoted: bool, null_words: Collection[str] = ()
) -> list[str] | None:
    """Parse `cell` as a Python, NumPy, JSON, R or SQL list literal, or return None."""
    if not (match := _BRACKETED.fullmatch(cell)):
        return None
    body = match[match.lastindex or 0]
    parts = _QUOTED.split(body)
    if len(parts) > 1 and all(map(_BETWEEN_QUOTES.fullmatch, parts[::2])):
        try:
            return list(map(_parse_string_literal, parts[1::2]))
        except ValueError, SyntaxError:
            return None
    if not body.strip():
        return []
    is_numeric = re.fullmatch(r"[-\d.\s]+", body)
    if not (allow_unquoted or re.fullmatch(r"\[[-\d.,\s]+\]", cell)) or re.search(
        r"[\[{]|['\"]:", body
    ):
        return None
    items = [item.strip(' "') for item in body.split(None if is_numeric else ",")]
    return [re.sub(r"^(\d+)\.0?$", r"\1", item) for item in items if item not in null_words]


def _create_splitter(separator: str) -> _Splitter:
    if separator == " ":
        return str.split
    if separator == _COMMA_OR_NEWLINE:
        return re.compile(f"[{separator}]").split
    if separator == ";":  # except at the end of an HTML entity such as &amp;
        return re.compile(r"(?<!&amp)(?<!&quot)(?<!&#39);").split
    return lambda cell: cell.split(separator)


def _split_cells(cells: Sequence[str], separator: str) -> list[list[str]]:
    split_cell = _create_splitter(separator)
    return [[token.strip() for token in split_cell(cell) if token.strip()] for cell in cells]


def _has_independent_tokens(token_lists: list[list[str]]) -> bool:
    """Return whether most multi-token cells have a token that occurs alone or at another index.

    True for "beach, sunset", and false for "tench, Tinca tinca" or "Paris, France".
    """
    indices_by_token = defaultdict(set)
    for tokens in token_lists:
        for index, token in enumerate(tokens):
            indices_by_token[token].add(index if len(tokens) > 1 else -1)
    independent = {token for token, indices in indices_by_token.items() if len(indices) > 1}
    matches = [not independent.isdisjoint(tokens) for tokens in token_lists if len(tokens) > 1]
    return len(independent) > 1 and 2 * sum(matches) > len(matches)


def _is_space_separated(cells: Sequence[str], column: str) -> bool:
    """Return whether spaces separate labels in `cells`. Raise OptionRequiredError if ambiguous."""
    token_lists = _split_cells(cells, " ")
    counts = Counter(word for tokens in token_lists if len(tokens) > 1 for word in tokens)
    if not counts:
        return False
    if all(word.isdecimal() for word in counts):
        return True
    single_words = {tokens[0] for tokens in token_lists if len(tokens) == 1}
    first_words, last_words = (
        {tokens[end] for tokens in token_lists if len(tokens) > 1} for end in (0, -1)
    )
    if _TAG_COLUMN.search(column) or _PLURAL_COLUMN.search(column):
        is_ambiguous = _has_independent_tokens(token_lists) or counts.total() > 3 * len(token_lists)
        if is_ambiguous and any("_" in word for word in counts):
            return True
    else:
        is_mostly_multiword = 2 * len(single_words) <= len(token_lists)
        is_ambiguous = (
            is_mostly_multiword
            and bool(first_words & last_words)
            and 4 * len(single_words & counts.keys()) >= 3 * len(counts)
        )
    if is_ambiguous:
        longest = max(token_lists[:100], key=len)
        example = " ".join(longest)[:60]
        raise OptionRequiredError(
            f"{example!r} in the column {column} may be one label or several. "
            "Pass --label-separator space, or --label-separator none"
        )
    return False


def _find_tag_file_separator(cells: Sequence[str]) -> str | None:
    """Return the separator if the text files `cells` list tags, or None if they are captions."""
    line_count, comma_count = (sum(char in cell for cell in cells) for char in "\n,")
    separator = "\n" if line_count > comma_count else _COMMA_OR_NEWLINE
    token_lists = [tokens for tokens in _split_cells(cells, separator) if len(tokens) > 1]
    counts = Counter(token for tokens in token_lists for token in set(tokens))
    prose_count = sum(
        count for token, count in counts.items() if len(token.split()) > 4 or token[-1] in ".。"
    )
    single_prose_count = sum(len(cell.split()) > 4 for cell in cells) - len(token_lists)
    if 5 * prose_count >= counts.total() or single_prose_count > len(token_lists):
        return None
    if separator == "\n" or counts.total() > len(counts):
        return separator
    raise OptionRequiredError(
        f"{', '.join(token_lists[0])[:60]!r} in a .txt file may be one label or several. "
        "Pass --label-separator comma, or --label-separator none"
    )


def _find_separator(cells: Sequence[str], column: str, mean_count: float) -> str | None:
    """Infer the separator of the unique `cells`, which occur `mean_count` times on average."""
    if column == "txt":
        return _find_tag_file_separator(cells)
    if _FREE_TEXT_COLUMN.search(column) or not cells:
        return None
    counts = {
        char: sum(len(_create_splitter(char)(cell)) > 1 for cell in cells) for char in "|;\n\t,"
    }
    is_plural = bool(
        _TAG_COLUMN.search(column) or (_PLURAL_COLUMN.search(column) and mean_count < 1.5)
    )
    for separator in sorted(
        filter(counts.get, counts), key=lambda char: (char == ",", -counts[char])
    ):
        is_common = 10 * counts[separator] >= len(cells)
        # Class names often contain commas but rarely bars, so a comma needs more evidence.
        is_certain = is_plural if separator == "," else is_common or (is_plural and not counts[","])
        if is_certain or _has_independent_tokens(_split_cells(cells, separator)):
            return separator
    return " " if _is_space_separated(cells, column) else None


def _is_hashtag_list(cell: str) -> bool:
    return bool(re.fullmatch(r"(?:#[^#\s,;|]+[\s,;|]*)+", cell))


def _create_cell_parser(
    texts: list[str],
    column: str,
    requested: str | None,
    mean_count: float,
    null_words: Collection[str],
) -> tuple[_Splitter, str]:
    """Return a parser for the `texts` of `column`, and its description for the input summary."""
    if requested == "none":
        return (lambda cell: [cell]), ""
    sample = texts[:: len(texts) // _SAMPLE_SIZE + 1]
    allow_unquoted = all(cell[0] + cell[-1] in ("[]", "{}") for cell in sample)
    raw_cells = [cell for cell in sample if _parse_list(cell, allow_unquoted) is None]
    if nested := next(
        (text for text in raw_cells if re.match(r"""\[?\{['"].*['"]:""", text)), None
    ):
        raise SynvisError(f"the column {column} holds objects, not labels: {nested[:60]}")
    hashtag_counts = [cell.count("#") for cell in raw_cells if _is_hashtag_list(cell)]
    if (
        not requested
        and max(hashtag_counts, default=0) > 1
        and 2 * len(hashtag_counts) > len(raw_cells)
    ):
        return (
            lambda text: re.findall(r"#?[^#\s,;|]+", text) if text[0] == "#" else [text]
        ), "cut at each #"
    separator = _NAMED_SEPARATORS.get(requested or "", requested)
    if not requested and 2 * len(raw_cells) > len(sample):
        separator = _find_separator(raw_cells, column, mean_count)
    split_cell = _create_splitter(separator) if separator else lambda cell: [cell]

    def parse_cell(cell: str) -> list[str]:
        items = _parse_list(cell, allow_unquoted, null_words)
        return split_cell(cell) if items is None else items

    return parse_cell, f"cut at {separator!r}" if separator else ""


def _normalize_labels(labels: list[str]) -> list[str]:
    return list(dict.fromkeys(filter(None, map(normalize_label, labels))))


def _is_multi_hot(label_lists: list[list[str]]) -> bool:
    """Return whether all `label_lists` are binary vectors: [0, 1, 1, 0] means classes 1 and 2."""
    size = len(label_lists[0]) if label_lists else 0
    return size > 2 and all(
        len(tokens) == size and set(tokens) <= {"0", "1"} for tokens in label_lists
    )


def parse_labels(
    cells: Sequence[str],
    column: str,
    separator: str | None,
    row_count: int,
    literal_labels: Collection[str] = (),
) -> tuple[list[list[str]], str]:
    """Return the labels in each of the unique `cells`, and a description of the parsing.

    `column` has `row_count` rows. If `separator` is None, it is inferred. `literal_labels` are
    labels even if they are among the `MISSING_VALUE_MARKERS`.
    """
    texts = [cell for cell in cells if not cell.startswith(_UNIT_SEPARATOR)]
    split_cell, description = _create_cell_parser(
        texts,
        column,
        separator,
        row_count / max(len(cells), 1),
        MISSING_VALUE_MARKERS.difference(literal_labels),
    )
    label_lists = [
        cell[1:].split(_UNIT_SEPARATOR) if cell.startswith(_UNIT_SEPARATOR) else split_cell(cell)
        for cell in cells
    ]
    if _is_multi_hot(label_lists):
        return [
            [str(index) for index, flag in enumerate(tokens) if flag == "1"]
            for tokens in label_lists
        ], "as flags"
    return list(map(_normalize_labels, label_lists)), description


def parse_hashtags(cells: Sequence[str]) -> list[list[str]]:
    """Return the unique normalised hashtags in each of `cells`."""
    return [list(dict.fromkeys(hashtags.find_normalized_hashtags(cell))) for cell in cells]
