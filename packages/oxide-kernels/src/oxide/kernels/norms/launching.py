"""The ways to run softmax or a norm, and which of them suits a problem best."""

import functools
from collections.abc import Callable
from typing import Any

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.collective.block import Across, Along
from oxide.kernels.dispatch.indexing import VECTOR_BYTES, Unraveller, divide_up
from oxide.kernels.dispatch.plan import Plan
from oxide.kernels.norms import heuristics as sharing
from oxide.kernels.norms import tuning
from oxide.kernels.norms.heuristics import Problem, Sharing
from oxide.kernels.norms.registers import in_registers
from oxide.kernels.norms.rows import in_passes

TeamKind = type[Along] | type[Across]


def by_registers(plan: Plan, problem: Problem) -> None:
    share = sharing.for_registers(problem)
    if _fits(share, plan.device):
        _in_registers(plan, problem, Along, share)
    else:
        by_passes(plan, problem)  # The strides are not those that were planned for.


def by_shared(plan: Plan, problem: Problem) -> None:
    share = sharing.for_passes(problem, plan.device)
    _in_passes(plan, problem, Along, share, sharing.staged_bytes(problem, share, plan.device))


def by_passes(plan: Plan, problem: Problem) -> None:
    _in_passes(plan, problem, Along, sharing.for_passes(problem, plan.device))


def by_columns(plan: Plan, problem: Problem) -> None:
    share, is_held = sharing.for_columns(problem, plan.device)
    (_in_registers if is_held else _in_passes)(plan, problem, Across, share)


Way = Callable[[Plan, Problem], None]

WAYS: dict[str, Way] = {
    "registers": by_registers,
    "shared": by_shared,
    "passes": by_passes,
    "columns": by_columns,
}


def ways_for(problem: Problem, device: rt.DeviceInfo) -> dict[str, Way]:
    """By name, with the best first."""
    held, staged = sharing.for_registers(problem), sharing.for_passes(problem, device)
    fits = {
        "registers": _fits(held, device),
        "shared": sharing.staged_bytes(problem, staged, device) > 0,
        "passes": True,
        "columns": True,
    }
    suits_registers = sharing.suits_registers(problem, held)
    names = ["registers", "shared"] if suits_registers else ["shared", "registers"]
    names = ["columns", *names, "passes"] if _is_across(problem) else [*names, "passes", "columns"]
    return {name: WAYS[name] for name in names if fits[name]}


def _fits(share: Sharing, device: rt.DeviceInfo) -> bool:
    return share.members <= max(share.threads, sharing.most_members(device))


def _is_across(problem: Problem) -> bool:
    """Whether neighbouring threads had better take neighbouring rows."""
    *_, across, along = map(abs, problem.x.strides)
    has_neighbours = problem.x.shape[-2] >= tuning.FEW_COLUMN_THREADS
    return 0 < across < along and (has_neighbours or problem.length <= tuning.NARROW_LOADS)


def _in_registers(plan: Plan, problem: Problem, team: TeamKind, share: Sharing) -> None:
    most = max(tuning.WEIGHT_BYTES // (share.width * max(problem.affine_bytes, 4)), 1)
    # For as many turns, equal ones take the fewest registers.
    stores = divide_up(share.loads, divide_up(share.loads, most)) if problem.affine_bytes else most
    _launch(plan, in_registers, problem, team, share, share.width, share.loads, stores)


def _in_passes(
    plan: Plan, problem: Problem, team: TeamKind, share: Sharing, staged_bytes: int = 0
) -> None:
    is_ragged = share.width > 1 and problem.is_ragged
    misalignment = ox.u8(problem.x.address % VECTOR_BYTES) if is_ragged else None
    spares_l1 = staged_bytes > 0 and problem.affine_bytes > 0 and (problem.is_heavy or is_ragged)
    settings = misalignment, share.width, share.loads, staged_bytes > 0, spares_l1
    _launch(plan, in_passes, problem, team, share, *settings, shared_bytes=staged_bytes)


def _launch(
    plan: Plan,
    body: Callable[..., None],
    problem: Problem,
    team: TeamKind,
    share: Sharing,
    *settings: Any,
    shared_bytes: int = 0,
) -> None:
    members, threads = share.members, share.threads
    kernel = _kernel(body, threads, divide_up(members, threads), share.resident)
    launch = kernel.configure(divide_up(problem.rows * members, threads), shared_bytes=shared_bytes)
    levels = ox.u8((min(members, threads) - 1).bit_length())
    plan.launch(launch, *problem, Unraveller.of(problem.x.shape[:-1]), team(levels), *settings)


@functools.cache
def _kernel(body: Callable[..., None], threads: int, blocks: int, resident: int) -> Any:
    return ox.kernel(
        body,
        block=threads,
        cluster=blocks if blocks > 1 else None,
        min_blocks=resident,
        negative_indices=False,
        fast_math=True,
        # A lane would fuse its own product into a merge, and so disagree with others on a centre.
        fma=False,
    )
