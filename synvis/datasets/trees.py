"""Lists a file tree: a directory, an archive, or a directory of archives and Parquet files."""

import dataclasses
import itertools
import re
from collections.abc import Iterable
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from synvis.datasets import rows
from synvis.datasets.containers import archives
from synvis.datasets.formats.directory_labels import DirectoryLabels
from synvis.datasets.formats.imagenet import SOLUTION_FILE
from synvis.datasets.paths import directory_levels, masks, splits
from synvis.datasets.reader import FileSet, SingleFile, SourceContext, Stage
from synvis.datasets.rows import Row
from synvis.datasets.source import ListingDiagnostics
from synvis.datasets.unread_annotations import check_unread_sidecars
from synvis.runtime import cluster
from synvis.store import storage, tables

_CONTAINER_BYTES_PER_TASK = 1 << 30
_CONTAINERS_PER_TASK = 2000
_SPECIAL_FILE_PATTERN = rf"({archives.SUFFIX_PATTERN}|\.parquet|\.pq|{re.escape(SOLUTION_FILE)})$"
# img2dataset's 00000/000000001.jpg
_SHARD_FILE_PATTERN = re.compile(r"(?:^|/)(\d{5,})/\1\d+\.\w+$")


def _get_directories(paths: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return each path's directory, with img2dataset's shard directories renamed to "images"."""
    parents = rows.get_parent_paths(paths)
    candidates = paths.filter(rows.match_regex(parents, r"(^|/)\d{5,}$"))
    if not any(map(_SHARD_FILE_PATTERN.search, candidates.slice(0, 100).to_pylist())):
        return parents
    return pc.replace_substring_regex(parents, r"(^|/)\d{5,}$", r"\1images")


def _read_directory(files: FileSet) -> pa.Table:
    """Record each file's directory, exclude masks, and run Stage.DIRECTORY."""
    column = "inner" if files.archive_type else "folder"
    table = rows.assign_columns(files.table, **{column: _get_directories(files.table["path"])})
    table = masks.exclude_masks(table, files.archive_type == "tar", files.context.diagnostics)
    files, source = dataclasses.replace(files, table=table), files.context.source
    result = files.read_rows(Stage.DIRECTORY)
    has_labels = result["field"].null_count < len(result) or result["label"].null_count < len(
        result
    )
    if len(result) < len(table) and not (has_labels or source.format or source.label_depth):
        sidecars = table.filter(pc.invert(pc.is_in(table["key"], result["key"].combine_chunks())))
        # A table may label the images later, and so may the name of one archive among several.
        may_have_labels = (
            directory_levels.has_class_names(DirectoryLabels(files, column).names)
            or rows.match_regex(result["path"], r"\.(csv|tsv|jsonl?|parquet|xlsx)$").any()
            or (files.archive_type and files.root != source.location)
        )
        check_unread_sidecars(dataclasses.replace(files, table=sidecars), bool(may_have_labels))
    return result


def _list_archive(file: Row, context: SourceContext) -> pa.Table:
    archive_type: Literal["tar", "zip"] = "zip" if archives.is_zip(file.uri) else "tar"
    context.diagnostics.layouts.add(archive_type)
    members = archives.list_members(file, context.job.cache_directory, context.job.dry_run)
    if archive_type == "tar":  # ImageNet's file names start with a WordNet id
        labels = pc.coalesce(rows.extract_wordnet_ids(members["path"]), members["label"])
        members = rows.assign_columns(members, label=labels)
    members = _read_directory(FileSet(members, file.uri, context, archive_type))
    members = members.drop_columns("content")
    if file.uri == context.source.location:
        return members
    paths = pc.binary_join_element_wise(str(file.path), members["path"], "#")
    return rows.assign_columns(members, path=paths)


def _list_container(file: Row, context: SourceContext) -> pa.Table:
    """List the images in an archive or Parquet `file`. Parquet without images is a plain file."""
    try:
        if archives.is_archive(file.uri):
            table = _list_archive(file, context)
        else:
            table = SingleFile(file.uri, file, context).read_rows()
    except OSError as error:
        table = rows.to_table([file._replace(error=rows.format_read_error(file.uri, error))])
    except tables.CorruptParquetError as error:
        if file.uri == context.source.location:
            raise
        table = rows.to_table([file._replace(error=f"corrupt: {error.__cause__}")])
    directory, _, name = str(file.path).rpartition("/")
    split = table["split"].fill_null(pa.scalar(splits.find_split(name), pa.string()))
    return rows.assign_columns(table, folder=directory, split=split)


def _list_shard(files: list[Row], context: SourceContext) -> tuple[pa.Table, ListingDiagnostics]:
    context = context._replace(diagnostics=ListingDiagnostics())
    return rows.concat_tables(
        [_list_container(file, context) for file in files]
    ), context.diagnostics


def _list_containers(files: list[Row], context: SourceContext) -> pa.Table:
    totals = itertools.accumulate(file.size for file in files)
    shards: dict[tuple[int, int], list[Row]] = {}
    for index, (file, total) in enumerate(zip(files, totals, strict=True)):
        shard_key = total // _CONTAINER_BYTES_PER_TASK, index // _CONTAINERS_PER_TASK
        shards.setdefault(shard_key, []).append(file)
    if context.job.dry_run:
        results = storage.map_in_threads(lambda shard: _list_shard(shard, context), shards.values())
    else:
        results = list(cluster.run_tasks("Listing", _list_shard, list(shards.values()), context))
    for _, diagnostics in results:
        context.diagnostics.merge_from(diagnostics)
    return rows.concat_tables([table for table, _ in results])


def _drop_shard_metadata(files: pa.Table) -> pa.Table:
    """Drop img2dataset's 00000.parquet and 00000_stats.json next to each shard."""
    suffix = r"(_stats\.json|\.json|\.parquet|\.pq|\.txt)$"
    is_metadata = rows.match_regex(files["path"], rf"(^|[/_-])\d+{suffix}")
    is_metadata &= np.asarray(pc.and_(files["container"].is_null(), files["error"].is_null()))
    if not is_metadata.any():
        return files
    containers = [uri for uri in files["container"].unique().to_pylist() if uri]
    shards = {
        re.sub(rf"(?i)({archives.SUFFIX_PATTERN}|\.parquet|\.pq)$", "", container)
        for container in containers
    }
    shards |= set(rows.get_parent_paths(files["uri"]).unique().to_pylist())
    uris = files["uri"].filter(is_metadata).to_pylist()
    is_metadata[is_metadata] = [re.sub(suffix, "", uri) in shards for uri in uris]
    return files.filter(~is_metadata)


def list_tree(root: str, files: Iterable[storage.File], context: SourceContext) -> pa.Table:
    """Return the rows for the images among `files`, which are below `root`."""
    containers: list[Row] = []

    def tabulate_plain_files(batch: list[storage.File]) -> pa.Table:
        table = rows.tabulate_files(batch, len(root.rstrip("/")) + 1)
        is_special = rows.match_regex(table["uri"], _SPECIAL_FILE_PATTERN)
        if context.source.solution:
            is_special |= np.asarray(pc.equal(table["uri"], context.source.solution))
        is_special &= np.asarray(table["error"].is_null())
        for index in np.flatnonzero(is_special):
            row = rows.create_file_row(batch[index], table["path"][index].as_py())
            if archives.is_archive(row.uri) or tables.is_parquet_name(row.uri):
                containers.append(row)
            elif row.uri != context.source.solution and not row.uri.endswith(f"/{SOLUTION_FILE}"):
                is_special[index] = False
        return table.filter(~is_special) if is_special.any() else table

    plain_files = rows.concat_tables(list(map(tabulate_plain_files, rows.iterate_batches(files))))
    plain_files = _read_directory(FileSet(plain_files, root, context))
    if rows.compute_image_mask(plain_files).any():
        context.diagnostics.layouts.add("folder")
    container_rows = _list_containers(sorted(containers), context)
    # Files that a Parquet row references by path are already listed.
    referenced_keys = container_rows["key"].filter(container_rows["container"].is_null())
    plain_files = tables.filter_rows(
        plain_files, pc.invert(pc.is_in(plain_files["key"], referenced_keys.combine_chunks()))
    )
    table = _drop_shard_metadata(rows.concat_tables([plain_files, container_rows]))
    del plain_files, container_rows
    for stage in (Stage.EXPORT, Stage.DATASET, Stage.HEADERS):
        pa.default_memory_pool().release_unused()
        table = FileSet(table, root, context, containers=containers).read_rows(stage)
    return table
