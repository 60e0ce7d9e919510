import itertools
import json
import math
from dataclasses import replace

import numpy as np
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from byways import BywaysError
from byways._cli import app
from byways._net.commands import measure, simulator
from byways._net.scenario import make_scenarios, read_table
from byways.cluster.config.schema import Config
from byways.cluster.faults import parse_fault
from byways.cluster.network.impairments import link_state
from byways.cluster.network.links import Traffic
from byways.cluster.network.packets import srv6, state
from byways.cluster.network.packets.build import build
from byways.cluster.network.sharing import SharedNetwork
from byways.cluster.network.torus import Torus, ring_slowdown
from byways.cluster.network.transports import TRANSPORTS

SMALL = {"hosts": 8, "hosts_per_leaf": 2, "spines": 3, "flow_bytes": 300_000}


def net(*arguments):
    arguments = ["net", *map(str, arguments), "--json"]
    return json.loads(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout)


def scenario(**keys):
    return make_scenarios("test", keys)[0]


def test_the_slowest_flow_is_near_htsims(request):
    for one, cells in read_table(request.config.rootpath / "benchmarks/data/htsim-runs.csv", None):
        if int(cells["new_data_packets"]) < 130_000:  # the benchmark runs the rest too
            margin = 0.1 if "spray" in cells["transport"] else 0.3
            low, high = float(cells["fct_max_us_lo"]), float(cells["fct_max_us_hi"])
            slowest = measure(replace(one, seeds=3))[0]["fct_max_us"]
            assert low * (1 - margin) <= slowest <= high * (1 + margin), cells


@pytest.mark.parametrize(
    "keys",
    [
        {"radix": 16, "planes": 4, "hosts": 32, "transport": "mrc"},
        {"radix": 8, "faults": ["link-down leaf=0 spine=0", "link-down leaf=1 spine=1"]},
        {"radix": 16, "hosts": 32, "faults": ["link-slow leaf=0 factor=4"]},
        {"radix": 4, "tiers": 3, "transport": "ecmp_nscc"},
        {"radix": 16, "hosts": 32, "faults": ["link-slow spine=1 factor=5"]},
        {
            "radix": 16,
            "hosts": 32,
            "faults": ["link-slow spine=1 factor=3"],
            "transport": "spray_oblivious_nscc",
        },
    ],
)
def test_the_flow_level_is_near_the_packet_level(keys):
    packet, flow = (
        measure(scenario(**keys, pattern="permutation", seeds=3, level=level))[0]
        for level in ("packet", "flow")
    )
    assert flow["fct_max_us"] == pytest.approx(packet["fct_max_us"], rel=0.1)


def test_mrc_on_htsims_rows_is_near_the_packet_level(request):
    """htsim has no MRC, so its rows are run again with MRC in place of its own spraying."""
    rows = read_table(request.config.rootpath / "benchmarks/data/htsim-runs.csv", None)
    names = {"perm128_16MB", "perm128_16MB_slow1", "incast7_victim_16MB"}
    chosen = {one.name: one for one, _ in rows if one.name in names}
    assert chosen.keys() == names
    for one in chosen.values():
        mrc = replace(one, setup=replace(one.setup, transport=TRANSPORTS["mrc"]), seeds=1)
        packet, flow = (measure(replace(mrc, level=level))[0] for level in ("packet", "flow"))
        assert flow["fct_max_us"] == pytest.approx(packet["fct_max_us"], rel=0.1), one.name


@pytest.mark.parametrize("level", ["packet", "flow"])
def test_mrc_resumes_soon_after_an_outage(level):
    keys = {"flows": [{"src": 0, "dst": 7}], "faults": ["nic-down host=0 at=10us for=5s"]}
    assert 5e6 < measure(scenario(**SMALL, **keys, level=level))[0]["fct_max_us"] < 5.11e6


