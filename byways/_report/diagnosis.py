"""Explains a run from its totals and its programs' prices."""

from collections.abc import Mapping
from typing import Any

from byways._report.compiles import Compiles
from byways.programs.cost.explain import bottleneck, explanation

_MANY_COMPILES = 4
_MOSTLY_IDLE = 0.5


def diagnose(totals: Mapping[str, Any], compiles: Compiles) -> dict[str, Any]:
    return {
        "bottleneck": _bottleneck(totals, compiles),
        "programs": {
            name: {"compiles": compiles.counts[name], **explanation(price)}
            for name, price in compiles.slowest.items()
        },
        "unpriced": sorted(compiles.unpriced),
        "assumed": sorted(compiles.assumed),
    }


def _bottleneck(totals: Mapping[str, Any], compiles: Compiles) -> str:
    priced = [row for row in totals["computations"] if row["name"] in compiles.slowest]
    if not priced:
        return "No program ran."
    name, runs = priced[0]["name"], priced[0]["runs"]
    if compiles.repeats[name] + 1 >= max(_MANY_COMPILES, runs / 2):
        return (
            f"{name} was compiled {compiles.counts[name]} times for {runs} runs, which on TPUs "
            "would outweigh the times here: pad its inputs to a few fixed shapes."
        )
    if (busy := max(part["busy_fraction"] for part in totals["slices"])) >= _MOSTLY_IDLE:
        return f"In {name}: {bottleneck(compiles.slowest[name])}"
    sleep = [row for row in totals["client"] if row["name"] == "sleep"]
    causes = {row["name"]: row["total_seconds"] for row in (*totals["transfers"], *sleep)}
    cause = max(causes, key=lambda name: causes[name], default="")
    opening = f"No slice is busy over {busy:.0%} of the time"
    if causes.get(cause, 0) < (1 - busy) * totals["simulated_seconds"] / 2:
        return f"{opening}: programs wait for each other or for dispatch, or use few devices."
    return f"{opening}: most of the rest goes to {cause}."
