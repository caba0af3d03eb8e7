"""Runs inference on the images missing from the journal, then writes the tables from it."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from synvis.datasets.listing import Corpus
from synvis.datasets.rows import LOCATOR_COLUMNS, assign_columns
from synvis.errors import SynvisError, require
from synvis.features.fne import Statistics
from synvis.images.quality import QUALITY_DTYPE
from synvis.images.signatures import SIGNATURE_DTYPE
from synvis.jobs.extract import bit_depth, publish, upgrade
from synvis.jobs.extract.content_matching import resolve_stored_keys
from synvis.jobs.extract.feature_tables import stage_feature_tables
from synvis.jobs.extract.journal import Journal
from synvis.jobs.extract.settings import ExtractSettings
from synvis.jobs.extract.workers import InferencePlan, measure_chunk
from synvis.jobs.lifecycle import Output
from synvis.models.networks import Network
from synvis.results.image_locations import ImageLocations, SourceLocation, describe_sources
from synvis.runtime import cluster
from synvis.store import storage, tables
from synvis.store.runs import compute_digest, read_run

_FILES_PER_TASK = 2048


def _get_inference_device(settings: ExtractSettings) -> str:
    return "cpu" if settings.engine in ("kernels", "openvino") else settings.device


def _infer_missing_images(
    listing: pa.Table, plan: InferencePlan, settings: ExtractSettings
) -> tuple[pa.Table, dict[str, Any]]:
    """Return `listing` with a `part` or an `error` in each row, and inference metadata."""
    located = plan.journal.locate_rows(listing)
    is_missing = pc.and_(located["part"].is_null(), located["error"].is_null())
    images = publish.select_unique_images(
        tables.filter_rows(listing.select(LOCATOR_COLUMNS), is_missing)
    )
    if not images.num_rows:
        return located, {"inferred": 0, "device": None, "decoder": None, "rates": {}}
    from synvis.jobs.extract.inference import run_inference

    failures, metadata = run_inference(images, plan, _get_inference_device(settings))
    failure_indices = pc.index_in(listing["key"], pa.array(failures, pa.string()))
    errors = pc.coalesce(
        listing["error"], pa.array(failures.values(), pa.string()).take(failure_indices)
    )
    column_index = listing.schema.get_field_index("error")
    located = plan.journal.locate_rows(listing.set_column(column_index, "error", errors))
    missing_count = pc.sum(pc.and_(located["part"].is_null(), located["error"].is_null())).as_py()
    require(
        not missing_count,
        f"{missing_count} results are missing from --output; can every node write to it?",
    )
    return located, {"inferred": images.num_rows - len(failures), **metadata}


def _measure_missing_images(images: pa.Table, plan: InferencePlan) -> None:
    """Decode once more each of `images` that lacks a signature or a quality record."""

    def find_missing(journal: Journal | None) -> np.ndarray:
        if journal is None:
            return np.zeros(len(images), bool)
        return np.asarray(pc.invert(pc.is_in(images["key"], journal.read_keys())))

    lacks_signature = find_missing(plan.signature_journal)
    lacks_quality = find_missing(plan.quality_journal)
    missing_rows = images.select(LOCATOR_COLUMNS).filter(lacks_signature | lacks_quality)
    if not missing_rows.num_rows:
        return
    if not lacks_signature.any():
        plan = dataclasses.replace(plan, signature_journal=None)
    chunks = [
        missing_rows.slice(start, _FILES_PER_TASK)
        for start in range(0, len(missing_rows), _FILES_PER_TASK)
    ]
    plan.journal.clear_attempts()
    list(cluster.run_tasks("Measuring images", measure_chunk, chunks, plan))


def _count_error_causes(failed_rows: pa.Table) -> dict[str, int]:
    return dict(
        Counter(e.partition(":")[0] for e in failed_rows["error"].to_pylist()).most_common()
    )


def _require_most_rows_kept(
    completed_rows: pa.Table, output: Output, locations: ImageLocations, exempt_count: int
) -> None:
    """Raise if over half of the previous rows are missing, as with a partly mounted disk."""
    if (previous_run := read_run(output.directory)) is None:
        return
    table = output.get_published_path(next(iter(previous_run["weights"])))
    if tables.list_table_files(table):
        previous_uris = tables.read_table(table, ["uri"])["uri"]
        current_uris = completed_rows["uri"].combine_chunks()
        missing_count = min(
            pc.index_in(uris, current_uris).null_count
            for uris in (previous_uris, locations.relocate_uris(previous_uris))
        )
        require(
            2 * (missing_count - exempt_count) <= len(previous_uris),
            f"{missing_count:,} of the {len(previous_uris):,} rows in {output.directory} are "
            "missing "
            "from the input or now fail, so nothing was changed. If intended, pass --overwrite",
        )


class Extraction:
    def __init__(
        self,
        corpus: Corpus,
        networks: Sequence[Network],
        statistics: Statistics | None,
        output: Output,
        settings: ExtractSettings,
    ) -> None:
        self._corpus, self._listing = corpus, corpus.listing
        self._statistics = statistics
        self._output, self._settings = output, settings
        self._weights = {network.table: network.get_identity() for network in networks}
        engine = [settings.engine] * (settings.engine != "auto")
        self._journal = Journal(
            output.work_directory, compute_digest(self._weights, settings.gpu_decode, *engine)
        )
        self._signature_journal = Journal(
            storage.join(output.work_directory, "sketches"), compute_digest(SIGNATURE_DTYPE.descr)
        )
        self._quality_journal = Journal(
            storage.join(output.work_directory, "quality"), compute_digest(QUALITY_DTYPE.descr)
        )
        self._digest_journal = Journal(  # earlier versions wrote it under --no-duplicates
            storage.join(output.work_directory, "digests"), compute_digest("sha256")
        )
        self._extent_journal = bit_depth.create_extent_journal(output.work_directory)
        self._plan = InferencePlan(
            networks,
            self._journal,
            settings.get_decoder(),
            self._signature_journal if settings.duplicates else None,
            self._quality_journal,
            calibration_file=storage.join(output.work_directory, "calibration.json"),
        )
        metadata_columns = corpus.images.column_names[2:]
        table_digests = (
            publish.compute_table_digest(self._listing, ["key", "label"]),
            publish.compute_table_digest(corpus.images, metadata_columns),
        )
        self._rows_digest = compute_digest(
            table_digests, metadata_columns, settings.keep_activations, settings.duplicates
        )
        self._is_upgrade = upgrade.is_upgrade_needed(output.directory)
        self.inferred_count = 0

    def compute_fingerprint(self, failed_uris: list[str]) -> str:
        """Hash the rows and `failed_uris`, so that an output with failures is always retried."""
        return compute_digest(self._rows_digest, failed_uris)

    def _require_completed_rows(self, failed_rows: pa.Table) -> None:
        if not self._completed_rows.num_rows:
            if not storage.exists(self._output.get_published_path("run.json")):
                tables.write_table(self._output.get_staged_path("errors"), failed_rows)
                self._output.publish_without_run("errors")
            uri, _, error = failed_rows.slice(0, 1).to_pylist()[0].values()
            raise SynvisError(
                f"all {failed_rows.num_rows:,} rows failed, the first with {error} ({uri})"
            )

    def _write_quality(self, images: pa.Table) -> dict[str, int]:
        """Write the quality table, and return the number of images with each issue."""
        from synvis.jobs.extract.quality import build_quality_table, count_issues

        table = build_quality_table(images, self._completed_rows, self._quality_journal)
        publish.write_images(self._output.get_staged_path("quality"), table)
        return count_issues(table)

    def _write_duplicates(self, images: pa.Table) -> int:
        """Write the duplicates table, and return the number of redundant images."""
        from synvis.jobs.extract.duplicates import find_duplicates

        self._signature_rows = self._signature_journal.locate_rows(
            images.drop_columns(["part", "slot"])
        )
        # A file that was deleted during this run has no signature.
        has_signature = self._signature_rows["part"].is_valid()
        require(pc.any(has_signature).as_py(), "no image can be read for duplicate detection")
        signature_rows = tables.filter_rows(self._signature_rows, has_signature)
        device = _get_inference_device(self._settings)
        table = find_duplicates(signature_rows, device, self._output.work_directory)
        tables.write_table(self._output.get_staged_path("duplicates"), table)
        return int(table["kept"].combine_chunks().false_count)

    def _compute_generation(
        self, completed_rows: pa.Table, sources: Sequence[SourceLocation]
    ) -> str:
        """Hash the data that downstream jobs read, independently of the project's location."""
        settings, uris, roots = self._settings, completed_rows["uri"], []
        for source in sources:
            uris = pc.replace_substring(uris, source.image_root, "", max_replacements=1)
            relative_root = storage.get_relative_path(source.image_root, self._output.directory)
            roots.append(relative_root or source.image_root)
        rows_digest = publish.compute_table_digest(
            assign_columns(completed_rows, uri=uris), ["key", "uri", "label"]
        )
        statistics = self._statistics and self._statistics.mean.tolist()
        options = settings.fne_low, settings.fne_high, statistics, settings.duplicates
        return compute_digest(
            self._output.spec.algorithm_version, self._journal.identity, options, roots, rows_digest
        )

    def _assign_journal_keys(self, locations: ImageLocations) -> pa.Table:
        """Return the listing with the journals' keys, and set the plan's `value_ranges`."""
        journals = {
            bit_depth.EXTENT_COLUMN: self._extent_journal,
            "sketch": self._signature_journal,
            "quality": self._quality_journal,
            "digest": self._digest_journal,
        }
        stored_keys = bit_depth.remove_scale_suffixes(self._journal.read_keys())
        keys = resolve_stored_keys(
            self._listing, stored_keys, journals, locations, self._output.work_directory
        )
        keys, value_ranges = bit_depth.assign_scaled_keys(
            assign_columns(self._listing, key=keys), self._extent_journal
        )
        self._plan = dataclasses.replace(self._plan, value_ranges=value_ranges)
        return assign_columns(self._listing, key=keys)

    def compute_results(self) -> dict[str, Any] | None:
        """Infer and stage the tables. Return run.json's fields, or None if already up to date."""
        output, settings = self._output, self._settings
        locations = ImageLocations(output.read_manifest())
        with output.time_stage("infer"):
            listing = self._assign_journal_keys(locations)
            located, inference_metadata = _infer_missing_images(listing, self._plan, settings)
        self.inferred_count = inference_metadata.pop("inferred")
        self._completed_rows = completed_rows = tables.filter_rows(
            located, located["part"].is_valid()
        )
        missing_rows = located.filter(located["part"].is_null())
        failed_rows = missing_rows.select(["uri", "label", "error"])
        self._require_completed_rows(failed_rows)
        fingerprint = self.compute_fingerprint(failed_rows["uri"].to_pylist())
        if output.find_completed_run(fingerprint):
            return None
        if not settings.overwrite:
            exempt_count = upgrade.count_masks(self._corpus) if self._is_upgrade else 0
            _require_most_rows_kept(completed_rows, output, locations, exempt_count)
        with output.time_stage("publish"):
            output.discard_staged()
            failed_keys = self._listing["key"].filter(located["part"].is_null()).combine_chunks()
            has_failed = pc.is_in(self._corpus.images["key"], failed_keys)
            images = tables.filter_rows(self._corpus.images, pc.invert(has_failed))
            source_options = [
                (listed.source.name, listed.get_effective_options())
                for listed in self._corpus.sources
            ]
            sources = describe_sources(source_options, images)
            generation = self._compute_generation(completed_rows, sources)
            fne_fractions = stage_feature_tables(
                completed_rows, generation, self._statistics, output, settings
            )
            tables.write_table(output.get_staged_path("errors"), failed_rows)
            publish.write_images(output.get_staged_path("images"), images.drop_columns("key"))
        counts = {
            "rows": located.num_rows,
            "written": completed_rows.num_rows,
            "errors": failed_rows.num_rows,
        }
        completed_images = publish.select_unique_images(completed_rows)
        with output.time_stage("measure"):
            _measure_missing_images(completed_images, self._plan)
        with output.time_stage("quality"):
            issue_counts = self._write_quality(completed_images)
        if settings.duplicates:
            with output.time_stage("duplicates"):
                counts["copies"] = self._write_duplicates(completed_images)
        return locations.create_record(sources) | {
            "fingerprint": fingerprint,
            "generation": generation,
            "listing_digest": publish.compute_table_digest(self._corpus.images, ["key"]),
            "weights": {network.table: network.to_record() for network in self._plan.networks},
            **inference_metadata,
            "counts": counts | {"inferred": self.inferred_count},
            "error_causes": _count_error_causes(failed_rows),
            "issue_counts": issue_counts,
            "fne_shares": fne_fractions,
            "value_ranges": self._plan.value_ranges,
        }

    def prune_journal(self) -> None:
        """Delete the journal parts that no current row refers to."""
        self._journal.prune_parts(self._completed_rows)
        if self._settings.duplicates:
            self._signature_journal.prune_parts(self._signature_rows)
        keys = self._completed_rows.select(["key"])
        for journal in (self._quality_journal, self._digest_journal):
            journal.prune_parts(journal.locate_rows(keys))
        keys = pa.table({"key": bit_depth.remove_scale_suffixes(keys["key"])})
        self._extent_journal.prune_parts(self._extent_journal.locate_rows(keys))
