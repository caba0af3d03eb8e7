"""Duplicate detection: a candidate search in the signature journal, then verification by file.

Summaries, thumbnail matches and verified sets are cached by their inputs' content, so an update has
the result of a first run. The neighbour search depends on all images, and is always repeated.
"""

import functools
import hashlib
import logging
import tempfile
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from synvis.cleaning import duplicates
from synvis.cleaning.duplicate_candidates import (
    SUMMARY_DTYPE,
    find_candidate_sets,
    match_thumbnails,
    summarize_signatures,
)
from synvis.cleaning.duplicate_config import CONFIG
from synvis.datasets import rows
from synvis.datasets.fetch import fetch_rows
from synvis.errors import ImageError
from synvis.images.signatures import SIGNATURE_DTYPE
from synvis.jobs.extract import publish
from synvis.jobs.extract.journal import CACHE_VERSION, Journal, read_outputs
from synvis.runtime import cluster, gpu_tiles
from synvis.runtime.shuffle import map_reduce
from synvis.store import storage
from synvis.store.integer_cache import MISSING, IntegerCache
from synvis.store.runs import compute_digest

logger = logging.getLogger(__name__)
_FILES_PER_TASK, _PAIRS_PER_TASK = 1024, 20_000
_METHOD_DIGEST = compute_digest(CACHE_VERSION, repr(CONFIG), SUMMARY_DTYPE.descr)
# Arbitrary odd numbers, which combine 64-bit hashes into the keys of pairs and of sets' members.
_PAIR_MULTIPLIER, _SET_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xD6E8FEB86659FD93)
_CANDIDATE_DTYPE = np.dtype([("file", int), ("candidate_set", int), ("bucket", int)])
# A candidate's set, its index among the distinct files, and its pixels unless it is unreadable.
_DecodedCandidate = tuple[int, int, duplicates.DecodedImage | None]


def _summarize_shard(signature_rows: pa.Table) -> np.ndarray:
    batches = read_outputs(signature_rows, "sketch", dtype=np.uint8)
    return np.concatenate(
        [summarize_signatures(values.view(SIGNATURE_DTYPE)[:, 0]) for _, values in batches]
    )


def _load_summaries(signature_rows: pa.Table, journal: Journal) -> np.ndarray:
    """Return the summary of each of `signature_rows`. Those missing from `journal` are added."""
    keys = signature_rows.select(["key"])
    missing_rows = signature_rows.filter(journal.locate_rows(keys)["part"].is_null())
    start, shards = 0, publish.split_into_shards(missing_rows)
    for summaries in cluster.run_tasks("Describing", _summarize_shard, shards):
        shard_keys = missing_rows["key"].slice(start, len(summaries)).to_pylist()
        journal.append(shard_keys, {"summary": summaries[:, None].view(np.uint8)})
        start += len(summaries)
    journal.prune_parts(journal.locate_rows(keys))
    stored_keys, values = journal.read_column("summary", SUMMARY_DTYPE.itemsize)
    return values.view(SUMMARY_DTYPE)[pc.index_in(keys["key"], stored_keys).to_numpy(), 0]


def _hash_summaries(summaries: np.ndarray) -> np.ndarray:
    """Return a uint64 hash of the method and each of `summaries`, which has its file's digest."""
    salt = _METHOD_DIGEST.encode()
    digests = (
        hashlib.blake2b(salt + record.tobytes(), digest_size=8).digest()
        for record in summaries[:, None].view(np.uint8)
    )
    return np.frombuffer(b"".join(digests), "<u8")


def _match_pairs(
    pairs: np.ndarray, summaries: np.ndarray, hashes: np.ndarray, cache: IntegerCache
) -> np.ndarray:
    """Return whether the thumbnails of `pairs` match. Only those not in `cache` are aligned."""
    keys = hashes[pairs[:, 0]] * _PAIR_MULTIPLIER + hashes[pairs[:, 1]]
    results = cache.get_values(keys)
    if len(missing := np.flatnonzero(results == MISSING)):
        shards = np.split(pairs[missing], range(_PAIRS_PER_TASK, len(missing), _PAIRS_PER_TASK))
        masks = cluster.run_tasks("Aligning", match_thumbnails, shards, summaries)
        results[missing] = np.concatenate(list(masks))
        cache.put_values(keys[missing], results[missing])
    return results.astype(bool)


def _decode_shard(
    shard: tuple[pa.Table, np.ndarray, np.ndarray], bucket_count: int
) -> list[list[_DecodedCandidate]]:
    locators, summaries, candidates = shard
    buckets: list[list[_DecodedCandidate]] = [[] for _ in range(bucket_count)]
    for data, summary, (file_index, set_index, bucket) in zip(
        fetch_rows(rows.from_table(locators)), summaries, candidates.tolist(), strict=True
    ):
        try:
            image = duplicates.decode_candidate(data, summary) if isinstance(data, bytes) else None
        except ImageError:
            image = None
        buckets[bucket].append((set_index, file_index, image))
    return buckets


