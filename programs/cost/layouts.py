"""The copies that XLA adds where an array's layout is fixed, and a matmul needs another.

The compiler picks the layout of most values, so their transposes are free. It cannot pick that of
a program's arguments and results, or of what a gather makes.
"""

from collections.abc import Container

from byways.programs.cost.fusion import Kernel
from byways.programs.cost.ir import Op, Tensor
from byways.programs.cost.mxu import is_ragged_gradient, is_ragged_transposed


def copied_bytes(kernel: Kernel, fixed: Container[Tensor]) -> int:
    """The size of the arrays that are copied before or after the kernel's matmul."""
    matmul = kernel.matmul
    if matmul is None:
        return 0
    if matmul.kind == "ragged_dot":
        if is_ragged_gradient(matmul):
            return matmul.inputs[0].size_bytes
        return matmul.inputs[1].size_bytes if is_ragged_transposed(matmul) else 0
    producers = {op.outputs[0]: op for op in kernel.ops if op.outputs}
    copied = set()
    for index, operand in enumerate(matmul.inputs[:2]):
        source, is_transposed = _source(operand, producers)
        if matmul.kind == "convolution":
            needs_copy = is_transposed
        else:
            needs_copy = not is_transposed and _batches_a_tiled_dimension(matmul, index)
        if needs_copy and source in fixed:
            copied.add(source)
    result = kernel.root.outputs[0]
    if result in fixed and _transposes_result(kernel, matmul):
        copied.add(result)
    return sum(tensor.size_bytes for tensor in copied)


def _source(tensor: Tensor, producers: dict[Tensor, Op]) -> tuple[Tensor, bool]:
    """The stored value that `tensor` comes from, and whether it is transposed on the way."""
    is_transposed = False
    while tensor in producers and len(producers[tensor].inputs) == 1:
        op = producers[tensor]
        is_transposed |= op.kind == "transpose"
        tensor = op.inputs[0]
    return tensor, is_transposed


def _batches_a_tiled_dimension(dot: Op, operand: int) -> bool:
    """HBM tiles an array's last two dimensions, and the MXU needs those to be the matrix's."""
    shape = dot.inputs[operand].shape
    batching = dot.attributes.get("rhs_batching" if operand else "batching", ())
    return any(dim >= len(shape) - 2 and shape[dim] > 1 for dim in batching)


def _transposes_result(kernel: Kernel, matmul: Op) -> bool:
    """A plain dot can swap its operands instead."""
    if matmul.kind == "dot_general" and not matmul.attributes["batching"]:
        return False
    later = kernel.ops[kernel.ops.index(matmul) :]
    elements = matmul.outputs[0].elements
    return any(op.kind == "transpose" and op.outputs[0].elements == elements for op in later)
