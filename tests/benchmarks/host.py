"""What the runtime costs the host: launches, copies, its import, and memory over many launches.

Needs an NVIDIA GPU, PyTorch, Triton and CuPy. Contenders take turns, and results are checked.
"""

import argparse
import ctypes
import dataclasses
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import cupy
import numpy as np
import torch
import triton
import triton.language as tl
from cuda.bindings import driver as cu

import oxide.kernels as ok
import oxide.lang as ox
import oxide.runtime as rt

Call = Callable[[], object]
LENGTH, THREADS = 1024, 256
COPY_BYTES = 1 << 28

ADD_CUDA = """
extern "C" __global__ void add(const float *a, const float *b, float *c, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) c[i] = a[i] + b[i];
}
"""


@ox.kernel
def add(a: ox.Array, b: ox.Array, c: ox.Disjoint):
    i = ox.index()
    if i < len(c):
        c[i] = a[i] + b[i]


@dataclasses.dataclass
class Operands:
    a: ox.Array
    b: ox.Array
    c: ox.Disjoint


@ox.kernel
def add_fields(x: Operands):
    i = ox.index()
    if i < len(x.c):
        x.c[i] = x.a[i] + x.b[i]


@ox.kernel
def apply(f, a: ox.Array, c: ox.Disjoint):
    i = ox.index()
    if i < len(c):
        c[i] = f(a[i], i)


@triton.jit
def add_triton(a, b, c):
    i = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(c + i, tl.load(a + i) + tl.load(b + i))


