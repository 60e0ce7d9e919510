"""What the timeline reports. One event is one row of `events.parquet`."""

import json
from dataclasses import dataclass
from typing import Any, Literal

EventKind = Literal[
    "compute",
    "aborted",
    "transfer",
    "upload",
    "read",
    "callback",
    "store",
    "wait",
    "sleep",
    "span",
    "step",
    "metric",
    "fault",
    "restart",
]


@dataclass(frozen=True, slots=True)
class Event:
    """A stretch of simulated time. `devices[i]` counts the devices involved on `slices[i]`."""

    kind: EventKind
    name: str
    start_ns: int
    end_ns: int
    slices: tuple[int, ...] = ()
    devices: tuple[int, ...] = ()
    ici_ns: int = 0
    dcn_ns: int = 0
    flops: float = 0
    size_bytes: int = 0
    value: float | None = None
    labels: str | None = None
    failed: bool = False  # of a span that an exception ended
    hbm_bytes: int = 0  # on the fullest of the devices
    tenant: int = 0
    dispatch_ns: int | None = None  # when the client asked for this program or transfer
    producers: tuple[str, ...] = ()  # the programs whose results it takes
    program: str = ""  # the `Price.program_id` of what ran
    model_flops: float = 0  # `flops`, without recomputation
    device_ids: tuple[int, ...] = ()  # for profiles; `events.parquet` has only their counts


def nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)


def fault_row(event: Event) -> dict[str, Any]:
    """A fault's event, as the summary and the status list it."""
    return {
        "effect": event.name,
        "slices": event.slices,
        "start_seconds": event.start_ns / 1e9,
        "end_seconds": event.end_ns / 1e9,
        **json.loads(event.labels or "{}"),
    }
