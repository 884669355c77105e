"""The `autotune` decorator, and the kernel that it makes."""

import functools
import importlib
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NoReturn, Self, SupportsIndex

from oxide.codegen.frontend.source.texts import is_named
from oxide.codegen.jit.decorated import Decorated
from oxide.codegen.jit.nesting import refuse_in_kernels
from oxide.codegen.jit.parameters import Parameters
from oxide.codegen.jit.pickling import goes_by_name
from oxide.codegen.jit.tuning.configs import SHAPE_NAMES, Configs, Space, listed
from oxide.codegen.jit.tuning.results import Tuning
from oxide.codegen.jit.tuning.tuned_launch import TunedLaunch
from oxide.codegen.jit.tuning.tuner import Tuner
from oxide.codegen.jit.variants import Kernel
from oxide.runtime import BoundedCache, Device, process_locks
from oxide.runtime.launching.fast_path import PlanCache
from oxide.runtime.launching.geometry import Extent

Part = Extent | Callable[[dict[str, Any]], Extent]
"""A part of a geometry, or a function from the arguments and the configuration to one."""

_KEPT_SIGNATURES = 256
_KEPT_SHAPES = 4096


def autotune(
    configs: Configs, *, key: Iterable[str] | None = None
) -> Callable[[Kernel], "TunedKernel"]:
    """Make a kernel launch with the fastest of some configurations. It goes above `@kernel`.

    Args:
        configs: A list of dicts, or a dict of lists for all their combinations. Each sets `Const`
            parameters, and the launch's `grid`, `block`, `cluster` or `shared_bytes`.
        key: The parameters whose sizes matter: arrays' shapes and integers' values, each rounded
            up to a power of two. By default, every array.

    Raises:
        TypeError: A name is not the kernel's, a configuration is no dict or lacks a value, or what
            is decorated is no kernel.
        ValueError: There are no configurations.
    """
    if isinstance(key, str):
        raise TypeError(f"`key` is a list; write key=[{key!r}]")
    found, names = listed(configs), None if key is None else tuple(key)
    return lambda kernel: TunedKernel(kernel, found, names)


