"""Makes a monoid of the functions and the identity that a user gives to `reduce` or `scan`.

The user's values are numbers, or nested tuples and dataclasses of them, and the kernels' partials
are flat tuples. The dtype of each number follows from the identity, the operands and `op`.
"""

import dataclasses
import operator
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.collective.exponents import float_product
from oxide.kernels.collective.monoid import Element, Monoid, Operator, Partial
from oxide.kernels.collective.tiles import Number
from oxide.kernels.dispatch import dtypes
from oxide.kernels.dispatch.dtypes import DType

Transform = Callable[[Any], Any]

_NUMBERS = (int, float, complex, np.generic)
_MISFIT = "`op` and `transform` must give the structure of `identity`"
_SUMS = operator.add, np.add, lambda a, b: a + b, lambda a, b: b + a
_PRODUCTS = operator.mul, np.multiply, lambda a, b: a * b, lambda a, b: b * a
_COMMUTATIVE = (
    *(operator.add, operator.mul, operator.and_, operator.or_, operator.xor),
    *(np.add, np.multiply, np.minimum, np.maximum, np.fmin, np.fmax),
)


class Structure(NamedTuple):
    """How a value's numbers are nested. It holds none itself, so a kernel has it as a constant."""

    kind: Any = None
    """The value's class, or `None` for a number."""
    parts: tuple["Structure", ...] = ()
    names: tuple[str, ...] = ()
    """The names of the parts, in a dataclass."""

    def fits(self, value: Any) -> bool:
        if self.names:
            return isinstance(value, self.kind)
        if self.kind is None or not isinstance(value, tuple | list):
            return self.kind is None and not isinstance(value, tuple | list)
        return len(value) == len(self.parts)

    def items(self, value: Any) -> Any:
        return [getattr(value, name) for name in self.names] if self.names else value

    def flatten(self, value: Any, misfit: str = _MISFIT) -> tuple[Any, ...]:
        """Raises `CompileError(misfit)` for a value with another structure."""
        if not self.fits(value):
            raise ox.CompileError(misfit)
        if self.kind is None:
            return (value,)
        pairs = zip(self.parts, self.items(value), strict=True)
        return tuple(number for part, item in pairs for number in part.flatten(item, misfit))

    @property
    def size(self) -> int:
        return 1 if self.kind is None else sum(part.size for part in self.parts)

    def unflatten(self, numbers: Sequence[Any]) -> Any:
        if self.kind is None:
            return numbers[0]
        sizes = [part.size for part in self.parts]
        items = [part.unflatten(numbers[sum(sizes[:n]) :]) for n, part in enumerate(self.parts)]
        if self.names:
            return self.kind(**dict(zip(self.names, items, strict=True)))
        return tuple(items) if self.kind is tuple else self.kind(*items)


def structure_of(value: Any) -> Structure:
    if isinstance(value, tuple):
        return Structure(type(value), tuple(map(structure_of, value)))
    if dataclasses.is_dataclass(value):
        names = tuple(field.name for field in dataclasses.fields(value))
        parts = tuple(structure_of(getattr(value, name)) for name in names)
        return Structure(type(value), parts, names)
    return Structure()


_NUMBER = Structure()


@dataclasses.dataclass(frozen=True)
class _Operand:
    """Gives what `op` takes for one element: that in the user's structure, or its `transform`."""

    transform: Transform | None
    element: Structure

    def __call__(self, numbers: Element) -> Any:
        element = self.element.unflatten(numbers)
        return element if self.transform is None else self.transform(element)


@dataclasses.dataclass(frozen=True)
class _UserMonoid(Monoid):
    identity: Partial
    op: Operator
    operand: _Operand
    value: Structure

    def lift(self, element: Element) -> Partial:
        return self._partial(self.operand(element))

    def combine(self, earlier: Partial, later: Partial) -> Partial:
        return self._partial(self.op(self.value.unflatten(earlier), self.value.unflatten(later)))

    def _partial(self, value: Any) -> Partial:
        pairs = zip(self.identity, self.value.flatten(value), strict=True)
        return tuple(type(model)(number) for model, number in pairs)


@dataclasses.dataclass(frozen=True)
class _CommutativeUserMonoid(_UserMonoid):
    is_commutative = True


