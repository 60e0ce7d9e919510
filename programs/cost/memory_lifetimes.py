"""Gives each stored value a buffer, and each buffer the steps during which it is held."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from byways.programs.cost.fusion import Kernel, Plan
from byways.programs.cost.ir import Op, Tensor
from byways.programs.cost.kinds import ELEMENTWISE, MATMULS, UPDATES, VIEWS
from byways.programs.cost.memory_layouts import Layouts, padded_bytes, unchanged_carries
from byways.programs.cost.memory_schedule import compact_order, hidden_transfers, loops_first

# A kernel with one of these reads elements after it has written others, so it is never in place.
_REORDERING = MATMULS | {"copy", "reverse", "transpose"}


@dataclass(eq=False, kw_only=True, slots=True)
class Lifetime:
    """A buffer in HBM, with the first and last steps during which it is held."""

    tensor: Tensor  # the first value to lie in it
    size_bytes: int
    op: Op  # that makes it
    first: int
    last: int
    is_overwritten: bool = False  # by a later value


class Walk:
    """Steps through a program's kernels, and once through each loop's, collecting `lifetimes`.

    With `overlap` it follows the scheduler that spends memory to hide transfers. Without, it
    follows the one that saves memory.
    """

    def __init__(self, layouts: Layouts, on_host: Collection[Tensor], *, overlap: bool) -> None:
        self.layouts = layouts
        self.on_host = on_host
        self.overlap = overlap
        self.ops: list[Op] = []  # the main operation of each step so far
        self.lifetimes: list[Lifetime] = []

    @property
    def steps(self) -> int:
        return len(self.ops)

    def program(self, plan: Plan, donated: Collection[Tensor]) -> dict[Tensor, Lifetime]:
        """Returns the buffer of each value of the outermost block that has one."""
        kernels = compact_order(plan)
        if self.overlap:
            kernels = loops_first(kernels)
        block = _BlockWalk(self, plan, kernels, writable=donated)
        block.run()
        return block.buffers

    def inner(self, plan: Plan) -> None:
        """A loop's or a branch's results have their room already, in the block outside."""
        start = len(self.lifetimes)
        block = _BlockWalk(self, plan, compact_order(plan), writable=plan.block.arguments)
        block.run()
        results = {block.buffers.get(tensor) for tensor in plan.block.results}
        self.lifetimes[start:] = [
            life for life in self.lifetimes[start:] if life.is_overwritten or life not in results
        ]

    def allocate(self, tensor: Tensor, size_bytes: int, op: Op) -> Lifetime:
        lifetime = Lifetime(
            tensor=tensor, size_bytes=size_bytes, op=op, first=self.steps, last=self.steps
        )
        if tensor not in self.on_host:
            self.lifetimes.append(lifetime)
        return lifetime


class _BlockWalk:
    """One block's part of a `Walk`. It may overwrite those of its arguments that are `writable`."""

    def __init__(
        self, walk: Walk, plan: Plan, kernels: Sequence[Kernel], writable: Collection[Tensor]
    ) -> None:
        self._walk = walk
        self._plan = plan
        self._kernels = kernels
        self._writable = set(writable)
        self._views = [_views(kernel, walk) for kernel in kernels]
        self._casts = [dict(_hoisted_casts(kernel)) for kernel in kernels]
        self._owners: dict[Tensor, Tensor] = {}  # for a view, the value whose bytes it is
        for views in self._views:
            self._owners |= {view: self._owner(tensor) for view, tensor in views.items()}
        self._last_reads = {
            self._owner(tensor): index
            for index, kernel in enumerate(kernels)
            for tensor in kernel.inputs
        }
        self._last_reads |= {self._owner(tensor): len(kernels) for tensor in plan.block.results}
        self._reduced = {t for k in kernels if k.root.kind == "reduce" for t in k.inputs}
        self._narrowed: dict[Tensor, Lifetime] = {}
        self.buffers: dict[Tensor, Lifetime] = {}

    def run(self) -> None:
        starts = []
        for index, kernel in enumerate(self._kernels):
            starts.append(self._walk.steps)
            held = self._start(index, kernel)
            for plan in kernel.plans:
                self._walk.inner(plan)
            for lifetime in held:
                lifetime.last = self._walk.steps
            self._walk.ops.append(kernel.matmul or kernel.root)
        for tensor in self._plan.block.results:
            if tensor in self.buffers:
                self.buffers[tensor].last = self._walk.steps - 1
        if self._walk.overlap:
            self._hide_transfers(starts)

    def _owner(self, tensor: Tensor) -> Tensor:
        return self._owners.get(tensor, tensor)

    def _start(self, index: int, kernel: Kernel) -> list[Lifetime]:
        """Allocates what the kernel writes, and returns all the buffers that it uses."""
        walk = self._walk
        root = kernel.root
        casts = self._casts[index]
        views = self._views[index]
        scratch = walk.layouts.scratch(kernel)
        read = [t for t in kernel.inputs if t not in casts]
        held = [self.buffers[tensor] for tensor in read if tensor in self.buffers]
        held += [walk.allocate(tensor, size, root) for tensor, size in scratch.items()]
        held += [self._narrow(stack, cast) for stack, cast in casts.items()]
        overwritten = _in_place(kernel, [t for t in read if self._can_overwrite(t, index)])
        if root.kind in ELEMENTWISE and root.outputs[0] in self._reduced:
            overwritten = {}  # XLA makes the reduction a second result, and then shares no buffer
        for tensor in root.outputs:
            source = views.get(tensor) or overwritten.get(tensor)
            if source is None:
                size_bytes = walk.layouts.size_bytes(tensor)
                self.buffers[tensor] = walk.allocate(tensor, size_bytes, root)
                held.append(self.buffers[tensor])
            elif source in self.buffers:
                self.buffers[tensor] = self.buffers[source]
                self.buffers[tensor].is_overwritten |= tensor not in views
            elif tensor not in views:
                self._writable.add(tensor)
        return held

    def _can_overwrite(self, tensor: Tensor, index: int) -> bool:
        owner = self._owner(tensor)
        is_own = owner in self._writable or owner in self.buffers
        return is_own and self._last_reads[owner] == index

    def _narrow(self, stack: Tensor, cast: Op) -> Lifetime:
        """One narrow copy of a stack serves all the loops that need it."""
        if stack not in self._narrowed:
            narrow = replace(stack, dtype=cast.outputs[0].dtype)
            size_bytes = padded_bytes(narrow.dtype, narrow.shape)
            self._narrowed[stack] = self._walk.allocate(narrow, size_bytes, cast)
        return self._narrowed[stack]

    def _hide_transfers(self, starts: Sequence[int]) -> None:
        """A transfer's operand and result are both held during the matmul that hides it."""
        steps = dict(zip(self._kernels, starts, strict=True))
        for transfer, matmul in hidden_transfers(self._kernels).items():
            for tensor in (*transfer.root.inputs, *transfer.root.outputs):
                if lifetime := self.buffers.get(tensor):
                    lifetime.first = min(lifetime.first, steps[matmul])
                    lifetime.last = max(lifetime.last, steps[matmul])


