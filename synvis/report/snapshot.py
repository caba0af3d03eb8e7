"""Precomputes the catalog's responses for the offline report, within a byte budget."""

import itertools
import math
import os
from collections import defaultdict
from typing import Any

import pyarrow as pa

from synvis.datasets.thumbnails import create_thumbnail_urls
from synvis.report.catalog import SYNSET_ORDERS, Catalog
from synvis.report.grids import collect_embedded_grids
from synvis.report.overview import build_overview
from synvis.report.page import encode_json
from synvis.report.tree import collect_tree
from synvis.review.corrected import get_member_sort_key

_MAX_THUMBNAILS, _MAX_THUMBNAILS_PER_LABEL = 44_000, 12
_MAX_LIST_ITEMS = {"merges": 5_000, "noise": 20_000, "duplicates": 2_000}
# Thumbnails exceed _DEFAULT_SIDE pixels only while their total is within _SOFT_LIMIT_BYTES.
_MIN_SIDE, _DEFAULT_SIDE, _MAX_SIDE, _SOFT_LIMIT_BYTES = 32, 144, 320, 16_000_000
# Estimated size of a base64 WebP thumbnail: a fixed overhead plus a cost per pixel.
_BYTES_PER_THUMBNAIL, _BYTES_PER_PIXEL = 160, 0.3


def _get_json_size(value: Any) -> int:
    return len(encode_json(value).encode())


def _choose_thumbnail_side(byte_budget: float, image_count: int) -> int:
    def estimate_side(size: float) -> int:
        return int(
            math.sqrt(max(size / max(image_count, 1) - _BYTES_PER_THUMBNAIL, 0) / _BYTES_PER_PIXEL)
        )

    max_side = min(max(estimate_side(_SOFT_LIMIT_BYTES), _DEFAULT_SIDE), _MAX_SIDE)
    return min(max(estimate_side(byte_budget), _MIN_SIDE), max_side)


def _collect_responses(catalog: Catalog) -> dict[str, Any]:
    results, members = catalog.results, defaultdict(list)
    for row in results.synsets.to_pylist():
        members[row["synset"]].append(row)
    names = results.images.tags
    gallery_size = min(max(_MAX_THUMBNAILS // max(len(names), 1), 1), _MAX_THUMBNAILS_PER_LABEL)
    limits = dict.fromkeys(SYNSET_ORDERS, len(members)) | _MAX_LIST_ITEMS
    return {
        "counts": catalog.get_counts(),
        "overview": build_overview(results),
        "tree": collect_tree(results),
        "synsets": [
            catalog.serialize_synset(sorted(rows, key=get_member_sort_key))
            + catalog.get_related_synsets(rows[0]["tag"])
            for rows in members.values()
        ],
        "lists": {kind: catalog.get_items(kind, 0, limit) for kind, limit in limits.items()},
        "galleries": [[name, *catalog.get_gallery(name, gallery_size)] for name in names],
    }


def _prioritize_images(responses: dict[str, Any], grid_images: list[int]) -> list[int]:
    """Order images: the overview's, then round-robin over the start of each list, then the rest."""
    problems = responses["overview"]["problems"]
    examples = [image for p in problems for example in p["examples"] for image in example["images"]]
    galleries = ([row[0] for row in rows] for *_, rows in responses["galleries"])
    first_images, *later_rounds = list(itertools.zip_longest(*galleries)) or [()]
    noise = [row[0] for row in responses["lists"]["noise"]["items"]]
    duplicates = [image for pair in responses["lists"]["duplicates"]["items"] for image in pair[:2]]
    rounds = itertools.chain(
        [examples],
        itertools.zip_longest(first_images, noise, duplicates, grid_images),
        later_rounds,
    )
    return list(
        dict.fromkeys(
            image for round_images in rounds for image in round_images if image is not None
        )
    )


def build_snapshot(catalog: Catalog, byte_budget: int) -> tuple[dict[str, Any], int]:
    """Return the responses of `catalog`, and the number of unreadable images.

    The responses include as many thumbnails as fit in `byte_budget`.
    """
    responses = _collect_responses(catalog)
    responses["grids"], grid_images = collect_embedded_grids(catalog)
    image_indices = _prioritize_images(responses, grid_images)
    records = catalog.get_image_records(image_indices)
    uris = catalog.results.images.uris.take(pa.array(image_indices, pa.int64())).to_pylist()
    names = [record[0] for record in records]
    responses |= {"prefix": os.path.commonprefix(names), "images": []}  # noqa: RUF071, any text will do
    for record, image in zip(records, image_indices, strict=True):
        record[:1] = image, record[0].removeprefix(responses["prefix"])
    byte_budget -= _get_json_size(responses) + len('"answers":,')
    sizes = [_get_json_size(record) + len(',"",') for record in records]
    side = _choose_thumbnail_side(byte_budget - sum(sizes), len(uris))
    min_sizes = (size + _BYTES_PER_THUMBNAIL for size in sizes)
    uris = uris[: sum(total <= byte_budget for total in itertools.accumulate(min_sizes))]
    stored = catalog.results.stored
    is_fileless = stored.mask_fileless_images(pa.array(uris, pa.string()))
    file_uris = list(itertools.compress(uris, ~is_fileless))
    thumbnail_by_uri = create_thumbnail_urls(
        file_uris, side, stored.image_column, False, stored.value_ranges
    )
    for uri, record, size in zip(uris, records, sizes, strict=False):
        if (
            byte_budget := byte_budget - size - len(data_url := thumbnail_by_uri.get(uri, ""))
        ) >= 0:
            responses["images"].append([*record, data_url])
    return responses, len(file_uris) - len(thumbnail_by_uri)
