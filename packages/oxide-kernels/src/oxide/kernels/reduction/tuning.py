"""The numbers that decide how fast a reduction is. It is right with any of them."""

from oxide.kernels.dispatch.indexing import VECTOR_BYTES

THREADS = 256
"""In a block: a power of two."""
MIN_BLOCKS = 4
"""Without this, the assembler saves registers by waiting for some loads before it starts others."""
BLOCKS_PER_SM = 24
"""Lines are cut into pieces until there are so many blocks, which is several waves of them."""

VECTOR_LOADS = 4
"""The loads that a thread has in flight, if they are whole vectors."""
NARROW_LOADS = 8
"""The same, if they are narrower."""
BATCH_BYTES = 256
"""The most that their elements may take once they are widened, or they would spill. A product
of floats needs this to be under 512."""

ROW_THREADS = 8
"""The fewest that share a row with work for them all, so that a load takes whole cache lines."""
ROW_TURNS = 4
"""A row gets as many threads as leave each about so many batches, if the rows fill the device."""
ORDERED_TURNS = 2
"""The most batches for a thread that must take adjacent ones, and so strays from its neighbours."""
LONGEST_TURNS = 256
"""The most batches for any other, which limits the rounding error of its running total."""

COLUMNS_PER_THREAD = 4
"""Each has a running total in registers."""
LARGE_STATE_BYTES = 24
"""A thread takes only one column if its running total is larger."""
COLUMN_THREADS = 32
"""The threads side by side over a wide array. Up to twice as many span a narrow one."""
FEW_COLUMN_THREADS = 8
"""The same for a small array, which needs more blocks and deeper ones."""
COLUMN_TURNS = 4
"""As `ROW_TURNS`, for a column."""

TILE_BYTES = THREADS * VECTOR_LOADS * VECTOR_BYTES
"""The short rows that a block brings into shared memory."""
MOST_TILES = 2
"""Each input has a tile, and more would leave room for too few blocks."""
SHORT_ALIGNED_BYTES = 48
SHORT_UNALIGNED_BYTES = 1024
"""The longest rows that go through shared memory, by whether they are whole vectors."""

ONE_LAUNCH_BYTES = 128 * 1024
"""A block reads this much in about the time of a second launch."""
MANY_PIECES = 256
"""More than this get a block for each line in the second launch, whatever their layout."""
SCRATCH_SHARE = 128
"""The input is at least so many times larger than the pieces' totals."""
