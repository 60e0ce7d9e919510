"""Says where in Orbax's two APIs saves and restores begin, commit and are waited for."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from types import ModuleType
from typing import Any
from weakref import WeakValueDictionary

import wrapt

from byways._client.orbax_spans import in_storage_span
from byways._client.orbax_writes import (
    hold_commit,
    hold_commit_v1,
    start_finalizing,
    wait_for_response,
    wait_for_save,
)

_V0 = "orbax.checkpoint"
_V1 = "orbax.checkpoint.experimental.v1"


def install() -> None:
    wrapt.register_post_import_hook(_patch_v0, _V0)
    wrapt.register_post_import_hook(_patch_v1, _V1)


def _patch_v0(orbax: ModuleType) -> None:
    orbax.Checkpointer.restore = in_storage_span(orbax.Checkpointer.restore, "restore")
    orbax.Checkpointer.save = in_storage_span(orbax.Checkpointer.save, "checkpoint")
    saving = f"{_V0}._src.checkpointers.async_checkpointer"
    holds_commits = _wrap(saving, "_AsyncManager.start_async_commit", hold_commit) and _wrap(
        f"{_V0}.checkpoint_manager", "_FinalizeThread.start", start_finalizing
    )
    saver = orbax.AsyncCheckpointer
    saver.save = in_storage_span(saver.save, "checkpoint", is_asynchronous=holds_commits)
    for waiter in (saver, orbax.CheckpointManager):
        for name in ("wait_until_finished", "_wait_until_finished"):
            _wrap(waiter, name, wait_for_save)
    for name in ("async_deserialize", "_read_array_index_and_device_put"):
        _wrap(f"{_V0}._src.serialization.serialization", name, _one_at_a_time())


def _patch_v1(orbax: ModuleType) -> None:
    """`training.Checkpointer` saves through v0, and only at the steps that its policy chooses."""
    runners = f"{_V1}._src.synchronization.thread_utils"
    holds_commits = _wrap(runners, "BackgroundThreadRunner.result", wait_for_response) and _wrap(
        f"{_V1}._src.saving.execution", "_SaveResponse.create", hold_commit_v1
    )
    for owner in (orbax, orbax.partial):
        for name, save in _functions(owner, prefix="save"):
            is_asynchronous = holds_commits and name.endswith("_async")
            setattr(
                owner, name, in_storage_span(save, "checkpoint", is_asynchronous=is_asynchronous)
            )
    for owner in (orbax, orbax.training.Checkpointer):
        for name, load in _functions(owner, prefix="load"):
            setattr(owner, name, in_storage_span(load, "restore"))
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
