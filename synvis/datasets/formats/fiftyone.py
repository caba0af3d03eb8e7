"""FiftyOne's exports: labels.json for classification or detection, and samples.json."""

import functools
import io
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from synvis.datasets.paths import splits
from synvis.datasets.reader import DatasetReader, RawFile, Stage
from synvis.datasets.source import OptionRequiredError
from synvis.errors import SynvisError
from synvis.store import json_arrays, records
from synvis.store.records import Record

_LIST_FIELDS = ("classifications", "detections", "polylines", "keypoints")
_OBJECT_START = re.compile(rb"(\xef\xbb\xbf)?\s*\{")
_SAMPLES_START = re.compile(rb'[^{]*\{\s*"samples"\s*:\s*\[\s*\{')
_ARRAY_END = re.compile(rb"\}\s*\]\s*\}\s*$")
_TOP_LEVEL_KEY = re.compile(rb'"(labels"\s*:\s*\{|samples"\s*:\s*\[)')

type _SampleLoader = Callable[[], Iterable[Any]]


def _extract_labels(value: Any) -> list[Any]:
    """Return the class names or indices in a label, a label object, or a list of either."""
    if isinstance(value, dict):
        value = next((value[name] for name in _LIST_FIELDS if name in value), value.get("label"))
    if isinstance(value, list):
        return [label for item in value for label in _extract_labels(item)]
    return [] if value is None else [value]


def _is_label_field(value: Any) -> bool:
    return (
        isinstance(value, dict)
        and "_cls" in value
        and not value.keys().isdisjoint(("label", *_LIST_FIELDS))
    )


def _stream_samples(file: RawFile) -> Iterator[Record]:
    return json_arrays.iterate_items(io.BytesIO(file.content).read, file.location, "}")


def _find_label_fields(samples: Iterable[Record], preferred_field: str) -> set[str]:
    """Return the label fields of `samples`, up to the first sample that has `preferred_field`."""
    fields: set[str] = set()
    for sample in samples:
        fields.update(name for name, value in sample.items() if _is_label_field(value))
        if preferred_field in fields:
            break
    return fields


def _read_samples(file: RawFile, load_samples: _SampleLoader) -> Iterator[Record]:
    source = file.context.source
    requested = source.label_column or ""
    fields = _find_label_fields(load_samples(), requested.partition(".")[0] or "ground_truth")
    selected_field = "ground_truth" if "ground_truth" in fields else min(fields, default="")
    if len(fields) > 1 and selected_field != "ground_truth" and not requested:
        raise OptionRequiredError(
            f"{file.location} has labels in {' and '.join(sorted(fields))}; "
            "choose with --label-column"
        )
    for sample in load_samples():
        fields.update(name for name in source.keep_columns if _is_label_field(sample.get(name)))
        for name in fields:
            sample[name] = _extract_labels(sample.get(name))
        sample["split"] = next(filter(splits.parse_split, sample.get("tags") or ()), None)
        if selected_field:
            sample["label"] = sample[selected_field]
            if requested.endswith(".label"):
                sample[requested] = sample.get(requested.partition(".")[0])
        yield sample


def _get_class_name(label: Any, names: dict[int, Any]) -> Any:
    """Return the name of the index `label`, which may be 0, 0.0 or "0", or else `label` itself."""
    if isinstance(label, str) and label.isdecimal() and label not in names.values():
        label = int(label) if names else label
    is_index = isinstance(label, int) or (isinstance(label, float) and label.is_integer())
    return names[label] if names and is_index else label


def _read_labels(document: Record) -> Iterator[Record]:
    names = dict(enumerate(document.get("classes") or ()))
    for stem, value in document["labels"].items():
        labels = [_get_class_name(label, names) for label in _extract_labels(value)]
        yield {"uri": stem, "label": labels}


class FiftyOneReader(DatasetReader[RawFile, Iterator[Record]]):
    name = "FiftyOne"
    stage = Stage.CONTENT
    overrides_directories = True

    def detect_format(self, files: RawFile) -> bool:
        content, head = files.content, files.content[:4096]
        if not (_OBJECT_START.match(head) and _TOP_LEVEL_KEY.search(content)):
            return False
        self._load_samples: _SampleLoader | None = None
        if _SAMPLES_START.match(head) and _ARRAY_END.search(content[-100:]):
            self._load_samples = functools.partial(_stream_samples, files)
            return "filepath" in next(iter(self._load_samples()))
        try:
            self._document = document = records.parse_json(content, files.location)
        except SynvisError:  # the manifest parser reads JSON Lines, and reports invalid JSON
            return False
        if isinstance(samples := document.get("samples"), list):
            self._load_samples = samples.__iter__
            return any(isinstance(sample, dict) and "filepath" in sample for sample in samples[:1])
        return isinstance(document.get("labels"), dict) and (
            len(document) == 1 or isinstance(document.get("classes", ""), list | None)
        )

    def read_rows(self, files: RawFile) -> Iterator[Record]:
        try:
            if self._load_samples:
                yield from _read_samples(files, self._load_samples)
            else:
                yield from _read_labels(self._document)
        except (KeyError, TypeError, AttributeError) as error:
            problem = f"`classes` has no index {error}" if type(error) is KeyError else error
            raise SynvisError(f"{files.location} is not a valid FiftyOne file: {problem}") from None
