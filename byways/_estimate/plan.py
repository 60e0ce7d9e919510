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
_MAX_STATE_SHARE = 0.7  # of HBM; assumed, to leave room for activations
_DEFAULT_MAX_CHIPS = 2**14
_TENSOR_PARALLELISM = (1, 4, 8, 16)
_TOKENS_PER_DEVICE = (512, 1024, 2048, 4096, 8192, 16384, 32768)
_NEGLIGIBLE_ICI_SHARE = 0.05  # wider tensor parallelism cannot help a step that waits less
_REMATS: tuple[dict[str, Any], ...] = (  # from least HBM to most
    {"remat": "full"},
    {"remat": "custom", "remat_keep": ("q", "k", "v", "context")},
    {"remat": "minimal"},
)


@dataclass(frozen=True)
class Goal:
    """What the user wants to train, and the budgets that a plan must keep to."""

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
    """One way to reach the goal, with what it takes in all."""

    workload: Workload
    estimate: Estimate
    goodput: float
    checkpoint_seconds: float  # between checkpoints
    hours: float  # with failures and checkpoints
    usd: float


def search(goal: Goal, chips: Sequence[Chip], on_fleet: Callable[[Fleet], None]) -> list[Option]:
    """The fastest option that surely fits, for each fleet tried. Some may be over budget."""
    searcher = _Searcher(goal)
    options = []
    for fleet in (fleet for chip in chips for fleet in _fleets(goal, chip)):
        on_fleet(fleet)
        if found := searcher.options(fleet):
            options.append(_fastest(found))
    return options


def _fastest(options: Sequence[Option]) -> Option:
    return min(options, key=lambda option: option.hours)


def _holds_state(arch: Architecture, chip: Chip, devices: int) -> bool:
    state_bytes = _STATE_BYTES_PER_PARAMETER * arch.parameters()
    return state_bytes < _MAX_STATE_SHARE * devices * chip.usable_hbm_bytes


def _slice_shapes(chip: Chip) -> list[SliceShape]:
    """Those whose number of chips is a power of two, from the smallest up."""
    if chip.torus_rank:
        topologies = list(default_topologies(chip).values())
    else:
        topologies = [(chips,) for chips in range(1, chip.pod_chips + 1)]
    shapes = (SliceShape(chip, topology) for topology in topologies)
    return [shape for shape in shapes if shape.chips.bit_count() == 1]


def _fleets(goal: Goal, chip: Chip) -> list[Fleet]:
    """Every size within the budget that can hold the model and use a batch."""
    shapes = _slice_shapes(chip)
    largest = shapes[-1]
    max_chips = goal.max_chips or _DEFAULT_MAX_CHIPS
    counts = {max_chips // largest.chips, *(2**power for power in range(1, 9))} - {0, 1}
    fleets = [Fleet(shape, slices=1) for shape in shapes]
    fleets += [Fleet(largest, slices=count) for count in sorted(counts)]
    return [
        fleet
        for fleet in fleets
        if fleet.slices * fleet.shape.chips <= max_chips
        and _holds_state(goal.arch, chip, fleet.devices)
        and fleet.devices * _TOKENS_PER_DEVICE[0] <= goal.max_batch_tokens
    ]


class _Searcher:
    """Tries meshes, batches and remat policies on one fleet after another."""

    def __init__(self, goal: Goal) -> None:
        self._goal = goal
        self._lowered: dict[Any, tuple[Program, Mapping[str, int]]] = {}  # chips share programs

    def options(self, fleet: Fleet) -> list[Option]:
        arch = self._goal.arch
        one_slice_holds_state = _holds_state(arch, fleet.chip, fleet.shape.devices)
        dcn = {"dp" if one_slice_holds_state else "fsdp": fleet.slices}
        d_model_per_slice = arch.d_model // math.gcd(arch.d_model, dcn.get("fsdp", 1))
        found: list[Option] = []
        for tp in _TENSOR_PARALLELISM:
            if tp > fleet.shape.devices:
                break
            rest = fleet.shape.devices // tp
            fsdp = math.gcd(rest, d_model_per_slice)
            found += self._on_mesh(fleet, {"dp": rest // fsdp, "fsdp": fsdp, "tp": tp}, dcn)
            if found:
                best = _fastest(found).estimate
                if best.ici_seconds < _NEGLIGIBLE_ICI_SHARE * best.step_seconds:
                    break
        return found

    def _on_mesh(self, fleet: Fleet, ici: dict[str, int], dcn: dict[str, int]) -> Iterator[Option]:
        """The largest batch for each remat policy. What one cannot fit, the next cannot."""
        goal = self._goal
        shards = fleet.devices // ici["tp"]
        sizes = {
            max(tokens * ici["tp"] // goal.seq_len, 1) * shards for tokens in _TOKENS_PER_DEVICE
        }
        batches = sorted(batch for batch in sizes if batch * goal.seq_len <= goal.max_batch_tokens)
        tiles = math.gcd(goal.seq_len, 4)
        for remat in _REMATS:
            recipe = Recipe(precision=goal.precision, vocab_tiling=tiles, **remat)
            while batches:
                job = Workload(
                    fleet=fleet,
                    arch=goal.arch,
                    recipe=recipe,
                    ici=ici,
                    dcn=dcn,
                    batch=batches[-1],
                    seq_len=goal.seq_len,
                )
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
        key = (mesh, job.recipe, job.batch)
        if key not in self._lowered:
            self._lowered[key] = lower(*job.function(mesh))
        goal = self._goal
        network = goal.config.network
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
            workload=job,
            estimate=estimate,
            goodput=goodput,
            checkpoint_seconds=interval_seconds,
            hours=hours,
            usd=hours * chips * job.fleet.chip.usd_per_hour,
        )
