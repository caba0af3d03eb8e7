"""Files at a location: an absolute local path, or an s3:// or gs:// URI.

Locations are plain text, never percent-encoded, so file names need no escaping.
"""

import contextlib
import functools
import io
import json
import os
import posixpath
import re
import shutil
import stat
import tempfile
import uuid
import zipfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
from pyarrow import fs

from synvis.errors import SynvisError
from synvis.store import gcs, objects, s3

_URI = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://([^/]*)(.*)", re.DOTALL)
_RAY_WORKING_DIR_PATH = "/runtime_resources/working_dir_files/"
_PARTIAL_SUFFIX = ".partial"
SkipDirectory = Callable[[str, Callable[[str], bool]], bool]


class File(NamedTuple):
    location: str
    size: int
    version: str  # changes whenever the content may have changed


def is_remote(location: str) -> bool:
    return not location.startswith("/")


def is_bucket(text: str) -> bool:
    return text.lower().startswith(("s3://", "gs://", "gcs://"))


def join(directory: str, *names: str) -> str:
    return "/".join([directory.rstrip("/"), *names])


def get_parent(location: str) -> str:
    return location.rpartition("/")[0] or "/"


def get_basename(location: str) -> str:
    return location.rpartition("/")[2]


def resolve_location(reference: str, directory: str) -> str:
    """Resolve `reference`, a path or URI, against `directory`."""
    if reference.startswith("file://"):
        reference = unquote(reference.removeprefix("file://"))
    if _URI.match(reference):
        return reference
    if reference.startswith("/"):
        return posixpath.normpath(reference)
    if uri := _URI.match(directory):
        return f"{uri[1]}://{uri[2]}{posixpath.normpath(f'{uri[3]}/{reference}')}"
    return posixpath.normpath(join(directory, reference))


def resolve_links(location: str) -> str:
    """Return `location` without symbolic links. It need not exist."""
    return location if is_remote(location) else os.path.realpath(location)


def is_within(location: str, directory: str) -> bool:
    """Whether `location` is `directory` or lies below it, after resolving links."""
    return join(resolve_links(location), "").startswith(join(resolve_links(directory), ""))


def get_relative_path(location: str, directory: str) -> str | None:
    """Return `location` relative to `directory`, or None if they are on different storage."""
    (root, path), (other_root, base) = (
        (uri[1] + uri[2], uri[3] or "/") if (uri := _URI.match(text)) else ("", text)
        for text in (location, directory)
    )
    is_comparable = root == other_root and path.startswith("/") and base.startswith("/")
    return posixpath.relpath(path, base) if is_comparable else None


def locate_output(argument: str) -> str:
    """Resolve an output argument. Ray deletes a --working-dir copy, so never write there."""
    directory = os.getcwd()
    if _RAY_WORKING_DIR_PATH in directory:
        directory = str(Path.home() / "synvis-jobs")
    return resolve_location(os.path.expanduser(argument), directory).rstrip("/") or "/"


def locate_input(argument: str) -> str:
    """Resolve an input `argument` against the working directory, or else as an output."""
    input_location = resolve_location(os.path.expanduser(argument), os.getcwd()).rstrip("/") or "/"
    output_location = locate_output(argument)
    return (
        output_location
        if output_location != input_location
        and not exists(input_location)
        and exists(output_location)
        else input_location
    )


@functools.cache
def _get_bucket_filesystem(scheme: str, bucket: str) -> fs.FileSystem:
    if scheme in ("gs", "gcs"):
        return gcs.create_client()
    if scheme != "s3":
        raise SynvisError(f"{scheme}:// is not supported; use a local path, s3:// or gs://")
    return s3.RetryingS3FileSystem(bucket)


def describe_key_problem(location: str) -> str | None:
    """Return why `location` is not addressable; None if it is, or if it is not in a bucket."""
    if not is_bucket(location):
        return None
    scheme, _, path = location.partition("://")
    return objects.describe_key_problem(scheme.lower(), path)


def _require_supported_key(location: str) -> None:
    if problem := describe_key_problem(location):
        raise objects.UnsupportedKeyError(f"{location} {problem}, which is not supported")


def resolve_filesystem(location: str) -> tuple[fs.FileSystem, str]:
    """Return the Arrow file system of `location`, and its path in that file system."""
    _require_supported_key(location)
    if uri := _URI.match(location):
        return _get_bucket_filesystem(uri[1].lower(), uri[2]), uri[2] + uri[3]
    return fs.LocalFileSystem(), location


def _is_gcs(file_system: fs.FileSystem) -> bool:
    return bool(file_system.type_name == "gcs")


def prepare_directory(directory: str) -> tuple[fs.FileSystem, str]:
    """Like `resolve_filesystem`, for a library that creates subdirectories in `directory`."""
    file_system, path = resolve_filesystem(directory)
    if _is_gcs(file_system):
        gcs.create_directory_markers(file_system, path)
    return file_system, path


