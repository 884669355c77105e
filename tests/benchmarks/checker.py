"""The checker's time against the plain CPU device's, and its memory. It needs Linux, and no GPU.

Each case runs at two sizes. Its time is the least of several samples at the larger, with plain and
checked ones taking turns. Its memory is the growth of the process's peak resident size during one
checked call, over the bytes of the arrays that the kernel writes.
"""

import argparse
import contextlib
import math
import re
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import oxide.kernels as ok
import oxide.lang as ox
import oxide.runtime as rt
from plain import oxide_kernels as plain

ROUNDS = 5
LEAST_SECONDS = 0.1
"""A shorter call is repeated, since one reading of processor time can be milliseconds off."""
SCALES = (1, 4)
TARGET = 30
MIB = 2**20
RADIUS = 3

Case = tuple[Callable[[], object], int]
"""A call, and the bytes of global memory that it writes."""

random = np.random.default_rng(0)


@ox.kernel(block=256)
def shared_stencil(x: ox.Array, out: ox.Disjoint):
    window, i = ox.shared(256 + 2 * RADIUS, ox.f32), ox.index()
    for at in ox.block.stride(len(window)):
        window[at] = x[min(max(i - ox.block.rank + at - RADIUS, 0), len(x) - 1)]
    ox.block.sync()
    out[i] = sum(window[ox.block.rank + k] for k in range(2 * RADIUS + 1))


@ox.kernel
def global_histogram(x: ox.Array, counts: ox.Mut):
    ox.atomic.add(counts, int(x[ox.index()] * len(counts)), 1)


@ox.kernel(block=256)
def last_block_sums(x: ox.Array, parts: ox.Mut, ticket: ox.Mut):
    parts[ox.index()] = x[ox.index()]
    ox.fence()
    ox.block.sync()
    is_last = ox.block.rank == 0 and ox.atomic.add(ticket, 0, 1, "acq_rel") == ox.grid_dim.x - 1
    if ox.block.any(is_last):
        parts[ox.block.rank] = sum(parts[at] for at in ox.block.stride(len(parts)))
        ox.atomic.store(ticket, 0, 0)


@ox.kernel
def ordered_tickets(ticket: ox.Mut, out: ox.Disjoint):
    out[ox.index()] = ox.atomic.add(ticket, 0, 1, "acq_rel")


@ox.kernel
def locked_updates(counts: ox.Mut, locks: ox.Mut, updates: int):
    for update in range(updates):
        at = (ox.index() * 2654435761 >> 7 + 5 * update) % len(locks)
        while ox.atomic.compare_exchange(locks, at, 0, 1, "acquire"):
            pass
        counts[at] += 1
        ox.atomic.store(locks, at, 0, "release")


def vector(length: int) -> np.ndarray:
    return random.random(length, np.float32)


def saxpy(scale: int) -> Case:
    x, y = vector(scale << 21), vector(scale << 21)
    return lambda: plain.saxpy.over(len(x))(0.5, x, y), y.nbytes


def tiled_matmul(scale: int, kernel: ox.Kernel = plain.tiled_matmul) -> Case:
    side = 512 * math.isqrt(scale)
    a, b = vector(side * 64).reshape(side, 64), vector(side * 64).reshape(64, side)
    c = np.empty((side, side), np.float32)
    launch = kernel.over(c.shape, (plain.TILE, plain.TILE))
    return lambda: launch(a, b, c), c.nbytes


def naive_matmul(scale: int) -> Case:
    return tiled_matmul(scale, plain.naive_matmul)


def stencil_in_shared_memory(scale: int) -> Case:
    x, out = vector(scale << 20), vector(scale << 20)
    return lambda: shared_stencil.over(len(x))(x, out), out.nbytes


def histogram_in_shared_memory(scale: int) -> Case:
    x, counts = vector(scale << 20), np.zeros(plain.BINS, np.int32)
    return lambda: plain.histogram[64, 256](x, counts), counts.nbytes


