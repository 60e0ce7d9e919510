def test_a_weight_sync_needs_room_for_both_copies(byways, scripts):
    fleet = ("--tpu", "v5e-1", "--slices", 2, "--shapes-only")
    run = byways("run", "--embedded", *fleet, scripts / "weight_sync.py").finish()
    assert run.stdout.split() == [*["RESOURCE_EXHAUSTED", "fits"] * 2, "0"]
    assert "returned zeros, not real values" in run.stderr
    assert run.summary["slices"][1]["hbm_peak_bytes"] // 2**30 == 12
    assert "was compiled 7 times" in run.summary["bottleneck"]
