"""Converts Arrow tables to pandas and Polars, which are optional dependencies."""

import importlib.util
from typing import TYPE_CHECKING

import pyarrow as pa

from synvis.errors import require

if TYPE_CHECKING:
    import pandas
    import polars


def _require_package(name: str) -> None:
    require(importlib.util.find_spec(name), f"to_{name} needs {name}: pip install {name}")


def convert_to_pandas(table: pa.Table) -> pandas.DataFrame:
    _require_package("pandas")
    return table.to_pandas()


def convert_to_polars(table: pa.Table) -> polars.DataFrame:
    _require_package("polars")
    import polars

    return polars.DataFrame(table)
