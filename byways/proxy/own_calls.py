"""Answers Byways' own calls, which `side_channel` carries."""

import json
from typing import Annotated, Any

from pydantic import Field, TypeAdapter

from byways.cluster.config.fault_checks import checked_fault
from byways.cluster.errors import ConfigError
from byways.programs import graph
from byways.proxy import side_channel
from byways.proxy.context import Client, Pending, then
from byways.proxy.errors import RequestError
from byways.proxy.protocol import Message

_MARK = TypeAdapter(graph.Mark)
_DURATION: TypeAdapter[int] = TypeAdapter(Annotated[int, Field(ge=0, le=10**18)])


def answer_call(client: Client, call: dict[str, Any], response: Message) -> Pending:
    dispatcher = client.dispatcher

    def reply(value: int) -> None:
        response.serialized_pjrt_layout = side_channel.encode_reply(value)

    match call["kind"]:
        case "sleep":
            sleep = graph.Sleep(dispatcher.new_id(), _DURATION.validate_python(call["duration_ns"]))
            return then(dispatcher.ask(sleep), lambda outcome: reply(outcome.clock_ns))
        case "group":  # the copies that follow only name its arrays
            client.named = [*(client.named if call["index"] else ()), []]
        case "wait_any":
            named, client.named = client.named or [[]], []
            groups = tuple(tuple(client.arrays.operands(handles)) for handles in named)
            chosen = dispatcher.ask(graph.WaitAny(dispatcher.new_id(), groups))
            return then(chosen, lambda outcome: reply(outcome.detail))
        case "cancel_groups":
            client.named = []
        case "inject":
            dispatcher.add(_fault(client, call["text"]))
        case _:
            mark = _MARK.validate_python(call)
            if not isinstance(json.loads(mark.labels or "{}"), dict):
                raise ValueError("a span's labels must be a JSON object")
            dispatcher.add(mark)
    reply(0)
    return None


def _fault(client: Client, text: str) -> graph.Inject:
    if client.service.tenants is not None:
        mend = "pass --fault to `byways serve`, or use a fleet of your own"
        raise RequestError("INVALID_ARGUMENT", f"a tenant's fault would strike the others; {mend}")
    try:
        fault = checked_fault(text, client.service.config)
    except ConfigError as error:
        raise RequestError("INVALID_ARGUMENT", str(error)) from None
    client.service.recorder.faults.expect(text)
    return graph.Inject(fault)
