"""The script starts while its fleet does, and a slow run says what it is waiting for."""

import signal
import time

import pytest


def test_a_signal_while_the_actors_start_ends_the_script_too(byways, tmp_path):
    script = tmp_path / "early.py"
    script.write_text("print('begun', flush=True)\nimport jax\njax.devices()\ninput()\n")
    run = byways("run", "--tpu", "v5e-1", script).until_printed("begun")
    run.process.send_signal(signal.SIGTERM)
    run.finish(128 + signal.SIGTERM)
    assert "Traceback" not in run.stderr
    assert run.processes == []


@pytest.mark.long
def test_the_log_names_the_program_that_keeps_the_run_waiting(byways, tmp_path):
    script = tmp_path / "endless.py"
    script.write_text(
        "import jax\n"
        "def spin(x): return jax.lax.while_loop(lambda x: x < 2, jax.numpy.cos, x)\n"
        "jax.jit(spin)(0.0).block_until_ready()\n"
    )
    run = byways("run", "--embedded", "--tpu", "v5e-1", script)
    while "Running: computing jit_spin on CPUs" not in run.stderr:  # or pytest's timeout
        assert run.process.poll() is None, run.stderr
        time.sleep(0.1)
    run.process.kill()
