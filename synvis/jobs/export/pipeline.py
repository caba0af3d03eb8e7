"""The `export` command: writes results in the formats that other tools read."""

from typing import get_args

import pyarrow as pa

from synvis.errors import SynvisError, require
from synvis.jobs.artifacts import require_outside_results
from synvis.jobs.export import files, targets
from synvis.jobs.export.settings import (
    DIRECTORY_KINDS,
    TRAINING_SET_KINDS,
    ExportKind,
    ExportSettings,
)
from synvis.jobs.export.taxonomy import build_taxonomy_table
from synvis.results.outputs import Outputs
from synvis.results.stored import StoredResults
from synvis.review.corrected import CorrectedResults
from synvis.review.decisions import find_decisions_file
from synvis.review.training_set import TrainingSet, build_training_set
from synvis.store import storage


def _build_training_rows(results: CorrectedResults, settings: ExportSettings) -> TrainingSet:
    rows = build_training_set(results, settings)
    print(rows.summary)
    return rows


def _require_no_input_images(target: str, uris: pa.Array) -> None:
    """Refuse to replace a previous export at `target` that contains the input images, `uris`."""
    if storage.list_entries(target):
        prefix = storage.join(storage.resolve_links(target), "")
        locations = map(storage.resolve_links, uris.drop_null().to_pylist())
        require(
            not any(location.startswith(prefix) for location in locations),
            f"{target} contains the input images. Choose another --output",
        )


def _require_image_files(stored: StoredResults, uris: pa.ChunkedArray, kind: str) -> None:
    fileless_uris = uris.filter(stored.mask_fileless_images(uris)).unique()
    if len(fileless_uris):
        other_kinds = (name for name in get_args(ExportKind) if name not in DIRECTORY_KINDS)
        raise SynvisError(
            f"export {kind} copies image files, but {len(fileless_uris):,} images have only a "
            f"vector, such as {fileless_uris[0].as_py()!r}. These formats need no files: "
            f"{', '.join(other_kinds)}. If the files exist, run again with --image-folder"
        )


def _export_directory(results: CorrectedResults, target: str, settings: ExportSettings) -> None:
    from synvis.jobs.export.training_layouts import LAYOUT_WRITERS, TrainingSetWriter

    kept_rows = (rows := _build_training_rows(results, settings)).kept
    require(len(kept_rows), "no row is left to export")
    _require_image_files(results.stored, kept_rows["uri"], settings.kind)
    _require_no_input_images(target, results.images.uris)
    with targets.stage_export(target, settings.overwrite) as write_file:
        LAYOUT_WRITERS[settings.kind](TrainingSetWriter(rows, results.stored, write_file))
        results.stored.outputs.require_unchanged()
    print(
        f"Wrote {len(kept_rows):,} rows, of {len(kept_rows['uri'].unique()):,} images, to {target}"
    )


def _get_exported_synsets(results: CorrectedResults) -> pa.Table:
    induce_output = results.stored.outputs.get_output("induce")
    require(
        induce_output.list_table_files("synsets"), f"{induce_output.directory} has no synsets table"
    )
    return results.exported_synsets


def _render_solr(results: CorrectedResults, with_hierarchy: bool) -> tuple[bytes, str]:
    lines = files.format_solr_lines(synsets := _get_exported_synsets(results))
    if not with_hierarchy:
        return files.serialize_solr(lines), f"{len(lines):,} synsets"
    rules = files.format_solr_hierarchy_rules(synsets, results.list_exported_ancestors())
    description = f"{len(lines):,} synsets and {len(rules):,} one-way rules"
    return files.serialize_solr(lines, rules), description


def _render_file(results: CorrectedResults, settings: ExportSettings) -> tuple[bytes, str]:
    """Return the bytes of a single-file export, and a description of its contents."""
    match settings.kind:
        case "figure":
            from synvis.jobs.export.figure import render_figure

            return render_figure(
                results.stored.outputs, settings.plot, settings.output.lower()[-3:]
            ), "a figure"
        case "solr":
            return _render_solr(results, settings.hierarchy)
        case "taxonomy":
            table = build_taxonomy_table(
                _get_exported_synsets(results), results.list_exported_ancestors()
            )
        case "atlas":
            table = files.build_atlas_table(results)
        case "csv":
            table = _get_exported_synsets(results)
        case "manifest":
            table = _build_training_rows(results, settings).kept
        case _:
            table = _build_training_rows(results, settings).dropped
    is_csv = settings.kind == "csv" or settings.output.lower().endswith(".csv")
    return files.serialize_csv(table) if is_csv else files.serialize_parquet(
        table
    ), f"{len(table):,} rows"


def run_job(settings: ExportSettings) -> None:
    """Write the export that `settings` describes."""
    target, outputs = storage.locate_output(settings.output), Outputs(settings.results)
    require_outside_results(target)
    require(
        storage.resolve_links(target) != storage.resolve_links(find_decisions_file(outputs)),
        f"{target} is kept for your decisions",
    )
    if settings.kind in DIRECTORY_KINDS:
        targets.require_replaceable(target, settings.overwrite)
    else:
        targets.require_file_target(target, settings.overwrite)
    results = CorrectedResults(
        StoredResults(outputs, use_tag_extraction=settings.kind in TRAINING_SET_KINDS)
    )
    if results.decisions:
        print(results.format_summary())
    if settings.kind in DIRECTORY_KINDS:
        _export_directory(results, target, settings)
    else:
        content, description = _render_file(results, settings)
        outputs.require_unchanged()
        targets.write_export_file(storage.resolve_links(target), content)
        print(f"Wrote {description} to {target}")
