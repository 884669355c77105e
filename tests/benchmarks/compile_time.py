"""Time the first launch of a new kernel against CuPy and Numba, and how compilation scales.

Every sample is a kernel with a constant of its own, so no cache has seen it. The comparison needs
an NVIDIA GPU, CuPy and numba-cuda; `--scaling` alone needs none of them.
"""

import argparse
import gc
import importlib.util
import itertools
import os
import random
import statistics
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path

import numpy as np

import oxide.lang as ox
import oxide.runtime as rt

ROUNDS = 15
SIDE = 256

SMALL = """
import oxide.lang as ox
def kernel(a, x: ox.Array, y: ox.Disjoint):
    i = ox.index()
    if i < len(y):
        y[i] = a * x[i] + UNIQUE
"""
SMALL_CUDA = """
extern "C" __global__ void kernel(float a, const float *x, float *y, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = a * x[i] + UNIQUEf;
}
"""
TILED = """
{imports}
def kernel(a, b, c):
    tile_a = {shared}((16, 16), f32)
    tile_b = {shared}((16, 16), f32)
    x, y = {thread}.x, {thread}.y
    row, col = {block}.y * 16 + y, {block}.x * 16 + x
    total = f32(UNIQUE)
    for first in range(0, a.shape[1], 16):
        tile_a[y, x] = a[row, first + x]
        tile_b[y, x] = b[first + y, col]
        {sync}()
        for k in range(16):
            total += tile_a[y, k] * tile_b[k, x]
        {sync}()
    c[row, col] = total
"""
TILED_OXIDE = TILED.format(
    imports="import oxide.lang as ox; f32 = ox.f32",
    shared="ox.shared",
    thread="ox.thread_idx",
    block="ox.block_idx",
    sync="ox.block.sync",
)
TILED_NUMBA = TILED.format(
    imports="from numba import cuda, float32 as f32",
    shared="cuda.shared.array",
    thread="cuda.threadIdx",
    block="cuda.blockIdx",
    sync="cuda.syncthreads",
)

_modules = itertools.count()


def define(source: str, unique: float) -> Callable[..., None]:
    """Import `source` as a new module, and return its `kernel`."""
    path = Path(os.environ["OXIDE_CACHE_DIR"], f"sample{next(_modules)}.py")
    path.write_text(source.replace("UNIQUE", f"{unique:.7f}"))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.kernel


def race(contenders: dict[str, Callable[[float], Callable[[], None]]], check) -> dict[str, float]:
    """The median seconds of each contender's launch, interleaved, after two rounds of warming."""
    import cupy

    samples = {name: [] for name in contenders}
    for _ in range(2 + ROUNDS):
        for name, prepare in contenders.items():
            unique = round(random.random(), 7)
            launch = prepare(unique)
            start = time.perf_counter()
            launch()
            cupy.cuda.runtime.deviceSynchronize()
            samples[name].append(time.perf_counter() - start)
            check(unique)
    return {name: statistics.median(times[2:]) for name, times in samples.items()}


def compare() -> None:
    import cupy

    np.row_stack = np.vstack  # numba-cuda 0.30 still looks for it.
    from numba import cuda

    x, y = cupy.random.rand(SIDE * SIDE, dtype="f4"), cupy.empty(SIDE * SIDE, "f4")
    a, c, two = x.reshape(SIDE, SIDE), y.reshape(SIDE, SIDE), np.float32(2)
    geometry = (SIDE // 16, SIDE // 16), (16, 16)

    def small(n):
        given, out = cupy.random.rand(n, dtype="f4"), cupy.empty(n, "f4")

        def oxide(unique):
            function = define(SMALL, unique)
            return lambda: ox.kernel(function)[n // SIDE, SIDE](two, given, out)

        def raw(unique):
            source = SMALL_CUDA.replace("UNIQUE", f"{unique:.7f}")
            arguments = two, given, out, np.int32(n)
            return lambda: cupy.RawKernel(source, "kernel")((n // SIDE,), (SIDE,), arguments)

        return race({"Oxide": oxide, "CuPy": raw}, expect(out, 2 * given.get()))

    def tiled(source, decorator):
        def prepare(unique):
            function = define(source, unique)
            return lambda: decorator(function)[geometry](a, a, c)

        return prepare

    def expect(out, values):
        return lambda unique: np.testing.assert_allclose(out.get(), values + unique, rtol=1e-5)

    host = a.get().astype(np.float64)
    contenders = {"Oxide": tiled(TILED_OXIDE, ox.kernel), "Numba": tiled(TILED_NUMBA, cuda.jit)}
    races = (
        ("a small kernel, on 2^16 elements", small(2**16), 1),
        ("the same, coarsened for 2^20", small(2**20), 1),
        ("a tiled matmul", race(contenders, expect(y, (host @ host).ravel())), 3),
    )
    print(f"On {rt.default_device().name}:\n")
    print("| First launch of | Oxide | Peer | Speed-up | Target |\n|---|---|---|---|---|")
    for work, times, target in races:
        (_, ours), (peer, theirs) = times.items()
        verdict = "met" if theirs / ours >= target else "missed"
        print(f"| {work} | {ours * 1e3:.1f} ms | {peer} {theirs * 1e3:.1f} ms", end=" ")
        print(f"| {theirs / ours:.2f}x | {target}x, {verdict} |")
    print()


def sequence(copies: int) -> str:
    """A kernel of `copies` loops in a row, each with a branch."""
    loop = """
    for k in range(n):
        if x[k] > total:
            total += x[k] * {}.5
        else:
            x[k] = total - UNIQUE"""
    body = "".join(map(loop.format, range(copies)))
    return f"def kernel(x, n):\n    total = 0.0{body}\n    x[0] = total\n"


def nest(depth: int) -> str:
    """A kernel of loops nested `depth` deep, each with a total of its own."""
    lines = ["def kernel(x, n):", "    total0 = 0.0"]
    for level in range(1, depth + 1):
        lines += [
            "    " * level + f"for k{level} in range(n):",
            "    " * (level + 1) + f"total{level} = UNIQUE",
        ]
    for level in range(depth, 0, -1):
        lines.append("    " * (level + 1) + f"total{level - 1} += total{level} * x[k{level}]")
    return "\n".join([*lines, "    x[0] = total0\n"])


def scaling() -> None:
    def compile_new(source):
        function = define(source, random.random())
        gc.collect()
        start = time.perf_counter()
        ox.kernel(function).compile(ox.spec(ox.f32), 1, target="sm_90a")
        return time.perf_counter() - start

    sources = {f"{n} loops in a row": sequence(n) for n in (10, 100)}
    sources |= {f"loops nested {n} deep": nest(n) for n in (1, 3, 6)}
    compile_new(nest(1))
    rounds = [[compile_new(source) for source in sources.values()] for _ in range(5)]
    print("| Kernel | Lines | To PTX | A line | Python's peak memory |\n|---|---|---|---|---|")
    for (name, source), times in zip(sources.items(), zip(*rounds, strict=True), strict=True):
        tracemalloc.start()
        compile_new(source)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        lines, ms = source.count("\n"), statistics.median(times) * 1e3
        print(f"| {name} | {lines} | {ms:.1f} ms | {ms / lines:.2f} ms | {peak / 2**20:.2f} MiB |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scaling", action="store_true", help="skip the comparison with peers")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["OXIDE_CACHE_DIR"] = os.environ["CUPY_CACHE_DIR"] = folder
        if not parser.parse_args().scaling:
            compare()
        scaling()
