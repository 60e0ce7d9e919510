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

import wrapt

from byways._client import connection, host_cpu
from byways._client.threads import turns

_V0 = "orbax.checkpoint"
_V1 = "orbax.checkpoint.experimental.v1"
_span_kind: ContextVar[str | None] = ContextVar("span_kind", default=None)
_writers: list[threading.Thread] = []  # of the saves that may not have been committed


def install() -> None:
    wrapt.register_post_import_hook(_patch_v0, _V0)
    wrapt.register_post_import_hook(_patch_v1, _V1)


def _patch_v0(orbax: ModuleType) -> None:
    orbax.Checkpointer.restore = _in_storage_span(orbax.Checkpointer.restore, "restore")
    orbax.Checkpointer.save = _in_storage_span(orbax.Checkpointer.save, "checkpoint")
    saver = orbax.AsyncCheckpointer
    saver.save = _in_storage_span(saver.save, "checkpoint", is_asynchronous=True)
    wrap = wrapt.wrap_function_wrapper
    wrap(
        f"{_V0}._src.checkpointers.async_checkpointer", "_AsyncManager.start_async_commit", _commit
    )
    wrap(f"{_V0}.checkpoint_manager", "_FinalizeThread.start", _start_finalizing)
    for waiter in (saver, orbax.CheckpointManager):
        for name in {"wait_until_finished", "_wait_until_finished"} & vars(waiter).keys():
            wrap(waiter, name, _wait_for_save)


def _patch_v1(orbax: ModuleType) -> None:
    """`training.Checkpointer` saves through v0, and only at the steps that its policy chooses."""
    _mark_functions(orbax, prefix="save", span="checkpoint")
    _mark_functions(orbax.partial, prefix="save", span="checkpoint")
    _mark_functions(orbax, prefix="load", span="restore")
    _mark_functions(orbax.training.Checkpointer, prefix="load", span="restore")
    _create_folders_first(orbax.options.AsyncOptions)
    wrap = wrapt.wrap_function_wrapper
    wrap(f"{_V1}._src.saving.execution", "_SaveResponse.create", _commit_v1)
    runners = f"{_V1}._src.synchronization.thread_utils"
    wrap(runners, "BackgroundThreadRunner.result", _wait_for_response)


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


def _mark_functions(owner: object, *, prefix: str, span: str) -> None:
    """By prefix, since the names differ between Orbax's releases."""
    for name, function in inspect.getmembers(owner, inspect.isfunction):
        if name.startswith(prefix):
            setattr(
                owner,
                name,
                _in_storage_span(
                    function,
                    span,
                    is_asynchronous=name.startswith("save") and name.endswith("_async"),
                ),
            )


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
    try:
        yield
    finally:
        _span_kind.reset(outside)
