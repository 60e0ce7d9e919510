"""A cost for JAX's splash attention kernels, which MaxText uses and which declare none."""

import re
from collections.abc import Sequence

from byways.programs.cost.ir import Tensor

_NAME = re.compile(r"splash_m[hq]a_(fwd|dq|dkv)")


def splash_cost(
    kernel_name: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
) -> dict[str, float] | None:
    """For one device, as a Pallas cost estimate. The mask is taken to be causal."""
    blocks = [t for t in inputs if "float" in t.dtype and len(t.shape) >= 2]
    if (match := _NAME.search(kernel_name)) is None or len(blocks) < 3:
        return None
    queries, keys = blocks[:2]
    scores = queries.elements / queries.shape[-1] * keys.shape[-2] / 2
    also_dq = any(len(t.shape) > len(queries.shape) for t in outputs)  # one for each block of keys
    matmuls = {"fwd": 2, "dq": 3, "dkv": 4 + also_dq}[match[1]]
    return {
        "flops": 2 * matmuls * scores * queries.shape[-1],
        "transcendentals": scores,
        "bytes_accessed": sum(t.size_bytes for t in (*inputs, *outputs)),
        "head_dim": queries.shape[-1],
    }
