"""`synvis.run`: the `run` command as a function, with in-memory inputs."""

import contextlib
import dataclasses
import io
import tempfile
from typing import Any, Literal, overload

import numpy as np

from synvis.api.arguments import Location, convert_argument, convert_options
from synvis.api.frames import Frame, read_frame
from synvis.api.input_store import InputStore, open_input_store
from synvis.api.invocation import report_job
from synvis.api.results import Results
from synvis.errors import SynvisError, require
from synvis.jobs import registry
from synvis.jobs.run.settings import RunSettings
from synvis.store import storage
from synvis.store.runs import read_run


def _convert_locations(value: Any) -> tuple[str, ...]:
    try:
        locations = convert_argument("input", value, tuple[str, ...] | None)
    except SynvisError:
        raise SynvisError(
            "`input` must be a path, a list of paths, or one pandas, Polars, Arrow or Hugging Face "
            f"table, not this {type(value).__name__}"
        ) from None
    require(locations != (), "`input` is an empty list")
    return locations or ()


def _serialize_embeddings(embeddings: np.ndarray) -> bytes:
    require(
        embeddings.ndim == 2 and embeddings.dtype.kind in "fiu",
        f"`embeddings` must be numbers [rows, dim], not {embeddings.dtype} {embeddings.shape}",
    )
    buffer = io.BytesIO()
    np.save(buffer, embeddings, allow_pickle=False)
    return buffer.getvalue()


def _save_inputs(
    store: InputStore, frame: Frame | None, embeddings: bytes | None, settings: RunSettings
) -> RunSettings:
    """Return `settings` with the locations in `store` of `frame` and `embeddings`."""
    from synvis.api.frame_files import save_frame

    if embeddings is not None:
        location = store.write_input("embeddings.npy", embeddings, settings.append)
        settings = dataclasses.replace(
            settings, **convert_options(RunSettings, {"embeddings": location})
        )
    return save_frame(frame, store, settings) if frame else settings


def _run_on_saved_inputs(
    frame: Frame | None, embeddings: bytes | None, settings: RunSettings
) -> None:
    from synvis.jobs.lifecycle import require_job_directory

    output_directory = storage.locate_output(settings.output)
    features_directory = storage.join(output_directory, "features")
    require_job_directory(output_directory, "run")
    previous_run = read_run(features_directory) or {}
    if settings.append and not settings.keep_columns:  # `save_frame` may add to them
        previous_columns = previous_run.get("settings", {}).get("keep_columns", ())
        settings = dataclasses.replace(settings, keep_columns=tuple(previous_columns))
    with contextlib.ExitStack() as stack:
        if settings.dry_run:
            store = InputStore(stack.enter_context(tempfile.TemporaryDirectory()))
            if not settings.append:  # the temporary table would count as a different input
                settings = dataclasses.replace(settings, overwrite=True)
        else:
            store = stack.enter_context(open_input_store(output_directory))
        try:
            registry.run_job("run", _save_inputs(store, frame, embeddings, settings))
        except BaseException:
            if previous_run and read_run(features_directory) == previous_run:
                store.restore_inputs()
            raise
        if frame and not settings.append:
            # An option may name a stored file, such as the embeddings of a previous call.
            options = (v if isinstance(v, tuple) else [v] for v in vars(settings).values())
            store.retain_files(str(value) for values in options for value in values)
            store.delete_unused_files()


@overload
def run(
    input: Any = None, output: Location = ..., *, dry_run: Literal[True], **options: Any
) -> None: ...


@overload
def run(input: Any = None, output: Location = ..., **options: Any) -> Results: ...


def run(
    input: Any = None,
    output: Location = "synvis-output",
    *,
    quiet: bool = False,
    verbose: bool = False,
    **options: Any,
) -> Results | None:
    """Run every applicable job on `input`, as `synvis run` does, and return the results.

    Args:
        input: A path or URI, a list of them, a pandas or Polars DataFrame, an Arrow table, or a
            Hugging Face Dataset or DatasetDict. A table is saved in `_inputs/` of `output`, and its
            relative paths start at the working directory. Default: the built-in sample.
        output: The output directory. Completed steps are skipped.
        quiet: Log only warnings.
        verbose: Also log the settings and stage times.
        options: The options of `synvis run --help`, with underscores, as `label_column="caption"`.
            `embeddings` may be an array. `dry_run=True` prints an estimate and returns None.
    """
    embeddings = None
    if isinstance(options.get("embeddings"), np.ndarray):
        embeddings = _serialize_embeddings(options.pop("embeddings"))
    options = convert_options(RunSettings, options | {"output": output})
    frame = read_frame(input)
    settings = RunSettings(input=() if frame else _convert_locations(input), **options)
    with report_job(quiet, verbose):
        if frame or embeddings:
            _run_on_saved_inputs(frame, embeddings, settings)
        else:
            registry.run_job("run", settings)
        return None if settings.dry_run else Results(storage.locate_output(settings.output))
