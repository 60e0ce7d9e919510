"""`byways run` and `byways demo`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from byways._cli import options as option
from byways._cli.options import FleetFlags
from byways._cli.programs import DEMOS, check_program, demo_named
from byways._launcher import run as launcher
from byways._launcher.remote import Wish, tenant_connection
from byways._launcher.service import FleetOptions
from byways._launcher.sweep import sweep
from byways.cluster.config.schema import Config
from byways.cluster.errors import ConfigError


def run(
    script: Annotated[str, typer.Argument(metavar="SCRIPT.py|-m MODULE")],
    arguments: option.Arguments = None,
    module: option.Module = False,
    config: option.ConfigFile = None,
    tpu: option.Tpu = None,
    slices: option.Slices = None,
    seed: option.Seed = None,
    out: option.Out = None,
    assignments: option.Set = None,
    fault: option.Fault = None,
    shapes_only: option.ShapesOnly = False,
    wall_clock: option.WallClock = False,
    server: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Be a tenant of `byways serve`.")
    ] = None,
    exclusive: Annotated[
        bool, typer.Option("--exclusive", help="With --server: queue for slices of its own.")
    ] = False,
    weight: Annotated[
        float | None, typer.Option(metavar="N", help="With --server: its share of shared slices.")
    ] = None,
) -> None:
    """Run a JAX script on the fleet. Options go before the script; its exit status comes back."""
    flags = FleetFlags(config, tpu, slices, seed, assignments, fault)
    chosen, program = (
        flags.load(),
        launcher.Script(script, module, tuple(arguments or ()), wall_clock),
    )
    check_program(script, module)
    if server is None:
        if exclusive or weight is not None:
            raise ConfigError("--exclusive and --weight are for tenants; pass --server too")
        _launch(program, chosen, shapes_only, out, flags.seeds)
    elif config or out or assignments or fault or shapes_only or flags.seeds:
        raise ConfigError(
            "with --server, the fleet is the service's: pass --config, --set, --fault, --out and "
            "--shapes-only to `byways serve`"
        )
    else:
        wish = Wish(script, chosen.fleet.slices if slices else None, exclusive or None, weight)
        launcher.become_tenant(program, tenant_connection(server, tpu, wish), chosen.seed)


def demo(
    name: Annotated[str, typer.Argument(metavar="|".join(DEMOS))],
    arguments: option.Arguments = None,
    config: option.ConfigFile = None,
    tpu: option.Tpu = None,
    slices: option.Slices = None,
    seed: option.Seed = None,
    out: option.Out = None,
    assignments: option.Set = None,
    fault: option.Fault = None,
    shapes_only: option.ShapesOnly = False,
    wall_clock: option.WallClock = False,
) -> None:
    """Run one of the examples. Its own arguments go after --."""
    example, flags = demo_named(name), FleetFlags(config, tpu, slices, seed, assignments, fault)
    example.check(chosen := flags.load(example.defaults))
    program = launcher.Script(example.module, True, tuple(arguments or ()), wall_clock)
    _launch(program, chosen, shapes_only, out, flags.seeds)


def _launch(
    script: launcher.Script, config: Config, shapes_only: bool, out: Path | None, seeds: range
) -> None:
    folder = option.results_folder(out)
    if seeds:
        raise typer.Exit(sweep(sys.argv[1:], seeds, folder))
    raise typer.Exit(launcher.run(script, FleetOptions(config, shapes_only, folder)))
