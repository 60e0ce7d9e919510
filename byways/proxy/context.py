"""What the handlers of requests share."""

import itertools
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TypeVar

from byways.cluster.config import Config
from byways.programs import graph
from byways.programs.ledger import Ledger
from byways.proxy.arrays import Array, ArrayTable
from byways.proxy.buffers import HostBuffers
from byways.proxy.dispatcher import Backend, Dispatcher, Outcome
from byways.report.recorder import Recorder

_T = TypeVar("_T")

# A handler fills in its response. If it returns a future, the response is sent when that is done.
Pending = Future[object] | Future[Outcome] | Future[None] | None


@dataclass(frozen=True)
class Service:
    """One fleet, for all its clients."""

    config: Config
    shapes_only: bool
    backend: Backend
    dispatcher: Dispatcher
    recorder: Recorder

    @property
    def ledger(self) -> Ledger:
        return self.recorder.ledger


class Client:
    """One client's state. Only the thread that reads its requests changes it."""

    def __init__(self, service: Service) -> None:
        self.service = service
        self.dispatcher = service.dispatcher
        self.arrays = ArrayTable(self._free)
        self.buffers = HostBuffers()
        self._handles = itertools.count(2**62)  # the client counts up from 1 in the same space

    def new_handle(self) -> int:
        return next(self._handles)

    def result_handles(self, given: Iterable[int], count: int) -> list[int]:
        """The client names nearly all results, and leaves the rest to the server."""
        return list(filter(None, given)) or [self.new_handle() for _ in range(count)]

    def wait(self, arrays: Iterable[Array], timed: bool = True) -> Future[Outcome]:
        operands = tuple(array.operand for array in arrays)
        return self.dispatcher.ask(graph.Wait(self.dispatcher.new_id(), operands, timed))

    def donate(self, handles: list[int]) -> None:
        """Releases their HBM even if the client has yet to forget some views of their shards."""
        arrays = [self.arrays[handle] for handle in handles]
        self.service.ledger.release(a.operand for a in arrays if isinstance(a.operand, int))
        self.arrays.delete(handles)

    def _free(self, node: graph.Free) -> None:
        self.service.ledger.release(node.values)
        self.dispatcher.add(node)


def then(future: Future[_T], finish: Callable[[_T], None]) -> Future[None]:
    finished: Future[None] = Future()

    def run(_: Future[_T]) -> None:
        try:
            finish(future.result())
        except Exception as error:
            finished.set_exception(error)
        else:
            finished.set_result(None)

    future.add_done_callback(run)
    return finished
