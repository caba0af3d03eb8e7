"""Image features and visual distances, computed in the calling process."""

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Literal

import numpy as np
from numpy.typing import ArrayLike

from synvis.api.arguments import Location, convert_to_list
from synvis.errors import SynvisError, require
from synvis.jobs.extract.settings import ExtractSettings
from synvis.lookup.results import compute_fne_z_scores, discretise_fne_scores
from synvis.models.feature_sets import FNE, RESNET
from synvis.results.outputs import Outputs
from synvis.store import storage

if TYPE_CHECKING:
    from synvis.models.local_inference import ImageInput

Device = Literal["cpu", "cuda"]


def _to_image_list(images: Iterable[ImageInput]) -> list[ImageInput]:
    is_single_item = isinstance(images, np.ndarray) and images.ndim < 4 and images.dtype == np.uint8
    require(not is_single_item, "expected a list of images, not a single image")
    return convert_to_list(images, "images")


def resnet_features(
    images: Iterable[ImageInput],
    backbone: str = ExtractSettings.backbone,
    weights: Location | None = None,
    device: Device = "cpu",
) -> np.ndarray:
    """Return the pooled output of the timm `backbone`, float32 [images, dim], as `extract` does.

    Each of `images` is a path or URI, a file's bytes, a PIL image, or uint8 [height, width, 3].
    `weights` is a safetensors file that replaces the published weights.
    """
    from synvis.models.local_inference import compute_network_outputs
    from synvis.models.networks import resolve_network

    image_list, weights_location = (
        _to_image_list(images),
        weights and storage.locate_input(os.fspath(weights)),
    )
    return compute_network_outputs(
        image_list, resolve_network(RESNET.name, backbone, weights_location or None), device
    )


def fne_features(
    images: Iterable[ImageInput], statistics: Location | None = None, device: Device = "cpu"
) -> np.ndarray:
    """Return the Full-Network Embedding of `images`, int8 [images, 12416] of -1, 0 and 1.

    `statistics` is an output directory of `extract` or `run`, whose weights, statistics and
    thresholds are used. Without it, `images` are standardised by their own statistics and are
    comparable only with each other.
    """
    image_list = _to_image_list(images)
    if statistics is not None:
        extraction = Outputs(os.fspath(statistics)).get_output("extract")
        return discretise_fne_scores(
            compute_fne_z_scores(image_list, extraction, device), extraction
        )
    from synvis.features.fne import Moments, compute_embedding
    from synvis.models.local_inference import compute_network_outputs
    from synvis.models.networks import resolve_network

    require(len(image_list) > 1, "cannot standardise fewer than 2 images; give `statistics`")
    activations = compute_network_outputs(
        image_list, resolve_network(FNE.name, FNE.model, None), device
    )
    thresholds = ExtractSettings.fne_low, ExtractSettings.fne_high
    return compute_embedding(
        activations, Moments.from_activations(activations).compute_statistics(), *thresholds
    )


def _to_ternary_matrix(values: ArrayLike) -> np.ndarray:
    from synvis.features.fne import is_ternary

    try:
        array = np.atleast_2d(np.asarray(values))
    except ValueError as error:
        raise SynvisError("the vectors have mixed lengths") from error
    require(array.ndim == 2 and array.size, f"expected [vectors, features], not {array.shape}")
    require(is_ternary(array), "FNE values must be -1, 0 or 1")
    return np.ascontiguousarray(array, np.int8)


def representative(fne: ArrayLike) -> np.ndarray:
    """Return the per-feature mode of one label's `fne` [images, features]. Ties give 0."""
    from synvis.distance import representatives

    return representatives.representative(_to_ternary_matrix(fne))


def visual_distance(a: ArrayLike, b: ArrayLike | None = None) -> np.ndarray:
    """Return the Jaccard distances of the +1 features between rows of `a` and `b` (default `a`).

    The result is float32 [rows of a, rows of b]. The axis of a 1-D argument is dropped.
    """
    from synvis.distance.points import compute_point_distances, encode_points

    b = a if b is None else b
    left, right = _to_ternary_matrix(a), _to_ternary_matrix(b)
    dims = left.shape[1], right.shape[1]
    require(dims[0] == dims[1], f"the vectors have mixed lengths: {dims}")
    distances = compute_point_distances(
        encode_points(left, "jaccard"), encode_points(right, "jaccard"), "jaccard"
    )
    return distances.reshape(np.shape(a)[:-1] + np.shape(b)[:-1])[()]
