"""Groups tags into synsets and suggests merges, in memory."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from synvis.clustering.cuts import cut_by_threshold
from synvis.clustering.flat import run_kmeans
from synvis.clustering.graph import compute_graph_linkage
from synvis.clustering.metric import Cosine, normalize_rows
from synvis.datasets.tag_images import TagImages
from synvis.errors import require
from synvis.jobs.induce.settings import GroupingSettings
from synvis.jobs.lifecycle import Output
from synvis.lexical.names import is_wordnet_noun
from synvis.models.bundled import load_bundled_classifier
from synvis.models.networks import is_same_network
from synvis.models.serialization import Model
from synvis.models.tag_instances import load_instances
from synvis.runtime.gpu_tiles import find_neighbors
from synvis.runtime.sharded_linkage import compute_sharded_linkage
from synvis.synsets import members
from synvis.synsets.alignment import Aligner
from synvis.synsets.candidates import CandidatePairs
from synvis.synsets.grouper import MIN_MERGE_PROBABILITY, Grouper, build_edges
from synvis.synsets.hierarchy import ScoredParents, find_parent_candidates
from synvis.synsets.reasons import describe_reasons
from synvis.synsets.stable_ids import AssignmentsByTag
from synvis.venue.inference import embed_instances
from synvis.venue.instances import Instances


class InductionResult(NamedTuple):
    synsets: pa.Table
    suggestions: pa.Table
    tags: list[str]
    vectors: np.ndarray
    parents: ScoredParents | None


class _NullStageCache:
    """Implements the stage methods of `Output` without timing or caching."""

    work_directory = None

    def time_stage(self, name: str) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def get_or_compute_array(self, name: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
        return compute()


def _require_same_backbone(model: Model, features: TagImages) -> None:
    if expected := model.features:
        actual = features.identity
        backbones = expected["backbone"], actual["backbone"]
        names = [b["model"] + f" ({b['sha256'][:8]})" if b else "a backbone" for b in backbones]
        require(
            expected["width"] == actual["width"]
            and (None in backbones or is_same_network(*backbones)),
            f"the model was trained on {names[0]} of width {expected['width']}, but the features "
            f"come from {names[1]} of width {actual['width']}; extract again with the same one",
        )


def _drop_id_pairs(pairs: CandidatePairs, tags: list[str]) -> CandidatePairs:
    """Drop `pairs` of two ids, such as crane.n.04 and crane.n.05: their spelling is no evidence."""
    is_id = np.array([is_wordnet_noun(tag) or tag.isdecimal() for tag in tags])
    return pairs.select_pairs(~(is_id[pairs.a] & is_id[pairs.b]))


def _cluster_embeddings(
    grouper: Grouper, vectors: np.ndarray, settings: GroupingSettings
) -> np.ndarray:
    if settings.method == "kmeans":
        cluster_count = settings.clusters or max(1, round(len(vectors) / grouper.tags_per_synset))
        require(cluster_count <= len(vectors), f"--clusters is more than the {len(vectors):,} tags")
        return run_kmeans(vectors, cluster_count, settings.seed)
    threshold = grouper.cosine_threshold if settings.threshold is None else settings.threshold
    return cut_by_threshold(compute_sharded_linkage(Cosine(normalize_rows(vectors))), threshold)


def _group_tags(
    grouper: Grouper,
    instances: Instances,
    aligner: Aligner,
    vectors: np.ndarray,
    existing: AssignmentsByTag,
    settings: GroupingSettings,
) -> tuple[np.ndarray, members.ScoredPairs]:
    tags, search = instances.tags, functools.partial(find_neighbors, device=settings.device)
    pairs = _drop_id_pairs(
        grouper.build_candidates(instances, vectors, search, aligner=aligner), tags
    )
    probabilities = grouper.predict_probabilities(pairs, settings.assume_synonyms)
    scored_pairs = members.ScoredPairs(pairs.a, pairs.b, probabilities, describe_reasons(pairs))
    if settings.method != "auto" or not grouper.venue.config.scorer:
        require(
            not existing, "--existing needs a model with a scorer, which the paper's preset lacks"
        )
        return _cluster_embeddings(grouper, vectors, settings), scored_pairs
    if (threshold := settings.threshold) is None:
        threshold = grouper.threshold if settings.assume_synonyms else 1 - MIN_MERGE_PROBABILITY
    require(threshold < 1, "--threshold is one minus a probability here, so it must be below 1")
    existing_ids = np.array([existing[tag].synset if tag in existing else -1 for tag in tags])
    tree = compute_graph_linkage(len(tags), build_edges(pairs, probabilities), existing_ids)
    return cut_by_threshold(tree, threshold), scored_pairs


def embed_tags(
    tags: list[str],
    model: Model,
    features: TagImages | None,
    stages: Output | _NullStageCache,
    device: str,
) -> tuple[Grouper, Instances, np.ndarray]:
    """Return the grouper of `model`, and the instances and [tags, dim] embeddings of `tags`."""
    if features:
        _require_same_backbone(model, features)
    with stages.time_stage("encode"):
        text = dataclasses.replace(model.text, cache_directory=stages.work_directory)
        instances, _ = load_instances([[tag] for tag in tags], text, features, device=device)
    with stages.time_stage("embed"):
        grouper = model.grouper or Grouper.create_untrained(instances, load_bundled_classifier())
        vectors = stages.get_or_compute_array(
            "embed", lambda: embed_instances(grouper.venue, instances).vectors
        )
    return grouper, instances, vectors


def induce_synsets(
    tag_counts: Mapping[str, int],
    model: Model,
    features: TagImages | None,
    settings: GroupingSettings,
    existing: AssignmentsByTag | None = None,
    output: Output | None = None,
    with_parents: bool = False,
) -> InductionResult:
    """Group the tags in `tag_counts` with `model`, preserving the `existing` assignments. A count
    of 0 is replaced by the tag's image count in `features`. Hypernyms are scored `with_parents`."""
    stages = output or _NullStageCache()
    grouper, instances, vectors = embed_tags(
        list(tag_counts), model, features, stages, settings.device
    )
    tags = instances.tags
    image_counts = features.count_images(tags) if features else [0] * len(tags)
    with stages.time_stage("group"):
        if not settings.wordnet:
            grouper = dataclasses.replace(grouper, wordnet=False)
        aligner, parents = grouper.create_aligner(instances), None
        if with_parents:
            parent_pairs = find_parent_candidates(aligner, instances.get_centered_vectors())
            parents = grouper.classifier.score_parents(_drop_id_pairs(parent_pairs, tags))
        synsets, scored_pairs = _group_tags(
            grouper, instances, aligner, vectors, existing or {}, settings
        )
        counts = [
            tag_counts[tag] or image_count
            for tag, image_count in zip(tags, image_counts, strict=True)
        ]
        columns = members.describe_members(tags, counts, synsets, scored_pairs)
    table = pa.table({"tag": tags, "synset": synsets.astype(np.int64), **columns})
    table = table.sort_by([("synset", "ascending"), ("tag", "ascending")])
    suggestions = members.suggest_synonyms(tags, synsets, scored_pairs)
    return InductionResult(table, suggestions, tags, vectors, parents)
