"""The markers that the frontend recognises: `Array`, `Mut`, `Disjoint`, `Const` and `unroll`."""

from collections.abc import Iterable, Iterator
from enum import Enum
from typing import TYPE_CHECKING, Annotated, Any, Generic, TypeVar

import numpy as np

from oxide.runtime.abi import Access

if TYPE_CHECKING:
    from typing_extensions import TypeVar as _DefaultingTypeVar

    Element = _DefaultingTypeVar("Element", default=Any)
else:
    Element = TypeVar("Element")

T = TypeVar("T")


class _ArrayAnnotation(Generic[Element]):
    if TYPE_CHECKING:
        shape: tuple[int, ...]
        strides: tuple[int, ...]
        ndim: int
        size: int
        itemsize: int
        dtype: np.dtype[Any]

        def __len__(self) -> int: ...
        def __getitem__(self, key: Any) -> Any: ...
        def chunk(self, index: int, size: int) -> Any: ...


class Array(_ArrayAnnotation[Element]):
    """Annotates an array that the kernel only reads. `Array[ox.f32]` also demands a dtype."""

    if TYPE_CHECKING:

        @property
        def T(self) -> Any: ...
        def __iter__(self) -> Iterator[Any]: ...
        def reshape(self, *shape: Any) -> Any: ...
        def transpose(self, *axes: Any) -> Any: ...
        def __array__(self) -> np.ndarray[Any, Any]: ...
        def _as_in_numpy(self, *args: Any, **kwargs: Any) -> Any: ...

        flat: Any
        sum = prod = mean = var = std = min = max = argmin = argmax = any = all = _as_in_numpy
        dot = trace = cumsum = cumprod = searchsorted = argsort = clip = round = _as_in_numpy
        copy = astype = flatten = tolist = item = take = repeat = conj = _as_in_numpy
        ravel = view = swapaxes = squeeze = diagonal = _as_in_numpy
        __add__ = __sub__ = __mul__ = __truediv__ = __pow__ = __matmul__ = _as_in_numpy
        __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rpow__ = __rmatmul__ = _as_in_numpy
        __lt__ = __le__ = __gt__ = __ge__ = __neg__ = __abs__ = _as_in_numpy


class Mut(Array[Element]):
    """Annotates an array that the kernel may read and write anywhere, as without annotation."""

    if TYPE_CHECKING:

        def __setitem__(self, key: Any, value: Any) -> None: ...
        def fill(self, value: Any) -> None: ...
        def sort(self, axis: int = -1) -> None: ...


class Disjoint(_ArrayAnnotation[Element]):
    """Annotates an array of which each thread reaches only its own part, by an owned index."""

    if TYPE_CHECKING:

        def __setitem__(self, key: Any, value: Any) -> None: ...


ACCESS: dict[Any, Access] = {Array: "read", Mut: "mut", Disjoint: "disjoint"}


def strictest(accesses: Iterable[Access]) -> Access:
    """The access mode that allows the least: the only safe choice where several may apply."""
    return max(accesses, key=("mut", "disjoint", "read").index)


class _Mark(Enum):
    """An enum member, unlike a string, keeps its identity through pickling."""

    CONSTANT = "oxide.Const"


CONSTANT = _Mark.CONSTANT
Const = Annotated[T, CONSTANT]
"""`Const[int]` annotates an argument that is a constant: the kernel is compiled for each value."""


class Unrolled:
    """The class of what `unroll` returns."""


def unroll(iterable: Iterable[T]) -> Iterable[T]:
    """Make a loop's body once for each item, so that the item is a constant in that copy.

    Raises `CompileError` for a `range` whose bounds are known only at run time.
    """
    return iterable
