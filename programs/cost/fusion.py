"""Groups operations into kernels, as XLA's fusion does. Only a kernel's results are stored."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from byways.programs.cost.ir import Block, Op, Tensor
from byways.programs.cost.kinds import (
    ELEMENTWISE,
    FUSIBLE,
    MATMULS,
    REDUCTIONS,
    SLICES,
    UPDATES,
    VIEWS,
)

_TAKES_PRODUCERS = FUSIBLE | MATMULS | REDUCTIONS | UPDATES | {"gather"}
_RECOMPUTE_MARGIN = 1.1  # a value is recomputed if its sources are at most this much larger


@dataclass(frozen=True, eq=False)
class Kernel:
    """`ops` are in program order, and the last one makes the results."""

    ops: tuple[Op, ...]
    plans: tuple["Plan", ...]  # one for each block of a loop or conditional

    @property
    def root(self) -> Op:
        return self.ops[-1]

    @cached_property
    def shares(self) -> Mapping[Tensor, float]:
        """The share of each value that the kernel reads or computes. A slice needs only a part."""
        shares = defaultdict(float, dict.fromkeys(self.root.outputs, 1.0))
        for op in reversed(self.ops):
            share = shares[op.outputs[0]] if op.outputs else 1.0
            for index, tensor in enumerate(op.reads):
                part = share
                if index == 0 and op.kind in SLICES | {"gather"}:
                    part *= op.outputs[0].elements / max(tensor.elements, 1)
                elif index == 0 and op.kind in UPDATES:
                    part = 0
                shares[tensor] = min(1.0, shares[tensor] + part)
        return shares

    @cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        made = {tensor for op in self.ops for tensor in op.outputs}
        return tuple(dict.fromkeys(t for op in self.ops for t in op.reads if t not in made))

    @cached_property
    def is_view(self) -> bool:
        """Whether its result is its input's own bytes."""
        return bool(self.inputs) and all(map(_is_view, self.ops))


@dataclass(frozen=True, eq=False)
class Plan:
    block: Block
    kernels: tuple[Kernel, ...]


def fuse(block: Block) -> Plan:
    cheap, epilogues = _classify(block)
    stored = set(block.results)
    readers: dict[Tensor, set[Op]] = defaultdict(set)  # the roots of the kernels that read it
    members: dict[Op, list[Op]] = {}  # by root, in reverse order
    has_matmul: set[Op] = set()
    for op in reversed(block.ops):
        roots = {root for tensor in op.outputs for root in readers[tensor]}
        is_stored = not stored.isdisjoint(op.outputs)
        if not (roots or is_stored or op.kind == "custom_call"):
            continue
        heavy = op.kind in MATMULS or op in epilogues  # a kernel holds one matmul at most
        if heavy:
            joins = len(roots) == 1 and has_matmul.isdisjoint(roots)
        else:
            joins = op.kind in FUSIBLE and (len(roots) == 1 or op in cheap)
        if is_stored and op in cheap:  # stored for those that need it, and recomputed for the rest
            for root in roots:
                members[root].append(op)
            roots, members[op] = roots | {op}, [op]
        elif is_stored or not joins:
            roots, members[op] = {op}, [op]
        else:
            for root in roots:
                members[root].append(op)
        if op.kind in MATMULS:
            has_matmul |= roots
        for index, tensor in enumerate(op.reads):
            if op.kind not in _TAKES_PRODUCERS or (index == 0 and op.kind in UPDATES):
                stored.add(tensor)
            else:
                readers[tensor] |= roots
    kernels = (
        Kernel(tuple(reversed(ops)), tuple(map(fuse, root.blocks)))
        for root, ops in reversed(members.items())
    )
    return Plan(block, tuple(kernels))


def _classify(block: Block) -> tuple[set[Op], set[Op]]:
    """Operations that are cheaper to repeat than to store, and those that finish off a matmul."""
    uses = Counter(tensor for op in block.ops for tensor in set(op.reads)) + Counter(block.results)
    sources: dict[Tensor, dict[Tensor, float]] = {}  # of each fusible value, with the bytes read
    products: set[Tensor] = set()
    cheap, epilogues = set(), set()
    for op in block.ops:
        if op.kind in MATMULS:
            products.add(op.outputs[0])
        if op.kind not in FUSIBLE:
            continue
        result = op.outputs[0]
        follows = any(tensor in products and uses[tensor] == 1 for tensor in op.inputs)
        widens = op.kind == "convert" and result.size_bytes > op.inputs[0].size_bytes
        if follows and not widens and op.kind in ELEMENTWISE | VIEWS | {"transpose"}:
            products.add(result)
            epilogues.add(op)
            continue
        share = result.elements / max(op.inputs[0].elements, 1) if op.kind in SLICES else 1
        needed = {
            source: size * share
            for tensor in op.inputs
            for source, size in sources.get(tensor, {tensor: tensor.size_bytes}).items()
        }
        if sum(needed.values()) <= _RECOMPUTE_MARGIN * result.size_bytes + 64:
            cheap.add(op)
        if op in cheap or uses[result] == 1:
            sources[result] = needed
    return cheap, epilogues


def _is_view(op: Op) -> bool:
    same = ("convert", "broadcast_in_dim", "all_slice", "slice")
    return op.kind in VIEWS or (
        op.kind in same and op.inputs[0].size_bytes == op.outputs[0].size_bytes
    )
