"""`byways net`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from byways._cli.options import Json
from byways.cluster.errors import ConfigError


class _Level(StrEnum):
    """The choices of `--level`."""

    flow = "flow"
    packet = "packet"


def net(
    scenario: Annotated[str | None, typer.Argument(metavar="SCENARIO.yaml|NAME")] = None,
    table: Annotated[
        Path | None, typer.Option(metavar="RUNS.csv", help="A scenario a row.")
    ] = None,
    level: Annotated[
        _Level | None, typer.Option(case_sensitive=False, help="Default: the file's, else packet.")
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE.html", help="Throughput over time.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Simulate flows on a fabric, or an all-to-all on a torus."""
    from byways._net import commands

    chosen: Any = None if level is None else level.value
    if scenario is not None and table is None:
        commands.run_file(scenario, chosen, as_json=as_json, plot=plot)
    elif scenario is None and table is not None and plot is None:
        commands.run_table(table, chosen, as_json=as_json)
    else:
        raise ConfigError(
            f"give either a scenario (a YAML file, {', '.join(commands.READY)}), "
            "or --table RUNS.csv with no --plot"
        )
