"""Puts the background half of Orbax's asynchronous saves on the simulated clock.

Such a save really writes all its bytes before it returns, so that Orbax's own threads never race
the script. Only its commit is held back, until the simulated write has ended.
"""

import asyncio
import contextlib
import inspect
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent import futures
from typing import Any

from byways._client import connection, host_cpu, orbax_spans
from byways._client.threads import turns

_writers: list[threading.Thread] = []  # of the saves that may not have been committed


class _Write:
    """The background half of a save, from the moment that its bytes have left the devices."""

    def __init__(self) -> None:
        link = connection.current()
        assert link is not None
        self._link = link
        self._span = contextlib.ExitStack()
        self._span.enter_context(link.span("checkpoint write", None))
        self._end_ns: int = link.call(kind="start_write", key=id(self))

    @contextlib.contextmanager
    def committing(self) -> Iterator[None]:
        """Waits for the write to end. Raises if a fault has struck it."""
        with self._span, host_cpu.waiting():
            turns.sleep(max(self._end_ns - self._link.sleep(0), 0), "checkpoint write")
            self._link.call(kind="end_write", key=id(self))
            yield


def hold_commit(start: Callable[..., None], manager: Any, args: Any, kwargs: Any) -> None:
    if not orbax_spans.is_in_asynchronous_save():
        start(*args, **kwargs)
        return
    given = inspect.signature(start).bind(*args, **kwargs).arguments
    try:
        for future in given["commit_futures"]:
            future.result()
    except Exception:  # Orbax's thread will meet it again, and keep it for the script
        start(**given)
        manager._thread.join()
        return
    write = _Write()

    def commit() -> None:
        with write.committing():
            given["on_commit_callback"]()

    with turns.adopting():
        start(**{**given, "commit_futures": [], "on_commit_callback": commit})
    _note_writer(manager._thread)


def start_finalizing(start: Callable[[], None], thread: Any, args: Any, kwargs: Any) -> None:
    """`CheckpointManager` deletes old checkpoints on this thread, after the commit."""
    with turns.adopting():
        start()
    _note_writer(thread)


def hold_commit_v1(create: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    """Here the commit is a coroutine on a thread of Orbax's, which `may_commit` holds back."""
    if not orbax_spans.is_in_asynchronous_save():
        return create(*args, **kwargs)
    given = inspect.signature(create).bind(*args, **kwargs).arguments
    is_written: futures.Future[None] = futures.Future()
    may_commit: futures.Future[None] = futures.Future()

    async def held_back(writing: Awaitable[None]) -> None:
        await writing
        is_written.set_result(None)
        await asyncio.wrap_future(may_commit)

    response = create(**{**given, "background_awaitable": held_back(given["background_awaitable"])})
    has_ended = response._thread_runner._future
    futures.wait([is_written, has_ended], return_when=futures.FIRST_COMPLETED)
    if has_ended.done():
        return response
    write = _Write()

    def commit() -> None:
        try:
            with write.committing():
                may_commit.set_result(None)
                futures.wait([has_ended])
        except RuntimeError as error:
            if not may_commit.done():
                may_commit.set_exception(error)
            futures.wait([has_ended])

    writer = threading.Thread(target=commit, name="async_save")
    with turns.adopting():
        writer.start()
    _note_writer(writer)
    return response


def _note_writer(thread: threading.Thread) -> None:
    _writers[:] = filter(turns.living, [*_writers, thread])


def wait_for_save(wait: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    with _waiting_for_writers():
        return wait(*args, **kwargs)


def wait_for_response(result: Callable[..., Any], runner: Any, args: Any, kwargs: Any) -> Any:
    """Writes end in order, so a response is ready once enough of the first ones have."""
    with _waiting_for_writers():
        for writer in filter(turns.living, list(_writers)):
            if turns.current() is not None and not runner._future.done():
                threading.Thread.join(writer)
        return result(*args, **kwargs)


@contextlib.contextmanager
def _waiting_for_writers() -> Iterator[None]:
    """Marks the time for which the script's own threads are held up by a background write."""
    link = connection.current()
    is_script = turns.current() is not None and threading.current_thread() not in _writers
    if link and is_script and not orbax_spans.is_in_span() and any(map(turns.living, _writers)):
        with link.span("checkpoint wait", None), orbax_spans.marked("begin"):
            yield
    else:
        yield
