"""Lets LLVM's load/store vectoriser merge a thread's own adjacent accesses to global memory.

It merges only accesses of one basic block that it can see are adjacent and aligned. So:

- A loop that walks along memory is unrolled by a vector's width. LLVM's own unrolling may put the
  remainder first, which would lose the alignment.
- Accesses with checks between them get an unchecked clone, behind one test of all those checks. If
  the test fails, the original code runs, and raises where it always did.
- The accesses of one vector are addressed from one pointer, and given their alignment.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

from oxide.ir.analysis import requirements
from oxide.ir.analysis.addresses import Addresses, Congruence
from oxide.ir.builder import Builder, conjunction
from oxide.ir.dialects import DEFINITIONS
from oxide.ir.dialects.control import RANGE_OPERANDS, initial
from oxide.ir.dialects.core import VECTOR_BYTES
from oxide.ir.dialects.definition import types_of
from oxide.ir.nodes import Attributes, Constant, Kernel, Op, Region, Value
from oxide.ir.passes.cleanup import remove_dead_code
from oxide.ir.passes.unrolling import CHECKS, Rounding, emit_iteration, first_block, is_straight
from oxide.ir.passes.versioning import LoopGuards, clone
from oxide.ir.types import GLOBAL, I64

_MAX_CLONED = 512
_CHOOSING = ("if", "scope", "exit", "continue")


def merge_adjacent_accesses(kernel: Kernel) -> None:
    """Prepare a kernel that has the attribute `vectorize`, unless it has been coarsened.

    With `rebase` instead, no code is unrolled or cloned.
    """
    if kernel.attributes.pop("rebase", False) and _rebase(kernel.body, Addresses(kernel)):
        remove_dead_code(kernel)
    if not kernel.attributes.pop("vectorize", False) or "tile" in kernel.attributes:
        return
    merger = _Merger(kernel)
    merger.region(kernel.body)
    if _rebase(kernel.body, Addresses(kernel)) or merger.has_cloned:
        remove_dead_code(kernel)


def _size(access: Op) -> int:
    """The bytes of a load or a store that might be merged, or 0 for any other operation."""
    if access.name not in ("load", "store") or access.operands[0].type is not GLOBAL:
        return 0
    size = sum(value.type.size for value in access.results or access.operands[1:])
    return size if size < VECTOR_BYTES and "cache" not in access.attributes else 0


def _vector(access: Op, addresses: Addresses) -> Hashable | None:
    """A key for the aligned vector that a load or a store is part of, if there is a wider one."""
    if not (size := _size(access)):
        return None
    address = addresses.of(access.operands[0])
    align = addresses.alignment(address._replace(constant=0))
    return (access.name, address.terms, address.constant // align) if align > size else None


def _rebase(region: Region, addresses: Addresses) -> bool:
    """Address each vector's accesses from the pointer of the first. Says whether there were any."""
    ops, region.ops = region.ops, []
    builder, has_any = Builder(region), False
    firsts: dict[Hashable, tuple[Op, Congruence]] = {}
    for op in ops:
        for nested in op.regions:
            has_any |= _rebase(nested, addresses)
        if (vector := _vector(op, addresses)) and (own := addresses.of(op.operands[0])).is_unique:
            first, address = firsts.setdefault(vector, (op, own))
            if first is not op:
                builder.location, has_any = op.location, True
                distance = Constant(I64, own.constant - address.constant)
                op.operands[0] = builder.value("offset", [first.operands[0], distance], GLOBAL)
                for access, at in (first, address), (op, own):
                    align = access.attributes["align"]
                    access.attributes["align"] = max(align, addresses.alignment(at))
        region.ops.append(op)
    return has_any


