"""Selects the held-out images and each arm's training rows, all in the export's label space."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from synvis.errors import TooFewRowsError
from synvis.evaluation import metrics
from synvis.evaluation.config import CONFIG
from synvis.evaluation.holdout import ImageGroups
from synvis.jobs.evaluate.trusted_labels import TrustedCells, match_trusted_cells
from synvis.results.tagged_images import TagStatus, find_indices
from synvis.review.corrected import CorrectedResults
from synvis.review.protected_splits import ImageSplits
from synvis.review.training_set import TrainingRows
from synvis.store.feature_index import hash_uris

RAW, CLEANED = "raw", "cleaned"
TRUSTED_LABELS, SPLITS, HOLDOUT = "trusted labels", "splits", "holdout"


class EvaluationDataset(NamedTuple):
    """Images index `uris`. A label matrix is bool [images, classes], with empty unused rows."""

    uris: pa.Array
    classes: pa.Array
    groups: ImageGroups
    labels_by_arm: dict[str, sparse.csr_array]  # the training rows
    held_out_labels: sparse.csr_array
    metric: str
    held_out_source: str
    splits: list[str]  # the validation and test splits
    held_out_noise: float | None  # the flagged fraction of the rows; None for trusted labels
    unsampled_count: int  # held-out images that are not scored
    leak_count: int  # images that no arm trains on, because they duplicate a held-out one
    merged_tag_count: int  # tags beyond the first of each class


def create_label_matrix(
    images: np.ndarray, classes: np.ndarray, shape: tuple[int, int]
) -> sparse.csr_array:
    """Return the label matrix of the (image, class) pairs whose class is not -1."""
    pairs = images[classes >= 0], classes[classes >= 0]
    return sparse.csr_array((np.ones(len(pairs[0]), bool), pairs), shape)


def get_labelled_mask(labels: sparse.csr_array) -> np.ndarray:
    return np.asarray(np.diff(labels.indptr) > 0)


def select_images(labels: sparse.csr_array, mask: np.ndarray) -> sparse.csr_array:
    """Return `labels` with the rows outside `mask` emptied."""
    images, classes = labels.nonzero()
    return create_label_matrix(images, np.where(mask[images], classes, -1), labels.shape)


def _list_classes(
    results: CorrectedResults, rows: TrainingRows, is_reserved: np.ndarray
) -> tuple[pa.Array, dict[str, int]]:
    """Return the export's sorted labels, and each tag's class index.

    Omits the tags that the user excluded, which `rows.label_by_tag` retains if they are integers
    or have a row among the images in `is_reserved`.
    """
    excluded_tags = set(results.dropped_tags)
    if non_visual_rows := rows.dropped.filter(pc.field("reason") == "not visual"):
        is_training = ~is_reserved[find_indices(rows.kept["uri"], results.images.uris)]
        training_labels = set(rows.kept["label"].filter(is_training).unique().to_pylist())
        tags = non_visual_rows["tag"].unique().to_pylist()
        excluded_tags |= {tag for tag in tags if rows.label_by_tag.get(tag) not in training_labels}
    label_by_tag = {t: label for t, label in rows.label_by_tag.items() if t not in excluded_tags}
    index_by_label = {label: n for n, label in enumerate(sorted({*label_by_tag.values()}))}
    class_by_tag = {tag: index_by_label[label] for tag, label in label_by_tag.items()}
    return pa.array(list(index_by_label), pa.string()), class_by_tag


def _group_images(results: CorrectedResults) -> ImageGroups:
    """Key the images by their portable names, so that moving the project changes no holdout."""
    names = results.stored.get_portable_names(results.stored.image_metadata)
    originals = results.duplicates.map_to_originals(len(names))
    return ImageGroups.from_hashes(hash_uris(pa.array(names, pa.string())), originals)


def _require_enough(count: int, minimum: int, noun: str) -> None:
    if count < minimum:
        raise TooFewRowsError(f"too few {noun} to evaluate: {count:,}, where {minimum} are needed")


def build_dataset(
    results: CorrectedResults, rows: TrainingRows, trusted: tuple[TrustedCells, str] | None = None
) -> EvaluationDataset:
    """Compare the input rows of `results` with the export's `rows`.

    `trusted` is the content and the location of --trusted-labels. Raises TooFewRowsError.
    """
    images, input_images = results.images, results.stored.images
    splits = ImageSplits.from_results(results.stored, None)  # held out whatever --clean-splits is
    is_reserved = splits.is_protected.copy()
    classes, class_by_tag = _list_classes(results, rows, is_reserved)
    _require_enough(len(classes), 2, "classes")
    shape, groups = (len(images.uris), len(classes)), _group_images(results)
    tag_classes = np.array([class_by_tag.get(tag, -1) for tag in images.tags])
    raw = create_label_matrix(input_images.image, tag_classes[input_images.tag], shape)
    cleaned = create_label_matrix(
        find_indices(rows.kept["uri"], images.uris),
        find_indices(rows.kept["label"], classes),
        shape,
    )
    # Decisions change held-out labels, as they do in an export. Predictions never do.
    decided_classes = np.where(images.status == TagStatus.DROP, -1, tag_classes[images.tag])
    truth = create_label_matrix(images.image, decided_classes, shape)
    if trusted:
        class_by_name = {label: n for n, label in enumerate(classes.to_pylist())} | class_by_tag
        pairs = match_trusted_cells(trusted[0], results.stored, class_by_name, trusted[1])
        truth = create_label_matrix(*pairs, shape)
        source, is_candidate = TRUSTED_LABELS, get_labelled_mask(truth)
    else:
        source, is_candidate = SPLITS, is_reserved & get_labelled_mask(truth)
        if groups.count_groups(is_candidate) < CONFIG.min_images:  # as with an unlabelled split
            source = HOLDOUT
            is_candidate |= groups.select_holdout() & get_labelled_mask(truth)
    _require_enough(
        groups.count_groups(is_candidate), CONFIG.min_images, "distinct held-out images"
    )

    metric = metrics.select_metric(truth[np.flatnonzero(is_candidate)])
    limit = CONFIG.max_accuracy_images if metric == metrics.ACCURACY else CONFIG.max_ranking_images
    is_scored = np.zeros(shape[0], bool)
    is_scored[groups.sample_images(is_candidate, limit)] = True
    held_out_labels = select_images(truth, is_scored)
    _require_enough(len(np.unique(held_out_labels.indices)), 2, "held-out classes")
    is_reserved |= is_scored if source == HOLDOUT else is_candidate
    is_training = ~groups.expand_to_groups(is_reserved)
    is_labelled = get_labelled_mask(raw)
    training_count = groups.count_groups(is_training & is_labelled)
    _require_enough(training_count, CONFIG.min_images, "distinct training images")

    held_out_status = images.status[is_scored[images.image] & (decided_classes >= 0)]
    return EvaluationDataset(
        images.uris,
        classes,
        groups,
        {RAW: select_images(raw, is_training), CLEANED: select_images(cleaned, is_training)},
        held_out_labels,
        metric,
        source,
        splits.protected_names,
        None if trusted else float(np.mean(held_out_status == TagStatus.NOISE)),
        int(np.sum(is_reserved & is_candidate & ~is_scored)),
        int(np.sum(is_labelled & ~is_training & ~is_reserved)),
        len(class_by_tag) - len(classes),
    )
