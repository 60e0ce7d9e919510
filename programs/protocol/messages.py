"""The protocol's message types. jaxlib ships no .proto files, but its library embeds them."""

import importlib.util
import mmap
from functools import cache
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

from byways.cluster.errors import UnsupportedError

Message = Any  # the classes are made at run time

SERVICE = "xla.ifrt.proxy.GrpcIfrtService"

_ROOTS = (
    "xla/python/ifrt_proxy/common/grpc_ifrt_service.proto",
    "xla/python/ifrt_proxy/common/array_util.proto",
    "xla/python/ifrt/custom_call_program.proto",
    "xla/python/ifrt/sharding_serdes.proto",
    "xla/python/pjrt_ifrt/xla_sharding.proto",
    "xla/python/pjrt_ifrt/xla_compiler.proto",
)
_SYNTAX_FIELD = 12
_EDITION_FIELD = 14
_FIX = "install a jaxlib that Byways supports: pip install 'jax>=0.10.1,<0.13'"


@cache
def message_type(name: str) -> Any:
    """`name` is relative to the package `xla`."""
    return described_type(_ROOTS, f"xla.{name}")


def described_type(files: tuple[str, ...], full_name: str) -> Any:
    """Any type that jaxlib describes in `files`, or in those that they import."""
    return message_factory.GetMessageClass(_pool(files).FindMessageTypeByName(full_name))


def parse(name: str, data: bytes) -> Message:
    return message_type(name).FromString(data)


@cache
def _pool(roots: tuple[str, ...]) -> Any:
    pool = descriptor_pool.DescriptorPool()
    loaded = set()

    def load(library: mmap.mmap, name: str) -> None:
        if name not in loaded:
            loaded.add(name)
            descriptor = _find_descriptor(library, name)
            for dependency in descriptor.dependency:
                load(library, dependency)
            pool.Add(descriptor)

    with _library().open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        for root in roots:
            load(data, root)
    return pool


def _library() -> Path:
    spec = importlib.util.find_spec("jaxlib")
    for folder in (spec and spec.submodule_search_locations) or ():
        for path in Path(folder).glob("libjax_common.*"):
            return path
    raise UnsupportedError(f"jaxlib's libjax_common was not found; {_FIX}")


def _find_descriptor(library: mmap.mmap, name: str) -> descriptor_pb2.FileDescriptorProto:
    opening = descriptor_pb2.FileDescriptorProto(name=name).SerializeToString()
    start = library.find(opening, 0)
    while start >= 0:
        try:
            data = library[start : _descriptor_end(library, start)]
            descriptor = descriptor_pb2.FileDescriptorProto.FromString(data)
            if descriptor.package:
                return descriptor
        except (message.DecodeError, IndexError):
            pass  # the name also occurs in the descriptors that import it
        start = library.find(opening, start + 1)
    raise UnsupportedError(f"this jaxlib does not describe {name}; {_FIX}")


def _descriptor_end(library: mmap.mmap, position: int) -> int:
    """No length is stored, but fields come in rising order and the syntax or edition is last."""
    previous = 1
    last = _SYNTAX_FIELD
    while previous < last:
        tag, after_tag = _varint(library, position)
        number, wire_type = divmod(tag, 8)
        if not previous <= number <= last or wire_type not in (0, 2):
            break
        length, position = _varint(library, after_tag)
        if wire_type == 2:
            if number == _SYNTAX_FIELD and library[position : position + length] == b"editions":
                last = _EDITION_FIELD
            position += length
        previous = number
    return position


def _varint(library: mmap.mmap, position: int) -> tuple[int, int]:
    value = shift = 0
    while True:
        byte = library[position]
        value |= (byte & 0x7F) << shift
        position += 1
        shift += 7
        if byte < 0x80:
            return value, position
