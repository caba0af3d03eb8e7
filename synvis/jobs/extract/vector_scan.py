"""The first pass over imported vectors: validates them, and selects one for each image."""

import hashlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from synvis.cleaning.vector_duplicates import create_sketch_matrix
from synvis.datasets.embeddings.matching import VectorCorpus
from synvis.datasets.embeddings.vector_files import get_common_width
from synvis.errors import SynvisError
from synvis.runtime.progress import report_progress
from synvis.store.imported_table import Standardization

# Between two vectors of one image, relative to the scale. It allows for rounding in inference.
_MAX_REPEAT_DISTANCE = 0.1
_ERRORS = (
    None,
    "no vector: --embeddings has no row for it",
    "invalid vector: it is null or empty, or has a null, NaN or infinite value",
    "invalid vector: all its values are zero",
    "conflicting vectors: several rows have its id, with different vectors",
)
_VALID, _ABSENT, _NOT_FINITE, _ZERO, _CONFLICTING = range(len(_ERRORS))


class VectorScan(NamedTuple):
    """The arrays have one entry per image, which is undefined if the image has an error."""

    width: int
    standardization: Standardization
    errors: pa.Array
    vector_rows: np.ndarray  # -1 if the image has an error
    digests: np.ndarray
    sketches: np.ndarray  # standardized


def iter_vector_batches(vectors: VectorCorpus, stage: str) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each batch of `vectors` with its first row index. `stage` labels the progress."""
    start = 0
    with report_progress(stage, len(vectors.image_indices), "vectors") as advance:
        for file in vectors.vector_files:
            if not file.width:  # it has only null vectors
                start += file.row_count
                continue
            for batch in file.iter_batches():
                yield start, batch
                start += len(batch)
                advance(len(batch))


def _find_conflicts(
    vectors: VectorCorpus, rows: np.ndarray, first_rows: np.ndarray, differences: np.ndarray
) -> np.ndarray:
    """Return the images of those `rows` that differ from their `first_rows`, in one file."""
    is_conflict = differences > _MAX_REPEAT_DISTANCE
    rows, first_rows = rows[is_conflict], first_rows[is_conflict]
    stops = np.cumsum([file.row_count for file in vectors.vector_files])
    file_indices = stops.searchsorted([first_rows, rows], "right")
    for index in np.flatnonzero(file_indices[0] != file_indices[1])[:1]:
        first, second = (vectors.vector_files[n].file.location for n in file_indices[:, index])
        uri = vectors.corpus.images["uri"][vectors.image_indices[rows[index]]].as_py()
        raise SynvisError(
            f"{uri!r} has different vectors in {first} and {second}. "
            "An id or path must name the same image in every file"
        )
    return np.asarray(vectors.image_indices[rows])


def scan_vectors(vectors: VectorCorpus) -> VectorScan:
    """Read `vectors` once. An image gets the first of its valid vectors, unless they differ."""
    width, image_indices = get_common_width(vectors.vector_files), vectors.image_indices
    matrix, image_count = create_sketch_matrix(width), len(vectors.corpus.images)
    statuses, vector_rows = np.full(image_count, _ABSENT, np.int8), np.full(image_count, -1)
    statuses[image_indices[image_indices >= 0]] = _NOT_FINITE
    digests = np.zeros(image_count, "S16")
    sketches = np.zeros((image_count, matrix.shape[1]), np.float32)
    repeats, distances = [np.empty(0, int)], [np.empty(0)]
    origin, total, square_total = None, np.zeros(width), 0.0
    for start, batch in iter_vector_batches(vectors, "Checking vectors"):
        images = image_indices[start : start + len(batch)]
        is_zero = (images >= 0) & ~batch.any(axis=1)
        statuses[images[is_zero]] = _ZERO
        rows = np.flatnonzero((images >= 0) & ~is_zero & np.isfinite(batch).all(axis=1))
        if not len(rows):
            continue
        # Sums about one of the vectors keep their precision under any offset.
        origin = batch[rows[0]].copy() if origin is None else origin
        shifted, images = batch[rows] - origin, images[rows]
        firsts = np.unique(images, return_index=True)[1]
        firsts = firsts[vector_rows[images[firsts]] < 0]
        batch_sketches = shifted @ matrix
        vector_rows[images[firsts]] = start + rows[firsts]
        sketches[images[firsts]] = batch_sketches[firsts]
        digests[images[firsts]] = [hashlib.sha256(batch[n]).digest()[:16] for n in rows[firsts]]
        is_repeat = vector_rows[images] != start + rows
        repeats.append(start + rows[is_repeat])
        differences = batch_sketches[is_repeat] - sketches[images[is_repeat]]
        distances.append(np.linalg.norm(differences.astype(float), axis=1))
        shifted[is_repeat] = 0
        total += shifted.sum(axis=0, dtype=float)
        square_total += np.einsum("ij,ij->", shifted, shifted, dtype=float)
    statuses[vector_rows >= 0] = _VALID
    valid_count = max(int(np.count_nonzero(vector_rows >= 0)), 1)
    mean = total / valid_count
    scale = max(float(square_total / valid_count - mean @ mean), 0) ** 0.5 or 1.0
    sketches -= mean @ matrix
    sketches /= scale
    rows = np.concatenate(repeats)
    conflicts = _find_conflicts(
        vectors, rows, vector_rows[image_indices[rows]], np.concatenate(distances) / scale
    )
    statuses[conflicts], vector_rows[conflicts] = _CONFLICTING, -1
    errors = pa.array(_ERRORS, pa.string()).take(statuses)
    lacks_id = pc.equal(vectors.corpus.images["uri"], "").combine_chunks()
    errors = pc.if_else(lacks_id, "missing: the row has no path or id", errors)
    standardization = Standardization(mean if origin is None else mean + origin, scale)
    return VectorScan(width, standardization, errors, vector_rows, digests, sketches)
