"""`cp.async`: asynchronous copies from global to shared memory, which bypass the registers.

Each thread issues its own. They complete in commit groups: `commit`, then `wait`, then a barrier
before another thread reads the data. Or they arrive at an mbarrier, through
`MBarrier.arrive_after_copies`. A copy that is partial, strided or misaligned falls back to
synchronous element copies. Every name raises `CompileError` before sm_80.
"""

from collections.abc import Sequence
from typing import Any

from oxide.codegen.checker import hooks
from oxide.codegen.errors import CompileError
from oxide.codegen.frontend import primitives
from oxide.codegen.frontend.markers import unroll
from oxide.codegen.frontend.primitives import address, asm, constant, expect, unchecked
from oxide.lang.dtypes import Integer, low_word, u32
from oxide.lang.groups.block import block
from oxide.lang.hardware import target
from oxide.lang.inline_ptx import pending_count
from oxide.lang.tile_copies import ThreadShare, require_source, require_tile
from oxide.lang.tiles import Tile, oriented
from oxide.runtime.abi.architectures import CHUNK_BYTES

__all__ = ["commit", "gather", "load", "load_vector", "wait"]

_MIN_COPY_BYTES = 4


def load_vector(destination: Any, at: Integer, source: Any, start: Integer, count: int) -> None:
    """Start to copy `source[start : start + count]` to `destination[at : at + count]`.

    The source is a 1-d argument, the destination a 1-d shared array, and `count` a constant.
    Elements beyond the source's end read as zero. Raises `IndexError` if `start` is negative, or if
    they do not all fit the destination.
    """
    if primitives.memory_space(destination) != "shared" or destination.ndim != 1:
        raise CompileError("this copies to a 1-d shared array")
    target.require("async_copy")
    require_source(source, 1, destination.dtype)
    if not constant(count) or count < 1:
        raise CompileError("`count` must be a positive constant")
    at, start, itemsize = primitives.as_position(at), primitives.as_position(start), source.itemsize
    fits = (at >= 0) & (at <= len(destination) - count)
    expect(
        fits, IndexError, f"{count} elements from {at} do not fit a length of {len(destination)}"
    )
    expect(start >= 0, IndexError, f"a vector cannot start at {start}")
    if not fits & (start >= 0):
        return
    size, there = min(count * itemsize & -(count * itemsize), CHUNK_BYTES), len(source) - start
    if target.is_gpu and size >= _MIN_COPY_BYTES:
        first, origin = unchecked(destination, at * itemsize), unchecked(source, start * itemsize)
        is_packed = (destination.strides[0] == itemsize) & (source.strides[0] == itemsize)
        if is_packed & ((address(first) | address(origin)) % size == 0):
            for done in unroll(range(0, count * itemsize, size)):
                left = min(max(there, 0), count) * itemsize - done
                _start(unchecked(first, done), source, start * itemsize + done, size, left)
            return
    hooks.begin_async_in_group(hooks.Channel.ASYNC_COPY, 0)
    for k in range(count):
        destination[at + k] = source[start + k] if k < there else source.dtype.type(0)
    hooks.end_async()


def load(tile: Tile, matrix: Any, corner: Sequence[Integer], group: Any = block) -> None:
    """Start this thread's share of filling `tile` from `matrix`, at the `(row, col)` in `corner`.

    Every thread of `group` calls it. What lies outside the matrix reads as zero. The matrix is any
    2-d view of an argument, and is fastest if contiguous along the tile's axis, with that axis's
    corner and the other's stride at multiples of 16 bytes.
    """
    target.require("async_copy")
    share = ThreadShare.of(tile, matrix, corner, group)
    if share.is_aligned:
        for place, source, available in share.chunks():
            _issue(place, source, CHUNK_BYTES, available)
        return
    hooks.begin_async_in_group(hooks.Channel.ASYNC_COPY, 0)
    share.copy_elements()
    hooks.end_async()


def gather(tile: Tile, corner: Sequence[Integer], source: Any, number: Integer, count: int) -> None:
    """Start to copy vector `number` of a 1-d argument into `tile`, at the `(row, col)` in `corner`.

    The source is cut into vectors of the constant `count` elements, which make 4, 8 or 16 bytes. If
    it has no whole vector of that number, such as -1, zeros are copied. The vector lies along the
    tile's contiguous axis. Raises `IndexError` for a corner outside the tile, and `ValueError`
    unless the corner is a multiple of `count` along that axis.
    """
    require_tile(tile)
    target.require("async_copy")
    require_source(source, 1, tile.dtype)
    if not constant(count) or count * source.itemsize not in (_MIN_COPY_BYTES, 8, CHUNK_BYTES):
        raise CompileError(f"`count` must be a constant that comes to 4, 8 or {CHUNK_BYTES} bytes")
    row, col = map(primitives.as_position, corner)
    number, size = primitives.as_position(number), count * source.itemsize
    _, along = oriented((row, col), tile.order)
    fits = (row >= 0) & (row < tile.shape[0]) & (col >= 0) & (col < tile.shape[1])
    expect(fits, IndexError, f"({row}, {col}) is outside a tile of shape {tile.shape}")
    expect(along % count == 0, ValueError, f"a copy starts at a multiple of {count}, not {along}")
    if not fits & (along % count == 0):
        return
    first, exists = tile._element(row, col), (number >= 0) & (number < len(source) // count)
    if target.is_gpu and (source.strides[0] == source.itemsize) & (address(source) % size == 0):
        _start(first, source, number * size, size, size if exists else 0)
        return
    hooks.begin_async_in_group(hooks.Channel.ASYNC_COPY, 0)
    for k in range(count):
        value = source[number * count + k] if exists else source.dtype.type(0)
        unchecked(first, k * source.itemsize)[()] = value
    hooks.end_async()


def commit() -> None:
    """Close a commit group: the copies that this thread has started since its last `commit`."""
    target.require("async_copy")
    if target.is_gpu:
        asm("cp.async.commit_group;")
    else:
        hooks.committed_group(hooks.Channel.ASYNC_COPY)


def wait(pending: int = 0) -> None:
    """Wait until at most the constant `pending` of this thread's commit groups are unfinished."""
    target.require("async_copy")
    pending = pending_count(pending)
    if target.is_gpu:
        asm(f"cp.async.wait_group {pending};")
    else:
        hooks.waited_for_groups(hooks.Channel.ASYNC_COPY, 0, pending, False)


def _start(first: Any, source: Any, offset: int, size: int, available: int) -> None:
    """Write `size` bytes, of which at most `available` are read and the rest are zero."""
    _issue(first, unchecked(source, offset), size, low_word(min(max(available, 0), size)))


def _issue(first: Any, source: Any, size: int, read: u32) -> None:
    # Only 16-byte copies can bypass L1 (`.cg`). A copy that reads nothing needs no valid address.
    name = f"cp.async.{'cg' if size == CHUNK_BYTES else 'ca'}.shared.global"
    asm(f"{name} [$0], [$1], {size}, $2;", first, source, read)
