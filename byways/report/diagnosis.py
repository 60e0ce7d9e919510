"""Explains a run from its totals and its programs' prices."""

from collections.abc import Mapping, Sequence
from typing import Any

from byways.programs.cost.explain import bottleneck, explanation
from byways.programs.cost.price import Price

_MANY_COMPILES = 4
_MOSTLY_IDLE = 0.5


def diagnose(totals: Mapping[str, Any], prices: Mapping[str, Sequence[Price]]) -> dict[str, Any]:
    """Where several programs share a name, the slowest speaks for them."""
    slowest = {name: max(found, key=lambda price: price.seconds) for name, found in prices.items()}
    notes = {
        key: sorted(
            {f"{name}: {n}" for name in prices for p in prices[name] for n in getattr(p, key)}
        )
        for key in ("unpriced", "assumed")
    }
    programs = {
        name: {"compiles": len(prices[name]), **explanation(price)}
        for name, price in slowest.items()
    }
    return {"bottleneck": _bottleneck(totals, prices, slowest), "programs": programs, **notes}


def _bottleneck(
    totals: Mapping[str, Any], prices: Mapping[str, Sequence[Price]], slowest: Mapping[str, Price]
) -> str:
    if not totals["computations"]:
        return "No program ran."
    name, runs = (totals["computations"][0][key] for key in ("name", "runs"))
    if (compiles := len(prices[name])) >= max(_MANY_COMPILES, runs / 2):
        return (
            f"{name} was compiled {compiles} times for {runs} runs, which on TPUs would outweigh "
            "the times here: pad its inputs to a few fixed shapes."
        )
    if (busy := max(part["busy_fraction"] for part in totals["slices"])) >= _MOSTLY_IDLE:
        return f"In {name}: {bottleneck(slowest[name])}"
    sleep = [row for row in totals["client"] if row["name"] == "sleep"]
    causes = {row["name"]: row["total_seconds"] for row in (*totals["transfers"], *sleep)}
    cause = max(causes, key=lambda name: causes[name], default="")
    if causes.get(cause, 0) < (1 - busy) * totals["simulated_seconds"] / 2:
        return f"No slice is busy over {busy:.0%} of the time: programs are too short to hide their dispatch, or use few devices."
    return f"No slice is busy over {busy:.0%} of the time: most of the rest goes to {cause}."
