"""Steps, step time and goodput, from the events of made-up scripts."""

import contextlib
import json
import random
import tracemalloc
from dataclasses import replace
from functools import partial

import pytest

from byways._report.activity import Activity
from byways._report.recorder import Recorder
from byways._report.steps import find_steps, steps_of
from byways.cluster.config.schema import Config
from byways.programs import journal
from byways.programs.timeline.events import Event

S = 10**9
CONFIG = Config(fleet={"tpu": "v5e-1", "slices": 2})
PEAK = CONFIG.hardware.chip.bf16_flops_per_second
WASTED = "WASTED_PROGRESS_FROM_DISRUPTION"
SAVING = "UNPRODUCTIVE_CHECKPOINT_SAVE_TIME"
RESTORING = "UNPRODUCTIVE_CHECKPOINT_RESTORE_TIME"


class Script:
    """Dispatches without waiting, as JAX does, to slices that each run one program at a time."""

    def __init__(self):
        self.events = []
        self.now = 0
        self.free = [0, 0]

    def run(self, name, seconds, *producers, slices=(0, 1), flops=1.0, kind="compute"):
        start = max(self.now, *(self.free[index] for index in slices))
        for index in slices:
            self.free[index] = start + round(seconds * S)
        details = {"flops": flops, "model_flops": 0.75 * flops, "producers": producers}
        place = slices, (1,) * len(slices)
        end = self.free[slices[0]]
        self.events.append(Event(kind, name, start, end, *place, dispatch_ns=self.now, **details))
        self.now += 1

    def wait(self):
        self.now = max(self.now, *self.free)

    def sleep(self, seconds, kind="sleep", **details):
        self.events.append(Event(kind, kind, self.now, self.now + round(seconds * S), **details))
        self.now = self.events[-1].end_ns

    def lose_slice(self, seconds):
        end = self.now + seconds * S
        self.events.append(Event("fault", "slice lost", self.now, end, (1,), labels=ENDS))

    @contextlib.contextmanager
    def span(self, name, **labels):
        start = self.now
        yield
        self.events.append(Event("span", name, start, self.now, labels=json.dumps(labels)))

    def step(self, marks, number, annotation="train"):
        if marks == "pattern":
            return contextlib.nullcontext()
        labels = {"annotation": annotation} if marks == "annotation" else {}
        return self.span("step", step=number, **labels)

    def summary(self):
        self.wait()
        return summary_of(self.now / S, *self.events)


ENDS = '{"fault": "slice-down", "ends": true}'
any_marks = pytest.mark.parametrize("marks", ["annotation", "span", "pattern"])


def summary_of(seconds, *events):
    recorder = Recorder(CONFIG, False, None)
    clock_ns = round(seconds * S)
    recorder.add(journal.JournalPage(events, clock_ns, (7, 9), (8, 10), 0, 0, None, None))
    summary = recorder.finish(0, None)
    json.dumps(summary, allow_nan=False)
    if summary["goodput"]:
        assert sum(summary["goodput"]["seconds"].values()) == pytest.approx(seconds)
    return summary


def spent(summary):
    return {kind: round(s, 4) for kind, s in summary["goodput"]["seconds"].items() if s > 1e-4}


def start_up(script):
    for _ in range(50):
        script.run("jit_broadcast_in_dim", 0.001, flops=0)
    script.run("jit_create", 29.95, flops=0)


@any_marks
@pytest.mark.parametrize("waits", [False, True])
def test_a_step_takes_the_devices_time_however_far_ahead_dispatch_runs(marks, waits):
    script = Script()
    start_up(script)
    for number in range(20):
        with script.step(marks, number):
            script.run("jit_fold_in", 0.5, flops=0)
            script.run("jit_f", 1.5, "jit_f", flops=2 * PEAK)
        if waits:
            script.wait()
    summary = script.summary()
    assert summary["step_seconds"] == pytest.approx(2)
    assert spent(summary) == {"TRAINING_PREP": 30, "GOODPUT": 40}
    assert summary["steady_mfu"] == pytest.approx(0.75 / 2)
    assert summary["mfu"] == pytest.approx(20 / 70)
    steps = summary["steps"]
    assert (steps["found_by"], steps["count"], steps["steady_from_step"]) == (marks, 20, 1)
    assert [(row["name"], row["runs"]) for row in steps["programs"]] == [
        ("jit_f", 1),
        ("jit_fold_in", 1),
    ]


