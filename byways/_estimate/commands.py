"""What `byways estimate` and `byways plan` print."""

import json
import math
import statistics
import sys
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from byways._estimate import inputs, plan, tpu_compiler
from byways._estimate.custom_chip import read_chip
from byways._estimate.result import Estimate, estimate_workload
from byways._estimate.workload import Workload
from byways._report.text import print_table
from byways.cluster.chips import CHIPS, GIB, Chip
from byways.cluster.config.schema import NetworkConfig
from byways.cluster.errors import ConfigError

_SCHEMA = 1


def estimate_file(path: Path, network: NetworkConfig, as_json: bool, compiler: bool) -> None:
    workload = inputs.read_workload(path)
    estimate = _estimate(workload, network, compiler)
    record = _record(workload, estimate)
    if as_json:
        print(json.dumps(record, indent=2))
    else:
        print(estimate)
        print(
            f"\n{record['tokens_per_second']:,.0f} tokens/s; "
            f"${record['usd_per_million_tokens']:.4g} for a million"
        )


def estimate_table(path: Path, network: NetworkConfig, as_json: bool, compiler: bool) -> None:
    records = []
    for row in inputs.read_table(path):
        record = {"id": row.id, **_record(row.workload, _estimate(row.workload, network, compiler))}
        if row.measured_seconds is not None:
            error = record["step_seconds"] / row.measured_seconds - 1
            record |= {"measured_seconds": row.measured_seconds, "error": error}
        records.append(record)
    if as_json:
        print(json.dumps(records, indent=2))
        return
    errors = [abs(record["error"]) for record in records if "error" in record]

    def cells(r: dict[str, Any]) -> list[str]:
        measured = (
            [f"{r['measured_seconds']:.3f}", f"{r['error']:+.1%}"] if "error" in r else ["", ""]
        )
        hbm = [f"{r['hbm_peak_bytes'] / GIB:.1f}", r["hbm_verdict"]]
        return [r["id"], f"{r['step_seconds']:.3f}", *(measured if errors else []), *hbm]

    titles = ["id", "predicted s", *(["measured s", "error"] if errors else []), "HBM GiB", "HBM"]
    print_table(titles, map(cells, records))
    if errors:
        print(
            f"Mean error {statistics.mean(errors):.1%}, worst {max(errors):.1%}, on {len(errors)} "
            "rows"
        )


def _estimate(workload: Workload, network: NetworkConfig, compiler: bool) -> Estimate:
    estimate = estimate_workload(workload, network)
    if not compiler:
        return estimate
    memory = tpu_compiler.workload_memory(workload)
    return replace(
        estimate,
        hbm_peak_bytes=memory.peak_bytes,
        hbm_verdict="fits" if memory.fits else "overflows",
        assumed=(*estimate.assumed, "the HBM total is the TPU compiler's; the buffers are Byways'"),
    )


def _record(workload: Workload, estimate: Estimate) -> dict[str, Any]:
    fleet, tokens_per_second = workload.fleet, workload.tokens / estimate.step_seconds
    usd_per_second = fleet.slices * fleet.shape.chips * fleet.chip.usd_per_hour / 3600
    return {
        "schema": _SCHEMA,
        **asdict(estimate),
        "fits": estimate.fits,
        "tokens_per_second": tokens_per_second,
        "usd_per_million_tokens": 1e6 * usd_per_second / tokens_per_second,
    }


def chosen_chips(names: Sequence[str], prices: Sequence[str]) -> list[Chip]:
    chips = []
    for name in dict.fromkeys(names) or CHIPS:
        if (chip := CHIPS.get(name) or read_chip(name)) is None:
            raise ConfigError(
                f"--chip {name}: valid are {', '.join(CHIPS)}, gb200, or a chip's .yaml file"
            )
        chips.append(chip)
    known, overrides = [chip.name for chip in chips], {}
    for text in prices:
        name, _, usd = text.partition("=")
        if name not in known:
            raise ConfigError(f"--price {text}: expected CHIP=USD for one of {', '.join(known)}")
        overrides[name] = amount(f"--price {name}", usd)
    return [
        replace(chip, usd_per_hour=overrides.get(chip.name, chip.usd_per_hour)) for chip in chips
    ]


def amount(option: str, text: str) -> float:
    """Reads 2.5, 1e12, 4M or 15T."""
    scale = {"K": 1e3, "M": 1e6, "B": 1e9, "G": 1e9, "T": 1e12}.get(text[-1:].upper(), 1)
    try:
        number = float((text if scale == 1 else text[:-1]).replace(",", "").lstrip("$")) * scale
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise ConfigError(
            f"{option} is {text!r}; valid is a number above 0, such as 2.5, 4M or 1e12"
        )
    return number


def print_plan(
    model: str, goal: plan.Goal, chips: list[Chip], by_cost: bool, as_json: bool
) -> None:
    tried = plan.search(
        goal, chips, lambda fleet: print(f"Trying {fleet.describe()}", file=sys.stderr)
    )
    if not tried:
        raise ConfigError(
            f"{model} surely fits none of the fleets tried, with at most "
            f"{goal.max_chips or 'any number of'} "
            f"chips and {goal.max_batch_tokens:,.0f} tokens a step; raise --chips or "
            "--max-batch-tokens"
        )
    options = [option for option in tried if option.usd <= (goal.max_usd or math.inf)]
    if not options:
        least = math.ceil(min(option.usd for option in tried))
        raise ConfigError(f"--usd is {goal.max_usd:,.0f}, but the cheapest plan costs {least:,}")
    options.sort(
        key=lambda option: (option.usd, option.hours) if by_cost else (option.hours, option.usd)
    )
    if as_json:
        print(json.dumps([_plan_record(model, option) for option in options], indent=2))
        return

    def cells(option: plan.Option) -> list[str]:
        job, estimate = option.workload, option.estimate
        name = job.fleet.shape.name + ("" if job.fleet.chip.torus_rank else " (unvalidated)")
        return [
            f"{job.fleet.slices} x {name}",
            " ".join(f"{axis}={size}" for axis, size in job.mesh().shape.items() if size > 1),
            f"{job.batch:,}",
            " ".join(job.recipe.remat_keep) or job.recipe.remat,
            f"{estimate.step_seconds:.2f}",
            f"{estimate.hbm_peak_bytes / estimate.hbm_capacity_bytes:.0%}",
            f"{option.goodput:.1%}",
            f"{option.checkpoint_seconds / 60:,.0f}",
            f"{option.hours:,.1f}",
            f"{option.usd:,.0f}",
        ]

    titles = ["fleet", "mesh", "batch", "remat", "step s", "HBM", "goodput", "save every, min"]
    print_table([*titles, "hours", "USD"], map(cells, options))


def _plan_record(model: str, option: plan.Option) -> dict[str, Any]:
    job = option.workload
    place = {
        "tpu": job.fleet.shape.name,
        "slices": job.fleet.slices,
        "ici": job.ici,
        "dcn": job.dcn,
    }
    workload = {
        "model": model,
        **place,
        "batch": job.batch,
        "seq_len": job.seq_len,
        **asdict(job.recipe),
    }
    return {
        "hours": option.hours,
        "usd": option.usd,
        "goodput": option.goodput,
        "checkpoint_seconds": option.checkpoint_seconds,
        "workload": workload,
        **_record(job, option.estimate),
    }
