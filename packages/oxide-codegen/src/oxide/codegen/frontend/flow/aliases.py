"""Keeps aliasing right where a variable may name one of several arrays or mutable objects.

Where paths meet, such a variable gets a *snapshot*: a new object whose contents are phis. That
keeps `v = step(v)` in registers, and it is right as long as nothing can tell the snapshot from its
sources. So each snapshot has *roots*, the objects that it may really be, and a write to an object
makes every other that shares a root with it *stale*.

A snapshot that may be a view of an argument also has that view as phis. So after a write to an
argument it is only *outdated*, and is loaded again before its next use.

Most stale objects are never read. If a stale array is, the kernel is evaluated again, and those
joins keep the arrays themselves where they can. Anything else is refused.
"""

from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple, NoReturn

from oxide import ir
from oxide.codegen.frontend.context import Context, UnrollError
from oxide.codegen.frontend.values import Array, Conflict, Slot
from oxide.ir.dialects.definition import has_trait

_WAITS = ("gpu.fence", "gpu.atomic", "gpu.cluster_barrier")
_STALE = "it may be the same object as another, which has been changed since"
_COPY_IT = "assign a copy, such as `a.copy()` or `list(a)`, or change one object in place"


class NeedsIdentity(Exception):
    """The kernel must be evaluated again: `Context.exact_joins` has grown."""


class Origin(NamedTuple):
    """The view of an argument that a snapshot may be."""

    snapshot: Array
    phis: list[ir.Value]
    """Whether it is that view, and the view's address and strides."""
    outdated: Slot
    """Holds `None` unless the snapshot must be loaded again."""
    reload: Callable[[], None]


def memories(array: Array) -> list[Hashable]:
    """The memory that an array may point into; see `Provenance.buffers`."""
    return [array.pointer.type if one is None else one for one in array.provenance.buffers]


def roots_of(cx: Context, objects: Iterable[Hashable]) -> frozenset[Hashable]:
    """All that these buffers, or the contents of these mutable objects, may really be."""
    return frozenset(root for one in objects for root in cx.roots.get(one, (one,)))


def may_be_one(cx: Context, a: Hashable, b: Hashable) -> bool:
    """Whether two different buffers or contents may be the same, through a snapshot."""
    left, right = roots_of(cx, [a]), roots_of(cx, [b])
    return not left.isdisjoint(right) and any(s in left or s in right for s, _ in cx.snapshots)


def note_write(cx: Context, written: Hashable) -> None:
    """A buffer, or the contents of a mutable object, has been changed."""
    roots = roots_of(cx, [written])
    for root in roots - {written}:
        if not isinstance(root, Slot):
            _without_snapshots(cx, roots, "this changes an array that may be a view of an argument")
        cx.require_changeable(root)
    sharing = (one for one, its in cx.roots.items() if not roots.isdisjoint(its))
    for other in dict.fromkeys((*sharing, *roots)):
        if not isinstance(other, Slot) or other is written or not may_be_one(cx, written, other):
            continue
        origin = None if isinstance(written, Slot) else cx.origins.get(other)
        if not isinstance((slot := origin.outdated if origin else other).value, Conflict):
            cx.write(slot, stale())


def note_operation(cx: Context, op: ir.Op) -> None:
    """After a thread has waited for others, their writes show, though no path here made them."""
    may_be_barrier = op.name == "target.asm" and not op.results
    if (
        may_be_barrier
        or op.name in _WAITS
        or any(has_trait(op, trait) for trait in ("needs_peers", "yields"))
    ):
        note_write(cx, ir.SHARED)
        if any(array.provenance.access == "mut" for array in cx.arrays.values()):
            note_write(cx, ir.GLOBAL)


def stale() -> Conflict:
    """What the slot of a stale object holds."""
    return Conflict(_STALE, _COPY_IT, None)


def is_stale(value: object) -> bool:
    return isinstance(value, Conflict) and value.problem == _STALE


def require_current(cx: Context, array: Array) -> None:
    """Bring an outdated array up to date, and refuse to use a stale one."""
    for buffer in array.provenance.buffers:
        if isinstance(buffer, Slot) and buffer.value is not None:
            problem = f"a kernel cannot tell what this array holds: {_STALE}"
            _without_snapshots(cx, roots_of(cx, [buffer]), problem)
        if (origin := cx.origins.get(buffer)) and origin.outdated.value is not None:
            cx.write(origin.outdated, None)
            origin.reload()


def _without_snapshots(cx: Context, roots: frozenset[Hashable], problem: str) -> NoReturn:
    related = {site for one, site in cx.snapshots if not roots.isdisjoint(cx.roots[one])}
    # A link through an earlier iteration of a loop does not show in the roots.
    if sites := related - cx.exact_joins or cx.snapshot_sites - cx.exact_joins:
        cx.exact_joins |= sites
        raise NeedsIdentity
    raise UnrollError(problem, _COPY_IT, cx.location)
