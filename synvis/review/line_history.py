"""Tracks which batch saved each line of decisions.csv, across edits by other programs."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from synvis.review.decisions import Decision, Decisions


class SavedAnswer(NamedTuple):
    batch: int
    decision: Decision


class LineHistory:
    """The origin of each line. The arrays are parallel to the current `Decisions.lines`."""

    def __init__(self, line_count: int) -> None:
        self.batches = np.zeros(line_count, int)  # 0 if this server did not save the line
        self.versions = np.zeros(line_count, int)  # the version in which the line took effect
        self.erased: list[SavedAnswer] = []  # saved lines that another program removed, by batch

    def append_lines(self, batches: Sequence[int], version: int) -> None:
        self.batches = np.append(self.batches, batches)
        self.versions = np.append(self.versions, np.full(len(batches), version))

    def remove_lines(self, indices: np.ndarray) -> None:
        self.batches = np.delete(self.batches, indices)
        self.versions = np.delete(self.versions, indices)

    def match_lines(self, old: Decisions, new: Decisions, version: int) -> None:
        """Follow an external edit from `old` to `new`, pairing equal lines in order."""
        start, old_count = old.count_common_prefix(new), len(old.lines)
        # An erased answer that reappears, as after an editor's undo, rejoins its batch.
        candidates = old.lines + [answer.decision for answer in self.erased]
        batches = np.append(self.batches, [*(answer.batch for answer in self.erased), 0])
        indices_by_content = defaultdict(list)
        for index in reversed(range(start, len(candidates))):
            indices_by_content[candidates[index][:4]].append(index)
        suffix_matches = [
            indices.pop() if (indices := indices_by_content.get(line[:4])) else len(candidates)
            for line in new.lines[start:]
        ]
        matches = np.append(np.arange(start), np.array(suffix_matches, int))
        is_erased = batches > 0
        is_erased[matches] = False
        erased = (SavedAnswer(int(batches[n]), candidates[n]) for n in np.flatnonzero(is_erased))
        self.erased = sorted(erased, key=lambda answer: answer.batch)
        old_indices = np.minimum(matches, old_count)
        was_overridden = np.append(~old.is_effective, False)[old_indices]
        self.batches, self.versions = (
            batches[matches],
            np.append(self.versions, version)[old_indices],
        )
        self.versions[was_overridden & new.is_effective] = version

    def list_restorable_answers(self, decisions: Decisions) -> list[SavedAnswer]:
        """Return `erased`, without the answers that a later batch in `decisions` overrides."""
        return [
            answer
            for answer in self.erased
            if (index := decisions.find_effective_index(answer.decision)) is None
            or self.batches[index] < answer.batch
        ]
