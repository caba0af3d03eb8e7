"""The hierarchy of synsets: the predicted relations, corrected by `parent` decisions."""

import functools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from synvis.results.stored import TagRelation
from synvis.review.decided_synsets import DECISION_REASON
from synvis.review.decisions import Decision, Decisions


class SynsetHierarchy:
    """A forest of synsets, each with at most one relation to a parent.

    Decisions apply first. `predicted` then supplies, in order, each relation whose synset has no
    parent or decision yet and that closes no cycle. Raises SynvisError if decisions form a cycle.
    """

    def __init__(
        self,
        synset_by_tag: Mapping[str, int],
        predicted: Iterable[TagRelation],
        decisions: Decisions,
    ) -> None:
        self._synset_by_tag = synset_by_tag
        self._relation_by_synset: dict[int, TagRelation] = {}
        self._parent_by_synset: dict[int, int] = {}
        decision_by_synset = select_parent_decisions(decisions, synset_by_tag)
        for decision in decision_by_synset.values():
            relation = TagRelation(decision.tag, decision.other, 1.0, DECISION_REASON)
            if decision.other and not self._add_relation(relation):
                cycle = self._iter_path_to_root(synset_by_tag[decision.other])
                raise decisions.create_error(
                    decision, _describe_cycle([decision_by_synset[synset] for synset in cycle])
                )
        for relation in predicted:
            synset = synset_by_tag[relation.tag]
            if synset not in decision_by_synset and synset not in self._parent_by_synset:
                self._add_relation(relation)

    def _iter_path_to_root(self, synset: int) -> Iterator[int]:
        """Yield `synset`, then its ancestors, nearest first."""
        yield synset
        while synset in self._parent_by_synset:
            yield (synset := self._parent_by_synset[synset])

    def _add_relation(self, relation: TagRelation) -> bool:
        """Add `relation` unless it would close a cycle. Return whether it was added."""
        child, parent = self._synset_by_tag[relation.tag], self._synset_by_tag[relation.parent]
        if child in self._iter_path_to_root(parent):
            return False
        self._parent_by_synset[child], self._relation_by_synset[child] = parent, relation
        return True

    @functools.cached_property
    def _relations_by_parent(self) -> dict[int, list[TagRelation]]:
        relations_by_parent = defaultdict(list)
        for child, parent in self._parent_by_synset.items():
            relations_by_parent[parent].append(self._relation_by_synset[child])
        return relations_by_parent

    def get_ancestor_relations(self, tag: str) -> list[TagRelation]:
        """Return the relations on the path from the synset of `tag` to its root."""
        *path, _ = self._iter_path_to_root(self._synset_by_tag[tag])
        return [self._relation_by_synset[synset] for synset in path]

    def get_child_relations(self, tag: str) -> Sequence[TagRelation]:
        """Return one relation per child of the synset of `tag`, by descending probability."""
        return self._relations_by_parent.get(self._synset_by_tag[tag], ())

    def list_ancestors(self, synsets: Collection[int]) -> dict[int, list[int]]:
        """Map each of `synsets` to its ancestors among `synsets`, nearest first."""
        return {
            synset: [node for node in self._iter_path_to_root(synset) if node in synsets][1:]
            for synset in synsets
        }


def is_self_loop(decision: Decision, synset_by_tag: Mapping[str, int]) -> bool:
    """Whether the tag and the parent that `decision` names are in one synset."""
    return decision.tag in synset_by_tag and (
        synset_by_tag[decision.tag] == synset_by_tag.get(decision.other)
    )


def select_parent_decisions(
    decisions: Decisions, synset_by_tag: Mapping[str, int]
) -> dict[int, Decision]:
    """Return each synset's last `parent` decision in file order, except unknown tags and loops."""
    decision_by_synset: dict[int, Decision] = {}
    for decision in decisions.filter_by_action("parent"):
        is_known = all(tag in synset_by_tag for tag in decision.tags)
        if is_known and not is_self_loop(decision, synset_by_tag):
            decision_by_synset.pop(synset_by_tag[decision.tag], None)
            decision_by_synset[synset_by_tag[decision.tag]] = decision
    return decision_by_synset


def _describe_cycle(cycle: list[Decision]) -> str:
    """Describe `cycle`. A decision that is not in the file yet has line 0."""
    steps = ", ".join(
        f"{d.tag!r} is a kind of {d.other!r}" + f" (line {d.line})" * bool(d.line) for d in cycle
    )
    return f"parent decisions form a cycle of synsets: {steps}. Change one of these lines"
