"""Ranks the variants of all the kernels that can compute a product, by estimated time."""

from dataclasses import replace
from functools import lru_cache

import oxide.runtime as rt
from oxide.kernels.dispatch.plan import ranked
from oxide.kernels.matmul import (
    bf16x3,
    c128,
    complex_products,
    direct,
    gemv,
    simt,
    skinny,
    sm80,
    sm90,
)
from oxide.kernels.matmul.problem import Estimate, GemmVariant, Problem

_KERNELS = sm90, sm80, bf16x3, c128, skinny, gemv, direct, simt
"""Each lists its variants for a problem by `estimates`."""
_MAX_FACTOR = 128


def rank_variants(problem: Problem) -> dict[str, GemmVariant]:
    """By name, with the one that should be fastest first."""
    device, a, b = problem[:3]

    def rank(
        sm_count: int, batch: int, m: int, n: int, k: int, *sizes: int
    ) -> dict[str, GemmVariant]:
        return _ranked(
            problem._replace(
                device=replace(device, sm_count=sm_count),
                a=a._replace(matrices=sizes[0], alignment=sizes[1]),
                b=b._replace(matrices=sizes[2], alignment=sizes[3]),
                mnk=(m, _with_factor(n, sizes[4]), _with_factor(k, sizes[5])),
                batch=batch,
            )
        )

    sizes = a.matrices, a.alignment, b.matrices, b.alignment
    # `ranked` rounds lengths, but the alignment of C's rows and of weights depends on the low bits.
    factors = (rt.symbolic.gcd(length, _MAX_FACTOR) for length in problem.mnk[1:])
    return ranked(rank, device.sm_count, problem.batch, *problem.mnk, *sizes, *factors)


def _with_factor(length: int, factor: int) -> int:
    """The most up to `length` whose gcd with `_MAX_FACTOR` is `factor`, if there is any."""
    period = min(2 * factor, _MAX_FACTOR)
    return length - (length - factor) % period if length >= factor else length


def _estimates(problem: Problem) -> list[Estimate]:
    timed = [each for kernel in _KERNELS for each in kernel.estimates(problem)]
    return [*timed, *complex_products.estimates(problem, least_time, rank_variants)]


def least_time(problem: Problem) -> float:
    """The nanoseconds that the fastest variant should take."""
    return min(each.time for each in _estimates(problem))


@lru_cache(1024)
def _ranked(problem: Problem) -> dict[str, GemmVariant]:
    timed = _estimates(problem)
    timed.sort(key=lambda each: (problem.is_layer and each.name not in sm90.FOR_LAYERS, each.time))
    return {name: variant for _, name, variant in timed}
