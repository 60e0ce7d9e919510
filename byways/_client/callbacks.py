"""Runs a program's host callbacks in the script's process, as they would run on a TPU's host."""

import contextlib
import itertools
import pickle
import queue
import secrets
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from byways.programs import callback_messages
from byways.programs.callback_messages import Call, CallbackSite, CallbackTable, Reply

_MOST_THREADS = 2048  # the Pallas interpreter blocks one for each device
_PATIENCE_WALL_SECONDS = 10
_CHANNEL_OPTIONS = (("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0))

_this_thread = threading.local()


def is_in_callback() -> bool:
    """Whether this thread runs host callbacks, which are the script's code but take no turns."""
    return hasattr(_this_thread, "runs_callbacks")


def _note_callback_thread() -> None:
    _this_thread.runs_callbacks = True


class CallbackServer:
    """Keeps the programs' functions, and calls them when the controller asks."""

    def __init__(self, target: str) -> None:
        self._address = target.removeprefix("grpc://")
        self._secret = secrets.token_hex(16)
        self._tables: dict[int, Sequence[Callable[..., Any]]] = {}
        self._table_numbers = itertools.count()
        self._replies: queue.SimpleQueue[Reply] = queue.SimpleQueue()
        self._threads = ThreadPoolExecutor(
            _MOST_THREADS, thread_name_prefix="callback", initializer=_note_callback_thread
        )
        self._started_wall_seconds: dict[int, float] = {}  # of the calls that are running
        threading.Thread(target=self._take_calls, daemon=True).start()

    def register(self, functions: Sequence[Any], sites: Sequence[CallbackSite]) -> CallbackTable:
        number = next(self._table_numbers)
        self._tables[number] = functions
        return CallbackTable(channel=self._secret, number=number, sites=tuple(sites))

    def hold_caller(self, wait_for_run: Callable[[], object]) -> bool:
        """Keeps the thread that dispatched a program from moving the clock under its callbacks.

        A callback may be waiting for that very thread, so this gives up on one that takes long, and
        then returns False.
        """
        ended = threading.Event()

        def wait() -> None:
            with contextlib.suppress(RuntimeError):  # it surfaces where the script waits
                wait_for_run()
            ended.set()

        threading.Thread(target=wait, daemon=True).start()
        while not ended.wait(1):
            oldest = min(self._started_wall_seconds.copy().values(), default=time.monotonic())
            if time.monotonic() - oldest > _PATIENCE_WALL_SECONDS:
                return False
        return True

    def _take_calls(self) -> None:
        import grpc

        with grpc.insecure_channel(self._address, _CHANNEL_OPTIONS) as channel:
            open_stream: Any = channel.stream_stream(
                callback_messages.METHOD, pickle.dumps, pickle.loads
            )
            header = [(callback_messages.CHANNEL_HEADER, self._secret)]
            with contextlib.suppress(grpc.RpcError):  # the fleet has ended
                for call in open_stream(self._all_replies(), metadata=header):
                    self._start(call)

    def _all_replies(self) -> Iterator[Reply]:
        while True:
            yield self._replies.get()

    def _start(self, call: Call) -> None:
        if call.index is None:
            self._tables.pop(call.table, None)
            return
        function = self._tables[call.table][call.index]
        try:
            self._threads.submit(self._run, call, function)
        except RuntimeError:  # Python is exiting, and JAX's own handler waits for effects
            self._run(call, function)

    def _run(self, call: Call, function: Callable[..., Any]) -> None:
        import jax
        import numpy as np

        self._started_wall_seconds[call.number] = time.monotonic()
        try:
            with jax.default_device(jax.devices("cpu")[0]):
                results = function(*pickle.loads(call.arguments))
            arrays = [result if result is None else np.asarray(result) for result in results]
            reply = Reply(call.number, results=pickle.dumps(arrays))
        except BaseException:
            reply = Reply(call.number, error=traceback.format_exc())
        del self._started_wall_seconds[call.number]
        self._replies.put(reply)
