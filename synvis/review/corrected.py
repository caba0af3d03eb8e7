"""Stored results with the review decisions applied. Lookups, reports and exports read these."""

import functools
from collections import defaultdict
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from synvis.results.stored import DuplicateImages, StoredResults, clear_singleton_confidence
from synvis.results.tagged_images import TaggedImages, find_indices
from synvis.review.decided_duplicates import DecidedDuplicates, apply_duplicate_decisions
from synvis.review.decided_images import DecidedImages
from synvis.review.decided_synsets import apply_decisions, read_model_synsets
from synvis.review.decisions import (
    DUPLICATE_ACTIONS,
    SYNSET_ACTIONS,
    Decision,
    Decisions,
    TagNormalizer,
    read_output_decisions,
)
from synvis.review.hierarchy import SynsetHierarchy, is_self_loop

_TAG_ACTIONS = (*SYNSET_ACTIONS, "parent", "drop_tag", "keep_tag")
# The cached properties of CorrectedResults, by the only actions that they depend on.
_CACHED_NAMES_BY_ACTIONS = {
    (): ("_normalizer",),
    SYNSET_ACTIONS: ("synsets", "synset_ids", "_synset_by_tag"),
    (*SYNSET_ACTIONS, "parent"): ("hierarchy", "_decided_hierarchy"),
    ("drop_tag", "keep_tag"): ("dropped_tags",),
    _TAG_ACTIONS: ("exported_synsets", "_unmatched_tag_decisions"),
    DUPLICATE_ACTIONS: ("decided_duplicates", "_duplicate_images_by_name", "_unmatched_duplicates"),
}


