"""Converts Python arguments to the types of a job's settings."""

import dataclasses
import difflib
import numbers
import os
import reprlib
import typing
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import numpy as np

from synvis.errors import SynvisError, require

Location = str | os.PathLike[str]
_TYPE_DESCRIPTIONS = {
    str: "a string",
    int: "an integer",
    float: "a number",
    bool: "True or False",
    type(None): "None",
}


def _is_single_item(value: Any) -> bool:
    return isinstance(value, str | bytes | os.PathLike) or not isinstance(value, Iterable)


def convert_to_list(items: Iterable, item_name: str) -> list:
    require(not _is_single_item(items), f"expected a list of {item_name}, not a single item")
    return list(items)


def _describe_type(annotation: Any) -> str:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Literal:
        return f"one of {', '.join(map(repr, arguments))}"
    if origin is tuple:
        return f"a list (each item {_describe_type(arguments[0])})"
    if origin is typing.Union:
        return " or ".join(map(_describe_type, arguments))
    return _TYPE_DESCRIPTIONS[annotation]


def _convert_value(value: Any, annotation: Any) -> Any:
    """Return `value` as the type `annotation`. Raises TypeError if it has another type."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Union:
        for member in arguments:
            try:
                return _convert_value(value, member)
            except TypeError:
                continue
    elif origin is tuple and not isinstance(value, Mapping):
        items = [value] if _is_single_item(value) else value
        return tuple(_convert_value(item, arguments[0]) for item in items)
    elif isinstance(value, bool | np.bool_):
        if annotation is bool:
            return bool(value)
    elif isinstance(value, str | os.PathLike):
        if annotation is str or (origin is Literal and value in arguments):
            return os.fsdecode(value)
    elif annotation is int and isinstance(value, numbers.Integral):
        return int(value)
    elif annotation is float and isinstance(value, numbers.Real):
        return float(value)
    elif annotation is type(None) and value is None:
        return None
    raise TypeError


def convert_argument(name: str, value: Any, annotation: Any) -> Any:
    """Return `value` as the type `annotation`, or raise SynvisError that names the argument."""
    try:
        return _convert_value(value, annotation)
    except TypeError:
        message = f"`{name}` must be {_describe_type(annotation)}, not {reprlib.repr(value)}"
        raise SynvisError(message) from None


def convert_options(settings_type: type, options: dict[str, Any]) -> dict[str, Any]:
    """Validate `options` as fields of the dataclass `settings_type`, and convert their values."""
    annotations = typing.get_type_hints(settings_type)
    field_names = [field.name for field in dataclasses.fields(settings_type)]
    aliases, converted = getattr(settings_type, "ALIASES", {}), {}
    for option, value in options.items():
        if (name := aliases.get(option, option)) not in field_names:
            [closest_name] = difflib.get_close_matches(option, field_names, 1, cutoff=0)
            raise SynvisError(f"unknown option `{option}`; the closest is `{closest_name}`")
        require(name not in converted, f"`{name}` is given twice, once by an alias")
        converted[name] = convert_argument(option, value, annotations[name])
    return converted
