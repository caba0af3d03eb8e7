"""Maps the paths of an annotation server, or of another machine, to local relative paths."""

import functools
import re
import urllib.parse
from collections.abc import Callable, Sequence
from typing import Any

from synvis.datasets.paths.path_resolution import PathResolver
from synvis.errors import SynvisError

_FOREIGN_PATH = re.compile(r"[/\\]|\w+://|[A-Za-z]:[/\\]")
_URL_PATTERN = re.compile(r"https?://|/data/(upload|local-files)")
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")  # Label Studio adds it to an uploaded file's name
_PROBE_SIZE = 50


def _split_path(path: str) -> list[str]:
    if ("%" in path or "?" in path) and _URL_PATTERN.match(path):
        path = urllib.parse.unquote(path.replace("?d=", "/", 1).partition("?")[0])
    return list(filter(None, path.replace("\\", "/").split("/")))


def _strip_prefix(part_count: int, strip_upload_prefix: bool, path: str) -> str:
    if not _FOREIGN_PATH.match(path) or not (parts := _split_path(path)):
        return path
    if strip_upload_prefix and (match := _UPLOAD_PREFIX.match(parts[-1])):
        parts[-1] = parts[-1][match.end() :]
    return "/".join(parts[part_count:] or parts[-1:])


def _require_distinct_paths(paths: list[str], relocate_path: Callable[[str], str]) -> None:
    path_by_local_path: dict[str, str] = {}
    for path in paths:
        other = path_by_local_path.setdefault(local_path := relocate_path(path), path)
        if other != path and _split_path(other) != _split_path(path):
            raise SynvisError(
                f"{other} and {path} do not exist, and both match {local_path}. "
                "Give the image files the names and directories that these paths end with"
            )


def find_relocation(
    paths: Sequence[str | None], resolver: PathResolver[Any]
) -> Callable[[str], str] | None:
    """Return a function that strips the shortest prefix with which some of `paths` resolve.

    Return None if `paths` resolve as written. Raise if stripping would make two of them equal.
    """
    foreign_paths = list(
        dict.fromkeys(path for path in paths if path and _FOREIGN_PATH.match(path))
    )
    probe = foreign_paths[:: len(foreign_paths) // _PROBE_SIZE + 1]
    if not probe or resolver.has_matches(probe):
        return None
    max_part_count = max(len(_split_path(path)) for path in probe)
    for strip_upload_prefix in (False, True):
        for part_count in range(max_part_count):
            relocate_path = functools.partial(_strip_prefix, part_count, strip_upload_prefix)
            if resolver.has_matches(list(map(relocate_path, probe))):
                _require_distinct_paths(foreign_paths, relocate_path)
                return relocate_path
    return None
