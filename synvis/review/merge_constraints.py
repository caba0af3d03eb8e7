"""Detects `separate` decisions that contradict a chain of `merge` decisions."""

from collections import defaultdict, deque
from typing import TYPE_CHECKING

import numpy as np
from scipy import sparse

if TYPE_CHECKING:
    from synvis.review.decisions import Decision, Decisions


def _traverse_merges(
    merges_by_tag: dict[str, list[Decision]], start: str
) -> dict[str, Decision | None]:
    """Breadth-first search: map each tag connected to `start` to the merge that reached it."""
    edge_by_tag: dict[str, Decision | None] = {start: None}
    queue = deque([start])
    while queue:
        for merge in merges_by_tag.get(queue.popleft(), ()):
            for tag in {merge.tag, merge.other}.difference(edge_by_tag):
                edge_by_tag[tag] = merge
                queue.append(tag)
    return edge_by_tag


def label_components(node_count: int, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return each node's connected component in the graph with the edges (`a[i]`, `b[i]`)."""
    graph = sparse.coo_array((np.ones(len(a), bool), (a, b)), (node_count, node_count))
    return np.asarray(sparse.csgraph.connected_components(graph, directed=False)[1])


def list_merges_in_force(decisions: Decisions) -> list[Decision]:
    """Return the effective merges after which neither tag is detached, in file order."""
    detached, merges = set(), []
    for decision in reversed(decisions.filter_by_action("merge", "detach")):
        action, tag, other, _, _ = decision
        if action == "detach":
            detached.add(tag)
        elif tag not in detached and other not in detached:
            merges.append(decision)
    return merges[::-1]


def require_consistent(decisions: Decisions) -> None:
    """Raise SynvisError, with the line numbers, if merges connect two separated tags."""
    separations = decisions.filter_by_action("separate")
    if not (separations and (merges := list_merges_in_force(decisions))):
        return
    nodes: dict[str, int] = {}
    a = np.array([nodes.setdefault(merge.tag, len(nodes)) for merge in merges])
    b = np.array([nodes.setdefault(merge.other, len(nodes)) for merge in merges])
    components = dict(zip(nodes, label_components(len(nodes), a, b).tolist(), strict=True))
    for separation in separations:
        if components.get(separation.tag, -1) != components.get(separation.other):
            continue
        merges_by_tag = defaultdict(list)
        for merge in merges:
            merges_by_tag[merge.tag].append(merge)
            merges_by_tag[merge.other].append(merge)
        edge_by_tag = _traverse_merges(merges_by_tag, separation.tag)
        tag, lines = separation.other, []
        while edge := edge_by_tag[tag]:
            lines.append(edge.line)
            tag = edge.tag if tag == edge.other else edge.other
        *leading, last = map(str, sorted(lines))
        raise decisions.create_error(
            separation,
            f"{separation.tag!r} and {separation.other!r} are to be separate, but lines "
            f"{', '.join(leading)} and {last} merge them. Change one of these lines",
        )
