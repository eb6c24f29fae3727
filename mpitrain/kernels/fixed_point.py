"""The int64 numbers in which `--bitwise` sums gradients."""

FRACTION_BITS = 48
LIMIT = 2.0**14
"""Every term must be below this in magnitude. Sums have room for twice as much."""
BLOCK = 16
"""Elements whose squares are summed in float32. No shard's edge lies inside a block."""
