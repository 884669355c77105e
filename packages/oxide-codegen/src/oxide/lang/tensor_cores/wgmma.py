"""wgmma: Hopper's asynchronous MMA, which a warpgroup issues on tiles in shared memory.

The instruction finds a tile by a 64-bit shared-memory matrix descriptor. In the functions that
encode and decode those, a tile's columns are K, so B is passed transposed.
"""

from typing import Any

from oxide.codegen.checker import hooks
from oxide.codegen.errors import CompileError
from oxide.codegen.frontend.markers import unroll
from oxide.codegen.frontend.primitives import address, asm, constant, shared_at
from oxide.codegen.frontend.primitives.assembly import WGMMA_DRAIN
from oxide.lang.dtypes import f32, f64, i32
from oxide.lang.groups.warp import warp
from oxide.lang.groups.warpgroup import warpgroup
from oxide.lang.hardware import target
from oxide.lang.inline_ptx import operand_list, pending_count
from oxide.lang.tensor_cores.accumulators import AccumulatorBase
from oxide.lang.tensor_cores.fragments import (
    ACCUMULATOR_TYPES,
    PTX_TYPES,
    Fragment,
    check_dtypes,
    is_operand,
    widened,
)
from oxide.lang.tiles import PATTERN_LINES, Tile, oriented
from oxide.runtime.abi.architectures import CHUNK_BYTES, swizzled

K_STEP_BYTES = 32
"""The K of one instruction, in bytes."""

# A descriptor has the start address and the leading and stride byte offsets, each in 14 bits and in
# units of 16 bytes, and then the swizzle mode.
_FIELD_MASK = (1 << 14) - 1
_START, _LEADING, _STRIDE, _SWIZZLE = 0, 16, 32, 62
_LINE_BYTES = (16, 128, 64, 32)


def _fields(tile: Tile) -> tuple[int, int]:
    """The fields that hold the offset between panels, and that between swizzle atoms of 8 lines."""
    is_swapped = tile.order == "F" and tile.swizzle.line_bytes == CHUNK_BYTES
    return (_STRIDE, _LEADING) if is_swapped else (_LEADING, _STRIDE)


