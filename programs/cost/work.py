"""What one kernel asks of the MXU, the vector unit and HBM, and how long that takes."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from byways.cluster.calibration import (
    COLUMN_SECONDS,
    CROSS_LANE_OPS,
    GATHER_ROW_SECONDS,
    RAGGED_EXPOSED_WRITES,
    RAMP_BYTES,
    RANDOM_OPS,
    TOP_K_PASS_OPS,
    TRANSCENDENTAL_OPS,
)
from byways.cluster.chips import LANES, Chip
from byways.programs.cost.fusion import Kernel
from byways.programs.cost.ir import Op, Tensor
from byways.programs.cost.kinds import (
    ELEMENTWISE,
    FUSIBLE,
    MATMULS,
    REDUCTIONS,
    SORTS,
    TRANSCENDENTAL,
    UPDATES,
)
from byways.programs.cost.linalg import LINEAR_ALGEBRA, solve_of
from byways.programs.cost.mxu import is_ragged_gradient, matmul_of, ragged_passes
from byways.programs.cost.pallas_time import Pipeline
from byways.programs.cost.schedule import Bound

_HIGHEST_PASSES = 6  # the precision at which XLA expands linear algebra
_MODELLED = FUSIBLE | MATMULS | REDUCTIONS | UPDATES | {"copy", "gather", "rng_bit_generator"}


@dataclass(frozen=True, kw_only=True)
class Work:
    """The demands of one kernel on one device. They do not depend on the chip's rates."""

    flops: float = 0
    padded_flops: float = 0  # with the MXU's idle cells and repeated passes
    matmul_dtype: str = "bfloat16"
    vector_ops: float = 0
    hbm_bytes: float = 0
    exposed_bytes: float = 0  # the part of `hbm_bytes` that compute cannot hide, such as copies
    columns: int = 0  # that a factorization eliminates one after another
    gathered_rows: float = 0
    scattered_rows: float = 0
    pipeline: Pipeline | None = None  # the steps of a Pallas kernel

    def mxu_seconds(self, chip: Chip) -> float:
        if self.pipeline is not None:
            return self.pipeline.mxu_seconds(chip)
        peak = chip.matmul_flops_per_second(self.matmul_dtype)
        efficiency = chip.tuning.mxu_efficiency
        if peak > chip.matmul_flops_per_second("bfloat16"):
            efficiency *= chip.tuning.narrow_efficiency
        return self.padded_flops / (peak * efficiency)

    def seconds(self, chip: Chip, prefetched_bytes: float = 0) -> float:
        """HBM works alongside the core, except on the first and last blocks."""
        if self.pipeline is not None:
            return self.pipeline.seconds(chip)
        vector_seconds = self.vector_ops / chip.tuning.vector_ops_per_second
        compute_seconds = self.mxu_seconds(chip) + vector_seconds + self.columns * COLUMN_SECONDS
        exposed_seconds = self.exposed_bytes / chip.device_hbm_bytes_per_second
        streamed_bytes = max(self.hbm_bytes - self.exposed_bytes - prefetched_bytes, 0)
        memory_seconds = streamed_bytes / chip.device_hbm_bytes_per_second
        memory_seconds = max(memory_seconds, self.gathered_rows * GATHER_ROW_SECONDS)
        memory_seconds += self.scattered_rows * chip.tuning.gather_row_seconds
        ramp_seconds = RAMP_BYTES / chip.device_hbm_bytes_per_second
        serial_seconds = min(compute_seconds, memory_seconds, ramp_seconds)
        return max(compute_seconds, memory_seconds) + serial_seconds + exposed_seconds

    def bound(self, chip: Chip) -> Bound:
        """The unit that it keeps busy for longest."""
        seconds: dict[Bound, float] = {
            "mxu": self.mxu_seconds(chip),
            "memory": self.hbm_bytes / chip.device_hbm_bytes_per_second,
        }
        if self.pipeline is not None:
            seconds["vector"] = self.pipeline.seconds(chip) - max(seconds.values())
        else:
            only_vector = Work(vector_ops=self.vector_ops, columns=self.columns)
            only_memory = replace(self, padded_flops=0, vector_ops=0, columns=0)
            seconds |= {"vector": only_vector.seconds(chip), "memory": only_memory.seconds(chip)}
        return max(seconds, key=seconds.__getitem__)


def is_modelled(op: Op) -> bool:
    """Whether `work_of` knows more about `op` than the arrays that it reads and writes."""
    return (
        op.kind in _MODELLED or op.name in SORTS | LINEAR_ALGEBRA or "pallas_cost" in op.attributes
    )


def work_of(kernel: Kernel, chip: Chip, in_hbm: Callable[[Tensor], bool]) -> Work:
    root = kernel.root
    if "pallas_cost" in root.attributes:
        return _pallas_work(root, chip)
    work = Work(
        vector_ops=sum(
            _vector_ops(op) * kernel.shares[op.outputs[0]] for op in kernel.ops if op.outputs
        ),
        hbm_bytes=_hbm_bytes(kernel, in_hbm),
    )
    if root.kind in ("gather", "scatter"):
        return _with_rows(work, root)
    if root.name in LINEAR_ALGEBRA:
        solve = solve_of(root)
        padded_flops = solve.flops * _HIGHEST_PASSES
        return replace(work, flops=solve.flops, padded_flops=padded_flops, columns=solve.columns)
    return work if kernel.matmul is None else _with_matmul(work, kernel.matmul, chip)


