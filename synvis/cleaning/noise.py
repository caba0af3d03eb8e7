"""Label noise detection: the probability that each image's class is correct, and a replacement.

A class is a synset. A label is right, a random error, or a confusion with a class that the image
resembles. Time is linear in the number of (image, class) pairs.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

from synvis.cleaning.class_model import ClassModel, ClassWeights
from synvis.cleaning.class_pairs import ImageClassPairs, MapBlocksFunction
from synvis.cleaning.label_suggestions import (
    LabelSuggestions,
    estimate_missing_counts,
    suggest_labels,
)
from synvis.cleaning.noise_config import CONFIG

_IMAGES_PER_BATCH, _EM_ITERATIONS = 256, 50
_MAX_PILOT_IMAGES = 1024


class PairEvidence(NamedTuple):
    """The class model's output for each (image, given class) pair."""

    lifts: np.ndarray  # the class's probability over its frequency
    confusion_ratios: np.ndarray  # the label's probability as a confusion over that as the truth
    rivals: np.ndarray  # the likeliest class that the image lacks
    rival_probabilities: np.ndarray


class _BlockResult(NamedTuple):
    evidence: PairEvidence
    suggestions: LabelSuggestions
    image_count: int


class NoisePredictions(NamedTuple):
    scores: np.ndarray
    is_noise: np.ndarray
    suggested_classes: np.ndarray  # -1 for none


def _compute_confusion_ratios(
    likelihoods: ClassWeights, classes: np.ndarray, model: ClassModel
) -> np.ndarray:
    """A confusion gives any class but the true one, by the square root of its likelihood.

    Its frequency follows the smaller of the two classes. Otherwise a rare class would be all
    confusions with a frequent one that looks the same.
    """
    images, given, others = likelihoods.normalize()
    errors = ClassWeights(images, np.sqrt(given), np.sqrt(others)).normalize()
    given_sizes = np.ones(len(others), np.float32)
    np.maximum.at(given_sizes, images, model.sizes[classes])
    others *= np.minimum(model.sizes[model.candidates].astype("f") / given_sizes[:, None], 1)
    others /= np.maximum(1 - errors.others, errors.given.min(initial=1))
    return np.asarray(others.sum(axis=1)[images] * errors.given / given)


def _concatenate_blocks(blocks: Iterable[_BlockResult]) -> _BlockResult:
    evidence, suggestions, image_count = [], [], 0
    for block in blocks:
        evidence.append(block.evidence)
        suggestions.append(
            block.suggestions._replace(images=block.suggestions.images + image_count)
        )
        image_count += block.image_count
    return _BlockResult(
        PairEvidence(*map(np.concatenate, zip(*evidence, strict=True))),
        LabelSuggestions(*map(np.concatenate, zip(*suggestions, strict=True))),
        image_count,
    )


def _classify_batch(
    points: np.ndarray, pairs: ImageClassPairs, model: ClassModel
) -> tuple[ClassWeights, ClassWeights, np.ndarray]:
    """Return the likelihoods and the posteriors of `points`, and the lifts of `pairs`."""
    likelihoods = model.compute_likelihoods(model.compute_terms(points, pairs))
    posteriors = model.compute_posteriors(likelihoods, pairs.classes)
    return likelihoods, posteriors, posteriors.given / model.priors[pairs.classes]


def _compute_block_lifts(
    points: np.ndarray, pairs: ImageClassPairs, model: ClassModel
) -> np.ndarray:
    """Return only the `lifts` of `_classify_block`."""
    lifts = []
    for start in range(0, len(points), _IMAGES_PER_BATCH):
        span = slice(start, start + _IMAGES_PER_BATCH)
        lifts.append(_classify_batch(points[span], pairs.select_images(span), model)[2])
    return np.concatenate(lifts)


def _classify_block(
    points: np.ndarray, pairs: ImageClassPairs, model: ClassModel, missing_counts: np.ndarray
) -> _BlockResult:
    def summarize_batch(start: int) -> _BlockResult:
        span = slice(start, start + _IMAGES_PER_BATCH)
        images, classes, _ = batch = pairs.select_images(span)
        likelihoods, posteriors, lifts = _classify_batch(points[span], batch, model)
        columns = posteriors.others.argmax(axis=1)[images]
        evidence = PairEvidence(
            lifts,
            _compute_confusion_ratios(likelihoods, classes, model),
            model.candidates[columns],
            posteriors.others[images, columns],
        )
        suggestions = suggest_labels(posteriors, model.candidates, missing_counts)
        return _BlockResult(evidence, suggestions, len(posteriors.others))

    return _concatenate_blocks(map(summarize_batch, range(0, len(points), _IMAGES_PER_BATCH)))


