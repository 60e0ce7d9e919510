"""Prices a run by the trips that its loops really made and the branches that it took."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from jaxlib.mlir import ir

from byways.cluster.network.links import Links
from byways.cluster.topology import Devices
from byways.programs.compiler import counters, modules
from byways.programs.compiler.per_shard import single_shard_code
from byways.programs.compiler.reader import read_program
from byways.programs.cost import loops
from byways.programs.cost.collectives import Collectives
from byways.programs.cost.fused import Fused
from byways.programs.cost.ir import Program
from byways.programs.cost.price import Price, price_fused

_EXACT_SCHEDULES = 32  # past these, a run shares the schedule of one that is nearly as long
_NEARLY = 0.02


@dataclass(frozen=True)
class CountedCode:
    """A program in which the operations whose cost depends on data have slots to count in."""

    code: bytes  # for pricing
    counting_code: bytes  # for hosts: its last result is the vector of counts
    slots: int

    def single_shard_code(self) -> bytes | None:
        with modules.open_module(self.code) as module:
            if single_shard_code(module, read_program(module)) is None:
                return None
            counters.add_counts_result(module, self.slots)
            return modules.to_bytecode(module)


def with_counters(code: bytes, program: Program, slots: int) -> CountedCode | None:
    """None if `program`, which was read from `code` with every slot given, needs no counting."""
    wanted = {op.attributes.get("counter") for op in loops.data_dependent(program.body, {})}
    if not wanted - {None}:
        return None
    with modules.open_module(code) as module:
        counters.number_control_flow(module, only=wanted)
        numbered = modules.to_bytecode(module)
        try:
            counters.add_counts_result(module, slots)
        except (ir.MLIRError, LookupError, ValueError):  # its static price stands, and says so
            return None
        return CountedCode(code=numbered, counting_code=modules.to_bytecode(module), slots=slots)


class CountedPrices:
    """Gives a program's price for each set of counts. Call it off the event loop."""

    def __init__(self, counted: CountedCode, devices: Devices, links: Links) -> None:
        self._code = counted.code
        self._links = links
        self._collectives = Collectives(devices, links.fleet)
        self._scheduled: dict[str, Price] = {}  # by program id
        self.price = lru_cache(maxsize=256)(self._price)

    def _price(self, counts: tuple[int, ...]) -> Price:
        """With no `counts`, a loop makes one trip and all branches are as likely."""
        by_slot: Mapping[int, int] = dict(enumerate(counts))
        price = price_fused(
            self._fused, self._collectives, self._links, by_slot, with_schedule=True
        )
        known = self._scheduled.get(price.program_id) or self._nearly_as_long(price)
        if known is None:
            self._scheduled[price.program_id] = price
            return price
        gang = replace(price.gang, program_id=known.program_id)
        return replace(price, schedule=known.schedule, gang=gang)

    def _nearly_as_long(self, price: Price) -> Price | None:
        if len(self._scheduled) < _EXACT_SCHEDULES:
            return None
        nearest = min(
            self._scheduled.values(), key=lambda other: abs(other.seconds - price.seconds)
        )
        return nearest if math.isclose(nearest.seconds, price.seconds, rel_tol=_NEARLY) else None

    @cached_property
    def _fused(self) -> Fused:
        with modules.open_module(self._code) as module:
            return Fused(read_program(module), self._links.fleet.chip)
