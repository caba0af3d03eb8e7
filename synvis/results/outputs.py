"""Discovers job outputs in the given directories and checks that they are current."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from synvis.errors import StaleResultsError, SynvisError, require
from synvis.models.feature_sets import FEATURE_SETS
from synvis.results.image_locations import ImageLocations
from synvis.store import migrations, storage, tables
from synvis.store.imported_table import find_primary_table
from synvis.store.manifest import ArtifactManifest
from synvis.store.runs import RUN_PATH, require_finished

EVALUATION_DIRECTORY = "evaluation"
# Tables that identify the job when there is no run.json.
_IDENTIFYING_TABLES = {
    "compare": ("correlations",),
    "distance": ("representatives", "distances", "neighbors", "clusters"),
    "induce": ("synsets", "image_scores"),
    "extract": tuple(FEATURE_SETS),
}


class JobOutput:
    """One job's finished output. `run` is its run.json; empty if another tool wrote the tables."""

    def __init__(self, job: str, manifest: ArtifactManifest) -> None:
        self.job, self.manifest = job, manifest
        self.directory, self.run = manifest.directory, manifest.run

    @functools.cached_property
    def image_locations(self) -> ImageLocations:
        """The current image locations. Only `extract` outputs record them."""
        return ImageLocations(self.manifest if self.job == "extract" else None)

    def get_path(self, name: str) -> str:
        return storage.join(self.directory, name)

    def list_table_files(self, name: str) -> list[str]:
        return [file.location for file in tables.list_table_files(self.get_path(name))]

    @functools.cached_property
    def primary_table(self) -> str:
        """The name of an extraction's main feature table: the imported vectors, or resnet."""
        return find_primary_table(self.directory)

    def read_table(self, name: str, columns: Sequence[str] | None = None) -> pa.Table:
        """Read `columns` (default: all) of the table `name`, with relocated URIs."""
        require(self.list_table_files(name), f"{self.directory} has no {name} table")
        return self.image_locations.relocate_table(tables.read_table(self.get_path(name), columns))

    def read_column_names(self, name: str) -> list[str]:
        """Return the case-folded column names of the table `name`; empty if it is absent."""
        for location in self.list_table_files(name):
            with tables.open_parquet(location) as file:
                return [column.strip().casefold() for column in file.schema_arrow.names]
        return []

    def read_rows(self, name: str, columns: Sequence[str] | None = None) -> list[dict[str, Any]]:
        """Read `columns` of the small table `name` as dicts; empty if it is absent."""
        return self.read_table(name, columns).to_pylist() if self.list_table_files(name) else []

    @property
    def value_ranges(self) -> dict[str, list[float]] | None:
        """The scale that `extract` gave to images with over 8 bits per channel."""
        return self.run.get("value_ranges")

    def get_setting(self, name: str) -> Any:
        return self.run.get("settings", {}).get(name)

    def locate_setting(self, name: str) -> str | None:
        """Return the current location of the file that the setting `name` named."""
        return self.manifest.locate_input(path) if (path := self.get_setting(name)) else None

    def get_inputs(self) -> dict[str, dict[str, Any]]:
        """Return the `directory`, `table` and `generation` of each input, keyed by its job."""
        return migrations.get_inputs(self.run) if self.run else {}

    def is_computed_from(self, producer: JobOutput) -> bool:
        """Return False if this output read a different generation than `producer` has now."""
        if (record := self.get_inputs().get(producer.job)) is None:
            return True
        if "generation" not in record:
            return not (producer.run and migrations.is_legacy_input_stale(self.run, producer.run))
        generation = producer.manifest.compute_generation(record["table"])
        return generation in (None, record["generation"])

    def create_stale_error(self, producer: JobOutput) -> StaleResultsError:
        """Return the error for results that do not derive from the current ones of `producer`."""
        return self._create_stale_error(producer.directory)

    def require_decisions(self, fingerprint: str, location: str) -> None:
        """Raise StaleResultsError unless this output applied the decisions now at `location`."""
        if self.run.get("decisions_fingerprint", fingerprint) != fingerprint:
            raise self._create_stale_error(location)

    def _create_stale_error(self, input_location: str) -> StaleResultsError:
        return StaleResultsError(
            f"{self.directory} was not computed from the current contents of {input_location}. "
            f"To update it, run {self.job} again: repeat the `synvis {self.job}` or `synvis run` "
            "command that wrote it. If it is no longer needed, delete it"
        )


