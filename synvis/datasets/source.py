"""One input with its options, and the diagnostics from listing it."""

import dataclasses
import fnmatch
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from braceexpand import braceexpand

from synvis.datasets.paths.traversal import exclude_generated_files
from synvis.errors import SynvisError, require
from synvis.store import storage

MAX_PATTERN_FILES = 1_000_000
# The options that determine a source's images and labels.
READING_OPTIONS = (
    "uri_column", "label_column", "solution", "hashtags", "label_separator", "label_depth",
    "image_folder", "literal_labels", "format",
)  # fmt: skip
_NAMED_INPUT_PATTERN = re.compile(r"([\w.-]+)=(.+)", re.DOTALL)
_EXTENSION_PATTERN = re.compile(r"(\.(tar|csv|tsv|jsonl?))?\.\w{1,7}$")


class OptionRequiredError(SynvisError):
    """A table describes the images, but an option must select its labels or its image directory."""


@dataclass(frozen=True)
class Source:
    location: str
    uri_column: str | None = None
    label_column: str | None = None
    solution: str | None = None
    hashtags: bool = False
    label_separator: str | None = None
    label_depth: int | None = None
    image_folder: str | None = None
    format: str | None = None
    keep_columns: tuple[str, ...] = ()
    name: str = ""
    literal_labels: tuple[str, ...] = ()


@dataclass(frozen=True)
class ListingContext:
    """The job for which sources are listed."""

    output_directory: str = ""  # excluded from the listing
    cache_directory: str | None = None  # caches the listings of remote archives
    dry_run: bool = False  # if set, nothing is written and Ray is not started


@dataclass
class ListingDiagnostics:
    """Information for the input summary, recorded by the readers."""

    layouts: set[str] = field(default_factory=set)
    options: set[str] = field(default_factory=set)  # the options that had an effect
    fields: set[str] = field(default_factory=set)  # the columns or fields that hold the labels
    columns: set[str] = field(default_factory=set)
    hints: set[str] = field(default_factory=set)
    excluded_counts: Counter[str] = field(default_factory=Counter)
    # The URL column and all column names, by the location of a table that has URLs.
    url_tables: dict[str, tuple[str, list[str]]] = field(default_factory=dict)

    def merge_from(self, other: ListingDiagnostics) -> None:
        for name, value in vars(other).items():
            getattr(self, name).update(value)


def _expand_glob(pattern: str) -> list[str]:
    """Expand a * in the basename of `pattern` to the matching files of that directory."""
    directory, name = storage.get_parent(pattern), storage.get_basename(pattern)
    if "*" not in name:
        return [pattern]
    files = exclude_generated_files(storage.list_files(directory, recursive=False))
    names = fnmatch.filter([storage.get_basename(file.location) for file in files], name)
    return [storage.join(directory, match) for match in sorted(names)] or [pattern]


def expand_pattern(location: str) -> list[str]:
    """Expand braces and * in `location`, as in shard-{000..127}.tar or train-*.parquet."""
    if not set("{*") & set(location) or storage.exists(location):
        return [location]
    locations: list[str] = []
    try:
        for expanded in braceexpand(location, escape=False):
            locations += _expand_glob(expanded)
            require(
                len(locations) <= MAX_PATTERN_FILES,
                f"{location} matches more than the limit of {MAX_PATTERN_FILES:,} files",
            )
    except ValueError:
        raise SynvisError(f"the input {location} does not exist") from None
    return list(dict.fromkeys(locations))


def split_name(argument: str) -> tuple[str | None, str]:
    """Parse `argument` as `name=SRC` or `SRC`. An existing path may contain "="."""
    match = _NAMED_INPUT_PATTERN.fullmatch(argument)
    if match and not storage.exists(storage.locate_input(argument)):
        return match[1], storage.locate_input(match[2])
    return None, storage.locate_input(argument)


def get_default_name(location: str) -> str:
    """Return the basename of `location`, without its extensions if it is a file."""
    name = storage.get_basename(location)
    return name if storage.is_directory(location) else _EXTENSION_PATTERN.sub("", name) or name


def _apply_scoped_options(source: Source, names: set[str | None]) -> Source:
    """Apply options such as `--label-column posts=caption` only to the source of that name."""
    overrides: dict[str, Any] = {}
    for option in ("uri_column", "label_column", "label_separator", "image_folder", "format"):
        name, _, value = (getattr(source, option) or "").partition("=")
        if value and name in names:
            overrides[option] = value if name == source.name else None
    image_directory = overrides.get("image_folder", source.image_folder)
    overrides["image_folder"] = image_directory and storage.locate_input(image_directory)
    return dataclasses.replace(source, **overrides)


def parse_sources(
    arguments: list[str], options: Source, previous_sources: Sequence[Source] = ()
) -> list[Source]:
    """Return `previous_sources`, and a Source with `options` for each --input in `arguments`.

    Names are unique. An argument replaces a previous source at its location, and inherits its name.
    """
    previous = {storage.resolve_links(source.location): source for source in previous_sources}
    named_locations: list[tuple[str | None, str]] = []
    for name, location in map(split_name, arguments):
        replaced = previous.get(storage.resolve_links(location))
        named_locations.append((name or (replaced.name if replaced else None), location))
    new_locations = {storage.resolve_links(location) for _, location in named_locations}
    kept_names = {source.name for path, source in previous.items() if path not in new_locations}
    for index, (name, location) in enumerate(named_locations):
        require(
            all(location != other for _, other in named_locations[:index]),
            f"--input has {location} twice",
        )
        require(
            not name or name not in {*kept_names, *dict(named_locations[:index])},
            f"two inputs are named {name}",
        )
    used_names = {name for name, _ in named_locations} | kept_names
    sources = []
    for name, location in named_locations:
        if name is None:
            name, directory = get_default_name(location), storage.get_parent(location)
            while name in used_names:
                name, directory = (
                    f"{storage.get_basename(directory)}/{name}",
                    storage.get_parent(directory),
                )
            used_names.add(name)
        sources.append(dataclasses.replace(options, location=location, name=name))
    sources = [_apply_scoped_options(source, used_names) for source in sources]
    merged = list(previous.values())
    for source in sources:
        if replaced := previous.pop(storage.resolve_links(source.location), None):
            merged[merged.index(replaced)] = source
        else:
            merged.append(source)
    return merged
