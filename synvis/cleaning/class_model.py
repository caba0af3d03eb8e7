"""A leave-one-out softmax classifier, fitted to noisy labels.

A class's logit is its log frequency plus weighted terms: the image's z-score along the mean of the
class's other images, and its similarity to the class's name. Each also enters through asinh.
"""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import optimize
from scipy.special import expit, log_expit, ndtr

from synvis.cleaning.class_pairs import ImageClassPairs, MapBlocksFunction, sum_by_class
from synvis.cleaning.noise_config import CONFIG
from synvis.cleaning.projection import ProjectedTexts

_MAX_CANDIDATE_CLASSES = 4096  # keeps the time linear in the number of images
_MAX_FITTED_LOGITS = 1 << 22
_MAX_COEFFICIENT, _MAX_LOGIT_GAP, _EPSILON = 20, 60, 1e-9


class Terms(NamedTuple):
    """The terms of the logits of some images."""

    pairs: ImageClassPairs
    given: np.ndarray  # [terms, pairs]
    candidates: np.ndarray  # [terms, images, candidate classes]
    given_cells: tuple[np.ndarray, np.ndarray]  # where `candidates` repeats a given class


class ClassWeights(NamedTuple):
    """A non-negative value for each given class of some images, and for each other candidate."""

    images: np.ndarray  # of `given`
    given: np.ndarray  # [pairs]
    others: np.ndarray  # [images, candidate classes]; 0 for a given class

    def normalize(self) -> ClassWeights:
        """Return the values scaled to sum to 1 for each image."""
        totals = self.others.sum(axis=1) + np.bincount(self.images, self.given, len(self.others))
        scales = (1 / totals).astype(np.float32)
        return self._replace(
            given=self.given * scales[self.images], others=self.others * scales[:, None]
        )


