"""The constants of the HBM model."""

# Fitted to the attention rows of kernels.csv: v6e keeps 49 MiB out of HBM but not 64, and TPU7x
# keeps 25 MiB but not 36.
VMEM_TEMPORARIES_SHARE = 0.4  # of VMEM, for all the values that stay there between kernels

# Fitted to the same rows for v5p, and assumed for v4. Each core of a two-core device has its own
# VMEM, so a value that both read lies in HBM.
CHIPS_WITHOUT_SHARED_VMEM = ("v4", "v5p")

# XLA stores a costly value rather than repeat it without limit. Fitted to the compiler's peaks: the
# gradients in kernels.csv repeat an exponential in 4 kernels, and a softmax's, with 5, stores it.
MOST_TRANSCENDENTAL_REPEATS = 4