def locate_evaluation(induced: JobOutput) -> str:
    """Return the default output directory of `evaluate` for `induced`, the output of `induce`."""
    parent = storage.get_parent(induced.directory)
    if parent.endswith(":/"):  # the output of `induce` is a whole bucket
        parent = induced.directory
    return storage.join(parent, EVALUATION_DIRECTORY)


def _detect_output(directory: str) -> JobOutput | None:
    require_finished(directory)
    manifest = ArtifactManifest.read_job(directory)
    if manifest.run and manifest.run["job"] != "run":  # `run` only contains other outputs
        return JobOutput(manifest.run["job"], manifest)
    manifest.run = {}
    for job, names in _IDENTIFYING_TABLES.items():
        for name in names:
            files = storage.list_files(storage.join(directory, name), recursive=False)
            if any(tables.is_parquet_name(file.location) for file in files):
                return JobOutput(job, manifest)
    return None


class Outputs:
    """The job outputs that are the given directories or their direct subdirectories.

    Accessing an output raises StaleResultsError if one of its inputs has changed, and that input is
    in these directories or is about to be joined with it.
    """

    def __init__(self, *paths: str) -> None:
        self.directories = directories = list(map(storage.locate_input, paths))
        self._directories_text = ", ".join(directories)
        self._outputs_by_job: dict[str, dict[str, JobOutput]] = defaultdict(dict)
        self._unfinished_errors: list[SynvisError] = []
        self._output_by_directory: dict[str, JobOutput | None] = {}
        self._run_files: dict[str, storage.File | None] = {}
        self._verified_directories: set[str] = set()
        for directory in directories:
            require(
                storage.is_directory(directory), f"{directory} does not exist or is not a directory"
            )
            outputs = (
                [root_output]
                if (root_output := self._open_output(directory))
                else self._open_subdirectories(directory)
            )
            if not outputs:
                self.require_all_finished()
                raise SynvisError(f"{directory} contains no output of a synvis job")
            for output in outputs:
                self._outputs_by_job[output.job][output.directory] = output

    def _open_output(self, directory: str) -> JobOutput | None:
        if directory not in self._output_by_directory:
            run_file = storage.find_file(run_location := storage.join(directory, RUN_PATH))
            self._output_by_directory[directory] = (
                _detect_output(directory) if storage.is_directory(directory) else None
            )
            if self._output_by_directory[directory]:
                self._run_files[run_location] = run_file
        return self._output_by_directory[directory]

    def _open_subdirectories(self, directory: str) -> list[JobOutput]:
        outputs = []
        for child in storage.list_directories(directory):
            try:
                if not storage.get_basename(child).startswith((".", "_")):
                    outputs.append(self._open_output(child))
            except SynvisError as error:  # finished outputs remain usable
                self._unfinished_errors.append(error)
        return [output for output in outputs if output]

    def has_changed(self) -> bool:
        """Whether a job has published in any of the outputs since it was opened."""
        return any(
            storage.find_file(location) != file for location, file in self._run_files.items()
        )

    def require_unchanged(self) -> None:
        """Raise if an output was replaced. Call after reading, to detect inconsistent tables."""
        require(
            not self.has_changed(),
            f"a job replaced the results in {self._directories_text} while they were being read; "
            "run this command again",
        )

    def require_all_finished(self) -> None:
        if self._unfinished_errors:
            raise self._unfinished_errors[0]

    def list_outputs(self) -> list[JobOutput]:
        return [
            output
            for job in sorted(self._outputs_by_job)
            for output in self._outputs_by_job[job].values()
        ]

    def _find_producer(self, consumer: JobOutput, job: str) -> JobOutput | None:
        """Return the output of `job` that `consumer` read, preferring its relocated path."""
        if (record := consumer.get_inputs().get(job)) is None:
            return None
        directory = record["directory"]
        candidates = map(
            self._open_output, [*consumer.manifest.get_relocation_candidates(directory), directory]
        )
        return next((output for output in candidates if output and output.job == job), None)

    def require_current(self, output: JobOutput) -> None:
        """Raise StaleResultsError if an input of `output` in these directories has changed."""
        if output.directory in self._verified_directories:
            return
        for job, record in output.get_inputs().items():
            directory = output.manifest.locate_input(record["directory"])
            is_selected = any(storage.is_within(directory, root) for root in self.directories)
            if is_selected and (producer := self._find_producer(output, job)):
                if job != "train":  # a model stays valid when its training data changes
                    self.require_current(producer)
                if not output.is_computed_from(producer):
                    raise output.create_stale_error(producer)
        self._verified_directories.add(output.directory)

    def _find_unverified(self, job: str) -> JobOutput | None:
        outputs = self._outputs_by_job[job]
        require(
            len(outputs) < 2, f"{' and '.join(outputs)} are all outputs of `{job}`; specify one"
        )
        return next(iter(outputs.values()), None)

    def find_output(self, job: str) -> JobOutput | None:
        """Return the current output of `job`, or None if there is none."""
        if output := self._find_unverified(job):
            self.require_current(output)
        return output

    def get_output(self, job: str) -> JobOutput:
        """Return the current output of `job`; raise SynvisError if there is none."""
        if output := self.find_output(job):
            return output
        self.require_all_finished()
        raise SynvisError(f"{self._directories_text} contains no output of `{job}`; run it first")

    def _find_input_extraction(self, job: str) -> JobOutput | None:
        """The extraction that the output of `job` was computed from, if it still exists."""
        consumer = self.find_output(job)
        if consumer is None or "extract" not in consumer.get_inputs():
            return None
        candidates = [
            self._find_producer(consumer, "extract"),
            *self._outputs_by_job["extract"].values(),
        ]
        producers = [output for output in candidates if output]
        matching = next(filter(consumer.is_computed_from, producers), None)
        if producers and not matching:
            raise consumer.create_stale_error(producers[0])
        return matching

    def find_extraction(self) -> JobOutput | None:
        """Return the extraction that `distance` read, else the only one, else `induce`'s input."""
        extraction = self._find_input_extraction("distance")
        if extraction is None and len(self._outputs_by_job["extract"]) == 1:
            extraction = self.find_output("extract")
        return extraction or self._find_input_extraction("induce") or self.find_output("extract")

    def find_tag_extraction(self) -> JobOutput | None:
        """Return the extraction whose labels are the tags (separate with `run --tag-column`)."""
        induced = self.find_output("induce")
        return (
            self._find_input_extraction("induce")
            if induced and induced.run
            else self.find_extraction()
        )

    def find_tag_extraction_unverified(self) -> JobOutput | None:
        """The extraction that `induce` read, even if it has changed since."""
        induced = self._find_unverified("induce")
        return induced and self._find_producer(induced, "extract")

    def require_same_images(self, extraction: JobOutput) -> None:
        """Raise StaleResultsError if `induce` scored other images than those of `extraction`."""
        tag_extraction = self.find_tag_extraction()
        if tag_extraction and tag_extraction is not extraction:
            digests = {output.run.get("listing_digest") for output in (tag_extraction, extraction)}
            if len(digests - {None}) > 1:
                raise self.get_output("induce").create_stale_error(extraction)

    def read_evaluation(self) -> JobOutput | None:
        """Read the finished output of `evaluate` anew, even if it is stale; None if there is none.

        The default directory is read even if it was not given, unless another evaluation was.
        """
        directories = list(self._outputs_by_job["evaluate"])
        if induced := self._find_unverified("induce"):
            default_directory = locate_evaluation(induced)
            if not directories or default_directory in directories:
                directories = [default_directory]
        for directory in directories:
            with contextlib.suppress(SynvisError, OSError):  # not written by synvis, or unreadable
                if (manifest := ArtifactManifest.read_job(directory)).run.get("job") == "evaluate":
                    return JobOutput("evaluate", manifest)
        return None

    def get_primary_output(self) -> JobOutput:
        """Return the output that decisions refer to, even if it is stale."""
        return self._find_unverified("induce") or self.find_extraction() or self.list_outputs()[0]
