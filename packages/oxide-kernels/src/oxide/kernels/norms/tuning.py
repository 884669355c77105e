"""The numbers that decide how fast softmax and the norms are. They are right with any of them."""

THREADS = 256
"""In a block, unless its rows suit another size. Each is a power of two, and at least a warp."""
WIDE_THREADS = 512
"""In a block that then has a whole row, which is faster than sharing the row in a cluster."""
MOST_BLOCKS = 8
"""In a cluster: a power of two."""

REGISTER_THREADS = {8: 2048, 16: 1536, 32: 1024}
"""On a multiprocessor, by the most elements that each holds. This limits their registers, except
on a chip that cannot hold so many."""
REGISTER_ELEMENTS = max(REGISTER_THREADS)
"""The most that a thread keeps of a row in registers. In f64 it is a quarter, or they spill."""
REGISTER_LOADS = (2, 3, 4, 6)
"""The vectors that it takes if it can: fewer are faster, and many rows are 3 * 2**n long."""
BLOCK_VECTORS = 256
"""What a block holds if its rows are short. Smaller blocks cannot be started fast enough."""
REGISTER_FILL = 0.8
"""A row that would leave its threads emptier goes to shared memory, unless it is short."""
NARROW_LOADS = 16
"""The most runs that a thread takes at once, if they are single elements."""
ROW_THREADS = 8
"""A row that would have fewer threads gives each less, so that a load takes whole sectors."""
WEIGHT_BYTES = 48
"""The weights and biases that a thread has in flight while its registers hold a row."""

PASS_BLOCKS = 3
"""On a multiprocessor, of the kernel that makes two passes: some load while others compute."""
WIDE_BLOCKS = 2
"""The same if they have `WIDE_THREADS`, and in f64, whose `exp` and division need registers."""
PASS_LOADS = 4
"""The vectors that one of its threads takes at once."""
PASS_BYTES = 256
"""It gives a row enough threads to leave each so much, if the rows fill the device."""
WIDE_ROW_BYTES = 32 * 1024
"""From this size, a row that a wide block can hold gets one, and half `PASS_BYTES` a thread."""
SHORT_BYTES = 512
"""Rows up to this size stay in registers, however they are aligned."""

COLUMN_THREADS = 32
"""The fewest lines that a block takes side by side, if they run across memory."""
FEW_COLUMN_THREADS = 8
"""The same if the blocks would not fill the device. With fewer neighbours, a line is a row."""