def test_a_job_feels_a_slow_link_as_the_packet_level_does():
    def copy_ns(level, *faults):
        keys = {"level": level, "spines": 2, "planes": 1}
        config = Config(fleet={"tpu": "v6e-8", "slices": 2}, network=keys)
        copy = Traffic(np.arange(8), np.arange(8, 16), np.full(8, 64e6))
        return SharedNetwork(config).advance(0, {0: (copy,)}, [*map(parse_fault, faults)]).time_ns

    slow = "link-slow spine=0 factor=5"
    assert copy_ns("flow", slow) == pytest.approx(copy_ns("packet", slow), rel=0.1)
    assert copy_ns("flow", slow) > 1.2 * copy_ns("flow")


def test_the_published_builds():
    planes = scenario(radix=512, planes=8, flows=[{"src": 0, "dst": 1}]).setup.fabric
    tiers = scenario(radix=64, tiers=3, flows=[{"src": 0, "dst": 1}]).setup.fabric
    assert (planes.hosts, planes.switches, planes.most_switch_hops) == (131_072, 6144, 3)
    assert (tiers.hosts, tiers.most_switch_hops) == (65_536, 5)
    assert planes.switches / 2 / tiers.switches == pytest.approx(3 / 5)
    assert planes.optics / 2 / tiers.optics == pytest.approx(2 / 3)


@pytest.mark.parametrize("level", ["packet", "flow"])
def test_the_published_results(level):
    [whole], [short] = (net(name, "--level", level) for name in ("line-rate", "nic-port"))
    assert whole["flow_gbps"] == pytest.approx(770, rel=0.01)
    assert short["flow_gbps"] == pytest.approx(770 * 7 / 8, rel=0.02)
    mrc, roce = net("spine-reboots", "--level", level)
    assert mrc["failed_flows"] == 0
    assert mrc["fct_max_us"] < 1e4
    assert roce["fct_max_us"] > 4e6
    mrc, roce = net("incast", "--level", level)
    assert mrc["last_flow_fct_us"] < 1.03 * 16e6 * 8 / 96.2e3 < roce["last_flow_fct_us"] / 1.5


def test_a_dead_path_is_left_and_comes_back(tmp_path):
    [row] = net("dead-path", "--plot", tmp_path / "plot.html")
    assert 0 < row["drops"] < 30
    assert row["last_drop_ns"] < 600_000  # it failed at 500 us
    assert row["retired"] > row["restored"] == 0
    assert "Gb\\u002fs delivered" in (tmp_path / "plot.html").read_text()
    flap = ["link-down leaf=0 spine=0 at=50us for=200us"]
    keys = SMALL | {"flows": [{"src": 0, "dst": 7}], "flow_bytes": "32MB", "faults": flap}
    assert measure(scenario(**keys))[0]["restored"] > 0


@st.composite
def faults(draw):
    places = {"leaf": st.integers(0, 3), "spine": st.integers(0, 2), "host": st.integers(0, 7)}
    kind = draw(st.sampled_from([
        "link-down leaf={leaf} spine={spine}", "link-lossy leaf={leaf} loss=5%",
        "nic-down host={host}",
        "link-slow spine={spine} factor=8", "switch-drop spine={spine}", "switch-drop leaf={leaf}",
        "switch-reboot spine={spine}", "link-flap leaf={leaf} spine={spine} period=30us",
    ]))  # fmt: skip
    lasts = draw(st.sampled_from(["for=20us", "for=3ms"] + ["for=1e6s"] * ("flap" not in kind)))
    plane = draw(st.sampled_from(["", "plane=0", "plane=1"]))
    where = kind.format(**draw(st.fixed_dictionaries(places)))
    return f"{where} {plane} {lasts} at={draw(st.integers(0, 30))}us"


