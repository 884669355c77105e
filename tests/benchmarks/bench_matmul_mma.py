"""The `mma.sync` matmul against Triton's best configuration on the same instructions.

With `OXIDE_CUDA_ARCH=sm_80` or `sm_86` it times that chip's default, within that chip's shared
memory. Otherwise it times the first `mma-` variant, which on Hopper is that of sm_100.
"""

import functools
import math

import torch
from triton.testing import do_bench

import oxide.kernels as ok
import triton_matmul
from harness import Baseline, Case
from triton_matmul import Config

LARGE = Config(128, 128, 64, 4, 3), Config(128, 128, 64, 4, 4), Config(128, 256, 64, 8, 3)
SMALL = Config(128, 64, 64, 4, 4), Config(64, 128, 128, 4, 3), Config(64, 64, 128, 4, 4)
"""Each of these was the fastest for some shape, in a wider search on an H200."""

PRODUCTS = [
    ("a @ b", (4096, 4096, 4096), LARGE),
    ("a @ b.T", (4096, 4096, 4096), LARGE),
    ("a.T @ b", (2048, 2048, 2048), LARGE),
    ("a.T @ b.T", (3072, 3072, 3072), LARGE),
    ("a @ b", (1024, 1024, 1024), SMALL),
    ("a @ b.T", (8192, 768, 2304), LARGE),
    ("a @ b.T", (2048, 4096, 14336), LARGE),
    ("a @ b.T", (64, 4096, 14336), SMALL),
    ("a @ b.T", (256, 4096, 4096), SMALL),
    ("a.T @ b", (768, 8192, 768), SMALL),
    ("a @ b", (3000, 3000, 3000), LARGE),
    ("a @ b.T", (1000, 776, 50257), LARGE),
]
"""A shape is M, K and N."""
NAMES = {torch.bfloat16: "bf16", torch.float16: "f16"}

_fastest: dict[str, Config] = {}


def operand(rows: int, cols: int, spelling: str, dtype: torch.dtype) -> torch.Tensor:
    if spelling.endswith(".T"):
        return torch.randn(cols, rows, dtype=dtype, device="cuda").T
    return torch.randn(rows, cols, dtype=dtype, device="cuda")


def product(
    spelling: str, shape: tuple[int, int, int], configs: tuple[Config, ...], dtype: torch.dtype
) -> Case:
    (m, k, n), (left, right) = shape, spelling.split(" @ ")
    a, b = operand(m, k, left, dtype), operand(k, n, right, dtype)
    c, name = a.new_empty(m, n), f"{NAMES[dtype]} `{spelling}`, {m} x {k} x {n}"
    variant = next(each for each in ok.variants(ok.matmul, a, b) if each.startswith("mma-"))
    for config in configs:
        triton_matmul.build(a, b, c, config)

    def time(config: Config) -> float:
        return do_bench(lambda: triton_matmul.matmul(a, b, c, config), 5, 20, return_mode="median")

    def theirs() -> None:
        if name not in _fastest:
            _fastest[name] = min(configs, key=time)
        triton_matmul.matmul(a, b, c, _fastest[name])

    return Case(
        name=name,
        work=2 * math.prod(shape),
        unit="TFLOP/s",
        oxide=lambda: ok.matmul(a, b, out=c, variant=variant),
        baselines=[Baseline("Triton, `mma.sync`", theirs, 1.0, tunes=True)],
        inputs=[a, b],
        out=c,
        expected=lambda: (a.float() @ b.float(), math.sqrt(k) * 2**-10),
        rtol=2**-7,
        seconds=0.4,
        device_only=True,
    )


CASES = [functools.partial(product, *each, [*NAMES][at % 2]) for at, each in enumerate(PRODUCTS)]
