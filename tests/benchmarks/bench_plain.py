"""Kernels as a newcomer writes them, checks on, against the same source in unchecked CUDA C++."""

import functools
import importlib
import importlib.util
from dataclasses import dataclass
from pathlib import Path

import torch

import harness
import nvcc
from harness import Baseline, Case, copy_baseline
from plain.problems import PROBLEMS, Arrays, Problem
from timing import Call

CUDA_SOURCE = Path(__file__).with_name("plain") / "cuda_kernels.cu"
LARGE, UNSEEN, SMALL = "Large sizes", "Large sizes of kernels written after tuning", "Small sizes"
TARGETS = {LARGE: 0.97, UNSEEN: 0.97, SMALL: 0.95}
MEAN_TARGETS = {LARGE: {"nvcc": 2.0}, UNSEEN: {"nvcc": 2.0}, SMALL: {"nvcc": None}}

IN_NUMBA = {
    "saxpy": 2**26,
    "naive_matmul": 1536**2,
    "tiled_matmul": 1536**2,
    "stencil": 8192**2,
    "transpose": 8192**2,
    "histogram": 2**27,
    "csr_matvec": 2**25,
    "nbody": 2**30,
    "mandelbrot": 4096**2,
    "softmax": 2**26,
}
SIZES = IN_NUMBA | {
    "add_f32": 100_000_007,
    "add_bf16": 100_000_007,
    "silu": 100_000_007,
    "threshold": 200_000_003,
    "grey": 64_000_000,
    "jacobi": 8000**2,
    "blur": 8000**2,
    "naive_transpose": 8000**2,
    "min_plus": 2048**2,
    "distances": 4096**2,
    "row_norms": 96_000_000,
    "count_bytes": 50_000_000,
    "atomic_dot": 4_000_000,
    "fir": 50_000_000,
    "sobel": 10_000**2,
    "padded_conv": 8000**2,
    "heat_3d": 400**3,
    "particles": 10_000_000,
    "adamw": 30_000_000,
    "grid_stride_saxpy": 100_000_000,
    "gather": 50_000_000,
}
"""Each kernel's large size."""
UNSEEN_SIZES = {
    "alpha_blend": 6000**2,
    "demosaic": 6000**2,
    "bilateral": 4000**2,
    "decibels": 50_000_000,
    "beamform": 32_000_000,
    "gray_scott": 4096**2,
    "lattice_boltzmann": 9 * 2048**2,
    "lorenz": 10_000_000,
    "batch_norm": 256 * 64 * 56**2,
    "rotary": 8192 * 32 * 128,
}
"""The same for kernels that the compiler was not tuned on."""
ODD_SIZES = {"jacobi": 8001**2, "blur": 8001**2, "naive_transpose": 8001**2, "sobel": 9999**2}
MISALIGNED = ("add_f32", "add_bf16", "threshold", "fir")
CUBIC = ("naive_matmul", "tiled_matmul", "min_plus")
"""Their work at 10^6 elements is not small."""
ROTATED_BYTES = 10**6
"""Smaller cases run from L2, since it would take thousands of sets of arrays to leave it."""


class Tensors(Arrays):
    """Makes tensors on the GPU."""

    xp = torch

    @property
    def sm_count(self) -> int:
        return torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count

    def buffer(self, count: int, dtype: str) -> torch.Tensor:
        return torch.zeros(count, dtype=getattr(torch, dtype), device=harness.DEVICE)

    def arange(self, count: int) -> torch.Tensor:
        return torch.arange(count, device=harness.DEVICE)

    def cast(self, x: torch.Tensor, dtype: str) -> torch.Tensor:
        return x.to(getattr(torch, dtype), copy=True)

    def draw(self, shape: tuple[int, ...], normal: bool) -> torch.Tensor:
        return (torch.randn if normal else torch.rand)(shape, device=harness.DEVICE)


@dataclass(frozen=True)
class Plain:
    """Makes a case. Its `str`, such as `blur 64016001 large odd`, is what `-k` searches."""

    name: str
    n: int
    group: str = LARGE
    layout: str = ""  # "odd" for rows that are misaligned, or "misaligned" for arrays that are.

    def __str__(self) -> str:
        group = {LARGE: "large", UNSEEN: "unseen", SMALL: "small"}[self.group]
        return f"{self.name} {self.n} {group} {self.layout}".strip()

    def __call__(self) -> Case:
        misaligned = self.layout == "misaligned"
        problem = PROBLEMS[self.name](Tensors(misaligned), self.n)
        arguments = [*problem.arguments, *problem.lengths]
        compiled = nvcc.bind(CUDA_SOURCE, self.name, *problem.geometry, arguments)
        uncoarsened = functools.partial(problem.run, coarsen=False)
        baselines = [
            Baseline("nvcc", compiled, TARGETS[self.group]),
            Baseline("`coarsen=False`", uncoarsened, None, same_bits=problem.repeatable),
        ]
        if problem.elementwise and self.group != SMALL:
            target = 0.75 if problem.transposed else 0.85 if self.layout else 0.92
            baselines.append(copy_baseline(int(problem.work), target))
        if IN_NUMBA.get(self.name) == self.n and importlib.util.find_spec("numba"):
            baselines.append(Baseline("Numba", _numba_call(self.name, problem), None))
        inputs = [array for array in problem.arrays if array is not problem.out]
        is_tiny = sum(array.nbytes for array in problem.arrays) < ROTATED_BYTES
        return Case(
            name=f"{self.name}, {problem.size}{', misaligned' * misaligned}",
            work=problem.work,
            unit=problem.unit,
            oxide=problem.run,
            baselines=baselines,
            inputs=[] if is_tiny else inputs,
            out=problem.out,
            expected=problem.reference,
            initial=problem.initial,
            repeatable=problem.repeatable,
            device_only=True,
            group=self.group,
        )


def _numba_call(name: str, problem: Problem) -> Call:
    # Left to the first call, where a failure costs only Numba's figure.
    @functools.cache
    def prepared() -> Call:
        kernels = importlib.import_module("plain.numba_kernels")
        # Numba would otherwise wrap each tensor again at every launch.
        wrap = kernels.cuda.as_cuda_array
        wrapped = [wrap(a) if torch.is_tensor(a) else a for a in problem.arguments]
        # Its default stream is PyTorch's too.
        return functools.partial(getattr(kernels, name)[problem.geometry], *wrapped)

    return lambda: prepared()()


CASES = [
    *(Plain(name, n) for name, n in SIZES.items()),
    *(Plain(name, n, layout="odd") for name, n in ODD_SIZES.items()),
    *(Plain(name, SIZES[name], layout="misaligned") for name in MISALIGNED),
    *(Plain(name, 3200**2) for name in ("add_f32", "blur")),
    *(Plain(name, n, UNSEEN) for name, n in UNSEEN_SIZES.items()),
    *(Plain(name, 10**4, SMALL) for name in PROBLEMS),
    *(Plain(name, 10**5, SMALL) for name in (*CUBIC, "add_f32", "blur", "count_bytes", "fir")),
    *(Plain(name, 10**6, SMALL) for name in PROBLEMS if name not in CUBIC),
]
