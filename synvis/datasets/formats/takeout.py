"""Google Takeout. A photo's JSON file has a truncated name, and may be in another archive."""

import itertools
import re
import sys
import unicodedata
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from synvis.datasets import rows
from synvis.datasets.labels import image_records
from synvis.datasets.reader import DatasetReader, FileSet, Stage
from synvis.datasets.source import ListingDiagnostics

_MAX_NAME_LENGTH = 46  # of a sidecar's name, without its copy number and ".json"
_INFIX = "supplemental-metadata"
_INFIX_PREFIXES = {_INFIX[:length] for length in range(len(_INFIX) + 1)}
_COPY_NUMBER = re.compile(r"(.*?)(\(\d+\))?", re.DOTALL)
# Google Photos names an edited copy in the account's language.
_EDITED_WORDS = (
    "edited", "bearbeitet", "modifié", "editado", "ha editado", "editat", "modificato", "bewerkt",
    "edytowane", "redigerad", "redigeret", "redigert", "muokattu", "upraveno", "измененный",
    "編集済み", "已修改", "수정됨",
)  # fmt: skip
_IMAGE_NAME = r"\.(jpe?g|png|hei[cf]|gif|webp)"
_SIDECAR_PATTERN = (
    rf"(\.supplemental[a-z-]*|{_IMAGE_NAME}\.(s|su|supp?|suppl[a-z]*))(\(\d+\))?\.json$"
    rf"|{_IMAGE_NAME}\(\d+\)\.json$"
    rf"|[/#](takeout/google[^/]*|google photos)/.*{_IMAGE_NAME}\.json$"
)
# The files of albums, of the account and of videos.
_AUXILIARY_PATTERN = (
    r"(^|[/#])(metadata(\(\d+\))?|print-subscriptions|shared_album_comments"
    r"|user-generated-memory-titles|[^/#]*\.[^/#]*|[^/#]{46,})\.json$|\.mp$"
)
_PROBE_SIZE = 1000
_YEAR = re.compile(r"(?<!\d)(1[89]|20)\d\d(?!\d)")
# Directories by year, and in older exports by day, which may have album metadata.
_AUTOMATIC_DIRECTORY = re.compile(
    r"(photo|foto)'?s? (from|von|aus|de|del|uit|van) \d{4}|\d{4}-\d\d-\d\d( ?[#-] ?[\d-]+)?", re.I
)
_SYSTEM_DIRECTORIES = ("Archive", "Bin", "Trash", "Locked Folder")
_ALBUM_METADATA_PATTERN = r"/[^/.\d]{1,20}(\(\d+\))?\.json$"  # metadata.json, in any language

type _SidecarKey = tuple[str, str, str]  # directory, truncated image name, copy number


