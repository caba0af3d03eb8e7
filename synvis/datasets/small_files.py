"""Reads many small metadata files, with three system calls for each local one."""

import os
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from synvis.datasets.fetch import read_contents
from synvis.errors import ImageError

_MAX_FILE_BYTES = 1 << 20


def _read_local_file(path: str, size: int) -> bytes | None:
    """Return the content of `path`, or None unless it is readable and still has `size` bytes."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            content = os.read(descriptor, size + 1)
        finally:
            os.close(descriptor)
    except OSError:
        return None
    return content if len(content) == size else None


def read_small_files(files: pa.Table) -> Iterator[bytes | ImageError]:
    """Yield the same items as `read_contents(files)`."""
    for batch in map(pa.table, files.to_batches(4096)):
        is_plain = batch["container"].null_count == batch["error"].null_count == len(batch)
        sizes = batch["size"].to_pylist()
        is_local = pc.all(pc.starts_with(batch["uri"], "/")).as_py()
        if not (is_plain and is_local and max(sizes, default=0) <= _MAX_FILE_BYTES):
            yield from read_contents(batch)
            continue
        for index, content in enumerate(map(_read_local_file, batch["uri"].to_pylist(), sizes)):
            yield next(read_contents(batch.slice(index, 1))) if content is None else content
