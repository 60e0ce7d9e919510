"""How arrays lie in HBM, and the copies that XLA makes when a kernel needs them another way."""

import itertools
import math
from collections.abc import Mapping
from functools import lru_cache

from byways.cluster.chips import LANES, SUBLANES
from byways.programs.cost.fusion import Kernel, Plan
from byways.programs.cost.ir import Op, Tensor
from byways.programs.cost.kinds import ELEMENTWISE, VIEWS
from byways.programs.dtypes import bits, size_bytes
from byways.programs.tiling import Shape

Order = tuple[int, ...]  # the dimensions that are longer than 1, from major to minor


@lru_cache(maxsize=4096)
def padded_bytes(dtype: str, shape: Shape) -> int:
    """Arrays lie in tiles of 8 x 128. The compiler picks the two dimensions that pad least."""
    if len(shape) < 2 or 0 in shape:
        return size_bytes(dtype, (_round_up(math.prod(shape), LANES),))
    return _tiled_bytes(dtype, shape, *_tiled_dimensions(dtype, shape))


@lru_cache(maxsize=4096)
def _tiled_dimensions(dtype: str, shape: Shape) -> tuple[int, int]:
    """The dimensions along the lanes and the sublanes. Of equals, the later ones win."""
    pairs = itertools.permutations(reversed(range(len(shape))), 2)
    lanes, rows = min(pairs, key=lambda pair: _tiled_bytes(dtype, shape, pair[0], pair[1]))
    return lanes, rows


def _tiled_bytes(dtype: str, shape: Shape, lanes: int, rows: int) -> int:
    packed = max(32 // max(bits(dtype), 1), 1)  # narrow rows share a sublane
    padded = list(shape)
    padded[lanes] = _round_up(shape[lanes], LANES)
    padded[rows] = max(_padded_rows(shape[rows]), packed)
    return size_bytes(dtype, tuple(padded))


def _padded_rows(rows: int) -> int:
    """Up to four rows get a smaller tile, whose height is a power of two."""
    if rows > 4:
        return _round_up(rows, SUBLANES)
    return 1 << (rows - 1).bit_length()


def _round_up(number: int, step: int) -> int:
    return -(-number // step) * step


def row_major_bytes(tensor: Tensor) -> int:
    rank = len(tensor.shape)
    if rank < 2 or not tensor.elements:
        return padded_bytes(tensor.dtype, tensor.shape)
    return _tiled_bytes(tensor.dtype, tensor.shape, rank - 1, rank - 2)


def _row_major(tensor: Tensor) -> Order:
    return tuple(dim for dim, size in enumerate(tensor.shape) if size != 1)


def _default_order(tensor: Tensor) -> Order:
    """How a program's argument or result lies."""
    dims = _row_major(tensor)
    if len(dims) < 2 or not tensor.elements:
        return dims
    lanes, rows = _tiled_dimensions(tensor.dtype, tensor.shape)
    return tuple(sorted(dims, key=lambda dim: (dim == lanes, dim == rows)))


def _is_pallas(op: Op) -> bool:
    return op.name == "tpu_custom_call"


class Layouts:
    """Follows the values whose layout XLA is not free to choose.

    A program's arguments and results pad least, and a Pallas kernel's are row-major. Any other
    value is taken to lie as its readers need it.
    """

    def __init__(self, plan: Plan) -> None:
        self._orders = {tensor: _default_order(tensor) for tensor in plan.block.arguments}
        self._row_major: set[Tensor] = set()
        self._results = set(plan.block.results)
        self._renamings: set[Kernel] = set()
        for inner in plan.walk():
            for kernel in inner.kernels:
                if _is_pallas(kernel.root):
                    self._row_major.update(kernel.root.inputs, kernel.root.outputs)
        for inner in plan.walk():
            for kernel in inner.kernels:
                self._follow(kernel)

    def size_bytes(self, tensor: Tensor) -> int:
        if tensor in self._row_major:
            return row_major_bytes(tensor)
        return padded_bytes(tensor.dtype, tensor.shape)

    def is_view(self, kernel: Kernel) -> bool:
        """Whether the kernel's result is its input's bytes, under other names for the dimensions."""
        return kernel.is_view or kernel in self._renamings

    def lies_as_result(self, tensor: Tensor) -> bool:
        """Whether the program can return the value without a copy."""
        return tensor not in self._orders or self._orders[tensor] == _default_order(tensor)

    def copies(self, kernel: Kernel) -> Mapping[Tensor, int]:
        """The operands that are copied to another layout for this kernel, with the copies' bytes."""
        if _is_pallas(kernel.root):
            fixed = (tensor for tensor in kernel.inputs if tensor in self._orders)
            return {t: row_major_bytes(t) for t in fixed if self._orders[t] != _row_major(t)}
        matmul = kernel.matmul
        if matmul is None or matmul.kind != "dot_general" or not matmul.attributes["batching"]:
            return {}
        # The MXU takes whole tiles, so a tile cannot span a batch dimension.
        orders = self._within(kernel)
        batching = (matmul.attributes["batching"], matmul.attributes.get("rhs_batching", ()))
        return {
            tensor: padded_bytes(tensor.dtype, tensor.shape)
            for tensor, dims in zip(matmul.inputs, batching, strict=True)
            if not set(dims).isdisjoint(orders.get(tensor, ())[-2:])
        }

    def _follow(self, kernel: Kernel) -> None:
        root = kernel.root
        if _is_pallas(root):
            self._orders |= {tensor: _row_major(tensor) for tensor in root.outputs}
        elif kernel.inputs and all(op.kind in VIEWS or op.kind == "transpose" for op in kernel.ops):
            result = root.outputs[0]
            order = self._within(kernel).get(result)
            if order is not None and (kernel.is_view or self._suits(result, order)):
                self._orders[result] = order
                self._renamings.add(kernel)

    def _suits(self, tensor: Tensor, order: Order) -> bool:
        """Whether a transposed value can stay where it is."""
        if tensor in self._row_major:
            return order == _row_major(tensor)
        if tensor in self._results:
            return order == _default_order(tensor)
        return 0 not in order[-2:]  # a loop cannot slice a stack across its tiles

    def _within(self, kernel: Kernel) -> dict[Tensor, Order]:
        """The order in which the kernel meets the elements of each value, where that is fixed."""
        orders = {t: self._orders[t] for t in kernel.inputs if t in self._orders}
        for op in kernel.ops:
            if op.inputs and op.inputs[0] in orders:
                order = _order_after(op, orders[op.inputs[0]])
                if order is not None:
                    orders[op.outputs[0]] = order
        return orders


def _order_after(op: Op, order: Order) -> Order | None:
    if op.kind == "transpose":
        return tuple(op.attributes["permutation"].index(dim) for dim in order)
    if op.kind in ELEMENTWISE:
        return order
    if op.kind not in VIEWS:
        return None
    operand = op.inputs[0]
    result = op.outputs[0]
    before = _row_major(operand)
    after = _row_major(result)
    if [operand.shape[dim] for dim in before] == [result.shape[dim] for dim in after]:
        return tuple(after[before.index(dim)] for dim in order)
    return after if order == before else None
