"""What `byways estimate` and `byways plan` print."""

import json
import math
import statistics
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from byways._estimate import inputs, plan, tpu_compiler
from byways._estimate.custom_chip import read_chip
from byways._estimate.result import Estimate, estimate_workload
from byways._estimate.workload import Workload
from byways._report.text import print_table, with_range
from byways.cluster.chips import CHIPS, GIB, Chip
from byways.cluster.config.schema import NetworkConfig
from byways.cluster.errors import ConfigError
from byways.cluster.slice_names import chip_named

_SCHEMA = 1


def estimate_file(path: Path, network: NetworkConfig, *, as_json: bool, use_compiler: bool) -> None:
    workload = inputs.read_workload(path)
    estimate = _estimate(workload, network, use_compiler=use_compiler)
    record = _record(workload, estimate)
    if as_json:
        print(json.dumps(record, indent=2))
    else:
        print(estimate)
        print(
            f"\n{record['tokens_per_second']:,.0f} tokens/s; "
            f"${record['usd_per_million_tokens']:.4g} for a million"
        )


def estimate_table(
    path: Path, network: NetworkConfig, *, as_json: bool, use_compiler: bool
) -> None:
    records = []
    for row in inputs.read_table(path):
        estimate = _estimate(row.workload, network, use_compiler=use_compiler)
        record = {"id": row.id, **_record(row.workload, estimate)}
        if row.measured_seconds is not None:
            error = record["step_seconds"] / row.measured_seconds - 1
            record |= {"measured_seconds": row.measured_seconds, "error": error}
        records.append(record)
    if as_json:
        print(json.dumps(records, indent=2))
    else:
        _print_estimates(records)


def _print_estimates(records: Sequence[Mapping[str, Any]]) -> None:
    errors = [abs(record["error"]) for record in records if "error" in record]

    def cells(record: Mapping[str, Any]) -> list[str]:
        row = [
            record["id"],
            with_range("{:.3f}".format, record["step_seconds"], record["step_seconds_range"]),
        ]
        if "error" in record:
            row += [f"{record['measured_seconds']:.3f}", f"{record['error']:+.1%}"]
        elif errors:
            row += ["", ""]
        peak = with_range(_in_gib, record["hbm_peak_bytes"], record["hbm_peak_bytes_range"])
        return [*row, peak, record["hbm_verdict"]]

    measured_titles = ["measured s", "error"] if errors else []
    print_table(["id", "predicted s", *measured_titles, "HBM GiB", "HBM"], map(cells, records))
    if errors:
        mean = statistics.mean(errors)
        print(f"Mean error {mean:.1%}, worst {max(errors):.1%}, on {len(errors)} rows")


def _in_gib(size_bytes: float) -> str:
    return f"{size_bytes / GIB:.1f}"


def _estimate(workload: Workload, network: NetworkConfig, *, use_compiler: bool) -> Estimate:
    estimate = estimate_workload(workload, network)
    if not use_compiler:
        return estimate
    memory = tpu_compiler.workload_memory(workload)
    return replace(
        estimate,
        hbm_peak_bytes=memory.peak_bytes,
        hbm_peak_bytes_range=(memory.peak_bytes, memory.peak_bytes),
        hbm_verdict="fits" if memory.fits else "overflows",
        assumed=(*estimate.assumed, "the HBM total is the TPU compiler's; the buffers are Byways'"),
    )


def _record(workload: Workload, estimate: Estimate) -> dict[str, Any]:
    fleet = workload.fleet
    tokens_per_second = workload.tokens / estimate.step_seconds
    usd_per_second = fleet.slices * fleet.shape.chips * fleet.chip.usd_per_hour / 3600
    return {
        "schema": _SCHEMA,
        **asdict(estimate),
        "fits": estimate.fits,
        "tokens_per_second": tokens_per_second,
        "usd_per_million_tokens": 1e6 * usd_per_second / tokens_per_second,
    }


def chosen_chips(names: Sequence[str], usd_per_hour: Mapping[str, float]) -> list[Chip]:
    """The chips of `--chip`, or else every TPU, at the prices of `--price`."""
    chips = list(dict.fromkeys(map(_chip, names or list(CHIPS))))
    known = [chip.name.lower() for chip in chips]
    prices = {}
    for name, usd in usd_per_hour.items():
        key = name.strip().lower()
        if key not in known and (tpu := chip_named(name)):
            key = tpu.name
        if key not in known:
            raise ConfigError(f"--price {name}: expected CHIP=USD for one of {', '.join(known)}")
        prices[key] = usd
    return [
        replace(chip, usd_per_hour=prices.get(chip.name.lower(), chip.usd_per_hour))
        for chip in chips
    ]


def _chip(name: str) -> Chip:
    chip = chip_named(name) or read_chip(name)
    if chip is None:
        raise ConfigError(
            f"--chip {name}: valid are {', '.join(CHIPS)}, gb200, or a chip's .yaml file"
        )
    return chip


def print_plan(
    model: str, goal: plan.Goal, chips: list[Chip], *, by_cost: bool, as_json: bool
) -> None:
    options = _options_within_budget(model, goal, chips)
    if by_cost:
        options.sort(key=lambda option: (option.usd, option.hours))
    else:
        options.sort(key=lambda option: (option.hours, option.usd))
    if as_json:
        print(json.dumps([_plan_record(model, option) for option in options], indent=2))
    else:
        rows = [_plan_row(option) for option in options]
        print_table(list(rows[0]), [list(row.values()) for row in rows])


def _options_within_budget(model: str, goal: plan.Goal, chips: list[Chip]) -> list[plan.Option]:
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
    return options


def _plan_row(option: plan.Option) -> dict[str, str]:
    job = option.workload
    estimate = option.estimate
    caveat = "" if job.fleet.chip.torus_rank else " (unvalidated)"

    def hbm_share(size_bytes: float) -> str:
        return f"{size_bytes / estimate.hbm_capacity_bytes:.0%}"

    return {
        "fleet": f"{job.fleet.slices} x {job.fleet.shape.name}{caveat}",
        "mesh": " ".join(f"{axis}={size}" for axis, size in job.mesh().shape.items() if size > 1),
        "batch": f"{job.batch:,}",
        "remat": " ".join(job.recipe.remat_keep) or job.recipe.remat,
        "step s": with_range("{:.2f}".format, estimate.step_seconds, estimate.step_seconds_range),
        "HBM": with_range(hbm_share, estimate.hbm_peak_bytes, estimate.hbm_peak_bytes_range),
        "goodput": f"{option.goodput:.1%}",
        "save every, min": f"{option.checkpoint_seconds / 60:,.0f}",
        "hours": f"{option.hours:,.1f}",
        "USD": f"{option.usd:,.0f}",
    }


def _plan_record(model: str, option: plan.Option) -> dict[str, Any]:
    job = option.workload
    workload = {
        "model": model,
        "tpu": job.fleet.shape.name,
        "slices": job.fleet.slices,
        "ici": job.ici,
        "dcn": job.dcn,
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
