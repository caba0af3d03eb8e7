"""Writing the feature tables from the journal, against a row-by-row computation."""

import numpy as np
import pyarrow as pa
import pytest

from synvis.features.fne import Float16Discretiser, Statistics, compute_embedding
from synvis.jobs.extract import publish
from synvis.jobs.extract.journal import Journal, read_outputs
from synvis.models.feature_sets import FNE, RESNET
from synvis.store import tables


def test_every_float16_is_read_exactly(tmp_path):
    outputs = np.arange(1 << 16, dtype=np.uint16).view(np.float16).reshape(2, -1)
    journal = Journal(str(tmp_path), "0" * 20)
    journal.append(["a", "b"], {"fne": outputs})
    [(_, values)] = read_outputs(journal.locate_rows(pa.table({"key": ["a", "b"]})), "fne")
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(values, outputs.astype(np.float32), strict=True)


@pytest.mark.parametrize(("low", "high"), [(-0.25, 0.15), (0, 0), (0.5, 2), (-3, -1)])
def test_discretiser_matches_float32_arithmetic_for_every_finite_float16(low, high):
    values = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    mean = np.float32([0, 0, 1, 0.3, -7.1, 65504, -65504, 1e-7, 5, 0, 2])
    std = np.float32([1, 0, 0, 0.7, 3.3, 1, 1, 1e-7, 1e7, 1e-38, 4])
    activations = np.tile(values[np.isfinite(values), None], len(mean))
    statistics = Statistics(mean, std)
    with np.errstate(over="ignore"):
        expected = compute_embedding(activations.astype(np.float32), statistics, low, high)
    actual = Float16Discretiser(statistics, low, high)(activations)
    np.testing.assert_array_equal(actual, expected, strict=True)


def test_inserting_rows_changes_only_nearby_shards(monkeypatch):
    monkeypatch.setattr(publish, "ROWS_PER_FILE", 100)

    def split_uris(numbers):
        uris = [f"photos/{number // 3}.jpg" for number in numbers]
        rows = pa.table({"uri": uris, "label": uris, "part": uris, "slot": numbers})
        shards = [tuple(shard["slot"].to_pylist()) for shard in publish.split_into_shards(rows)]
        assert sum(shards, ()) == tuple(numbers) and max(map(len, shards)) <= 100
        return set(shards)

    before = split_uris([*range(999), *range(1032, 9000)])
    assert len(before) > 90 and len(split_uris(list(range(9000))) - before) < 10


@pytest.mark.parametrize("part_size", [1, 7, 300])
def test_each_row_gets_the_embedding_of_its_image(tmp_path, monkeypatch, part_size):
    monkeypatch.setattr(publish, "ROWS_PER_FILE", 500)
    rng = np.random.default_rng(part_size)
    outputs = rng.normal(size=(300, 12)).astype(np.float16)
    journal = Journal(str(tmp_path), "0" * 20)
    for indices in np.split(rng.permutation(300), range(part_size, 300, part_size)):
        columns = {"fne": outputs[indices], "resnet": outputs[indices].astype(np.float32)}
        journal.append(list(map(str, indices)), columns)
    image_indices = np.arange(300).repeat(rng.integers(1, 6, 300))
    keys, labels = image_indices.astype(str), np.arange(len(image_indices)).astype(str)
    rows = journal.locate_rows(pa.table({"key": keys, "uri": keys, "label": labels}))
    statistics = Statistics(np.zeros(12, np.float32), np.ones(12, np.float32))
    parameters = {"statistics": statistics, "low": -0.5, "high": 0.25}
    specs = [
        publish.TableSpec(str(tmp_path / "fne"), FNE, parameters),
        publish.TableSpec(str(tmp_path / "resnet"), RESNET, {}),
    ]

    shards = enumerate(publish.split_into_shards(rows))
    counts = sum(publish.write_shard(shard, specs) for shard in shards)

    activations = outputs[image_indices]
    ternary = np.select([activations > 0.25, activations < -0.5], [1, -1])
    assert counts.tolist() == np.bincount(ternary.ravel() + 1).tolist()
    for name, expected in {"fne": ternary, "resnet": activations}.items():
        table = tables.read_table(str(tmp_path / name))
        assert table.select(["uri", "label"]).equals(rows.select(["uri", "label"]))
        assert table["embedding"].to_pylist() == expected.tolist()
