"""Detects segmentation masks and depth maps, which are excluded from the images."""

import re
from collections import defaultdict

import numpy as np
import pyarrow as pa

from synvis.datasets import rows
from synvis.datasets.paths import splits
from synvis.datasets.source import ListingDiagnostics

EXCLUSION_REASON = "masks of other images"
_MASK_WORDS = (
    r"(seg|segm|segmentation|mask|semantic|instance|panoptic|depth|disparity|normal|trimap|matte"
    r"|label|annotation|gt)s?"
)
_LOSSLESS_SUFFIX = r"\.(png|tiff?|bmp|gif|pgm|pbm)$"
_INFIX_PATTERN = rf"\.(\w+_)?{_MASK_WORDS}(_\w+|\d+|map)?\.\w+$"  # 1.seg.png
_SUFFIX_PATTERN = rf"[_-](seg|segmentation|mask|depth|gt)(_?\d+)?{_LOSSLESS_SUFFIX}"  # 1_mask.png
_FIELD_PATTERN = rf"\.[a-z]\w*{_LOSSLESS_SUFFIX}"  # in a WebDataset, any 1.field.png next to 1.jpg
_MASK_DIRECTORY = re.compile(rf"(?i)(?<![^/_-])(?:{_MASK_WORDS}|segmentation(class|object))(?=/|$)")
_DIRECTORY_PATTERN = rf"(^|[/_-])({_MASK_WORDS}|segmentation(class|object))/.*{_LOSSLESS_SUFFIX}"
_GROUND_TRUTH_PATTERN = rf"(^|/)ground[-_ ]?truths?/(.*){_LOSSLESS_SUFFIX}"
_CANDIDATE_PATTERN = rf"(\.\w*{_MASK_WORDS}\w*\.\w+|{_LOSSLESS_SUFFIX.removesuffix('$')})$"
_DERIVED_DIRECTORY = re.compile(r"ima?ge?s?|overlay|vis|preview|thumb|colou?r|rgb|edge|raw|pred")


def _find_sibling_masks(paths: list[str], sidecar_stems: set[str]) -> set[str]:
    """Return the masks next to their image. `sidecar_stems` identifies WebDataset samples."""
    infix_regex, suffix_regex, field_regex = (
        re.compile(pattern, re.I) for pattern in (_INFIX_PATTERN, _SUFFIX_PATTERN, _FIELD_PATTERN)
    )
    image_paths = [path for path in paths if not infix_regex.search(path)]
    stems, keys = (
        set(map(rows.strip_extension, image_paths)),
        set(map(rows.get_sample_key, image_paths)),
    )
    jpeg_stems = {
        rows.strip_extension(path)
        for path in image_paths
        if path.lower().endswith((".jpg", ".jpeg"))
    }

    def is_mask(path: str) -> bool:
        if match := infix_regex.search(path):
            return path[: match.start()] in stems or (
                path[: match.start()] in keys and bool(re.search(_LOSSLESS_SUFFIX, path, re.I))
            )
        if match := suffix_regex.search(path):
            return path[: match.start()] in stems
        sample = path[: match.start()] if (match := field_regex.search(path)) else None
        return (
            sample in jpeg_stems
            and sample in sidecar_stems
            and rows.strip_extension(path) not in sidecar_stems
        )

    return set(filter(is_mask, paths))


def _find_parallel_masks(paths: list[str]) -> set[str]:
    """Return the `paths` such as masks/1.png for which images/1.jpg exists."""
    stems = {rows.strip_extension(path).lower() for path in paths}
    class_directories = defaultdict(list)  # by parent directory
    for directory in {stem.rpartition("/")[0] for stem in stems} - {""}:
        parent, _, name = directory.rpartition("/")
        if not (
            _MASK_DIRECTORY.search(name)
            or _DERIVED_DIRECTORY.search(name)
            or splits.find_split(name)
        ):
            class_directories[parent].append(directory)

    def has_class_sibling(directory: str, stem: str) -> bool:
        """Return whether stems repeat in every class, as in cat/1, image/1 and label/1."""
        siblings = class_directories.get(directory.rpartition("/")[0], ())
        is_mask_name = _MASK_DIRECTORY.search(directory.rpartition("/")[2])
        return bool(is_mask_name) and any(f"{sibling}/{stem}" in stems for sibling in siblings)

    def is_mask(path: str) -> bool:
        directory, _, name = rows.strip_extension(path).lower().rpartition("/")
        if has_class_sibling(directory, name):
            return False
        names = {name, re.sub(r"[_-]mask$", "", name)}
        image_directories = {
            _MASK_DIRECTORY.sub(word, directory)
            for word in ("images", "image", "imgs", "jpegimages")
        }
        return any(
            f"{candidate}/{stem}" in stems
            for candidate in image_directories - {directory}
            for stem in names
        )

    return set(filter(is_mask, filter(re.compile(_DIRECTORY_PATTERN, re.I).search, paths)))


def _find_ground_truth_masks(paths: list[str]) -> set[str]:
    """Return MVTec's masks: ground_truth/x/1_mask.png or ground_truth/x/1/0.png of test/x/1.png."""
    matches = list(filter(None, map(re.compile(_GROUND_TRUTH_PATTERN, re.I).search, paths)))
    stems = set(map(rows.strip_extension, paths)) if matches else set()

    def is_mask(match: re.Match[str]) -> bool:
        parent, stem = match.string[: match.end(1)], match[2]
        names = {re.sub(r"(?i)[_-](mask|gt)$", "", stem), stem.rpartition("/")[0]}
        image_directories = ("test/", "images/", "") if "/" in stem else ("test/", "images/")
        return any(
            f"{parent}{directory}{name}" in stems
            for directory in image_directories
            for name in names
        )

    return {match.string for match in matches if is_mask(match)}


def exclude_masks(files: pa.Table, in_tar: bool, diagnostics: ListingDiagnostics) -> pa.Table:
    """Return `files` without masks, and count the masks in `diagnostics`."""
    patterns = [
        _INFIX_PATTERN,
        _SUFFIX_PATTERN,
        _DIRECTORY_PATTERN,
        _GROUND_TRUTH_PATTERN,
        *[_FIELD_PATTERN] * in_tar,
    ]
    # Most files fail this test, which scans only the end of a path.
    candidates = files["path"].filter(rows.match_regex(files["path"], _CANDIDATE_PATTERN))
    if not rows.match_regex(candidates, "|".join(patterns)).any():
        return files
    is_image = rows.compute_image_mask(files)
    if not (rows.match_regex(files["path"], "|".join(patterns)) & is_image).any():
        return files
    paths = files["path"].filter(is_image).to_pylist()
    sidecar_stems = set(
        map(rows.strip_extension, files["path"].filter(~is_image & in_tar).to_pylist())
    )
    masks = _find_sibling_masks(paths, sidecar_stems) | _find_parallel_masks(paths)
    masks |= _find_ground_truth_masks(paths)
    diagnostics.excluded_counts[EXCLUSION_REASON] += len(masks)
    return files.filter(np.array([path not in masks for path in files["path"].to_pylist()]))
