"""What a script's thread calls in order to start, wait and end in its turn."""

import _thread
import contextlib
import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from byways._client import connection
from byways._client.threads.scheduler import Message, Scheduler
from byways._client.threads.waits import ScriptThread, Wait
from byways.programs.graph import SleepName


class _ThisThread(threading.local):
    """What each thread knows of itself."""

    script_thread: ScriptThread | None = None
    is_adopting = False


_this = _ThisThread()
_living: dict[threading.Thread, ScriptThread] = {}
_scheduler: Scheduler | None = None


def begin() -> None:
    """Makes the calling thread the script's first."""
    first = ScriptThread(threading.current_thread())
    _this.script_thread = _living[first.thread] = first
    os.register_at_fork(after_in_child=_forget)


def current() -> ScriptThread | None:
    """None on a library's thread, and in a signal handler that interrupts a wait."""
    return _this.script_thread


def is_shared() -> bool:
    """Whether the caller takes turns with other threads."""
    return len(_living) > 1 and _this.script_thread is not None


def is_outsider() -> bool:
    """Whether the script's threads take turns, and the caller is none of them."""
    return bool(_living) and threading.current_thread() not in _living


def living(thread: threading.Thread) -> ScriptThread | None:
    return _living.get(thread)


def sleep(duration_ns: int, name: SleepName = "sleep") -> int:
    """Lets simulated time pass for this thread, and returns the clock."""
    if is_shared():
        return wait(duration_ns=duration_ns, sleep_name=name).end_ns
    return _link().sleep(duration_ns, name)


def wait_any(groups: Sequence[list[Any]]) -> int:
    """Returns the index of the first group of arrays to be ready."""
    return (wait(groups=groups).ready_group if is_shared() else _link().wait_any(groups)) or 0


def wait_until(
    is_over: Callable[[], bool], timeout_seconds: float | None, registry: list[Wait] | None = None
) -> bool:
    """Returns False if the timeout ran out. Meanwhile the wait is in `registry`, for `notify`."""
    me = _this.script_thread
    assert me is not None
    duration_ns = None if timeout_seconds is None else math.ceil(timeout_seconds * 1e9)
    ended = wait(registry, is_over=is_over, duration_ns=duration_ns)
    if ended.start_ns is None:
        return True
    me.waited_seconds += (ended.end_ns - ended.start_ns) / 1e9
    return ended.deadline_ns is None or ended.end_ns < ended.deadline_ns or is_over()


def wait(registry: list[Wait] | None = None, **conditions: Any) -> Wait:
    """Gives up the turn until the wait is over. The conditions are the fields of `Wait`."""
    me = _this.script_thread
    assert me is not None
    own = Wait(waiter=me, **conditions)
    registry = [] if registry is None else registry
    registry.append(own)
    try:
        with outside():
            _send(Message(kind="waits", sender=me, wait=own))
            own.gate.acquire()
    except BaseException:  # from a signal
        _send(Message(kind="gives up", sender=me, wait=own))
        raise
    finally:
        registry.remove(own)
    if own.error is not None:
        raise own.error
    return own


def notify(waits: Sequence[Wait]) -> None:
    """Their condition may now hold."""
    if _scheduler is not None:
        for each in tuple(waits):
            each.is_ended_from_outside = _this.script_thread is None
        _scheduler.send(None)


@contextlib.contextmanager
def outside() -> Iterator[None]:
    """Within this, the thread's waits are real, and it keeps its turn through them."""
    me = _this.script_thread
    _this.script_thread = None
    try:
        yield
    finally:
        _this.script_thread = me


@contextlib.contextmanager
def waiting_as_callback() -> Iterator[None]:
    """A callback waits, perhaps for a thread that needs a turn."""
    waiting = _scheduler.waiting_callbacks if _scheduler else set()
    waiting.add(_thread.get_ident())
    try:
        yield
    finally:
        waiting.discard(_thread.get_ident())


@contextlib.contextmanager
def adopting() -> Iterator[None]:
    """Threads that a library starts within this are the script's."""
    _this.is_adopting = True
    try:
        yield
    finally:
        _this.is_adopting = False


def is_adopting() -> bool:
    return _this.is_adopting


def start(thread: threading.Thread, start_really: Callable[[], None]) -> None:
    """Starts a thread of the script's. It first runs once its parent waits."""
    parent = _this.script_thread
    assert parent is not None
    child = ScriptThread(thread)
    first = Wait(waiter=child, is_over=lambda: True)
    bootstrap = thread._bootstrap_inner  # type: ignore[attr-defined]
    run = thread.run

    def run_in_turn() -> None:
        del thread.run
        first.gate.acquire()
        _this.script_thread = child
        run()

    def bootstrap_and_end() -> None:
        """Its turn lasts through the printing of an uncaught exception."""
        try:
            bootstrap()
        finally:
            del thread._bootstrap_inner  # type: ignore[attr-defined]
            _end(child)

    vars(thread).update(run=run_in_turn, _bootstrap_inner=bootstrap_and_end)
    with outside():
        start_really()
    _living[thread] = child
    _send(Message(kind="starts", sender=parent, wait=first))


def end_main_thread() -> None:
    """Waits for the threads that Python would. Daemons then never run again."""
    me = _this.script_thread
    if me is None:
        return
    me.has_ended = True

    def are_only_daemons_left() -> bool:
        return all(other is me or other.thread.daemon for other in _living.copy().values())

    if not are_only_daemons_left():
        wait(is_over=are_only_daemons_left)


def _end(thread: ScriptThread) -> None:
    _this.script_thread = None
    thread.has_ended = True
    if _living.pop(thread.thread, None):  # not in a forked child
        _send(Message(kind="ends", sender=thread))


def _send(message: Message) -> None:
    global _scheduler
    if _scheduler is None:
        _scheduler = Scheduler(_link())
        _thread.start_new_thread(_scheduler.run, ())
    _scheduler.send(message)


def _forget() -> None:
    """A forked child has neither the other threads nor the fleet."""
    global _scheduler
    _scheduler = None
    _this.script_thread = None
    _living.clear()


def _link() -> connection.Connection:
    link = connection.current()
    assert link is not None
    return link
