"""ok.quantize and ok.dequantize against a copy that moves as many bytes as they must."""

from functools import partial

import torch

import oxide.kernels as ok
import oxide.lang as ox
from harness import Baseline, Case

SHAPE = (2**16, 2**12)
TARGET = 0.8
SOURCES = {"f32": torch.float32, "bf16": torch.bfloat16}
CODES = {"i8": (ox.i8, 127.0), "f8e4m3": (ox.f8e4m3, 448.0), "int4": ("int4", 7.0)}


def reference(x: torch.Tensor, name: str, block: int | None) -> tuple[torch.Tensor, torch.Tensor]:
    """The bytes of the codes, and the f32s that they stand for."""
    blocks = x.float().view(-1, block or x.numel())
    # PyTorch would multiply by the reciprocal of a divisor that is on the host.
    scales = blocks.abs().amax(1, keepdim=True) / blocks.new_full((1, 1), CODES[name][1])
    quotients = blocks / scales
    codes = quotients.to(torch.float8_e4m3fn) if name == "f8e4m3" else quotients.round().char()
    stored = codes.view(torch.uint8).view(x.shape)
    if name == "int4":
        stored = stored[:, ::2] & 15 | stored[:, 1::2] << 4
    return stored, (codes.float() * scales).view(x.shape)


def _copy(nbytes: int, untouched: torch.Tensor) -> Baseline:
    source, target = (torch.zeros(nbytes // 8, device="cuda") for _ in range(2))
    return Baseline("device copy", lambda: target.copy_(source), TARGET, expected=untouched)


def _how(block: int | None) -> str:
    return "per tensor" if block is None else f"in blocks of {block:,}"


def quantize(source: str, name: str, block: int | None) -> Case:
    x = torch.randn(SHAPE, device="cuda").to(SOURCES[source])
    expected = reference(x, name, block)[0]
    out, zeros = torch.zeros_like(expected), torch.zeros_like(expected)
    moved = out.nbytes + (2 * x.nbytes if block is None else x.nbytes + 4 * x.numel() // block)

    def oxide() -> None:
        # There is no `out=`, so `out` becomes a view of each new result.
        out.set_(ok.quantize(x, CODES[name][0], block=block).values.view(torch.uint8))

    return Case(
        name=f"{source} to {name}, 2^28 {_how(block)}",
        work=moved,
        unit="GB/s",
        oxide=oxide,
        baselines=[_copy(moved, zeros)],
        inputs=[x],
        out=out,
        expected=expected.short(),
        atol=0,
        initial=zeros,
    )


def dequantize(result: str, name: str, block: int | None) -> Case:
    x = torch.randn(SHAPE, device="cuda").to(SOURCES[result])
    q = ok.quantize(x, CODES[name][0], block=block)
    out, zeros = torch.zeros_like(x), torch.zeros_like(x)
    moved = q.values.nbytes + q.scales.nbytes + out.nbytes
    return Case(
        name=f"{name} to {result}, 2^28 {_how(block)}",
        work=moved,
        unit="GB/s",
        oxide=lambda: ok.dequantize(q, out=out),
        baselines=[_copy(moved, zeros)],
        inputs=[q.values, q.scales],
        out=out,
        expected=reference(x, name, block)[1].to(x.dtype).float(),
        atol=0,
        initial=zeros,
    )


KINDS = (("i8", None), ("i8", 4096), ("f8e4m3", 128), ("int4", 32))
CASES = [
    partial(case, floats, *kind)
    for case in (quantize, dequantize)
    for floats in SOURCES
    for kind in KINDS
]
