"""Rewrites Shardy's collectives as XLA would, and adds those that Shardy leaves out."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from byways.cluster.topology import Ints
from byways.programs.cost.index_parallel import keep_indexing_local
from byways.programs.cost.ir import Axis, Block, Op, Tensor, groups_along

_LINEAR = ("convert", "reshape", "transpose", "view")  # a sum across devices may come after these
_SHIFTING = ("slice", "concatenate", "pad", "reverse", "reduce_window", "convolution")


def simplify(block: Block) -> Block:
    return _simplify(keep_indexing_local(block))


def _simplify(block: Block) -> Block:
    ops = [
        replace(op, blocks=tuple(map(_simplify, op.blocks))) if op.blocks else _with_axes(op)
        for op in block.ops
    ]
    ops = [part for op in _merge_sums(_fill_in_place(ops), block) for part in _with_halos(op)]
    return replace(block, ops=tuple(ops))


def _with_axes(op: Op) -> Op:
    """A `psum` in `shard_map` lists its groups. With their axes it can merge as Shardy's do."""
    if op.kind != "all_reduce" or "groups" not in op.attributes or len(op.inputs) > 1:
        return op
    axes = _axes_of(op.attributes["groups"])
    return replace(op, attributes={"axes": axes}) if axes else op


def _axes_of(groups: Ints) -> tuple[Axis, ...]:
    """The axes along which `groups` lie, or none if they follow no axes."""
    offsets = np.sort(groups[0]) - groups[0].min()
    axes: list[Axis] = []
    while len(offsets) > 1:
        stride = int(offsets[1])
        in_step = offsets == stride * np.arange(len(offsets))
        size = len(offsets) if in_step.all() else int(in_step.argmin())
        axes.insert(0, Axis(stride, size))
        offsets = offsets[::size]
    if any(groups.size % (axis.stride * axis.size) for axis in axes):
        return ()
    given = np.sort(groups[groups.min(axis=1).argsort()], axis=1)
    return tuple(axes) if np.array_equal(groups_along(tuple(axes), groups.size), given) else ()


def _fill_in_place(ops: list[Op]) -> list[Op]:
    """An array of one repeated value is filled in its new sharding, and not sent."""
    fills: dict[Tensor, Op] = {}
    rewritten = []
    for op in ops:
        if op.kind in ("all_gather", "all_to_all") and "axes" in op.attributes:
            fill = fills.get(op.inputs[0])
            op = op if fill is None else replace(fill, outputs=op.outputs)
        if op.kind == "broadcast_in_dim" and not op.inputs[0].shape:
            fills[op.outputs[0]] = op
        rewritten.append(op)
    return rewritten


def _merge_sums(ops: list[Op], block: Block) -> list[Op]:
    """Delays each all-reduce past its only user, until it meets another or a slice."""
    uses = Counter(tensor for op in ops for tensor in op.reads) + Counter(block.results)
    delayed: dict[Tensor, Op] = {}  # all-reduces that have yet to be issued, by their results
    scalars: set[Tensor] = set()
    issued = []
    for op in ops:
        sums = [delayed.pop(tensor) for tensor in op.reads if tensor in delayed]
        if op.kind == "broadcast_in_dim" and op.inputs[0].elements == 1:
            scalars.add(op.outputs[0])
        if sums and _commutes(op, sums, scalars):
            local, op = _sum_afterwards(op, sums)
            issued.append(local)
        elif sums and op.kind == "all_slice":
            *first, op = _reduce_scatter(sums[0], op)
            issued += first
        else:
            issued += sums
        is_sum = op.kind == "all_reduce" and "axes" in op.attributes
        if is_sum and uses[op.outputs[0]] == 1 and op.outputs[0] not in block.results:
            delayed[op.outputs[0]] = op
        else:
            issued.append(op)
    return issued


def _sum_afterwards(op: Op, sums: list[Op]) -> tuple[Op, Op]:
    """`op` on each device's partial values, and the one all-reduce that then gives its result."""
    partials = {total.outputs[0]: total.inputs[0] for total in sums}
    inputs = tuple(partials.get(tensor, tensor) for tensor in op.inputs)
    partial_result = replace(op.outputs[0])
    return (
        replace(op, inputs=inputs, outputs=(partial_result,)),
        replace(sums[0], inputs=(partial_result,), outputs=op.outputs),
    )


def _commutes(op: Op, sums: list[Op], scalars: set[Tensor]) -> bool:
    """Whether `op` gives the same result if `sums` come after it, and they get no larger."""
    if op.kind == "multiply":
        return not scalars.isdisjoint(op.inputs)
    if op.kind == "add":
        return len(sums) == 2 and sums[0].attributes["axes"] == sums[1].attributes["axes"]
    return op.kind in _LINEAR and op.outputs[0].size_bytes <= op.inputs[0].size_bytes


