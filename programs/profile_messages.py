"""What the controller gives a script's process when that stops `jax.profiler`."""

import base64
import json
import zlib
from dataclasses import dataclass

from pydantic import TypeAdapter

from byways.programs.cost.schedule import Schedule
from byways.programs.timeline.events import Event


@dataclass(frozen=True, kw_only=True)
class ProfiledDevice:
    """A device that stands for all those that ran the same programs."""

    id: int
    alike: int  # with itself
    kind: str
    peak_flops_per_second: float
    peak_hbm_bytes_per_second: float


@dataclass(frozen=True, kw_only=True)
class Capture:
    """One tenant's events between two times. Their `device_ids` name only `devices`."""

    start_ns: int
    end_ns: int
    devices: tuple[ProfiledDevice, ...]
    events: tuple[Event, ...]
    schedules: dict[str, Schedule]  # by `Event.program`
    omissions: tuple[str, ...]  # what had to be left out, for the user

    def to_text(self) -> str:
        fields = TypeAdapter(Capture).dump_python(self, exclude_defaults=True, warnings=False)
        return base64.b64encode(zlib.compress(json.dumps(fields).encode())).decode()

    @staticmethod
    def from_text(text: str) -> "Capture":
        fields = json.loads(zlib.decompress(base64.b64decode(text)))
        return TypeAdapter(Capture).validate_python(fields)
