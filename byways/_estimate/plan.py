"""Searches for the fleets and recipes that train a model soonest or for least."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from byways._estimate.reliability import reliability_of
from byways._estimate.result import Estimate, estimate_program
from byways._estimate.workload import Workload
from byways.cluster.chips import Chip
from byways.cluster.config.schema import Config
from byways.cluster.errors import ConfigError
from byways.cluster.slice_names import default_topologies
from byways.cluster.topology import Fleet, SliceShape
from byways.programs.compiler.lowering import lower
from byways.programs.cost.ir import Program
from byways.programs.models.architecture import Architecture, Recipe

_STATE_BYTES_PER_PARAMETER = 16  # f32 weights, gradients and two moments
_TENSOR_PARALLELISM = (1, 4, 8, 16)
_TOKENS_PER_DEVICE = (512, 1024, 2048, 4096, 8192, 16384, 32768)
_HIDDEN_ENOUGH = 0.05  # wider tensor parallelism cannot help a step that waits less than this
_REMATS: tuple[dict[str, Any], ...] = (  # from least HBM to most
    {"remat": "full"},
    {"remat": "custom", "remat_keep": ("q", "k", "v", "context")},
    {"remat": "minimal"},
)


@dataclass(frozen=True)
class Goal:
    arch: Architecture
    tokens: float
    seq_len: int
    max_batch_tokens: float
    max_chips: int | None
    max_usd: float | None
    precision: Any
    failures_per_host_day: float
    config: Config  # for its network and recovery


@dataclass(frozen=True)
class Option:
    workload: Workload
    estimate: Estimate
    goodput: float
    checkpoint_seconds: float  # between checkpoints
    hours: float  # with failures and checkpoints
    usd: float


def search(goal: Goal, chips: Sequence[Chip], on_fleet: Callable[[Fleet], None]) -> list[Option]:
    """The fastest option that surely fits, for each fleet tried. Some may be over budget."""
    searcher, options = _Searcher(goal), []
    for fleet in (fleet for chip in chips for fleet in _fleets(goal, chip)):
        on_fleet(fleet)
        options += sorted(searcher.options(fleet), key=lambda option: option.hours)[:1]
    return options


def _fleets(goal: Goal, chip: Chip) -> list[Fleet]:
    """Under a chip budget, the two largest. Otherwise up to three, from small ones up."""
    shapes = [(n,) for n in range(1, chip.pod_chips + 1)]
    named = default_topologies(chip).values() if chip.torus_rank else shapes
    slices = [s for t in named if (s := SliceShape(chip, t)).chips.bit_count() == 1]
    most = goal.max_chips or 2**14
    fleets = [Fleet(shape, 1) for shape in slices]
    counts = {most // slices[-1].chips, *(2**power for power in range(1, 9))} - {0, 1}
    fleets += [Fleet(slices[-1], count) for count in sorted(counts)]
    state_bytes = _STATE_BYTES_PER_PARAMETER * goal.arch.parameters()
    fleets = [
        fleet
        for fleet in fleets
        if fleet.slices * fleet.shape.chips <= most
        and state_bytes < 0.7 * fleet.devices * chip.usable_hbm_bytes
        and fleet.devices * _TOKENS_PER_DEVICE[0] <= goal.max_batch_tokens
    ]
    return fleets[-2:] if goal.max_usd is None else fleets[1::2][:3] or fleets


class _Searcher:
    def __init__(self, goal: Goal) -> None:
        self._goal = goal
        self._lowered: dict[Any, tuple[Program, Mapping[str, int]]] = {}  # chips share programs

    def options(self, fleet: Fleet) -> list[Option]:
        found: list[Option] = []
        state_bytes = _STATE_BYTES_PER_PARAMETER * self._goal.arch.parameters()
        one_slice_holds_it = state_bytes < 0.7 * fleet.shape.devices * fleet.chip.usable_hbm_bytes
        dcn = {"dp" if one_slice_holds_it else "fsdp": fleet.slices}
        for tp in (tp for tp in _TENSOR_PARALLELISM if tp <= fleet.shape.devices):
            rest = fleet.shape.devices // tp
            fsdp = math.gcd(
                rest,
                self._goal.arch.d_model // math.gcd(self._goal.arch.d_model, dcn.get("fsdp", 1)),
            )
            found += self._on_mesh(fleet, {"dp": rest // fsdp, "fsdp": fsdp, "tp": tp}, dcn)
            best = min(found, key=lambda option: option.hours, default=None)
            if best and best.estimate.ici_seconds < _HIDDEN_ENOUGH * best.estimate.step_seconds:
                break
        return found

    def _on_mesh(self, fleet: Fleet, ici: dict[str, int], dcn: dict[str, int]) -> Iterator[Option]:
        """The largest batch for each remat policy. What one cannot fit, the next cannot."""
        goal, shards = self._goal, fleet.devices // ici["tp"]
        sizes = {
            max(tokens * ici["tp"] // goal.seq_len, 1) * shards for tokens in _TOKENS_PER_DEVICE
        }
        batches = sorted(batch for batch in sizes if batch * goal.seq_len <= goal.max_batch_tokens)
        tiles = math.gcd(goal.seq_len, 4)
        for remat in _REMATS:
            recipe = Recipe(precision=goal.precision, vocab_tiling=tiles, **remat)
            while batches:
                job = Workload(fleet, goal.arch, recipe, ici, dcn, batches[-1], goal.seq_len)
                try:
                    option = self._option(job)
                except ConfigError:  # this mesh does not divide the model
                    return
                if option.estimate.fits:
                    yield option
                    break
                batches.pop()

    def _option(self, job: Workload) -> Option:
        mesh = job.mesh()
        if (key := (mesh, job.recipe, job.batch)) not in self._lowered:
            self._lowered[key] = lower(*job.function(mesh))
        goal, network = self._goal, self._goal.config.network
        estimate = estimate_program(*self._lowered[key], job.fleet, network)
        risk = reliability_of(
            goal.arch.parameters(),
            job.fleet.hosts,
            goal.failures_per_host_day,
            network,
            goal.config.recovery,
        )
        interval_seconds = max(risk.best_interval_seconds(), estimate.step_seconds)
        goodput = max(risk.goodput(interval_seconds), 1e-9)
        hours = math.ceil(goal.tokens / job.tokens) * estimate.step_seconds / 3600 / goodput
        chips = job.fleet.slices * job.fleet.shape.chips
        return Option(
            job,
            estimate,
            goodput,
            interval_seconds,
            hours,
            hours * chips * job.fleet.chip.usd_per_hour,
        )
