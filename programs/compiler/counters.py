"""Has a program count the trips of its loops and the branches that it takes, as one more result.

Each counted operation owns some slots of one vector: a loop its entries and its trips, and a
conditional one for each branch. Every block that holds such an operation returns its own vector.
"""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import sdy, stablehlo

from byways.programs.compiler import modules

COUNTER = "byways.counter"  # on an operation: its first slot

_WHILE = "stablehlo.while"
_CONDITIONALS = ("stablehlo.case", "stablehlo.if")
_MANUAL = "sdy.manual_computation"


def may_have_control_flow(code: bytes) -> bool:
    """Without parsing: a portable artifact lists the names of its kinds of operation."""
    return any(name in code for name in (b"while_v", b"case_v", b"if_v"))


def number_control_flow(module: Any, only: Collection[object] | None = None) -> int:
    """Gives loops and conditionals their slots. Returns how many slots there are."""
    slots = 0
    for op in modules.all_operations(module):
        if op.name == _WHILE or op.name in _CONDITIONALS:
            if only is None or slots in only:
                op.attributes[COUNTER] = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), slots)
            slots += len(op.regions)
    return slots


def add_counts_result(module: Any, slots: int) -> None:
    _Counter(module, slots).count_function("main")
    module.operation.verify()


class _Counter:
    """Threads the vector of counts out through calls, loops, conditionals and `shard_map`."""

    def __init__(self, module: Any, slots: int) -> None:
        self._symbols = ir.SymbolTable(module.operation)
        self._slots = slots
        self._type = ir.RankedTensorType.get((slots,), ir.IntegerType.get_signless(64))
        self._counts_in: dict[str, bool] = {}  # by function, once it has been rewritten

    def count_function(self, name: str) -> bool:
        """Returns whether the function has gained a result."""
        if name not in self._counts_in:
            function = self._symbols[name]
            block = function.regions[0].blocks[0]
            parts = self._count_block(block)
            self._counts_in[name] = bool(parts) or name == "main"
            if self._counts_in[name]:
                self._return_sum(block, parts)
                old = function.attributes["function_type"].value
                ports = modules.port_attributes(function, "res_attrs", len(old.results))
                modules.set_port_attributes(function, "res_attrs", [*ports, {}])
                new = ir.FunctionType.get(old.inputs, [*old.results, self._type])
                function.attributes["function_type"] = ir.TypeAttr.get(new)
        return self._counts_in[name]

    def _count_block(self, block: Any) -> list[Any]:
        """The vectors of those of its operations that count something."""
        found = (self._count_op(view.operation) for view in list(block.operations))
        return [counts for counts in found if counts is not None]

    def _count_op(self, op: Any) -> Any:
        if op.name == "func.call":
            is_counting = self.count_function(op.attributes["callee"].value)
            return self._with_one_more_result(op) if is_counting else None
        if op.name not in (_WHILE, _MANUAL, *_CONDITIONALS):
            return None
        slot = modules.integer(op, COUNTER) if COUNTER in op.attributes else None
        regions = list(op.regions)[1:] if op.name == _WHILE else op.regions
        blocks = [region.blocks[0] for region in regions]
        inner = list(map(self._count_block, blocks))
        if slot is None and not any(inner):
            return None
        if op.name == _WHILE:
            return self._count_loop(op, slot, inner[0])
        for branch, (block, parts) in enumerate(zip(blocks, inner, strict=True)):
            self._return_sum(block, parts, None if slot is None else slot + branch)
        return self._with_one_more_result(op)

    def _count_loop(self, op: Any, slot: int | None, inner: list[Any]) -> Any:
        condition, body = (region.blocks[0] for region in op.regions)
        condition.add_argument(self._type, op.location)
        so_far = body.add_argument(self._type, op.location)
        self._return_sum(body, [so_far, *inner], None if slot is None else slot + 1)
        with ir.InsertionPoint(op):
            entry = self._one_hot(slot)
        return self._with_one_more_result(op, [entry])

    def _return_sum(self, block: Any, parts: Sequence[Any], slot: int | None = None) -> None:
        end = block.operations[len(block.operations) - 1].operation
        with ir.InsertionPoint(end):
            total = self._one_hot(slot)
            for part in parts:
                total = stablehlo.add(total, part)
            ir.Operation.create(end.name, operands=[*end.operands, total])
        end.erase()

    def _one_hot(self, slot: int | None) -> Any:
        values = (np.arange(self._slots) == slot).astype(np.int64)
        return stablehlo.constant(ir.DenseElementsAttr.get(values, type=self._type.element_type))

    def _with_one_more_result(self, op: Any, more_operands: Sequence[Any] = ()) -> Any:
        attributes = {name: op.attributes[name] for name in op.attributes if name != COUNTER}
        for name in attributes.keys() & {"sdy.sharding", "out_shardings"}:
            attributes[name] = _with_replicated_vector(attributes[name], op)
        with ir.InsertionPoint(op):
            new = ir.Operation.create(
                op.name,
                results=[*op.results.types, self._type],
                operands=[*op.operands, *more_operands],
                attributes=attributes,
                regions=len(op.regions),
                loc=op.location,
            )
        for old_region, new_region in zip(op.regions, new.regions, strict=True):
            old_region.blocks[0].append_to(new_region)
        *kept, counts = new.results
        for old_result, new_result in zip(op.results, kept, strict=True):
            old_result.replace_all_uses_with(new_result)
        op.erase()
        return counts


def _with_replicated_vector(per_value: Any, op: Any) -> Any:
    """Under `shard_map` the devices' counts may differ. Each keeps its own, and all are read."""
    shardings = list(sdy.TensorShardingPerValueAttr(per_value).shardings)
    others = shardings or sdy.TensorShardingPerValueAttr(op.attributes["in_shardings"]).shardings
    whole = sdy.DimensionShardingAttr.get(axes=[], is_closed=True)
    mesh = sdy.TensorShardingAttr(others[0]).mesh_or_ref
    return sdy.TensorShardingPerValueAttr.get(
        [*shardings, sdy.TensorShardingAttr.get(mesh, [whole])]
    )
