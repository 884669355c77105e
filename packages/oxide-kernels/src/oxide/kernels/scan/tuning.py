"""The numbers that decide a scan's speed. Any that keep to the stated limits give right results."""

from typing import Any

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
STORE_HINT: Any = None
"""For `ox.cache_hint`."""
BULK_STORES = False
"""Results leave by bulk copy too, where they can."""
CLEARS_OWN_BOARD = False
"""The kernel zeroes its board while the first tiles load. Otherwise an earlier launch does."""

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
NARROW_BYTES = 64
"""Shorter rows go through shared memory, so that a warp's accesses are still adjacent."""
TEAM_THREADS = 512
TEAM_THREAD_BYTES = 128
TEAM_VECTORS = False
"""A thread takes 16 bytes of a row. That makes the scan between threads several times larger."""
TEAM_MAX_COLUMNS = 128
TEAM_POLLED_WORDS = 9
"""The words of the board that one thread waits for."""
TEAM_PREFETCH_STEPS = 1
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
