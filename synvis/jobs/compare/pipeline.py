"""The `compare` job: the experiments that the visual-distance paper proposes."""

import dataclasses
import functools
import itertools
import logging
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import sparse
from sklearn.metrics import adjusted_rand_score, normalized_mutual_info_score

from synvis.clustering import cuts
from synvis.clustering.layouts import MAX_LANDMARKS, Landmarks, compute_layout_columns
from synvis.clustering.metric import Metric, Subset, sample_sorted_indices
from synvis.clustering.nearest_search import find_nearest_neighbors
from synvis.distance.correlation import compute_mantel_p_value
from synvis.distance.hypotheses import Rows
from synvis.errors import reject_unused_settings, require
from synvis.jobs import artifacts
from synvis.jobs.compare import image_analysis
from synvis.jobs.compare.references import Reference, open_reference
from synvis.jobs.compare.settings import CompareSettings
from synvis.jobs.compare.tiled_correlation import Matrices, compare_matrices
from synvis.jobs.distance.groups import build_membership_matrix
from synvis.jobs.lifecycle import Output, build_recipe
from synvis.models.feature_sets import FNE
from synvis.models.weights.identity import compute_model_digest
from synvis.results.outputs import Outputs
from synvis.results.stored_distances import StoredDistances, describe_distances, open_distances
from synvis.runtime import cluster
from synvis.runtime.sharded_linkage import (
    GRAPH_NEIGHBORS,
    choose_linkage,
    compute_graph_linkage,
    compute_sharded_linkage,
)
from synvis.store import storage, tables
from synvis.store.feature_table import FeatureTable
from synvis.store.pair_tiles import check_disk_space
from synvis.store.runs import compute_digest

logger = logging.getLogger(__name__)

_MAX_MANTEL_LABELS = 1000
_MAX_SAMPLE_PAIRS = 5000


def _has_hypernyms(visual: StoredDistances) -> bool:
    return bool(visual.run and visual.run["settings"]["hypernyms"])


def _find_overlapping_pairs(labels: list[str]) -> sparse.csr_array:
    """Return a [labels, labels] mask of the pairs whose hypernym groups share a label."""
    from synvis.tag_files import wordnet, wordnet_taxonomy

    descendants = wordnet_taxonomy.group_by_hypernym(wordnet.find_nouns(labels))
    index_by_label = {label: index for index, label in enumerate(labels)}
    membership = build_membership_matrix(
        [descendants.get(label, []) for label in labels], index_by_label
    )
    return sparse.csr_array(membership.T @ membership)


def _sample_matrices(
    matrices: Matrices, seed: int
) -> tuple[pa.Array, dict[str, np.ndarray], np.ndarray]:
    """Sample labels, and return them with their distance matrices and the mask of valid pairs."""
    subset = matrices.select_labels(
        sample_sorted_indices(len(matrices.labels), _MAX_MANTEL_LABELS, seed)
    )
    blocks, pair_mask = subset.compute_tiles(range(len(subset.labels)), range(len(subset.labels)))
    assert pair_mask is not None  # a tile on the diagonal
    return subset.labels, blocks, pair_mask


def _run_mantel_tests(matrices: Matrices, settings: CompareSettings) -> Rows:
    labels, blocks, pair_mask = _sample_matrices(matrices, settings.seed)
    visual, *references = blocks.values()
    sample_columns = {
        "mantel_labels": len(labels),
        "mantel_sampled": len(labels) < len(matrices.labels),
    }
    rows = []
    for reference in references:
        fixed, permuted = (visual, reference) if matrices.is_complete else (reference, visual)
        fixed = np.where(pair_mask.T, fixed, np.nan)
        rows.append(
            {
                "mantel_p": compute_mantel_p_value(
                    fixed, permuted, settings.permutations, settings.seed
                )
            }
        )
    return [row | sample_columns for row in rows]


def _build_disagreement_rows(extremes: np.ndarray, matrices: Matrices, names: list[str]) -> Rows:
    points, inverse = np.unique(extremes[:, 1:].astype(int), return_inverse=True)
    blocks = {
        name: metric.compute_block(points, points) for name, metric in matrices.metrics.items()
    }
    rows = [
        {
            "kind": "look alike" if rank_difference < 0 else "look different",
            "label_a": matrices.labels[points[a]].as_py(),
            "label_b": matrices.labels[points[b]].as_py(),
            "synset_a": names[points[a]],
            "synset_b": names[points[b]],
            **{name: float(block[a, b]) for name, block in blocks.items()},
            "gap": abs(rank_difference),
        }
        for rank_difference, (a, b) in zip(extremes[:, 0], inverse.reshape(-1, 2), strict=True)
    ]
    return sorted(rows, key=lambda row: (row["kind"], -row["gap"]))


