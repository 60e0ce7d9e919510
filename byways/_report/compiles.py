"""Keeps count of a run's compiles: their prices, the cache's part, and why each happened."""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Sequence
from typing import Any

from byways.cluster.calibration import COMPILE_UNCERTAINTY_FACTOR, MOST_MEASURED_KERNELS
from byways.programs.compiler.cache import Lookup
from byways.programs.cost.price import Price
from byways.programs.journal import Compilation, Signature

_MOST_KEPT = 1000  # causes, and signatures, so that a service's memory stays flat


def _recompile_cause(old: Signature, new: Signature) -> str:
    if len(old.argument_types) != len(new.argument_types):
        return f"it has {len(new.argument_types)} arguments, not {len(old.argument_types)}"
    for i, (before, now) in enumerate(zip(old.argument_types, new.argument_types, strict=True)):
        if before != now:
            return f"argument {i} changed from {before} to {now}"
    if old.devices_hash != new.devices_hash:
        return "it runs on other devices"
    if old.shardings_hash != new.shardings_hash:
        return "its arguments' shardings changed"
    if old.code_hash != new.code_hash:
        return "its code, a static argument, a constant or its caller changed"
    return "JAX asked for the same program again"


def _worst(lookups: Sequence[Lookup]) -> Lookup:
    """A compile is a hit only if its price and each host's executable were in the cache."""
    if "damaged" in lookups:
        return "damaged"
    return "miss" if "miss" in lookups else "hit"


def _cause(last: Signature | None, new: Signature, lookup: Lookup) -> str:
    if lookup == "damaged":
        return "its cache entry was damaged"
    return "it was not in the cache" if last is None else _recompile_cause(last, new)


class Compiles:
    """Tallies compiles by program name. Of programs that share one, it keeps the slowest price."""

    def __init__(self) -> None:
        self._last: OrderedDict[tuple[int, str], Signature] = OrderedDict()
        self._lookups: Counter[Lookup] = Counter()
        self._causes: list[dict[str, str]] = []
        self.slowest: dict[str, Price] = {}
        self.counts: Counter[str] = Counter()
        self.repeats: Counter[str] = Counter()  # of compiles on the same devices as the last
        self.seconds: dict[str, float] = defaultdict(float)  # that TPUs would take, for all of them
        self._extrapolated: set[str] = set()
        self.unpriced: set[str] = set()
        self.assumed: set[str] = set()

    def add(self, compilation: Compilation) -> None:
        name = compilation.name
        signature = compilation.signature
        lookup = _worst(compilation.lookups)
        last = self._swap_signature(name, signature)
        self._lookups[lookup] += 1
        self.counts[name] += 1
        self.seconds[name] += compilation.price.compile_seconds
        if compilation.price.compiled_kernels > MOST_MEASURED_KERNELS:
            self._extrapolated.add(name)
        if last is not None and last.devices_hash == signature.devices_hash:
            self.repeats[name] += 1
        if (last is not None or lookup != "hit") and len(self._causes) < _MOST_KEPT:
            cause = _cause(last, signature, lookup)
            self._causes.append({"name": name, "cache": lookup, "cause": cause})
        self.add_price(name, compilation.price)

    def _swap_signature(self, name: str, signature: Signature) -> Signature | None:
        """Remembers `signature`, and returns that of the tenant's last program of this name."""
        last = self._last.pop((signature.tenant, name), None)
        self._last[signature.tenant, name] = signature
        if len(self._last) > _MOST_KEPT:
            self._last.popitem(last=False)
        return last

    def add_price(self, name: str, price: Price) -> None:
        if name not in self.slowest or price.seconds > self.slowest[name].seconds:
            self.slowest[name] = price
        self.unpriced.update(f"{name}: {note}" for note in price.unpriced)
        self.assumed.update(f"{name}: {note}" for note in price.assumed)

    def time_summary(self) -> dict[str, Any]:
        """As with an empty compilation cache, whatever Byways' own cache held."""
        seconds = sum(self.seconds.values())
        factor = COMPILE_UNCERTAINTY_FACTOR
        return {
            "count": self.counts.total(),
            "seconds": seconds,
            "seconds_range": [seconds / factor, seconds * factor],
            "extrapolated": sorted(self._extrapolated),
        }

    def cache_summary(self) -> dict[str, Any]:
        hits = self._lookups["hit"]
        return {"hits": hits, "misses": self._lookups.total() - hits, "causes": self._causes}
