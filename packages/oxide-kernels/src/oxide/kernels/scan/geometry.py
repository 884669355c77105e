"""Cuts a scan down columns into strips and tiles."""

import functools
from typing import NamedTuple

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.collective.tile_status import count_words
from oxide.kernels.dispatch.indexing import VECTOR_BYTES, divide_up, power_of_two
from oxide.kernels.scan import tuning
from oxide.kernels.scan.problem import Problem
from oxide.kernels.scan.strip import StripShape

_MAX_VECTOR = 4
_SECTOR_BYTES = 32
_REGISTER_BYTES = 4
_SCRATCH_SHARE = 128


class Cut(NamedTuple):
    shape: StripShape
    strips: int
    members: int = 1
    """The blocks that share a strip."""
    reach: int = 0


def has_wide_strips(problem: Problem, device: rt.DeviceInfo) -> bool:
    """Whether blocks can have few edges to share, and still fill the device."""
    strips = problem.lines / tuning.STRIP_THREADS
    return problem.shares_edges and strips >= tuning.WIDE_STRIPS_PER_SM * device.sm_count


def for_blocks(problem: Problem, device: rt.DeviceInfo) -> Cut:
    """Strips as wide as still fill the device, and no narrower than their length can use."""
    threads = tuning.STRIP_THREADS
    shape = _shape(problem, device, threads, tuning.STRIP_THREAD_BYTES, is_team=False)
    columns, lanes = problem.lines // shape.vector, threads
    fewest = tuning.MIN_STRIP_BYTES // (shape.vector * problem.results[0].dtype.itemsize)
    if has_wide_strips(problem, device):
        fewest = threads // shape.vector
    while (
        lanes > max(fewest, 1)
        and columns < lanes * device.sm_count * tuning.STRIPS_PER_SM
        and threads // lanes * shape.depth < problem.length
    ):
        lanes //= 2
    # Each number of lanes is compiled apart, so only narrow strips have just as many as columns.
    lanes = shape.lanes if shape.is_narrow else min(lanes, power_of_two(columns))
    return Cut(shape._replace(lanes=lanes), divide_up(columns, lanes))


def for_teams(problem: Problem, device: rt.DeviceInfo, blocks: int) -> Cut | None:
    """The strips that keep the most threads busy, if so many `blocks` are enough for any."""
    shape = _shape(problem, device, tuning.TEAM_THREADS, tuning.TEAM_THREAD_BYTES, is_team=True)
    words = count_words(problem.rule.identity)
    # Each thread has two posts, and its rows of two tiles.
    if tuning.TEAM_THREADS * 2 * (1 + shape.depth) * 4 * words > device.max_shared_bytes:
        return None
    sector = max(1, _SECTOR_BYTES // problem.results[0].dtype.itemsize)
    # The board has two entries of 8 bytes for each word of each lane.
    room = sum(x.size * x.dtype.itemsize for x in problem.inputs) // _SCRATCH_SHARE
    widest = min(max(room // (16 * words * blocks), 2 * ox.warp.size), tuning.TEAM_THREADS)
    widths = range(sector, widest + 1, sector)
    return _best_teams(shape, problem.lines, problem.length, widths, words, blocks)


@functools.lru_cache(256)
def _best_teams(
    shape: StripShape, columns: int, length: int, widths: range, words: int, blocks: int
) -> Cut | None:
    reach, best, most = divide_up(tuning.TEAM_POLLED_WORDS, words), None, 0.0
    for lanes in [shape.lanes] if shape.is_narrow else widths:
        cut = shape._replace(lanes=lanes)
        strips, chunks = divide_up(columns, lanes), cut.chunks(tuning.TEAM_THREADS)
        members = min(blocks // strips, chunks * reach, divide_up(length, chunks * shape.depth))
        # A warp that has a part of two rows touches more lines of the cache.
        is_tidy = lanes % ox.warp.size == 0 or strips == 1
        waste = 1 if is_tidy else 1.1 + ox.warp.size / lanes / 4
        if (busy := columns * members * chunks / waste) > most:
            needed = blocks // strips
            if shape.is_narrow:
                needed = max(divide_up(needed, chunks), tuning.TEAM_LEAST_POLLED)
            best, most = Cut(cut, strips, members, min(reach, needed)), busy
    return best


def _shape(
    problem: Problem, device: rt.DeviceInfo, threads: int, thread_bytes: int, is_team: bool
) -> StripShape:
    width = problem.width
    value_bytes = sum(max(field.itemsize, _REGISTER_BYTES) for field in problem.rule.identity)
    held = max(value_bytes, sum(x.dtype.itemsize for x in problem.inputs))
    vector = min(_MAX_VECTOR, VECTOR_BYTES // max(x.dtype.itemsize for x in problem.views))
    fits = width > 1 and width % vector == 0 and problem.is_vectorial(-2)
    if is_team or not (fits and vector * held <= thread_bytes // 2):
        vector = 1
    depth = max(1, thread_bytes // (vector * held))
    is_narrow = width * problem.results[0].dtype.itemsize < tuning.NARROW_BYTES
    is_narrow = is_narrow and 4 * problem.length >= threads // (width // vector) * depth
    if is_narrow and is_team:
        depth = max(1, tuning.NARROW_TEAM_THREAD_BYTES // held)
    if buffers := 2 if is_team else int(is_narrow):
        # Besides the tiles, shared memory has two posts for each thread.
        room = (device.max_shared_bytes * 7 // 8 // (threads * vector * value_bytes) - 2) // buffers
        # With an odd depth, the rows of neighbouring threads start in different banks.
        depth = max(1, min(depth, room - 1)) | 1
    return StripShape(vector, depth, width // vector if is_narrow else 0, is_narrow, buffers)
