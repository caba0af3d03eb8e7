"""Sidecar files that describe one image or post: WebDataset's, instaloader's, XMP, tag files."""

import re
from collections import defaultdict

import numpy as np
import pyarrow as pa

from synvis.datasets import rows
from synvis.datasets.formats import takeout
from synvis.datasets.formats.directory_labels import DirectoryLabels
from synvis.datasets.labels import image_records, xmp
from synvis.datasets.labels.columns import ColumnReader
from synvis.datasets.paths import directory_levels
from synvis.datasets.reader import DatasetReader, FileSet, Stage
from synvis.datasets.source import ListingDiagnostics

_CAROUSEL_SUFFIX = re.compile(r"_\d{1,2}$")
_FIELD_SUFFIX = re.compile(r"(\.[a-z_]+)+")
_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".xlsx", ".parquet")
_PROBE_SIZE = 100


def _match_sidecars(images: list[str], others: list[str], in_tar: bool) -> list[list[int]]:
    """Return each image's sidecar indices in `others`, matched by image, post or sample name."""
    # A sidecar's sample key starts its image's path, which rules out most images beside a table.
    prefixes = tuple(map(rows.get_sample_key, others)) if len(others) <= _PROBE_SIZE else ("",)
    stems = {rows.strip_extension(path) for path in images if path.startswith(prefixes)}
    indices_by_name = defaultdict(list)
    for index, path in enumerate(others):
        if not in_tar and path.lower().endswith(_TABLE_SUFFIXES):  # labels.csv and labels.png
            continue
        name = rows.strip_extension(path.removesuffix(".xz"))
        # 1.meta.json is a field of the sample 1, but cam.3.json is not a field of cam.
        is_field = bool(
            in_tar
            and name not in stems
            and _FIELD_SUFFIX.fullmatch(name[len(rows.get_sample_key(name)) :])
        )
        is_field = is_field and not name.lower().endswith(rows.IMAGE_SUFFIXES)
        indices_by_name[rows.get_sample_key(path) if is_field else name].append(index)

    def find_sidecars(path: str) -> list[int]:
        if not path.startswith(prefixes):
            return []
        stem = rows.strip_extension(path)
        image_indices = indices_by_name.get(stem, []) + (
            indices_by_name.get(path, []) if path != stem else []
        )
        post = _CAROUSEL_SUFFIX.sub("", stem) if "_" in stem[-3:] else stem
        if post not in stems and (post_indices := indices_by_name.get(post)):
            # train.json does not describe train_1.jpg, but a post's files describe its carousel.
            is_dated = re.search(r"\d\D+\d|UTC", post.rpartition("/")[2])
            suffixes = (".txt", ".json", ".xz") if is_dated else (".txt", ".xz")
            return [
                index for index in post_indices if others[index].endswith(suffixes)
            ] + image_indices
        return image_indices or (
            indices_by_name.get(rows.get_sample_key(path), []) if in_tar else []
        )

    return list(map(find_sidecars, images))


def _add_text_hint(paths: pa.ChunkedArray, diagnostics: ListingDiagnostics) -> None:
    """Name the option that reads the text files among the sidecars at `paths`."""
    if rows.match_regex(paths, r"_UTC\.txt$").any():
        diagnostics.hints.add("--hashtags takes labels from the posts' captions")
        return
    for suffix in ("txt", "tags", "caption"):
        if rows.match_regex(paths, rf"\.{suffix}$").any():
            diagnostics.hints.add(
                f"--label-column {suffix} takes labels from the .{suffix} files beside the images"
            )


class SidecarReader(DatasetReader):
    """Labels images from the files named after them, and removes those files from the listing."""

    name = "sidecar files"
    stage = Stage.DIRECTORY

    def detect_format(self, files: FileSet) -> bool:
        return files.is_mixed

    def read_rows(self, files: FileSet) -> pa.Table:
        source, diagnostics = files.context.source, files.context.diagnostics
        in_tar, column = files.archive_type == "tar", "inner" if files.archive_type else "folder"
        # Directories with class names take precedence, unless an option selects a sidecar field.
        prefer_directories = bool(source.label_depth) or (
            not in_tar and directory_levels.has_class_names(DirectoryLabels(files, column).names)
        )
        # TakeoutReader matches its JSON files later, across archives.
        is_deferred = rows.match_regex(files.table["path"], r"\.json$") & ~files.is_image
        is_deferred &= takeout.TakeoutReader in files.context.readers and takeout.is_takeout(
            files.table
        )
        others = files.table.filter(~files.is_image & ~is_deferred)
        if not len(others):
            return files.table
        images, deferred = files.table.filter(files.is_image), files.table.filter(is_deferred)
        sidecar_indices = _match_sidecars(
            images["path"].to_pylist(), others["path"].to_pylist(), in_tar
        )
        is_unmatched = np.ones(len(others), bool)
        is_unmatched[[index for indices in sidecar_indices for index in indices]] = False
        if is_unmatched.all():
            return files.table
        is_requested = image_records.is_field_requested(source)
        suffixes: tuple[str, ...] = (".json", ".json.xz", ".cls", ".xmp")
        if is_requested:
            suffixes += (".txt", f".{source.label_column}".lower())
        is_read = [path.lower().endswith(suffixes) for path in rows.iterate_values(others["path"])]
        if not all(is_read):
            sidecar_indices = [
                [index for index in indices if is_read[index]] for indices in sidecar_indices
            ]
        sidecar_paths = others["path"].filter(~is_unmatched)
        if prefer_directories and not is_requested:
            probe_indices = list(filter(None, sidecar_indices))[:_PROBE_SIZE] or [[]]
            probe = image_records.iterate_merged_records(
                probe_indices, others, ListingDiagnostics()
            )
            columns = ColumnReader("the sidecar files", source, diagnostics)
            if field := columns.read_columns(list(probe), in_sidecars=True)["field"][0].as_py():
                diagnostics.hints.add(
                    f"--label-column {field} takes labels from the files beside the images"
                )
        else:
            records = image_records.iterate_merged_records(sidecar_indices, others, diagnostics)
            images = image_records.apply_records(
                images, records, source, diagnostics, prefer_directories
            )
        if images["field"].null_count < len(images):
            diagnostics.layouts.add("labels in files beside the images")
            if rows.match_regex(sidecar_paths, r"\.xmp$").any():
                diagnostics.layouts.add(xmp.SIDECAR_LAYOUT)
        else:
            _add_text_hint(sidecar_paths, diagnostics)
        return rows.concat_tables([images, others.filter(is_unmatched), deferred])
