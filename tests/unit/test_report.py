"""`report.html`, in headless Chromium."""

import html
import os
import re
import shutil
import subprocess

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from byways import BywaysError
from byways._cli import app
from byways._report.recorder import Recorder
from byways.cluster.config.schema import Config
from byways.programs.journal import JournalPage
from byways.programs.timeline.events import Event

HOSTILE = "</script><img src=x onerror=\"document.title='run'\"><b>&amp;"
FLAGS = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
FLAGS += " --disable-component-update --disable-sync --virtual-time-budget=60000 --dump-dom"


@pytest.fixture
def folder(tmp_path):
    recorder = Recorder(Config(fleet={"tpu": "v5e-1", "slices": 2}), False, tmp_path)
    events = (
        Event("compute", HOSTILE, 0, 2 * 10**9, (0,), (1,), flops=197e12, hbm_bytes=2**33),
        Event("span", "step", 0, 2 * 10**9),
        Event("metric", HOSTILE, 0, 0, value=0.5),
        Event(
            "fault", "slice lost", 2 * 10**9, 3 * 10**9, (0,), labels='{"fault": "x", "ends": true}'
        ),
    )
    recorder.add(JournalPage(events, 4 * 10**9, (0, 0), (0, 0), 0, 0, None, None))
    recorder.finish(0, HOSTILE)
    return tmp_path


def rendered(folder, fragment=""):
    """The page's elements once its scripts have run. No host name can be looked up."""
    if (chromium := shutil.which("chromium")) is None:
        pytest.skip("needs chromium")
    command = [chromium, *FLAGS.split(), f"--user-data-dir={folder / 'profile'}"]
    command += ["--host-resolver-rules=MAP * ~NOTFOUND", *["--no-sandbox"] * (os.geteuid() == 0)]
    url = (folder / "report.html").as_uri() + fragment
    page = subprocess.run([*command, url], capture_output=True, text=True, timeout=120, check=True)
    return page.stdout.partition('<script id="data"')[0]


def test_the_figures_lead_and_names_stay_text(folder):
    page = rendered(folder)
    assert re.findall("<dd>([^<]*)", page) == ["2.00 s", "12.5%", "0.00 MiB", "50.0%", "$0.0027"]
    assert "2 events in view." in page
    assert "stroke: rgb(214, 40, 40)" in page  # the fault
    assert f"<h2>{html.escape(HOSTILE, quote=False)}</h2>" in page
    assert "<img" not in page
    assert "<title>Byways" in page


def test_a_million_events_and_zooming(folder):
    one = pq.read_table(folder / "events.parquet").take(np.zeros(10**6, int))
    starts = np.arange(10**6) * 4000
    for name, values in (("start_ns", starts), ("end_ns", starts + 3000)):
        one = one.set_column(one.schema.get_field_index(name), name, pa.array(values))
    pq.write_table(one, folder / "events.parquet")
    CliRunner().invoke(app, ["report", str(folder)], catch_exceptions=False)
    assert (folder / "report.html").stat().st_size < 20e6
    assert "1,000,000 events in view; a crowded lane" in rendered(folder)
    zoomed = rendered(folder, "#1.0000001,1.000399")
    assert "100 events in view." in zoomed
    assert zoomed.count('<g class="point">') == 100


def test_a_folder_with_no_run(tmp_path):
    with pytest.raises(BywaysError, match=r"no whole run.*summary.json"):
        CliRunner().invoke(app, ["report", str(tmp_path)], catch_exceptions=False)
