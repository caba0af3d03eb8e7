"""The review queues whose items are tags or pairs of tags.

Their `tag` and `other` columns are dictionary-encoded, with the indices of `results.tags`.
"""

from collections.abc import Iterable
from itertools import repeat
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from synvis.results.stored import StoredResults
from synvis.results.tagged_images import encode_pairs, find_indices, find_unique_pair_indices
from synvis.review.corrected import CorrectedResults
from synvis.review.decided_synsets import find_detached_pairs
from synvis.review.result_cache import cache_per_stored, cache_per_synsets

_CONFIDENCE_THRESHOLD = 0.9
MIN_VISUALNESS = 0.25  # measured by benchmarks/visualness.py


class SynsetIndices(NamedTuple):
    synset: np.ndarray  # per tag, from 0 to the synset count
    first_tags: np.ndarray  # per synset
    sizes: np.ndarray  # per synset


@cache_per_synsets()
def get_synset_indices(results: CorrectedResults) -> SynsetIndices:
    _, first_tags, synset, sizes = np.unique(results.synset_ids, True, True, True)
    return SynsetIndices(synset, first_tags, sizes)


def _find_tag_indices(stored: StoredResults, tags: Iterable[str]) -> np.ndarray:
    """Return the index in `stored.tags` of each of `tags`, or -1."""
    return np.fromiter(map(stored.index_by_tag.get, tags, repeat(-1)), np.int64)


@cache_per_stored
def _map_stored_image_tags(stored: StoredResults) -> np.ndarray:
    return _find_tag_indices(stored, stored.images.tags)


def map_image_tags(results: CorrectedResults) -> np.ndarray:
    """Return the index in `results.tags` of each of `results.images.tags`, or -1."""
    indices = _map_stored_image_tags(results.stored)
    new_tags = results.images.tags[len(indices) :]
    return np.append(indices, _find_tag_indices(results.stored, new_tags))


def encode_tags(stored: StoredResults, indices: np.ndarray) -> pa.DictionaryArray:
    """Return the tags at `indices` of `stored.tags`, without copying their text."""
    tags = stored.synsets["tag"]
    dictionary = tags.chunk(0) if tags.num_chunks == 1 else tags.combine_chunks()
    return pa.DictionaryArray.from_arrays(indices.astype(np.int64), dictionary)


def get_tag_indices(queue: pa.Table, column: str = "tag") -> np.ndarray:
    """Return the index in `results.tags` of each value in `column` of `queue`."""
    indices = [chunk.indices.to_numpy() for chunk in queue[column].chunks]
    return np.concatenate([np.empty(0, np.int64), *indices])