def test_a_loop_that_works_ahead_is_not_flattered_by_its_last_steps():
    script = Script()
    for number in range(10):
        with script.step("span", number):
            for _ in range(3 if number == 0 else 1 if number < 8 else 0):
                script.run("jit_rollout", 3)
            script.run("jit_update", 1, "jit_rollout")
            script.wait()
    summary = script.summary()
    assert summary["step_seconds"] == pytest.approx(4)
    assert summary["steps"]["unsteady"] == {"start-up": 1, "wind-down": 2}


@any_marks
@pytest.mark.parametrize("every", [1, 4])
def test_a_slow_loader_counts_and_a_single_stall_does_not(marks, every):
    script = Script()
    for number in range(42):
        if number % every == 0:
            script.sleep(0.5 * every)
        if number == 30:
            script.sleep(600)
        with script.step(marks, number):
            script.run("jit_f", 0.1, "jit_f")
        script.wait()
    summary = script.summary()
    assert summary["step_seconds"] == pytest.approx(0.6)
    assert summary["steps"]["unsteady"] == {"start-up": 1, "one-off": 1}
    assert summary["steps"]["delay_seconds"] == {"sleep": pytest.approx(0.5)}


@any_marks
def test_evaluations_and_saves_are_no_part_of_the_step(marks):
    script = Script()
    for number in range(40):
        with script.step(marks, number):
            script.run("jit_f", 1, "jit_f")
        if number % 5 == 4:
            for _ in range(8):
                script.run("jit__lambda_", 0.4, "jit_f")
        if number % 13 == 12:
            with script.span("checkpoint"):  # it begins while the devices are many steps behind
                script.run("jit_copy", 1, "jit_f", flops=0)
                script.wait()
                script.sleep(6, "store")
            script.events.append(Event("span", "checkpoint write", script.now, script.now + 9 * S))
        if number == 20:
            script.wait()
            script.sleep(2, "read", size_bytes=2**30)
    summary = script.summary()
    assert summary["step_seconds"] == pytest.approx(1)
    assert summary["steps"]["count"] == 40
    assert spent(summary)[SAVING] == 3 * 7


@any_marks
def test_a_save_in_every_step_is_taken_out(marks):
    script = Script()
    for number in range(6):
        with script.step(marks, number):
            script.run("jit_f", 1, "jit_f")
        with script.span("checkpoint"):
            script.wait()
            script.sleep(3, "store")
    summary = script.summary()
    assert summary["step_seconds"] == pytest.approx(1)
    assert spent(summary) == {"GOODPUT": 6, SAVING: 18}


@any_marks
def test_slow_first_steps_are_start_up(marks):
    script = Script()
    for number in range(12):
        with script.step(marks, number):
            script.sleep({1: 4, 2: 3}.get(number, 0))
            script.run("jit_f", 1, "jit_f")
            script.wait()
    summary = script.summary()
    assert (summary["step_seconds"], summary["steps"]["steady_from_step"]) == (pytest.approx(1), 3)
    assert spent(summary) == {"GOODPUT": 12, "PROGRAM_STARTUP": 7}


@any_marks
@pytest.mark.parametrize("ahead", [0, 3])
def test_an_elastic_job_that_rolls_back(marks, ahead):
    script = Script()

    def train(numbers, seconds, **details):
        for number in numbers:
            with script.step(marks, number):
                script.run("jit_f", seconds, "jit_f", **details)

    train(range(5), 1)
    with script.span("checkpoint"):
        script.wait()
        script.sleep(2, "store")
    train(range(5, 8), 1)
    train([8], 0.5, kind="aborted")
    for number in range(9, 9 + ahead):  # their programs never start
        with script.step(marks, number):
            script.now += 1
    script.wait()
    script.lose_slice(100)
    script.sleep(10)
    with script.span("restore"):
        script.sleep(4, "read")
    train(range(5, 15), 2, slices=(0,))
    summary = script.summary()
    assert summary["step_seconds"] == pytest.approx(1)
    assert summary["goodput"]["steps"] == 15
    expected = {"GOODPUT": 25, SAVING: 2, WASTED: 3.5, "ELASTIC_SLICE_DOWN": 10, RESTORING: 4}
    assert spent(summary) == expected
    assert summary["goodput"]["stepping_slice_efficiency"] == pytest.approx((10.5 + 24 / 2) / 44.5)


@any_marks
def test_growing_again_is_badput_even_with_no_span(marks):
    script = Script()
    script.lose_slice(5)
    for number in range(12):
        if number == 6:
            script.wait()
            script.sleep(3)
        with script.step(marks, number):
            script.run("jit_f", 1, "jit_f", slices=(0,) if number < 6 else (0, 1))
    assert spent(script.summary()) == {"GOODPUT": 12, "ELASTIC_REINITIALIZATION": 3}


