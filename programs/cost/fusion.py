"""Groups operations into kernels, as XLA's fusion does. Only a kernel's results are stored."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from byways.cluster.calibration import MOST_TRANSCENDENTAL_REPEATS, RECOMPUTE_MARGIN, SCALAR_BYTES
from byways.cluster.chips import SUBLANES
from byways.programs.cost.ir import Block, Op, Tensor
from byways.programs.cost.kinds import (
    ELEMENTWISE,
    FUSIBLE,
    MATMULS,
    REDUCTIONS,
    SLICES,
    TRANSCENDENTAL,
    UPDATES,
    VIEWS,
)

# A ragged dot is a kernel of its own, into which nothing fuses.
_TAKES_PRODUCERS = (FUSIBLE | MATMULS | REDUCTIONS | UPDATES | {"gather"}) - {"ragged_dot"}
_EPILOGUE_KINDS = ELEMENTWISE | VIEWS | {"transpose"}
_VIEWS_IF_SAME_SIZE = ("convert", "broadcast_in_dim", "all_slice", "slice")


@dataclass(frozen=True, eq=False)
class Kernel:
    """Operations that run as one, in program order. The last one makes the results."""

    ops: tuple[Op, ...]
    plans: tuple["Plan", ...]  # one for each block of a loop or conditional

    @property
    def root(self) -> Op:
        return self.ops[-1]

    @cached_property
    def matmul(self) -> Op | None:
        """A kernel has one at most."""
        return next((op for op in self.ops if op.kind in MATMULS), None)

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
                    part = 0  # it is updated in place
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
    """A block as the kernels that run it, in order."""

    block: Block
    kernels: tuple[Kernel, ...]

    def walk(self) -> Iterator["Plan"]:
        """This plan, and those of the loops and conditionals within it."""
        yield self
        for kernel in self.kernels:
            for plan in kernel.plans:
                yield from plan.walk()


def fuse(block: Block) -> Plan:
    block = _with_copies(block)
    fuser = _Fuser(block)
    for op in reversed(block.ops):
        fuser.place(op)
    kernels = (
        Kernel(ops=tuple(reversed(ops)), plans=tuple(map(fuse, root.blocks)))
        for root, ops in reversed(fuser.members.items())
    )
    return Plan(block, tuple(kernels))


def _with_copies(block: Block) -> Block:
    """Marks the reshapes of a matmul's result that move its bytes, as the kind `copy`.

    They join or cut rows in fewer pieces than a tile has rows, as when gates come in pairs.
    """
    products = {op.outputs[0] for op in block.ops if op.kind in MATMULS}

    def moves_bytes(op: Op) -> bool:
        if op.kind != "reshape" or op.inputs[0] not in products:
            return False
        joined, cut = sorted((op.inputs[0].shape, op.outputs[0].shape), key=len)
        return len(cut) > 2 and joined[:-1] == cut[:-2] and 1 < cut[-2] < SUBLANES

    ops = tuple(replace(op, kind="copy") if moves_bytes(op) else op for op in block.ops)
    return replace(block, ops=ops)


class _Fuser:
    """Puts a block's operations into kernels, from the last to the first.

    A kernel is known by its root. An operation joins the kernels that read it, or roots its own.
    """

    def __init__(self, block: Block) -> None:
        uses = Counter(tensor for op in block.ops for tensor in set(op.reads))
        uses.update(block.results)
        self._epilogues = _epilogues(block, uses)
        self._cheap = _cheap_ops(block, uses, self._epilogues)
        copies = _copies(block, uses)
        self._cheap -= copies
        self._stored = set(block.results)
        self._stored.update(op.outputs[0] for op in block.ops if op.kind == "ragged_dot")
        self._stored.update(op.outputs[0] for op in copies)
        self._sliced: set[Tensor] = set()  # what a kernel reads only in parts
        self._readers: dict[Tensor, set[Op]] = defaultdict(set)  # the kernels that read each value
        self._with_matmul: set[Op] = set()
        self.members: dict[Op, list[Op]] = {}  # of each kernel, last first

    def place(self, op: Op) -> None:
        readers = {root for tensor in op.outputs for root in self._readers[tensor]}
        is_stored = not self._stored.isdisjoint(op.outputs)
        if not (readers or is_stored or op.kind == "custom_call"):
            return  # nothing needs it
        if is_stored and op in self._cheap:  # its readers still recompute it
            roots = readers | {op}
        elif not is_stored and self._can_join(op, readers):
            roots = readers
        else:
            roots = {op}
        for root in roots:
            self.members.setdefault(root, []).append(op)
        if op.kind in MATMULS:
            self._with_matmul |= roots
        is_slice = op.kind in ("slice", "dynamic_slice") and not _is_view(op)
        if is_slice or (op not in roots and not self._sliced.isdisjoint(op.outputs)):
            self._sliced.update(op.inputs)
        for index, tensor in enumerate(op.reads):
            is_updated_in_place = index == 0 and op.kind in UPDATES
            if is_updated_in_place or not _takes_producers(op):
                self._stored.add(tensor)
            else:
                self._readers[tensor] |= roots

    def _can_join(self, op: Op, readers: set[Op]) -> bool:
        if op.kind in MATMULS or op in self._epilogues:  # a kernel holds one matmul at most
            is_whole = op.outputs[0] not in self._sliced
            return is_whole and len(readers) == 1 and self._with_matmul.isdisjoint(readers)
        if op.kind == "copy":  # into the conversion that ends it
            return True
        if op.kind in TRANSCENDENTAL and len(readers) > MOST_TRANSCENDENTAL_REPEATS:
            return False
        return op.kind in FUSIBLE and (len(readers) == 1 or op in self._cheap)


def _takes_producers(op: Op) -> bool:
    if op.kind == "copy":  # measured: behind a leading dimension of 1, the matmul does the copy
        return op.inputs[0].shape[0] == 1
    return op.kind in _TAKES_PRODUCERS


def _copies(block: Block, uses: Counter[Tensor]) -> set[Op]:
    """The last operation of each copy, which takes in a conversion that follows it."""
    last = {op.outputs[0]: op for op in block.ops if op.kind == "copy"}
    for op in block.ops:
        if op.kind == "convert" and op.inputs[0] in last and uses[op.inputs[0]] == 1:
            last[op.inputs[0]] = op
    return set(last.values())


def _epilogues(block: Block, uses: Counter[Tensor]) -> set[Op]:
    """The operations that finish off a matmul's result before it is stored."""
    products: set[Tensor] = set()
    epilogues = set()
    for op in block.ops:
        if op.kind in MATMULS - {"ragged_dot"}:
            products.add(op.outputs[0])
        elif op.kind in _EPILOGUE_KINDS:
            follows_matmul = any(tensor in products and uses[tensor] == 1 for tensor in op.inputs)
            widens = op.kind == "convert" and op.outputs[0].size_bytes > op.inputs[0].size_bytes
            if follows_matmul and not widens:
                products.add(op.outputs[0])
                epilogues.add(op)
    return epilogues


def _cheap_ops(block: Block, uses: Counter[Tensor], epilogues: set[Op]) -> set[Op]:
    """The operations that are cheaper to repeat than to store."""
    # For each value that will be fused: the bytes of each stored value that computing it reads.
    sources: dict[Tensor, dict[Tensor, float]] = {}
    cheap = set()
    for op in block.ops:
        if op.kind not in FUSIBLE or op in epilogues:
            continue
        result = op.outputs[0]
        share = result.elements / max(op.inputs[0].elements, 1) if op.kind in SLICES else 1
        read_bytes = {
            source: size_bytes * share
            for tensor in op.inputs
            for source, size_bytes in sources.get(tensor, {tensor: tensor.size_bytes}).items()
        }
        if sum(read_bytes.values()) <= RECOMPUTE_MARGIN * result.size_bytes + SCALAR_BYTES:
            cheap.add(op)
        if op in cheap or uses[result] == 1:
            sources[result] = read_bytes
    return cheap


def _is_view(op: Op) -> bool:
    if op.kind in _VIEWS_IF_SAME_SIZE:
        return op.inputs[0].size_bytes == op.outputs[0].size_bytes
    return op.kind in VIEWS
