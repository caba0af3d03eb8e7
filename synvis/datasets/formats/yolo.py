"""YOLO datasets. An image's labels are the classes of the boxes in its text file."""

import os
import posixpath
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from synvis.datasets import rows
from synvis.datasets.fetch import read_contents
from synvis.datasets.labels import label_cells
from synvis.datasets.paths import splits, yolo_configs
from synvis.datasets.reader import DatasetReader, FileSet, Stage
from synvis.errors import ImageError, SynvisError, require
from synvis.store import storage
from synvis.store.records import decode_utf8

CONFIG_SUFFIXES = (".yaml", ".yml")
_NAME_FILE_PATTERN = r"(\.ya?ml|\.names|\.labels|(^|/)(classes|labels)\.txt)$"
_MAX_NAME_FILES = 100
_IMAGES_DIRECTORY = re.compile(r"(?i)(.*(?:^|/))(?:jpeg)?images(?=/)")
_BOX_PATTERN = re.compile(rb"\s*(\d+)(?:\.0*)?(?:[ \t,]+[-+.\deE]+){4,}\s*")
_PROBE_SIZE = 50


def _parse_class_names(path: str, data: bytes | ImageError) -> dict[int, str] | None:
    if isinstance(data, ImageError):
        return None
    if not path.lower().endswith(CONFIG_SUFFIXES):
        return dict(
            enumerate(line.strip() for line in decode_utf8(data, path).strip().splitlines())
        )
    try:
        names = yolo_configs.parse_config(data)["names"]
        pairs = names.items() if isinstance(names, dict) else enumerate(names)
        name_by_id = {int(class_id): name for class_id, name in pairs}
    except LookupError, TypeError, ValueError:
        return None
    is_valid = not isinstance(names, str) and all(
        isinstance(value, str) for value in name_by_id.values()
    )
    return name_by_id if is_valid else None


def _read_name_files(files: pa.Table) -> dict[str, dict[int, str]]:
    """Return the class names in each name file among `files`, YAML files first."""
    candidates = files.filter(rows.match_regex(files["path"], _NAME_FILE_PATTERN)).slice(
        0, _MAX_NAME_FILES
    )
    paths = candidates["path"].to_pylist()
    names_by_path = dict(
        zip(paths, map(_parse_class_names, paths, read_contents(candidates)), strict=True)
    )
    sorted_paths = sorted(paths, key=lambda path: (not path.endswith(CONFIG_SUFFIXES), path))
    return {path: names for path in sorted_paths if (names := names_by_path[path])}


def _find_nearest_name_file(directory: str, name_files: dict[str, dict[int, str]]) -> str | None:
    def count_common_parts(path: str) -> int:
        return len(os.path.commonprefix([directory.split("/"), path.split("/")[:-1]]))  # noqa: RUF071

    max_common_parts = max(map(count_common_parts, name_files), default=0)
    nearest = [path for path in name_files if count_common_parts(path) == max_common_parts]
    configs = [path for path in nearest if path.endswith(CONFIG_SUFFIXES)]
    require(
        all(name_files[path] == name_files[configs[0]] for path in configs),
        f"{' and '.join(configs)} name YOLO's classes differently; give one of them as --input",
    )
    return nearest[0] if nearest else None


def _list_ancestors(path: str) -> list[str]:
    """Return `path` and its ancestors, ending with the root, which is the empty string."""
    parts = path.split("/")
    return ["/".join(parts[:count]) for count in range(len(parts), -1, -1)]


def _read_text(files: pa.Table, path: str) -> bytes:
    data = next(read_contents(files.filter(pc.field("path") == path)))
    if isinstance(data, ImageError):
        raise SynvisError(f"{path} cannot be read ({data})")
    return data


