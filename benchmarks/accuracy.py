"""Prints each published training run and microbenchmark beside its prediction, with no refit."""

from published import microbenchmarks, summarize, training_runs

from byways.programs.cost.capacity import verdict

runs = training_runs()
micro = microbenchmarks()
errors = {case.id: case.seconds() / case.measured_seconds - 1 for case in runs + micro}

print("| Measurements | Rows | Mean error | Worst |\n|---|---|---|---|")
for group in dict.fromkeys(case.group for case in runs + micro):
    print(f"| {group} | {summarize([errors[c.id] for c in runs + micro if c.group == group])} |")

print("\n| Training run | Measured, s | Error | HBM used | Verdict |\n|---|---|---|---|---|")
for case in runs:
    chip = case.fleet.chip
    memory = case.price(chip.tuning).memory
    used = f"{memory.peak_bytes / chip.usable_hbm_bytes:.0%}"
    fits = verdict(memory.peak_bytes, memory.temporary_bytes, chip.usable_hbm_bytes)
    print(f"| {case.id} | {case.measured_seconds:.2f} | {errors[case.id]:+.1%} | {used} | {fits} |")

print("\n| Microbenchmark | Measured, us | Error |\n|---|---|---|")
for case in micro:
    print(f"| {case.id} | {1e6 * case.measured_seconds:,.1f} | {errors[case.id]:+.1%} |")
