"""Lists the sources of an --embeddings run, and matches each vector to one of their images."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from synvis.datasets import rows
from synvis.datasets.containers import archives
from synvis.datasets.embeddings import row_ids
from synvis.datasets.embeddings.row_ids import RowIds
from synvis.datasets.embeddings.vector_files import VectorFile, open_vector_files
from synvis.datasets.listing import Corpus, ListedSource, list_corpus
from synvis.datasets.paths import splits
from synvis.datasets.source import ListingContext, Source
from synvis.errors import SynvisError, require
from synvis.store import storage

_IMAGE_SUFFIX_PATTERN = f"(?i)\\.({'|'.join(suffix[1:] for suffix in rows.IMAGE_SUFFIXES)})$"
_SUFFIX_DEPTHS = (3, 2, 1)


@dataclasses.dataclass(frozen=True)
class Embeddings:
    """The --embeddings and --vector-column of the source at `input`."""

    input: str
    location: str
    vector_column: str | None


class VectorCorpus(NamedTuple):
    """A corpus, whose `error` column only tells which images have no readable file."""

    corpus: Corpus
    embeddings: Sequence[Embeddings]  # of each source
    vector_files: list[VectorFile]
    # For each row of `vector_files`, its row in `corpus.images`; -1 if it matches none.
    image_indices: np.ndarray


class _SourceVectors(NamedTuple):
    source: Source
    location: str  # the --embeddings value
    files: list[VectorFile]
    ids: RowIds  # of each vector
    is_joined: bool  # `ids` come from another table than `source`, so their spelling may differ
    manifest_ids: dict[str, RowIds]  # by the location of each table to list instead of `source`


def get_base_directory(source: Source) -> str:
    """Return the directory that the relative paths in the tables of `source` start from."""
    location = source.location
    directory = location if storage.is_directory(location) else storage.get_parent(location)
    return source.image_folder or directory


def _is_table(location: str) -> bool:
    return bool(storage.find_file(location)) and not archives.is_archive(location)


def _concatenate_ids(parts: Sequence[RowIds]) -> RowIds:
    chunks = [chunk for part in parts for chunk in part.ids.chunks]
    return RowIds(pa.chunked_array(chunks, pa.string()), parts[0].column)


def _require_equal_counts(vector_count: int, location: str, row_count: int, table: str) -> None:
    require(
        vector_count == row_count,
        f"{location} has {vector_count:,} vectors, but {table} has {row_count:,} rows. "
        "Vectors without ids need a manifest with one row for each, in the same order",
    )


def _open_source_vectors(source: Source, embeddings: Embeddings) -> _SourceVectors:
    files = open_vector_files(location := embeddings.location, embeddings.vector_column)
    is_own_manifest = location == source.location
    read_ids = row_ids.read_self_ids if is_own_manifest else row_ids.read_row_ids
    ids_by_table = {file.table: read_ids(file.table, source) for file in files if file.table}
    for file in files:
        if file.table:
            row_count = len(ids_by_table[file.table].ids)
            _require_equal_counts(file.row_count, file.file.location, row_count, file.table)
    has_tables = len(ids_by_table) == len(files)
    if has_tables and (is_own_manifest or all(ids.column for ids in ids_by_table.values())):
        ids = _concatenate_ids(list(ids_by_table.values()))
        manifest_ids = ids_by_table if is_own_manifest else {}
        return _SourceVectors(source, location, files, ids, not is_own_manifest, manifest_ids)
    require(
        not is_own_manifest and _is_table(source.location),
        f"{location} has no ids or paths, so it needs a manifest as --input: "
        "a table with one row for each vector, in the same order",
    )
    ids = row_ids.read_self_ids(source.location, source)
    manifest_ids = {} if ids.column else {source.location: ids}
    if (vector_count := sum(file.row_count for file in files)) != len(ids.ids):
        ids = ids._replace(ids=row_ids.restore_empty_rows(ids.ids, source.location, source))
    _require_equal_counts(vector_count, location, len(ids.ids), source.location)
    return _SourceVectors(source, location, files, ids, False, manifest_ids)


def _create_listable_source(
    vectors: _SourceVectors, directory: Path, table_by_copy: dict[str, str]
) -> Source:
    """Return the source, or one that reads plain copies of its tables in `directory`.

    Each copy, and the pattern that lists them, is added to `table_by_copy`.
    """
    source = vectors.source
    if not vectors.manifest_ids:
        return source
    for index, (table, ids) in enumerate(vectors.manifest_ids.items()):
        # The name of the table, or else of its directory, may be that of a split.
        name, parent = map(storage.get_basename, (table, storage.get_parent(table)))
        split = None if splits.find_split(name) else splits.parse_split(parent)
        directory.mkdir(exist_ok=True)
        target = directory / "-".join(filter(None, [f"{index:06d}", split, name]))
        row_ids.write_manifest(table, ids, source, target)
        table_by_copy[str(target)] = table
    table_by_copy[str(directory / "*")] = source.location
    return dataclasses.replace(
        source,
        location=str(directory / "*"),
        image_folder=get_base_directory(source),
    )


def _list_sources(source_vectors: Sequence[_SourceVectors], job: ListingContext) -> Corpus:
    with tempfile.TemporaryDirectory() as directory:
        table_by_copy: dict[str, str] = {}
        sources = [
            _create_listable_source(vectors, Path(directory, str(index)), table_by_copy)
            for index, vectors in enumerate(source_vectors)
        ]
        try:
            corpus = list_corpus(sources, job)
        except SynvisError as error:
            message = str(error)
            for copy, table in table_by_copy.items():
                message = message.replace(copy, table)
            raise SynvisError(message) from error
    listed_sources = []
    for vectors, (_, diagnostics) in zip(source_vectors, corpus.sources, strict=True):
        diagnostics.url_tables.clear()  # a URL is a valid id, so no download is advised
        listed_sources.append(ListedSource(vectors.source, diagnostics))
    return corpus._replace(sources=listed_sources)


def _find_indices(keys: pa.ChunkedArray, candidates: pa.ChunkedArray) -> np.ndarray:
    indices = pc.index_in(keys, candidates.combine_chunks(), skip_nulls=True)
    return np.array(indices.fill_null(-1), np.int64)


def _get_path_suffixes(paths: pa.ChunkedArray, depth: int) -> pa.ChunkedArray:
    """Return the last `depth` components of `paths`, without an image extension, or null."""
    paths = pc.replace_substring_regex(paths, _IMAGE_SUFFIX_PATTERN, "")
    paths = pc.replace_substring_regex(paths, r"[\\#]", "/")
    pattern = f"(?:^|/)(?P<suffix>(?:[^/]+/){{{depth - 1}}}[^/]+)$"
    return pc.struct_field(pc.extract_regex(paths, pattern), "suffix")


def _match_suffixes(ids: pa.ChunkedArray, uris: pa.ChunkedArray, depth: int) -> np.ndarray:
    """Match `ids` to those `uris` whose last `depth` components no other uri has."""
    suffixes = _get_path_suffixes(uris, depth)
    counts = np.bincount(_find_indices(suffixes, suffixes) + 1, minlength=len(uris) + 1)
    indices = _find_indices(_get_path_suffixes(ids, depth), suffixes)
    return np.where(counts[indices + 1] == 1, indices, -1)


def _match_shared_column(vectors: _SourceVectors, paths: pa.ChunkedArray) -> np.ndarray:
    """Match through the manifest's column that has the name of the vectors' id column."""
    source, (ids, column) = vectors.source, vectors.ids
    if _is_table(source.location):
        with contextlib.suppress(SynvisError):  # a format that is not a plain table
            keys = row_ids.read_row_ids(
                source.location, dataclasses.replace(source, uri_column=column)
            )
            if str(keys.column).casefold() == str(column).casefold():
                row_paths = row_ids.read_row_ids(source.location, source).ids
                return _find_indices(
                    row_paths.take(pc.index_in(ids, keys.ids, skip_nulls=True)), paths
                )
    return np.full(len(ids), -1)


def _match_exactly(vectors: _SourceVectors, images: pa.Table, is_own: np.ndarray) -> np.ndarray:
    """Match each id to the input path of an image in the mask `is_own`, or else to any uri."""
    ids = vectors.ids.ids
    indices = _find_indices(ids, pc.if_else(is_own, images["path"], None))
    directories = [get_base_directory(vectors.source)]
    directories += [storage.get_parent(vectors.location)] * vectors.is_joined
    for directory in (None, *directories):
        missing = np.flatnonzero((indices < 0) & np.asarray(ids.is_valid()))
        uris = ids.take(missing).to_pylist()
        if directory:
            uris = [storage.resolve_location(uri, directory) for uri in uris]
        indices[missing] = _find_indices(pa.chunked_array([uris], pa.string()), images["uri"])
    return indices


def _match_vectors(vectors: _SourceVectors, images: pa.Table) -> np.ndarray:
    """Return the row in `images` of each of `vectors`, or -1."""
    ids, is_own = vectors.ids.ids, np.asarray(pc.equal(images["source"], vectors.source.name))
    indices = _match_exactly(vectors, images, is_own)
    if not vectors.is_joined or is_own[indices[indices >= 0]].any() or not is_own.any():
        return indices
    uris, paths = (pc.if_else(is_own, images[name], None) for name in ("uri", "path"))
    indices = _match_shared_column(vectors, paths)
    if indices.max() < 0:  # one depth for all ids, so that none falls back to a namesake
        matches = (_match_suffixes(ids, uris, depth) for depth in _SUFFIX_DEPTHS)
        indices = max(matches, key=lambda match: np.count_nonzero(match >= 0))
    require(
        indices.max() >= 0,
        f"no {vectors.ids.column} in {vectors.location}, such as {ids[0].as_py()!r}, identifies "
        f"one image of {vectors.source.location}, such as {paths[is_own.argmax()].as_py()!r}",
    )
    return indices


def _restore_plain_ids(corpus: Corpus) -> Corpus:
    """Make an id that is neither a file nor an image's path its own uri, and merge equal uris."""
    listing, images = corpus.listing, corpus.images
    image_indices = _find_indices(listing["key"], images["key"])
    lacks_file = listing["error"].is_valid().take(_find_indices(images["key"], listing["key"]))
    is_path = pc.match_substring_regex(images["path"], _IMAGE_SUFFIX_PATTERN).fill_null(True)
    uris = pc.if_else(pc.and_not(lacks_file, is_path), images["path"], images["uri"])
    first_indices = _find_indices(uris, uris)
    is_first = first_indices == np.arange(len(images))
    image_indices = first_indices[image_indices]
    listing = rows.assign_columns(
        listing, uri=uris.take(image_indices), key=images["key"].take(image_indices)
    )
    if not is_first.all():
        labels = listing["label"]
        pair_codes = image_indices * (len(listing) + 1) + _find_indices(labels, labels) + 1
        listing = listing.take(np.sort(np.unique(pair_codes, return_index=True)[1]))
    images = rows.assign_columns(images, uri=uris).filter(is_first)
    return corpus._replace(listing=listing, images=images)


def list_vector_corpus(
    sources: Sequence[Source], embeddings: Sequence[Embeddings], job: ListingContext
) -> VectorCorpus:
    """List `sources` for `job`, and match each to its entry in the parallel `embeddings`."""
    source_vectors = [_open_source_vectors(*pair) for pair in zip(sources, embeddings, strict=True)]
    corpus = _restore_plain_ids(_list_sources(source_vectors, job))
    indices_by_file: dict[VectorFile, np.ndarray] = {}  # several sources may share a file
    for vectors in source_vectors:
        stops = np.cumsum([file.row_count for file in vectors.files])
        parts = np.split(_match_vectors(vectors, corpus.images), stops[:-1])
        for file, indices in zip(vectors.files, parts, strict=True):
            earlier = indices_by_file.get(file, indices)
            indices_by_file[file] = np.where(earlier < 0, indices, earlier)
    image_indices = np.concatenate(list(indices_by_file.values()))
    return VectorCorpus(corpus, embeddings, list(indices_by_file), image_indices)
