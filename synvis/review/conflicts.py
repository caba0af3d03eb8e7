"""Detects new decisions that would override lines which their author has not seen."""

from collections.abc import Iterator

import numpy as np

from synvis.errors import SynvisError
from synvis.review.corrected import CorrectedResults
from synvis.review.decisions import DUPLICATE_ACTIONS


class ConflictError(SynvisError):
    """A request is based on an outdated version of the decisions, so nothing was changed."""


def _iter_claims(
    results: CorrectedResults, indices: np.ndarray
) -> Iterator[tuple[int, tuple[object, ...], tuple[str, ...]]]:
    """Yield (line index, target, value) for what each line in `indices` states about a target.

    Unlike `Decision.target_key`, a target is the same for every name of a row, image or synset.
    """
    decisions = results.decisions
    for index, image, tag_id in results.decided_images.iter_rows(indices):
        line = decisions.lines[index]
        value = ("drop",) if line.action == "drop" else ("keep", line.other or line.tag)
        yield index, ("row", image, tag_id), value
    lines = decisions.get_lines(indices)
    images_by_name = results.stored.resolve_image_names(
        name for d in lines if d.action in DUPLICATE_ACTIONS for name in (d.uri, d.other) if name
    )
    for index, line in zip(indices.tolist(), lines, strict=True):
        action, tag, other, uri, _ = line
        if action in DUPLICATE_ACTIONS:
            for image in images_by_name.get(uri, ()):
                yield index, ("duplicate", image), (action,)
                for other_image in images_by_name.get(other, ()):
                    yield index, ("duplicate", *sorted((image, other_image))), (action,)
        elif action in ("rename", "parent") and tag in results.index_by_tag:
            yield index, (action, results.synset_ids[results.index_by_tag[tag]]), (other,)
        elif not uri:
            yield index, line.target_key, (action,)
            if action in ("merge", "detach"):
                for member in line.tags:
                    yield index, ("member", member), (action,)


def require_no_unseen_override(
    results: CorrectedResults, unseen_indices: np.ndarray, start: int
) -> None:
    """Raise ConflictError if a line from index `start` contradicts one in `unseen_indices`."""
    if not len(unseen_indices):
        return
    unseen_claims = {
        target: (index, value) for index, target, value in _iter_claims(results, unseen_indices)
    }
    lines = results.raw_decisions.lines
    for _, target, value in _iter_claims(results, np.arange(start, len(lines))):
        index, unseen_value = unseen_claims.get(target, (0, value))
        if unseen_value != value:
            text = " ".join(filter(None, lines[index][:4]))
            raise ConflictError(
                "Not saved: another tab or an edit of the file has answered this differently "
                f"(line {lines[index].line}: {text}). Answer again to override that line."
            )