def _hoisted_casts(kernel: Kernel) -> Iterator[tuple[Tensor, Op]]:
    """Where a loop narrows each slice of a stack of weights, XLA narrows the whole stack first."""
    if kernel.root.kind != "while":
        return
    body = kernel.root.blocks[1]
    stacks = {inner: outer for outer, inner in unchanged_carries(kernel.root)}
    stacks |= {tensor: tensor for tensor in body.captured}
    sliced: dict[Tensor, Tensor] = {}  # each slice's stack
    for op in body.ops:
        if op.kind == "dynamic_slice" and op.inputs[0] in stacks:
            sliced[op.outputs[0]] = stacks[op.inputs[0]]
        elif op.kind in VIEWS and op.inputs[0] in sliced:
            sliced[op.outputs[0]] = sliced[op.inputs[0]]
        elif (
            op.kind == "convert"
            and op.inputs[0] in sliced
            and op.outputs[0].size_bytes < op.inputs[0].size_bytes
        ):
            yield sliced[op.inputs[0]], op


def _views(kernel: Kernel, walk: Walk) -> dict[Tensor, Tensor]:
    """The results that are an input's bytes, unchanged, each with that input."""
    root = kernel.root
    stays = root.kind == "to_device" and root.inputs[0] not in walk.on_host
    if stays or walk.layouts.is_view(kernel) or root.kind == "halo":
        return {root.outputs[0]: kernel.inputs[0]}
    pads_nothing = root.kind == "pad" and root.inputs[0].shape == root.outputs[0].shape
    if pads_nothing and root.inputs[0] in kernel.inputs:
        return {root.outputs[0]: root.inputs[0]}
    if root.kind == "optimization_barrier":
        return dict(zip(root.outputs, root.inputs, strict=True))
    if root.kind == "while":
        body = root.blocks[1]
        carried = zip(root.outputs, root.inputs, body.arguments, body.results, strict=True)
        return {end: start for end, start, argument, result in carried if argument is result}
    return {}


def _in_place(kernel: Kernel, dying: list[Tensor]) -> dict[Tensor, Tensor]:
    """The results that overwrite an input, each with that input. Nothing later reads `dying`."""
    root = kernel.root
    if root.kind in ("while", "all_reduce") or root.kind in UPDATES:
        # By input first, since an input that is passed twice can be overwritten only once.
        results = dict(zip(root.inputs, root.outputs, strict=False))
        return {results[tensor]: tensor for tensor in dying if tensor in results}
    if aliases := root.attributes.get("aliases"):
        pairs = ((root.outputs[result], root.inputs[input_]) for result, input_ in aliases.items())
        return {result: tensor for result, tensor in pairs if tensor in dying}
    if root.kind in ELEMENTWISE and not any(op.kind in _REORDERING for op in kernel.ops):
        result = root.outputs[0]
        for tensor in dying:
            if tensor.size_bytes == result.size_bytes:
                return {result: tensor}
    return {}
