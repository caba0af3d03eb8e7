"""The results under review: saves and undoes batches of decisions, and follows external edits."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from synvis.errors import SynvisError, require
from synvis.results.stored import StoredResults
from synvis.review import file_edits
from synvis.review.conflicts import ConflictError, require_no_unseen_override
from synvis.review.corrected import CorrectedResults
from synvis.review.decisions import Decision, DecisionError, DecisionsFile, find_decisions_file
from synvis.review.line_history import LineHistory, SavedAnswer
from synvis.review.synset_answers import expand_answers
from synvis.store import locks, storage

_MAX_REMEMBERED_REQUESTS = 1000


def _summarize_decisions(decisions: Sequence[Decision]) -> dict[str, Any]:
    return {"count": len(decisions), "first": list(decisions[0][:4])}


class ReviewSession:
    """The file at `location` holds every decision. Batches and erased answers are in memory.

    `version` increases with each change of the decisions. A batch's id is the version it created.
    """

    def __init__(self, stored: StoredResults) -> None:
        self.stored, self.location = stored, find_decisions_file(stored.outputs)
        self._stored_file = storage.find_file(self.location)
        file = DecisionsFile.from_location(self.location)
        self._writer = file_edits.DecisionsWriter(file, self._stored_file)
        self._results = CorrectedResults(stored, file.parse_decisions())
        self._history = LineHistory(len(self._results.raw_decisions.lines))
        self._restorable: list[SavedAnswer] = []
        self._erased_summary: dict[str, Any] | None = None
        self._response_by_request: dict[str, dict[str, Any]] = {}
        self._problem: str | None = None  # why the stored file is invalid
        self.version = 0

    @property
    def results(self) -> CorrectedResults:
        """The results under the file's last valid decisions; the same object until they change."""
        self._reload_if_changed()
        return self._results

    @property
    def line_batches(self) -> np.ndarray:
        """The batch id of each line of `results`; 0 if this session did not save it."""
        return self._history.batches

    def get_state(self) -> dict[str, Any]:
        """Return the version, the file's error if any, and a summary of the erased answers."""
        self._reload_if_changed()
        return {"version": self.version, "problem": self._problem, "erased": self._erased_summary}

    def _set_erased_answers(self, erased: list[SavedAnswer]) -> None:
        """Record `erased`, and summarize those that Restore would append."""
        self._history.erased, decisions = erased, self._results.raw_decisions
        self._restorable = self._history.list_restorable_answers(decisions)
        self._erased_summary = None
        if lines := [answer.decision for answer in self._restorable]:
            overridden_count = len(set(map(decisions.find_effective_index, lines)) - {None})
            self._erased_summary = _summarize_decisions(lines) | {"overrides": overridden_count}

    def _reload_if_changed(self) -> None:
        if (stored_file := storage.find_file(self.location)) == self._stored_file:
            return
        try:
            file = DecisionsFile.from_location(self.location)
            writer = file_edits.DecisionsWriter(file, stored_file)
            results = self._results.replace_decisions(file.parse_decisions())
            results.require_consistent_decisions()
        except SynvisError as error:
            self._stored_file, self._problem = stored_file, str(error)
            return
        except OSError as error:  # possibly transient, so the next call reads the file again
            self._stored_file = storage.File(self.location, -1, "")
            self._problem = f"cannot read {self.location}: {error}"
            return
        self._stored_file, self._writer, self._problem = stored_file, writer, None
        old, new = self._results.raw_decisions, results.raw_decisions
        if old.lines != new.lines:
            self._history.match_lines(old, new, self.version + 1)
            self._publish_results(results)

    def _publish_results(self, results: CorrectedResults) -> None:
        self._results, self.version = results, self.version + 1
        self._set_erased_answers(self._history.erased)

    @contextlib.contextmanager
    def _lock_valid_file(self) -> Iterator[None]:
        """Exclude other review servers, and raise if the file is invalid."""
        with locks.hold_blocking_lock(storage.get_parent(self.location)):
            self._reload_if_changed()
            require(not self._problem, f"Correct the decisions file first: {self._problem}")
            yield

    def _apply_suffix(self, start: int, lines: Sequence[Decision]) -> CorrectedResults:
        """Return the results with `lines` from index `start`. Raise if they are inconsistent."""
        decisions = self._results.raw_decisions.replace_suffix(start, lines)
        results = self._results.replace_decisions(decisions, start)
        results.require_consistent_decisions()
        return results

    def _write_edit(self, edit: file_edits.FileEdit) -> None:
        # An editor takes no lock, and may have saved while the edit was validated.
        if storage.find_file(self.location) != self._stored_file:
            raise ConflictError(f"Nothing was changed: {self.location} has just been edited.")
        size = self._writer.write_edit(edit)
        stored_file = storage.find_file(self.location)
        if stored_file and stored_file.size == size:  # else the next access reloads the file
            self._stored_file = stored_file

    def _append_lines(
        self, decisions: Sequence[Decision], batches: Sequence[int], seen_version: int | None
    ) -> None:
        """Append `decisions` as lines of `batches`, unless one is invalid, unmatched or stale."""
        edit = file_edits.append_decisions(self._writer.file, decisions)
        lines, start = edit.decisions, len(self._results.raw_decisions.lines)
        require(len(lines) == len(decisions), "expected an action in every decision")
        try:
            results = self._apply_suffix(start, lines)
        except DecisionError as error:
            if error.decision.line < lines[0].line:
                raise
            raise SynvisError(f"Not saved: {error.problem}") from error  # it has no line number
        if seen_version is not None:
            unseen_indices = np.flatnonzero(self._history.versions > seen_version)
            require_no_unseen_override(results, unseen_indices, start)
        if (unmatched := results.unmatched_decisions) and unmatched[-1].line >= lines[0].line:
            _, tag, other, uri, _ = decision = unmatched[-1]
            names = decision.tags or ([tag] if tag else filter(None, (other, uri)))
            raise SynvisError(
                f"the results have no {' with '.join(map(repr, names))}"
                + f" on {uri}" * bool(tag and uri)
            )
        self._write_edit(edit)
        self._history.append_lines(batches, self.version + 1)
        self._publish_results(results)

    def add_decisions(
        self,
        decisions: Sequence[Decision],
        version: int | None = None,
        request_id: str | None = None,
    ) -> dict[str, Any]:
        """Save `decisions` as one batch. Return its `batch`, `version`, `count` and `first` line.

        Raises ConflictError if they override a line that is newer than `version`. A repeated
        `request_id` saves nothing, and returns the first response.
        """
        responses = self._response_by_request
        if request_id is not None and request_id in responses:
            return responses[request_id]
        require(decisions, "expected at least one decision")
        with self._lock_valid_file():
            lines = expand_answers(self._results, decisions)
            require(lines, "Not saved: this answer changes nothing.")
            self._append_lines(lines, [self.version + 1] * len(lines), version)
        response = {"batch": self.version, "version": self.version} | _summarize_decisions(
            decisions
        )
        response["count"] = len(lines)
        if request_id is not None:
            responses[request_id] = response
            if len(responses) > _MAX_REMEMBERED_REQUESTS:
                del responses[next(iter(responses))]
        return response

    def _remove_lines(self, indices: np.ndarray) -> dict[str, Any]:
        """Remove the decisions at the sorted `indices`, which belong to one batch."""
        decisions, start = self._results.raw_decisions, int(indices[0])
        removed, batch = decisions.get_lines(indices), int(self.line_batches[start])
        edit = file_edits.remove_decisions(self._writer.file, {line.line for line in removed})
        try:
            results = self._apply_suffix(start, edit.decisions)
        except DecisionError:
            # Raise it again with the line numbers of the unchanged file.
            is_retained = ~np.isin(np.arange(start, len(decisions.lines)), indices)
            self._apply_suffix(
                start, list(itertools.compress(decisions.lines[start:], is_retained))
            )
            raise
        self._write_edit(edit)
        self._history.remove_lines(indices)
        self._publish_results(results)
        remaining_count = int(np.count_nonzero(self.line_batches == batch)) if batch else 0
        response = {"batch": batch, "version": self.version, "remaining": remaining_count}
        return response | _summarize_decisions(removed)

    def undo_batch(self, batch: int) -> dict[str, Any]:
        """Remove the lines of `batch`. Its erased lines are no longer offered for restoring."""
        with self._lock_valid_file():
            indices = np.flatnonzero(self.line_batches == batch)
            require(batch > 0 and len(indices), f"{self.location} no longer contains that answer.")
            response = self._remove_lines(indices)
        self._set_erased_answers([a for a in self._history.erased if a.batch != batch])
        return response

    def undo_line(self, decision: Decision) -> dict[str, Any]:
        """Remove `decision`. Raises ConflictError unless the file has it at `decision.line`."""
        with self._lock_valid_file():
            try:
                index = self._results.raw_decisions.lines.index(decision)
            except ValueError:
                raise ConflictError(f"Not undone: line {decision.line} has changed.") from None
            return self._remove_lines(np.array([index]))

    def _require_version(self, version: int | None) -> None:
        if version not in (None, self.version):
            raise ConflictError("Nothing was changed: the decisions have just changed. Try again.")

    def restore_erased_answers(self, version: int | None = None) -> None:
        """Append the answers that an external edit erased, if the decisions are at `version`."""
        with self._lock_valid_file():
            self._require_version(version)
            if self._restorable:
                batches, decisions = zip(*self._restorable, strict=True)
                self._append_lines(decisions, batches, None)
            self._set_erased_answers([])

    def dismiss_erased_answers(self, version: int | None = None) -> None:
        """Forget the answers that an external edit erased, if the decisions are at `version`."""
        self._reload_if_changed()
        self._require_version(version)
        self._set_erased_answers([])
