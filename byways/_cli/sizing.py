"""`byways estimate` and `byways plan`."""

import os
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from byways._cli.options import ConfigFile, Json, Set
from byways.cluster.config.loader import load_config, parse_assignment
from byways.cluster.errors import ConfigError

_Rank = StrEnum("_Rank", "time cost")
_Precision = StrEnum("_Precision", "bf16 int8 fp8")


def estimate(
    workload: Annotated[Path | None, typer.Argument(metavar="WORKLOAD.yaml")] = None,
    table: Annotated[
        Path | None, typer.Option(metavar="RUNS.csv", help="A workload a row.")
    ] = None,
    as_json: Json = False,
    tpu_compiler: Annotated[
        bool, typer.Option("--tpu-compiler", help="Take HBM from the real compiler, in libtpu.")
    ] = False,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="For its network section.")
    ] = None,
    assignments: Annotated[
        list[str] | None, typer.Option("--set", metavar="network.KEY=VALUE")
    ] = None,
) -> None:
    """Predict a step's time and HBM, with no Ray."""
    if (path := workload or table) is None or (workload and table):
        raise ConfigError("give either WORKLOAD.yaml or --table RUNS.csv")
    settings = list(map(parse_assignment, assignments or ()))
    for setting in settings:
        if not setting.key.startswith("network"):
            raise ConfigError(
                f"--set {setting.key}: valid here are network keys; set the rest in {path}"
            )
    network = load_config(config, settings).network
    _keep_jax_on_cpu()
    from byways._estimate import commands

    (commands.estimate_table if table else commands.estimate_file)(
        path, network, as_json, tpu_compiler
    )


def plan(
    model: Annotated[str, typer.Option(metavar="NAME", help="A preset, such as llama3.1-70b.")],
    tokens: Annotated[str, typer.Option(metavar="N", help="To train on, such as 1T.")],
    chips: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="A budget of chips.")
    ] = None,
    usd: Annotated[str | None, typer.Option(metavar="N", help="A budget of dollars.")] = None,
    chip: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME|FILE", help="A chip to try; repeat it. Default: every TPU."),
    ] = None,
    price: Annotated[
        list[str] | None, typer.Option(metavar="CHIP=USD", help="A price for a chip-hour.")
    ] = None,
    seq_len: Annotated[int, typer.Option(min=1, metavar="N")] = 8192,
    max_batch_tokens: Annotated[str, typer.Option(metavar="N", help="In one step.")] = "17M",
    precision: _Precision = _Precision.bf16,
    rank: _Rank = _Rank.time,
    failure_rate: Annotated[
        str, typer.Option(metavar="N", help="Failures of one host in a day.")
    ] = "0.0008",  # published: TPU v4 machines (Zu et al., NSDI 2024)
    config: ConfigFile = None,
    assignments: Set = None,
    as_json: Json = False,
) -> None:
    """Rank the fleets, meshes, batches and remat policies that can train a model."""
    if chips is None and usd is None:
        raise ConfigError("give a budget: --chips N, --usd N, or both")
    _keep_jax_on_cpu()
    from byways._estimate import commands, inputs
    from byways._estimate.plan import Goal

    goal = Goal(
        inputs.preset(model),
        commands.amount("--tokens", tokens),
        seq_len,
        commands.amount("--max-batch-tokens", max_batch_tokens),
        chips,
        None if usd is None else commands.amount("--usd", usd),
        precision.value,
        commands.amount("--failure-rate", failure_rate),
        load_config(config, map(parse_assignment, assignments or ())),
    )
    candidates = commands.chosen_chips(chip or (), price or ())
    commands.print_plan(model, goal, candidates, rank == _Rank.cost, as_json)


def _keep_jax_on_cpu() -> None:
    """Or JAX would look for a TPU, and an installed libtpu would ask a cloud metadata server."""
    os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="true")
