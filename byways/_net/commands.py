"""Runs scenarios, and prints and plots their results."""

import json
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from byways._net import ici
from byways._net.scenario import Level, Scenario, make_scenarios, read_table
from byways._report.text import print_table
from byways.cluster.config.loader import read_yaml
from byways.cluster.errors import BywaysError, ConfigError, located
from byways.cluster.network import fluid_transfers
from byways.cluster.network.workload import Results, Setup, Transfers

READY = {path.stem: path for path in sorted((Path(__file__).parent / "scenarios").glob("*.yaml"))}
_COLUMNS = ("fct_mean_us", "fct_max_us", "flow_gbps", "failed_flows", "trims", "drops")
_ONE_BYTE = Transfers(
    sources=np.array([0]),
    targets=np.array([1]),
    size_bytes=np.array([1]),
    start_seconds=np.zeros(1),
)


def run_file(name: str, level: Level | None, *, as_json: bool, plot: Path | None) -> None:
    path = READY.get(name, Path(name))
    if not path.exists():
        raise ConfigError(f"there is no scenario {name}; valid are a YAML file, {', '.join(READY)}")
    settings = read_yaml(path)
    with located(path):
        if "tori" in settings:
            rows = ici.all_to_all_rows(settings)
            _print(rows, list(rows[0]), as_json=as_json)
            return
        if level:
            settings["level"] = level
        scenarios = make_scenarios(path.stem, settings)
    print(scenarios[0].setup.fabric.describe(), file=sys.stderr)
    runs = [measure(scenario) for scenario in scenarios]
    _print([row for row, _ in runs], ["transport", *_COLUMNS], as_json=as_json)
    if plot is not None:
        _plot(plot, scenarios, [results for _, results in runs])
    if failures := [row["error"] for row, _ in runs if row["error"]]:
        raise BywaysError("; ".join(failures))


def run_table(path: Path, level: Level | None, *, as_json: bool) -> None:
    rows = []
    for scenario, cells in read_table(path, level):
        row, _ = measure(scenario)
        if "fct_max_us" in cells:
            row["given_fct_max_us"] = cells["fct_max_us"]
        rows.append(row)
    columns = ["scenario", "transport", "fct_mean_us", "fct_max_us", "given_fct_max_us"]
    _print(rows, columns, as_json=as_json)


def simulator(level: Level) -> Callable[[Setup, Transfers], Results]:
    if level == "flow":
        return fluid_transfers.simulate
    from byways.cluster.network.packets.run import simulate

    return simulate


def measure(scenario: Scenario) -> tuple[dict[str, Any], Results]:
    """Means over the seeds, and the first seed's results."""
    simulate = simulator(scenario.level)
    setup = scenario.setup
    transfers = scenario.transfers
    if scenario.level == "packet":  # so that loading the compiled code is not timed
        simulate(replace(setup, faults=()), _ONE_BYTE)
    start_cpu_seconds = time.process_time()
    runs = [simulate(replace(setup, seed=setup.seed + i), transfers) for i in range(scenario.seeds)]
    cpu_seconds = time.process_time() - start_cpu_seconds
    times_us = 1e6 * np.array([run.end_seconds - transfers.start_seconds for run in runs])
    row = {
        "schema": 1,
        "scenario": scenario.name,
        "transport": setup.transport.name,
        "level": scenario.level,
        "fct_mean_us": times_us.mean(),
        "fct_max_us": times_us.max(axis=1).mean(),
        "flow_gbps": (8e-3 * transfers.size_bytes / times_us).mean(),
        "last_flow_fct_us": times_us[:, -1].mean(),
        "failed_flows": max(len(run.failed) for run in runs),
        "error": next((_failure(scenario, run) for run in runs if len(run.failed)), None),
        **{name: round(np.mean([run.counts[name] for run in runs])) for name in runs[0].counts},
        "cpu_seconds": cpu_seconds / len(runs),
    }
    return row, runs[0]


def _failure(scenario: Scenario, run: Results) -> str:
    flow = run.failed[0]
    transfers = scenario.transfers
    return (
        f"under {scenario.setup.transport.name}, {len(run.failed)} of {len(transfers)} flows "
        f"failed: host {transfers.sources[flow]} found no working path to host "
        f"{transfers.targets[flow]}, and ran out of retries at {run.end_seconds[flow]:.1f} s"
    )


def _print(rows: list[dict[str, Any]], columns: list[str], *, as_json: bool) -> None:
    if as_json:
        print(json.dumps(rows, indent=2))
        return
    shown = [name for name in columns if any(name in row for row in rows)] or columns
    print_table(shown, ([_cell(row.get(name, "")) for name in shown] for row in rows))


def _cell(value: object) -> str:
    return f"{value:,.1f}" if isinstance(value, float) else str(value)


def _plot(path: Path, scenarios: list[Scenario], runs: list[Results]) -> None:
    import plotly.graph_objects as go

    figure = go.Figure(layout={"title": scenarios[0].name, "showlegend": True})
    for scenario, run in zip(scenarios, runs, strict=True):
        gbps = 8e-9 * np.diff(run.delivered_bytes) / np.maximum(np.diff(run.sample_seconds), 1e-15)
        name = scenario.setup.transport.name
        figure.add_scatter(x=1e3 * run.sample_seconds, y=[*gbps, 0], name=name, line_shape="hv")
    for fault in scenarios[0].setup.faults:
        figure.add_vline(1e3 * fault.at_seconds, line_dash="dot", annotation_text=fault.kind)
    figure.update_xaxes(title="Simulated ms")
    figure.update_yaxes(title="Gb/s delivered", rangemode="tozero")
    try:
        figure.write_html(path)
    except OSError as error:
        raise ConfigError(f"--plot {path}: {error.strerror}") from None
