"""A partitioned program as plain data: what one device does, with calls inlined."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from byways.cluster.topology import Ints
from byways.programs.dtypes import size_bytes
from byways.programs.tiling import Shape, Tiling

_HOST_CALLBACK = re.compile(r"xla_ffi_\w*python_cpu_callback")


class Axis(NamedTuple):
    """A mesh axis, or part of one. Device i's index along it is `i // stride % size`."""

    stride: int
    size: int


Sharding = tuple[tuple[Axis, ...], ...]  # the axes of each dimension, major first


@dataclass(frozen=True, eq=False)
class Tensor:
    """One value of the program. Two tensors are the same only if they are the same object."""

    dtype: str
    global_shape: Shape
    sharding: Sharding
    constant: int | None = None  # set for an integer scalar that is known

    @cached_property
    def grid(self) -> Shape:
        """How many parts each dimension is cut into."""
        return tuple(math.prod(axis.size for axis in axes) for axes in self.sharding)

    @cached_property
    def shape(self) -> Shape:
        """The shape of one device's shard."""
        return tuple(-(-n // parts) for n, parts in zip(self.global_shape, self.grid, strict=True))

    @cached_property
    def elements(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def size_bytes(self) -> int:
        return size_bytes(self.dtype, self.shape)

    @cached_property
    def axes(self) -> tuple[Axis, ...]:
        return tuple(axis for axes in self.sharding for axis in axes)

    def tiling(self, devices: int) -> Tiling:
        tiles = np.zeros(devices, dtype=np.int64)
        for axis in self.axes:
            tiles = tiles * axis.size + np.arange(devices) // axis.stride % axis.size
        return Tiling(self.global_shape, self.grid, tuple(tiles.tolist()))


@dataclass(frozen=True, eq=False)
class Op:
    """One operation of the program.

    `kind` is its StableHLO or Shardy name with no dialect, `source` is the user's line, and
    `scope` is JAX's name stack. `attributes` has those that `compiler.reader` keeps. The blocks of
    a `while` are its condition and its body, and those of a conditional are its branches.
    """

    kind: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    blocks: tuple["Block", ...] = ()
    source: str = ""
    scope: str = ""

    @property
    def name(self) -> str:
        """A custom call's target, or any other operation's kind."""
        name: str = self.attributes.get("target", self.kind)
        return name

    @property
    def is_host_callback(self) -> bool:
        return _HOST_CALLBACK.fullmatch(self.name) is not None

    @cached_property
    def reads(self) -> tuple[Tensor, ...]:
        """Its inputs, and then the outer values that its blocks use."""
        return (*self.inputs, *dict.fromkeys(t for block in self.blocks for t in block.captured))


@dataclass(frozen=True, eq=False)
class Block:
    """Operations in order: a program's body, a loop's condition or body, or a branch."""

    arguments: tuple[Tensor, ...]
    ops: tuple[Op, ...]
    results: tuple[Tensor, ...]

    @cached_property
    def captured(self) -> tuple[Tensor, ...]:
        """The outer values that it uses without taking them as arguments."""
        own = {*self.arguments, *(tensor for op in self.ops for tensor in op.outputs)}
        used = (*(tensor for op in self.ops for tensor in op.reads), *self.results)
        return tuple(dict.fromkeys(tensor for tensor in used if tensor not in own))

    @cached_property
    def given(self) -> frozenset[Tensor]:
        """The values that exist before the block starts."""
        return frozenset((*self.arguments, *self.captured))

    def walk(self) -> Iterator[Op]:
        """Its operations, and those of the blocks within it."""
        for op in self.ops:
            yield op
            for block in op.blocks:
                yield from block.walk()


@dataclass(frozen=True)
class Port:
    """An argument or a result of a program."""

    tensor: Tensor
    memory_kind: str
    donated: bool  # and a result reuses it; any other argument stays alive
    minor_to_major: Shape
    name: str = ""

    @property
    def on_device(self) -> bool:
        return self.memory_kind == "device"


@dataclass(frozen=True)
class Program:
    """A jitted function after partitioning, as each of its `devices` runs it."""

    name: str
    devices: int
    arguments: tuple[Port, ...]
    results: tuple[Port, ...]
    body: Block
    caveats: tuple[str, ...] = ()  # what could not be read, and so goes unpriced

    def without_body(self, error: Exception) -> "Program":
        """The same signature around one opaque operation, for a body that `error` came from."""
        arguments = tuple(port.tensor for port in self.arguments)
        results = tuple(port.tensor for port in self.results)
        whole = Op("custom_call", arguments, results, {"target": f"all of {self.name}"})
        caveat = f"the operations of {self.name}, because of {describe(error)}"
        body = Block(arguments, (whole,), results)
        return replace(self, body=body, caveats=(*self.caveats, caveat))


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error)[:200]}"


def groups_along(axes: tuple[Axis, ...], devices: int) -> Ints:
    """The sets of devices that differ only along `axes`, one per row, as positions."""
    positions = np.arange(devices)
    first = positions - sum(positions // a.stride % a.size * a.stride for a in axes)
    return np.argsort(first, kind="stable").reshape(-1, math.prod(axis.size for axis in axes))
