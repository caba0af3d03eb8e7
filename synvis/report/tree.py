"""The hierarchy as a tree of synsets with image counts. It omits synsets that have no relation."""

import functools
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from synvis.errors import require
from synvis.review.corrected import CorrectedResults
from synvis.review.result_cache import cache_per_synsets
from synvis.review.tag_queues import get_synset_indices, map_image_tags


class SynsetLinks(NamedTuple):
    """The arrays are indexed by synset, as `get_synset_indices` numbers them."""

    tags: pa.Array  # the first member
    names: pa.Array
    parent: np.ndarray  # a synset, or -1
    depth: np.ndarray


@cache_per_synsets("parent")
def get_synset_links(results: CorrectedResults) -> SynsetLinks:
    synset, first_tags, _ = get_synset_indices(results)
    tags = results.synsets["tag"].take(first_tags).combine_chunks()
    names = pc.coalesce(results.synsets["name"].take(first_tags).combine_chunks(), tags)
    parent, depth = np.full(len(tags), -1), np.zeros(len(tags), int)
    for index, tag in enumerate(tags.to_pylist()):
        if relations := results.hierarchy.get_ancestor_relations(tag):
            parent[index] = synset[results.index_by_tag[relations[0].parent]]
            depth[index] = len(relations)
    return SynsetLinks(tags, names, parent, depth)


def _sort_unique(keys: np.ndarray) -> np.ndarray:
    """Return `np.unique(keys)`, which for millions of distinct integers is several times slower."""
    keys = np.sort(keys)
    return np.asarray(keys[np.diff(keys, prepend=-1) != 0])


def _count_images(results: CorrectedResults, is_related: np.ndarray) -> np.ndarray:
    """Count the distinct images of each synset in the mask `is_related`; shape [2, synsets].

    The first row counts a synset's own images, and the second includes its descendants'.
    """
    links, images = get_synset_links(results), results.images
    synset = np.append(get_synset_indices(results).synset, -1)[map_image_tags(results)][images.tag]
    mask = np.append(is_related, False)[synset]
    own_keys = _sort_unique(synset[mask].astype(np.int64) << 32 | images.image[mask])
    counts, depth = np.zeros((2, len(is_related)), int), links.depth[own_keys >> 32]
    counts[0], child_keys = np.bincount(own_keys >> 32, minlength=len(is_related)), own_keys[:0]
    for level in range(depth.max(initial=-1), -1, -1):
        lifted_keys = links.parent[child_keys >> 32] << 32 | child_keys & 0xFFFFFFFF
        child_keys = _sort_unique(np.append(own_keys[depth == level], lifted_keys))
        counts[1] += np.bincount(child_keys >> 32, minlength=len(is_related))
    return counts


class _Tree(NamedTuple):
    nodes: pa.Table  # tag, name, images, total_images, children; by parent, then largest first
    parent: np.ndarray  # the parent synset of each node, or -1; ascending


@functools.lru_cache(1)
def _build_tree(results: CorrectedResults) -> _Tree:
    tags, names, parent, _ = get_synset_links(results)
    child_counts = np.bincount(parent[parent >= 0], minlength=len(parent))
    is_related = (parent >= 0) | (child_counts > 0)
    image_counts, total_counts = _count_images(results, is_related)
    columns = {"tag": tags, "name": names, "images": image_counts, "total_images": total_counts}
    table = pa.table(columns | {"children": child_counts, "parent": parent}).filter(is_related)
    table = table.sort_by(
        [("parent", "ascending"), ("total_images", "descending"), ("name", "ascending")]
    )
    return _Tree(table.drop_columns("parent"), table["parent"].to_numpy())


def _serialize_nodes(nodes: pa.Table) -> list[list[Any]]:
    return list(map(list, zip(*nodes.to_pydict().values(), strict=True)))


def get_tree_page(
    results: CorrectedResults, parent_tag: str | None, start: int, count: int
) -> dict[str, Any]:
    """Return `count` children from `start` of the synset of `parent_tag`; roots if it is None.

    An item is [tag, name, image count, image count with descendants, child count].
    """
    tree, parent = _build_tree(results), -1
    if parent_tag is not None:
        require(parent_tag in results.index_by_tag, f"unknown tag {parent_tag!r}")
        parent = get_synset_indices(results).synset[results.index_by_tag[parent_tag]]
    first, end = np.searchsorted(tree.parent, [parent, parent + 1]).tolist()
    nodes = tree.nodes[first:end]
    return {"total": len(nodes), "items": _serialize_nodes(nodes.slice(start, count))}


def collect_tree(results: CorrectedResults) -> list[list[Any]]:
    """Return every [parent tag, items] of `get_tree_page`, for the offline report."""
    tree, tags = _build_tree(results), [*get_synset_links(results).tags.to_pylist(), None]
    items = _serialize_nodes(tree.nodes)
    parents, starts, counts = np.unique(tree.parent, return_index=True, return_counts=True)
    return [
        [tags[parent], items[start : start + count]]
        for parent, start, count in zip(parents, starts, counts, strict=True)
    ]