def descriptors(tile: Tile, part: range) -> list[int]:
    """The descriptor of each instruction's slice of that `part` of the tile's K."""
    panels, patterns = _fields(tile)
    fields = _LINE_BYTES.index(tile.swizzle.line_bytes) << _SWIZZLE
    fields |= tile._panel_bytes // CHUNK_BYTES << panels
    fields |= tile.swizzle._pattern_bytes // CHUNK_BYTES << patterns
    signed = fields - (fields >> 63 << 64)
    first = signed | (address(tile._start) // CHUNK_BYTES & _FIELD_MASK) << _START
    k_offsets = range(part.start, part.stop, K_STEP_BYTES // tile.dtype.itemsize)
    return [first + tile._offset(0, k) // CHUNK_BYTES for k in k_offsets]


def read_through(descriptor: int, tile: Tile, row: int, k: int) -> Any:
    """The model decodes a descriptor as the hardware does, so that tests check its encoding."""
    start, panel_bytes, pattern_bytes = [
        (descriptor >> field & _FIELD_MASK) * CHUNK_BYTES for field in (_START, *_fields(tile))
    ]
    line_bytes = tile.swizzle.line_bytes
    line, along = oriented((row, k), tile.order)
    panel, within = divmod(along * tile.dtype.itemsize, line_bytes)
    at = start + line // PATTERN_LINES * pattern_bytes + line % PATTERN_LINES * line_bytes
    at = swizzled(at + panel * panel_bytes + within, line_bytes)
    return hooks.unwatched(shared_at(at, tile.dtype))[()]


_M, _MAX_N = 64, 256
_WARPS = warpgroup.size // warp.size
_REGISTERS_PER_STEP = 4


class Accumulator(AccumulatorBase):
    """wgmma's accumulator: 64 (M) by `cols` (N) in a warpgroup's registers, zero at first.

    `cols` is a multiple of 8 up to 256; for i32, one above 32 is a multiple of 16. Raises
    `CompileError` otherwise, and on any chip but sm_90a. All 128 threads make the same calls, or
    `multiply` and `wait` raise `DeadlockError`.
    """

    rows = _M
    """The rows of every accumulator: 64."""

    def __init__(self, cols: int, dtype: Any = f32) -> None:
        target.require("wgmma")
        warpgroup._require_all_threads()
        if not constant(cols) or cols % 8 or not 0 < cols <= _MAX_N:
            raise CompileError(f"`cols` must be a constant multiple of 8, at most {_MAX_N}")
        super().__init__(_WARPS, _M, cols, dtype)
        if self.dtype == f64:
            raise CompileError("a warpgroup cannot multiply f64", "use `ox.WarpAccumulator`")
        if self.dtype == i32 and cols > 32 and cols % 16:
            raise CompileError(f"over 32 columns of i32 must be a multiple of 16, not {cols}")
        self.cols = cols
        """The number of columns: a constant."""
        self._in_use = self._last_group = 0
        """For the checker: not 0 from an MMA until the wait for it; and that MMA's commit group."""

    def multiply(
        self,
        a: Tile | Fragment,
        b: Tile,
        accumulate: bool = True,
        *,
        tf32: bool = False,
        k: range | None = None,
    ) -> None:
        """Issue `self += a @ b`, or `self = a @ b` if not `accumulate`, as one wgmma commit group.

        `a` is a tile or the warpgroup's fragment. The operands are f16, bf16, fp8, i8, u8, or f32
        with `tf32`, and K is a multiple of 32 bytes. Unless they are f16 or bf16 they must be
        K-major. The tiles may not change, nor the accumulator be used, until `wait` says that the
        group is complete. Raises `CompileError` if the operands do not suit.

        With `k`, a constant range cut at multiples of 32 bytes, only that part of the tiles' K is
        multiplied. A fragment then holds just that part.
        """
        k = self._check(a, b, tf32, k)
        if not warpgroup._check_participation():
            return
        if target.is_gpu:
            self._issue(a, b, bool(accumulate), k)
        else:
            self._model(a, b.T, bool(accumulate), k)
        if hooks.is_checking():
            hooks.begin_async_in_group(hooks.Channel.WGMMA, warpgroup._bits)
            self._touch(a, b, k)
            self._in_use = hooks.registers_in_use()
            hooks.end_async()
            self._last_group = hooks.committed_group(hooks.Channel.WGMMA)

    def wait(self, pending: int = 0) -> None:
        """Wait until at most the warpgroup's last `pending` calls of `multiply` are unfinished.

        This accumulator may then be used, if none of those is its own.
        """
        pending = pending_count(pending)
        if not warpgroup._check_participation():
            return
        if target.is_gpu:
            # Tying the registers keeps the compiler from reading them any earlier.
            text = f"wgmma.wait_group.sync.aligned {pending};"
            self._set(asm(text, updates=self._get(), traits=("mma_wait",), pending=pending))
            return
        warpgroup._model_barrier("wgmma waits")
        over = hooks.waited_for_groups(hooks.Channel.WGMMA, warpgroup._bits, pending, False)
        if self._last_group <= over:
            self._in_use = 0

    def copy_columns(self, source: "Accumulator", first: int) -> None:
        """Become a copy of as many columns of `source`, from `first`.

        Raises `CompileError` unless those exist in this dtype, from a constant multiple of 8.
        """
        if not isinstance(source, Accumulator) or source.dtype != self.dtype:
            raise CompileError(f"this copies from another `ox.Accumulator` of {self.dtype}")
        if not constant(first) or first % 8 or not 0 <= first <= source.cols - self.cols:
            raise CompileError(
                f"{self.cols} columns of {source.cols} start at a constant multiple of 8, from 0"
                f" to {source.cols - self.cols}"
            )
        self._before_use()
        source._before_use()
        skipped = first * _M // warpgroup.size
        self._set(source._get()[skipped : skipped + self._layout.count])

    def _before_use(self) -> None:
        if not target.is_gpu:
            hooks.read_registers(self._in_use)

    def _check(self, a: Tile | Fragment, b: Tile, tf32: bool, part: range | None) -> range:
        """Gives the part of K that is multiplied."""
        if not (is_operand(a, "C", _WARPS) or isinstance(a, Tile)) or not isinstance(b, Tile):
            raise CompileError("a warpgroup multiplies a tile, or its `Fragment.left`, by a tile")
        check_dtypes(a.dtype, b.dtype, self.dtype, tf32)
        k, step = a.shape[1], K_STEP_BYTES // a.dtype.itemsize
        if part is not None:
            ends = (part.start, part.stop, part.step) if isinstance(part, range) else (0, 0, 0)
            if (
                not constant(ends)
                or ends[2] != 1
                or (ends[0] | ends[1]) % step
                or not 0 <= ends[0] < ends[1] <= b.shape[0]
            ):
                raise CompileError(
                    f"`k` is a constant range within {b.shape[0]}, cut at multiples of {step}"
                )
            if isinstance(a, Fragment):
                if k != len(part):
                    raise CompileError(f"`k` has a length of {len(part)}, but the fragment of {k}")
                k = b.shape[0]
        if (a.shape[0], *b.shape) != (_M, k, self.cols) or k % step:
            raise CompileError(
                f"cannot multiply {a.shape} by {b.shape} into {self.shape};"
                f" K must also be a multiple of {step}"
            )
        if a.dtype.itemsize != 2 and (a.order, b.order) != ("C", "F"):
            raise CompileError(
                f'tiles of {a.dtype} must be in order "C" on the left, and "F" on the right'
            )
        return range(k) if part is None else part

    def _issue(self, a: Tile | Fragment, b: Tile, accumulate: bool, part: range) -> None:
        count, rights = len(self._values), descriptors(b.T, part)
        lefts = descriptors(a, part) if isinstance(a, Tile) else a._registers
        shape = f"m{_M}n{self.cols}k{K_STEP_BYTES // a.dtype.itemsize}"
        types = (
            f"{ACCUMULATOR_TYPES[self.dtype]}.{PTX_TYPES[a.dtype.name]}.{PTX_TYPES[b.dtype.name]}"
        )
        options = ", 1, 1" if self.dtype == f32 else ""  # The signs of the operands.
        if a.dtype.itemsize == 2:
            transposed = [a.order == "F"] * isinstance(a, Tile) + [b.order == "C"]
            options += "".join(tuple(f", {int(is_so)}" for is_so in transposed))
        text, total = "wgmma.fence.sync.aligned;", operand_list(0, count)
        for step in unroll(range(len(rights))):
            first = count + 1 + len(rights)
            left = f"${first + step}"
            if isinstance(a, Fragment):
                left = operand_list(first + step * _REGISTERS_PER_STEP, _REGISTERS_PER_STEP)
            text += (
                f"\n\twgmma.mma_async.sync.aligned.{shape}.{types} {total}, {left},"
                f" ${count + 1 + step}, {'1' if step else f'${count}'}{options};"
            )
        text += "\n\twgmma.commit_group.sync.aligned;"
        operands, traits = (accumulate, *rights, *lefts), ("async_mma", "mma_commit")
        self._set(asm(text, *operands, updates=self._get(), traits=traits, drain=WGMMA_DRAIN))

    def _model(self, a: Tile | Fragment, b_transposed: Tile, accumulate: bool, part: range) -> None:
        lefts: Any = descriptors(a, part) if isinstance(a, Tile) else self._gathered(a)
        rights, step_k = descriptors(b_transposed, part), K_STEP_BYTES // a.dtype.itemsize
        for number in range(len(self._values)):
            row, col = self._layout.coordinates(number)
            total = self._values[number] if accumulate else self.dtype.type(0)
            for step in unroll(range(len(rights))):
                for k in range(step_k):
                    if isinstance(a, Tile):
                        left = widened(read_through(lefts[step], a, row, k), self.dtype)
                    else:
                        left = lefts[row - self._layout.first_line][step * step_k + k]
                    right = read_through(rights[step], b_transposed, col, k)
                    total += left * widened(right, self.dtype)
            self._values[number] = total

    def _touch(self, a: Tile | Fragment, b: Tile, part: range) -> None:
        """For the checker: each warp reads its own rows of `a`, and the warpgroup all of `b`."""
        k, layout = len(part), self._layout
        if isinstance(a, Tile):
            for at in range(warp.rank, layout.lines * k, warp.size):
                hooks.touch(a._element(layout.first_line + at // k, part.start + at % k))
        for at in range(warpgroup.rank, k * self.cols, warpgroup.size):
            hooks.touch(b._element(part.start + at // self.cols, at % self.cols))
