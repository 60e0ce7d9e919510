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
from byways.programs.instructions import Failure, HostReply, Parcel
from byways.proxy.errors import RequestError, as_request_error


class Backend(Protocol):
    """The actors. Hosts are numbered by process, as in `HostMap`."""

    def listen(
        self, on_reply: Callable[[HostReply], None], on_failure: Callable[[FleetError], None]
    ) -> None: ...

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
        on_receipt: Callable[[graph.Receipt], None],
    ) -> None:
        self._backend, self._max_batch_nodes = backend, max_batch_nodes
        self._on_receipt = on_receipt
        self._ids = itertools.count(1)
        self._changed = threading.Condition()
        self._nodes: deque[graph.Node] = deque()
        self._parcels: dict[int, dict[int, Parcel]] = defaultdict(dict)
        self._tickets: dict[int, _Ticket] = {}
        self.failure: Future[FleetError] = Future()  # set if the real fleet breaks
        backend.listen(lambda reply: self._settle(reply.ticket, reply), self.fail)
        threading.Thread(target=self._send_batches, daemon=True).start()

    def new_id(self) -> int:
        """For a value, a program or a ticket."""
        return next(self._ids)

    def add(self, node: graph.Node) -> None:
        with self._changed:
            self._nodes.append(node)
            self._changed.notify()

    def upload(self, node: graph.Upload, parcels_by_host: Mapping[int, Parcel]) -> None:
        with self._changed:
            for host, parcel in parcels_by_host.items():
                self._parcels[host][node.result] = parcel
            self.add(node)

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
                self._send_batch()
        except FleetError as error:
            self.fail(error)
        except Exception as error:
            self.fail(FleetError(as_request_error(error).message))

    def _send_batch(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._nodes)
            count = min(len(self._nodes), self._max_batch_nodes or len(self._nodes))
            nodes = [self._nodes.popleft() for _ in range(count)]
            parcels, self._parcels = self._parcels, defaultdict(dict)
        for host, by_value in parcels.items():
            self._backend.upload(host, by_value)
        receipt = self._backend.submit(nodes)
        self._on_receipt(receipt)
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
            if ticket.answer is None or len(ticket.replies) < ticket.answer.host_replies:
                return
            del self._tickets[number]
        try:
            outcome = Outcome(ticket.answer.clock_ns, _shards(ticket.replies))
        except RequestError as error:
            ticket.future.set_exception(error)
        else:
            ticket.future.set_result(outcome)


def _shards(replies: list[HostReply]) -> dict[graph.ShardRef, NDArray[Any]]:
    shards = {}
    for reply in replies:
        if isinstance(reply.parcel, Failure):
            raise RequestError(reply.parcel.status, f"Byways: {reply.parcel.message}")
        for ref, shard in reply.parcel.unpack().items():
            if isinstance(shard, Failure):
                raise RequestError(shard.status, f"Byways: {shard.message}")
            shards[ref] = shard
    return shards
