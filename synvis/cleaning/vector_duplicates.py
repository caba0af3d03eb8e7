"""Groups duplicates by their vectors alone, for images that have no file.

Two images are duplicates if their vectors are identical, or far closer to each other than to
their other neighbors. The rule does not depend on the vectors' offset or scale.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from synvis.clustering.nearest_search import find_cosine_neighbors

_ROWS_PER_BATCH, _OFFSET_PER_NORM = 4096, 4


@dataclass(frozen=True)
class VectorDuplicateConfig:
    """The closest distinct photos have a ratio of 0.36, in the ResNet-50 and SigLIP features of
    imagenet_real, photos, corel and cifar10n."""

    sketch_width: int = 128  # wider vectors are projected at random
    reference_rank: int = 3  # of the neighbor that measures a neighborhood; the largest group
    max_distance_ratio: float = 0.25  # of a pair's distance to each one's reference neighbor
    max_chance_pairs: float = 0.01  # expected in a dataset of locally uniform points
    neighbor_count: int = 8
    max_exact_count: int = 50_000
    probe_count: int = 8


CONFIG = VectorDuplicateConfig()


def create_sketch_matrix(width: int) -> np.ndarray:
    """Return a seeded projection [width, sketch width] that approximately preserves distances."""
    if width <= CONFIG.sketch_width:
        return np.eye(width, dtype=np.float32)
    matrix = np.random.default_rng(0).standard_normal((width, CONFIG.sketch_width))
    return (np.linalg.qr(matrix)[0] * (width / CONFIG.sketch_width) ** 0.5).astype(np.float32)


def find_sketch_neighbors(sketches: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the neighbors [rows, k] of the centered `sketches`, and their sorted distances."""
    # With a large constant column, the cosine orders neighbors as the Euclidean distance does.
    offset = _OFFSET_PER_NORM * np.linalg.norm(sketches) / len(sketches) ** 0.5
    points = np.pad(sketches, ((0, 0), (0, 1)), constant_values=offset)
    neighbors = find_cosine_neighbors(
        points, CONFIG.neighbor_count, CONFIG.max_exact_count, CONFIG.probe_count
    ).points
    distances = np.empty(neighbors.shape, np.float32)
    for start in range(0, len(sketches), _ROWS_PER_BATCH):
        span = slice(start, start + _ROWS_PER_BATCH)
        distances[span] = np.linalg.norm(sketches[neighbors[span]] - sketches[span, None], axis=2)
    distances[neighbors < 0] = np.nan
    order = distances.argsort(axis=1)
    return np.take_along_axis(neighbors, order, 1), np.take_along_axis(distances, order, 1)


def _compute_max_ratio(distances: np.ndarray) -> float:
    """Lower the ratio for data of a low intrinsic dimension, which has close pairs by chance.

    In d dimensions, the neighbor count grows with distance ** d, which gives both an estimate of d
    and the probability of a ratio.
    """
    with np.errstate(divide="ignore", invalid="ignore"):
        growth = np.nanmedian(distances[:, -1] / distances[:, CONFIG.neighbor_count // 2 - 1])
    probability = CONFIG.max_chance_pairs / (len(distances) * CONFIG.reference_rank)
    return float(min(probability ** np.log2(growth), CONFIG.max_distance_ratio))


def assign_kept_vectors(sketches: np.ndarray) -> np.ndarray:
    """Return the first index of each row's group in `sketches`, which are of distinct vectors."""
    if len(sketches) <= CONFIG.neighbor_count:
        return np.arange(len(sketches))
    neighbors, distances = find_sketch_neighbors(sketches)
    radii = _compute_max_ratio(distances) * distances[:, CONFIG.reference_rank - 1]
    first, ranks = np.nonzero(distances < np.minimum(radii[:, None], radii[neighbors]))
    adjacency = sparse.coo_array(
        (np.ones(len(first)), (first, neighbors[first, ranks])), (len(sketches),) * 2
    )
    labels = sparse.csgraph.connected_components(adjacency, directed=False)[1]
    return np.asarray(np.unique(labels, return_index=True)[1][labels])
