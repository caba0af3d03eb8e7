"""Infers the black and white levels of images with over 8 bits per channel, and scales to them.

Such files omit their effective bit depth, so it is inferred from the values of a whole dataset.
"""

from collections.abc import Mapping, Sequence

import numpy as np

SAMPLE_TYPES = ("uint16", "int32", "uint32", "float32")
# One image's values: the index of their type in SAMPLE_TYPES, or -1 for 8 bits, and their extrema.
EXTENT_DTYPE = np.dtype([("type", "i1"), ("is_integral", "?"), ("low", "<f8"), ("high", "<f8")])
# The fraction of images that may exceed the range, so that a stray file does not darken the rest.
_MAX_CLIPPED_FRACTION = 0.01

ValueRanges = Mapping[str, Sequence[float]]  # black and white, by sample type


def measure_extent(values: np.ndarray | None) -> np.ndarray:
    """Return the EXTENT_DTYPE record of one image's `values`, which are None for 8 bits."""
    if values is None:
        return np.array((-1, True, 0, 0), EXTENT_DTYPE)
    is_float = values.dtype.kind == "f"
    # Elevation maps mark "no data" with the most extreme float.
    valid = values[np.abs(values) < 1e30] if is_float else values
    extrema = (valid.min(), valid.max()) if valid.size else (np.nan, np.nan)
    is_integral = not is_float or (valid == valid.round()).all()
    return np.array((SAMPLE_TYPES.index(values.dtype.name), is_integral, *extrema), EXTENT_DTYPE)


def _infer_range(extents: np.ndarray, is_float: bool) -> tuple[float, float]:
    """Values that fit a standard range keep that range. All others are min-max scaled."""
    if not len(extents := extents[~np.isnan(extents["low"])]):
        return 0, 1
    low = float(np.quantile(extents["low"], _MAX_CLIPPED_FRACTION, method="lower"))
    high = float(np.quantile(extents["high"], 1 - _MAX_CLIPPED_FRACTION, method="higher"))
    if not is_float:
        for white in (2**bits - 1 for bits in (8, 10, 12, 14, 16)):
            if low >= 0 and high <= white:
                return 0, white
    elif low >= -0.05 and 0.125 < high <= 1.05:  # allows for resampling overshoot
        return 0, 1
    elif low >= -12 and 1 < high <= 267 and (high > 230 or extents["is_integral"].all()):
        return 0, 255
    if low == high:
        return 0, max(high, 1)
    return low, high


def infer_value_ranges(extents: np.ndarray) -> ValueRanges:
    """Return one range for each sample type in `extents`, the EXTENT_DTYPE records of a dataset."""
    return {
        name: _infer_range(selected, name == "float32")
        for index, name in enumerate(SAMPLE_TYPES)
        if len(selected := extents[extents["type"] == index])
    }


def scale_to_uint8(values: np.ndarray, value_ranges: ValueRanges | None) -> np.ndarray:
    """Scale `values` by their type's entry in `value_ranges`, or else by their own range."""
    if not value_ranges or values.dtype.name not in value_ranges:
        value_ranges = infer_value_ranges(measure_extent(values)[None])
    black, white = value_ranges[values.dtype.name]
    with np.errstate(over="ignore"):
        scaled = (values - np.float32(black)) * np.float32(255 / (white - black))
    return np.asarray(np.nan_to_num(scaled).clip(0, 255).round(), np.uint8)
