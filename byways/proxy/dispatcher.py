"""Sends all queued nodes to the controller as one graph, and matches up the answers."""

import itertools
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Protocol

from numpy.typing import NDArray

from byways._report.recorder import Recorder
from byways.cluster.errors import FleetError
from byways.programs import graph
from byways.programs.graph import Failure
from byways.programs.runtime.instructions import Compiled, HostReply, Parcel, Source
from byways.programs.runtime.shard_store import HOST_LOST
from byways.proxy.errors import RequestError, as_request_error

_TICK_WALL_SECONDS = 0.01  # how often a shared timeline hears of wall time while a tenant waits
_IDLE_TICK_WALL_SECONDS = 1
_GATHER_WALL_SECONDS = 0.02


class Backend(Protocol):
    """The actors. Hosts are numbered by process, as in `HostMap`."""

    def listen(
        self,
        on_reply: Callable[[HostReply], None],
        on_lost: Callable[[dict[int, str]], None],
        on_failure: Callable[[FleetError], None],
    ) -> None: ...

    def replace(self, lost: Mapping[int, str]) -> None: ...

    def submit(self, nodes: graph.Graph) -> graph.Receipt: ...

    def upload(self, host: int, parcels: Mapping[int, Parcel]) -> None: ...

    def compile(self, hosts: Sequence[int], program: int, source: Source) -> list[Compiled]: ...


@dataclass(frozen=True)
class Outcome:
    clock_ns: int
    shards: Mapping[graph.ShardRef, NDArray[Any]]
    detail: Any


@dataclass
class _Ticket:
    """Settles when the timeline has answered and so has every host that holds a part."""

    future: Future[Outcome] = field(default_factory=Future)
    awaits_hosts: bool = False
    answer: graph.Answer | None = None
    replies: list[HostReply] = field(default_factory=list)


class Dispatcher:
    def __init__(
        self,
        backend: Backend,
        max_batch_nodes: int | None,
        recorder: Recorder,
        shared: bool,
    ) -> None:
        """A `shared` timeline is told how wall time passes."""
        self._told_wall_ns = time.monotonic_ns() if shared else None
        self._backend, self._max_batch_nodes = backend, max_batch_nodes
        self._recorder = recorder
        self._sending = threading.Lock()  # held to send a batch, or to replace hosts
        self._ids = itertools.count(1)
        self._changed = threading.Condition()
        self._nodes: deque[tuple[int, graph.Node, Mapping[int, Parcel]]] = deque()
        self._is_awaited = False  # whether a client waits for one of `_nodes`
        self._tickets: dict[int, _Ticket] = {}
        self.failure: Future[FleetError] = Future()  # set if the real fleet breaks
        self.restart_cause: str | None = None  # set while the script must be started again
        backend.listen(lambda reply: self._settle(reply.ticket, reply), self._replace, self.fail)
        threading.Thread(target=self._send_batches, daemon=True).start()

    def new_id(self) -> int:
        """For a value, a program or a ticket."""
        return next(self._ids)

    def add(
        self,
        node: graph.Node,
        parcels_by_host: Mapping[int, Parcel] | None = None,
        tenant: int = graph.OWNER,
    ) -> None:
        with self._changed:
            self._nodes.append((tenant, node, parcels_by_host or {}))
            self._is_awaited |= isinstance(node, graph.Ticketed)
            if self._is_awaited or len(self._nodes) == 1:
                self._changed.notify()

    def ask(self, node: graph.Ticketed, tenant: int = graph.OWNER) -> Future[Outcome]:
        ticket = _Ticket()
        with self._changed:
            if self.failure.done():
                ticket.future.set_exception(self.failure.result())
            else:
                self._tickets[node.ticket] = ticket
                self.add(node, tenant=tenant)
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
            while not self.failure.done():
                with self._changed:
                    tick = _TICK_WALL_SECONDS if self._tickets else _IDLE_TICK_WALL_SECONDS
                    self._changed.wait_for(lambda: self._nodes, self._told_wall_ns and tick)
                with self._sending:
                    self._send_batch()
                with self._changed:  # a batch costs as much as many nodes, so let some gather
                    self._changed.wait_for(lambda: self._is_awaited, _GATHER_WALL_SECONDS)
        except FleetError as error:
            self.fail(error)
        except Exception as error:
            self.fail(FleetError(as_request_error(error).message))

    def _replace(self, lost: dict[int, str]) -> None:
        """Any host's reply to what was sent before may now never come."""
        with self._sending:
            for reason in lost.values():
                self._recorder.faults.note_real_failure(reason)
            self._backend.replace(lost)
            with self._changed:
                sent = [n for n, ticket in self._tickets.items() if ticket.awaits_hosts]
                tickets = [self._tickets.pop(number) for number in sent]
        for ticket in tickets:
            ticket.future.set_exception(_error(HOST_LOST))

    def _send_batch(self) -> None:
        with self._changed:
            count = min(len(self._nodes), self._max_batch_nodes or len(self._nodes))
            batch = [self._nodes.popleft() for _ in range(count)]
            self._is_awaited &= bool(self._nodes)
            for _, node, _ in batch:
                if isinstance(node, graph.Wait | graph.Read) and node.ticket in self._tickets:
                    self._tickets[node.ticket].awaits_hosts = True
        if self._told_wall_ns is not None:
            told_wall_ns, self._told_wall_ns = self._told_wall_ns, time.monotonic_ns()
            batch.insert(0, (graph.OWNER, graph.Idle(self._told_wall_ns - told_wall_ns), {}))
        uploads: dict[int, dict[int, Parcel]] = defaultdict(dict)
        for _, node, parcels in batch:
            if isinstance(node, graph.Upload):
                for host, parcel in parcels.items():
                    uploads[host][node.result] = parcel
        for host, by_value in uploads.items():
            self._backend.upload(host, by_value)
        receipt = self._backend.submit([(tenant, node) for tenant, node, _ in batch])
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
            outcome = Outcome(answer.clock_ns, _shards(ticket.replies), answer.detail)
        except RequestError as error:
            ticket.future.set_exception(error)
        else:
            ticket.future.set_result(outcome)


@dataclass(frozen=True)
class Lane:
    """One tenant's way into the dispatcher."""

    dispatcher: Dispatcher
    tenant: int

    def new_id(self) -> int:
        return self.dispatcher.new_id()

    def add(self, node: graph.Node, parcels_by_host: Mapping[int, Parcel] | None = None) -> None:
        self.dispatcher.add(node, parcels_by_host, self.tenant)

    def ask(self, node: graph.Ticketed) -> Future[Outcome]:
        return self.dispatcher.ask(node, self.tenant)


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
