"""The HBM that one device needs while a program runs, from the lifetimes of its buffers."""

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

from byways.cluster.chips import LANES, SUBLANES
from byways.programs.cost.fusion import Kernel, Plan
from byways.programs.cost.ir import Op, Port, Program, Tensor
from byways.programs.cost.kinds import ELEMENTWISE, UPDATES, VIEWS
from byways.programs.dtypes import bits, size_bytes
from byways.programs.tiling import Shape

_TILE_BYTES = 4 * LANES * SUBLANES
_LISTED_BUFFERS = 8


@dataclass(frozen=True, eq=False)
class Buffer:
    """An allocation in one device's HBM, as a report lists it."""

    size_bytes: int
    label: str  # its type and shape
    source: str  # where it comes from


@dataclass(frozen=True)
class Memory:
    """The memory that a program needs on each device, in the parts that XLA reports."""

    argument_bytes: int
    result_bytes: int
    alias_bytes: int  # the part of the results that reuses donated arguments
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
        return size_bytes(dtype, (_round_up(math.prod(shape), LANES),))
    packed = max(32 // max(bits(dtype), 1), 1)  # narrow rows share a sublane
    waste = min(
        _round_up(lanes, LANES) / lanes * max(_padded_rows(rows), packed) / rows
        for lanes, rows in itertools.permutations(shape, 2)
    )
    return round(size_bytes(dtype, shape) * waste)


def _padded_rows(rows: int) -> int:
    """Up to four rows get a smaller tile, whose height is a power of two."""
    if rows > 4:
        return _round_up(rows, SUBLANES)
    return 1 << (rows - 1).bit_length()


def _round_up(number: int, step: int) -> int:
    return -(-number // step) * step


def buffer_of(tensor: Tensor, source: str) -> Buffer:
    label = f"{tensor.dtype}[{','.join(map(str, tensor.shape))}]"
    return Buffer(size_bytes=padded_bytes(tensor.dtype, tensor.shape), label=label, source=source)


def largest(buffers: Iterable[Buffer]) -> tuple[Buffer, ...]:
    return tuple(sorted(buffers, key=lambda buffer: -buffer.size_bytes)[:_LISTED_BUFFERS])


def program_memory(program: Program, plan: Plan, in_hbm: Callable[[Tensor], bool]) -> Memory:
    donated = [port for port in program.arguments if port.donated and port.on_device]
    writable = [port.tensor for port in donated]
    aliased, largest_fresh_bytes = _alias_results(program, plan, donated)
    result_bytes = _device_bytes(program.results)
    alias_bytes = sum(aliased.values())
    live = _peak(plan, in_hbm, writable, aliased)
    # Until a result is written, XLA lends its allocation to temporaries, but only those that fit.
    temporary_bytes = max(_size(live) - (result_bytes - alias_bytes), 0)
    if largest_fresh_bytes > _TILE_BYTES:

        def is_too_large(tensor: Tensor) -> bool:
            return tensor.size_bytes > largest_fresh_bytes and in_hbm(tensor)

        too_large = _peak(plan, is_too_large, writable, aliased)
        too_large_bytes = _size(b for b in too_large if b.size_bytes > largest_fresh_bytes)
        temporary_bytes = max(temporary_bytes, too_large_bytes)
    return Memory(
        argument_bytes=_device_bytes(program.arguments),
        result_bytes=result_bytes,
        alias_bytes=alias_bytes,
        temporary_bytes=temporary_bytes,
        host_argument_bytes=_host_bytes(program.arguments),
        host_result_bytes=_host_bytes(program.results),
        largest_temporaries=largest(live),
    )


def _alias_results(
    program: Program, plan: Plan, donated: list[Port]
) -> tuple[dict[Tensor, int], int]:
    """The bytes of each result that reuses a donated argument, and of the largest that cannot."""
    spare_sizes = [_device_bytes([port]) for port in donated]
    aliased = {}
    largest_fresh_bytes = 0
    for port, tensor in zip(program.results, plan.block.results, strict=True):
        result_bytes = _device_bytes([port])
        if result_bytes in spare_sizes:
            spare_sizes.remove(result_bytes)
            aliased[tensor] = result_bytes
        else:
            largest_fresh_bytes = max(largest_fresh_bytes, result_bytes)
    return aliased, largest_fresh_bytes


def _device_bytes(ports: Iterable[Port]) -> int:
    return sum(padded_bytes(p.tensor.dtype, p.tensor.shape) for p in ports if p.on_device)


def _host_bytes(ports: Iterable[Port]) -> int:
    return sum(padded_bytes(p.tensor.dtype, p.tensor.shape) for p in ports if not p.on_device)


def _size(buffers: Iterable[Buffer]) -> int:
    return sum(buffer.size_bytes for buffer in buffers)


@dataclass
class _Lifetime:
    """The first and last kernels during which a buffer is held, as positions in their plan."""

    first: int
    last: int


def _peak(
    plan: Plan,
    in_hbm: Callable[[Tensor], bool],
    writable: Collection[Tensor],
    preallocated: Collection[Tensor],
) -> list[Buffer]:
    """The block's own buffers when they are largest.

    It may overwrite its arguments that are `writable`. Results in `preallocated` have room already.
    """
    if not plan.kernels:
        return []
    lifetimes, owners = _assign_buffers(plan, writable)
    results = {owners.get(tensor, tensor): tensor for tensor in preallocated}  # by their owners
    buffers = {
        buffer_of(tensor, plan.kernels[lifetime.first].root.source): lifetime
        for tensor, lifetime in lifetimes.items()
        if in_hbm(tensor) and results.get(tensor) is not tensor
    }
    buffers |= _cast_buffers(plan)
    changes = [0] * (len(plan.kernels) + 2)  # in the bytes held, as each kernel starts
    for buffer, lifetime in buffers.items():
        changes[lifetime.first] += buffer.size_bytes
        changes[lifetime.last + 1] -= buffer.size_bytes
    held_bytes = list(itertools.accumulate(changes))
    inner = [_inner_peak(kernel, in_hbm) for kernel in plan.kernels]
    peak = max(range(len(inner)), key=lambda index: held_bytes[index] + _size(inner[index]))
    return inner[peak] + [b for b, life in buffers.items() if life.first <= peak <= life.last]


def _inner_peak(kernel: Kernel, in_hbm: Callable[[Tensor], bool]) -> list[Buffer]:
    """The peak of a loop's or a conditional's own blocks."""
    peaks = (_peak(plan, in_hbm, plan.block.arguments, plan.block.results) for plan in kernel.plans)
    return max(peaks, key=_size, default=[])


def _assign_buffers(
    plan: Plan, writable: Collection[Tensor]
) -> tuple[dict[Tensor, _Lifetime], dict[Tensor, Tensor]]:
    """Gives each value a buffer, which is known by its owner: the first value to lie in it.

    Returns the lifetime of each buffer that the block allocates, and each value's owner.
    """
    last_uses = _last_uses(plan)
    lifetimes: dict[Tensor, _Lifetime] = {}
    owners: dict[Tensor, Tensor] = {}

    def can_overwrite(tensor: Tensor, index: int) -> bool:
        if last_uses[tensor] != index:
            return False
        owner = owners.get(tensor, tensor)
        return owner in writable or (owner in lifetimes and lifetimes[owner].last == index)

    for index, kernel in enumerate(plan.kernels):
        dying = [tensor for tensor in kernel.inputs if can_overwrite(tensor, index)]
        reused = _in_place(kernel, dying) | _views(kernel)
        for tensor in kernel.root.outputs:
            if tensor in reused:
                owner = owners.get(reused[tensor], reused[tensor])
            else:
                owner = tensor
                lifetimes[owner] = _Lifetime(first=index, last=index)
            owners[tensor] = owner
            if owner in lifetimes:
                lifetimes[owner].last = max(lifetimes[owner].last, last_uses.get(tensor, index))
    return lifetimes, owners


def _last_uses(plan: Plan) -> dict[Tensor, int]:
    """The last kernel that reads each value or a view of it. Results outlast every kernel."""
    last_uses = {t: index for index, kernel in enumerate(plan.kernels) for t in kernel.inputs}
    last_uses |= dict.fromkeys(plan.block.results, len(plan.kernels))
    for kernel in reversed(plan.kernels):
        for view, tensor in _views(kernel).items():
            last_uses[tensor] = max(last_uses[tensor], last_uses.get(view, 0))
    return last_uses


def _cast_buffers(plan: Plan) -> dict[Buffer, _Lifetime]:
    """One narrow copy of each stack, from the first loop that needs it to the last."""
    dtypes: dict[Tensor, str] = {}
    buffers: dict[Tensor, Buffer] = {}
    lifetimes: dict[Tensor, _Lifetime] = {}
    for index, kernel in enumerate(plan.kernels):
        for stack, cast in _hoisted_casts(kernel):
            dtype = dtypes.setdefault(stack, cast.outputs[0].dtype)
            buffers[stack] = buffer_of(replace(stack, dtype=dtype), cast.source)
            lifetimes.setdefault(stack, _Lifetime(first=index, last=index)).last = index
    return {buffer: lifetimes[stack] for stack, buffer in buffers.items()}


def _hoisted_casts(kernel: Kernel) -> Iterator[tuple[Tensor, Op]]:
    """Where a loop narrows each slice of a stack of weights, XLA narrows the whole stack first."""
    if kernel.root.kind != "while":
        return
    body = kernel.root.blocks[1]
    carried = zip(kernel.root.inputs, body.arguments, body.results, strict=True)
    stacks = {inner: outer for outer, inner, result in carried if inner is result}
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


def _views(kernel: Kernel) -> dict[Tensor, Tensor]:
    """The results that are an input's bytes, unchanged, each with that input."""
    root = kernel.root
    if kernel.is_view or root.kind == "halo":
        return {root.outputs[0]: kernel.inputs[0]}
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
        return {result: tensor for tensor, result in results.items() if tensor in dying}
    if root.kind in ELEMENTWISE:
        multiplied = kernel.matmul.inputs if kernel.matmul else ()
        result = root.outputs[0]
        for tensor in dying:
            if tensor not in multiplied and tensor.size_bytes == result.size_bytes:
                return {result: tensor}
    return {}