def fit_random_errors(lifts: np.ndarray, classes: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the rate of random errors, and each class's probability of being verifiable.

    The images of an unverifiable class, such as #instagood, are independent of it, so none of them
    is evidence of an error. How often that happens is fitted for each octave of class sizes.
    """
    octaves = np.log2(np.bincount(classes)).astype(int)
    rate, priors = 0.1, np.full(octaves.max() + 1, 0.5)
    for _ in range(_EM_ITERATIONS):
        likelihoods = rate + (1 - rate) * lifts.astype(float)
        unverifiable = expit(logit(priors[octaves]) - np.bincount(classes, np.log(likelihoods)))
        weights = 1 - unverifiable[classes]
        # The pseudo-counts make scarce data mean few errors and unverifiable classes.
        rate = (weights @ (rate / likelihoods) + 0.5) / (weights.sum() + 20)
        priors = (np.bincount(octaves, unverifiable) + 1.8) / (np.bincount(octaves) + 2)
    return rate, 1 - unverifiable


def _select_confusion_odds(
    flagging_odds: np.ndarray, classes: np.ndarray, has_names: bool
) -> np.ndarray:
    """Return each class's prior odds of a confusion. Those above `flagging_odds` flag a pair.

    Labels cannot tell confusions from overlap between classes, so the odds are not fitted. They
    are the highest that stay within a budget of flags, in the dataset and in each class. Among few
    classes, some confusions show as random errors, which therefore set the budget. Among many they
    do not, and a fixed budget applies if the names are there as independent evidence.
    """
    is_unflagged, class_count = flagging_odds > 0, classes.max() + 1
    visibility = CONFIG.few_classes / (CONFIG.few_classes + class_count)
    budget = visibility * CONFIG.confusions_per_random_error * (1 - is_unflagged.mean())
    budget += (1 - visibility) * has_names * CONFIG.confusion_budget
    values = np.append(flagging_odds[is_unflagged], np.inf)
    odds = np.quantile(values, min(budget, 1), method="lower")
    odds = min(odds, max(CONFIG.max_confusion_odds, budget))
    # Otherwise two classes that look the same would lose half of their images to each other.
    class_budgets = CONFIG.class_budget_factor * budget * np.bincount(classes)
    max_counts = class_budgets.astype(int) + CONFIG.class_budget_rows
    rows = np.flatnonzero(is_unflagged & (flagging_odds < odds))
    rows = rows[np.lexsort((flagging_odds[rows], classes[rows]))]
    ranks = np.arange(len(rows)) - classes[rows].searchsorted(classes[rows])
    first_excess_rows = rows[ranks == max_counts[classes[rows]]]
    class_odds = np.full(len(max_counts), odds)
    class_odds[classes[first_excess_rows]] = flagging_odds[first_excess_rows]
    return class_odds


def _combine_evidence(
    evidence: PairEvidence,
    pairs: ImageClassPairs,
    rate: float,
    verifiable: np.ndarray,
    model: ClassModel,
) -> NoisePredictions:
    images, classes, _ = pairs
    # Another class counts against a label only as far as the label's images have no second one.
    sole_counts = np.bincount(classes, np.bincount(images)[images] == 1)
    exclusivity = (verifiable * sole_counts / model.sizes)[classes]
    prior_odds, confusion_ratios = rate / (1 - rate), exclusivity * evidence.confusion_ratios
    priors = model.priors[classes].astype(float)
    random_odds = prior_odds * (1 / evidence.lifts - priors).clip(0)  # a random label may be right
    # However noisy the dataset, a row is kept if its image doubles the odds of its label.
    max_odds = max(1 / CONFIG.noise_threshold - 1, prior_odds / 2)
    flagging_odds = (max_odds - random_odds) / confusion_ratios.clip(1e-9)
    flagging_odds[verifiable[classes] < 0.5] = np.inf
    has_names = model.texts is not None
    confusion_odds = _select_confusion_odds(flagging_odds, classes, has_names)[classes]
    odds = random_odds + confusion_odds * confusion_ratios
    scores = verifiable[classes] / (1 + odds) + (1 - verifiable[classes]) * (1 - rate)
    is_noise = (confusion_odds > flagging_odds) & (scores < CONFIG.noise_threshold)
    has_replacement = is_noise & (exclusivity * evidence.rival_probabilities > 0.5)
    suggested_classes = np.where(has_replacement, evidence.rivals, -1)
    return NoisePredictions(scores.astype(np.float32), is_noise, suggested_classes)


def predict_refit(points: np.ndarray, pairs: ImageClassPairs, model: ClassModel) -> bool:
    """Return whether `predict_noise` is likely to reweight, from a random sample of `points`."""
    span = slice(0, _MAX_PILOT_IMAGES)
    pairs = pairs.select_images(span)
    lifts = _compute_block_lifts(points[span], pairs, model)
    classes = np.unique(pairs.classes, return_inverse=True)[1]
    return bool(fit_random_errors(lifts, classes)[0] > CONFIG.refit_rate)


def predict_noise(
    pairs: ImageClassPairs,
    model: ClassModel,
    map_blocks: MapBlocksFunction,
    map_all_blocks: MapBlocksFunction,
    expect_refit: bool = False,
) -> tuple[NoisePredictions, LabelSuggestions]:
    """Return the predictions for `pairs`, and the classes that images may lack.

    `map_blocks` covers the images of `pairs`, and `map_all_blocks` continues with unlabelled ones.
    With `expect_refit`, the first pass computes only what a refit needs. It changes no result.
    """
    missing_counts = estimate_missing_counts(np.bincount(pairs.images))

    def classify_images(pairs: ImageClassPairs, model: ClassModel) -> _BlockResult:
        return _concatenate_blocks(map_all_blocks(_classify_block, pairs, model, missing_counts))

    result = None if expect_refit else classify_images(pairs, model)
    if result is None:
        lifts = np.concatenate(list(map_blocks(_compute_block_lifts, pairs, model)))
    else:
        lifts = result.evidence.lifts
    rate, verifiable = fit_random_errors(lifts, pairs.classes)
    if rate > CONFIG.refit_rate:
        # Errors dilute the class means. Weights leak each image into its own evidence, so the
        # first pass keeps deciding the rate and which classes are verifiable.
        wrong = verifiable[pairs.classes] * rate / (rate + (1 - rate) * lifts)
        pairs = pairs._replace(weights=(1 - CONFIG.max_weight_loss * wrong).astype(np.float32))
        model, result = model.reweight_sums(pairs, map_blocks), None
    result = result or classify_images(pairs, model)
    predictions = _combine_evidence(result.evidence, pairs, rate, verifiable, model)
    return predictions, result.suggestions.discount_classes(verifiable)
