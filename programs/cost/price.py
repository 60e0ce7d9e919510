"""A first-order price: each operation against a roofline, plus collectives, with no overlap."""

import math
from collections import Counter
from dataclasses import astuple, dataclass

import numpy as np

from byways.cluster.network.links import Links, Traffic
from byways.cluster.topology import Devices
from byways.programs.cost import loops
from byways.programs.cost.collectives import (
    Communication,
    Footprint,
    footprint,
    price_collective,
    price_permute,
)
from byways.programs.cost.ir import Axis, Block, Op, Program, Tensor, groups_along
from byways.programs.cost.kinds import COLLECTIVES, ELEMENTWISE, FREE, INDEXING
from byways.programs.dtypes import bits
from byways.programs.graph import GangPrice
from byways.programs.tiling import plan_pieces

LAUNCH_SECONDS = 1.5e-6  # published: about the device time of the smallest TPU7x matmul

_FUSED = ELEMENTWISE | INDEXING | FREE
_MEMORY_BOUND = {"reduce", "reduce_window", "select_and_scatter", "rng_bit_generator"}
_PASSES = {"DEFAULT": 1, "HIGH": 3, "HIGHEST": 6}  # bf16 passes for an f32 matmul; published


@dataclass(frozen=True)
class Cost:
    """What one device spends."""

    compute_seconds: float = 0
    flops: float = 0
    hbm_bytes: float = 0
    ici_seconds: float = 0
    dcn_bytes: float = 0
    dcn_rounds: float = 0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    def __mul__(self, times: int) -> "Cost":
        return Cost(*(a * times for a in astuple(self)))


@dataclass(frozen=True)
class Price:
    gang: GangPrice
    hbm_bytes: float
    dcn_seconds: float  # with the network to itself
    unpriced: tuple[str, ...]
    assumed: tuple[str, ...]

    @property
    def seconds(self) -> float:
        return self.gang.compute_seconds + self.gang.ici_seconds + self.dcn_seconds


def price_program(program: Program, devices: Devices, links: Links) -> Price:
    pricer = _Pricer(devices, links)
    cost = pricer.block(program.body, {})
    traffic, dcn_seconds, latency_seconds = None, 0.0, 0.0
    if cost.dcn_rounds:
        # Each device sends to its counterpart on the next slice.
        ordered = np.sort(devices)
        shift = len(devices) // len(links.fleet.slices_of(devices))
        traffic = Traffic(ordered, np.roll(ordered, -shift), np.full(len(devices), cost.dcn_bytes))
        load = links.load(traffic)
        latency_seconds = (cost.dcn_rounds - 1) * links.dcn_latency_seconds
        dcn_seconds = load.busy_seconds.max(initial=0) + load.latency_seconds + latency_seconds
    compute_seconds = LAUNCH_SECONDS + cost.compute_seconds
    return Price(
        GangPrice(compute_seconds, cost.ici_seconds, traffic, latency_seconds, cost.flops),
        cost.hbm_bytes,
        float(dcn_seconds),
        (*program.caveats, *pricer.unpriced),
        tuple(pricer.assumed),
    )


