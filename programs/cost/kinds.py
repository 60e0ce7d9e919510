"""Families of operations, by their names in `ir.Op.kind`."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# The vector unit approximates these in several steps.
TRANSCENDENTAL = _names(
    """acos acosh asin asinh atan atan2 atanh bessel_i1e cbrt cosh cosine digamma divide erf erf_inv
    erfc exponential exponential_minus_one lgamma log log_plus_one logistic polygamma power
    remainder rsqrt sine sinh sqrt tan tanh zeta"""
)
ELEMENTWISE = TRANSCENDENTAL | _names(
    """abs add and ceil clamp compare complex convert count_leading_zeros floor imag is_finite
    maximum minimum mulhi multiply negate next_after not or popcnt real reduce_precision
    round_nearest_afz round_nearest_even select shift_left shift_right_arithmetic
    shift_right_logical sign square subtract xor"""
)

# These give the same bytes another name.
VIEWS = _names(
    """bitcast_convert propagation_barrier replicated_to_unreduced reshape sharded_to_unreduced
    sharding_constraint view"""
)
SLICES = _names("all_slice dynamic_slice slice")
GENERATORS = _names("constant iota partition_id replica_id")
# These only choose which elements their user reads.
INDEXING = (
    VIEWS | SLICES | GENERATORS | _names("broadcast_in_dim concatenate pad reverse transpose")
)
FUSIBLE = ELEMENTWISE | INDEXING

MATMULS = _names("convolution dot_general ragged_dot")
REDUCTIONS = _names("reduce reduce_window select_and_scatter")
UPDATES = _names("dynamic_update_slice scatter")  # in place, on their first operand
SORTS = _names("ApproxTopK mhlo.topk sort top_k")  # by `Op.name`, since some are custom calls

# These do no work on the device.
FREE = _names("after_all create_token optimization_barrier sharding_group")

# A `halo` is the exchange of shards' edges that XLA adds and Shardy leaves out.
COLLECTIVES = _names(
    """all_gather all_reduce all_to_all collective_broadcast collective_permute halo
    ragged_all_to_all reduce_scatter"""
)
OFFLOADS = _names("to_device to_host")

# Marks operations that stand for the body of a kernel written by hand, not for what XLA generates.
HAND_SCHEDULED = "byways_hand_scheduled"
