import numpy as np
import pytest

from synvis.clustering.aggregation import RowsByLabel, aggregate_by_label

LABEL_COUNT, ROW_COUNT, DIM = 9, 20, 5


@pytest.mark.parametrize("pair_count", [0, 4, 200])
@pytest.mark.parametrize(
    ("value_dtype", "sum_dtype", "unpack_bits"),
    [(np.float32, np.float64, False), (np.int64, np.int64, False), (np.uint8, np.int32, True)],
)
def test_sums_equal_a_naive_loop(pair_count, value_dtype, sum_dtype, unpack_bits):
    rng = np.random.default_rng(pair_count)
    values = rng.uniform(0, 256, (ROW_COUNT, 2 * DIM)).astype(value_dtype)[:, ::2]
    label_indices, row_indices = rng.integers([LABEL_COUNT, ROW_COUNT], size=(pair_count, 2)).T
    addends = np.hstack([values >> bit & 1 for bit in range(8)]) if unpack_bits else values
    expected = np.ones((LABEL_COUNT, addends.shape[1]), sum_dtype)
    for label, row in zip(label_indices, row_indices, strict=True):
        expected[label] += addends[row]

    rows = RowsByLabel.from_pairs(label_indices, row_indices, LABEL_COUNT)
    sums = np.ones_like(expected)
    aggregate_by_label(values, rows, sums, unpack_bits)
    np.testing.assert_array_equal(sums, expected)

    subset_sums = np.ones_like(expected[3:7])
    aggregate_by_label(values, rows._replace(offsets=rows.offsets[3:8]), subset_sums, unpack_bits)
    np.testing.assert_array_equal(subset_sums, expected[3:7])


def test_weighted_sums_equal_a_matrix_product():
    rng = np.random.default_rng(0)
    values, weights = rng.normal(size=(ROW_COUNT, DIM)), rng.random(60)
    label_indices, row_indices = rng.integers([LABEL_COUNT, ROW_COUNT], size=(60, 2)).T
    matrix, sums = np.zeros((LABEL_COUNT, ROW_COUNT)), np.zeros((4, DIM))
    np.add.at(matrix, (label_indices, row_indices), weights)
    rows = RowsByLabel.from_pairs(label_indices, row_indices, LABEL_COUNT, weights)
    aggregate_by_label(values, rows._replace(offsets=rows.offsets[3:8]), sums)
    np.testing.assert_allclose(sums, matrix[3:7] @ values)


def test_sums_of_the_wrong_shape_are_rejected():
    rows = RowsByLabel(np.array([0, 1]), np.array([0]))
    with pytest.raises(ValueError, match=r"sums has shape \(2, 3\), expected \(1, 3\)"):
        aggregate_by_label(np.ones((1, 3)), rows, np.zeros((2, 3)))
