"""A persistent cache of small integers, with vectorized lookups by 64-bit key."""

import numpy as np

from synvis.store import storage

MISSING = -1


class IntegerCache:
    """Maps uint64 keys to non-negative int32 values, in the file `location`.

    `save` keeps only the entries that were read or written since the file was loaded.
    """

    def __init__(self, location: str) -> None:
        self._location = location
        keys, values = np.empty(0, np.uint64), np.empty(0, np.int32)
        self._stored = storage.read_arrays(location) or {"keys": keys, "values": values}
        self._used_keys, self._used_values = [keys], [values]

    def get_values(self, keys: np.ndarray) -> np.ndarray:
        """Return the value that the file has for each of `keys`, or MISSING."""
        stored_keys, values = self._stored["keys"], np.full(len(keys), MISSING, np.int32)
        if len(stored_keys):
            indices = stored_keys.searchsorted(keys).clip(max=len(stored_keys) - 1)
            is_found = stored_keys[indices] == keys
            values[is_found] = self._stored["values"][indices[is_found]]
            self.put_values(keys[is_found], values[is_found])
        return values

    def put_values(self, keys: np.ndarray, values: np.ndarray) -> None:
        """Add `values` under `keys`, for the next `save`."""
        self._used_keys.append(keys)
        self._used_values.append(values.astype(np.int32))

    def save(self) -> None:
        """Replace the file atomically."""
        keys, indices = np.unique(np.concatenate(self._used_keys), return_index=True)
        values = np.concatenate(self._used_values)[indices]
        storage.write_arrays(self._location, keys=keys, values=values)
