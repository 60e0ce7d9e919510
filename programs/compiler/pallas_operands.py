"""Works out the integer operands that steer a Pallas kernel, such as a block mask or a grid's size.

The operations that lead from the program's constants to those operands are copied into a small
module, which XLA:CPU runs. Calls must have been inlined.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import numpy as np
from jaxlib import xla_client
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func, stablehlo
from numpy.typing import NDArray

from byways.programs.compiler import editing, modules

RANDOM_GROUPS = "a Pallas kernel's rows all belong to groups, and are spread among them at random"
NO_MORE_MASKED = "data, such as segment ids, masks out no more of a Pallas kernel's blocks"
FIRST_TRIP = "a Pallas kernel does in every trip of a loop what it does in the first"
LAST_SHARD = "a Pallas kernel does on every device what it does on the last"

_MAX_ELEMENTS = 2**22  # larger values are left as data
_UNCHANGED = (  # outside `shard_map` a value has its global shape, however it is sharded
    "sdy.all_gather",
    "sdy.all_slice",
    "sdy.all_to_all",
    "sdy.collective_permute",
    "sdy.reshard",
    "sdy.sharding_constraint",
    "stablehlo.optimization_barrier",
)
_NOT_LOCAL = (
    "stablehlo.all_",
    "stablehlo.collective_",
    "stablehlo.composite",
    "stablehlo.custom_call",
    "stablehlo.partition_id",
    "stablehlo.reduce_scatter",
    "stablehlo.replica_id",
    "sdy.",
    "func.",
)


@dataclass(frozen=True, kw_only=True)
class Operands:
    """The values of some operands of a kernel."""

    values: tuple[NDArray[np.int64] | None, ...]  # None for data
    assumptions: tuple[str, ...]


def evaluate(operands: Sequence[Any], rows: int) -> Operands:
    """`rows` is what the sizes of groups add up to, if the operands come from any."""
    if not operands:
        return Operands(values=(), assumptions=())
    with operands[0].context, ir.Location.unknown():
        module = ir.Module.create()
        main = func.FuncOp("main", ([], []), ip=ir.InsertionPoint(module.body))
        copier = _Copier(rows)
        with ir.InsertionPoint(main.add_entry_block()):
            copies = [copier.copy_if_shallow(operand) for operand in operands]
            known = [copy for copy in copies if copy is not None]
            func.ReturnOp(known)
        signature = ir.FunctionType.get([], [copy.type for copy in known])
        main.attributes["function_type"] = ir.TypeAttr.get(signature)
        text = module.operation.get_asm()
    try:
        results = iter(_run(text) if known else ())
    except RuntimeError:  # XLA:CPU lacks an operation, so the kernel is priced as if given data
        return Operands(values=(None,) * len(operands), assumptions=())
    return Operands(
        values=tuple(None if copy is None else next(results) for copy in copies),
        assumptions=tuple(sorted(copier.assumptions)) if known else (),
    )


@cache
def _client() -> Any:
    import jax  # noqa: F401  (which completes jaxlib's arrays; the controller has not loaded it)

    return xla_client.make_cpu_client(num_devices=1)


@lru_cache(maxsize=64)
def _run(module: str) -> tuple[NDArray[np.int64], ...]:
    client = _client()
    options = xla_client.CompileOptions()
    options.executable_build_options.debug_options.xla_backend_optimization_level = 0
    devices = xla_client.DeviceList(tuple(client.devices()))
    results = client.compile_and_load(module, devices, options).execute_sharded([])
    shards = results.disassemble_into_single_device_arrays()
    return tuple(np.asarray(shard).astype(np.int64) for (shard,) in shards)


class _Copier:
    """Copies the operations behind a value to the insertion point. Data has no copy."""

    def __init__(self, rows: int) -> None:
        self._rows = rows
        self._copies: dict[Any, Any] = {}
        self.assumptions: set[str] = set()

    def copy_if_shallow(self, value: Any) -> Any:
        try:
            return self._copy(value)
        except RecursionError:  # it lies behind much of a model
            return None

    def _copy(self, value: Any) -> Any:
        if value in self._copies:
            return self._copies[value]
        copy = None
        is_array = isinstance(value.type, ir.RankedTensorType)
        if is_array and math.prod(value.type.shape) <= _MAX_ELEMENTS:
            if isinstance(value.owner, ir.Block):
                copy = self._argument(ir.BlockArgument(value))
            else:
                copy = self._result(value.owner.operation, ir.OpResult(value).result_number)
            if copy is None and _is_group_sizes(value):
                copy = self._random_groups(value)
        self._copies[value] = copy
        return copy

    def _argument(self, argument: Any) -> Any:
        parent = argument.owner.owner.operation
        index = argument.arg_number
        if parent.name not in ("stablehlo.while", "sdy.manual_computation"):
            return None
        outer = self._copy(parent.operands[index])
        if outer is None:
            return None
        if parent.name == "stablehlo.while" and not _is_invariant(parent, index):
            self.assumptions.add(FIRST_TRIP)
        if outer.type == argument.type:
            return outer
        self.assumptions.add(LAST_SHARD)
        ends = outer.type.shape
        starts = [end - size for end, size in zip(ends, argument.type.shape, strict=True)]
        return stablehlo.slice(outer, starts, ends, [1] * len(ends))

    def _result(self, op: Any, index: int) -> Any:
        if op.name in _UNCHANGED or (op.name == "stablehlo.while" and _is_invariant(op, index)):
            return self._copy(op.operands[index])
        if op.name == "sdy.constant":
            return stablehlo.constant(op.attributes["value"])
        if op.name == "sdy.manual_computation":
            shard = self._copy(_returned(op.regions[0])[index])
            return None if shard is None else _tile(shard, op.results[index].type.shape)
        if op.name == "stablehlo.and" and str(op.result.type.element_type) == "i1":
            known = [copy for copy in map(self._copy, op.operands) if copy is not None]
            if len(known) == 1:
                self.assumptions.add(NO_MORE_MASKED)
                return known[0]
        nested = modules.all_operations(op)
        if any(inner.name.startswith(_NOT_LOCAL) for inner in nested):
            return None
        sources = {}
        for source in _outer_values(nested):
            sources[source] = self._copy(source)
            if sources[source] is None:
                return None
        copy = op.clone().operation
        for inner in modules.all_operations(copy):
            if "sdy.sharding" in inner.attributes:
                del inner.attributes["sdy.sharding"]
            for position, operand in enumerate(inner.operands):
                inner.operands[position] = sources.get(operand, operand)
        self._copies.update(zip(op.results, copy.results, strict=True))
        return copy.results[index]

    def _random_groups(self, sizes: Any) -> Any:
        """As balanced routing gives: nearly equal, but not cut at the edges of blocks."""
        self.assumptions.add(RANDOM_GROUPS)
        (groups,) = sizes.type.shape
        drawn = np.random.default_rng(0).multinomial(self._rows, np.full(groups, 1 / groups))
        drawn = drawn.astype(editing.dtype_of(sizes))
        return stablehlo.constant(ir.DenseElementsAttr.get(drawn, type=sizes.type.element_type))


def _is_group_sizes(value: Any) -> bool:
    """Whether it is a list of integers of which the program takes the running sum."""
    if value.type.rank != 1 or not isinstance(value.type.element_type, ir.IntegerType):
        return False
    return any(use.owner.operation.name == "stablehlo.reduce_window" for use in value.uses)


def _tile(shard: Any, shape: Sequence[int]) -> Any:
    for axis, size in enumerate(shape):
        if size > shard.type.shape[axis]:
            shard = stablehlo.concatenate([shard] * (size // shard.type.shape[axis]), axis)
    return shard


def _returned(region: Any) -> Any:
    operations = region.blocks[0].operations
    return operations[len(operations) - 1].operands


def _is_invariant(loop: Any, index: int) -> bool:
    body = loop.regions[1]
    return bool(_returned(body)[index] == body.blocks[0].arguments[index])


def _outer_values(nested: Sequence[Any]) -> list[Any]:
    """What these operations use but do not define."""
    own = {result for op in nested for result in op.results}
    own |= {a for op in nested for region in op.regions for a in region.blocks[0].arguments}
    return [operand for op in nested for operand in op.operands if operand not in own]
