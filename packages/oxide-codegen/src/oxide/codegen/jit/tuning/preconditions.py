"""Finds a kernel's asserts on its arguments, whose failure means that a configuration does not fit.

Any other assert depends on data or on the thread, so its failure is a fault of the kernel's.
"""

from typing import NamedTuple

from oxide import ir

_GEOMETRY = ("block_dim", "grid_dim")


class Preconditions(NamedTuple):
    """The asserts on the arguments, and what they read."""

    places: frozenset[str]
    """Each as a fault's message names it."""
    parameters: frozenset[ir.Value]
    reads_geometry: bool
    refusal: str | None
    """The message of one that fails whatever the arguments are."""

    def explain(self, error: AssertionError) -> bool:
        """Whether this is the failure of one of them."""
        return any(place in str(error) for place in self.places)


def find_preconditions(kernel: ir.Kernel) -> Preconditions:
    """Those outside any branch or loop that depends on more than the arguments."""
    known: set[ir.Value] = {one for one in kernel.parameters if not one.type.is_pointer}
    statements: list[list[ir.Op]] = []
    for op in kernel.body.ops:
        ops = list(ir.Region(ops=[op]).walk())
        own = {v for one in ops for v in one.results}
        own |= {v for one in ops for region in one.regions for v in region.arguments}
        operands = {v for one in ops for v in one.operands if not isinstance(v, ir.Constant)}
        if operands - own <= known and all(map(_is_predictable, ops)):
            known.update(op.results)
            statements.append(ops)

    asserts: list[ir.Op] = []
    needed: set[ir.Value] = set()
    reads_geometry = False
    for ops in reversed(statements):
        found = [op for op in ops if _is_assert(op)]
        if found or needed.intersection(ops[0].results):
            asserts += found
            needed.update(value for op in ops for value in op.operands)
            reads_geometry |= any(op.name == "gpu.position" for op in ops)
    certain = [op for op in asserts if op.name == "raise" and op in kernel.body.ops]
    # A fault names only its line, so one that also tests data must count as a fault.
    others = [op for op in kernel.body.walk() if _is_assert(op) and op not in asserts]
    return Preconditions(
        _places(asserts) - _places(others),
        frozenset(needed.intersection(kernel.parameters)),
        reads_geometry,
        certain[0].attributes["message"].format(*"?" * 8) if certain else None,
    )


def _is_assert(op: ir.Op) -> bool:
    return op.attributes.get("exception") == "AssertionError"


def _places(ops: list[ir.Op]) -> frozenset[str]:
    places = (op.location.for_user() for op in ops if op.location)
    return frozenset(f"{place.file}:{place.line} in {place.function}," for place in places)


def _is_predictable(op: ir.Op) -> bool:
    if op.name == "gpu.position":
        return op.attributes["name"] in _GEOMETRY
    if any(result.type.is_pointer for result in op.results):
        return False
    return not op.results or not op.name.startswith(("gpu.", "target."))
