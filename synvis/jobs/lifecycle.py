"""The life cycle of a job: validate, lock, skip if up to date, write to staging, publish."""

import contextlib
import contextvars
import dataclasses
import json
import logging
import platform
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from importlib import metadata
from typing import Any

import numpy as np

from synvis import __version__
from synvis.errors import LockLostError, SynvisError, require
from synvis.jobs import recipe_changes
from synvis.jobs.artifacts import ArtifactSpec, require_inputs_outside, require_outside_results
from synvis.runtime import cluster
from synvis.store import locks, migrations, storage, tables
from synvis.store.manifest import ArtifactManifest, is_hidden, list_file_sizes
from synvis.store.runs import FORMAT_VERSION, RUN_PATH, WORK_PATH, compute_digest, read_run

logger = logging.getLogger(__name__)

Run = dict[str, Any]  # run.json
_SCRATCH_MARKER = "fingerprint.json"
_inputs_may_change = contextvars.ContextVar("inputs_may_change", default=False)
_PACKAGES = (
    "ray",
    "torch",
    "timm",
    "openvino",
    "numba",
    "numpy",
    "pyarrow",
    "pillow",
    "nltk",
    "sentence-transformers",
)


def build_recipe(settings: Any, *ignored_names: str) -> dict[str, Any]:
    """Return the recipe: the `settings` that determine the results, without `ignored_names`."""
    excluded_names = {"output", "overwrite", *ignored_names}
    return {key: v for key, v in dataclasses.asdict(settings).items() if key not in excluded_names}


def get_package_versions() -> dict[str, str]:
    """Return the versions of Python, synvis and the installed `_PACKAGES`."""
    version_by_package = {"python": platform.python_version(), "synvis": __version__}
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            version_by_package[package] = metadata.version(package)
    return version_by_package


def describe_run(job: str, settings: Any, **run_metadata: Any) -> Run:
    """Build the run.json of `job` from its `settings` and `run_metadata`."""
    header = {
        "format_version": FORMAT_VERSION,
        "job": job,
        "settings": dataclasses.asdict(settings),
    }
    return dict(
        json.loads(json.dumps(header | run_metadata | {"versions": get_package_versions()}))
    )


def require_job_directory(directory: str, job: str) -> ArtifactManifest:
    """Return the manifest of `directory`. Raises SynvisError unless `job` may write there."""
    require(
        not storage.find_file(directory), f"--output must be a directory, but {directory} is a file"
    )
    manifest = ArtifactManifest.read_job(directory)
    owner = (manifest.run or manifest.record).get("job", job)
    require(owner == job, f"{directory} is the output of `{owner}`; choose another --output")
    if not manifest.run and storage.exists(storage.join(directory, RUN_PATH)):
        manifest.require_no_foreign_files([RUN_PATH])
    return manifest


@contextlib.contextmanager
def allow_input_changes() -> Iterator[None]:
    """Let jobs replace results that differ only in their inputs, without --overwrite."""
    token = _inputs_may_change.set(True)
    try:
        yield
    finally:
        _inputs_may_change.reset(token)


