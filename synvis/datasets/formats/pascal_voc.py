"""Pascal VOC: one XML file per image. An image's labels are the names of its objects."""

import dataclasses
import functools
import re
from collections import defaultdict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from synvis.datasets import rows
from synvis.datasets.fetch import read_contents
from synvis.datasets.formats.directory_labels import DirectoryLabels
from synvis.datasets.labels import label_cells
from synvis.datasets.paths import directory_levels, masks, splits
from synvis.datasets.reader import DatasetReader, FileSet, Stage
from synvis.datasets.small_files import read_small_files
from synvis.errors import ImageError, SynvisError, require
from synvis.store import xml_files
from synvis.store.records import decode_utf8

_ROOT_PATTERN = re.compile(rb"<(\w+:)?annotation[\s/>]", re.IGNORECASE)
_PLAIN_OBJECT = re.compile(rb"<object>\s*<name>([^<&\x00-\x1f\x80-\xff]*)</name>")
_ROLE_DIRECTORY = re.compile(r"(jpe?g|png)?(images?|imgs?)|ann(ot\w*|s)?|xmls?|labels?|data|")
_RENDERED_PATTERN = r"(^|/)(Segmentation(Class|Object)\w*|AnnotationsVisualization)(/|$)"
_SPLIT_LIST_PATTERN = r"(^|/)ImageSets/(Main/)?(train|val|test|trainval)\.txt$"
_CLASS_LIST_PATTERN = r"(^|/)ImageSets/Main/[^/]+_[^/]+\.txt$"
_POSITIVE_LINE = re.compile(r"^(\S.*?)[ \t]+1[ \t\r]*$", re.MULTILINE)
_PROBE_SIZE = 50


@functools.lru_cache(4096)
def _strip_role_directories(directory: str) -> str:
    parts = re.split("[/_-]", directory.lower())
    return "/".join(part for part in parts if not _ROLE_DIRECTORY.fullmatch(part))


def _get_sample_id(path: str) -> tuple[str, str]:
    """Return a key that is equal for Annotations/x/1.xml and JPEGImages/x/1.jpg."""
    directory, _, name = path.rpartition("/")
    stem, dot, suffix = name.rpartition(".")
    if "." in stem and suffix.lower() == "xml" and stem.lower().endswith(rows.IMAGE_SUFFIXES):
        stem = stem.rpartition(".")[0]
    return _strip_role_directories(directory), stem if dot else name


def _match_annotations(image_paths: list[str], xml_paths: list[str]) -> list[int | None]:
    """Return each image's index in `xml_paths`, by parallel path or else by a unique stem."""
    index_by_id: dict[tuple[str, str], int] = {}
    for index, path in enumerate(xml_paths):
        if (other := index_by_id.setdefault(_get_sample_id(path), index)) != index:
            raise SynvisError(f"{xml_paths[other]} and {path} annotate one image; remove one")
    matches = list(map(index_by_id.get, map(_get_sample_id, image_paths)))
    if None not in matches:
        return matches
    unmatched_images = defaultdict(list)
    for index, path in enumerate(image_paths):
        if matches[index] is None:
            unmatched_images[_get_sample_id(path)[1]].append(index)
    for xml_index in sorted(set(range(len(xml_paths))) - set(matches)):
        directory, stem = _get_sample_id(xml_paths[xml_index])
        split = splits.normalize_split(directory)
        candidates = [
            index
            for index in unmatched_images.get(stem, ())
            if not split
            or splits.normalize_split(_get_sample_id(image_paths[index])[0]) in (None, split)
        ]
        for index in candidates:
            require(
                len(candidates) == 1 and matches[index] is None,
                f"{xml_paths[xml_index]} is ambiguous: several images or XML files are named "
                f"{stem}. Move each XML file into its image's directory",
            )
            matches[index] = xml_index
    return matches


def _parse_object_names(path: str, data: bytes | ImageError) -> list[str]:
    if isinstance(data, ImageError):
        raise SynvisError(f"{path} cannot be read ({data})")
    # Most files need no tree: each object starts with an ASCII name, and nothing is escaped.
    names = _PLAIN_OBJECT.findall(data)
    is_plain = data[-30:].rstrip().endswith(b"</annotation>") and not (
        b"<!" in data or b"<deleted" in data
    )
    if is_plain and names and 2 * len(names) == data.count(b"object"):
        return [name.decode() for name in names]
    root = xml_files.parse_document(data, path)
    object_names = []
    for element in root.findall("{*}object") + root.findall("{*}objects/{*}object"):
        name = element.findtext("{*}name")
        if name is None and len(element):
            raise SynvisError(f"{path} has an <object> without a <name>")
        if name and element.findtext("{*}deleted", "").strip() != "1":  # LabelMe keeps these
            object_names.append(name)
    return object_names


