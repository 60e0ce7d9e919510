"""The constants of communication in the price model."""

# The share of its own time that a slice waits for the slowest one, for each doubling of the slices
# that a program's collectives join. Fitted, to each multi-slice row of training-runs.csv over its
# one-slice twin. It is 0.035 without the v5e rows, 0.024 without v5p and 0.025 without v4.
SLICE_SKEW = 0.025

# The share of PCIe's nominal rate that a copy reaches. Fitted for v6e, to the two 5 GiB copies in
# `benchmarks/transfers.py`, and assumed the same for TPU7x. Other chips' rates are used as given.
PCIE_EFFICIENCY = {"v6e": 0.9, "tpu7x": 0.9}

# As `Tuning.overlap`, for host offloads on chips where they differ from collectives. Fitted, to the
# three v5p runs that offload; any two of them give the same. Their compiler flags are not recorded,
# so this may describe those flags rather than the chip.
OFFLOAD_OVERLAP = {"v5p": 0.0}
