"""ok.softmax, rms_norm and layer_norm against a copy of the same bytes, and torch.compile."""

from functools import cache, partial

import torch

import oxide.kernels as ok
from harness import Baseline, Case

BYTES = 2**29
LENGTHS = (256, 1024, 4096, 16_384, 131_072)
VOCABULARY = 50_257
DTYPES = {"bf16": torch.bfloat16, "f32": torch.float32}


def _softmax(x):
    return torch.softmax(x, -1)


def _rms_norm(x, weight):
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6) * weight


def _layer_norm(x, weight, bias):
    return torch.nn.functional.layer_norm(x, weight.shape, weight, bias, 1e-5)


FUNCTIONS = {
    "softmax": (ok.softmax, _softmax, 0),
    "rms_norm": (ok.rms_norm, _rms_norm, 1),
    "layer_norm": (ok.layer_norm, _layer_norm, 2),
}
"""Ours, PyTorch's, and how many vectors they take after `x`."""


@cache
def _compiled():
    torch._dynamo.config.recompile_limit = len(CASES)

    @torch.compile(dynamic=False, fullgraph=True)
    def compiled(function, y, inputs):
        y.copy_(function(*[tensor.float() for tensor in inputs]))

    return compiled


def rows(name: str, dtype: str, length: int) -> Case:
    ours, theirs, vectors = FUNCTIONS[name]
    random = partial(torch.randn, device="cuda", dtype=DTYPES[dtype])
    x = random(BYTES // DTYPES[dtype].itemsize // length, length)
    inputs, y = [x, *(random(length) for _ in range(vectors))], torch.empty_like(x)
    compiled = _compiled()
    return Case(
        name=f"{dtype} {name} of {len(x):,} by {length:,}",
        work=x.nbytes + y.nbytes,
        unit="GB/s",
        oxide=lambda: ours(*inputs, out=y),
        baselines=[
            Baseline("device copy", lambda: y.copy_(x), target=0.85, expected=x),
            Baseline("torch.compile", lambda: compiled(theirs, y, inputs), target=1.0),
        ],
        inputs=inputs,
        out=y,
        expected=theirs(*[tensor.double() for tensor in inputs]),
        # A rounding to bf16, or some tens in f32. A bias may cancel the rest of its result.
        rtol=2**-7 if dtype == "bf16" else 2**-16,
        atol=2**-16 if name == "layer_norm" else 0.0,
    )


CASES = [
    partial(rows, name, dtype, length)
    for name in FUNCTIONS
    for dtype in DTYPES
    for length in (*LENGTHS, *([VOCABULARY] if name == "softmax" else []))
]