def _pallas_work(op: Op, chip: Chip) -> Work:
    pipeline = Pipeline(op.attributes["pallas_cost"])
    return Work(
        flops=pipeline.flops,
        padded_flops=pipeline.padded_flops(chip),
        matmul_dtype=pipeline.matmul_dtype,
        hbm_bytes=pipeline.hbm_bytes,
        pipeline=pipeline,
    )


def _with_rows(work: Work, op: Op) -> Work:
    """Each index costs time, however short its row. A scatter of scalars reads, then writes."""
    indices = op.inputs[1 if op.kind == "gather" else len(op.outputs)]
    dim = op.attributes.get("index_dimension", len(indices.shape))
    rows = math.prod(size for axis, size in enumerate(indices.shape) if axis != dim)
    if op.kind == "gather":
        return replace(work, gathered_rows=rows)
    if op.inputs[-1].elements == rows:
        return replace(work, gathered_rows=2 * rows)
    return replace(work, scattered_rows=rows)


def _with_matmul(work: Work, op: Op, chip: Chip) -> Work:
    matmul = matmul_of(op)
    passes: float = matmul.passes
    if op.kind == "ragged_dot":
        passes *= ragged_passes(op, chip)
        if not is_ragged_gradient(op):
            written_bytes = min(op.outputs[0].size_bytes, work.hbm_bytes)
            work = replace(work, exposed_bytes=written_bytes * RAGGED_EXPOSED_WRITES)
    reread_bytes = 0
    if op.kind != "convolution":
        operands = zip(op.inputs[:2], matmul.operand_reads(chip), strict=True)
        reread_bytes = sum(tensor.size_bytes * (reads - 1) for tensor, reads in operands)
    return replace(
        work,
        flops=matmul.flops,
        padded_flops=passes * matmul.padded_flops(chip),
        matmul_dtype=matmul.dtype,
        hbm_bytes=work.hbm_bytes + reread_bytes,
    )


def _hbm_bytes(kernel: Kernel, in_hbm: Callable[[Tensor], bool]) -> float:
    root = kernel.root
    read_bytes = sum(t.size_bytes * kernel.shares[t] for t in kernel.inputs if in_hbm(t))
    if not root.outputs or not in_hbm(root.outputs[0]):
        return read_bytes
    if root.kind == "dynamic_update_slice":  # in place, so it writes only the update
        return read_bytes + root.inputs[1].size_bytes
    if root.kind == "scatter":  # it reads the old rows too
        return read_bytes + 2 * root.inputs[-1].size_bytes
    return read_bytes + sum(tensor.size_bytes for tensor in root.outputs)


def _vector_ops(op: Op) -> float:
    elements = op.outputs[0].elements
    if op.kind == "convert":  # it shares the slots that load and store
        return 0
    if op.kind in TRANSCENDENTAL:
        return elements * TRANSCENDENTAL_OPS
    if op.kind in ELEMENTWISE:
        return elements
    if op.kind == "reduce":
        is_across_lanes = len(op.inputs[0].shape) - 1 in op.attributes.get("dimensions", ())
        is_across_lanes = is_across_lanes and op.inputs[0].shape[-1] >= LANES
        lane_ops = elements * CROSS_LANE_OPS if is_across_lanes else 0
        return sum(tensor.elements for tensor in op.inputs) + lane_ops
    if op.kind in REDUCTIONS:  # a long window, as in a cumulative sum, is summed as a tree
        window = math.prod(op.attributes.get("window_dimensions", ()))
        return elements * min(window, 2 * math.log2(window) + 8)
    if op.name in SORTS and op.inputs[0].elements > 1:
        return _sort_ops(op)
    if op.kind == "rng_bit_generator":
        return op.outputs[-1].elements * RANDOM_OPS
    return 0


def _sort_ops(op: Op) -> float:
    """A sort is a bitonic network. A top k sorts values and indices, or makes k passes."""
    dim = op.attributes.get("dimension", -1)
    length: int = op.inputs[0].shape[dim]
    elements = op.inputs[0].elements

    def network_ops(length: float, operands: int) -> float:
        return operands * length * math.log2(max(length, 2)) ** 2

    rows = elements // length
    if op.name == "sort":
        return rows * network_ops(length, len(op.inputs))
    k: int = op.outputs[0].shape[dim]
    candidates: float = length
    first_pass_ops = 0
    if op.name == "ApproxTopK":  # it keeps the best of each bin, with enough bins for its recall
        missed = -math.log(op.attributes.get("recall_target", 1))
        candidates = min(length, max(k, LANES, (k - 1) / missed)) if missed else length
        first_pass_ops = elements * TOP_K_PASS_OPS
    return first_pass_ops + rows * min(network_ops(candidates, 2), candidates * k * TOP_K_PASS_OPS)