class _Pricer:
    def __init__(self, devices: Devices, links: Links) -> None:
        self._devices, self._links = devices, links
        self._footprints: dict[tuple[Axis, ...], Footprint] = {}
        self.unpriced: dict[str, None] = {}
        self.assumed: dict[str, None] = {}

    def block(self, block: Block, outer: loops.Known) -> Cost:
        """Fused operations write nothing. What they read is paid for by the one that ends them."""
        known = dict(outer)
        users = Counter(tensor for op in block.ops for tensor in op.inputs)
        sliced = {op.inputs[0]: op for op in block.ops if op.kind == "all_slice"}
        reads: dict[Tensor, dict[Tensor, int]] = {}  # a fused result's sources, and bytes of each
        total = Cost()
        for op in block.ops:
            if (value := loops.fold(op, known)) is not None:
                known[op.outputs[0]] = value
            self._note_hidden_communication(op)
            sources: dict[Tensor, int] = {}
            for tensor in op.inputs:
                sources |= reads.get(tensor, {tensor: tensor.size_bytes})
            if op.blocks:
                total += self._control_flow(op, known)
            elif op.kind in COLLECTIVES:
                only_sliced = users[op.outputs[0]] == 1 and op.outputs[0] not in block.results
                after = sliced.get(op.outputs[0]) if only_sliced else None
                total += Cost(0, 0, 0, *astuple(self._collective(op, after)))
            elif op.kind not in _FUSED:
                total += self._roofline(op, sum(sources.values()))
            elif op.kind not in FREE and op.outputs[0] in block.results:
                total += self._roofline(op, sum(_narrowed(op, sources).values()))
            elif op.kind not in FREE:
                reads[op.outputs[0]] = _narrowed(op, sources)
        return total

    def _control_flow(self, op: Op, known: loops.Known) -> Cost:
        if op.kind != "while":
            self._note(self.assumed, "a conditional takes its slowest branch", op)
            costs = [self.block(block, known) for block in op.blocks]
            return max(costs, key=lambda c: (c.dcn_bytes, c.compute_seconds + c.ici_seconds))
        trips, inside = loops.trips(op, known), loops.invariants(op, known)
        if trips.count is None:
            self._note(self.unpriced, "all but one trip of a loop with no static bound", op)
        elif not trips.exact:
            self._note(self.assumed, f"a loop runs to its bound of {trips.count} trips", op)
        once = self.block(op.blocks[0], inside) + self.block(op.blocks[1], inside)
        return once * (1 if trips.count is None else trips.count)

    def _roofline(self, op: Op, read_bytes: int) -> Cost:
        chip = self._links.fleet.chip
        moved_bytes = read_bytes + sum(tensor.size_bytes for tensor in op.outputs)
        flops, matmul_seconds = 0, 0.0
        if op.kind in ("dot_general", "convolution"):
            flops = _matmul_flops(op)
            dtype = max((tensor.dtype for tensor in op.inputs), key=bits)
            passes = _PASSES[op.attributes.get("precision", "DEFAULT")] if bits(dtype) > 16 else 1
            matmul_seconds = passes * flops / chip.matmul_flops_per_second(dtype)
        elif op.kind == "gather":
            moved_bytes = 2 * op.outputs[0].size_bytes
        elif op.kind in ("dynamic_update_slice", "scatter"):  # in place
            moved_bytes = 2 * op.inputs[1 if op.kind != "scatter" else -1].size_bytes
        elif op.kind not in _FUSED | _MEMORY_BOUND:
            name = op.attributes.get("target", op.kind)
            self._note(self.unpriced, f"{name}, beyond reading and writing its arrays", op)
        memory_seconds = moved_bytes / (chip.hbm_bytes_per_second / chip.devices)
        return Cost(max(matmul_seconds, memory_seconds), flops, moved_bytes)

    def _collective(self, op: Op, then_slice: Op | None) -> Communication:
        devices = np.array(self._devices)
        if op.kind == "collective_permute":
            return price_permute(self._permute_traffic(op), self._links)
        size_bytes = max(sum(t.size_bytes for t in side) for side in (op.inputs, op.outputs))
        if "groups" in op.attributes:
            where = footprint(self._links.fleet, devices[op.attributes["groups"]])
            return price_collective(op.kind, size_bytes, where, self._links)
        axes, kind = op.attributes["axes"], op.kind
        if kind == "all_reduce" and then_slice and set(axes) <= set(then_slice.attributes["axes"]):
            kind = "reduce_scatter"
        if axes not in self._footprints:
            groups = devices[groups_along(axes, len(devices))]
            self._footprints[axes] = footprint(self._links.fleet, groups)
        return price_collective(kind, size_bytes, self._footprints[axes], self._links)

    def _permute_traffic(self, op: Op) -> Traffic:
        devices = self._devices
        if "pairs" in op.attributes:
            sources, targets = op.attributes["pairs"].T
        else:
            before, after = (t.tiling(len(devices)) for t in (op.inputs[0], op.outputs[0]))
            pieces = plan_pieces(self._links.fleet, before, devices, after, devices)
            sources, targets = pieces.sources, pieces.targets
        size_bytes = np.full(len(sources), float(op.inputs[0].size_bytes))
        return Traffic(np.array(devices)[sources], np.array(devices)[targets], size_bytes)

    def _note_hidden_communication(self, op: Op) -> None:
        """Shardy leaves these to XLA, which exchanges the edges of shards."""
        if op.kind in ("slice", "concatenate", "pad", "reduce_window", "reverse"):
            before, after = op.inputs[0], op.outputs[0]
            windows = op.attributes.get("window_dimensions", (1,) * len(before.shape))
            for dim, axes in enumerate(before.sharding):
                changed = before.global_shape[dim] != after.global_shape[dim] or windows[dim] > 1
                if axes and (changed or dim in op.attributes.get("dimensions", ())):
                    self._note(self.unpriced, f"communication for {op.kind} on a sharded axis", op)

    def _note(self, notes: dict[str, None], text: str, op: Op) -> None:
        notes[f"{text} ({op.source})" if op.source else text] = None


def _narrowed(op: Op, sources: dict[Tensor, int]) -> dict[Tensor, int]:
    """A slice reads only its part of each source."""
    if op.kind not in ("slice", "dynamic_slice", "all_slice") or not op.inputs[0].elements:
        return sources
    return {
        t: size * op.outputs[0].elements // op.inputs[0].elements for t, size in sources.items()
    }


def _matmul_flops(op: Op) -> int:
    lhs, rhs = op.inputs
    if op.kind == "convolution":
        depth = rhs.elements // max(rhs.shape[op.attributes["kernel_output_dimension"]], 1)
    else:
        depth = math.prod(lhs.shape[dim] for dim in op.attributes["contracting"])
    return 2 * op.outputs[0].elements * depth
