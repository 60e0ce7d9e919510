"""The public functions."""

import contextlib
import json
import math
import numbers
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, SupportsFloat

from byways._client import connection, host_cpu
from byways._client.threads import turns
from byways.cluster.errors import BywaysError, ConfigError

if TYPE_CHECKING:
    from jax.sharding import AbstractMesh

    from byways._estimate.result import Estimate


def start(
    tpu: str | None = None,
    slices: int | None = None,
    *,
    config: str | os.PathLike[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    shapes_only: bool = False,
    strict: bool = False,
    embedded: bool = False,
    server: str | None = None,
    exclusive: bool | None = None,
    weight: float | None = None,
) -> None:
    """Starts a fleet for this process, for notebooks and pytest. `jax.devices()` is then the fleet.

    The fleet lasts until the process ends, or until `start` is called with other arguments.
    Under `byways run` there is a fleet already, and this only checks that it is the one asked for.

    Args:
        tpu: The slice type, such as "v5e-16". The default is the configuration's.
        slices: How many slices. The default is the configuration's.
        config: A configuration file. The default is ./ray_config.yaml, if there is one.
        out: A folder for the results, which are complete when the fleet ends.
        shapes_only: Time large computations without computing them.
        strict: Refuse what a TPU would refuse, and multiply f32 in bf16 as it does.
        embedded: Keep the whole fleet in one process, with no Ray. It starts sooner.
        server: HOST:PORT of `byways serve`. This process is then its tenant until it ends.
        exclusive: With `server`, queue for slices that nobody else uses.
        weight: With `server`, this tenant's share of slices that are shared. The default is 1.
    """
    from byways._launcher import background
    from byways.programs.controller.pool import TenantRequest

    if server is None and exclusive is None and weight is None:
        request = background.StartRequest(
            tpu=tpu,
            slices=slices,
            config=config,
            out=out,
            shapes_only=bool(shapes_only),
            strict=bool(strict),
            embedded=bool(embedded),
        )
        background.start(request)
    elif server is None or config or out or shapes_only or strict or embedded:
        raise ConfigError(
            "exclusive and weight need a server; config, out, shapes_only, strict and embedded go "
            "to `byways serve`"
        )
    else:
        asked = TenantRequest(
            name="byways.start", slices=slices, exclusive=exclusive, weight=weight
        )
        background.join(server, tpu, asked)


def now() -> float:
    """Simulated seconds since the fleet started. Does not wait for work that was dispatched."""
    link = _fleet("now")
    with host_cpu.waiting():
        return link.sleep(0) / 1e9


def sleep(seconds: float) -> None:
    """Lets simulated time pass while dispatched work goes on. Takes no wall time."""
    if not 0 <= seconds < 1e9:
        raise ValueError(f"byways.sleep got {seconds!r}; valid are 0 to 1e9 seconds")
    _fleet("sleep")
    with host_cpu.waiting():
        turns.sleep(round(float(seconds) * 1e9))


def wait_any(trees: Iterable[Any]) -> int:
    """Waits until all the arrays of one tree are ready, and returns that tree's index.

    It is the first to finish in simulated time, or the earliest in the list of those that tie.
    A tree whose computation fails has finished too, and raises its error when it is used.
    """
    import jax

    link = _fleet("wait_any")
    groups = [jax.tree.leaves(tree) for tree in trees]
    if not groups:
        raise ValueError("byways.wait_any got no trees; valid is a list of at least one")

    def on_fleet(leaf: object) -> bool:
        return isinstance(leaf, jax.Array) and link.holds(leaf)

    with host_cpu.waiting():
        return turns.wait_any([list(filter(on_fleet, leaves)) for leaves in groups])


@contextlib.contextmanager
def span(name: str, **labels: object) -> Iterator[None]:
    """Names a stretch of the script's simulated time. With no fleet, it does nothing.

    JAX dispatches without waiting, so wait for a result inside the span to include its work.
    """
    _check_name("span", name)
    if (link := connection.current()) is None:
        yield
        return
    with link.span(name, json.dumps(labels, default=_label) if labels else None):
        yield


def inject(fault: str) -> None:
    """Adds a fault, as in `slice-down slice=1 for=90s`. It strikes now, or `at=` after now."""
    _check_name("inject", fault)
    try:
        _fleet("inject").call(kind="inject", text=fault)
    except RuntimeError as error:
        if (text := str(error)).startswith(prefix := "INVALID_ARGUMENT: "):
            raise ConfigError(text.removeprefix(prefix)) from None
        raise


def record(name: str, value: SupportsFloat) -> None:
    """Adds a number to a metric, waiting for it if it is an array. With no fleet, does nothing."""
    _check_name("record", name)
    if not hasattr(value, "__float__") or math.prod(getattr(value, "shape", ())) != 1:
        got = f"shape {value.shape}" if hasattr(value, "shape") else repr(value)
        raise TypeError(f"byways.record({name!r}, ...) takes one number, and got {got}")
    number = float(value.item() if hasattr(value, "item") else value)
    if link := connection.current():
        link.call(kind="metric", name=name, value=number)


def abstract_mesh(
    tpu: str,
    slices: int = 1,
    ici: Mapping[str, int] | None = None,
    dcn: Mapping[str, int] | None = None,
) -> "AbstractMesh":
    """A mesh over a whole fleet, with no devices, for the arguments of `estimate`.

    Args:
        tpu: The slice type, such as "v5e-16".
        slices: How many slices.
        ici: The axes within a slice, with the busiest last. One size may be -1, for the rest.
        dcn: The axes across slices. An axis may be in both, and its size is then the product.
    """
    from byways._estimate.custom_chip import make_fleet
    from byways._estimate.mesh import make_mesh

    return make_mesh(make_fleet(tpu, slices), ici or {}, dcn or {})


def estimate(
    function: Callable[..., Any], *arguments: Any, tpu: str, slices: int = 1
) -> "Estimate":
    """Predicts the time and HBM of one call. It starts no fleet and computes nothing.

    Args:
        function: A jitted function.
        arguments: Trees of `jax.ShapeDtypeStruct`, sharded over the fleet's `abstract_mesh`.
        tpu: The slice type, such as "v5e-16".
        slices: How many slices.
    """
    from byways._estimate.custom_chip import make_fleet
    from byways._estimate.result import estimate_function

    return estimate_function(function, arguments, make_fleet(tpu, slices))


def _label(value: object) -> object:
    return int(value) if isinstance(value, numbers.Integral) else str(value)


def _check_name(function: str, name: object) -> None:
    if not isinstance(name, str):
        raise TypeError(f"byways.{function} takes a string as its name, and got {name!r}")


def _fleet(function: str) -> connection.Connection:
    if (link := connection.current()) is None:
        raise BywaysError(
            f"byways.{function} needs a fleet, and this process has none; "
            "run the script with `byways run`, or call byways.start() first"
        )
    return link
