"""`byways serve`: a fleet that outlives its clients."""

import ipaddress
import signal
import sys
import threading

import structlog

from byways._launcher import terminal
from byways._launcher.fleet import FleetOptions, running_fleet
from byways._launcher.working_folder import is_ray_job
from byways.cluster.errors import ConfigError
from byways.programs.controller.pool import Ask, check_ask

_DRAIN_WALL_SECONDS = 10
_POLL_WALL_SECONDS = 0.2
_DANGER = (
    "the protocol has no authentication and carries pickled code, so anyone who can reach {} can "
    "run programs as you"
)

_log = structlog.get_logger()


def exposure_warning(host: str, allow_remote: bool) -> str | None:
    """Refuses an address off loopback unless it is allowed, and then words the warning."""
    try:
        if ipaddress.ip_address(
            "127.0.0.1" if host == "localhost" else host.strip("[]")
        ).is_loopback:
            return None
    except ValueError:
        raise ConfigError(f"--host {host}: valid is an IP address, such as 127.0.0.1") from None
    if not allow_remote:
        raise ConfigError(
            f"--host {host}: {_DANGER.format('it')}. Forward the port with ssh or kubectl, or "
            "pass --allow-remote"
        )
    return f"Listening off loopback: {_DANGER.format(host)}"


def serve(options: FleetOptions, host: str, port: int, allow_remote: bool) -> int:
    config = options.config
    warning = exposure_warning(host, allow_remote)
    if config.controller.mode != "single" or not config.controller.gang_scheduling:
        raise ConfigError(
            "tenants share one gang scheduler; leave controller.mode and gang_scheduling"
        )
    check_ask(Ask("tenants.slices", slices=config.tenants.slices or 1), config.fleet.slices)
    terminal.configure_logs(options.out)
    if warning:
        _log.warning(warning)
    stopping = threading.Event()
    bracketed = f"[{host}]" if ":" in host and "[" not in host else host
    with running_fleet(options, (bracketed, port)) as fleet:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: stopping.set())
        _log.info("Set these in each client, which then calls pathwaysutils.initialize():")
        print(
            "export JAX_PLATFORMS=proxy",
            f"export JAX_BACKEND_TARGET={fleet.target}",
            "export IFRT_PROXY_USE_INSECURE_GRPC_CREDENTIALS=true",
            sep="\n",
            file=sys.__stdout__,  # sys.stdout takes Ray's notices
            flush=True,
        )
        while not fleet.error and not stopping.wait(_POLL_WALL_SECONDS):
            pass
        if not is_ray_job():  # which is killed 3 s after it is told to stop
            fleet.call("disconnect_clients")
        error = fleet.finish(None, _DRAIN_WALL_SECONDS)["fleet_error"]
    if error:
        _log.error(error)
    if options.out and not fleet.recorder.write_error:
        _log.info(f"Results are in {options.out}")
    return 1 if error or fleet.recorder.write_error else 0
