"""Computes the features of a few images in the calling process, without Ray."""

import functools
import os
import queue
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from PIL import Image

from synvis.datasets.fetch import read_images
from synvis.errors import ImageError, SynvisError, require
from synvis.images.decoding import convert_to_oriented_rgb, decode_image, render_views
from synvis.images.value_ranges import ValueRanges
from synvis.models.engines.kernel_engine import CPU_BATCH_SIZE
from synvis.models.feature_sets import FEATURE_SETS
from synvis.models.networks import Engine, Network
from synvis.store import storage

ImageInput = str | os.PathLike[str] | bytes | np.ndarray | Image.Image
_MAX_THREADS = 8
_GPU_BATCH_SIZE = 64


def _load_image(image: ImageInput, index: int, value_ranges: ValueRanges | None) -> Image.Image:
    if isinstance(image, np.ndarray):
        has_valid_shape = image.ndim == 2 or (image.ndim == 3 and image.shape[2] in (3, 4))
        require(
            image.dtype == np.uint8 and has_valid_shape and image.size,
            f"image {index} must be uint8 [height, width, 3], not {image.dtype} {image.shape}",
        )
        image = Image.fromarray(image)
    if isinstance(image, Image.Image):
        return convert_to_oriented_rgb(image, value_ranges).copy()  # one block, for Arrow
    name = f"image {index}" if isinstance(image, bytes) else os.fspath(image)
    try:
        if isinstance(image, bytes):
            return decode_image(image, None, value_ranges)
        return decode_image(next(read_images([storage.locate_input(name)])), None, value_ranges)
    except ImageError as error:
        raise SynvisError(f"{name}: {error}") from error


@functools.lru_cache(4)
def _get_engine_pool(network: Network, device: str) -> queue.SimpleQueue[Engine]:
    """Return the pool of idle engines. Engines have buffers, so threads cannot share one."""
    return queue.SimpleQueue()


def compute_network_outputs(
    images: Iterable[ImageInput],
    network: Network,
    device: str,
    value_ranges: ValueRanges | None = None,
) -> np.ndarray:
    """Return `network`'s float32 outputs [images, dim] for `images`, rounded as in `extract`."""
    indexed_images, idle_engines = list(enumerate(images)), _get_engine_pool(network, device)
    batch_size = CPU_BATCH_SIZE if device == "cpu" else _GPU_BATCH_SIZE

    def infer_batch(start: int) -> np.ndarray:
        batch = indexed_images[start : start + batch_size]
        pixels = np.empty((len(batch), *network.view.size, 3), np.uint8)
        for (index, image), out in zip(batch, pixels, strict=True):
            render_views(_load_image(image, index, value_ranges), [network.view], [out])
        try:
            engine = idle_engines.get_nowait()
        except queue.Empty:
            engine = network.create_engine(device)
        outputs = engine(pixels)
        idle_engines.put(engine)
        return outputs.astype(FEATURE_SETS[network.table].stored_type).astype(np.float32)

    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS if device == "cpu" else 2))
    try:
        batch_outputs = pool.map(infer_batch, range(0, len(indexed_images), batch_size))
        return np.concatenate([np.empty((0, network.feature_dim), np.float32), *batch_outputs])
    finally:
        pool.shutdown(cancel_futures=True)
