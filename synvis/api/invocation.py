"""Runs a job in the caller's process, with the command's messages and without its exit codes."""

import contextlib
import logging
import sys
import warnings
from collections.abc import Iterator

from synvis.errors import SynvisError, require
from synvis.runtime.logs import log_to_stream


@contextlib.contextmanager
def report_job(quiet: bool = False, verbose: bool = False) -> Iterator[None]:
    """Log as the command does, and raise every error that it reports as SynvisError."""
    require(not (quiet and verbose), "`quiet` and `verbose` are mutually exclusive")
    level = logging.WARNING if quiet else logging.DEBUG if verbose else logging.INFO
    # Jupyter shows standard error as a failure, and out of order with standard output.
    stream = sys.stdout if type(sys.stdout).__module__.startswith("ipykernel") else sys.stderr
    # The model libraries import tqdm.auto, which warns in a kernel that lacks ipywidgets.
    warnings.filterwarnings("ignore", "IProgress not found")
    try:
        with log_to_stream(stream, level):
            yield
    except (SynvisError, OSError) as error:
        # Ray wraps a worker's error in its traceback; the cause has the plain message.
        if isinstance(error, OSError) or hasattr(error, "cause"):
            raise SynvisError(str(getattr(error, "cause", error))) from error
        raise
