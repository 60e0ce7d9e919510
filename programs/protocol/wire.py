"""Converts between the protocol's messages and Byways' own descriptions."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from byways.cluster.errors import UnsupportedError
from byways.cluster.topology import Devices
from byways.programs.compiler import shardings
from byways.programs.dtypes import STRING, TOKEN, dtype_name, numpy_dtype, pack_strings
from byways.programs.graph import ArraySpec
from byways.programs.protocol.messages import Message, message_type, parse
from byways.programs.runtime.instructions import Shards
from byways.programs.tiling import Shape, Tiling, join_shards

_PREFIX = "xla::ifrt::"
_STRINGS = "ifrt.proto.StringArrayContents"


@cache
def _dtype_kinds() -> dict[str, int]:
    kinds = message_type("ifrt.DTypeProto").Kind.items()
    return {dtype_name(name.removeprefix("KIND_")): number for name, number in kinds}


@cache
def _dtype_of_kind(kind: int) -> str:
    name = {number: name for name, number in _dtype_kinds().items()}[kind]
    if name == "opaque":
        raise UnsupportedError("TPU devices hold no opaque arrays; put them on jax.devices('cpu')")
    return name


def read_dtype(dtype: Message) -> str:
    return _dtype_of_kind(dtype.kind)


def read_spec(message: Message) -> ArraySpec:
    """Reads any message that has a `dtype`, a `shape` and a `sharding`."""
    sharding = message.sharding.serialized_sharding
    dims = tuple(message.shape.dims)
    return _spec(read_dtype(message.dtype), dims, sharding.type_name, sharding.data)


@lru_cache(maxsize=4096)
def _spec(dtype: str, shape: Shape, type_name: str, data: bytes) -> ArraySpec:
    kind = type_name.removeprefix(_PREFIX)
    if kind not in ("SingleDeviceSharding", "HloSharding", "ConcreteEvenSharding"):
        raise UnsupportedError(f"{kind} is not supported; use jax.sharding.NamedSharding")
    sharding = parse(f"ifrt.{kind}Proto", data)
    single = kind == "SingleDeviceSharding"
    devices = (sharding.device_id,) if single else tuple(sharding.devices.device_ids)
    tiling = Tiling.replicated(shape, len(devices))
    if kind == "HloSharding":
        op_sharding = sharding.xla_op_sharding.SerializeToString()
        tiling = shardings.tiling_of(op_sharding, shape, len(devices))
    elif not single and tuple(sharding.shard_shape.dims) != shape:
        raise UnsupportedError(f"{kind} hides where shards lie; use jax.sharding.NamedSharding")
    if len(tiling.tiles) != len(devices) or min(shape, default=0) < 0:
        raise ValueError("the sharding does not fit the array or its devices")
    return ArraySpec(dtype, tiling, devices, sharding.memory_kind or "device")


def read_op_sharding(message: Message) -> bytes | None:
    """Of a message as for `read_spec`, if it has one."""
    sharding = message.sharding.serialized_sharding
    if sharding.type_name != f"{_PREFIX}HloSharding":
        return None
    data: bytes = parse("ifrt.HloShardingProto", sharding.data).xla_op_sharding.SerializeToString()
    return data


def write_spec(message: Message, spec: ArraySpec, op_sharding: bytes) -> None:
    message.dtype.kind = _dtype_kinds()[spec.dtype]
    message.shape.SetInParent()
    message.shape.dims.extend(spec.tiling.shape)
    serialized = message.sharding.serialized_sharding
    serialized.type_name, serialized.data = _sharding(spec.devices, spec.memory_kind, op_sharding)


@lru_cache(maxsize=1024)
def _sharding(devices: Devices, memory_kind: str, op_sharding: bytes) -> tuple[str, bytes]:
    kind = "SingleDeviceSharding" if len(devices) == 1 else "HloSharding"
    sharding = message_type(f"ifrt.{kind}Proto")(memory_kind=memory_kind)
    if len(devices) == 1:
        sharding.device_id = devices[0]
    else:
        sharding.devices.device_ids.extend(devices)
        sharding.xla_op_sharding.ParseFromString(op_sharding)
    return _PREFIX + kind, sharding.SerializeToString()


def write_attributes(message: Message, values: Mapping[str, float | list[int]]) -> None:
    for name, value in values.items():
        if isinstance(value, list):
            message.attributes[name].int64_list_value.elements.extend(value)
        elif isinstance(value, bool):
            message.attributes[name].bool_value = value
        elif isinstance(value, int):
            message.attributes[name].int64_value = value
        else:
            message.attributes[name].float_value = value


def read_strides(message: Message) -> Sequence[int] | None:
    return tuple(message.byte_strides.strides) if message.HasField("byte_strides") else None


def array_from_bytes(message: Message, data: bytes | bytearray) -> NDArray[Any]:
    """`message` gives the dtype, shape and strides, since arrays are sent as they lie in memory."""
    dtype = read_dtype(message.dtype)
    shape = tuple(message.shape.dims)
    if dtype == STRING:
        return pack_strings([s.decode() for s in parse(_STRINGS, bytes(data)).strings])
    if dtype == TOKEN or not math.prod(shape):
        return np.zeros((0,) if dtype == TOKEN else shape, numpy_dtype(dtype))
    return np.ndarray(shape, numpy_dtype(dtype), data, strides=read_strides(message))


def bytes_of(spec: ArraySpec, shards: Shards, strides: Sequence[int] | None) -> memoryview:
    """An array as the client reads it. With no `shards`, it is all zeros."""
    if spec.dtype == STRING:
        if len(shards) != 1:
            raise UnsupportedError("these strings were not computed; run without --shapes-only")
        return _strings_to_bytes(*shards.values())
    if spec.dtype == TOKEN:
        return memoryview(b"")
    if not shards:
        return _array_to_bytes(np.zeros(spec.tiling.shape, numpy_dtype(spec.dtype)), None)
    return _array_to_bytes(join_shards(spec.tiling, shards), strides)


def _array_to_bytes(array: NDArray[Any], strides: Sequence[int] | None) -> memoryview:
    if strides:
        array = array.transpose(sorted(range(array.ndim), key=lambda axis: -strides[axis]))
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def _strings_to_bytes(packed: NDArray[Any]) -> memoryview:
    texts = [text.encode() for text in json.loads(packed.tobytes())]
    return memoryview(message_type(_STRINGS)(strings=texts).SerializeToString())


def write_layout(message: Message, text: str, rank: int) -> None:
    """Fills in a `LayoutProto` from text such as `{1,0:T(8,128)(2,1)E(4)}`. None is row-major."""
    order, _, details = text.strip("{}").partition(":")
    message.tail_padding_alignment_in_elements = 1
    message.minor_to_major.extend(map(int, order.split(",")) if order else reversed(range(rank)))
    if tiles := re.match(r"T((?:\([\d,]+\))+)", details):
        for tile in re.findall(r"[\d,]+", tiles[1]):
            message.tiles.add(dimensions=map(int, tile.split(",")))
    if element_bits := re.search(r"E\((\d+)\)", details):
        message.element_size_in_bits = int(element_bits[1])
