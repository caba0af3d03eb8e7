"""The `evaluate` job: compares linear probes trained on the raw rows and on the exported rows."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from synvis.errors import SynvisError
from synvis.jobs import artifacts
from synvis.jobs.evaluate.dataset import EvaluationDataset, build_dataset
from synvis.jobs.evaluate.probes import run_probes
from synvis.jobs.evaluate.settings import EvaluateSettings
from synvis.jobs.evaluate.summary import build_tables, format_verdict
from synvis.jobs.evaluate.trusted_labels import read_trusted_cells
from synvis.jobs.lifecycle import Output, Run, build_recipe
from synvis.results.outputs import JobOutput, Outputs, locate_evaluation
from synvis.results.stored import StoredResults
from synvis.review.corrected import CorrectedResults
from synvis.review.training_set import TrainingRows
from synvis.store import storage, tables
from synvis.store.runs import compute_digest


def _get_extraction(stored: StoredResults) -> JobOutput:
    stored.require_induce_table("image_scores", "--features")
    if not (
        stored.extraction and stored.extraction.list_table_files(stored.extraction.primary_table)
    ):
        raise SynvisError(
            f"the feature table that {stored.outputs.get_output('induce').directory} was "
            "computed from is not available; `evaluate` needs that output of `extract`"
        )
    return stored.extraction


def _resolve_locations(settings: EvaluateSettings, induced: JobOutput) -> EvaluateSettings:
    return dataclasses.replace(
        settings,
        results=storage.locate_input(settings.results),
        output=settings.output or locate_evaluation(induced),
        trusted_labels=settings.trusted_labels and storage.locate_input(settings.trusted_labels),
    )


def _write_results(
    get_dataset: Callable[[], EvaluationDataset], stored: StoredResults, output: Output
) -> dict[str, Any]:
    dataset = get_dataset()
    with output.time_stage("probes"):
        probe_results = run_probes(dataset, _get_extraction(stored))
    stored.outputs.require_unchanged()
    with output.time_stage("write"):
        table_by_name = build_tables(dataset, probe_results)
        for name, table in table_by_name.items():
            tables.write_table(output.get_staged_path(name), table)
    counts = {
        "classes": len(dataset.classes),
        "scored_classes": len(table_by_name["by_class"]),
        "held_out_images": len(probe_results.images),
        "leaks": dataset.leak_count,
    }
    verdict = format_verdict(dataset, table_by_name)
    return {"counts": counts, "penalties": probe_results.penalty_by_arm, "verdict": verdict}


def run_job(settings: EvaluateSettings) -> Run:
    """Run `evaluate` with `settings` and return its run.json. Raises TooFewRowsError."""
    stored = StoredResults(Outputs(settings.results), use_tag_extraction=True)
    extraction, induced = _get_extraction(stored), stored.outputs.get_output("induce")
    settings, results = _resolve_locations(settings, induced), CorrectedResults(stored)
    output, trusted_file = Output(artifacts.EVALUATE, settings), settings.trusted_labels
    trusted = (read_trusted_cells(trusted_file), trusted_file) if trusted_file else None

    @functools.cache
    def get_dataset() -> EvaluationDataset:
        with output.time_stage("select"):
            return build_dataset(results, TrainingRows(results, settings), trusted)

    if not output.read_manifest().run:
        get_dataset()  # too few rows must not leave an empty output directory
    inputs = {
        "extract": extraction.manifest.describe_input(extraction.primary_table),
        "induce": induced.manifest.describe_input("image_scores"),
    }
    metadata = {"inputs": inputs, "decisions_fingerprint": results.raw_decisions.fingerprint}
    generations = [record["generation"] for record in inputs.values()]
    run = output.produce_results(
        build_recipe(settings, "results"),
        compute_digest(generations, results.raw_decisions.fingerprint, trusted and trusted[0]),
        lambda: _write_results(get_dataset, stored, output) | metadata,
        shared_inputs=(extraction.directory,),
    )
    print("\n".join(run["verdict"]))
    output.print_summary(run, "{scored_classes:,} of {classes:,} classes have held-out images")
    return run