@settings(max_examples=200)
@given(st.lists(faults(), max_size=6), st.integers(0, 99))
def test_every_byte_is_placed_once_if_a_path_remains(texts, seed):
    one = scenario(**SMALL, planes=2, pattern="permutation", faults=texts, seed=seed)
    setup, flows = one.setup, one.transfers
    results = simulator("packet")(setup, flows)
    planes, paths = np.indices((2, 3)).reshape(2, -1)
    links = setup.fabric.path_links(flows.sources[:, None], flows.targets[:, None], planes, paths)
    dead = link_state(setup.fabric, setup.transport, setup.faults, 1).loss == 1
    cut_off = (dead[links] & (links >= 0)).any(axis=2).all(axis=1)
    assert results.counts["misplaced"] == 0
    assert set(results.failed) <= set(np.flatnonzero(cut_off))
    assert (results.end_seconds[cut_off & ~np.isin(range(8), results.failed)] < 1).all()


@pytest.mark.parametrize("level", ["packet", "flow"])
@pytest.mark.parametrize("transport", ["mrc", "spray_nscc", "ecmp_nscc", "ecmp_roce_pfc"])
def test_with_no_path_a_transfer_fails_clearly(transport, level, tmp_path):
    keys = {"flows": [{"src": 0, "dst": 7}], "faults": ["switch-drop leaf=3 at=10us"]}
    (tmp_path / "s.yaml").write_text(yaml.safe_dump(SMALL | keys | {"transport": transport}))
    with pytest.raises(BywaysError, match="host 0 found no working path to host 7"):
        net(tmp_path / "s.yaml", "--level", level)


def test_srv6_addresses_shift_a_usid_at_each_switch():
    one = scenario(radix=4, tiers=3, planes=2, flows=[{"src": 0, "dst": 15}])
    sim, packet = build(one.setup, one.transfers), np.zeros(1, state.PACKET)[0]
    packet["plane"], packet["path"] = 1, 3
    srv6.write_route(sim, packet, 0, 15)
    assert (
        f"{packet['address_high']:x}{packet['address_low']:x}" == "fcbbbb0048008801c801880348010801"
    )
    links = one.setup.fabric.path_links(*map(np.array, (0, 15, 1, 3)))
    for before, after in itertools.pairwise(links):
        assert srv6.next_link(sim.switches[sim.ports[before]["switch"]], packet) == after
    assert (packet["address_high"], packet["address_low"]) == (0xFCBBBB0008010000, 0)


def test_all_to_all_meets_the_bisection_bound():
    flat, cube, twisted, broken = net("moe-all-to-all")
    pair_us = 2**20 / 90e3
    for torus, links in ((flat, 32), (cube, 64)):
        assert [torus["time_us"], torus["bound_us"]] == pytest.approx(
            [128**2 / links * pair_us] * 2
        )
    assert twisted["bound_us"] <= twisted["time_us"] < cube["time_us"] / 1.3
    assert cube["bound_us"] <= broken["bound_us"] < broken["time_us"]


def test_a_failed_link_spreads_over_its_detours():
    assert ring_slowdown(Torus((16, 16, 1), (True, True, False), failed=frozenset({(0, 0)}))) == 1.5
    assert math.isclose(
        ring_slowdown(Torus((8, 8, 8), (True,) * 3, failed=frozenset({(0, 0)}))), 1.25
    )


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"radix": 16, "hosts": 129, "pattern": "ring"}, "129.*radix 16.*128"),
        (
            {"radix": 16, "oversubscription": 2, "pattern": "ring"},
            "radix 16.*valid is oversubscription 2.2",
        ),
        ({"radix": 16, "flows": [{"src": 0, "dst": 128}]}, "host 128.*0 to 127"),
        ({"radix": 16, "pattern": "ring", "faults": ["switch-drop spine=8"]}, "no spine 8"),
        ({"radix": 16, "pattern": "ring", "link_gbps": "100GB/s"}, "bytes or bits"),
        ({"radix": 512, "planes": 8, "pattern": "ring"}, "use the flow level"),
        (
            {"bytes_per_chip": 1, "tori": [{"tpu": "v5p-128", "twisted": True}]},
            "4x4x4 cannot be twisted",
        ),
    ],
)
def test_impossible_scenarios(keys, message, tmp_path):
    (tmp_path / "s.yaml").write_text(yaml.safe_dump(keys))
    with pytest.raises(BywaysError, match=message):
        net(tmp_path / "s.yaml")
