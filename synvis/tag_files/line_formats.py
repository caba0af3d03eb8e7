"""Select the line format of a headerless tag file, from its `# Format:` comment or its content."""

import enum
import itertools
import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from synvis.errors import SynvisError
from synvis.tag_files import tag_lines
from synvis.text.hashtags import find_hashtags

logger = logging.getLogger(__name__)

_FORMAT_COMMENT = re.compile(r"#\s*format:\s*([a-z ]+?)[\s,;]*", re.IGNORECASE)
_HASHTAG_AFTER_TEXT = re.compile(r"[^\s,;|][^\S\t]+[#\uff03][^\W\d]")
_CERTAIN_DELIMITER = re.compile(r"\t|^sep=|^#.*[,;|] *#")
_EXPORT_DETAIL = re.compile(r".*:|.*: .*|.*\b\d{1,4}[-./]\d\d?[-./]\d{2,4}\b.*")
_YEARS = range(1800, 2100)


class LineFormat(enum.StrEnum):
    TAGS = "tags"
    TAG_COUNTS = "tag counts"
    SYNSETS = "synsets"
    POSTS = "posts"


@dataclass(frozen=True)
class DetectionConfig:
    """Checked on class names and on Open Food Facts' and Stack Overflow's tags and synsets."""

    # Fractions of the lines that contain the separator.
    max_tag_list_fraction: float = 0.02
    max_ambiguous_fraction: float = 0.25
    # The fraction of the lines of posts in which a hashtag follows other text.
    min_post_fraction: float = 0.25
    min_post_word_count: int = 6  # the mean over lines
    # Of word pairs that recur in random order, at least half occur in both orders.
    min_reversed_pair_fraction: float = 0.4
    min_reversed_pair_count: int = 3
    max_title_line_count: int = 8
    min_column_cell_count: int = 4  # fewer rows are no evidence of a column


CONFIG = DetectionConfig()


def find_declared_format(first_line: str) -> LineFormat | None:
    """Return the format that `first_line` names, as `# Format: tags` does."""
    match = _FORMAT_COMMENT.fullmatch(first_line)
    return LineFormat(match[1].lower()) if match and match[1].lower() in LineFormat else None


def _create_ambiguity_error(
    location: str, line: str, alternative: str, line_format: LineFormat
) -> SynvisError:
    return SynvisError(
        f"{location}: {line[:60]!r} may be one tag or {alternative}. Add a first line "
        f"'# Format: {LineFormat.TAGS}' for one tag per line, or '# Format: {line_format}'"
    )


def _create_synset_error(location: str, problem: str, remedy: str) -> SynvisError:
    return SynvisError(
        f"{location}: {problem}. {remedy}, or add a first line '# Format: {LineFormat.SYNSETS}' "
        "to read every cell as a tag"
    )


def require_no_title(rows: list[list[str]], location: str) -> None:
    """Raise if the synset `rows` start with a title or export details, above an empty row."""
    rows = list(itertools.dropwhile(lambda row: not row, rows))
    if [] not in rows[: CONFIG.max_title_line_count + 1]:
        return
    preamble, body = rows[: rows.index([])], list(filter(None, rows[rows.index([]) :]))
    is_title = all(len(row) == 1 for row in preamble) or any(
        _EXPORT_DETAIL.fullmatch(cell) for row in preamble for cell in row
    )
    if is_title and 2 * sum(len(row) > 1 for row in body) > len(body):
        problem = f"{preamble[0][0][:60]!r}, above an empty line, may be a title or a tag"
        raise _create_synset_error(location, problem, "Delete the lines above the synsets")


def require_no_extra_column(rows: list[list[str]], location: str) -> None:
    """Raise if the first or last cells of the synset `rows` are numbers, or mostly repeat."""
    unique_rows = list({frozenset(row): row for row in rows if len(row) > 1}.values())
    if len(unique_rows) < CONFIG.min_column_cell_count:
        return
    for index, position in ((0, "first"), (-1, "last")):
        counts = Counter(row[index] for row in unique_rows)
        is_numeric = all(tag_lines.parse_count(row[index]) is not None for row in unique_rows[1:])
        if is_numeric or 2 * len(counts) <= len(unique_rows):
            example = counts.most_common(1)[0][0][:60]
            problem = f"the {position} cell of each line, such as {example!r}, may not be a tag"
            remedy = "Delete that column, add a header with tag and synset columns"
            raise _create_synset_error(location, problem, remedy)


