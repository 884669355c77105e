"""Operators, subscripts and `len` on any value, by Python's special and reflected methods.

An operator is named as in the `operator` module. Numbers are handed on to `numbers`.
"""

import dataclasses
import operator
import sys
from collections import defaultdict
from collections.abc import Sized
from enum import EnumMeta, Flag
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any, NoReturn

import numpy as np

from oxide.codegen.frontend.context import Context, UnrollError
from oxide.codegen.frontend.data import arrays, builtin_operators, comparisons, sequences, text
from oxide.codegen.frontend.data.indices import checked_index, range_length
from oxide.codegen.frontend.data.objects import is_generated, special_method
from oxide.codegen.frontend.faults import fail
from oxide.codegen.frontend.flow.aliases import may_be_one
from oxide.codegen.frontend.flow.unions import split_types, split_union, split_unions
from oxide.codegen.frontend.guards import equivalent, is_settled, set_order
from oxide.codegen.frontend.kinds import BOOL, Kind, kind_of, kind_of_class
from oxide.codegen.frontend.numbers import arithmetic, complexes
from oxide.codegen.frontend.numbers.arithmetic import add, multiply
from oxide.codegen.frontend.numbers.comparison import compare, needs_each_type, negate
from oxide.codegen.frontend.numbers.conversion import convert
from oxide.codegen.frontend.numbers.mixed import is_mixed
from oxide.codegen.frontend.structure import (
    as_record,
    describe,
    is_complex,
    is_time,
    python_type,
    same,
)
from oxide.codegen.frontend.values import (
    Array,
    Fields,
    Mutable,
    Partial,
    Scalar,
    Text,
    Union,
    Value,
    is_constant,
)
from oxide.ir.dialects.core import MIRRORED


def elementwise() -> ModuleType:
    """The module for arithmetic on arrays, which is imported only if a kernel has some."""
    from oxide.codegen.frontend.data import elementwise

    return elementwise


def truth(cx: Context, value: Any) -> Any:
    """`bool(value)`."""
    if type(value) is bool:
        return value
    if kind_of(value) and not (
        _is_number_subclass(value) and special_method(cx, value, "__bool__")
    ):
        return convert(cx, value, BOOL)
    if isinstance(value, Union):
        return split_union(cx, value, lambda option: truth(cx, option))
    if is_complex(value):
        return truth(cx, complexes.binary(cx, "ne", value, 0))
    if isinstance(value, Array):
        return elementwise().truth(cx, value)
    if isinstance(value, Text):
        raise cx.error("the truth of a string with run-time numbers is not known in a kernel")
    if method := special_method(cx, value, "__bool__"):
        return truth(cx, cx.call(method, value))
    if issubclass(python_type(value), tuple | list | dict | range | set) or special_method(
        cx, value, "__len__"
    ):
        return truth(cx, length(cx, value))
    if not is_settled(value) and (isinstance(value, Sized) or _has_own_truth(value)):
        return cx.guards.read(bool, value)
    return isinstance(value, Value) or bool(value)


def _has_own_truth(value: Any) -> bool:
    return not isinstance(value, Value) and hasattr(type(value), "__bool__")


def unary(cx: Context, name: str, value: Any) -> Any:
    if isinstance(value, Union):
        return split_union(cx, value, lambda option: unary(cx, name, option))
    if method := special_method(cx, value, f"__{name}__"):
        return cx.call(method, value)
    if isinstance(value, Flag):
        return cx.call_on_host(getattr(operator, f"__{name}__"), value)
    if kind_of(value):
        return split_types(cx, partial(arithmetic.unary, cx, name), value)
    if is_complex(value) and name in complexes.UNARY:
        return cx.call(complexes.UNARY[name], value)
    if _is_numeric_array(value):
        return elementwise().apply(cx, partial(unary, cx, name), [value])
    problem = f"`{arithmetic.SYMBOLS[name]}` is not defined for {describe(value)}"
    raise cx.python_error(TypeError, problem)


