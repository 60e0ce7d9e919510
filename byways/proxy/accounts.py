"""Enters a client's requests in the HBM ledger, and refuses those that overflow."""

from collections import defaultdict
from collections.abc import Iterable

from byways.cluster.topology import Devices
from byways.programs.controller.ledger import Demand
from byways.programs.cost.memory import Buffer, padded_bytes
from byways.proxy.arrays import Spec
from byways.proxy.context import Client, Service
from byways.proxy.errors import RequestError


def buffer_for(spec: Spec, source: str) -> Buffer:
    shape = spec.tiling.shard_shape
    size_bytes = 0 if spec.in_host_memory else padded_bytes(spec.dtype, shape)
    return Buffer(size_bytes, f"{spec.dtype}[{','.join(map(str, shape))}]", source)


def admit(service: Service, demand: Demand) -> int:
    """Returns the bytes that its fullest device will hold."""
    verdict, need_bytes, reason = service.ledger.check(demand)
    if verdict != "fits":
        service.recorder.note_hbm(demand.name, verdict, reason)
    if verdict == "overflows":
        raise RequestError("RESOURCE_EXHAUSTED", f"Byways: {reason}")
    return need_bytes


def admit_arrays(client: Client, name: str, specs: Iterable[Spec]) -> int:
    """For the targets of an upload or a transfer, whose sources are still held."""
    by_devices: dict[Devices, list[Buffer]] = defaultdict(list)
    for spec in specs:
        by_devices[spec.devices].append(buffer_for(spec, f"from {name}"))
    for devices in by_devices:
        client.check_own(devices)
    return max(
        (admit(client.service, Demand(name, *item)) for item in by_devices.items()), default=0
    )
