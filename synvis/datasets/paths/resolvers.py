"""Path resolvers that search storage, or the images that are already listed."""

import functools
import itertools
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from synvis.datasets import rows
from synvis.datasets.containers import archives
from synvis.datasets.containers.members import find_members
from synvis.datasets.paths.path_resolution import FileIndex, PathResolver, get_search_root
from synvis.datasets.paths.traversal import is_skipped
from synvis.datasets.rows import Row
from synvis.datasets.source import ListingContext, Source
from synvis.store import storage

_MIN_ROWS_FOR_LISTING = 16
_MAX_SEARCH_DEPTH = 4
_HTTP_PREFIXES = ("http://", "https://")


def _build_index(files: Iterable[storage.File]) -> FileIndex[storage.File]:
    existing = [file for file in files if file.version]
    return FileIndex(existing, [file.location for file in existing])


def _stat_file(location: str) -> Row | None:
    try:
        file = storage.find_file(location)
    except OSError as error:
        return Row(location, None, "", error=rows.format_read_error(location, error))
    return rows.create_file_row(file) if file else None


class StorageResolver(PathResolver[storage.File]):
    """Looks up the paths in `manifest` on a disk or in a bucket."""

    def __init__(self, manifest: str, source: Source, job: ListingContext) -> None:
        directory = source.image_folder or storage.get_parent(manifest)
        super().__init__(manifest, directory, source.image_folder or get_search_root(directory))
        self._job = job
        self._files_by_directory: dict[str, dict[str, storage.File]] = {}
        self._root_index: FileIndex[storage.File] | None = None

    def _list_directories(self, directories: Iterable[str]) -> None:
        def list_directory(directory: str) -> dict[str, storage.File]:
            try:
                return {
                    file.location: file for file in storage.list_files(directory, recursive=False)
                }
            except PermissionError:
                return {}

        unlisted = [
            directory for directory in directories if directory not in self._files_by_directory
        ]
        self._files_by_directory.update(
            zip(unlisted, storage.map_in_threads(list_directory, unlisted), strict=True)
        )

    def _stat_files(self, locations: set[str]) -> dict[str, Row]:
        """Return rows for existing `locations`. List a remote directory to save requests."""
        row_by_location, remote_by_parent = {}, defaultdict(list)
        for location in locations:
            if not storage.is_remote(location) or storage.describe_key_problem(location):
                row_by_location[location] = _stat_file(location)
            elif location.lower().startswith(_HTTP_PREFIXES):
                error = "unreadable: download web addresses first"
                row_by_location[location] = Row(location, None, "", error=error)
            else:
                remote_by_parent[storage.get_parent(location)].append(location)
        self._list_directories(
            parent
            for parent, children in remote_by_parent.items()
            if len(children) >= _MIN_ROWS_FOR_LISTING
        )
        for directory in remote_by_parent.keys() & self._files_by_directory.keys():
            files = filter(
                None, map(self._files_by_directory[directory].get, remote_by_parent.pop(directory))
            )
            row_by_location.update((file.location, rows.create_file_row(file)) for file in files)
        remaining = list(itertools.chain(*remote_by_parent.values()))
        row_by_location.update(
            zip(remaining, storage.map_in_threads(_stat_file, remaining), strict=True)
        )
        existing = {location: row for location, row in row_by_location.items() if row}
        return existing | find_members(locations - existing.keys(), job=self._job)

    def _find_exact(
        self, paths: list[str], locations: list[str]
    ) -> list[storage.File | Row | None]:
        existing = self._stat_files(set(locations) - {""})
        self._has_exact_match |= any(not row.error for row in existing.values())
        files: list[storage.File | Row | None] = list(map(existing.get, locations))
        for form in ("NFD", "NFC"):  # macOS writes é as two characters
            variants = {
                index: storage.resolve_location(unicodedata.normalize(form, path), self._directory)
                for index, path in enumerate(paths)
                if files[index] is None and not path.isascii()
            }
            existing = self._stat_files(set(variants.values())) if variants else {}
            for index, location in variants.items():
                files[index] = existing.get(location)
        return files

    def _is_directory_skipped(self, directory: str, is_file: Callable[[str], bool]) -> bool:
        return (
            directory.count("/") - self._root.count("/") > _MAX_SEARCH_DEPTH
            or not (storage.is_remote(directory) or os.access(directory, os.R_OK | os.X_OK))
            or is_skipped(directory, is_file, self._job.output_directory)
        )

    def _get_index(self, first_path: str, locations: list[str]) -> FileIndex[storage.File]:
        """Index the root if the table may omit directories, or else the parents of `locations`."""
        if not self._has_exact_match and not re.match(r"/|\.\./|\w+://", first_path):
            if not self._root_index and storage.is_directory(self._root):
                self._root_index = _build_index(
                    storage.walk(self._root, self._is_directory_skipped)
                )
            if self._root_index:
                return self._root_index
        self._list_directories(directories := set(map(storage.get_parent, locations)))
        return _build_index(
            file for name in directories for file in self._files_by_directory[name].values()
        )

    def resolve_rows(
        self, paths: Sequence[str | None], row_splits: Sequence[str | None]
    ) -> list[Row]:
        files = self._find_files(paths, row_splits)
        return [file if isinstance(file, Row) else rows.create_file_row(file) for file in files]

    def resolve_paths(
        self, paths: Sequence[str | None], row_splits: Sequence[str | None]
    ) -> pa.Table:
        return rows.to_table(self.resolve_rows(paths, row_splits))


