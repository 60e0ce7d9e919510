"""What `--shapes-only` finds too large to compute or keep."""

from byways.programs.cost.ir import Program
from byways.programs.cost.price import Price
from byways.programs.dtypes import size_bytes
from byways.programs.graph import ArraySpec

_MAX_ARRAY_BYTES = 16 * 2**20
_MAX_FLOPS = 1e8
_MAX_TRAFFIC_BYTES = 1e9


def is_large_array(spec: ArraySpec) -> bool:
    return spec.global_bytes > _MAX_ARRAY_BYTES


def is_large_program(program: Program, price: Price) -> bool:
    tensors = [port.tensor for port in (*program.arguments, *program.results)]
    tensors += [tensor for op in program.body.walk() for tensor in op.outputs]
    return (
        price.flops * program.devices > _MAX_FLOPS
        or price.hbm_bytes * program.devices > _MAX_TRAFFIC_BYTES
        or any(size_bytes(t.dtype, t.global_shape) > _MAX_ARRAY_BYTES for t in tensors)
    )
