"""Resolves a table's paths, which may omit the extension or directory or differ in accents."""

import functools
import re
import sys
import unicodedata
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa

from synvis.datasets import rows
from synvis.datasets.paths import splits
from synvis.datasets.rows import Row
from synvis.datasets.source import ListingDiagnostics, OptionRequiredError
from synvis.store import storage

# A table in such a directory describes the images in sibling directories.
_ANNOTATION_DIRECTORY = re.compile(
    r"annot.*|labels?|meta|metadata|csvs?|splits?|lists?|manifests?|data|imagesets", re.IGNORECASE
)
_MASK_DIRECTORY = re.compile(
    r"(^|[/_-])(masks?|annotations|segmentations?|panoptic)([/_-]|$)", re.IGNORECASE
)
_ZIP_MEMBER = re.compile(r"zip://(.*)::(.*)")  # as Hugging Face and fsspec name a member
_NO_PATH = Row("", None, "", error="missing: the row has no path")


class DirectoryMatch(NamedTuple):
    """How well a file's directory matches a table. Fields are compared in order."""

    as_written: bool
    not_mask_directory: bool = True
    no_other_split: bool = True
    same_split: bool = False
    in_table_name: bool = False


_EXACT_MATCH = DirectoryMatch(True)


def get_search_root(directory: str) -> str:
    """Return the root below which to search for the images of a table in `directory`."""
    if _ANNOTATION_DIRECTORY.fullmatch(storage.get_basename(directory)) and directory.strip(
        "/"
    ).count("/") > 2 * storage.is_remote(directory):
        parent = storage.get_parent(directory)
        return (
            storage.get_parent(parent)
            if storage.get_basename(parent).lower().startswith("annot")
            else parent
        )
    return directory


def _split_path(path: str) -> tuple[str, str, str]:
    """Return the directory with its final slash, the stem and the image extension, in NFC."""
    path = path if path.isascii() else unicodedata.normalize("NFC", path)
    start, dot = path.rfind("/") + 1, path.rfind(".")
    if (suffix := path[dot:].lower()) in rows.IMAGE_SUFFIXES:
        return path[:start], path[start:dot], suffix
    return path[:start], path[start:], ""


def _normalize_path(path: str) -> str:
    match = _ZIP_MEMBER.fullmatch(path) if path.startswith("zip:") else None
    return (f"{match[2]}#{match[1]}" if match else path).replace("\\", "/")


class FileIndex[File]:
    """`files` by name without extension. `locations` has the location of each."""

    def __init__(self, files: Sequence[File], locations: Sequence[str]) -> None:
        self.files, self.locations = files, locations

    @functools.cached_property
    def _by_stem(self) -> dict[str, list[tuple[int, str, str]]]:
        """Each file's index, directory (with a final slash) and image extension."""
        entries = defaultdict(list)
        for index, location in enumerate(self.locations):
            directory, stem, suffix = _split_path(location)
            entries[stem].append((index, sys.intern(directory), sys.intern(suffix)))
        return entries

    @functools.cached_property
    def parallel_directories(self) -> set[str]:
        """The directories in which most files share their stem with another file, as masks do."""
        balance = Counter[str]()
        for entries in self._by_stem.values():
            for _, directory, _ in entries:
                balance[directory] += 1 if entries[1:] else -1
        return {directory for directory, count in balance.items() if count >= 0}

    def find_by_stem(self, stem: str) -> Sequence[tuple[int, str, str]]:
        """Return the index, directory and image extension of each file that has `stem`."""
        return self._by_stem.get(stem, ())


