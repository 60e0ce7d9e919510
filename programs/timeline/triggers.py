"""Decides when each fault strikes: at a time, at a step, during a span, or at random."""

import itertools
from collections.abc import Callable, Generator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import simpy

from byways.cluster.config.schema import Config
from byways.cluster.faults import ANY_SLICE, Fault
from byways.programs.timeline.events import nanoseconds


@dataclass(frozen=True, eq=False)
class _Trigger:
    """A fault that has yet to strike, with random numbers of its own."""

    fault: Fault
    random: np.random.Generator

    @property
    def span(self) -> str:
        return self.fault.during or "step"


class Triggers:
    """Follows the script's steps and spans, and calls `strike` when a fault's moment has come.

    A fault with `step=` or `during=` waits for its span, is then armed, and strikes amid the
    span's first suitable work, or else at the span's end.
    """

    def __init__(
        self, env: simpy.Environment, config: Config, strike: Callable[[Fault], None]
    ) -> None:
        self._env = env
        self._config = config
        self._strike = strike
        self._numbers = itertools.count()
        self._waiting: list[_Trigger] = []
        self._armed: list[_Trigger] = []
        self._step = -1
        self._has_step_spans = False

    def add(self, fault: Fault) -> None:
        """Its `at` counts from now."""
        trigger = _Trigger(fault, np.random.default_rng([self._config.seed, next(self._numbers)]))
        if fault.mtbf_seconds is not None:
            self._env.process(self._repeat(trigger, fault.mtbf_seconds))
        elif fault.is_timed:
            self._fire(trigger, nanoseconds(fault.at_seconds))
        else:
            self._waiting.append(trigger)

    def on_span_begin(self, name: str, step_label: object) -> None:
        if name == "step":
            next_step = self._step + 1 if self._has_step_spans else 0
            self._step = step_label if isinstance(step_label, int) else next_step
            self._has_step_spans = True
        self._arm(name, step_label if isinstance(step_label, int) else self._step)

    def on_span_end(self, name: str) -> None:
        for trigger in self._disarm(lambda trigger: trigger.span == name):
            self._fire(trigger)

    def on_transfer(self) -> None:
        """Bytes are moving, which will do for a span's fault. A step's needs a program."""
        for trigger in self._disarm(lambda trigger: trigger.fault.during is not None):
            self._fire(trigger)

    def on_program(self, name: str, slices: tuple[int, ...]) -> Callable[[int], None] | None:
        """A program is dispatched. Returns what to call with its length in ns, when it starts."""
        if "step" in name and not self._has_step_spans:
            self._step += 1
            self._arm("step", self._step)
        aimed = self._disarm(lambda trigger: trigger.fault.slice in (None, ANY_SLICE, *slices))

        def strike_half_way(duration_ns: int) -> None:
            for trigger in aimed:
                self._fire(trigger, duration_ns // 2)

        return strike_half_way if aimed else None

    def _arm(self, span: str, step: int) -> None:
        for trigger in list(self._waiting):
            fault = trigger.fault
            if trigger.span == span and (fault.step is None or fault.step <= step):
                self._waiting.remove(trigger)
                if fault.at_seconds:
                    self._fire(trigger, nanoseconds(fault.at_seconds))
                else:
                    self._armed.append(trigger)

    def _disarm(self, is_chosen: Callable[[_Trigger], bool]) -> list[_Trigger]:
        chosen = list(filter(is_chosen, self._armed))
        for trigger in chosen:
            self._armed.remove(trigger)
        return chosen

    def _repeat(self, trigger: _Trigger, mean_seconds: float) -> Generator[simpy.Event, Any, None]:
        yield self._env.timeout(nanoseconds(trigger.fault.at_seconds))
        while True:
            yield self._env.timeout(1 + nanoseconds(trigger.random.exponential(mean_seconds)))
            self._fire(trigger)

    def _fire(self, trigger: _Trigger, delay_ns: int = 0) -> None:
        index = trigger.fault.slice
        if index == ANY_SLICE:
            index = int(trigger.random.integers(self._config.fleet.slices))
        timed = replace(
            trigger.fault,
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
