"""The `induce` job: embed the tags, group them, and score their images."""

import dataclasses
import logging
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from synvis.clustering.metric import normalize_rows
from synvis.clustering.scores import compute_clustering_scores
from synvis.datasets.tag_images import TagImages
from synvis.errors import require
from synvis.jobs import artifacts
from synvis.jobs.induce.previous_synsets import (
    PreviousSynsets,
    read_existing_synsets,
    read_previous_synsets,
    require_most_tags_kept,
)
from synvis.jobs.induce.settings import InduceSettings
from synvis.jobs.lifecycle import Output, Run, build_recipe
from synvis.models.feature_sets import CLIP
from synvis.models.names import SMALL_ENCODER, compute_classifier_digest
from synvis.models.weights.identity import compute_model_digest
from synvis.review.decided_synsets import (
    HISTORY_SCHEMA,
    MODEL_TABLE,
    SynsetResolver,
    build_history,
    decide_synsets,
    list_synset_lines,
)
from synvis.review.decisions import Decisions, read_decisions
from synvis.runtime import cluster
from synvis.store import storage, tables
from synvis.store.manifest import ArtifactManifest
from synvis.store.runs import compute_digest
from synvis.synsets.changes import compute_changes, count_changes
from synvis.synsets.stable_ids import (
    AssignmentsByTag,
    SynsetAssignment,
    read_assignments,
    renumber_synsets,
)
from synvis.tag_files.synset_files import read_synsets, read_tag_counts
from synvis.text.keys import make_identity_key

if TYPE_CHECKING:
    from synvis.jobs.induce.induction import InductionResult

logger = logging.getLogger(__name__)

_TAGS_PER_FILE = 16_384
_MIN_LIKELY_PROBABILITY = 0.3
_CHANGES_TEMPLATE = (
    "Changed tags: {new:,} new, {merged:,} merged, {split:,} split, {renamed:,} renamed, "
    "{removed:,} removed"
)


class _Inputs(NamedTuple):
    tag_counts: dict[str, int]  # each tag, with its count if the tag file has one
    features: TagImages | None
    gold: list[list[str]]
    existing: dict[str, SynsetAssignment]
    decisions: Decisions


def _build_vocabulary(
    settings: InduceSettings,
    features: TagImages | None,
    gold: list[list[str]],
    existing: AssignmentsByTag,
) -> dict[str, int]:
    if settings.tags:
        tag_counts = read_tag_counts(settings.tags)
    else:
        tag_counts = dict.fromkeys(features.labels if features else [], 0)
        identities = set(map(make_identity_key, tag_counts))
        tag_counts |= {
            tag: 0 for synset in gold for tag in synset if make_identity_key(tag) not in identities
        }
    return dict(sorted((dict.fromkeys(existing, 0) | tag_counts).items()))


def _write_embeddings(output: Output, tags: list[str], vectors: np.ndarray) -> None:
    for file_index, start in enumerate(range(0, len(tags), _TAGS_PER_FILE)):
        batch_slice = slice(start, start + _TAGS_PER_FILE)
        column = tables.encode_vector_column(normalize_rows(vectors[batch_slice]))
        table = pa.table({"tag": tags[batch_slice], "embedding": column})
        tables.write_table(
            output.get_staged_path("embeddings"), table, file_index, compression="none"
        )


def _compute_metrics(synsets: pa.Table, gold: list[list[str]]) -> dict[str, Any]:
    """Score `synsets` on the tags in `gold`, ignoring all other tags."""
    synset_by_tag = dict(
        zip(synsets["tag"].to_pylist(), synsets["synset"].to_pylist(), strict=True)
    )
    synset_by_identity = {
        make_identity_key(tag): synset_id for tag, synset_id in synset_by_tag.items()
    }
    pairs = [
        (n, synset_by_tag.get(tag, synset_by_identity.get(make_identity_key(tag))))
        for n, synset in enumerate(gold)
        for tag in synset
    ]
    matched = [pair for pair in pairs if pair[1] is not None]
    if len(matched) < len(pairs):
        logger.warning(
            f"{len(pairs) - len(matched):,} gold tags are not among the tags and are not scored"
        )
    return {"tags": len(matched), **compute_clustering_scores(*np.array(matched).T)}


def _append_columns(table: pa.Table, columns: pa.Table) -> pa.Table:
    return pa.table(table.columns + columns.columns, table.column_names + columns.column_names)


