"""How arrays lie in HBM, and the copies that XLA makes when a kernel needs them another way."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache

from byways.cluster.calibration import MASKED_RAGGED_CHIPS
from byways.cluster.chips import LANES, SUBLANES, Chip
from byways.programs.cost.fusion import Kernel, Plan
from byways.programs.cost.ir import Op, Tensor
from byways.programs.cost.kinds import ELEMENTWISE, VIEWS
from byways.programs.cost.mxu import is_ragged_transposed
from byways.programs.dtypes import bits, size_bytes
from byways.programs.tiling import Shape

Order = tuple[int, ...]  # the dimensions that are longer than 1, from major to minor

_RENAMING_KINDS = VIEWS | {"convert", "transpose"}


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


@dataclass(frozen=True, kw_only=True)
class _Fixed:
    """A value whose layout follows from that of `origin`, which XLA is not free to choose."""

    order: Order
    origin: Tensor


class Layouts:
    """Follows the values whose layout is fixed, to find the copies that kernels need of them.

    A program's arguments and results pad least, and a Pallas kernel's are row-major. Any other
    value is taken to lie as its readers need it.
    """

    def __init__(self, plan: Plan, chip: Chip) -> None:
        self._masks_ragged_dots = chip.name in MASKED_RAGGED_CHIPS
        self._arguments = set(plan.block.arguments)
        self._results = set(plan.block.results)
        self._fixed = {t: _Fixed(order=_default_order(t), origin=t) for t in self._arguments}
        kernels = (kernel for inner in plan.walk() for kernel in inner.kernels)
        pallas_calls = [kernel.root for kernel in kernels if _is_pallas(kernel.root)]
        self._row_major = {t for op in pallas_calls for t in (*op.inputs, *op.outputs)}
        self._renamings: set[Kernel] = set()
        self._masked_products: dict[Tensor, Tensor] = {}  # each with the value that is stored
        self._scratch: dict[Kernel, dict[Tensor, int]] = defaultdict(dict)
        for kernel in plan.kernels:
            self._follow(kernel, outermost=kernel)

    def size_bytes(self, tensor: Tensor) -> int:
        if tensor in self._row_major:
            return row_major_bytes(tensor)
        tensor = self._masked_products.get(tensor, tensor)
        return padded_bytes(tensor.dtype, tensor.shape)

    def is_view(self, kernel: Kernel) -> bool:
        """Whether the kernel's result needs no buffer besides its input's."""
        return kernel.is_view or kernel in self._renamings

    def lies_as_result(self, tensor: Tensor) -> bool:
        """Whether the program can return the value without a copy."""
        return tensor not in self._fixed or self._fixed[tensor].order == _default_order(tensor)

    def scratch(self, kernel: Kernel) -> Mapping[Tensor, int]:
        """The bytes of each copy or mask that is held only while the kernel runs."""
        return self._scratch.get(kernel, {})

    def _follow(self, kernel: Kernel, outermost: Kernel) -> None:
        root = kernel.root
        if kernel.plans:
            for outer, inner in unchanged_carries(root):
                if outer in self._fixed:
                    self._fixed[inner] = self._fixed[outer]
            for plan in kernel.plans:
                for inner_kernel in plan.kernels:
                    self._follow(inner_kernel, outermost)
        elif _is_pallas(root):
            self._follow_pallas(kernel)
        elif root.kind == "ragged_dot":
            self._follow_ragged_dot(kernel)
        elif kernel.matmul is not None and kernel.matmul.kind == "dot_general":
            self._follow_dot(kernel, kernel.matmul, outermost)
        elif kernel.inputs and all(op.kind in _RENAMING_KINDS for op in kernel.ops):
            self._follow_renaming(kernel)

    def _follow_pallas(self, kernel: Kernel) -> None:
        for tensor in kernel.inputs:
            if tensor in self._fixed and self._fixed[tensor].order != _row_major(tensor):
                self._scratch[kernel][tensor] = row_major_bytes(tensor)
        self._fixed |= {t: _Fixed(order=_row_major(t), origin=t) for t in kernel.root.outputs}

    def _follow_ragged_dot(self, kernel: Kernel) -> None:
        dot = kernel.root
        lhs, rhs, group_sizes = dot.inputs
        if is_ragged_transposed(dot):
            self._scratch[kernel][rhs] = padded_bytes(rhs.dtype, rhs.shape)
        elif self._masks_ragged_dots:
            shape = (group_sizes.elements, lhs.shape[0], LANES)
            mask = Tensor("bool", shape, sharding=((), (), ()))
            self._scratch[kernel][mask] = mask.size_bytes
            self._masked_products[dot.outputs[0]] = dot.outputs[0]

    def _follow_dot(self, kernel: Kernel, dot: Op, outermost: Kernel) -> None:
        fixed = self._within(kernel)
        batching = (dot.attributes["batching"], dot.attributes["rhs_batching"])
        for operand, dims in zip(dot.inputs, batching, strict=True):
            # The MXU takes whole tiles, so a tile cannot span a batch dimension.
            if operand not in fixed or set(dims).isdisjoint(fixed[operand].order[-2:]):
                continue
            origin = fixed[operand].origin
            holder = outermost if origin in self._arguments else kernel  # copied before any loop
            self._scratch[holder][origin] = padded_bytes(origin.dtype, origin.shape)
        # The product of a transposed argument, such as a weight's gradient, comes out transposed.
        lhs = fixed.get(dot.inputs[0])
        result = kernel.root.outputs[0]
        is_transposed = (
            lhs and len(lhs.order) == 2 and dot.attributes["contracting"] == lhs.order[:1]
        )
        if is_transposed and result in self._results:
            self._fixed[result] = _Fixed(order=_default_order(result)[::-1], origin=result)

    def _follow_renaming(self, kernel: Kernel) -> None:
        result = kernel.root.outputs[0]
        if kernel.inputs[0] in self._masked_products:  # a plain matmul, so the conversion fuses
            self._masked_products[kernel.inputs[0]] = result
            self._renamings.add(kernel)
        elif result.size_bytes == kernel.inputs[0].size_bytes:
            fixed = self._within(kernel).get(result)
            if fixed is not None and (kernel.is_view or self._suits(result, fixed.order)):
                self._fixed[result] = fixed
                self._renamings.add(kernel)

    def _suits(self, tensor: Tensor, order: Order) -> bool:
        """Whether a transposed value can stay where it is."""
        if tensor in self._row_major:
            return order == _row_major(tensor)
        if tensor in self._results:
            return order == _default_order(tensor)
        return 0 not in order[-2:]  # a loop cannot slice a stack across its tiles

    def _within(self, kernel: Kernel) -> dict[Tensor, _Fixed]:
        """The order in which the kernel meets the elements of each value, where that is fixed."""
        fixed = {tensor: self._fixed[tensor] for tensor in kernel.inputs if tensor in self._fixed}
        for op in kernel.ops:
            if op.inputs and (operand := fixed.get(op.inputs[0])):
                order = _order_after(op, operand.order)
                if order is not None:
                    fixed[op.outputs[0]] = _Fixed(order=order, origin=operand.origin)
        return fixed


def unchanged_carries(op: Op) -> Iterator[tuple[Tensor, Tensor]]:
    """The values that a loop carries and only reads, each with its name in the body."""
    if op.kind == "while":
        body = op.blocks[1]
        for outer, inner, result in zip(op.inputs, body.arguments, body.results, strict=True):
            if inner is result:
                yield outer, inner


def _order_after(op: Op, order: Order) -> Order | None:
    if op.kind == "transpose":
        return tuple(op.attributes["permutation"].index(dim) for dim in order)
    if op.kind in ELEMENTWISE:
        return order
    if op.kind == "dynamic_slice":
        return tuple(dim for dim in order if op.outputs[0].shape[dim] != 1)
    if op.kind not in VIEWS:
        return None
    operand = op.inputs[0]
    result = op.outputs[0]
    before = _row_major(operand)
    after = _row_major(result)
    if [operand.shape[dim] for dim in before] == [result.shape[dim] for dim in after]:
        return tuple(after[before.index(dim)] for dim in order)
    return after if order == before else None
