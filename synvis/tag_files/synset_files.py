"""Read tag and synset files, detecting their format."""

import csv
import io
import json
import logging
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeGuard

from synvis.errors import SynvisError, require
from synvis.store import records, storage, tables, unpacking
from synvis.tag_files import line_formats, tag_lines
from synvis.tag_files.line_formats import LineFormat
from synvis.text.keys import make_identity_key
from synvis.text.normalization import normalize_label

logger = logging.getLogger(__name__)

MAX_TAG_CHARACTERS = 300
MIN_SYNSETS = 10
_TAG_COLUMNS = ("tag", "tags", "label", "term", "hashtag")
# These are also valid tags, so they count as a header only next to a count or synset column.
_NAME_COLUMNS = (*_TAG_COLUMNS, "name", "tag_name", "tagname", "word", "keyword", "hashtags")
_SYNSET_COLUMNS = ("synset", "synset_id", "cluster", "group")
_COUNT_COLUMN = re.compile(r"(?i).*counts?|freq(uency)?|n|posts|uses|images|total|(n|num)_\w+")
_TOTAL = re.compile(r"(?i)(grand )?(totals?|sum|all):?")
_SYNSET_ID = re.compile(r"[a-z]{0,6}[-_]?\d+|\w+\.[nvasr]\.\d\d")


class _ParsedTags(NamedTuple):
    groups: list[list[str]]
    counts: Sequence[tuple[str, int]] = ()
    is_verbatim: bool = False  # the format delimits every tag, so adjacent hashtags are not split
    is_solr: bool = False


def _to_strings(value: Any) -> list[str]:
    values = value if isinstance(value, list) else [value]
    return [str(item).strip() for item in values if item is not None]


def _parse_table(rows: Iterable[records.Record], location: str, grouped: bool) -> _ParsedTags:
    synsets: dict[object, list[str]] = defaultdict(list)
    counts = []
    for record in rows:
        names = list(filter(None, record))
        column = tables.match_column(names, _NAME_COLUMNS)
        tags = _to_strings(record[column or tables.require_column(names, _TAG_COLUMNS, location)])
        if synonyms_column := tables.match_column(names, ["synonyms"]):
            require(
                isinstance(record[synonyms_column], list | None),
                f"{location}: synonyms must be a list",
            )
            tags, group = tags + _to_strings(record[synonyms_column]), None
        else:
            group = grouped and record[tables.require_column(names, _SYNSET_COLUMNS, location)]
        require(not isinstance(group, list), f"{location} has lists in its column of synsets")
        is_singleton = not grouped or group is None or str(group) in records.MISSING_VALUE_MARKERS
        if (
            isinstance(group, str) and group.isdecimal()
        ):  # fullwidth digits identify the same synset
            group = unicodedata.normalize("NFKC", group)
        synsets[object() if is_singleton else str(group)] += tags
        if tags and (count_column := next(filter(_COUNT_COLUMN.fullmatch, names), None)):
            counts.append((tags[0], tag_lines.parse_count(record[count_column]) or 0))
    return _ParsedTags(list(synsets.values()), counts)


def _is_string_list(value: Any) -> TypeGuard[list[str]]:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def _parse_json_rules(rules: list[str]) -> _ParsedTags:
    """Parse Elasticsearch's list of Solr `rules`."""
    return _ParsedTags(tag_lines.parse_solr_rules([r for r in rules if not r.startswith("# ")]))


def _parse_mapping(document: dict[str, Any], location: str, grouped: bool) -> _ParsedTags:
    values = list(document.values())
    if (
        len(values) == 1
        and tables.match_column(document, [*_TAG_COLUMNS, "labels", "synonyms", "synsets"])
        and isinstance(values[0], list | dict)
    ):
        if _is_string_list(values[0]):
            if tables.match_column(document, ["synonyms", "synsets"]):
                return _parse_json_rules(values[0])
            if not (grouped or tag_lines.is_solr(values[0])):
                return _ParsedTags([[tag] for tag in _to_strings(values[0])])
        return _parse_json(values[0], location, grouped)
    if all(isinstance(value, int | float) for value in values):
        counts = [
            (tag.strip(), tag_lines.parse_count(value) or 0) for tag, value in document.items()
        ]
        require(not grouped, f"{location} maps tags to numbers, not synsets")
        return _ParsedTags([[tag] for tag, _ in counts], counts)
    if tables.match_column(document, [*_TAG_COLUMNS, "columns"]) and len(values) < 20:
        return _parse_table(records.extract_json_rows(document), location, grouped)
    require(
        not any(isinstance(value, dict) for value in values),
        f"{location} contains JSON objects, not tags",
    )
    has_ids = all(map(_SYNSET_ID.fullmatch, document))
    synsets: dict[object, list[str]] = defaultdict(list)
    for key, value in document.items():  # "sofa": ["couch"], or "couch": "sofa"
        synsets[value if isinstance(value, str) else object()] += [key] * (
            not has_ids
        ) + _to_strings(value)
    return _ParsedTags(list(synsets.values()))


