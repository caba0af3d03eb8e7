"""The `report` job: collects each section's data, and adds thumbnails up to the size limit."""

import logging
import time

from synvis import __version__
from synvis.errors import require
from synvis.jobs.artifacts import require_outside_results
from synvis.jobs.report.settings import ReportSettings
from synvis.report import page
from synvis.results.outputs import Outputs
from synvis.results.stored import StoredResults
from synvis.review.corrected import CorrectedResults
from synvis.store import storage
from synvis.store.runs import compute_digest

logger = logging.getLogger(__name__)

MAX_REPORT_BYTES = 48_000_000


def _write_report(results: CorrectedResults, report_path: str, fingerprint: str) -> None:
    from synvis.report.catalog import Catalog
    from synvis.report.sections import build_sections
    from synvis.report.snapshot import build_snapshot

    start, data = time.monotonic(), build_sections(results)
    if results.decisions:
        print(results.format_summary())
    byte_budget = MAX_REPORT_BYTES - len(page.render_document(data, fingerprint))
    snapshot_data, unreadable_count = build_snapshot(Catalog(results), byte_budget)
    if unreadable_count:
        logger.warning(f"{unreadable_count:,} images can no longer be read, and have no thumbnail")
    # Omitting the fingerprint makes the next run retry the unreadable images.
    content = page.render_document(
        data | {"answers": snapshot_data}, "" if unreadable_count else fingerprint
    )
    results.stored.outputs.require_unchanged()
    storage.write_bytes(storage.resolve_links(report_path), content)
    print(f"Done in {time.monotonic() - start:.1f} s: {report_path} ({len(content) / 1e6:.1f} MB)")


def run_job(settings: ReportSettings) -> None:
    report_path, outputs = storage.locate_output(settings.output), Outputs(*settings.folders)
    outputs.require_all_finished()
    require(
        not storage.is_directory(report_path),
        f"{report_path} is a directory; --output must be a file",
    )
    results = CorrectedResults(StoredResults(outputs))
    job_outputs = filter(
        None, (*outputs.list_outputs(), outputs.find_extraction(), outputs.read_evaluation())
    )
    inputs = [output.run or storage.list_files(output.directory) for output in job_outputs]
    fingerprint = compute_digest(__version__, inputs, results.raw_decisions.fingerprint)
    require_outside_results(report_path)
    if (existing := storage.find_file(report_path)) and existing.size:
        with storage.open_file(report_path) as file:
            header = file.read(200).decode(errors="replace")
        require(
            header.startswith(page.REPORT_PREFIX),
            f"{report_path} is not a report, so synvis does not replace it. "
            "Choose another --output",
        )
        if header.startswith(page.REPORT_PREFIX + fingerprint) and not settings.overwrite:
            print(f"{report_path} is up to date")
            return
    _write_report(results, report_path, fingerprint)
