"""What `byways status` prints."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from byways._report.text import duration, print_table
from byways.cluster.faults import FABRIC_KINDS
from byways.cluster.units import size_text


def print_status(address: str, status: Mapping[str, Any]) -> None:
    print(f"{address}: {status['fleet']}, at {duration(status['simulated_seconds'])} simulated\n")
    if status["serving"]:
        _print_tenants(status)
    _print_devices(status)
    _print_faults(status["faults"])


def _print_devices(status: Mapping[str, Any]) -> None:
    """Neighbours in the same state share a row."""
    rows = []
    first = 0
    for device, alike in itertools.groupby(status["devices"]):
        last = first + len(list(alike)) - 1
        used = f"{size_text(device['hbm_bytes'])} of {size_text(status['hbm_capacity_bytes'])}"
        numbers = str(first) if first == last else f"{first}-{last}"
        rows.append(
            [numbers, str(device["slice"]), str(device["pending"]), device["running"] or "", used]
        )
        first = last + 1
    print_table(["devices", "slice", "pending programs", "running", "HBM of each"], rows)


def _print_faults(faults: Sequence[Mapping[str, Any]]) -> None:
    links = [f for f in faults if f["effect"] in (*FABRIC_KINDS, "ici-link-down")]
    print(f"\nLinks: {'; '.join(fault['fault'] for fault in links) or 'all healthy'}")
    for fault in faults:
        if fault not in links:
            print(f"Now {fault['effect']}: {fault['fault']}")


def _print_tenants(status: Mapping[str, Any]) -> None:
    rows = [
        [
            tenant["name"],
            ", ".join(map(str, tenant["slices"])),
            "exclusive" if tenant["exclusive"] else f"weight {tenant['weight']:g}",
            f"{tenant['device_seconds']:,.3f}",
        ]
        for tenant in status["tenants"]
    ]
    print_table(["tenant", "slices", "share", "device seconds"], rows)
    waiting = [f"{ask['name']} for {ask['slices']}" for ask in status["queue"]]
    print(f"\nWaiting for slices: {'; '.join(waiting) or 'nobody'}\n")
