"""Serves the page's queries about tags and images as JSON values.

The review server evaluates each query on request. The static report embeds the responses.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from synvis.results.tagged_images import TagStatus
from synvis.review import image_queues, queues
from synvis.review.corrected import CorrectedResults
from synvis.review.tag_queues import get_synset_indices, get_tag_indices, map_image_tags

SYNSET_ORDERS = ("largest", "doubtful", "noisiest")
LIST_KINDS = (*SYNSET_ORDERS, *queues.QUEUE_BUILDERS)
STATUS_NAMES = [status.name.lower() for status in TagStatus]


def round_or_none(value: float | None) -> float | None:
    return None if value is None or not math.isfinite(value) else round(float(value), 2)


class Catalog:
    def __init__(self, results: CorrectedResults) -> None:
        self.results, self.queues = results, queues.Queues(results)

    def _serialize_row(self, row: int) -> list[Any]:
        """Return [image, score, status, input tag, current tag, suggested tag] for `row`."""
        images = self.results.images
        suggested = images.suggested_tag[row]
        return [
            int(images.image[row]),
            round_or_none(images.score[row]),
            STATUS_NAMES[images.status[row]],
            images.tags[images.input_tag[row]],
            images.tags[images.tag[row]],
            images.tags[suggested] if suggested >= 0 else None,
        ]

    def get_gallery(self, name: str, max_count: int) -> list[Any]:
        """Return [row count, noise count, [[image, score, status]]] for the label `name`."""
        images = self.results.images
        if (index := images.index_by_tag.get(name)) is None:
            return [0, 0, []]
        examples = [
            self._serialize_row(row)[:3] for row in images.select_example_rows(name, max_count)
        ]
        return [int(images.row_counts[index]), int(images.noise_counts[index]), examples]

    def get_image_records(self, indices: Sequence[int]) -> list[list[Any]]:
        """Return [portable name, split, tag rows, quality issues] for each image in `indices`."""
        metadata = self.results.stored.image_metadata.take(pa.array(indices, pa.int64()))
        rows = self.results.images.group_rows_by_image(indices)
        names = self.results.stored.get_portable_names(metadata)
        has_splits = "split" in metadata.column_names
        splits = metadata["split"].to_pylist() if has_splits else [None] * len(indices)
        issues = image_queues.list_quality_issues(self.results.stored, indices)
        return [
            [name, split, [self._serialize_row(row)[1:] for row in rows[index]], image_issues]
            for index, name, split, image_issues in zip(indices, names, splits, issues, strict=True)
        ]

    def serialize_synset(self, rows: list[dict[str, Any]]) -> list[Any]:
        """Return [name, members] for a synset's `rows`.

        A member is [tag, confidence, nearest, reason, is dropped, visualness].
        """
        results = self.results
        members = [
            [
                r["tag"],
                round_or_none(r["confidence"]),
                r["nearest"],
                r["reason"],
                r["tag"] in results.dropped_tags,
                round_or_none(results.stored.visualness_by_tag.get(r["tag"])),
            ]
            for r in rows
        ]
        return [rows[0]["name"] or rows[0]["tag"], members]

    def get_related_synsets(self, tag: str) -> list[Any]:
        """Return [parents, children] of the synset of `tag`, each as [one of its tags, name].

        It is a separate query so that the review queues never wait for the hierarchy.
        """
        results = self.results
        parent_tags = [r.parent for r in results.hierarchy.get_ancestor_relations(tag)[:1]]
        child_tags = [r.tag for r in results.hierarchy.get_child_relations(tag)]
        return [
            [[other, results.get_synset_name(other)] for other in tags]
            for tags in (parent_tags, child_tags)
        ]

    @functools.cached_property
    def _synset_orders(self) -> dict[str, np.ndarray]:
        """The index of one tag per synset, sorted by each of SYNSET_ORDERS."""
        results, images = self.results, self.results.images
        synset, first_rows, size = get_synset_indices(results)
        min_confidence = np.ones(len(first_rows))
        np.fmin.at(min_confidence, synset, results.synsets["confidence"].to_numpy())
        # A singleton has no confidence, so it is ranked by its most probable open suggestion.
        suggestions = self.queues["merges"]
        for column in ("tag", "other"):
            suggested = synset[get_tag_indices(suggestions, column)]
            complement = 1 - suggestions["probability"].to_numpy()
            np.fmin.at(min_confidence, suggested, np.where(size[suggested] == 1, complement, 1))
        tag = map_image_tags(results)
        noise = np.bincount(synset[tag[tag >= 0]], images.noise_counts[tag >= 0], len(first_rows))
        keys = {
            "largest": (-min_confidence, -size),
            "doubtful": (min_confidence, size == 1),
            "noisiest": (-noise,),
        }
        return {name: first_rows[np.lexsort(keys[name])] for name in SYNSET_ORDERS}

    def get_items(
        self, kind: str, start: int, count: int, tag: str | None = None
    ) -> dict[str, Any]:
        """Return `count` items from `start` of the list `kind`. `tag` filters the queues."""
        results, page_slice = self.results, slice(start, start + count)
        all_items: Any
        if kind in SYNSET_ORDERS:
            all_items = self._synset_orders[kind]
            items: list[Any] = [results.tags[index] for index in all_items[page_slice]]
        elif kind == "noise":
            all_items = self.queues.filter_by_tag(kind, tag)
            items = list(map(self._serialize_row, all_items[page_slice]))
        else:
            all_items = self.queues.filter_by_tag(kind, tag)
            items = [
                [round_or_none(cell) if isinstance(cell, float) else cell for cell in row.values()]
                for row in all_items.slice(start, count).to_pylist()
            ]
        return {"total": len(all_items), "items": items}

    def get_counts(self) -> dict[str, int]:
        results, images = self.results, self.results.images
        sizes = get_synset_indices(results).sizes
        counts = {
            "tags": len(results.tags),
            "synsets": np.count_nonzero(sizes > 1),
            "alone": np.count_nonzero(sizes == 1),
            "rows": np.count_nonzero(~np.isnan(images.score)),
            "noisyImages": np.count_nonzero(np.bincount(images.image[self.queues["noise"]])),
            "conflicts": pc.sum(self.queues["duplicates"]["conflict"]).as_py() or 0,
            "leaks": pc.sum(self.queues["duplicates"]["leak"]).as_py() or 0,
            "decisions": np.count_nonzero(results.decisions.is_effective),
            "idle": len(results.unmatched_decisions),
        }
        counts |= {kind: len(self.queues[kind]) for kind in queues.QUEUE_BUILDERS}
        return {name: int(value) for name, value in counts.items()}
