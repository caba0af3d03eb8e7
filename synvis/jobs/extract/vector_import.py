"""`extract --embeddings`: writes extract's tables from a user's own vectors."""

import dataclasses
import functools
from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from synvis.cleaning.duplicates import build_groups
from synvis.cleaning.vector_duplicates import assign_kept_vectors
from synvis.datasets.embeddings.matching import VectorCorpus, get_base_directory
from synvis.datasets.listing import ListedSource
from synvis.datasets.rows import assign_columns
from synvis.errors import SynvisError, require
from synvis.jobs.extract import publish
from synvis.jobs.extract.image_measurement import MeasuredImages
from synvis.jobs.extract.quality import count_issues
from synvis.jobs.extract.settings import ExtractSettings
from synvis.jobs.extract.vector_scan import VectorScan, iter_vector_batches, scan_vectors
from synvis.jobs.lifecycle import Output
from synvis.results.image_locations import ImageLocations, SourceLocation, describe_source
from synvis.results.tagged_images import find_indices
from synvis.store import storage, tables, vector_parquet
from synvis.store.content_digest import compute_files_digest
from synvis.store.imported_table import IMPORTED_TABLE, MIN_DIRECTION_WIDTH
from synvis.store.runs import compute_digest


class VectorImport:
    def __init__(self, vectors: VectorCorpus, output: Output, settings: ExtractSettings) -> None:
        self._vectors, self._output, self._settings = vectors, output, settings
        self._listing, self._images = vectors.corpus.listing, vectors.corpus.images
        self._image_by_row = find_indices(self._listing["key"], self._images["key"])
        self._first_rows = self._listing.take(
            find_indices(self._images["key"], self._listing["key"])
        )

    @functools.cached_property
    def _scan(self) -> VectorScan:
        return scan_vectors(self._vectors)

    def find_row_errors(self) -> pa.ChunkedArray:
        """Return the error of each row of the listing, or null if it has a valid vector."""
        return pa.chunked_array([self._scan.errors.take(self._image_by_row)])

    def describe_vectors(self) -> list[str]:
        """Return the summary lines for the vectors and the image files."""
        files, image_indices = self._vectors.vector_files, self._vectors.image_indices
        columns = files[0].columns
        origin = f" from {' to '.join(dict.fromkeys(columns[:1] + columns[-1:]))}" * bool(columns)
        lines = [
            f"Embeddings: {len(image_indices):,} vectors of width {self._scan.width:,}{origin}"
        ]
        if unmatched_count := np.count_nonzero(image_indices < 0):
            lines.append(f"  Left out: {unmatched_count:,} vectors that match no image")
        if self._settings.duplicates and self._scan.width < MIN_DIRECTION_WIDTH:
            lines.append(
                f"  Note: vectors of a width below {MIN_DIRECTION_WIDTH} can coincide by chance, "
                "so only image files are searched for duplicates"
            )
        return lines

    def count_missing_files(self) -> int:
        """Return the number of images with a valid vector whose file the listing did not find."""
        lacks_file = np.asarray(self._first_rows["error"].is_valid())
        return int(np.count_nonzero(lacks_file & (self._scan.vector_rows >= 0)))

    def compute_fingerprint(self) -> str:
        """Hash the vector files' contents, their assignment to images, and the listing."""
        assignment = pa.table({"image": self._vectors.image_indices})
        digests = [
            publish.compute_table_digest(table, table.column_names)
            for table in (self._listing.select(["key", "label"]), self._images, assignment)
        ]
        files = self._vectors.vector_files
        return compute_digest(
            digests,
            self._images.column_names,
            compute_files_digest([file.file for file in files], ""),
            [file.columns for file in files],
            self._settings.duplicates,
        )

    def _write_feature_table(self, completed_rows: pa.Table) -> None:
        """Write `completed_rows` with their vectors, in the order of their `vector_row`."""
        rows = completed_rows.select(["uri", "label", "vector_row"]).sort_by("vector_row")
        vector_rows, part_index = rows["vector_row"].to_numpy(), 0
        directory = self._output.get_staged_path(IMPORTED_TABLE)
        for first_row, batch in iter_vector_batches(self._vectors, "Writing"):
            start, stop = vector_rows.searchsorted([first_row, first_row + len(batch)])
            for part_start in range(start, stop, publish.ROWS_PER_FILE):
                span = slice(part_start, min(part_start + publish.ROWS_PER_FILE, stop))
                vector_parquet.write_file(
                    tables.get_part_location(directory, part_index),
                    rows[span].select(["uri", "label"]),
                    batch,
                    vector_rows[span] - first_row,
                )
                part_index += 1

    def _find_vector_duplicates(self, images: np.ndarray) -> pa.Table:
        """Return the duplicates table of the image indices `images`, from their vectors."""
        images = images[pc.sort_indices(self._images["uri"].take(images)).to_numpy()]
        _, first_indices, inverse = np.unique(
            self._scan.digests[images], return_index=True, return_inverse=True
        )
        # Number the distinct vectors in the order of their uris, so that the first one is kept.
        first_indices, distinct_indices = np.unique(first_indices[inverse], return_inverse=True)
        distinct_images = images[first_indices]
        kept_vectors = assign_kept_vectors(self._scan.sketches[distinct_images])
        columns = build_groups(distinct_indices, kept_vectors)._asdict()
        uris = self._images["uri"].take(images[columns.pop("image")])
        return pa.table({"uri": uris, **columns})

    def _write_duplicates(self, measured: MeasuredImages, fileless: np.ndarray) -> dict[str, int]:
        """Write the duplicates of `measured` and of the images `fileless`, and return the count."""
        parts = [measured.find_duplicates(self._settings.device)] if len(measured.rows) else []
        if len(fileless) and self._scan.width >= MIN_DIRECTION_WIDTH:
            table = self._find_vector_duplicates(fileless)
            first_group = parts[0]["kept"].combine_chunks().true_count if parts else 0
            parts.append(assign_columns(table, group=pc.add(table["group"], first_group)))
        if not parts:
            return {}
        table = pa.concat_tables(parts, promote_options="permissive")
        tables.write_table(self._output.get_staged_path("duplicates"), table)
        return {"copies": int(table["kept"].combine_chunks().false_count)}

    def _describe_source(self, listed: ListedSource, images_with_files: pa.Table) -> SourceLocation:
        source = listed.source
        uris = images_with_files["uri"].filter(pc.equal(images_with_files["source"], source.name))
        if len(uris):
            return describe_source(source.name, listed.get_effective_options(), uris)
        # The source's own table confirms a move, since it has no image file.
        directory = storage.join(get_base_directory(source), "")
        locations = [source.location, *(file.file.location for file in self._vectors.vector_files)]
        sample = [x for x in locations if x.startswith(directory) and storage.find_file(x)][:1]
        sizes = dict.fromkeys(location.removeprefix(directory) for location in sample)
        return SourceLocation(source.name, source.location, directory, directory, sizes)

    def _require_enough_rows(self, completed_rows: pa.Table, failed_rows: pa.Table) -> None:
        if not len(completed_rows):
            uri, _, error = failed_rows.slice(0, 1).to_pylist()[0].values()
            raise SynvisError(
                f"all {len(failed_rows):,} rows failed, the first with {error} ({uri})"
            )
        previous_count = self._output.read_manifest().run.get("counts", {}).get("written", 0)
        require(
            self._settings.overwrite or 2 * len(completed_rows) >= previous_count,
            f"only {len(completed_rows):,} rows have a valid vector, but {self._output.directory} "
            f"has {previous_count:,}, so nothing was changed. If intended, pass --overwrite",
        )

    def compute_results(self) -> dict[str, Any]:
        """Stage the tables, and return the fields of run.json."""
        output, scan = self._output, self._scan
        rows = self._listing.select(["key", "uri", "label"])
        rows = assign_columns(rows, vector_row=pa.array(scan.vector_rows[self._image_by_row]))
        rows = assign_columns(rows, error=self.find_row_errors())
        completed_rows = rows.filter(rows["error"].is_null())
        failed_rows = rows.filter(rows["error"].is_valid()).select(["uri", "label", "error"])
        self._require_enough_rows(completed_rows, failed_rows)
        is_valid = scan.vector_rows >= 0
        images = self._images.filter(is_valid)
        with output.time_stage("publish"):
            output.discard_staged()
            self._write_feature_table(completed_rows)
            tables.write_table(output.get_staged_path("errors"), failed_rows)
            publish.write_images(output.get_staged_path("images"), images.drop_columns("key"))
        issue_counts = {}
        with output.time_stage("quality"):
            is_listed = is_valid & np.asarray(self._first_rows["error"].is_null())
            measured = MeasuredImages(self._first_rows.filter(is_listed), output.work_directory)
            if len(measured.rows):
                quality = measured.build_quality_table(completed_rows)
                publish.write_images(output.get_staged_path("quality"), quality)
                issue_counts = count_issues(quality)
        has_file = find_indices(self._images["key"], measured.rows["key"]) >= 0
        fileless = np.flatnonzero(is_valid & ~has_file)
        counts = {
            "rows": len(rows),
            "written": len(completed_rows),
            "errors": len(failed_rows),
            "without_files": len(fileless),
            "unmatched_vectors": int(np.count_nonzero(self._vectors.image_indices < 0)),
        }
        if self._settings.duplicates:
            with output.time_stage("duplicates"):
                counts |= self._write_duplicates(measured, fileless)
        images_with_files, listed_sources = (
            self._images.filter(has_file),
            self._vectors.corpus.sources,
        )
        sources = [self._describe_source(listed, images_with_files) for listed in listed_sources]
        causes = Counter(error.partition(":")[0] for error in failed_rows["error"].to_pylist())
        return ImageLocations(output.read_manifest()).create_record(sources) | {
            "listing_digest": publish.compute_table_digest(self._images, ["key"]),
            "weights": {IMPORTED_TABLE: {"width": scan.width}},
            "embeddings": list(map(dataclasses.asdict, self._vectors.embeddings)),
            "counts": counts,
            "error_causes": dict(causes.most_common()),
            "issue_counts": issue_counts,
            "standardization": scan.standardization.to_record(),
        }
