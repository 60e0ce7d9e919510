"""Makes `threading`, `queue` and `concurrent.futures` wait in turn when the script calls them.

Their events, conditions, semaphores, queues and futures are all built on a lock or a simple queue.
Libraries go on getting the real ones.
"""

import _queue
import _thread
import abc
import contextlib
import queue
import sys
import threading
import time
import types
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import _base
from typing import Any, Generic, TypeVar

from byways._client import host_cpu
from byways._client.callbacks import is_in_callback
from byways._client.callers import Callers, module_of
from byways._client.threads import turns
from byways._client.threads.waits import Wait

_Item = TypeVar("_Item")
_callers = Callers(None)


def install(callers: Callers) -> None:
    global _callers
    _callers = callers
    patched: Any = threading
    patched.Lock = patched._allocate_lock = Lock
    patched.RLock = _reentrant_lock
    patched._time = _timeout_clock
    patched.Event.wait = _event_wait(threading.Event.wait)
    # The first hook runs last, which is after `concurrent.futures` has told its workers to end.
    patched._threading_atexits.insert(0, turns.end_main_thread)
    vars(queue).update(SimpleQueue=SimpleQueue, time=_timeout_clock)
    vars(_base).update(time=types.SimpleNamespace(monotonic=_timeout_clock))
    _patch_thread(threading.Thread)


class Lock(metaclass=abc.ABCMeta):  # noqa: B024  (so that real locks are instances too)
    """A lock at which the script's threads give up their turn. Libraries get a real one."""

    def __new__(cls) -> Any:
        return super().__new__(cls) if _is_called_by_script() else _thread.allocate_lock()

    def __init__(self) -> None:
        self._real = _thread.allocate_lock()
        self._is_taken_by_script = True
        self._waits: list[Wait] = []

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        host_cpu.charge()
        is_taken = self._real.acquire(blocking=False)
        if not is_taken and blocking and timeout != 0:
            is_taken = self._wait(None if timeout < 0 else timeout)
        if is_taken:
            self._is_taken_by_script = turns.current() is not None
        return is_taken

    def release(self) -> None:
        self._real.release()
        if self._waits:
            turns.notify(self._waits)

    def locked(self) -> bool:
        return self._real.locked()

    __enter__ = acquire

    def __exit__(self, *_: object) -> None:
        self.release()

    def _at_fork_reinit(self) -> None:
        self._real = _thread.allocate_lock()

    def _wait(self, timeout_seconds: float | None) -> bool:
        if not (turns.is_shared() and self._is_taken_by_script):
            with _real_wait():
                return self._real.acquire(
                    timeout=-1 if timeout_seconds is None else timeout_seconds
                )
        return _wait_and_take(
            is_free=lambda: not self._real.locked(),
            take=lambda: self._real.acquire(blocking=False),
            timeout_seconds=timeout_seconds,
            registry=self._waits,
        )


Lock.register(_thread.LockType)


class SimpleQueue(_queue.SimpleQueue, Generic[_Item]):  # type: ignore[type-arg]
    """The queue on which executors' workers wait."""

    def __init__(self) -> None:
        self._waits: list[Wait] = []

    def put(self, item: _Item, block: bool = True, timeout: float | None = None) -> None:
        super().put(item)
        if self._waits:
            turns.notify(self._waits)

    def put_nowait(self, item: _Item) -> None:
        self.put(item)

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        if not (block and self.empty() and turns.is_shared() and _is_called_by_script()):
            return super().get(block, timeout)
        taken = []

        def take() -> bool:
            with contextlib.suppress(queue.Empty):
                taken.append(self.get_nowait())
            return bool(taken)

        if not _wait_and_take(lambda: not self.empty(), take, timeout, self._waits):
            raise queue.Empty
        return taken[0]


def _wait_and_take(
    is_free: Callable[[], bool],
    take: Callable[[], bool],
    timeout_seconds: float | None,
    registry: list[Wait],
) -> bool:
    """A library's thread may take it first, and then the wait starts again."""
    with host_cpu.waiting():
        while turns.wait_until(is_free, timeout_seconds, registry):
            if take():
                return True
    return False


@contextlib.contextmanager
def _real_wait() -> Iterator[None]:
    if (me := turns.current()) is None:
        with turns.waiting_as_callback() if is_in_callback() else contextlib.nullcontext():
            yield
        return
    start_wall_seconds = time.monotonic()
    yield
    me.waited_seconds += time.monotonic() - start_wall_seconds


def _is_called_by_script() -> bool:
    """Also in a callback, which is the script's code on a library's thread."""
    may_be_script = turns.current() is not None or is_in_callback()
    return may_be_script and _callers.is_for_script(sys._getframe(1))


def _reentrant_lock(*args: Any, **kwargs: Any) -> Any:
    """A log handler's lock too, since formatting an array waits for the fleet while it is held."""
    patched: Any = threading
    is_for_logging = module_of(sys._getframe(1)) == "logging" and turns.current() is not None
    if not (is_for_logging or _is_called_by_script()):
        return patched._CRLock(*args, **kwargs)
    lock = patched._PyRLock()
    lock._block = object.__new__(Lock)
    lock._block.__init__()
    return lock


def _timeout_clock() -> float:
    me = turns.current()
    return me.waited_seconds if me and _is_called_by_script() else time.monotonic()


def _event_wait(wait: Callable[..., bool]) -> Callable[..., bool]:
    def wait_for_event(self: threading.Event, timeout: float | None = None) -> bool:
        """`Event().wait(seconds)`, which nobody can set, is the way to sleep in wall time."""
        reference = weakref.ref(self)
        del self
        if (event := reference()) is not None:
            return wait(event, timeout)
        with turns.outside():
            return wait(threading.Event(), timeout)

    return wait_for_event


def _patch_thread(thread_class: Any) -> None:
    real_start = thread_class.start
    real_join = thread_class.join
    real_is_alive = thread_class.is_alive

    def start(self: threading.Thread) -> None:
        is_script = turns.current() and (turns.is_adopting() or _is_called_by_script())
        if is_script and self.ident is None:
            turns.start(self, lambda: real_start(self))
        else:
            with turns.outside():
                real_start(self)

    def join(self: threading.Thread, timeout: float | None = None) -> None:
        other = turns.living(self)
        me = turns.current()
        if other is None or me is None or other is me:
            real_join(self, timeout)
            return
        with host_cpu.waiting():
            turns.wait_until(lambda: other.has_ended, timeout and max(timeout, 0))
        if other.has_ended and self is not threading.main_thread():
            real_join(self)

    def is_alive(self: threading.Thread) -> bool:
        other = turns.living(self)
        return real_is_alive(self) if other is None else not other.has_ended

    thread_class.start = start
    thread_class.join = join
    thread_class.is_alive = is_alive