def is_takeout(files: pa.Table) -> bool:
    """Return whether `files` include sidecars of Google Photos."""
    indices = np.flatnonzero(rows.match_regex(files["path"], r"\.json$"))
    json_files = rows.select_rows(files, indices[:: len(indices) // _PROBE_SIZE + 1])
    return bool(rows.match_regex(json_files["uri"], _SIDECAR_PATTERN).any()) or (
        image_records.probe_sidecars(
            json_files.filter(rows.match_regex(json_files["path"], rf"{_IMAGE_NAME}\.json$")),
            lambda record: "photoTakenTime" in record,
        )
    )


def _split_copy_number(name: str) -> tuple[str, str]:
    match = _COPY_NUMBER.fullmatch(name) if name.endswith(")") else None
    return (match[1], match[2] or "") if match else (name, "")


def _split_path(path: str) -> tuple[str, str]:
    path = path if path.isascii() else unicodedata.normalize("NFC", path)
    directory, _, name = path.rpartition("/")
    return sys.intern(directory), name


def _parse_sidecar_path(path: str) -> _SidecarKey:
    directory, name = _split_path(path[: -len(".json")])
    name, copy_number = _split_copy_number(name)
    image_name, dot, infix = name.rpartition(".")
    return directory, image_name if dot and infix in _INFIX_PREFIXES else name, copy_number


def _iterate_sidecar_names(name: str) -> Iterator[tuple[str, str]]:
    """Yield the other names and copy numbers that the sidecar of the image `name` may have."""
    full_stem = rows.strip_extension(name)
    extension = name[len(full_stem) :]
    stem, copy_number = _split_copy_number(full_stem)
    names = [stem + extension, stem]
    original, dash, word = stem.rpartition("-")
    is_truncated = len(stem) >= _MAX_NAME_LENGTH
    if dash and any(
        edited.startswith(word) if is_truncated else edited == word for edited in _EDITED_WORDS
    ):  # an edited copy shares the sidecar of its original, which may be a HEIC file
        names += [original + suffix for suffix in (extension, "", ".HEIC", ".heic")]
    for candidate in names:
        yield candidate, copy_number
        yield candidate[:_MAX_NAME_LENGTH], copy_number
        if copy_number:  # the number may be part of the uploaded file's name
            yield rows.strip_extension(candidate) + copy_number + extension, ""
    yield name[:_MAX_NAME_LENGTH], ""


def _find_sidecar(directory: str, name: str, index_by_key: dict[_SidecarKey, int]) -> list[int]:
    if (index := index_by_key.get((directory, name, ""))) is not None:
        return [index]
    for sidecar_name, copy_number in _iterate_sidecar_names(name):
        if (index := index_by_key.get((directory, sidecar_name, copy_number))) is not None:
            return [index]
    return []


def _match_sidecars(
    image_paths: pa.ChunkedArray, paths: pa.ChunkedArray, is_sidecar: np.ndarray
) -> list[list[int]]:
    """Return each image's sidecar index in `paths`: in its directory, or else in another part."""
    sidecars = itertools.compress(enumerate(rows.iterate_values(paths)), is_sidecar)
    index_by_key = {_parse_sidecar_path(path): index for index, path in sidecars}
    matches = [
        _find_sidecar(*_split_path(path), index_by_key) for path in rows.iterate_values(image_paths)
    ]
    if all(matches):
        return matches
    used_indices = {index for indices in matches for index in indices}
    index_by_album_key = {
        (directory.rpartition("/")[2], name, copy_number): index
        for (directory, name, copy_number), index in index_by_key.items()
        if index not in used_indices
    }
    for image_index, path in enumerate(rows.iterate_values(image_paths)):
        if not matches[image_index]:
            directory, name = _split_path(path)
            album = directory.rpartition("/")[2]
            matches[image_index] = _find_sidecar(album, name, index_by_album_key)
    return matches


def _get_directory_names(uris: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return the name of the directory of each of `uris`."""
    directories = rows.get_parent_paths(uris)
    unique_directories = directories.unique()
    names = [
        re.sub(r".*(/|\.(zip|tgz|tar|gz)#)", "", path) for path in unique_directories.to_pylist()
    ]
    return pc.take(pa.array(names, pa.string()), pc.index_in(directories, unique_directories))


def _unlabel_automatic_directories(
    images: pa.Table,
    directory_names: pa.ChunkedArray,
    albums: pa.ChunkedArray,
    diagnostics: ListingDiagnostics,
) -> pa.Table:
    """Disable the directory label of `images` in directories such as "Photos from 2019".

    Their names are in the account's language, but unlike `albums` they have no metadata file.
    """
    all_names = set(directory_names.unique().to_pylist())
    names = [name for name in all_names if _AUTOMATIC_DIRECTORY.fullmatch(name)]
    other_names = all_names.difference(albums.to_pylist())
    names += [name for name in other_names if _YEAR.search(name) or name in _SYSTEM_DIRECTORIES]
    if not names:
        return images
    diagnostics.hints.add(
        f"directories such as {min(names)!r} are not albums, so they give no label; "
        "--label-depth -1 makes every directory a label"
    )
    is_automatic = pc.is_in(directory_names, pa.array(names))
    fields = pc.if_else(is_automatic, images["field"].fill_null("albums"), images["field"])
    return rows.assign_columns(images, field=fields)


class TakeoutReader(DatasetReader):
    """The albums are the labels, unless an option selects a field of the sidecars."""

    name = "Google Takeout"
    stage = Stage.EXPORT

    def detect_format(self, files: FileSet) -> bool:
        return files.is_mixed and is_takeout(files.table)

    def read_rows(self, files: FileSet) -> pa.Table:
        source, diagnostics = files.context.source, files.context.diagnostics
        is_json = rows.match_regex(files.table["path"], r"\.json$")
        images = files.table.filter(files.is_image)
        matches = _match_sidecars(images["uri"], files.table["uri"], is_json)
        is_matched = np.zeros(len(is_json), bool)
        is_matched[[index for item in matches for index in item]] = True
        is_auxiliary = ~is_matched & ~files.is_image
        unmatched_uris = files.table["uri"].filter(is_auxiliary)
        is_album_metadata = rows.match_regex(unmatched_uris, _ALBUM_METADATA_PATTERN)
        albums = _get_directory_names(unmatched_uris.filter(is_album_metadata))
        directory_names = _get_directory_names(images["uri"])
        is_album_metadata[is_album_metadata] = np.asarray(
            pc.is_in(albums, directory_names.unique())
        )
        is_auxiliary[is_auxiliary] = is_album_metadata | rows.match_regex(
            unmatched_uris, _AUXILIARY_PATTERN
        )
        diagnostics.excluded_counts["Takeout files that describe no image"] += int(
            is_auxiliary.sum()
        )
        diagnostics.layouts.add(self.name)
        if image_records.is_field_requested(source):
            records = image_records.iterate_merged_records(matches, files.table, diagnostics)
            images = image_records.apply_records(images, records, source, diagnostics, True)
            if unmatched_count := matches.count([]):
                diagnostics.hints.add(f"{unmatched_count:,} images have no Takeout JSON file")
        if not (source.hashtags or source.label_column or source.label_depth):
            images = _unlabel_automatic_directories(images, directory_names, albums, diagnostics)
        if not (source.hashtags or source.label_column):
            diagnostics.hints.add(
                "--hashtags takes labels from the photos' descriptions, "
                "and --label-column people.name from the people in them"
            )
        others = image_records.select_remaining_files(files, is_matched | is_auxiliary)
        return rows.concat_tables([images, others])
