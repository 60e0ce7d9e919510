"""The HBM that one device needs while a program runs, from the lifetimes of its buffers."""

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

from byways.programs.cost.fusion import Kernel, Plan
from byways.programs.cost.ir import Port, Program, Tensor
from byways.programs.cost.kinds import ELEMENTWISE, MATMULS, UPDATES, VIEWS
from byways.programs.dtypes import bits, size_bytes
from byways.programs.tiling import Shape

_LANES, _SUBLANES = 128, 8
_TILE_BYTES = 4 * _LANES * _SUBLANES
_LISTED = 8


@dataclass(frozen=True, eq=False)
class Buffer:
    size_bytes: int
    label: str
    source: str


@dataclass(frozen=True)
class Memory:
    """Per device. `alias_bytes` is the part of the results that reuses donated arguments."""

    argument_bytes: int
    result_bytes: int
    alias_bytes: int
    temporary_bytes: int
    host_argument_bytes: int
    host_result_bytes: int
    largest_temporaries: tuple[Buffer, ...]  # at the peak

    @property
    def peak_bytes(self) -> int:
        return self.argument_bytes + self.result_bytes - self.alias_bytes + self.temporary_bytes


@lru_cache(maxsize=4096)
def padded_bytes(dtype: str, shape: Shape) -> int:
    """Arrays lie in tiles of 8 x 128. The compiler picks the two dimensions that pad least."""
    if len(shape) < 2 or 0 in shape:
        return size_bytes(dtype, (_round_up(math.prod(shape), _LANES),))
    packed = max(32 // max(bits(dtype), 1), 1)  # narrow rows share a sublane
    waste = min(
        _round_up(lanes, _LANES) / lanes * max(_sublanes(rows), packed) / rows
        for lanes, rows in itertools.permutations(shape, 2)
    )
    return round(size_bytes(dtype, shape) * waste)


def _sublanes(rows: int) -> int:
    return _round_up(rows, _SUBLANES) if rows > 4 else 1 << (rows - 1).bit_length()


def _round_up(number: int, step: int) -> int:
    return -(-number // step) * step


def buffer_of(tensor: Tensor, source: str) -> Buffer:
    label = f"{tensor.dtype}[{','.join(map(str, tensor.shape))}]"
    return Buffer(padded_bytes(tensor.dtype, tensor.shape), label, source)


def largest(buffers: Iterable[Buffer]) -> tuple[Buffer, ...]:
    return tuple(sorted(buffers, key=lambda buffer: -buffer.size_bytes)[:_LISTED])


def program_memory(program: Program, plan: Plan, in_hbm: Callable[[Tensor], bool]) -> Memory:
    def total(ports: Iterable[Port], on_device: bool = True) -> int:
        chosen = (p.tensor for p in ports if (p.memory_kind == "device") == on_device)
        return sum(padded_bytes(tensor.dtype, tensor.shape) for tensor in chosen)

    spare = [port for port in program.arguments if port.donated and port.memory_kind == "device"]
    donated, reusing, room_bytes = [port.tensor for port in spare], {}, 0
    for port, tensor in zip(program.results, plan.block.results, strict=True):
        size = total([port])
        if (match := next((p for p in spare if total([p]) == size), None)) is not None:
            spare.remove(match)
            reusing[tensor] = size
        else:
            room_bytes = max(room_bytes, size)
    live = _peak(plan, in_hbm, donated, reusing)
    results, alias_bytes = total(program.results), sum(reusing.values())
    temporary_bytes = max(_size(live) - (results - alias_bytes), 0)
    if room_bytes > _TILE_BYTES:  # a result's allocation is lent only to what fits in it
        larger = _peak(plan, lambda t: t.size_bytes > room_bytes and in_hbm(t), donated, reusing)
        larger_bytes = _size(buffer for buffer in larger if buffer.size_bytes > room_bytes)
        temporary_bytes = max(temporary_bytes, larger_bytes)
    return Memory(
        total(program.arguments),
        results,
        alias_bytes,
        temporary_bytes,
        total(program.arguments, on_device=False),
        total(program.results, on_device=False),
        largest(live),
    )


def _size(buffers: Iterable[Buffer]) -> int:
    return sum(buffer.size_bytes for buffer in buffers)


def _peak(
    plan: Plan,
    in_hbm: Callable[[Tensor], bool],
    writable: Collection[Tensor],
    placed: Collection[Tensor],
) -> list[Buffer]:
    """The block's own buffers when they are largest.

    It may overwrite its arguments that are `writable`. The results in `placed` have room already.
    """
    kernels = plan.kernels
    origin: dict[Tensor, Tensor] = {}  # of each value that shares an earlier one's buffer
    last_use = {t: i for i, kernel in enumerate(kernels) for t in kernel.inputs}
    last_use |= dict.fromkeys(plan.block.results, len(kernels))
    for kernel in reversed(kernels):
        for tensor, view in _views(kernel):
            last_use[tensor] = max(last_use[tensor], last_use.get(view, 0))
    spans: dict[Tensor, list[int]] = {}  # the first and last kernel of each buffer
    for index, kernel in enumerate(kernels):
        shared = {view: tensor for tensor, view in _views(kernel)}
        free = [t for t in kernel.inputs if last_use[t] == index]
        free = [
            t for t in free if origin.get(t, t) in writable or _ends(spans, origin.get(t, t), index)
        ]
        shared = _in_place(kernel, free) | shared
        for tensor in kernel.root.outputs:
            owner = origin[tensor] = (
                origin.get(shared[tensor], shared[tensor]) if tensor in shared else tensor
            )
            if owner is tensor:
                spans[tensor] = [index, index]
            if owner in spans:
                spans[owner][1] = max(spans[owner][1], last_use.get(tensor, index))
    casts: dict[Tensor, Tensor] = {}
    housed = {origin.get(tensor, tensor): tensor for tensor in placed}
    buffers = {
        tensor: buffer_of(tensor, kernels[span[0]].root.source)
        for tensor, span in spans.items()
        if in_hbm(tensor) and housed.get(tensor) is not tensor
    }
    for index, kernel in enumerate(kernels):
        for stack, narrow, source in _hoisted_casts(kernel):
            cast = casts.setdefault(stack, replace(stack, dtype=narrow))
            spans.setdefault(cast, [index, index])[1] = index
            buffers[cast] = buffer_of(cast, source)
    inner = [_inner_peak(kernel, in_hbm) for kernel in kernels]
    changes = [0] * (len(kernels) + 2)
    for tensor, buffer in buffers.items():
        changes[spans[tensor][0]] += buffer.size_bytes
        changes[spans[tensor][1] + 1] -= buffer.size_bytes
    totals = [
        size + _size(own) for size, own in zip(itertools.accumulate(changes), inner, strict=False)
    ]
    if not totals:
        return []
    at = totals.index(max(totals))
    return inner[at] + [b for t, b in buffers.items() if spans[t][0] <= at <= spans[t][1]]


def _ends(spans: dict[Tensor, list[int]], owner: Tensor, index: int) -> bool:
    return owner in spans and spans[owner][1] == index


def _inner_peak(kernel: Kernel, in_hbm: Callable[[Tensor], bool]) -> list[Buffer]:
    peaks = (_peak(plan, in_hbm, plan.block.arguments, plan.block.results) for plan in kernel.plans)
    return max(peaks, key=_size, default=[])


def _hoisted_casts(kernel: Kernel) -> Iterator[tuple[Tensor, str, str]]:
    """Where a loop narrows each slice of a stack of weights, XLA narrows the whole stack first."""
    if kernel.root.kind != "while":
        return
    body = kernel.root.blocks[1]
    carried = zip(kernel.root.inputs, body.arguments, body.results, strict=True)
    stacks = {inner: outer for outer, inner, result in carried if inner is result}
    stacks |= {tensor: tensor for tensor in body.captured}
    sliced: dict[Tensor, Tensor] = {}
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
            yield sliced[op.inputs[0]], op.outputs[0].dtype, op.source


def _views(kernel: Kernel) -> list[tuple[Tensor, Tensor]]:
    """The results that are an input's bytes, unchanged, each with that input."""
    root = kernel.root
    if kernel.is_view or root.kind == "halo":
        return [(kernel.inputs[0], root.outputs[0])]
    pairs = list(zip(root.inputs, root.outputs, strict=False))
    if root.kind == "while":
        body = root.blocks[1]
        return [p for p, a, b in zip(pairs, body.arguments, body.results, strict=True) if a is b]
    return pairs if root.kind == "optimization_barrier" else []


def _in_place(kernel: Kernel, free: list[Tensor]) -> dict[Tensor, Tensor]:
    """The results that overwrite an input in `free`, which nothing later reads."""
    root = kernel.root
    if root.kind in ("while", "all_reduce") or root.kind in UPDATES:
        pairs = {
            new: old for old, new in zip(root.inputs, root.outputs, strict=False) if old in free
        }
        return {new: old for old, new in {old: new for new, old in pairs.items()}.items()}
    if root.kind in ELEMENTWISE:
        multiplied = {t for op in kernel.ops if op.kind in MATMULS for t in op.inputs}
        result = root.outputs[0]
        for tensor in free:
            if tensor not in multiplied and tensor.size_bytes == result.size_bytes:
                return {result: tensor}
    return {}
