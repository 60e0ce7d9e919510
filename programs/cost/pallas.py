"""What a Pallas kernel costs: what it declares, or for splash attention what its shapes imply."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

from byways.programs.cost.ir import Tensor
from byways.programs.dtypes import size_bytes
from byways.programs.tiling import Shape

_COST_ESTIMATE = re.compile(r'"cost_estimate": *(\{[^}]*\})')
_SPLASH_NAME = re.compile(r"splash_m[hq]a_(fwd|dq|dkv)")
_SPLASH_MATMULS = {"fwd": 2, "dq": 3, "dkv": 4}  # for each block of scores


@dataclass(frozen=True, kw_only=True)
class KernelBuffer:
    """A block of an operand, or scratch, that a Pallas kernel keeps in VMEM."""

    dtype: str
    shape: Shape
    copies: int  # two, if the next block is fetched while this one is in use

    @property
    def size_bytes(self) -> int:
        return self.copies * size_bytes(self.dtype, self.shape)


@dataclass(frozen=True, kw_only=True)
class PallasKernel:
    """A Pallas kernel, as the TPU compiler gets it."""

    name: str
    grid: tuple[int | None, ...]  # None where the program computes the size
    vmem_buffers: tuple[KernelBuffer, ...]
    body: bytes  # the Mosaic module with its index maps, as MLIR bytecode


@dataclass(frozen=True, kw_only=True)
class PallasCost:
    """The work of one call of a Pallas kernel, on one device."""

    flops: float
    transcendentals: float
    bytes_accessed: float
    matmul_width: int | None = None  # which the MXU pads; None if it is not known
    assumption: str = ""  # that the result should mention


def declared_cost(backend_config: str) -> PallasCost | None:
    """The `cost_estimate` that the kernel's author gave, if any."""
    match = _COST_ESTIMATE.search(backend_config)
    if match is None:
        return None
    declared = json.loads(match[1])
    return PallasCost(
        flops=declared["flops"],
        transcendentals=declared["transcendentals"],
        bytes_accessed=declared["bytes_accessed"],
    )


def splash_cost(
    kernel_name: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
) -> PallasCost | None:
    """The cost of JAX's splash attention kernels, which MaxText uses and which declare none."""
    match = _SPLASH_NAME.search(kernel_name)
    arrays = [tensor for tensor in inputs if "float" in tensor.dtype and len(tensor.shape) >= 2]
    if match is None or len(arrays) < 3:
        return None
    queries, keys = arrays[:2]
    head_dim = queries.shape[-1]
    scores = queries.elements / head_dim * keys.shape[-2] / 2
    matmuls = _SPLASH_MATMULS[match[1]]
    if match[1] == "dkv" and any(len(tensor.shape) > len(queries.shape) for tensor in outputs):
        matmuls += 1  # it also returns the queries' gradient, once for each block of keys
    return PallasCost(
        flops=2 * matmuls * scores * head_dim,
        transcendentals=scores,
        bytes_accessed=sum(tensor.size_bytes for tensor in (*inputs, *outputs)),
        matmul_width=head_dim,
        assumption="splash attention has a causal mask",
    )