class Output:
    """A job's output directory. Published results change only after new ones are complete.

    `work_directory` persists across runs. `scratch_directory` is deleted after publication.
    """

    def __init__(self, spec: ArtifactSpec, settings: Any) -> None:
        self.directory = storage.locate_output(settings.output)
        self.work_directory = self.get_published_path(WORK_PATH)
        self.scratch_directory = storage.join(self.work_directory, "scratch")
        self.settings = settings  # as run.json will record them
        self.spec = spec
        # Rewrites the previous recipe if this run only appends to its results.
        self.adapt_previous_recipe: Callable[[dict[str, Any]], dict[str, Any]] = dict
        self._staging_directory = storage.join(self.scratch_directory, "staged")
        self._start_time = time.monotonic()
        self._recipe: dict[str, Any] = {}
        self._seconds_by_stage: dict[str, float] = {}
        require_outside_results(self.directory)
        values = (getattr(settings, name) for name in spec.input_settings)
        inputs = (x for value in values for x in (value if isinstance(value, tuple) else [value]))
        locations = map(storage.locate_input, filter(None, inputs))
        require_inputs_outside(filter(storage.exists, locations), self.directory, spec)

    def __getstate__(self) -> dict[str, Any]:
        """Ray tasks receive the output without the lock, which only the driver holds."""
        return {name: value for name, value in vars(self).items() if name != "_require_lock_held"}

    def get_staged_path(self, *names: str) -> str:
        """Return the location at which to write the result `names`, before publication."""
        return storage.join(self._staging_directory, *names)

    def get_published_path(self, *names: str) -> str:
        """Return the location of the result `names` after publication."""
        return storage.join(self.directory, *names)

    def read_manifest(self) -> ArtifactManifest:
        """Read the output's manifest. Raises SynvisError if the output is another job's."""
        return require_job_directory(self.directory, self.spec.job)

    def produce_results(
        self,
        recipe: dict[str, Any],
        fingerprint: str,
        compute_results: Callable[[], dict[str, Any] | None],
        shared_inputs: Sequence[str | None] | None = (),
        cleanup: Callable[[], object] = lambda: None,
    ) -> Run:
        """Bring the output directory up to date, and return its run.json.

        `recipe` holds the settings that determine the results; replacing those of a different
        recipe requires --overwrite. `fingerprint` identifies the inputs. `compute_results` writes
        under `get_staged_path`, and returns metadata for run.json, or None to keep the published
        results. The output and `shared_inputs` must be accessible on every node, unless
        `shared_inputs` is None. `cleanup` is called after publication.
        """
        self.validate_recipe(recipe)  # fail before the lock creates files
        with locks.hold_exclusive_lock(self.work_directory) as self._require_lock_held:
            self._publish_staged()  # complete results that a killed run left staged
            self._require_replaceable()
            if previous_run := self.find_completed_run(fingerprint):
                return previous_run
            with self._claim_directory():
                if shared_inputs is not None:
                    self._require_shared_storage(shared_inputs)
                self._prepare_scratch(fingerprint)
                if (run_metadata := compute_results()) is not None:
                    self._write_staged_run({"fingerprint": fingerprint} | run_metadata)
                    self._publish_staged()
                    cleanup()
            self._delete_scratch()
            return read_run(self.directory) or {}

    def validate_recipe(self, recipe: dict[str, Any]) -> None:
        """Set the job's `recipe`, and raise unless its results may replace the published ones."""
        recipe = json.loads(json.dumps(recipe))
        self._recipe = migrations.omit_implicit_settings(self.spec.job, recipe)
        self._require_replaceable()

    def _require_replaceable(self) -> None:
        manifest = self.read_manifest()
        files = list_file_sizes(self.directory, self.spec.entries)
        owned_files = manifest.select_owned(files)
        used_entries = {path.partition("/")[0] for path in manifest.get_recorded_paths()}
        # Foreign files are allowed, unless readers could mistake them for results.
        manifest.require_no_foreign_files(
            [
                path
                for path in files.keys() - owned_files.keys()
                if not is_hidden(path)
                and (
                    tables.is_parquet_name(path)
                    or path in self.spec.entries
                    or path.partition("/")[0] not in used_entries
                )
            ]
        )
        if self.settings.overwrite or not (manifest.run or manifest.record):
            return
        old_recipe, new_recipe = manifest.relocate_recipe(self._recipe), self._recipe
        old_recipe = self.adapt_previous_recipe(
            migrations.migrate_recipe(self.spec.job, manifest.run, old_recipe, new_recipe)
        )
        keys = [key for key in old_recipe | new_recipe if not self._is_allowed_change(key)]
        changes = recipe_changes.describe_changes(old_recipe, new_recipe, keys)
        if changes and (owned_files or self._has_resumable_work()):
            advice = "Choose another --output, or pass --overwrite to replace it"
            if recipe_changes.is_append_applicable(old_recipe, new_recipe):
                advice = (
                    "To add --input to it, pass --append. "
                    "To replace it, pass --overwrite; or choose another --output"
                )
            raise SynvisError(
                f"{self.directory} has other settings: it was made {'; '.join(changes)}. {advice}"
            )

    def _is_allowed_change(self, key: str) -> bool:
        """An input may be added or replaced. Of the inputs, only the gold file may be removed."""
        is_input = key == "inputs" or (key in self.spec.input_settings and "encoder" not in key)
        return (
            _inputs_may_change.get() and is_input and bool(key == "gold" or self._recipe.get(key))
        )

    @contextlib.contextmanager
    def _claim_directory(self) -> Iterator[None]:
        """Write the claim record, and delete it if the run fails with nothing to resume."""
        manifest = self.read_manifest()
        storage.remove_partial_files(self.directory)
        manifest.write_record(
            job=self.spec.job,
            recipe=self._recipe,
            output=self.directory,
            files=manifest.list_owned_files(),
        )
        try:
            yield
        except Exception:
            with contextlib.suppress(OSError, LockLostError):
                self._require_lock_held()
                manifest = self.read_manifest()
                if not (manifest.run or manifest.list_owned_files() or self._has_resumable_work()):
                    manifest.delete_record()
            raise

    def _has_resumable_work(self) -> bool:
        metadata_suffixes = ("/claim.json", "/lock", f"/{_SCRATCH_MARKER}", ".lease")
        return not all(
            f.location.endswith(metadata_suffixes) for f in storage.list_files(self.work_directory)
        )

    def _require_shared_storage(self, inputs: Sequence[str | None]) -> None:
        if storage.is_remote(self.directory):
            cluster.require_shared_paths(*inputs)
            return
        # Another node may have a directory with the same path, but not this unique file.
        probe = self.get_published_path(f".{uuid.uuid4().hex}.partial")
        storage.write_bytes(probe, b"")
        try:
            cluster.require_shared_paths(probe, *inputs)
        finally:
            storage.remove(probe)

    def _prepare_scratch(self, fingerprint: str) -> None:
        """Keep the scratch directory only if it has the same recipe, `fingerprint` and version."""
        marker = storage.join(self.scratch_directory, _SCRATCH_MARKER)
        current_digest = compute_digest(
            self._recipe, fingerprint, self.spec.algorithm_version, __version__
        )
        if storage.read_json(marker) != current_digest:
            self._delete_scratch()
            storage.write_json(marker, current_digest)

    def _delete_scratch(self) -> None:
        """Delete the scratch directory. Its marker proves ownership, so it is deleted last."""
        self._require_lock_held()
        if not storage.exists(marker := storage.join(self.scratch_directory, _SCRATCH_MARKER)):
            files = list_file_sizes(
                self.directory, [self.scratch_directory.removeprefix(f"{self.directory}/")]
            )
            self.read_manifest().require_no_foreign_files(files)
            return
        for name in set(storage.list_entries(self.scratch_directory)) - {_SCRATCH_MARKER}:
            storage.remove(storage.join(self.scratch_directory, name))
        storage.remove(marker)
        storage.remove_empty_directory(self.scratch_directory)

    def discard_staged(self) -> None:
        """Delete the staged files, for results that depend on more than the fingerprint."""
        self._require_lock_held()
        storage.remove(self._staging_directory)

    def find_completed_run(self, fingerprint: str) -> Run | None:
        """Return run.json if the directory has complete, current results for `fingerprint`."""
        manifest = self.read_manifest()
        is_complete = manifest.is_complete(fingerprint, self.spec.algorithm_version)
        is_current = is_complete and manifest.relocate_recipe(self._recipe) == self._recipe
        return manifest.run if is_current else None

    def _write_staged_run(self, run_metadata: dict[str, Any]) -> None:
        version = self.spec.algorithm_version
        parameters = {k: v for k, v in self._recipe.items() if k not in self.spec.input_settings}
        run_metadata = {
            "generation": compute_digest(version, parameters, run_metadata["fingerprint"])
        } | run_metadata
        storage.remove_partial_files(self._staging_directory)
        files = list_file_sizes(self._staging_directory, self.spec.entries)
        record = {"algorithm_version": version, "seconds": self._seconds_by_stage, "files": files}
        settings = dataclasses.replace(self.settings, output=self.directory)
        run = describe_run(self.spec.job, settings, recipe=self._recipe, **run_metadata, **record)
        storage.write_json(self.get_staged_path(RUN_PATH), run)

    def _publish_staged(self) -> None:
        """Publish the staged results, if their run.json shows that they are complete."""
        if (run := read_run(self._staging_directory)) is None:
            return
        self._require_lock_held()
        self.read_manifest().publish(self._staging_directory, run["files"])
        for file in storage.list_files(
            self.get_staged_path(WORK_PATH)
        ):  # caches of the new results
            storage.move(
                file.location,
                storage.join(self.work_directory, storage.get_basename(file.location)),
            )
        storage.move(self.get_staged_path(RUN_PATH), self.get_published_path(RUN_PATH))

    def publish_without_run(self, entry: str) -> None:
        """Publish only the staged `entry`, in an output that has no finished results."""
        self._require_lock_held()
        self.read_manifest().publish(
            self._staging_directory, list_file_sizes(self._staging_directory, [entry])
        )

    @contextlib.contextmanager
    def time_stage(self, name: str) -> Iterator[None]:
        """Add the duration of the `with` block to the time recorded for the stage `name`."""
        start_time = time.monotonic()
        yield
        self._seconds_by_stage[name] = round(
            self._seconds_by_stage.get(name, 0) + time.monotonic() - start_time, 3
        )
        logger.debug(f"Stage {name} took {time.monotonic() - start_time:.2f} s")

    def get_or_compute(self, name: str, compute: Callable[[], Any]) -> Any:
        """Return the JSON value of `compute`, checkpointed as `name` for a resumed run."""
        location = storage.join(self.scratch_directory, f"{compute_digest(name)}.json")
        if (value := storage.read_json(location)) is None:
            text = json.dumps(compute(), default=np.generic.item)
            storage.write_bytes(location, text.encode())
            value = json.loads(text)
        return value

    def get_or_compute_array(self, name: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
        """Return the array from `compute`, checkpointed as `name` for a resumed run."""
        location = storage.join(self.scratch_directory, f"{compute_digest(name)}.npz")
        if cached_arrays := storage.read_arrays(location):
            return cached_arrays["value"]
        storage.write_arrays(location, value=(value := compute()))
        return value

    def print_summary(self, run: Run, template: str) -> None:
        """Print the summary of `run`. `template` is a format string over its counts."""
        print(
            f"Done in {time.monotonic() - self._start_time:.1f} s: "
            f"{template.format(**run['counts'])}"
        )
        names = sorted({name.partition("/")[0] for name in run["files"]})
        print(f"In {self.directory}: {', '.join(names)}")
