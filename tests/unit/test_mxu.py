"""The MXU's formula, against a weight-stationary systolic array simulated cycle by cycle."""

import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from byways.cluster.calibration import WEIGHT_ROWS_PER_CYCLE
from byways.programs.cost import mxu

EMPTY = -1


def multiply(a, weights, size):
    """Returns `a @ weights`, as an array of `size` x `size` cells computes it, and the cycles.

    Tiles of weights load into the cells a few rows at a time, ahead of their use. Rows of `a`
    enter from the left, one lane later for each row of cells, and move right, each with the tag of
    its tile. Sums move down, and leave at the bottom for the accumulators.
    """
    rows = len(a)
    columns = weights.shape[1]
    a = np.pad(a, ((0, 0), (0, -a.shape[1] % size)))
    weights = np.pad(weights, [(0, -n % size) for n in weights.shape])
    corners = list(itertools.product(*(range(0, n, size) for n in weights.shape)))
    result = np.zeros((rows, weights.shape[1]), weights.dtype)
    held = np.zeros((len(corners), size, size), weights.dtype)  # each cell's weight, by tile
    # Column `size - 1 + j` is the array's column j; those before it are the lanes' delay lines.
    values = np.zeros((size, 2 * size - 1), weights.dtype)
    tags = np.full(values.shape, EMPTY)  # tile * rows + row
    sums = np.zeros((size, size), weights.dtype)
    lanes = np.arange(size)
    loaded_tiles = loaded_rows = fed = 0
    for cycle in itertools.count():
        values, tags = np.roll(values, 1, axis=1), np.roll(tags, 1, axis=1)
        values[:, 0], tags[:, 0] = 0, EMPTY
        if fed < loaded_tiles * rows:
            depth = corners[fed // rows][0]
            values[lanes, size - 1 - lanes] = a[fed % rows, depth : depth + size]
            tags[lanes, size - 1 - lanes] = fed
            fed += 1
        if loaded_tiles < len(corners):
            depth, left = corners[loaded_tiles]
            part = slice(loaded_rows, loaded_rows + WEIGHT_ROWS_PER_CYCLE)
            loaded_rows = part.stop
            held[loaded_tiles, part] = weights[depth : depth + size, left : left + size][part]
            if loaded_rows >= size:
                loaded_tiles += 1
                loaded_rows = 0
        cells = tags[:, size - 1 :]
        if fed == len(corners) * rows and (cells == EMPTY).all():
            return result[:, :columns], cycle
        products = values[:, size - 1 :] * held[cells // rows, lanes[:, None], lanes]
        sums = np.vstack([np.zeros_like(sums[:1]), sums[:-1]]) + products
        for column in np.flatnonzero(cells[-1] != EMPTY):
            tile, row = divmod(cells[-1, column], rows)
            result[row, corners[tile][1] + column] += sums[-1, column]
    raise AssertionError("unreachable")


@given(*[st.integers(1, 20)] * 3, st.sampled_from([2, 5, 8, 16]))
def test_the_tiling_formula_counts_the_cycles_of_an_array_that_multiplies(
    rows, depth, columns, size
):
    random = np.random.default_rng(0)
    a, b = random.integers(-9, 9, (rows, depth)), random.integers(-9, 9, (depth, columns))
    product, cycles = multiply(a, b, size)
    np.testing.assert_array_equal(product, a @ b)
    assert cycles == mxu.cycles(rows, depth, columns, size)
