def test_the_matmul_demo_and_shapes_only(byways, head):
    fleet = ("matmul", "--set", "ray.max_host_processes=2")
    real = byways("demo", *fleet, "--", "--size", 1024, environment=head)
    hollow = byways("demo", *fleet, "--shapes-only", "--", "--size", 1024, environment=head)
    rows = real.finish().stdout.splitlines()[1:]
    assert [row.endswith(" 0%  matches NumPy") for row in rows] == [True, True, False]
    assert "Mismatched elements" in hollow.finish(1).stderr  # it read zeros, and says so
    assert "returned zeros, not real values" in hollow.stderr
