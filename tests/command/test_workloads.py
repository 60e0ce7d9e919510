"""The examples that need one controller, and `byways compare`."""

import json
from functools import partial

import jax
import numpy as np
import pyarrow.parquet as pq
import pytest
from jax.sharding import Mesh

from byways import transformer
from byways.examples import rl_loop
from byways.transformer import PRESETS, Model


def test_rl_with_no_lag_equals_the_synchronous_loop(byways):
    run = byways(
        "demo", "rl", "--embedded", "--tpu", "v5e-1", "--", "--steps", 12, "--sync-chunks", 2
    )
    size, rewards = rl_loop.SMALL, []
    model = Model(PRESETS["tiny"], size.recipe, Mesh(np.array(jax.devices("cpu")[:1]), "dp"))
    state = transformer.make_init(model, rl_loop.OPTIMIZER)(np.array([1, 0], np.uint32))
    train = transformer.make_step(model, rl_loop.OPTIMIZER, rl_loop.grpo_loss)

    @jax.jit
    def sample(weights, key, prompts):
        return transformer.extend(
            model, weights, transformer.begin(model, weights, key, prompts, 4), 4
        )

    for step in range(12):
        prompts, lengths = rl_loop.problems(size, 0, step)
        draft = sample(state[0], np.array([0, step], np.uint32), prompts)
        weights, reward = jax.jit(partial(rl_loop.score, size))(draft.tokens, lengths)
        state, _ = train(state, draft.tokens, draft.likelihoods, weights)
        rewards.append(float(reward))
    assert run.finish().summary["metrics"] == {
        "reward": pytest.approx(rewards),
        "staleness": [0] * 12,
    }


@pytest.mark.long
def test_compare_shows_gpipes_bubble_and_1f1bs_lower_peak(byways, scripts, head):
    fleet = (
        "--tpu",
        "v5p-8",
        "--slices",
        3,
        "--shapes-only",
        "--set",
        "network.dcn_gbps_per_chip=1e6",
    )
    job = (
        "--model",
        "even",
        "--layers",
        6,
        "--microbatches",
        6,
        "--batch",
        192,
        "--seq-len",
        2048,
        "--steps",
        1,
    )
    vary = ("--vary", "--schedule=gpipe,1f1b", "--json")
    run = byways("compare", *fleet, *vary, scripts / "even_pipeline.py", *job, environment=head)
    result = json.loads(run.finish().stdout)
    assert "--schedule=1f1b and --schedule=gpipe tie" in result["verdicts"][0]
    assert result["cases"][0]["idle_fractions"] == pytest.approx([2 / 8] * 3, abs=0.01)
    gpipe, thrifty = (
        json.loads((run.out / f"case-{i}/summary.json").read_text())["slices"] for i in range(2)
    )
    saved_bytes = 2 * 8 * 2048 * 4096 * 2  # the inputs of two layers, for one microbatch
    spared = (gpipe[1]["hbm_peak_bytes"] - thrifty[1]["hbm_peak_bytes"]) / saved_bytes
    assert spared == 6 - 2 - 0.5  # at its peak, 1F1B holds one layer's input more
    assert "Goodput" in (run.out / "compare.html").read_text()


def test_a_second_run_compiles_nothing_and_a_damaged_entry_is_rebuilt(byways, scripts, tmp_path):
    def run():
        fleet = ("--tpu", "v5e-1", "--set", f"cache.dir={tmp_path}")
        return byways("run", "--embedded", *fleet, scripts / "shapes.py").finish()

    first = run()
    assert first.summary["cache"]["causes"] == [
        {"name": "jit_double", "cache": "miss", "cause": "it was not in the cache"},
        {
            "name": "jit_double",
            "cache": "miss",
            "cause": "argument 0 changed from int32[2] to int32[3]",
        },
    ]
    entries = sorted(tmp_path.rglob("*.val"), key=lambda path: path.stat().st_mtime_ns)
    whole_bytes = entries[-1].stat().st_size
    entries[-1].write_bytes(entries[-1].read_bytes()[: whole_bytes // 2])
    second = run()
    assert second.stdout == first.stdout == "[0 2]\n[0 2 4]\n"
    assert (second.summary["cache"]["hits"], second.summary["cache"]["misses"]) == (1, 1)
    assert second.summary["cache"]["causes"][0]["cause"] == "its cache entry was damaged"
    rebuilt = set(tmp_path.rglob("*.val")) - set(entries)
    assert [path.stat().st_size > 0.9 * whole_bytes for path in rebuilt] == [True]
    events = [pq.read_table(one.out / "events.parquet") for one in (first, second)]
    assert events[0] == events[1]


def test_compare_says_which_fleet_is_too_small(byways, tmp_path):
    (tmp_path / "large.py").write_text(
        "import jax\njax.jit(lambda: jax.numpy.ones((5, 2**15, 2**15)))().block_until_ready()"
    )
    options = ("--embedded", "--shapes-only", "--vary", "fleet.tpu=v5e-1,v6e-1")
    run = byways("compare", *options, tmp_path / "large.py").finish(1)
    assert "fleet.tpu=v5e-1, seed 0: FAILED (jit__lambda needs 20.00 GiB of HBM" in run.stderr
    assert "fleet.tpu=v6e-1, seed 0: ran" in run.stderr


def test_breakpoint_and_status_while_the_script_is_stopped(byways, tmp_path):
    (script := tmp_path / "stop.py").write_text(
        "import jax\nx = jax.device_put(41)\nbreakpoint()\nprint('on')"
    )
    run = byways("run", "--embedded", "--tpu", "v5e-1", script).until_printed("(Pdb)")
    status = byways("status", "--json", out=False).finish().stdout
    assert any(
        own["tpu"] == "v5e-1" and own["devices"][0]["hbm_bytes"] for own in json.loads(status)
    )
    run.process.communicate(b"p int(x)\ncontinue\n", 60)
    assert run.finish().stdout.endswith("(Pdb) 41\n(Pdb) on\n")


@pytest.mark.long
def test_ray_data_feeds_training(byways, head):
    run = byways("demo", "ray-data", "--tpu", "v5e-1", environment=head).finish()
    losses = run.summary["metrics"]["loss"]
    assert len(losses) == 10
    assert losses[-1] < losses[0] / 2
