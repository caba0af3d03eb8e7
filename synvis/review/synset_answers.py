"""Turns the page's answers about synsets into the lines of decisions.csv that have that effect.

In the file, `merge` yields to separations, and a `separate` within a chain of merges is an error.
On the page the later answer wins, so an answer may need lines that override earlier ones.
"""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from synvis.errors import SynvisError, require
from synvis.results.tagged_images import find_indices
from synvis.review.corrected import CorrectedResults
from synvis.review.decided_synsets import (
    DecidedSynsets,
    describe_name_conflict,
    find_name_conflicts,
    get_resolver,
    list_synset_lines,
    read_model_synsets,
)
from synvis.review.decisions import PAIR_ACTIONS, SYNSET_ACTIONS, Decision, DecisionError, Decisions
from synvis.review.hierarchy import SynsetHierarchy, is_self_loop, select_parent_decisions
from synvis.review.synset_replay import SynsetReplay
from synvis.text.keys import make_identity_key

_RELATION_ACTIONS = (*PAIR_ACTIONS, "parent")


def _get_synset_by_tag(results: CorrectedResults) -> dict[str, int]:
    return dict(zip(results.tags, results.synset_ids.tolist(), strict=True))


def _resolve_tag(results: CorrectedResults, text: str) -> str:
    """Return the tag that `text` names: itself, a member of that synset, or a unique spelling."""
    if not text or text in results.index_by_tag:
        return text
    names = results.synsets["name"]
    if (row := find_indices(pa.array([text]), names)[0]) >= 0:
        return results.tags[row]
    key = make_identity_key(text)
    for texts in (results.tags, names.fill_null("").to_pylist()):
        rows = [row for row, other in enumerate(texts) if make_identity_key(other) == key]
        if len({texts[row] for row in rows}) == 1:
            return results.tags[rows[0]]
    return text


def _resolve_tags(results: CorrectedResults, answer: Decision) -> Decision:
    if answer.action not in (*SYNSET_ACTIONS, "parent"):
        return answer
    answer = answer._replace(tag=_resolve_tag(results, answer.tag))
    if answer.action in _RELATION_ACTIONS:
        return answer._replace(other=_resolve_tag(results, answer.other))
    return answer


class _AnswerExpander:
    """Expands answers one after another, applying each line to `replay`."""

    def __init__(self, results: CorrectedResults, replay: SynsetReplay) -> None:
        self._results, self._replay = results, replay
        self._tags, self._rows = results.tags, results.index_by_tag

    def expand_answer(self, answer: Decision) -> list[Decision]:
        row, lines = self._rows[answer.tag], [answer]
        if answer.action == "merge":
            lines += self._override_separations(row, self._rows[answer.other])
        elif answer.action == "separate":
            lines[:0] = self._split_group(row, self._rows[answer.other])
        elif answer.action == "detach":
            lines += self._transfer_parents(row)
        for line in lines:
            row = self._rows[line.tag]
            if line.action == "detach":
                self._replay.detach_node(row)
            elif line.action in PAIR_ACTIONS:
                self._replay.apply_pair(line.action, row, self._rows[line.other])
        return lines

    def _list_members(self, row: int) -> list[int]:
        return [node for node in self._replay.find_group(row) if node < len(self._tags)]

    def _override_separations(self, a: int, b: int) -> Iterator[Decision]:
        """Yield a merge for each separated pair between the groups of `a` and `b`."""
        others = set(self._list_members(b))
        for member in self._list_members(a):
            for other in sorted(others.intersection(self._replay.separations[member])):
                if (member, other) != (a, b):
                    yield Decision("merge", self._tags[member], self._tags[other])

    def _split_group(self, a: int, b: int) -> list[Decision]:
        """Return the lines that detach the smaller part and rejoin it, if `separate` needs them."""
        if (parts := self._replay.find_forced_split(a, b)) is None:
            return []
        part = min(parts, key=lambda part: (len(part), a not in part))
        tags = [self._tags[node] for node in part if node < len(self._tags)]
        return [Decision("detach", tag) for tag in tags] + [
            Decision("merge", tags[0], tag) for tag in tags[1:]
        ]

    def _transfer_parents(self, row: int) -> list[Decision]:
        """Return the lines that keep the `parent` decisions about the tag `row` with its synset."""
        rest = [member for member in self._list_members(row) if member != row]
        tag, decisions = self._tags[row], self._results.decisions.filter_by_action("parent")
        if not rest or not any(tag in decision.tags for decision in decisions):
            return []
        heir = self._tags[rest[0]]
        last_by_synset = select_parent_decisions(
            self._results.decisions, _get_synset_by_tag(self._results)
        )

        def replace_tag(text: str) -> str:
            return heir if text == tag else text

        return [
            Decision("parent", replace_tag(decision.tag), replace_tag(decision.other))
            for decision in last_by_synset.values()
            if tag in decision.tags
        ]