def _read_scope(files: FileSet, config_path: str, image_paths: set[str]) -> dict[str, str]:
    """Map the directories and images that the YAML file at `config_path` lists to their split."""
    documents, root = files.table.filter(~files.is_image), files.root.rstrip("/")
    directories = {path.rpartition("/")[0] for path in image_paths}
    existing = {ancestor for directory in directories for ancestor in _list_ancestors(directory)}
    existing.update(documents["path"].to_pylist())

    def find_path(path: str, base_file: str = config_path) -> str | None:
        path = posixpath.join("/", root, posixpath.dirname(base_file), path)
        prefix = posixpath.normpath(posixpath.join("/", root)).rstrip("/") + "/"
        path = f"{posixpath.normpath(path)}/".removeprefix(prefix).removesuffix("/")
        return path if path in existing or path in image_paths else None

    scope = {}
    config = yolo_configs.parse_config(_read_text(documents, config_path))
    for split, entry in yolo_configs.resolve_entries(config, find_path):
        if not entry.endswith(".txt"):
            scope[entry] = split
            continue
        for line in decode_utf8(_read_text(documents, entry), entry).splitlines():
            paths = (find_path(path, entry) for path in yolo_configs.iterate_suffixes(line.strip()))
            if (path := next(filter(None, paths), None)) in image_paths:
                scope[path] = split
    return scope


def _select_name_files(
    directories: set[str], name_files: dict[str, dict[int, str]], scopes: dict[str, dict[str, str]]
) -> dict[str, str | None]:
    """Return each directory's name file. A YAML file with a scope applies only within it.

    A directory that differs from one in the scope only in its split is also within it.
    """
    keys_by_config = {
        config: {
            yolo_configs.strip_splits(directory)
            for directory in {
                path.rpartition("/")[0] if path.lower().endswith(rows.IMAGE_SUFFIXES) else path
                for path in scope
            }
        }
        for config, scope in scopes.items()
    }
    unscoped = {path: names for path, names in name_files.items() if path not in scopes}
    selected = {}
    for directory in directories:
        ancestors = _list_ancestors(directory)
        keys = list(map(yolo_configs.strip_splits, ancestors))
        configs = [path for path in scopes if not scopes[path].keys().isdisjoint(ancestors)]
        configs = configs or [path for path in scopes if not keys_by_config[path].isdisjoint(keys)]
        candidates = {path: name_files[path] for path in configs} or unscoped
        selected[directory] = _find_nearest_name_file(directory, candidates)
    return selected


def _parse_class_ids(data: bytes | ImageError) -> list[int] | None:
    """Return the class id of each line in `data`, or None if one is not a box or a polygon."""
    if isinstance(data, ImageError):
        return None
    boxes = [
        _BOX_PATTERN.fullmatch(line)
        for line in data.removeprefix(b"\xef\xbb\xbf").splitlines()
        if line.strip()
    ]
    return [int(box[1]) for box in boxes if box] if all(boxes) else None


def _match_box_files(
    images: list[str], texts: list[str], allow_same_directory: bool
) -> list[int | None]:
    index_by_stem = {rows.strip_extension(path).lower(): index for index, path in enumerate(texts)}
    stems = [rows.strip_extension(path).lower() for path in images]
    matches = [
        index_by_stem.get(_IMAGES_DIRECTORY.sub(r"\1labels", stem, 1))
        if "images/" in stem
        else None
        for stem in stems
    ]
    if allow_same_directory:
        matches = [
            index_by_stem.get(stem) if match is None else match
            for stem, match in zip(stems, matches, strict=True)
        ]
    return matches


