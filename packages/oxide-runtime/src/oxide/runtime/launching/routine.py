"""Several launches and allocations, recorded on some arrays and repeated on others like them."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from oxide.runtime.arrays.array_view import ArrayView
from oxide.runtime.arrays.creation import maker_like
from oxide.runtime.arrays.layout import ShapeLike, as_shape
from oxide.runtime.interop.adapters import view
from oxide.runtime.launching.launch import Launch
from oxide.runtime.launching.unrolling import Cut, Recorded, Unrolled, unroll


class _Step(NamedTuple):
    launch: Callable[..., None]
    cuts: list[Cut]


class Routine:
    """What a function does with its arrays, to do again without the function's own host time.

    Call `empty` and `launch` to do the work once, on `views`. Everything but the arrays is then
    fixed, as by `Launch.prepare`. A routine keeps no array alive once `finish` has been called.

    Raises:
        ValueError: There is no array, or one is on the host.
    """

    def __init__(self, arrays: Sequence[Any]) -> None:
        views = [*map(view, arrays)]
        if not views or any(each.device is None for each in views):
            raise ValueError("a routine needs arrays that are on a device")
        # A view is traced to its array by its owner, which must then be no other's.
        self.views: list[ArrayView] = []
        """Of the arrays given, and then of those from `empty`."""
        for each in views:
            is_taken = any(each.owner is earlier.owner for earlier in self.views)
            owner = [each] if is_taken else each.owner
            self.views.append(ArrayView(each.address, each._layout, each._origin, owner))
        self._arrays = list(arrays)
        self._forms = [each.form for each in views]
        self._makers: list[Callable[[], Any]] = []
        self._steps: list[_Step] = []
        self._recorded: list[Recorded] = []
        self._unrolled: Unrolled | None = None

    def empty(self, shape: ShapeLike, dtype: DTypeLike, zeroed: bool = False) -> ArrayView:
        """Allocate as `empty_like` or `zeros_like` of the first array does."""
        make = maker_like(self.views[0], as_shape(shape), np.dtype(dtype), zeroed)
        self._makers.append(make)
        self.views.append(view(make()))
        return self.views[-1]

    def launch(self, launch: Launch, *args: Any) -> None:
        """Launch with arguments whose arrays are `views`, or are cut from them.

        Raises:
            ValueError: An array is another.
        """
        signature, leaves = launch._kernel.describe(args, {})
        given = [leaf for leaf in leaves if type(leaf) is ArrayView]
        if launch._geometry.is_empty:
            return
        cuts = [self._cut(leaf) for leaf in given]
        prepared = launch.prepare(*args)
        prepared(*given)
        self._steps.append(_Step(prepared, cuts))
        plan, config, _ = launch._prepare(signature, leaves, True)
        order = iter(cuts)
        values = [next(order, None) if type(leaf) is ArrayView else leaf for leaf in leaves]
        is_usual = launch._stream is None and launch._device is None
        self._recorded.append(Recorded(plan, config, values, is_usual))

    def finish(self) -> None:
        """End the recording, and let go of its arrays."""
        self._unrolled = unroll(self._arrays, self.views, self._makers, self._recorded)
        self._arrays, self.views, self._recorded = [], [], []

    def repeat(self, arrays: Sequence[Any]) -> list[Any]:
        """Do the work on other arrays, and return those that it has allocated.

        Raises:
            ValueError: Their forms are not those of the first ones.
        """
        views = [*map(view, arrays)]
        if [each.form for each in views] != self._forms:
            raise ValueError("the arrays differ in form from those of the routine's recording")
        made = [make() for make in self._makers]
        views += map(view, made)
        for launch, cuts in self._steps:
            launch(*[cut.of(views) for cut in cuts])
        return made

    @cached_property
    def repeat_if_usual(self) -> Callable[[Sequence[Any]], list[Any] | None]:
        """A quicker `repeat`, which gives `None` for whatever is unusual.

        That includes other forms, a written array that overlaps another, and a change in whether
        a tensor requires grad. Some of the work may then have been done.
        """
        return self._unrolled or (lambda arrays: None)

    def _cut(self, part: ArrayView) -> Cut:
        for at, whole in enumerate(self.views):
            if whole.owner is part.owner:
                return Cut(at, part.address - whole.address, part._layout)
        raise ValueError("a routine launches only on its own `views`, and on views of those")
