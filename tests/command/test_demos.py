def test_the_matmul_demo(byways, head):
    fleet = ("--set", "ray.max_host_processes=2")
    run = byways("demo", "matmul", *fleet, "--", "--size", 1024, environment=head).finish()
    rows = run.stdout.splitlines()[1:]
    assert [row.endswith(" 0%  matches NumPy") for row in rows] == [True, True, False]
    assert rows[2].endswith("matches NumPy")
