"""What one kernel asks of the MXU, the vector unit and HBM, and how long that takes."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from byways.cluster.chips import Chip
from byways.programs.cost.fusion import Kernel
from byways.programs.cost.ir import Op, Tensor
from byways.programs.cost.kinds import (
    ELEMENTWISE,
    FUSIBLE,
    MATMULS,
    REDUCTIONS,
    TRANSCENDENTAL,
    UPDATES,
)
from byways.programs.cost.mxu import matmul_of

# Assumed: vector operations for each element, and the bytes that a kernel moves before its first
# block can be computed and after its last.
_TRANSCENDENTAL_OPS = 3
_RANDOM_OPS = 20
_RAMP_BYTES = 16 * 2**20

_MODELLED = FUSIBLE | MATMULS | REDUCTIONS | UPDATES | {"gather", "sort", "rng_bit_generator"}
_SORTS = ("sort", "top_k", "mhlo.topk", "ApproxTopK")


@dataclass(frozen=True)
class Work:
    flops: float = 0
    padded_flops: float = 0  # with the MXU's idle cells and repeated passes
    matmul_dtype: str = "bfloat16"
    vector_ops: float = 0
    hbm_bytes: float = 0
    rows: float = 0  # gathered or scattered one at a time

    def mxu_seconds(self, chip: Chip) -> float:
        peak, tuning = chip.matmul_flops_per_second(self.matmul_dtype), chip.tuning
        narrow = peak > chip.matmul_flops_per_second("bfloat16")
        efficiency = tuning.mxu_efficiency * (tuning.narrow_efficiency if narrow else 1)
        return self.padded_flops / (peak * efficiency)

    def seconds(self, chip: Chip, prefetched_bytes: float = 0) -> float:
        """The units work side by side, except on the first and last blocks."""
        tuning, rate = chip.tuning, chip.device_hbm_bytes_per_second
        compute = max(self.mxu_seconds(chip), self.vector_ops / tuning.vector_ops_per_second)
        memory = (self.hbm_bytes - prefetched_bytes) / rate + self.rows * tuning.gather_row_seconds
        return max(compute, memory) + min(compute, memory, _RAMP_BYTES / rate)


def is_modelled(op: Op) -> bool:
    return op.kind in _MODELLED or _name(op) in _SORTS or "cost_estimate" in op.attributes


def work_of(kernel: Kernel, chip: Chip, in_hbm: Callable[[Tensor], bool]) -> Work:
    root, shares = kernel.root, kernel.shares
    if declared := root.attributes.get("cost_estimate"):
        floats = [tensor.dtype for tensor in root.inputs if "float" in tensor.dtype]
        flops, width = declared["flops"], declared.get("head_dim", chip.mxu_size)
        dtype = next(iter(floats or [tensor.dtype for tensor in root.inputs]), "bfloat16")
        padded_flops = flops * math.ceil(width / chip.mxu_size) * chip.mxu_size / width
        vector_ops = declared["transcendentals"] * _TRANSCENDENTAL_OPS
        return Work(flops, padded_flops, dtype, vector_ops, declared["bytes_accessed"])
    hbm_bytes = sum(t.size_bytes * shares[t] for t in kernel.inputs if in_hbm(t))
    written = (
        root.inputs[1 if root.kind == "dynamic_update_slice" else -1 :][:1]
        if root.kind in UPDATES
        else root.outputs
    )
    if root.outputs and in_hbm(root.outputs[0]):
        hbm_bytes += sum(t.size_bytes for t in written) * (2 if root.kind == "scatter" else 1)
    vector_ops = sum(_vector_ops(op) * shares[op.outputs[0]] for op in kernel.ops if op.outputs)
    rows = root.inputs[1].elements if root.kind in ("gather", "scatter") else 0
    op = next((op for op in kernel.ops if op.kind in MATMULS), None)
    if op is None:
        return Work(vector_ops=vector_ops, hbm_bytes=hbm_bytes, rows=rows)
    matmul = matmul_of(op)
    if op.kind != "convolution":
        sides = zip(op.inputs[:2], matmul.rereads(chip), strict=True)
        hbm_bytes += sum(tensor.size_bytes * (reads - 1) for tensor, reads in sides)
    padded_flops = matmul.passes * matmul.padded_flops(chip)
    return Work(matmul.flops, padded_flops, matmul.dtype, vector_ops, hbm_bytes, rows)


def _name(op: Op) -> str:
    name: str = op.attributes.get("target", op.kind)
    return name


def _vector_ops(op: Op) -> float:
    elements = op.outputs[0].elements
    if op.kind == "convert":  # it shares the slots that load and store
        return 0
    if op.kind in ELEMENTWISE:
        return elements * (_TRANSCENDENTAL_OPS if op.kind in TRANSCENDENTAL else 1)
    if op.kind == "reduce":
        return sum(tensor.elements for tensor in op.inputs)
    if op.kind in REDUCTIONS:  # a long window, as in a cumulative sum, is summed as a tree
        window = math.prod(op.attributes.get("window_dimensions", ()))
        return elements * min(window, 2 * math.log2(window) + 8)
    if _name(op) in _SORTS and op.inputs[0].shape:  # a bitonic network
        length = op.inputs[0].shape[op.attributes.get("dimension", -1)]
        return sum(tensor.elements for tensor in op.inputs) * math.log2(max(length, 2)) ** 2
    return op.outputs[-1].elements * _RANDOM_OPS if op.kind == "rng_bit_generator" else 0
