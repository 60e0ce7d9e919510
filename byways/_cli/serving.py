"""`byways serve` and `byways status`."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from byways._cli import options as option
from byways._cli.options import FleetFlags
from byways._launcher import serve as launcher
from byways._launcher.fleet import FleetOptions
from byways._launcher.registry import running_addresses
from byways._launcher.remote import fetch_status
from byways._report.folder import prepare_folder
from byways._report.status_text import print_status
from byways.cluster.errors import ConfigError, FleetError


def serve(
    port: Annotated[int, typer.Option(min=0, max=65535, help="0: any that is free.")] = 29000,
    host: Annotated[str, typer.Option(metavar="IP", help="To listen on.")] = "127.0.0.1",
    allow_remote: Annotated[
        bool, typer.Option("--allow-remote", help="Allow a --host off loopback. That is unsafe.")
    ] = False,
    config: option.ConfigFile = None,
    tpu: option.Tpu = None,
    slices: option.Slices = None,
    seed: Annotated[str | None, typer.Option(metavar="N", help="For faults.")] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="For results, if wanted.")] = None,
    assignments: option.Set = None,
    fault: option.Fault = None,
    shapes_only: option.ShapesOnly = False,
    strict: option.Strict = False,
    embedded: option.Embedded = False,
) -> None:
    """Keep a fleet running for any stock JAX process to use, until Ctrl-C."""
    flags = FleetFlags(
        config=config, tpu=tpu, slices=slices, seed=seed, assignments=assignments, faults=fault
    )
    if flags.seeds:
        raise ConfigError(f"--seed {seed}: valid here is one seed")
    options = FleetOptions(
        config=flags.load(),
        shapes_only=shapes_only,
        strict=strict,
        embedded=embedded,
        out=out and prepare_folder(out, "--out"),
    )
    raise typer.Exit(launcher.serve(options, host, port, allow_remote))


def status(
    server: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Default: your fleets on this machine.")
    ] = None,
    as_json: option.Json = False,
) -> None:
    """Show running fleets: tenants, the queue, pending work, HBM and links."""
    if not (addresses := [server] if server else running_addresses()):
        raise FleetError("you run no fleet on this machine; start `byways serve`, or pass --server")
    found = {}
    for address in addresses:
        try:
            found[address] = fetch_status(address)
        except FleetError:
            if len(addresses) == 1:
                raise
            print(f"byways: the fleet at {address} does not answer", file=sys.stderr)
    if as_json:
        print(json.dumps([{"address": address, **own} for address, own in found.items()], indent=2))
        return
    for address, own in found.items():
        print_status(address, own)
