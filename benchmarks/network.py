"""The packet level against htsim's results, the flow level against it, and their speeds.

python benchmarks/network.py [PATH/TO/htsim_uec]
"""

import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from byways._net.commands import measure
from byways._net.scenario import make_scenarios, read_table
from byways.cluster.network.transports import TRANSPORTS

ROWS = read_table(Path(__file__).parent / "data" / "htsim-runs.csv", "packet")
HTSIM_OPTIONS = (
    "-sender_cc_only -sender_cc_algo nscc -mtu 4160 -q 29 -ecn 6 24 -load_balancing_algo bitmap "
    "-paths 128 -strat ecmp_host -linkspeed 100000 -end 50000"
)

PERMUTATION = {"hosts": 32, "hosts_per_leaf": 8, "spines": 8, "pattern": "permutation", "seeds": 3}
SLOW_LINKS = {  # none of these was used to fit the flow level
    "a spine 4x slow, 256 MB": ("spine=0 factor=4", {"flow_bytes": "256MB"}),
    "a spine 3x slow, 400 Gb/s": ("spine=2 factor=3", {"link_gbps": 400, "flow_bytes": "64MB"}),
    "a spine 8x slow for a while": ("spine=0 factor=8 at=300us for=600us", {}),
    "a link 5x slow, all-to-all": (
        "leaf=0 spine=0 factor=5",
        {"hosts": 8, "hosts_per_leaf": 4, "spines": 4, "pattern": "all_to_all"},
    ),
    "a spine of two 5x slow, one flow": (
        "spine=0 factor=5",
        {"spines": 2, "pattern": None, "flows": [{"src": 0, "dst": 31}]},
    ),
    "a spine 20x slow, ring": (
        "spine=0 factor=20",
        {"hosts": 16, "hosts_per_leaf": 2, "spines": 4, "pattern": "ring"},
    ),
}


def flow_error(scenario):
    packet, flow = (measure(replace(scenario, level=x))[0] for x in ("packet", "flow"))
    return flow["fct_max_us"] / packet["fct_max_us"] - 1


def accuracy():
    outside, apart = defaultdict(list), defaultdict(dict)
    for scenario, cells in ROWS:
        transport, slowest = cells["transport"], measure(scenario)[0]["fct_max_us"]
        low, high = float(cells["fct_max_us_lo"]), float(cells["fct_max_us_hi"])
        outside[transport].append(max(slowest / high - 1, 1 - slowest / low, 0))
        if int(cells["flow_bytes"]) < 16e6:
            continue
        variants = [scenario]
        if transport == "spray_nscc":
            mrc = replace(scenario.setup, transport=TRANSPORTS["mrc"])
            variants.append(replace(scenario, setup=mrc))
        for one in variants:
            apart[scenario.name][one.setup.transport.name] = flow_error(one)
    for name, (fault, keys) in SLOW_LINKS.items():
        faulty = {"faults": [f"link-slow {fault}"], "transport": list(TRANSPORTS)}
        for one in make_scenarios(name, PERMUTATION | keys | faulty):
            apart[name][one.setup.transport.name] = flow_error(one)
    print("| Transport | Rows | Furthest outside htsim's range |\n|---|---|---|")
    for transport, errors in outside.items():
        print(f"| `{transport}` | {len(errors)} | {max(errors):.1%} |")
    print(
        "\n| Flow against packet |",
        " | ".join(f"`{t}`" for t in TRANSPORTS),
        "|\n" + "|---" * 6 + "|",
    )
    for name, errors in apart.items():
        print(
            f"| {name} |",
            " | ".join(f"{errors[t]:+.0%}" if t in errors else "" for t in TRANSPORTS),
            "|",
        )


def htsim_packets_per_cpu_second(binary, scenario):
    fabric, flows = scenario.setup.fabric, scenario.transfers
    tier = "Downlink_speed_Gbps 100\nDownlink_Latency_ns 1000\nSwitch_Latency_ns 0\nRadix_Down"
    topology = f"Nodes {fabric.hosts}\nTiers 2\nPodsize {fabric.hosts}\n\n"
    topology += f"Tier 0\n{tier} {fabric.hosts_per_leaf}\nRadix_Up {fabric.spines}\n\n"
    topology += f"Tier 1\n{tier} {fabric.leaves}\n"
    traffic = f"Nodes {fabric.hosts}\nConnections {len(flows)}\n"
    for i, (a, b, size) in enumerate(
        zip(flows.sources, flows.targets, flows.size_bytes, strict=True)
    ):
        traffic += f"{a}->{b} id {i + 1} start 0 size {size}\n"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "topo").write_text(topology)
        Path(folder, "tm").write_text(traffic)
        before = os.times().children_user
        command = [Path(binary).resolve(), "-topo", "topo", "-tm", "tm", *HTSIM_OPTIONS.split()]
        output = subprocess.run(
            command, cwd=folder, check=True, capture_output=True, text=True
        ).stdout
    new, resent = re.search(r"New: (\d+) Rtx: (\d+)", output).groups()
    return (int(new) + int(resent)) / (os.times().children_user - before)


def speed(binary):
    print("\n| Packets per CPU second | Byways | htsim | Ratio |\n|---|---|---|---|")
    for scenario, cells in ROWS:
        if scenario.name in ("perm128_16MB", "perm1024_2MB") and cells["transport"] == "spray_nscc":
            row, theirs = measure(scenario)[0], htsim_packets_per_cpu_second(binary, scenario)
            ours = row["data_packets"] / row["cpu_seconds"]
            print(f"| {scenario.name} | {ours:,.0f} | {theirs:,.0f} | {ours / theirs:.0f} |")


def scale():
    start = time.monotonic()
    subprocess.run([sys.executable, "-m", "byways", "net", "full-scale"], check=True)
    peak_gb = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e6
    print(f"{time.monotonic() - start:.1f} s and {peak_gb:.2f} GB\n")


if __name__ == "__main__":
    scale()
    accuracy()
    if sys.argv[1:]:
        speed(sys.argv[1])
