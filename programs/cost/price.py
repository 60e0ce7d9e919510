"""Prices a program: kernels on the core, with collectives and offloads overlapping them."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from byways.cluster.network.links import Links, Traffic
from byways.cluster.topology import Devices
from byways.programs.cost import loops
from byways.programs.cost.collectives import Collectives
from byways.programs.cost.fused import VMEM_SHARE, Fused
from byways.programs.cost.fusion import Kernel, Plan
from byways.programs.cost.ir import Op, Program
from byways.programs.cost.kinds import COLLECTIVES, FREE, GENERATORS, MATMULS, OFFLOADS, UPDATES
from byways.programs.cost.memory import Memory
from byways.programs.cost.overlap import Step, prefetch, waits_of
from byways.programs.cost.schedule import CORE
from byways.programs.cost.work import is_modelled
from byways.programs.graph import GangPrice

LAUNCH_SECONDS = 1.5e-6  # published: about the device time of the smallest TPU7x matmul

_TINY_BYTES = 64


@dataclass(frozen=True)
class OpTime:
    """An operation's whole time in one run, including any that overlaps other work."""

    kind: str
    source: str
    seconds: float


@dataclass(frozen=True)
class Price:
    """For one device. The five parts of `seconds` do not overlap."""

    mxu_seconds: float
    memory_seconds: float  # waiting for HBM or the vector unit
    ici_seconds: float
    dcn_seconds: float  # with the network to itself
    host_seconds: float  # the launch, and waiting for PCIe
    padding_seconds: float  # the part of `mxu_seconds` in which cells are idle
    starved_seconds: float  # the part of `memory_seconds` in which matmuls wait for HBM
    dcn_stall_seconds: float  # the part of `dcn_seconds` that does not depend on bytes
    flops: float
    hbm_bytes: float
    gang: GangPrice
    memory: Memory
    ops: tuple[OpTime, ...]  # the costliest first
    unpriced: tuple[str, ...]
    assumed: tuple[str, ...]

    @property
    def seconds(self) -> float:
        compute_seconds = self.mxu_seconds + self.memory_seconds
        return compute_seconds + self.ici_seconds + self.dcn_seconds + self.host_seconds


def price_program(program: Program, devices: Devices, links: Links) -> Price:
    return price_fused(Fused(program, links.fleet.chip), Collectives(devices, links.fleet), links)


def price_fused(fused: Fused, collectives: Collectives, links: Links) -> Price:
    pricer = _Pricer(fused, collectives, links)
    total = pricer.block(fused.plan, {})
    total["host"] += LAUNCH_SECONDS
    # In a run, DCN bytes are flows: those that compute hides, and then those that it waits for.
    exposed = min(max(total["dcn"] / total["dcn_wire"], 0), 1) if total["dcn_wire"] else 0
    hidden, waited_for = (
        _ring(collectives.devices, links, total["dcn_bytes"] * s) for s in (1 - exposed, exposed)
    )
    compute_seconds = total["mxu"] + total["memory"] + total["host"]
    ops = [OpTime(k[0], k[1], seconds) for k, seconds in total.items() if isinstance(k, tuple)]
    waits = total["ici"], total["ici_busy"], total["dcn_stall"]
    return Price(
        mxu_seconds=total["mxu"],
        memory_seconds=total["memory"],
        ici_seconds=total["ici"],
        dcn_seconds=exposed * total["dcn_wire"] + total["dcn_stall"],
        host_seconds=total["host"],
        padding_seconds=total["padding"],
        starved_seconds=total["starved"],
        dcn_stall_seconds=total["dcn_stall"],
        flops=total["flops"],
        hbm_bytes=total["hbm_bytes"],
        gang=GangPrice(compute_seconds, *waits, hidden, waited_for, total["flops"]),
        memory=fused.memory,
        ops=tuple(sorted(ops, key=lambda op: -op.seconds)),
        unpriced=(*fused.program.caveats, *pricer.unpriced),
        assumed=tuple(pricer.assumed),
    )


