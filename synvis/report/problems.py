"""Counts each kind of problem that is still open, with examples, or says why it was not checked.

The counts come from the review queues. A confirmed duplicate still counts, unlike in its grid.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from synvis.report.catalog import Catalog
from synvis.report.failures import list_failures
from synvis.results.stored import StoredResults
from synvis.review.protected_splits import ImageSplits
from synvis.review.tag_queues import MIN_VISUALNESS

_EXAMPLE_COUNT = 4
_NO_EXTRACTION = "These results include no output of `extract`."
_NO_INDUCTION = "These results include no output of `induce`."


@dataclass(frozen=True)
class Example:
    images: list[int]
    names: list[str]  # tags, splits, issues or a file name
    note: str


@dataclass
class Problem:
    kind: str  # of its grid, or "failures"
    title: str
    unit: str  # the singular noun for what `count` counts
    description: str
    count: int | None = None  # None if it was not checked
    note: str | None = None  # why it was not checked, or what the check omitted
    breakdown: dict[str, int] = field(default_factory=dict)
    examples: list[Example] = field(default_factory=list)


def _list_first_rows(queue: pa.Table) -> list[dict[str, Any]]:
    return list(queue.slice(0, _EXAMPLE_COUNT).to_pylist())


def _find_cover_images(catalog: Catalog, tag: str, max_count: int) -> list[int]:
    return [image for image, *_ in catalog.get_gallery(tag, max_count)[2]]


def _explain_missing_scores(stored: StoredResults, table_name: str) -> str | None:
    """Return why `induce` wrote no `table_name`, which needs features, or None if it did."""
    if stored.induce_output is None:
        return _NO_INDUCTION
    if not stored.induce_output.list_table_files(table_name):
        return f"There is no {table_name} table: run `induce` again with `--features`."
    return None


def _explain_missing_table(stored: StoredResults, table_name: str) -> str | None:
    """Return why `extract` wrote no `table_name`, or None if it did."""
    if stored.extraction is None:
        return _NO_EXTRACTION
    if not stored.extraction.list_table_files(table_name):
        return f"`extract` wrote no {table_name} table."
    return None


def _find_wrong_tags(catalog: Catalog) -> Problem:
    problem = Problem("noise", "Wrong tags", "row", "The image probably does not show its tag.")
    problem.note = _explain_missing_scores(catalog.results.stored, "image_scores")
    if not problem.note:
        images, rows = catalog.results.images, catalog.queues["noise"]
        problem.count = len(rows)
        for row in rows[:_EXAMPLE_COUNT].tolist():
            names = [images.tags[n] for n in (images.tag[row], images.suggested_tag[row]) if n >= 0]
            note = f"score {images.score[row]:.2f}"
            problem.examples.append(Example([int(images.image[row])], names, note))
    return problem


def _create_pair_example(pair: dict[str, Any], names: list[str]) -> Example:
    note = "exact copy" if pair["exact"] else "near copy"
    return Example([pair["original"], pair["copy"]], names, note)


def _count_pair_flags(pairs: pa.Table) -> dict[str, int]:
    column_by_name = {"with conflicting tags": "conflict", "confirmed": "decided"}
    counts = {name: pc.sum(pairs[column]).as_py() for name, column in column_by_name.items()}
    return {name: count for name, count in counts.items() if count}


def _find_leaks(catalog: Catalog) -> Problem:
    description = "A copy is in another split, which inflates test scores."
    problem, stored = Problem("leaks", "Leaks", "pair", description), catalog.results.stored
    problem.note = _explain_missing_table(stored, "duplicates")
    if problem.note:
        return problem
    splits = ImageSplits.from_results(stored, None)
    if len(splits.names) < 2:
        problem.note = f"The dataset has {'only one split' if splits.names else 'no splits'}."
        return problem
    leaks = catalog.queues["duplicates"].filter(pc.field("leak"))
    problem.count, problem.breakdown = len(leaks), _count_pair_flags(leaks)
    for pair in _list_first_rows(leaks):
        names = [splits.names[splits.split[pair[side]]] for side in ("original", "copy")]
        problem.examples.append(_create_pair_example(pair, names))
    return problem


def _find_duplicates(catalog: Catalog) -> Problem:
    problem = Problem(
        "duplicates", "Duplicates", "image", "An exact or near copy of another image."
    )
    problem.note = _explain_missing_table(catalog.results.stored, "duplicates")
    if not problem.note:
        images, pairs = catalog.results.images, catalog.queues["duplicates"]
        problem.count = len(pairs)
        problem.breakdown = _count_pair_flags(pairs)
        for pair in _list_first_rows(pairs):
            tags = [images.tag[images.image == pair[side]] for side in ("original", "copy")]
            first_tags = [images.tags[indices[0]] for indices in tags if len(indices)]
            names = first_tags if pair["conflict"] else first_tags[:1]
            problem.examples.append(_create_pair_example(pair, names))
    return problem


def _find_quality_issues(catalog: Catalog) -> Problem:
    description = "Blank, blurry, badly exposed, too small or too narrow."
    problem, stored = (
        Problem("quality", "Quality issues", "image", description),
        catalog.results.stored,
    )
    if stored.fileless_count and not stored.quality:
        problem.note = "The images came as vectors, without files."
        return problem
    problem.note = _explain_missing_table(stored, "quality")
    if problem.note:
        return problem
    if stored.fileless_count:
        problem.note = f"Images without a file, which were not checked: {stored.fileless_count:,}."
    queue = catalog.queues["quality"]
    issue_counts = pc.list_flatten(queue["issues"]).value_counts().to_pylist()
    counts = Counter({entry["values"].replace("_", " "): entry["counts"] for entry in issue_counts})
    problem.count, problem.breakdown = len(queue), dict(counts.most_common())
    # The queue is sorted by issue: take the worst image of each issue before a second of any.
    issue = pc.list_element(queue["issues"], 0).combine_chunks().dictionary_encode().indices
    first_rows = np.unique(issue.to_numpy(), return_index=True)[1].tolist()
    rows = list(dict.fromkeys([*first_rows, *range(min(len(queue), _EXAMPLE_COUNT))]))
    for row in _list_first_rows(queue.take(pa.array(rows, pa.int64()))):
        name, *other_names = (name.replace("_", " ") for name in row["issues"])
        problem.examples.append(Example([row["image"]], [name], ", ".join(other_names)))
    return problem


def _find_non_visual_tags(catalog: Catalog) -> Problem:
    description = f"The tag says little about the picture: visualness under {MIN_VISUALNESS}."
    problem, stored = (
        Problem("non_visual", "Non-visual tags", "tag", description),
        catalog.results.stored,
    )
    problem.note = _explain_missing_scores(stored, "tag_statistics")
    if not (problem.note or stored.visualness_by_tag):
        problem.note = "No tag has enough images to measure its visualness."
    if not problem.note:
        problem.count = len(queue := catalog.queues["non_visual"])
        for row in _list_first_rows(queue):
            images, note = _find_cover_images(catalog, row["tag"], 2), f"{row['visualness']:.2f}"
            problem.examples.append(Example(images, [row["tag"]], f"visualness {note}"))
    return problem


def _find_suggested_merges(catalog: Catalog) -> Problem:
    description = "Two tags may mean the same, and were not merged."
    problem = Problem("merges", "Suggested merges", "pair", description)
    if (induce_output := catalog.results.stored.induce_output) is None:
        problem.note = _NO_INDUCTION
    elif not induce_output.list_table_files("suggestions"):
        problem.note = "There is no suggestions table: run `induce` again."
    else:
        problem.count = len(queue := catalog.queues["merges"])
        for row in _list_first_rows(queue):
            tags, probability = [row["tag"], row["other"]], row["probability"]
            images = [image for tag in tags for image in _find_cover_images(catalog, tag, 1)]
            note = "" if probability is None else f"{probability:.0%} likely"
            problem.examples.append(Example(images, tags, note))
    return problem


def _find_failures(catalog: Catalog) -> Problem:
    problem = Problem("failures", "Failures", "row", "The image could not be read.")
    if catalog.results.stored.extraction is None:
        problem.note = _NO_EXTRACTION
        return problem
    causes = list_failures(catalog.results.stored)
    problem.breakdown = {cause.name: cause.row_count for cause in causes}
    problem.count = sum(problem.breakdown.values())
    problem.examples = [
        Example([], [row["uri"].rpartition("/")[2]], cause.name)
        for index in range(_EXAMPLE_COUNT)
        for cause in causes
        for row in cause.rows[index : index + 1]
    ][:_EXAMPLE_COUNT]
    return problem


def find_problems(catalog: Catalog) -> list[Problem]:
    """Return one entry per kind of problem in the results of `catalog`, in the page's order."""
    finders = (
        _find_wrong_tags, _find_leaks, _find_duplicates, _find_quality_issues,
        _find_non_visual_tags, _find_suggested_merges, _find_failures,
    )  # fmt: skip
    return [find_problem(catalog) for find_problem in finders]
