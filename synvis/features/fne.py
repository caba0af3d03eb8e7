"""The Full-Network Embedding (FNE): feature standardisation and ternary discretisation.

Garcia-Gasulla et al., "An Out-of-the-box Full-network Embedding for Convolutional Neural Networks"
(2018).
"""

from dataclasses import dataclass

import numpy as np

VGG16_LAYERS = {
    "conv1_1": 64, "conv1_2": 64, "conv2_1": 128, "conv2_2": 128,
    "conv3_1": 256, "conv3_2": 256, "conv3_3": 256,
    "conv4_1": 512, "conv4_2": 512, "conv4_3": 512,
    "conv5_1": 512, "conv5_2": 512, "conv5_3": 512,
    "fc6": 4096, "fc7": 4096,
}  # fmt: skip
FNE_DIM = sum(VGG16_LAYERS.values())


@dataclass(frozen=True)
class Moments:
    """Count, mean and summed squared deviations of each feature. Shards merge with `+`."""

    count: int
    mean: np.ndarray
    squared_deviations: np.ndarray

    @classmethod
    def from_activations(cls, activations: np.ndarray) -> Moments:
        """Compute the moments of `activations` [images, features], with at least one image."""
        centred = activations.astype(np.float64)
        mean = centred.mean(axis=0)
        centred -= mean
        return cls(len(activations), mean, np.einsum("ij,ij->j", centred, centred))

    def __add__(self, other: Moments) -> Moments:
        # Chan's update: unlike raw sums of squares, it gives a constant feature zero variance.
        count, delta = self.count + other.count, other.mean - self.mean
        squared_deviations = (
            self.squared_deviations
            + other.squared_deviations
            + delta**2 * (self.count * other.count / count)
        )
        return Moments(count, self.mean + delta * (other.count / count), squared_deviations)

    def compute_statistics(self) -> Statistics:
        std = np.sqrt(self.squared_deviations / self.count)
        return Statistics(self.mean.astype(np.float32), std.astype(np.float32))


@dataclass(frozen=True)
class Statistics:
    """Each feature's mean and population standard deviation over a dataset."""

    mean: np.ndarray
    std: np.ndarray

    def compute_z_scores(self, activations: np.ndarray) -> np.ndarray:
        """Return the z-scores of `activations` [images, features], or 0 for a constant feature."""
        z_scores = activations - self.mean
        z_scores /= np.where(self.std > 0, self.std, np.inf)
        return z_scores


def discretise_z_scores(z_scores: np.ndarray, low: float, high: float) -> np.ndarray:
    """Map `z_scores` to +1 above `high`, -1 below `low`, and 0 otherwise."""
    return (z_scores > high).view(np.int8) - (z_scores < low).view(np.int8)


def compute_embedding(
    activations: np.ndarray, statistics: Statistics, low: float, high: float
) -> np.ndarray:
    """Standardise `activations` with `statistics`, and discretise them at `low` and `high`."""
    return discretise_z_scores(statistics.compute_z_scores(activations), low, high)


def _flip_negative_magnitudes(bits: np.ndarray) -> np.ndarray:
    """Convert between float16 bit patterns and int16 keys that sort as the floats do."""
    return np.asarray(bits ^ (bits >> 15 & 0x7FFF))


class Float16Discretiser:
    """Returns exactly what `compute_embedding` does for finite float16 activations, but faster.

    The embedding is monotonic in each activation, so it takes only two integer comparisons.
    """

    def __init__(self, statistics: Statistics, low: float, high: float) -> None:
        # A binary search for each feature's greatest key that gives -1, and at most 0.
        max_key, max_values = int(np.finfo(np.float16).max.view(np.int16)), np.array([[-1], [0]])
        limits = np.full((2, len(statistics.mean)), -max_key - 2)  # below every finite value's key
        for bit in reversed(range(16)):
            keys = (limits + (1 << bit)).clip(max=max_key)
            activations = _flip_negative_magnitudes(keys.astype(np.int16)).view(np.float16)
            with np.errstate(over="ignore"):  # an infinite z-score compares correctly
                values = compute_embedding(activations.astype(np.float32), statistics, low, high)
            limits = np.where(values <= max_values, keys, limits)
        self._limits = limits.astype(np.int16)

    def __call__(self, activations: np.ndarray) -> np.ndarray:
        keys = _flip_negative_magnitudes(activations.view(np.int16))
        return (keys > self._limits[1]).view(np.int8) - (keys <= self._limits[0]).view(np.int8)


def is_ternary(values: np.ndarray) -> bool:
    """Return whether `values` contains only -1, 0 and 1."""
    if values.dtype.kind not in "biuf" or not (values.min() >= -1 and values.max() <= 1):
        return False
    return values.dtype.kind != "f" or bool((values == values.round()).all())
