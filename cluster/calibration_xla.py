"""The price model's constants for the kernels that XLA generates."""

# Published: 4.3 ns a row on TPU7x and 4.8 ns on v6e, in two measured gathers.
GATHER_ROW_SECONDS = 4.5e-9

# Fitted to the XLA ragged dots of kernels.csv.
RAGGED_TILE_ROWS = 512  # a tile that two groups share is multiplied once for each
RAGGED_GRADIENT_PASSES = 2.25  # MXU time per useful pass, when the groups lie along the sum
RAGGED_EXPOSED_WRITES = 0.5  # the share of its result that is written while the MXU waits
# Chips whose compiler multiplies every row by every group, unless the weights are transposed.
MASKED_RAGGED_CHIPS = ("v5p",)
MASKED_RAGGED_PASSES = 1.7
MASKED_RAGGED_GRADIENT_PASSES = 1.25

# Fitted to the chunked attention of kernels.csv.
RESIDENT_SHARE = 0.5  # the most of VMEM that one value may keep between kernels
TWO_CORE_RESIDENT_BYTES = 4 * 2**20  # the same where a device has two cores; also to v5p's gates

# Fitted to the XLA rows of kernels.csv, in vector operations.
CROSS_LANE_OPS = 2048  # to end the reduction of one row, across a register's lanes
VMEM_OPS_PER_BYTE = 0.75  # for the vector unit to load or store a value that rests in VMEM

# Assumed.
TOP_K_PASS_OPS = 4  # for each element, to find a row's largest and strike it out
COLUMN_SECONDS = 1e-6  # for a factorization or a triangular solve to eliminate one column
