"""A host's work: it follows instructions, and reports each task's end."""

import itertools
import queue
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial

from byways.programs.graph import Failure
from byways.programs.runtime import instructions as do
from byways.programs.runtime.execution import Executable, build_shards, flip_bit, run_program
from byways.programs.runtime.run_queue import QueuedRun, RunQueue
from byways.programs.runtime.shard_store import (
    Operands,
    Part,
    ShardStore,
    TaskFailed,
    fill_from_parcel,
)

_GATHER_WALL_SECONDS = 0.002  # while runs are queued, so that one report covers many
_CANCELLED = Failure("CANCELLED", "the client has left")

_Errand = Callable[[], None]


@dataclass
class _Arrival:
    """A delivery from another host, and its `Receive`. Either may come first."""

    sender: int
    made: Future[None] = field(default_factory=Future)
    parts: dict[int, Part] | None = None
    parcel: do.Parcel | Failure | None = None


class Worker:
    """Does a host's work on three threads, so that none of its jobs waits behind another kind.

    One compiles. One runs programs, one at a time, since XLA:CPU can deadlock on queued
    collectives. The courier moves bytes and sends reports. `follow` itself never waits.
    """

    def __init__(
        self,
        load: Callable[[do.Source], Executable],
        report: Callable[[list[do.Report]], None],
    ) -> None:
        self._load = load
        self._report = report
        self._following = threading.Lock()  # other hosts deliver while the controller instructs
        self._programs: dict[int, Future[Executable]] = {}
        self._arrivals: dict[int, _Arrival] = {}  # by key
        self._runs = RunQueue()
        self._compiles: queue.SimpleQueue[_Errand | None] = queue.SimpleQueue()
        self._errands: queue.SimpleQueue[_Errand | None] = queue.SimpleQueue()
        self._reports: deque[do.Report] = deque()
        self._callback_numbers = itertools.count()
        self._callback_results: dict[int, Future[bytes | Failure]] = {}
        self._dead_peers: set[int] = set()
        self.peers: dict[int, do.Mailbox] = {}  # by incarnation
        self.store = ShardStore()
        self.crash: str | None = None  # the traceback of a bug that has ended a thread
        for loop in (self._compile_all, self._run_all, self._carry_all):
            threading.Thread(target=self._guarded, args=[loop], daemon=True).start()

    def follow(self, instructions: Iterable[do.Instruction]) -> None:
        with self._following:
            for instruction in instructions:
                self._follow(instruction)

    def stop(self) -> None:
        self._runs.close()
        self._compiles.put(None)
        self._errands.put(None)

    def _follow(self, instruction: do.Instruction) -> None:
        match instruction:
            case do.Run():
                self._queue_run(instruction)
            case do.Drop():
                self.store.drop(instruction.values)
            case do.Store():
                self._store(instruction)
            case do.Return():
                operands = self.store.operands(instruction.shards)
                self._when_made(operands, partial(self._return, instruction, operands))
            case do.Build():
                self._queue_build(instruction)
            case do.Flip():
                self._queue_flip(instruction)
            case do.Send():
                operands = self.store.operands(instruction.shards)
                self._when_made(operands, partial(self._send, instruction, operands))
            case do.Receive() | do.Delivery():
                self._note_arrival(instruction)
            case do.Load():
                loaded = self._programs[instruction.program] = Future[Executable]()
                self._compiles.put(partial(self._compile, instruction, loaded))
            case do.Unload():
                self._runs.keep_until_queued_runs_end(self._programs.pop(instruction.program, None))
            case do.Cancel():
                for queued in self._runs.cancel(instruction.client):
                    self._finish(queued.run.task, queued.outputs, queued.made, _CANCELLED)
            case do.CallbackResult():
                self._callback_results.pop(instruction.number).set_result(instruction.results)
            case do.Meet():
                self.peers[instruction.incarnation] = instruction.mailbox
            case do.Forget():
                self._forget(instruction.incarnation)

    def _queue_run(self, run: do.Run) -> None:
        made: Future[None] = Future()
        queued = QueuedRun(
            run=run,
            program=self._programs[run.program],
            operands=self.store.operands(*run.inputs),
            outputs=[self.store.expect(value, run.positions, made) for value in run.outputs],
            made=made,
        )
        self._runs.add(queued)

    def _queue_build(self, build: do.Build) -> None:
        made: Future[None] = Future()
        operands = self.store.operands(build.source)
        part = self.store.expect(build.result, tuple(build.parts), made)

        def errand() -> None:
            results = _attempt(lambda: [build_shards(build, operands)])
            self._finish(build.task, [part], made, results)

        self._when_made(operands, errand)

    def _queue_flip(self, flip: do.Flip) -> None:
        """The run's part gives way to a changed copy, which later instructions wait for."""
        operands = self.store.operands(flip.value)
        [computed] = operands.parts[flip.value]
        self.store.drop([flip.value])
        part = self.store.expect(flip.value, computed.positions, Future())

        def errand() -> None:
            results = _attempt(lambda: [flip_bit(flip, computed.get())])
            part.shards = results if isinstance(results, Failure) else results[0]
            part.made.set_result(None)

        self._when_made(operands, errand)

    def _store(self, store: do.Store) -> None:
        made: Future[None] = Future()
        fill_from_parcel(self.store.expect_parcel(store.parcel.indices, made), store.parcel)
        made.set_result(None)
        self._complete(store.task, None)

    def _note_arrival(self, notice: do.Receive | do.Delivery) -> None:
        if notice.sender in self._dead_peers:
            return
        arrival = self._arrivals.setdefault(notice.key, _Arrival(notice.sender))
        if isinstance(notice, do.Receive):
            arrival.parts = self.store.expect_parcel(notice.shards, arrival.made)
        else:
            arrival.parcel = notice.parcel
        if arrival.parts is not None and arrival.parcel is not None:
            del self._arrivals[notice.key]
            fill_from_parcel(arrival.parts, arrival.parcel)
            arrival.made.set_result(None)

    def _forget(self, incarnation: int) -> None:
        self._dead_peers.add(incarnation)
        self.peers.pop(incarnation, None)
        for key, arrival in list(self._arrivals.items()):
            if arrival.sender == incarnation:
                del self._arrivals[key]
                fill_from_parcel(arrival.parts or {}, do.HOST_LOST)
                arrival.made.set_result(None)

    def _when_made(self, operands: Operands, errand: _Errand) -> None:
        """Gives `errand` to the courier once all of `operands` are there."""
        if unmade := operands.unmade():
            waiting = set(unmade)
            lock = threading.Lock()

            def note_made(future: Future[None]) -> None:
                with lock:
                    waiting.remove(future)
                    if not waiting:
                        self._errands.put(pending.pop())

            pending = [errand]  # a future keeps its callbacks, and must not keep the operands
            for future in unmade:
                future.add_done_callback(note_made)
        else:
            self._errands.put(errand)

    def _return(self, request: do.Return, operands: Operands) -> None:
        self._complete(request.task, operands.pack(request.shards))

    def _send(self, send: do.Send, operands: Operands) -> None:
        if peer := self.peers.get(send.receiver):
            parcel = operands.pack(send.shards)
            peer.tell("follow", [do.Delivery(send.key, send.sender, parcel)])

    def _compile(self, load: do.Load, loaded: Future[Executable]) -> None:
        try:
            program = self._load(load.source)
        except Exception as error:
            failure = _failure_of(error)
            loaded.set_exception(TaskFailed(failure))
            self._complete(load.task, failure)
        else:
            loaded.set_result(program)
            self._complete(load.task, program.compiled)

    def _run(self, queued: QueuedRun) -> None:
        run = queued.run
        call_script = partial(self._call_script, run.task)
        results = _attempt(
            lambda: run_program(queued.program.result(), run, queued.operands, call_script)
        )
        self._finish(run.task, queued.outputs, queued.made, results)
        self._runs.note_ended(1)

    def _call_script(self, task: int, index: int, arguments: bytes) -> bytes | Failure:
        """The controller always answers. If it dies, so does this host."""
        number = next(self._callback_numbers)
        results = self._callback_results[number] = Future[bytes | Failure]()
        self._reports.append(do.CallbackRequest(task, number, index, arguments))
        self._errands.put(_wake_courier)
        return results.result()

    def _finish(
        self,
        task: int,
        parts: Sequence[Part],
        made: Future[None],
        results: Sequence[do.Shards] | Failure,
    ) -> None:
        for index, part in enumerate(parts):
            part.shards = results if isinstance(results, Failure) else results[index]
        made.set_result(None)
        self._complete(task, results if isinstance(results, Failure) else None)

    def _complete(self, task: int, outcome: do.Outcome) -> None:
        self._reports.append(do.Completion(task, outcome))
        self._errands.put(_wake_courier)

    def _compile_all(self) -> None:
        while errand := self._compiles.get():
            errand()
            del errand  # or it would keep its program until the next

    def _run_all(self) -> None:
        while queued := self._runs.take():
            if queued.run.calls_back:  # beside the others, since a callback may wait for them
                threading.Thread(target=self._run, args=[queued], daemon=True).start()
            else:
                self._run(queued)
            del queued  # or it would keep its arrays until the next

    def _carry_all(self) -> None:
        while errand := self._errands.get():
            errand()
            del errand
            if self._errands.empty() and self._reports:
                count = len(self._reports)
                self._report([self._reports.popleft() for _ in range(count)])
                if not self._runs.is_empty:
                    time.sleep(_GATHER_WALL_SECONDS)

    def _guarded(self, loop: Callable[[], None]) -> None:
        try:
            loop()
        except Exception:
            self.crash = traceback.format_exc()


def _wake_courier() -> None:
    """The errand that has nothing to do, after which the courier sends what has completed."""


def _attempt(compute: Callable[[], Sequence[do.Shards]]) -> Sequence[do.Shards] | Failure:
    try:
        return compute()
    except Exception as error:
        return _failure_of(error)


def _failure_of(error: Exception) -> Failure:
    if isinstance(error, TaskFailed):
        return error.failure
    if isinstance(error, LookupError | ValueError | TypeError):  # a client can cause these
        return Failure("INVALID_ARGUMENT", f"the shards do not fit the request: {error!r}")
    trace = "".join(traceback.format_exception(error))
    return Failure("UNKNOWN", f"a host hit a bug in Byways; please report it:\n{trace}")
