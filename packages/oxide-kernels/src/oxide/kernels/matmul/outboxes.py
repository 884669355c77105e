"""The ways in which the Hopper matmul's finished sums leave their registers."""

from typing import Any

import oxide.lang as ox
from oxide.kernels.matmul.batches import Batch, Epilogue, finished, put
from oxide.kernels.matmul.tilings import PARTIAL_PADDING, STAGING_COLS, STAGING_TILES, Tiling

WARP_ROWS = ox.Accumulator.rows * ox.warp.size // ox.warpgroup.size


def is_inside(c: Any, total: Any, row: int, col: int) -> bool:
    """Most tiles are, and then nothing stands between the loads of an epilogue."""
    rows, cols = c.shape[-2:]
    return bool(0 <= row <= rows - total.shape[0] and 0 <= col <= cols - total.shape[1])


def scatter(c: Any, epilogue: Epilogue, total: Any, row: int, col: int) -> None:
    """Write an accumulator to the matrix `c`, straight from the registers."""
    if is_inside(c, total, row, col):
        store_whole(c, epilogue, total, row, col)
    else:
        for down, across, value in total:
            put(c, epilogue, value, row + down, col + across)


def store_whole(c: Any, epilogue: Epilogue, total: Any, row: int, col: int) -> None:
    even = c.dtype.type(0)
    for down, across, value in total:
        result = finished(c, epilogue, value, row + down, col + across)
        if across % 2:
            ox.store_vector(c[row + down], col + across - 1, (even, result))
        even = result


class Scatter:
    """Writes each sum from the thread that has it, while the tensor cores wait."""

    def __init__(self, c: ox.Mut, epilogue: Epilogue) -> None:
        self.c, self.epilogue = c, epilogue

    def put(self, total: ox.Accumulator, batch: Batch, row: int, col: int) -> None:
        scatter(self.c[(*batch, ...)], self.epilogue, total, row, col)

    def send_piece(self) -> None:
        pass

    def close(self) -> None:
        pass


class Outbox:
    """A consumer's finished share of a tile, which TMA stores while the next is multiplied."""

    def __init__(self, c: ox.Mut, total: ox.Accumulator, consumer: int, consumers: int) -> None:
        self.c, self.consumer = c, consumer
        self.staging = ox.Tiles(consumers * STAGING_TILES, (total.rows, STAGING_COLS), c.dtype)
        self.pieces, self.left, self.sent = self.cut(total), ox.u32(0), ox.u32(0)
        self.batch = (0,) * (c.ndim - 2)
        # As i64s, which have no test for overflow.
        self.row: Any = ox.i64(0)
        self.col: Any = ox.i64(0)

    def cut(self, total: ox.Accumulator) -> tuple[ox.Fragment, ...]:
        whole = total.rounded(self.c.dtype)
        return tuple(whole.columns(at, STAGING_COLS) for at in range(0, total.cols, STAGING_COLS))

    def put(self, total: ox.Accumulator, batch: Batch, row: Any, col: Any) -> None:
        self.flush()
        self.pieces, self.left = self.cut(total), ox.u32(len(self.pieces))
        self.batch, self.row, self.col = batch, ox.i64(row), ox.i64(col)

    def send_piece(self) -> None:
        if not self.left:
            return
        self.send(self.pieces[0])
        # Registers cannot be indexed, so the pieces move up.
        self.pieces = *self.pieces[1:], self.pieces[-1]
        self.left -= 1

    def send(self, piece: ox.Fragment) -> None:
        """Each warp stores its own rows, so none waits for another."""
        tile = self.staging[self.consumer * STAGING_TILES + int(self.sent % STAGING_TILES)]
        if ox.warp.rank == 0:
            ox.tma.wait(pending=STAGING_TILES - 1, only_reads=True)
        ox.warp.sync()
        piece.store(tile)
        ox.fence_async()
        ox.warp.sync()
        if ox.warp.rank == 0:
            warp = ox.warpgroup.rank // ox.warp.size
            corner = *self.batch, self.row + warp * WARP_ROWS, self.col
            ox.tma.store(self.c, corner, tile.band(warp, WARP_ROWS))
            ox.tma.commit()
        self.col += STAGING_COLS
        self.sent += 1

    def flush(self) -> None:
        while self.left:
            self.send_piece()

    def close(self) -> None:
        self.flush()
        ox.tma.wait(only_reads=True)


class PromptOutbox(Outbox):
    """For a consumer that has no registers in which to keep one tile during the next."""

    def put(self, total: ox.Accumulator, batch: Batch, row: int, col: int) -> None:
        self.batch, self.row, self.col = batch, row, col
        for piece in ox.unroll(self.cut(total)):
            self.send(piece)

    def flush(self) -> None:
        pass


class Partials:
    """Where the blocks of a cluster that split a tile's depth leave their sums for the first."""

    def __init__(self, tiling: Tiling, dtype: Any) -> None:
        senders = tiling.split - 1, tiling.consumers
        self.sums = ox.shared((*senders, ox.Accumulator.rows, tiling.cols + PARTIAL_PADDING), dtype)
        self.ready = ox.MBarriers(1, senders[0] * senders[1])[0]

    def send(self, total: ox.Accumulator, consumer: int) -> None:
        """In one bulk copy, since each access to another block's memory would wait its turn."""
        mine = self.sums[ox.cluster.block_rank - 1, consumer]
        for row, col, value in total:
            mine[row, col] = value
        for at in ox.warpgroup.stride(total.rows * PARTIAL_PADDING):
            mine[at // PARTIAL_PADDING, total.cols + at % PARTIAL_PADDING] = 0
        ox.fence_async()
        ox.warpgroup.sync()
        if ox.warpgroup.rank == 0:
            self.ready.arrive(expect_bytes=mine.size * mine.itemsize, block=0)
            ox.tma.send_run(mine.reshape(-1), mine.reshape(-1), self.ready, 0)

    def add_to(self, total: ox.Accumulator, consumer: int) -> None:
        self.ready.wait(0)
        theirs = [self.sums[sender, consumer] for sender in range(len(self.sums))]
        total.update(lambda value, row, col: sum((sums[row, col] for sums in theirs), value))