def binary(cx: Context, name: str, a: Any, b: Any, *, in_place: bool = False) -> Any:
    """Any binary operator or comparison, other than `is` and `in`."""
    if isinstance(a, Union) or isinstance(b, Union):
        if _has_arrays(a) or _has_arrays(b):
            a, b = a if in_place else elementwise().merged(cx, a), elementwise().merged(cx, b)
        return split_unions(cx, (a, b), partial(binary, cx, name, in_place=in_place))
    if kind_of(a) and kind_of(b):
        if _is_number_subclass(a) or _is_number_subclass(b):
            if (result := _by_method(cx, name, a, b, in_place)) is not NotImplemented:
                return result
            if is_constant((a, b)) and name in ("and", "or", "xor"):
                return cx.call_on_host(getattr(operator, f"__{name}__"), a, b)
        return _of_reals(cx, name, a, b)
    if all(kind_of(number) or is_complex(number) for number in (a, b)):
        return _of_complexes(cx, name, a, b)
    if _gives_array(cx, name, a, b):
        return elementwise().binary_operator(cx, name, partial(binary, cx), a, b, in_place)
    result = _by_method(cx, name, a, b, in_place)
    if result is NotImplemented:
        _refuse_broadcasting(cx, name, a, b)
        result = builtin_operators.binary(cx, name, a, b, in_place)
    if result is not NotImplemented:
        return result
    has_array = isinstance(a, Array) or isinstance(b, Array)
    operation = f"`{arithmetic.SYMBOLS[name]}` is not defined for {describe(a)} and {describe(b)}"
    if has_array:
        hint = "to test for `None`, write `a is None`" * (a is None or b is None)
        raise cx.error(f"in a kernel, {operation}", hint)
    if name not in ("eq", "ne"):
        raise cx.python_error(TypeError, operation)
    if a is not None and b is not None and (_has_native_eq(a) or _has_native_eq(b)):
        raise cx.error(f"in a kernel, {operation}", "compare their numbers one by one")
    return identical(cx, a, b) == (name == "eq")


def _is_numeric_array(value: Any) -> bool:
    return isinstance(value, Array) and value.dtype.names is None


def _has_arrays(value: Any) -> bool:
    return isinstance(value, Union) and all(map(_is_numeric_array, value.options))


def _gives_array(cx: Context, name: str, a: Any, b: Any) -> bool:
    """Whether NumPy applies the operator to each element."""
    if is_time(a) or is_time(b):
        return _is_numeric_array(a) or _is_numeric_array(b)
    if special_method(cx, a, f"__{name}__"):
        return False
    for ours, other in ((a, b), (b, a)):
        is_sequence = issubclass(python_type(other), tuple | list | range)
        if _is_numeric_array(ours):
            return (
                bool(kind_of(other)) or is_complex(other) or is_sequence or _is_numeric_array(other)
            )
        is_numpy = issubclass(python_type(ours), np.generic) and (kind_of(ours) or is_complex(ours))
        if is_numpy and python_type(other) in (tuple, list, range):
            return name != "mul" or python_type(other) is range
    return False


def _refuse_broadcasting(cx: Context, name: str, a: Any, b: Any) -> None:
    """Refuse a NumPy scalar with any other sequence, which would broadcast."""
    for number, other in ((a, b), (b, a)):
        cls = python_type(other)
        is_sequence = hasattr(cls, "__len__") and hasattr(cls, "__getitem__")
        if (
            issubclass(python_type(number), np.generic)
            and (kind_of(number) or is_complex(number))
            and (is_sequence or hasattr(cls, "__array__"))
            and not issubclass(cls, str | bytes | dict | np.ndarray | np.dtype | np.generic)
            and not (name == "mul" and issubclass(cls, tuple | list))
        ):
            raise cx.error(
                f"`{arithmetic.SYMBOLS[name]}` of {describe(a)} and {describe(b)} gives an array"
                " in NumPy",
                "make a tuple of the sequence first, or test a number with `in`",
            )


