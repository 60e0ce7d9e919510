"""The parsers, on input as people write it and on noise."""

import contextlib
import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from byways._estimate.inputs import read_table, read_workload
from byways._net.scenario import make_scenarios
from byways.cluster import units
from byways.cluster.config.loader import load_config, parse_assignment, read_yaml
from byways.cluster.config.tables import read_records
from byways.cluster.errors import ConfigError
from byways.cluster.faults import parse_fault
from byways.cluster.slice_names import parse_slice
from byways.proxy import side_channel

CELL = st.text("abc 1.,;\"'é", min_size=1).map(str.strip).filter(bool)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    path = tmp_path_factory.mktemp("inputs") / "file"

    def write(text, encoding="utf-8"):
        path.write_bytes(text.encode(encoding))
        return path

    return write


@given(
    st.lists(st.tuples(CELL, CELL), min_size=1, max_size=4),
    st.sampled_from(",;\t"),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from([[], [["Runs, May; final"], []]]),
)
def test_a_table_reads_the_same_in_any_dialect(written, rows, delimiter, ending, encoding, title):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator=ending).writerows(
        [*title, ["ID", " Chip"], *rows, ["", ""]]
    )
    records = read_records(written(text.getvalue(), encoding))
    assert [cells for _, cells in records] == [{"id": a, "chip": b} for a, b in rows]


@pytest.mark.parametrize(
    ("read", "plain", "casual"),
    [
        (
            load_config,
            "{fleet: {tpu: v5e-16}, network: {client_gbps: 800, dcn_latency_us: 0.001, transport: "
            "ecmp_nscc}, cache: {max_bytes: 17179869184}}",
            "Fleet:\r\n  TPU: V5E-16\r\n\r\nNetwork: {Client_Gbps: 800Gbps, dcn_latency_us: 1e-3, "
            "transport: ECMP_NSCC}\r\ncache: {max_bytes: 16 GiB}",
        ),
        (
            read_workload,
            "{model: tiny, tpu: v5e-4, seq_len: 1000, ici: {fsdp: 4}, precision: bf16}",
            "Model: Tiny\r\nTPU: V5e-4\r\nSeq_Len: 1e3\r\nICI: {FSDP: 4}\r\nprecision: BF16\r\n",
        ),
        (
            lambda path: read_table(path)[0].workload,
            "chip,topology,model,seq_len,remat\nv5e,2x2,tiny,8,full",
            "My runs\r\n\r\nChip;Topology;Model;Seq Len;Remat\r\nV5E;2X2;TINY;8.0;Full\r\n;;;;\r\n",
        ),
        (
            lambda path: repr(make_scenarios("", read_yaml(path))),
            "{radix: 4, link_gbps: 800, transport: mrc, flows: [{src: 0, dst: 1, bytes: 1048576}]}",
            "Radix: 4\r\nlink_gbps: 800 Gb/s\r\ntransport: MRC\r\nflows: [{SRC: 0, Dst: 1, bytes: "
            "1 MiB}]",
        ),
    ],
)
def test_files_as_people_write_them(read, plain, casual, written):
    assert read(written(plain)) == read(written(casual, "utf-8-sig"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("network: {client_gbps: 100 GB/s}", "bytes or bits"),
        ("cache: {max_bytes: 16 Gb}", "bits or bytes"),
        ("network: {client_gbps: '1,500'}", "1,500.*expected a number"),
        ("seed: 1\nSeed: 2", "twice"),
        ("seed: 010", "010.*leading zero"),
        ("fleet: {slices: 65}", "64"),
        ("fleet: {tpu: v5p-12288, slices: 64}", "65,536"),
        ("#" * 2**23 + "#", "8 MiB"),
        ("a: &a [1, 1]\nb: [*a, *a]", "alias"),
    ],
    ids=lambda text: text[:30],
)
def test_what_is_ambiguous_or_too_large_is_refused(text, message, written):
    with pytest.raises(ConfigError, match=message):
        load_config(written(text))


@pytest.mark.parametrize(
    ("column", "cell", "message"),
    [("batch", "8.000", "may mark thousands"), ("batch_per_devise", "2", "mean batch_per_device")],
)
def test_a_table_is_not_misread_in_silence(column, cell, message, written):
    with pytest.raises(ConfigError, match=f"line 2.*{message}"):
        read_table(written(f"tpu,model,seq_len,{column}\nv5e-4,tiny,8,{cell}"))


@given(st.floats(0, 1e9), st.sampled_from(list(units.SECONDS)), st.sampled_from(["", " "]))
def test_a_quantity_is_its_number_times_its_unit(number, unit, gap):
    assert units.quantity(f"{number!r}{gap}{unit}", units.SECONDS) == number * units.SECONDS[unit]


WORDS = "slice-down link-flap slice at for mtbf period leaf spine v5e v5p tpu7x"
WORDS += " x - : = = 0 1 16 1e999 ² s any fleet. slices [ {"


@given(st.lists(st.sampled_from([*WORDS.split(), " ", " "]) | st.text(max_size=2)).map("".join))
def test_noise_gets_a_message_and_no_crash(text):
    for parse in (
        parse_fault,
        parse_slice,
        lambda text: load_config(None, [parse_assignment(text)]),
    ):
        with contextlib.suppress(ConfigError):
            assert parse(text) == parse(text)


@given(st.integers(0, 2**40), st.dictionaries(st.text(), st.text() | st.integers(), min_size=1))
def test_a_call_survives_the_side_channel(serial, call):
    dims = side_channel.encode_call(serial, call)
    assert side_channel.decode_call(dims) == call
    assert all(0 <= dim < 2**63 for dim in dims)
