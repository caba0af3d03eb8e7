"""The review queues by name: undecided items, sorted by priority, and their filter by tag."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from synvis.review import image_queues, tag_queues
from synvis.review.corrected import CorrectedResults
from synvis.review.duplicate_pairs import find_duplicate_pairs
from synvis.review.image_queues import find_noise_rows as find_noise_rows
from synvis.review.tag_queues import MIN_VISUALNESS as MIN_VISUALNESS


def _decode_tags(queue: pa.Table) -> pa.Table:
    fields = [f.with_type(pa.string()) if f.name in ("tag", "other") else f for f in queue.schema]
    return queue.cast(pa.schema(fields))


def find_suggested_merges(results: CorrectedResults, tag: str | None = None) -> pa.Table:
    """Return the most probable suggestion per synset pair in `results` that is not separated.

    If `tag` is given, return only those of its synset, with its member in the `tag` column.
    """
    return _decode_tags(Queues(results).filter_by_tag("merges", tag))


def find_non_visual_tags(results: CorrectedResults) -> pa.Table:
    """Return `tag` and `visualness` of the undecided tags under MIN_VISUALNESS, lowest first."""
    return _decode_tags(tag_queues.build_non_visual_queue(results))


class Queues(dict[str, Any]):
    """The queues of `results` by name, each built on first access."""

    def __init__(self, results: CorrectedResults) -> None:
        self.results = results

    def __missing__(self, name: str) -> Any:
        return self.setdefault(name, QUEUE_BUILDERS[name](self))

    def filter_by_tag(self, name: str, tag: str | None) -> Any:
        """Return the items of the queue `name` that are about `tag`, or all if it is None.

        A pair of tags is about each tag of its synsets, and an image about each of its tags.
        """
        results, queue = self.results, self[name]
        if tag is None:
            return queue
        if name == "noise":
            return queue[results.images.tag[queue] == results.images.index_by_tag.get(tag, -1)]
        if "other" in queue.column_names:
            return tag_queues.filter_pairs(results, queue, tag, is_symmetric=name != "parents")
        if "tag" in queue.column_names:
            index = results.index_by_tag.get(tag, -1)
            return queue.filter(tag_queues.get_tag_indices(queue) == index)
        return self.filter_images(queue, tag)

    def filter_images(self, queue: pa.Table, tag: str) -> pa.Table:
        """Return the rows of `queue` in which an image has `tag`."""
        images = self.results.images
        has_tag = image_queues.mask_images(images, images.tag == images.index_by_tag.get(tag, -1))
        columns = ["image"] if "image" in queue.column_names else ["copy", "original"]
        return queue.filter(np.any([has_tag[queue[name].to_numpy()] for name in columns], axis=0))


# Identical files whose labels agree need no confirmation.
_IS_UNCONFIRMED = ~pc.field("decided") & (pc.field("conflict") | ~pc.field("exact"))
QUEUE_BUILDERS: dict[str, Callable[[Queues], pa.Table | np.ndarray]] = {
    "merges": lambda queues: tag_queues.build_merge_queue(queues.results),
    "doubts": lambda queues: tag_queues.build_doubt_queue(queues.results),
    "parents": lambda queues: tag_queues.build_parent_queue(queues.results),
    "non_visual": lambda queues: tag_queues.build_non_visual_queue(queues.results),
    "noise": lambda queues: find_noise_rows(queues.results),
    "quality": lambda queues: image_queues.build_quality_queue(queues.results),
    "label_suggestions": lambda queues: image_queues.build_label_suggestion_queue(queues.results),
    "duplicates": lambda queues: find_duplicate_pairs(queues.results),
    "unconfirmed": lambda queues: queues["duplicates"].filter(_IS_UNCONFIRMED),
}
