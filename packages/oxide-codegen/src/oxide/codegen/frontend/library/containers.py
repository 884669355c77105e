"""`range`, `tuple`, `list` and `dict`, and their methods."""

from collections.abc import Iterator, Set
from dataclasses import dataclass
from functools import partial
from typing import Any

from oxide.codegen.frontend.context import Context, UnrollError
from oxide.codegen.frontend.data import operators, sequences
from oxide.codegen.frontend.data.comparisons import is_match
from oxide.codegen.frontend.data.indices import integer
from oxide.codegen.frontend.faults import check, fail, literal
from oxide.codegen.frontend.flow.unions import split_union
from oxide.codegen.frontend.intrinsics import METHODS, handles, method
from oxide.codegen.frontend.numbers.comparison import compare
from oxide.codegen.frontend.values import UNBOUND, Fields, Record, is_constant

handles(len)(operators.length)


@handles(range)
def _range(cx: Context, first: Any, stop: Any = UNBOUND, step: Any = 1, /) -> Any:
    given = (0, first, step) if stop is UNBOUND else (first, stop, step)
    bounds = [integer(cx, bound, "a bound of `range`", allow_bool=True) for bound in given]
    check(cx, compare(cx, "ne", bounds[2], 0), ValueError, "range() arg 3 must not be zero")
    return sequences.bounded(range, *bounds)


@handles(slice)
def _slice(cx: Context, first: Any, /, *rest: Any) -> Any:
    return sequences.bounded(slice, *((first, *rest, None)[:3] if rest else (None, first, None)))


@handles(tuple)
def _tuple(cx: Context, iterable: Any = (), /) -> Any:
    return split_union(cx, iterable, lambda option: sequences.collect(cx, option))


@handles(list)
def _list(cx: Context, iterable: Any = (), /) -> Any:
    return cx.new_mutable(list, _tuple(cx, iterable))


@handles(dict)
def _dict(cx: Context, source: Any = (), /, **more: Any) -> Any:
    items = sequences.entries(cx, source)
    if items is None:
        pairs = [sequences.collect(cx, pair) for pair in sequences.collect(cx, source)]
        if any(len(pair) != 2 for pair in pairs):
            raise cx.python_error(ValueError, "a dict is made from pairs of a key and a value")
        items = {sequences.constant_dict_key(cx, key): value for key, value in pairs}
    return cx.new_mutable(dict, Fields(items | more))


def _define_list_method(name: str, constants: int = 0) -> None:
    """Define a mutating `list` method by running Python's own on a copy of the items. Its first
    `constants` arguments must be constants."""

    def edit(cx: Context, owner: Any, *args: Any) -> Any:
        if not is_constant(args[:constants]):
            raise UnrollError(f"the position given to `{name}` must be a constant", "", cx.location)
        items = list(sequences.collect(cx, owner))
        try:
            result = getattr(items, name)(*args)
        except IndexError as error:
            fail(cx, IndexError, literal(str(error)))
        except TypeError as error:
            raise cx.python_error(TypeError, str(error)) from None
        sequences.replace_contents(cx, owner, tuple(items))
        return result

    method(list, name)(edit)


for _name in ("append", "reverse", "clear"):
    _define_list_method(_name)
for _name in ("insert", "pop"):
    _define_list_method(_name, constants=1)


def _extend(items: list[Any], more: Any) -> None:
    items += more


def _sort(items: list[Any], *, key: Any = None, reverse: bool = False) -> None:
    items[:] = sorted(items, key=key, reverse=reverse)


def _count(items: Any, wanted: Any) -> int:
    return sum(1 if is_match(item, wanted) else 0 for item in items)


def _index(items: Any, wanted: Any, start: int = 0, stop: int | None = None, /) -> int:
    positions = range(len(items))[start:stop]
    for position, item in enumerate(items):
        if position in positions and is_match(item, wanted):
            return position
    raise ValueError("the value is not in the sequence")


def _replace(record: Any, /, **changes: Any) -> Any:
    return type(record)(**{**_as_dict(record), **changes})


def _update(items: dict[Any, Any], source: Any = (), /, **more: Any) -> None:
    for key, value in dict(source, **more).items():
        items[key] = value


def _set_default(items: dict[Any, Any], key: Any, default: Any = None, /) -> Any:
    if key not in items:
        items[key] = default
    return items[key]


def _as_dict(record: Any) -> dict[str, Any]:
    return dict(zip(type(record)._fields, record, strict=True))


_IN_KERNEL_LANGUAGE: dict[tuple[type, str], Any] = {
    (dict, "setdefault"): _set_default,
    (tuple, "_asdict"): _as_dict,
    (list, "extend"): _extend,
    (list, "sort"): _sort,
    (list, "copy"): list,
    (dict, "copy"): dict,
    (dict, "update"): _update,
    (tuple, "_replace"): _replace,
    **{(cls, "count"): _count for cls in (tuple, list)},
    **{(cls, "index"): _index for cls in (tuple, list)},
}
METHODS.update(_IN_KERNEL_LANGUAGE)


def _entries(cx: Context, owner: Any) -> dict[Any, Any]:
    return sequences.entries(cx, owner) or {}


@dataclass(frozen=True, eq=False, repr=False)
class DictView:
    """A live view of a dict's keys, values or items, which follows later changes to the dict."""

    owner: dict[Any, Any]
    part: str

    def __len__(self) -> int:
        return len(self.owner)

    def __iter__(self) -> Iterator[Any]:
        for key in self.owner:
            if self.part == "keys":
                yield key
            else:
                yield self.owner[key] if self.part == "values" else (key, self.owner[key])

    def __reversed__(self) -> Iterator[Any]:
        yield from reversed(tuple(self))

    def __eq__(self, other: Any) -> Any:
        """Keys and items compare as sets do."""
        is_set = other.part != "values" if isinstance(other, DictView) else isinstance(other, Set)
        if self.part == "values" or not is_set:
            return NotImplemented
        return len(self) == len(other) and all(item in other for item in self)


def _view(part: str, cx: Context, owner: Any) -> Any:
    return Record(DictView, {"owner": owner, "part": part})


for _name in ("keys", "values", "items"):
    method(dict, _name)(partial(_view, _name))


@method(dict, "get")
def _get(cx: Context, owner: Any, key: Any, default: Any = None, /) -> Any:
    items = _entries(cx, owner)
    return split_union(
        cx, key, lambda option: sequences.look_up(cx, items, option, lambda: default)
    )


@method(dict, "pop")
def _pop(cx: Context, owner: Any, key: Any, /, *default: Any) -> Any:
    items = dict(_entries(cx, owner))
    if sequences.constant_dict_key(cx, key) not in items:
        return default[0] if default else operators.get_item(cx, owner, key)
    value = items.pop(key)
    sequences.replace_contents(cx, owner, Fields(items))
    return value