def _finalise_synsets(
    predicted: pa.Table, inputs: _Inputs, previous: PreviousSynsets
) -> tuple[pa.Table, pa.Table, dict[str, Any]]:
    """Return the synsets with the decisions, those without, and run.json metadata.

    Both tables have the same row order, and reuse the `previous` ids and names.
    """
    next_id = previous.next_id
    if inputs.existing:
        next_id = max(
            next_id, 1 + max(assignment.synset for assignment in inputs.existing.values())
        )
    model = renumber_synsets(
        predicted, inputs.existing or previous.model, next_id, bool(inputs.existing)
    )
    history = previous.history.take(pc.index_in(model["tag"], previous.history["tag"]))
    # With --existing, the ids and names are that input's, and not the last run's.
    history = history.select(["detached_from"] if inputs.existing else HISTORY_SCHEMA.names)
    resolver = SynsetResolver(_append_columns(model, history), next_id, prefer_last_run=True)
    decided = decide_synsets(resolver, inputs.decisions)
    order = pc.sort_indices(decided.table, [("synset", "ascending"), ("tag", "ascending")])
    synsets = decided.table.take(order)
    model = _append_columns(model, build_history(decided)).take(order)
    max_id = max(pc.max(table["synset"]).as_py() for table in (synsets, model))
    metadata = {
        "next_synset": max(next_id, max_id + 1),
        "decisions_about_missing_tags": len(
            inputs.decisions.find_missing_tag_decisions(inputs.tag_counts)
        ),
    }
    return synsets, model, metadata


def _write_relations(
    output: Output, induced: InductionResult, synsets: pa.Table, model_synsets: pa.Table
) -> int:
    """Write the relations of `synsets` and of `model_synsets`. Return the former's row count.

    The latter include those between tags that only decisions separate, for as long as they do.
    """
    from synvis.synsets.hierarchy import build_forest

    assert induced.parents is not None
    decided_ids, model_ids = (
        dict(zip(*table.select(["tag", "synset"]).to_pydict().values(), strict=True))
        for table in (synsets, model_synsets)
    )
    relations = model_relations = build_forest(induced.tags, decided_ids, induced.parents)
    if decided_ids != model_ids:
        pairs = zip(relations["tag"].to_pylist(), relations["parent"].to_pylist(), strict=True)
        is_internal = pa.array([model_ids[a] == model_ids[b] for a, b in pairs], pa.bool_())
        forest = build_forest(induced.tags, model_ids, induced.parents)
        model_relations = pa.concat_tables([forest, relations.filter(is_internal)])
    tables.write_table(output.get_staged_path("relations"), relations)
    tables.write_table(output.get_staged_path("model_relations"), model_relations)
    return len(relations)


def _describe_inputs(features: TagImages | None, model_directory: str | None) -> dict[str, Any]:
    inputs: dict[str, Any] = {}
    if features and features.table:
        inputs["extract"] = features.table.input_record
    if model_directory:
        inputs["train"] = ArtifactManifest.read_job(model_directory).describe_input()
    return inputs


def _run_induction(inputs: _Inputs, output: Output, settings: InduceSettings) -> dict[str, Any]:
    tag_counts, features, gold, existing, decisions = inputs
    previous = read_previous_synsets(output, decisions)
    if settings.tags and not settings.overwrite:
        require_most_tags_kept(tag_counts.keys(), previous, output)

    # Imported lazily, so that invalid input and a finished output do not wait for torch.
    from synvis.jobs.induce.image_scoring import write_image_scores
    from synvis.jobs.induce.induction import induce_synsets
    from synvis.models.serialization import create_untrained_model, load_model

    model = (
        load_model(settings.model)
        if settings.model
        else create_untrained_model(list(tag_counts), settings.encoder)
    )
    cluster.require_shared_paths(features.directory if features else None, *model.text.locations)
    logger.info(f"Grouping {len(tag_counts):,} tags")
    induced = induce_synsets(
        tag_counts, model, features, settings, existing, output, with_parents=True
    )
    synsets, model_synsets, metadata = _finalise_synsets(induced.synsets, inputs, previous)
    metrics = _compute_metrics(synsets, gold) if gold else None
    with output.time_stage("write"):
        tables.write_table(output.get_staged_path("synsets"), synsets)
        tables.write_table(output.get_staged_path(MODEL_TABLE), model_synsets)
        changes = compute_changes(previous.published or existing, read_assignments(synsets))
        tables.write_table(output.get_staged_path("changes"), changes)
        tables.write_table(output.get_staged_path("suggestions"), induced.suggestions)
        relation_count = _write_relations(output, induced, synsets, model_synsets)
        _write_embeddings(output, induced.tags, induced.vectors)
        if metrics:
            tables.write_rows(output.get_staged_path("metrics"), [metrics])
    sizes = np.unique(synsets["synset"], return_counts=True)[1]
    counts = {
        "tags": len(tag_counts),
        "synsets": int((sizes > 1).sum()),
        "alone": int((sizes == 1).sum()),
        "relations": relation_count,
        "likely": int(
            np.sum(induced.suggestions["probability"].to_numpy() >= _MIN_LIKELY_PROBABILITY)
        )
        // 2,
    }
    if features:
        with output.time_stage("score"):
            counts |= write_image_scores(synsets, features, output)
    metadata["inputs"] = _describe_inputs(features, settings.model)
    return {
        "counts": counts,
        "changes": count_changes(changes),
        "metrics": metrics,
        "weights": {"text": model.text.locations},
        **metadata,
    }


