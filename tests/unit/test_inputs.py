"""The parsers, on input as people write it and on noise."""

import contextlib
import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from byways._cli import app
from byways._estimate.commands import chosen_chips
from byways._estimate.inputs import read_table, read_workload
from byways._net import scenario as scenarios
from byways._net.scenario import make_scenarios
from byways.cluster import units
from byways.cluster.config.loader import Setting, load_config, parse_assignment, read_yaml
from byways.cluster.config.tables import read_records, read_text
from byways.cluster.errors import ConfigError
from byways.cluster.faults import parse_fault
from byways.cluster.slice_names import parse_slice
from byways.programs.protocol import side_channel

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
            lambda path: repr(scenarios.read_table(path, None)[0][0]),
            "radix,pattern,link_gbps,link_latency_us,slow_spines,slow_link_gbps\n4,ring,400,1.5,1,50",
            "slow_link_gbps;slow_spines;link_latency_us;link_gbps;pattern;radix\n"
            "50 Gbps;1.0;1,5;400G;Ring;\N{FULLWIDTH DIGIT FOUR}",
        ),
        (
            lambda path: repr(make_scenarios("", read_yaml(path))),
            "{radix: 4, pattern: ring}",
            "radix:\N{NO-BREAK SPACE}4\npattern: ring\nlevel:\n",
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
        ("fleet:\n\tslices: 2", "line 2.*spaces, not tabs"),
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
def test_noise_gets_a_message_or_a_value_that_reads_back(text):
    for fault in (text, f"slice-down slice=0 at={text}"):
        with contextlib.suppress(ConfigError):
            assert 0 <= parse_fault(fault).at_seconds <= 1e9
    for name in (text, f"v5e-{text}"):
        try:
            shape = parse_slice(name)
        except ConfigError:
            continue
        assert parse_slice(shape.name).chips == shape.chips
    for assignment in (text, f"seed={text}"):
        try:
            config = load_config(None, [parse_assignment(assignment)])
        except ConfigError:
            continue
        stored = json.loads(config.model_dump_json())
        assert load_config(None, [Setting(*item, "test") for item in stored.items()]) == config


def command(line):
    return CliRunner().invoke(app, line.split(), catch_exceptions=False)


@pytest.mark.parametrize(
    ("text", "kind", "number"),
    [
        ("50\N{MICRO SIGN}s", units.SECONDS, 50e-6),
        ("50 \N{GREEK SMALL LETTER MU}s", units.SECONDS, 50e-6),
        ("1,000,000", units.MULTIPLES, 1e6),
        ("1.000.000", units.NO_UNITS, 1e6),
        ("1,500.5", units.NO_UNITS, 1500.5),
        ("8\N{NO-BREAK SPACE}192", units.NO_UNITS, 8192),
        ("15t", units.MULTIPLES, 15e12),
        ("$50,000", units.DOLLARS, 5e4),
    ],
)
def test_a_number_that_can_mean_one_thing_is_read(text, kind, number):
    assert units.quantity(text, kind) == pytest.approx(number)


@pytest.mark.parametrize("text", ["1,89", "1,500", "1,000,00", "10\N{SUPERSCRIPT TWO}", "0", "nan"])
@pytest.mark.parametrize(
    "option", ["--price v6e=", "--usd=", "--tokens=", "--chips=", "--seq-len=", "--failure-rate="]
)
def test_an_option_that_is_no_plain_number_is_quoted(option, text):
    with pytest.raises(ConfigError, match=f"{option[:-1]} is '{text}'"):
        command(f"plan --model tiny --tokens 1B --chips 8 {option}{text}")


def test_chips_and_their_prices_take_any_spelling():
    chips = chosen_chips(["V6E", "Trillium", "GB200"], {"TPU-v6e": 1.89, "Gb200": 3})
    assert [(chip.name, chip.usd_per_hour) for chip in chips] == [("v6e", 1.89), ("gb200", 3)]


def test_one_fault_needs_no_list(written):
    fault = "link-down leaf=0 spine=0 at=50\N{GREEK SMALL LETTER MU}s"
    assert load_config(written(f"faults: {fault}")).faults == (fault,)
    [scenario] = make_scenarios("", {"radix": 4, "pattern": "ring", "faults": fault})
    assert [one.at_seconds for one in scenario.setup.faults] == [pytest.approx(50e-6)]


@pytest.mark.parametrize("measured", ["3.443 s", "3443ms", "3,4430"])
def test_a_row_changes_a_preset_as_a_file_does(measured, written):
    header = "tpu;model;seq_len;experts;measured_step_s"
    [row] = read_table(written(f"{header}\nv5e-4;mixtral-8x7b;8;4;{measured}"))
    assert row.measured_seconds == 3.443
    assert (row.workload.arch.experts, row.workload.arch.layers) == (4, 32)
    file = written("{tpu: v5e-4, model: mixtral-8x7b, seq_len: 8, experts: 4}")
    assert row.workload == read_workload(file)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# nothing yet", "empty; give at least tpu, model and seq_len"),
        ("{tpu: v5e-4, seq_len: 8, layers: 2}", "model is missing.*tiny.*or else d_model"),
        ("{tpu: v5e-4, seq_len: 8, layers: 2, model: lama}", "no model 'lama'"),
    ],
)
def test_an_incomplete_workload_is_told_what_it_lacks(text, message, written):
    with pytest.raises(ConfigError, match=message):
        read_workload(written(text))


def test_ignored_columns_are_named(written, capsys):
    read_table(written("id,tpu,model,seq_len\na,v5e-4,tiny,8"))
    assert not capsys.readouterr().err
    read_table(written("tpu,model,seq_len,num_slices,owner\nv5e-4,tiny,8,4,me"))
    assert "num_slices (did you mean slices?), owner" in capsys.readouterr().err
    table = written("radix,pattern,link_gpbs\n4,ring,400")
    stderr = command(f"net --level flow --table {table}").stderr
    assert "link_gpbs (did you mean link_gbps?)" in stderr


@given(st.text(st.characters(codec="utf-8")), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_unicode_is_never_taken_for_another_encoding(written, text, encoding):
    assert read_text(written(f"id: {text}", encoding)) == f"id: {text}"


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
def test_text_in_a_table_stays_as_written(encoding, written):
    name = "Zoë's café, 1,5 m²"
    [row] = read_table(written(f"id;tpu;model;seq_len\n{name};v5e-4;tiny;8", encoding))
    assert row.id == name


@given(st.dictionaries(st.text(), st.text() | st.integers(), min_size=1))
def test_a_call_survives_the_side_channel(call):
    dims = side_channel.encode_call(call)
    assert side_channel.decode_call(dims) == call
    assert all(0 <= dim < 2**63 for dim in dims)
