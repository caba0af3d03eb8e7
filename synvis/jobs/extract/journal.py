"""An append-only cache of the networks' raw outputs, indexed by image key.

The tables are a pure function of the listing and the journal. That makes a run resumable, and lets
the FNE be standardized again without rerunning VGG16.
"""

import functools
import re
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from synvis import __version__
from synvis.jobs.artifacts import EXTRACT
from synvis.store import storage, tables
from synvis.store.runs import compute_digest

# Keys the caches of results that are derived from the journals, so that a release recomputes them.
CACHE_VERSION = compute_digest(__version__, EXTRACT.algorithm_version)


def _read_columns(part: str, columns: Sequence[str]) -> pa.Table:
    with storage.open_file(part) as file:
        names = pa.ipc.open_file(file).schema.names
        fields = [names.index(column) for column in columns]
        options = pa.ipc.IpcReadOptions(included_fields=fields, use_threads=False)
        return pa.ipc.open_file(file, options=options).read_all()


def _write_part(part: str, table: pa.Table) -> None:
    buffer = pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
    with pa.ipc.new_file(buffer, table.schema, options=options) as writer:
        writer.write_table(table)
    storage.write_bytes(part, buffer.getvalue())


def _read_part_keys(part: str) -> pa.Array:
    try:
        return _read_columns(part, ["key"])["key"].combine_chunks()
    except pa.ArrowInvalid:  # truncated by a power loss; its images are recomputed
        return pa.array([], pa.string())


def _list_journal_files(directory: str, suffix: str) -> list[str]:
    """List the files in `directory` that the journal wrote: a digest followed by `suffix`."""
    pattern = re.compile(rf"(/?[0-9a-f]{{20}})+{re.escape(suffix)}")
    locations = (file.location for file in storage.list_files(directory))
    return [
        location for location in locations if pattern.fullmatch(location.removeprefix(directory))
    ]


class Journal:
    def __init__(self, work_directory: str, identity: str) -> None:
        self.identity = identity
        self._root = storage.join(work_directory, "journal")
        self._directory = storage.join(self._root, identity)
        self._attempts_directory = storage.join(work_directory, "attempts")

    def _get_part_location(self, keys: Sequence[str]) -> str:
        return storage.join(self._directory, f"{compute_digest(keys)}.arrow")

    def append(self, keys: Sequence[str], outputs: dict[str, np.ndarray]) -> None:
        """Store a part with `outputs`, one [len(keys), dim] array per column, under `keys`."""
        columns = {name: tables.encode_vector_column(values) for name, values in outputs.items()}
        _write_part(self._get_part_location(keys), pa.table({"key": keys, **columns}))

    def read_keys(self) -> pa.ChunkedArray:
        """Return the key of every stored image."""
        parts = _list_journal_files(self._directory, ".arrow")
        return pa.chunked_array(storage.map_in_threads(_read_part_keys, parts), pa.string())

    def read_column(self, name: str, dim: int) -> tuple[pa.ChunkedArray, np.ndarray]:
        """Return the key of every stored image, and the uint8 column `name` as [images, `dim`]."""

        def read_part(part: str) -> tuple[pa.Array, np.ndarray]:
            if not len(keys := _read_part_keys(part)):
                return keys, empty
            return keys, tables.decode_vector_column(_read_columns(part, [name])[name])

        empty = np.empty((0, dim), np.uint8)
        parts = storage.map_in_threads(read_part, _list_journal_files(self._directory, ".arrow"))
        keys = pa.chunked_array([part_keys for part_keys, _ in parts], pa.string())
        return keys, np.concatenate([empty, *(values for _, values in parts)])

    def locate_rows(self, listing: pa.Table) -> pa.Table:
        """Return `listing` with each row's `part` and `slot`, which are null if not computed."""
        parts = _list_journal_files(self._directory, ".arrow")
        keys = storage.map_in_threads(_read_part_keys, parts)
        sizes = np.array(list(map(len, keys)), np.int32)
        part_indices = np.repeat(np.arange(len(parts), dtype=np.int32), sizes)
        slots = np.arange(len(part_indices)) - (np.cumsum(sizes) - sizes)[part_indices]
        indices = pc.index_in(listing["key"], pa.chunked_array(keys, pa.string())).combine_chunks()
        part = pa.DictionaryArray.from_arrays(
            pa.array(part_indices).take(indices), pa.array(parts, pa.string())
        )
        return listing.append_column("part", part).append_column(
            "slot", pa.array(slots, pa.int32()).take(indices)
        )

    def delete_rows(self, located: pa.Table) -> None:
        """Delete the images of the `located` rows, so that they are recomputed."""
        for part in located["part"].unique().drop_null().to_pylist():
            table = pa.ipc.open_file(storage.read_bytes(part)).read_all()
            table = table.filter(pc.invert(pc.is_in(table["key"], located["key"].combine_chunks())))
            if len(table):
                _write_part(self._get_part_location(table["key"].to_pylist()), table)
            storage.remove(part)

    def prune_parts(self, located: pa.Table) -> None:
        """Delete every part that no row of `located` refers to."""
        referenced_parts = set(located["part"].unique().to_pylist())
        stale_parts = set(_list_journal_files(self._root, ".arrow")) - referenced_parts
        storage.map_in_threads(storage.remove, stale_parts)
        self.clear_attempts()

    def record_attempt(self, stage: str, keys: Sequence[str]) -> int:
        """Increment and return the attempt count of `stage` on `keys`; above 1, a worker died."""
        counter_file = storage.join(self._attempts_directory, compute_digest(stage, keys))
        attempt = int(storage.read_json(counter_file) or 0) + 1
        storage.write_json(counter_file, attempt)
        return attempt

    def clear_attempts(self) -> None:
        """Delete all attempt counters."""
        storage.map_in_threads(storage.remove, _list_journal_files(self._attempts_directory, ""))
        storage.remove_empty_directory(self._attempts_directory)


