"""The review queues whose items are images or (image, tag) rows."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from synvis.cleaning.issue_names import ISSUE_NAMES
from synvis.results.stored import StoredResults
from synvis.results.tagged_images import TaggedImages, TagStatus, find_indices
from synvis.review.corrected import CorrectedResults
from synvis.review.protected_splits import ImageSplits
from synvis.review.result_cache import cache_per_stored
from synvis.review.tag_queues import (
    encode_tags,
    get_synset_indices,
    map_image_tags,
    mask_exported_tags,
)


@cache_per_stored
def get_default_splits(stored: StoredResults) -> ImageSplits:
    return ImageSplits.from_results(stored, None)


def mask_images(images: TaggedImages, rows: np.ndarray) -> np.ndarray:
    """Return a mask of the images that have one of `rows`, which are indices or a mask."""
    mask = np.zeros(len(images.uris), bool)
    mask[images.image[rows]] = True
    return mask


@cache_per_stored
def _sort_noise_rows(stored: StoredResults) -> np.ndarray:
    rows = np.flatnonzero(stored.images.status == TagStatus.NOISE)
    return np.asarray(rows[np.argsort(stored.images.score[rows], kind="stable")])


def find_noise_rows(results: CorrectedResults) -> np.ndarray:
    """Return the flagged, undecided row indices of `results.images`, by ascending score."""
    rows = _sort_noise_rows(results.stored)
    return np.asarray(rows[results.images.status[rows] == TagStatus.NOISE])


def _compute_severity(quality: pa.Table, issue: np.ndarray) -> np.ndarray:
    """Return a key per row of `quality` that grows with its `issue`, an index of ISSUE_NAMES."""
    width, height, blur, brightness = (
        quality[name].cast(pa.float64()).to_numpy()
        if name in quality.column_names
        else np.ones(len(quality))
        for name in ("width", "height", "blur_score", "brightness")
    )
    severity_by_issue = {
        "blurry": blur,
        "dark": -brightness,
        "overexposed": brightness,
        "low_resolution": -width * height,
        "extreme_aspect_ratio": np.maximum(width / height, height / width),
    }
    conditions = [issue == ISSUE_NAMES.index(name) for name in severity_by_issue]
    return np.select(conditions, list(severity_by_issue.values()))


@cache_per_stored
def _sort_quality_issues(stored: StoredResults) -> dict[str | None, pa.Table]:
    """Map each issue name, and None for any issue, to `image` and `issues`, worst first."""
    quality = stored.quality
    if quality is None or not pc.any(pc.list_value_length(quality["issues"]).cast("bool")).as_py():
        schema = pa.schema({"image": pa.int32(), "issues": pa.list_(pa.string())})
        return dict.fromkeys((None, *ISSUE_NAMES), schema.empty_table())
    issues = quality["issues"].combine_chunks()
    quality = quality.take(issues.value_parent_indices())
    issue = find_indices(issues.flatten(), pa.array(ISSUE_NAMES))
    image = find_indices(quality["uri"], stored.images.uris)
    order = np.lexsort((-_compute_severity(quality, issue), issue))
    order = order[image[order] >= 0]
    orders: dict[str | None, np.ndarray] = {
        name: order[issue[order] == index] for index, name in enumerate(ISSUE_NAMES)
    }
    orders[None] = order[np.sort(np.unique(image[order], return_index=True)[1])]
    table = pa.table({"image": image, "issues": quality["issues"]})
    return {name: table.take(rows) for name, rows in orders.items()}


def list_quality_issues(stored: StoredResults, images: Sequence[int]) -> list[list[str]]:
    """Return the issue names of each of `images`."""
    table = _sort_quality_issues(stored)[None]
    table = table.filter(np.isin(table["image"].to_numpy(), images))
    issues_by_image = dict(zip(*table.to_pydict().values(), strict=True))
    return [issues_by_image.get(image, []) for image in images]


def build_quality_queue(results: CorrectedResults, issue: str | None = None) -> pa.Table:
    """Return `image` and `issues` of the undecided images with `issue`, or with any if None.

    An image is decided once it has a decided row and every other row is decided too, or is noise
    beside a row that a decision accepts.
    """
    table, images = _sort_quality_issues(results.stored)[issue], results.images
    if not len(table):
        return table
    statuses = np.zeros((len(TagStatus), len(images.uris)), bool)
    statuses[images.status, images.image] = True
    statuses = statuses[:, table["image"].to_numpy()]
    is_accepted = statuses[[TagStatus.KEEP, TagStatus.RETAG, TagStatus.ADD]].any(axis=0)
    is_dropped = statuses[TagStatus.DROP] & ~statuses[TagStatus.NOISE]
    return table.filter(statuses[TagStatus.FITS] | ~(is_accepted | is_dropped))


@cache_per_stored
def _sort_label_suggestions(stored: StoredResults) -> tuple[np.ndarray, ...]:
    """Return image, tag and probability by image, and their order by descending probability."""
    table = stored.label_suggestions
    image = find_indices(table["uri"], stored.images.uris).astype(np.int64)
    tag = find_indices(table["tag"], stored.synsets["tag"])
    rows = np.flatnonzero((image >= 0) & (tag >= 0))
    rows = rows[np.argsort(image[rows], kind="stable")]
    probability = table["probability"].to_numpy()[rows]
    return image[rows], tag[rows], probability, np.argsort(-probability, kind="stable")


def build_label_suggestion_queue(results: CorrectedResults) -> pa.Table:
    """Return `image`, `tag` and `probability` of the undecided suggestions, highest first.

    As in exports, a row in the suggested tag's synset, even a dropped one, decides a suggestion.
    """
    image, tag, probability, order = _sort_label_suggestions(results.stored)
    if len(order):
        images, synset = results.images, get_synset_indices(results).synset
        label = np.append(synset, len(synset))[map_image_tags(results)]
        image_keys, is_retagged = (
            images.image.astype(np.int64) << 32,
            images.tag != images.input_tag,
        )
        input_keys = image_keys[is_retagged] | label[images.input_tag[is_retagged]]
        row_keys = np.sort(np.concatenate([image_keys | label[images.tag], input_keys, [1 << 62]]))
        keys = image << 32 | synset[tag]
        is_pending = row_keys[np.searchsorted(row_keys, keys)] != keys
        order = order[(is_pending & mask_exported_tags(results)[tag])[order]]
    tags = encode_tags(results.stored, tag[order])
    return pa.table({"image": image[order], "tag": tags, "probability": probability[order]})
