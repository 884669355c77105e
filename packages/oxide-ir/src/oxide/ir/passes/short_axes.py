"""Specialises a kernel on its arrays' short axes: the 3 of `(n, 3)`, or a filter's 5 x 5.

A constant length lets loops unroll, and a constant stride shows that adjacent rows are adjacent in
memory. Each holds behind shape guards, so a launch with another shape gets another build.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from oxide.ir.analysis import Quantity, ShapeGuard
from oxide.ir.dialects import DEFINITIONS
from oxide.ir.dialects.control import RANGE_OPERANDS, flows
from oxide.ir.dialects.core import VECTOR_BYTES
from oxide.ir.nodes import Constant, Kernel, Op, Parameter, Region, Value
from oxide.ir.passes.cleanup import fold_constants
from oxide.ir.passes.coarsening.tiles import STREAMING_LANES
from oxide.ir.types import I64

_LONGEST_AXIS = 64
_LONGEST_OFFSET = 256
_LONGEST_STRIDE = 1024
_LARGEST_COUNT = 16


def specialize_short_axes(kernel: Kernel) -> None:
    """Replace short lengths, and the strides of short rows, by their values in the `example`.

    A length is replaced if it bounds a loop or an unpacking, and the threads do not run over it.
    So is a small `int` argument that bounds a loop, such as a window's radius. In a large launch,
    so is one that they do run over, if it offsets a subscript, as in `x[i, c + width // 2]`.
    An array whose strides are not multiples of 16 gets `align=16` if its address is, and each
    stride the `multiple_of` that it has. Only a plain
    kernel that may be coarsened is changed, and not one with `any_axes`. The attribute `short_axes`
    says what was done.
    """
    options = kernel.attributes
    if not (options.get("coarsen") and options.get("plain")) or options.get("any_axes"):
        return
    example: Mapping[Quantity, int] = dict(options.get("example", ()))
    positions = {parameter: at for at, parameter in enumerate(kernel.parameters)}
    known = {p: example[at] for p, at in positions.items() if at in example}
    uses, arrays = _Uses(kernel), list(_arrays(kernel))
    short = {
        length
        for array in arrays
        for length in array.lengths
        if 0 < known.get(length, 0) <= _LONGEST_AXIS and length not in uses.run_over
    }
    counts = [p for p in known if p.type is I64 and "name" in p.attributes]
    lengths = uses.worth_fixing(short | {p for p in counts if 0 <= known[p] <= _LARGEST_COUNT})
    if options["coarsen"][0] >= STREAMING_LANES:
        small = {p for a in arrays for p in a.lengths if 0 < known.get(p, 0) <= _LONGEST_OFFSET}
        small &= uses.run_over
        lengths.update(length for sources in uses.offsets if sources <= small for length in sources)
    constants: dict[Value, Value] = {}
    guards: list[ShapeGuard] = []
    notes = []

    def fix(parameter: Parameter, what: str) -> None:
        at, number = positions[parameter], known[parameter]
        constants[parameter] = Constant(I64, number)
        guards.extend(ShapeGuard(((at, sign),), -sign * number) for sign in (1, -1))
        notes.append(f"`{what}` is taken to be {number}")

    for parameter in counts:
        if parameter in lengths:
            fix(parameter, parameter.attributes["name"])
    for array in arrays:
        name = array.pointer.attributes["name"]
        fixed = {p: f"shape[{axis}]" for axis, p in enumerate(array.lengths) if p in lengths}
        for axis, stride in enumerate(array.strides):
            if stride in uses.used and array.has_short_rows(axis, short, known):
                fixed[stride] = f"strides[{axis}]"
        for parameter, what in fixed.items():
            fix(parameter, f"{name}.{what}")
        # In the example, an address is its remainder by `VECTOR_BYTES`.
        pointer = array.pointer
        is_aligned = known.get(pointer) == 0 and len(array.lengths) > 1 and pointer in uses.used
        if is_aligned and pointer.attributes["align"] < VECTOR_BYTES:
            pointer.attributes["align"] = VECTOR_BYTES
            guards.append(ShapeGuard(((positions[pointer], -1),), 0))
            notes.append(f"`{name}` is taken to start at a multiple of {VECTOR_BYTES} bytes")
        for axis, stride in enumerate(array.strides):
            quantity = "alignment", positions[stride]
            align = min(example.get(quantity, 1), pointer.attributes["align"])
            is_finer = align > max(stride.attributes["multiple_of"], pointer.attributes["itemsize"])
            if is_finer and stride in uses.used and stride not in fixed:
                stride.attributes["multiple_of"] = align
                guards.append(ShapeGuard(((quantity, 1),), -align))
                notes.append(f"`{name}.strides[{axis}]` is taken to be a multiple of {align}")
    for op in kernel.body.walk() if constants else ():
        op.operands = [constants.get(operand, operand) for operand in op.operands]
    if options.get("shape_guards"):
        # The frontend has relied on lengths too, so slices such as `row[:3]` may now be constant.
        fold_constants(kernel)
    if not guards:
        return
    options["shape_guards"] = (*options.get("shape_guards", ()), *map(tuple, guards))
    options["short_axes"] = tuple(notes)


class _Array(NamedTuple):
    pointer: Parameter
    lengths: Sequence[Parameter]
    strides: Sequence[Parameter]

    def has_short_rows(
        self, axis: int, short: set[Parameter], known: Mapping[Parameter, int]
    ) -> bool:
        """Whether a step along `axis` passes over other axes, all of them short."""
        steps = [known.get(stride) for stride in self.strides]
        if (step := steps[axis]) is None or not 0 < step <= _LONGEST_STRIDE:
            return False
        pairs = zip(self.lengths, steps, strict=True)
        inner = [length for length, other in pairs if other is None or abs(other) < step]
        return bool(inner) and short.issuperset(inner)


def _arrays(kernel: Kernel) -> Iterator[_Array]:
    """An array is passed as its address, then its lengths, then its strides."""
    for at, pointer in enumerate(kernel.parameters):
        if ndim := pointer.attributes.get("ndim"):
            words = kernel.parameters[at + 1 : at + 1 + 2 * ndim]
            yield _Array(pointer, words[:ndim], words[ndim:])


_Sources = frozenset[Parameter | str]
"""What a value depends on: parameters, `_THREAD` and `_DATA`."""
_THREAD, _DATA = "the thread's position", "anything else"


class _Uses:
    """How a kernel uses its integer parameters."""

    def __init__(self, kernel: Kernel) -> None:
        self.used: set[Value] = set()
        self.run_over: set[Value] = set()
        """The lengths that a thread's position is tested against."""
        self.offsets: list[_Sources] = []
        """What is added to a thread's position in each subscript."""
        self._sums: dict[Value, Op] = {}
        self._bounds: list[_Sources] = []
        """For each loop and unpacking, what its number of elements depends on."""
        self._windows: list[_Sources] = []
        self._sources: dict[Value, _Sources] = defaultdict(frozenset)
        self._sources |= {parameter: frozenset([parameter]) for parameter in kernel.parameters}
        self._region(kernel.body)

    def worth_fixing(self, short: set[Parameter]) -> set[Parameter | str]:
        """The lengths among `short` whose values would make a trip count constant."""
        # A window may be cut off at the length that the threads run over.
        bounds = (*self._bounds, *(sources - self.run_over for sources in self._windows))
        return {length for sources in bounds if sources <= short for length in sources}

    def _region(self, region: Region) -> None:
        sources = self._sources
        for op in region.ops:
            self.used.update(op.operands)
            self._note(op)
            if op.name == "for":
                counting = self._union(op.operands[:RANGE_OPERANDS])
                sources |= dict.fromkeys(op.body.arguments, counting)
            elif op.name == "gpu.position":
                name = op.attributes["name"]
                if name != "block_dim":  # That is a factor of every thread's index.
                    sources[op.result] = frozenset([_THREAD if name.endswith("_idx") else _DATA])
            elif op.name == "index":
                sources[op.result] = sources[op.operands[0]]
            elif DEFINITIONS[op.name].pure or op.name == "target.asm":
                sources |= dict.fromkeys(op.results, self._union(op.operands))
            elif op.name != "scope":
                sources |= dict.fromkeys(op.results, frozenset([_DATA]))
            self._forward(op)
            for nested in op.regions:
                self._region(nested)
                self._forward(op)

    def _forward(self, op: Op) -> None:
        for source, receiver in flows(op):
            self._sources[receiver] |= self._sources[source]

    def _union(self, values: Sequence[Value]) -> _Sources:
        return frozenset().union(*(self._sources[value] for value in values))

    def _note(self, op: Op) -> None:
        sources = self._sources
        if op.name in ("add", "sub"):
            self._sums[op.result] = op
        elif op.name == "index" and (total := self._sums.get(op.operands[0])):
            terms = [sources[value] for value in total.operands]
            if any(_THREAD in term for term in terms):
                self.offsets += terms
        if op.name in ("index", "compare", "for"):
            first, second = op.operands[:2]
            pairs = (first, second), (second, first)
            self.run_over.update(limit for index, limit in pairs if _THREAD in sources[index])
            if op.name == "for" and (_THREAD in sources[first]) == (_THREAD in sources[second]):
                # If both ends move with the thread, the loop is over a window.
                found = self._windows if _THREAD in sources[first] else self._bounds
                found.append(self._union(op.operands[:RANGE_OPERANDS]) - {_THREAD})
            elif op.attributes.get("predicate") == "eq" and isinstance(second, Constant):
                self._bounds.append(sources[first])
