"""Keeps a gather or scatter on each device's own shard when its indices count along that shard.

In `x.at[jnp.arange(batch)[:, None], columns]`, row i of the indices touches only row i of `x`.
XLA's partitioner sees that, and communicates nothing. Shardy gathers the whole batch.
"""

from dataclasses import replace

from byways.programs.cost.ir import Axis, Block, Op, Tensor
from byways.programs.cost.kinds import FUSIBLE


def keep_indexing_local(block: Block) -> Block:
    return _Rewriter().block(block)


class _Rewriter:
    """Walks a program in order, following which values come from an `iota` and no data."""

    def __init__(self) -> None:
        self._producers: dict[Tensor, Op] = {}
        self._fixed: set[Tensor] = set()  # known without any data
        self._counting: set[Tensor] = set()  # fixed and made from an iota, or holding such a column

    def block(self, block: Block) -> Block:
        ops = []
        for op in block.ops:
            self._follow(op)
            if op.blocks:
                op = replace(op, blocks=tuple(map(self.block, op.blocks)))
            elif op.kind == "gather":
                op = self._gather(op)
            elif op.kind == "scatter":
                op = self._scatter(op)
            elif op.kind == "all_reduce":
                *first, op = self._sum(op)
                ops += first
            elif op.kind == "all_slice":
                op = self._slice(op)
            ops.append(op)
        return replace(block, ops=tuple(ops))

    def _follow(self, op: Op) -> None:
        self._producers.update(dict.fromkeys(op.outputs, op))
        if op.kind == "while":
            body = op.blocks[1]
            for start, argument, result in zip(
                op.inputs, body.arguments, body.results, strict=True
            ):
                if result is argument:
                    self._copy(start, argument)
        elif op.kind == "optimization_barrier":
            for before, after in zip(op.inputs, op.outputs, strict=True):
                self._copy(before, after)
        elif op.kind in FUSIBLE:
            is_fixed = self._fixed.issuperset(op.inputs)
            if is_fixed:
                self._fixed.update(op.outputs)
            keeps_count = is_fixed or op.kind == "concatenate"
            if op.kind == "iota" or (keeps_count and not self._counting.isdisjoint(op.inputs)):
                self._counting.update(op.outputs)

    def _copy(self, original: Tensor, copy: Tensor) -> None:
        for values in (self._fixed, self._counting):
            if original in values:
                values.add(copy)

    def _shard_of(self, tensor: Tensor) -> Tensor:
        """What an all-gather made `tensor` from, or else itself."""
        producer = self._producers.get(tensor)
        return producer.inputs[0] if producer and producer.kind == "all_gather" else tensor

    def _is_local(self, operand: Tensor, indices: Tensor) -> bool:
        """Whether indices that count, beside some that are data, are cut as the operand is."""
        counts = indices in self._counting and indices not in self._fixed
        return counts and bool(indices.axes) and _cuts(indices) <= _cuts(operand)

    def _gather(self, op: Op) -> Op:
        operand, indices = self._shard_of(op.inputs[0]), op.inputs[1]
        return replace(op, inputs=(operand, indices)) if self._is_local(operand, indices) else op

    def _sum(self, op: Op) -> list[Op]:
        """Shardy may instead look every index up in every shard, and sum what they found."""
        gather = self._producers.get(op.inputs[0])
        if gather is None or gather.kind != "gather":
            return [op]
        operand, indices = gather.inputs[0], self._shard_of(gather.inputs[1])
        found = op.outputs[0]
        is_whole_sum = set(op.attributes.get("axes", ())) == set(indices.axes)
        batch_comes_first = found.global_shape[:1] == indices.global_shape[:1]
        if not (self._is_local(operand, indices) and is_whole_sum and batch_comes_first):
            return [op]
        own = replace(found, sharding=(indices.axes, *found.sharding[1:]))
        self._producers[found] = replace(op, kind="all_gather", inputs=(own,))
        return [replace(gather, inputs=(operand, indices), outputs=(own,)), self._producers[found]]

    def _slice(self, op: Op) -> Op:
        """Cutting what was just gathered gives back the shard."""
        shard = self._shard_of(op.inputs[0])
        if shard.sharding != op.outputs[0].sharding:
            return op
        return replace(op, kind="view", inputs=(shard,))

    def _scatter(self, op: Op) -> Op:
        if len(op.outputs) > 1:
            return op
        operand, indices, updates = op.inputs[0], *map(self._shard_of, op.inputs[1:])
        if not self._is_local(operand, indices):
            return op
        return replace(op, inputs=(operand, indices, updates))


def _cuts(tensor: Tensor) -> set[tuple[int, tuple[Axis, ...]]]:
    """The length and the mesh axes of each dimension that is cut."""
    dimensions = zip(tensor.global_shape, tensor.sharding, strict=True)
    return {(length, axes) for length, axes in dimensions if axes}
