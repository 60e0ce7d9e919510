"""What the controller keeps for `jax.profiler` is one tenant's, and bounded."""

import asyncio

from byways.cluster.slice_names import parse_slice
from byways.cluster.topology import Fleet
from byways.programs.controller import profiles
from byways.programs.graph import Answer
from byways.programs.profile_messages import Capture
from byways.programs.timeline.events import Event


def run_on(devices, start_ns, tenant=0):
    return Event(
        "compute", "f", start_ns, start_ns + 1, program="1", device_ids=devices, tenant=tenant
    )


def capture(events):
    async def at(clock_ns):
        return Answer(clock_ns)

    async def profile():
        kept = profiles.Profiles(Fleet(parse_slice("v5e-256"), 8))
        await kept.start(client=1, tenant=0, now=at(10))
        for event in events:
            kept.add(event)
        return await kept.stop(client=1, now=at(10**6))

    return Capture.from_text(asyncio.run(profile()))


def test_only_the_tenants_own_events_in_the_window_are_kept():
    own = run_on((0,), 20)
    assert capture([run_on((0,), 5), own, run_on((1,), 20, tenant=1)]).events == (own,)


def test_a_large_gang_is_one_device_until_it_loses_a_slice():
    found = capture([run_on(tuple(range(2048)), 20), run_on(tuple(range(256, 2048)), 30)])
    assert [(device.id, device.alike) for device in found.devices] == [(0, 256), (256, 1792)]
    assert [event.device_ids for event in found.events] == [(0, 256), (256,)]
    assert not found.omissions


def test_what_does_not_fit_is_named(monkeypatch):
    monkeypatch.setattr(profiles, "MOST_EVENTS", 100)
    found = capture([run_on((device,), 20 + device) for device in range(300)])
    assert (len(found.events), len(found.devices), found.end_ns) == (100, 16, 120)
    assert found.omissions == (
        "all but its first 100 events",
        "all but 16 of 100 groups of devices",
    )
