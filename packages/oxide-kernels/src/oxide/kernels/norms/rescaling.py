"""In kernels: the slow way to normalise a row whose summary could not be trusted.

That is a row whose squares overflow or underflow, or whose spread is lost beside its mean. It is
read again, scaled by a power of two and moved to its mean, neither of which changes its result.
This comes last in a kernel and holds one element at a time, so it costs other rows no registers.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import oxide.lang as ox
from oxide.kernels.collective.exponents import exponent_of, two_to_the
from oxide.kernels.dispatch.indexing import Unraveller
from oxide.kernels.norms.batches import Batch, Output
from oxide.kernels.norms.monoids import Among, Formula, alone


class Peak(NamedTuple):
    magnitude: Any


@dataclass(frozen=True)
class Peaks:
    """As much of a formula as a team needs to merge them."""

    real: Any

    def merge(self, parts: list[Peak], among: Among) -> Peak:
        greatest = parts[0].magnitude
        for part in ox.unroll(parts[1:]):
            greatest = np.fmax(greatest, part.magnitude)
        return Peak(among(np.fmax, greatest))


def rescale_if(
    is_unreliable: bool, formula: Formula, x: Any, output: Output, rows: Unraveller, team: Any
) -> None:
    """Every thread calls this. `output` has all the rows, and an unreliable one is unwritten."""
    # A cluster's first block works alone: its barriers in a branch would slow every remote store.
    is_wanted = is_unreliable and team.row < rows.size and ox.cluster.block_rank == 0
    helpers = team.in_block()
    if helpers.any(is_wanted):
        at = (*rows.indices(team.row if is_wanted else 0), ...)
        _normalise(formula, x[at], Output(output.row[at], *output[1:]), helpers, is_wanted)


def _normalise(formula: Formula, row: Any, output: Output, team: Any, is_wanted: bool) -> None:
    real = formula.real

    def elements() -> Iterator[tuple[int, Any]]:
        # To start at `member` would keep that in a register throughout the kernel.
        for at in range(team.size - 1 - team.member, len(row) if is_wanted else 0, team.size):
            yield at, real(row[at])

    peak = real(0)
    for _, x in elements():
        peak = np.fmax(peak, abs(x))
    (peak,) = team.merge(Peaks(real), Peak(peak))
    # Neither the squares nor `eps` can then overflow, and the greater is far from underflow.
    scale = two_to_the(-max(exponent_of(peak), exponent_of(formula.eps) >> 1), real)
    formula = formula.scaled(scale)

    pivot, whole = real(0), formula.nothing()
    for _ in range(formula.rounds):
        pivot += formula.mean(whole)
        part = formula.nothing()
        for _, x in elements():
            single = formula.summarise([[ox.fma(x, scale, -pivot)]], [True])
            part = formula.merge([part, single], alone)
        team.sync()
        whole = team.merge(formula, part)

    scaler = formula.scaler(whole, whole)
    for at, x in elements():
        output.write(Batch([at], [True], 1), [[ox.fma(x, scale, -pivot)]], scaler)
