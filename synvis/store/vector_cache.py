"""A file of vectors by key, for encoders whose output for an item depends on that item alone."""

from collections.abc import Callable, Sequence

import numpy as np

from synvis.store import storage


def get_or_compute_vectors(
    location: str,
    model_digest: str | None,
    keys: Sequence[str],
    compute_vectors: Callable[[list[int]], np.ndarray],
) -> np.ndarray:
    """Return one vector for each of `keys`, which must not be empty, cached in the file `location`.

    `compute_vectors` takes the indices in `keys` of the distinct cache misses. After a miss, the
    file is rewritten with only `keys`. A file with another `model_digest` is ignored, unless
    `model_digest` is None because the model is unavailable.
    """
    cached = storage.read_arrays(location) or {}
    is_valid = bool(cached) and model_digest in (None, str(cached.get("model_digest")))
    row_by_key = {key: row for row, key in enumerate(cached["keys"].tolist())} if is_valid else {}
    missing_indices = {key: index for index, key in enumerate(keys) if key not in row_by_key}
    if not missing_indices:
        return np.asarray(cached["vectors"][[row_by_key[key] for key in keys]])
    vectors, first_row = compute_vectors(list(missing_indices.values())), 0
    if is_valid:
        first_row = len(cached["vectors"])
        vectors = np.concatenate([cached.pop("vectors"), vectors])
    row_by_key |= {key: row for row, key in enumerate(missing_indices, first_row)}
    vectors = vectors[[row_by_key[key] for key in keys]]
    storage.write_arrays(location, keys=list(keys), vectors=vectors, model_digest=str(model_digest))
    return vectors
