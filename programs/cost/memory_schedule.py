"""The orders in which XLA may run a block's kernels, as far as they change what is held in HBM."""

from collections.abc import Iterable, Sequence

from byways.programs.cost.fusion import Kernel, Plan
from byways.programs.cost.ir import Tensor
from byways.programs.cost.kinds import MATMULS


def is_heavy(kernel: Kernel) -> bool:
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
        if early.issuperset(kernel.inputs) and not (kernel.plans or is_heavy(kernel)):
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


def _needed_by(kernel: Kernel, earlier: Iterable[Kernel]) -> set[Kernel]:
    read = set(kernel.inputs)
    needed = set()
    for other in reversed(list(earlier)):
        if not read.isdisjoint(other.root.outputs):
            needed.add(other)
            read.update(other.inputs)
    return needed