@functools.cache
def _get_float16_values() -> np.ndarray:
    """Return the float32 value of every float16 bit pattern."""
    with np.errstate(invalid="ignore"):  # signalling NaNs
        return np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)


def _cast_outputs(outputs: np.ndarray, dtype: type) -> np.ndarray:
    """Return `outputs` [rows, dim] as `dtype`."""
    if outputs.dtype != np.float16 or dtype != np.float32:
        return outputs.astype(dtype, copy=False)
    # NumPy's float16 cast branches on zero, which ReLU outputs make unpredictable. A lookup does
    # not; row by row, its temporary indices stay in the CPU cache.
    converted, lookup_table = np.empty(outputs.shape, np.float32), _get_float16_values()
    for bits, row in zip(outputs.view(np.uint16), converted, strict=True):
        lookup_table.take(bits, out=row, mode="clip")  # "raise" would buffer `out`
    return converted


def read_outputs(
    located: pa.Table, name: str, batch_rows: int = 1024, dtype: type = np.float32
) -> Iterator[tuple[pa.Table, np.ndarray]]:
    """Yield batches of `located`, each with its journal column `name` as [batch_rows, dim]."""

    @functools.lru_cache(4)
    def load_part(part: str) -> np.ndarray:
        return tables.decode_vector_column(_read_columns(part, [name])[name])

    for start in range(0, located.num_rows, batch_rows):
        batch = located.slice(start, batch_rows)
        parts = batch["part"].cast(pa.string()).combine_chunks().dictionary_encode()
        slots, part_indices = batch["slot"].to_numpy(), parts.indices.to_numpy()
        part_values = [
            load_part(part)[slots[part_indices == n]]
            for n, part in enumerate(parts.dictionary.to_pylist())
        ]
        if len(part_values) > 1:
            part_values = [tables.scatter_rows(part_values, part_indices.argsort(kind="stable"))]
        yield batch, _cast_outputs(part_values[0], dtype)