def _read_class_lists(table: pa.Table) -> dict[tuple[str, str], list[str]]:
    """Map sample ids to the classes whose list, such as cat_train.txt, marks them with 1."""
    lists = table.filter(rows.match_regex(table["path"], _CLASS_LIST_PATTERN))
    names_by_id = defaultdict(list)
    for path, data in zip(lists["path"].to_pylist(), read_contents(lists), strict=True):
        if isinstance(data, ImageError):
            raise SynvisError(f"{path} cannot be read ({data})")
        directory = _strip_role_directories(path.lower().rpartition("imagesets/")[0])
        name = path.rpartition("/")[2].rpartition("_")[0]
        for stem in _POSITIVE_LINE.findall(decode_utf8(data, path)):
            names_by_id[directory, stem].append(name)
    return names_by_id


def _read_split_lists(table: pa.Table) -> dict[tuple[str, str], str]:
    """Map sample ids to the splits in ImageSets/. train and val take precedence over trainval."""
    lists = table.filter(rows.match_regex(table["path"], _SPLIT_LIST_PATTERN))
    split_by_id: dict[tuple[str, str], str] = {}
    entries = zip(lists["path"].to_pylist(), read_contents(lists), strict=True)
    for path, data in sorted(
        entries, key=lambda entry: ("trainval." not in entry[0], "train." not in entry[0][-10:])
    ):
        if isinstance(data, ImageError):
            raise SynvisError(f"{path} cannot be read ({data})")
        directory = _strip_role_directories(path.lower().rpartition("imagesets/")[0])
        split = rows.strip_extension(path.rpartition("/")[2])
        split_by_id |= {(directory, stem): split for stem in decode_utf8(data, path).split()}
    return split_by_id


class PascalVocReader(DatasetReader):
    name = "Pascal VOC"
    stage = Stage.DIRECTORY

    def detect_format(self, files: FileSet) -> bool:
        if files.context.source.label_depth or not files.is_mixed:
            return False
        paths = files.table["path"]
        self._is_xml = rows.match_regex(paths, r"\.xml$")
        if not self._is_xml.any():
            return False
        indices = np.flatnonzero(self._is_xml)
        probe = rows.select_rows(files.table, indices[:: len(indices) // _PROBE_SIZE + 1])
        self._probe = [
            data
            for data in read_contents(probe)
            if isinstance(data, bytes) and _ROOT_PATTERN.search(data[:2000].replace(b"\0", b""))
        ]
        return bool(self._probe)

    def _has_class_directories(self, files: FileSet, is_beside_images: bool) -> bool:
        """Return whether the directories are classes, as in ImageNet with its box annotations."""
        names = DirectoryLabels(files, "inner" if files.archive_type else "folder").names
        if not directory_levels.has_class_names(names):
            return False
        text = b"".join(self._probe).decode(errors="replace")
        return is_beside_images or not names.isdisjoint(re.findall(r"<name>([^<]*)", text))

    def read_rows(self, files: FileSet) -> pa.Table:
        table, (source, _, diagnostics, _) = files.table, files.context
        column = "inner" if files.archive_type else "folder"
        directories = table[column].unique()
        rendered = directories.filter(rows.match_regex(directories, _RENDERED_PATTERN))
        is_rendered = np.asarray(pc.is_in(table[column], rendered)) & files.is_image
        images, annotations = (
            table.filter(files.is_image & ~is_rendered),
            table.filter(self._is_xml),
        )
        image_paths, xml_paths = images["path"].to_pylist(), annotations["path"].to_pylist()
        xml_directories = set(annotations[column].unique().to_pylist())
        is_beside_images = not xml_directories.isdisjoint(images[column].unique().to_pylist())
        candidates = dataclasses.replace(files, table=images)
        if not source.format and (
            source.hashtags or self._has_class_directories(candidates, is_beside_images)
        ):
            diagnostics.hints.add("--format pascal-voc takes labels from the XML files")
            remaining = dataclasses.replace(files, table=table.filter(~self._is_xml))
            return remaining.read_rows(Stage.DIRECTORY)
        matches = _match_annotations(image_paths, xml_paths)
        used = sorted({index for index in matches if index is not None})
        contents = read_small_files(rows.select_rows(annotations, used))
        cells: dict[int | None, str] = {
            index: label_cells.encode_labels(*_parse_object_names(xml_paths[index], data))
            for index, data in zip(used, contents, strict=True)
        }
        is_other = ~files.is_image
        is_other[np.flatnonzero(self._is_xml)[used]] = False
        if not used:
            diagnostics.hints.add(f"not read: {xml_paths[0]} has no image of the same name")
            return table
        labels, empty_cells = list(map(cells.get, matches)), (None, label_cells.encode_labels())
        if any(cell in labels for cell in empty_cells) and (names := _read_class_lists(table)):
            labels = [
                label_cells.encode_labels(*names.get(_get_sample_id(path), ()))
                if cell in empty_cells
                else cell
                for path, cell in zip(image_paths, labels, strict=True)
            ]
        images = rows.assign_columns(images, label=labels, field="objects")
        if split_by_id := _read_split_lists(table):
            image_splits = [split_by_id.get(_get_sample_id(path)) for path in image_paths]
            images = rows.assign_columns(images, split=image_splits)
        diagnostics.layouts.add(self.name)
        diagnostics.excluded_counts[masks.EXCLUSION_REASON] += int(is_rendered.sum())
        return rows.concat_tables([images, table.filter(is_other)])
