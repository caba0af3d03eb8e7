"""Pairs each duplicate with its original, and finds the label conflicts and leaks among them."""

import numpy as np
import pyarrow as pa

from synvis.results.tagged_images import TagStatus
from synvis.review.corrected import CorrectedResults
from synvis.review.image_queues import get_default_splits
from synvis.review.tag_queues import get_synset_indices, map_image_tags


def _find_label_conflicts(results: CorrectedResults, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return a mask of the image pairs (`a`, `b`) that both have labels but share no synset."""
    from scipy import sparse

    images, (synset, _, sizes) = results.images, get_synset_indices(results)
    tag_indices = map_image_tags(results)
    own_ids = len(sizes) + np.arange(len(tag_indices))  # for the tags that are in no synset
    class_ids = np.where(tag_indices < 0, own_ids, np.append(synset, -1)[tag_indices])
    is_paired = np.zeros(len(images.uris), bool)
    is_paired[a] = is_paired[b] = True
    # If any row is scored, ignore the unscored rows.
    row_mask = ~np.isnan(images.score) | np.isnan(images.score).all()
    rows = np.flatnonzero(row_mask & (images.status != TagStatus.DROP) & is_paired[images.image])
    membership = sparse.csr_array(
        (row_mask[rows], (images.image[rows], class_ids[images.tag[rows]])),
        (len(images.uris), len(sizes) + len(tag_indices)),
    )
    has_label = np.diff(membership.indptr) > 0
    return np.asarray(
        has_label[a] & has_label[b] & ((membership[a] * membership[b]).sum(axis=1) == 0)
    )


def find_duplicate_pairs(results: CorrectedResults) -> pa.Table:
    """Pair each duplicate in `results` with its original: conflicts first, exact copies last.

    A `conflict` is a pair whose labels share no synset. A `leak` spans two splits.
    """
    duplicates = results.duplicates
    is_duplicate = duplicates.image != (original := duplicates.original)
    duplicate, original = duplicates.image[is_duplicate], original[is_duplicate]
    conflict = _find_label_conflicts(results, duplicate, original)
    split = get_default_splits(results.stored).split
    leak = (split[duplicate] != split[original]) & (
        np.minimum(split[duplicate], split[original]) >= 0
    )
    columns = {"copy": duplicate, "original": original, "conflict": conflict, "leak": leak}
    columns["exact"] = duplicates.exact[is_duplicate]
    columns["decided"] = np.isin(duplicate, results.decided_duplicates.confirmed_images)
    order = [("conflict", "descending"), ("leak", "descending"), ("exact", "ascending")]
    return pa.table(columns).sort_by(order)
