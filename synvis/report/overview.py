"""The data of the page's first screen."""

import dataclasses
from typing import Any

from synvis.report import next_steps
from synvis.report.catalog import Catalog
from synvis.report.problems import find_problems
from synvis.report.tag_table import get_tag_page as get_tag_page
from synvis.report.tree import get_tree_page as get_tree_page
from synvis.results.stored import StoredResults
from synvis.review.corrected import CorrectedResults
from synvis.store import storage

_MAX_SOURCE_NAMES = 3


def get_dataset_name(stored: StoredResults) -> str:
    """Return the names of the sources of `stored`, or else the name of its directory."""
    names = [source.name for source in stored.image_locations.recorded_sources]
    omitted_count = len(names) - _MAX_SOURCE_NAMES
    name = ", ".join(names[:_MAX_SOURCE_NAMES]) + f" and {omitted_count:,} more" * (
        omitted_count > 0
    )
    return name or storage.get_basename(next_steps.locate_results(stored.outputs))


def summarize_problems(results: CorrectedResults) -> dict[str, Any]:
    """Return the part of the overview that is quick to compute."""
    return {
        "problems": list(map(dataclasses.asdict, find_problems(Catalog(results)))),
        "hasDecisions": bool(results.raw_decisions),
    }


def summarize_outcomes(results: CorrectedResults) -> dict[str, Any]:
    """Return the export's counts, which need a pass over all rows, the evaluation and commands."""
    return {
        "export": next_steps.summarize_export(results),
        "evaluation": next_steps.summarize_evaluation(results),
        "nextSteps": next_steps.list_commands(results.stored),
    }


def build_overview(results: CorrectedResults) -> dict[str, Any]:
    return summarize_problems(results) | summarize_outcomes(results)