def test_a_step_whose_inputs_were_lost_long_ago_has_failed():
    script = Script()
    script.lose_slice(5)
    script.sleep(5)
    for number in range(12):
        with script.step("annotation", number):
            if number in (6, 8):
                script.sleep(0.001)
            else:
                script.run("jit_f", 1, "jit_f")
        script.wait()
    summary = script.summary()
    assert (summary["step_seconds"], summary["goodput"]["steps"]) == (pytest.approx(1), 10)


def test_an_annotations_numbers_may_start_again_with_each_epoch():
    script = Script()
    for number in [*range(5)] * 3:
        with script.step("annotation", number):
            script.run("jit_f", 1, "jit_f")
    assert spent(script.summary()) == {"GOODPUT": 15}


def test_the_training_annotation_wins_over_others_and_over_spans():
    script = Script()
    with script.step("span", 0):
        for number in range(6):
            for _ in range(3):
                with script.step("annotation", number, "inference"):
                    script.run("jit_sample", 2)
            with script.step("annotation", number, "train"):
                script.run("jit_f", 1)
    summary = script.summary()
    assert (summary["steps"]["count"], summary["step_seconds"]) == (6, pytest.approx(7))


def test_marks_around_the_loader_alone_give_way_to_the_pattern():
    script = Script()
    for number in range(6):
        with script.step("annotation", number):
            script.sleep(0.1)
        script.run("jit_f", 1, "jit_f")
    summary = script.summary()
    assert (summary["steps"]["found_by"], summary["step_seconds"]) == ("pattern", pytest.approx(1))


def accumulation(script):
    for _ in range(32):
        script.run("jit_grad", 0.25, "jit_apply")
        script.run("jit_add", 0.01, "jit_grad", "jit_add", flops=0)
    script.run("jit_apply", 0.68, "jit_add", "jit_apply", flops=0)


def pipeline(script):
    """Each stage's update follows its last backward pass."""
    for name in ("jit_forward", "jit_backward"):
        for microbatch in range(4):
            for _ in range(3):
                script.run(
                    name, 0.25 + 0.25 * (name == "jit_backward"), "jit_forward", "jit_update"
                )
                if name == "jit_backward" and microbatch == 3:
                    script.run("jit_update", 0, "jit_backward", flops=0)


def rollout_then_updates(script):
    script.run("jit_generate", 1, "jit_update")
    for _ in range(4):
        script.run("jit_update", 2, "jit_generate", "jit_update")


def decoding_then_training(script):
    for _ in range(50):
        script.run("jit_decode", 0.16, "jit_decode", "jit_train_step")
    script.run("jit_train_step", 1, "jit_train_step")


def eager_layers(script):
    for _ in range(4):
        script.run("jit_matmul", 1.5, "jit_tanh", "jit_subtract")
        script.run("jit_tanh", 0.5, "jit_matmul", flops=0)
    for _ in range(4):
        script.run("jit_subtract", 0.25, "jit_tanh", flops=0)


@pytest.mark.parametrize("count", [3, 12])
@pytest.mark.parametrize(
    "step", [accumulation, pipeline, rollout_then_updates, decoding_then_training, eager_layers]
)
def test_a_step_of_many_programs_is_one_turn_of_their_loop(step, count):
    script = Script()
    start_up(script)
    for _ in range(count):
        step(script)
    summary = script.summary()
    assert (summary["steps"]["count"], summary["step_seconds"]) == (count, pytest.approx(9))
    assert spent(summary) == {"TRAINING_PREP": 30, "GOODPUT": 9 * count}


