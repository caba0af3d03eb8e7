"""Groups all tags under a list of synset lines, replaying only the synsets whose lines changed."""

import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from synvis.review.decisions import SYNSET_ACTIONS, Decision
from synvis.review.merge_constraints import label_components
from synvis.review.synset_replay import ModelSynsets, SynsetReplay

MERGE, SEPARATE, DETACH, RENAME = map(
    SYNSET_ACTIONS.index, ["merge", "separate", "detach", "rename"]
)
NO_PARTNER, DETACHED_PARTNER = -1, -2


class Grouping(NamedTuple):
    """The result of `lines`. The arrays from `root` to `partner` have one element per tag."""

    lines: np.ndarray  # [lines, 3]: action, node, and the other node or a name code
    root: np.ndarray  # the group's member with the highest confidence
    name: np.ndarray  # the code of the group's last rename, or -1
    partner: np.ndarray  # the other tag of the last merge in force, or a *_PARTNER value
    detached: np.ndarray  # [pairs, 2]: a detached tag, and a member of the group that it left


class _Codes(dict[str, int]):
    """Maps each text to its index in `texts`, and appends a text that is not there."""

    def __init__(self, texts: Iterable[str] = ()) -> None:
        self.texts = list(texts)
        super().__init__(zip(self.texts, range(len(self.texts)), strict=True))

    def __missing__(self, text: str) -> int:
        self[text] = len(self.texts)
        self.texts.append(text)
        return self[text]


def count_equal_lines(a: list[Decision], b: list[Decision]) -> int:
    """Return the length of the common prefix of `a` and `b`. Identical objects compare quickly."""
    length = min(len(a), len(b))
    if a[:length] == b[:length]:
        return length
    return next(itertools.compress(range(length), map(operator.ne, a, b)))


def _count_equal_rows(a: np.ndarray, b: np.ndarray) -> int:
    """Return the length of the common prefix of the rows of `a` and `b`."""
    length = min(len(a), len(b))
    return int(np.append((a[:length] != b[:length]).any(axis=1), True).argmax())


def _get_endpoints(lines: np.ndarray) -> np.ndarray:
    """Return the two nodes of each of `lines`; the same node twice if it names only one."""
    return np.column_stack([lines[:, 1], np.where(lines[:, 0] == RENAME, lines[:, 1], lines[:, 2])])


class IncrementalGrouper:
    """Computes each Grouping of `model` from the previous one. It is not thread-safe."""

    def __init__(self, model: ModelSynsets) -> None:
        self.model, self.nodes, self.names = model, _Codes(model.tags), _Codes()
        order = np.argsort(model.rank)
        first_positions = np.unique(model.synset[order], return_index=True)[1]
        root = order[first_positions][model.synset]
        self._last_lines, self._last_codes = list[Decision](), np.empty((0, 3), int)
        unset = np.full(len(model.tags), -1)
        self._grouping = Grouping(
            np.empty((0, 3), int), root, unset, unset,
            np.empty((0, 2), int),
        )  # fmt: skip

    def _encode_lines(self, all_lines: Sequence[Decision]) -> np.ndarray:
        """Return Grouping.lines for `all_lines`, reusing the prefix of the previous call."""
        start = count_equal_lines(self._last_lines, list(all_lines))
        lines = all_lines[start:]
        action_codes, nodes, names = _Codes(SYNSET_ACTIONS), self.nodes, self.names
        columns = [
            [action_codes[line.action] for line in lines],
            [nodes[line.tag] for line in lines],
            [
                names[line.other] if line.action == "rename" else nodes[line.other or line.tag]
                for line in lines
            ],
        ]
        self._last_lines = list(all_lines)
        self._last_codes = np.concatenate([self._last_codes[:start], np.array(columns, int).T])
        return self._last_codes

    def _label_components(self, lines: np.ndarray) -> np.ndarray:
        """Label the nodes. No line about one component affects another's groups."""
        synset_count, absent_count = len(self.model.sizes), len(self.nodes) - len(self.model.tags)
        base = np.append(self.model.synset, synset_count + np.arange(absent_count))
        a, b = base[lines[lines[:, 0] == MERGE, 1:]].T
        return np.asarray(label_components(synset_count + absent_count, a, b)[base])

    def _replay_lines(self, lines: np.ndarray, is_selected: np.ndarray) -> SynsetReplay:
        """Replay the `lines` whose nodes are all in the mask `is_selected`."""
        replay = SynsetReplay(self.model)
        for action, node, other in lines[is_selected[_get_endpoints(lines)].all(axis=1)].tolist():
            if action == RENAME:
                replay.rename_group(node, self.names.texts[other])
            elif action == DETACH:
                replay.detach_node(node)
            else:
                replay.apply_pair(SYNSET_ACTIONS[action], node, other)
        return replay

    def create_replay(self, lines: Sequence[Decision], nodes: Sequence[int]) -> SynsetReplay:
        """Return a replay of `lines` that is valid for `nodes` and the tags connected to them."""
        encoded = self._encode_lines(lines)
        component = self._label_components(encoded)
        return self._replay_lines(encoded, np.isin(component, component[list(nodes)]))

    def group_tags(self, lines: Sequence[Decision]) -> Grouping:
        """Return the grouping under `lines`; the previous object if they are unchanged."""
        previous, encoded = self._grouping, self._encode_lines(lines)
        start = _count_equal_rows(previous.lines, encoded)
        old, new = previous.lines[start:][::-1], encoded[start:][::-1]
        suffix_length = _count_equal_rows(old, new)
        if not len(changed := np.concatenate([old[suffix_length:], new[suffix_length:]])):
            return previous
        component, tag_count = self._label_components(encoded), len(self.model.tags)
        is_stale = np.isin(component, component[_get_endpoints(changed)])
        replay = self._replay_lines(encoded, is_stale)
        root, name, partner = previous.root.copy(), previous.name.copy(), previous.partner.copy()
        pending = set(np.flatnonzero(is_stale[:tag_count]).tolist())
        while pending:
            for group in replay.list_groups(pending.pop()):
                pending.difference_update(group)
                text = replay.find_name(group)
                code = -1 if text is None else self.names[text]
                for node in (node for node in group if node < tag_count):
                    root[node], name[node] = group[0], code
                    partner[node] = _find_partner(replay, node, tag_count)
        pairs = [(node, heir) for heir, nodes in replay.former_members.items() for node in nodes]
        kept_pairs = previous.detached[~is_stale[previous.detached[:, 0]]]
        detached = np.concatenate([kept_pairs, np.array(pairs, int).reshape(-1, 2)])
        self._grouping = Grouping(encoded, root, name, partner, detached)
        return self._grouping


def _find_partner(replay: SynsetReplay, node: int, tag_count: int) -> int:
    merges = [(position, other) for other, position in replay.merges[node].items()]
    if merges := [merge for merge in merges if merge[1] < tag_count]:
        return max(merges)[1]
    return DETACHED_PARTNER if node in replay.formerly_merged else NO_PARTNER
