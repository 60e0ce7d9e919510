"""Admits the clients of `byways serve` to the pool, and takes back what they held."""

import threading
from concurrent.futures import Future
from dataclasses import asdict
from typing import Any

import structlog
from pydantic import ValidationError

from byways.cluster.config.schema import Config, Section
from byways.cluster.errors import ConfigError
from byways.programs import graph
from byways.programs.controller.pool import Ask, Pool
from byways.proxy.dispatcher import Dispatcher
from byways.proxy.errors import RequestError

_log = structlog.get_logger()


class _Wish(Section):
    name: str | None = None
    slices: int | None = None
    exclusive: bool | None = None
    weight: float | None = None


class Tenants:
    def __init__(self, config: Config, dispatcher: Dispatcher) -> None:
        self._config, self._dispatcher = config, dispatcher
        self._lock, self._pool = threading.Lock(), Pool(config.fleet.slices)
        self._waiting: dict[int, Future[tuple[int, ...]]] = {}

    def admit(self, tenant: int, wish_json: bytes) -> Future[tuple[int, ...]]:
        """The future gives the tenant's slices. A stock client's wish is empty."""
        granted: Future[tuple[int, ...]] = Future()
        with self._lock:
            try:
                admitted = self._pool.ask(tenant, self._ask(tenant, wish_json))
            except (ConfigError, ValidationError) as error:  # on other statuses, JAX would retry
                raise RequestError("RESOURCE_EXHAUSTED", f"Byways: {error}") from None
            self._waiting[tenant] = granted
            self._grant(admitted)
            if not granted.done():
                _log.info(f"Tenant {tenant} waits for slices", place=len(self._pool.queue))
        return granted

    def leave(self, tenant: int) -> None:
        with self._lock:
            self._waiting.pop(tenant, None)
            if tenant in self._pool.leases:
                self._dispatcher.add(graph.Leave(), tenant=tenant)
                _log.info(f"Tenant {tenant} has left")
            self._grant(self._pool.leave(tenant))

    def describe(self) -> dict[str, list[dict[str, Any]]]:
        with self._lock:
            leases, queue = self._pool.leases.items(), self._pool.queue.items()
            return {
                "tenants": [{"id": t, **asdict(x.ask), "slices": x.slices} for t, x in leases],
                "queue": [{"id": tenant, **asdict(ask)} for tenant, ask in queue],
            }

    def _ask(self, tenant: int, wish_json: bytes) -> Ask:
        wish, default = _Wish.model_validate_json(wish_json or "{}"), self._config.tenants
        given = wish.model_dump(exclude_none=True)
        slices = default.slices or self._config.fleet.slices
        return Ask(**asdict(Ask(f"client {tenant}", slices, default.exclusive, 1)) | given)

    def _grant(self, admitted: list[int]) -> None:
        for tenant in admitted:
            lease = self._pool.leases[tenant]
            self._dispatcher.add(graph.Join(lease.ask.weight), tenant=tenant)
            _log.info(f"Tenant {tenant} has slices {list(lease.slices)}", name=lease.ask.name[:80])
            self._waiting.pop(tenant).set_result(lease.slices)