def test_the_scripts_cpu_time_is_per_step_and_without_the_start():
    script = Script()
    activity = Activity()
    activity.tenants[0].add_cpu_time(0, 40 * S)
    for number in range(20):
        script.run("jit_f", 0.1, "jit_f")
        script.wait()
        if number % 3 == 0:
            activity.tenants[0].add_cpu_time(script.now, 3 * S // 2 if number else 9 * S)
    for event in script.events:
        activity.add(event)
    assert steps_of(activity).main.script_cpu_seconds == pytest.approx(0.5)


def test_a_single_call_is_a_step_with_no_steady_state():
    script = Script()
    start_up(script)
    script.run("jit_matmul", 0.2)
    summary = script.summary()
    assert (summary["step_seconds"], summary["steps"]["steady_count"]) == (pytest.approx(0.2), 0)


@pytest.mark.parametrize("seed", range(6))
def test_any_script_gets_steps_in_order_and_goodput_that_sums(seed):
    choose = random.Random(seed).choice
    names = ["jit_f", "jit_g", "jit_train_step", "jit_eval", "jit_init"]
    spans = ["step", "step", "step", "checkpoint", "checkpoint write", "restore", "data"]
    for _ in range(100):
        script = Script()
        is_marked = choose([False, True])
        for _ in range(choose([1, 2, 4, 8, 40])):
            name = choose(spans if is_marked else spans[3:] + ["other"] * 9)
            with script.span(name, step=choose([None, 0, 1, 2, -1, "a"])):
                for _ in range(choose([0, 1, 1, 3])):
                    kind = choose(["compute"] * 9 + ["aborted"])
                    details = {"flops": choose([0, 1]), "slices": choose([(0,), (1,), (0, 1)])}
                    script.run(
                        choose(names), choose([0, 1, 5]), choose(names), kind=kind, **details
                    )
                choose([script.wait, partial(script.sleep, 1), lambda: None])()
            script.events[-1] = replace(script.events[-1], failed=choose([False] * 9 + [True]))
            if choose(range(12)) == 0:
                choose([partial(script.lose_slice, 3), partial(script.sleep, 2, "restart")])()
        summary = script.summary()
        assert all(
            seconds >= 0 for seconds in (summary["goodput"] or {}).get("seconds", {}).values()
        )
        if found := find_steps(script.events):
            edges = [edge for step in found.steps for edge in (step.start_ns, step.end_ns)]
            assert edges == sorted(edges)


def test_a_long_run_takes_little_memory():
    script = Script()
    for number in range(5000):
        with script.step("annotation", number):
            script.run("jit_f", 1, "jit_f")
    recorder = Recorder(CONFIG, False, None)
    page = journal.JournalPage(tuple(script.events), 0, (7, 9), (8, 10), 0, 0, None, None)
    tracemalloc.start()
    recorder.add(page)
    held_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held_bytes < 5000 * 100
    assert len(find_steps(script.events).steps) == 5000


def span(name, start, end, tenant=0, failed=False, **labels):
    details = {"tenant": tenant, "failed": failed, "labels": json.dumps(labels)}
    return Event("span", name, start * S, end * S, **details)


def test_goodput_of_a_run_that_restarts():
    summary = summary_of(
        13,
        span("data", 1, 2),
        span("step", 1, 3, step=0),
        span("step", 3, 4, step=1),
        Event("fault", "slice lost", 5 * S, 6 * S, (1,), labels=ENDS),
        span("step", 4, 5, failed=True, step=2),
        Event("restart", "restart", 6 * S, 8 * S),
        span("restore", 8, 9),
        span("step", 10, 13, step=1),
    )
    assert spent(summary) == {
        "TRAINING_PREP": 2,
        "DATA_LOADING_SYNC": 1,
        "GOODPUT": 4,
        WASTED: 2,
        "ELASTIC_SLICE_DOWN": 1,
        "INFRASTRUCTURE_RECOVERY_FROM_DISRUPTION": 2,
        RESTORING: 1,
    }
    assert summary["goodput"]["steps"] == 2
    assert summary["goodput"]["stepping_slice_efficiency"] == pytest.approx(10 / 13)
    assert summary["goodput"]["available_slice_efficiency"] == pytest.approx(12.5 / 13)


def test_healthy_tenants_waste_nothing():
    steps = [span("step", i, i + 1, tenant, step=i) for i in range(3) for tenant in (1, 2)]
    later = span("step", 3, 4, tenant=3, step=0)
    summary = summary_of(4, *steps, span("checkpoint", 0, 1, tenant=1), later)
    assert (spent(summary), summary["goodput"]["steps"]) == ({"GOODPUT": 4}, 7)
    assert [row["count"] for row in summary["steps"]["tenants"]] == [3, 3, 1]


def test_step_time_counts_a_step_that_was_run_again_but_not_one_that_failed():
    steps = span("step", 0, 1, step=0), span("step", 1, 4, step=0), span("step", 4, 9, failed=True)
    summary = summary_of(9, *steps)
    assert (summary["step_seconds"], summary["goodput"]["steps"]) == (2, 1)


def test_no_programs_and_no_marks_give_no_steps():
    summary = summary_of(1, span("data", 0, 1))
    assert (summary["step_seconds"], summary["steps"], summary["goodput"]) == (None, None, None)
