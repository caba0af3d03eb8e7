"""The lines in which an export says what it left out, relabelled and added."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from synvis.results.tagged_images import find_indices
from synvis.review.corrected import CorrectedResults
from synvis.review.row_selection import RowSelection
from synvis.text.keys import make_match_key

_MAX_LISTED_ITEMS = 10


class RowCounts(NamedTuple):
    kept_row_count: int
    dropped_counts: dict[str, int]  # rows by reason, most frequent first
    kept_image_count: int
    dropped_image_count: int  # the images with no kept row


def _format_items(items: Iterable[str]) -> str:
    """Return the count of `items` and, in parentheses, the first of them."""
    items = list(items)
    listed = ", ".join(items[:_MAX_LISTED_ITEMS]) + ", ..." * (len(items) > _MAX_LISTED_ITEMS)
    return f"{len(items):,}" + f" ({listed})" * bool(items)


def format_label_changes(title: str, new_labels: Mapping[str, str]) -> str:
    changes = (f"{old!r} to {new!r}" for old, new in sorted(new_labels.items()))
    return f"{title}: {_format_items(changes)}"


def format_totals(counts: RowCounts) -> Iterator[str]:
    kept_count, dropped_count = counts.kept_row_count, sum(counts.dropped_counts.values())
    by_reason = ", ".join(f"{count:,} {reason}" for reason, count in counts.dropped_counts.items())
    yield (
        f"Rows (an image with one tag): {kept_count + dropped_count:,} = "
        f"{kept_count:,} kept + {dropped_count:,} left out" + f" ({by_reason})" * bool(by_reason)
    )
    kept_count, dropped_count = counts.kept_image_count, counts.dropped_image_count
    yield (
        f"Images: {kept_count + dropped_count:,} = {kept_count:,} kept + "
        f"{dropped_count:,} left out wholly"
    )


def format_protection(results: CorrectedResults, selection: RowSelection) -> Iterator[str]:
    """Yield the protected splits' counts, and the duplicates that were or remain across splits."""
    splits, extraction = selection.splits, results.stored.extraction
    if splits.protected_names:
        is_kept = selection.is_kept & selection.is_protected
        yield (
            f"Protected splits, which only decisions change (see --clean-splits): "
            f"{', '.join(map(repr, splits.protected_names))}. {is_kept.sum():,} rows kept, "
            f"{(is_kept & selection.is_flagged).sum():,} of them flagged"
        )
        if extraction and extraction.list_table_files("duplicates"):
            rows = next(part.rows for part in selection.dropped if part.reason == "leak")
            leak_count = len(np.unique(selection.images.image[rows]))
            yield f"Copies of protected images left out as leaks: {leak_count:,}"
        else:
            yield "Leaks are not checked: there is no duplicates table; run `extract` again"
    duplicates = results.duplicates
    duplicates = duplicates.filter_rows(selection.mask_images(selection.is_kept)[duplicates.image])
    is_across = splits.split[duplicates.image] != splits.split[duplicates.original]
    if group_count := len(np.unique(duplicates.group[is_across])):
        yield f"Groups of duplicates that still span splits: {group_count:,}"


def format_added_rows(selection: RowSelection) -> Iterator[str]:
    if (is_added := selection.is_kept & selection.input_rows.is_added).any():
        yield (
            f"Rows added, with an empty `tag`: {(is_added & selection.is_decided).sum():,} by "
            f"decision, {(is_added & selection.is_suggested).sum():,} by --add-suggestions"
        )


def format_relabelled_rows(selection: RowSelection, names: pa.Array) -> Iterator[str]:
    """Yield the count of kept rows whose label, in `names` by tag index, is not their input tag."""
    rows = np.flatnonzero(selection.is_kept & ~selection.input_rows.is_added)
    labels, tags = names.take(selection.images.tag[rows]), selection.input_rows.tag.take(rows)
    rows = rows[np.asarray(pc.not_equal(labels, tags))]
    protected_count = selection.is_protected[rows].sum()
    yield (
        f"Rows whose `label` differs from the input's, which is in `tag`: {len(rows):,}"
        + f", of which {protected_count:,} protected, as all splits share their class names"
        * bool(protected_count)
    )


def format_emptied_classes(selection: RowSelection, names: pa.Array) -> Iterator[str]:
    """Yield the input's classes that have no kept row: at all, then in each split that had one.

    `names` has the label of each tag index.
    """
    images, input_rows, splits = selection.images, selection.input_rows, selection.splits
    label = find_indices(names, labels := names.unique())
    split = splits.split[images.image].astype(np.int64) + 1
    is_input = selection.is_candidate & ~input_rows.is_added
    input_keys = np.unique((split << 32 | label[images.input_tag])[is_input])
    kept_keys = np.unique((split << 32 | label[images.tag])[selection.is_kept])
    emptied_split, emptied_label = np.divmod(np.setdiff1d(input_keys, kept_keys), 1 << 32)
    has_row = np.isin(emptied_label, kept_keys % (1 << 32))

    def list_labels(mask: np.ndarray) -> set[str]:
        return set(labels.take(emptied_label[mask]).to_pylist())

    scored_tags = selection.tags.take(np.unique(images.input_tag[selection.is_candidate]))
    scored_keys = set(map(make_match_key, scored_tags.to_pylist()))
    unscored_tags = filter(None, input_rows.unscored["tag"].unique().to_pylist())
    emptied = list_labels(~has_row) | {
        tag for tag in unscored_tags if make_match_key(tag) not in scored_keys
    }
    if emptied:
        yield f"Classes left without a row: {_format_items(map(repr, sorted(emptied)))}"
    for index in np.unique(emptied_split[has_row]).tolist():
        location = f"in {splits.names[index - 1]!r}" if index else "outside the splits"
        emptied = list_labels(has_row & (emptied_split == index))
        yield f"Classes left without a row {location}: {_format_items(map(repr, sorted(emptied)))}"
