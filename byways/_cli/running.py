"""`byways run` and `byways demo`."""

import sys
from dataclasses import replace
from typing import Annotated

import typer

from byways._cli import options as option
from byways._cli.command_line import read_script, refuse_launcher
from byways._cli.options import FleetFlags
from byways._cli.programs import DEMOS, demo_named
from byways._client.script import Script
from byways._launcher import run as launcher
from byways._launcher.discarding import run_in_a_copy
from byways._launcher.fleet import FleetOptions
from byways._launcher.many_runs import sweep
from byways._launcher.remote import tenant_endpoint
from byways._report.folder import sweep_names
from byways.cluster.errors import ConfigError
from byways.cluster.units import quantity
from byways.programs.controller.pool import TenantRequest


def run(
    script: Annotated[str, typer.Argument(metavar="SCRIPT.py|-m MODULE|COMMAND")],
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
    strict: option.Strict = False,
    embedded: option.Embedded = False,
    wall_clock: option.WallClock = False,
    discard_files: Annotated[
        bool,
        typer.Option("--discard-files", help="Run in a copy of the working folder, as hunts do."),
    ] = False,
    host_time: option.HostTime = False,
    server: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Be a tenant of `byways serve`.")
    ] = None,
    exclusive: Annotated[
        bool, typer.Option("--exclusive", help="With --server: queue for slices of its own.")
    ] = False,
    weight: Annotated[
        str | None, typer.Option(metavar="N", help="With --server: its share of shared slices.")
    ] = None,
) -> None:
    """Run a JAX script on the fleet. Options go before the script; its exit status comes back.

    A command works too, such as `-- python -u train.py` or `-- bash launch.sh`.
    """
    flags = FleetFlags(
        config=config, tpu=tpu, slices=slices, seed=seed, assignments=assignments, faults=fault
    )
    chosen = flags.load()
    typed = read_script([script, *(arguments or ())], is_module=module)
    program = replace(typed, wall_clock=wall_clock, host_time=host_time)
    if discard_files:
        refuse_launcher(program, by="--discard-files")
    if discard_files and (server or flags.seeds):
        raise ConfigError("--discard-files goes with neither --server nor a range of seeds")
    if server is None:
        if exclusive or weight is not None:
            raise ConfigError("--exclusive and --weight are for tenants; pass --server too")
        options = FleetOptions(
            chosen, shapes_only=shapes_only, strict=strict, embedded=embedded, out=out
        )
        if discard_files:
            options = replace(options, out=option.results_folder(out))
            raise typer.Exit(run_in_a_copy(program, options))
        _launch(program, options, flags.seeds)
    elif config or out or assignments or fault or shapes_only or strict or embedded or flags.seeds:
        raise ConfigError(
            "with --server, the fleet is the service's: pass --config, --set, --fault, --out, "
            "--shapes-only, --strict and --embedded to `byways serve`"
        )
    else:
        request = TenantRequest(
            name=program.name,
            slices=chosen.fleet.slices if slices else None,
            exclusive=exclusive or None,
            weight=None if weight is None else _read_weight(weight),
        )
        launcher.become_tenant(program, tenant_endpoint(server, tpu, request), chosen.seed)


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
    strict: option.Strict = False,
    embedded: option.Embedded = False,
    wall_clock: option.WallClock = False,
    host_time: option.HostTime = False,
) -> None:
    """Run one of the examples. Its own arguments go after --."""
    example = demo_named(name)
    flags = FleetFlags(
        config=config, tpu=tpu, slices=slices, seed=seed, assignments=assignments, faults=fault
    )
    chosen = flags.load(example.defaults)
    example.check(chosen, embedded=embedded)
    program = Script(
        program=example.module,
        kind="module",
        arguments=tuple(arguments or ()),
        wall_clock=wall_clock,
        host_time=host_time,
    )
    options = FleetOptions(
        chosen, shapes_only=shapes_only, strict=strict, embedded=embedded, out=out
    )
    _launch(program, options, flags.seeds)


def _read_weight(text: str) -> float:
    with option.reading("--weight", text):
        return quantity(text)


def _launch(script: Script, options: FleetOptions, seeds: range) -> None:
    if seeds:
        folder = option.results_folder(options.out, sweep_names(seeds))
        raise typer.Exit(sweep(script, options, seeds, folder, typed=sys.argv[1:]))
    folder = option.results_folder(options.out)
    raise typer.Exit(launcher.run(script, replace(options, out=folder)))
