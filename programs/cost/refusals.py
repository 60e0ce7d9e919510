"""What a TPU would refuse to compile, or would compute less precisely than a CPU.

A false refusal is worse than a missed one, so each rule covers only what its evidence does.
"""

from dataclasses import dataclass

from byways.cluster.chips import MIB, Chip
from byways.programs.cost.ir import Op, Program
from byways.programs.cost.kinds import MATMULS
from byways.programs.cost.pallas import PallasKernel


@dataclass(frozen=True)
class Refusal:
    """One reason why a program would fail on the hardware."""

    rule: str
    status: str  # the name of the status code that the hardware gives
    message: str
    source: str  # the user's line


def find_refusals(program: Program, chip: Chip) -> tuple[Refusal, ...]:
    found = [_vmem_overflow(op, chip) for op in program.body.walk() if "kernel" in op.attributes]
    found.append(_complex128(program))
    return tuple(dict.fromkeys(refusal for refusal in found if refusal is not None))


def rounded_matmul_sources(program: Program) -> tuple[str, ...]:
    """The lines of the f32 and complex64 matmuls that a TPU multiplies in one pass of bf16."""
    return tuple(dict.fromkeys(op.source for op in program.body.walk() if _is_rounded(op)))


def _is_rounded(op: Op) -> bool:
    if op.kind not in MATMULS or op.attributes["f32_passes"] > 1 or op.attributes["has_algorithm"]:
        return False
    return any(operand.dtype in ("float32", "complex64") for operand in op.inputs[:2])


def _vmem_overflow(op: Op, chip: Chip) -> Refusal | None:
    """A kernel's blocks and scratch must fit in the VMEM of one TensorCore.

    The capacities are those of JAX's `tpu_info.py`, and the status and wording are those of errors
    that users have published. The compiler's scoped limit is lower, but flags that the program does
    not show can raise it, so it is not applied. Padding, spills and `run_scoped` are not counted.
    """
    kernel: PallasKernel = op.attributes["kernel"]
    capacity_bytes = chip.vmem_bytes * chip.devices // chip.cores
    used_bytes = sum(buffer.size_bytes for buffer in kernel.vmem_buffers)
    if used_bytes <= capacity_bytes:
        return None
    largest = max(kernel.vmem_buffers, key=lambda buffer: buffer.size_bytes)
    return Refusal(
        rule="vmem",
        status="RESOURCE_EXHAUSTED",
        message=(
            "XLA:TPU compile permanent error. Ran out of memory in memory space vmem. "
            f"Used {used_bytes / MIB:.2f}M of {capacity_bytes / MIB:.2f}M vmem. "
            f"The largest buffer of the Pallas kernel {kernel.name} is {largest.copies} x "
            f"{largest.dtype}{list(largest.shape)}; use smaller blocks."
        ),
        source=op.source,
    )


def _complex128(program: Program) -> Refusal | None:
    """JAX's issue 19769 has this error from a TPU, for an FFT of float64."""
    sources = [
        op.source
        for op in program.body.walk()
        if any(tensor.dtype == "complex128" for tensor in (*op.inputs, *op.outputs))
        and not _is_folded_scalar(op)
    ]
    if not sources:
        return None
    return Refusal(
        rule="complex128",
        status="INVALID_ARGUMENT",
        message="Element type C128 is not supported on TPU. Use complex64.",
        source=next(filter(None, sources), ""),
    )


def _is_folded_scalar(op: Op) -> bool:
    """With x64 on, a Python number may be complex128 until it meets an array."""
    return op.kind in ("constant", "convert") and op.outputs[0].global_shape == ()
