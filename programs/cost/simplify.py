"""Rewrites Shardy's collectives as XLA would, and adds those that Shardy leaves out."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from byways.programs.cost.ir import Axis, Block, Op, Tensor

_LINEAR = ("convert", "reshape", "transpose")  # a sum across devices may come after these


def simplify(block: Block) -> Block:
    ops = [
        replace(op, blocks=tuple(map(simplify, op.blocks))) if op.blocks else op for op in block.ops
    ]
    ops = [part for op in _merge_sums(ops, block) for part in _with_halos(op)]
    return replace(block, ops=tuple(ops))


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
            partial, parts = replace(op.outputs[0]), {s.outputs[0]: s.inputs[0] for s in sums}
            inputs = tuple(parts.get(tensor, tensor) for tensor in op.inputs)
            issued.append(replace(op, inputs=inputs, outputs=(partial,)))
            op = replace(sums[0], inputs=(partial,), outputs=op.outputs)
        elif sums and op.kind == "all_slice":
            issued += _reduce_scatter(sums[0], op)
            continue
        else:
            issued += sums
        result = op.outputs[0] if op.kind == "all_reduce" and "axes" in op.attributes else None
        if result is not None and uses[result] == 1 and result not in block.results:
            delayed[result] = op
        else:
            issued.append(op)
    return issued


def _commutes(op: Op, sums: list[Op], scalars: set[Tensor]) -> bool:
    if op.kind == "multiply":
        return not scalars.isdisjoint(op.inputs)
    if op.kind == "add":
        return len(sums) == 2 and sums[0].attributes["axes"] == sums[1].attributes["axes"]
    return op.kind in _LINEAR and op.outputs[0].size_bytes <= op.inputs[0].size_bytes


def _reduce_scatter(total: Op, cut: Op) -> list[Op]:
    """Scatters along the axes that are both summed and cut, and then sums the smaller rest."""
    both = tuple(axis for axis in total.attributes["axes"] if axis in cut.attributes["axes"])
    rest = tuple(axis for axis in total.attributes["axes"] if axis not in both)
    result = cut.outputs[0]
    uncut = set(cut.attributes["axes"]) - set(both)
    sharding = tuple(tuple(a for a in axes if a not in uncut) for axes in result.sharding)
    scattered, sliced = replace(result, sharding=sharding), replace(result)
    return [
        Op(
            "reduce_scatter" if both else "view",
            total.inputs,
            (scattered,),
            {"axes": both},
            (),
            total.source,
        ),
        replace(cut, kind="all_slice" if uncut else "view", inputs=(scattered,), outputs=(sliced,)),
        Op(
            "all_reduce" if rest else "view", (sliced,), (result,), {"axes": rest}, (), total.source
        ),
    ]


def _with_halos(op: Op) -> Iterator[Op]:
    inputs = list(op.inputs)
    for index, dimension, rows in _missing_rows(op):
        tensor = inputs[index]
        size_bytes = tensor.size_bytes * rows / tensor.shape[dimension]
        found = {"axes": tensor.sharding[dimension], "size_bytes": size_bytes}
        inputs[index] = replace(tensor)
        yield Op("halo", (tensor,), (inputs[index],), found, (), op.source)
    yield replace(op, inputs=tuple(inputs)) if inputs != list(op.inputs) else op


def _missing_rows(op: Op) -> Iterator[tuple[int, int, int]]:
    """(operand, dimension, the most indices along it that a device needs from others)."""
    if op.kind not in ("slice", "concatenate", "pad", "reduce_window", "reverse", "convolution"):
        return
    found, result, before = op.attributes, op.outputs[0], 0
    for index, tensor in enumerate(op.inputs if op.kind == "concatenate" else op.inputs[:1]):
        for dim, axes in enumerate(tensor.sharding):
            offset, stride, window = 0, 1, 1  # result[i] starts at tensor[offset + stride * i]
            if op.kind == "slice":
                offset, stride = found["start_indices"][dim], found["strides"][dim]
            elif op.kind == "pad":
                offset = -found["edge_padding_low"][dim]
            elif op.kind == "concatenate" and dim == found["dimension"]:
                offset, before = -before, before + tensor.global_shape[dim]
            elif op.kind == "reverse" and dim in found["dimensions"]:
                offset, stride = tensor.global_shape[dim] - 1, -1
            elif op.kind in ("reduce_window", "convolution"):
                window = found["window_dimensions"][dim]
                stride = (
                    found.get("window_strides", (1,) * (dim + 1))[dim]
                    if op.kind != "convolution"
                    else 1
                )
                offset = -(window - 1) if op.kind != "convolution" else -(window // 2)
            if axes and tensor.elements and (offset, stride, window) != (0, 1, 1):
                rows = _most_missing(tensor, result.shape[dim], dim, axes, offset, stride, window)
                if rows:
                    yield index, dim, rows


def _most_missing(
    tensor: Tensor,
    made: int,
    dim: int,
    axes: tuple[Axis, ...],
    offset: int,
    stride: int,
    window: int,
) -> int:
    shard, held = np.arange(math.prod(axis.size for axis in axes)), tensor.shape[dim]
    ends = offset + stride * np.array([shard * made, (shard + 1) * made - 1])
    low, high = np.clip([ends.min(axis=0), ends.max(axis=0) + window], 0, tensor.global_shape[dim])
    own = np.minimum(high, (shard + 1) * held) - np.maximum(low, shard * held)
    return int((high - low - np.maximum(own, 0)).max())
