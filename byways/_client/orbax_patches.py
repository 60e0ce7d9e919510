"""Marks Orbax's saves and restores, so that they go at the storage's rate and faults find them.

An asynchronous save really writes all its bytes before it returns, so that Orbax's own threads
never race the script. Only its commit is held back, until the simulated write has ended.
"""

import asyncio
import contextlib
import inspect
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent import futures
from contextvars import ContextVar
from functools import wraps
from types import ModuleType
from typing import Any
from weakref import WeakValueDictionary

import wrapt

from byways._client import connection, host_cpu
from byways._client.threads import turns

_V0 = "orbax.checkpoint"
_V1 = "orbax.checkpoint.experimental.v1"
_span_kind: ContextVar[str | None] = ContextVar("span_kind", default=None)
_open_kinds: list[str] = []  # of the spans of all threads
_writers: list[threading.Thread] = []  # of the saves that may not have been committed


def install() -> None:
    wrapt.register_post_import_hook(_patch_v0, _V0)
    wrapt.register_post_import_hook(_patch_v1, _V1)


def is_script_waiting() -> bool:
    """Whether the script is in a save or a restore, and so waits for Orbax's own threads."""
    return bool(_open_kinds)


def _patch_v0(orbax: ModuleType) -> None:
    orbax.Checkpointer.restore = _in_storage_span(orbax.Checkpointer.restore, "restore")
    orbax.Checkpointer.save = _in_storage_span(orbax.Checkpointer.save, "checkpoint")
    saving = f"{_V0}._src.checkpointers.async_checkpointer"
    holds_commits = _wrap(saving, "_AsyncManager.start_async_commit", _commit) and _wrap(
        f"{_V0}.checkpoint_manager", "_FinalizeThread.start", _start_finalizing
    )
    saver = orbax.AsyncCheckpointer
    saver.save = _in_storage_span(saver.save, "checkpoint", is_asynchronous=holds_commits)
    for waiter in (saver, orbax.CheckpointManager):
        for name in ("wait_until_finished", "_wait_until_finished"):
            _wrap(waiter, name, _wait_for_save)
    for name in ("async_deserialize", "_read_array_index_and_device_put"):
        _wrap(f"{_V0}._src.serialization.serialization", name, _one_at_a_time())


def _patch_v1(orbax: ModuleType) -> None:
    """`training.Checkpointer` saves through v0, and only at the steps that its policy chooses."""
    runners = f"{_V1}._src.synchronization.thread_utils"
    holds_commits = _wrap(runners, "BackgroundThreadRunner.result", _wait_for_response) and _wrap(
        f"{_V1}._src.saving.execution", "_SaveResponse.create", _commit_v1
    )
    for owner in (orbax, orbax.partial):
        for name, save in _functions(owner, prefix="save"):
            is_asynchronous = holds_commits and name.endswith("_async")
            setattr(
                owner, name, _in_storage_span(save, "checkpoint", is_asynchronous=is_asynchronous)
            )
    for owner in (orbax, orbax.training.Checkpointer):
        for name, load in _functions(owner, prefix="load"):
            setattr(owner, name, _in_storage_span(load, "restore"))
    _create_folders_first(orbax.options.AsyncOptions)


def _wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> bool:
    """False if this release of Orbax has no such function. The script must run all the same."""
    try:
        wrapt.wrap_function_wrapper(owner, name, wrapper)
    except (ImportError, AttributeError):
        return False
    return True


def _one_at_a_time() -> Callable[..., Awaitable[Any]]:
    """Or a restore would upload its shards in the order that the disk gave them."""
    locks: WeakValueDictionary[asyncio.AbstractEventLoop, asyncio.Lock] = WeakValueDictionary()

    async def in_turn(read: Callable[..., Awaitable[Any]], _: Any, args: Any, kwargs: Any) -> Any:
        lock = locks.setdefault(asyncio.get_running_loop(), asyncio.Lock())
        async with lock:
            return await read(*args, **kwargs)

    return in_turn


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


def _commit(start: Callable[..., None], manager: Any, args: Any, kwargs: Any) -> None:
    if _span_kind.get() != "begin staging":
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


def _start_finalizing(start: Callable[[], None], thread: Any, args: Any, kwargs: Any) -> None:
    """`CheckpointManager` deletes old checkpoints on this thread, after the commit."""
    with turns.adopting():
        start()
    _note_writer(thread)


def _commit_v1(create: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    """Here the commit is a coroutine on a thread of Orbax's, which `may_commit` holds back."""
    if _span_kind.get() != "begin staging":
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


def _wait_for_save(wait: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    with _waiting_for_writers():
        return wait(*args, **kwargs)


def _wait_for_response(result: Callable[..., Any], runner: Any, args: Any, kwargs: Any) -> Any:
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
    if link and is_script and _span_kind.get() is None and any(map(turns.living, _writers)):
        with link.span("checkpoint wait", None), _marked("begin"):
            yield
    else:
        yield


def _create_folders_first(async_options: Any) -> None:
    """By default a v1 save makes its folders in a task of its own event loop.

    Orbax's persistence handler blocks that loop until they exist. And if a fault ends a save before
    the task has run, a thread that waits for them keeps the script alive. Each lasts five minutes.
    """
    async_options.create_directories_asynchronously = property(
        fget=lambda self: False, fset=lambda self, value: None
    )


def _functions(owner: object, *, prefix: str) -> list[tuple[str, Callable[..., Any]]]:
    """By prefix, since the names differ between Orbax's releases."""
    members = inspect.getmembers(owner, inspect.isfunction)
    return [(name, function) for name, function in members if name.startswith(prefix)]


def _in_storage_span(
    function: Callable[..., Any], name: str, *, is_asynchronous: bool = False
) -> Callable[..., Any]:
    """These functions call each other, and only the outermost opens a span.

    Only a thread that takes turns can leave a write in the background.
    """

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        link = connection.current()
        if link is None or _span_kind.get() is not None:
            return function(*args, **kwargs)
        kind = "begin staging" if is_asynchronous and turns.current() else "begin storage"
        with host_cpu.waiting(), link.span(name, None, kind), _marked(kind):
            return function(*args, **kwargs)

    return call


@contextlib.contextmanager
def _marked(kind: str) -> Iterator[None]:
    outside = _span_kind.set(kind)
    _open_kinds.append(kind)
    try:
        yield
    finally:
        _open_kinds.remove(kind)
        _span_kind.reset(outside)
