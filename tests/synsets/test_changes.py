import numpy as np
import pytest

from synvis.synsets.changes import CHANGE_KINDS, compute_changes, count_changes
from synvis.synsets.stable_ids import SynsetAssignment


def generate_assignments(rng):
    names = rng.choice(["x", "y"], 4, p=[0.8, 0.2]).tolist()
    ids = {tag: int(rng.integers(4)) for tag in "abcdefg" if rng.random() < 0.8}
    return {tag: SynsetAssignment(synset, names[synset]) for tag, synset in ids.items()}


def classify_by_brute_force(tag, previous, current):
    if tag not in previous or tag not in current:
        return "new" if tag in current else "removed"
    old_synonyms, new_synonyms = (
        {other for other in previous if other in current and run[other].synset == run[tag].synset}
        for run in (previous, current)
    )
    if previous[tag].synset != current[tag].synset and old_synonyms != new_synonyms:
        return "merged" if new_synonyms - old_synonyms else "split"
    return None if previous[tag] == current[tag] else "renamed"


def test_rows_match_brute_force_and_reconstruct_the_current_assignments():
    rng, seen_kinds = np.random.default_rng(0), set()
    for _ in range(500):
        previous, current = generate_assignments(rng), generate_assignments(rng)
        changes = compute_changes(previous, current)
        kinds = {t: classify_by_brute_force(t, previous, current) for t in previous | current}
        expected = sorted((CHANGE_KINDS.index(kind), tag) for tag, kind in kinds.items() if kind)
        rows, reconstructed = changes.to_pylist(), dict(previous)
        assert [(CHANGE_KINDS.index(row["kind"]), row["tag"]) for row in rows] == expected
        for row in rows:
            old_assignment = reconstructed.pop(row["tag"], (None, None))
            assert (row["old_synset"], row["old_name"]) == old_assignment
            if row["kind"] != "removed":
                reconstructed[row["tag"]] = row["new_synset"], row["new_name"]
        assert reconstructed == current
        assert count_changes(changes) == {k: [*kinds.values()].count(k) for k in CHANGE_KINDS}
        seen_kinds.update(kinds.values())
    assert seen_kinds == {*CHANGE_KINDS, None}


@pytest.mark.parametrize("assignments", [{}, {"cat": SynsetAssignment(3, "cat")}])
def test_equal_assignments_give_an_empty_table_with_typed_columns(assignments):
    changes = compute_changes(assignments, assignments)
    assert changes.num_rows == 0 and changes.schema.field("old_synset").type == "int64"