def get_decided_pairs(results: CorrectedResults, action: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of `tag` and `other` in the `action` decisions, where both exist."""
    decisions = results.decisions.filter_by_action(action)
    a = _find_tag_indices(results.stored, [d.tag for d in decisions])
    b = _find_tag_indices(results.stored, [d.other for d in decisions])
    return a[is_known := (a >= 0) & (b >= 0)], b[is_known]


def _mask_tags(stored: StoredResults, tags: Iterable[str]) -> np.ndarray:
    """Return a mask of `tags` over `stored.tags`, plus True at index -1 for absent tags."""
    mask = np.append(np.zeros(len(stored.tags), bool), True)
    mask[_find_tag_indices(stored, tags)] = True
    return mask


@cache_per_synsets("drop_tag")
def mask_exported_tags(results: CorrectedResults) -> np.ndarray:
    """Return a mask of the exported tags, plus False at index -1 for absent tags."""
    return ~_mask_tags(results.stored, results.dropped_tags)


def _replace_pairs(
    stored: StoredResults, pairs: pa.Table, a: np.ndarray, b: np.ndarray
) -> pa.Table:
    """Return `pairs` with the tag indices `a` and `b` in its first two columns."""
    pairs = pairs.set_column(0, "tag", encode_tags(stored, a))
    return pairs.set_column(1, "other", encode_tags(stored, b))


def _mask_first_pairs(a: np.ndarray, b: np.ndarray, limit: int) -> np.ndarray:
    """Return a mask of the first occurrence of each unordered pair of integers under `limit`.

    A stable sort is slow, so it is applied only to the pairs that may be repeated.
    """
    keys, is_involved = np.sort(encode_pairs(a, b)), np.zeros(limit, bool)
    is_involved[np.concatenate(np.divmod(keys[1:][keys[1:] == keys[:-1]], 1 << 32))] = True
    mask = ~(is_involved[a] & is_involved[b])
    rows = np.flatnonzero(~mask)
    mask[rows[find_unique_pair_indices(a[rows], b[rows])]] = True
    return np.asarray(mask)


@cache_per_synsets("drop_tag", "separate")
def build_merge_queue(results: CorrectedResults) -> pa.Table:
    """Return the most probable suggestion per synset pair that is not separated."""
    table, is_exported = results.stored.suggestions, mask_exported_tags(results)
    a, b = table["tag"].to_numpy(), table["other"].to_numpy()
    synset = np.append(get_synset_indices(results).synset, -1)
    rows = np.flatnonzero(is_exported[a] & is_exported[b] & (synset[a] != synset[b]))
    # A pair's first occurrence is its separation if it has one, and else its best suggestion.
    detached_pairs = find_detached_pairs(results.stored, results.decisions).T
    first, second = np.hstack([get_decided_pairs(results, "separate"), detached_pairs])
    sides = synset[np.append(first, a[rows])], synset[np.append(second, b[rows])]
    rows = rows[_mask_first_pairs(*sides, len(synset))[len(first) :]]
    return _replace_pairs(results.stored, table.take(rows), a[rows], b[rows])


@cache_per_stored
def _find_stored_nearest(stored: StoredResults) -> np.ndarray:
    return find_indices(stored.synsets["nearest"], stored.synsets["tag"])


def _find_nearest_members(results: CorrectedResults) -> np.ndarray:
    """Return the index of each tag's `nearest` if that is in its synset, else of the first tag."""
    stored, (synset, first_tags, _) = results.stored, get_synset_indices(results)
    names = results.synsets["nearest"]
    nearest = np.where(names.is_valid().to_numpy(), _find_stored_nearest(stored), -1)
    is_changed = pc.coalesce(pc.not_equal(names, stored.synsets["nearest"]), names.is_valid())
    nearest[is_changed.to_numpy()] = _find_tag_indices(stored, names.filter(is_changed).to_pylist())
    return np.where((nearest >= 0) & (synset[nearest] == synset), nearest, first_tags[synset])


@cache_per_synsets("drop_tag")
def build_doubt_queue(results: CorrectedResults) -> pa.Table:
    """Return the low-confidence links within synsets, lowest first, in the suggestions schema."""
    synsets, nearest = results.synsets, _find_nearest_members(results)
    confidence, is_exported = synsets["confidence"].to_numpy(), mask_exported_tags(results)
    is_link = (nearest != np.arange(len(nearest))) & is_exported[:-1] & is_exported[nearest]
    rows = np.flatnonzero(is_link & (confidence < _CONFIDENCE_THRESHOLD))
    rows = rows[np.argsort(confidence[rows], kind="stable")]
    # Of two tags that are each other's nearest, keep the earlier.
    ranks = np.full(len(nearest), len(rows))
    ranks[rows] = np.arange(len(rows))
    rows = rows[(nearest[nearest[rows]] != rows) | (ranks[rows] < ranks[nearest[rows]])]
    return pa.table(
        {
            "tag": encode_tags(results.stored, rows),
            "other": encode_tags(results.stored, nearest[rows]),
            "probability": confidence[rows],
            "reason": synsets["reason"].take(rows),
        }
    )


@cache_per_stored
def _tabulate_relations(stored: StoredResults) -> pa.Table:
    relations = stored.relations
    return pa.table(
        {
            "tag": _find_tag_indices(stored, [r.tag for r in relations]),
            "other": _find_tag_indices(stored, [r.parent for r in relations]),
            "probability": pa.array([r.probability for r in relations], pa.float64()),
            "reason": pa.array([r.reason for r in relations], pa.string()),
        }
    )


def _has_cycle(parents: np.ndarray) -> bool:
    """Whether following `parents`, in which -1 marks a root, ever repeats a node."""
    ancestors = np.append(parents, -1)
    for _ in range(len(parents).bit_length()):
        ancestors = ancestors[ancestors]
    return bool((ancestors >= 0).any())


@cache_per_synsets("drop_tag", "parent")
def build_parent_queue(results: CorrectedResults) -> pa.Table:
    """Return the predicted relations of `results.hierarchy`, lowest probability first.

    `other` is the parent. The hierarchy is slow to build, so it is read only to break a cycle.
    """
    stored, (synset, first_tags, _) = results.stored, get_synset_indices(results)
    table, parents = _tabulate_relations(stored), np.full(len(first_tags), -1)
    a, b = table["tag"].to_numpy(), table["other"].to_numpy()
    is_decided = np.zeros(len(first_tags), bool)
    for decision in results.decisions.filter_by_action("parent"):
        if all(tag in stored.index_by_tag for tag in decision.tags):
            child, parent, *_ = *(synset[stored.index_by_tag[tag]] for tag in decision.tags), -1
            if child != parent:
                is_decided[child], parents[child] = True, parent
    candidates = np.flatnonzero(~is_decided[synset[a]] & (synset[a] != synset[b]))
    rows = np.sort(candidates[np.unique(synset[a[candidates]], return_index=True)[1]])
    parents[synset[a[rows]]] = synset[b[rows]]
    if _has_cycle(parents):
        get_relations = results.hierarchy.get_ancestor_relations
        relations = map(stored.relations.__getitem__, candidates)
        rows = candidates[np.array([get_relations(r.tag)[:1] == [r] for r in relations], bool)]
    is_exported = mask_exported_tags(results)
    rows = rows[is_exported[a[rows]] & is_exported[b[rows]]][::-1]
    return _replace_pairs(stored, table.take(rows), a[rows], b[rows])


@cache_per_stored
def _sort_non_visual_tags(stored: StoredResults) -> tuple[np.ndarray, np.ndarray]:
    visualness = np.fromiter(stored.visualness_by_tag.values(), float)
    order = np.argsort(visualness, kind="stable")[: np.count_nonzero(visualness < MIN_VISUALNESS)]
    return _find_tag_indices(stored, stored.visualness_by_tag)[order], visualness[order]


def build_non_visual_queue(results: CorrectedResults) -> pa.Table:
    """Return `tag` and `visualness` of the undecided tags under MIN_VISUALNESS, lowest first."""
    tag, visualness = _sort_non_visual_tags(results.stored)
    kept_tags = (decision.tag for decision in results.decisions.filter_by_action("keep_tag"))
    mask = (mask_exported_tags(results) & ~_mask_tags(results.stored, kept_tags))[tag]
    return pa.table({"tag": encode_tags(results.stored, tag[mask]), "visualness": visualness[mask]})


def filter_pairs(
    results: CorrectedResults, pairs: pa.Table, tag: str, is_symmetric: bool = True
) -> pa.Table:
    """Return the `pairs` with a member of the synset of `tag`, first if `is_symmetric`."""
    if tag not in results.index_by_tag:
        return pairs.slice(0, 0)
    is_member = results.synset_ids == results.synset_ids[results.index_by_tag[tag]]
    a, b = get_tag_indices(pairs), get_tag_indices(pairs, "other")
    rows = np.flatnonzero(is_member[a] | is_member[b])
    a, b = a[rows], b[rows]
    if is_symmetric:
        a, b = np.where(is_member[a], a, b), np.where(is_member[a], b, a)
    return _replace_pairs(results.stored, pairs.take(rows), a, b)
