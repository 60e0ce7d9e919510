"""What the handlers of requests share."""

import itertools
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, TypeVar

from byways._report.recorder import Recorder
from byways.cluster.config.schema import Config
from byways.cluster.topology import Devices, Fleet
from byways.programs import graph
from byways.programs.compiler.cache import Cache
from byways.programs.controller.ledger import Ledger
from byways.proxy import wire
from byways.proxy.arrays import ON_CPU, Array, ArrayTable, Spec
from byways.proxy.buffers import HostBuffers
from byways.proxy.dispatcher import Backend, Dispatcher, Lane, Outcome
from byways.proxy.errors import RequestError
from byways.proxy.protocol import Message
from byways.proxy.tenants import Tenants

_T = TypeVar("_T")

# A handler fills in its response. If it returns a future, the response is sent when that is done.
Pending = Future[Any] | None

_slices_of = lru_cache(4096)(Fleet.slices_of)


@dataclass(frozen=True)
class Service:
    """One fleet, for all its clients."""

    config: Config
    shapes_only: bool
    backend: Backend
    dispatcher: Dispatcher
    recorder: Recorder
    cache: Cache
    tenants: Tenants | None  # only under `byways serve`

    @property
    def ledger(self) -> Ledger:
        return self.recorder.ledger


class Client:
    """One client's state. Only the thread that reads its requests changes it."""

    def __init__(self, service: Service, tenant: int) -> None:
        self.service, self.tenant = service, tenant
        self.dispatcher = Lane(service.dispatcher, tenant)
        self.slices: tuple[int, ...] = ()  # that it may use
        self.named: list[list[int]] = []  # groups of handles, while `wait_any` names them
        self.arrays = ArrayTable(self._free)
        self.buffers = HostBuffers()
        self._handles = itertools.count(2**62)  # the client counts up from 1 in the same space

    def check_own(self, devices: Devices) -> None:
        if not devices or not set(_slices_of(self.service.config.hardware, devices)) <= {
            *self.slices
        }:
            raise RequestError("PERMISSION_DENIED", "Byways: those are not this client's devices.")

    def locate(self, ids: Devices, memory_kind: str) -> tuple[Devices, str]:
        """The client's CPU devices are numbered after the TPUs. Here they are a kind of memory."""
        count = self.service.config.hardware.devices
        if ids and ids[0] >= count:
            ids, memory_kind = tuple(number - count for number in ids), ON_CPU
        self.check_own(ids)
        return ids, memory_kind

    def ids_of(self, devices: Devices, memory_kind: str) -> tuple[Devices, str]:
        """The inverse of `locate`."""
        if memory_kind != ON_CPU:
            return devices, memory_kind
        return tuple(device + self.service.config.hardware.devices for device in devices), "device"

    def read_spec(self, message: Message) -> Spec:
        spec = wire.read_spec(message)
        devices, kind = self.locate(spec.devices, spec.memory_kind)
        return spec if kind != ON_CPU else replace(spec, devices=devices, memory_kind=kind)

    def new_handle(self) -> int:
        return next(self._handles)

    def result_handles(self, given: Iterable[int], count: int) -> list[int]:
        """The client names nearly all results, and leaves the rest to the server."""
        handles = list(filter(None, given)) or [self.new_handle() for _ in range(count)]
        if len(handles) != count or not all(map(self.arrays.is_deleted, handles)):
            raise ValueError(f"expected {count} handles that are not in use")
        return handles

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