def medians(calls: dict[str, Call], batch: int, rounds: int) -> dict[str, float]:
    """Seconds until a call returns. A batch is shorter than the driver's queue, so none blocks."""
    samples = {name: [] for name in calls}
    names = list(calls)
    for turn in range(-2, rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            call, began = calls[name], time.perf_counter()
            for _ in range(batch):
                call()
            if turn >= 0:
                samples[name].append((time.perf_counter() - began) / batch)
            torch.cuda.synchronize()
    return {name: statistics.median(times) for name, times in samples.items()}


def row(work: str, ours: str, peer: str, ratio: float, target: float | None, most: bool) -> str:
    verdict = ""
    if target is not None:
        met = ratio <= target if most else ratio >= target
        verdict = f"at {'most' if most else 'least'} {target}x, {'met' if met else '**missed**'}"
    return f"| {work} | {ours} | {peer} | {ratio:.2f}x | {verdict} |"


def launches() -> Iterator[str]:
    a, b, c = (torch.randn(LENGTH, device="cuda") for _ in range(3))
    own, theirs = [rt.asarray(x.cpu()) for x in (a, b)], [cupy.asarray(x) for x in (a, b, c)]
    own.append(rt.empty(LENGTH, ox.f32))
    grid, raw, count = LENGTH // THREADS, cupy.RawKernel(ADD_CUDA, "add"), np.int32(LENGTH)
    values = (ctypes.c_uint64 * 4)(a.data_ptr(), b.data_ptr(), c.data_ptr(), LENGTH)
    pointers = (ctypes.c_void_p * 4)(*(ctypes.addressof(values) + 8 * n for n in range(4)))
    function, stream = cu.CUfunction(raw.kernel.ptr), cu.CUstream(0)
    address, start = ctypes.addressof(pointers), cu.cuLaunchKernel
    bound, arguments = add[grid, THREADS].bind(a, b, c), (*theirs, count)
    operands, tuned = Operands(a, b, c), ox.autotune({"block": [128, 256]})(add)
    by_keyword = ox.kernel(add.__wrapped__)  # The other launches need not try its plan first.
    with tempfile.TemporaryDirectory() as folder:
        signatures, target = [(ox.spec(ox.f32),) * 3], rt.default_device().target
        ox.build(path := Path(folder, "add.oxk"), {add: signatures}, targets=[target])
        prebuilt = rt.load(path).add
    with rt.capture() as graph:
        for _ in range(20):
            add[grid, THREADS](a, b, c)
    calls = {
        "the positional launch": lambda: add[grid, THREADS](a, b, c),
        "own": lambda: add[grid, THREADS](*own),
        "keywords": lambda: by_keyword[grid, THREADS](a=a, b=b, c=c),
        "closure": lambda: apply[grid, THREADS](lambda value, i: value + b[i], a, c),
        "dataclass": lambda: add_fields[grid, THREADS](operands),
        "bundle": lambda: prebuilt[grid, THREADS](a, b, c),
        "tuned": lambda: tuned.over(LENGTH)(a, b, c),
        "bound": lambda: bound(),
        "Triton": lambda: add_triton[(grid,)](a, b, c),
        "CuPy's `RawKernel`": lambda: raw((grid,), (THREADS,), arguments),
        "the driver": lambda: start(function, grid, 1, 1, THREADS, 1, 1, 0, stream, address, 0),
        "graph": graph.replay,
    }
    for name, call in calls.items():
        out = torch.from_dlpack(own[2]) if name == "own" else c
        for _ in range(3):  # The third takes the fast path.
            out.zero_()
            call()
            assert torch.equal(out, a + b), name
    del calls["graph"]
    times = medians(calls, 200, 101) | medians({"graph": graph.replay}, 20, 51)
    for work, ours, peer, target in [
        ("`k[grid, block](a, b, c)` on tensors", "the positional launch", "Triton", 0.65),
        ("The same on `DeviceArray`s", "own", "Triton", None),
        ("The same with keywords", "keywords", "the positional launch", 1.5),
        ("The same with a new closure over `b`", "closure", "the positional launch", 1.5),
        ("The same with a dataclass of the arrays", "dataclass", "the positional launch", 1.5),
        ("The same from a bundle", "bundle", "the positional launch", None),
        ("The same of a tuned kernel", "tuned", "the positional launch", None),
        ("A bound launch", "bound", "the driver", 1.15),
        ("A bound launch", "bound", "CuPy's `RawKernel`", 1),
        ("Replaying a graph of 20 launches", "graph", "the driver", None),
    ]:
        shown = f"{times[ours] * 1e6:.2f} us", f"{peer}, {times[peer] * 1e6:.2f} us"
        yield row(work, *shown, times[ours] / times[peer], target, most=True)


def library() -> Iterator[str]:
    x, a = torch.randn(1000, device="cuda"), torch.randn(2, 64, 64, device="cuda").half()
    b, c = a
    bias = c[0].clone()
    for work, ours, theirs in [
        ("`ok.sum` of 1,000", lambda: ok.sum(x), lambda: torch.sum(x)),
        ("`ok.cumsum` of 1,000", lambda: ok.cumsum(x), lambda: torch.cumsum(x, 0)),
        ("`ok.matmul` of 64 cubed", lambda: ok.matmul(b, c), lambda: torch.mm(b, c)),
        (
            "The same with a bias in its epilogue",
            lambda: ok.matmul(b, c, epilogue=lambda value, row, col: value + bias[col]),
            lambda: torch.addmm(bias, b, c),
        ),
    ]:
        for _ in range(3):
            torch.testing.assert_close(ours(), theirs(), atol=2**-10, rtol=2**-10)
        mine, its = medians({"ours": ours, "theirs": theirs}, 200, 51).values()
        yield row(work, f"{mine * 1e6:.2f} us", f"PyTorch, {its * 1e6:.2f} us", mine / its, 2, True)


def copies() -> Iterator[str]:
    data = torch.randint(0, 255, (COPY_BYTES,), dtype=torch.uint8)
    there, tensor = rt.empty(COPY_BYTES, ox.u8), torch.empty_like(data, device="cuda")
    for kind, make in [("Pinned", rt.empty_pinned), ("Pageable", np.empty)]:
        ours = make(COPY_BYTES, ox.u8)
        # Both pageable arrays are NumPy's, since it asks for huge pages and PyTorch does not.
        theirs = data.pin_memory() if kind == "Pinned" else torch.from_numpy(np.empty_like(ours))
        ours[:], theirs[:] = data.numpy(), data
        for way, calls in {
            "to": [lambda x=ours: rt.copy(there, x), lambda x=theirs: tensor.copy_(x)],
            "from": [lambda x=ours: rt.copy(x, there), lambda x=theirs: x.copy_(tensor)],
        }.items():
            mine, its = medians(dict(enumerate(calls)), 1, 15).values()
            rates = (f"{COPY_BYTES / seconds / 1e9:.1f} GB/s" for seconds in (mine, its))
            work = f"{kind} copy of 256 MiB {way} the GPU"
            yield row(work, next(rates), f"PyTorch, {next(rates)}", its / mine, 0.95, most=False)
            if way == "to":
                ours[:] = theirs[:] = 0
        assert np.array_equal(ours, data)
        assert torch.equal(theirs, data)


def imports() -> Iterator[str]:
    script = "import time; t = time.perf_counter(); import {}; print(time.perf_counter() - t)"
    samples = {"oxide.runtime": [], "numpy": []}
    with tempfile.TemporaryDirectory() as bytecode:  # As pip leaves it, even if run from source.
        environment = os.environ | {"PYTHONPYCACHEPREFIX": bytecode, "PYTHONDONTWRITEBYTECODE": ""}
        for _ in range(22):
            for name, times in samples.items():
                command = [sys.executable, "-c", script.format(name)]
                times.append(float(subprocess.check_output(command, env=environment)))
    ours, theirs = (statistics.median(times[1:]) for times in samples.values())
    shown = f"{ours * 1e3:.0f} ms", f"`import numpy`, {theirs * 1e3:.0f} ms"
    yield row("`import oxide.runtime`", *shown, ours / theirs, 1.5, most=True)


def memory() -> Iterator[str]:
    """Each launch writes a new array. One in 20 has a length that no cache still knows."""
    ones, streams = rt.full(5000, 1, ox.f32), [rt.Stream(), rt.Stream()]
    pool = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH
    handle, readings = rt.default_device()._backend._pool._handle, []
    for turn in range(10):
        with streams[turn % 2]:
            for n in range(100_000):
                out = rt.empty(1000 if n % 20 else n // 20 + 1, ox.f32)
                add.over(len(out))(ones, ones, out)
        assert (out.to_numpy() == 2).all()
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        readings.append((resident, int(cu.cuMemPoolGetAttribute(handle, pool)[1])))
    for side, first, last in zip(("Host", "Device"), readings[1], readings[-1], strict=True):
        shown = f"{last / 2**20:.1f} MiB", f"after 200,000, {first / 2**20:.1f} MiB"
        yield row(f"{side} memory after a million launches", *shown, last / first, 1.01, most=True)


PARTS = {part.__name__: part for part in (launches, library, copies, imports, memory)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)} (default: all)")
    chosen = parser.parse_args().parts or list(PARTS)
    if unknown := set(chosen) - set(PARTS):
        parser.error(f"no part is named {min(unknown)!r}")
    print(f"On {rt.default_device().name}:\n\n| Work | Oxide | Against | Ratio | Target |")
    print("|---|---|---|---|---|")
    for name in chosen:
        for line in PARTS[name]():
            print(line, flush=True)
