"""Reads scenarios from YAML files and from tables."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from byways.cluster.config.section import Section, validated
from byways.cluster.config.tables import read_records, settings_in, warn_of_ignored_columns
from byways.cluster.errors import ConfigError, located
from byways.cluster.faults import FABRIC_KINDS, Fault, parse_fault
from byways.cluster.network.fabric import MAX_PLANES, Fabric, clos
from byways.cluster.network.impairments import check_fault
from byways.cluster.network.transports import Transport, TransportName, configured
from byways.cluster.network.workload import Setup, Transfers
from byways.cluster.topology import Ints
from byways.cluster.units import IN_BYTES, IN_GBPS, IN_MICROSECONDS, IN_SECONDS

Level = Literal["flow", "packet"]
Count = Annotated[int, Field(ge=1, le=2**20)]
Bytes = Annotated[int, IN_BYTES, Field(ge=1, le=2**50)]
_Queue = Annotated[Bytes, Field(le=2**30)]
_Rate = Annotated[float, IN_GBPS, Field(ge=0.01, le=1e5)]
_Microseconds = Annotated[float, IN_MICROSECONDS, Field(ge=0, le=1e6)]

_MAX_FLOWS = 2**20
_MAX_LINKS = 2**24
_MAX_ROUTES = 2**22  # entropy values of all flows, for a transport whose flow level lists them


class _Flow(Section):
    """One entry of a scenario's list of flows."""

    src: int
    dst: int
    bytes: Bytes | None = None
    start_seconds: Annotated[float, IN_SECONDS, Field(ge=0, le=1e6)] = 0


class _TransportKeys(Section):
    """The keys that override a transport's own settings."""

    evs_per_flow: Annotated[Count, Field(le=4096)] | None = None
    payload_bytes: Annotated[Bytes, Field(ge=64, le=65_536)] | None = None
    header_bytes: Annotated[int, IN_BYTES, Field(ge=0, le=1024)] | None = None
    queue_bytes: _Queue | None = None
    ecn_min_bytes: _Queue | None = None
    ecn_max_bytes: _Queue | None = None
    ecn_on_last_hop: bool | None = None
    pfc_pause_bytes: _Queue | None = None
    pfc_resume_bytes: _Queue | None = None
    reconvergence_seconds: Annotated[float, IN_SECONDS, Field(ge=0, le=1e6)] | None = None
    roce_timeout_seconds: Annotated[float, IN_SECONDS, Field(ge=1e-6, le=1e3)] | None = None


class _File(_TransportKeys):
    """The keys of a scenario file."""

    version: Literal[1] = 1
    transport: Annotated[tuple[TransportName, ...], Field(min_length=1)] = ("mrc",)
    level: Level = "packet"
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    seeds: Annotated[int, Field(ge=1, le=1000)] = 1
    # The fabric: from its switches' radix, or else from hosts, hosts_per_leaf and spines.
    radix: Annotated[Count, Field(ge=2, le=4096)] | None = None
    tiers: Annotated[int, Field(ge=2, le=3)] = 2
    oversubscription: Annotated[float, Field(gt=0)] = 1
    hosts: Annotated[Count, Field(ge=2)] | None = None
    hosts_per_leaf: Count | None = None
    spines: Count | None = None
    planes: Annotated[Count, Field(le=MAX_PLANES)] = 1
    link_gbps: _Rate = 100
    link_latency_us: _Microseconds = 1
    switch_latency_us: _Microseconds = 0
    # The traffic: a pattern or a list.
    pattern: Literal["permutation", "ring", "incast", "all_to_all"] | None = None
    flows: Annotated[list[_Flow], Field(min_length=1)] | None = None
    flow_bytes: Bytes = 16_000_000
    faults: tuple[str, ...] = ()


class _SlowSpines(Section):
    """A table's shorthand for `link-slow` faults: the first spines' links run at another rate."""

    slow_spines: Annotated[int, Field(ge=0, le=4096)] = 0
    slow_link_gbps: Annotated[float, IN_GBPS, Field(gt=0)] | None = None
    link_gbps: _Rate = _File.model_fields["link_gbps"].default


_COLUMNS = [*_File.model_fields, *_SlowSpines.model_fields, "scenario", "flow_list", "fct_max_us"]


@dataclass(frozen=True)
class Scenario:
    """One transport's run. Its figures are means over `seeds`, from the setup's seed up."""

    name: str
    setup: Setup
    transfers: Transfers
    level: Level
    seeds: int


def make_scenarios(name: str, settings: dict[str, Any]) -> list[Scenario]:
    file = validated(_File, settings)
    fabric = _fabric(file)
    faults = tuple(_fault(text, fabric) for text in file.faults)
    transfers = _transfers(file, fabric)
    overrides = file.model_dump(include=set(_TransportKeys.model_fields))
    scenarios = []
    for transport_name in file.transport:
        transport = configured(transport_name, **overrides)
        _check_transport(transport, flows=len(transfers))
        setup = Setup(fabric=fabric, transport=transport, faults=faults, seed=file.seed)
        scenarios.append(Scenario(name, setup, transfers, level=file.level, seeds=file.seeds))
    return scenarios


def _fault(text: str, fabric: Fabric) -> Fault:
    fault = parse_fault(text)
    if fault.kind not in FABRIC_KINDS or not fault.is_timed or fault.slice is not None:
        kinds = ", ".join(kind for kind, keys in FABRIC_KINDS.items() if "slice" not in keys)
        raise ConfigError(f"fault '{text}': valid here are {kinds}, with at= and no slice=")
    check_fault(fault, fabric)
    return fault


