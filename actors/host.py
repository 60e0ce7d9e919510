"""The host actor: holds shards, and compiles and runs programs on virtual CPU devices."""

import os
import pickle
import queue
import threading
import traceback
from collections.abc import Mapping, Sequence
from functools import cache
from types import ModuleType

import ray

from byways.actors.calls import Lost, Named, Unawaited, actor_class
from byways.cluster.errors import FleetError
from byways.programs.runtime.instructions import Compiled, HostReply, Parcel, PythonSource, Source
from byways.programs.runtime.shard_store import ShardStore


@cache
def _runtime() -> ModuleType:
    """Loading JAX takes seconds and 150 MiB, and many hosts only ever hold shards."""
    from byways.programs.compiler import cpu_runtime

    cpu_runtime.configure_process()
    return cpu_runtime


class Host:
    """No call blocks another: one thread follows the instructions, and it alone waits."""

    def __init__(self, name: str, process: int) -> None:
        self._name, self._process = name, process
        self._peers: list[Named] = []
        self._forsaken: dict[int, int] = {}  # by host: its sends with keys above this will not come
        self._batches: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._replies: queue.SimpleQueue[HostReply] = queue.SimpleQueue()
        self._inbox: dict[int, Parcel] = {}
        self._delivered = threading.Condition()
        self._sends = Unawaited()
        self._crash: str | None = None
        self._store = ShardStore(self._send, self._receive, self._replies.put)
        threading.Thread(target=self._work, daemon=True).start()
        if process == 0:  # nearly every script starts on the first device
            threading.Thread(target=_runtime, daemon=True).start()

    def meet(self, peers: list[Named], replaced: Sequence[int] = (), next_key: int = 0) -> None:
        with self._delivered:
            self._peers = peers
            self._forsaken |= dict.fromkeys(replaced, next_key)
            self._store.forgetful |= bool(replaced)
            self._delivered.notify()

    def whereabouts(self) -> tuple[str, int]:
        return ray.get_runtime_context().get_node_id(), os.getpid()

    def execute(self, pickled_instructions: bytes) -> None:
        self._batches.put(pickled_instructions)

    def deliver(self, parcels: Mapping[int, Parcel]) -> None:
        with self._delivered:
            self._inbox.update(parcels)
            self._delivered.notify()

    @ray.method(concurrency_group="compile")
    def compile(self, program: int, source: Source) -> Compiled:
        runtime = _runtime()
        if isinstance(source, PythonSource):
            from byways.programs.compiler.colocated import PythonProgram

            self._store.programs[program] = PythonProgram(source, self._process)
            return Compiled([], [], "miss")
        self._store.programs[program] = loaded = runtime.CpuProgram(source)
        compiled: Compiled = loaded.compiled
        return compiled

    @ray.method(concurrency_group="collect")
    def collect(self) -> list[HostReply]:
        """The replies for the proxy. Waits a while for the first."""
        try:
            replies = [self._replies.get(timeout=5)]
        except queue.Empty:
            return []
        return replies + [self._replies.get() for _ in range(self._replies.qsize())]

    @ray.method(concurrency_group="heartbeat")
    def heartbeat(self) -> Lost:
        if self._crash:
            raise FleetError(f"{self._name} hit a bug in Byways; please report it:\n{self._crash}")
        return self._sends.failed()

    def _work(self) -> None:
        try:
            while True:
                for instruction in pickle.loads(self._batches.get()):
                    self._store.execute(instruction)
        except Exception:
            self._crash = traceback.format_exc()

    def _send(self, host: int, key: int, parcel: Parcel) -> None:
        name, peer = self._peers[host]
        self._sends.add(peer.deliver.remote({key: parcel}), name)

    def _receive(self, key: int, sender: int | None) -> Parcel | None:
        def is_settled() -> bool:
            return key in self._inbox or (
                sender is not None and key > self._forsaken.get(sender, 0)
            )

        with self._delivered:
            self._delivered.wait_for(is_settled)
            return self._inbox.pop(key, None)


HostActor = actor_class(Host, "compile", "collect", "heartbeat")
