"""The price model's constants for the kernels that XLA generates."""

# Published: 4.3 ns a row on TPU7x and 4.8 ns on v6e, in two measured gathers.
GATHER_ROW_SECONDS = 4.5e-9

# Fitted to the XLA ragged dots of kernels.csv.
RAGGED_TILE_ROWS = 512  # a tile that two groups share is multiplied once for each
RAGGED_GRADIENT_PASSES = 2.25  # MXU time per useful pass, when the groups lie along the sum
# Chips whose compiler multiplies every row by every group, unless the weights are transposed.
MASKED_RAGGED_CHIPS = ("v5p",)
MASKED_RAGGED_PASSES = 1.7
MASKED_RAGGED_GRADIENT_PASSES = 1.25

# Fitted to the chunked attention of kernels.csv.
RESIDENT_SHARE = 0.5  # the most of a core's VMEM that one value may keep between kernels

# Assumed.
TOP_K_PASS_OPS = 4  # for each element, to find a row's largest and strike it out
