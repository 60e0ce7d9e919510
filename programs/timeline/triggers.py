"""Decides when each fault strikes: at a time, at a step, during a span, or at random."""

from collections.abc import Callable, Generator
from dataclasses import replace
from typing import Any

import numpy as np
import simpy

from byways.cluster.config.schema import Config
from byways.cluster.faults import ANY_SLICE, Fault
from byways.programs.timeline.events import nanoseconds


class Triggers:
    def __init__(
        self, env: simpy.Environment, config: Config, strike: Callable[[Fault], None]
    ) -> None:
        self._env, self._config, self._strike = env, config, strike
        self._added = 0
        self._waiting: list[tuple[Fault, np.random.Generator]] = []  # for their step or span
        self._armed: list[tuple[Fault, np.random.Generator]] = []  # for some work to strike amid
        self._step = -1
        self._has_step_spans = False

    def add(self, fault: Fault) -> None:
        """Its `at` counts from now. Each fault has its own random numbers."""
        random, self._added = (
            np.random.default_rng([self._config.seed, self._added]),
            self._added + 1,
        )
        if fault.mtbf_seconds is not None:
            self._env.process(self._repeat(fault, fault.mtbf_seconds, random))
        elif fault.is_timed:
            self._fire(fault, random, nanoseconds(fault.at_seconds))
        else:
            self._waiting.append((fault, random))

    def on_span(self, name: str, step: object) -> None:
        """A span has begun. `step` is its label of that name, if it has one."""
        if name == "step":
            self._step = (
                step
                if isinstance(step, int)
                else self._step * self._has_step_spans + self._has_step_spans
            )
            self._has_step_spans = True
        self._arm(name, step if isinstance(step, int) else self._step)

    def on_program(self, name: str, slices: tuple[int, ...]) -> Callable[[int], None] | None:
        """A program is dispatched. Returns what to call with its length in ns, when it starts."""
        if "step" in name and not self._has_step_spans:
            self._step += 1
            self._arm("step", self._step)
        mine = [armed for armed in self._armed if armed[0].slice in (None, ANY_SLICE, *slices)]
        self._armed = [armed for armed in self._armed if armed not in mine]

        def strike_half_way(duration_ns: int) -> None:
            for fault, random in mine:
                self._fire(fault, random, duration_ns // 2)

        return strike_half_way if mine else None

    def on_other_work(self, span_ended: bool = False) -> None:
        """A transfer is under way, which will do for a span's fault. A step's needs a program."""
        for armed in [armed for armed in self._armed if span_ended or armed[0].during]:
            self._armed.remove(armed)
            self._fire(*armed, 0)

    def _arm(self, span: str, step: int) -> None:
        for fault, random in list(self._waiting):
            if (fault.during or "step") == span and (fault.step is None or fault.step <= step):
                self._waiting.remove((fault, random))
                if fault.at_seconds:
                    self._fire(fault, random, nanoseconds(fault.at_seconds))
                else:
                    self._armed.append((fault, random))

    def _repeat(
        self, fault: Fault, mean_seconds: float, random: np.random.Generator
    ) -> Generator[simpy.Event, Any, None]:
        yield self._env.timeout(nanoseconds(fault.at_seconds))
        while True:
            yield self._env.timeout(1 + nanoseconds(random.exponential(mean_seconds)))
            self._fire(fault, random, 0)

    def _fire(self, fault: Fault, random: np.random.Generator, delay_ns: int) -> None:
        index = (
            int(random.integers(self._config.fleet.slices))
            if fault.slice == ANY_SLICE
            else fault.slice
        )
        timed = replace(
            fault,
            slice=index,
            at_seconds=(self._env.now + delay_ns) / 1e9,
            step=None,
            during=None,
            mtbf_seconds=None,
        )
        if delay_ns:
            self._env.timeout(delay_ns).callbacks.append(lambda _: self._strike(timed))
        else:
            self._strike(timed)