def _ring(devices: Devices, links: Links, size_bytes: float) -> Traffic | None:
    """Each device sends to its counterpart on the next slice."""
    if size_bytes < 1:
        return None
    ordered = np.sort(devices)
    shift = len(devices) // len(np.unique(links.fleet.slice_of(ordered)))
    return Traffic(ordered, np.roll(ordered, -shift), np.full(len(devices), size_bytes))


class _Totals(dict[Hashable, float]):
    """Seconds and amounts by name, and seconds by an operation's kind and source."""

    def __missing__(self, key: Hashable) -> float:
        return 0.0

    def add(self, other: dict[Hashable, float] | dict[str, float], times: float = 1) -> None:
        for key, amount in other.items():
            self[key] += amount * times

    @property
    def seconds(self) -> float:
        return sum(self[part] for part in ("mxu", "memory", "ici", "dcn", "dcn_stall", "host"))


class _Pricer:
    def __init__(self, fused: Fused, collectives: Collectives, links: Links) -> None:
        self._fused, self._collectives, self._links = fused, collectives, links
        self._chip = links.fleet.chip
        staged_bytes = self._chip.vmem_bytes * VMEM_SHARE
        self._prefetch_limit_seconds = staged_bytes / self._chip.device_hbm_bytes_per_second
        self.unpriced: dict[str, None] = {}
        self.assumed: dict[str, None] = {}

    def block(self, plan: Plan, outer: loops.Known, trips: int = 1) -> _Totals:
        known = dict(outer)
        for op in plan.block.ops:
            if (value := loops.fold(op, known)) is not None:
                known[op.outputs[0]] = value
        once, total = _Totals(), _Totals()
        steps = [self._kernel(kernel, plan, known, once) for kernel in plan.kernels]
        once["memory"] -= prefetch(steps, trips, self._prefetch_limit_seconds)
        total.add(once, trips)
        transfers = _Totals()
        for step in (s for parts in steps for s in parts if s.queue not in (None, CORE)):
            transfers[step.medium] += step.seconds * trips
        if transfers and trips:
            waits = waits_of(plan, steps, trips, self._prefetch_limit_seconds)
            total.add(waits)
            for medium in ("ici", "host"):  # these take cycles and HBM bandwidth from the core
                hidden_seconds = min(
                    max(transfers[medium] - waits.get(medium, 0), 0), once.seconds * trips
                )
                total[medium] += hidden_seconds * (1 - self._chip.tuning.overlap)
        return total

    def _kernel(self, kernel: Kernel, plan: Plan, known: loops.Known, total: _Totals) -> list[Step]:
        root, fused = kernel.root, self._fused
        if root.blocks:
            total.add(inner := self._control_flow(kernel, known))
            return [Step(CORE, inner.seconds)]
        if root.kind in COLLECTIVES:
            return self._collective(root, total)
        if root.kind in OFFLOADS and (root.inputs[0] in fused.on_host) != (root.kind == "to_host"):
            rate = self._chip.pcie_bytes_per_second / self._chip.devices
            total[root.kind, root.source] += (seconds := root.inputs[0].size_bytes / rate)
            return [Step(root.kind, seconds, "host")]
        if self._is_free(kernel):
            return [Step(None)]
        if not is_modelled(root):
            name = root.attributes.get("target", root.kind)
            name = "a Pallas kernel with no cost_estimate" if name == "tpu_custom_call" else name
            self._note(self.unpriced, f"{name}, beyond reading and writing its arrays", root)
        elif "head_dim" in root.attributes.get("cost_estimate", ()):
            self._note(self.assumed, "splash attention has a causal mask", root)
        return [self._compute(kernel, plan, total)]

    def _is_free(self, kernel: Kernel) -> bool:
        root = kernel.root
        if kernel.is_view or root.kind in FREE | OFFLOADS or kernel in self._fused.riders:
            return True
        if root.kind not in UPDATES and all(
            op.kind in GENERATORS | {"broadcast_in_dim"} for op in kernel.ops
        ):
            return not kernel.inputs and root.outputs[0] not in self._fused.plan.block.results
        scalar = all(t.size_bytes <= _TINY_BYTES for t in (*kernel.inputs, *root.outputs))
        return scalar or (bool(root.outputs) and root.outputs[0] in self._fused.on_host)

    def _compute(self, kernel: Kernel, plan: Plan, total: _Totals) -> Step:
        chip, work = self._chip, self._fused.work(kernel)
        seconds, mxu_seconds = work.seconds(chip), work.mxu_seconds(chip)
        main = next((op for op in kernel.ops if op.kind in MATMULS), kernel.root)
        if main.kind == "ragged_dot":
            self._note(self.assumed, "a ragged matmul's groups are equal", main)
        total["mxu"] += mxu_seconds
        total["memory"] += seconds - mxu_seconds
        total["flops"] += work.flops
        total["hbm_bytes"] += work.hbm_bytes
        total[main.kind, main.source] += seconds
        if work.padded_flops:
            total["padding"] += mxu_seconds * (1 - work.flops / work.padded_flops)
            total["starved"] += max(
                work.hbm_bytes / chip.device_hbm_bytes_per_second - mxu_seconds, 0
            )
        given = (t for t in kernel.inputs if t in plan.block.given and self._fused.in_hbm(t))
        early_bytes = sum(tensor.size_bytes * kernel.shares[tensor] for tensor in given)
        early_bytes += kernel.root.inputs[1].size_bytes if kernel.root.kind in UPDATES else 0
        early_bytes = min(early_bytes, work.hbm_bytes, chip.vmem_bytes * VMEM_SHARE)
        spare_seconds = seconds - work.hbm_bytes / chip.device_hbm_bytes_per_second
        return Step(CORE, seconds, "", seconds - work.seconds(chip, early_bytes), spare_seconds)

    def _collective(self, op: Op, total: _Totals) -> list[Step]:
        links, tuning = self._links, self._chip.tuning
        cost, route = self._collectives.price(op, links)
        steps = [Step(route, cost.ici_seconds, "ici") if cost.ici_seconds else Step(None)]
        if cost.dcn_rounds:
            size_bytes = cost.dcn_bytes / tuning.dcn_efficiency  # as the NIC is held for
            wire_seconds = size_bytes / links.dcn_device_bytes_per_second
            stall_seconds = cost.dcn_rounds * (tuning.dcn_round_seconds + links.dcn_latency_seconds)
            total.add(
                {"dcn_bytes": size_bytes, "dcn_wire": wire_seconds, "dcn_stall": stall_seconds}
            )
            steps += [Step(CORE, stall_seconds), Step("dcn", wire_seconds, "dcn")]
        total["ici_busy"] += cost.ici_seconds
        name = f"{op.kind} over DCN" if cost.dcn_rounds else op.kind
        total[name, op.source] += sum(step.seconds for step in steps)
        return steps

    def _control_flow(self, kernel: Kernel, known: loops.Known) -> _Totals:
        op = kernel.root
        if op.kind != "while":
            branches = sorted((self.block(p, known) for p in kernel.plans), key=lambda t: t.seconds)
            if branches[-1].seconds > branches[0].seconds:
                self._note(self.assumed, "a conditional takes its slowest branch", op)
            return branches[-1]
        trips, inside = loops.trips(op, known), loops.invariants(op, known)
        if trips.count is None:
            self._note(self.unpriced, "all but one trip of a loop with no static bound", op)
        elif not trips.exact:
            self._note(self.assumed, f"a loop runs to its bound of {trips.count} trips", op)
        total = _Totals()
        for plan in kernel.plans:
            total.add(self.block(plan, inside, 1 if trips.count is None else trips.count))
        return total

    def _note(self, notes: dict[str, None], text: str, op: Op) -> None:
        notes[f"{text} ({op.source})" if op.source else text] = None
