"""What a matmul costs on a systolic array."""

import math
from dataclasses import dataclass

from byways.cluster.chips import Chip
from byways.programs.cost.ir import Op
from byways.programs.dtypes import bits

WEIGHT_ROWS_PER_CYCLE = 4  # assumed
_SUBLANES = 8  # published: rows are fed a vector register at a time
_PASSES = {"HIGH": 3, "HIGHEST": 6}  # published: bf16 passes for an f32 matmul


def cycles(rows: int, depth: int, columns: int, size: int, batch: int = 1) -> int:
    """For `batch` products of [rows, depth] by [depth, columns] on one `size` x `size` array."""
    tiles = batch * math.ceil(depth / size) * math.ceil(columns / size)
    load = math.ceil(size / WEIGHT_ROWS_PER_CYCLE)  # it overlaps the previous tile's rows
    return load + (tiles - 1) * max(rows, load) + rows + 2 * size - 2 if tiles and rows else 0


@dataclass(frozen=True)
class Matmul:
    """`batch` products of [rows, depth] by [depth, columns], on one device."""

    batch: int
    rows: int
    depth: int
    columns: int
    dtype: str
    passes: int

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.rows * self.depth * self.columns

    def padded_flops(self, chip: Chip) -> float:
        """What the array could have done in the time. The compiler picks which side stays put."""
        size, sides = chip.mxu_size, (self.rows, self.columns)
        best = min(
            cycles(math.ceil(moving / _SUBLANES) * _SUBLANES, self.depth, held, size, self.batch)
            for moving, held in (sides, sides[::-1])
        )
        return 2.0 * size * size * best

    def rereads(self, chip: Chip) -> tuple[int, int]:
        """How often each operand is read from HBM, given square f32 blocks of the result."""
        edge = math.isqrt(chip.vmem_bytes // 2 // 4)
        whole = chip.vmem_bytes // 2 * 8 // bits(self.dtype)  # an operand this small stays in VMEM
        if self.depth * min(self.rows, self.columns) <= whole:
            return 1, 1
        return math.ceil(self.columns / edge), math.ceil(self.rows / edge)


def matmul_of(op: Op) -> Matmul:
    (lhs, rhs), result, found = op.inputs[:2], op.outputs[0], op.attributes
    if op.kind == "convolution":
        batch = found.get("feature_group_count", 1) * found.get("batch_group_count", 1)
        features = max(rhs.shape[found["kernel_output_dimension"]], 1)
        rows, depth, columns = result.elements // features, rhs.elements // features, features
        columns = math.ceil(columns / batch)
    elif op.kind == "ragged_dot":  # the groups are taken to be equal
        batch, columns = op.inputs[2].shape[-1], result.shape[-1]
        rows, depth = math.ceil(math.prod(lhs.shape[:-1]) / batch), lhs.shape[-1]
        if len(result.shape) > len(lhs.shape):  # the groups lie along the sum, as in a gradient
            rows, depth = depth, rows
    else:
        batch, depth = (
            math.prod(lhs.shape[dim] for dim in found[name]) for name in ("batching", "contracting")
        )
        rows, columns = (side.elements // max(batch * depth, 1) for side in (lhs, rhs))
    dtype = max(lhs.dtype, rhs.dtype, key=bits)
    passes = _PASSES.get(found.get("precision", ""), 1) if bits(dtype) > 16 else 1
    return Matmul(batch, rows, depth, columns, dtype, passes * (3 if "complex" in dtype else 1))
