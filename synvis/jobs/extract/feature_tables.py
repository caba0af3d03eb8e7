"""Stages the feature tables, and reuses the previous run's work for shards that are unchanged."""

import dataclasses
import functools
import operator
from typing import Any

import numpy as np
import pyarrow as pa

from synvis.features.fne import Moments, Statistics
from synvis.jobs.extract import publish
from synvis.jobs.extract.journal import CACHE_VERSION, Journal, read_outputs
from synvis.jobs.extract.settings import ExtractSettings
from synvis.jobs.lifecycle import Output
from synvis.models.feature_sets import FNE
from synvis.runtime import cluster
from synvis.store import storage, tables
from synvis.store.runs import WORK_PATH, compute_digest
from synvis.store.statistics_table import write_statistics

_INDEX_PATH = f"{WORK_PATH}/feature_files.json"


def _compute_statistics(rows: pa.Table, work_directory: str) -> Statistics:
    """Return the FNE statistics of the images in `rows`. Each shard's moments are cached."""
    journal = Journal(storage.join(work_directory, "moments"), CACHE_VERSION)
    shards = publish.split_into_shards(publish.select_unique_images(rows))
    keys = pa.table({"key": list(map(publish.compute_shard_digest, shards))})
    missing = np.flatnonzero(journal.locate_rows(keys)["part"].is_null())
    results = cluster.run_tasks(
        "Statistics", publish.compute_shard_moments, [shards[index] for index in missing]
    )
    for index, moments in zip(missing, results, strict=True):
        values = np.concatenate([moments.mean, moments.squared_deviations])
        journal.append([keys["key"][index].as_py()], {"moments": values[None]})
    located = journal.locate_rows(keys)
    journal.prune_parts(located)
    batches = read_outputs(located, "moments", 1, np.float64)
    shard_moments = (
        Moments(len(shard), *values.reshape(2, -1))
        for shard, (_, values) in zip(shards, batches, strict=True)
    )
    return functools.reduce(operator.add, shard_moments).compute_statistics()


def _compute_spec_digest(spec: publish.TableSpec) -> str:
    parameters = {
        name: [value.mean.tolist(), value.std.tolist()] if isinstance(value, Statistics) else value
        for name, value in spec.parameters.items()
    }
    return compute_digest(CACHE_VERSION, storage.get_basename(spec.directory), parameters)


def _find_reusable_files(output: Output) -> dict[str, dict[str, Any]]:
    """Return the `path` and FNE `counts` of each intact published file, by its content's digest."""
    manifest = output.read_manifest()
    index = storage.read_json(output.get_published_path(_INDEX_PATH))
    # Another version of synvis may have published since, without replacing the index.
    if not index or index["generation"] != manifest.run.get("generation"):
        return {}
    owned_files = manifest.list_owned_files()
    return {key: file for key, file in index["files"].items() if file["path"] in owned_files}


def _stage_table(
    spec: publish.TableSpec,
    shard_by_digest: dict[str, pa.Table],
    reusable_files: dict[str, dict[str, Any]],
    output: Output,
) -> dict[str, dict[str, Any]]:
    """Link or write a file for each shard, and return the files' entries for the index."""
    spec_digest, name = _compute_spec_digest(spec), storage.get_basename(spec.directory)
    files, links, missing_shards = {}, [], {}
    for index, (shard_digest, shard) in enumerate(shard_by_digest.items()):
        key = compute_digest(spec_digest, shard_digest)
        location = tables.get_part_location(spec.directory, index)
        files[key] = {"path": f"{name}/{storage.get_basename(location)}"}
        if previous := reusable_files.get(key):
            files[key]["counts"] = previous["counts"]
            links.append((output.get_published_path(previous["path"]), location))
        else:
            missing_shards[key] = index, shard
    storage.map_in_threads(lambda link: storage.link_or_copy(*link), links)
    results = cluster.run_tasks(
        f"Writing {name}", publish.write_shard, list(missing_shards.values()), [spec]
    )
    for key, counts in zip(missing_shards, results, strict=True):
        files[key]["counts"] = counts.tolist()
    return files


def stage_feature_tables(
    rows: pa.Table,
    generation: str,
    statistics: Statistics | None,
    output: Output,
    settings: ExtractSettings,
) -> list[float] | None:
    """Stage the feature tables of `rows`, and return the fractions of -1, 0 and +1 in the FNE.

    `generation` is that of the new run.json. `statistics` defaults to those of `rows`.
    """
    parameters = {}
    if FNE.name in settings.features:
        statistics = statistics or _compute_statistics(rows, output.work_directory)
        write_statistics(output.get_staged_path(), statistics)
        thresholds = {"low": settings.fne_low, "high": settings.fne_high}
        parameters[FNE.name] = {"statistics": statistics, **thresholds}
    specs = [
        publish.TableSpec(output.get_staged_path(entry.name), entry, parameters.get(entry.name, {}))
        for entry in settings.get_feature_sets()
    ]
    if settings.keep_activations:
        unprocessed = dataclasses.replace(FNE, postprocessor=None)
        specs.append(publish.TableSpec(output.get_staged_path("activations"), unprocessed, {}))
    shards = publish.split_into_shards(rows)
    shard_by_digest = {publish.compute_shard_digest(shard): shard for shard in shards}
    reusable_files = {} if settings.overwrite else _find_reusable_files(output)
    files: dict[str, dict[str, Any]] = {}
    for spec in specs:
        files |= _stage_table(spec, shard_by_digest, reusable_files, output)
    index = {"generation": generation, "files": files}
    storage.write_json(output.get_staged_path(_INDEX_PATH), index)
    counts = np.sum([file["counts"] for file in files.values()], axis=0)
    return (counts / counts.sum()).round(4).tolist() if counts.any() else None
