"""Host callbacks: a running program asks, the script's process computes, and the program goes on.

The controller relays their bytes unread. Its own part is to decide whether a callback may fire, and
what it costs.
"""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from byways.programs.callback_messages import Call, CallbackSite, CallbackTable, Reply
from byways.programs.controller.errors import RequestError
from byways.programs.controller.hosts import Task
from byways.programs.graph import Failure
from byways.programs.runtime.instructions import CallbackRequest

_GONE = Failure("CANCELLED", "the script's process stopped taking callbacks")


class CallbackChannel:
    """One script's stream of calls and their replies."""

    def __init__(self) -> None:
        self.calls: asyncio.Queue[Call] = asyncio.Queue()
        self._numbers = itertools.count()
        self._replies: dict[int, asyncio.Future[bytes | Failure]] = {}
        self._is_closed = False

    async def call(self, table: int, index: int, arguments: bytes) -> bytes | Failure:
        if self._is_closed:
            return _GONE
        number = next(self._numbers)
        reply = self._replies[number] = asyncio.Future()
        self.calls.put_nowait(Call(number=number, table=table, index=index, arguments=arguments))
        return await reply

    def release(self, table: int) -> None:
        """Lets the script forget a program's functions."""
        self.calls.put_nowait(Call(number=-1, table=table, index=None, arguments=b""))

    def answer(self, reply: Reply) -> None:
        if waiting := self._replies.pop(reply.number, None):
            failure = Failure("FAILED_PRECONDITION", f"a host callback failed:\n{reply.error}")
            waiting.set_result(reply.results if reply.error is None else failure)

    def close(self) -> None:
        self._is_closed = True
        for waiting in self._replies.values():
            waiting.set_result(_GONE)
        self._replies.clear()


@dataclass(frozen=True)
class Callbacks:
    """A program's callbacks, and the way to the script that has their functions."""

    table: CallbackTable
    channel: CallbackChannel


class CallbackRun:
    """Relays the callbacks of one run of a program.

    An effect must not be seen before the timeline has reached it. So the first callback moves the
    client's clock to the program's end, and none fires if a fault came first. A program whose
    callbacks are all in branches that it does not take costs nothing more.
    """

    def __init__(self, callbacks: Callbacks, reach_end: Callable[[], Awaitable[object]]) -> None:
        self._callbacks = callbacks
        self._reach_end = reach_end
        self._reached: Task | None = None
        self.round_trips = 0.0
        self.size_bytes = 0.0

    async def relay(self, request: CallbackRequest) -> bytes | Failure:
        table = self._callbacks.table
        site = table.sites[request.index]
        if site.is_charged:
            self._reached = self._reached or asyncio.ensure_future(self._failure_on_the_way())
            if isinstance(failure := await self._reached, Failure):
                return failure
        results = await self._callbacks.channel.call(table.number, request.index, request.arguments)
        self._charge(site, [request.arguments, results])
        return results

    async def _failure_on_the_way(self) -> Failure | None:
        try:
            await self._reach_end()
        except RequestError as error:
            return Failure(error.status, error.message.removeprefix("Byways: "))
        return None

    def _charge(self, site: CallbackSite, messages: Sequence[bytes | Failure]) -> None:
        """Devices make their calls side by side, but all the bytes cross the client's one link."""
        if site.is_charged:
            self.round_trips += 1 / site.devices
            self.size_bytes += sum(len(data) for data in messages if isinstance(data, bytes))
