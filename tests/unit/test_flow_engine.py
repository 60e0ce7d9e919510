"""The flow level never beats its links, whatever the transport, the faults and the flows.

The check shares nothing with the engine's routing: a linear program looks for the best way to carry
the bytes over the fabric's real paths.
"""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linprog

from byways._net.scenario import make_scenarios
from byways.cluster.config.schema import Config
from byways.cluster.faults import parse_fault
from byways.cluster.network import fluid_transfers
from byways.cluster.network.impairments import change_times, link_state
from byways.cluster.network.links import Links, Traffic
from byways.cluster.network.sharing import SharedNetwork
from byways.cluster.network.transports import TRANSPORTS


def link_bytes(setup, start_seconds, end_seconds):
    """What each link can carry in that time."""
    changes = change_times(setup.faults, setup.transport)
    edges = [start_seconds, *(t for t in changes if start_seconds < t < end_seconds), end_seconds]
    total = 0
    for start, end in itertools.pairwise(edges):
        state = link_state(setup.fabric, setup.transport, setup.faults, start)
        total += state.speed * (state.loss < 1) * (end - start) * setup.fabric.link_gbps * 1e9 / 8
    return total


def assert_fabric_can_carry(setup, sources, targets, size_bytes, start_seconds, end_seconds):
    if not size_bytes.any():
        return
    fabric = setup.fabric
    grid = np.indices((len(sources), fabric.planes, fabric.paths_per_plane))
    flows, planes, paths = grid.reshape(3, -1)
    links = fabric.path_links(sources[flows], targets[flows], planes, paths)
    crosses = (links == np.arange(fabric.links)[:, None, None]).any(axis=2)
    belongs = flows == np.arange(len(sources))[:, None]
    unit = size_bytes.max()
    most = linprog(
        c=-np.ones(len(flows)),
        A_ub=np.vstack([crosses, belongs]),
        b_ub=np.append(link_bytes(setup, start_seconds, end_seconds), size_bytes) / unit,
    )
    assert -most.fun == pytest.approx(size_bytes.sum() / unit, rel=1e-5)


@st.composite
def faults(draw, *more_kinds):
    kind = draw(st.sampled_from([
        "link-slow factor={factor}", "link-slow spine={spine} factor={factor}",
        "link-slow leaf={leaf} spine={spine} factor={factor}", "dcn-slow factor={factor}",
        "link-slow leaf={leaf} plane=0 factor={factor}", "link-down leaf={leaf} spine={spine}",
        "link-lossy leaf={leaf} loss=30%", "switch-drop spine={spine}", "nic-down host=1 plane=0",
        "switch-reboot leaf={leaf}", "link-flap leaf={leaf} spine={spine} period=400us", *more_kinds
    ]))  # fmt: skip
    text = kind.format(
        factor=draw(st.sampled_from([2, 30, 1000])),
        leaf=draw(st.integers(0, 3)),
        spine=draw(st.integers(0, 1)),
    )
    lasts = "2ms" if "flap" in kind else draw(st.sampled_from(["100us", "5ms", "1e6s"]))
    return f"{text} at={draw(st.sampled_from([0, 20]))}us for={lasts}"


def flow_lists(ends):
    pair = st.lists(st.integers(0, ends - 1), min_size=2, max_size=2, unique=True)
    flow = st.tuples(pair, st.sampled_from([1000, 100_000, 1_000_000]), st.sampled_from([0, 30e-6]))
    return st.lists(flow, min_size=1, max_size=6)


def check_scenario(keys):
    [one] = make_scenarios("test", keys)
    flows = one.transfers
    steps = list(fluid_transfers.steps(one.setup, flows))
    assert np.isfinite(steps[-1].end_seconds).all()
    seconds = [0, *(step.seconds for step in steps)]
    unsent = [np.ones(len(flows)), *(step.unsent for step in steps)]
    # Queues fill in the first steps, which is where a sender is most likely to beat a link.
    for index in np.unique(np.geomspace(1, len(steps), 6).astype(int)):
        sent_bytes = (unsent[index - 1] - unsent[index]) * flows.size_bytes
        times = seconds[index - 1 : index + 1]
        if sent_bytes.max() > 1e-3:
            assert_fabric_can_carry(one.setup, flows.sources, flows.targets, sent_bytes, *times)


