"""Reads previous synset assignments, from `--existing` or from the output directory."""

from collections.abc import Set
from typing import NamedTuple

import pyarrow as pa

from synvis.errors import require
from synvis.jobs.lifecycle import Output
from synvis.results.outputs import JobOutput
from synvis.results.stored import add_missing_columns
from synvis.review.decided_synsets import (
    HISTORY_SCHEMA,
    apply_decisions,
    build_history,
    decide_synsets,
    get_resolver,
    read_model_table,
)
from synvis.review.decisions import Decisions, read_decisions
from synvis.store import records, storage, tables
from synvis.store.manifest import ArtifactManifest
from synvis.store.runs import read_run, require_finished
from synvis.synsets.stable_ids import SynsetAssignment, read_assignments
from synvis.tag_files.synset_files import parse_solr


def _number_synsets(synsets: list[list[str]], location: str) -> dict[str, SynsetAssignment]:
    """A Solr file has no ids or names, so use each synset's index and its first tag."""
    assignments: dict[str, SynsetAssignment] = {}
    for index, synset in enumerate(synsets):
        for tag in synset:
            require(tag not in assignments, f"{location}: {tag!r} is in two synsets")
            assignments[tag] = SynsetAssignment(index, synset[0])
    return assignments


def _read_assignments_file(location: str) -> dict[str, SynsetAssignment]:
    if not records.is_parquet(location) and (
        synsets := parse_solr(records.read_content(location), location)
    ):
        return _number_synsets(synsets, location)
    id_by_tag: dict[str, int] = {}
    name_by_id: dict[int, str] = {}
    for record in records.read_records(location, ["tag"]):
        columns = list(filter(None, record))
        tag, synset = (
            record[tables.require_column(columns, [n], location)] for n in ("tag", "synset")
        )
        name = record.get(tables.match_column(columns, ["name"]) or "")
        synset_id = str(synset).removesuffix(".0")
        require(tag is not None, f"{location}: a row of synset {synset} has no tag")
        require(
            synset_id.isdecimal(),
            f"{location}: synsets must be numbered, and {tag!r} has {synset!r}",
        )
        tag = str(tag)
        require(
            id_by_tag.setdefault(tag, int(synset_id)) == int(synset_id),
            f"{location}: {tag!r} is in two synsets",
        )
        name_by_id.setdefault(int(synset_id), str(name or tag))
    return {
        tag: SynsetAssignment(synset_id, name_by_id[synset_id])
        for tag, synset_id in id_by_tag.items()
    }


def _read_synset_tables(location: str) -> tuple[pa.Table, pa.Table]:
    """Return the synsets table at `location`, and the model's table that decisions apply to."""
    published = add_missing_columns(tables.read_table(location))
    if storage.get_basename(location) != "synsets":
        return published, published
    output = JobOutput("induce", ArtifactManifest.read_job(storage.get_parent(location)))
    return published, read_model_table(output, published)


def read_existing_synsets(location: str) -> dict[str, SynsetAssignment]:
    """Read `location`: a table, a Solr file, or an `induce` or `run` output with its decisions."""
    require(storage.exists(location), f"{location} does not exist")
    if storage.find_file(location):
        return _read_assignments_file(location)
    while storage.is_directory(nested := storage.join(location, "synsets")):
        require_finished(location)
        location = nested
    decisions = read_decisions(storage.get_parent(location))
    _, model = _read_synset_tables(location)
    has_valid_ids = all(
        synset_id is not None and synset_id >= 0 for synset_id in model["synset"].to_pylist()
    )
    require(has_valid_ids, f"{location}: synsets must be numbered")
    return read_assignments(apply_decisions(model, decisions))


class PreviousSynsets(NamedTuple):
    """The assignments of the last published run; empty if there is none."""

    published: dict[str, SynsetAssignment]
    model: dict[str, SynsetAssignment]  # without any decision
    history: pa.Table  # `tag` and HISTORY_SCHEMA's columns, with the current decisions applied
    next_id: int  # greater than every id that the output has used


def read_previous_synsets(output: Output, decisions: Decisions) -> PreviousSynsets:
    """Read the synsets in `output`, with and without `decisions`."""
    run, location = read_run(output.directory), output.get_published_path("synsets")
    if run is None or not tables.list_table_files(location):
        history = HISTORY_SCHEMA.insert(0, pa.field("tag", pa.string())).empty_table()
        return PreviousSynsets({}, {}, history, 0)
    published, model = _read_synset_tables(location)
    decided = decide_synsets(get_resolver(model), decisions)
    max_id = max(table["synset"].to_numpy().max() for table in (published, decided.table))
    return PreviousSynsets(
        read_assignments(published),
        read_assignments(model),
        build_history(decided, with_all_names=True).add_column(0, "tag", model["tag"]),
        max(run.get("next_synset", 0), int(max_id) + 1),
    )


def require_most_tags_kept(tags: Set[str], previous: PreviousSynsets, output: Output) -> None:
    """Raise if `tags` lack over half of the `previous` tags, as another dataset's would."""
    missing_count = len(previous.published.keys() - tags)
    require(
        2 * missing_count <= len(previous.published),
        f"{missing_count:,} of the {len(previous.published):,} tags in {output.directory} are "
        f"missing from {output.settings.tags}, so nothing was changed. Choose another --output, or "
        "if this is intended, pass --overwrite",
    )
