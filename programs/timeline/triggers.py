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

_BACKGROUND_SPAN = "checkpoint-write"  # the programs that run meanwhile are not its work


@dataclass(eq=False)
class _Trigger:
    """A fault that has yet to strike, with random numbers of its own."""

    fault: Fault
    random: np.random.Generator
    spans_seen: int = 0  # of those that count towards `nth`

    @property
    def span(self) -> str:
        return _as_typed(self.fault.during or "step")

    def counts(self, span: str, step: int) -> bool:
        """`step=8` falls back on the next step, but `step=8 nth=2` needs that very step twice."""
        fault = self.fault
        if _as_typed(span) != self.span:
            return False
        if fault.during is None and fault.nth > 1:
            return fault.step == step
        return fault.step is None or fault.step <= step

    def strikes_at_span_start(self) -> bool:
        """`corrupt` waits for the next program itself, since values are computed at dispatch."""
        if self.fault.at_span_end:
            return False
        return self.fault.kind == "corrupt" or self.span == _BACKGROUND_SPAN

    def strikes_amid_transfers(self) -> bool:
        return self.fault.during is not None and not self.fault.at_span_end

    def strikes_amid_programs(self, slices: tuple[int, ...]) -> bool:
        if self.fault.at_span_end:
            return False
        return self.fault.slice in (None, ANY_SLICE, *slices)


def _as_typed(span: str) -> str:
    """In a fault, a hyphen stands for a space."""
    return span.replace(" ", "-")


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
        """Its `at` and `nth` count from now."""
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
        for trigger in self._disarm(lambda trigger: trigger.span == _as_typed(name)):
            self._fire(trigger)

    def on_transfer(self) -> None:
        """Bytes are moving, which will do for a span's fault. A step's needs a program."""
        for trigger in self._disarm(_Trigger.strikes_amid_transfers):
            self._fire(trigger)

    def on_program(self, name: str, slices: tuple[int, ...]) -> Callable[[int], None] | None:
        """A program is dispatched. Returns what to call with its length in ns, when it starts."""
        if "step" in name and not self._has_step_spans:
            for ended in self._disarm(lambda t: t.span == "step" and t.fault.at_span_end):
                self._fire(ended)
            self._step += 1
            self._arm("step", self._step)
        aimed = self._disarm(lambda trigger: trigger.strikes_amid_programs(slices))

        def strike_half_way(duration_ns: int) -> None:
            for trigger in aimed:
                self._fire(trigger, duration_ns // 2)

        return strike_half_way if aimed else None

    def _arm(self, span: str, step: int) -> None:
        for trigger in list(self._waiting):
            fault = trigger.fault
            if trigger.counts(span, step):
                trigger.spans_seen += 1
            if trigger.spans_seen < fault.nth:
                continue
            self._waiting.remove(trigger)
            if fault.at_seconds or trigger.strikes_at_span_start():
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
