"""Families of operations, by their names in `ir.Op.kind`."""

ELEMENTWISE = frozenset(
    """abs acos acosh add and asin asinh atan atan2 atanh bessel_i1e cbrt ceil clamp compare complex
    convert cosh cosine count_leading_zeros digamma divide erf erf_inv erfc exponential
    exponential_minus_one floor imag is_finite lgamma log log_plus_one logistic maximum minimum
    mulhi multiply negate next_after not or polygamma popcnt power real reduce_precision remainder
    round_nearest_afz round_nearest_even rsqrt select shift_left shift_right_arithmetic
    shift_right_logical sign sine sinh sqrt square subtract tan tanh xor zeta""".split()  # noqa: SIM905
)

# These only choose which elements their user reads.
INDEXING = frozenset(
    """all_slice bitcast_convert broadcast_in_dim concatenate constant dynamic_slice iota pad
    reshape reverse slice transpose view""".split()  # noqa: SIM905
)

# These do no work on the device.
FREE = frozenset(
    """after_all create_token optimization_barrier partition_id propagation_barrier replica_id
    replicated_to_unreduced sharded_to_unreduced sharding_constraint sharding_group""".split()  # noqa: SIM905
)

COLLECTIVES = frozenset(
    ["all_gather", "all_reduce", "all_to_all", "collective_permute", "reduce_scatter"]
)
