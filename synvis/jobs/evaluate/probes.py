"""Trains and scores each arm's probe in one pass over the features, which stay on the workers."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from synvis.datasets.labeled_images import FeatureReader, LabeledImages, index_labeled_images
from synvis.datasets.tag_images import TagImages
from synvis.evaluation import metrics
from synvis.evaluation.config import CONFIG
from synvis.evaluation.probe import ProbeProjection, RidgeSums, fit_probe
from synvis.jobs.evaluate.dataset import EvaluationDataset, get_labelled_mask, select_images
from synvis.results.outputs import JobOutput
from synvis.results.tagged_images import find_indices
from synvis.runtime import cluster


class ProbeResults(NamedTuple):
    images: np.ndarray  # the held-out image indices, in the order of `held_out`
    held_out: metrics.HeldOutSet
    scores_by_arm: dict[str, metrics.ProbeScores]
    penalty_by_arm: dict[str, float]


class _Shard(NamedTuple):
    read_features: FeatureReader
    label_parts: list[sparse.csr_array]  # each arm's training part, then its validation part
    is_held_out: np.ndarray


def _read_features(read_features: FeatureReader) -> list[np.ndarray]:
    return read_features()


def _sum_shard(shard: _Shard, projection: ProbeProjection) -> tuple[list[RidgeSums], np.ndarray]:
    points = projection.project_features(shard.read_features())
    sums = [RidgeSums.from_points(points, labels) for labels in shard.label_parts]
    return sums, points[shard.is_held_out]


def _fit_projection(features: LabeledImages, rows: np.ndarray) -> ProbeProjection:
    """Fit on a sample of the sorted `rows`, from few shards, since a row group is read whole."""

    def take_evenly(values: np.ndarray, max_count: int) -> np.ndarray:
        return values[np.linspace(0, len(values) - 1, min(len(values), max_count)).astype(int)]

    spans = np.array([span for span, _ in features.create_readers(rows)])
    rows = np.concatenate([rows[span] for span in take_evenly(spans, CONFIG.projection_shards)])
    shards = features.create_readers(take_evenly(rows, CONFIG.projection_images))
    parts = cluster.run_tasks("Sampling images", _read_features, [read for _, read in shards])
    return ProbeProjection.from_sample([np.vstack(part) for part in zip(*parts, strict=True)])


def run_probes(dataset: EvaluationDataset, extraction: JobOutput) -> ProbeResults:
    """Train a probe for each arm of `dataset` on the features in `extraction`, and score it."""
    features = index_labeled_images(TagImages(extraction.directory))
    table_uris = extraction.read_table(extraction.primary_table, ["uri"])["uri"].cast("string")
    row_by_image = find_indices(dataset.uris, table_uris)
    is_held_out = get_labelled_mask(dataset.held_out_labels)
    is_training = np.any(list(map(get_labelled_mask, dataset.labels_by_arm.values())), axis=0)
    images = np.flatnonzero(is_training | is_held_out)
    images = images[np.argsort(row_by_image[images])]
    projection = _fit_projection(features, np.sort(row_by_image[is_training]))

    is_validation = dataset.groups.select_validation()
    label_parts = [
        select_images(labels, mask)[images]
        for labels in dataset.labels_by_arm.values()
        for mask in (~is_validation, is_validation)
    ]
    shards = [
        _Shard(read_features, [part[span] for part in label_parts], is_held_out[images[span]])
        for span, read_features in features.create_readers(row_by_image[images])
    ]
    shape, point_parts = (projection.axes.shape[1], len(dataset.classes)), []
    totals = [RidgeSums.create_zeros(*shape) for _ in label_parts]
    for sums, points in cluster.run_tasks("Training probes", _sum_shard, shards, projection):
        point_parts.append(points.copy())  # a view would keep the whole result in the object store
        for total, addend in zip(totals, sums, strict=True):
            total.add_sums(addend)

    images = images[is_held_out[images]]
    weights = metrics.draw_resample_weights(dataset.groups.keys[images])
    held_out = metrics.HeldOutSet(np.vstack(point_parts), dataset.held_out_labels[images], weights)
    results = ProbeResults(images, held_out, {}, {})
    for arm in dataset.labels_by_arm:
        probe = fit_probe(totals.pop(0), totals.pop(0))
        results.scores_by_arm[arm] = metrics.score_probe(probe, held_out, dataset.metric)
        results.penalty_by_arm[arm] = probe.penalty
    return results
