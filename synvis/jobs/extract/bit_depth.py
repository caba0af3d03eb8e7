"""Measures the images that have over 8 bits per channel, so that they share one scale.

Such an image's journal key ends in a digest of its scale, so a new scale recomputes it.
"""

import contextlib
import itertools

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from synvis.datasets import rows
from synvis.datasets.fetch import fetch_rows
from synvis.errors import ImageError
from synvis.images.decoding import measure_file_extent
from synvis.images.isolated_decoder import IsolatedDecoder
from synvis.images.signatures import compute_content_digest
from synvis.images.value_ranges import (
    EXTENT_DTYPE,
    SAMPLE_TYPES,
    ValueRanges,
    infer_value_ranges,
    measure_extent,
)
from synvis.jobs.extract import publish
from synvis.jobs.extract.journal import Journal
from synvis.runtime import cluster
from synvis.store import storage
from synvis.store.runs import compute_digest

EXTENT_COLUMN = "extent"
_RECORD_DTYPE = np.dtype([("digest", "<u8"), ("extent", EXTENT_DTYPE)])
_FILES_PER_TASK = 4096
_EIGHT_BIT_NAME_PATTERN = r"\.(jpe?g?|jfif|webp|avif|hei[cf]|gif|bmp)$"  # as Pillow decodes them
_JPEG_SIGNATURE = b"\xff\xd8\xff"
_SCALE_SEPARATOR = "@"


def create_extent_journal(work_directory: str) -> Journal:
    return Journal(storage.join(work_directory, "extents"), compute_digest(_RECORD_DTYPE.descr))


def remove_scale_suffixes(keys: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return the listing's keys for the journal `keys`."""
    if not pc.any(pc.match_substring(keys, _SCALE_SEPARATOR)).as_py():
        return keys
    return pc.replace_substring_regex(keys, f"{_SCALE_SEPARATOR}.*", "")


def _measure_shard(images: pa.Table, journal: Journal) -> None:
    """Store a record for each of `images` that can be read. Inference reports the others."""
    keys = images["key"].to_pylist()
    records: dict[str, tuple[int, np.ndarray]] = {}
    is_retry = journal.record_attempt("measure", keys) > 1  # the decoder may have crashed
    keyed_rows = zip(keys, rows.from_table(images), strict=True)
    with contextlib.closing(IsolatedDecoder()) as isolated_decoder:
        for _, items in itertools.groupby(keyed_rows, lambda item: item[1].container):
            group_keys, group_rows = zip(*items, strict=True)
            for key, data in zip(group_keys, fetch_rows(group_rows), strict=True):
                if isinstance(data, ImageError):
                    continue
                if group_rows[0].column and key == group_keys[0] and data[:3] == _JPEG_SIGNATURE:
                    # Embedded images have no names. A column of JPEGs is not worth a second read.
                    records |= dict.fromkeys(group_keys, (0, measure_extent(None)))
                    break
                with contextlib.suppress(ImageError):
                    records[key] = (
                        compute_content_digest(data),
                        isolated_decoder.call(measure_file_extent, data)
                        if is_retry
                        else measure_file_extent(data),
                    )
    if records:
        values = np.array(list(records.values()), _RECORD_DTYPE)
        journal.append(list(records), {EXTENT_COLUMN: values[:, None].view(np.uint8)})


def assign_scaled_keys(listing: pa.Table, journal: Journal) -> tuple[pa.ChunkedArray, ValueRanges]:
    """Return the journal key of each row of `listing`, and the dataset's value ranges.

    Images that `journal`, from `create_extent_journal`, lacks are measured first.
    """
    is_candidate = ~rows.match_regex(listing["uri"], _EIGHT_BIT_NAME_PATTERN)
    is_candidate &= listing["error"].is_null().to_numpy()
    images = publish.select_unique_images(listing.select(rows.LOCATOR_COLUMNS).filter(is_candidate))
    missing = images.filter(pc.invert(pc.is_in(images["key"], journal.read_keys())))
    shards = [missing.slice(i, _FILES_PER_TASK) for i in range(0, len(missing), _FILES_PER_TASK)]
    journal.clear_attempts()
    has_tiff = bool(rows.match_regex(missing["uri"], r"\.tiff?$").any())  # libtiff is native code
    list(cluster.run_tasks("Measuring depth", _measure_shard, shards, journal, may_crash=has_tiff))
    stored_keys, values = journal.read_column(EXTENT_COLUMN, _RECORD_DTYPE.itemsize)
    indices = pc.index_in(images["key"], stored_keys).drop_null().to_numpy()
    extents = values.view(_RECORD_DTYPE)[indices, 0]["extent"]
    if not (value_ranges := infer_value_ranges(extents)):
        return listing["key"], value_ranges
    suffixes = pa.array([compute_digest(value_ranges.get(name)) for name in SAMPLE_TYPES])
    image_suffixes = suffixes.take(pa.array(extents["type"], mask=extents["type"] < 0))
    row_suffixes = image_suffixes.take(pc.index_in(listing["key"], stored_keys.take(indices)))
    keys = pc.binary_join_element_wise(
        listing["key"], row_suffixes, _SCALE_SEPARATOR, null_handling="skip"
    )
    return keys, value_ranges
