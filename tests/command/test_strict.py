"""What a TPU would refuse is listed, and with --strict it is refused."""

FLEET = ("--embedded", "--tpu", "v5e-16", "--shapes-only")


def test_by_default_the_run_goes_on_and_says_what_a_tpu_would_do(byways, scripts):
    run = byways("run", *FLEET, scripts / "refused.py").finish()
    assert run.stdout.split() == ["ran", "ran", "ran", str(1 + 2**-12)]
    listed = run.summary["would_fail_on_tpu"]
    assert [row["rule"] for row in listed] == ["hbm", "subslice", "complex128"]
    assert all("refused.py:" in row["source"] for row in listed)
    assert run.stderr.count("Would fail on a TPU") == 3
    assert (run.out / "report.html").read_text().count("Would fail on a TPU") == 3
    assert ["refused.py:" in line for line in run.summary["f32_matmuls"]] == [True]


def test_strict(byways, scripts):
    run = byways("run", "--strict", *FLEET, scripts / "refused.py").finish()
    statuses = [row["status"] for row in run.summary["would_fail_on_tpu"]]
    assert run.stdout.split() == [*statuses, "1.0"]
    assert (statuses[0], len(statuses), run.summary["f32_matmuls"]) == ("RESOURCE_EXHAUSTED", 3, [])


def test_compiler_flags_are_listed_as_ignored(byways, tmp_path):
    (tmp_path / "empty.py").touch()
    flags = {"LIBTPU_INIT_ARGS": "--xla_tpu_scoped_vmem_limit_kib=98304 --xla_enable_async"}
    run = byways("run", *FLEET, tmp_path / "empty.py", environment=flags).finish()
    names = ["--xla_tpu_scoped_vmem_limit_kib", "--xla_enable_async"]
    assert run.summary["ignored_libtpu_flags"] == names
    assert " ".join(names) in " ".join(run.stderr.split())
