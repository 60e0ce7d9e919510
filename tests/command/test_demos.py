def test_the_matmul_demo(byways):
    fleet = ("--set", "ray.max_host_processes=2")
    run = byways("demo", "matmul", "--embedded", *fleet, "--", "--size", 1024).finish()
    rows = run.stdout.splitlines()[1:]
    assert [row.endswith(" 0%  matches NumPy") for row in rows] == [True, True, False]
    assert rows[2].endswith("matches NumPy")


def test_the_matmul_demos_check_fails_without_real_values(byways):
    options = ("--set", "ray.max_host_processes=2", "--shapes-only", "--", "--size", 1024)
    run = byways("demo", "matmul", "--embedded", *options).finish(1)
    assert "Not equal to tolerance" in run.stderr