def _group_bucket(
    _bucket: int, partitions: list[list[_DecodedCandidate]], _bucket_count: int
) -> dict[int, int]:
    """Return the kept file of each readable candidate."""
    candidates = [candidate for partition in partitions for candidate in partition]
    images_by_set: dict[int, dict[int, duplicates.DecodedImage]] = {}
    for set_index, file_index, image in sorted(candidates, key=lambda candidate: candidate[1]):
        if image:
            images_by_set.setdefault(set_index, {})[file_index] = image
    kept_by_file: dict[int, int] = {}
    for images in images_by_set.values():
        kept_indices = duplicates.assign_kept_images(list(images.values()))
        kept_by_file.update(zip(images, np.array(list(images))[kept_indices], strict=True))
    return kept_by_file


def _verify_candidates(
    images: pa.Table, row_indices: np.ndarray, summaries: np.ndarray, sets: list[np.ndarray]
) -> np.ndarray:
    """Return the kept file of each distinct file, whose row in `images` is in `row_indices`.

    It is MISSING for a file that is unreadable or in none of `sets`.
    """
    kept_files = np.full(len(summaries), MISSING)
    if not sets:
        return kept_files
    sizes = np.array(list(map(len, sets)))
    buckets = np.unique((sizes.cumsum() - sizes) // _FILES_PER_TASK, return_inverse=True)[1]
    candidates = np.empty(sizes.sum(), _CANDIDATE_DTYPE)
    candidates["file"], candidates["bucket"] = np.concatenate(sets), buckets.repeat(sizes)
    candidates["candidate_set"] = np.arange(len(sets)).repeat(sizes)
    # In the listing's order, so that an archive is read sequentially.
    candidates = candidates[np.argsort(row_indices[candidates["file"]])]
    locators, bucket_count = images.select(rows.LOCATOR_COLUMNS), int(buckets[-1]) + 1
    shards = [
        (locators.take(row_indices[shard["file"]]), summaries[shard["file"]], shard)
        for shard in np.array_split(candidates, -(-len(candidates) // _FILES_PER_TASK))
    ]
    stages = "Decoding candidates", "Comparing"
    for kept_by_file in map_reduce(
        stages, _decode_shard, shards, _group_bucket, bucket_count, bucket_count
    ):
        kept_files[list(kept_by_file)] = list(kept_by_file.values())
    if unreadable_count := np.count_nonzero(kept_files[candidates["file"]] == MISSING):
        logger.warning(
            f"{unreadable_count:,} possible duplicates could not be read a second time, so they "
            "are grouped only with byte-identical files"
        )
    return kept_files


def _assign_kept_files(
    sets: list[np.ndarray],
    verify_sets: Callable[[list[np.ndarray]], np.ndarray],
    hashes: np.ndarray,
    cache: IntegerCache,
) -> np.ndarray:
    """Return each distinct file's kept file. Only the `sets` missing from `cache` are verified.

    For each member of a sorted set, `cache` has the index of its kept file within the set.
    """
    kept_files, missing_sets = np.arange(len(hashes)), []
    for files in sets:
        keys = hashes[files].sum(keepdims=True) * _SET_MULTIPLIER + hashes[files]
        if MISSING in (kept_indices := cache.get_values(keys)):
            missing_sets.append((files, keys))
        else:
            kept_files[files] = files[kept_indices]
    verified = verify_sets([files for files, _ in missing_sets])
    for files, keys in missing_sets:
        if MISSING not in verified[files]:  # a read error may be transient
            cache.put_values(keys, files.searchsorted(verified[files]))
    return np.where(verified == MISSING, kept_files, verified)


def _build_table(signature_rows: pa.Table, device: str, cache_directory: str) -> pa.Table:
    summaries = _load_summaries(signature_rows, Journal(cache_directory, _METHOD_DIGEST))
    _, row_indices, file_indices = np.unique(
        summaries["digest"], return_index=True, return_inverse=True
    )
    summaries = summaries[row_indices]  # of the distinct files, in the order of their digests
    hashes = _hash_summaries(summaries)
    cache = IntegerCache(storage.join(cache_directory, "matches.npz"))
    sets = find_candidate_sets(
        summaries,
        lambda pairs: _match_pairs(pairs, summaries, hashes, cache),
        functools.partial(gpu_tiles.find_neighbors_on_gpus, device=device),
    )
    verify_sets = functools.partial(_verify_candidates, signature_rows, row_indices, summaries)
    kept_files = _assign_kept_files(sets, verify_sets, hashes, cache)
    cache.save()
    uri_order = pc.sort_indices(signature_rows["uri"]).to_numpy()
    columns = duplicates.build_groups(file_indices[uri_order], kept_files)._asdict()
    uris = signature_rows["uri"].take(uri_order[columns.pop("image")])
    return pa.table({"uri": uris, **columns})


def find_duplicates(
    signature_rows: pa.Table, device: str, work_directory: str | None = None
) -> pa.Table:
    """Return the duplicates table, which does not depend on the order of `signature_rows`.

    `signature_rows` has one row per image, located in the signature journal. `device` is the
    --device value for the neighbour search. The caches persist in `work_directory`, if it is given.
    """
    if work_directory is not None:
        return _build_table(signature_rows, device, storage.join(work_directory, "duplicates"))
    with tempfile.TemporaryDirectory() as temporary_directory:
        return _build_table(signature_rows, device, temporary_directory)
