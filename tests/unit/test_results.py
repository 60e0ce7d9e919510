"""A run's results and their folder, from made-up journal pages."""

import contextlib
import gzip
import io
import json
import random
import resource
import shutil
from dataclasses import fields, replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from structlog.testing import capture_logs

from byways._report import comparison, folder
from byways._report.page import write_page
from byways._report.recorder import Recorder
from byways.cluster.config.schema import Config
from byways.cluster.errors import ConfigError
from byways.programs import journal
from byways.programs.cost.price import Price
from byways.programs.cost.schedule import Schedule
from byways.programs.graph import GangPrice
from byways.programs.timeline.events import Event

S = 10**9
CONFIG = Config(fleet={"tpu": "v5e-1", "slices": 2})
RESULTS = ["summary.json", "programs.jsonl.gz", "events.parquet", "trace.json.gz", "report.html"]
WORK = Event("compute", "train", 0, S, (0,), (1,))
PRICE = Price(
    **{field.name: 0 for field in fields(Price)}
    | {"mxu_seconds": 1, "ops": (), "unpriced": (), "assumed": (), "seconds_outside": ()}
    | {"gang": GangPrice(compute_seconds=1), "schedule": Schedule()}
)
SIGNATURE = journal.Signature(0, ("f32[4]",), devices_hash=1, shardings_hash=2, code_hash=3)
WASTED = "WASTED_PROGRESS_FROM_DISRUPTION"
UNMARKED_LOG = (
    '{"host_processes": 1, "ray": "private", "event": "Starting 1 slice", "level": "info", '
    '"timestamp": "2026-01-01T00:00:00Z"}\n'
)


def page(*entries, clock_ns=4 * S):
    return journal.JournalPage(entries, clock_ns, (7, 9), (8, 10), 2, 3, None, None)


def start(out):
    recorder = Recorder(CONFIG, False, folder.prepare_folder(out, "--out"))
    folder.append_log(out, '{"event": "first"}')
    folder.RayLog(out).write("a notice\n")
    return recorder


def run(out, *entries, clock_ns=4 * S):
    recorder = start(out)
    recorder.add(page(*entries, clock_ns=clock_ns))
    summary = recorder.finish(0, None)
    assert recorder.write_error is None
    return summary


def drawn(out):
    events = json.loads(gzip.decompress((out / "trace.json.gz").read_bytes()))["traceEvents"]
    return [event for event in events if event["ph"] == "X" and event["cat"] != "step"]


def recorded(out):
    """The journal's events, without the steps that were found in them."""
    return pq.read_table(out / "events.parquet", filters=[("kind", "!=", "step")])


def contents(out):
    return {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}


