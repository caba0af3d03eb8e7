"""The meaning of `merge`, `separate`, `detach` and `rename` lines, applied in file order.

Tags are nodes: a row index of the model's table, or a larger number for a tag that it lacks.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from synvis.results.tagged_images import find_indices

_Edges = defaultdict[int, dict[int, int]]  # node -> adjacent node -> the position of the line


class ModelSynsets:
    """The arrays of a synsets `table`, with one element per tag."""

    def __init__(self, table: pa.Table) -> None:
        self.tags: list[str] = table["tag"].to_pylist()
        self.index_by_tag = {tag: index for index, tag in enumerate(self.tags)}
        self.ids = np.asarray(table["synset"].to_numpy(), np.int64)
        _, self.synset, self.sizes = np.unique(self.ids, return_inverse=True, return_counts=True)
        nearest = find_indices(table["nearest"], table["tag"])
        self.nearest = np.where(self.synset[nearest] == self.synset, nearest, -1)
        keys = pa.table({"confidence": table["confidence"].fill_null(0), "tag": table["tag"]})
        order = pc.sort_indices(keys, [("confidence", "descending"), ("tag", "ascending")])
        self.rank = np.argsort(order.to_numpy())
        self._members = np.argsort(self.synset, kind="stable").tolist()
        self._offsets = [0, *np.cumsum(self.sizes).tolist()]

    def list_members(self, synset: int) -> list[int]:
        return list(self._members[self._offsets[synset] : self._offsets[synset + 1]])


class _ConstrainedUnionFind:
    """Union-find over `nodes`, with `separations` as cannot-link constraints."""

    def __init__(self, nodes: Collection[int], separations: _Edges) -> None:
        self._parents = {node: node for node in nodes}
        self._cannot_link = {node: self._parents.keys() & separations[node] for node in nodes}

    def find_root(self, node: int) -> int:
        while (parent := self._parents[node]) != node:
            self._parents[node] = self._parents[parent]
            node = parent
        return node

    def merge_sets(self, a: int, b: int) -> bool:
        a, b = sorted(map(self.find_root, (a, b)), key=lambda root: -len(self._cannot_link[root]))
        if a == b:
            return True
        if any(self.find_root(node) == a for node in self._cannot_link[b]):
            return False
        self._parents[b] = a
        self._cannot_link[a] |= self._cannot_link.pop(b)
        return True


class SynsetReplay:
    """The groups of `model` after the lines applied so far.

    Each node is in a base set, whose members stay together as far as separations allow. It starts
    as the node's synset. `detach` replaces the node's group by two base sets, the node and the
    rest, so the rest no longer depends on links through the node.
    """

    def __init__(self, model: ModelSynsets) -> None:
        self._model, self._positions = model, itertools.count()
        self.merges: _Edges = defaultdict(dict)
        self.separations: _Edges = defaultdict(dict)
        self.former_members: dict[int, list[int]] = {}  # the nodes detached from a node's group
        self.formerly_merged: set[int] = set()  # the nodes whose merge partner was detached
        self._renames: dict[int, tuple[int, str]] = {}
        self._base_by_node: dict[int, int] = {}  # negative; only those that `detach` assigned
        self._members_by_base: dict[int, list[int]] = {}

    def apply_pair(self, action: str, a: int, b: int) -> None:
        """Apply a `merge` or `separate` line, which replaces any earlier one about the pair."""
        added, removed = self.merges, self.separations
        if action == "separate":
            added, removed = removed, added
        if a != b:
            added[a][b] = added[b][a] = next(self._positions)
            removed[a].pop(b, None)
            removed[b].pop(a, None)

    def rename_group(self, node: int, name: str) -> None:
        if node < len(self._model.tags):
            self._renames[node] = next(self._positions), name

    def detach_node(self, node: int) -> None:
        """Remove `node` from its group, which keeps its name unless that is the node's tag."""
        group, tags = self.find_group(node), self._model.tags
        rest, name = [member for member in group if member != node], self.find_name(group)
        for members in ([node], rest):
            self._members_by_base[base := -1 - next(self._positions)] = members
            self._base_by_node |= dict.fromkeys(members, base)
        for partner in self.merges.pop(node, ()):
            del self.merges[partner][node]
            self.formerly_merged.add(partner)
        self.formerly_merged.discard(node)
        if not rest or rest[0] >= len(tags) or node >= len(tags):
            return
        heir = rest[0]
        self.former_members.setdefault(heir, []).extend([*self.former_members.pop(node, ()), node])
        if name is not None:
            rename = max(self._renames[member] for member in group if member in self._renames)
            for member in group:
                self._renames.pop(member, None)
            named_node = self._model.index_by_tag.get(name, -1)
            self._renames[named_node if named_node in group else heir] = rename

    def find_name(self, group: Iterable[int]) -> str | None:
        """Return the name from the last rename of a node in `group`, or None if there is none."""
        renames = [self._renames[node] for node in group if node in self._renames]
        return max(renames)[1] if renames else None

    def find_group(self, node: int) -> list[int]:
        """Return the group of `node`, by descending confidence, with absent tags last."""
        return next(group for group in self.list_groups(node) if node in group)

    def list_groups(self, node: int) -> list[list[int]]:
        """Return the groups of the nodes that base sets and merges connect to `node`."""
        component, visited_bases, stack = {node}, set(), [node]
        while stack:
            adjacent = list(self.merges[current := stack.pop()])
            if (base := self._get_base(current)) not in visited_bases:
                visited_bases.add(base)
                adjacent += self._list_base_members(base)
            stack += (new_nodes := set(adjacent) - component)
            component |= new_nodes
        return self.partition_nodes(component)

    def partition_nodes(self, nodes: set[int]) -> list[list[int]]:
        """Group the connected `nodes` by merges, then by nearest member, then by base set.

        Merges are added latest first, and the other links by descending confidence, so that a
        separation cuts the weakest link.
        """
        model, tag_count = self._model, len(self._model.tags)
        ordered = sorted(nodes, key=lambda node: model.rank[node] if node < tag_count else node)
        if all(nodes.isdisjoint(self.separations[node]) for node in ordered):
            return [ordered]
        groups = _ConstrainedUnionFind(ordered, self.separations)
        merges = [(position, a, b) for a in ordered for b, position in self.merges[a].items()]
        for _, a, b in sorted(merges, reverse=True):
            if a < b and b in nodes:
                groups.merge_sets(a, b)
        for node in ordered:
            nearest = int(model.nearest[node]) if node < tag_count else -1
            if nearest in nodes and self._get_base(nearest) == self._get_base(node):
                groups.merge_sets(node, nearest)
        parts_by_base: dict[int, list[int]] = defaultdict(list)
        for node in ordered:
            parts = parts_by_base[self._get_base(node)]
            if not any(groups.merge_sets(node, part) for part in parts):
                parts.append(node)
        members_by_root = defaultdict(list)
        for node in ordered:
            members_by_root[groups.find_root(node)].append(node)
        return list(members_by_root.values())

    def find_forced_split(self, a: int, b: int) -> list[list[int]] | None:
        """Return the two parts of the group of `a` and `b`, if `separate` alone cannot make them.

        That is so if other merges connect the two, or if a part would join another group.
        """
        group = set(self.find_group(a))
        if a == b or b not in group:
            return None
        position = self.merges[a].get(b)
        self.apply_pair("separate", a, b)
        parts = self.partition_nodes(group)
        is_forced = any(self.find_group(part[0]) != part for part in parts) or any(
            not self.merges[node].keys().isdisjoint(parts[1]) for node in parts[0]
        )
        del self.separations[a][b], self.separations[b][a]
        if position is not None:
            self.merges[a][b] = self.merges[b][a] = position
        return parts if is_forced else None

    def _get_base(self, node: int) -> int:
        if node in self._base_by_node:
            return self._base_by_node[node]
        return int(self._model.synset[node]) if node < len(self._model.tags) else node

    def _list_base_members(self, base: int) -> list[int]:
        if base >= len(self._model.tags):
            return [base]
        members = self._members_by_base[base] if base < 0 else self._model.list_members(base)
        return [node for node in members if self._base_by_node.get(node, base) == base]