def _print_summary(run: Run, output: Output) -> None:
    if run["changes"]["new"] < run["counts"]["tags"] or run["changes"]["removed"]:
        print(_CHANGES_TEMPLATE.format(**run["changes"]))  # on a first run, every tag is new
    if unapplied_count := run["decisions_about_missing_tags"]:
        logger.warning(
            f"{unapplied_count:,} decisions are about tags that are not in the input; they are kept"
        )
    if scores := run["metrics"]:
        print(
            "Against the gold: ARI {ari:.2%}, pair precision {p:.2%}, recall {r:.2%}".format(
                **scores
            )
        )
    if "noise" in run["counts"]:
        print(
            "{noise:,} of {rows:,} rows (an image with one tag) are likely noise".format(
                **run["counts"]
            )
        )
    if suggestion_count := run["counts"].get("label_suggestions"):
        print(f"{suggestion_count:,} tags are suggested for images that lack them")
    headline = "{tags:,} tags make {synsets:,} synsets, and {alone:,} stay alone"
    output.print_summary(run, headline + "; {likely:,} more merges are worth a look")


def run_job(settings: InduceSettings) -> Run:
    """Run `induce` with `settings` and return its run.json."""
    paths: dict[str, Any] = {
        name: storage.locate_input(path)
        for name in ("model", "tags", "features", "gold", "existing")
        if (path := getattr(settings, name))
    }
    settings = dataclasses.replace(settings, **paths)
    output = Output(artifacts.INDUCE, settings)
    if settings.tags:  # it may replace a previous tag file; _run_induction checks their overlap
        output.adapt_previous_recipe = lambda recipe: (
            recipe | {"tags": settings.tags} if recipe.get("tags") else recipe
        )
    features = TagImages(settings.features) if settings.features else None
    gold = read_synsets(settings.gold) if settings.gold else []
    require(
        not settings.existing
        or storage.resolve_links(settings.existing) != storage.resolve_links(output.directory),
        "--existing must not be the output directory",
    )
    existing = read_existing_synsets(settings.existing) if settings.existing else {}
    tag_counts = _build_vocabulary(settings, features, gold, existing)
    gold_identities = {make_identity_key(tag) for synset in gold for tag in synset}
    require(
        not gold or gold_identities & set(map(make_identity_key, tag_counts)),
        "none of the gold tags is among the tags",
    )
    inputs = _Inputs(tag_counts, features, gold, existing, read_decisions(output.directory))
    clip_record = features and features.table and features.table.get_weights().get(CLIP.name)
    models = [settings.model or settings.encoder or SMALL_ENCODER]
    models += [clip_record["model"]] if clip_record else []  # its text tower scores the images
    weights = list(map(compute_model_digest, models)), compute_classifier_digest()
    # image_scores holds the features' uris, which the generation does not cover.
    uris = features and features.table and features.table.run.get("sources")
    synset_lines = [line[:3] for line in list_synset_lines(inputs.decisions)]
    decision_fingerprints = inputs.decisions.fingerprint, synset_lines
    input_fingerprints = features and features.fingerprint, uris, decision_fingerprints
    run_record = output.produce_results(
        build_recipe(settings, "device"),
        compute_digest(tag_counts, gold, existing, input_fingerprints, weights),
        lambda: _run_induction(inputs, output, settings),
        shared_inputs=() if features else None,  # workers write only the images' scores
    )
    _print_summary(run_record, output)
    return run_record
