"""The difference between two runs' synsets: one row for each tag whose assignment differs."""

from collections import Counter, defaultdict

import pyarrow as pa

from synvis.synsets.stable_ids import AssignmentsByTag

CHANGE_KINDS = ("new", "merged", "split", "renamed", "removed")
CHANGES_SCHEMA = pa.schema(
    {
        "kind": pa.string(),
        "tag": pa.string(),
        "old_synset": pa.int64(),
        "new_synset": pa.int64(),
        "old_name": pa.string(),
        "new_name": pa.string(),
    }
)


def compute_changes(previous: AssignmentsByTag, current: AssignmentsByTag) -> pa.Table:
    """Return the rows that turn `previous` into `current`, sorted by CHANGE_KINDS, then by tag.

    A tag with the same synset id and name in both has no row. Any other has the first of these
    kinds that applies. Only tags in both `previous` and `current` count as its synonyms.

    new: it is not in `previous`.
    removed: it is not in `current`.
    merged: its id differs, and it has gained a synonym.
    split: its id differs, and it has lost a synonym.
    renamed: its synset has another name, or another id with the same synonyms.
    """
    old_ids_by_new_id, new_ids_by_old_id = defaultdict(set), defaultdict(set)
    for tag in previous.keys() & current.keys():
        old_id, new_id = previous[tag].synset, current[tag].synset
        old_ids_by_new_id[new_id].add(old_id)
        new_ids_by_old_id[old_id].add(new_id)

    def classify_change(old_id: int | None, new_id: int | None) -> str:
        if old_id is None:
            return "new"
        if new_id is None:
            return "removed"
        if old_id != new_id and len(old_ids_by_new_id[new_id]) > 1:
            return "merged"
        if old_id != new_id and len(new_ids_by_old_id[old_id]) > 1:
            return "split"
        return "renamed"

    rows = []
    for tag in previous.keys() | current.keys():
        old, new = previous.get(tag, (None, None)), current.get(tag, (None, None))
        if old != new:
            rows.append((classify_change(old[0], new[0]), tag, old[0], new[0], old[1], new[1]))
    rows.sort(key=lambda row: (CHANGE_KINDS.index(row[0]), row[1]))
    columns = [[row[index] for row in rows] for index in range(len(CHANGES_SCHEMA))]
    return pa.table(columns, schema=CHANGES_SCHEMA)


def count_changes(changes: pa.Table) -> dict[str, int]:
    """Return the number of rows of `changes` for each of CHANGE_KINDS."""
    row_counts = Counter(changes["kind"].to_pylist())
    return {kind: row_counts[kind] for kind in CHANGE_KINDS}
