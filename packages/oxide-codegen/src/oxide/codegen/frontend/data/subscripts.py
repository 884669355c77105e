"""`a[key]`, `a[key] = value` and `len(a)`: dispatches on the kind of `a`."""

import operator
from collections import defaultdict
from enum import EnumMeta
from typing import Any, NoReturn

import numpy as np

from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.data import arrays, sequences, text
from oxide.codegen.frontend.data.attributes import special_method
from oxide.codegen.frontend.data.indices import checked_index, range_length
from oxide.codegen.frontend.faults import fail
from oxide.codegen.frontend.flow.unions import split_union, split_unions
from oxide.codegen.frontend.kinds import kind_of
from oxide.codegen.frontend.numbers.arithmetic import add, multiply
from oxide.codegen.frontend.structure import as_record, describe, python_type
from oxide.codegen.frontend.values import Array, Fields, Union, Value, is_constant


def get_item(cx: Context, owner: Any, key: Any) -> Any:
    if kind_of(key) and (rows := sequences.Rows.of(cx, owner)):
        return rows.at(checked_index(cx, key, rows.length(), None, wrap=True))
    if isinstance(owner, Union) or isinstance(key, Union):
        return split_unions(cx, (owner, key), lambda owner, key: get_item(cx, owner, key))
    if isinstance(owner, Array):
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
