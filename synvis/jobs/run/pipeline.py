"""The `run` command: runs every job that applies to the input, in one process and Ray cluster."""

import contextlib
import dataclasses
import logging
import time
from typing import Any

from synvis.datasets.source import split_name
from synvis.errors import LockLostError, SynvisError, TooFewRowsError, TooManyFailuresError, require
from synvis.jobs import artifacts, registry
from synvis.jobs.extract.appending import inherit_settings
from synvis.jobs.extract.inputs import locate_model, locate_optional_input, require_separate_output
from synvis.jobs.extract.settings import ExtractSettings
from synvis.jobs.extract.vector_inputs import is_vector_import
from synvis.jobs.lifecycle import allow_input_changes, describe_run, require_job_directory
from synvis.jobs.run.settings import RunSettings
from synvis.lexical.names import WordNetLookupError, is_wordnet_noun
from synvis.models.feature_sets import CLIP, FNE, NETWORK_NAMES, RESNET
from synvis.models.names import SMALL_ENCODER
from synvis.results.outputs import EVALUATION_DIRECTORY
from synvis.sample import GOLD_FILENAME, SAMPLE_DIRECTORY, install_sample
from synvis.store import storage, tables
from synvis.store.imported_table import find_primary_table
from synvis.store.manifest import ArtifactManifest
from synvis.tag_files.synset_files import MIN_SYNSETS, count_multi_tag_synsets, read_synsets

logger = logging.getLogger(__name__)

_MIN_NOUN_COUNT = 3
_REPORT_FILE_NAME = "report.html"
_STEP_DIRECTORIES = {
    "features": artifacts.EXTRACT,
    "_tag_features": artifacts.EXTRACT,
    "distances": artifacts.DISTANCE,
    "comparison": artifacts.COMPARE,
    "model": artifacts.TRAIN,
    "synsets": artifacts.INDUCE,
    EVALUATION_DIRECTORY: artifacts.EVALUATE,
}


class _StepRunner:
    """Runs jobs and records their status. A failure skips only the steps that depend on it."""

    def __init__(self, settings: RunSettings) -> None:
        self.output_directory, self._overwrite = (
            storage.locate_output(settings.output),
            settings.overwrite,
        )
        self.completed_outputs: list[str] = []
        self.is_incomplete = False  # a step failed and has no current output
        self.step_records: list[dict[str, Any]] = []

    def _record_step(self, job: str, status: str, **metadata: Any) -> None:
        self.step_records.append({"job": job, "status": status, **metadata})

    def run_step(self, job: str, name: str, **settings: Any) -> str | None:
        """Run `job` with `settings` into the output `name`; return its path, or None if absent."""
        logger.info(f"[{job}]")
        output, start_time = storage.join(self.output_directory, name), time.monotonic()
        job_settings = registry.JOBS[job].settings(
            output=output, overwrite=self._overwrite, **settings
        )
        try:
            with contextlib.nullcontext() if job == "extract" else allow_input_changes():
                counts = (registry.run_job(job, job_settings) or {}).get("counts")
        except (WordNetLookupError, TooFewRowsError) as error:
            self.skip_step(job, str(error))
            return None
        except LockLostError:
            raise  # the output belongs to another job, so no further step may write there
        except SynvisError as error:
            # Ray wraps a worker's error in its traceback; the cause has the plain message.
            self._record_step(
                job, "failed", output=name, reason=str(getattr(error, "cause", error))
            )
            logger.info(f"Failed: {self.step_records[-1]['reason']}")
            if not isinstance(error, TooManyFailuresError):
                self.is_incomplete = True
                return None
        else:
            seconds = round(time.monotonic() - start_time, 1)
            self._record_step(job, "done", output=name, counts=counts, seconds=seconds)
        if not name.startswith("_"):
            self.completed_outputs.append(output)
        return output

    def skip_step(self, job: str, reason: str) -> None:
        """Record and log that `job` is skipped for `reason`."""
        self._record_step(job, "left out", reason=reason)
        logger.warning(f"Left out {job}: {reason}")

    def list_reasons(self, status: str) -> list[str]:
        """Return the job name and reason of each step that has `status`."""
        return [f"{s['job']}: {s['reason']}" for s in self.step_records if s["status"] == status]


def _read_labels(features: str) -> list[str]:
    column = tables.read_table(storage.join(features, find_primary_table(features)), ["label"])[
        "label"
    ]
    return list(filter(None, column.unique().to_pylist()))


