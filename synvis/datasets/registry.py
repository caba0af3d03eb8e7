"""The input formats, in order of precedence.

Within a stage, the first reader that detects the files reads them and no other is called.
"""

from typing import Any

from synvis.datasets.formats import (
    adjacent_tables,
    coco,
    cvat,
    directory_labels,
    embedded_keywords,
    fiftyone,
    flickr,
    image_lists,
    imagenet,
    instagram,
    instagram_posts,
    label_studio,
    manifests,
    open_images,
    parquet_images,
    partitioned_manifests,
    pascal_voc,
    sidecars,
    takeout,
    yolo,
)
from synvis.datasets.reader import DatasetReader, Stage, normalize_format_name
from synvis.datasets.source import Source
from synvis.errors import SynvisError

READERS: list[type[DatasetReader[Any, Any]]] = [
    # Stage.FILE
    parquet_images.ParquetImageReader,
    instagram_posts.InstagramPostsReader,
    manifests.ManifestReader,  # accepts any input file
    # Stage.CONTENT
    cvat.CvatReader,
    fiftyone.FiftyOneReader,
    image_lists.ImageListReader,
    # Stage.JSON
    coco.CocoReader,
    # Stage.RECORDS
    label_studio.LabelStudioReader,
    open_images.OpenImagesReader,
    # Stage.DIRECTORY
    yolo.YoloReader,
    pascal_voc.PascalVocReader,
    sidecars.SidecarReader,  # accepts any mix of images and other files
    # Stage.EXPORT
    instagram.InstagramReader,
    flickr.FlickrReader,
    takeout.TakeoutReader,
    # Stage.DATASET
    partitioned_manifests.PartitionedManifestReader,
    adjacent_tables.AdjacentTableReader,
    directory_labels.DirectoryLabelReader,  # accepts everything
    # Stage.HEADERS
    embedded_keywords.EmbeddedKeywordReader,
    # Stage.LABELS
    imagenet.ImageNetSolutionReader,
]


def select_readers(source: Source) -> list[type[DatasetReader[Any, Any]]]:
    """Return all readers, or the one that --format names and the general ones that it needs."""
    if not source.format:
        return READERS
    selected = next((reader for reader in READERS if reader.is_selected_by(source)), None)
    if selected is None:
        names = ", ".join(sorted(normalize_format_name(reader.name) for reader in READERS))
        raise SynvisError(f"--format {source.format} is unknown; choose from {names}")
    general: list[type[DatasetReader[Any, Any]]] = [
        parquet_images.ParquetImageReader,
        manifests.ManifestReader,
        sidecars.SidecarReader,
        directory_labels.DirectoryLabelReader,
        imagenet.ImageNetSolutionReader,
    ]
    if selected.stage in (Stage.CONTENT, Stage.JSON, Stage.RECORDS):
        general.insert(0, adjacent_tables.AdjacentTableReader)
    return [selected, *general]
