"""Reaches a fleet that another process runs."""

import json
import os
from dataclasses import asdict, dataclass
from typing import Any

from byways._client.connection import Connection
from byways.cluster.errors import ConfigError, FleetError
from byways.cluster.slice_names import parse_slice
from byways.programs.controller.pool import Ask, check_ask
from byways.proxy.side_channel import STATUS_METHOD

_ANSWER_WALL_SECONDS = 30


@dataclass(frozen=True)
class Wish:
    """What a tenant asks for. None leaves it to the service."""

    name: str
    slices: int | None
    exclusive: bool | None
    weight: float | None


def fetch_status(address: str) -> dict[str, Any]:
    import grpc

    address = address.removeprefix("grpc://")
    if not address.rpartition(":")[2].isdigit():
        raise ConfigError(f"the server is {address!r}; valid is HOST:PORT, as in 127.0.0.1:29000")
    options = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
    try:
        with grpc.insecure_channel(address, options) as channel:
            call: Any = channel.unary_unary(STATUS_METHOD)
            status: dict[str, Any] = json.loads(call(b"", timeout=_ANSWER_WALL_SECONDS))
    except grpc.RpcError as error:
        raise FleetError(
            f"no Byways fleet answers at {address} ({error.code().name.lower()}); "
            "start one with `byways serve`"
        ) from None
    return status


def tenant_connection(server: str, tpu: str | None, wish: Wish) -> Connection:
    """Refuses at once what the service can never give."""
    status = fetch_status(server)
    if not status["serving"]:
        raise ConfigError(f"the fleet at {server} belongs to one script; start `byways serve`")
    if tpu is not None and parse_slice(tpu) != parse_slice(status["tpu"]):
        raise ConfigError(f"{tpu} is asked for, but the slices at {server} are {status['tpu']}")
    slices = 1 if wish.slices is None else wish.slices
    check_ask(
        Ask(wish.name, slices, False, 1 if wish.weight is None else wish.weight), status["slices"]
    )
    target = f"grpc://{server.removeprefix('grpc://')}"
    named = asdict(wish) | {"name": f"{wish.name} (pid {os.getpid()})"}
    return Connection(target, status["tpu"], wish.slices or status["slices"], json.dumps(named))
