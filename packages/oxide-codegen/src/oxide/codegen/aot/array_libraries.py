"""Makes a trace's arrays pass for those of another library, to see whether the function cares.

A bundle is traced once, with `DeviceArray`s, and called with any library's arrays. A test such as
`x.dtype is torch.float16` or `isinstance(x, np.ndarray)` leaves no trace. So the function runs
again with the answers that each library would give to the user's code, and must do the same work.
"""

import builtins
import contextlib
import dataclasses
import dis
import sys
import traceback
from collections.abc import Collection, Iterator
from contextvars import ContextVar
from types import FrameType
from typing import Any, NoReturn

import numpy as np

from oxide.codegen.aot.exploring import caller, refuse
from oxide.codegen.frontend.guards import is_trusted
from oxide.ir import Location
from oxide.runtime import Device, DeviceArray

LIBRARY: ContextVar["Library | None"] = ContextVar("oxide_traced_library", default=None)

_CLASS_TESTS = ("isinstance", "hasattr", "type", "__class__", "ndarray", "Tensor", "is_tensor")
_HINT = (
    "a bundle takes any library's arrays, and has no test of a dtype, class or device that tells"
    " them apart; write `rt.view(x).dtype == ox.f16`, or make the test in the caller"
)


@dataclasses.dataclass
class Library:
    """Whose arrays the traced ones pass for.

    Attributes:
        torch: PyTorch, if the arrays are to have its dtypes.
        line: The only one of the user's lines that gets this library's answers, if not all do.
        asked: The lines that have got them.
    """

    name: str
    cls: type
    torch: Any = None
    line: Location | None = None
    asked: list[Location] = dataclasses.field(default_factory=list)

    def only(self, line: Location) -> "Library":
        return dataclasses.replace(self, line=line, asked=[])

    def answers(self, frame: FrameType) -> bool:
        """Whether the code of `frame` gets this library's answers. Oxide's own never does."""
        module = frame.f_globals.get("__name__")
        if is_trusted(module) or (place := caller()) is None:
            return False
        if module == "torch":  # As for `torch.is_tensor`.
            place = place.caller or place
        if self.line is not None:
            return (place.file, place.line) == (self.line.file, self.line.line)
        if place not in self.asked:
            self.asked.append(place)
        return True

    def dtype(self, dtype: np.dtype[Any], frame: FrameType) -> Any:
        is_torchs = hasattr(self.torch, dtype.name) and self.answers(frame)
        return getattr(self.torch, dtype.name) if is_torchs else dtype

    def would_raise(self, error: Exception) -> bool:
        """Whether real arrays would too. The dtypes are real, but `x.size(0)` fails only here."""
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        is_users = not is_trusted(frame.f_globals.get("__name__"))
        is_explicit = dis.opname[frame.f_code.co_code[frame.f_lasti]] == "RAISE_VARARGS"
        return self.torch is not None or (is_users and is_explicit)

    def refuse(self, location: Location | None) -> NoReturn:
        refuse(f"do other work for {self.name} arrays than for those of its trace", _HINT, location)

    @contextlib.contextmanager
    def answering(self, scopes: list[dict[str, Any]], traced: type) -> Iterator[None]:
        """Python's own tests of a class cannot be overridden, so the user's globals get others."""
        tests = _class_tests(traced)
        added = [(scope, name) for scope in scopes for name in tests if name not in scope]
        token = LIBRARY.set(self)
        try:
            for scope, name in added:
                scope[name] = tests[name]
            yield
        finally:
            for scope, name in added:
                del scope[name]
            LIBRARY.reset(token)


def _class_tests(traced: type) -> dict[str, Any]:
    """In another thread, these do as Python's do."""

    def class_for(value: Any) -> type | None:
        library = LIBRARY.get() if type(value) is traced else None
        return library.cls if library and library.answers(sys._getframe(2)) else None

    def isinstance(value: Any, classes: Any, /) -> bool:
        cls = class_for(value)
        return issubclass(cls, classes) if cls else builtins.isinstance(value, classes)

    def hasattr(value: Any, name: str, /) -> bool:
        return builtins.hasattr(class_for(value) or value, name)

    class Meta(type):
        def __call__(cls, *args: Any) -> Any:
            found = class_for(args[0]) if len(args) == 1 else None
            return found or type(*args)

        def __instancecheck__(cls, value: Any) -> bool:
            return builtins.isinstance(value, type)

        def __getitem__(cls, item: Any) -> Any:
            return type[item]

    return {"isinstance": isinstance, "hasattr": hasattr, "type": Meta("type", (), {})}


def libraries_told_apart(names: Collection[str], packages: Collection[str]) -> Iterator[Library]:
    """Those that code with these names, which uses these packages, may not treat as a trace's.

    In code that has nothing of PyTorch's, a tensor's dtype is NumPy's of that name, as in a kernel.
    """
    tests_class = any(name in names for name in _CLASS_TESTS)
    if tests_class or "device" in names:
        yield Library("Oxide's real", DeviceArray)
    if tests_class:
        yield Library("NumPy's", np.ndarray)
    if tests_class and (cupy := sys.modules.get("cupy")):
        yield Library("CuPy's", cupy.ndarray)
    if torch := sys.modules.get("torch"):
        if "torch" in packages and ("dtype" in names or "getattr" in names):
            yield Library("PyTorch's", torch.Tensor, torch)
        if tests_class:
            yield Library("PyTorch's", torch.Tensor)


class TracedDevice(Device):
    """Stands for a call's device, which equals a real one and other libraries' names for it."""

    def _is(self, other: object) -> bool:
        library = LIBRARY.get()
        if other is self or not (library and library.answers(sys._getframe(2))):
            return other is self
        return ("cuda" if self.is_gpu else "cpu") in str(other).lower()

    def __eq__(self, other: object) -> bool:
        return self._is(other)

    def __ne__(self, other: object) -> bool:
        return not self._is(other)

    __hash__ = Device.__hash__
