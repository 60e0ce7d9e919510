"""One fleet, embedded and on Ray."""

import pyarrow.parquet as pq

FLEET = ("--tpu", "v5e-16", "--slices", 2, "--set", "ray.max_host_processes=4")
FAULTS = (
    *("--fault", "slice-down slice=1 step=3 for=1.5s"),
    *("--fault", "straggler slice=any factor=3 mtbf=3s for=1s"),
    *("--fault", "link-slow factor=50 at=7s for=2s"),
)


def test_embedded_and_on_ray_give_the_same_values_and_events(byways, scripts):
    one_by_one = ("--set", "controller.max_batch_nodes=1")
    on_ray = byways("run", *FLEET, *FAULTS, *one_by_one, scripts / "faulty.py").finish()
    embedded = byways("run", "--embedded", *FLEET, *FAULTS, scripts / "faulty.py").finish()
    assert embedded.stdout == on_ray.stdout
    assert embedded.stdout.count("DATA_LOSS") == 2
    events = [pq.read_table(run.out / "events.parquet").to_pylist() for run in (embedded, on_ray)]
    assert events[0] == events[1]
    assert {"aborted", "compute", "fault", "transfer"} <= {event["kind"] for event in events[0]}
    assert "ray=private" in on_ray.stderr
    assert on_ray.processes == embedded.processes == []


def test_hosts_on_ray_are_processes_with_the_users_home(byways, scripts, tmp_path):
    (tmp_path / "own-file").touch()
    fleet = ("--tpu", "v5e-16", "--set", "ray.max_host_processes=2")
    run = byways("run", *fleet, scripts / "hosts.py", environment={"HOME": str(tmp_path)})
    assert run.finish().stdout.splitlines() == [
        "devices in each process: [8, 8]",
        "apart from the script: True",
        "at home: True",
    ]


def test_children_never_hang_and_never_disturb_the_script(byways, scripts):
    run = byways("run", "--embedded", "--tpu", "v5e-4", scripts / "children.py").finish()
    assert run.stdout.splitlines() == [
        *["started afresh: cpu 3.0"] * 2,
        "cpu 3.0",
        "parent: tpu 16.0 16.0",
    ]
