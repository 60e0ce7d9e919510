"""Keeps the events that `jax.profiler` asks for. It only watches, so the timeline is the same."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Iterable
from dataclasses import dataclass, field, replace
from weakref import WeakValueDictionary

from byways.cluster.topology import Devices, Fleet
from byways.programs import journal
from byways.programs.controller.errors import RequestError
from byways.programs.cost.schedule import Schedule
from byways.programs.graph import Answer, Mark
from byways.programs.profile_messages import Capture, ProfiledDevice
from byways.programs.timeline.events import Event

MOST_EVENTS = 50_000
MOST_DEVICES = 16
# It ends no span, so it gives the clock and leaves no trace. Even an empty sleep counts as a poll.
READ_CLOCK = Mark(kind="end", name="profile", key=-1)


@dataclass
class _Window:
    """What has happened since one tenant started its profile."""

    tenant: int
    schedules: dict[str, Schedule]
    start_ns: int = 0
    events: list[Event] = field(default_factory=list)


class Profiles:
    """The profiles that tenants have started, and the schedules of the programs that they hold."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        # Two executables may have equal schedules, so the key has the object's identity too.
        self._schedules: WeakValueDictionary[tuple[str, int], Schedule] = WeakValueDictionary()
        self._windows: dict[int, _Window] = {}  # by client

    def add(self, entry: journal.Entry) -> None:
        if isinstance(entry, Event):
            for window in self._windows.values():
                is_own = entry.tenant == window.tenant or entry.kind == "fault"
                if is_own and len(window.events) < MOST_EVENTS:
                    window.events.append(entry)
        elif isinstance(entry, journal.Compilation | journal.Repriced):
            self._add_schedule(entry.price.program_id, entry.price.schedule)

    async def start(self, client: int, tenant: int, now: Awaitable[Answer]) -> None:
        self._windows[client] = window = _Window(
            tenant=tenant,
            schedules={id_: schedule for (id_, _), schedule in self._schedules.items()},
        )
        window.start_ns = (await now).clock_ns

    async def stop(self, client: int, now: Awaitable[Answer]) -> str:
        """Returns a `Capture` as text."""
        end_ns = (await now).clock_ns
        if client not in self._windows:
            raise RequestError("FAILED_PRECONDITION", "Byways: no profile has been started.")
        window = self._windows.pop(client)
        return await asyncio.to_thread(lambda: self._capture(window, end_ns).to_text())

    def discard(self, client: int) -> None:
        self._windows.pop(client, None)

    def _capture(self, window: _Window, end_ns: int) -> Capture:
        omissions = []
        if len(window.events) == MOST_EVENTS:
            end_ns = min(end_ns, window.events[-1].end_ns)
            omissions.append(f"all but its first {MOST_EVENTS:,} events")
        events = [event for event in window.events if window.start_ns <= event.end_ns <= end_ns]
        alike = _alike_devices({event.device_ids for event in events if event.program})
        if len(alike) > MOST_DEVICES:
            omissions.append(f"all but {MOST_DEVICES} of {len(alike)} groups of devices")
        devices = tuple(map(self._describe, alike[:MOST_DEVICES]))
        programs = dict.fromkeys(event.program for event in events)
        return Capture(
            start_ns=window.start_ns,
            end_ns=end_ns,
            devices=devices,
            events=_on_devices(events, {device.id for device in devices}),
            schedules={id_: window.schedules[id_] for id_ in programs if id_ in window.schedules},
            omissions=tuple(omissions),
        )

    def _add_schedule(self, program_id: str, schedule: Schedule) -> None:
        self._schedules[program_id, id(schedule)] = schedule
        for window in self._windows.values():
            window.schedules[program_id] = schedule

    def _describe(self, alike: list[int]) -> ProfiledDevice:
        chip = self._fleet.chip
        return ProfiledDevice(
            id=alike[0],
            alike=len(alike),
            kind=chip.device_kind,
            peak_flops_per_second=chip.matmul_flops_per_second("bfloat16"),
            peak_hbm_bytes_per_second=chip.hbm_bytes_per_second / chip.devices,
        )


def _alike_devices(gangs: Iterable[Devices]) -> list[list[int]]:
    """Groups the devices that are in the same gangs, in order of their ids."""
    memberships: dict[int, list[int]] = defaultdict(list)
    for index, gang in enumerate(gangs):
        for device in gang:
            memberships[device].append(index)
    groups: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for device in sorted(memberships):
        groups[tuple(memberships[device])].append(device)
    return list(groups.values())


def _on_devices(events: list[Event], shown: set[int]) -> tuple[Event, ...]:
    places = {event.device_ids for event in events}
    narrowed = {devices: tuple(sorted(shown.intersection(devices))) for devices in places}
    return tuple(replace(event, device_ids=narrowed[event.device_ids]) for event in events)
