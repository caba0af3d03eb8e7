"""Caches values across the CorrectedResults objects that share one StoredResults."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, Protocol

from synvis.results.stored import StoredResults
from synvis.review.corrected import CorrectedResults


def cache_per_stored[T](compute: Callable[[StoredResults], T]) -> Callable[[StoredResults], T]:
    """Call `compute` once per StoredResults. Its value must not reference its argument."""
    cache = weakref.WeakKeyDictionary[StoredResults, T]()

    @functools.wraps(compute)
    def get_value(stored: StoredResults) -> T:
        if stored not in cache:
            cache[stored] = compute(stored)
        return cache[stored]

    return get_value


class _Decorator(Protocol):
    def __call__[T](
        self, compute: Callable[[CorrectedResults], T]
    ) -> Callable[[CorrectedResults], T]: ...


def cache_per_synsets(*actions: str) -> _Decorator:
    """Reuse the last value while `synsets` and the decisions with `actions` are unchanged."""

    def decorate[T](compute: Callable[[CorrectedResults], T]) -> Callable[[CorrectedResults], T]:
        cache = weakref.WeakKeyDictionary[StoredResults, tuple[Any, Any, T]]()

        @functools.wraps(compute)
        def get_value(results: CorrectedResults) -> T:
            decisions = [results.decisions.filter_by_action(action) for action in actions]
            entry = cache.get(results.stored)
            if entry is None or entry[0] is not results.synsets or entry[1] != decisions:
                entry = results.synsets, list(map(list, decisions)), compute(results)
                cache[results.stored] = entry
            return entry[2]

        return get_value

    return decorate
