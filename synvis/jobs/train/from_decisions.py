"""`train --decisions`: fits the pair scorer on a reviewer's merges, separations and detaches."""

import dataclasses
from collections import defaultdict
from typing import Any, NamedTuple

from synvis.datasets.tag_images import TagImages
from synvis.errors import require
from synvis.jobs.lifecycle import Output
from synvis.jobs.train.settings import TrainSettings
from synvis.results.outputs import Outputs
from synvis.results.stored import StoredResults
from synvis.review.decided_synsets import apply_decisions, find_detached_pairs, read_model_synsets
from synvis.review.decisions import Decisions, read_decisions
from synvis.review.merge_constraints import list_merges_in_force

_MIN_DECISIONS = 10


class TrainingDecisions(NamedTuple):
    tags: list[str]
    labeled_pairs: list[tuple[str, str, bool]]  # two tags, and whether they are synonyms


def _list_detached_pairs(stored: StoredResults, decisions: Decisions) -> list[tuple[str, str]]:
    """Pair each detached tag with each member of the synset that it left, unless it is back."""
    if not len(pairs := find_detached_pairs(stored, decisions)):
        return []
    synset_ids = apply_decisions(read_model_synsets(stored), decisions)["synset"].to_pylist()
    tags_by_synset = defaultdict(list)
    for tag, synset_id in zip(stored.tags, synset_ids, strict=True):
        tags_by_synset[synset_id].append(tag)
    return [
        (stored.tags[row], other)
        for row, heir in pairs.tolist()
        if synset_ids[row] != synset_ids[heir]
        for other in tags_by_synset[synset_ids[heir]]
    ]


def read_training_decisions(directory: str) -> TrainingDecisions:
    """Read the tags of the `induce` output in `directory`, and the decisions on their pairs."""
    stored = StoredResults(Outputs(directory))
    decisions = read_decisions(stored.outputs.get_output("induce").directory)
    decisions, tags = decisions.normalize_tags(stored.index_by_tag), set(stored.tags)
    pair_lines = list_merges_in_force(decisions) + decisions.filter_by_action("separate")
    labeled_pairs = [
        (decision.tag, decision.other, decision.action == "merge")
        for decision in sorted(pair_lines, key=lambda decision: decision.line)
        if {decision.tag, decision.other} <= tags
    ]
    labeled_keys = {frozenset(pair[:2]) for pair in labeled_pairs}
    for pair in _list_detached_pairs(stored, decisions):
        if frozenset(pair) not in labeled_keys:
            labeled_keys.add(frozenset(pair))
            labeled_pairs.append((*pair, False))
    require(
        len(labeled_pairs) >= _MIN_DECISIONS,
        f"{directory} has {len(labeled_pairs)} merges and separations of its tags, "
        f"and training needs {_MIN_DECISIONS}",
    )
    return TrainingDecisions(sorted(tags), labeled_pairs)


def train_from_decisions(
    decisions: TrainingDecisions,
    features: TagImages | None,
    output: Output,
    settings: TrainSettings,
) -> dict[str, Any]:
    """Fit the pair scorer on `decisions`, save the model to `output`, and return the counts."""
    # Imported lazily, so that invalid input and a finished model do not wait for torch.
    from synvis.jobs.induce.induction import embed_tags
    from synvis.models.bundled import choose_encoders
    from synvis.models.serialization import Model, save_model
    from synvis.models.text_source import TextSource
    from synvis.synsets import fitting

    text = TextSource.from_settings(
        choose_encoders(settings.encoders, decisions.tags),
        settings.vectors,
        settings.corpus,
        settings.seed,
        output.scratch_directory,
    )
    grouper, instances, vectors = embed_tags(
        decisions.tags, Model(None, text, None), features, output, settings.device
    )
    grouper = dataclasses.replace(grouper, wordnet=settings.wordnet)
    with output.time_stage("scorer"):
        pairs = grouper.build_candidates(instances, vectors, is_training=True)
        example, used_count = fitting.build_decision_examples(
            grouper, pairs, instances.tags, decisions.labeled_pairs
        )
        require(used_count, "no decision is about a candidate pair of similar tags")
        grouper = fitting.fit_scorers(grouper, [example], settings.seed, weight=1)
    with output.time_stage("save"):
        save_model(
            Model(grouper, text, features.identity if features else None), output.get_staged_path()
        )
    return {"counts": {"decisions": len(decisions.labeled_pairs), "used": used_count}}
