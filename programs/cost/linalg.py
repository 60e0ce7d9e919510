"""Dense linear algebra, by its textbook count of operations. No measurement checks these."""

import math
from dataclasses import dataclass

from byways.programs.cost.ir import Op

# By `Op.name`: the leading term of the FLOPs for a square matrix, over the cube of its side.
_CUBES = {
    "cholesky": 1 / 3,
    "LuDecomposition": 2 / 3,
    "Qr": 4 / 3,
    "ProductOfElementaryHouseholderReflectors": 4 / 3,
    "Eigh": 9,
}
LINEAR_ALGEBRA = frozenset({*_CUBES, "triangular_solve"})


@dataclass(frozen=True, kw_only=True)
class Solve:
    """The work of a factorization or a solve, over its whole batch."""

    flops: float
    columns: int  # eliminated one after another


def solve_of(op: Op) -> Solve:
    """`op` is one of `LINEAR_ALGEBRA`."""
    *batch, rows, columns = op.inputs[0].shape
    side = min(rows, columns)
    if op.name == "triangular_solve":
        return Solve(flops=side * op.outputs[0].elements, columns=side)
    flops = _CUBES[op.name] * math.prod(batch) * rows * columns * side
    return Solve(flops=flops, columns=side)
