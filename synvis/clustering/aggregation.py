"""Sums of feature rows by label."""

from typing import NamedTuple

import numpy as np
from numba import njit


class RowsByLabel(NamedTuple):
    """Label i has the rows `row_indices[offsets[i] : offsets[i + 1]]`, as in a CSR matrix.

    A row may belong to several labels, and is added once for each time that it is listed.
    """

    offsets: np.ndarray
    row_indices: np.ndarray
    weights: np.ndarray | None = None  # one for each of `row_indices`; by default 1

    @classmethod
    def from_pairs(
        cls,
        label_indices: np.ndarray,
        row_indices: np.ndarray,
        label_count: int,
        weights: np.ndarray | None = None,
    ) -> RowsByLabel:
        """Group (label, row) pairs and their `weights`, keeping the order of each label's rows."""
        row_counts = np.bincount(label_indices, minlength=label_count)
        order = np.argsort(label_indices, kind="stable")
        offsets = np.cumulative_sum(row_counts, include_initial=True)
        return cls(offsets, row_indices[order], None if weights is None else weights[order])


@njit(cache=True, nogil=True)
def _add_bits(sums: np.ndarray, offsets: np.ndarray, rows: np.ndarray, packed: np.ndarray) -> None:
    dim = packed.shape[1]
    for label in range(len(sums)):
        for row in rows[offsets[label] : offsets[label + 1]]:
            addend = packed[row]
            for bit in range(8):
                counts, mask = sums[label, bit * dim : (bit + 1) * dim], np.uint8(1 << bit)
                for column in range(dim):
                    counts[column] += np.int32(np.uint8(addend[column] & mask) != 0)


@njit(cache=True, nogil=True)
def _add_rows(
    sums: np.ndarray,
    offsets: np.ndarray,
    rows: np.ndarray,
    values: np.ndarray,
    weights: np.ndarray | None,
) -> None:
    for label in range(len(sums)):
        total = sums[label]
        for index in range(offsets[label], offsets[label + 1]):
            addend = values[rows[index]]
            if weights is None:  # numba compiles only the branch for the argument's type
                for column in range(len(total)):
                    total[column] += addend[column]
            else:
                weight = weights[index]
                for column in range(len(total)):
                    total[column] += weight * addend[column]


def make_read_only_view(values: np.ndarray) -> np.ndarray:
    """Return a contiguous read-only view, like Ray's arrays, so numba compiles one signature."""
    view = np.ascontiguousarray(values).view()
    view.flags.writeable = False
    return view


def aggregate_by_label(
    values: np.ndarray, rows: RowsByLabel, sums: np.ndarray, unpack_bits: bool = False
) -> None:
    """Add each label's `rows` of `values` [rows, dim] to `sums` [labels, dim], in place.

    The dtype of `sums` sets the precision. With `unpack_bits`, `values` is uint8 and `sums` is
    [labels, 8 * dim], whose column `bit * dim + column` counts the rows with that bit set.
    """
    expected_shape = len(rows.offsets) - 1, values.shape[1] * (8 if unpack_bits else 1)
    if sums.shape != expected_shape:  # the kernels check no bounds
        raise ValueError(f"sums has shape {sums.shape}, expected {expected_shape}")
    if unpack_bits and rows.weights is not None:
        raise ValueError("unpack_bits requires rows without weights")
    offsets = rows.offsets.astype(np.int64)
    span, offsets = slice(offsets[0], offsets[-1]), offsets - offsets[0]
    row_indices, values = rows.row_indices[span].astype(np.int64), make_read_only_view(values)
    if unpack_bits:
        _add_bits(sums, offsets, row_indices, values)
    else:
        weights = None if rows.weights is None else make_read_only_view(rows.weights[span])
        _add_rows(sums, offsets, row_indices, values, weights)
