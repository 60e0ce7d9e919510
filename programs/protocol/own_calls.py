"""Answers Byways' own calls, which `side_channel` carries."""

import json
from collections.abc import Awaitable
from typing import Annotated, Any

from pydantic import Field, TypeAdapter

from byways.cluster.config.fault_checks import checked_fault
from byways.cluster.errors import ConfigError
from byways.programs import graph, journal
from byways.programs.controller.client import Client
from byways.programs.controller.errors import RequestError
from byways.programs.controller.profiles import READ_CLOCK
from byways.programs.protocol import side_channel
from byways.programs.protocol.handles import Handles, Pending
from byways.programs.timeline.events import nanoseconds

_MARK = TypeAdapter(graph.Mark)
_SLEEP = TypeAdapter(graph.Sleep)
_NANOSECONDS: TypeAdapter[int] = TypeAdapter(Annotated[int, Field(ge=0, le=10**18)])


def answer_call(handles: Handles, call: dict[str, Any]) -> Pending:
    """Always ends by raising, since a reply travels as an error."""
    client = handles.client
    profiles = client.fleet.profiles
    match call["kind"]:
        case "sleep":
            _NANOSECONDS.validate_python(call["duration_ns"])
            return _reply_with(client.ask(_SLEEP.validate_python(call)), "clock_ns")
        case "start_write":
            return _reply_with(client.ask(graph.StartWrite(int(call["key"]))), "write_end_ns")
        case "end_write":
            return _reply_with(client.ask(graph.EndWrite(int(call["key"]))), "clock_ns")
        case "host_cpu":
            _note_host_cpu(client, _NANOSECONDS.validate_python(call["cpu_ns"]))
            if call["is_charged"]:
                client.fleet.record(journal.Unrepeatable("--host-time charged real CPU time"))
        case "compile_time":
            raise _reply(nanoseconds(client.compile_seconds))
        case "group":  # the client goes on to name its arrays
            earlier = handles.named_groups if call["index"] else []
            handles.named_groups = [*earlier, []]
        case "wait_any":
            groups = handles.named_groups or [[]]
            handles.named_groups = []
            deadline_ns = call.get("deadline_ns")
            answer = client.wait_any(
                groups,
                deadline_ns=deadline_ns and _NANOSECONDS.validate_python(deadline_ns),
                is_for_threads=bool(call.get("is_for_threads")),
            )
            return _reply_with(answer, "choice")
        case "inject":
            _inject(client, call["text"])
        case "memory_stats":
            client.check_own((call["device"],))
            raise _reply(client.fleet.values.memory_stats(call["device"]))
        case "assumed":
            client.fleet.record(journal.Assumed(str(call["note"])))
        case "unpriced":
            client.fleet.record(journal.Unpriced(str(call["note"])))
        case "unrepeatable":
            client.fleet.record(journal.Unrepeatable(str(call["reason"])))
        case "start_profile":
            now = client.ask(READ_CLOCK)
            return _reply_after(profiles.start(client.number, client.seat.tenant, now))
        case "stop_profile":
            return _reply_after(profiles.stop(client.number, client.ask(READ_CLOCK)))
        case "sync":  # its reply shows that all earlier requests have been applied
            pass
        case _:
            client.simulate(_checked_mark(call))
    raise _reply(None)


def _reply(value: object) -> RequestError:
    return RequestError(side_channel.REPLY_STATUS, json.dumps(value))


async def _reply_after(value: Awaitable[object]) -> None:
    raise _reply(await value)


async def _reply_with(answer: Awaitable[graph.Answer], field: str) -> None:
    raise _reply(getattr(await answer, field))


def _checked_mark(call: dict[str, Any]) -> graph.Mark:
    mark = _MARK.validate_python(call)
    if not isinstance(json.loads(mark.labels or "{}"), dict):
        raise ValueError("a span's labels must be a JSON object")
    return mark


def _note_host_cpu(client: Client, cpu_ns: int) -> None:
    clock_ns = client.fleet.timeline.clock_ns
    client.fleet.record(
        journal.HostCpu(tenant=client.seat.tenant, clock_ns=clock_ns, cpu_ns=cpu_ns)
    )


def _inject(client: Client, text: str) -> None:
    client.fleet.tenancy.check_may_inject()
    try:
        fault = checked_fault(text, client.fleet.config)
    except ConfigError as error:
        raise RequestError("INVALID_ARGUMENT", str(error)) from None
    client.fleet.record(journal.InjectedFault(text))
    client.simulate(graph.Inject(fault))