@contextlib.contextmanager
def files_limited_to(size_bytes):
    """Real writes fail, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_each_kind_of_entry_reaches_the_summary(tmp_path):
    wider = replace(SIGNATURE, argument_types=("f32[8]",))
    with capture_logs() as logs:
        summary = run(
            tmp_path,
            WORK,
            journal.Compilation("train", SIGNATURE, PRICE, ("hit", "hit")),
            journal.Compilation("train", wider, PRICE, ("hit", "miss")),
            journal.HbmWarning("train", "overflows", "first"),
            journal.HbmWarning("train", "overflows", "second"),
            journal.Unpriced("Python"),
            journal.InjectedFault("never"),
            journal.ReplacedHost("it died"),
        )
    assert json.loads((tmp_path / "summary.json").read_text()) == summary
    cause = "argument 0 changed from f32[4] to f32[8]"
    assert summary["cache"] == {
        "hits": 1,
        "misses": 1,
        "causes": [{"name": "train", "cache": "miss", "cause": cause}],
    }
    assert summary["hbm_warnings"] == [{"verdict": "overflows", "reason": "first"}]
    assert [row["hbm_peak_bytes"] for row in summary["slices"]] == [7, 9]
    assert (summary["skipped_runs"], summary["zero_reads"]) == (2, 3)
    assert (summary["unpriced"], summary["unfired_faults"]) == (["Python"], ["never"])
    assert (summary["real_failures"], summary["repeatable"]) == (["it died"], False)
    assert [log["event"] for log in logs] == ["Replacing a host, since it died"]


def test_a_fleet_that_never_started_leaves_results(tmp_path):
    assert start(tmp_path).finish(None, "no Ray")["fleet_error"] == "no Ray"
    assert all((tmp_path / name).exists() for name in RESULTS)


@pytest.mark.parametrize("name", [*RESULTS, "log.jsonl", "ray.log"])
def test_a_users_file_is_refused_before_anything_changes(tmp_path, name):
    run(tmp_path, WORK)
    (tmp_path / name).write_text('{"event": "epoch", "level": "info", "timestamp": "now"}\n')
    before = contents(tmp_path)
    with pytest.raises(ConfigError, match=f"--out .*{name}.*choose another folder"):
        folder.prepare_folder(tmp_path, "--out")
    assert contents(tmp_path) == before


def test_a_users_real_table_and_trace_are_refused(tmp_path):
    run(tmp_path, WORK)
    pq.write_table(pa.table({"loss": [1.0]}), tmp_path / "events.parquet")
    (tmp_path / "trace.json.gz").write_bytes(gzip.compress(b'{"traceEvents": []}'))
    for name in ("events.parquet", "trace.json.gz"):
        with pytest.raises(ConfigError, match=name):
            folder.prepare_folder(tmp_path, "out")
        (tmp_path / name).unlink()


def test_a_second_run_replaces_the_first_and_nothing_else(tmp_path):
    (tmp_path / "model.ckpt").write_text("weights")
    run(tmp_path, WORK)
    names = set(contents(tmp_path))
    start(tmp_path)
    assert not any((tmp_path / name).exists() for name in RESULTS)
    run(tmp_path, WORK, WORK)
    assert set(contents(tmp_path)) == names
    assert len(drawn(tmp_path)) == 2
    assert (tmp_path / "log.jsonl").read_text() == '{"event": "first"}\n'
    assert (tmp_path / "ray.log").read_text() == "a notice\n"


@pytest.mark.parametrize("kept_bytes", [0, 4, 20])
def test_an_interrupted_folder_with_no_marker_is_reused(tmp_path, kept_bytes):
    (tmp_path / "log.jsonl").write_text(UNMARKED_LOG)
    (tmp_path / "ray.log").write_text("a notice")
    (tmp_path / "events.parquet").write_bytes((b"PAR1" + bytes(20))[:kept_bytes])
    with gzip.GzipFile("trace.json.gz", "wb", fileobj=(unfinished := io.BytesIO())):
        (tmp_path / "trace.json.gz").write_bytes(unfinished.getvalue()[:kept_bytes])
    run(tmp_path, WORK)
    assert len(drawn(tmp_path)) == recorded(tmp_path).num_rows == 1


@pytest.mark.parametrize("text", ["", "mine"])
def test_what_the_script_writes_survives_beside_the_results(tmp_path, text):
    recorder = start(tmp_path)
    names = [*RESULTS, "log.jsonl", "ray.log"]
    for name in names:
        (tmp_path / name).write_text(text)
    with capture_logs() as logs:
        folder.append_log(tmp_path, "second")
        folder.append_log(tmp_path, "third")
        folder.RayLog(tmp_path)
        recorder.finish(0, None)
    assert write_page(tmp_path) == tmp_path / "byways-report.html"
    for name in names:
        assert (tmp_path / name).read_text() == text
        assert sum(f"wrote byways-{name}" in log["event"] for log in logs) == 1
    assert (tmp_path / "byways-log.jsonl").read_text() == "second\nthird\n"
    assert json.loads(folder.find_result(tmp_path, "summary.json").read_text())["schema"] == 1


@pytest.mark.parametrize("recreated", [False, True])
def test_results_survive_a_removed_folder(tmp_path, recreated):
    recorder = start(out := tmp_path / "out")
    recorder.add(page(*[WORK] * 3000))
    shutil.rmtree(out)
    folder.append_log(out, "dropped")
    if recreated:
        out.mkdir()
    recorder.add(page(WORK))
    recorder.finish(0, None)
    assert len(drawn(out)) == recorded(out).num_rows == 3001
    assert (out / "report.html").exists()
    folder.prepare_folder(out, "--out")


def test_comparisons_and_sweeps_claim_only_their_names(tmp_path):
    names = [*folder.comparison_names(1), *folder.sweep_names([3])]
    (tmp_path / "summary.json").write_text("mine")
    for _ in range(2):
        folder.prepare_folder(tmp_path, "--out", names)
        (folder.claim_subfolder(tmp_path, "seed-3") / "output.txt").write_text("never started")
        summary = run(folder.claim_subfolder(tmp_path, "case-0"), WORK)
        comparison.write_plot([comparison.row_of("a", [summary])], tmp_path / "compare.html")
        folder.write_result(tmp_path, "compare.json", b'{"schema": 1, "cases": [], "failed": []}')
    assert not list(tmp_path.glob("byways-*"))
    assert (tmp_path / "summary.json").read_text() == "mine"


def test_a_second_sweep_replaces_the_firsts_ray_log(tmp_path):
    for text in ("first", "second"):
        folder.prepare_folder(tmp_path, "--out", folder.sweep_names([3]))
        folder.RayLog(tmp_path).write(text)
    assert [path.read_text() for path in tmp_path.glob("*ray.log")] == ["second"]


@pytest.mark.parametrize("path", ["compare.json", "compare.html", "case-0/notes", "seed-3"])
def test_comparisons_and_sweeps_refuse_a_users_files(tmp_path, path):
    (tmp_path / path).parent.mkdir(exist_ok=True)
    (tmp_path / path).write_text("mine")
    names = [*folder.comparison_names(1), *folder.sweep_names([3])]
    with pytest.raises(ConfigError, match=path.partition("/")[0]):
        folder.prepare_folder(tmp_path, "--out", names)


@pytest.mark.parametrize(
    ("name", "shown"), [("a\udc80", r"a\udc80"), ("", ""), (" ", " "), ("\0é🙂\n", "\0é🙂\n")]
)
def test_odd_names(tmp_path, name, shown):
    summary = run(
        tmp_path,
        replace(WORK, name=name),
        replace(WORK, name=name, kind="transfer"),
        Event("span", name, 0, S, labels=json.dumps({name: name}, ensure_ascii=False)),
        journal.Compilation(name, SIGNATURE, PRICE, ("miss",)),
        journal.Unpriced(name),
    )
    assert recorded(tmp_path)["name"].to_pylist() == [shown] * 3
    assert list(summary["programs"]) == [summary["computations"][0]["name"]] == [shown]


def test_times_past_int64(tmp_path):
    labels = '{"fault": "x", "ends": true}'
    fault = Event("fault", "slice lost", 0, 10**30, (0,), labels=labels)
    huge = replace(WORK, flops=10**20 + 1, size_bytes=2**70)
    summary = run(tmp_path, fault, huge, Event("span", "step", 0, 2**64), clock_ns=2**65)
    assert summary["faults"][0]["end_seconds"] == pytest.approx(1e21)
    assert summary["goodput"]["fraction"] == pytest.approx(0.5)
    assert recorded(tmp_path)["end_ns"][0].as_py() == 2**63 - 1


@pytest.mark.parametrize(
    ("room_bytes", "written"), [(0, []), (20_000, RESULTS[:2]), (10**6, RESULTS[:4])]
)
def test_a_full_disk_leaves_whole_files_and_a_plain_message(tmp_path, room_bytes, written):
    recorder = start(tmp_path)
    before = set(contents(tmp_path))
    with files_limited_to(room_bytes):
        recorder.add(page(*(replace(WORK, end_ns=i**2) for i in range(9000))))
        folder.append_log(tmp_path, "x" * 2 * 10**6)
        summary = recorder.finish(0, None)
    assert summary["computations"][0]["runs"] == 9000
    assert set(contents(tmp_path)) - before == {tmp_path / name for name in written}
    for name in RESULTS:
        assert (name in recorder.write_error) == (name not in written)
    assert str(tmp_path) in recorder.write_error
    assert "Free some space" in recorder.write_error
    folder.prepare_folder(tmp_path, "--out")


def test_an_event_takes_the_first_free_lane(tmp_path):
    starts = random.Random(0).choices(range(200), k=500)
    events = [Event("span", "s", 1000 * start, 1000 * (start + 7)) for start in starts]
    run(tmp_path, *events)
    free_from = {}
    for entry in drawn(tmp_path):
        free = [thread for thread, time in free_from.items() if time <= entry["ts"]]
        assert entry["tid"] == free[0] if free else entry["tid"] not in free_from
        free_from[entry["tid"]] = entry["ts"] + entry["dur"]


def test_overlapping_events_do_not_search_every_lane(tmp_path):
    class Counted(int):
        comparisons = 0

        def __le__(self, other):
            Counted.comparisons += 1
            return int(self) <= other

    run(tmp_path, *[Event("span", "s", 0, Counted(S))] * 2000)
    assert len({entry["tid"] for entry in drawn(tmp_path)}) == 2000
    assert 0 < Counted.comparisons < 2000 * 30


def test_the_steps_that_were_found_join_the_events(tmp_path):
    run(tmp_path, WORK, replace(WORK, start_ns=2 * S, end_ns=3 * S))
    rows = pq.read_table(tmp_path / "events.parquet", filters=[("kind", "=", "step")]).to_pylist()
    assert [(row["name"], row["start_ns"], row["end_ns"]) for row in rows] == [
        ("step 0", 0, S),
        ("step 1", S, 3 * S),
    ]


def compiled(name, seconds, size=4, kernels=3):
    signature = replace(SIGNATURE, argument_types=(f"f32[{size}]",))
    price = replace(PRICE, compile_seconds=seconds, compiled_kernels=kernels)
    return journal.Compilation(name, signature, price, ("hit",))


STEPS = [replace(WORK, start_ns=i * S, end_ns=(i + 1) * S, flops=1) for i in range(4)]


@pytest.mark.parametrize(("seconds", "is_named"), [(5, False), (200, True)])
def test_a_long_compile_joins_the_bottleneck(tmp_path, seconds, is_named):
    summary = run(tmp_path, compiled("train", seconds, kernels=500), compiled("init", 1), *STEPS)
    low, high = summary["compile"]["seconds_range"]
    assert low < summary["compile"]["seconds"] == seconds + 1 < high
    assert summary["compile"]["extrapolated"] == ["train"]
    assert summary["bottleneck"].startswith("In train")
    assert ("roughly 200 s, with the most in train" in summary["bottleneck"]) == is_named


def test_a_small_program_that_is_compiled_in_each_step_is_the_bottleneck(tmp_path):
    pads = [replace(step, name="pad", start_ns=step.end_ns - 1, flops=0) for step in STEPS]
    compiles = [compiled("pad", 0.5, size) for size in range(4)]
    summary = run(tmp_path, compiled("train", 1), *compiles, *STEPS, *pads)
    assert summary["bottleneck"].startswith("pad was compiled 4 times for 4 runs")
    assert "roughly 2 s" in summary["bottleneck"]
