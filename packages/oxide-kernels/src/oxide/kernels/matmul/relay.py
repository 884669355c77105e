"""Takes the Hopper matmul's sums through the epilogue to any result, beside the next tile's work.

A thread's own sums are strewn over a tile in pairs. By way of shared memory, it gets runs that are
adjacent in the result instead, so that it reads and writes whole vectors.
"""

from typing import Any

import oxide.lang as ox
from oxide.kernels.dispatch.indexing import divide_up
from oxide.kernels.matmul.batches import Batch, Epilogue, finished
from oxide.kernels.matmul.outboxes import WARP_ROWS
from oxide.kernels.matmul.tilings import RELAY_PADDING, STAGING_COLS, Tiling

RUN = 8
TURNS = WARP_ROWS * STAGING_COLS // (RUN * ox.warp.size)
"""Each thread has this many runs of a piece."""
_HELD, _HELD_WITH_EPILOGUE = 2, 1
_PERIOD = 4


class Relay:
    """A tile is cut into pieces of columns, of which the first may be narrow. The last ones wait in
    registers and the one before them in shared memory; any others leave at once.

    An epilogue's loads hold up the next wgmma. So with one, a whole piece goes at once, every few
    steps, and the consumers take turns, so that one can keep the tensor cores busy.
    """

    def __init__(
        self,
        c: ox.Mut,
        epilogue: Epilogue,
        tiling: Tiling,
        dtype: Any,
        consumer: int,
        order: str,
        is_full: bool,
    ) -> None:
        """`order` is that of `c`. A consumer that `is_full` has no registers to spare."""
        self.c, self.epilogue, self.order = c, epilogue, order
        shape = tiling.rows // WARP_ROWS, WARP_ROWS, STAGING_COLS + RELAY_PADDING
        self.staged = ox.shared(shape, dtype)[ox.warp.index_in_block() % shape[0]]
        self.pieces = divide_up(tiling.cols, STAGING_COLS)
        self.lacking = -tiling.cols % STAGING_COLS
        self.at_once = 1 if epilogue is None else TURNS
        held = 0 if is_full else _HELD if epilogue is None else _HELD_WITH_EPILOGUE
        self.held = [ox.Accumulator(STAGING_COLS, dtype) for _ in range(min(held, self.pieces - 1))]
        self.clock = ox.u32(consumer * _PERIOD // 2)
        self.batch, self.corner = (0,) * (c.ndim - 2), (ox.u32(0), ox.u32(0))
        """In units of `RUN`, which shows the compiler that runs are aligned."""
        self.turn = ox.u32(self.pieces * TURNS)

    def start_of(self, piece: int) -> int:
        return max(piece * STAGING_COLS - self.lacking, 0)

    def put(self, total: ox.Accumulator, batch: Batch, row: int, col: int) -> None:
        while self.turn < self.pieces * TURNS:
            self.advance(self.at_once)
        row += ox.warpgroup.rank // ox.warp.size * WARP_ROWS
        self.batch, self.corner = batch, (ox.u32(row // RUN), ox.u32(col // RUN))
        waiting = self.pieces - len(self.held) - 1
        for number, piece in ox.unroll(enumerate(self.held, waiting + 1)):
            piece.copy_columns(total, self.start_of(number))
        piece = ox.Accumulator(STAGING_COLS, total.dtype)
        for number in ox.unroll(range(waiting + 1)):
            piece.copy_columns(total, self.start_of(number))
            self.stage(piece)
            if number < waiting:
                self.finish(number, 0, TURNS)
        self.turn = ox.u32(waiting * TURNS)

    def send_piece(self) -> None:
        self.clock += 1
        is_due = self.epilogue is None or self.clock % _PERIOD == 0
        if is_due and self.turn < self.pieces * TURNS:
            self.advance(self.at_once)

    def close(self) -> None:
        while self.turn < self.pieces * TURNS:
            self.advance(TURNS)

    def advance(self, count: int) -> None:
        """It starts at a multiple of `count`, so without an epilogue a run may go twice."""
        piece, first = divmod(int(self.turn), TURNS)
        self.finish(piece, first // count * count, count)
        self.turn = (self.turn // count + 1) * count
        if self.held and self.turn % TURNS == 0:
            self.stage(self.held[0])
            # Registers cannot be indexed, so the pieces move up.
            for number in ox.unroll(range(1, len(self.held))):
                self.held[number - 1].copy_columns(self.held[number], 0)

    def stage(self, piece: ox.Accumulator) -> None:
        ox.warp.sync()
        for down, across, value in piece:
            self.staged[down % WARP_ROWS, across] = value
        ox.warp.sync()

    def finish(self, piece: int, first: int, count: int) -> None:
        """If the last run is whole so are all, and nothing stands between their loads."""
        run = Run(self, piece, first)
        if run.has_whole(count):
            results = [run.results(turn) for turn in range(count)]
            for turn in ox.unroll(range(count)):
                run.write(turn, results[turn])
            return
        for turn in range(first, first + count):
            run = Run(self, piece, turn)
            if count > 1 and run.has_whole(1):
                run.write(0, run.results(0))
            else:
                run.write_part()


class Run:
    """A thread's staged sums of one turn. Those of later turns lie as far along further lines.

    A line is a row or a column, whichever is contiguous in the result.
    """

    def __init__(self, relay: Relay, piece: int, turn: int) -> None:
        self.epilogue, self.is_turned = relay.epilogue, relay.order == "F"
        runs = (WARP_ROWS if self.is_turned else STAGING_COLS) // RUN
        self.pitch = ox.warp.size // runs
        line, along = turn % TURNS * self.pitch + ox.warp.rank // runs, ox.warp.rank % runs * RUN
        self.sums, self.at = self.oriented(relay.staged, relay.staged.T)[0], (line, along)
        self.lines = self.oriented(relay.c[(*relay.batch, ...)], relay.c[(*relay.batch, ...)].T)[0]
        top, left = relay.corner[0], relay.corner[1] + ox.u32(relay.start_of(piece) // RUN)
        first = self.oriented(top, left)
        self.line = int(first[0] * RUN + ox.u32(line))
        self.along = int(first[1] + ox.u32(along // RUN)) * RUN
        self.across = self.oriented(line, along)[1]
        self.width = STAGING_COLS - relay.lacking * (piece == 0)

    def oriented(self, row: Any, col: Any) -> tuple[Any, Any]:
        return (col, row) if self.is_turned else (row, col)

    def reaches(self, further: int, length: int) -> bool:
        lines, limit = self.lines.shape
        in_piece = self.across + further * self.is_turned < self.width
        return bool(
            in_piece and 0 <= self.line < lines - further and 0 <= self.along <= limit - length
        )

    def has_whole(self, turns: int) -> bool:
        return self.reaches((turns - 1) * self.pitch, RUN)

    def finished(self, value: Any, further: int, number: int) -> Any:
        at = self.oriented(self.line + further, self.along + number)
        return finished(self.lines, self.epilogue, value, *at)

    def results(self, turn: int) -> list[Any]:
        values = ox.load_vector(self.sums[self.at[0] + turn * self.pitch], self.at[1], RUN)
        return [self.finished(values[n], turn * self.pitch, n) for n in range(RUN)]

    def write(self, turn: int, results: list[Any]) -> None:
        ox.store_vector(self.lines[self.line + turn * self.pitch], self.along, results)

    def write_part(self) -> None:
        if self.reaches(0, 1):
            for n in range(min(self.lines.shape[1] - self.along, RUN)):
                value = self.sums[self.at[0], self.at[1] + n]
                self.lines[self.line, self.along + n] = self.finished(value, 0, n)
