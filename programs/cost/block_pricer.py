"""Adds up a block's kernels on the core, with collectives and offloads overlapping them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields

from byways.cluster.calibration import (
    OFFLOAD_OVERLAP,
    SCALAR_BYTES,
    VMEM_SHARE,
)
from byways.cluster.network.links import Links
from byways.programs.cost import loops, scheduling
from byways.programs.cost.collectives import Collectives
from byways.programs.cost.fused import Fused
from byways.programs.cost.fusion import Kernel, Plan
from byways.programs.cost.ground import outside_ground
from byways.programs.cost.ir import Op, describe
from byways.programs.cost.kinds import COLLECTIVES, FREE, GENERATORS, OFFLOADS, UPDATES
from byways.programs.cost.overlap import (
    CORE,
    FREE_STAGE,
    Medium,
    Playing,
    Stage,
    Waits,
    exposures,
    play,
    prefetch,
)
from byways.programs.cost.schedule import Operation, is_recomputed
from byways.programs.cost.work import is_modelled


@dataclass
class Totals:
    """The running sums for a block or a loop. A new amount needs only a field here."""

    # The core's time, in parts that do not overlap.
    mxu_seconds: float = 0.0
    memory_seconds: float = 0.0
    ici_seconds: float = 0.0
    dcn_wait_seconds: float = 0.0  # for bytes that compute does not hide
    dcn_stall_seconds: float = 0.0
    host_seconds: float = 0.0
    # Parts of those, as in `Price`.
    padding_seconds: float = 0.0
    starved_seconds: float = 0.0
    # The links' time, whether or not compute hides it.
    ici_busy_seconds: float = 0.0
    dcn_busy_seconds: float = 0.0
    # The work done.
    flops: float = 0.0
    model_flops: float = 0.0
    hbm_bytes: float = 0.0
    dcn_bytes: float = 0.0
    # By an operation's kind and source.
    op_seconds: dict[tuple[str, str], float] = field(default_factory=lambda: defaultdict(float))
    seconds_outside: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    # A block's operations in one trip, or the loop itself. `add` leaves these alone.
    operations: list[Operation] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        seconds = self.mxu_seconds + self.memory_seconds + self.ici_seconds
        return seconds + self.dcn_wait_seconds + self.dcn_stall_seconds + self.host_seconds

    def add(self, other: "Totals", times: float = 1) -> None:
        for name in _AMOUNTS:
            setattr(self, name, getattr(self, name) + getattr(other, name) * times)
        for op, seconds in other.op_seconds.items():
            self.op_seconds[op] += seconds * times
        for name, seconds in other.seconds_outside.items():
            self.seconds_outside[name] += seconds * times

    def add_transfers(self, *losses: Waits) -> None:
        for lost in losses:
            self.ici_seconds += lost.get("ici", 0)
            self.dcn_wait_seconds += lost.get("dcn", 0)
            self.dcn_stall_seconds += lost.get("dcn_latency", 0)
            self.host_seconds += lost.get("host", 0)


_AMOUNTS = [amount.name for amount in fields(Totals) if amount.type is float]


class BlockPricer:
    """Walks a program's blocks, adding up their kernels and noting what it had to leave or assume.

    Each method that prices a kernel adds to `total`, and returns the stages that `overlap` plays.
    """

    def __init__(
        self,
        fused: Fused,
        collectives: Collectives,
        links: Links,
        counts: Mapping[int, int] | None,
        *,
        with_schedule: bool,
    ) -> None:
        self._with_schedule = with_schedule
        self._control: dict[Kernel, list[Operation]] = {}  # of each loop and conditional
        self._counts = counts
        self._fused = fused
        self._collectives = collectives
        self._links = links
        self._chip = links.fleet.chip
        self._prefetch_limit_bytes = self._chip.vmem_bytes * VMEM_SHARE
        self._prefetch_limit_seconds = (
            self._prefetch_limit_bytes / self._chip.device_hbm_bytes_per_second
        )
        self.slices = 1  # the most that one collective joins
        self.unpriced: list[str] = []
        self.assumed: list[str] = []

    def block(self, plan: Plan, outer: loops.Known, trips: float = 1) -> Totals:
        """The totals for `trips` runs of a block, one after another."""
        known = loops.fold_all(plan.block.ops, outer)
        one_trip = Totals()
        stages = [self._stages(kernel, plan, known, one_trip) for kernel in plan.kernels]
        one_trip.memory_seconds -= prefetch(stages, trips, self._prefetch_limit_seconds)
        total = Totals()
        total.add(one_trip, trips)
        playing = Playing(waits={}, blame={}, first_trip_ends=dict.fromkeys(range(len(stages)), 0))
        interference: Waits = {}
        if trips and any(own[0].medium is not None for own in stages):
            playing = play(plan, stages, trips, self._prefetch_limit_seconds)
            interference = self._interference(
                stages, playing.waits, trips, one_trip.seconds * trips
            )
            total.add_transfers(playing.waits, interference)
        if trips and self._with_schedule:
            exposed = exposures(stages, playing, interference, trips)
            total.operations = scheduling.in_played_order(
                (operation, end)
                for index, end in playing.first_trip_ends.items()
                for operation in self._operations(
                    plan.kernels[index], stages[index], exposed[index]
                )
            )
        return total

    def _operations(
        self, kernel: Kernel, stages: list[Stage], exposed: Waits
    ) -> Iterable[Operation]:
        if kernel in self._control:
            return self._control[kernel]
        if stages[0].medium is not None:
            return [scheduling.transfer_operation(kernel.root, stages, exposed)]
        if stages[0].seconds:
            return [scheduling.compute_operation(self._fused, kernel, stages[0].seconds)]
        return []

    def _interference(
        self, stages: list[list[Stage]], waits: Waits, trips: float, core_seconds: float
    ) -> Waits:
        """Even a hidden transfer takes cycles and HBM bandwidth from the core."""
        transfers = [stage for own in stages for stage in own if stage.medium is not None]

        def interference_seconds(medium: Medium, overlap: float) -> float:
            moving = (s for s in transfers if s.medium == medium and s.resource is not None)
            busy_seconds = trips * sum(stage.seconds for stage in moving)
            hidden_seconds = min(max(busy_seconds - waits.get(medium, 0), 0), core_seconds)
            return hidden_seconds * (1 - overlap)

        overlap = self._chip.tuning.overlap
        offload_overlap = OFFLOAD_OVERLAP.get(self._chip.name, overlap)
        return {
            "ici": interference_seconds("ici", overlap),
            "host": interference_seconds("host", offload_overlap),
        }

    def _stages(self, kernel: Kernel, plan: Plan, known: loops.Known, total: Totals) -> list[Stage]:
        try:
            return self._kernel(kernel, plan, known, total)
        except Exception as error:  # a gap in the model must not stop a program that can run
            main = kernel.matmul or kernel.root
            self.unpriced.append(_at(main, f"{main.name}, because of {describe(error)}"))
            return [FREE_STAGE]

    def _kernel(self, kernel: Kernel, plan: Plan, known: loops.Known, total: Totals) -> list[Stage]:
        root = kernel.root
        if root.blocks:
            inner = (
                self._loop(kernel, known)
                if root.kind == "while"
                else self._conditional(kernel, known)
            )
            total.add(inner)
            self._control[kernel] = inner.operations
            return [Stage(resource=CORE, seconds=inner.seconds)]
        if root.kind in COLLECTIVES:
            stages = self._collective(root, total)
        elif root.kind in OFFLOADS:
            stages = [self._offload(root, total)]
        elif self._is_free(kernel):
            return [FREE_STAGE]
        else:
            self._note_limits(kernel)
            stages = [self._compute(kernel, plan, total)]
        if (name := outside_ground(kernel, self._chip)) is not None:
            total.seconds_outside[name] += sum(stage.seconds for stage in stages)
        return stages

    def _counted(self, op: Op) -> tuple[float, ...] | None:
        """A loop's mean trips, or each branch's share of turns, if a real run counted them."""
        if self._counts is None or op.attributes.get("counter") is None:
            return None
        return loops.counted(op, self._counts)

    def _trips(self, op: Op, known: loops.Known) -> float:
        if (counted := self._counted(op)) is not None:
            return counted[0]
        trips = loops.trips(op, known)
        if trips.count is None:
            self.unpriced.append(_at(op, "all but one trip of a loop with no static bound"))
        elif not trips.exact:
            self.assumed.append(_at(op, f"a loop runs to its bound of {trips.count} trips"))
        return 1 if trips.count is None else trips.count

    def _loop(self, kernel: Kernel, known: loops.Known) -> Totals:
        count = self._trips(kernel.root, known)
        inside = loops.invariants(kernel.root, known)
        total = Totals()
        body = []
        for plan in kernel.plans:
            block = self.block(plan, inside, count)
            total.add(block)
            body += block.operations
        total.operations = scheduling.control_operations(kernel.root, body, count)
        return total

    def _conditional(self, kernel: Kernel, known: loops.Known) -> Totals:
        branches = [self.block(plan, known) for plan in kernel.plans]
        if (shares := self._counted(kernel.root)) is not None:
            total = Totals()
            for branch, share in zip(branches, shares, strict=True):
                total.add(branch, share)
                total.operations += scheduling.control_operations(
                    kernel.root, branch.operations, share
                )
            return total
        branches.sort(key=lambda branch: branch.seconds)
        if branches[-1].seconds > branches[0].seconds:
            self.assumed.append(_at(kernel.root, "a conditional takes its slowest branch"))
        slowest = branches[-1]
        slowest.operations = scheduling.control_operations(kernel.root, slowest.operations, 1)
        return slowest

    def _collective(self, op: Op, total: Totals) -> list[Stage]:
        """Latency holds no link, so small collectives that are independent pay it together."""
        cost, route = self._collectives.price(op, self._links)
        self.slices = max(self.slices, cost.slices)
        total.ici_busy_seconds += cost.ici_wire_seconds
        stages = []
        if cost.ici_latency_seconds:
            stages.append(Stage(resource=None, seconds=cost.ici_latency_seconds, medium="ici"))
        if cost.ici_wire_seconds:
            stages.append(Stage(resource=route, seconds=cost.ici_wire_seconds, medium="ici"))
        name = op.kind
        if cost.dcn_rounds:
            name += " over DCN"
            stages += self._over_dcn(cost.dcn_bytes, cost.dcn_rounds, total)
        total.op_seconds[name, op.source] += sum(stage.seconds for stage in stages)
        return stages or [FREE_STAGE]

    def _over_dcn(self, size_bytes: float, rounds: int, total: Totals) -> list[Stage]:
        tuning = self._chip.tuning
        nic_bytes = size_bytes / tuning.dcn_efficiency  # what the NIC could send while it is held
        busy_seconds = nic_bytes / self._links.dcn_device_bytes_per_second
        latency_seconds = rounds * (tuning.dcn_round_seconds + self._links.dcn_latency_seconds)
        total.dcn_bytes += nic_bytes
        total.dcn_busy_seconds += busy_seconds
        return [
            Stage(resource=None, seconds=latency_seconds, medium="dcn_latency"),
            Stage(resource="dcn", seconds=busy_seconds, medium="dcn"),
        ]

    def _offload(self, op: Op, total: Totals) -> Stage:
        """PCIe carries both ways at once, so each way is a resource."""
        value = op.inputs[0]
        is_there_already = (value in self._fused.on_host) == (op.kind == "to_host")
        if is_there_already:
            return FREE_STAGE
        seconds = value.size_bytes / (self._links.pcie_bytes_per_second / self._chip.devices)
        total.op_seconds[op.kind, op.source] += seconds
        return Stage(resource=op.kind, seconds=seconds, medium="host")

    def _is_free(self, kernel: Kernel) -> bool:
        root = kernel.root
        if root.is_host_callback:  # the controller charges each call as it happens
            return True
        if kernel.is_view or root.kind in FREE or kernel in self._fused.merged_updates:
            return True
        if all(op.kind in GENERATORS or op.kind == "broadcast_in_dim" for op in kernel.ops):
            return not kernel.inputs and root.outputs[0] not in self._fused.plan.block.results
        if all(tensor.size_bytes <= SCALAR_BYTES for tensor in (*kernel.inputs, *root.outputs)):
            return True
        return bool(root.outputs) and root.outputs[0] in self._fused.on_host

    def _note_limits(self, kernel: Kernel) -> None:
        root = kernel.root
        if not is_modelled(root):
            name = (
                "an unreadable Pallas kernel with no cost_estimate"
                if root.name == "tpu_custom_call"
                else root.name
            )
            self.unpriced.append(_at(root, f"{name}, beyond reading and writing its arrays"))
        pallas_cost = root.attributes.get("pallas_cost")
        if pallas_cost is not None:
            self.assumed += [_at(root, assumption) for assumption in pallas_cost.assumptions]
        if kernel.matmul is not None and kernel.matmul.kind == "ragged_dot":
            self.assumed.append(_at(kernel.matmul, "a ragged matmul's groups are equal"))

    def _compute(self, kernel: Kernel, plan: Plan, total: Totals) -> Stage:
        work = self._fused.work(kernel)
        seconds = work.seconds(self._chip)
        mxu_seconds = work.mxu_seconds(self._chip)
        hbm_seconds = work.hbm_bytes / self._chip.device_hbm_bytes_per_second
        main = kernel.matmul or kernel.root
        total.mxu_seconds += mxu_seconds
        total.memory_seconds += seconds - mxu_seconds
        total.flops += work.flops
        if not is_recomputed(main.scope):
            total.model_flops += work.flops
        total.hbm_bytes += work.hbm_bytes
        total.op_seconds[main.kind, main.source] += seconds
        if work.padded_flops:
            total.padding_seconds += mxu_seconds * (1 - work.flops / work.padded_flops)
            total.starved_seconds += max(hbm_seconds - mxu_seconds, 0)
        prefetched_bytes = min(
            self._movable_bytes(kernel, plan), work.hbm_bytes, self._prefetch_limit_bytes
        )
        return Stage(
            resource=CORE,
            seconds=seconds,
            prefetch_seconds=seconds - work.seconds(self._chip, prefetched_bytes),
            hbm_idle_seconds=seconds - hbm_seconds,
        )

    def _movable_bytes(self, kernel: Kernel, plan: Plan) -> float:
        """HBM traffic that can move out of the kernel: reads of the block's inputs, and updates."""
        given = (t for t in kernel.inputs if t in plan.block.given and self._fused.in_hbm(t))
        size_bytes = sum(tensor.size_bytes * kernel.shares[tensor] for tensor in given)
        if kernel.root.kind in UPDATES:
            size_bytes += kernel.root.inputs[1].size_bytes
        return size_bytes


def _at(op: Op, note: str) -> str:
    return f"{note} ({op.source})" if op.source else note
