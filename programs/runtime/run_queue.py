"""The runs that wait on a host."""

import threading
from collections import OrderedDict, deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from byways.programs.runtime import instructions as do
from byways.programs.runtime.execution import Executable
from byways.programs.runtime.shard_store import Operands, Part


@dataclass(frozen=True, eq=False)
class QueuedRun:
    """A run, with all that it needs and the parts that it will fill."""

    run: do.Run
    program: Future[Executable]
    operands: Operands
    outputs: Sequence[Part]
    made: Future[None]

    def awaited(self) -> Future[None] | Future[Executable] | None:
        """Something without which it cannot start."""
        if not self.program.done():
            return self.program
        return next(iter(self.operands.unmade()), None)


class RunQueue:
    """Hands out each client's runs in order, once their inputs are there. Clients take turns."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._runs: OrderedDict[int, deque[QueuedRun]] = OrderedDict()  # by client
        self._watched: set[object] = set()  # futures that will wake `take`
        self._is_closed = False
        self._added = 0
        self._ended = 0
        self._kept: deque[tuple[int, object]] = deque()  # each until that many runs have ended

    @property
    def is_empty(self) -> bool:
        return not self._runs

    def add(self, queued: QueuedRun) -> None:
        with self._changed:
            self._runs.setdefault(queued.run.client, deque()).append(queued)
            self._added += 1
            self._changed.notify()

    def cancel(self, client: int) -> Sequence[QueuedRun]:
        with self._changed:
            cancelled = self._runs.pop(client, ())
        self.note_ended(len(cancelled))
        return cancelled

    def keep_until_queued_runs_end(self, program: object) -> None:
        """A colocated object lives only while a program refers to it, and a run may inherit it."""
        with self._changed:
            self._kept.append((self._added, program))
        self.note_ended(0)

    def note_ended(self, runs: int) -> None:
        released = []  # outside the lock, since a destructor is the user's code
        with self._changed:
            self._ended += runs
            while self._kept and self._kept[0][0] <= self._ended:
                released.append(self._kept.popleft())

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._runs.clear()
            self._changed.notify()

    def take(self) -> QueuedRun | None:
        """Waits for a run that can start. None means that the queue is closed."""
        with self._changed:
            while not self._is_closed:
                if queued := self._pop_ready():
                    return queued
                self._changed.wait()
        return None

    def _pop_ready(self) -> QueuedRun | None:
        for client, runs in self._runs.items():
            while (awaited := runs[0].awaited()) is not None and awaited not in self._watched:
                self._watched.add(awaited)
                awaited.add_done_callback(self._wake)  # at once, if it has just finished
            if awaited is None:
                queued = runs.popleft()
                if runs:
                    self._runs.move_to_end(client)
                else:
                    del self._runs[client]
                return queued
        return None

    def _wake(self, awaited: object) -> None:
        with self._changed:
            self._watched.discard(awaited)
            self._changed.notify()