def _run_distance_steps(steps: _StepRunner, features: str, settings: RunSettings) -> None:
    labels = _read_labels(features)
    if len(labels) < 2:
        steps.skip_step("distance", "it needs two labels, from directories or a manifest's column")
        return
    options = {name: getattr(settings, name) for name in ("min_images", "device")}
    options["embedding"] = settings.embedding or find_primary_table(features)
    skip_options = {"skip_unlabelled": True, "skip_large_pairs": True}
    distances = steps.run_step(
        "distance", "distances", features=features, **options, **skip_options
    )
    if sum(map(is_wordnet_noun, labels)) < _MIN_NOUN_COUNT:
        steps.skip_step("compare", "the labels are not WordNet ids")
    elif distances:
        steps.run_step("compare", "comparison", distances=distances, skip_large_pairs=True)


def _run_synset_steps(
    steps: _StepRunner, features: str, gold: list[list[str]], settings: RunSettings
) -> str | None:
    """Run `train` and `induce`. Return the output of `induce`, or None if it has none."""
    if not _read_labels(features):
        steps.skip_step("induce", "the images have no labels")
        return None
    induce_options: dict[str, Any] = {"encoder": settings.encoder}
    if not settings.gold:
        steps.skip_step("train", "no --gold was given")
    elif count_multi_tag_synsets(gold) < MIN_SYNSETS:
        steps.skip_step("train", f"it needs {MIN_SYNSETS} synsets, so --gold only scores")
        induce_options["gold"] = settings.gold
    else:
        encoder_options = {"encoders": (settings.encoder,)} if settings.encoder else {}
        train_options = {"synsets": settings.gold, "features": features, "device": settings.device}
        induce_options = {
            "model": steps.run_step("train", "model", **train_options, **encoder_options)
        }
        if not induce_options["model"]:
            return None
    induce_options |= {
        "existing": settings.existing,
        "device": settings.device.replace("gpu", "auto"),
    }
    return steps.run_step("induce", "synsets", features=features, **induce_options)


def _run_evaluation_step(steps: _StepRunner, synsets: str, settings: RunSettings) -> None:
    """Run `evaluate`. Without --overwrite, an existing evaluation keeps its own options."""
    options: dict[str, Any] = {}
    manifest = ArtifactManifest.read_job(storage.join(steps.output_directory, EVALUATION_DIRECTORY))
    if not settings.overwrite and (manifest.run or manifest.record).get("job") == "evaluate":
        recipe = manifest.get_recipe()
        options = {name: tuple(v) if isinstance(v, list) else v for name, v in recipe.items()}
        if trusted_file := options.get("trusted_labels"):
            options["trusted_labels"] = manifest.locate_input(trusted_file)
    steps.run_step("evaluate", EVALUATION_DIRECTORY, results=synsets, **options)


def _run_report_step(steps: _StepRunner, has_all_inputs: bool) -> None:
    """Run `report`. Unless `has_all_inputs`, it does not replace an existing report."""
    if has_all_inputs or not storage.exists(
        storage.join(steps.output_directory, _REPORT_FILE_NAME)
    ):
        steps.run_step("report", _REPORT_FILE_NAME, folders=tuple(steps.completed_outputs))
    else:
        steps.skip_step(
            "report", f"a step failed, so the previous {_REPORT_FILE_NAME} is unchanged"
        )


def _apply_sample_defaults(settings: RunSettings, output_directory: str) -> RunSettings:
    sample_directory = storage.join(output_directory, "features", SAMPLE_DIRECTORY)
    logger.info(f"No --input given: using the built-in sample, copied to {sample_directory}")
    return dataclasses.replace(
        settings,
        input=install_sample(sample_directory),
        gold=settings.gold or storage.join(sample_directory, GOLD_FILENAME),
        tag_column=settings.tag_column or "tag",
        encoder=settings.encoder or SMALL_ENCODER,
    )


def _resolve_feature_sets(settings: RunSettings, output_directory: str) -> RunSettings:
    """Default to an existing output's feature sets, since a change recomputes every image."""
    manifest = require_job_directory(storage.join(output_directory, "features"), "extract")
    if is_vector_import(settings, manifest):
        settings.reject_network_settings()
        return settings
    features = settings.features
    if features is None:
        previous_recipe = manifest.get_recipe().keys() & NETWORK_NAMES
        # The built-in sample omits clip, to avoid its download.
        defaults = (*ExtractSettings.features, *[CLIP.name] * bool(settings.input))
        selected_names = {*(previous_recipe or defaults), RESNET.name, settings.embedding}
        features = tuple(name for name in NETWORK_NAMES if name in selected_names)
    embedding = next(entry.name for entry in (FNE, CLIP, RESNET) if entry.name in features)
    return dataclasses.replace(
        settings, features=features, embedding=settings.embedding or embedding
    )


