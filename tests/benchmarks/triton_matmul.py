"""A matmul in Triton that uses `mma.sync` on any chip."""

import os
from typing import NamedTuple
from unittest import mock

import torch
import triton
import triton.language as tl
from triton.compiler import CompiledKernel


class Config(NamedTuple):
    m: int
    n: int
    k: int
    warps: int
    stages: int


@triton.jit(do_not_specialize=["m", "n", "k"])
def _kernel(
    a,
    b,
    c,
    m,
    n,
    k,
    tile_m: tl.constexpr,
    tile_n: tl.constexpr,
    tile_k: tl.constexpr,
    a_by_rows: tl.constexpr,
    b_by_rows: tl.constexpr,
    unit_m: tl.constexpr,
    unit_n: tl.constexpr,
    unit_k: tl.constexpr,
    whole_k: tl.constexpr,
):
    # Triton copies vectors only if it knows that the lengths are multiples of them.
    m, n, k = m // unit_m * unit_m, n // unit_n * unit_n, k // unit_k * unit_k
    per_group = 8 * tl.cdiv(n, tile_n)
    first, within = tl.program_id(0) // per_group * 8, tl.program_id(0) % per_group
    height = min(tl.cdiv(m, tile_m) - first, 8)
    rows = (first + within % height) * tile_m + tl.arange(0, tile_m)
    cols = within // height * tile_n + tl.arange(0, tile_n)
    ks = tl.arange(0, tile_k)
    if a_by_rows:
        left, left_step = a + (rows % m)[:, None] * k + ks[None, :], tile_k
    else:
        left, left_step = a + (rows % m)[:, None] + ks[None, :] * m, tile_k * m
    if b_by_rows:
        right, right_step = b + ks[:, None] * n + (cols % n)[None, :], tile_k * n
    else:
        right, right_step = b + ks[:, None] + (cols % n)[None, :] * k, tile_k
    acc = tl.zeros((tile_m, tile_n), tl.float32)
    for done in range(0, k, tile_k):
        if whole_k:
            acc = tl.dot(tl.load(left), tl.load(right), acc)
        else:
            x = tl.load(left, mask=ks[None, :] < k - done, other=0)
            acc = tl.dot(x, tl.load(right, mask=ks[:, None] < k - done, other=0), acc)
        left += left_step
        right += right_step
    inside = (rows < m)[:, None] & (cols < n)[None, :]
    tl.store(c + rows[:, None] * n + cols[None, :], acc.to(c.dtype.element_ty), mask=inside)


def matmul(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor, config: Config) -> CompiledKernel:
    """For packed operands in either order, and a row-major `c`. Gives the compiled kernel."""
    (m, k), n = a.shape, b.shape[1]
    orders = a.is_contiguous(), b.is_contiguous()
    units = tuple(1 if length % 8 else 8 for length in (1 if orders[0] else m, n, k))
    launch = _kernel[(triton.cdiv(m, config.m) * triton.cdiv(n, config.n),)]
    constants = *config[:3], *orders, *units, k % config.k == 0
    return launch(a, b, c, m, n, k, *constants, num_warps=config.warps, num_stages=config.stages)


def build(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor, config: Config) -> None:
    """Compile what `matmul` will then find, with wgmma turned off for this kernel alone."""
    with mock.patch.dict(os.environ, DISABLE_MMA_V3="1"):
        ptx = matmul(a, b, c, config).asm["ptx"]
    if "mma.sync" not in ptx or "wgmma" in ptx:
        raise RuntimeError("Triton did not use mma.sync")
