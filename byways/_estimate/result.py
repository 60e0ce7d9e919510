"""An estimate, and how one is made from a function."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import jax

from byways._estimate.mesh import chip_alone, mesh_devices
from byways._estimate.workload import Workload
from byways._report.text import duration, with_range
from byways.cluster.config.schema import NetworkConfig
from byways.cluster.errors import ConfigError
from byways.cluster.network.links import Links
from byways.cluster.topology import Fleet
from byways.cluster.units import size_text
from byways.programs.compiler.lowering import lower
from byways.programs.cost import ranges
from byways.programs.cost.capacity import Verdict, buffer_text, peak_range, verdict
from byways.programs.cost.explain import explanation
from byways.programs.cost.ir import Program
from byways.programs.cost.memory import Buffer, buffer_of, largest
from byways.programs.cost.price import price_program

_PARTS = {
    "mxu": "MXU",
    "memory": "memory-bound",
    "ici": "exposed ICI",
    "dcn": "exposed DCN",
    "host": "host",
}


@dataclass(frozen=True)
class Estimate:
    """The predicted time and HBM of one run of a program. Printing it explains it.

    Bytes and FLOPs are for one device. The five parts from `mxu_seconds` to `host_seconds` add up
    to `step_seconds`.
    """

    fleet: str
    step_seconds: float
    mxu_seconds: float
    memory_seconds: float
    ici_seconds: float
    dcn_seconds: float
    host_seconds: float
    flops: float
    hbm_peak_bytes: int
    hbm_capacity_bytes: int
    hbm_verdict: Verdict
    bottleneck: str
    costliest_ops: Sequence[Mapping[str, Any]]  # each has kind, source and seconds
    largest_buffers: Sequence[Mapping[str, Any]]  # each has label, source and size_bytes
    unpriced: tuple[str, ...]
    assumed: tuple[str, ...]
    step_seconds_range: tuple[float, float]
    hbm_peak_bytes_range: tuple[int, int]
    outside_measured_ground: Sequence[str]  # what widens the range, with its share of the time

    @property
    def fits(self) -> bool | None:
        """None if it is too close to call."""
        return {"fits": True, "overflows": False}.get(self.hbm_verdict)

    def __str__(self) -> str:
        step = with_range(duration, self.step_seconds, self.step_seconds_range)
        lines = [self.fleet, "", f"Step: {step}. {self.bottleneck}"]
        for part, title in _PARTS.items():
            seconds = getattr(self, f"{part}_seconds")
            lines.append(f"{duration(seconds):>12}  {seconds / self.step_seconds:4.0%}  {title}")
        lines += ["", "Costliest operations, with any time that overlaps others:"]
        lines += [
            f"{duration(op['seconds']):>12}  {op['kind']}  {op['source']}".rstrip()
            for op in self.costliest_ops
        ]
        used = with_range(size_text, self.hbm_peak_bytes, self.hbm_peak_bytes_range)
        capacity = size_text(self.hbm_capacity_bytes)
        lines += ["", f"HBM for each device: {used} of {capacity}; {self.hbm_verdict}."]
        lines += [buffer_text(Buffer(**buffer)) for buffer in self.largest_buffers]
        notes = [f"Not priced: {note}" for note in self.unpriced]
        notes += [f"Assumed: {note}" for note in self.assumed]
        notes += [f"Outside the measured ground: {part}" for part in self.outside_measured_ground]
        if notes:
            lines += ["", *notes]
        return "\n".join(lines)


def estimate_program(
    program: Program,
    axes: Mapping[str, int],
    fleet: Fleet,
    network: NetworkConfig,
    notes: Sequence[str] = (),
) -> Estimate:
    if program.devices == 1 and fleet.devices > 1:
        notes = [*notes, "nothing is sharded, so the program runs on one device"]
    if not fleet.chip.torus_rank:
        notes = [*notes, f"{fleet.chip.name} is unvalidated: no measurement backs these figures"]
    devices = (0,) if program.devices == 1 else mesh_devices(fleet, axes or {"": program.devices})
    price = price_program(program, devices, Links(fleet, network))
    memory = price.memory
    capacity_bytes = fleet.chip.usable_hbm_bytes
    held = (port for port in program.arguments if port.memory_kind == "device")
    arguments = [buffer_of(port.tensor, f"argument {port.name}") for port in held]
    return Estimate(
        fleet=fleet.describe(),
        step_seconds=price.seconds,
        step_seconds_range=ranges.seconds_range(price.seconds, ranges.log_width(price)),
        hbm_peak_bytes_range=peak_range(memory.peak_bytes, memory.temporary_bytes),
        flops=price.flops,
        hbm_peak_bytes=memory.peak_bytes,
        hbm_capacity_bytes=capacity_bytes,
        hbm_verdict=verdict(memory.peak_bytes, memory.temporary_bytes, capacity_bytes),
        largest_buffers=list(map(asdict, largest([*memory.largest_temporaries, *arguments]))),
        unpriced=price.unpriced,
        assumed=(*notes, *price.assumed),
        **explanation(price),
    )


def estimate_function(function: Any, arguments: Sequence[Any], fleet: Fleet) -> Estimate:
    for path, leaf in jax.tree.leaves_with_path(arguments):
        if isinstance(sharding := getattr(leaf, "sharding", None), jax.sharding.NamedSharding):
            _check_divides(f"args{jax.tree_util.keystr(path)}", leaf.shape, sharding)
    with jax.sharding.use_abstract_mesh(chip_alone(fleet.chip)):
        program, axes = lower(function, arguments)
    return estimate_program(program, axes, fleet, NetworkConfig())


def estimate_workload(workload: Workload, network: NetworkConfig) -> Estimate:
    program, axes = lower(*workload.function(workload.mesh()))
    arch = workload.arch
    notes = []
    if arch.experts and arch.capacity_factor is None and axes.get("expert", 1) > 1:
        notes.append("routing is balanced among the experts")
    return estimate_program(program, axes, workload.fleet, network, notes)


def _check_divides(name: str, shape: tuple[int, ...], sharding: Any) -> None:
    for dimension, (length, axes) in enumerate(zip(shape, sharding.spec, strict=False)):
        names = axes if isinstance(axes, tuple) else (axes,)
        if length % (parts := math.prod(sharding.mesh.shape.get(axis, 1) for axis in names)):
            raise ConfigError(
                f"dimension {dimension} of {name} is {length}, which {axes!r} of size {parts} does "
                f"not divide; valid is a dimension of {math.ceil(length / parts) * parts}, or an "
                f"axis of size {math.gcd(length, parts)}"
            )
