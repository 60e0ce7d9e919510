"""Keeps count of a run's compiles: their prices, the cache's part, and why each happened."""

import threading
from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from byways.programs.compiler.cache import Lookup
from byways.programs.cost.price import Price

_MOST_KEPT = 1000  # causes, and signatures, so that a service's memory stays flat


@dataclass(frozen=True)
class Signature:
    """What a compile depends on. All but the arguments' types are hashes."""

    tenant: int
    devices: int
    types: tuple[str, ...]
    shardings: int
    code: int


def recompile_cause(old: Signature, new: Signature) -> str:
    if len(old.types) != len(new.types):
        return f"it has {len(new.types)} arguments, not {len(old.types)}"
    for i, (before, now) in enumerate(zip(old.types, new.types, strict=True)):
        if before != now:
            return f"argument {i} changed from {before} to {now}"
    if old.devices != new.devices:
        return "it runs on other devices"
    if old.shardings != new.shardings:
        return "its arguments' shardings changed"
    if old.code != new.code:
        return "its code, a static argument, a constant or its caller changed"
    return "JAX asked for the same program again"


class Compiles:
    """Where several programs share a name, the slowest speaks for them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._last: OrderedDict[tuple[int, str], Signature] = OrderedDict()
        self._lookups: Counter[Lookup] = Counter()
        self._causes: list[dict[str, str]] = []
        self.slowest: dict[str, Price] = {}
        self.counts: Counter[str] = Counter()
        self.repeats: Counter[str] = Counter()  # of compiles on the same devices as the last
        self.unpriced: set[str] = set()
        self.assumed: set[str] = set()

    def add(self, name: str, signature: Signature, price: Price, lookups: Sequence[Lookup]) -> None:
        """`lookups` are those of its price and of each host's executable."""
        lookup: Lookup = (
            "damaged" if "damaged" in lookups else "miss" if "miss" in lookups else "hit"
        )
        with self._lock:
            last = self._last.pop((signature.tenant, name), None)
            self._last[signature.tenant, name] = signature
            if len(self._last) > _MOST_KEPT:
                self._last.popitem(last=False)
            self._lookups[lookup] += 1
            self.counts[name] += 1
            self.repeats[name] += last is not None and last.devices == signature.devices
            self.slowest[name] = max(self.slowest.get(name, price), price, key=lambda p: p.seconds)
            self.unpriced.update(f"{name}: {note}" for note in price.unpriced)
            self.assumed.update(f"{name}: {note}" for note in price.assumed)
            if (last or lookup != "hit") and len(self._causes) < _MOST_KEPT:
                cause = recompile_cause(last, signature) if last else "it was not in the cache"
                cause = "its cache entry was damaged" if lookup == "damaged" else cause
                self._causes.append({"name": name, "cache": lookup, "cause": cause})

    def note_unpriced(self, note: str) -> None:
        with self._lock:
            self.unpriced.add(note)

    def cache_summary(self) -> dict[str, Any]:
        hits = self._lookups["hit"]
        return {"hits": hits, "misses": self._lookups.total() - hits, "causes": self._causes}
