"""The constants of communication in the price model."""

# Fitted, to the multi-slice rows of training-runs.csv: the share of its own time that a slice waits
# for the slowest one, for each doubling of the slices that a program's collectives join.
SLICE_SKEW = 0.02
