"""Keeping `torch.compile` from tracing Oxide, with no overhead on calls.

Dynamo inlines the functions that it meets, unless they have `_torchdynamo_disable`. After a graph
break it also compiles each new frame, unless the code object has a skip flag, which covers its
callees too. Only PyTorch can set that flag, so marked functions wait until Dynamo is imported.
`torch.compiler.disable` would force that import, and add a microsecond to every launch.
"""

import sys
import weakref
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")

_DYNAMO = "torch._dynamo"
_COMPILED_CALL = "_TorchDynamoContext.__call__.<locals>.compile_wrapper"

_waiting: weakref.WeakValueDictionary[int, CodeType] = weakref.WeakValueDictionary()
"""Code that still needs the skip flag, by `id`, since code objects that are equal each need it."""


def untraced(target: T) -> T:
    """Make `torch.compile` break its graph at a call of `target`, and run that call as it is.

    `target` is a function, a class, for the methods that its package defines, or a module, for its
    `__all__`. It is returned, not wrapped, so calls cost the same. This does not import PyTorch.
    """
    if isinstance(target, FunctionType):
        _mark(target)
    elif isinstance(target, ModuleType):
        for name in target.__all__:
            if _package(member := getattr(target, name)) == _package(target):
                untraced(member)
    elif isinstance(target, type):
        for cls in target.__mro__:
            if _package(cls) == _package(target):
                for member in vars(cls).values():
                    # A property or a class method holds its function.
                    function = getattr(member, "fget", getattr(member, "__func__", member))
                    if isinstance(function, FunctionType):
                        _mark(function)
    return target


def as_written(value: Any) -> Any:
    """Undo `torch.compile`'s conversion of a NumPy scalar to a 0-d array; else return `value`.

    It converts every scalar that a compiled function computes, such as `ox.f32(2)`.
    """
    if type(value) is not np.ndarray or value.ndim or _DYNAMO not in sys.modules:
        return value
    if not isinstance(value.base, sys.modules["torch"].Tensor):
        return value
    frame = sys._getframe().f_back
    while frame is not None and frame.f_code.co_qualname != _COMPILED_CALL:
        frame = frame.f_back
    return value if frame is None else value[()]


def _package(value: Any) -> str:
    name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", "")
    return str(name).partition(".")[0]


def _mark(function: Any) -> None:
    function._torchdynamo_disable = True
    # The code of a wrapper such as `contextmanager`'s is shared with other packages.
    code = getattr(getattr(function, "__wrapped__", None), "__code__", function.__code__)
    _waiting[id(code)] = code
    if _DYNAMO in sys.modules:
        _flag_waiting()


def _flag_waiting() -> None:
    frames = getattr(sys.modules["torch"]._C._dynamo, "eval_frame", None)
    if frames is None or not hasattr(frames, "set_code_exec_strategy"):
        return  # Before PyTorch 2.7. Its import must not fail because of Oxide.
    skip_all = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for key in list(_waiting):
        if (code := _waiting.pop(key, None)) is not None:
            frames.set_code_exec_strategy(code, skip_all)


class _DynamoWatcher:
    """An import hook that loads nothing, and sets the flags when Dynamo is being imported."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> None:
        if name == _DYNAMO:
            _flag_waiting()


if _DYNAMO not in sys.modules:
    sys.meta_path.insert(0, _DynamoWatcher())
