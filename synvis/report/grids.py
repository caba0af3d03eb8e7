"""Builds the grid of each kind, for the review server and for the offline report."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow.compute as pc

from synvis.cleaning.issue_names import ISSUE_NAMES
from synvis.errors import require
from synvis.report.catalog import Catalog
from synvis.report.grid_base import Grid
from synvis.report.image_grids import DuplicateGrid, LabelSuggestionGrid, QualityGrid, RowGrid
from synvis.report.tag_grids import DoubtGrid, MergeGrid, NonVisualGrid, ParentGrid
from synvis.results.tagged_images import TagStatus
from synvis.review.corrected import CorrectedResults
from synvis.review.image_queues import build_quality_queue

GRID_CLASSES: dict[str, Callable[[CorrectedResults, Any], Grid]] = {
    "noise": RowGrid,
    "tag": RowGrid,
    "quality": QualityGrid,
    "duplicates": DuplicateGrid,
    "leaks": DuplicateGrid,
    "label_suggestions": LabelSuggestionGrid,
    "non_visual": NonVisualGrid,
    "merges": MergeGrid,
    "doubts": DoubtGrid,
    "parents": ParentGrid,
}
# The offline report reads `noise` and `tag` from its noise list and its galleries.
_EMBEDDED_KINDS = tuple(GRID_CLASSES)[2:]
_MAX_EMBEDDED_ITEMS, _MAX_RANKED_TAGS = 300, 200


def _sort_tag_rows(results: CorrectedResults, tag: str | None) -> np.ndarray:
    """Return the rows of `tag` by ascending score, without the rejected label suggestions."""
    images = results.images
    rows = np.flatnonzero(images.tag == images.index_by_tag.get(tag or "", -1))
    rows = rows[(rows < len(results.stored.images.image)) | (images.status[rows] != TagStatus.DROP)]
    return np.asarray(rows[np.argsort(images.score[rows], kind="stable")])


def _find_items(catalog: Catalog, kind: str, tag: str | None, issue: str | None = None) -> Any:
    queues = catalog.queues
    if kind == "tag":
        return _sort_tag_rows(catalog.results, tag)
    if kind == "quality" and issue is not None:
        queue = build_quality_queue(catalog.results, issue)
        return queue if tag is None else queues.filter_images(queue, tag)
    if kind in ("duplicates", "leaks"):
        queue = queues.filter_by_tag("duplicates", tag).filter(~pc.field("decided"))
        return queue.filter(queue["leak"]) if kind == "leaks" else queue
    return queues.filter_by_tag(kind, tag)


def build_grid(
    catalog: Catalog, kind: str, tag: str | None = None, issue: str | None = None
) -> Grid:
    """Return the grid `kind`, filtered by `tag` and, if it is `quality`, by `issue`."""
    require(kind in GRID_CLASSES, f"`kind` must be one of {', '.join(GRID_CLASSES)}")
    require(issue in (None, *ISSUE_NAMES), f"`issue` must be one of {', '.join(ISSUE_NAMES)}")
    return GRID_CLASSES[kind](catalog.results, _find_items(catalog, kind, tag, issue))


def count_grid_items(catalog: Catalog, tag: str | None = None) -> dict[str, dict[str, int]]:
    """Return the number of items about `tag` for each of the `kinds` and quality `issues`."""
    issues = pc.list_flatten(_find_items(catalog, "quality", tag)["issues"])
    issue_counts = {row["values"]: row["counts"] for row in pc.value_counts(issues).to_pylist()}
    return {
        "kinds": {kind: len(_find_items(catalog, kind, tag)) for kind in GRID_CLASSES},
        "issues": {issue: issue_counts.get(issue, 0) for issue in ISSUE_NAMES},
    }


def rank_tags(catalog: Catalog, kind: str, issue: str | None = None) -> list[str]:
    """Return the tags with the most items of `kind`, most first. For `tag`, count the noise."""
    counts = build_grid(catalog, "noise" if kind == "tag" else kind, None, issue).count_image_tags()
    order = np.argsort(-counts, kind="stable")[:_MAX_RANKED_TAGS]
    return [catalog.results.images.tags[index] for index in order[counts[order] > 0]]


def collect_embedded_grids(catalog: Catalog) -> tuple[dict[str, Any], list[int]]:
    """Return the first items of each grid for the offline report, and their image indices."""
    pages = {
        kind: build_grid(catalog, kind).serialize_page(0, _MAX_EMBEDDED_ITEMS)
        for kind in _EMBEDDED_KINDS
    }
    items = (item for page in pages.values() for item in page["items"])
    images = dict.fromkeys(image for item in items for image in item.get("images", ()))
    return {"counts": count_grid_items(catalog), "pages": pages}, list(images)
