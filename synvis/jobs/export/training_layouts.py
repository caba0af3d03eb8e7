"""The training set with its images' bytes, in the layouts that training libraries load."""

import io
import itertools
import json
import logging
import re
import tarfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from synvis.datasets.fetch import fetch_uris
from synvis.datasets.rows import IMAGE_SUFFIXES
from synvis.errors import ImageError, SynvisError
from synvis.images.decoding import decode_image
from synvis.images.value_ranges import ValueRanges
from synvis.jobs.export.class_indices import list_classes, pad_integer_labels
from synvis.jobs.export.dataset_card import (
    CARD_FILE_NAME,
    describe_json_type,
    name_splits,
    render_card,
)
from synvis.jobs.export.file_names import FileNameAllocator
from synvis.jobs.export.files import serialize_parquet
from synvis.jobs.export.local_paths import remove_local_paths
from synvis.jobs.export.targets import FileWriter
from synvis.results.stored import StoredResults
from synvis.review.training_set import TrainingSet
from synvis.runtime.progress import report_progress
from synvis.store.runs import compute_digest

logger = logging.getLogger(__name__)

_SHARD_BYTES, _SHARD_IMAGES, _IMAGES_PER_ROW_GROUP = 128 << 20, 10_000, 100
_SIGNATURES = {"jpg": rb"\xff\xd8\xff", "png": rb"\x89PNG", "webp": rb"(?s)RIFF....WEBP"}
_METADATA_FILE_NAME = "metadata.parquet"
# In an imagefolder's metadata, `datasets` opens the values of such a column as image files.
_FILE_COLUMN = re.compile(r"(.*_)?file_names?")


class _Sample(NamedTuple):
    content: bytes
    extension: str
    rows: list[int]  # indices into the split's table, by descending score


def _convert_to_loadable_format(data: bytes, value_ranges: ValueRanges | None) -> tuple[bytes, str]:
    """Return image bytes and their extension. Formats other than JPEG, PNG and WebP become PNG,
    because loaders skip or reject them."""
    for extension, signature in _SIGNATURES.items():
        if re.match(signature, data):
            return data, extension
    image, buffer = decode_image(data, None, value_ranges), io.BytesIO()
    image.info.clear()  # decoding already applied the EXIF orientation and ICC profile
    image.save(buffer, "PNG", compress_level=3)
    return buffer.getvalue(), "png"


