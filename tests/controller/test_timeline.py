"""The timeline's rules against closed forms, with no Ray."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from byways.cluster.config.schema import Config
from byways.cluster.faults import parse_fault
from byways.cluster.network.links import Traffic
from byways.cluster.network.sharing import SharedNetwork
from byways.cluster.slice_map import SliceMap
from byways.examples import pipeline
from byways.programs import graph
from byways.programs.controller.pool import Ask, Pool
from byways.programs.controller.values import ValueTable
from byways.programs.timeline.health import Resources
from byways.programs.timeline.shared_timeline import SharedTimeline
from byways.programs.timeline.timeline import Timeline


class Script:
    def __init__(self, tpu, slices=1, seed=0, kind=Timeline, spares=0, network=None, **controller):
        fleet = {"tpu": tpu, "slices": slices}
        self.config = Config(fleet=fleet, controller=controller, network=network or {}, seed=seed)
        self.events = []
        self.slice_map = SliceMap(slices, spares)
        resources = Resources(self.slice_map, ValueTable(self.config.hardware, drop=None))
        network = SharedNetwork(self.config)
        self.timeline = kind(self.config, network.advance, resources, self.events.append)

    def add(self, node, tenant=0):
        answers = []
        self.timeline.add(tenant, node, answers.append)
        return answers[0] if answers else None

    def run(self, devices, seconds, *inputs, name="work", ici_seconds=0, tenant=0):
        job = graph.Job(name, graph.place_of(self.config.hardware, tuple(devices)))
        price = graph.GangPrice(seconds, ici_busy_seconds=ici_seconds)
        self.add(graph.Compute(job, inputs, price), tenant)
        return graph.Input(job, job.place.slices)

    def wait(self, *inputs):
        return self.add(graph.Wait(inputs))

    def sleep(self, seconds):
        return self.add(graph.Sleep(round(seconds * 1e9)))

    def inject(self, *faults):
        for text in faults:
            self.add(graph.Inject(parse_fault(text)))

    def seconds_for(self, devices, **options):
        start_ns = self.timeline.clock_ns
        answer = self.wait(self.run(devices, 1, **options))
        assert answer.failure is None
        return (answer.clock_ns - start_ns) / 1e9


@pytest.mark.parametrize(("parallel", "each_us"), [(True, 50), (False, 1245 + 66 + 50)])
def test_parallel_dispatch_overlaps_the_stages_scheduling(parallel, each_us):
    def chain_ns(stages):
        script, inputs = Script("v5e-1", stages, parallel_dispatch=parallel), ()
        for stage in range(stages):
            inputs = (script.run([stage], 1e-6, *inputs),)
        return script.wait(*inputs).clock_ns

    assert chain_ns(16) - chain_ns(8) == 8 * 1000 * each_us


@pytest.mark.parametrize(("mode", "extra_ns"), [("single", 18_000_000), ("multi", 0)])
def test_a_read_back_is_paid_once_for_each_array(mode, extra_ns):
    def two_shards_ns(read_back_us):
        script = Script("v5e-1", mode=mode, read_back_us=read_back_us)
        shard = graph.Read(inputs=(script.run([0], 1),), value=1, size_bytes=4)
        script.add(shard)
        return script.add(shard).clock_ns

    assert two_shards_ns(18_000) - two_shards_ns(0) == extra_ns


def test_with_no_gang_scheduling_independent_collectives_deadlock_and_others_do_not():
    def failure(seed, gangs=False, chained=False, ici_seconds=1e-3):
        script = Script("v5e-16", seed=seed, gang_scheduling=gangs, mode="multi")
        first = script.run(range(16), 1, name="first", ici_seconds=ici_seconds)
        second = script.run(
            range(16), 1, *[first] * chained, name="second", ici_seconds=ici_seconds
        )
        answer = script.wait(first, second)
        assert answer.failure or answer.clock_ns > 2e9
        return answer.failure and answer.failure.message

    messages = list(map(failure, range(20)))
    assert messages == list(map(failure, range(20)))
    assert 0 < messages.count(None) < 20
    message = next(filter(None, messages))
    assert "first (#1) waits for second (#2) on host" in message
    assert "second (#2) waits for first (#1) on host" in message
    for safe in ({"gangs": True}, {"chained": True}, {"ici_seconds": 0}):
        assert not any(failure(seed, **safe) for seed in range(20))


@given(st.sampled_from(list(pipeline.SCHEDULES)), st.integers(1, 6), st.integers(1, 3))
def test_a_schedules_bubble(name, stages, rounds):
    microbatches = stages * rounds
    schedule = pipeline.SCHEDULES[name](stages, microbatches)
    each, script, made = pipeline.chunk_count(schedule) // stages, Script("v5e-1", stages), {}
    for direction, chunk, microbatch in pipeline.dispatch_order(schedule):
        needed = [made[microbatch]] if microbatch in made else []
        made[microbatch] = script.run([chunk % stages], 1 + (direction == "backward"), *needed)
    seconds = script.wait(*made.values()).clock_ns / 1e9
    bubble = (stages - 1) / (each * microbatches + stages - 1)
    assert 1 - 3 * each * microbatches / seconds == pytest.approx(bubble, abs=1e-3)


@given(st.lists(st.tuples(st.integers(1, 4), st.booleans(), st.integers(0, 9)), max_size=12))
def test_the_pool_lends_all_or_none_in_order_and_keeps_exclusive_slices_apart(steps):
    pool, admitted = Pool(4), []
    for tenant, (slices, exclusive, leaver) in enumerate(steps):
        admitted += pool.ask(tenant, Ask("", slices, exclusive, 1)) + pool.leave(leaver)
        assert pool.leases or not pool.queue
        assert all(len(set(lease.slices)) == lease.ask.slices for lease in pool.leases.values())
        for a, b in itertools.permutations(pool.leases.values(), 2):
            assert not (a.ask.exclusive and set(a.slices) & set(b.slices))
    assert admitted == sorted(admitted)


def test_a_steps_fault_strikes_its_program_and_not_an_inner_span():
    script = Script("v5e-1")
    script.inject("slice-down slice=0 step=0")
    script.add(graph.Mark("begin", "step", key=1))
    script.add(graph.Mark("begin", "data", key=2))
    script.sleep(5)
    script.add(graph.Mark("end", "data", key=2))
    assert script.wait(script.run([0], 2)).clock_ns / 1e9 == pytest.approx(6, abs=0.01)
    assert [event.kind for event in script.events].count("aborted") == 1


def test_a_chip_that_is_cut_off_loses_its_slice_until_a_link_returns():
    script = Script("v5e-4", 2)
    script.inject("ici-link-down slice=0 chip=0 axis=x for=50s")
    assert script.seconds_for(range(4), ici_seconds=0.1) == pytest.approx(1, abs=0.01)
    script.inject("ici-link-down slice=0 chip=0 axis=y")
    assert script.wait(script.run(range(4), 1)).failure.status == "DATA_LOSS"
    assert script.seconds_for(range(4, 8)) == pytest.approx(1, abs=0.01)
    assert script.timeline.health.back_ns() == [pytest.approx(50e9), 0]
    script.sleep(50)
    assert script.seconds_for(range(4), ici_seconds=0.1) == pytest.approx(1, abs=0.01)


def test_a_spare_is_other_hardware_and_the_repaired_slice_is_the_next_spare():
    script = Script("v5e-4", 2, spares=1)
    script.inject("straggler slice=1 factor=3", "ici-link-down slice=1 chip=0 axis=x")
    assert script.seconds_for(range(4, 8)) == pytest.approx(3, abs=0.01)
    script.inject("slice-down slice=1 for=100s")
    script.sleep(101)
    assert script.slice_map.physical(1) == 2
    assert script.seconds_for(range(4, 8), ici_seconds=1) == pytest.approx(1, abs=0.01)
    script.inject("slice-down slice=1")
    script.sleep(61)
    assert script.slice_map.physical(1) == 1
    assert script.seconds_for(range(4, 8)) == pytest.approx(3, abs=0.01)


@pytest.mark.parametrize(
    ("devices", "carries", "is_ended"),
    [((), False, True), ((0, 1), False, True), ((0,), False, False), ((0, 1), True, False)],
    ids=["sleeps", "checks health", "works", "works and checks health"],
)
def test_only_polling_for_a_slice_that_never_returns_is_ended(devices, carries, is_ended):
    script = Script("v5e-1", 2)
    script.inject("slice-down slice=1")
    state, failures = (), []
    for _ in range(130):
        results = [script.run([device], 1e-3, *state * (device == 0)) for device in devices]
        state = tuple(results[:1]) if carries else ()
        failures.append(script.sleep(10).failure)
    assert not any(failures[:59])
    assert any(failures) == is_ended


def test_the_clock_stops_short_of_what_results_can_hold():
    script = Script("v5e-1")
    failures = [script.sleep(1e9).failure for _ in range(12)]
    assert [failure is None for failure in failures] == [True] * 4 + [False] * 8
    assert "146 years" in failures[-1].message
    assert script.seconds_for([0]) == pytest.approx(1, abs=0.01)


def test_tenants_that_share_devices_get_time_by_their_weights():
    script = Script("v5e-1", kind=SharedTimeline)
    weights = {1: 1, 2: 3}
    for tenant, weight in weights.items():
        script.timeline.join(tenant, weight)
    last = {
        tenant: [script.run([0], 10, tenant=tenant) for _ in range(60)][-1] for tenant in weights
    }
    script.add(graph.Wait((last[1],)), tenant=1)
    assert script.add(graph.Wait((last[2],)), tenant=2).failure is None
    device_ns = script.timeline.jobs.device_ns_by_tenant
    assert device_ns[2] / device_ns[1] == pytest.approx(3, rel=0.1)


@pytest.mark.parametrize(
    ("trigger", "seconds"),
    [
        ("during=save", 10),
        ("during=save nth=3", 30),
        ("during=save step=1 nth=2", 30),
        ("during=save nth=2 at=2s", 22),
        ("during=save nth=2 at=end", 25),
        ("during=slow-save", 15),
        ("during='slow save' nth=2", 25),
        ("step=1 nth=2", 25),
        ("during=save nth=5", None),
    ],
)
def test_a_fault_finds_its_span(trigger, seconds):
    script = Script("v5e-1", 2)
    script.inject(f"slice-down slice=1 for=1s {trigger}")
    for step in (0, 1, 1, 2):
        script.add(graph.Mark("begin", "step", labels=f'{{"step": {step}}}'))
        script.add(graph.Mark("end", "step"))
        script.sleep(10 - script.timeline.clock_ns / 1e9 % 10)
        script.add(graph.Mark("begin", "save"))
        script.wait(script.run([1], 1e-3))
        script.sleep(5)
        script.add(graph.Mark("end", "save"))
        script.add(graph.Mark("begin", "slow save"))
        script.add(graph.Mark("end", "slow save"))
    struck = [event.start_ns / 1e9 for event in script.events if event.kind == "fault"]
    assert struck == ([] if seconds is None else [pytest.approx(seconds, abs=0.01)])


def send(script, source, target, size_bytes=1e9):
    """A program on two slices that does nothing but send."""
    job = graph.Job("send", graph.place_of(script.config.hardware, (source, target)))
    traffic = Traffic(np.array([source]), np.array([target]), np.array([size_bytes]))
    script.add(graph.Compute(job, (), graph.GangPrice(0, exposed_traffic=traffic)))
    return graph.Input(job, job.place.slices)


def test_an_aborted_programs_flow_holds_no_link():
    def survivor_seconds(*, beside_aborted):
        script = Script("v5e-4", 3)
        script.inject("slice-down slice=1 at=5ms")
        if beside_aborted:
            send(script, 0, 4, size_bytes=1e12)
        return script.wait(send(script, 1, 8)).clock_ns / 1e9

    alone = survivor_seconds(beside_aborted=False)
    assert alone < survivor_seconds(beside_aborted=True) < alone + 5e-3


@pytest.mark.parametrize(
    ("transport", "lasts", "outcome"),
    [
        ("spray_nscc", "for=30s", "resumes"),
        ("ecmp_roce_pfc", "for=10s", "resumes"),
        ("ecmp_roce_pfc", "", "runs out of retries"),
        ("mrc", "", "runs out of retries"),
    ],
)
def test_the_result_explains_a_stall_that_differs_from_its_outage(transport, lasts, outcome):
    script = Script("v5e-4", 2, network={"transport": transport})
    script.inject(f"dcn-partition slice=1 {lasts}")
    answer = script.wait(send(script, 0, 4, size_bytes=1))
    assert (answer.failure is None) == (outcome == "resumes")
    assert f"{outcome} after {answer.clock_ns / 1e9:.3g} s" in script.events[0].labels
