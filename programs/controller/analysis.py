"""What the controller learns from a program's code, once, when it is compiled."""

from dataclasses import dataclass
from typing import Any

from jaxlib.mlir import ir

from byways.cluster.network.links import Links
from byways.cluster.topology import Devices, Fleet
from byways.programs.compiler import counters, modules
from byways.programs.compiler.cache import Lookup
from byways.programs.compiler.per_shard import single_shard_code
from byways.programs.compiler.reader import read_program
from byways.programs.controller import shapes_only
from byways.programs.controller.counted import CountedCode, CountedPrices, with_counters
from byways.programs.controller.hardware_checks import check_hbm, check_subslice
from byways.programs.controller.placement import owned_positions
from byways.programs.controller.state import FleetSettings
from byways.programs.cost.ir import Port, Program
from byways.programs.cost.price import Price, price_program
from byways.programs.cost.refusals import Refusal, find_refusals, rounded_matmul_sources


@dataclass(frozen=True)
class Analysis:
    """A program's signature and price, and how hosts can run it. The cache keeps it."""

    name: str
    arguments: tuple[Port, ...]
    results: tuple[Port, ...]
    result_sources: tuple[str, ...]  # the user's lines
    price: Price  # from the code alone
    reported_price: Price  # the same, without the guesses that real counts will replace
    argument_layouts: tuple[str, ...]  # as XLA writes them; empty for the default
    result_layouts: tuple[str, ...]
    refusals: tuple[Refusal, ...]  # for which real TPUs would not compile it
    rounded_matmul_sources: tuple[str, ...]
    counted: CountedCode | None  # if real values will tell its cost
    is_skipped: bool  # by `--shapes-only`
    shard_code: bytes | None  # for one device, if it spans processes and needs no communication


def analyse(settings: FleetSettings, code: bytes, devices: Devices) -> tuple[Lookup, Analysis]:
    config = settings.config
    spans_hosts = len(owned_positions(config.host_map, devices)) > 1
    key = (
        "price",
        code,
        devices,
        config.hardware,
        config.network,
        spans_hosts,
        settings.shapes_only,
    )
    lookup, cached = settings.cache.get(*key)
    if cached is not None:
        return lookup, cached
    links = Links(config.hardware, config.network)
    with modules.open_module(code) as module:
        argument_layouts = _layouts(module, "arg_attrs")
        result_layouts = _layouts(module, "res_attrs")
        slots = counters.number_control_flow(module)
        has_callbacks = b"python_cpu_callback" in code
        program = read_program(module)
        price = price_program(program, devices, links)
        is_skipped = settings.shapes_only and shapes_only.is_large_program(program, price)
        shard_code = single_shard_code(module, program) if spans_hosts and not is_skipped else None
    # A callback waits for the timeline, so the timeline cannot wait for that program's end.
    counted = None if is_skipped or has_callbacks else with_counters(code, program, slots)
    reported_price = price
    if counted:
        if not settings.shapes_only:  # under which any run may have no values to count
            reported_price = CountedPrices(counted, devices, links).price(())
        shard_code = shard_code and counted.single_shard_code()
    lines = {tensor: op.source for op in program.body.ops for tensor in op.outputs}
    analysis = Analysis(
        name=program.name,
        arguments=program.arguments,
        results=program.results,
        result_sources=tuple(lines.get(tensor, "") for tensor in program.body.results),
        price=price,
        reported_price=reported_price,
        argument_layouts=argument_layouts or ("",) * len(program.arguments),
        result_layouts=result_layouts or ("",) * len(program.results),
        refusals=_refusals(program, price, devices, config.hardware),
        rounded_matmul_sources=rounded_matmul_sources(program),
        counted=counted,
        is_skipped=is_skipped,
        shard_code=shard_code,
    )
    settings.cache.put(analysis, *key)
    return lookup, analysis


def _layouts(module: Any, attribute: str) -> tuple[str, ...]:
    main = ir.SymbolTable(module.operation)["main"]
    modes = (port.get("mhlo.layout_mode") for port in modules.port_attributes(main, attribute, 0))
    return tuple(mode.value if mode and mode.value.startswith("{") else "" for mode in modes)


def _refusals(
    program: Program, price: Price, devices: Devices, fleet: Fleet
) -> tuple[Refusal, ...]:
    first_line = next((op.source for op in program.body.walk() if op.source), "")
    found = (
        check_subslice(devices, fleet, first_line),
        *find_refusals(program, fleet.chip),
        check_hbm(price.memory, fleet),
    )
    return tuple(refusal for refusal in found if refusal)
