"""Handlers for the `synvis` logger. Importing the package installs none.

Without a handler, as in API queries, `logging.lastResort` writes warnings to standard error.
"""

import contextlib
import logging
import sys
from collections.abc import Callable, Iterator
from typing import TextIO

_PACKAGE_LOGGER = logging.getLogger("synvis")


class _CommandHandler(logging.StreamHandler):
    """Omits repeated warnings, and prefixes every level but INFO."""

    def __init__(self, stream: TextIO) -> None:
        super().__init__(stream)
        self._emitted_warnings: set[str] = set()

    def format(self, record: logging.LogRecord) -> str:
        prefix = "" if record.levelno == logging.INFO else f"{record.levelname.lower()}: "
        return prefix + super().format(record)

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno == logging.WARNING:
            if (message := record.getMessage()) in self._emitted_warnings:
                return
            self._emitted_warnings.add(message)
        super().emit(record)


class _ListHandler(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())


@contextlib.contextmanager
def _use_handler(handler: logging.Handler, level: int) -> Iterator[None]:
    """Send the package's records of at least `level` to `handler`, and not to the root logger."""
    previous_level, previous_propagate = _PACKAGE_LOGGER.level, _PACKAGE_LOGGER.propagate
    _PACKAGE_LOGGER.setLevel(level)
    _PACKAGE_LOGGER.propagate = False
    _PACKAGE_LOGGER.addHandler(handler)
    try:
        yield
    finally:
        _PACKAGE_LOGGER.removeHandler(handler)
        _PACKAGE_LOGGER.setLevel(previous_level)
        _PACKAGE_LOGGER.propagate = previous_propagate


def log_to_stream(stream: TextIO, level: int) -> contextlib.AbstractContextManager[None]:
    """Write records of at least `level` to `stream`, for the duration of one job."""
    return _use_handler(_CommandHandler(stream), level)


def log_to_stderr(level: int) -> contextlib.AbstractContextManager[None]:
    """Write records of at least `level` to standard error, for the duration of one command."""
    return log_to_stream(sys.stderr, level)


def capture_warnings[Result](function: Callable[[], Result]) -> tuple[Result, list[str]]:
    """Return the result of `function` and the warnings that it logged, for a task's driver."""
    handler = _ListHandler()
    with _use_handler(handler, logging.WARNING):
        return function(), handler.messages