def _sample_pairs(matrices: Matrices, seed: int) -> Rows:
    """Return the pairs to plot: all of them, or a uniform sample within a sample of the labels."""
    labels, blocks, pair_mask = _sample_matrices(matrices, seed)
    sample_indices = sample_sorted_indices(int(pair_mask.sum()), _MAX_SAMPLE_PAIRS, seed)
    a, b = (axis_indices[sample_indices] for axis_indices in np.nonzero(pair_mask))
    columns = {"label_a": labels.take(a), "label_b": labels.take(b)}
    columns |= {name: block[a, b] for name, block in blocks.items()}
    sampled = len(sample_indices) < np.count_nonzero(pair_mask) or len(labels) < len(
        matrices.labels
    )
    return pa.table(columns | {"sampled": np.full(len(sample_indices), sampled)}).to_pylist()


def _analyse_subtrees(
    matrices: Matrices, reference: Reference, settings: CompareSettings
) -> dict[str, Rows]:
    rows_by_table: dict[str, Rows] = defaultdict(list)
    subsets = [
        (name, matrices.select_labels(points)) for name, points in reference.subtrees.items()
    ]
    for subtree, subset in [("all", matrices), *subsets]:
        correlations, extremes = compare_matrices(subset)
        for row, mantel_row in zip(correlations, _run_mantel_tests(subset, settings), strict=True):
            rows_by_table["correlations"].append({"subtree": subtree, **row, **mantel_row})
        if subset is matrices:
            rows_by_table["disagreements"] = _build_disagreement_rows(
                extremes, matrices, list(reference.nodes.values())
            )
            rows_by_table["pair_sample"] = _sample_pairs(matrices, settings.seed)
        for measure, metric in subset.metrics.items() if subset.is_complete else ():
            layout = pa.table(
                {"label": subset.labels, **compute_layout_columns(Landmarks.from_metric(metric))}
            )
            metadata = {"subtree": subtree, "measure": measure}
            sampled = {"sampled": len(subset.labels) > MAX_LANDMARKS}
            rows_by_table["layouts"] += [metadata | row | sampled for row in layout.to_pylist()]
    return rows_by_table


def _compare_clusterings(
    matrices: Matrices, cluster_count: int | None, linkage: str
) -> dict[str, Rows]:
    partitions = {}
    for measure, metric in matrices.metrics.items():
        if linkage == "exact":
            tree = compute_sharded_linkage(metric)
        else:
            map_function = functools.partial(cluster.run_tasks, "Neighbours")
            tree = compute_graph_linkage(
                metric, find_nearest_neighbors(metric, GRAPH_NEIGHBORS, map_function)
            )
        if cluster_count is None:
            landmarks = Landmarks.from_metric(metric)
            cluster_count = (
                int(cuts.select_best_cut(tree, landmarks.distances, landmarks.points).max()) + 1
            )
        partitions[measure] = cuts.cut_by_count(tree, cluster_count)
    return {
        "clusters": [
            {"measure": measure, "label": label, "cluster": cluster}
            for measure, clusters in partitions.items()
            for label, cluster in zip(matrices.labels.to_pylist(), clusters, strict=True)
        ],
        "agreement": [
            {
                "measure_a": a,
                "measure_b": b,
                "clusters": cluster_count,
                "ari": adjusted_rand_score(partitions[a], partitions[b]),
                "nmi": normalized_mutual_info_score(partitions[a], partitions[b]),
            }
            for a, b in itertools.combinations(partitions, 2)
        ],
    }


def _open_features(visual: StoredDistances, settings: CompareSettings) -> FeatureTable | None:
    if settings.taxonomy or settings.against:
        return None
    if settings.features:
        return FeatureTable(settings.features, FNE.name)
    if visual.run:
        extraction = Outputs(visual.directory).find_extraction()
        if extraction and extraction.list_table_files(FNE.name):
            return FeatureTable(extraction.directory, FNE.name)
    logger.warning("Skipping the hypothesis tests, which need an fne table as --features")
    return None


def _build_matrices(
    visual: StoredDistances, reference: Reference, output: Output, settings: CompareSettings
) -> Matrices:
    matched_indices = visual.find_label_indices(list(reference.nodes))
    metrics: dict[str, Metric] = {
        "visual": Subset(visual.metric, matched_indices),
        **reference.metrics,
    }
    excluded = None
    if _has_hypernyms(visual):
        excluded = _find_overlapping_pairs(visual.labels)[matched_indices][:, matched_indices]
        logger.warning(
            f"Skipping {sparse.triu(excluded, 1).nnz:,} pairs that share images by --hypernyms"
        )
    pairs_directory = output.get_staged_path("lexical_distances")
    should_write_pairs = settings.pairs and check_disk_space(
        pairs_directory, len(matched_indices), len(metrics), settings.skip_large_pairs
    )
    max_distances, labels = (
        (visual.max_distance, reference.max_distance),
        pa.array(reference.nodes, pa.string()),
    )
    return Matrices(
        metrics,
        labels,
        max_distances,
        excluded,
        reference.is_complete,
        pairs_directory if should_write_pairs else None,
    )


