"""Predicts how long the TPU compiler takes over a program, from the kernels that it must generate.

It is rough: `benchmarks/compile_times.py` has the errors. The measured programs are single
operations on one device, so any whole training step is an extrapolation. Python's tracing and
lowering are not included.
"""

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from byways.cluster.calibration import (
    COMPILE_BASE_SECONDS,
    COMPILE_OTHER_KERNEL_SECONDS,
    COMPILE_RATES,
    CompileRates,
)
from byways.cluster.chips import LANES, SUBLANES
from byways.programs.cost.fusion import Kernel, Plan
from byways.programs.cost.kinds import FREE, REDUCTIONS
from byways.programs.cost.pallas import PallasKernel


@dataclass(frozen=True)
class CompileWork:
    """What the compiler has to generate. A loop's body counts once, and so do identical kernels."""

    matmuls: int
    reductions: int
    other_kernels: int
    pallas_size: float  # the sum of the square roots of the Pallas kernels' instructions

    @property
    def kernels(self) -> int:
        """Those that XLA generates."""
        return self.matmuls + self.reductions + self.other_kernels

    def seconds(self, rates: CompileRates = COMPILE_RATES) -> float:
        return (
            COMPILE_BASE_SECONDS
            + self.matmuls * rates.matmul_seconds
            + self.reductions * rates.reduction_seconds
            + self.other_kernels * COMPILE_OTHER_KERNEL_SECONDS
            + self.pallas_size * rates.pallas_seconds
        )


def compile_work(plan: Plan) -> CompileWork:
    distinct = {_signature(kernel): kernel for kernel in _generated(plan)}.values()
    pallas = [kernel for kernel in distinct if "kernel" in kernel.root.attributes]
    matmuls = sum(kernel.matmul is not None for kernel in distinct)
    reductions = sum(k.matmul is None and k.root.kind in REDUCTIONS for k in distinct)
    return CompileWork(
        matmuls=matmuls,
        reductions=reductions,
        other_kernels=len(distinct) - len(pallas) - matmuls - reductions,
        pallas_size=sum(math.sqrt(_instructions(k.root.attributes["kernel"])) for k in pallas),
    )


def _generated(plan: Plan) -> Iterator[Kernel]:
    for inner in plan.walk():
        for kernel in inner.kernels:
            if not (kernel.is_view or kernel.root.kind in FREE or kernel.root.kind == "constant"):
                yield kernel


def _signature(kernel: Kernel) -> Hashable:
    return tuple(
        (op.name, *((tensor.dtype, tensor.shape) for tensor in (*op.inputs, *op.outputs)))
        for op in kernel.ops
    )


def _instructions(kernel: PallasKernel) -> float:
    """Mosaic unrolls each operation over the vector registers of its block."""
    regions = [kernel.body, *(region for op in kernel.body.walk() for region in op.regions)]
    total = 0.0
    for work in (region.work for region in regions):
        total += work.arithmetic + work.transcendentals + work.loads + work.stores + work.shuffles
        for matmul in work.matmuls:
            tiles = math.ceil(matmul.depth / LANES) * math.ceil(matmul.columns / LANES)
            total += matmul.batch * matmul.passes * math.ceil(matmul.rows / SUBLANES) * tiles
    return total