@pytest.mark.parametrize("transport", TRANSPORTS)
@settings(max_examples=15)
@given(
    fabric=st.sampled_from(
        [{"hosts": 16, "hosts_per_leaf": 4, "spines": 3}, {"radix": 4, "tiers": 3}]
    ),
    planes=st.integers(1, 2),
    texts=st.lists(faults(), max_size=4),
    flows=flow_lists(ends=16),
)
def test_no_link_carries_more_than_its_rate_in_a_scenario(transport, fabric, planes, texts, flows):
    listed = [{"src": a, "dst": b, "bytes": n, "start_seconds": t} for (a, b), n, t in flows]
    keys = {"transport": transport, "planes": planes, "faults": texts, "flows": listed}
    check_scenario(fabric | keys)


def test_two_leaves_with_one_spine_in_common_share_its_one_link():
    down = ["link-down leaf=0 spine=0", "link-down leaf=1 spine=1"]
    flows = [{"src": host, "dst": 4 + host} for host in range(4)]
    check_scenario({"hosts": 8, "hosts_per_leaf": 4, "spines": 3, "faults": down, "flows": flows})


def two_slices(**network):
    keys = {"spines": 2, "hosts_per_leaf": 2} | network
    return Config(fleet={"tpu": "v5e-16", "slices": 2}, network=keys)


def copy(source, target, size_bytes):
    return (Traffic(np.array([source]), np.array([target]), np.array([float(size_bytes)])),)


def end_seconds(config, changes, texts=()):
    """When each flow arrives, given each change of the flows as (seconds, flow, traffic)."""
    network = SharedNetwork(config)
    forecast = network.advance(0, {}, [parse_fault(text) for text in texts])
    ends = {}
    for seconds, flow, traffic in [*changes, (np.inf, None, None)]:
        while forecast and forecast.time_ns <= seconds * 1e9:
            ends |= dict.fromkeys({*forecast.flows} - {*forecast.failed}, forecast.time_ns / 1e9)
            forecast = network.advance(forecast.time_ns, {})
        if flow is not None:
            forecast = network.advance(round(seconds * 1e9), {flow: traffic})
    return ends


@pytest.mark.parametrize("transport", TRANSPORTS)
@settings(max_examples=10)
@given(
    texts=st.lists(faults("dcn-partition slice=1", "dcn-slow slice=0 factor=9"), max_size=3),
    flows=flow_lists(ends=32),
)
def test_no_link_carries_more_than_its_rate_in_a_job(transport, texts, flows):
    config = two_slices(transport=transport, dcn_latency_us=0, ici_hop_latency_us=0)
    links = Links(config.hardware, config.network, tuple(map(parse_fault, texts)))
    flows = sorted(flows, key=lambda flow: flow[2])
    changes = [(start, i, copy(*pair, size)) for i, (pair, size, start) in enumerate(flows)]
    ends = end_seconds(config, changes, texts)
    for start, end in itertools.product({flow[2] for flow in flows}, {*ends.values()}):
        inside = [part for t, i, [part] in changes if start <= t and ends.get(i, np.inf) <= end]
        if inside:
            end += 1e-9  # it was rounded
            assert links.load(*inside, with_fabric=False).busy_seconds.max() <= end - start
            pairs = links.dcn.host_pairs(*links.dcn_pieces(*inside))
            assert_fabric_can_carry(links.dcn.setup, *pairs, start, end)


def test_transfers_share_a_slow_link_as_at_the_packet_level():
    def slowest_seconds(level, flows):
        changes = [(0, i, copy(4 * i, 16 + 4 * i, 64e6)) for i in range(flows)]
        config = two_slices(level=level, planes=1, dcn_latency_us=4)
        return max(end_seconds(config, changes, ["link-slow spine=0 factor=5"]).values())

    together = slowest_seconds("flow", 2)
    assert together == pytest.approx(slowest_seconds("packet", 2), rel=0.15)
    assert together > 1.5 * slowest_seconds("flow", 1)


@pytest.mark.parametrize("level", ["flow", "packet"])
def test_a_cancelled_flow_frees_its_links(level):
    config = two_slices(level=level, dcn_latency_us=4)
    first = (0, 0, copy(0, 16, 40e6))
    alone = end_seconds(config, [first])[0]
    ends = end_seconds(config, [first, (0, 1, copy(1, 17, 400e6)), (alone / 2, 1, ())])
    assert ends == {0: pytest.approx(1.25 * alone, rel=0.05)}


def test_a_repeated_burst_takes_as_long_again_until_the_links_change():
    changes = [
        (step + i * 1e-4, 2 * step + i, copy(i, 16, 1e7)) for step in range(4) for i in (0, 1)
    ]
    ends = end_seconds(two_slices(), changes, ["dcn-slow factor=4 at=2.0005s"])
    first, second, struck, slow = (ends[2 * step + 1] - step for step in range(4))
    assert second == pytest.approx(first)
    assert first < struck < slow == pytest.approx(4 * first, rel=0.05)
