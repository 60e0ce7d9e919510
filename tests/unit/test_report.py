"""`report.html`, in headless Chromium."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from browser import Browser
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from typer.testing import CliRunner

import byways
from byways import BywaysError
from byways._cli import app
from byways._report.recorder import Recorder
from byways.cluster.config.schema import Config
from byways.cluster.network.links import Links
from byways.programs.compiler.lowering import lower
from byways.programs.cost.price import price_program
from byways.programs.journal import Compilation, JournalPage, Signature
from byways.programs.timeline.events import Event, nanoseconds

pytestmark = pytest.mark.xdist_group("report")

ROOT = Path(__file__).parents[2]
MARKUP = "</script><img src=x onerror=\"document.title='run'\"><b>&amp;"
SCOPE = MARKUP.replace("/", "")
SECOND = 10**9
TITLE_WIDTH = 140  # of a chart of lanes, in pixels
OVERFLOWING = """
import jax, jax.numpy as jnp

def sorted_rows(params):
    return jnp.sort(jnp.outer(params["<b>w"], params["<b>w"]), axis=0)[0]

held = jax.jit(lambda: jnp.zeros((2**14, 2**14)))()
dropped = jax.jit(lambda: jnp.zeros((2**15, 2**14)))()
del dropped
jax.jit(sorted_rows)({"<b>w": jnp.ones(2**16)})
"""


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if (chromium := shutil.which("chromium")) is None:
        pytest.skip("needs chromium")
    browser = Browser(chromium, tmp_path_factory.mktemp("profile"))
    yield browser
    browser.close()


def layers(weights, x):
    def layer(x, weight):
        with jax.named_scope(SCOPE):
            return jnp.tanh(x @ weight), None

    x, _ = jax.lax.scan(layer, x, weights)
    with jax.named_scope("head"):
        return x @ weights[0, :, :128]


@pytest.fixture(scope="module")
def price():
    """Of three layers whose weights are gathered over ICI."""
    config = Config(fleet={"tpu": "v5e-4"})
    mesh = byways.abstract_mesh("v5e-4", ici={"x": 4})
    arguments = [
        jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=NamedSharding(mesh, spec))
        for shape, spec in (((3, 8192, 8192), P(None, "x")), ((2**16, 8192), P("x")))
    ]
    program, _ = lower(layers, arguments)
    return price_program(program, (0, 1, 2, 3), Links(config.hardware, config.network))


@pytest.fixture(scope="module")
def folder(tmp_path_factory, price):
    """Four steps of a second each. In the last, the program also waits half of that for DCN."""
    entries = [Compilation(MARKUP, Signature(0, (), 0, 0, 0), price, ("miss",))]
    for step, dcn_ns in enumerate((0, 0, 0, SECOND // 2)):
        start_ns = step * SECOND
        end_ns = start_ns + nanoseconds(price.seconds) + dcn_ns
        details = {"program": price.program_id, "ici_ns": nanoseconds(price.ici_seconds)}
        entries += [
            Event("compute", MARKUP, start_ns, end_ns, (0,), (4,), dcn_ns=dcn_ns, **details),
            Event("span", "step", start_ns, start_ns + SECOND, labels=json.dumps({"step": step})),
        ]
    labels = json.dumps({"fault": MARKUP, "ends": True})
    entries += [
        Event("span", MARKUP, SECOND // 2, 3 * SECOND // 2),
        Event("metric", MARKUP, 0, 0, value=0.5),
        Event("fault", "slice lost", 4 * SECOND, 5 * SECOND, (1,), labels=labels),
    ]
    folder = tmp_path_factory.mktemp("run")
    recorder = Recorder(Config(fleet={"tpu": "v5e-4", "slices": 2}), False, folder)
    recorder.add(JournalPage(tuple(entries), 5 * SECOND, (0, 0), (0, 0), 0, 0, None, None))
    recorder.finish(0, MARKUP)
    return folder


@pytest.fixture(scope="module")
def opened(browser, folder):
    """Opens the page of `folder`, unless it is open."""

    def page():
        if browser.evaluate("location.href") != (folder / "report.html").as_uri():
            browser.open(folder / "report.html")
        return browser

    return page


def point(page, chart, share, y=30):
    """A point in a chart, at a share of the time in view; by default in its first lane."""
    box = page.box(f"{chart} canvas")
    return box["x"] + TITLE_WIDTH + share * (box["width"] - TITLE_WIDTH), box["y"] + y


def click(page, chart, share):
    page.drag(*[point(page, chart, share)] * 2)


def tooltips(page, chart, share):
    """Those of every bar at that time, from the top down."""
    page.box(f"{chart} canvas")
    return page.evaluate(f"""{{
      const canvas = document.querySelector("{chart} canvas");
      const tooltip = document.getElementById("tooltip");
      const box = canvas.getBoundingClientRect();
      const clientX = box.x + {TITLE_WIDTH} + {share} * (box.width - {TITLE_WIDTH});
      const found = new Set();
      for (let clientY = box.top; clientY < box.bottom; clientY += 8) {{
        canvas.dispatchEvent(new PointerEvent("pointermove", {{ clientX, clientY }}));
        if (!tooltip.hidden) found.add(tooltip.innerText);
      }}
      [...found];
    }}""")


def milliseconds(seconds):
    return f"{seconds * 1e3:.2f} ms"


def rebuild(folder):
    CliRunner().invoke(app, ["report", str(folder)], catch_exceptions=False)
    return folder / "report.html"


def test_the_figures_lead_with_their_ranges(opened, folder):
    page = opened()
    summary = json.loads((folder / "summary.json").read_text())
    step, mfu, _, goodput, cost = page.texts("dd")
    low, high = summary["step_seconds_range"]
    assert step.startswith(f"1.00 s\n{milliseconds(low)} to {high:.2f} s")
    assert mfu.startswith(f"{summary['steady_mfu']:.1%}")
    assert goodput.startswith("80.0%")
    assert cost.startswith("$0.0133")
    assert page.text("#shown") == "9 events in view."
    assert page.texts("#timeline-legend .legend > span")[:3] == [
        "steady step",
        "other step",
        MARKUP,
    ]


def test_a_step_opens_into_its_parts_operations_and_overlap(opened, price):
    page = opened()
    click(page, "#timeline", 1.5 / 5)
    assert page.text("#step-title") == "Step 1: 1.00 s"
    parts = page.text("#step-splits")
    assert f"MXU {milliseconds(price.mxu_seconds)}" in parts
    assert f"ICI {milliseconds(price.ici_seconds)}" in parts
    assert f"Idle {milliseconds(1 - price.seconds)}" in parts
    assert "Transfers that ICI limits take" in page.text("#step-overlap")

    page.drag(point(page, "#step-lanes", 0), point(page, "#step-lanes", price.seconds))
    at_once = [tooltips(page, "#step-lanes", share) for share in np.linspace(0.01, 0.99, 50)]
    names = [{text.partition(".")[0] for text in texts} for texts in at_once]
    assert any({"while", "dot_general", "all_gather"} <= each for each in names)


def test_a_step_shows_the_wait_that_its_own_run_had(opened):
    page = opened()
    click(page, "#timeline", 2.5 / 5)
    assert "DCN 0.0 us" in page.text("#step-splits")
    page.click("#next-step")
    assert page.text("#step-title").startswith("Step 3")
    assert "DCN 500.00 ms (50.0%)" in page.text("#step-splits")
    assert tooltips(page, "#step-lanes", 0.45)[-1].startswith("The core waits for DCN")


def test_operations_group_by_scope_with_shapes_and_counts(opened, price):
    page = opened()
    page.fill("#filter", "dot_general")
    scope, matmul, head = page.rows("#operations")
    assert (scope[0], head[0]) == (f"▾ {SCOPE}", "▸ head")
    assert (matmul[0], matmul[5]) == ("dot_general", "3")
    assert "bf16[8192,8192]" in matmul[8]
    assert "test_report.py:" in matmul[8]
    page.click("#operations button", "head")
    assert "-> bf16[16384,128]" in page.rows("#operations")[3][8]

    page.fill("#filter", "")
    page.fill("#grouping", "category")
    groups = {row[0][2:]: row for row in page.rows("#operations") if row[0][0] in "▾▸"}
    assert sum(float(row[2][:-1]) for row in groups.values()) == pytest.approx(100, abs=0.3)
    assert groups["collective"][1] == milliseconds(price.ici_seconds)
    page.fill("#grouping", "name scope")
    assert len(page.texts("#roofline .scatterlayer .point")) == 2


def test_names_stay_text_and_nothing_is_fetched(opened):
    page = opened()
    assert any(
        text.startswith(f"slice lost: {MARKUP}") for text in tooltips(page, "#timeline", 0.9)
    )
    assert any(text.startswith(MARKUP) for text in tooltips(page, "#timeline", 0.15))
    assert page.rows("#programs")[0][0] == MARKUP
    assert page.texts("#metrics h3") == [MARKUP]
    assert page.text("#hbm-view option").startswith(MARKUP)
    page.evaluate("Plotly.Fx.hover('roofline', [{curveNumber: 1, pointNumber: 0}])")
    assert SCOPE in page.text("#roofline .hovertext")
    assert page.texts("img, b") == []
    assert page.evaluate("document.title").startswith("Byways")
    assert {url.partition(":")[0] for url in page.requests} <= {"file", "data"}
    assert all(url.endswith("report.html") for url in page.requests if url.startswith("file"))


@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.long)])
def test_an_overflow_shows_its_buffers_and_their_lines(browser, tmp_path, strict):
    """With `--strict` the program is refused as it compiles, before any array counts."""
    options = ["--embedded", "--shapes-only", "--tpu", "v5e-1", "--out", tmp_path / "out"]
    command = [sys.executable, "-m", "byways", "run", *options, *["--strict"] * strict]
    script = OVERFLOWING.replace("2**16", "2**17") if strict else OVERFLOWING
    (tmp_path / "big.py").write_text(script)
    ended = subprocess.run(
        [*command, tmp_path / "big.py"], cwd=ROOT, capture_output=True, text=True
    )
    assert "RESOURCE_EXHAUSTED" in ended.stderr
    browser.open(tmp_path / "out" / "report.html")

    assert browser.text("h2") == "Why does it not fit?"
    assert "too much" in browser.text("#hbm-verdict")
    assert "peak, at " in browser.text("#hbm-curve .annotation-text")
    buffers = {row[2]: row for row in reversed(browser.rows("#buffers"))}
    assert buffers["Temporaries"][6].endswith("big.py:5")
    assert buffers["Arguments"][5] == "params['<b>w']"
    if strict:
        return
    summary = json.loads((tmp_path / "out" / "summary.json").read_text())
    assert summary["bottleneck"] == "HBM has no room for jit_sorted_rows."
    assert summary["step_seconds"] is None  # and not that of the programs before it
    assert buffers["Temporaries"][4] == "float32[65536,65536]"
    assert buffers["Other arrays"][0] == "1.00 GiB"
    assert buffers["Other arrays"][6].endswith("big.py:7")

    browser.fill("#hbm-view", "The run's peak")  # at which `dropped` was being made
    largest = [(row[0], row[2]) for row in browser.rows("#buffers")[:2]]
    assert largest == [("2.00 GiB", "Results"), ("1.00 GiB", "Other arrays")]
    for peak in summary["hbm_peaks"]:
        listed_bytes = sum(buffer["size_bytes"] for buffer in peak["buffers"])
        assert listed_bytes - peak["vmem_bytes"] == peak["needed_bytes"]


def test_a_folder_of_the_first_release(browser, tmp_path):
    folder = shutil.copytree(ROOT / "tests" / "release" / "stored" / "run", tmp_path / "run")
    browser.open(rebuild(folder))
    assert browser.text("#step-title").startswith("Step ")
    assert "MXU" in browser.text("#step-splits")
    assert "script.py:13" in browser.text("#operations")


@pytest.mark.long
def test_a_million_events(browser, folder, tmp_path):
    """Their lengths vary, so that they do not compress to nothing."""
    large = shutil.copytree(folder, tmp_path / "run")
    small = pq.read_table(large / "events.parquet")
    table = small.take(np.zeros(10**6, int))
    starts_ns = np.arange(10**6) * 5000
    ends_ns = starts_ns + np.random.default_rng(0).integers(3000, 4000, 10**6)
    for name, values in (("start_ns", starts_ns), ("end_ns", ends_ns), ("ici_ns", starts_ns % 999)):
        table = table.set_column(table.schema.get_field_index(name), name, pa.array(values))
    steps = small.filter(pc.field("kind") == "step")
    pq.write_table(pa.concat_tables([table, steps]), large / "events.parquet")
    page = rebuild(large)
    assert page.stat().st_size < 20e6
    browser.open(page)
    assert browser.text("#shown") == "1,000,000 events in view."

    for _ in range(2):
        browser.drag(point(browser, "#timeline", 0.5), point(browser, "#timeline", 0.51))
    in_view = int(browser.text("#shown").partition(" ")[0])
    assert in_view == pytest.approx(100, rel=0.2)
    click(browser, "#timeline", 0.5)
    assert browser.text("#step-title") == "Step 2: 1.00 s"
    browser.drag(*[point(browser, "#timeline", 0.5, y=5)] * 2, clicks=2)
    assert browser.text("#shown") == "1,000,000 events in view."


def test_a_folder_with_no_run(tmp_path):
    with pytest.raises(BywaysError, match=r"no whole run.*summary.json"):
        rebuild(tmp_path)
