"""Planning: a pure function from array layouts and an `rt.DeviceInfo` to workspace and launches.

Its arrays are `rt.placeholder`s, with no memory. A family's planner checks the arguments and lists
the `Candidates`, and the chosen variant adds its workspace and launches to a `Plan`.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple, TypeVar

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch.dtypes import DType
from oxide.kernels.dispatch.elementwise import map_launch
from oxide.kernels.dispatch.indexing import Shape

T = TypeVar("T")

Variant = Callable[..., None]
"""One algorithm for a call: `variant(plan, *inputs, *outputs)` adds its launches to the `Plan`.

At least one output has elements. It must be right for any strides, since the planner never sees
those of `out`, nor those of a host array's copy on the device.
"""


Pack = Callable[[Sequence[Any]], Any]
"""Makes a call's result of the outputs that it has allocated."""


def _one_or_tuple(outputs: Sequence[Any]) -> Any:
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


class Candidates(NamedTuple):
    """A planner's answer: the outputs of a call, and the algorithms that can compute them."""

    outputs: Sequence[tuple[Shape, DType]]
    variants: Mapping[str, Variant]
    """By name, all that suit these shapes and dtypes. The first is the default."""
    in_place: bool = False
    """Every variant allows the output to be the very same view as the first input."""
    is_elementwise: bool = False
    """Any output may be the very same view as any input, or have a shape that it broadcasts to."""
    pack: Pack = _one_or_tuple


Planner = Callable[..., Candidates]
"""`planner(device, inputs, dtype of out or None, *options, *custom)`. Raises on bad arguments."""


_ASKED_FOR: ContextVar[Any] = ContextVar("variant", default=None)


@contextlib.contextmanager
def asking_for(variant: str | None) -> Iterator[None]:
    """Tell `ranked` which variant a traced call has named."""
    token = _ASKED_FOR.set(variant)
    try:
        yield
    finally:
        _ASKED_FOR.reset(token)


def ranked(rank: Callable[..., dict[str, T]], *sizes: int) -> dict[str, T]:
    """`rank(*sizes)`: variants in a cost model's order, each of which must be right for any sizes.

    A bundle cannot hold the model, so it holds a table of the variant that the call would take.
    """
    if not rt.symbolic.is_tracing():
        return rt.symbolic.tabulate(rank, *sizes)
    asked = _ASKED_FOR.get()

    def taken(*sizes: int) -> dict[str, T]:
        variants = rank(*sizes)
        # Another family may have put a prefix on the names.
        names = [name for name in variants if isinstance(asked, str) and asked.endswith(name)]
        return {name: variants[name] for name in names or [*variants][:1]}

    return rt.symbolic.tabulate(taken, *sizes, key=lambda found: ox.fingerprint(found)[0])


Allocator = Callable[[Shape, DType, bool], rt.ArrayView]
"""`allocate(shape, dtype, zeroed)` gives a new C-ordered array."""


class Workspace(NamedTuple):
    """Temporary device memory that a plan needs while it runs."""

    view: rt.ArrayView
    zeroed: bool


class KernelCall(NamedTuple):
    """One launch of a plan: a kernel with its grid, and the arguments."""

    launch: rt.Launch
    args: tuple[Any, ...]