class TrainingSetWriter:
    """Writes the kept rows of a training set, with one public method per layout."""

    def __init__(self, rows: TrainingSet, stored: StoredResults, write_file: FileWriter) -> None:
        self._image_column, self._write_file = stored.image_column, write_file
        self._value_ranges = stored.value_ranges
        self._classes = list_classes(rows.label_by_tag)
        self._index_by_label = {label: index for index, label in enumerate(self._classes)}
        kept_rows = remove_local_paths(rows.kept, stored)
        self._labels = sorted(kept_rows["label"].unique().to_pylist())
        self._is_split = "split" in kept_rows.column_names
        splits = (
            kept_rows["split"].cast(pa.string())
            if self._is_split
            else pa.repeat("train", len(kept_rows))
        )
        self._splits: dict[str, pa.Table] = {}
        self._source_uris: dict[str, pa.ChunkedArray] = {}  # loadable, parallel to `_splits`
        for split, name in name_splits(splits.unique().sort().to_pylist()).items():
            mask = pc.is_in(splits, pa.array([split], pa.string()))
            self._splits[name] = kept_rows.filter(mask)
            self._source_uris[name] = rows.kept["uri"].filter(mask)

    def _iterate_samples(self, split: str) -> Iterator[_Sample]:
        """Yield the samples of `split`, with standalone files shuffled so that shards mix
        labels."""
        table, row_indices_by_uri = self._splits[split], defaultdict(list)
        order = pc.sort_indices(table, [("score", "descending")])
        uris = self._source_uris[split].take(order).to_pylist()
        for row, uri in zip(order.to_pylist(), uris, strict=True):
            row_indices_by_uri[uri].append(row)
        with report_progress(f"Writing {split}", len(row_indices_by_uri), "images") as advance:
            for uri, data in fetch_uris(
                sorted(row_indices_by_uri, key=compute_digest), self._image_column
            ):
                try:
                    if isinstance(data, ImageError):
                        raise data
                    content, extension = _convert_to_loadable_format(data, self._value_ranges)
                    yield _Sample(content, extension, row_indices_by_uri[uri])
                except ImageError as error:
                    raise SynvisError(
                        f"{uri} can no longer be read ({error}). Restore it, or run again"
                    ) from error
                advance(1)

    def _iterate_shards(self, split: str) -> Iterator[tuple[list[_Sample], pa.Table]]:
        """Yield each shard's samples and a row per sample, with `labels` and `original_tags`."""
        table, samples = self._splits[split].combine_chunks(), self._iterate_samples(split)
        labels, tags = table["label"].to_pylist(), table["tag"].to_pylist()
        while True:
            shard, size = [], 0
            for sample in itertools.islice(samples, _SHARD_IMAGES):
                shard.append(sample)
                if (size := size + len(sample.content)) >= _SHARD_BYTES:
                    break
            if not shard:
                return
            label_lists = [list(dict.fromkeys(labels[row] for row in s.rows)) for s in shard]
            tag_lists = [[tags[row] for row in s.rows if tags[row] is not None] for s in shard]
            rows = table.take([sample.rows[0] for sample in shard])
            rows = rows.add_column(4, "original_tags", pa.array(tag_lists, pa.list_(pa.string())))
            yield shard, rows.add_column(2, "labels", pa.array(label_lists))

    def write_imagefolder(self) -> None:
        """Write a directory per split and label, as torchvision's `ImageFolder` expects."""
        class_names, split_names = (
            FileNameAllocator([CARD_FILE_NAME, _METADATA_FILE_NAME]),
            FileNameAllocator(),
        )
        directory_by_label = {
            label: class_names.allocate_name(name)
            for label, name in pad_integer_labels(self._labels).items()
        }
        roots = {
            split: f"{split_names.allocate_name(split)}/" * self._is_split for split in self._splits
        }
        for split, table in self._splits.items():
            root = roots[split]
            uris, labels = self._source_uris[split].to_pylist(), table["label"].to_pylist()
            paths, file_names = (
                [""] * len(table),
                defaultdict[str, FileNameAllocator](FileNameAllocator),
            )
            for content, extension, rows in self._iterate_samples(split):
                stem = re.split("[/#]", uris[rows[0]])[-1]
                stem = stem.rpartition(".")[0] if stem.lower().endswith(IMAGE_SUFFIXES) else stem
                for row in rows:
                    directory = directory_by_label[labels[row]]
                    paths[row] = (
                        f"{directory}/{file_names[directory].allocate_name(stem, f'.{extension}')}"
                    )
                    self._write_file(root + paths[row], content)
            columns = [f"{n}_" if _FILE_COLUMN.fullmatch(n) else n for n in table.column_names]
            metadata = table.rename_columns(columns).add_column(0, "file_name", [paths])
            metadata = metadata.replace_schema_metadata(table.schema.metadata)
            self._write_file(root + _METADATA_FILE_NAME, serialize_parquet(metadata))
            self._report_shifted_indices(
                split, {label: directory_by_label[label] for label in set(labels)}
            )
        self._write_file(CARD_FILE_NAME, render_card({s: f"{root}**" for s, root in roots.items()}))

    def _report_shifted_indices(self, split: str, directory_by_label: dict[str, str]) -> None:
        """`ImageFolder` rejects an empty class directory, so an unused index cannot be reserved."""
        labels = sorted(directory_by_label, key=directory_by_label.__getitem__)
        is_shifted = any(self._index_by_label[label] != index for index, label in enumerate(labels))
        if is_shifted and (missing_count := len(self._classes) - len(labels)):
            logger.warning(
                f"{split} has no image of {missing_count:,} of the classes, so torchvision numbers "
                "its classes differently: match them by name"
            )

    def write_webdataset(self) -> None:
        """Write tar shards. Images share one extension, as `datasets` makes a column of each."""
        keys, extension = itertools.count(), ""
        for split in self._splits:
            for shard_index, (samples, rows) in enumerate(self._iterate_shards(split)):
                extension = extension or Counter(s.extension for s in samples).most_common(1)[0][0]
                buffer = io.BytesIO()
                with tarfile.open(fileobj=buffer, mode="w") as tar:
                    for sample, row, key in zip(samples, rows.to_pylist(), keys, strict=False):
                        members = {
                            extension: sample.content,
                            "cls": str(self._index_by_label[row["label"]]).encode(),
                            "json": json.dumps(row, default=str).encode(),
                        }
                        for suffix, content in members.items():
                            member = tarfile.TarInfo(f"{key:09d}.{suffix}")
                            member.size = len(content)
                            tar.addfile(member, io.BytesIO(content))
                self._write_file(f"{split}-{shard_index:05d}.tar", buffer.getvalue())
        self._write_file("classes.json", json.dumps(self._classes, indent=0).encode())
        features = [
            {"name": extension, "dtype": "image"},
            {"name": "cls", "dtype": "int64"},
            {"name": "json"} | describe_json_type(pa.struct(rows.schema)),
            {"name": "__key__", "dtype": "string"},
            {"name": "__url__", "dtype": "string"},
        ]
        patterns = {split: f"{split}-*.tar" for split in self._splits}
        self._write_file(CARD_FILE_NAME, render_card(patterns, features))

    def write_huggingface(self) -> None:
        """Write Parquet shards with embedded images, as Hugging Face `datasets` expects."""
        label: dict[str, Any] = {"_type": "ClassLabel", "names": self._classes}
        features = {"image": {"_type": "Image"}, "label": label, "labels": [label]}
        metadata = {"huggingface": json.dumps({"info": {"features": features}})}
        image_type = pa.struct({"bytes": pa.binary(), "path": pa.string()})
        for split in self._splits:
            for shard_index, (samples, rows) in enumerate(self._iterate_shards(split)):
                class_indices = [
                    [self._index_by_label[n] for n in row_labels]
                    for row_labels in rows["labels"].to_pylist()
                ]
                columns = {"image": pa.array([(s.content, None) for s in samples], image_type)}
                columns |= dict(zip(rows.column_names, rows.columns, strict=True))
                columns |= {
                    "label": [indices[0] for indices in class_indices],
                    "labels": class_indices,
                }
                content = serialize_parquet(
                    pa.table(columns, metadata=metadata), _IMAGES_PER_ROW_GROUP
                )
                self._write_file(f"data/{split}-{shard_index:05d}.parquet", content)
        patterns = {split: f"data/{split}-*.parquet" for split in self._splits}
        self._write_file(CARD_FILE_NAME, render_card(patterns))


LAYOUT_WRITERS = {
    "imagefolder": TrainingSetWriter.write_imagefolder,
    "webdataset": TrainingSetWriter.write_webdataset,
    "huggingface": TrainingSetWriter.write_huggingface,
}
