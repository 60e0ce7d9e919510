"""Decides which of the script's threads runs, and moves the clock when none can."""

import _queue
import contextlib
import threading
import time
from dataclasses import dataclass
from typing import Literal

from byways._client.connection import Connection
from byways._client.threads.outsiders import CHECK_WALL_SECONDS, Outsiders, TurnWatch
from byways._client.threads.waits import ScriptThread, Wait

_ENDED_FROM_OUTSIDE = "a library's thread ended the wait of one of the script's threads"


@dataclass(frozen=True)
class Message:
    """What a thread tells the scheduler. One that starts another sends that one's first wait."""

    kind: Literal["waits", "starts", "gives up", "ends"]
    sender: ScriptThread
    wait: Wait | None = None


class Scheduler:
    """Runs on a thread of its own, which alone touches its state. Others `send` it messages."""

    def __init__(self, link: Connection) -> None:
        self.waiting_callbacks: set[int] = set()  # libraries' threads that wait in script code
        self._link = link
        self._inbox: _queue.SimpleQueue[Message | None] = _queue.SimpleQueue()
        self._waits: dict[Wait, int] = {}  # in order, each with the number of moves before it
        self._moves = 0  # turns given, and jumps of the clock
        self._holder: ScriptThread | None = None
        self._watch = TurnWatch(threading.main_thread())
        self._absent: set[ScriptThread] = set()  # that were stalled, and now run freely
        self._ever_absent: set[ScriptThread] = set()
        self._outsiders = Outsiders()
        self._paced_since_wall_seconds: float | None = None
        self._reported: set[str] = set()

    def send(self, message: Message | None) -> None:
        """None says that a wait's condition may have changed. Safe in a signal handler."""
        self._inbox.put(message)

    def run(self) -> None:
        while True:
            while not self._inbox.empty():
                self._receive(None)
            if not self._waits:
                self._receive(None)
            elif self._holder is None:
                self._move_on()
            elif not self._receive(CHECK_WALL_SECONDS):
                self._check_on(self._holder)

    def _receive(self, timeout_wall_seconds: float | None) -> bool:
        try:
            message = self._inbox.get(timeout=timeout_wall_seconds)
        except _queue.Empty:
            return False
        if message is not None:
            self._apply(message)
        return True

    def _apply(self, message: Message) -> None:
        sender = message.sender
        if message.kind == "starts":
            if self._holder is None and not self._waits and self._absent <= {sender}:
                self._absent.clear()
                self._give_turn(sender)
        else:
            self._absent.discard(sender)
            if self._holder is sender:
                self._holder = None
        if message.kind == "gives up" and message.wait is not None:
            self._waits.pop(message.wait, None)
            self._absent.add(sender)
        elif message.wait is not None:
            self._waits[message.wait] = self._moves

    def _check_on(self, holder: ScriptThread) -> None:
        """Takes the turn from a stalled thread, if another has a use for it."""
        if not any(w.duration_ns is not None or w.groups or w.is_over() for w in self._waits):
            return
        is_callback_waiting = bool(self.waiting_callbacks)
        if holder in self._ever_absent or self._watch.is_stalled(
            is_callback_waiting=is_callback_waiting
        ):
            self._holder = None
            self._absent.add(holder)
            self._ever_absent.add(holder)

    def _move_on(self) -> None:
        """An error of the fleet's goes to a thread that waits on it, to be raised there."""
        try:
            clock_ns = self._stamp_waits()
            if wait := next((wait for wait in self._waits if wait.can_end(clock_ns)), None):
                self._end(wait, clock_ns)
            else:
                self._pass_time(clock_ns)
        except Exception as error:
            affected = self._first_due() or max(self._waits, key=lambda wait: bool(wait.groups))
            affected.error = error
            self._end(affected, affected.start_ns or 0)

    def _stamp_waits(self) -> int:
        """Returns the clock, which is read only if a wait depends on it."""
        timed = [wait for wait in self._waits if wait.duration_ns is not None]
        clock_ns = self._link.sleep(0) if timed else 0
        for wait in timed:
            if wait.start_ns is None:
                wait.start_ns = clock_ns
        return clock_ns

    def _pass_time(self, clock_ns: int) -> None:
        on_fleet = [wait for wait in self._waits if wait.groups]
        due = self._first_due()
        if due is None or due.deadline_ns is None:
            if on_fleet:
                self._wait_for_fleet(on_fleet, None)
            else:
                self._receive(None)
        elif on_fleet:
            self._wait_for_fleet(on_fleet, due.deadline_ns)
        elif not self._is_woken_within(due.deadline_ns - clock_ns):
            self._note_move()
            names = (wait.sleep_name for wait in (*self._main_waits(), due, *self._waits))
            self._link.sleep(due.deadline_ns - clock_ns, next(filter(None, names), "sleep"))

    def _wait_for_fleet(self, waits: list[Wait], deadline_ns: int | None) -> None:
        groups = [(wait, index) for wait in waits for index in range(len(wait.groups))]
        self._note_move()
        try:
            arrays = [wait.groups[index] for wait, index in groups]
            choice = self._link.wait_any(arrays, deadline_ns, is_for_threads=True)
        except (RuntimeError, ValueError):  # an array was deleted: each real wait will say which
            for wait in waits:
                wait.ready_group = 0
            return
        if choice is not None:
            chosen, index = groups[choice]
            chosen.ready_group = index

    def _is_woken_within(self, gap_ns: int) -> bool:
        """Lets the gap pass in wall time first, if the script may be waiting for something real."""
        hold_wall_seconds = gap_ns / 1e9
        if any(wait.moves_clock for wait in self._main_waits()):
            return False
        if any(wait.moves_clock for wait in self._waits):
            waiting = {wait.waiter.thread.ident for wait in self._waits}
            hold_wall_seconds = min(hold_wall_seconds, self._outsiders.hold_wall_seconds(waiting))
        if self._paced_since_wall_seconds is None:
            self._paced_since_wall_seconds = time.monotonic()
        left_wall_seconds = self._paced_since_wall_seconds + hold_wall_seconds - time.monotonic()
        if left_wall_seconds <= 0:
            return False
        self._receive(min(left_wall_seconds, CHECK_WALL_SECONDS))
        return True

    def _end(self, wait: Wait, clock_ns: int) -> None:
        moves_before = self._waits.pop(wait)
        if wait.is_ended_from_outside and moves_before != self._moves:
            self._report(_ENDED_FROM_OUTSIDE)
        self._note_move()
        self._give_turn(wait.waiter)
        wait.end_ns = clock_ns
        wait.gate.release()

    def _give_turn(self, thread: ScriptThread) -> None:
        self._holder = thread
        self._watch = TurnWatch(thread.thread)

    def _note_move(self) -> None:
        self._moves += 1
        self._paced_since_wall_seconds = None
        for absent in self._absent:
            name = absent.thread.name
            self._report(f"the thread {name} blocked or spun where Byways cannot see it")

    def _report(self, reason: str) -> None:
        if reason not in self._reported:
            self._reported.add(reason)
            with contextlib.suppress(RuntimeError):  # the fleet has ended
                self._link.call(kind="unrepeatable", reason=reason)

    def _first_due(self) -> Wait | None:
        timed = [wait for wait in self._waits if wait.deadline_ns is not None]
        return min(timed, key=lambda wait: wait.deadline_ns or 0, default=None)

    def _main_waits(self) -> list[Wait]:
        return [wait for wait in self._waits if wait.waiter.thread is threading.main_thread()]
