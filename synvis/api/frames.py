"""Reads pandas, Polars, Arrow and Hugging Face tables, without importing their libraries."""

import json
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from synvis.datasets.labels import huggingface
from synvis.datasets.labels.columns import SPLIT_COLUMNS
from synvis.errors import SynvisError, require
from synvis.store.tables import match_column

type Column = pa.Array | pa.ChunkedArray | list[Any]  # a list holds Python objects
_DATASET_BATCH_SIZE = 512


class Frame(NamedTuple):
    batches: Iterable[dict[str, Column]]
    index_columns: tuple[str, ...] = ()  # the columns that a pandas index became
    metadata: dict[bytes, bytes] | None = None  # of the Arrow schema; has the class names


def _is_instance(value: Any, module_name: str, *class_names: str) -> bool:
    module = sys.modules.get(module_name)
    return any(isinstance(value, getattr(module, name, ())) for name in class_names)


def _normalize_value(value: Any) -> Any:
    """Convert the paths, NumPy values, sequences and missing values in one cell for Arrow."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, set | frozenset):
        value = sorted(value, key=str)
    if isinstance(value, list | tuple | np.ndarray):
        return list(map(_normalize_value, value))
    if isinstance(value, dict):
        return {str(key): _normalize_value(item) for key, item in value.items()}
    is_missing = isinstance(value, float) and value != value
    return None if is_missing or type(value).__name__ in ("NAType", "NaTType") else value


def _convert_to_text(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_convert_to_text, value))
    return None if value is None else str(value)


def convert_to_arrow(column: Column) -> pa.Array | pa.ChunkedArray:
    """Return `column` as an Arrow array. Values of mixed or unsupported types become strings."""
    if not isinstance(column, list):
        is_categorical = pa.types.is_dictionary(column.type)
        return column.cast(column.type.value_type) if is_categorical else column
    values = list(map(_normalize_value, column))
    if any(isinstance(value, list) for value in values):  # Arrow would split a string into letters
        values = [v if v is None or isinstance(v, list) else [v] for v in values]
    try:
        array = pa.array(values)
        if "<>" not in str(array.type):  # Parquet cannot store a struct without fields
            return array
    except pa.ArrowException, OverflowError, TypeError:
        pass
    return pa.array(list(map(_convert_to_text, values)))


def _require_unique_names(names: list[str]) -> None:
    repeated_names = sorted({name for name in names if names.count(name) > 1})
    require(not repeated_names, f"`input` has several columns named {', '.join(repeated_names)}")


def _read_pandas_column(values: Any) -> Column:
    if values.dtype != object:
        try:
            return pa.array(values, from_pandas=True)
        except pa.ArrowException, TypeError:  # such as categories of mixed types
            pass
    return list(values)


def _read_pandas(frame: Any) -> Frame:
    _require_unique_names(names := list(map(str, frame.columns)))
    columns = {name: _read_pandas_column(frame.iloc[:, n]) for n, name in enumerate(names)}
    index = frame.index
    if index.name is None and index.equals(sys.modules["pandas"].RangeIndex(len(index))):
        return Frame([columns])
    for level, level_name in enumerate(index.names):
        default_name = "index" if index.nlevels == 1 else f"level_{level}"
        name = default_name if level_name is None else str(level_name)
        columns.setdefault(name, _read_pandas_column(index.get_level_values(level)))
    return Frame([columns], tuple(columns)[len(names) :])


def _read_polars(frame: Any) -> Frame:
    polars = sys.modules["polars"]
    columns = {
        series.name: series.to_list() if series.dtype == polars.Object else series.to_arrow()
        for series in frame.lazy().collect().get_columns()
    }
    return Frame([columns])


def _get_columns(table: pa.Table | pa.RecordBatch) -> dict[str, Column]:
    _require_unique_names(table.column_names)
    return dict(zip(table.column_names, table.columns, strict=True))


def _iterate_split_batches(dataset: Any, split: str | None) -> Iterator[dict[str, Column]]:
    """Yield the rows of `dataset` in its order, with undecoded images and with class names."""
    names_by_column = huggingface.read_class_names(dataset.features.arrow_schema)
    for table in dataset.with_format("arrow").iter(_DATASET_BATCH_SIZE):
        columns = _get_columns(table)
        for name, class_names in names_by_column.items():
            if name in columns and pa.types.is_integer((ids := table[name]).type):
                columns[name] = pa.array(class_names).take(pc.if_else(pc.less(ids, 0), None, ids))
        if split:
            if split_column := match_column(columns, ["split"]):
                columns["input_split"] = columns.pop(split_column)
            columns["split"] = pa.repeat(split, len(table))
        yield columns


def _read_datasets(dataset_by_split: dict[str, Any]) -> Frame:
    features: dict[str, Any] = {}
    for split, dataset in dataset_by_split.items():
        for name, feature in dataset.features.to_dict().items():
            # Only a top-level ClassLabel is decoded per split.
            is_nested_class = "names" not in feature and '"ClassLabel"' in json.dumps(feature)
            require(
                features.setdefault(name, feature) == feature or not is_nested_class,
                f"the class names of {name} differ in the split {split}; cast the splits alike",
            )
    # A loader puts a single file in the split "train", whatever the file's own column says.
    has_own_splits = len(dataset_by_split) == 1 and match_column(features, SPLIT_COLUMNS)
    batches = (
        batch
        for split, dataset in dataset_by_split.items()
        for batch in _iterate_split_batches(dataset, None if has_own_splits else str(split))
    )
    return Frame(
        batches, (), {b"huggingface": json.dumps({"info": {"features": features}}).encode()}
    )


def read_frame(data: Any) -> Frame | None:
    """Return the columns of the in-memory table `data`, or None if it is not a table."""
    if _is_instance(data, "pandas", "DataFrame"):
        return _read_pandas(data)
    if _is_instance(data, "polars", "DataFrame", "LazyFrame"):
        return _read_polars(data)
    if isinstance(data, pa.Table | pa.RecordBatch):
        return Frame([_get_columns(data)], (), data.schema.metadata)
    if _is_instance(data, "datasets", "DatasetDict"):
        return _read_datasets(data)
    if _is_instance(data, "datasets", "Dataset"):
        split = str(data.split or "").partition("[")[0]  # as in "test[:10%]"
        return _read_datasets({"" if "+" in split else split: data})
    if _is_instance(data, "datasets", "IterableDataset", "IterableDatasetDict"):
        raise SynvisError(
            "`input` cannot be a streaming dataset, since every run reads all rows. Load it "
            "without `streaming=True`, or pass Dataset.from_list(list(data.take(n)), data.features)"
        )
    return None
