"""Thumbnails of listed images."""

import base64
import io
from collections.abc import Sequence

from PIL import ImageOps

from synvis.datasets.fetch import fetch_uris
from synvis.errors import ImageError
from synvis.images.decoding import decode_image
from synvis.images.value_ranges import ValueRanges
from synvis.runtime import cluster

_IMAGES_PER_TASK = 1000
_MIN_IMAGES_FOR_RAY = 5000


def encode_data_url(content: bytes, image_format: str) -> str:
    """Return `content` as a base64 data URL of the type image/`image_format`."""
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"


def create_thumbnail(
    data: bytes | ImageError,
    side: int,
    square: bool,
    value_ranges: ValueRanges | None = None,
    quality: int = 65,
) -> bytes | None:
    """Encode `data` as WebP of about `side` x `side` pixels at most, centre-cropped if `square`."""
    if isinstance(data, ImageError):
        return None
    try:
        image = decode_image(data, side, value_ranges)
    except ImageError:
        return None
    image = image.reduce(max(min(image.size) // (2 * side), 1))
    if square:
        image = ImageOps.fit(image, (min(side, *image.size),) * 2)
    else:
        max_side = round(side * min(max(image.size) / min(image.size), 4) ** 0.5)
        image.thumbnail((max_side, max_side))
    buffer = io.BytesIO()
    image.info.clear()  # metadata may contain GPS coordinates
    image.save(buffer, "WEBP", quality=quality, method=2)
    return buffer.getvalue()


def _encode_shard(
    uris: Sequence[str],
    side: int,
    column: str | None,
    square: bool,
    value_ranges: ValueRanges | None,
) -> dict[str, str]:
    encoded_by_uri = {
        uri: create_thumbnail(data, side, square, value_ranges)
        for uri, data in fetch_uris(uris, column)
    }
    return {
        uri: encode_data_url(encoded, "webp") for uri, encoded in encoded_by_uri.items() if encoded
    }


def create_thumbnail_urls(
    uris: Sequence[str],
    side: int,
    image_column: str | None = None,
    square: bool = True,
    value_ranges: ValueRanges | None = None,
) -> dict[str, str]:
    """Return a thumbnail data URL for each readable image in `uris`."""
    uris = sorted(set(uris))
    shard_size = _IMAGES_PER_TASK if len(uris) > _MIN_IMAGES_FOR_RAY else max(len(uris), 1)
    shards = [uris[start : start + shard_size] for start in range(0, len(uris), shard_size)]
    parts = cluster.run_tasks(
        "Thumbnails", _encode_shard, shards, side, image_column, square, value_ranges
    )
    return {uri: encoded for part in parts for uri, encoded in part.items()}
