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
FAULTY_LINKS = {  # none of these was used to fit the flow level
    "a spine 4x slow, 256 MB": ("link-slow spine=0 factor=4", {"flow_bytes": "256MB"}),
    "a spine 3x slow, 400 Gb/s": (
        "link-slow spine=2 factor=3",
        {"link_gbps": 400, "flow_bytes": "64MB"},
    ),
    "a spine 8x slow for a while": ("link-slow spine=0 factor=8 at=300us for=600us", {}),
    "a link 5x slow, all-to-all": (
        "link-slow leaf=0 spine=0 factor=5",
        {"hosts": 8, "hosts_per_leaf": 4, "spines": 4, "pattern": "all_to_all"},
    ),
    "a spine of two 5x slow, one flow": (
        "link-slow spine=0 factor=5",
        {"spines": 2, "pattern": None, "flows": [{"src": 0, "dst": 31}]},
    ),
    "a spine 20x slow, ring": (
        "link-slow spine=0 factor=20",
        {"hosts": 16, "hosts_per_leaf": 2, "spines": 4, "pattern": "ring"},
    ),
    "all spines 4x slow": ("link-slow factor=4", {}),
    "all links 10x slow": ("dcn-slow factor=10", {}),
}


def slowest_us(scenario):
    row, _ = measure(scenario)
    return row["fct_max_us"]


def flow_error(scenario):
    flow_us = slowest_us(replace(scenario, level="flow"))
    return flow_us / slowest_us(replace(scenario, level="packet")) - 1


def packets_against_htsim():
    errors = defaultdict(list)
    for scenario, cells in ROWS:
        slowest = slowest_us(scenario)
        above = slowest / float(cells["fct_max_us_hi"]) - 1
        below = 1 - slowest / float(cells["fct_max_us_lo"])
        errors[cells["transport"]].append(max(above, below, 0))
    print("| Transport | Rows | Furthest outside htsim's range |\n|---|---|---|")
    for transport, own in errors.items():
        print(f"| `{transport}` | {len(own)} | {max(own):.1%} |")


def long_scenarios():
    """Those whose flows last long enough to behave as fluids."""
    for scenario, cells in ROWS:
        if int(cells["flow_bytes"]) >= 16e6:
            yield scenario
            if cells["transport"] == "spray_nscc":
                yield replace(scenario, setup=replace(scenario.setup, transport=TRANSPORTS["mrc"]))
    for name, (fault, keys) in FAULTY_LINKS.items():
        faulty = {"faults": [fault], "transport": list(TRANSPORTS)}
        yield from make_scenarios(name, PERMUTATION | keys | faulty)


def flows_against_packets():
    errors = defaultdict(dict)
    for scenario in long_scenarios():
        errors[scenario.name][scenario.setup.transport.name] = f"{flow_error(scenario):+.0%}"
    print("\n| Flow against packet |", " | ".join(f"`{name}`" for name in TRANSPORTS), "|")
    print("|---" * (1 + len(TRANSPORTS)) + "|")
    for title, own in errors.items():
        print(f"| {title} |", " | ".join(own.get(name, "") for name in TRANSPORTS), "|")


def htsim_packets_per_cpu_second(binary, scenario):
    fabric = scenario.setup.fabric
    flows = scenario.transfers
    tier = "Downlink_speed_Gbps 100\nDownlink_Latency_ns 1000\nSwitch_Latency_ns 0\nRadix_Down"
    topology = f"Nodes {fabric.hosts}\nTiers 2\nPodsize {fabric.hosts}\n\n"
    topology += f"Tier 0\n{tier} {fabric.hosts_per_leaf}\nRadix_Up {fabric.spines}\n\n"
    topology += f"Tier 1\n{tier} {fabric.leaves}\n"
    traffic = f"Nodes {fabric.hosts}\nConnections {len(flows)}\n"
    rows = zip(flows.sources, flows.targets, flows.size_bytes, strict=True)
    for number, (source, target, size_bytes) in enumerate(rows, 1):
        traffic += f"{source}->{target} id {number} start 0 size {size_bytes}\n"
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
            row = measure(scenario)[0]
            theirs = htsim_packets_per_cpu_second(binary, scenario)
            ours = row["data_packets"] / row["cpu_seconds"]
            print(f"| {scenario.name} | {ours:,.0f} | {theirs:,.0f} | {ours / theirs:.0f} |")


def scale():
    start = time.monotonic()
    subprocess.run([sys.executable, "-m", "byways", "net", "full-scale"], check=True)
    peak_gb = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e6
    print(f"{time.monotonic() - start:.1f} s and {peak_gb:.2f} GB\n")


if __name__ == "__main__":
    scale()
    packets_against_htsim()
    flows_against_packets()
    if sys.argv[1:]:
        speed(sys.argv[1])