def _parse_json(document: Any, location: str, grouped: bool) -> _ParsedTags:
    if isinstance(document, dict):
        return _parse_mapping(document, location, grouped)
    if document and all(isinstance(item, dict) for item in document):
        return _parse_table(document, location, grouped)
    leaves = [leaf for item in document for leaf in (item if isinstance(item, list) else [item])]
    require(
        not any(isinstance(leaf, list | dict) for leaf in leaves), f"{location} nests too deeply"
    )
    if _is_string_list(document):
        if grouped or tag_lines.is_solr(document):
            return _parse_json_rules(document)
        if len(document) > 1 and all("," in item for item in document):
            raise SynvisError(
                f"{location}: {document[0][:60]!r} may be one tag or a Solr rule. "
                'Wrap the list as {"tags": [...]} or {"synonyms": [...]}'
            )
    return _parse_rows(list(map(_to_strings, document)), grouped)


def _parse_rows(rows: list[list[str]], grouped: bool) -> _ParsedTags:
    counts = None if grouped else tag_lines.parse_tag_counts(rows)
    return _ParsedTags([[tag] for tag, _ in counts], counts) if counts else _ParsedTags(rows)


def _parse_lines(
    lines: list[str], line_format: LineFormat, location: str, grouped: bool
) -> _ParsedTags:
    if line_format == LineFormat.POSTS:
        require(
            not grouped,
            f"{location} has posts, not synsets. Write one synset per line, "
            f"below a first line '# Format: {LineFormat.SYNSETS}'",
        )
        return _ParsedTags(line_formats.parse_posts(lines))
    lines = tag_lines.remove_comments(lines)
    if line_format == LineFormat.SYNSETS:
        return _ParsedTags(tag_lines.split_lines(lines, location))
    tags = [tag for tag in map(tag_lines.unquote_tag, lines) if tag.strip(",;")]
    if line_format == LineFormat.TAGS:
        return _ParsedTags([[tag] for tag in tags])
    require(not grouped, f"{location} has tags and counts, not synsets")
    counts = tag_lines.parse_tag_counts(tag_lines.split_lines(lines, location))
    if not (counts := counts or tag_lines.split_spaced_counts(tags)):
        raise SynvisError(f"{location}: not every line is a tag and its count, such as sofa,120")
    return _ParsedTags([[tag] for tag, _ in counts], counts)


def _has_header(lines: list[str], grouped: bool) -> bool:
    """Detect an unambiguous header in `lines`: "tag" and "label" are also valid tags."""
    if (header := records.find_header(lines, _NAME_COLUMNS)) is None:
        return False
    header_index, separator = header
    names, *sample_rows = (
        records.split_line(line, separator) for line in lines[header_index : header_index + 5]
    )
    count_indices = [index for index, name in enumerate(names) if _COUNT_COLUMN.fullmatch(name)]
    if any(
        tag_lines.parse_count(cell) is not None
        for row in sample_rows
        for index in count_indices
        for cell in row[index : index + 1]
    ):
        return True
    if not tables.match_column(names, _TAG_COLUMNS):
        return bool(tables.match_column(names, _SYNSET_COLUMNS[:2]))
    is_first = not any(line.strip() for line in lines[:header_index])
    return bool(tables.match_column(names, _SYNSET_COLUMNS)) or (is_first and not grouped)


def _decode_text(content: bytes, location: str) -> str:
    """Decode `content` to text, converting a workbook's rows to tab-separated lines."""
    if not unpacking.is_workbook(content):
        return records.decode_utf8(content, location)
    text = io.StringIO()
    for _, rows in unpacking.iter_sheets(content, location):
        csv.writer(text, delimiter="\t").writerows([*row, ""] for row in rows)
    return text.getvalue()