def _has_native_eq(value: Any) -> bool:
    """Whether its `__eq__` is a C extension's, which can run only on constants."""
    home = getattr(python_type(value).__eq__, "__objclass__", object)
    return home.__module__ != "builtins" and not issubclass(home, np.generic)


def _of_reals(cx: Context, name: str, a: Any, b: Any) -> Any:
    operation = compare if name in MIRRORED else arithmetic.binary
    if not (is_mixed(a) or is_mixed(b)) or (name in MIRRORED and not needs_each_type(a, b)):
        return operation(cx, name, a, b)
    common = partial(arithmetic.common_kind, name)
    return split_types(cx, partial(operation, cx, name), a, b, common=common)


def _of_complexes(cx: Context, name: str, a: Any, b: Any) -> Any:
    left, right = (complexes.parts(z) if is_complex(z) else (z,) for z in (a, b))

    def apply(*parts: Any) -> Any:
        sides = parts[: len(left)], parts[len(left) :]
        a, b = (cx.call(complexes.make, *side) if side[1:] else side[0] for side in sides)
        return complexes.binary(cx, name, a, b)

    def common(*kinds: Kind) -> Kind:
        return complexes.part_kind(*(kind.python_type(0) for kind in kinds))

    return split_types(cx, apply, *left, *right, common=common)


def _is_number_subclass(number: Any) -> bool:
    """Whether it is of a subclass of `int` or `float`, which may have operators of its own."""
    return type(number) is not Scalar and not kind_of_class(type(number))


def _by_method(cx: Context, name: str, a: Any, b: Any, in_place: bool) -> Any:
    attempts = [(a, name, b), (b, MIRRORED.get(name, f"r{name}"), a)]
    left, right = python_type(a), python_type(b)
    if left is not right and issubclass(right, left):
        inherited = getattr(left, f"__{attempts[1][1]}__", None)
        if name in MIRRORED or getattr(right, f"__{attempts[1][1]}__", None) is not inherited:
            attempts.reverse()
    for owner, special, other in [(a, f"i{name}", b)] * in_place + attempts:
        result = _try_method(cx, owner, special, other)
        if result is NotImplemented and special == "ne":
            equal = _try_method(cx, owner, "eq", other)
            result = equal if equal is NotImplemented else negate(cx, truth(cx, equal))
        if result is not NotImplemented:
            return result
    return NotImplemented


def _try_method(cx: Context, owner: Any, name: str, other: Any) -> Any:
    method = special_method(cx, owner, f"__{name}__")
    if method is None:
        return NotImplemented
    if not is_generated(method):
        return cx.call(method, owner, other)
    cls = python_type(owner)
    if python_type(other) is not cls:
        return NotImplemented
    names = [field.name for field in dataclasses.fields(cls) if field.compare]
    keys = (tuple(cx.attribute(side, field) for field in names) for side in (owner, other))
    if name == "eq" and sys.version_info >= (3, 13):
        return owner is other or cx.call(comparisons.equal_fields, *keys)
    return binary(cx, name, *keys)


def identical(cx: Context, a: Any, b: Any) -> Any:
    """`a is b`."""
    if isinstance(a, Union):
        return split_union(cx, a, lambda option: identical(cx, option, b))
    if isinstance(b, Union):
        return identical(cx, b, a)
    if kind_of(a) and kind_of(b) and (is_mixed(a) or is_mixed(b)):
        return split_types(cx, partial(identical, cx), a, b)
    cls = python_type(a)
    if cls is not python_type(b) and not (_may_be_partial(a, b) or _may_be_partial(b, a)):
        return False
    if is_constant(a) and is_constant(b):
        # Guards and signatures compare numbers and tuples by value, so their identity is unknown.
        if not (_is_kept_by_value(a) and equivalent(a, b)):
            return a is b
        if cls is str and a is b:
            cx.guards.pin(a)
            return True
    elif kind_of(a) == BOOL or cls is np.bool_:
        return convert(cx, compare(cx, "eq", a, b), BOOL)
    elif a is b:
        return True
    elif isinstance(a, Mutable) or isinstance(b, Mutable):
        # An argument is a copy, whose original may also have another name on the host.
        is_made = any(isinstance(x, Mutable) and x.contents not in cx.copies for x in (a, b))
        slots = [x.contents for x in (a, b) if isinstance(x, Mutable)]
        if not same(a, b) and slots[1:] and may_be_one(cx, *slots):
            problem = f"whether this {cls.__name__} `is` the other depends on the path taken"
            raise UnrollError(problem, "keep a flag that says which it is", cx.location)
        if same(a, b) or is_made:
            return same(a, b)
        raise cx.error(
            f"a kernel gets a copy of a {cls.__name__} that is passed to it, and so cannot tell"
            " whether that `is` another",
            "compare what they hold, or pass the result of `is` as an argument",
        )
    hint = "pass the function as an `ox.Const`" if cls is FunctionType else "use `==`"
    raise cx.error(f"whether one {cls.__name__} `is` another is not known in a kernel", hint)