class CorrectedResults:
    def __init__(self, stored: StoredResults, decisions: Decisions | None = None) -> None:
        self.stored = stored
        self.raw_decisions = (
            read_output_decisions(stored.outputs) if decisions is None else decisions
        )

    def replace_decisions(self, decisions: Decisions, start: int | None = None) -> CorrectedResults:
        """Return a copy with `decisions`, which reuses what the differing lines do not affect.

        `start`, if known, is a number of leading lines that are unchanged.
        """
        updated, cached = CorrectedResults(self.stored, decisions), vars(self)
        if start is None:
            start = self.raw_decisions.count_common_prefix(decisions)
        old_lines, new_lines = self.raw_decisions.lines[start:], decisions.lines[start:]
        changed_actions = {decision.action for decision in old_lines + new_lines}
        for actions, names in _CACHED_NAMES_BY_ACTIONS.items():
            if changed_actions.isdisjoint(actions):
                vars(updated).update({name: cached[name] for name in names if name in cached})
        normalized_lines = list(map(self._normalizer.normalize_decision, new_lines))
        updated.decisions = (
            decisions
            if self.decisions is self.raw_decisions and normalized_lines == new_lines
            else self.decisions.replace_suffix(start, normalized_lines)
        )
        if "decided_images" in cached:
            updated.decided_images = self.decided_images.replace_suffix(
                updated.decisions.lines, start
            )
        return updated

    @functools.cached_property
    def synsets(self) -> pa.Table:
        """The synsets table in stored row order, so that decisions never change a tag's index."""
        return apply_decisions(read_model_synsets(self.stored), self.decisions)

    @property
    def tags(self) -> list[str]:
        return self.stored.tags

    @property
    def index_by_tag(self) -> dict[str, int]:
        return self.stored.index_by_tag

    @functools.cached_property
    def synset_ids(self) -> np.ndarray:
        return np.asarray(self.synsets["synset"].to_numpy())

    @functools.cached_property
    def _synset_by_tag(self) -> dict[str, int]:
        return dict(zip(self.tags, self.synset_ids.tolist(), strict=True))

    @functools.cached_property
    def hierarchy(self) -> SynsetHierarchy:
        return SynsetHierarchy(self._synset_by_tag, self.stored.relations, self.decisions)

    @functools.cached_property
    def _decided_hierarchy(self) -> SynsetHierarchy | None:
        """The hierarchy of the `parent` decisions alone, which is cheaper than `hierarchy`."""
        if not self.decisions.filter_by_action("parent"):
            return None
        return SynsetHierarchy(self._synset_by_tag, (), self.decisions)

    def require_consistent_decisions(self) -> None:
        """Raise if two synsets have the same name, or if `parent` decisions form a cycle."""
        _ = self.synsets, self._decided_hierarchy

    def get_synset_name(self, tag: str) -> str:
        return self.synsets["name"][self.index_by_tag[tag]].as_py() or tag

    @functools.cached_property
    def _normalizer(self) -> TagNormalizer:
        return TagNormalizer(self.index_by_tag)

    @functools.cached_property
    def decisions(self) -> Decisions:
        return self.raw_decisions.normalize_tags(self.index_by_tag)

    @functools.cached_property
    def dropped_tags(self) -> set[str]:
        """The tags with a `drop_tag` decision, which exports omit."""
        return {decision.tag for decision in self.decisions.filter_by_action("drop_tag")}

    @property
    def renames(self) -> dict[str, str]:
        """The synset names that `rename` decisions assign, each keyed by one of its tags."""
        lines = [d for d in self.decisions.list_lines("rename") if d.tag in self.index_by_tag]
        rows = find_indices(pa.array([d.other for d in lines], pa.string()), self.synsets["name"])
        ids = self.synset_ids  # a detached tag has left the name behind
        return {
            d.tag if ids[self.index_by_tag[d.tag]] == ids[row] else self.tags[row]: d.other
            for d, row in zip(lines, rows.tolist(), strict=True)
            if row >= 0
        }

    def get_synset_members(self, tag: str) -> list[dict[str, Any]]:
        """Return the rows of the synset of `tag`, sorted by `get_member_sort_key`."""
        member_indices = np.flatnonzero(self.synset_ids == self.synset_ids[self.index_by_tag[tag]])
        return sorted(self.synsets.take(member_indices).to_pylist(), key=get_member_sort_key)

    @functools.cached_property
    def decided_images(self) -> DecidedImages:
        return DecidedImages(self.stored).replace_suffix(self.decisions.lines, 0)

    @property
    def images(self) -> TaggedImages:
        return self.decided_images.images

    @functools.cached_property
    def _duplicate_images_by_name(self) -> dict[str, list[int]]:
        lines = self.decisions.filter_by_action(*DUPLICATE_ACTIONS)
        return self.stored.resolve_image_names(
            [line.uri for line in lines] + [line.other for line in lines if line.other]
        )

    @functools.cached_property
    def decided_duplicates(self) -> DecidedDuplicates:
        lines = self.decisions.filter_by_action(*DUPLICATE_ACTIONS)
        return apply_duplicate_decisions(
            self.stored.duplicates, lines, self._duplicate_images_by_name
        )

    @property
    def duplicates(self) -> DuplicateImages:
        return self.decided_duplicates.groups

    @functools.cached_property
    def _unmatched_duplicates(self) -> list[Decision]:
        names = self._duplicate_images_by_name
        return [
            line
            for line in self.decisions.filter_by_action(*DUPLICATE_ACTIONS)
            if line.uri not in names or (line.other and line.other not in names)
        ]

    @functools.cached_property
    def _unmatched_tag_decisions(self) -> list[Decision]:
        lines, tags = self.decisions.filter_by_action(*_TAG_ACTIONS), self.index_by_tag
        return [
            line
            for line in lines
            if line.tag not in tags
            or (line.other and line.action != "rename" and line.other not in tags)
        ]

    @functools.cached_property
    def unmatched_decisions(self) -> list[Decision]:
        """The effective decisions about a tag or an image that is not in the results."""
        indices = self.decided_images.find_unmatched_line_indices()
        unmatched = self.decisions.get_lines(indices[self.decisions.is_effective[indices]])
        unmatched += self._unmatched_duplicates + self._unmatched_tag_decisions
        return sorted(unmatched, key=lambda line: line.line)

    def format_summary(self) -> str:
        """Return one sentence that counts the applied decisions, and the others by cause."""
        self_loops = [
            decision
            for decision in self.decisions.filter_by_action("parent")
            if is_self_loop(decision, self._synset_by_tag)
        ]
        unapplied_by_cause = {
            "name a tag or image that is not there": self.unmatched_decisions,
            "name a parent in the tag's own synset, and need a `separate`": self_loops,
        }
        applied_count = self.decisions.effective_count - sum(map(len, unapplied_by_cause.values()))
        message = f"Obeying {applied_count:,} decisions in {self.decisions.location}"
        for cause, unapplied in unapplied_by_cause.items():
            if lines := [str(decision.line) for decision in unapplied]:
                line_list = ", ".join(lines[:5]) + ", ..." * (len(lines) > 5)
                message += f"; {len(lines):,} more {cause} (lines {line_list})"
        return message

    @property
    def sorted_synsets(self) -> pa.Table:
        return self.synsets.sort_by("synset")

    @functools.cached_property
    def exported_synsets(self) -> pa.Table:
        """`synsets` without `dropped_tags`. A synset named after one is renamed to a member."""
        if not self.dropped_tags:
            return self.sorted_synsets
        table = self.sorted_synsets.filter(~pc.field("tag").isin(sorted(self.dropped_tags)))
        rows, members_to_rename = table.to_pylist(), defaultdict(list)
        assigned_names = set(self.renames.values())
        for row in rows:
            if row["name"] in self.dropped_tags and row["name"] not in assigned_names:
                members_to_rename[row["synset"]].append(row)
            if row["nearest"] in self.dropped_tags:
                row["nearest"] = None
        for members in members_to_rename.values():
            name = min(members, key=get_member_sort_key)["tag"]
            for row in members:
                row["name"] = name
        return clear_singleton_confidence(pa.Table.from_pylist(rows, table.schema))

    def list_exported_ancestors(self) -> dict[int, list[int]]:
        """Map each synset in `exported_synsets` to its exported ancestors, nearest first."""
        self.stored.require_induce_table("relations")
        return self.hierarchy.list_ancestors(set(self.exported_synsets["synset"].to_pylist()))


def get_member_sort_key(row: dict[str, Any]) -> tuple[bool, float]:
    """Return a key for `row` that sorts the synset's name first, then by descending confidence."""
    return row["tag"] != row["name"], -(row["confidence"] or 0)
