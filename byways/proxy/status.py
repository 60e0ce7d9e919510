"""What a running fleet tells `byways status`."""

from typing import Any

from byways.programs import graph
from byways.proxy.context import Service

_ANSWER_WALL_SECONDS = 20


def describe_status(service: Service) -> dict[str, Any]:
    config, dispatcher, recorder = service.config, service.dispatcher, service.recorder
    outcome = dispatcher.ask(graph.Inspect(dispatcher.new_id())).result(_ANSWER_WALL_SECONDS)
    devices: list[dict[str, Any]] = [
        {"slice": config.hardware.slice_of(i), "pending": 0, "running": None, "hbm_bytes": used}
        for i, used in enumerate(service.ledger.used_bytes())
    ]
    for work in outcome.detail:
        for device in map(devices.__getitem__, work.devices):
            device["pending"] += work.programs
            device["running"] = work.running or device["running"]
    people = service.tenants.describe() if service.tenants else {"tenants": [], "queue": []}
    for tenant in people["tenants"]:
        tenant["device_seconds"] = recorder.tenant_device_ns[tenant["id"]] / 1e9
    return {
        "schema": 1,
        "fleet": config.hardware.describe(),
        "tpu": config.fleet.tpu,
        "slices": config.fleet.slices,
        "serving": service.tenants is not None,
        "simulated_seconds": outcome.clock_ns / 1e9,
        **people,
        "hbm_capacity_bytes": config.hardware.chip.usable_hbm_bytes,
        "devices": devices,
        "faults": recorder.faults.in_force(outcome.clock_ns),
    }