def histogram_in_global_memory(scale: int) -> Case:
    x, counts = vector(scale << 20), np.zeros(plain.BINS, np.int32)
    return lambda: global_histogram.over(len(x))(x, counts), counts.nbytes


def softmax_with_shuffles(scale: int) -> Case:
    x = vector(scale << 19).reshape(-1, 1024)
    out = np.empty_like(x)
    return lambda: plain.softmax[len(x), 256](x, out), out.nbytes


def fence_and_last_block(scale: int) -> Case:
    x, parts, ticket = vector(scale << 19), vector(scale << 19), np.zeros(1, np.int32)
    return lambda: last_block_sums.over(len(x))(x, parts, ticket), parts.nbytes


def acq_rel_in_every_thread(scale: int) -> Case:
    ticket, out = np.zeros(1, np.int32), np.empty(scale << 19, np.int32)
    return lambda: ordered_tickets.over(len(out))(ticket, out), out.nbytes


def one_of_64_locks_in_every_thread(scale: int, updates: int = 1) -> Case:
    counts, locks = np.zeros((2, 64), np.int32)
    return lambda: locked_updates.over(scale << 15)(counts, locks, updates), 2 * locks.nbytes


def two_of_64_locks_in_every_thread(scale: int) -> Case:
    return one_of_64_locks_in_every_thread(scale, updates=2)


def library_cumsum(scale: int) -> Case:
    x, out = vector(scale << 20), vector(scale << 20)
    return lambda: ok.cumsum(x, out=out), out.nbytes


def library_hopper_matmul(scale: int) -> Case:
    a, b = (vector(scale * 256 * 128).astype(ox.bf16) for _ in range(2))
    a, b = a.reshape(-1, 128), b.reshape(-1, 128).T
    c = np.empty((len(a), len(a)), ox.bf16)
    return lambda: ok.matmul(a, b, out=c), c.nbytes


CASES = [
    saxpy,
    naive_matmul,
    tiled_matmul,
    stencil_in_shared_memory,
    histogram_in_shared_memory,
    histogram_in_global_memory,
    softmax_with_shuffles,
    fence_and_last_block,
    acq_rel_in_every_thread,
    library_cumsum,
    library_hopper_matmul,
    one_of_64_locks_in_every_thread,
    two_of_64_locks_in_every_thread,
]


def seconds(call: Callable[[], object], checked: bool) -> float:
    """Of processor time, which other work on the machine disturbs less than the clock's."""
    with rt.check() if checked else contextlib.nullcontext():
        start, calls = time.process_time(), 0
        while (taken := time.process_time() - start) < LEAST_SECONDS:
            call()
            calls += 1
        return taken / calls


def peak_growth(call: Callable[[], object]) -> int:
    def peak() -> int:
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    with rt.check():
        call()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak to the present size.
    before = peak()
    with rt.check():
        call()
    return peak() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the cases with one of these in the name")
    words = parser.parse_args().words or [""]
    print("| Kernel | Plain | Checked | Ratio | MiB written | The checker's MiB |")
    print("|---|---|---|---|---|---|")
    for case in (case for case in CASES if any(word in case.__name__ for word in words)):
        calls, written = zip(*map(case, SCALES), strict=True)
        memory = [peak_growth(call) for call in calls]
        rounds = [(seconds(calls[-1], False), seconds(calls[-1], True)) for _ in range(ROUNDS)]
        plain, checked = np.min(rounds, axis=0)
        cells = [
            case.__name__.replace("_", " "),
            f"{plain * 1e3:.1f} ms",
            f"{checked * 1e3:.0f} ms",
            f"{checked / plain:.1f}x{' (over the target)' * bool(checked / plain > TARGET)}",
            *(", ".join(f"{size / MIB:.3g}" for size in sizes) for sizes in (written, memory)),
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    with rt.Stream("cpu"):
        main()
