"""Rounds counts, on the host or in a kernel, and names the hardware's limits on them."""

VECTOR_BYTES = 16
"""Of the widest load or store, and of the alignment that it and TMA need."""
TMA_MAX_LENGTH = 2**31 - 2**12
"""Coordinates have 32 bits, and the last tile reaches past the edge."""


def divide_up(count: int, size: int) -> int:
    return (count + size - 1) // size


def round_up(count: int, unit: int) -> int:
    return divide_up(count, unit) * unit


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()