def _may_be_partial(value: Any, constant: Any) -> bool:
    return isinstance(value, Partial) and isinstance(constant, MethodType | partial)


def _is_kept_by_value(value: Any) -> bool:
    """Whether guards may swap this constant for an equal one with another identity. Small integers
    and the empty tuple are singletons."""
    if type(value) is int:
        return not -5 <= value <= 256
    if isinstance(value, tuple):
        return len(value) > 0
    is_number = type(value) in (float, complex) or isinstance(value, np.number)
    return bool(value == value) if is_number else type(value) in (str, bytes, range)


def contains(cx: Context, container: Any, item: Any) -> Any:
    """`item in container`."""
    if isinstance(container, Union) and not sequences.Rows.of(cx, container):
        return split_union(cx, container, lambda option: contains(cx, option, item))
    if method := special_method(cx, container, "__contains__"):
        return truth(cx, cx.call(method, container, item))
    if _is_numeric_array(container) and (container.shape[1:] or not kind_of(item)):
        return truth(cx, cx.call(np.any, binary(cx, "eq", container, item)))
    if isinstance(container, str | bytes | Flag):
        return split_union(cx, item, partial(cx.call_on_host, operator.contains, container))
    is_plain = type(item) is str and type(container) in (tuple, frozenset)
    if is_plain and all(type(name) is str for name in container):
        return item in container
    if type(container) is frozenset:  # So that the code is the same in every process.
        container = cx.lift(tuple(sorted(container, key=set_order)), "item")
    kind = kind_of(item)
    if python_type(container) is range and kind is not None and not kind.type.is_float:
        return cx.call(comparisons.in_range, container, item)
    if isinstance(item, Scalar) and python_type(container) in (tuple, list, dict, set, frozenset):
        keys = () if isinstance(container, Union) else sequences.collect(cx, container)
        if comparisons.can_bisect(keys, item):
            return compare(cx, "ge", comparisons.position_of(cx, keys, item), 0)
    return cx.call(comparisons.is_among, container, item)


def advanced_keys(cx: Context, key: Any) -> list[Any]:
    """The parts of an array's subscript, if any is itself an array or a sequence."""
    keys = [] if type(key) in (Scalar, int) else arrays.keys_of(cx, key)
    return keys if any(type(k) is not Scalar and arrays.is_index_array(k) for k in keys) else []


def advanced_indexing() -> ModuleType:
    from oxide.codegen.frontend.data import advanced_indexing

    return advanced_indexing


