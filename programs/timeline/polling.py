"""Ends a script that polls for a slice that will never return."""

import math

from byways.programs import graph
from byways.programs.graph import Failure
from byways.programs.timeline.events import nanoseconds
from byways.programs.timeline.health import HOW_TO_BRING_BACK, Health

_PATIENCE_NS = nanoseconds(600)
_FEWEST_POLLS = 10  # so that one long sleep is not taken for polling
_LONGEST_CLOCK_TICK_NS = nanoseconds(1e-3)


class PollingGuard:
    """Tells a script that only waits for a lost slice from one that works on the others.

    Health checks run programs on the surviving slices too. But they probe the lost slice as well,
    and they carry no array from one round to the next.
    """

    def __init__(self, health: Health) -> None:
        self._health = health
        self._woke_ns = 0
        self.note_progress()

    def note_progress(self) -> None:
        self._slept_ns = 0
        self._has_worked = False
        self._has_probed = False

    def note_dispatch(self, job: graph.Job, inputs: graph.Inputs) -> None:
        if not self._slept_ns:
            return
        if self._health.loss(job.place.slices, job.epoch) or self._health.failure_of(inputs):
            self._has_probed = True
        elif any(source.launch_ns < self._woke_ns for source, _ in inputs):
            self.note_progress()
        else:
            self._has_worked = True

    def note_sleep(self, duration_ns: int, end_ns: int) -> Failure | None:
        """Returns the error that ends the script, once it has polled for long enough."""
        back_ns = self._health.back_ns()
        if math.inf not in back_ns:
            self.note_progress()
            return None
        self._slept_ns += duration_ns
        if duration_ns > _LONGEST_CLOCK_TICK_NS:
            self._woke_ns = end_ns
        if self._slept_ns < max(_PATIENCE_NS, _FEWEST_POLLS * duration_ns):
            return None
        if self._has_worked and not self._has_probed:
            self.note_progress()
            return None
        reason = f"the script keeps sleeping, but slice {back_ns.index(math.inf)} will never return"
        return Failure("FAILED_PRECONDITION", f"{reason}; {HOW_TO_BRING_BACK}")
