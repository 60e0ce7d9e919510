"""Reads scenarios from YAML files and from tables."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator, Field

from byways.cluster.config.loader import validated
from byways.cluster.config.schema import Section
from byways.cluster.config.tables import read_records
from byways.cluster.errors import ConfigError
from byways.cluster.faults import FABRIC_KINDS, parse_fault
from byways.cluster.network.fabric import MAX_PLANES, Fabric, clos
from byways.cluster.network.impairments import check_fault
from byways.cluster.network.transports import TransportName, configured
from byways.cluster.network.workload import Setup, Transfers
from byways.cluster.topology import Ints
from byways.cluster.units import IN_BYTES, IN_GBPS, IN_MICROSECONDS, IN_SECONDS

Level = Literal["flow", "packet"]
Count = Annotated[int, Field(ge=1, le=2**20)]
Bytes = Annotated[int, IN_BYTES, Field(ge=1, le=2**50)]
_Queue = Annotated[Bytes, Field(le=2**30)]
_Microseconds = Annotated[float, IN_MICROSECONDS, Field(ge=0, le=1e6)]

_MAX_FLOWS = 2**20
_MAX_LINKS = 2**24
_MAX_ROUTES = 2**22  # entropy values of all flows, for a transport whose flow level lists them


class _Flow(Section):
    src: int
    dst: int
    bytes: Bytes | None = None
    start_seconds: Annotated[float, IN_SECONDS, Field(ge=0, le=1e6)] = 0


class _File(Section):
    version: Literal[1] = 1
    transport: Annotated[
        tuple[TransportName, ...],
        BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
        Field(min_length=1),
    ] = ("mrc",)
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
    link_gbps: Annotated[float, IN_GBPS, Field(ge=0.01, le=1e5)] = 100
    link_latency_us: _Microseconds = 1
    switch_latency_us: _Microseconds = 0
    # The traffic: a pattern or a list.
    pattern: Literal["permutation", "ring", "incast", "all_to_all"] | None = None
    flows: Annotated[list[_Flow], Field(min_length=1)] | None = None
    flow_bytes: Bytes = 16_000_000
    faults: tuple[str, ...] = ()
    # The transport's own, unless given.
    evs_per_flow: Annotated[Count, Field(le=4096)] | None = None
    payload_bytes: Annotated[Bytes, Field(ge=64, le=65_536)] | None = None
    header_bytes: Annotated[int, Field(ge=0, le=1024)] | None = None
    queue_bytes: _Queue | None = None
    ecn_min_bytes: _Queue | None = None
    ecn_max_bytes: _Queue | None = None
    ecn_on_last_hop: bool | None = None
    pfc_pause_bytes: _Queue | None = None
    pfc_resume_bytes: _Queue | None = None
    reconvergence_seconds: Annotated[float, IN_SECONDS, Field(ge=0, le=1e6)] | None = None
    roce_timeout_seconds: Annotated[float, IN_SECONDS, Field(ge=1e-6, le=1e3)] | None = None


_TRANSPORT_KEYS = list(_File.model_fields)[list(_File.model_fields).index("evs_per_flow") :]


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
    fabric, faults = _fabric(file), tuple(map(parse_fault, file.faults))
    for fault in faults:
        if fault.kind not in FABRIC_KINDS or not fault.is_timed or fault.slice is not None:
            raise ConfigError(
                f"fault '{fault.text}': valid here are {', '.join(FABRIC_KINDS)}, with at= and no "
                "slice="
            )
        check_fault(fault, fabric)
    transfers, own = _transfers(file, fabric), file.model_dump(include=set(_TRANSPORT_KEYS))
    transports = [configured(transport, **own) for transport in file.transport]
    for transport in transports:
        if transport.name.startswith("ecmp") != (transport.evs_per_flow == 1):
            raise ConfigError(
                f"evs_per_flow is {transport.evs_per_flow}, but valid for {transport.name} is "
                f"{'1' if transport.name.startswith('ecmp') else '2 or more'}"
            )
        if transport.pfc_resume_bytes > transport.pfc_pause_bytes:
            raise ConfigError("pfc_resume_bytes is above pfc_pause_bytes; lower it")
        if not transport.ecn_skips and len(transfers) * transport.evs_per_flow > _MAX_ROUTES:
            raise ConfigError(
                f"{transport.name} takes at most {_MAX_ROUTES // transport.evs_per_flow:,} flows"
            )
    setups = [Setup(fabric, transport, faults, file.seed) for transport in transports]
    return [Scenario(name, setup, transfers, file.level, file.seeds) for setup in setups]


def _fabric(file: _File) -> Fabric:
    if file.radix is not None and file.hosts_per_leaf is file.spines is None:
        hosts, per_leaf, spines, pods, cores = clos(
            file.radix, file.tiers, file.oversubscription, file.hosts
        )
    elif file.radix is None and file.hosts and file.hosts_per_leaf and file.spines:
        if file.model_fields_set & {"tiers", "oversubscription"}:
            raise ConfigError("tiers and oversubscription go with radix, not with spines")
        hosts, per_leaf, spines, pods, cores = file.hosts, file.hosts_per_leaf, file.spines, 1, 0
    else:
        raise ConfigError("give either radix, or all of hosts, hosts_per_leaf and spines")
    latencies = file.link_latency_us, file.switch_latency_us
    fabric = Fabric(hosts, per_leaf, spines, file.planes, pods, cores, file.link_gbps, *latencies)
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
            sources, targets, np.full(len(sources), file.flow_bytes), np.zeros(len(sources))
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
    rows = ((f.src, f.dst, f.bytes or file.flow_bytes, f.start_seconds) for f in file.flows)
    return Transfers(*map(np.array, zip(*rows, strict=True)))


def _pattern(file: _File, count: int) -> tuple[Ints, Ints]:
    hosts = np.arange(count)
    if (count * (count - 1) if file.pattern == "all_to_all" else count) > _MAX_FLOWS:
        raise ConfigError(
            f"{file.pattern} on {count:,} hosts is over {_MAX_FLOWS:,} flows; valid for all_to_all "
            f"are up to {math.isqrt(_MAX_FLOWS)} hosts"
        )
    if file.pattern == "incast":
        return hosts[1:], 0 * hosts[1:]
    if file.pattern == "all_to_all":
        sources = np.repeat(hosts, count - 1)
        return sources, (sources + np.tile(hosts[1:], count)) % count
    order = (
        np.random.default_rng(file.seed).permutation(count)
        if file.pattern == "permutation"
        else hosts
    )
    return order, np.roll(order, -1)


def read_table(path: Path, level: Level | None) -> list[tuple[Scenario, dict[str, str]]]:
    """Each row's scenario and its cells. The path of a flow list starts at the table's folder."""
    rows = []
    for line, cells in read_records(path):
        try:
            [scenario] = make_scenarios(
                cells.get("scenario", f"line {line}"), _settings(cells, path.parent, level)
            )
        except ConfigError as error:
            raise ConfigError(f"{path}, line {line}: {error}") from None
        rows.append((scenario, cells))
    return rows


def _settings(cells: dict[str, str], folder: Path, level: Level | None) -> dict[str, Any]:
    settings: dict[str, Any] = {key: cells[key] for key in cells.keys() & _File.model_fields.keys()}
    if "flow_list" in cells:  # then `pattern` and `flows` only describe it
        settings |= {
            "pattern": None,
            "flows": [flow for _, flow in read_records(folder / cells["flow_list"])],
        }
    if (slow := cells.get("slow_spines", "0")) != "0":
        try:
            factor = float(cells.get("link_gbps", 100)) / float(cells["slow_link_gbps"])
            settings["faults"] = [
                f"link-slow spine={i} factor={factor}" for i in range(min(int(slow), 4096))
            ]
        except (KeyError, ValueError, ZeroDivisionError):
            raise ConfigError(
                "slow_spines needs to be a count, and slow_link_gbps a number above 0"
            ) from None
    return settings | ({"level": level} if level else {})
