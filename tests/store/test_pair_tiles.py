"""The files of pairs, as three independent Parquet readers see them."""

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from synvis.store.pair_tiles import write_pairs


@pytest.mark.parametrize(
    ("rows", "columns", "density"),
    [
        (range(300), range(300), None),
        (range(257), range(257, 270), None),
        (range(3), range(3, 600), 0.3),
        (range(590), range(590, 600), 0.01),
        (range(5, 6), range(5, 6), None),
    ],
)
def test_readers_get_each_selected_cell_once(tmp_path, rows, columns, density):
    rng, shape = np.random.default_rng(0), (len(rows), len(columns))
    labels = sorted(f"{'aé猫'[index % 3]}{index}" for index in range(600))
    tiles = {"visual": rng.random(shape, np.float32), "path": rng.random(shape[::-1], np.float32).T}
    mask = None if density is None else rng.random(shape) < density
    location = str(tmp_path / "pairs.parquet")
    write_pairs(location, pa.array(labels), rows, columns, tiles, mask)

    is_selected = np.less.outer(rows, columns) if mask is None else mask
    expected = [
        (labels[rows[i]], labels[columns[j]], tiles["visual"].item(i, j), tiles["path"].item(i, j))
        for i, j in np.argwhere(is_selected)
    ]
    table = pq.read_table(location)
    assert table.schema.types == [pa.string(), pa.string(), pa.float32(), pa.float32()]
    assert list(zip(*table.to_pydict().values(), strict=True)) == expected
    assert pl.read_parquet(location).rows() == expected
    assert duckdb.read_parquet(location).fetchall() == expected
    for pair in expected[:1] + expected[-1:]:  # these queries skip row groups by their statistics
        query = "from read_parquet(?) where label_a = ? and label_b = ?"
        assert duckdb.execute(query, [location, *pair[:2]]).fetchall() == [pair]
