"""Explains a run: what limits its step, and how far the step time can be trusted."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from byways._report.compiles import Compiles
from byways._report.steps import Steps, TenantSteps
from byways._report.text import duration, rough_duration
from byways.cluster.calibration import TIME_UNCERTAINTY
from byways.cluster.topology import Fleet
from byways.programs.cost import ranges
from byways.programs.cost.explain import bottleneck, explanation

_MANY_COMPILES = 4
_MOSTLY_IDLE = 0.5
_NOTABLE_SHARE = 0.2  # of the run
_LONG_COMPILE_SECONDS = 60
_BUSY_SCRIPT_SHARE = 0.9  # of the step
_LEAST_CPU_SECONDS = 0.02  # less may be JAX's dispatch, and would come and go between runs


@dataclass(frozen=True)
class _Usage:
    """Where a stretch of time goes: the mean step, or with no such step the whole run."""

    seconds: float
    program_seconds: Mapping[str, float]
    delay_seconds: Mapping[str, float]  # of sleep, and of each kind of transfer
    busy_fraction: float  # of the busiest slice


def diagnose(
    totals: Mapping[str, Any],
    steps: Steps | None,
    compiles: Compiles,
    fleet: Fleet,
    overflowed: str | None,
) -> dict[str, Any]:
    """`overflowed` names the request for HBM that ended the run, if one did."""
    step_seconds = steps.main.step_seconds if steps else None
    if steps and step_seconds and len(steps.tenants) == 1 and steps.main.programs:
        usage = _usage_of_step(steps.main, step_seconds, fleet)
    else:
        usage = _usage_of_run(totals)
    seconds_range = None
    if step_seconds is not None:
        seconds_range = list(ranges.seconds_range(step_seconds, _log_width(usage, compiles)))
    if overflowed:
        limit = f"HBM has no room for {overflowed}."
    else:
        limit = _busy_script(steps) or _bottleneck(totals, usage, compiles)
    return {
        "step_seconds_range": seconds_range,
        "bottleneck": limit,
        "programs": {
            name: {
                "compiles": compiles.counts[name],
                "compile_seconds": compiles.seconds[name],
                **explanation(price),
            }
            for name, price in compiles.slowest.items()
        },
        "unpriced": sorted(compiles.unpriced),
        "assumed": sorted(compiles.assumed),
    }


def _usage_of_step(own: TenantSteps, step_seconds: float, fleet: Fleet) -> _Usage:
    program_seconds: dict[str, float] = defaultdict(float)
    device_seconds = [0.0] * fleet.slices
    for share in own.programs:
        program_seconds[share.kind.name] += share.seconds
        for index, devices in zip(share.kind.slices, share.kind.devices, strict=True):
            device_seconds[index] += share.seconds * devices
    return _Usage(
        seconds=step_seconds,
        program_seconds=program_seconds,
        delay_seconds=own.delay_seconds,
        busy_fraction=max(device_seconds) / fleet.shape.devices / step_seconds,
    )


def _usage_of_run(totals: Mapping[str, Any]) -> _Usage:
    sleep = [row for row in totals["client"] if row["name"] == "sleep"]
    return _Usage(
        seconds=totals["simulated_seconds"],
        program_seconds={row["name"]: row["total_seconds"] for row in totals["computations"]},
        delay_seconds={row["name"]: row["total_seconds"] for row in (*totals["transfers"], *sleep)},
        busy_fraction=max(part["busy_fraction"] for part in totals["slices"]),
    )


def _log_width(usage: _Usage, compiles: Compiles) -> float:
    """Each program and transfer lends its own uncertainty, in proportion to its time."""
    weighted = [
        (seconds, ranges.log_width(compiles.slowest[name]))
        for name, seconds in usage.program_seconds.items()
        if name in compiles.slowest
    ]
    for name, seconds in usage.delay_seconds.items():
        weighted.append((seconds, 0 if name == "sleep" else TIME_UNCERTAINTY.network))
    # Time in which devices idle for the controller is known no better than the network's.
    idle_seconds = usage.seconds * (1 - usage.busy_fraction) - usage.delay_seconds.get("sleep", 0)
    weighted.append((max(idle_seconds, 0), TIME_UNCERTAINTY.network))
    total_seconds = sum(seconds for seconds, _ in weighted)
    return sum(seconds * width for seconds, width in weighted) / (total_seconds or 1)


def _busy_script(steps: Steps | None) -> str:
    """Under `--host-time` that time is on the timeline, and is named as any other delay is."""
    if steps is None or "script's CPU" in steps.main.delay_seconds:
        return ""
    cpu_seconds = steps.main.script_cpu_seconds or 0
    step_seconds = steps.main.step_seconds
    if not step_seconds or cpu_seconds < max(_BUSY_SCRIPT_SHARE * step_seconds, _LEAST_CPU_SECONDS):
        return ""
    return (
        f"The script's own code computes for {duration(cpu_seconds)} a step on this machine, "
        "which would limit the job. Only --host-time counts that in the step time."
    )


def _bottleneck(totals: Mapping[str, Any], usage: _Usage, compiles: Compiles) -> str:
    priced = [name for name in usage.program_seconds if name in compiles.slowest]
    if not priced:
        return "No program ran."
    name = max(priced, key=lambda name: usage.program_seconds[name])
    if recompiling := _recompiling(totals, usage, compiles, main=name):
        return recompiling
    if usage.busy_fraction >= _MOSTLY_IDLE:
        sentence = f"In {name}: {bottleneck(compiles.slowest[name])}"
    else:
        sentence = _why_idle(usage)
    return sentence + _long_compile(totals, compiles)


def _recompiling(totals: Mapping[str, Any], usage: _Usage, compiles: Compiles, main: str) -> str:
    """Names a program of the step whose compiles keep pace with its runs."""
    runs = {row["name"]: row["runs"] for row in totals["computations"]}
    for name in sorted(usage.program_seconds, key=lambda name: -compiles.seconds.get(name, 0)):
        # An eager operation is compiled for each of its shapes, but not again in each step.
        share = 1 / 2 if name == main else 3 / 4
        compiled = compiles.repeats[name] + 1
        if name not in runs or compiled < max(_MANY_COMPILES, share * runs[name]):
            continue
        if name == main or compiles.seconds[name] > _NOTABLE_SHARE * totals["simulated_seconds"]:
            return (
                f"{name} was compiled {compiles.counts[name]} times for {runs[name]} runs, which "
                f"on TPUs would take roughly {rough_duration(compiles.seconds[name])}. If its "
                "inputs need not vary so, pad them to a few fixed shapes."
            )
    return ""


def _long_compile(totals: Mapping[str, Any], compiles: Compiles) -> str:
    seconds = sum(compiles.seconds.values())
    if seconds < max(_LONG_COMPILE_SECONDS, totals["simulated_seconds"]):
        return ""
    name = max(compiles.seconds, key=lambda name: compiles.seconds[name])
    return (
        f" Compiling would take longer than this run, roughly {rough_duration(seconds)}, with the "
        f"most in {name}: keep JAX's compilation cache between runs."
    )


def _why_idle(usage: _Usage) -> str:
    causes = usage.delay_seconds
    cause = max(causes, key=lambda name: causes[name], default="")
    opening = f"No slice is busy over {usage.busy_fraction:.0%} of the time"
    if causes.get(cause, 0) < (1 - usage.busy_fraction) * usage.seconds / 2:
        return f"{opening}: programs wait for each other or for dispatch, or use few devices."
    return f"{opening}: most of the rest goes to {cause}."