class _Merger:
    def __init__(self, kernel: Kernel) -> None:
        self.addresses, self.rounding = Addresses(kernel, is_optimistic=True), Rounding(kernel)
        # If failed threads keep running, a new branch could make a uniform check divergent.
        self.may_clone = not requirements(kernel).every_thread
        self.has_cloned = False

    def region(self, region: Region) -> None:
        ops, region.ops = region.ops, []
        for op in ops:
            if not op.attributes.get("fallback"):
                width = self._vector_width(op) if op.name == "for" else 1
                if width > 1 and self.rounding.allows_unrolling(op):
                    region.ops += _unrolled(op, width)
                    self.has_cloned = True
                    continue
                for nested in op.regions:
                    self.region(nested)
            region.ops.append(op)
        for start, stop in reversed(self._checked_groups(region.ops) if self.may_clone else []):
            ops = region.ops[start:stop]
            if self.rounding.allows_joining(ops) and (versions := _versions(ops)):
                region.ops[start:stop], self.has_cloned = versions, True

    def _vector_width(self, loop: Op) -> int:
        """The most iterations whose accesses would make one aligned vector."""
        ops, counter, step = first_block(loop), loop.body.arguments[0], loop.operands[2]
        # The rest may only choose among values, for which LLVM needs no branch.
        own = {None, loop}
        for op in Region(ops=loop.body.ops[len(ops) :]).walk():
            if not (DEFINITIONS[op.name].pure or op.name in _CHOOSING) or op.target not in own:
                return 1
            own.add(op)
        if not isinstance(step, Constant) or step.value != 1:
            return 1
        addresses, width = self.addresses, 1
        since_start = addresses.of(counter).plus(addresses.of(loop.operands[0]), -1)
        sizes: dict[Hashable, int] = defaultdict(int)
        for access in filter(_size, ops):
            address = addresses.of(access.operands[0])
            sizes[access.name, address.terms] += _size(access)
            if sizes[access.name, address.terms] == (advance := dict(address.terms).get(counter)):
                first = address.plus(since_start, -advance)
                first = first._replace(constant=first.constant - first.constant % advance)
                width = max(width, addresses.alignment(first) // advance)
        start, stop = map(addresses.of, loop.operands[:2])
        if not (trips := stop.plus(start, -1)).terms:
            width = min(width, trips.constant)
        return 1 << max(min(width, _MAX_CLONED // (len(ops) + len(own))), 1).bit_length() - 1

    def _checked_groups(self, ops: Sequence[Op]) -> list[tuple[int, int]]:
        """The disjoint slices of `ops` that hold adjacent accesses with checks between them."""
        slices: list[tuple[int, int]] = []
        for start, stop in sorted(self._checked_pairs(ops)):
            if slices and start < slices[-1][1]:
                (start, earlier) = slices.pop()
                stop = max(stop, earlier)
            slices.append((start, stop))
        return slices

    def _checked_pairs(self, ops: Sequence[Op]) -> Iterator[tuple[int, int]]:
        if sum(op.name in CHECKS for op in ops) < 2:
            return
        checks: list[int] = []
        # For each access so far: where its own check is, and how many checks come before it.
        seen: dict[Hashable, tuple[int, int]] = {}
        for at, op in enumerate(ops):
            if op.name in CHECKS:
                checks.append(at)
            elif not is_straight(op):
                checks, seen = [], {}
            elif vector := _vector(op, self.addresses):
                offset = self.addresses.of(op.operands[0]).constant
                for neighbour in (offset - _size(op), offset + _size(op)):
                    start, count = seen.get((vector, neighbour), (at, len(checks)))
                    if count < len(checks):
                        yield start, at + 1
                seen[vector, offset] = checks[-1] if checks else at, len(checks)


def _unrolled(loop: Op, width: int) -> list[Op]:
    """A loop that does `width` iterations at a time, and then `loop` for the remainder."""
    builder = Builder(Region())
    builder.location = loop.location
    (start, stop, _), type = loop.operands[:RANGE_OPERANDS], loop.operands[0].type
    split: Value
    if isinstance(start, Constant) and isinstance(stop, Constant):
        # A loop over a local array must keep its constant bounds, to be unrolled in full.
        split = Constant(type, stop.value - max(stop.value - start.value, 0) % width)
    else:
        end = builder.value("max", [start, stop], type)
        trips = builder.value("sub", [end, start], type)
        remainder = builder.value("and", [trips, Constant(type, width - 1)], type)
        split = builder.value("sub", [end, remainder], type)

    counter, *values = arguments = [Value(argument.type) for argument in loop.body.arguments]
    facts: Attributes = loop.attributes | {"exact": True}
    operands = [start, split, Constant(type, width), *initial(loop)]
    main = builder.emit("for", operands, types_of(values), regions=[Region(arguments)], **facts)
    with builder.inside(main.body):
        for at in range(width):
            count = builder.value("add", [counter, Constant(type, at)], type, **facts)
            copies = dict(zip(loop.body.arguments, [count, *values], strict=True))
            values = emit_iteration(builder, loop, copies)
        builder.emit("continue", values, target=main)
    loop.operands[0], loop.operands[RANGE_OPERANDS:] = split, main.results
    loop.attributes["unrolled"] = True
    if not isinstance(split, Constant):
        main.attributes["unrolled"] = True
    return [*builder.region.ops, loop]


def _versions(ops: list[Op]) -> list[Op] | None:
    """Operations that run an unchecked clone of `ops` if all their checks would pass, and
    otherwise `ops`. `None` if a check depends on a load among them."""
    if len(ops) > _MAX_CLONED:
        return None
    copies: dict[Value, Value] = {}
    fast = Region(ops=[clone(op, copies, {}) for op in ops])
    builder = Builder(Region())
    builder.location = ops[0].location
    # To these guards, straight-line code is a loop in which nothing varies.
    guards = LoopGuards(Op("loop", [], [], {}, [fast]), builder)
    checks = [op for op in fast.ops if op.name in CHECKS]
    if not all(map(guards.can_hoist, checks)):
        return None
    for check in checks:
        if check.name == "index":
            # An index from the end would hide the alignment, so it takes the original code.
            check.attributes |= {"wrap": False, "trusted": True}
        guards.hoist(check)
    fast.ops = [op for op in fast.ops if op.name != "check"]
    for load in (op for op in fast.ops if op.name == "load"):
        load.attributes["pinned"] = True
    test = conjunction(builder, guards.conditions)

    # The scope takes over the results, so later operations need no renaming. Indices and addresses
    # are instead computed again after it, since no analysis would see through its phis.
    scope = builder.emit("scope", regions=[Region()])
    slow: dict[Value, Value] = {}
    fallback = [clone(op, slow, {}) for op in ops]
    for op in ops:
        if op.name == "load" or any(result.type.is_float for result in op.results):
            scope.results += op.results
        elif op.results:
            op.attributes |= {"trusted": True} if op.name == "index" else {}
            builder.region.ops.append(op)
    with builder.inside(fast):
        builder.emit("exit", [copies[value] for value in scope.results], target=scope)
    with builder.inside(scope.body):
        builder.emit("if", [test], regions=[fast, Region()], likely=True)
        scope.body.ops += fallback
        builder.emit("exit", [slow[value] for value in scope.results], target=scope)
    return builder.region.ops
