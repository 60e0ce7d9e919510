"""Reaches a fleet that another process runs."""

import json
import os
from dataclasses import asdict, replace
from typing import Any

from byways._client.connection import Endpoint
from byways.cluster.errors import ConfigError, FleetError
from byways.cluster.slice_names import parse_slice
from byways.programs.controller.pool import Ask, TenantRequest, check_ask
from byways.programs.protocol.side_channel import STATUS_METHOD

_ANSWER_WALL_SECONDS = 30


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


def tenant_endpoint(server: str, tpu: str | None, request: TenantRequest) -> Endpoint:
    """Refuses at once what the service can never give."""
    status = fetch_status(server)
    if not status["serving"]:
        raise ConfigError(f"the fleet at {server} belongs to one script; start `byways serve`")
    if tpu is not None and parse_slice(tpu) != parse_slice(status["tpu"]):
        raise ConfigError(f"{tpu} is asked for, but the slices at {server} are {status['tpu']}")
    check_ask(request.over(Ask(name="the client", slices=1)), status["slices"])
    named = replace(request, name=f"{request.name} (pid {os.getpid()})")
    return Endpoint(
        target=f"grpc://{server.removeprefix('grpc://')}",
        tpu=status["tpu"],
        slices=request.slices or status["slices"],
        shapes_only=status["shapes_only"],
        tenant_request_json=json.dumps(asdict(named)),
    )
