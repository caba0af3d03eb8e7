"""Flickr's data export: photo_ID.json files in one archive, and the images in others."""

import re

import pyarrow as pa

from synvis.datasets import rows
from synvis.datasets.labels import image_records
from synvis.datasets.reader import DatasetReader, FileSet, Stage
from synvis.store.records import Record

_PHOTO_FILE_PATTERN = r"(^|[/#])photo_\d+\.json$"
# TITLE_ID_o.jpg, or ID_SECRET_o.jpg for a photo without a title.
_ID_PATTERNS = (
    re.compile(r"(?:.*_)?(\d+)(?:_o)?\.\w+$"),
    re.compile(r"(?:.*?[_#])??(\d+)_[0-9a-f]+(?:_\w)?\.\w+$"),
)


def _flatten_record(record: Record) -> Record:
    """Replace the objects in the `tags` and `albums` of `record` with their names."""
    for name, key in (("tags", "tag"), ("albums", "title")):
        if isinstance(items := record.get(name), list):
            names = [item.get(key) if isinstance(item, dict) else item for item in items]
            record[name] = record[f"{name}.{key}"] = names
    return record


def _find_photo_file(path: str, index_by_id: dict[str, int]) -> list[int]:
    name = path.rpartition("/")[2]
    for pattern in _ID_PATTERNS:
        if (match := pattern.match(name)) and match[1] in index_by_id:
            return [index_by_id[match[1]]]
    return []


class FlickrReader(DatasetReader):
    name = "Flickr"
    stage = Stage.EXPORT

    def detect_format(self, files: FileSet) -> bool:
        if not files.is_mixed:
            return False
        is_photo_file = rows.match_regex(files.table["path"], _PHOTO_FILE_PATTERN)
        self._photo_files = files.table.filter(is_photo_file)
        return image_records.probe_sidecars(
            self._photo_files, lambda record: {"id", "tags"} <= record.keys()
        )

    def read_rows(self, files: FileSet) -> pa.Table:
        source, diagnostics = files.context.source, files.context.diagnostics
        images = files.table.filter(files.is_image)
        index_by_id = {
            path[path.rindex("_") + 1 : -len(".json")]: index
            for index, path in enumerate(rows.iterate_values(self._photo_files["path"]))
        }
        matches = [
            _find_photo_file(path, index_by_id) for path in rows.iterate_values(images["path"])
        ]
        records = image_records.iterate_merged_records(matches, self._photo_files, diagnostics)
        images = image_records.apply_records(
            images, map(_flatten_record, records), source, diagnostics, bool(source.label_depth)
        )
        images = image_records.disable_directory_labels(images, source, "tags")
        diagnostics.layouts.add(self.name)
        if unmatched_count := matches.count([]):
            diagnostics.hints.add(f"{unmatched_count:,} images have no photo_ID.json file")
        is_json = rows.match_regex(files.table["path"], r"\.json$")
        matched_count = len({index for indices in matches for index in indices})
        diagnostics.excluded_counts["Flickr files that describe no image"] += (
            int(is_json.sum()) - matched_count
        )
        others = image_records.select_remaining_files(files, is_json)
        return rows.concat_tables([images, others])