def has_captions(lines: Sequence[str]) -> bool:
    """Whether `lines` are posts in which hashtags are mixed with other text."""
    lines = list(filter(str.strip, lines))
    posts = list(filter(_HASHTAG_AFTER_TEXT.search, lines))
    cells = (cell.strip() for line in posts for cell in re.split(r"[\t,;|]", line))
    return len(posts) > CONFIG.min_post_fraction * len(lines) and any(
        len(cell.split()) > 1 and tag_lines.split_hashtags(cell) == [cell] for cell in cells
    )


def parse_posts(lines: Sequence[str]) -> list[list[str]]:
    """Return the hashtags of each of `lines`, or its words if no line has a hashtag."""
    posts = [[f"#{tag}" for tag in find_hashtags(line)] for line in lines]
    if any(posts):
        return posts
    return [re.findall(r"[^\s,;|]+", line) for line in lines if not line.startswith("#")]


def _has_separate_words(lines: Sequence[str]) -> bool:
    """Whether the words of `lines` are too many, or too variable in order, to be phrases."""
    sample = [line.split()[:30] for line in lines[: tag_lines.DETECTION_LINE_COUNT]]
    if sum(map(len, sample)) >= CONFIG.min_post_word_count * len(sample):
        return True
    pair_counts = Counter(
        pair for words in sample for pair in itertools.combinations(dict.fromkeys(words), 2)
    )
    reversed_count = sum(pair[::-1] in pair_counts for pair in pair_counts) // 2
    ordered_count = sum(
        count > 1 and pair[::-1] not in pair_counts for pair, count in pair_counts.items()
    )
    return reversed_count >= max(
        CONFIG.min_reversed_pair_count,
        CONFIG.min_reversed_pair_fraction * (reversed_count + ordered_count),
    )


def _detect_number_format(lines: Sequence[str], location: str) -> LineFormat | None:
    """Distinguish `120 sofa` from `Acme Sedan 2012`. Return None if a line has no number."""
    pairs = tag_lines.split_spaced_counts(lines)
    if not pairs or len(pairs) < 3:
        return None
    numbers = [number for _, number in pairs]
    year_count = sum(number in _YEARS for number in numbers)
    has_repeated_tags = 10 * len(dict(pairs)) <= 9 * len(pairs)  # iphone 11, iphone 12
    if year_count == len(pairs) or has_repeated_tags:
        return LineFormat.TAGS
    is_ranked = numbers == sorted(numbers, reverse=True) and numbers[0] > numbers[-1]
    # `uniq -c` writes the count first. A colon or padding also marks a separate field.
    has_count_field = all(re.search(r"^\d+\s|(:|\s)\s\d+$", line) for line in lines)
    if (is_ranked or has_count_field) and 2 * year_count <= len(pairs):
        return LineFormat.TAG_COUNTS
    raise _create_ambiguity_error(location, lines[0], "a tag and its count", LineFormat.TAG_COUNTS)


def detect_tag_list_format(lines: list[str], location: str) -> LineFormat | None:
    """Return the format of undelimited `lines`, or None if they are delimited.

    Raises SynvisError, naming `location`, if two formats are plausible.
    """
    separator = tag_lines.detect_separator(lines)
    lines = [line for line in lines if line.strip().strip(separator)]
    lines = list(map(str.strip, lines))
    if not lines or any(map(_CERTAIN_DELIMITER.search, lines)):
        return None
    split_lines = [
        line for line in lines if separator in line and tag_lines.unquote_tag(line) == line
    ]
    if len(split_lines) > CONFIG.max_tag_list_fraction * len(lines):
        # In a phrase, punctuation precedes a space or groups digits.
        delimiter = re.compile(rf"{re.escape(separator)}(?![\s\d])")
        is_rare = len(split_lines) <= CONFIG.max_ambiguous_fraction * len(lines)
        if is_rare and not any(map(delimiter.search, split_lines)):
            raise _create_ambiguity_error(location, split_lines[0], "several", LineFormat.SYNSETS)
        return None
    tags = list(map(tag_lines.unquote_tag, lines))
    if number_format := _detect_number_format(tags, location):
        return number_format
    phrases = [tag for tag in tags if tag_lines.split_hashtags(tag) == [tag]]
    if len(phrases) > 1 and _has_separate_words(phrases):
        example = max(phrases[:100], key=len)
        raise _create_ambiguity_error(location, example, "a post's tags", LineFormat.POSTS)
    if split_lines:
        logger.warning(
            f"{location}: only {len(split_lines):,} of {len(lines):,} lines contain {separator!r}, "
            f"so each is one tag, such as {split_lines[0][:60]!r}. To split them, add a first line "
            f"'# Format: {LineFormat.SYNSETS}'"
        )
    return LineFormat.TAGS
