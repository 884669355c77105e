"""ok.attention against cuDNN and PyTorch's flash back end."""

from functools import partial

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import oxide.kernels as ok
from harness import Baseline, Case

HEADS, DIM, TOKENS = 16, 128, 32768
_QUERIES_AT_ONCE = 2048


def reference(q, k, v, causal: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """The result in f32, and the same of `abs(v)`, to which the rounding is proportional."""
    both = torch.cat([v, v.abs()], -1).float()
    results, positions = torch.empty_like(both), torch.arange(q.shape[2], device="cuda")
    for batch in range(len(q)):
        for top in range(0, q.shape[2], _QUERIES_AT_ONCE):
            rows = slice(top, top + _QUERIES_AT_ONCE)
            scores = q[batch, :, rows].float() @ k[batch].float().mT * DIM**-0.5
            if causal:
                scores.masked_fill_(positions > positions[rows, None], -torch.inf)
            results[batch, :, rows] = scores.softmax(-1) @ both[batch]
    return results[..., :DIM], results[..., DIM:]


def forward(length: int, causal: bool) -> Case:
    shape = TOKENS // length, HEADS, length, DIM
    q, k, v = (torch.randn(shape, device="cuda", dtype=torch.bfloat16) for _ in range(3))
    out, (expected, magnitude) = torch.empty_like(q), reference(q, k, v, causal)

    def theirs(backend: SDPBackend) -> torch.Tensor:
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(q, k, v, is_causal=causal)

    return Case(
        name=f"bf16 {'causal' if causal else 'full'} attention, {' x '.join(map(str, shape))}",
        work=4 * q.numel() * length / (1 + causal),
        unit="TFLOP/s",
        oxide=lambda: ok.attention(q, k, v, causal=causal, out=out),
        baselines=[
            Baseline("cuDNN", partial(theirs, SDPBackend.CUDNN_ATTENTION), 0.9, allocates=True),
            Baseline("flash", partial(theirs, SDPBackend.FLASH_ATTENTION), 1.6, allocates=True),
        ],
        inputs=[q, k, v],
        out=out,
        expected=expected,
        atol=magnitude * 2**-8,
        rtol=2**-8,
        seconds=0.5,
    )


CASES = [partial(forward, 2**n, causal) for causal in (False, True) for n in range(11, 15)]