def _flatten_archive_uris(uris: pa.ChunkedArray) -> list[str]:
    """Return the locations that `uris` would have if each archive were a directory."""
    if pc.any(pc.match_substring(uris, "#")).as_py():
        uris = pc.replace_substring_regex(uris, f"(?i){archives.SUFFIX_PATTERN}#", "/")
    return list(uris.to_pylist())


class ListingIndex(FileIndex[int]):
    """The row indices of `images`, which are below `root`. `images` should have one chunk."""

    def __init__(self, images: pa.Table, root: str) -> None:
        super().__init__(range(len(images)), _flatten_archive_uris(images["uri"]))
        self.images, self.root = images, root

    def close(self) -> None:
        """Free the index now. A resolver's caches form a cycle, which would keep it alive."""
        vars(self).clear()

    @functools.cached_property
    def by_location(self) -> dict[str, int]:
        return {location: index for index, location in enumerate(self.locations)}


class ListingResolver(PathResolver[int]):
    """Looks up the paths in `table` among listed images, without IO."""

    def __init__(self, table: str, listing: ListingIndex) -> None:
        directory = storage.get_parent(_flatten_archive_uris(pa.chunked_array([[table]]))[0])
        super().__init__(table, directory, max(get_search_root(directory), listing.root, key=len))
        self._listing = listing

    def _find_exact(self, paths: list[str], locations: list[str]) -> list[int | Row | None]:
        files: list[int | Row | None] = list(map(self._listing.by_location.get, locations))
        self._has_exact_match |= any(file is not None for file in files)
        return files

    def _get_index(self, first_path: str, locations: list[str]) -> FileIndex[int]:
        return self._listing

    def resolve_paths(
        self, paths: Sequence[str | None], row_splits: Sequence[str | None]
    ) -> pa.Table:
        files = self._find_files(paths, row_splits)
        indices = pa.array([file for file in files if isinstance(file, int)], pa.int64())
        if len(indices) == len(files):
            return self._listing.images.take(indices)
        failed = rows.to_table(file for file in files if isinstance(file, Row))
        order = np.argsort([isinstance(file, Row) for file in files], kind="stable")
        return rows.concat_tables([self._listing.images.take(indices), failed]).take(
            np.argsort(order)
        )