def _compute_asinh(values: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """Several times faster than `np.arcsinh`, which has no AVX2 loop. `out` is not `values`."""
    result = np.asarray(np.multiply(values, values, out=out))
    result += 1
    np.sqrt(result, out=result)
    result += values
    return np.asarray(np.log(result, out=result))


def _sum_classes(
    pairs: ImageClassPairs, width: int, map_blocks: MapBlocksFunction
) -> tuple[np.ndarray, np.ndarray]:
    """Return each class's weighted sum of looks, and its total weight."""
    total_weights = np.bincount(pairs.classes, pairs.weights).astype(np.float32)
    sums = np.zeros((len(total_weights), width), np.float32)
    for classes, block_sums in map_blocks(sum_by_class, pairs, width):
        sums[classes] += block_sums
    return sums, total_weights


@dataclass(frozen=True)
class ClassModel:
    image_count: int
    look_variance: np.ndarray
    texts: ProjectedTexts | None
    sizes: np.ndarray  # each class's image count
    sums: np.ndarray  # [classes, look]
    total_weights: np.ndarray
    coefficients: np.ndarray  # of the terms

    @classmethod
    def from_blocks(
        cls,
        pairs: ImageClassPairs,
        look_variance: np.ndarray,
        texts: ProjectedTexts | None,
        map_blocks: MapBlocksFunction,
    ) -> ClassModel:
        """Sum each class's images. The coefficients are still to be fitted."""
        image_count, sizes = int(pairs.images[-1]) + 1, np.bincount(pairs.classes)
        sums = _sum_classes(pairs, len(look_variance), map_blocks)
        coefficients = np.ones(4 if texts else 2, np.float32)
        return cls(image_count, look_variance, texts, sizes, *sums, coefficients)

    def reweight_sums(self, pairs: ImageClassPairs, map_blocks: MapBlocksFunction) -> ClassModel:
        """Return the model with the class sums of `pairs`, which differ only in their weights."""
        sums, total_weights = _sum_classes(pairs, len(self.look_variance), map_blocks)
        return replace(self, sums=sums, total_weights=total_weights)

    @functools.cached_property
    def candidates(self) -> np.ndarray:
        """The most frequent classes, sorted. An image's given classes compete with these."""
        return np.sort(np.argsort(-self.sizes, kind="stable")[:_MAX_CANDIDATE_CLASSES])

    @functools.cached_property
    def priors(self) -> np.ndarray:
        return np.asarray(self.sizes / self.sizes.sum(), np.float32)

    def _scale_to_unit_variance(self, directions: np.ndarray) -> np.ndarray:
        """Scale each row, so that its product with a random look has a variance of 1."""
        variances = (directions * directions) @ self.look_variance
        return np.asarray(directions / np.sqrt(variances + _EPSILON)[:, None], np.float32)

    @functools.cached_property
    def _candidate_directions(self) -> np.ndarray:
        return self._scale_to_unit_variance(self.sums[self.candidates])

    @functools.cached_property
    def _candidate_texts(self) -> ProjectedTexts:
        assert self.texts
        return ProjectedTexts(*(column[self.candidates] for column in self.texts))

    def compute_terms(self, points: np.ndarray, pairs: ImageClassPairs) -> Terms:
        """Return the terms of `points`, each without its own contribution to its `pairs`."""
        looks, contents = np.split(points, [len(self.look_variance)], axis=1)
        images, classes, weights = pairs
        # Leaving an image out also moves the mean that the class's other looks were centred on.
        own_weights = weights - (self.total_weights[classes] - weights) / max(
            self.image_count - 1, 1
        )
        directions = self.sums[classes] - own_weights[:, None] * looks[images]
        given_z_scores = np.vecdot(looks[images], self._scale_to_unit_variance(directions))
        given = [given_z_scores, _compute_asinh(given_z_scores)]
        # Filled in place: temporary arrays of this size cost more than the arithmetic.
        shape = len(self.coefficients), len(points), len(self.candidates)
        candidates = np.empty(shape, np.result_type(points, np.float32))
        np.matmul(looks, self._candidate_directions.T, out=candidates[0])
        _compute_asinh(candidates[0], out=candidates[1])
        if self.texts:
            vectors, stds, means = self.texts
            z_scores = np.vecdot(contents[images], vectors[classes])
            given += [z_scores * stds[classes] + means[classes], _compute_asinh(z_scores)]
            vectors, stds, means = self._candidate_texts
            np.matmul(contents, vectors.T, out=candidates[2])
            _compute_asinh(candidates[2], out=candidates[3])
            candidates[2] *= stds
            candidates[2] += means
        is_candidate = np.isin(classes, self.candidates)
        cells = images[is_candidate], self.candidates.searchsorted(classes[is_candidate])
        return Terms(pairs, np.stack(given), candidates, cells)

    def compute_likelihoods(self, terms: Terms) -> ClassWeights:
        """Return the likelihood of each image under each class, up to a factor for each image."""
        given, images = self.coefficients @ terms.given, terms.pairs.images
        others = np.tensordot(self.coefficients, terms.candidates, 1)
        others[terms.given_cells] = -np.inf
        maxima = others.max(axis=1)
        np.maximum.at(maxima, images, given)
        others -= maxima[:, None]
        np.exp(others.clip(-_MAX_LOGIT_GAP, out=others), out=others)  # subnormal values are slow
        others[terms.given_cells] = 0
        return ClassWeights(images, np.exp((given - maxima[images]).clip(-_MAX_LOGIT_GAP)), others)

    def compute_posteriors(self, likelihoods: ClassWeights, classes: np.ndarray) -> ClassWeights:
        """Apply the priors to `likelihoods`, whose given classes are `classes`."""
        priors = self.priors[self.candidates]  # the candidates also represent all rarer classes
        return likelihoods._replace(
            given=likelihoods.given * self.priors[classes],
            others=likelihoods.others * (priors / priors.sum()),
        ).normalize()

    def compute_loss(self, terms: Terms, parameters: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the mean negative log-likelihood of the given classes, and its gradient.

        `parameters` is the log-odds that a label is drawn at random, then the coefficients.
        """
        model, classes = replace(self, coefficients=parameters[1:].astype("f")), terms.pairs.classes
        images, given, others = model.compute_posteriors(model.compute_likelihoods(terms), classes)
        right = log_expit(-parameters[0]) + np.log(given / self.priors[classes], dtype=float)
        log_likelihoods = np.logaddexp(right, log_expit(parameters[0]))
        responsibilities = np.exp(right - log_likelihoods)
        image_weights = np.bincount(images, responsibilities, len(others))
        gradient = terms.given @ (responsibilities - given * image_weights[images])
        gradient -= np.vecdot(terms.candidates, others) @ image_weights
        rate_gradient = np.sum(expit(-parameters[0]) - responsibilities)
        return -log_likelihoods.mean(), -np.array([rate_gradient, *gradient]) / len(classes)

    def fit_coefficients(self, points: np.ndarray, pairs: ImageClassPairs) -> ClassModel:
        """Fit to the leading `points` of a random sample, with their `pairs`."""
        span = slice(0, _MAX_FITTED_LOGITS // len(self.candidates))
        terms = self.compute_terms(points[span], pairs.select_images(span))
        # Where classes are separable, a small slope explains errors as well as an error rate does.
        # The bound is a fraction of the slope of two normal distributions, from the best labels.
        low, middle, high = np.quantile(terms.given[0], ndtr([0.2, 0.7, 1.2]))
        slope = CONFIG.min_slope_fraction * middle / ((high - low) ** 2 + 1 / terms.given.shape[1])
        lower_bounds = np.zeros(len(self.coefficients))
        lower_bounds[0] = min(slope, _MAX_COEFFICIENT) if slope > 1 else 0
        result = optimize.minimize(
            functools.partial(self.compute_loss, terms),
            [-2, *self.coefficients],
            jac=True,
            bounds=[(-10, 10), *((bound, _MAX_COEFFICIENT) for bound in lower_bounds)],
            tol=1e-8,
        )
        return replace(self, coefficients=result.x[1:].astype(np.float32))