class Plan:
    """The workspace and the launches of a call, in order. Nothing is allocated or run here.

    Attributes:
        numbers: What to pass to a kernel for each of the call's `numbers`. They may be stand-ins.
    """

    def __init__(self, device: rt.DeviceInfo, numbers: Sequence[Any] = ()) -> None:
        self.device, self.numbers = device, numbers
        self.workspaces: list[Workspace] = []
        self.launches: list[KernelCall] = []

    def workspace(self, shape: Shape, dtype: Any, zeroed: bool = False) -> rt.ArrayView:
        """Reserve a temporary array, C-ordered and 16-byte aligned, and give its placeholder."""
        self.workspaces.append(Workspace(rt.placeholder(shape, dtype), zeroed))
        return self.workspaces[-1].view

    def workspace_like(self, x: rt.ArrayView) -> rt.ArrayView:
        """A workspace with the shape and the dtype of `x`, and its axes in the same order."""
        order = sorted(range(x.ndim), key=lambda axis: -abs(x.strides[axis]))
        memory = self.workspace(tuple(x.shape[axis] for axis in order), x.dtype)
        return memory.transpose([order.index(axis) for axis in range(x.ndim)])

    def launch(self, launch: rt.Launch, *args: Any) -> None:
        """Append a launch. Placeholders may be nested in tuples, and in a `partial`'s `args`."""
        self.launches.append(KernelCall(launch, args))

    def map(
        self,
        f: Callable[..., Sequence[Any]],
        operands: Sequence[Any],
        outputs: Sequence[rt.ArrayView],
    ) -> None:
        """Append a kernel that casts each of `f(*elements)` to its output, for any strides."""
        if outputs[0].size:
            self.launches.append(KernelCall(*map_launch(f, operands, outputs)))

    def copy(self, source: rt.ArrayView, destination: rt.ArrayView) -> None:
        """Append a copy between arrays of one shape, with any strides and dtypes."""
        self.map(_unchanged, [source], [destination])

    @property
    def workspace_bytes(self) -> int:
        return sum(view.size * view.dtype.itemsize for view, _ in self.workspaces)

    def compile(self) -> list[Any]:
        """Compile each launch's kernel for the device's architecture, as `Kernel.compile` does."""
        kernels: list[Any] = [launch.kernel for launch, _ in self.launches]
        return [
            kernel.compile(*args, target=self.device.arch)
            for kernel, (_, args) in zip(kernels, self.launches, strict=True)
        ]

    def bind(
        self,
        placeholders: Sequence[rt.ArrayView],
        arrays: Sequence[rt.ArrayView],
        allocate: Allocator,
    ) -> list[KernelCall]:
        """The launches with `arrays` for `placeholders`, and with workspace from `allocate`.

        An array may be shorter than its placeholder, if the launches take only the whole of that.
        """
        bound = {id(pair[0].owner): pair for pair in zip(placeholders, arrays, strict=True)}
        for view, zeroed in self.workspaces:
            bound[id(view.owner)] = view, allocate(view.shape, view.dtype, zeroed)
        return [KernelCall(launch, _substituted(args, bound)) for launch, args in self.launches]


def is_same(a: rt.ArrayView, b: rt.ArrayView) -> bool:
    """Whether both are the very same view of memory."""
    return (a.address, a.dtype, a.shape, a.strides) == (b.address, b.dtype, b.shape, b.strides)


def hand_tuned(**settings: Any) -> Callable[[Callable[..., None]], ox.Kernel]:
    """`ox.kernel` for code that chooses each thread's work itself, and uses no negative index."""
    return ox.kernel(coarsen=False, negative_indices=False, **settings)


def _substituted(value: Any, bound: Mapping[int, tuple[rt.ArrayView, rt.ArrayView]]) -> Any:
    """`value` with its placeholders replaced. A part that has none stays the same object."""
    if type(value) is rt.ArrayView:
        if (pair := bound.get(id(value.owner))) is None:
            return value
        whole, array = pair
        if not rt.symbolic.is_tracing() and array.shape != whole.shape and is_same(value, whole):
            return array
        return rt.substitute(value, array)
    if type(value) is partial and (args := _substituted(value.args, bound)) is not value.args:
        return partial(value.func, *args, **value.keywords)
    if isinstance(value, tuple):
        items = [_substituted(item, bound) for item in value]
        if any(new is not old for new, old in zip(items, value, strict=True)):
            return tuple.__new__(type(value), items)
    return value


def _unchanged(element: Any) -> tuple[Any]:
    return (element,)
