"""A program's price: what one run costs a device, in time and HBM."""

import hashlib
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from byways.cluster.calibration import (
    LAUNCH_SECONDS,
    SLICE_SKEW,
)
from byways.cluster.network.links import Links, Traffic
from byways.cluster.topology import Devices
from byways.programs.cost import scheduling
from byways.programs.cost.block_pricer import BlockPricer, Totals
from byways.programs.cost.collectives import Collectives
from byways.programs.cost.compile_time import compile_work
from byways.programs.cost.fused import Fused
from byways.programs.cost.ir import Program
from byways.programs.cost.memory import Memory
from byways.programs.cost.schedule import Schedule, Split
from byways.programs.graph import GangPrice

_ID_DIGITS = 12


@dataclass(frozen=True)
class OpTime:
    """An operation's whole time in one run, including any that overlaps other work."""

    kind: str
    source: str
    seconds: float


@dataclass(frozen=True)
class Price:
    """What one run of a program costs one device. The five parts of `seconds` do not overlap."""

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
    gang: GangPrice  # the same, as the timeline needs it
    memory: Memory
    ops: tuple[OpTime, ...]  # the costliest first
    unpriced: tuple[str, ...]  # what the price leaves out
    assumed: tuple[str, ...]  # what it could not know from the program
    # Seconds of the run, by the name of what lies outside the measured ground. The most first.
    seconds_outside: tuple[tuple[str, float], ...] = ()
    schedule: Schedule = field(default_factory=Schedule)
    compile_seconds: float = 0  # on a TPU's host, once
    compiled_kernels: int = 0  # the distinct ones, besides Pallas kernels

    @property
    def model_flops(self) -> float:
        """`flops`, without what `jax.checkpoint` computes a second time."""
        return self.gang.model_flops

    @property
    def program_id(self) -> str:
        """Tells programs of one name apart. It is a hash of the schedule, and empty with none."""
        return self.gang.program_id

    @property
    def split(self) -> Split:
        return Split(
            mxu_seconds=self.mxu_seconds,
            memory_seconds=self.memory_seconds,
            ici_seconds=self.ici_seconds,
            dcn_seconds=self.dcn_seconds,
            host_seconds=self.host_seconds,
        )

    @property
    def seconds(self) -> float:
        compute_seconds = self.mxu_seconds + self.memory_seconds
        return compute_seconds + self.ici_seconds + self.dcn_seconds + self.host_seconds


def price_program(
    program: Program, devices: Devices, links: Links, counts: Mapping[int, int] | None = None
) -> Price:
    """The price of one run of `program` on `devices`, given the state of the links.

    `counts` has what a real run's counters read: its loops' trips, and its branches' turns.
    """
    chip = links.fleet.chip
    collectives = Collectives(devices, links.fleet)
    try:
        return _full_price(Fused(program, chip), collectives, links, counts)
    except Exception as error:  # a gap in the model must not stop a program that can run
        opaque = Fused(program.without_body(error), chip)
        return _full_price(opaque, collectives, links, counts=None)


def _full_price(
    fused: Fused, collectives: Collectives, links: Links, counts: Mapping[int, int] | None
) -> Price:
    price = price_fused(fused, collectives, links, counts, with_schedule=True)
    work = compile_work(fused.plan)
    return replace(price, compile_seconds=work.seconds(), compiled_kernels=work.kernels)


def price_fused(
    fused: Fused,
    collectives: Collectives,
    links: Links,
    counts: Mapping[int, int] | None = None,
    *,
    with_schedule: bool = False,
) -> Price:
    """As `price_program`, for a caller that prices one program at many rates."""
    pricer = BlockPricer(fused, collectives, links, counts, with_schedule=with_schedule)
    total = pricer.block(fused.plan, outer={})
    skew_seconds = _skew_seconds(total, pricer.slices)
    total.dcn_stall_seconds += skew_seconds
    total.host_seconds += LAUNCH_SECONDS
    schedule = Schedule()
    if with_schedule:
        schedule = scheduling.finished(total.operations, LAUNCH_SECONDS, skew_seconds)
    exposed_share = 0.0
    if total.dcn_busy_seconds:
        exposed_share = min(max(total.dcn_wait_seconds / total.dcn_busy_seconds, 0), 1)
    ops = [OpTime(kind, source, seconds) for (kind, source), seconds in total.op_seconds.items()]
    return Price(
        mxu_seconds=total.mxu_seconds,
        memory_seconds=total.memory_seconds,
        ici_seconds=total.ici_seconds,
        dcn_seconds=exposed_share * total.dcn_busy_seconds + total.dcn_stall_seconds,
        host_seconds=total.host_seconds,
        padding_seconds=total.padding_seconds,
        starved_seconds=total.starved_seconds,
        dcn_stall_seconds=total.dcn_stall_seconds,
        flops=total.flops,
        hbm_bytes=total.hbm_bytes,
        gang=_gang_price(
            total, exposed_share, collectives.devices, links, _program_id(fused, schedule)
        ),
        memory=fused.memory,
        ops=tuple(sorted(ops, key=lambda op: -op.seconds)),
        unpriced=(*fused.program.caveats, *dict.fromkeys(pricer.unpriced)),
        assumed=tuple(dict.fromkeys(pricer.assumed)),
        seconds_outside=tuple(sorted(total.seconds_outside.items(), key=lambda item: -item[1])),
        schedule=schedule,
    )


def _program_id(fused: Fused, schedule: Schedule) -> str:
    """Leaves out the folders of source files, so that moving a script changes no event."""
    if not schedule.operations:
        return ""
    digest = hashlib.sha256(ascii((fused.program.name, fused.memory.peak_bytes)).encode())
    for op in schedule.leaves():
        amounts = f"{op.count:.9g} {op.seconds:.9g} {op.exposed_seconds:.9g}"
        place = (op.scope, os.path.basename(op.source))
        digest.update(ascii((op.name, op.shapes, amounts, place)).encode())
    return digest.hexdigest()[:_ID_DIGITS]


def _skew_seconds(total: Totals, slices: int) -> float:
    """The wait for the slowest of `slices`. They drift apart as they work, and DCN joins them."""
    own_seconds = total.mxu_seconds + total.memory_seconds + total.ici_seconds + total.host_seconds
    return own_seconds * SLICE_SKEW * math.log2(slices)


def _gang_price(
    total: Totals, exposed_share: float, devices: Devices, links: Links, program_id: str
) -> GangPrice:
    """In a run, DCN bytes are flows: those that compute hides, and then those that it waits for."""
    return GangPrice(
        compute_seconds=total.mxu_seconds + total.memory_seconds + total.host_seconds,
        ici_seconds=total.ici_seconds,
        ici_busy_seconds=total.ici_busy_seconds,
        dcn_stall_seconds=total.dcn_stall_seconds,
        hidden_traffic=_ring(devices, links, total.dcn_bytes * (1 - exposed_share)),
        exposed_traffic=_ring(devices, links, total.dcn_bytes * exposed_share),
        flops=total.flops,
        model_flops=total.model_flops,
        program_id=program_id,
    )


def _ring(devices: Devices, links: Links, size_bytes: float) -> Traffic | None:
    """Each device sends to its counterpart on the next slice."""
    if size_bytes < 1:
        return None
    ordered = np.sort(devices)
    shift = len(devices) // len(np.unique(links.fleet.slice_of(ordered)))
    return Traffic(ordered, np.roll(ordered, -shift), np.full(len(devices), size_bytes))
