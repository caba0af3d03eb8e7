"""Groups duplicate images: resized, recompressed, cropped, mirrored, rotated or padded copies.

Thumbnails only propose candidates, because two pages on one template, or two frames of a fixed
camera, can have the same thumbnail. The decoded files decide.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from synvis.cleaning import alignment
from synvis.cleaning.duplicate_candidates import detect_camera_motion
from synvis.cleaning.duplicate_config import CONFIG
from synvis.cleaning.originals import Provenance, measure_provenance, select_original
from synvis.clustering.metric import normalize_rows
from synvis.images.decoding import decode_image, read_quantization_table, render_views
from synvis.kernels.view import View

_MAX_SIDE, _PREVIEW_SIDE, _CHROMA_SIDE = 512, 96, 16
_PREVIEW_VIEW = View((_PREVIEW_SIDE,) * 2, (_PREVIEW_SIDE,) * 2, "squash", "bilinear")
_MAX_PASSES = 3


class DecodedImage(NamedTuple):
    summary: np.void  # of SUMMARY_DTYPE
    gray: np.ndarray  # at most _MAX_SIDE pixels a side
    preview: np.ndarray  # [3, _PREVIEW_SIDE, _PREVIEW_SIDE], as Y, Cb and Cr
    provenance: Provenance


class Match(NamedTuple):
    error: float  # the largest residual, as a fraction of its tolerance
    frame_area: float  # of the second image, relative to the first's


class DuplicateGroups(NamedTuple):
    """The images that have a duplicate, sorted by group, with each group's kept image first."""

    image: np.ndarray
    group: np.ndarray
    kept: np.ndarray
    exact: np.ndarray  # byte-identical to the kept image
    content: np.ndarray  # equal for byte-identical images


def decode_candidate(data: bytes, summary: np.void) -> DecodedImage:
    """Decode the file `data` for verification. Raises ImageError if it is invalid."""
    image = decode_image(data)
    gray = image.convert("L")
    provenance = measure_provenance(
        np.asarray(image),
        np.asarray(gray),
        summary["box"],
        len(data),
        read_quantization_table(data),
    )
    gray = gray.resize(np.minimum(gray.size, _MAX_SIDE).tolist(), Image.Resampling.BICUBIC)
    render_views(image, [_PREVIEW_VIEW], [pixels := np.empty((*_PREVIEW_VIEW.size, 3), np.uint8)])
    preview = Image.fromarray(pixels).convert("YCbCr")
    return DecodedImage(summary, np.array(gray), np.array(preview.split()), provenance)


def _compute_area(box: np.ndarray) -> float:
    return float(np.diff(box).clip(0).prod())


def _compute_covered_fraction(box: np.ndarray, overlap: np.ndarray) -> float:
    return _compute_area(box.clip(overlap[:, :1], overlap[:, 1:])) / _compute_area(box)


def _has_same_colors(first: np.ndarray, second: np.ndarray, warp: np.ndarray) -> bool:
    """Compare the Cb and Cr planes `first` and `second` over their overlap."""
    first_cells, second_cells = (
        alignment.resample_boxes(planes, np.stack([box, box]), _CHROMA_SIDE, _CHROMA_SIDE, 0.6)
        for planes, box in zip((first, second), alignment.find_overlaps(warp), strict=True)
    )
    differences = np.hypot(*(first_cells - second_cells))[1:-1, 1:-1]
    return bool(
        differences.max() < CONFIG.max_chroma_difference
        and differences.mean() < CONFIG.max_mean_chroma_difference
    )


def _compute_error(residuals: np.ndarray, gradients: np.ndarray, is_reframed: bool) -> float:
    """Return the largest of the blocks' `residuals`, relative to its tolerance.

    Compression leaves similar residuals in all textured blocks, whereas a change leaves outliers.
    """
    is_textured = gradients > CONFIG.min_gradient
    # An image with little texture, such as one digit, can be warped to match a different one.
    min_count = is_reframed * CONFIG.min_textured_fraction * len(gradients)
    if is_textured.sum() < max(min_count, CONFIG.min_textured_count):
        return np.inf
    noise, allowances = np.median(residuals[is_textured]), CONFIG.gradient_weight * gradients
    if noise > CONFIG.max_noise + np.median(allowances[is_textured]):
        return np.inf
    tolerance = CONFIG.base_tolerance + CONFIG.noise_weight * min(noise, CONFIG.max_noise)
    return float((residuals / (tolerance + allowances)).max())


