"""The overview's outcome: the default export's counts, the evaluation, and the next commands."""

import dataclasses
import functools
import shlex
from typing import Any

from synvis.evaluation.config import CONFIG
from synvis.results.outputs import JobOutput, Outputs
from synvis.results.stored import StoredResults
from synvis.review.corrected import CorrectedResults
from synvis.review.result_cache import cache_per_stored
from synvis.review.training_options import TrainingSetOptions
from synvis.review.training_set import TrainingRows
from synvis.store import storage

_DESCRIPTION_BY_REASON = {
    "noise": "The tag is probably wrong",
    "leak": "A copy of a validation or test image",
    "quality": "A blank or placeholder image",
    "same label twice": "The image has the same label from a synonym",
    "dropped by decision": "You dropped the row",
    "tag dropped": "You dropped the tag",
    "unreadable": "The image could not be read",
    "no tag": "The image has no tag",
    "not scored": "The tag was not among those that were scored",
}
_RUN_DIRECTORIES = ("features", "synsets")


def _has_scores(stored: StoredResults) -> bool:
    return bool(stored.induce_output and stored.induce_output.list_table_files("image_scores"))


@cache_per_stored
def _open_tag_results(stored: StoredResults) -> StoredResults:
    return StoredResults(stored.outputs, use_tag_extraction=True)


@functools.lru_cache(1)
def summarize_export(results: CorrectedResults) -> dict[str, Any] | None:
    """Count what `export` keeps and drops by default. Return None if it cannot run."""
    if not _has_scores(stored := results.stored):
        return None
    if stored.outputs.find_tag_extraction() is not stored.extraction:  # `run --tag-column`
        results = CorrectedResults(_open_tag_results(stored), results.raw_decisions)
    rows = TrainingRows(results)
    counts, selection = rows.count_rows(), rows.selection
    return {
        "keptRows": counts.kept_row_count,
        "keptImages": counts.kept_image_count,
        "droppedImages": counts.dropped_image_count,
        "dropped": [
            [reason, count, _DESCRIPTION_BY_REASON[reason]]
            for reason, count in counts.dropped_counts.items()
        ],
        "protectedSplits": selection.splits.protected_names,
        "protectedFlaggedRows": int((selection.is_kept & selection.is_flagged).sum()),
    }


def locate_results(outputs: Outputs) -> str:
    """Return the one directory that, given as --results, selects the main ones of `outputs`."""
    if len(outputs.directories) == 1:
        return outputs.directories[0]
    directory = outputs.get_primary_output().directory
    is_run_step = storage.get_basename(directory) in _RUN_DIRECTORIES
    parents = set(map(storage.get_parent, outputs.directories))
    return parents.pop() if is_run_step and len(parents) == 1 else directory


def _format_results_argument(outputs: Outputs) -> str:
    """Return the results' bucket URI, or else their directory relative to its parent."""
    if storage.is_bucket(directory := locate_results(outputs)):
        return directory
    name = storage.get_basename(directory)
    return f"./{name}" if name.startswith(("-", "~")) else name


def _list_evaluation_flags(evaluation: JobOutput) -> list[str]:
    """Return the arguments that repeat the options of `evaluation`; FILE stands for a path."""
    arguments = ["--trusted-labels", "FILE"] * bool(evaluation.get_setting("trusted_labels"))
    for field in dataclasses.fields(TrainingSetOptions):
        if (value := evaluation.get_setting(field.name)) is not None and value is not False:
            values = [] if value is True else value if isinstance(value, list) else [value]
            arguments += [f"--{field.name.replace('_', '-')}", *map(str, values)]
    return arguments


def _explain_staleness(results: CorrectedResults, evaluation: JobOutput) -> str | None:
    outputs = results.stored.outputs
    producers = filter(None, (results.stored.induce_output, outputs.find_tag_extraction()))
    if not all(map(evaluation.is_computed_from, producers)):
        return "This was measured on earlier results."
    if evaluation.run["decisions_fingerprint"] != results.raw_decisions.fingerprint:
        return "This was measured before the decisions last changed."
    return None


def summarize_evaluation(results: CorrectedResults) -> dict[str, Any]:
    """Return the `lines` that `evaluate` printed, a `note` on their absence or age, and a command.

    The `command` is None if the evaluation is current, or if it cannot run.
    """
    stored, outputs = results.stored, results.stored.outputs
    evaluation, extraction = outputs.read_evaluation(), outputs.find_tag_extraction()
    can_run = _has_scores(stored) and (
        extraction and extraction.list_table_files(extraction.primary_table)
    )
    flags = _list_evaluation_flags(evaluation) if evaluation else []
    note: str | None = "Not measured: it needs the outputs of `extract` and `induce --features`."
    if evaluation:
        note = _explain_staleness(results, evaluation)
    elif can_run:
        note = (
            "Not measured. `evaluate` trains one linear classifier on the raw rows and one on the "
            f"exported rows, and compares them on {CONFIG.min_images} or more held-out images."
        )
    command = ["synvis", "evaluate", "--results", _format_results_argument(outputs), *flags]
    return {
        "lines": evaluation.run["verdict"] if evaluation else [],
        "options": shlex.join(flags),
        "note": note,
        "command": shlex.join(command) if note and can_run else None,
    }


def list_commands(stored: StoredResults) -> dict[str, Any]:
    """Return the next `commands`, and the `directory` in whose parent they run, or None."""
    argument = _format_results_argument(stored.outputs)
    commands = [("review", "Answer what is flagged", "")]
    if _has_scores(stored):
        commands += [
            ("export manifest", "Write the cleaned training set", " --output cleaned.csv"),
            ("export dropped", "List each dropped row with its reason", " --output dropped.csv"),
        ]
    return {
        "directory": None if storage.is_bucket(argument) else argument,
        "commands": [
            [name, purpose, f"synvis {name} --results {shlex.quote(argument)}{options}"]
            for name, purpose, options in commands
        ],
    }