def _get_file_info(location: str) -> fs.FileInfo:
    if describe_key_problem(location):
        return fs.FileInfo(location, fs.FileType.NotFound)
    file_system, path = resolve_filesystem(location)
    return (
        gcs.get_file_info(file_system, path)
        if _is_gcs(file_system)
        else file_system.get_file_info(path)
    )


def exists(location: str) -> bool:
    return bool(_get_file_info(location).type != fs.FileType.NotFound)


def is_directory(location: str) -> bool:
    return bool(_get_file_info(location).type == fs.FileType.Directory)


def _describe_local_file(location: str, stat_result: os.stat_result) -> File:
    # ctime catches a replacement that kept the size and the modification time.
    version = f"{stat_result.st_size}-{stat_result.st_mtime_ns}-{stat_result.st_ctime_ns}"
    return File(location, stat_result.st_size, version)


def _describe_remote_file(scheme: str, info: fs.FileInfo) -> File:
    return File(f"{scheme}://{info.path}", info.size, f"{info.size}-{info.mtime_ns}")


def find_file(location: str) -> File | None:
    """Return the regular file at `location`, or None."""
    if is_remote(location):
        _require_supported_key(location)
        info = _get_file_info(location)
        return _describe_remote_file(location.partition(":")[0], info) if info.is_file else None
    try:
        stat_result = os.stat(location)
    except OSError, ValueError:
        return None
    return (
        _describe_local_file(location, stat_result) if stat.S_ISREG(stat_result.st_mode) else None
    )


def list_files(directory: str, recursive: bool = True) -> list[File]:
    """List the files in `directory`, sorted; empty if it does not exist."""
    file_system, path = resolve_filesystem(directory)
    selector = fs.FileSelector(path, allow_not_found=True, recursive=recursive)
    scheme = directory.partition(":")[0]
    if is_remote(directory):
        return sorted(
            _describe_remote_file(scheme, i)
            for i in file_system.get_file_info(selector)
            if i.is_file
        )
    if not os.path.isdir(directory):
        return []
    return sorted(walk(directory, lambda *_: not recursive))


def list_directories(directory: str) -> list[str]:
    file_system, path = resolve_filesystem(directory)
    if _is_gcs(file_system):
        return sorted(join(directory, name) for name in gcs.list_subdirectories(file_system, path))
    entries = file_system.get_file_info(fs.FileSelector(path))
    return sorted(join(directory, i.base_name) for i in entries if i.type == fs.FileType.Directory)


def walk(
    directory: str, should_skip: SkipDirectory, ancestors: tuple[str, ...] = ()
) -> Iterator[File]:
    """Yield every file below `directory`, except in subdirectories that match `should_skip`.

    `should_skip` also receives a function that tests whether a file exists without a request.
    """
    if is_remote(directory):
        files = list_files(directory)
        is_listed = {file.location for file in files}.__contains__
        is_skipped: Callable[[str], bool] = functools.cache(
            lambda subdirectory: (
                len(subdirectory) > len(directory)
                and (should_skip(subdirectory, is_listed) or is_skipped(get_parent(subdirectory)))
            )
        )
        yield from (file for file in files if not is_skipped(get_parent(file.location)))
        return
    real_path = os.path.realpath(directory)
    if real_path in ancestors:  # a link back to an ancestor
        return
    with os.scandir(directory) as entries:
        for entry in entries:
            try:
                stat_result = entry.stat()
            except OSError:
                if entry.is_symlink():  # a broken link
                    yield File(entry.path, 0, "")
                elif entry.is_dir() and not should_skip(entry.path, os.path.isfile):
                    raise
                continue
            if stat.S_ISREG(stat_result.st_mode):
                yield _describe_local_file(entry.path, stat_result)
            elif stat.S_ISDIR(stat_result.st_mode) and not should_skip(entry.path, os.path.isfile):
                yield from walk(entry.path, should_skip, (*ancestors, real_path))


def _resolve_readable(location: str) -> tuple[fs.FileSystem, str]:
    """Like `resolve_filesystem`, but reject a directory URI, which Arrow reports as an outage."""
    file_system, path = resolve_filesystem(location)
    if is_remote(location) and (path.endswith("/") or "/" not in path):
        raise FileNotFoundError(f"{location} names a directory, not an object")
    return file_system, path


@contextlib.contextmanager
def open_file(location: str) -> Iterator[pa.NativeFile | objects.ObjectReader]:
    file_system, path = _resolve_readable(location)
    with file_system.open_input_file(path) as file:
        if isinstance(file_system, s3.RetryingS3FileSystem):
            yield s3.RetryingFile(file, location)
        else:
            yield objects.ObjectReader(file) if _is_gcs(file_system) else file


