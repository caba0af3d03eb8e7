"""Decoding in a child process, for images that may crash their decoder."""

import multiprocessing
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import numpy as np

from synvis.errors import ImageError
from synvis.images.decoding import decode_views
from synvis.images.value_ranges import ValueRanges
from synvis.kernels.view import View


def _decode_in_subprocess(
    data: bytes, views: Sequence[View], value_ranges: ValueRanges | None
) -> tuple[tuple[int, int], list[np.ndarray]]:
    outputs = [np.empty((*view.size, 3), np.uint8) for view in views]
    return decode_views(data, views, outputs, value_ranges), outputs


class IsolatedDecoder:
    """Runs `decode_views` in a subprocess, and raises ImageError if the subprocess crashes."""

    def __init__(self) -> None:
        self._executor: ProcessPoolExecutor | None = None

    def call[Result](self, function: Callable[..., Result], *arguments: object) -> Result:
        """Return `function(*arguments)`, which decodes one image, from the subprocess."""
        if self._executor is None:
            self._executor = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            return self._executor.submit(function, *arguments).result()
        except BrokenProcessPool:
            self.close()
            raise ImageError("crashed: the decoder process terminated on this image") from None

    def __call__(
        self,
        data: bytes,
        views: Sequence[View],
        outputs: Sequence[np.ndarray],
        value_ranges: ValueRanges | None = None,
    ) -> tuple[int, int]:
        size, results = self.call(_decode_in_subprocess, data, views, value_ranges)
        for output, result in zip(outputs, results, strict=True):
            output[:] = result
        return size

    def close(self) -> None:
        if self._executor is not None:
            self._executor.shutdown()
            self._executor = None
