"""The orders in which XLA may run a block's kernels, as far as they change what is held in HBM."""

from collections.abc import Sequence

from byways.programs.cost.fusion import Kernel, Plan
from byways.programs.cost.ir import Tensor
from byways.programs.cost.kinds import COLLECTIVES, MATMULS, OFFLOADS

_FETCHES = frozenset(("all_gather", "to_device"))  # these start early
_SENDS = (COLLECTIVES | OFFLOADS) - _FETCHES  # and these end late


def _is_heavy(kernel: Kernel) -> bool:
    """Whether a transfer can hide behind it."""
    return kernel.matmul is not None or kernel.root.name == "tpu_custom_call"


def compact_order(plan: Plan) -> list[Kernel]:
    """Program order, except that what needs only the block's inputs waits for its first reader."""
    waiting: dict[Tensor, Kernel] = {}
    early = set(plan.block.given)
    ordered: dict[Kernel, None] = {}

    def run(kernel: Kernel) -> None:
        stack = [kernel]
        while stack:
            needed = (waiting[t] for t in stack[-1].inputs if t in waiting)
            if first := next((other for other in needed if other not in ordered), None):
                stack.append(first)
            else:
                ordered[stack.pop()] = None

    for kernel in plan.kernels:
        if early.issuperset(kernel.inputs) and not (kernel.plans or _is_heavy(kernel)):
            early.update(kernel.root.outputs)
            waiting |= dict.fromkeys(kernel.root.outputs, kernel)
        else:
            run(kernel)
    for kernel in plan.kernels:
        if kernel not in ordered:
            run(kernel)
    return list(ordered)


def loops_first(kernels: Sequence[Kernel]) -> list[Kernel]:
    """Leaves what a loop of matmuls does not need until after it.

    The latency-hiding scheduler works from the last kernel to the first, so work that can wait
    does. That is how the logits outlive the backward pass: only their weights' gradient needs them.
    """
    ordered: list[Kernel] = []
    since_loop: list[Kernel] = []
    for kernel in kernels:
        if kernel.root.kind == "while" and _multiplies(kernel):
            needed = _needed_by(kernel, since_loop)
            ordered += [earlier for earlier in since_loop if earlier in needed]
            ordered.append(kernel)
            ordered += [earlier for earlier in since_loop if earlier not in needed]
            since_loop = []
        else:
            since_loop.append(kernel)
    return ordered + since_loop


def _multiplies(loop: Kernel) -> bool:
    return any(op.kind in MATMULS for op in loop.root.blocks[1].walk())


def _needed_by(kernel: Kernel, earlier: Sequence[Kernel]) -> set[Kernel]:
    read = set(kernel.inputs)
    needed = set()
    for other in reversed(earlier):
        if not read.isdisjoint(other.root.outputs):
            needed.add(other)
            read.update(other.inputs)
    return needed


def hidden_transfers(kernels: Sequence[Kernel]) -> dict[Kernel, Kernel]:
    """Each transfer that runs beside a matmul, with it. Neither may need the other's result."""
    hidden = {}
    heavy = None
    dependent: set[Tensor] = set()  # on the result of `heavy`
    for kernel in kernels:
        if _is_heavy(kernel):
            heavy = kernel
            dependent = set(kernel.root.outputs)
        elif not dependent.isdisjoint(kernel.inputs):
            dependent.update(kernel.root.outputs)
        elif heavy and kernel.root.kind in _FETCHES:
            hidden[kernel] = heavy
    heavy = None
    needed: set[Tensor] = set()  # by `heavy`
    for kernel in reversed(kernels):
        if _is_heavy(kernel):
            heavy = kernel
            needed = set(kernel.inputs)
        elif not needed.isdisjoint(kernel.root.outputs):
            needed.update(kernel.inputs)
        elif heavy and kernel.root.kind in _SENDS:
            hidden[kernel] = heavy
    return hidden
