"""The controller's side of the hosts: what it has told each, and what each has yet to report."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field

from byways.programs.graph import Failure
from byways.programs.runtime import instructions as do

_GATHER_WALL_SECONDS = 0.002  # a batch costs as much as many instructions, so let some gather

Task = asyncio.Future[do.Outcome]
Relay = Callable[[do.CallbackRequest], Awaitable[bytes | Failure]]  # to the script, and back


@dataclass(frozen=True)
class HostAddress:
    """How a slice introduces a host that it has started."""

    index: int  # of the host process, as in `HostMap`
    mailbox: do.Mailbox
    node: str  # Ray's name for its machine
    node_ram_bytes: int


@dataclass(eq=False)
class HostLink:
    """One incarnation of a host. Its replacement is another, so nothing carries over to that."""

    address: HostAddress
    incarnation: int
    is_lost: bool = False
    programs: set[int] = field(default_factory=set)  # that it has been told to load
    outbox: list[do.Instruction] = field(default_factory=list)


@dataclass(frozen=True)
class _OpenTask:
    """A task whose host has not reported it yet."""

    host: HostLink
    outcome: Task
    relay: Relay | None
    activity: str


class Hosts:
    """Sends instructions in batches, and ends every task: by its report, or by its host's death."""

    def __init__(self, most_per_batch: int | None) -> None:
        self._most_per_batch = most_per_batch
        self._loop = asyncio.get_running_loop()
        self._links: dict[int, HostLink] = {}  # the present incarnations, by index
        self._incarnations = itertools.count()
        self._task_numbers = itertools.count()
        self._open_tasks: dict[int, _OpenTask] = {}
        self._relays: set[asyncio.Task[None]] = set()
        self._unsent: dict[HostLink, None] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._failure: Failure | None = None

    def __getitem__(self, index: int) -> HostLink:
        return self._links[index]

    def all(self) -> list[HostLink]:
        return list(self._links.values())

    def add(self, address: HostAddress) -> HostLink | None:
        """Returns the incarnation that this one replaces, whose tasks have now all failed."""
        if old := self._links.pop(address.index, None):
            old.is_lost = True
            self._unsent.pop(old, None)
            self._end_tasks(do.HOST_LOST, lambda host: host is old)
            for other in self._links.values():
                self.tell(other, do.Forget(old.incarnation))
        new = self._links[address.index] = HostLink(address, next(self._incarnations))
        for other in self._links.values():
            if other is not new:
                self.tell(other, do.Meet(new.incarnation, address.mailbox))
                self.tell(new, do.Meet(other.incarnation, other.address.mailbox))
        return old

    def tell(self, host: HostLink, instruction: do.Instruction) -> None:
        if host.is_lost or self._failure:
            return
        host.outbox.append(instruction)
        self._unsent[host] = None
        if len(host.outbox) == self._most_per_batch:
            self.flush()
        elif self._timer is None:
            self._timer = self._loop.call_later(_GATHER_WALL_SECONDS, self.flush)

    def start(
        self,
        host: HostLink,
        instruction: Callable[[int], do.Instruction],
        relay: Relay | None = None,
        activity: str = "moving arrays",
    ) -> Task:
        """Starts a task. `instruction` is given its number."""
        outcome: Task = self._loop.create_future()
        if host.is_lost or self._failure:
            outcome.set_result(self._failure or do.HOST_LOST)
        else:
            number = next(self._task_numbers)
            self._open_tasks[number] = _OpenTask(host, outcome, relay, activity)
            self.tell(host, instruction(number))
        return outcome

    def oldest_activity(self) -> str | None:
        return next((task.activity for task in self._open_tasks.values()), None)

    def flush(self) -> None:
        """Sends all that has gathered. Whoever is about to wait for a task calls this."""
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        unsent, self._unsent = self._unsent, {}
        for host in unsent:
            batch, host.outbox = host.outbox, []
            host.address.mailbox.tell("follow", batch)

    def take_reports(self, reports: Iterable[do.Report]) -> None:
        for report in reports:
            if (task := self._open_tasks.get(report.task)) is None:  # its host has been given up
                continue
            if isinstance(report, do.Completion):
                del self._open_tasks[report.task]
                task.outcome.set_result(report.outcome)
            else:
                relaying = asyncio.create_task(self._relay(task, report))
                self._relays.add(relaying)
                relaying.add_done_callback(self._relays.discard)

    def fail(self, failure: Failure) -> None:
        """Ends every task, now and from now on."""
        self._failure = failure
        self._unsent.clear()
        self._end_tasks(failure, lambda _: True)

    async def _relay(self, task: _OpenTask, request: do.CallbackRequest) -> None:
        assert task.relay is not None
        self.tell(task.host, do.CallbackResult(request.number, await task.relay(request)))
        self.flush()

    def _end_tasks(self, failure: Failure, is_chosen: Callable[[HostLink], bool]) -> None:
        chosen = [number for number, task in self._open_tasks.items() if is_chosen(task.host)]
        self.take_reports(do.Completion(number, failure) for number in chosen)


async def outcomes(tasks: Iterable[Task]) -> list[do.Outcome]:
    """Others may wait for the same tasks, so a waiter that is cancelled leaves them as they are."""
    return [task.result() if task.done() else await asyncio.shield(task) for task in tasks]
