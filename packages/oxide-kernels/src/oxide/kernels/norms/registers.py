"""Normalises rows that fit in the registers of their threads."""

from typing import Any

import oxide.lang as ox
from oxide.kernels.collective.block import Team
from oxide.kernels.dispatch.indexing import Unraveller
from oxide.kernels.norms.batches import Output, Runs, require_rows
from oxide.kernels.norms.monoids import Formula
from oxide.kernels.norms.rescaling import rescale_if


def in_registers(
    formula: Formula,
    x: ox.Array,
    weight: Any,
    bias: Any,
    out: ox.Mut,
    rows: Unraveller,
    team: Team,
    width: ox.Const[int],
    loads: ox.Const[int],
    stores: ox.Const[int],
) -> None:
    """Rows lie along the last axis, and are whole runs of `width`.

    A thread holds up to `loads` runs, and writes `stores` of them at a time.
    """
    require_rows(x, (out, weight, bias), width)
    ox.grid.wait_for_previous()
    at, runs = (*rows.indices(team.row), ...), Runs(x.shape[-1], width)
    has_work = team.row < rows.size and team.member < runs.size
    batch = runs.batch(team.member, team.size, loads)
    held = batch.load(x[at], formula.real) if has_work else ((formula.real(0),) * width,) * loads
    team.announce()

    part = formula.summarise(held, batch.present)
    whole = team.merge(formula, part if has_work else formula.nothing())

    is_unreliable = formula.may_rescale and not formula.is_reliable(whole)
    if has_work and not is_unreliable:
        output, scale = Output(out[at], weight, bias), formula.scaler(part, whole)
        for n in ox.unroll(range(0, loads, stores)):
            output.write(batch.part(n, stores), held[n : n + stores], scale)
    if formula.may_rescale:
        rescale_if(is_unreliable, formula, x, Output(out, weight, bias), rows, team)
