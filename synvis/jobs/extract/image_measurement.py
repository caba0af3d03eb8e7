"""Quality and pixel-verified duplicates of the image files that come with imported vectors."""

import pyarrow as pa
import pyarrow.compute as pc

from synvis.datasets.rows import LOCATOR_COLUMNS
from synvis.images.quality import QUALITY_DTYPE
from synvis.images.signatures import SIGNATURE_DTYPE
from synvis.jobs.extract.duplicates import find_duplicates
from synvis.jobs.extract.journal import Journal
from synvis.jobs.extract.quality import build_quality_table
from synvis.jobs.extract.workers import InferencePlan, measure_chunk
from synvis.runtime import cluster
from synvis.store import storage
from synvis.store.runs import compute_digest

_FILES_PER_TASK = 2048


class MeasuredImages:
    """The decodable ones of `images`. Those missing from the journals in `directory` are read."""

    def __init__(self, images: pa.Table, directory: str) -> None:
        signature_journal, self._quality_journal = (
            Journal(storage.join(directory, name), compute_digest(dtype.descr))
            for name, dtype in (("sketches", SIGNATURE_DTYPE), ("quality", QUALITY_DTYPE))
        )

        def find_measured() -> pa.ChunkedArray:
            journals = signature_journal, self._quality_journal
            return pc.and_(*(pc.is_in(images["key"], journal.read_keys()) for journal in journals))

        pending = images.select(LOCATOR_COLUMNS).filter(pc.invert(find_measured()))
        starts = range(0, len(pending), _FILES_PER_TASK)
        plan = InferencePlan((), signature_journal, "cpu", signature_journal, self._quality_journal)
        signature_journal.clear_attempts()
        chunks = [pending.slice(start, _FILES_PER_TASK) for start in starts]
        list(cluster.run_tasks("Measuring images", measure_chunk, chunks, plan))
        signature_journal.clear_attempts()
        self.rows = signature_journal.locate_rows(images.filter(find_measured()))

    def build_quality_table(self, labelled_rows: pa.Table) -> pa.Table:
        """Return the quality table. `labelled_rows` has a `key` for each image and `label`."""
        return build_quality_table(self.rows, labelled_rows, self._quality_journal)

    def find_duplicates(self, device: str) -> pa.Table:
        """Return the duplicates table, with a neighbor search on --device `device`."""
        return find_duplicates(self.rows, device)