class PathResolver[File](ABC):
    """Resolves the paths in `table`: relative to `directory`, or else by a search below `root`.

    All files must be in directories that match equally well. Otherwise a file that is missing from
    train/ would resolve to the file of the same name in test/.
    """

    def __init__(self, table: str, directory: str, root: str) -> None:
        self._table, self._directory, self._root = table, directory, root
        self._root_prefix = "".join(_split_path(root)[:2]).rstrip("/") + "/"
        self._table_name = storage.get_basename(table).lower()
        self._best_by_split: dict[str | None, DirectoryMatch] = {}
        self._match_directory = functools.lru_cache(1 << 15)(self._compute_match)
        self._locate_directory = functools.lru_cache(1 << 15)(self._resolve_directory)
        self._has_exact_match = False  # set by `_find_exact`
        self._inferred_example: str | None = None  # a file whose directory the table omits

    @abstractmethod
    def resolve_paths(
        self, paths: Sequence[str | None], row_splits: Sequence[str | None]
    ) -> pa.Table:
        """Return one row for each of `paths`, whose splits are `row_splits`."""

    @abstractmethod
    def _find_exact(self, paths: list[str], locations: list[str]) -> list[File | Row | None]:
        """Return the file at each location, or None."""

    @abstractmethod
    def _get_index(self, first_path: str, locations: list[str]) -> FileIndex[File]:
        """Return the files to search for `locations`, which do not exist as written."""

    def has_matches(self, paths: Sequence[str]) -> bool:
        """Return whether any of `paths` resolves. Later resolutions are not affected."""
        state = dict(self._best_by_split), self._has_exact_match, self._inferred_example
        try:
            return bool(self.resolve_paths(paths, [None] * len(paths))["error"].null_count)
        finally:
            self._best_by_split, self._has_exact_match, self._inferred_example = state

    def report_search(self, diagnostics: ListingDiagnostics) -> None:
        if example := self._inferred_example:
            name = storage.get_basename(self._table)
            diagnostics.hints.add(f"{name} is taken to name files such as {example}")

    def _resolve_directory(self, directory: str) -> str:
        """Return the location of `directory`. Both end with a slash, unless they are empty."""
        return storage.resolve_location(f"{directory}_", self._directory)[:-1]

    def _resolve_location(self, path: str) -> str:
        start = path.rfind("/") + 1
        if path[start : start + 1] in "." or path.startswith("file://"):
            return path and storage.resolve_location(path, self._directory)
        return self._locate_directory(path[:start]) + path[start:]

    def _compute_match(
        self, path_directory: str, file_directory: str, split: str | None
    ) -> DirectoryMatch | None:
        """Return how well a file in `file_directory` matches a path in `path_directory`."""
        if file_directory == _split_path(self._locate_directory(path_directory))[0]:
            return _EXACT_MATCH
        suffix = "/" + path_directory.removeprefix("./")
        if not (file_directory.endswith(suffix) and file_directory.startswith(self._root_prefix)):
            return None
        parts = file_directory[len(self._root_prefix) : -len(suffix)].lower().split("/")
        expected_split = splits.normalize_split(split or self._table_name)
        path_splits = set(filter(None, map(splits.normalize_split, parts)))
        return DirectoryMatch(
            False,
            not _MASK_DIRECTORY.search("/".join(parts)),
            expected_split is None or path_splits <= {expected_split},
            expected_split in path_splits,
            any(splits.find_split(part) and part in self._table_name for part in parts),
        )

    def _find_candidates(
        self, path: str, split: str | None, file_index: FileIndex[File]
    ) -> tuple[DirectoryMatch | None, list[int]]:
        """Return the best match of a file for `path`, and the indices of the files that have it."""
        if path.startswith("file://"):
            path = self._resolve_location(path)
        path_directory, stem, path_suffix = _split_path(path)
        best, indices = None, []
        for index, directory, suffix in file_index.find_by_stem(stem):
            match = self._match_directory(path_directory, directory, split)
            if not match or (path_suffix and path_suffix != suffix):
                continue
            if not match.not_mask_directory:  # a class such as with_mask has its own stems
                is_class = directory not in file_index.parallel_directories
                match = match._replace(not_mask_directory=is_class)
            if best is None or match > best:
                best, indices = match, [index]
            elif match == best:
                indices.append(index)
        if best and best > self._best_by_split.get(split, ()):
            self._best_by_split[split] = best
        return best, indices

    def _find_files(
        self, table_paths: Sequence[str | None], row_splits: Sequence[str | None]
    ) -> list[File | Row]:
        """Return each path's file, or a row with its error."""
        paths = [_normalize_path(path) if path else "" for path in table_paths]
        locations = list(map(self._resolve_location, paths))
        files = self._find_exact(paths, locations)
        if unresolved := [
            row_index for row_index, file in enumerate(files) if file is None and paths[row_index]
        ]:
            file_index = self._get_index(
                paths[unresolved[0]], [locations[row_index] for row_index in unresolved]
            )
            candidates = [
                self._find_candidates(paths[row_index], row_splits[row_index], file_index)
                for row_index in unresolved
            ]
            ambiguities = []
            for row_index, (match, indices) in zip(unresolved, candidates, strict=True):
                best = (
                    _EXACT_MATCH
                    if self._has_exact_match
                    else self._best_by_split.get(row_splits[row_index])
                )
                if not match or match != best:
                    files[row_index] = Row(
                        locations[row_index], None, "", error=rows.MISSING_FILE_ERROR
                    )
                elif len(indices) > 1:
                    examples = " or ".join(file_index.locations[index] for index in indices[:2])
                    ambiguities.append(f"ambiguous: {examples}")
                    files[row_index] = Row(locations[row_index], None, "", error=ambiguities[-1])
                else:
                    files[row_index] = file_index.files[indices[0]]
                    if not match.as_written and not self._inferred_example:
                        self._inferred_example = file_index.locations[indices[0]]
            if 2 * len(ambiguities) > len(unresolved) and not self._has_exact_match:
                raise OptionRequiredError(
                    f"the paths in {self._table} are {ambiguities[0]}. "
                    "Give the table as --input, and its image directory as --image-folder"
                )
        return [_NO_PATH if file is None else file for file in files]
