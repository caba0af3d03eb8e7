"""Keeps synset ids and names stable across runs, by greedy matching on shared tags."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa


class SynsetAssignment(NamedTuple):
    synset: int
    name: str


AssignmentsByTag = Mapping[str, SynsetAssignment]


def read_assignments(synsets: pa.Table) -> dict[str, SynsetAssignment]:
    """Return each tag's synset id and name from the `synsets` table."""
    tags, ids, names = (synsets[name].to_pylist() for name in ("tag", "synset", "name"))
    return dict(zip(tags, map(SynsetAssignment, ids, names), strict=True))


def match_greedily(groups: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Return the indices of the candidates (`groups[i]`, `ids[i]`) that a greedy matching takes.

    The candidates are sorted by descending priority. Each group and each id is matched once.
    """
    pending, matches = np.arange(len(groups)), [np.empty(0, int)]
    while len(pending):
        left, right = (np.unique(side[pending], return_index=True)[1] for side in (groups, ids))
        matches.append(taken := pending[np.intersect1d(left, right, assume_unique=True)])
        is_used = np.isin(groups[pending], groups[taken]) | np.isin(ids[pending], ids[taken])
        pending = pending[~is_used]
    return np.concatenate(matches)


def _match_synsets(
    groups: Sequence[Collection[str]], previous: AssignmentsByTag, next_id: int
) -> list[SynsetAssignment]:
    """Return the id and name of the `previous` synset that each of `groups` inherits.

    Matching is greedy by the number of shared tags. Ties go to the group that contains the synset's
    name. Unmatched groups get ids from `next_id` and no name.
    """
    candidates = [
        (-overlap, synset.name not in tags, synset, index)
        for index, tags in enumerate(map(set, groups))
        for synset, overlap in Counter(previous[tag] for tag in tags if tag in previous).items()
    ]
    candidates.sort()
    pairs = np.array([(index, synset.synset) for *_, synset, index in candidates], int)
    taken = map(candidates.__getitem__, match_greedily(*pairs.reshape(-1, 2).T))
    matches = {index: synset for *_, synset, index in taken}
    new_ids = itertools.count(next_id)
    return [
        matches.get(index) or SynsetAssignment(next(new_ids), "") for index in range(len(groups))
    ]


def _group_tags(assignments: AssignmentsByTag) -> dict[int, set[str]]:
    tags_by_id = defaultdict(set)
    for tag, assignment in assignments.items():
        tags_by_id[assignment.synset].add(tag)
    return dict(sorted(tags_by_id.items()))


def renumber_synsets(
    synsets: pa.Table, previous: AssignmentsByTag, next_id: int, keep_any_name: bool
) -> pa.Table:
    """Apply `_match_synsets`. A name is inherited if it is a member's, or if `keep_any_name`."""
    current = read_assignments(synsets)
    groups = _group_tags(current)
    matches = _match_synsets(list(groups.values()), previous, next_id)
    new_ids, inherited_names = {}, {}
    for (synset_id, tags), match in zip(groups.items(), matches, strict=True):
        new_ids[synset_id] = match.synset
        if keep_any_name or match.name in tags:
            inherited_names[synset_id] = match.name
    ids = pa.array([new_ids[synset_id] for synset_id, _ in current.values()], pa.int64())
    names = pa.array(
        [inherited_names.get(synset_id) or name for synset_id, name in current.values()]
    )
    synsets = synsets.set_column(1, "synset", ids).set_column(2, "name", names)
    return synsets.sort_by([("synset", "ascending"), ("tag", "ascending")])
