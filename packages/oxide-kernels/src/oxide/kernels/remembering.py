"""The routines of earlier calls, since planning a small call takes longer than running it."""

import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import oxide.runtime as rt

_MOST = 1024
_MOST_CUSTOM = 64
_MOST_OF_ONE_SHAPE = 8


class Remembered(NamedTuple):
    """A routine, whose first `results` allocations are the call's results."""

    routine: rt.Routine
    results: int


_by_form: dict[Hashable, Remembered] = {}
_by_shape: dict[Hashable, tuple[tuple[Callable[..., Any], int, bool], ...]] = {}
_custom: dict[Hashable, Hashable] = {}
"""Both keys of each call with a user's function, oldest first. These evict only one another."""
_sighted: set[int] = set()


def repeat_if_usual(call: Hashable, arrays: Sequence[Any]) -> list[Any] | None:
    """The results, if a routine recognises the arrays just as the caller has given them."""
    try:
        known = _by_shape.get((call, *[array.shape for array in arrays]), ())
    except (AttributeError, TypeError, RuntimeError):  # A list, as an array or as an option.
        return None
    for repeat, results, has_parameters in known:
        if has_parameters and sys.modules["torch"].is_grad_enabled():
            continue
        try:
            if (made := repeat(arrays)) is not None:
                return made[:results]  # type: ignore[no-any-return]
        except rt.LaunchError:  # A grid that was planned for more multiprocessors.
            return None
    return None


def comes_again(call: Hashable, views: Sequence[rt.ArrayView]) -> bool:
    """Note a call with a user's function, and say whether there has lately been one like it.

    One whose captured numbers keep changing is not worth recording. Only a hash is kept.
    """
    shapes = call, *[view.shape for view in views]
    try:
        mark = hash(shapes)
    except TypeError:
        return False
    if mark in _sighted or shapes in _by_shape:
        return True
    if len(_sighted) >= _MOST_CUSTOM:
        _sighted.clear()
    _sighted.add(mark)
    return False


def key_of(call: Hashable, arrays: Sequence[Any], views: Sequence[rt.ArrayView]) -> Hashable:
    """`None` if such a call cannot be remembered."""
    facts = [(type(array), getattr(array, "requires_grad", False)) for array in arrays]
    key: Any = call, *facts, *[view.form for view in views]
    try:
        hash(key)
    except TypeError:
        return None
    return key if all(view.device is not None for view in views) else None


def recall(key: Hashable) -> Remembered | None:
    return _by_form.get(key)


def remember(
    key: Any, arrays: Sequence[Any], routine: rt.Routine, results: int, is_custom: bool
) -> None:
    """The routine takes `arrays`, which include those that a user's function captures."""
    shapes = key[0], *[view.shape for view in routine.views[: len(arrays)]]
    _make_room(key, shapes, is_custom)
    named = [view.owner for view in routine.named_arrays() or ()]
    has_parameters = "torch" in sys.modules and any(
        getattr(array, "requires_grad", False) for array in (*arrays, *named)
    )
    routine.finish()
    _by_form[key] = Remembered(routine, results)
    earlier = _by_shape.get(shapes, ())[: _MOST_OF_ONE_SHAPE - 1]
    _by_shape[shapes] = (routine.repeat_if_usual, results, has_parameters), *earlier


def _make_room(key: Hashable, shapes: Hashable, is_custom: bool) -> None:
    if is_custom:
        _custom[key] = shapes
        for oldest in list(_custom)[:-_MOST_CUSTOM]:
            _by_form.pop(oldest, None)
            _by_shape.pop(_custom.pop(oldest, None), None)
    elif len(_by_form) >= _MOST:
        _by_form.clear()
        _by_shape.clear()
        _custom.clear()
