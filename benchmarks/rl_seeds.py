"""Runs the RL demo on five seeds, with and without lag, and prints where its reward ends."""

import statistics

from harness import summary_of

print("seed  lag  first 5 steps  last 5 steps  most staleness  wall seconds")
for seed in range(5):
    for lag in (0, 2):
        summary = summary_of(f"demo rl --seed {seed} -- --off-policy-steps {lag}")
        rewards = summary["metrics"]["reward"]
        staleness = max(summary["metrics"]["staleness"])
        first, last = statistics.mean(rewards[:5]), statistics.mean(rewards[-5:])
        figures = f"{first:14.2f} {last:13.2f} {staleness:15.0f} {summary['wall_seconds']:13.0f}"
        print(f"{seed:4} {lag:4} {figures}", flush=True)
