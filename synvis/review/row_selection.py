"""Selects the rows of a training set, and records the first drop reason of each other row."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from synvis.results.tagged_images import TaggedImages, TagStatus, find_indices
from synvis.review.corrected import CorrectedResults
from synvis.review.input_rows import match_input_rows
from synvis.review.protected_splits import ImageSplits
from synvis.review.training_options import TrainingSetOptions

_NO_DETAILS = pa.array([], pa.string())


class DroppedRows(NamedTuple):
    rows: np.ndarray
    reason: str
    details: pa.Array


def get_synset_names(results: CorrectedResults, tags: pa.Array) -> pa.Array:
    """Return the name of the exported synset of each of `tags`, or else the tag itself."""
    synsets = results.exported_synsets
    names = synsets["name"].take(pc.index_in(tags, synsets["tag"].combine_chunks()))
    return pc.coalesce(names, tags).combine_chunks()


def _append_suggestions(
    results: CorrectedResults, min_probability: float, is_protected: np.ndarray
) -> TaggedImages:
    """Return `results.images` and a row for each suggestion of at least `min_probability`.

    Skips the images in the mask `is_protected`, and those with a row, even a dropped or retagged
    one, in the suggested tag's synset.
    """
    images, suggestions = results.images, results.stored.label_suggestions
    suggestions = suggestions.filter(pc.field("probability") >= min_probability)
    image = find_indices(suggestions["uri"], images.uris)
    tags = pa.concat_arrays([pa.array(images.tags, pa.string()), suggestions["tag"].unique()])
    tag = find_indices(suggestions["tag"], tags := tags.unique())
    names = get_synset_names(results, tags)
    label = find_indices(names, names.unique()).astype(np.int64)
    existing_keys = [
        label[column] << 32 | images.image for column in (images.tag, images.input_tag)
    ]
    mask = (image >= 0) & ~is_protected[image] & ~np.isin(label[tag] << 32 | image, existing_keys)
    probability = suggestions["probability"].to_numpy()
    return images.append_rows(tags.to_pylist(), image[mask], tag[mask], probability[mask])


class RowSelection:
    """Applies every drop rule but `drop_repeated_labels`. Masks are over the rows of `images`."""

    def __init__(self, results: CorrectedResults, options: TrainingSetOptions) -> None:
        self._results, images = results, results.images
        self.splits = ImageSplits.from_results(results.stored, options.clean_splits)
        if options.add_suggestions is not None:
            images = _append_suggestions(results, options.add_suggestions, self.splits.is_protected)
        self.images, self.tags = images, pa.array(images.tags, pa.string())
        self.input_rows = match_input_rows(results.stored, images)
        self.is_suggested = np.arange(len(images.image)) >= len(results.images.image)
        self.is_protected = self.splits.is_protected[images.image]
        self.is_decided = images.status > TagStatus.NOISE
        self.is_candidate = ~np.isnan(images.score) & ~self.input_rows.is_redundant
        self.is_kept = self.is_candidate.copy()
        self.is_flagged = np.zeros_like(self.is_kept)  # by a prediction, in a protected split too
        self.dropped: list[DroppedRows] = []
        self.excluded_tags = set(results.dropped_tags)

        is_dropped_tag = np.array([tag in results.dropped_tags for tag in images.tags], bool)
        self._drop_rows(is_dropped_tag[images.tag], "tag dropped")
        self._drop_rows(images.status == TagStatus.DROP, "dropped by decision")
        if options.min_visualness is not None:
            self._drop_non_visual_rows(options.min_visualness)
        self._drop_quality_issues(options.dropped_issues)
        self._drop_leaks()
        is_noise, reason = images.status == TagStatus.NOISE, "noise"
        if options.min_score is not None:
            is_noise, reason = images.score < options.min_score, "low score"
        self._drop_flagged_rows(is_noise, reason, self.tags, images.suggested_tag)
        if options.dedupe:
            self._drop_duplicates()

    def _drop_rows(
        self,
        mask: np.ndarray,
        reason: str,
        details: pa.Array = _NO_DETAILS,
        detail_indices: np.ndarray | None = None,
    ) -> None:
        """Drop the rows in `mask`. `detail_indices` indexes `details` per row, or is -1."""
        rows = np.flatnonzero(self.is_kept & mask)
        self.is_kept[rows] = False
        # A suggestion or an added tag that was rejected is no row of the dataset.
        is_rejected = self.is_suggested[rows] | (self.images.status[rows] == TagStatus.DROP)
        rows = rows[~(is_rejected & self.input_rows.is_added[rows])]
        indices = np.full(len(rows), -1) if detail_indices is None else detail_indices[rows]
        row_details = details.take(pa.array(indices, mask=indices < 0))
        self.dropped.append(DroppedRows(rows, reason, row_details))

    def _drop_flagged_rows(
        self,
        mask: np.ndarray,
        reason: str,
        details: pa.Array = _NO_DETAILS,
        detail_indices: np.ndarray | None = None,
    ) -> None:
        """Drop the rows that a prediction flags in `mask`, unless decided or protected."""
        mask = mask & ~self.is_decided
        self.is_flagged |= mask
        self._drop_rows(mask & ~self.is_protected, reason, details, detail_indices)

    def mask_images(self, row_mask: np.ndarray) -> np.ndarray:
        """Return a mask of the images that have a row in `row_mask`."""
        return np.bincount(self.images.image[row_mask], minlength=len(self.images.uris)) > 0

    def _drop_non_visual_rows(self, min_visualness: float) -> None:
        images, visualness_by_tag = self.images, self._results.stored.visualness_by_tag
        visualness = np.array([visualness_by_tag.get(tag, 1) for tag in images.tags])
        kept_tags = {d.tag for d in self._results.decisions.filter_by_action("keep_tag")}
        is_non_visual = visualness < min_visualness
        is_non_visual &= np.array([tag not in kept_tags for tag in images.tags], bool)
        self._drop_flagged_rows(is_non_visual[images.tag], "not visual")
        is_non_visual[images.tag[self.is_kept]] = False
        self.excluded_tags |= {images.tags[index] for index in np.flatnonzero(is_non_visual)}

    def _drop_quality_issues(self, issue_names: tuple[str, ...]) -> None:
        if not issue_names or (quality := self._results.stored.quality) is None:
            return
        issues = quality["issues"].combine_chunks()
        is_selected = pc.is_in(issues.flatten(), pa.array(issue_names))
        quality = quality.take(issues.value_parent_indices().filter(is_selected).unique())
        quality_row = find_indices(self.images.uris, quality["uri"])[self.images.image]
        details = pc.binary_join(quality["issues"], " ").combine_chunks()
        self._drop_flagged_rows(quality_row >= 0, "quality", details, quality_row)

    def _drop_leaks(self) -> None:
        """Drop the unprotected images of each duplicate group that has a protected image."""
        duplicates, is_protected = self._results.duplicates, self.splits.is_protected
        protected_first = np.lexsort((~is_protected[duplicates.image], duplicates.group))
        originals = duplicates.filter_rows(protected_first).map_to_originals(len(is_protected))
        originals = originals[self.images.image]
        is_leak = is_protected[originals] & ~self.is_protected
        self._drop_rows(is_leak, "leak", self.images.uris, originals)

    def _drop_duplicates(self) -> None:
        """Keep each group's first unprotected image with a row, preferring unsuggested rows."""
        duplicates, images = self._results.duplicates, self.images
        has_row = self.mask_images(self.is_kept & ~self.is_protected)
        duplicates = duplicates.filter_rows(has_row[duplicates.image])
        is_labelled = self.mask_images(self.is_kept & ~self.is_suggested)
        labelled_first = np.lexsort((~is_labelled[duplicates.image], duplicates.group))
        originals = duplicates.filter_rows(labelled_first).map_to_originals(len(images.uris))
        originals = originals[images.image]
        self._drop_rows(originals != images.image, "duplicate", images.uris, originals)

    def drop_repeated_labels(self, labels: pa.Array, label: np.ndarray, score: np.ndarray) -> None:
        """Keep the row with the best `score` per image and `label`, which indexes `labels`.

        A protected image keeps one row per tag instead, so that no merge removes a row.
        """
        rows = np.flatnonzero(self.is_kept)
        rows = rows[np.lexsort((-score[rows], self.is_suggested[rows]))]
        class_ids = np.where(self.is_protected, self.images.tag, label)[rows]
        keys = self.images.image[rows].astype(np.int64) << 32 | class_ids
        is_repeated = np.ones(len(score), bool)
        is_repeated[rows[np.unique(keys, return_index=True)[1]]] = False
        self._drop_rows(is_repeated, "same label twice", labels, label)
