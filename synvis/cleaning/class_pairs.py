"""(image, class) pairs, and sums over them that workers compute block by block."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from synvis.clustering.aggregation import RowsByLabel, aggregate_by_label

# Yields function(points, pairs, *shared) for each block of images, with the block's own pairs.
MapBlocksFunction = Callable[..., Iterable[Any]]


class ImageClassPairs(NamedTuple):
    """Distinct pairs, sorted by image."""

    images: np.ndarray
    classes: np.ndarray
    weights: np.ndarray  # in the class's sum

    @classmethod
    def from_indices(cls, images: np.ndarray, classes: np.ndarray) -> ImageClassPairs:
        return cls(images, classes, np.ones(len(images), np.float32))

    def select_pairs(self, selection: np.ndarray | slice) -> ImageClassPairs:
        return ImageClassPairs(*(column[selection] for column in self))

    def select_images(self, span: slice) -> ImageClassPairs:
        """Return the pairs of the images in `span`, which are renumbered from 0."""
        pairs = self.select_pairs(slice(*self.images.searchsorted([span.start, span.stop])))
        return pairs._replace(images=pairs.images - span.start)

    def take_images(self, indices: np.ndarray) -> ImageClassPairs:
        """Return the pairs of the distinct images `indices`, renumbered in that order."""
        new_indices = np.full(self.images[-1] + 1, -1)
        new_indices[indices] = np.arange(len(indices))
        pairs = self._replace(images=new_indices[self.images])
        pairs = pairs.select_pairs(pairs.images >= 0)
        return pairs.select_pairs(np.argsort(pairs.images, kind="stable"))


def sum_by_class(
    points: np.ndarray, pairs: ImageClassPairs, width: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the classes in `pairs`, and each one's weighted sum of `points[:, :width]`."""
    classes, class_indices = np.unique(pairs.classes, return_inverse=True)
    rows = RowsByLabel.from_pairs(class_indices, pairs.images, len(classes), pairs.weights)
    sums = np.zeros((len(classes), width), np.result_type(points, pairs.weights))
    aggregate_by_label(points[:, :width], rows, sums)
    return classes, sums
