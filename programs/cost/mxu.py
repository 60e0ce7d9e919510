"""What a matmul costs on a systolic array."""

import math
from dataclasses import dataclass

from byways.cluster.calibration import (
    MASKED_RAGGED_CHIPS,
    MASKED_RAGGED_GRADIENT_PASSES,
    MASKED_RAGGED_PASSES,
    RAGGED_GRADIENT_PASSES,
    RAGGED_TILE_ROWS,
    WEIGHT_ROWS_PER_CYCLE,
)
from byways.cluster.chips import SUBLANES, Chip
from byways.programs.cost.ir import Op
from byways.programs.dtypes import bits

_COMPLEX_PASSES = 3  # real products in a complex one
_ACCUMULATOR_BYTES = 4


def cycles(rows: int, depth: int, columns: int, size: int, batch: int = 1) -> int:
    """For `batch` products of [rows, depth] by [depth, columns] on one `size` x `size` array."""
    tiles = batch * math.ceil(depth / size) * math.ceil(columns / size)
    if tiles == 0 or rows == 0:
        return 0
    load = math.ceil(size / WEIGHT_ROWS_PER_CYCLE)  # it overlaps the previous tile's rows
    drain = 2 * size - 2
    return load + (tiles - 1) * max(rows, load) + rows + drain


@dataclass(frozen=True, kw_only=True)
class Matmul:
    """Any matmul or convolution, as `batch` products of [rows, depth] by [depth, columns]."""

    batch: int
    rows: int
    depth: int
    columns: int
    dtype: str
    passes: int  # through the MXU

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.rows * self.depth * self.columns

    def padded_flops(self, chip: Chip) -> float:
        """What the array could have done in the time. The compiler picks which side stays put."""

        def cycles_with(*, moving: int, held: int) -> int:
            fed_rows = math.ceil(moving / SUBLANES) * SUBLANES  # a vector register at a time
            return cycles(fed_rows, self.depth, held, chip.mxu_size, self.batch)

        fewest = min(
            cycles_with(moving=self.rows, held=self.columns),
            cycles_with(moving=self.columns, held=self.rows),
        )
        return 2.0 * chip.mxu_size**2 * fewest

    def operand_reads(self, chip: Chip) -> tuple[int, int]:
        """How often each operand is read from HBM, given square f32 blocks of the result."""
        room_bytes = chip.vmem_bytes // 2
        smaller_elements = self.depth * min(self.rows, self.columns)
        if smaller_elements <= room_bytes * 8 // bits(self.dtype):  # that operand stays in VMEM
            return 1, 1
        block_side = math.isqrt(room_bytes // _ACCUMULATOR_BYTES)
        return math.ceil(self.columns / block_side), math.ceil(self.rows / block_side)


def matmul_of(op: Op) -> Matmul:
    """One device's part of `op`, which is one of `kinds.MATMULS`."""
    dtype = max(op.inputs[0].dtype, op.inputs[1].dtype, key=bits)
    passes = 1
    if bits(dtype) > 16 or op.attributes.get("has_algorithm"):
        passes = op.attributes["f32_passes"]
    if "complex" in dtype:
        passes *= _COMPLEX_PASSES
    return _READERS[op.kind](op, dtype, passes)


def _dot_general(op: Op, dtype: str, passes: int) -> Matmul:
    lhs, rhs = op.inputs[:2]
    batch = math.prod(lhs.shape[dim] for dim in op.attributes["batching"])
    depth = math.prod(lhs.shape[dim] for dim in op.attributes["contracting"])
    rows = lhs.elements // max(batch * depth, 1)
    columns = rhs.elements // max(batch * depth, 1)
    return Matmul(batch=batch, rows=rows, depth=depth, columns=columns, dtype=dtype, passes=passes)


def _ragged_dot(op: Op, dtype: str, passes: int) -> Matmul:
    """The groups are taken to be equal."""
    lhs, _, group_sizes = op.inputs[:3]
    batch = group_sizes.shape[-1]
    rows = math.ceil(math.prod(lhs.shape[:-1]) / batch)
    depth = lhs.shape[-1]
    if is_ragged_gradient(op):
        rows, depth = depth, rows
    columns = op.outputs[0].shape[-1]
    return Matmul(batch=batch, rows=rows, depth=depth, columns=columns, dtype=dtype, passes=passes)


def is_ragged_gradient(op: Op) -> bool:
    """Whether a ragged dot's groups lie along the sum, as in the gradient of its weights."""
    return len(op.outputs[0].shape) > len(op.inputs[0].shape)


def is_ragged_transposed(op: Op) -> bool:
    """Whether a ragged dot sums over its weights' last dimension."""
    return op.attributes.get("rhs_contracting") == (len(op.inputs[1].shape) - 1,)


def ragged_passes(op: Op, chip: Chip) -> float:
    """How many times as long XLA's ragged dot holds the MXU as its groups' own products would."""
    groups: int = op.inputs[2].shape[-1]
    is_gradient = is_ragged_gradient(op)
    if chip.name in MASKED_RAGGED_CHIPS and (is_gradient or not is_ragged_transposed(op)):
        return groups * (MASKED_RAGGED_GRADIENT_PASSES if is_gradient else MASKED_RAGGED_PASSES)
    rows = max(math.prod(op.inputs[0].shape[:-1]), 1)
    tile_rows = min(RAGGED_TILE_ROWS, rows)
    tiles = math.ceil(rows / tile_rows) + min(groups, rows) - 1
    # Small groups already pay for idle rows of the array.
    charged_rows = max(rows, groups * chip.mxu_size // WEIGHT_ROWS_PER_CYCLE)
    passes = max(tiles * tile_rows / charged_rows, 1)
    return passes * RAGGED_GRADIENT_PASSES if is_gradient else passes


def _convolution(op: Op, dtype: str, passes: int) -> Matmul:
    kernel = op.inputs[1]
    groups = op.attributes.get("feature_group_count", 1) * op.attributes.get("batch_group_count", 1)
    features = max(kernel.shape[op.attributes["kernel_output_dimension"]], 1)
    return Matmul(
        batch=groups,
        rows=op.outputs[0].elements // features,
        depth=kernel.elements // features,
        columns=math.ceil(features / groups),
        dtype=dtype,
        passes=passes,
    )


_READERS = {"dot_general": _dot_general, "ragged_dot": _ragged_dot, "convolution": _convolution}