def user_monoid(
    device: rt.DeviceInfo | None,
    custom: Sequence[Any],
    element: Structure,
    inputs: Sequence[rt.ArrayView],
    out: DType | None = None,
    keeps_order: bool = False,
) -> tuple[Monoid, list[DType]]:
    """The monoid for `custom`, which is `(op, transform, identity)`, and each result's dtype.

    With `keeps_order`, even an `op` that is known to commute gets its operands in order, which
    decides a tie between 0.0 and -0.0.
    """
    op, transform, identity = custom
    value, operand = structure_of(identity), _Operand(transform, element)
    if any(x.shape != inputs[0].shape for x in inputs):
        raise ValueError(f"the arrays of `x` differ in shape: {[x.shape for x in inputs]}")
    if out is not None and value.size > 1:
        raise TypeError(f"`out` is one array, but `identity` has {value.size} numbers")
    results = _result_dtypes(op, identity, operand, [x.dtype for x in inputs], out)
    dtypes.require_imaginary_part(results[0], out, "out")
    pairs = zip(results, value.flatten(identity), strict=True)
    partial = tuple(_accumulator(dtype).type(number) for dtype, number in pairs)
    is_one = isinstance(identity, _NUMBERS) and bool(identity == 1)
    if is_one and _is_one_of(op, _PRODUCTS) and dtypes.is_inexact(results[0]):
        return float_product(device, partial[0].dtype, operand), results
    # Only on numbers: a class of the user's may give these operators any meaning.
    commutes = value.kind is None and any(op is known for known in _COMMUTATIVE)
    kind = _CommutativeUserMonoid if commutes and not keeps_order else _UserMonoid
    return kind(partial, op, operand, value), results


def require_functions(op: object, transform: object) -> None:
    if not callable(op) or not (transform is None or callable(transform)):
        raise TypeError("`op` and `transform` must be functions")


def arrays_of(x: Any) -> tuple[dict[str, Any], Structure]:
    """The arrays of `x` by name, and the structure in which their elements arrive."""
    if not isinstance(x, tuple):
        return {"x": x}, _NUMBER
    element = structure_of(x)
    if not element.size:
        raise ValueError("`x` is an empty tuple, and must hold at least one array")
    return {f"x[{n}]": array for n, array in enumerate(element.flatten(x))}, element


def like_identity(identity: Any, results: Any) -> Any:
    """A call's one result or several, in the structure of `identity`."""
    return structure_of(identity).unflatten(results if type(results) is tuple else (results,))


def _is_one_of(op: Operator, models: Sequence[Operator]) -> bool:
    """The models read no name or constant, so a function with the same bytecode does the same."""
    if type(op) is not FunctionType:
        return any(op is model for model in models)
    codes = [model.__code__.co_code for model in models if type(model) is FunctionType]
    return op.__code__.co_argcount == 2 and op.__code__.co_code in codes


def _accumulator(result: DType) -> DType:
    return dtypes.accumulator_dtype(result) if dtypes.is_float(result) else result


def _result_dtypes(
    op: Operator, identity: Any, operand: _Operand, sources: Sequence[DType], out: DType | None
) -> list[DType]:
    """A NumPy scalar keeps its dtype. A Python number is weak, and takes that of its operands.

    It takes a wider one if `op` could outgrow that, or if a float `out` is wider.
    """
    value = structure_of(identity)
    numbers = value.flatten(identity)
    if not numbers or not all(isinstance(number, _NUMBERS) for number in numbers):
        raise TypeError(
            f"`identity` must be a number, or a tuple or dataclass of them, not {identity!r}"
        )
    operands: Sequence[DType] = sources
    if operand.transform is None:
        _require_alike(value, operand.element)
    elif all(isinstance(number, np.generic) for number in numbers):
        operands = [number.dtype for number in numbers]
    else:
        operands = _transformed(operand, value, sources)
    found = [_promoted(number, dtype) for number, dtype in zip(numbers, operands, strict=True)]
    for dtype in found:
        dtypes.require_number(dtype, "identity")
    weak = [not isinstance(number, np.generic) for number in numbers]
    if value.kind is None and weak[0]:
        if dtypes.is_inexact(found[0]) and out is not None and dtypes.is_inexact(out):
            return [dtypes.common_dtype(found[0], out)]
        if found[0].kind != "b" and _is_one_of(op, _SUMS + _PRODUCTS):
            # These wrap the same in a narrow `out` as they would on their way into it.
            wraps = found[0].kind in "iu" and out is not None and out.kind in "iu"
            return [dtypes.total_dtype(found[0], out if wraps else None, None)]
    return _widened(op, value, found, weak)