class TunedKernel(Decorated):
    """A kernel that `autotune` has decorated. It launches as a `Kernel` does, and pickles as one.

    The caller leaves out what the configurations set. Any part of a geometry may be a function,
    which gets a dict of the arguments and the configuration, by name.

    Attributes:
        kernel: The plain kernel, for launching one configuration or for `compile` and `build`.
        configs: The configurations.
        key: The parameters whose sizes matter, or `None` for every array.
    """

    def __init__(self, kernel: Kernel, configs: Configs, key: tuple[str, ...] | None) -> None:
        if not isinstance(kernel, Kernel):
            kind = type(kernel).__name__
            raise TypeError(f"`autotune` decorates a kernel, not a {kind}; put it above `@kernel`")
        super().__init__()
        functools.update_wrapper(self, kernel._function, updated=())
        self.kernel, self.name, self.configs, self.key = kernel, kernel.name, listed(configs), key
        self._reset(kernel._parameters)
        for name in key or ():
            if name not in self._space.names:
                raise TypeError(
                    f"the key names {name!r}, but kernel {self.name} is called with"
                    f" {', '.join(self._space.names)}"
                )
        self._shapes = [{n: c[n] for n in SHAPE_NAMES if n in c} for c in self.configs]
        self._tuned_shape = {name for shape in self._shapes for name in shape}
        # The plain kernel pickles as this attribute of whatever has its name.
        self._handle = kernel._handle

    @property
    def tunings(self) -> tuple[Tuning, ...]:
        """Those that this process has made or loaded, for the code as it now is."""
        tuners = [tuner for tuner in list(self._tuners.values()) if tuner.survey.guards.hold()]
        return tuple(tuning for tuner in tuners for tuning in list(tuner.tunings.values()))

    def over(
        self,
        shape: Part,
        block: Part | None = None,
        *,
        stream: Any = None,
        device: Device | str | None = None,
    ) -> TunedLaunch:
        """Return a launch with a thread for each element of `shape`, as `Kernel.over` does.

        Raises:
            TypeError: The configurations set `block` too, or any other part of the geometry.
        """
        if others := self._tuned_shape - {"block"}:
            raise TypeError(f"kernel {self.name} tunes its {min(others)}; launch it by `configure`")
        return self._placed({"shape": shape, "block": block}, stream, device)

    def configure(
        self,
        grid: Part | None = None,
        block: Part | None = None,
        cluster: Part | None = None,
        shared_bytes: int | Callable[[dict[str, Any]], int] | None = None,
        stream: Any = None,
        device: Device | str | None = None,
    ) -> TunedLaunch:
        """Return a launch with an explicit geometry, as `Kernel.configure` does.

        Raises:
            TypeError: The configurations set one of these parts too, or nothing gives the grid.
        """
        if grid is None and not all("grid" in shape for shape in self._shapes):
            raise TypeError(f"kernel {self.name} needs a grid, in the launch or each configuration")
        parts = {"grid": grid, "block": block, "cluster": cluster, "shared_bytes": shared_bytes}
        return self._placed(parts, stream, device)

    def __getitem__(self, key: Any) -> TunedLaunch:
        """Return the launch `[grid]` or `[grid, block]`, then optionally a stream and shared bytes.

        Python reads `[(4, 8)]` as `[4, 8]`, so a bare grid of several axes is a list or a function.
        Raises as `configure` does.
        """
        parts = key if type(key) is tuple else (key,)
        if not 1 <= len(parts) <= 4:
            raise TypeError(f"write {self.name}[grid] or {self.name}[grid, block]")
        grid, block, stream, shared_bytes = (*parts, None, None, None)[:4]
        return self.configure(grid, block, None, shared_bytes, stream)

    def __call__(self, /, *args: Any, **kwargs: Any) -> NoReturn:
        """Raise `TypeError`: a kernel needs a geometry before it can be called."""
        self.kernel()

    def _placed(self, parts: dict[str, Any], stream: Any, device: Any) -> TunedLaunch:
        given = {name: part for name, part in parts.items() if part is not None}
        if not self._tuned_shape.isdisjoint(given):
            name = min(self._tuned_shape.intersection(given))
            hint = "; write a grid of two axes as a list" * (name == "block" and "grid" in given)
            raise TypeError(f"kernel {self.name} tunes its {name}, so a launch gives none{hint}")
        return TunedLaunch(self, given, stream, device)

    def _current_space(self) -> Space:
        """The function's code and defaults may have been replaced since the last call."""
        if (parameters := self.kernel._parameters) is not self._parameters:
            self._reset(parameters)
        return self._space

    def _reset(self, parameters: Parameters) -> None:
        self._space = Space(parameters, self.configs)
        self._tuners = BoundedCache[Hashable, Tuner](_KEPT_SIGNATURES)
        self._plans = PlanCache(_KEPT_SHAPES)
        """By `_plan_key`. Each plan gives the `Choice` of an earlier call."""
        self._keyed: frozenset[int] = frozenset()
        """The positions of the arguments whose values, and not just shapes, plans depend on."""
        self._parameters = parameters

    def _plan_key(self, values: tuple[Any, ...]) -> Hashable:
        try:
            key = [getattr(value, "shape", None) for value in values]
            for at in self._keyed:
                if at < len(values) and type(values[at]) in (int, str):
                    key[at] = values[at]
            return hash(tuple(key))
        except (TypeError, RuntimeError):  # A `shape` is a list, or a nested tensor has none.
            return None

    def _adopt(self, signature: Hashable, fresh: Tuner, stale: Tuner | None) -> Tuner:
        """Threads that met a new signature together must go on with one tuner."""
        with process_locks.compiler:
            if (known := self._tuners.get(signature)) is not None and known is not stale:
                return known
            return self._tuners.put(signature, fresh)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        qualname = self.kernel._function.__qualname__
        if is_named(self):
            if int(protocol) < 4:
                return qualname
            if goes_by_name(self):
                return _imported, (self.__module__, qualname, self.kernel)
        return type(self), (self.kernel, self.configs, self.key)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __dask_tokenize__(self) -> Any:
        parts = (self.kernel, self.configs, self.key)
        return importlib.import_module("dask.base").normalize_token(parts)

    def __repr__(self) -> str:
        tuned = ", ".join(dict.fromkeys(name for config in self.configs for name in config))
        return f"<kernel {self.name}({', '.join(self._space.names)}), tuned over {tuned}>"


def _imported(module: str, qualname: str, kernel: Kernel) -> Any:
    """The plain kernel is in the pickle for the source text that it brings."""
    return functools.reduce(getattr, qualname.split("."), importlib.import_module(module))


refuse_in_kernels(TunedKernel)