def _load_json_document(text: str, lines: list[str], location: str) -> Any:
    """Parse JSON or JSON Lines. Return None for other text, in which a tag may begin with [."""
    if not re.match(r'\s*(\{|\[\s*["\[\]{])', text):
        return None
    try:
        return json.loads(text)
    except ValueError, RecursionError:
        if not re.fullmatch(r"\[.*\]|\{.*\}", next(filter(None, map(str.strip, lines)))):
            return records.parse_json(text, location)  # raises with the syntax error
    located_lines = (
        (f"{location}, line {line_number}", line)
        for line_number, line in enumerate(lines, 1)
        if line.strip()
    )
    return [records.parse_json(line, line_location) for line_location, line in located_lines]


def _parse_text(content: bytes, location: str, grouped: bool) -> _ParsedTags:
    if records.is_exported_csv(content, ["tag", "synset"]):
        table = records.parse_table(content, location, ["tag"])
        return _parse_table(table.records, location, grouped)._replace(is_verbatim=True)
    lines = re.split(r"\r\n?|\n", text := _decode_text(content, location))
    first_line = next(filter(None, map(str.strip, lines)), "")
    if line_format := line_formats.find_declared_format(first_line):
        body = lines[list(map(str.strip, lines)).index(first_line) + 1 :]
        return _parse_lines(body, line_format, location, grouped)
    if first_line == tag_lines.SOLR_MARKER:
        if tag_lines.SOLR_HIERARCHY_MARKER in lines:
            lines = lines[: lines.index(tag_lines.SOLR_HIERARCHY_MARKER)]
        rules = [line for line in lines if not line.startswith("#")]
        return _ParsedTags(tag_lines.parse_solr_rules(rules), is_verbatim=True, is_solr=True)
    if (document := _load_json_document(text, lines, location)) is not None:
        return _parse_json(document, location, grouped)
    if any(tag_lines.SET_LINE.fullmatch(line.strip()) for line in lines[:40]):
        return _ParsedTags(tag_lines.parse_set_lines(lines, location))
    content_lines = tag_lines.remove_comments(lines)
    if _has_header(content_lines, grouped):
        table = records.parse_table("\n".join(content_lines).encode(), location, _NAME_COLUMNS)
        return _parse_table(table.records, location, grouped)
    if line_formats.has_captions(content_lines):
        return _parse_lines(lines, LineFormat.POSTS, location, grouped)
    if tag_lines.is_solr(content_lines):
        return _ParsedTags(tag_lines.parse_solr_rules(content_lines), is_solr=True)
    if tag_lines.has_solr_escapes(content_lines):
        return _ParsedTags(
            tag_lines.parse_solr_rules(content_lines), is_verbatim=True, is_solr=True
        )
    if not grouped and (
        line_format := line_formats.detect_tag_list_format(content_lines, location)
    ):
        return _parse_lines(content_lines, line_format, location, grouped)
    parsed = _parse_rows(tag_lines.split_lines(content_lines, location), grouped)
    has_comments = len(content_lines) < len(lines)
    if not parsed.counts and tag_lines.has_solr_synonyms(content_lines, has_comments):
        return _ParsedTags(tag_lines.parse_solr_rules(content_lines), is_solr=True)
    if not parsed.counts:
        line_formats.require_no_title(parsed.groups, location)
    if grouped:
        line_formats.require_no_extra_column(parsed.groups, location)
    is_solr = all(", " in line and "\t" not in line for line in content_lines if line.strip())
    return parsed._replace(is_solr=is_solr)


def _drop_total_row(parsed: _ParsedTags) -> _ParsedTags:
    """Drop the last row if it has a name such as "total" and its count is the sum of the others."""
    if len(parsed.counts) > 1:
        *counts, (name, total) = parsed.counts
        is_sum = total == sum(count for _, count in counts) > 0
        if is_sum and _TOTAL.fullmatch(name) and parsed.groups[-1] == [name]:
            return _ParsedTags(parsed.groups[:-1], counts)
    return parsed


def _read_tag_file(path: str, grouped: bool) -> _ParsedTags:
    location = storage.locate_input(path)
    require(storage.exists(location), f"{location} does not exist")
    if storage.is_directory(location) or records.is_parquet(location):
        parts = [file.location for file in tables.list_table_files(location)]
        parts = parts if storage.is_directory(location) else [location]
        rows = (row for part in parts for row in records.read_records(part, _NAME_COLUMNS))
        parsed = _parse_table(rows, location, grouped)
    else:
        parsed = _drop_total_row(_parse_text(records.read_content(location), location, grouped))
    return _normalize_groups(parsed, location)


