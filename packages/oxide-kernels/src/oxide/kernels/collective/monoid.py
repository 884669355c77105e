"""The one protocol for an associative operator, which every reduction, scan and norm is given.

A monoid is a kernel argument: its numbers are run-time values, and its dtypes and code constants.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

import oxide.lang as ox
from oxide.kernels.collective.tiles import Number, Vector
from oxide.kernels.dispatch.dtypes import DType

Element = tuple[Number, ...]
"""One number from each input array."""
Partial = tuple[Number, ...]
"""The result for some of the elements, as a flat tuple with the types of the identity."""
Operator = Callable[[Any, Any], Any]
AllReduce = Callable[[Operator, Any], Any]
"""Combines one value from each thread of a group and gives all the result: `ox.warp.reduce`."""


CHAIN = 4
"""The most elements that `Monoid.extend` may be given before a `normalise`."""
_LARGEST_E4M3 = 448.0
"""That dtype has no infinity."""


def identity_of_extreme(dtype: DType, greatest: bool) -> Number:
    """The real number of `dtype` that no other is less than, or if not `greatest`, greater than."""
    if dtype.kind == "b":
        return np.bool_(not greatest)
    if dtype.kind in "iu":
        return dtype.type(np.iinfo(dtype).min if greatest else np.iinfo(dtype).max)
    largest = _LARGEST_E4M3 if dtype.name == "float8_e4m3fn" else np.inf
    return dtype.type(-largest if greatest else largest)


def single_thread(op: Operator, value: Any) -> Any:
    """The `AllReduce` of a group of one thread."""
    return value


class Fragment(NamedTuple):
    """The elements of one row that a thread holds in registers."""

    inputs: Sequence[Sequence[Vector]]
    """For each input array, the same number of vectors."""
    valid: Sequence[bool]
    """For each vector, whether it lies within the row. The first always does."""
    first: int = 0
    """The position of the first element in the row."""
    stride: int = 1
    """The distance in the row from the start of one vector to that of the next."""

    @property
    def width(self) -> int:
        return len(self.inputs[0][0])

    def elements(self) -> list[tuple[Element, bool]]:
        """In the row's order, each with whether it is valid."""
        return [
            (element, valid)
            for valid, *vectors in zip(self.valid, *self.inputs, strict=True)
            for element in zip(*vectors, strict=True)
        ]

    def position(self, k: int) -> int:
        """Where the `k`th element lies in the row."""
        return self.first + k // self.width * self.stride + k % self.width


class Monoid:
    """An associative `combine` with an `identity`, and the conversions to and from its partials.

    A subclass gives those two. `fold` and `all_reduce` follow from them, and are overridden where
    many values can be combined faster or more accurately at once than in pairs.
    """

    if TYPE_CHECKING:  # A subclass has it as a field, or as a property if it is a constant.

        @property
        def identity(self) -> Partial: ...

    @property
    def is_commutative(self) -> bool:
        """Whether a kernel may combine partials in any order."""
        return False

    @property
    def uses_positions(self) -> bool:
        """Whether `fold` reads `Fragment.position`, which must then count in C order."""
        return False

    @property
    def accepts_padding(self) -> bool:
        """Whether `lift` may be given the zeros from beyond an array's end."""
        return False

    @property
    def nbytes(self) -> int:
        """The size of a partial."""
        return sum(number.itemsize for number in self.identity)

    def lift(self, element: Element) -> Partial:
        """The partial for one element."""
        return element

    def combine(self, earlier: Partial, later: Partial) -> Partial:
        raise NotImplementedError

    def extend(self, earlier: Partial, later: Partial) -> Partial:
        """`combine`, for a monoid that can put off some of that work until `normalise`.

        The result may stand for one normalised partial and up to `CHAIN` lifted elements. It is
        fit only for `extend`, `normalise` and `finish`.
        """
        return self.combine(earlier, later)

    def normalise(self, partial: Partial) -> Partial:
        return partial

    def finish(self, partial: Partial) -> tuple[Number, ...]:
        """A number for each result array, which the kernel casts to that array's dtype."""
        return partial

    def padding(self, array: ox.Array) -> Number:
        """What a reduction puts in the vectors of a fragment that are not valid."""
        return array.dtype.type(0)

    def fold(self, fragment: Fragment) -> Partial:
        """The partial for a fragment's valid elements."""
        (first, _), *rest = fragment.elements()
        partial = self.lift(first)
        for count, (element, valid) in ox.unroll(enumerate(rest, 1)):
            if count % CHAIN == 0:
                partial = self.normalise(partial)
            if valid:
                partial = self.extend(partial, self.lift(element))
        return self.normalise(partial)

    def all_reduce(self, partials: Sequence[Partial], group: AllReduce = single_thread) -> Partial:
        """Combine this thread's `partials` in order, and then those of all the threads."""
        total: Partial = group(self.combine, functools.reduce(self.combine, partials))
        return total


@dataclass(frozen=True)
class Arithmetic(Monoid):
    """A commutative `op` on single numbers. Each element is cast to `term` first, as in NumPy."""

    op: Operator
    term: DType

    is_commutative = True
    accepts_padding = True

    def lift(self, element: Element) -> Partial:
        number = element[0] != 0 if self.term.kind == "b" else element[0]
        return (type(self.identity[0])(self.term.type(number)),)

    def combine(self, earlier: Partial, later: Partial) -> Partial:
        return (self.op(earlier[0], later[0]),)

    def all_reduce(self, partials: Sequence[Partial], group: AllReduce = single_thread) -> Partial:
        # A collective on a bare number with a known `op` may be one instruction.
        return (group(self.op, functools.reduce(self.combine, partials)[0]),)


@dataclass(frozen=True)
class Total(Arithmetic):
    """`Arithmetic` from a given identity, whose type is the accumulator's."""

    identity: Partial


@dataclass(frozen=True)
class Segmented(Monoid):
    """Another monoid's partials with a head flag, which discards all that came before."""

    inner: Monoid

    @property
    def identity(self) -> Partial:
        return (*self.inner.identity, np.False_)

    def combine(self, earlier: Partial, later: Partial) -> Partial:
        fields = later[:-1] if later[-1] else self.inner.combine(earlier[:-1], later[:-1])
        return (*fields, earlier[-1] | later[-1])

    def finish(self, partial: Partial) -> tuple[Number, ...]:
        return self.inner.finish(partial[:-1])


@dataclass(frozen=True)
class Unfinished(Monoid):
    """Another monoid, whose results are left as partials."""

    inner: Monoid

    @property
    def identity(self) -> Partial:
        return self.inner.identity

    @property
    def is_commutative(self) -> bool:
        return self.inner.is_commutative

    def combine(self, earlier: Partial, later: Partial) -> Partial:
        return self.inner.combine(earlier, later)

    def padding(self, array: ox.Array) -> Number:
        return self.inner.padding(array)

    def fold(self, fragment: Fragment) -> Partial:
        return self.inner.fold(fragment)


@dataclass(frozen=True)
class OfPartials(Monoid):
    """Its elements are the partials that another monoid left for parts of a row."""

    identity: Partial
    inner: Monoid

    @property
    def is_commutative(self) -> bool:
        return self.inner.is_commutative

    def combine(self, earlier: Partial, later: Partial) -> Partial:
        return self.inner.combine(earlier, later)

    def finish(self, partial: Partial) -> tuple[Number, ...]:
        return self.inner.finish(partial)
