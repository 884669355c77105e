"""The numbers that decide a scan's speed. Any that keep to the stated limits give right results."""

# scan_waves
WORKERS = 16
"""The warps that scan, at most 31. One more fetches tiles and trades totals with other blocks."""
WIDTH = 4
"""The adjacent elements that a thread handles at once: a power of two."""
MAX_ROWS = 4
"""The runs of `WIDTH` that a thread has in a tile."""
MAX_TILE_BYTES = 32 * 1024
MAX_THREAD_WORDS = 32
"""The registers that a thread's operands may take, which also bounds the size of the code."""
STAGES = 6
LAG = 3
"""The steps between totalling a tile and scanning it: from 1 to `STAGES - 2`."""
PREFETCH_STEPS = 2
"""How far ahead tiles are brought into L2 where there is no bulk copy; 0 for not at all."""

# scan_lines
LINE_THREADS = 256
LINE_ROWS = 4
"""The loads that a thread has in flight."""

# scan_strips and scan_strips_in_teams
STRIP_THREADS = 256
STRIP_BLOCKS = 3
"""The blocks that must fit on a multiprocessor."""
STRIP_THREAD_BYTES = 128
"""What a thread holds of a tile."""
STRIPS_PER_SM = 8
"""Strips are made narrower until there are so many, but not below `MIN_STRIP_BYTES`."""
MIN_STRIP_BYTES = 128
NARROW_BYTES = 128
"""Shorter rows go through shared memory, so that a warp's accesses are still adjacent."""
SHARED_EDGE_BYTES = 64
"""Unless rows start at multiples of this, neighbouring strips share some units of memory. Those
are moved twice if the strips drift apart, so a team's keep pace, and a block's are made wide."""
WIDE_STRIPS_PER_SM = 1.5
"""With this many strips as wide as a block, those that share edges need no team."""
TEAM_THREADS = 512
TEAM_THREAD_BYTES = 128
NARROW_TEAM_THREAD_BYTES = 176
TEAM_POLLED_WORDS = 9
"""The most words of the board that one thread waits for."""
TEAM_LEAST_POLLED = 3
"""A narrow strip has threads to spare, and each waits for only so many members."""
PREFETCH_BYTES = 32
"""What one prefetch instruction is trusted to bring."""

# The choice of a kernel
SMALL_SIZE = 32 * 1024
"""Up to here the launch costs more than the scan, so a call takes no scratch memory."""
SMALL_LINE = 4096
"""The most that one warp scans in a small call."""
MIN_WARP_LINE = 32
MIN_FAST_WARP_LINE = 256
WARP_LINES_PER_SM = 128
"""With this many aligned lines of at least `MIN_FAST_WARP_LINE`, a warp takes each."""
MIN_TEAM = 2
"""Fewer blocks to a strip are not worth a board and a cooperative launch."""
MIN_LONE_LINE = 1024
"""From this length, a team of one is worth it if strips share edges or are too few for blocks."""
