"""Several launches and allocations, recorded on some arrays and repeated on others like them."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

from numpy.typing import DTypeLike

from oxide.runtime.abi.dtypes import as_dtype
from oxide.runtime.arrays.creation import factory_like
from oxide.runtime.interop.adapters import view
from oxide.runtime.interop.dynamo import untraced
from oxide.runtime.launching.launch import Launch
from oxide.runtime.launching.quick.unrolling import Cut, Recorded, Unrolled, unroll
from oxide.runtime.layout import ShapeLike, as_shape
from oxide.runtime.views import ArrayView

_Follower = Callable[[], Sequence[Any] | None]


class _Step(NamedTuple):
    launch: Callable[..., None]
    cuts: list[Cut]


class Routine:
    """What a function does with its arrays, to do again without the function's own host time.

    Call `empty` and `launch` to do the work once, on `views`. Everything but the arrays is then
    fixed, as by `Launch.prepare`. A routine keeps no array alive once `finish` has been called.

    With `follow_names`, what the kernels reach by name is no snapshot: the routine reads such
    arrays afresh, and is not repeated once a name has changed.

    Raises:
        ValueError: There is no array, or one is on the host.
    """

    def __init__(self, arrays: Sequence[Any], *, follow_names: bool = False) -> None:
        views = [*map(view, arrays)]
        if not views or any(each.device is None for each in views):
            raise ValueError("a routine needs arrays that are on a device")
        # A view is traced to its array by its owner, which must then be no other's.
        self.views: list[ArrayView] = []
        """Of the arrays given, and then of those from `empty`."""
        for each in views:
            is_taken = any(each.owner is earlier.owner for earlier in self.views)
            owner = each._with(each._layout) if is_taken else each.owner
            self.views.append(ArrayView(each.address, each._layout, each._storage, owner))
        self._arrays = list(arrays)
        self._forms = [each.form for each in views]
        self._makers: list[Callable[[], Any]] = []
        self._steps: list[_Step] = []
        self._recorded: list[Recorded] = []
        self._unrolled: Unrolled | None = None
        self._follows_names = follow_names
        self._followers: list[_Follower] = []
        self._named_forms: list[Any] = []
        """Of the arrays reached by name. A `Cut` counts those backwards, from -1."""

    def empty(self, shape: ShapeLike, dtype: DTypeLike, zeroed: bool = False) -> ArrayView:
        """Allocate as `empty_like` or `zeros_like` of the first array does."""
        make = factory_like(self.views[0], as_shape(shape), as_dtype(dtype), zeroed)
        self._makers.append(make)
        self.views.append(view(make()))
        return self.views[-1]

    def launch(self, launch: Launch, *args: Any) -> None:
        """Launch with arguments whose arrays are `views`, or are cut from them.

        Raises:
            ValueError: An array is another.
        """
        signature, leaves = launch._kernel._describe(args, {})
        if launch._geometry.is_empty:
            return
        cuts = [self._cut(leaf) for leaf in leaves if type(leaf) is ArrayView]
        count, is_snapshot = len(leaves), not self._follows_names
        # One that follows names stands for direct calls, and so takes the image that they do.
        image, plan, config, checked = launch._prepare_image(
            signature, leaves, is_snapshot, is_snapshot
        )
        if self._follows_names:
            self._followers.append(launch._kernel._follow(signature, plan.device, image))
            cuts += map(self._cut_by_name, leaves[count:])
            count = len(leaves)
        prepared = launch._replayer(plan, config, checked, leaves, count)
        prepared(*[leaf for leaf in leaves[:count] if type(leaf) is ArrayView])
        self._steps.append(_Step(prepared, cuts))
        order = iter(cuts)
        values = [next(order, None) if type(leaf) is ArrayView else leaf for leaf in leaves]
        is_usual = launch._stream is None and launch._device is None
        self._recorded.append(Recorded(plan, config, values, is_usual))

    def finish(self) -> None:
        """End the recording, and let go of its arrays."""
        reached = _reached(self._followers)
        if reached is not None and (named := self._viewed(reached)) is not None:
            given, arrays = len(self._arrays), [*self._arrays, *reached]
            views = [*self.views[:given], *named, *self.views[given:]]
            launches = [_renumbered(each, given, len(named)) for each in self._recorded]
            self._unrolled = unroll(arrays, views, self._makers, launches)
        self._arrays, self.views, self._recorded = [], [], []

    def named_arrays(self) -> list[ArrayView] | None:
        """The arrays that the kernels reach by name, or `None` if the routine is out of date.

        Without `follow_names`, the list is always empty.
        """
        reached = _reached(self._followers)
        return None if reached is None else self._viewed(reached)

    def repeat(self, arrays: Sequence[Any]) -> list[Any]:
        """Do the work on other arrays, and return those that it has allocated.

        Raises:
            ValueError: Their forms are not those of the first ones, or the routine is out of date.
        """
        views = [*map(view, arrays)]
        if [each.form for each in views] != self._forms:
            raise ValueError("the arrays differ in form from those of the routine's recording")
        if (named := self.named_arrays() if self._followers else []) is None:
            raise ValueError("a name that the routine's kernels read has changed")
        made = [make() for make in self._makers]
        views += *map(view, made), *reversed(named)
        for launch, cuts in self._steps:
            launch(*[cut.of(views) for cut in cuts])
        return made

    @cached_property
    def repeat_if_usual(self) -> Callable[[Sequence[Any]], list[Any] | None]:
        """A quicker `repeat`, which gives `None` for whatever is unusual.

        That includes other forms, a written array that overlaps another, and a change in whether
        a tensor requires grad. Some of the work may then have been done.
        """
        if self._unrolled is None:
            return untraced(lambda arrays: None)
        if self._followers:
            return partial(_with_named, self._unrolled, self._followers)
        return untraced(self._unrolled)

    def _viewed(self, reached: Sequence[Any]) -> list[ArrayView] | None:
        """A name's guard lets an array change its lengths in place, but a recording does not."""
        views = [*map(view, reached)]
        return views if [each.form for each in views] == self._named_forms else None

    def _cut(self, part: ArrayView) -> Cut:
        for at, whole in enumerate(self.views):
            if whole.owner is part.owner:
                return Cut(at, part.address - whole.address, part._layout)
        raise ValueError("a routine launches only on its own `views`, and on views of those")

    def _cut_by_name(self, whole: ArrayView) -> Cut:
        self._named_forms.append(whole.form)
        return Cut(-len(self._named_forms), 0, whole._layout)


def _reached(followers: Sequence[_Follower]) -> list[Any] | None:
    arrays: list[Any] = []
    for follow in followers:
        if (named := follow()) is None:
            return None
        arrays += named
    return arrays


@untraced
def _with_named(
    unrolled: Unrolled, followers: Sequence[_Follower], arrays: Sequence[Any]
) -> list[Any] | None:
    named = _reached(followers)
    return None if named is None else unrolled([*arrays, *named])


def _renumbered(launch: Recorded, given: int, named: int) -> Recorded:
    """To `unroll`, the arrays reached by name are more that are given."""

    def moved(cut: Cut) -> Cut:
        if cut.array < 0:
            return cut._replace(array=given - 1 - cut.array)
        return cut if cut.array < given else cut._replace(array=cut.array + named)

    return launch._replace(values=[moved(v) if type(v) is Cut else v for v in launch.values])
