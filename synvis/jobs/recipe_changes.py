"""Describes how the recipe of an existing output differs from the requested one."""

import shlex
from collections.abc import Collection
from typing import Any

from synvis.datasets.source import expand_pattern
from synvis.models.feature_sets import FEATURE_SETS

Recipe = dict[str, Any]
SourceOptions = dict[str, Any]  # an input location and its reading options

# These options may be added to a source, since they only resolve an ambiguous input.
_ADDABLE_OPTIONS = {"label_depth", "label_separator", "literal_labels"}
# The recipe keys that hold a digest, and what each one identifies.
_DIGEST_SUBJECTS = {"inputs": "inputs", "fne_statistics": "statistics (--fne-statistics)"}


def format_option(name: str, value: Any) -> str:
    """Return the command-line option that gives the setting `name` its `value`."""
    flag = name.replace("_", "-")
    if isinstance(value, bool):
        return f"--{flag}" if value else f"--no-{flag}"
    values = value if isinstance(value, list | tuple) else [value]
    return shlex.join([f"--{flag}", *map(str, values)])


def _describe_option_change(name: str, old: Any, new: Any) -> str:
    """A value of None stands for the option's absence."""
    if old is None or (old is False and new):
        return f"without {format_option(name, new)}"
    if new is None or (new is False and old):
        return f"with {format_option(name, old)}, which is now absent"
    return f"with {format_option(name, old)} instead of {format_option(name, new)}"


def _describe_option_changes(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    return [
        _describe_option_change(name, old.get(name), new.get(name))
        for name in old | new
        if old.get(name) != new.get(name)
    ]


def _describe_network_change(name: str, old: Recipe | None, new: Recipe | None) -> str:
    if not (old and new):
        return f"{'with' if old else 'without'} {name} among --features"
    if old.get("model") != new.get("model"):
        old_model, new_model = (r.get("model", "a model directory") for r in (old, new))
        return f"with {old_model} for {name}/ instead of {new_model}"
    return f"with other weights or another model configuration for {name}/"


def _find_covering_sources(old: SourceOptions, sources: list[SourceOptions]) -> list[SourceOptions]:
    """Return those of `sources` that have the input of `old`, or a pattern that includes it."""
    if matches := [source for source in sources if source["input"] == old["input"]]:
        return matches
    locations = set(expand_pattern(old["input"]))
    return [source for source in sources if locations <= set(expand_pattern(source["input"]))]


def _describe_source_changes(old: SourceOptions, sources: list[SourceOptions]) -> list[str]:
    ignored = {"input": None} | dict.fromkeys(_ADDABLE_OPTIONS - old.keys())
    candidates = [
        _describe_option_changes(old | ignored, source | ignored)
        for source in _find_covering_sources(old, sources)
    ]
    if not candidates:
        return [f"from {old['input']}, which --input now lacks"]
    return [f"from {old['input']} {change}" for change in min(candidates, key=len)]


def describe_changes(old: Recipe, new: Recipe, keys: Collection[str]) -> list[str]:
    """Return a phrase that completes "was made" for each difference in `keys`.

    Additional sources are no difference, because they only add rows.
    """
    changes = []
    for key in keys:
        old_value, new_value = old.get(key), new.get(key)
        if old_value == new_value:
            continue
        if key == "sources":
            for source in old_value or ():
                changes += _describe_source_changes(source, new[key])
        elif key in FEATURE_SETS and "sources" in new:
            changes.append(_describe_network_change(key, old_value, new_value))
        elif key in _DIGEST_SUBJECTS:
            changes.append(f"from other {_DIGEST_SUBJECTS[key]}")
        elif key != "fne_thresholds":
            changes.append(_describe_option_change(key, old_value, new_value))
        elif old_value and new_value:  # otherwise fne was added to or removed from --features
            changes += _describe_option_changes(
                *({"fne_low": low, "fne_high": high} for low, high in (old_value, new_value))
            )
    return changes


def is_append_applicable(old: Recipe, new: Recipe) -> bool:
    """Whether --append would resolve a difference: `new` lacks one of the sources of `old`."""
    return any(
        not _find_covering_sources(source, new["sources"]) for source in old.get("sources", ())
    )
