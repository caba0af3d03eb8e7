"""The table of tags. The offline report derives the same rows in page/tag_table.js."""

import functools
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from synvis.errors import require
from synvis.report.catalog import round_or_none
from synvis.report.tree import get_synset_links
from synvis.results.stored import StoredResults
from synvis.review.corrected import CorrectedResults
from synvis.review.result_cache import cache_per_stored
from synvis.review.tag_queues import get_synset_indices, map_image_tags

TAG_COLUMNS = ("tag", "synset", "images", "flagged", "fraction", "visualness", "parent")


@cache_per_stored
def _list_visualness(stored: StoredResults) -> pa.Array:
    values = (round_or_none(stored.visualness_by_tag.get(tag)) for tag in stored.tags)
    return pa.array(values, pa.float64())


@functools.lru_cache(1)
def _build_tag_table(results: CorrectedResults) -> pa.Table:
    """Return TAG_COLUMNS for each of `results.tags`, then for each other tag that has images."""
    images, links, tag_count = results.images, get_synset_links(results), len(results.tags)
    row = map_image_tags(results)
    extra_indices = np.flatnonzero((row < 0) & (images.row_counts > 0))
    extra_tags = pa.array([images.tags[index] for index in extra_indices], pa.string())
    row[extra_indices] = tag_count + np.arange(len(extra_tags))
    counts = np.zeros((2, tag_count + len(extra_tags)), int)
    counts[:, row[row >= 0]] = images.row_counts[row >= 0], images.noise_counts[row >= 0]
    synset = get_synset_indices(results).synset
    parent = links.parent[synset]

    def append_nulls(values: pa.Array) -> pa.Array:
        return pa.concat_arrays([values, pa.nulls(len(extra_tags), values.type)])

    columns = [
        pa.concat_arrays([results.synsets["tag"].combine_chunks(), extra_tags]),
        append_nulls(links.names.take(synset)),
        *counts,
        pa.array(counts[1] / np.maximum(counts[0], 1), mask=counts[0] == 0),
        append_nulls(_list_visualness(results.stored)),
        append_nulls(links.names.take(pa.array(parent, mask=parent < 0))),
    ]
    return pa.table(columns, TAG_COLUMNS)


def get_tag_page(
    results: CorrectedResults, sort: str, descending: bool, start: int, count: int
) -> dict[str, Any]:
    """Return `count` rows of TAG_COLUMNS from `start`, ordered by the column `sort`, then by tag.

    Text is compared in lower case. Missing values come last in both directions.
    """
    require(sort in TAG_COLUMNS, f"`sort` must be one of {', '.join(TAG_COLUMNS)}")
    table = _build_tag_table(results)
    key = pc.utf8_lower(table[sort]) if pa.types.is_string(table[sort].type) else table[sort]
    sort_keys = [("key", "descending" if descending else "ascending"), ("tag", "ascending")]
    order = pc.sort_indices(pa.table({"key": key, "tag": table["tag"]}), sort_keys)
    rows = table.take(order[start : start + count]).to_pylist()
    return {"total": len(table), "items": [list(row.values()) for row in rows]}