def _promoted(number: Number, operand: DType) -> DType:
    if isinstance(number, np.generic):
        return number.dtype
    if isinstance(number, complex):
        return dtypes.common_dtype(
            operand, np.dtype(ox.c64 if dtypes.is_inexact(operand) else complex)
        )
    if isinstance(number, float) and not dtypes.is_inexact(operand):
        return np.dtype(ox.f64)
    return np.dtype(ox.i64) if operand.kind == "b" and not isinstance(number, bool) else operand


def _transformed(operand: _Operand, value: Structure, sources: Sequence[DType]) -> list[DType]:
    """The dtypes that `transform` gives in a kernel. A trial on the host would see one branch."""
    found = weak_result_dtypes(lambda *numbers: _numbers_in(value, operand(numbers)), sources)
    if found is None:  # It always raises, as the launch will report.
        return [sources[0]] * value.size
    if len(found) != value.size:
        raise TypeError("the results of `transform` do not have the structure of `identity`")
    return found


def weak_result_dtypes(
    function: Callable[..., Sequence[Any]], sources: Sequence[DType | type]
) -> list[DType] | None:
    """As `ox.result_type`, but a Python float takes the widest float dtype among `sources`."""
    floats = [each for each in sources if isinstance(each, np.dtype) and dtypes.is_float(each)]
    one = max(floats, key=lambda d: d.itemsize, default=np.dtype(float)).type(1)

    def with_products(*numbers: Number) -> Any:
        return [(number, number * one) for number in function(*numbers)]

    found = ox.result_type(with_products, *sources)
    # An f64 may be a Python float, which is weak: its product with an element's float tells.
    return found and [product if dtype == ox.f64 else dtype for dtype, product in found]


def _widened(
    op: Operator, value: Structure, found: list[DType], weak: Sequence[bool]
) -> list[DType]:
    """Widens the `weak` integers and bools, unless they hold all that `op` can give.

    So a maximum keeps the dtype of its operands, and a sum gets 64 bits.
    """
    free = [n for n, dtype in enumerate(found) if weak[n] and not dtypes.is_inexact(dtype)]
    if not free:
        return found

    def results(*numbers: Number) -> Any:
        return _numbers_in(
            value, op(value.unflatten(numbers), value.unflatten(numbers[value.size :]))
        )

    both = [_accumulator(dtype) for dtype in found] * 2
    given = ox.result_type(results, *both)
    if given is None or len(given) != value.size:  # The launch will report it.
        return found
    sinks = tuple(np.zeros((), ox.c128) for _ in found)
    wrapping = _store_results.compile(results, [d.type(1) for d in both], sinks).wrapping_dtypes
    # One field can feed another, so all are widened if any needs it.
    grows = any(found[n] in wrapping or not np.can_cast(given[n], found[n]) for n in free)
    widened = list(found)
    for n in free:
        if dtypes.is_inexact(given[n]):
            widened[n] = np.dtype(ox.c128 if given[n].kind == "c" else ox.f64)
        elif grows and found[n].itemsize < 8 and not found[n].kind == given[n].kind == "b":
            widened[n] = np.dtype(ox.i64)
    return widened


@ox.kernel
def _store_results(
    function: Callable[..., Any], numbers: Sequence[Number], sinks: Sequence[ox.Mut]
) -> None:
    """Compiled but never launched. The stores keep the arithmetic of `function` alive."""
    for sink, number in ox.unroll(zip(sinks, function(*numbers), strict=True)):
        sink[()] = ox.c128(number)


def _numbers_in(value: Structure, result: Any) -> tuple[Any, ...]:
    """`value.flatten(result)`, but with too few numbers in place of an error."""
    if not value.fits(result):
        return ()
    if value.kind is None:
        return (result,) if isinstance(result, _NUMBERS) else ()
    pairs = zip(value.parts, value.items(result), strict=True)
    return tuple(number for part, item in pairs for number in _numbers_in(part, item))


def _require_alike(value: Structure, element: Structure) -> None:
    if len(value.parts) != len(element.parts) or (value.names and value.kind is not element.kind):
        raise TypeError("the elements of `x` do not have the structure of `identity`")
    for part, other in zip(value.parts, element.parts, strict=True):
        _require_alike(part, other)
