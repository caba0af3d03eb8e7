"""Label Studio's exports: JSON, JSON-MIN, CSV and TSV. Predictions are not labels."""

import re
from collections.abc import Iterator
from typing import Any

from synvis.datasets import rows
from synvis.datasets.labels.columns import LABEL_COLUMNS
from synvis.datasets.reader import DatasetReader, RecordFile, Stage
from synvis.datasets.source import OptionRequiredError
from synvis.errors import SynvisError
from synvis.store import records, tables
from synvis.store.records import Record

_RESULT_KEY = re.compile(r"choices|taxonomy|[a-z]*labels")
_ENCODED_RESULT = re.compile(r'\{"choices":|\[\{.*"(taxonomy|[a-z]+labels)":')
_SERVER_PATH = re.compile(r"(https?://[^/]+)?/data/(upload/|local-files/?\?d=)")
_TASK_COLUMNS = {
    "id", "annotation_id", "annotator", "created_at", "updated_at", "lead_time", "agreement",
}  # fmt: skip


def _extract_labels(value: Any) -> list[Any]:
    """Return the labels of a result or a list of regions. A taxonomy path gives its last item."""
    if isinstance(value, list):
        return [label for item in value for label in _extract_labels(item)]
    if not isinstance(value, dict):
        return [] if value is None else [value]
    return [
        item[-1] if isinstance(item, list) else item
        for key, items in value.items()
        if isinstance(items, list) and _RESULT_KEY.fullmatch(key)
        for item in items
    ]


def _is_result(cell: Any) -> bool:
    if isinstance(cell, str):
        return bool(_ENCODED_RESULT.match(cell))
    first = cell[0] if isinstance(cell, list) and cell else cell
    return isinstance(first, dict) and any(
        key != "labels" and _RESULT_KEY.fullmatch(key) for key in first
    )


def _is_image_path(cell: Any) -> bool:
    return isinstance(cell, str) and cell.lower().endswith(rows.IMAGE_SUFFIXES)


def _is_task(record: Record) -> bool:
    return isinstance(record.get("data"), dict) and isinstance(
        record.get("annotations", record.get("completions")), list
    )


def _create_ambiguity_error(location: str, columns: list[str]) -> OptionRequiredError:
    return OptionRequiredError(
        f"{location} may have labels in {' and '.join(columns)}; choose with --label-column"
    )


def _read_tasks(file: RecordFile) -> Iterator[Record]:
    """Yield each task's data, with the labels of its ground-truth annotations, or else of all."""
    requested, control_names = file.context.source.label_column, dict[str, None]()
    for task in file.records:
        annotations = task.get("annotations", task.get("completions")) or []
        annotations = [entry for entry in annotations if not entry.get("was_cancelled")]
        labels: dict[str, list[Any]] = {}
        for annotation in [item for item in annotations if item.get("ground_truth")] or annotations:
            for result in annotation.get("result") or ():
                if result_labels := _extract_labels(result.get("value")):
                    labels.setdefault(result.get("from_name", "label"), []).extend(result_labels)
        control_names |= dict.fromkeys(labels)
        if _is_image_path(task["data"].get("image")):  # other fields may hold unrelated paths
            task["data"].setdefault("uri", task["data"]["image"])
        if requested:
            yield task["data"] | labels
        elif len(control_names) > 1:
            raise _create_ambiguity_error(file.location, list(control_names))
        else:
            yield task["data"] | {"label": next(iter(labels.values()), [])}


def _find_label_column(file: RecordFile) -> str | None:
    names = list(dict.fromkeys(name for record in file.sample for name in record if name))
    if requested := file.context.source.label_column:
        return tables.match_column(names, [requested, requested.partition(".")[0]])
    cells = {name: [record.get(name) for record in file.sample] for name in names}
    names = [
        name
        for name in names
        if name not in _TASK_COLUMNS and not any(map(_is_image_path, cells[name]))
    ]
    candidates = [
        name
        for name in names
        if any(map(_is_result, cells[name])) or name.lower() in ("choice", *LABEL_COLUMNS)
    ] or names
    if len(candidates) > 1:
        raise _create_ambiguity_error(file.location, candidates)
    return next(iter(candidates), None)


def _read_flat_records(file: RecordFile) -> Iterator[Record]:
    source, column = file.context.source, _find_label_column(file)
    if not column:
        yield from file.records
        return
    output_column = source.label_column if "." in (source.label_column or "") else None
    output_column = output_column or (column if source.label_column else "label")
    for record in file.records:
        cell = record.get(column)
        if isinstance(cell, str) and cell.startswith(('{"', '[{"')):
            cell = records.parse_json(cell, f"{file.location}, column {column}")
        is_splittable = isinstance(cell, str) and (
            source.label_separator or source.hashtags or cell.startswith("[")
        )
        yield record | {output_column: cell if is_splittable else _extract_labels(cell)}


class LabelStudioReader(DatasetReader[RecordFile, Iterator[Record]]):
    name = "Label Studio"
    stage = Stage.RECORDS
    overrides_directories = True

    def detect_format(self, files: RecordFile) -> bool:
        return any(
            _is_task(record)
            or {"annotation_id", "annotator"} <= record.keys()
            or any(map(_is_result, record.values()))
            or ("choice" in record and any(map(_SERVER_PATH.match, map(str, record.values()))))
            for record in files.sample
        )

    def read_rows(self, files: RecordFile) -> Iterator[Record]:
        has_tasks = any(map(_is_task, files.sample))
        try:
            yield from (_read_tasks if has_tasks else _read_flat_records)(files)
        except (LookupError, TypeError, AttributeError) as error:
            message = f"{files.location} is not a valid Label Studio export: {error!r}"
            raise SynvisError(message) from error