def match_images(first: DecodedImage, second: DecodedImage) -> Match | None:
    """Compare two images pixel by pixel, and return None unless they are duplicates."""
    pair = np.array([[first.summary], [second.summary]])
    (mismatch,), (orientation,), warps = alignment.align_thumbnails(
        pair["thumbnail"], pair["box"], pair["size"]
    )
    if mismatch >= CONFIG.max_thumbnail_mismatch:
        return None
    preview = alignment.orient_images(second.preview, orientation)
    gray = alignment.orient_images(second.gray, orientation)
    alignment.refine_warps(first.preview[:1], preview[:1], warps, _PREVIEW_SIDE // 2)
    alignment.refine_warps(first.gray[None], gray[None], warps, _PREVIEW_SIDE)
    warp = warps[0]
    boxes = first.summary["box"], alignment.orient_boxes(second.summary["box"], orientation)
    if (
        min(map(_compute_covered_fraction, boxes, alignment.find_overlaps(warp)))
        < CONFIG.min_overlap
        or detect_camera_motion(warps, pair["size"], CONFIG.max_shift)[0]
        or not _has_same_colors(first.preview[1:], preview[1:], warp)
    ):
        return None
    is_reframed = np.abs(warp - [1, 0]).max() > CONFIG.max_thumbnail_shift
    error = _compute_error(*alignment.compute_block_residuals(first.gray, gray, warp), is_reframed)
    return Match(error, 1 / warp[:, 0].prod()) if error < 1 else None


def _find_smallest(values: np.ndarray, count: int) -> np.ndarray:
    """Return the indices of the `count` smallest `values`, in any order."""
    return values.argpartition(count)[:count] if len(values) > count else np.arange(len(values))


def assign_kept_images(images: Sequence[DecodedImage]) -> np.ndarray:
    """Return, for each of `images`, the index of the kept image that it matches, or its own.

    In order of priority, each image joins its best match among the most similar kept images, or
    is kept itself.
    Each group's original is then selected, and the pass is repeated with the originals first.
    """
    summaries = np.array([image.summary for image in images])
    descriptors = np.hstack([normalize_rows(summaries["distribution"]), summaries["layout"]])
    pixel_counts = summaries["size"].prod(axis=1)
    content_fractions = np.diff(summaries["box"]).prod(axis=(1, 2))
    find_match = functools.cache(lambda kept, index: match_images(images[kept], images[index]))
    order = np.argsort(-pixel_counts * content_fractions, kind="stable").tolist()
    kept_indices = np.arange(len(images))
    for _ in range(_MAX_PASSES):
        groups: list[list[int]] = []
        kept_descriptors, frame_areas = np.empty_like(descriptors), np.ones(len(images))
        for index in order:
            distances = -(kept_descriptors[: len(groups)] @ descriptors[index])
            matches = [
                (match, nearest)
                for nearest in _find_smallest(distances, CONFIG.kept_candidate_count)
                if (match := find_match(groups[nearest][0], index))
            ]
            if matches:
                match, nearest = min(matches)
                groups[nearest].append(index)
                frame_areas[index] = match.frame_area
            else:
                kept_descriptors[len(groups)] = descriptors[index]
                groups.append([index])
        originals = []
        for group in groups:
            kept_indices[group], members = group[0], sorted(group)
            original = select_original(
                [images[index].provenance for index in members],
                pixel_counts[members],
                frame_areas[members],
                frame_areas[members] * content_fractions[members],
            )
            originals.append(members[original])
        if originals == [group[0] for group in groups]:
            break
        order = list(dict.fromkeys(originals + order))
    return kept_indices


def build_groups(file_indices: np.ndarray, kept_files: np.ndarray) -> DuplicateGroups:
    """Expand groups of distinct files to images. Of identical images, the first is kept.

    Args:
        file_indices: Each image's index among the distinct files.
        kept_files: For each distinct file, the index of its group's kept file.
    """
    labels = kept_files[file_indices]
    is_exact = labels == file_indices
    image = np.flatnonzero(np.bincount(labels)[labels] > 1)
    image = image[np.lexsort((~is_exact[image], labels[image]))]
    is_kept = np.diff(labels[image], prepend=-1) != 0
    content = np.unique(file_indices[image], return_inverse=True)[1]
    return DuplicateGroups(image, is_kept.cumsum() - 1, is_kept, is_exact[image], content)
