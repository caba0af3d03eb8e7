"""Instagram's data export: JSON files of posts, whose paths start from the export's root."""

import dataclasses
import io
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from synvis.datasets import rows
from synvis.datasets.fetch import read_contents
from synvis.datasets.labels import hashtags, image_records
from synvis.datasets.reader import DatasetReader, FileSet, SourceContext, Stage
from synvis.errors import ImageError, SynvisError, require
from synvis.store import json_arrays, records
from synvis.store.records import Record

POST_FILE_PATTERN = (
    r"(^|[/#])(posts(_\d+)?|archived_posts|stories|reels|other_content|recently_deleted_content)"
    r"\.json$"
)
_HTML_PATTERN = r"[/#](your_instagram_activity/\w+|content)/posts_\d+\.html$"
_METADATA_DIRECTORY = re.compile(r"[/#](your_instagram_activity/\w+|content)/[^/]+$")


def get_export_root(location: str) -> str:
    """Return the directory from which the paths in the JSON file at `location` start."""
    match = _METADATA_DIRECTORY.search(location)
    return location[: match.start()] if match else location.rpartition("/")[0]


def _iterate_posts(document: Any) -> Iterator[Record]:
    """Yield the posts in `document`. A story, which has no `media` list, is its only item."""
    if isinstance(document, list | Iterator):
        yield from (post for post in document if isinstance(post, dict) and "media" in post)
    elif isinstance(document, dict):
        for name, posts in document.items():
            if name.startswith("ig_") and isinstance(posts, list):
                objects = (post for post in posts if isinstance(post, dict))
                yield from (post if "media" in post else {"media": [post]} for post in objects)
        if "media" in document:  # the export of a single post has no enclosing list
            yield document


def parse_posts(content: bytes, location: str) -> list[Record]:
    """Return a record per image in `content`, with its post's title and its own as `caption`."""
    image_entries = []
    if json_arrays.is_object_array(content):
        document = json_arrays.iterate_items(io.BytesIO(content).read, location)
    else:
        document = records.parse_json(content, location)
    for post in _iterate_posts(document):
        for item in post["media"] if isinstance(post["media"], list) else ():
            uri = item.get("uri") if isinstance(item, dict) else None
            if isinstance(uri, str) and uri.lower().endswith(rows.IMAGE_SUFFIXES):
                caption, own_title = str(post.get("title") or ""), str(item.get("title") or "")
                caption = hashtags.repair_caption(caption)
                if (own_title := hashtags.repair_caption(own_title)) and own_title != caption:
                    caption = f"{caption}\n{own_title}" if caption else own_title
                timestamp = item.get("creation_timestamp", post.get("creation_timestamp"))
                image_entries.append(
                    {
                        "uri": uri,
                        "caption": caption,
                        "title": caption,
                        "creation_timestamp": timestamp,
                    }
                )
    return image_entries


def apply_captions(images: pa.Table, entries: Iterable[Record], context: SourceContext) -> pa.Table:
    """Label each of `images` with the hashtags in its item of `entries`, by default."""
    source = context.source
    if not (source.label_column or source.label_depth):
        source = dataclasses.replace(source, hashtags=True)
    context.diagnostics.layouts.add("Instagram export")
    return image_records.apply_records(images, entries, source, context.diagnostics, True)


class InstagramReader(DatasetReader):
    name = "Instagram"
    stage = Stage.EXPORT

    def detect_format(self, files: FileSet) -> bool:
        if not files.is_mixed:
            return False
        others = files.table.filter(~files.is_image)
        post_files = others.filter(rows.match_regex(others["path"], POST_FILE_PATTERN))
        self._entries_by_root: dict[str, list[Record]] = {}
        locations = post_files["uri"].to_pylist()
        for location, content in zip(locations, read_contents(post_files), strict=True):
            try:
                if isinstance(content, ImageError):
                    raise SynvisError(f"{location} cannot be read ({content})")
                entries = parse_posts(content, location)
            except SynvisError:
                if _METADATA_DIRECTORY.search(location):
                    raise
                continue  # another format's file of the same name, such as JSON Lines
            self._entries_by_root.setdefault(get_export_root(location), []).extend(entries)
        if any(self._entries_by_root.values()):
            return True
        html_files = others["path"].filter(rows.match_regex(others["uri"], _HTML_PATTERN))
        require(
            not html_files or files.context.source.label_depth,
            f"{html_files[0] if html_files else ''} is from Instagram's HTML export, whose "
            "captions are not read. Request the export in JSON format, or pass --label-depth -1 "
            "to use the directories as labels",
        )
        return False

    def read_rows(self, files: FileSet) -> pa.Table:
        images = files.table.filter(files.is_image)
        uris = images["uri"].to_pylist()
        # The parts of a large export have different roots, so paths are matched by suffix.
        indices_by_name: dict[str, list[int]] = {}
        for index, uri in enumerate(uris):
            indices_by_name.setdefault(uri.rpartition("/")[2], []).append(index)
        indices, matched_entries, missing_rows, missing_entries = [], [], [], []
        for root, entries in self._entries_by_root.items():
            for entry in entries:
                path = entry["uri"]
                expected_uris = f"{root}/{path}", f"{root}#{path}"
                candidates = indices_by_name.get(path.rpartition("/")[2], ())
                matches = [index for index in candidates if uris[index] in expected_uris] or [
                    index for index in candidates if uris[index].endswith((f"/{path}", f"#{path}"))
                ]
                indices += matches
                matched_entries += [entry] * len(matches)
                if not matches:
                    uri, error = expected_uris[0], rows.MISSING_FILE_ERROR
                    missing_rows.append(rows.Row(uri, None, "", error=error, path=path))
                    missing_entries.append(entry)
        posted = [images.take(pa.array(indices, "int64")), rows.to_table(missing_rows)]
        is_unposted = np.ones(len(uris), bool)
        is_unposted[indices] = False
        unposted = images.filter(is_unposted)
        labelled = apply_captions(
            rows.concat_tables(posted), matched_entries + missing_entries, files.context
        )
        images = image_records.disable_directory_labels(
            rows.concat_tables([labelled, unposted]), files.context.source, "caption"
        )
        is_metadata = rows.match_regex(files.table["path"], r"\.(json|srt)$")
        files.context.diagnostics.excluded_counts["files that are not images"] += int(
            is_metadata.sum()
        )
        others = image_records.select_remaining_files(files, is_metadata)
        return rows.concat_tables([images, others])