def _resolve_name_conflicts(
    results: CorrectedResults, decided: DecidedSynsets, answers: Sequence[Decision]
) -> Iterator[Decision]:
    """Yield renames for the synsets that `answers` split off under another synset's name.

    Raises SynvisError if one of `answers` is a rename to such a name.
    """
    if not (conflicts := find_name_conflicts(decided)):
        return
    tags, root = results.tags, decided.grouping.root
    for answer in answers:
        if answer.action == "rename" and answer.other in conflicts:
            own_root = root[results.index_by_tag[answer.tag]]
            other = next(row for row in conflicts[answer.other] if row != own_root)
            raise SynvisError(describe_name_conflict(answer.other, tags[other]))
    used_names, sizes = set(decided.table["name"].to_pylist()), np.bincount(root)
    for name, rows in conflicts.items():
        named_root = root[results.index_by_tag[name]] if name in results.index_by_tag else -1
        rows.sort(
            key=lambda row: (
                results.get_synset_name(tags[row]) == name,
                row == named_root,
                sizes[row],
            )
        )
        for row in rows[:-1]:
            members = (tags[member] for member in [row, *np.flatnonzero(root == row)])
            numbered_names = (f"{name} ({number})" for number in itertools.count(2))
            new_name = next(
                n for n in itertools.chain(members, numbered_names) if n not in used_names
            )
            used_names.add(new_name)
            yield Decision("rename", tags[row], new_name)


def _require_acyclic_parents(results: CorrectedResults, answers: Sequence[Decision]) -> None:
    """Raise SynvisError if the `parent` lines in `answers`, which have no number, close a cycle."""
    if not (parents := [answer for answer in answers if answer.action == "parent"]):
        return
    synset_by_tag = _get_synset_by_tag(results)
    try:
        lines = Decisions(results.decisions.filter_by_action("parent") + parents)
        SynsetHierarchy(synset_by_tag, (), lines)
    except DecisionError as error:
        raise SynvisError(f"Not saved: {error.problem}") from error
    for answer in parents:
        require(
            not is_self_loop(answer, synset_by_tag),
            f"Not saved: {answer.tag!r} and {answer.other!r} are in the same synset",
        )


def _is_synset_answer(results: CorrectedResults, answer: Decision) -> bool:
    """Whether `answer` is about synsets and names known tags. The caller rejects unknown ones."""
    return answer.action in SYNSET_ACTIONS and all(
        tag in results.index_by_tag for tag in (answer.tag, *answer.tags)
    )


def expand_answers(results: CorrectedResults, decisions: Sequence[Decision]) -> list[Decision]:
    """Return the lines to append for the answers `decisions`, given the current `results`.

    `merge` joins two whole synsets, `separate` splits at most one synset in two, and `detach`
    changes nothing else. A synset's name may stand for a tag. Other actions are returned unchanged.
    """
    decisions = [_resolve_tags(results, decision) for decision in decisions]
    _require_acyclic_parents(results, decisions)
    if not (answers := [answer for answer in decisions if _is_synset_answer(results, answer)]):
        return list(decisions)
    resolver = get_resolver(read_model_synsets(results.stored))
    lines = list_synset_lines(results.decisions)
    rows = [results.index_by_tag[tag] for answer in answers for tag in answer.tags]
    expander, expanded = _AnswerExpander(results, resolver.create_replay(lines, rows)), []
    for decision in decisions:
        is_answer = _is_synset_answer(results, decision)
        expanded += expander.expand_answer(decision) if is_answer else [decision]
    decided = resolver.apply_lines(lines + [d for d in expanded if _is_synset_answer(results, d)])
    return [*expanded, *_resolve_name_conflicts(results, decided, answers)]
