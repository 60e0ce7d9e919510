"""The constants of communication in the price model."""

# The share of its own time that a slice waits for the slowest one, for each doubling of the slices
# that a program's collectives join. Fitted, to each multi-slice row of training-runs.csv over its
# one-slice twin. It is 0.035 without the v5e rows, 0.024 without v5p and 0.025 without v4.
SLICE_SKEW = 0.025
