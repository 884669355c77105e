"""How the hardware shuffles the 16-byte chunks of a tile in shared memory."""

CHUNK_BYTES = 16
BANK_BYTES = 128
"""One word in each memory bank."""


def swizzled(offset: int, line_bytes: int) -> int:
    """Where the byte goes that would be at `offset`, and the other way round."""
    return offset ^ (offset // BANK_BYTES % (line_bytes // CHUNK_BYTES) * CHUNK_BYTES)