def read_bytes(location: str) -> bytes:
    file_system, path = _resolve_readable(location)
    if _is_gcs(file_system):
        return gcs.read_object(file_system, path)
    with open_file(location) as file:
        return bytes(file.read())


def write_bytes(location: str, data: bytes | pa.Buffer) -> None:
    """Write `data` to `location` atomically."""
    if is_remote(location):
        file_system, path = resolve_filesystem(location)
        with file_system.open_output_stream(path, compression=None) as stream:
            stream.write(data)  # an object becomes visible only when its upload completes
        return
    target = Path(location)
    partial_file = target.with_name(f".{uuid.uuid4().hex}{_PARTIAL_SUFFIX}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        partial_file.write_bytes(data)
        partial_file.replace(target)
    except OSError as error:
        with contextlib.suppress(OSError):
            partial_file.unlink()
        raise SynvisError(f"cannot write {location}: {error.strerror}") from error


def read_json(location: str) -> Any:
    """Return the JSON value at `location`, or None if the file does not exist."""
    try:
        return json.loads(read_bytes(location))
    except FileNotFoundError:
        return None
    except ValueError as error:
        raise SynvisError(f"{location} is not valid JSON: {error}") from error


def write_json(location: str, value: Any) -> None:
    write_bytes(location, json.dumps(value, indent=2).encode() + b"\n")


def write_arrays(location: str, **arrays: Any) -> None:
    buffer = io.BytesIO()
    np.savez(buffer, allow_pickle=False, **arrays)
    write_bytes(location, buffer.getvalue())


def read_arrays(location: str) -> dict[str, np.ndarray] | None:
    """Read what `write_arrays` stored at `location`; None if it is missing or truncated."""
    try:
        return dict(np.load(io.BytesIO(read_bytes(location)), allow_pickle=False))
    except FileNotFoundError, EOFError, ValueError, zipfile.BadZipFile:
        return None


def remove(location: str) -> None:
    """Delete the file or directory tree at `location`, if it exists."""
    file_system, path = resolve_filesystem(location)
    with contextlib.suppress(FileNotFoundError):
        if os.path.islink(location):
            os.unlink(location)
        elif is_directory(location):
            file_system.delete_dir(path)
        else:
            file_system.delete_file(path)


def remove_empty_directory(directory: str) -> None:
    """Delete `directory` if it has no entries. In a bucket, that deletes its marker object."""
    if not is_remote(directory):
        with contextlib.suppress(OSError):
            os.rmdir(directory)
    elif is_directory(directory) and not list_files(directory):
        remove(directory)


def list_entries(directory: str) -> list[str]:
    """Return the names of the files and subdirectories of `directory`; none if it is absent."""
    if not is_directory(directory):
        return []
    if not is_remote(directory):
        return os.listdir(directory)
    files = [file.location for file in list_files(directory, recursive=False)]
    return list(map(get_basename, [*files, *list_directories(directory)]))


def move(source: str, target: str) -> None:
    """Move `source` to `target` within one disk or bucket, replacing any existing file."""
    if is_remote(source):
        file_system, path = resolve_filesystem(source)
        file_system.move(path, resolve_filesystem(target)[1])
    else:
        os.makedirs(get_parent(target), exist_ok=True)
        shutil.move(source, target)


def link_or_copy(source: str, target: str) -> None:
    """Create the file `target` from `source`, within one disk or bucket. Neither may be modified.

    A disk uses a hard link if it supports them, and a bucket copies on the server.
    """
    if is_remote(source):
        file_system, path = resolve_filesystem(source)
        file_system.copy_file(path, resolve_filesystem(target)[1])
        return
    os.makedirs(get_parent(target), exist_ok=True)
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def remove_partial_files(directory: str) -> None:
    """Delete the temporary files of interrupted writes below a local `directory`."""
    if not is_remote(directory):
        for partial_file in Path(directory).rglob(f".{'[0-9a-f]' * 32}{_PARTIAL_SUFFIX}"):
            partial_file.unlink(missing_ok=True)


def upload_directory(local_directory: Path, directory: str) -> None:
    for path in sorted(filter(Path.is_file, local_directory.rglob("*"))):
        write_bytes(join(directory, str(path.relative_to(local_directory))), path.read_bytes())


@contextlib.contextmanager
def stage_directory(directory: str) -> Iterator[Path]:
    """Yield a temporary local directory, and upload its files to `directory` on exit."""
    with tempfile.TemporaryDirectory() as local_directory:
        yield Path(local_directory)
        upload_directory(Path(local_directory), directory)


def download_file(location: str, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with open_file(location) as source, target.open("wb") as destination:
        shutil.copyfileobj(source, destination, 1 << 24)


def map_in_threads[In, Out](function: Callable[[In], Out], items: Iterable[In]) -> list[Out]:
    """Map the I/O-bound `function` over `items` in a thread pool."""
    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(function, items))
