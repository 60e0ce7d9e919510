"""XLA's multi-output fusion: a kernel joins an earlier one that has its input at hand."""

from collections.abc import Callable, Iterator

from byways.programs.cost.fusion import Kernel, Plan
from byways.programs.cost.ir import Tensor
from byways.programs.cost.kinds import FUSIBLE

_PRODUCERS = FUSIBLE | {"convolution", "dot_general"}


def merges(plan: Plan, in_hbm: Callable[[Tensor], bool]) -> Iterator[tuple[Kernel, Kernel]]:
    """Each kernel that joins another, with that one."""
    # All three give positions in the plan.
    made_at: dict[Tensor, int] = {}
    producers: dict[Tensor, int] = {}  # of values in HBM
    reducers: dict[Tensor, int] = {}  # the latest kernel to reduce each value in HBM
    for index, kernel in enumerate(plan.kernels):
        root = kernel.root
        host = None
        if _only_updates(kernel) and in_hbm(root.outputs[0]):
            host = max((producers[t] for t in kernel.inputs if t in producers), default=None)
        elif (reduced := _reduced_input(kernel, made_at)) is not None and in_hbm(reduced):
            others = (made_at.get(tensor, -1) for tensor in kernel.inputs if tensor is not reduced)
            ready_at = max(others, default=-1)
            candidates = (producers.get(reduced, -1), reducers.get(reduced, -1))
            host = next((position for position in candidates if position > ready_at), None)
            if host is None:
                reducers[reduced] = index
        elif root.kind in _PRODUCERS and not kernel.is_view and in_hbm(root.outputs[0]):
            producers[root.outputs[0]] = index
        made_at |= dict.fromkeys(root.outputs, index if host is None else host)
        if host is not None:
            yield kernel, plan.kernels[host]


def _only_updates(kernel: Kernel) -> bool:
    is_update = kernel.root.kind == "dynamic_update_slice"
    return is_update and all(op.kind in FUSIBLE for op in kernel.ops[:-1])


def _reduced_input(kernel: Kernel, made_at: dict[Tensor, int]) -> Tensor | None:
    """Of the inputs that a reduction reads element for element, the last to be made."""
    if kernel.root.kind != "reduce" or kernel.matmul is not None:
        return None
    elements = kernel.root.inputs[0].elements
    whole = (tensor for tensor in kernel.inputs if tensor.elements == elements)
    return max(whole, key=lambda tensor: made_at.get(tensor, -1), default=None)
