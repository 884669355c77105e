"""The plan cache. Planning a small call takes longer than running it, so calls are replayed."""

import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch.operands import require_no_gradient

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


def key_with_functions(
    call: Hashable, custom: tuple[Any, ...], arrays: list[Any]
) -> tuple[Hashable, list[Any]]:
    """The key `call`, extended by a user's functions and numbers, and the arrays that they capture.

    The key is `None` if they have none. Captured arrays that `arrays` lacks are appended to it,
    and the key says which of `arrays` each one is.
    """
    try:
        key, captured = ox.fingerprint(custom)
    except TypeError:  # The planner or the launch says what is wrong.
        return None, []
    places = []
    for array in captured:
        for place, known in enumerate(arrays):
            if known is array:
                places.append(place)
                break
        else:
            places.append(len(arrays))
            arrays.append(array)
    return (call, (key, *places)), captured


class Lookup:
    """One call's use of the cache, after its fast path has missed.

    `views` describe `arrays`: the inputs, then `out`, then what a user's function captures.
    `captured` is `None` for a call with no such function.
    """

    def __init__(
        self,
        call: Hashable,
        arrays: Sequence[Any],
        views: Sequence[rt.ArrayView],
        out: rt.ArrayView | None,
        captured: Sequence[Any] | None,
        cooperative: bool,
    ) -> None:
        self._arrays, self._views, self._out = arrays, views, out
        self._is_custom = captured is not None
        self._key: Hashable = None
        if captured is None or _is_worth_recording(call, arrays, views, out, captured):
            self._key = key_of(call, arrays, views)
        # The fast path knows only plans for a whole device, and yields if a launch is refused.
        if cooperative and self._key is not None and (share := _green_share(views)):
            self._key = key_of((call, share), arrays, views)

    def replay(self) -> list[Any] | None:
        """Run the cached plan, if there is one, and give the outputs that it has allocated."""
        known = _by_form.get(self._key)
        if known is None or (named := known.routine.named_arrays()) is None:
            return None
        for view in named:
            require_no_gradient(view)
        if self._out is not None and any(map(self._out.overlaps, named)):
            self._key = None
            return None
        return known.routine.repeat(self._views)[: known.results]

    def recorder(self) -> rt.Routine | None:
        """What to run the call through so that it can be stored, unless it cannot be."""
        if self._key is None:
            return None
        return rt.Routine(self._arrays, follow_names=self._is_custom)

    def store(self, routine: rt.Routine, outputs: int) -> None:
        """Keep a recording, whose first allocations are so many `outputs`."""
        remember(self._key, self._arrays, routine, outputs, self._is_custom)


def _green_share(views: Sequence[rt.ArrayView]) -> int | None:
    """The multiprocessors that a launch on these device arrays could use, unless that is all."""
    count, device = rt.multiprocessors(*views), views[0].device
    return count if device is not None and count < device.sm_count else None


def _is_worth_recording(
    call: Hashable,
    arrays: Sequence[Any],
    views: Sequence[rt.ArrayView],
    out: rt.ArrayView | None,
    captured: Sequence[Any],
) -> bool:
    """Whether a call with a user's function is repeated, and could safely be by a routine."""
    # With no elements there may be no launch, to notice a name that changes the result's dtype.
    if call is None or not views[0].size or not comes_again(call, views):
        return False
    # A key says whether the function captures `out` itself, but not whether a view of it.
    if out is not None and any(view is not out and out.overlaps(view) for view in views):
        return False
    # A routine knows a captured array by its owner, which an `ArrayView` shares with others.
    return not captured or all(v.owner is array for array, v in zip(arrays, views, strict=True))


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