def _normalize_tag(tag: str) -> str:
    """Normalise `tag` as an image's label is, unless it is a SynSetMine term, which is a key."""
    return tag if "||" in tag else normalize_label(tag)


def _normalize_groups(parsed: _ParsedTags, location: str) -> _ParsedTags:
    groups = parsed.groups
    if not parsed.is_verbatim:
        groups = [
            [tag for cell in group for tag in tag_lines.split_hashtags(_normalize_tag(cell))]
            for group in groups
        ]
        parsed = parsed._replace(counts=[(_normalize_tag(tag), n) for tag, n in parsed.counts])
    groups = [list(filter(None, group)) for group in groups]
    groups = [list(dict.fromkeys(group)) for group in groups if group]
    require(groups, f"{location} holds no tags")
    validate_tag_lengths((tag for group in groups for tag in group), location)
    return parsed._replace(groups=groups)


def parse_solr(content: bytes, location: str) -> list[list[str]] | None:
    """Return the synsets in `content`, or None unless every tag reader detects Solr's format."""
    try:
        parsed = _parse_text(content, location, grouped=False)
        if parsed.is_solr and not parsed.counts:
            return _normalize_groups(parsed, location).groups
    except SynvisError:  # detected as another format, and invalid in that one
        pass
    return None


def validate_tag_lengths(tags: Iterable[str], source: str) -> None:
    """Raise if any of `tags`, read from `source`, is longer than `MAX_TAG_CHARACTERS`."""
    longest = max(tags, key=len)
    require(
        len(longest) <= MAX_TAG_CHARACTERS,
        f"{source} has a tag of over {MAX_TAG_CHARACTERS} characters: {longest[:40]}...",
    )


def read_tag_counts(path: str) -> dict[str, int]:
    """Map each tag in the file `path` to its usage count, or to 0 if the file has none."""
    parsed = _read_tag_file(path, False)
    counts: Counter[str] = Counter()
    for tag, count in parsed.counts:
        counts[tag] += count
    return {tag: counts[tag] for group in parsed.groups for tag in group}


def read_tags(path: str) -> list[str]:
    """Return the distinct tags of the list, table or synset file `path`."""
    return list(read_tag_counts(path))


def read_synsets(path: str) -> list[list[str]]:
    """Read the synsets in the file `path`.

    A tag that occurs in several synsets is dropped, because it would give contradictory labels.
    """
    distinct_synsets: dict[frozenset[str], list[str]] = {}
    for synset in _read_tag_file(path, True).groups:
        distinct_synsets.setdefault(frozenset(map(make_identity_key, synset)), synset)
    synset_counts = Counter(key for keys in distinct_synsets for key in keys)
    synsets = [
        [tag for tag in members if synset_counts[make_identity_key(tag)] == 1]
        for members in distinct_synsets.values()
    ]
    ambiguous_tags = [
        *dict.fromkeys(
            tag
            for members in distinct_synsets.values()
            for tag in members
            if synset_counts[make_identity_key(tag)] > 1
        )
    ]
    require(any(synsets), f"{path}: every tag is in two synsets, such as {ambiguous_tags[:1]}")
    if ambiguous_tags:
        examples = ", ".join(ambiguous_tags[:4])
        logger.warning(
            f"Dropped {len(ambiguous_tags):,} tags that are in several synsets "
            f"of {path}: {examples}"
        )
    return list(filter(None, synsets))


def count_multi_tag_synsets(synsets: Sequence[Sequence[str]]) -> int:
    """Count the `synsets` that have two or more tags."""
    return sum(len(synset) > 1 for synset in synsets)


def validate_synset_count(synsets: Sequence[Sequence[str]], file: str) -> None:
    """Raise unless `synsets`, read from `file`, has `MIN_SYNSETS` synsets of two or more tags."""
    multi_tag_count = count_multi_tag_synsets(synsets)
    require(
        multi_tag_count >= MIN_SYNSETS,
        f"{file} has {multi_tag_count} synsets of two or more tags, "
        f"and training needs {MIN_SYNSETS}. "
        "Separate a synset's tags by tabs or commas, or run induce without a model",
    )
