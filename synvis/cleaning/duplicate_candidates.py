"""Finds the sets of images that may hold duplicates, from their stored signatures alone."""

from collections.abc import Callable

import numpy as np
from numba import njit
from scipy import fft, sparse

from synvis.cleaning.alignment import align_thumbnails, resample_boxes
from synvis.cleaning.duplicate_config import CONFIG
from synvis.clustering.metric import normalize_rows
from synvis.clustering.nearest_search import GpuSearchFunction, find_cosine_neighbors

_THUMBNAIL_SIDE, _THUMBNAIL_BLUR = 16, 0.6
_DISTRIBUTION_DIM, _LAYOUT_SIDE = 128, 8
_MAX_EXACT_COUNT = 20_000
_PAIRS_PER_BATCH = 1000
SUMMARY_DTYPE = np.dtype(
    [
        ("digest", "<u8"),
        ("size", "<f8", 2),  # height and width
        ("box", "<f8", (2, 2)),  # the content: the image without padding
        ("thumbnail", "u1", (_THUMBNAIL_SIDE, _THUMBNAIL_SIDE)),  # of the box
        ("distribution", "i1", _DISTRIBUTION_DIM),
        ("layout", "<f2", _LAYOUT_SIDE**2),
    ]
)


@njit(cache=True)
def _is_uniform(
    gray: np.ndarray, bounds: np.ndarray, axis: int, index: int, max_range: int
) -> bool:
    """Return whether row (`axis` 0) or column `index` of `gray` is uniform within `bounds`."""
    low, high = 255, 0
    for position in range(bounds[1 - axis, 0], bounds[1 - axis, 1]):
        value = int(gray[position, index] if axis else gray[index, position])
        low, high = min(low, value), max(high, value)
    return high - low <= max_range


@njit(cache=True)
def _trim_padding(grays: np.ndarray, all_bounds: np.ndarray, max_range: int) -> None:
    """Move the pixel bounds [images, axis, end] of `grays` inward past uniform rows and columns."""
    for image in range(len(grays)):
        gray, bounds, is_trimmed = grays[image], all_bounds[image], True
        while is_trimmed:
            is_trimmed = False
            for edge in range(4):
                axis, end = edge // 2, edge % 2
                index, step = bounds[axis, end] - end, 1 - 2 * end
                count, max_count = 0, bounds[axis, 1] - bounds[axis, 0] - len(gray) // 4
                while count < max_count and _is_uniform(gray, bounds, axis, index, max_range):
                    count, index = count + 1, index + step
                if 0 < count < max_count:  # the next line mixes the padding with the content
                    bounds[axis, end] += (count + 1) * step
                    is_trimmed = True


def _find_content_boxes(grays: np.ndarray) -> np.ndarray:
    bounds = np.tile([0, grays.shape[1]], (len(grays), 2, 1))
    _trim_padding(grays, bounds, CONFIG.max_padding_range)
    return np.asarray(bounds / grays.shape[1])


def _resample_boxes(images: np.ndarray, boxes: np.ndarray, side: int) -> np.ndarray:
    return resample_boxes(images, boxes, side, side, _THUMBNAIL_BLUR)


