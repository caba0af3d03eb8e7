"""The files that `run` writes for in-memory inputs, in `_inputs/` of the output directory."""

import contextlib
import hashlib
import posixpath
from collections.abc import Iterable, Iterator

from synvis.store import locks, storage
from synvis.store.manifest import ArtifactManifest, list_file_sizes

INPUT_DIRECTORY = "_inputs"
IMAGE_DIRECTORY = "images"


def compute_content_name(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:24]


class InputStore:
    """Writes files below `directory`, and replaces or deletes only those that it recorded."""

    def __init__(self, directory: str) -> None:
        self.directory = directory
        # With an export's record, a listing of a parent directory skips this one.
        self._manifest = ArtifactManifest.read_export_directory(directory)
        self._owned_sizes = self._manifest.list_owned_files()
        self._image_paths = set(list_file_sizes(directory, [IMAGE_DIRECTORY]))
        self._used_names: set[str] = set()
        self._replaced_contents: dict[str, bytes | None] = {}
        self.write_record()

    def write_record(self) -> None:
        self._manifest.write_record(files=self._owned_sizes, pending_files={})

    def _read_file(self, path: str) -> bytes | None:
        location = storage.join(self.directory, path)
        return storage.read_bytes(location) if storage.exists(location) else None

    def retain_files(self, paths: Iterable[str]) -> None:
        """Exempt the files with the basenames of `paths` from `delete_unused_files`."""
        self._used_names.update(map(posixpath.basename, paths))

    def write_images(self, content_by_path: dict[str, bytes]) -> None:
        """Write the files that are missing. Each path must contain its content's digest."""

        def write_image(path: str) -> None:
            if path not in self._image_paths:
                storage.write_bytes(storage.join(self.directory, path), content_by_path[path])
            elif self._read_file(path) != content_by_path[path]:  # else a killed call wrote it
                self._manifest.require_no_foreign_files([path])
            self._owned_sizes[path] = len(content_by_path[path])

        storage.map_in_threads(write_image, content_by_path.keys() - self._owned_sizes.keys())
        self.retain_files(content_by_path)

    def _replace_file(self, path: str, content: bytes) -> None:
        self._manifest.write_record(files=self._owned_sizes, pending_files={path: len(content)})
        storage.write_bytes(storage.join(self.directory, path), content)
        self._owned_sizes[path] = len(content)
        self.write_record()

    def write_input(self, name: str, content: bytes, is_appended: bool) -> str:
        """Write the file `name` unless it has `content`, and return its location.

        A constant location lets a changed input update the results without `overwrite`. An appended
        input has the digest of `content` in its name, so that it replaces no other.
        """
        stem, suffix = posixpath.splitext(name)
        path = f"{stem}-{compute_content_name(content)[:12]}{suffix}" if is_appended else name
        if (previous_content := self._read_file(path)) != content:
            if previous_content is not None and path not in self._owned_sizes:
                self._manifest.require_no_foreign_files([path])
            self._replaced_contents[path] = previous_content
            self._replace_file(path, content)
        self.retain_files([path])
        return storage.join(self.directory, path)

    def _delete_files(self, paths: list[str]) -> None:
        storage.map_in_threads(storage.remove, (storage.join(self.directory, p) for p in paths))
        for path in paths:
            del self._owned_sizes[path]

    def restore_inputs(self) -> None:
        """Undo every `write_input`, so that a later append reads the inputs of the results."""
        for path, content in self._replaced_contents.items():
            if content is None:
                self._delete_files([path])
            else:
                self._replace_file(path, content)

    def delete_unused_files(self) -> None:
        """Delete the owned files that were neither written nor retained through this instance."""
        self._delete_files(
            [path for path in self._owned_sizes if posixpath.basename(path) not in self._used_names]
        )


@contextlib.contextmanager
def open_input_store(output_directory: str) -> Iterator[InputStore]:
    """Lock and yield the store of `output_directory`, and record its files on exit."""
    directory = storage.join(output_directory, INPUT_DIRECTORY)
    with locks.hold_exclusive_lock(directory) as require_lock_held:
        store = InputStore(directory)
        try:
            yield store
        finally:
            require_lock_held()
            store.write_record()
