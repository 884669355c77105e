"""The numbers that decide how fast softmax and the norms are. They are right with any of them."""

THREADS = 256
"""In a block: a power of two, and at least a warp."""
MOST_BLOCKS = 8
"""In a cluster: a power of two."""

REGISTER_BLOCKS = 4
"""On a multiprocessor, so that some load while others compute. This limits their registers."""
REGISTER_ELEMENTS = 32
"""What a thread keeps of a row in registers. In f64 it is a quarter of that, or they spill."""
REGISTER_MEMBERS = 256
"""A row that needs more threads than this goes to shared memory, which holds more."""
REGISTER_FILL = 0.8
"""So does one that would leave its threads emptier than this, unless it is short."""
NARROW_LOADS = 16
"""The most runs that a thread takes at once, if they are single elements."""
ROW_THREADS = 8
"""A row that would have fewer threads gives each less, so that a load takes whole sectors."""
WEIGHT_BYTES = 48
"""The weights and biases that a thread has in flight while its registers hold a row."""

PASS_BLOCKS = 3
"""As `REGISTER_BLOCKS`, for the kernel that makes two passes."""
PASS_LOADS = 4
"""The vectors that one of its threads takes at once."""
PASS_BYTES = 256
"""It gives a row enough threads to leave each so much, if the rows fill the device."""
SHORT_BYTES = 512
"""Rows up to this size stay in registers, however they are aligned."""

COLUMN_THREADS = 32
"""The fewest lines that a block takes side by side, if they run across memory."""
FEW_COLUMN_THREADS = 8
"""The same if the blocks would not fill the device. With fewer neighbours, a line is a row."""