def _build_extract_settings(settings: RunSettings) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """Return the `extract` settings for the labels, and those for --tag-column or None."""
    names = (
        "backbone",
        "weights",
        "clip_model",
        "device",
        "max_failed",
        "embeddings",
        "vector_column",
    )
    common_settings = settings.get_input_settings() | {
        name: getattr(settings, name) for name in names
    }
    label_settings = common_settings | {
        "fne_weights": settings.fne_weights,
        "features": settings.features or ExtractSettings.features,
    }
    if not settings.tag_column:
        return label_settings, None
    features = tuple(name for name in settings.features or () if name != FNE.name)
    tag_settings = {
        "label_column": settings.tag_column,
        "label_depth": None,
        "features": features or ExtractSettings.features,
    }
    return label_settings | {
        "hashtags": False,
        "label_separator": None,
    }, common_settings | tag_settings


def _preview_extractions(steps: _StepRunner, settings: RunSettings) -> None:
    for name, job_settings in zip(
        ("features", "_tag_features"), _build_extract_settings(settings), strict=True
    ):
        if job_settings:
            output = storage.join(steps.output_directory, name)
            job_settings |= {"output": output, "overwrite": settings.overwrite}
            registry.run_job("extract", ExtractSettings(**job_settings))


def _run_steps(steps: _StepRunner, gold: list[list[str]], settings: RunSettings) -> None:
    label_settings, tag_settings = _build_extract_settings(settings)
    if not (features := steps.run_step("extract", "features", **label_settings)):
        return
    _run_distance_steps(steps, features, settings)
    if tag_settings:
        features = steps.run_step("extract", "_tag_features", **tag_settings)
    synsets = features and _run_synset_steps(steps, features, gold, settings)
    has_all_inputs = not steps.is_incomplete  # the report does not depend on `evaluate`
    try:
        if synsets:
            _run_evaluation_step(steps, synsets, settings)
    except Exception as error:
        if not isinstance(error, LockLostError):
            _run_report_step(steps, has_all_inputs)
        raise
    _run_report_step(steps, has_all_inputs)


def _locate_files(settings: RunSettings) -> RunSettings:
    """Make the paths in `settings` absolute, so that --append can inherit them in any directory."""
    return dataclasses.replace(
        settings,
        output=storage.locate_output(settings.output),
        gold=locate_optional_input(settings.gold),
        existing=locate_optional_input(settings.existing),
        weights=locate_optional_input(settings.weights),
        fne_weights=locate_optional_input(settings.fne_weights),
        clip_model=locate_model(settings.clip_model),
        encoder=settings.encoder and locate_model(settings.encoder),
    )


def run_job(settings: RunSettings) -> None:
    """Run every step that applies to `settings`, and raise SynvisError if any fails."""
    steps, start_time = _StepRunner(settings), time.monotonic()
    settings = inherit_settings(settings, require_job_directory(steps.output_directory, "run"))
    run_file = storage.join(steps.output_directory, "run.json")
    settings = _resolve_feature_sets(settings, steps.output_directory)
    if not (settings.list_source_arguments() or settings.dry_run or settings.append):
        settings = _apply_sample_defaults(settings, steps.output_directory)
    sources = [
        split_name(argument)[1] for argument in (*settings.list_inputs(), *settings.embeddings)
    ]
    require_separate_output(sources, steps.output_directory)
    for name, spec in _STEP_DIRECTORIES.items():
        artifacts.require_inputs_outside(sources, storage.join(steps.output_directory, name), spec)
    gold = read_synsets(settings.gold) if settings.gold else []  # validated before any step
    if settings.dry_run:
        _preview_extractions(steps, settings)
        return
    _run_steps(steps, gold, settings)
    seconds, failures = round(time.monotonic() - start_time, 1), steps.list_reasons("failed")
    if steps.completed_outputs:
        metadata = {"steps": steps.step_records, "succeeded": not failures, "seconds": seconds}
        storage.write_json(run_file, describe_run("run", _locate_files(settings), **metadata))
    require(not failures, "\n".join(failures))
    print(
        f"All done in {seconds} s. Open {storage.join(steps.output_directory, _REPORT_FILE_NAME)}"
    )