def get_item(cx: Context, owner: Any, key: Any) -> Any:
    if kind_of(key) and (rows := sequences.Rows.of(cx, owner)):
        return rows.at(checked_index(cx, key, rows.length(), None, wrap=True))
    if isinstance(owner, Union) or isinstance(key, Union):
        return split_unions(cx, (owner, key), lambda owner, key: get_item(cx, owner, key))
    if isinstance(owner, Array):
        if keys := advanced_keys(cx, key):
            return advanced_indexing().get_item(cx, owner, keys)
        return arrays.get_item(cx, owner, key)
    if method := special_method(cx, owner, "__getitem__"):
        return cx.call(method, owner, key)
    if (items := sequences.elements(cx, owner)) is not None:
        return sequences.get_element(cx, owner, items, key)
    if (entries := sequences.entries(cx, owner)) is not None:
        return sequences.look_up(cx, entries, key, lambda: _absent(cx, owner, key))
    if isinstance(owner, type | range) and is_constant(key) and python_type(key) is not int:
        try:
            return cx.guards.call(operator.getitem, (owner, key), {})
        except KeyError:
            _missing_key(cx, key)
        except TypeError as error:
            raise cx.python_error(TypeError, str(error)) from None
    if python_type(owner) is range and (bounds := as_record(owner)) is not None:
        start, stop, step = bounds.fields.values()
        position = checked_index(cx, key, range_length(cx, start, stop, step), None, wrap=True)
        return add(cx, start, multiply(cx, position, step))
    _refuse_native(cx, owner, "__getitem__", "index")
    raise cx.python_error(TypeError, f"{describe(owner)} cannot be indexed")


def _refuse_native(cx: Context, owner: Any, method: str, action: str) -> None:
    """Refuse a host object that implements `method` in C, which a kernel cannot run."""
    if not isinstance(owner, Value | np.generic) and hasattr(type(owner), method):
        hint = "make a tuple, a dict or an array of it before the launch"
        raise cx.error(f"a kernel cannot {action} a {describe(owner)}", hint)


def _absent(cx: Context, owner: Any, key: Any) -> Any:
    if method := special_method(cx, owner, "__missing__"):
        return cx.call(method, owner, key)
    if isinstance(owner, defaultdict) and owner.default_factory is not None:
        raise cx.error(
            "a kernel cannot add a key to a defaultdict that lives on the host",
            "write `.get(key, default)`",
        )
    _missing_key(cx, key)


def _missing_key(cx: Context, key: Any) -> NoReturn:
    message = text.as_text(text.formatted(cx, key, "r"))
    fail(cx, KeyError, message.template, message.values)


def set_item(cx: Context, owner: Any, key: Any, value: Any) -> None:
    if isinstance(owner, Union) or isinstance(key, Union):
        split_unions(cx, (owner, key), lambda owner, key: set_item(cx, owner, key, value))
    elif isinstance(owner, Array) and (keys := advanced_keys(cx, key)):
        advanced_indexing().set_item(cx, owner, keys, value)
    elif isinstance(owner, Array):
        arrays.set_item(cx, owner, key, value)
    elif method := special_method(cx, owner, "__setitem__"):
        cx.call(method, owner, key, value)
    elif (entries := sequences.entries(cx, owner)) is not None:
        changed = entries | {sequences.constant_dict_key(cx, key): value}
        sequences.replace_contents(cx, owner, Fields(changed))
    elif (items := sequences.elements(cx, owner)) is not None:
        sequences.set_element(cx, owner, items, key, value)
    else:
        raise cx.python_error(TypeError, f"{describe(owner)} does not support item assignment")


def length(cx: Context, value: Any) -> Any:
    """`len(value)`."""
    if rows := sequences.Rows.of(cx, value):
        return rows.length()
    if isinstance(value, Union):
        return split_union(cx, value, lambda option: length(cx, option))
    if isinstance(value, Array) and (value.shape or value.dtype.names):
        return value.shape[0] if value.shape else len(value.dtype.names or ())
    if method := special_method(cx, value, "__len__"):
        return cx.call(method, value)
    for contents in (sequences.elements, sequences.entries):
        if (known := contents(cx, value)) is not None:
            return len(known)
    if python_type(value) is range and (bounds := as_record(value)) is not None:
        return range_length(cx, *bounds.fields.values())
    if not isinstance(value, Value) and isinstance(value, set | frozenset):
        return len(cx.guards.contents(value))
    if isinstance(value, EnumMeta):
        return len(value)
    _refuse_native(cx, value, "__len__", "take the length of")
    raise cx.python_error(TypeError, f"{describe(value)} has no len()")