def _reduce_scatter(total: Op, cut: Op) -> list[Op]:
    """Scatters along the axes that are both summed and cut, and then sums the smaller rest."""
    summed: tuple[Axis, ...] = total.attributes["axes"]
    for axis in cut.attributes["axes"]:
        summed = tuple(piece for whole in summed for piece in _split(whole, axis))
    both = tuple(axis for axis in summed if axis in cut.attributes["axes"])
    rest = tuple(axis for axis in summed if axis not in both)
    result = cut.outputs[0]
    uncut = set(cut.attributes["axes"]) - set(both)
    sharding = tuple(tuple(a for a in axes if a not in uncut) for axes in result.sharding)
    scattered = replace(result, sharding=sharding)
    sliced = replace(result)

    def along(axes: tuple[Axis, ...], kind: str, operand: Tensor, output: Tensor) -> Op:
        return replace(
            total,
            kind=kind if axes else "view",
            inputs=(operand,),
            outputs=(output,),
            attributes={"axes": axes},
        )

    return [
        along(both, "reduce_scatter", total.inputs[0], scattered),
        replace(cut, kind="all_slice" if uncut else "view", inputs=(scattered,), outputs=(sliced,)),
        along(rest, "all_reduce", sliced, result),
    ]


def _split(whole: Axis, part: Axis) -> tuple[Axis, ...]:
    """`whole` as the axes above `part`, `part` and those below it, if it contains `part`."""
    part_end = part.stride * part.size
    whole_end = whole.stride * whole.size
    if part.stride % whole.stride or whole_end % part_end:
        return (whole,)
    above = Axis(part_end, whole_end // part_end)
    below = Axis(whole.stride, part.stride // whole.stride)
    return tuple(axis for axis in (above, part, below) if axis.size > 1)


@dataclass(frozen=True)
class _Window:
    """Along one dimension, result[i] reads `size` indices from operand[offset + stride * i] on."""

    offset: int = 0
    stride: int = 1
    size: int = 1


def _with_halos(op: Op) -> Iterator[Op]:
    """`op`, after the exchanges that fetch what it reads from other devices' shards."""
    if op.kind not in _SHIFTING:
        yield op
        return
    inputs = list(op.inputs)
    for index in range(len(inputs) if op.kind == "concatenate" else 1):
        for dim, axes in enumerate(op.inputs[index].sharding):
            tensor = inputs[index]
            if not axes or not tensor.elements:
                continue
            rows = _missing_rows(tensor, op.outputs[0], dim, _window(op, index, dim))
            if rows:
                inputs[index] = replace(tensor)
                attributes = {
                    "axes": axes,
                    "size_bytes": tensor.size_bytes * rows / tensor.shape[dim],
                }
                yield Op(
                    "halo",
                    (tensor,),
                    (inputs[index],),
                    attributes,
                    source=op.source,
                    scope=op.scope,
                )
    yield replace(op, inputs=tuple(inputs))


def _window(op: Op, operand: int, dim: int) -> _Window:
    attributes = op.attributes
    match op.kind:
        case "slice":
            return _Window(
                offset=attributes["start_indices"][dim], stride=attributes["strides"][dim]
            )
        case "pad":
            return _Window(offset=-attributes["edge_padding_low"][dim])
        case "concatenate" if dim == attributes["dimension"]:
            return _Window(offset=-sum(tensor.global_shape[dim] for tensor in op.inputs[:operand]))
        case "reverse" if dim in attributes["dimensions"]:
            return _Window(offset=op.inputs[0].global_shape[dim] - 1, stride=-1)
        case "reduce_window":  # taken to look back, as a cumulative sum does
            size = attributes["window_dimensions"][dim]
            stride = attributes["window_strides"][dim] if "window_strides" in attributes else 1
            return _Window(offset=1 - size, stride=stride, size=size)
        case "convolution":  # taken to be centred
            size = attributes["window_dimensions"][dim]
            return _Window(offset=-(size // 2), size=size)
    return _Window()


def _missing_rows(operand: Tensor, result: Tensor, dim: int, window: _Window) -> int:
    """The most indices along `dim` that any device needs from the others."""
    if window == _Window():
        return 0
    shards = np.arange(operand.grid[dim])
    made = result.shape[dim]
    held = operand.shape[dim]
    starts = window.offset + window.stride * np.array([shards * made, (shards + 1) * made - 1])
    needed = [starts.min(axis=0), starts.max(axis=0) + window.size]
    low, high = np.clip(needed, 0, operand.global_shape[dim])
    own = np.minimum(high, (shards + 1) * held) - np.maximum(low, shards * held)
    return int((high - low - np.maximum(own, 0)).max())
