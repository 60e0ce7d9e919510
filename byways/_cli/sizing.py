"""`byways estimate` and `byways plan`."""

import os
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from byways._cli.options import ConfigFile, Json, Set, read_amount, read_count
from byways.cluster.config.loader import load_config, parse_assignment
from byways.cluster.errors import ConfigError
from byways.cluster.units import DOLLARS, MULTIPLES, SHARE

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
    path = workload or table
    if path is None or (workload and table):
        raise ConfigError("give either WORKLOAD.yaml or --table RUNS.csv")
    settings = list(map(parse_assignment, assignments or ()))
    for setting in settings:
        if not setting.key.lower().startswith("network"):
            raise ConfigError(
                f"--set {setting.key}: valid here are network keys; set the rest in {path}"
            )
    network = load_config(config, settings).network
    _keep_jax_on_cpu()
    from byways._estimate import commands

    if table:
        commands.estimate_table(path, network, as_json=as_json, use_compiler=tpu_compiler)
    else:
        commands.estimate_file(path, network, as_json=as_json, use_compiler=tpu_compiler)


def plan(
    model: Annotated[str, typer.Option(metavar="NAME", help="A preset, such as llama3.1-70b.")],
    tokens: Annotated[str, typer.Option(metavar="N", help="To train on, such as 1T.")],
    chips: Annotated[str | None, typer.Option(metavar="N", help="A budget of chips.")] = None,
    usd: Annotated[str | None, typer.Option(metavar="N", help="A budget of dollars.")] = None,
    chip: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME|FILE", help="A chip to try; repeat it. Default: every TPU."),
    ] = None,
    price: Annotated[
        list[str] | None, typer.Option(metavar="CHIP=USD", help="A price for a chip-hour.")
    ] = None,
    seq_len: Annotated[str, typer.Option(metavar="N")] = "8192",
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
    prices = dict(map(_price, price or ()))
    _keep_jax_on_cpu()
    from byways._estimate import commands, inputs
    from byways._estimate.plan import Goal

    goal = Goal(
        arch=inputs.preset(model),
        tokens=read_amount("--tokens", tokens, MULTIPLES),
        seq_len=read_count("--seq-len", seq_len),
        max_batch_tokens=read_amount("--max-batch-tokens", max_batch_tokens, MULTIPLES),
        max_chips=None if chips is None else read_count("--chips", chips),
        max_usd=None if usd is None else read_amount("--usd", usd, DOLLARS),
        precision=precision.value,
        failures_per_host_day=read_amount("--failure-rate", failure_rate, SHARE),
        config=load_config(config, map(parse_assignment, assignments or ())),
    )
    candidates = commands.chosen_chips(chip or (), prices)
    commands.print_plan(model, goal, candidates, by_cost=rank == _Rank.cost, as_json=as_json)


def _price(text: str) -> tuple[str, float]:
    chip, equals, usd = text.partition("=")
    if not equals:
        raise ConfigError(f"--price {text}: expected CHIP=USD, as in v6e=1.89")
    return chip, read_amount(f"--price {chip}", usd, DOLLARS)


def _keep_jax_on_cpu() -> None:
    """Or JAX would look for a TPU, and an installed libtpu would ask a cloud metadata server."""
    os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="true")