def _check_transport(transport: Transport, flows: int) -> None:
    is_single_path = transport.name.startswith("ecmp")
    if is_single_path != (transport.evs_per_flow == 1):
        raise ConfigError(
            f"evs_per_flow is {transport.evs_per_flow}, but valid for {transport.name} is "
            f"{'1' if is_single_path else '2 or more'}"
        )
    if transport.pfc_resume_bytes > transport.pfc_pause_bytes:
        raise ConfigError("pfc_resume_bytes is above pfc_pause_bytes; lower it")
    most_flows = _MAX_ROUTES // transport.evs_per_flow
    if not transport.ecn_skips and flows > most_flows:
        raise ConfigError(f"{transport.name} takes at most {most_flows:,} flows")


def _fabric(file: _File) -> Fabric:
    if file.radix is not None and file.hosts_per_leaf is None and file.spines is None:
        plane = clos(file.radix, file.tiers, file.oversubscription, file.hosts)
    elif file.radix is None and file.hosts and file.hosts_per_leaf and file.spines:
        if file.model_fields_set & {"tiers", "oversubscription"}:
            raise ConfigError("tiers and oversubscription go with radix, not with spines")
        plane = Fabric(hosts=file.hosts, hosts_per_leaf=file.hosts_per_leaf, spines=file.spines)
    else:
        raise ConfigError("give either radix, or all of hosts, hosts_per_leaf and spines")
    fabric = replace(
        plane,
        planes=file.planes,
        link_gbps=file.link_gbps,
        link_latency_us=file.link_latency_us,
        switch_latency_us=file.switch_latency_us,
    )
    if fabric.links > _MAX_LINKS:
        raise ConfigError(
            f"the fabric has {fabric.links:,} links; valid are up to {_MAX_LINKS:,}, so lower hosts"
        )
    return fabric


def _transfers(file: _File, fabric: Fabric) -> Transfers:
    if (file.pattern is None) == (file.flows is None):
        raise ConfigError("give either pattern or flows")
    if file.flows is None:
        sources, targets = _pattern(file, fabric.hosts)
        return Transfers(
            sources=sources,
            targets=targets,
            size_bytes=np.full(len(sources), file.flow_bytes),
            start_seconds=np.zeros(len(sources)),
        )
    for number, flow in enumerate(file.flows):
        for host in (flow.src, flow.dst):
            if not 0 <= host < fabric.hosts:
                raise ConfigError(
                    f"flow {number} names host {host}, which does not exist; valid are 0 to "
                    f"{fabric.hosts - 1}"
                )
        if flow.src == flow.dst:
            raise ConfigError(f"flow {number} goes from host {flow.src} to itself; name two hosts")
    return Transfers(
        sources=np.array([flow.src for flow in file.flows]),
        targets=np.array([flow.dst for flow in file.flows]),
        size_bytes=np.array([flow.bytes or file.flow_bytes for flow in file.flows]),
        start_seconds=np.array([flow.start_seconds for flow in file.flows]),
    )


def _pattern(file: _File, count: int) -> tuple[Ints, Ints]:
    """The source and the target of each flow among `count` hosts."""
    hosts = np.arange(count)
    flows = count * (count - 1) if file.pattern == "all_to_all" else count
    if flows > _MAX_FLOWS:
        raise ConfigError(
            f"{file.pattern} on {count:,} hosts is over {_MAX_FLOWS:,} flows; valid for all_to_all "
            f"are up to {math.isqrt(_MAX_FLOWS)} hosts"
        )
    if file.pattern == "incast":
        return hosts[1:], np.zeros_like(hosts[1:])
    if file.pattern == "all_to_all":
        sources = np.repeat(hosts, count - 1)
        return sources, (sources + np.tile(hosts[1:], count)) % count
    if file.pattern == "permutation":
        hosts = np.random.default_rng(file.seed).permutation(count)
    return hosts, np.roll(hosts, -1)


def read_table(path: Path, level: Level | None) -> list[tuple[Scenario, dict[str, str]]]:
    """Each row's scenario and its cells. The path of a flow list starts at the table's folder."""
    records = read_records(path)
    warn_of_ignored_columns(path, records, _COLUMNS)
    rows = []
    for line, cells in records:
        with located(f"{path}, line {line}"):
            settings = _row_settings(cells, path.parent)
            if level:
                settings["level"] = level
            [scenario] = make_scenarios(cells.get("scenario", f"line {line}"), settings)
        rows.append((scenario, cells))
    return rows


def _row_settings(cells: dict[str, str], folder: Path) -> dict[str, Any]:
    """A row, as the keys of a scenario file."""
    settings = settings_in(cells, _File.model_fields)
    if "flow_list" in cells:  # then `pattern` and `flows` only describe it
        flows = read_records(folder / cells["flow_list"])
        settings["pattern"] = None
        settings["flows"] = [settings_in(flow.cells, flow.cells.keys()) for flow in flows]
    settings["faults"] = [cells["faults"]] if "faults" in cells else []
    if "slow_spines" in cells:
        settings["faults"] += _slow_spine_faults(cells)
    return settings


def _slow_spine_faults(cells: dict[str, str]) -> list[str]:
    if cells["slow_spines"] == "0":  # then `slow_link_gbps` may hold anything
        return []
    slow = validated(_SlowSpines, settings_in(cells, _SlowSpines.model_fields))
    if not slow.slow_spines:
        return []
    if slow.slow_link_gbps is None:
        raise ConfigError(f"slow_spines is {slow.slow_spines}, so give slow_link_gbps too")
    factor = slow.link_gbps / slow.slow_link_gbps
    return [f"link-slow spine={spine} factor={factor}" for spine in range(slow.slow_spines)]
