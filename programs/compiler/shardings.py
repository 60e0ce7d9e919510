"""Converts between XLA's serialized `OpSharding` and Byways' own descriptions."""

import itertools
import math
from functools import lru_cache
from typing import Any

import numpy as np
from jaxlib import xla_client

from byways.programs.cost.ir import Axis, Tensor
from byways.programs.tiling import Shape, Tiling

REPLICATED: bytes = xla_client.HloSharding.replicate().to_proto().SerializeToString()


def _hlo_sharding(proto: Any) -> Any:
    """The form that lists devices. Clients refuse the newer one, which names mesh axes."""
    sharding = xla_client.HloSharding.from_proto(proto)
    convert = getattr(xla_client.HloSharding, "v3_to_v2_sharding", None)
    return convert(sharding) if convert else sharding


def serialize(proto: Any) -> bytes:
    serialized: bytes = _hlo_sharding(proto).to_proto().SerializeToString()
    return serialized


@lru_cache(maxsize=4096)
def tiling_of(op_sharding: bytes, shape: Shape, devices: int) -> Tiling:
    proto = xla_client.OpSharding()
    proto.ParseFromString(op_sharding)
    sharding = _hlo_sharding(proto)
    if not sharding.is_tiled():
        return Tiling.replicated(shape, devices)
    grid = tuple(sharding.tile_assignment_dimensions()[: len(shape)])
    tiles = np.argsort(sharding.tile_assignment_devices()) // (devices // math.prod(grid))
    return Tiling(shape, grid, tuple(tiles.tolist()))


def op_sharding_of(tensor: Tensor, devices: int) -> bytes:
    if not tensor.axes:
        return REPLICATED
    # Cut the device index at the edges of every axis; what no axis covers is replication.
    edges = {1, devices, *(e for a in tensor.axes for e in (a.stride, a.stride * a.size))}
    digits = [
        Axis(low, high // low) for high, low in itertools.pairwise(sorted(edges, reverse=True))
    ]
    used = [digits.index(axis) for axis in tensor.axes]
    replicas = devices // math.prod(tensor.grid)
    sharding = xla_client.HloSharding.iota_tile(
        [*tensor.grid, replicas] if replicas > 1 else tensor.grid,
        [digit.size for digit in digits],
        [*used, *(i for i in range(len(digits)) if i not in used)],
        [xla_client.OpSharding.Type.REPLICATED] if replicas > 1 else [],
    )
    return serialize(sharding.to_proto())