def _compute_gradients(grays: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Return the mean absolute diagonal gradient in each pixel of the thumbnails."""
    fine = _resample_boxes(grays, boxes, 2 * _THUMBNAIL_SIDE + 1)
    upper, lower = fine[:, :-1], fine[:, 1:]
    gradients = np.abs(lower[..., 1:] - upper[..., :-1]) + np.abs(lower[..., :-1] - upper[..., 1:])
    gradients = gradients[:, ::2] + gradients[:, 1::2]
    return np.asarray(gradients[..., ::2] + gradients[..., 1::2]) / 4


def _describe_distributions(planes: np.ndarray) -> np.ndarray:
    """Describe `planes` [images, y, x, 4] by the distribution of their pixels' values.

    A descriptor is the mean of random Fourier features (Rahimi and Recht, 2007) of each pixel's
    values and its distance from the center. Flips and quarter turns leave it unchanged, and
    weighting the center makes it robust to cropping.
    """
    offsets = (np.arange(_THUMBNAIL_SIDE, dtype=np.float32) + 0.5) / _THUMBNAIL_SIDE - 0.5
    radii = np.hypot.outer(offsets, offsets).reshape(-1, 1)
    weights = np.exp(-0.5 * (radii[:, 0] / CONFIG.center_radius) ** 2)
    frequencies = np.random.default_rng(0).standard_normal((5, _DISTRIBUTION_DIM // 2), np.float32)
    frequencies /= np.array(CONFIG.bandwidths, np.float32)[:, None]
    radius_phases = radii * frequencies[-1]
    descriptors = np.empty((len(planes), 2, _DISTRIBUTION_DIM // 2), np.float32)
    for pixels, descriptor in zip(planes.reshape(len(planes), -1, 4), descriptors, strict=True):
        phases = pixels @ frequencies[:-1] + radius_phases
        descriptor[:] = weights @ np.cos(phases), weights @ np.sin(phases)
    return normalize_rows(descriptors.reshape(len(planes), -1))


def _describe_layouts(thumbnails: np.ndarray) -> np.ndarray:
    """Describe `thumbnails` by the magnitudes of their low frequencies, in any orientation.

    They are not robust to cropping, but they separate images of equal colors, such as documents.
    """
    coefficients = fft.dctn(thumbnails, axes=(1, 2), norm="ortho")[:, :_LAYOUT_SIDE, :_LAYOUT_SIDE]
    indices = np.arange(_LAYOUT_SIDE)
    magnitudes = np.abs(coefficients) * np.hypot.outer(indices, indices)  # a flat spectrum
    larger, smaller = np.maximum(magnitudes, magnitudes.mT), np.minimum(magnitudes, magnitudes.mT)
    layouts = np.where(indices[:, None] < indices, larger, smaller).reshape(len(thumbnails), -1)
    return normalize_rows(layouts - layouts.mean(axis=1, keepdims=True))


def summarize_signatures(signatures: np.ndarray) -> np.ndarray:
    """Return the SUMMARY_DTYPE record of each of `signatures`."""
    summaries, grays = np.empty(len(signatures), SUMMARY_DTYPE), signatures["grey"].copy()
    summaries["digest"], summaries["size"] = signatures["digest"], signatures["size"]
    summaries["box"] = boxes = _find_content_boxes(grays)
    red, green, blue = np.moveaxis(signatures["colour"], 3, 0).astype(np.float32, order="C")
    gray, *chromas = (
        _resample_boxes(plane, boxes, _THUMBNAIL_SIDE)
        for plane in (grays, red - green, blue - (red + green) / 2)
    )
    summaries["thumbnail"] = gray + 0.5
    # Square roots even out the density of values, most of which are small.
    chromas = [np.sign(chroma) * (np.sqrt(np.abs(chroma) + 4) - 2) for chroma in chromas]
    planes = np.stack([gray, *chromas, np.sqrt(_compute_gradients(grays, boxes))], axis=-1)
    summaries["distribution"] = np.rint(_describe_distributions(planes) * 400).clip(-127, 127)
    summaries["layout"] = _describe_layouts(gray)
    return summaries


def detect_camera_motion(warps: np.ndarray, sizes: np.ndarray, max_shift: float) -> np.ndarray:
    """Return whether each image of a pair has an edge that the other lacks, as in a pan.

    So do two crops of one image, but they differ in both field of view and `sizes` [2, pairs, 2].
    """
    tolerances = max_shift + 0.5 / sizes.min(axis=(0, 2))
    margins = np.hstack([warps[..., 1], 1 - warps.sum(axis=2)])
    has_same_scale = np.abs(warps[..., 0] - 1).max(axis=1) < 0.01
    is_same_camera = has_same_scale | (sizes[0] == sizes[1]).all(axis=1)
    return np.asarray(
        is_same_camera & (np.minimum(margins.max(axis=1), -margins.min(axis=1)) > tolerances)
    )


def match_thumbnails(pairs: np.ndarray, summaries: np.ndarray) -> np.ndarray:
    """Return whether the thumbnails align, for each of the index `pairs` of `summaries`."""
    is_match = np.zeros(len(pairs), bool)
    for start in range(0, len(pairs), _PAIRS_PER_BATCH):
        batch = summaries[pairs[start : start + _PAIRS_PER_BATCH].T]
        mismatches, _, warps = align_thumbnails(batch["thumbnail"], batch["box"], batch["size"])
        is_match[start : start + _PAIRS_PER_BATCH] = (
            mismatches < CONFIG.max_thumbnail_mismatch
        ) & ~detect_camera_motion(warps, batch["size"], CONFIG.max_thumbnail_shift)
    return is_match


def find_neighbor_pairs(
    summaries: np.ndarray, search_on_gpus: GpuSearchFunction | None = None
) -> np.ndarray:
    """Return the index pairs [pairs, 2] of `summaries` that are neighbours by either descriptor."""
    keys = []
    for name, neighbor_count, min_cosine, probe_count in CONFIG.searches:
        neighbors = find_cosine_neighbors(
            summaries[name].astype(np.float32),
            neighbor_count,
            _MAX_EXACT_COUNT,
            probe_count,
            search_on_gpus=search_on_gpus,
        )
        first, rank = np.nonzero(neighbors.distances < 1 - min_cosine)
        second = neighbors.points[first, rank].astype(np.int64)
        keys.append(np.minimum(first, second) * len(summaries) + np.maximum(first, second))
    return np.column_stack(np.divmod(np.unique(np.concatenate(keys)), len(summaries)))


def find_candidate_sets(
    summaries: np.ndarray,
    match_pairs: Callable[[np.ndarray], np.ndarray],
    search_on_gpus: GpuSearchFunction | None = None,
) -> list[np.ndarray]:
    """Return the indices of each connected set of `summaries` whose thumbnails match.

    Many copies of one image fill each other's neighbour lists, and so form several sets. The search
    is therefore repeated among one image of each set, until no sets merge. `match_pairs` returns
    the result of `match_thumbnails` for index pairs.
    """
    count = len(summaries)
    indices, labels = np.arange(count), np.arange(count)
    while len(indices) > 1:
        pairs = indices[find_neighbor_pairs(summaries[indices], search_on_gpus)]
        matches = pairs[match_pairs(pairs)]
        if not len(matches):
            break
        adjacency = sparse.coo_array((np.ones(len(matches)), labels[matches].T), (count, count))
        labels = sparse.csgraph.connected_components(adjacency, directed=False)[1][labels]
        _, first_indices, sizes = np.unique(labels, return_index=True, return_counts=True)
        indices = first_indices[sizes > 1]
    members = np.flatnonzero(np.bincount(labels)[labels] > 1)
    members = members[np.argsort(labels[members], kind="stable")]
    return np.split(members, np.flatnonzero(np.diff(labels[members], prepend=-1)))[1:]
