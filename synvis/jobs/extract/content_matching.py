"""Finds the stored outputs of images whose location or timestamps changed, by file content.

An image's key covers its uri and its file's timestamps, so a move or a copy changes it. A key
alias maps the new key to the one under which the journals hold the image.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from synvis.datasets import rows
from synvis.datasets.fetch import fetch_rows
from synvis.images.signatures import compute_content_digest
from synvis.jobs.extract import publish
from synvis.jobs.extract.journal import Journal, read_outputs
from synvis.results.image_locations import ImageLocations
from synvis.runtime import cluster
from synvis.store import storage, tables

_FILES_PER_TASK = 4096
_ALIAS_TABLE = "key_aliases"
_ALIAS_SCHEMA = pa.schema({"key": pa.string(), "stored_key": pa.string()})


def _hash_images(images: pa.Table) -> list[int | None]:
    files = fetch_rows(rows.from_table(images))
    return [compute_content_digest(data) if isinstance(data, bytes) else None for data in files]


def _read_digests(keys: pa.Array, journals: dict[str, Journal]) -> dict[str, int]:
    """Each journal's column starts with the content digest, as a little-endian uint64."""
    digests: dict[str, int] = {}
    for column, journal in journals.items():
        located = journal.locate_rows(pa.table({"key": keys}))
        located = located.filter(located["part"].is_valid())
        for batch, values in read_outputs(located, column, dtype=np.uint8):
            words = np.ascontiguousarray(values[:, :8]).view("<u8")[:, 0]
            digests.update(zip(batch["key"].to_pylist(), words.tolist(), strict=True))
    return digests


def _match_by_content(images: pa.Table, digest_by_key: dict[str, int]) -> dict[str, str]:
    """Pair `images` with stored keys one to one, so that identical files stay separate images."""
    keys_by_digest: dict[int | None, list[str]] = defaultdict(list)
    for key, content_digest in reversed(digest_by_key.items()):
        keys_by_digest[content_digest].append(key)
    shards = [images.slice(i, _FILES_PER_TASK) for i in range(0, len(images), _FILES_PER_TASK)]
    results = cluster.run_tasks("Hashing", _hash_images, shards)
    digests = (content_digest for shard_digests in results for content_digest in shard_digests)
    return {
        key: keys_by_digest[content_digest].pop()
        for key, content_digest in zip(images["key"].to_pylist(), digests, strict=True)
        if keys_by_digest.get(content_digest)
    }


def _match_by_former_uri(
    images: pa.Table, stored_keys: set[str], locations: ImageLocations
) -> dict[str, str]:
    """A rename keeps the timestamps of the files below it, so they need not be read."""
    matches = {}
    for recorded, current in zip(locations.recorded_sources, locations.sources, strict=True):
        if recorded == current or storage.is_remote(current.image_root):
            continue
        moved = images.filter(pc.starts_with(images["uri"], current.image_root))
        for key, uri, container in zip(*moved.to_pydict().values(), strict=True):
            former_uri = recorded.image_root + uri.removeprefix(current.image_root)
            file = storage.find_file(container or uri)
            if (
                file
                and (former_key := rows.compute_journal_key(former_uri, file.version))
                in stored_keys
            ):
                matches[key] = former_key
    return matches


def _replace_keys(keys: pa.ChunkedArray, aliases: pa.Table) -> pa.ChunkedArray:
    indices = pc.index_in(keys, aliases["key"].combine_chunks())
    return pc.coalesce(aliases["stored_key"].take(indices), keys)


def _read_aliases(work_directory: str) -> pa.Table:
    location = tables.get_part_location(storage.join(work_directory, _ALIAS_TABLE), 0)
    return tables.read_table(location) if storage.exists(location) else _ALIAS_SCHEMA.empty_table()


def apply_key_aliases(keys: pa.ChunkedArray, work_directory: str) -> pa.ChunkedArray:
    """Return `keys` with the aliases that previous runs stored in `work_directory` applied."""
    return _replace_keys(keys, _read_aliases(work_directory))


def _append_matches(aliases: pa.Table, matches: dict[str, str]) -> pa.Table:
    table = pa.table([list(matches), list(matches.values())], schema=_ALIAS_SCHEMA)
    return pa.concat_tables([aliases, table])


def _compute_exclusion_mask(
    values: pa.ChunkedArray, excluded: Sequence[pa.ChunkedArray]
) -> pa.ChunkedArray:
    chunks = [chunk for column in excluded for chunk in column.chunks]
    return pc.invert(pc.is_in(values, pa.chunked_array(chunks, pa.string())))


def resolve_stored_keys(
    listing: pa.Table,
    stored_keys: pa.ChunkedArray,
    digest_journals: dict[str, Journal],
    locations: ImageLocations,
    work_directory: str,
) -> pa.ChunkedArray:
    """Return, for each row of `listing`, its image's key in `stored_keys`, or else its own.

    Args:
        digest_journals: The journals that hold content digests, by their column's name.
        locations: The image locations that the previous run recorded.
        work_directory: Where the aliases are stored, so that each file is hashed only once.
    """
    aliases = _read_aliases(work_directory)
    keys = listing["key"]
    is_used = pc.and_(pc.is_in(aliases["key"], keys), pc.is_in(aliases["stored_key"], stored_keys))
    aliases = aliases.filter(
        pc.and_(is_used, _compute_exclusion_mask(aliases["stored_key"], [keys]))
    )
    original_count = len(aliases)

    def select_unmatched() -> tuple[pa.Table, pa.ChunkedArray]:
        is_new = pc.and_(
            _compute_exclusion_mask(keys, [stored_keys, aliases["key"]]), listing["error"].is_null()
        )
        unused_keys = stored_keys.filter(
            _compute_exclusion_mask(stored_keys, [keys, aliases["stored_key"]])
        )
        if not len(unused_keys):
            return listing.slice(0, 0), unused_keys
        images = publish.select_unique_images(listing.select(rows.LOCATOR_COLUMNS).filter(is_new))
        return images, unused_keys

    images, unused_keys = select_unmatched()
    if len(images):
        image_locations = images.select(["key", "uri", "container"])
        matches = _match_by_former_uri(image_locations, set(unused_keys.to_pylist()), locations)
        aliases = _append_matches(aliases, matches)
        images, unused_keys = select_unmatched()
    if len(images) and (digests := _read_digests(unused_keys.unique(), digest_journals)):
        aliases = _append_matches(aliases, _match_by_content(images, digests))
    if len(aliases) > original_count:
        tables.write_table(storage.join(work_directory, _ALIAS_TABLE), aliases)
    return _replace_keys(keys, aliases) if len(aliases) else keys