def _run_comparison(
    visual: StoredDistances,
    features: FeatureTable | None,
    output: Output,
    settings: CompareSettings,
) -> dict[str, Any]:
    with output.time_stage("reference"):
        reference = open_reference(visual.labels, settings)
    nodes, tree = reference.nodes, reference.tree
    require((settings.clusters or 0) <= len(nodes), "--clusters exceeds the number of labels")
    reject_unused_settings(
        settings, not reference.is_complete, "unless every pair is rated", "clusters"
    )
    require(
        not features or nodes.keys() & features.image_counts, "--features has no matching label"
    )
    matrices = _build_matrices(visual, reference, output, settings)
    rows_by_table: dict[str, Rows] = {
        "unmatched": [{"label": n, "reason": reason} for n, reason in reference.unmatched.items()]
    }
    stages: dict[str, Callable[[], dict[str, Rows]]] = {
        "correlations": lambda: _analyse_subtrees(matrices, reference, settings)
    }
    linkage = choose_linkage(len(nodes)) if reference.is_complete else None
    if linkage:
        previous_cluster_count = visual.run and min(visual.run["counts"]["clusters"], len(nodes))
        cluster_count = settings.clusters or previous_cluster_count or None
        stages["clusters"] = lambda: _compare_clusterings(matrices, cluster_count, linkage)
    if tree:
        families = dict(zip(nodes, tree.find_families(list(nodes.values())), strict=True))
        rows_by_table["synsets"] = [
            {"label": label, "synset": n, "depth": tree.max_depth[n], "family": families[label]}
            for label, n in nodes.items()
        ]
        if features:
            stages["hypotheses"] = lambda: image_analysis.analyse_images(
                features, nodes, tree, families, settings.seed
            )
    for name, compute in stages.items():
        with output.time_stage(name):
            rows_by_table |= output.get_or_compute(name, compute)
    for name, rows in rows_by_table.items():
        if rows or name == "unmatched":
            tables.write_rows(
                output.get_staged_path(name), rows, label=pa.string(), reason=pa.string()
            )
    return {
        "counts": {"labels": len(nodes), "unmatched": len(reference.unmatched)},
        "inputs": {"distance": describe_distances(settings.distances)},
        "linkage": linkage,
        "pairs_written": bool(matrices.pairs_directory),
        "correlations": [row for row in rows_by_table["correlations"] if row["subtree"] == "all"],
    }


def _compute_fingerprint(features: FeatureTable | None, settings: CompareSettings) -> str:
    digests = [
        compute_model_digest(path)
        if storage.find_file(path)
        else describe_distances(path)["generation"]
        for path in filter(None, [settings.distances, settings.against, settings.taxonomy])
    ]
    return compute_digest(digests, features and features.fingerprint)


def run_job(settings: CompareSettings) -> dict[str, Any]:
    """Run `compare` with `settings` and return its run.json."""
    paths = {name: getattr(settings, name) for name in ("distances", "taxonomy", "against")}
    resolved_paths: dict[str, Any] = {
        n: storage.locate_input(p) for n, p in paths.items() if p is not None
    }
    settings = dataclasses.replace(settings, **resolved_paths)
    output = Output(artifacts.COMPARE, settings)
    with output.time_stage("read"):
        visual = open_distances(settings.distances)
        features = _open_features(visual, settings)
    run_record = output.produce_results(
        build_recipe(settings, "features", "skip_large_pairs"),
        _compute_fingerprint(features, settings),
        lambda: _run_comparison(visual, features, output, settings),
        [features.directory if features else None],
    )
    custom_reference = settings.against or settings.taxonomy
    for row in run_record["correlations"]:
        name = storage.get_basename(settings.against) if settings.against else row["measure"]
        if row["spearman"] is not None and row["pearson"] is not None:
            summary_template = "Pearson {pearson:.2f}, Spearman {spearman:.2f}, on {pairs:,} pairs"
            mantel_summary = f"; Mantel p = {row['mantel_p']:.2g}" if row["mantel_p"] else ""
            print(f"Against {name}: {summary_template.format(**row)}{mantel_summary}")
    output.print_summary(
        run_record,
        "{labels:,} labels compared, {unmatched:,} not matched"
        + (" (unmatched/)" if custom_reference else " to one WordNet noun (unmatched/)"),
    )
    return run_record
