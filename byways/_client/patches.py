"""How Byways adapts JAX, pathwaysutils and Orbax. `docs/architecture.md` lists every change."""

import os
import sys
from collections.abc import Callable, Sequence
from functools import cache
from types import ModuleType
from typing import Any

import wrapt

from byways._client import annotations, array_waits, children, connection, orbax_patches, profiler
from byways._client.callbacks import CallbackServer
from byways.programs.callback_messages import CallbackSite, CallbackTable
from byways.programs.compiler import callback_lowering, pallas_lowering
from byways.programs.compiler import client as xla

_PLATFORMS = "proxy,tpu,cpu"  # the first two are the same client, so jax.devices("tpu") works
_OWN_PARTITIONING = "custom_partitioning's function is partitioned by Shardy, not by its own rules"


def use_fleet(link: connection.Connection) -> None:
    """Makes the fleet JAX's default backend, now or when the script imports JAX."""
    is_first = connection.current() is None
    connection.set_current(link)
    os.environ.update(
        JAX_PLATFORMS=_PLATFORMS,
        JAX_BACKEND_TARGET=link.endpoint.target,
        IFRT_PROXY_USE_INSECURE_GRPC_CREDENTIALS="true",  # the controller is on loopback
        TPU_SKIP_MDS_QUERY="true",  # or an installed libtpu would ask a cloud metadata server
    )
    children.keep_off_the_fleet(_PLATFORMS)
    xla.hide_warnings()
    if "jax" in sys.modules:
        import jax.extend.backend

        jax.config.update("jax_platforms", _PLATFORMS)
        jax.extend.backend.clear_backends()
    wrapt.register_post_import_hook(_patch_jax, "jax")
    if is_first:
        wrapt.register_post_import_hook(_patch_manager, "pathwaysutils.elastic.manager")
        orbax_patches.install()


def _patch_jax(jax: Any) -> None:
    if (link := connection.current()) is None:  # a child that was forked before the import
        return
    xla.register_backend("proxy", link.client)  # and pathwaysutils.initialize() leaves it so
    xla.register_backend("tpu", link.client)
    jax.config.update("jax_enable_compilation_cache", val=False)  # the client cannot serialize
    jax.distributed.initialize = lambda *args, **kwargs: None  # one client drives every host
    pallas_lowering.install(
        shapes_only=link.endpoint.shapes_only, uncharged_callbacks=callback_lowering.uncharged
    )
    _patch_jax_once(jax)


@cache
def _patch_jax_once(jax: Any) -> None:
    """These follow whichever fleet the process has."""
    annotations.install(jax)
    array_waits.install()
    xla.array_class().is_ready = _wait_until_ready
    real_memory_stats = xla.device_class().memory_stats

    def memory_stats(device: Any) -> Any:
        link = connection.current()
        if link is None or device.client is not link.open_client:
            return real_memory_stats(device)
        is_tpu = device.device_kind != "cpu"
        return link.call(kind="memory_stats", device=device.id) if is_tpu else None

    xla.device_class().memory_stats = memory_stats
    xla.analyse_lowered_costs_on_cpu()
    profiler.install()
    callback_lowering.install(_CallbackHost())
    xla.inline_custom_partitioning(on_use=lambda: _tell(kind="assumed", note=_OWN_PARTITIONING))


class _CallbackHost:
    """Gives JAX's callbacks to the fleet that this process has now."""

    def is_fleet(self, backend: Any) -> bool:
        link = connection.current()
        return link is not None and backend is link.open_client

    def register(self, functions: Sequence[Any], sites: Sequence[CallbackSite]) -> CallbackTable:
        return self._server().register(functions, sites)

    def hold_caller(self, wait_for_run: Callable[[], object]) -> None:
        if not self._server().hold_caller(wait_for_run):
            _tell(kind="unrepeatable", reason="the script went on while a slow callback ran")

    def _server(self) -> CallbackServer:
        link = connection.current()
        assert link is not None
        return link.callbacks


def _tell(**call: Any) -> None:
    if link := connection.current():
        link.call(**call)


def _wait_until_ready(array: Any) -> bool:
    """On the wire a poll is a wait, and its answer would depend on wall time."""
    array.block_until_ready()
    return True


def _patch_manager(module: ModuleType) -> None:
    """Its monitor thread waits in wall time. Poll when the script looks, if a poll is due."""

    def start_monitoring(self: Any, poll_interval: float = 10) -> None:
        self._poll_ns = round(poll_interval * 1e9)
        self._next_poll_ns = 0

    def get_available(self: Any) -> Any:
        link = connection.current()
        is_polling = hasattr(self, "_poll_ns") and self.inactive_slice_indices
        is_script_looking = sys._getframe(1).f_globals is not vars(module)
        if link and is_polling and is_script_looking:
            now_ns = link.sleep(0)
            if now_ns >= self._next_poll_ns:
                self._next_poll_ns = now_ns + self._poll_ns
                self._check_inactive_slices()
        return self._available

    def set_available(self: Any, slices: Any) -> None:
        self._available = slices

    module.Manager.start_monitoring = start_monitoring
    module.Manager.available_inactive_slices = property(get_available, set_available)
