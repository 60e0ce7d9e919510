"""The timeline's rules against closed forms, with no Ray."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from byways.cluster.config.schema import Config
from byways.cluster.network.sharing import SharedNetwork
from byways.examples import pipeline
from byways.programs import graph
from byways.programs.controller.pool import Ask, Pool
from byways.programs.timeline.timeline import Timeline


class Script:
    def __init__(self, tpu, slices=1, seed=0, **controller):
        config = Config(fleet={"tpu": tpu, "slices": slices}, controller=controller, seed=seed)
        self._timeline, self._ids = (
            Timeline(config, SharedNetwork(config).advance),
            itertools.count(1),
        )

    def run(self, devices, seconds, *inputs, name="work", ici_seconds=0):
        price, number = graph.GangPrice(seconds, 0, ici_seconds, 0, None, None, 0), next(self._ids)
        self._timeline.add(0, graph.Load(number, name, tuple(devices), price, False, (4,)))
        self._timeline.add(0, graph.Compute(number, inputs, (number,), False))
        return number

    def wait(self, *values):
        self._timeline.add(0, graph.Wait(0, values))
        return self._timeline.receipt().answers[0]


@pytest.mark.parametrize(("parallel", "each_us"), [(True, 50), (False, 1245 + 66 + 50)])
def test_parallel_dispatch_overlaps_the_stages_scheduling(parallel, each_us):
    def chain_ns(stages):
        script, inputs = Script("v5e-1", stages, parallel_dispatch=parallel), ()
        for stage in range(stages):
            inputs = (script.run([stage], 1e-6, *inputs),)
        return script.wait(*inputs).clock_ns

    assert chain_ns(16) - chain_ns(8) == 8 * 1000 * each_us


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