class YoloReader(DatasetReader):
    name = "YOLO"
    stage = Stage.DIRECTORY
    config_suffixes = CONFIG_SUFFIXES

    @classmethod
    def find_data_directories(cls, config_location: str) -> list[str]:
        """Return the directory of each entry, or its ancestor that has images/ and labels/."""

        def find_path(path: str) -> str | None:
            location = storage.resolve_location(path, storage.get_parent(config_location))
            return location if storage.exists(location) else None

        config = yolo_configs.parse_config(storage.read_bytes(config_location))
        return [
            storage.get_parent(location)
            if location.endswith(".txt")
            else re.sub(r"/images(/[^/]+)?$", "", location)
            for _, location in yolo_configs.resolve_entries(config, find_path)
        ]

    def detect_format(self, files: FileSet) -> bool:
        table, source = files.table, files.context.source
        if source.label_depth or not files.is_mixed:
            return False
        is_text = rows.match_regex(table["path"], r"\.txt$")
        if not is_text.any():
            return False
        self._name_files = _read_name_files(table)
        config = source.location.removeprefix(f"{files.root}/")
        self._is_config_input = config in self._name_files
        if self._is_config_input:
            self._name_files = {config: self._name_files[config]}
        if (
            not (self._name_files or self.is_selected_by(source))
            and not rows.match_regex(table["path"], r"(^|/)labels/.*\.txt$").any()
        ):
            return False
        text_paths = table["path"].filter(is_text).to_pylist()
        if self._name_files.keys() >= set(text_paths):  # no file is left to hold boxes
            return False
        self._image_paths = table["path"].filter(files.is_image).to_pylist()
        matches = _match_box_files(
            self._image_paths, text_paths, bool(self._name_files or source.format)
        )
        text_rows = np.flatnonzero(is_text).tolist()
        # For each image, the index in `table` of its box file.
        self._box_rows = [None if index is None else text_rows[index] for index in matches]
        self._used_rows = sorted({index for index in self._box_rows if index is not None})
        non_empty = table.take(pa.array(self._used_rows, pa.int64())).filter(pc.field("size") > 0)
        return any(map(_parse_class_ids, read_contents(non_empty.slice(0, _PROBE_SIZE))))

    def read_rows(self, files: FileSet) -> pa.Table:
        table, name_files, paths = files.table, self._name_files, self._image_paths
        contents = read_contents(table.take(self._used_rows))
        boxes = dict(zip(self._used_rows, map(_parse_class_ids, contents), strict=True))
        directories = {path.rpartition("/")[0] for path in paths}
        scopes = {
            path: scope
            for path in name_files
            if path.lower().endswith(CONFIG_SUFFIXES)
            and (scope := _read_scope(files, path, set(paths)))
        }
        nearest = _select_name_files(directories, name_files, scopes)
        split_by_directory = {
            directory: next(filter(None, map(scope.get, _list_ancestors(directory))), None)
            for directory in directories
            if (scope := scopes.get(nearest[directory] or "", {}))
            and len(set(scope.values())) > 1
            and not splits.find_split(directory)
        }
        image_splits = []
        images = table.filter(files.is_image)
        labels, errors = [], images["error"].to_pylist()
        for index, (path, box_row) in enumerate(zip(paths, self._box_rows, strict=True)):
            classes = [] if box_row is None else boxes[box_row]
            if classes is None:
                errors[index] = f"corrupt: {table['path'][box_row]} does not hold YOLO's boxes"
            directory = path.rpartition("/")[0]
            name_file = nearest[directory]
            listed_split = scopes.get(name_file or "", {}).get(path)
            image_splits.append(listed_split or split_by_directory.get(directory))
            try:
                names = [name_files[name_file][n] if name_file else n for n in classes or []]
            except KeyError as error:
                raise SynvisError(
                    f"{table['path'][box_row]} has the class {error}, "
                    f"which {name_file} does not define"
                ) from None
            labels.append(label_cells.encode_labels(*names))
        files.context.diagnostics.layouts.add(self.name)
        is_unused = ~files.is_image
        is_unused[self._used_rows] = False
        labelled = rows.assign_columns(
            images, label=labels, field="boxes", error=errors, split=image_splits
        )
        if self._is_config_input:
            is_listed = np.array([bool(nearest[path.rpartition("/")[0]]) for path in paths])
            reason = "images outside the YAML file's train, val and test"
            files.context.diagnostics.excluded_counts[reason] += int((~is_listed).sum())
            labelled = labelled.filter(is_listed)
        return rows.concat_tables([labelled, table.filter(is_unused)])
