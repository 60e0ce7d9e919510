"""Sends all queued nodes to the controller as one graph, and matches up the answers."""

import itertools
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Protocol

from numpy.typing import NDArray

from byways.cluster.errors import FleetError
from byways.programs import graph
from byways.programs.graph import Failure
from byways.programs.instructions import HostReply, Parcel
from byways.programs.shard_store import HOST_LOST
from byways.proxy.errors import RequestError, as_request_error
from byways.report.recorder import Recorder


class Backend(Protocol):
    """The actors. Hosts are numbered by process, as in `HostMap`."""

    def listen(
        self,
        on_reply: Callable[[HostReply], None],
        on_lost: Callable[[dict[int, str]], None],
        on_failure: Callable[[FleetError], None],
    ) -> None: ...

    def replace(self, lost: Mapping[int, str]) -> None: ...

    def submit(self, nodes: Sequence[graph.Node]) -> graph.Receipt: ...

    def upload(self, host: int, parcels: Mapping[int, Parcel]) -> None: ...

    def compile(
        self, hosts: Sequence[int], program: int, code: bytes, options: bytes, devices: int
    ) -> tuple[list[bytes], list[bytes]]: ...


@dataclass(frozen=True)
class Outcome:
    clock_ns: int
    shards: Mapping[graph.ShardRef, NDArray[Any]]


@dataclass
class _Ticket:
    """Settles when the timeline has answered and so has every host that holds a part."""

    future: Future[Outcome] = field(default_factory=Future)
    answer: graph.Answer | None = None
    replies: list[HostReply] = field(default_factory=list)


class Dispatcher:
    def __init__(
        self,
        backend: Backend,
        max_batch_nodes: int | None,
        recorder: Recorder,
    ) -> None:
        self._backend, self._max_batch_nodes = backend, max_batch_nodes
        self._recorder = recorder
        self._sending = threading.Lock()  # held to send a batch, or to replace hosts
        self._ids = itertools.count(1)
        self._changed = threading.Condition()
        self._nodes: deque[tuple[graph.Node, Mapping[int, Parcel]]] = deque()
        self._tickets: dict[int, _Ticket] = {}
        self.failure: Future[FleetError] = Future()  # set if the real fleet breaks
        self.restart_cause: str | None = None  # set while the script must be started again
        backend.listen(lambda reply: self._settle(reply.ticket, reply), self._replace, self.fail)
        threading.Thread(target=self._send_batches, daemon=True).start()

    def new_id(self) -> int:
        """For a value, a program or a ticket."""
        return next(self._ids)

    def add(self, node: graph.Node, parcels_by_host: Mapping[int, Parcel] | None = None) -> None:
        with self._changed:
            self._nodes.append((node, parcels_by_host or {}))
            self._changed.notify()

    def ask(self, node: graph.Ticketed) -> Future[Outcome]:
        ticket = _Ticket()
        with self._changed:
            if self.failure.done():
                ticket.future.set_exception(self.failure.result())
            else:
                self._tickets[node.ticket] = ticket
                self.add(node)
        return ticket.future

    def fail(self, error: FleetError) -> None:
        """Ends every wait, now and from now on."""
        with self._changed:
            if self.failure.done():
                return
            self.failure.set_result(error)
            tickets, self._tickets = self._tickets, {}
        for ticket in tickets.values():
            ticket.future.set_exception(error)

    def _send_batches(self) -> None:
        try:
            while True:
                with self._changed:
                    self._changed.wait_for(lambda: self._nodes)
                with self._sending:
                    self._send_batch()
        except FleetError as error:
            self.fail(error)
        except Exception as error:
            self.fail(FleetError(as_request_error(error).message))

    def _replace(self, lost: dict[int, str]) -> None:
        """Any host's reply to what was sent before may now never come."""
        with self._sending:
            for reason in lost.values():
                self._recorder.note_real_failure(reason)
            self._backend.replace(lost)
            with self._changed:
                sent = [n for n, ticket in self._tickets.items() if ticket.answer is not None]
                tickets = [self._tickets.pop(number) for number in sent]
        for ticket in tickets:
            ticket.future.set_exception(_error(HOST_LOST))

    def _send_batch(self) -> None:
        with self._changed:
            count = min(len(self._nodes), self._max_batch_nodes or len(self._nodes))
            batch = [self._nodes.popleft() for _ in range(count)]
        uploads: dict[int, dict[int, Parcel]] = defaultdict(dict)
        for node, parcels in batch:
            if isinstance(node, graph.Upload):
                for host, parcel in parcels.items():
                    uploads[host][node.result] = parcel
        for host, by_value in uploads.items():
            self._backend.upload(host, by_value)
        receipt = self._backend.submit([node for node, _ in batch])
        self._recorder.add(receipt)
        for answer in receipt.answers:
            self._settle(answer.ticket, answer)

    def _settle(self, number: int, part: graph.Answer | HostReply) -> None:
        with self._changed:
            if (ticket := self._tickets.get(number)) is None:
                return
            if isinstance(part, HostReply):
                ticket.replies.append(part)
            else:
                ticket.answer = part
            answer = ticket.answer
            if answer is None or (len(ticket.replies) < answer.host_replies and not answer.failure):
                return
            del self._tickets[number]
        if answer.failure and answer.failure.status == graph.RESTART:
            self.restart_cause = answer.failure.message  # the script hears nothing, and is ended
            return
        try:
            if answer.failure:
                raise _error(answer.failure)
            outcome = Outcome(answer.clock_ns, _shards(ticket.replies))
        except RequestError as error:
            ticket.future.set_exception(error)
        else:
            ticket.future.set_result(outcome)


def _error(failure: Failure) -> RequestError:
    return RequestError(failure.status, f"Byways: {failure.message}")


def _shards(replies: list[HostReply]) -> dict[graph.ShardRef, NDArray[Any]]:
    shards = {}
    for reply in replies:
        if isinstance(reply.parcel, Failure):
            raise _error(reply.parcel)
        for ref, shard in reply.parcel.unpack().items():
            if isinstance(shard, Failure):
                raise _error(shard)
            shards[ref] = shard
    return shards
