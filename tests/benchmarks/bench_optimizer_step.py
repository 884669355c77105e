"""An optimiser's step over a list of tensors, against PyTorch's fused and `foreach` kernels."""

import math
from functools import partial

import torch

import harness
import oxide.lang as ox
from harness import Baseline, Case, copy_baseline

LR, BETA1, BETA2, EPS, DECAY, STEP = 1e-3, 0.9, 0.999, 1e-8, 0.01, 10
THREADS = 1 << 18


def _transformer(width: int, layers: int, words: int) -> list[int]:
    """The lengths of a GPT-2's weights and biases."""
    matrices = [3 * width * width, width * width, 4 * width * width, 4 * width * width]
    vectors = [3 * width, 4 * width, *[width] * 6]
    return [words * width, 1024 * width, *(matrices + vectors) * layers, width, width]


MODELS = {
    "GPT-2, 148 tensors": _transformer(768, 12, 50_257),
    "500 tensors of 64 Ki": [1 << 16] * 500,
}


@ox.kernel
def sgd(params: list[ox.Disjoint], grads: list[ox.Array], lr: ox.f32):
    for t in range(len(params)):
        for i in ox.grid_stride(len(params[t])):
            params[t][i] -= lr * grads[t][i]


def updated(p, g, m, v, sqrt=math.sqrt):
    """One step of AdamW, on numbers or on tensors."""
    m, v = BETA1 * m + (1 - BETA1) * g, BETA2 * v + (1 - BETA2) * g * g
    scale = sqrt(v) / math.sqrt(1 - BETA2**STEP) + EPS
    return p * (1 - LR * DECAY) - LR / (1 - BETA1**STEP) * m / scale, m, v


@ox.kernel
def adamw_in_turn(
    ps: list[ox.Disjoint], gs: list[ox.Array], ms: list[ox.Disjoint], vs: list[ox.Disjoint]
):
    """The whole grid takes each tensor in turn."""
    for p, g, m, v in zip(ps, gs, ms, vs, strict=True):
        for i in ox.grid_stride(len(p)):
            p[i], m[i], v[i] = updated(p[i], g[i], m[i], v[i])


@ox.kernel(block=256)
def adamw_in_rows(ps: list[ox.Mut], gs: list[ox.Array], ms: list[ox.Mut], vs: list[ox.Mut]):
    """Each row of blocks takes one tensor."""
    t, first = ox.block_idx.y, ox.block_idx.x * 256 + ox.thread_idx.x
    p, g, m, v = ps[t], gs[t], ms[t], vs[t]
    for i in range(first, len(p), ox.grid_dim.x * 256):
        p[i], m[i], v[i] = updated(p[i], g[i], m[i], v[i])


def _tensors(lengths: list[int], kinds: int) -> tuple[torch.Tensor, list[list[torch.Tensor]]]:
    """One tensor, which the harness can check as a whole, and a list of views of each row."""
    whole = torch.rand(kinds, sum(lengths), device=harness.DEVICE) + 0.5
    return whole, [list(row.split(lengths)) for row in whole]


def sgd_case(model: str, lengths: list[int]) -> Case:
    (state, (params,)), (gradient, (grads,)) = _tensors(lengths, 1), _tensors(lengths, 1)
    return Case(
        name=f"SGD, {model}",
        work=3 * state.nbytes,
        unit="GB/s",
        oxide=lambda: sgd.over(THREADS)(params, grads, LR),
        baselines=[
            Baseline(
                "PyTorch foreach", lambda: torch._foreach_add_(params, grads, alpha=-LR), None
            ),
            copy_baseline(3 * state.nbytes, None),
        ],
        inputs=[gradient],
        out=state,
        expected=state.double() - LR * gradient.double(),
        rtol=1e-6,
        initial=state.clone(),
    )


def adamw_case(in_rows: bool, model: str, lengths: list[int]) -> Case:
    (state, (ps, ms, vs)), (gradient, (gs,)) = _tensors(lengths, 3), _tensors(lengths, 1)
    steps = [torch.tensor(float(STEP), device=harness.DEVICE) for _ in lengths]
    settings = {"lr": LR, "beta1": BETA1, "beta2": BETA2, "weight_decay": DECAY, "eps": EPS}
    fused = partial(torch._fused_adamw_, **settings, amsgrad=False, maximize=False)
    columns = min(math.ceil(max(lengths) / 2048), 1024)
    launch = adamw_in_rows.configure((columns, len(ps))) if in_rows else adamw_in_turn.over(THREADS)
    moved = 2 * state.nbytes + gradient.nbytes

    def expected() -> tuple[torch.Tensor, float]:
        p, m, v = state.double()
        return torch.stack(updated(p, gradient[0].double(), m, v, torch.sqrt)), 0.0

    return Case(
        name=f"AdamW, {'a row of blocks for each tensor' if in_rows else 'in turn'}, {model}",
        work=moved,
        unit="GB/s",
        oxide=lambda: launch(ps, gs, ms, vs),
        baselines=[
            Baseline("PyTorch fused", lambda: fused(ps, gs, ms, vs, [], steps), None),
            copy_baseline(moved, None),
        ],
        inputs=[gradient],
        out=state,
        expected=expected,
        rtol=1e-6,
        initial=state.clone(),
    )


CASES = [
    partial(case, model=model, lengths=lengths)
    for case in (sgd_case, partial(adamw_case, False), partial(adamw_case, True))
    for model, lengths in MODELS.items()
]
