"""The `autotune` decorator, the kernel that it makes, and that kernel's launches."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NoReturn, Self, SupportsIndex, cast

import oxide.runtime as rt
from oxide.codegen.frontend.guards import Guards
from oxide.codegen.frontend.source.texts import is_named
from oxide.codegen.jit.decorators import Method, refuse_in_kernels
from oxide.codegen.jit.dispatcher import Kernel
from oxide.codegen.jit.parameters import Parameters
from oxide.codegen.jit.pickling import goes_by_name
from oxide.codegen.jit.tuning.configs import SHAPE_NAMES, Configs, ConfigSpace, listed
from oxide.codegen.jit.tuning.results import Tuning
from oxide.codegen.jit.tuning.tuner import Call, Choice, Tuner, none_fits
from oxide.runtime import BoundedCache, Device, process_locks
from oxide.runtime.host import ArgumentGuards, ArrayView, Selection, guard_call
from oxide.runtime.launching.fast_path import PlanCache
from oxide.runtime.launching.geometry import Extent, is_plain
from oxide.runtime.launching.launch import call_outline, device_of
from oxide.runtime.launching.plan import LaunchPlan, plan_choice, plan_kernel_call
from oxide.runtime.scope import LAUNCH_MODE
from oxide.runtime.streams import as_stream
from oxide.runtime.symbolic import TRACER

Part = Extent | Callable[[dict[str, Any]], Extent]
"""A part of a geometry, or a function from the arguments and the configuration to one."""

_KEPT_SIGNATURES = 256
_KEPT_SHAPES = 4096


def autotune(
    configs: Configs, *, key: Iterable[str] | None = None
) -> Callable[[Kernel], TunedKernel]:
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


class TunedKernel(Method):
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
        super().__init__(kernel._function)
        functools.update_wrapper(self, kernel._function, updated=())
        self.kernel, self.name, self.configs, self.key = kernel, kernel.name, listed(configs), key
        self._launches = BoundedCache[Hashable, TunedLaunch](_KEPT_SHAPES)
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
        tuners = [tuner for tuner in list(self._tuners.values()) if tuner.analysis.guards.hold()]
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

        Raises `TypeError` if the configurations set `block` too, or any other part of the geometry.
        """
        return self._launch_of((shape, None, block, None, None), stream, device)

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

        Raises `TypeError` if the configurations set one of these parts too, or there is no grid.
        """
        return self._launch_of((None, grid, block, cluster, shared_bytes), stream, device)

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

    def _launch_of(self, parts: tuple[Any, ...], stream: Any, device: Any) -> TunedLaunch:
        """`parts` are `over`'s shape and then the `SHAPE_NAMES`, each `None` if not given."""
        _refuse_tracing(self.name)
        key = None
        if stream is None and device is None:
            try:  # The types are in the key since a float may equal an integer, but is refused.
                if launch := self._launches.get(key := (parts, *map(type, parts))):
                    return launch
            except TypeError:
                key = None
        given = {n: p for n, p in zip(("shape", *SHAPE_NAMES), parts, strict=True) if p is not None}
        if "shape" in given and (others := self._tuned_shape - {"block"}):
            raise TypeError(f"kernel {self.name} tunes its {min(others)}; launch it by `configure`")
        if not ("shape" in given or "grid" in given or all("grid" in s for s in self._shapes)):
            raise TypeError(f"kernel {self.name} needs a grid, in the launch or each configuration")
        if not self._tuned_shape.isdisjoint(given):
            name = min(self._tuned_shape.intersection(given))
            hint = "; write a grid of two axes as a list" * (name == "block" and "grid" in given)
            raise TypeError(f"kernel {self.name} tunes its {name}, so a launch gives none{hint}")
        launch = TunedLaunch(self, given, stream, device, key is not None and is_plain(parts))
        return self._launches.put(key, launch) if launch._is_fixed else launch

    def _current_space(self) -> ConfigSpace:
        """The function's code and defaults may have been replaced since the last call."""
        if (parameters := self.kernel._parameters) is not self._parameters:
            self._reset(parameters)
        return self._space

    def _reset(self, parameters: Parameters) -> None:
        self._space = ConfigSpace(parameters, self.configs)
        self._tuners = BoundedCache[Hashable, Tuner](_KEPT_SIGNATURES)
        self._plans = PlanCache(_KEPT_SHAPES)
        """Under a fixed `TunedLaunch`, plans that launch. Under a `_plan_key`, plans that only
        give an earlier call's `Choice` and `Tuner`."""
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
        """Cache `fresh`, unless another thread has meanwhile cached a tuner for the signature."""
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


def _refuse_tracing(name: str) -> None:
    if tracer := TRACER.get():
        hint = f"launch `{name}.kernel` with one configuration"
        tracer.refuse(f"launch {name}, which is tuned by trial runs", hint)


def _imported(module: str, qualname: str, kernel: Kernel) -> Any:
    """`kernel` is unused. It is in the pickle because unpickling it delivers its source text."""
    return functools.reduce(getattr, qualname.split("."), importlib.import_module(module))


refuse_in_kernels(TunedKernel)


@rt.untraced
class TunedLaunch:
    """A reusable launch, from `over(...)`, `[...]` or `configure(...)` of a tuned kernel."""

    __slots__ = ("_device", "_is_fixed", "_shape", "_stream", "_tuned")

    def __init__(
        self, tuned: TunedKernel, shape: dict[str, Any], stream: Any, device: Any, is_fixed: bool
    ) -> None:
        self._tuned, self._shape, self._stream, self._device = tuned, shape, stream, device
        self._is_fixed = is_fixed
        """The geometry is plain integers, and there is no stream or device."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        """Run the fastest configuration, after trials if no similar call has been tuned.

        Raises as an untuned launch does. That includes a trial's fault, and the first
        configuration's error if none fits.
        """
        try:
            for fast_path in self._tuned._plans.get(self, ()):
                if fast_path(args, kwargs):
                    return
        except rt.LaunchError as error:  # Another configuration may fit, as in a green context.
            if type(error) is not rt.LaunchError:
                raise
        self._with_best(rt.Launch.__call__, args, kwargs)

    def bind(self, /, *args: Any, **kwargs: Any) -> Callable[[], None]:
        """Tune as a call would, and bind the result as `rt.Launch.bind` does. Raises as a call."""
        bound: Callable[[], None] = self._with_best(rt.Launch.bind, args, kwargs)
        return bound

    def tune(self, /, *args: Any, **kwargs: Any) -> Tuning | None:
        """Return the tuning that a call would use, making it if need be, and write no argument.

        It is `None` where there is none and nothing can be timed. Raises as a call does.
        """
        values = self._tuned._current_space().values(args, kwargs)
        return self._choose(args, kwargs, values)[0].tuning

    def _with_best(self, act: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        _refuse_tracing(self._tuned.name)
        space, errors = self._tuned._current_space(), dict[int, Exception]()
        values = space.values(args, kwargs)
        choice, tuner = self._choose(args, kwargs, values)
        # The best for a bucket may exceed a limit at this size. A refused launch has run nothing.
        for at in choice.order:
            kernel_args, kernel_kwargs = space.arguments(at, values)
            try:
                result = act(self._launch(at, values), *kernel_args, **kernel_kwargs)
            except rt.LaunchError as error:
                if type(error) is not rt.LaunchError:
                    raise
                errors[at] = error
                continue
            has_launched = act is rt.Launch.__call__ and not (
                LAUNCH_MODE.get() or rt.is_capturing()
            )
            if tuner is not None and self._is_fixed and has_launched and not errors:
                plans, key = self._tuned._plans, self._tuned._plan_key(values)
                if plans.is_worth_planning(
                    call := (self, key, id(choice), *call_outline(args, kwargs))
                ):
                    plans.add(self, call, self._plan_launch(tuner, at, args, kwargs, values))
            return result
        raise none_fits(space.configs, errors)

    def _choose(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], values: tuple[Any, ...]
    ) -> tuple[Choice, Tuner | None]:
        """The choice, and its tuner if every call with the same argument guards would get it."""
        tuned = self._tuned
        has_plans = self._device is None and self._stream is None
        if has_plans:
            for fast_path in tuned._plans.get(key := tuned._plan_key(values), ()):
                if (planned := fast_path(args, kwargs)) is not None:
                    return cast(tuple[Choice, Tuner], planned)
        signature, leaves = tuned.kernel.describe_call(*tuned._space.arguments(0, values))
        device = self._device_of(leaves)
        tuner = tuned._tuners.get((signature, device))
        if tuner is None or not tuner.analysis.guards.hold():
            fresh = Tuner(self._call(values, leaves, device), tuned.key)
            tuner = tuned._adopt((signature, device), fresh, tuner)
        reads_geometry = tuner.analysis.reads_geometry
        choice_key = tuner.choice_key(leaves, self._geometry(values) if reads_geometry else None)
        if (choice := tuner.choices.get(choice_key)) is None:
            choice = tuner.choose(self._call(values, leaves, device), choice_key)
        # A choice that the tuner has not kept, such as one made in a capture, is provisional.
        if not has_plans or choice_key not in tuner.choices or reads_geometry:
            return choice, None
        call = key, id(choice), *call_outline(args, kwargs, leaves)
        if tuned._plans.is_worth_planning(call):
            guards = self._guards(tuner, signature, args, kwargs, leaves)
            if guards is not None:
                guards = guards._replace(conditions=[tuner.analysis.guards.compiled()])
                plan = plan_choice(guards, leaves, (choice, tuner))
                tuned._plans.add(tuned._plan_key(values), call, plan)
        return choice, tuner

    def _plan_launch(
        self,
        tuner: Tuner,
        at: int,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        values: tuple[Any, ...],
    ) -> LaunchPlan | None:
        """Plan the launch of configuration `at` straight from the caller's arguments."""
        kernel, launch = self._tuned.kernel, self._launch(at, values)
        signature, leaves = kernel.describe_call(*self._tuned._space.arguments(at, values))
        guards = self._guards(tuner, signature, args, kwargs, leaves)
        if guards is None or launch._geometry.is_empty:
            return None
        chosen, prepared = launch._prepare(signature, leaves)
        build = kernel._lookup(signature, prepared.kernel.device.target)
        if build is None or all(
            each._selection is not chosen for each in (build, *build._rebuilds)
        ):
            return None  # Another thread has just changed a name.
        # These read mostly the same names, which one merged test then reads only once.
        names = Guards()
        for each in build._guards, tuner.analysis.guards, kernel._declared.guarded()[0]:
            names.include(each)
        selection = Selection(
            chosen.image,
            chosen.named_arrays,
            chosen.shape_guards,
            names.compiled(),
            chosen.is_reusable,
        )
        plan = plan_kernel_call(guards, selection, prepared.kernel, launch._geometry, leaves)
        return plan and plan._replace(result=selection)  # That keeps the selection alive.

    def _guards(
        self,
        tuner: Tuner,
        signature: Sequence[Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        leaves: list[Any],
    ) -> ArgumentGuards | None:
        """Guards that a call passes only if the tuner would make the same choice for it."""
        tuned, space = self._tuned, self._tuned._space
        nodes = dict(zip(tuned._parameters.signature.parameters, signature, strict=False))
        numbers = {at for at in tuner.deciding_leaves if type(leaves[at]) is not ArrayView}
        untuned = map(nodes.get, space.names)
        guards = guard_call(tuned._parameters, space.signature, untuned, args, kwargs, numbers)
        if guards is None:
            return None
        tuned._keyed |= {
            at for at, one in enumerate(guards.args.parts) if one.kind == "equal" or one.parts
        }
        return guards

    def _call(self, values: tuple[Any, ...], leaves: list[Any], device: rt.Device) -> Call:
        kernel, space = self._tuned.kernel, self._tuned._space
        return Call(
            *(kernel, space.configs, leaves, device, as_stream(self._stream)),
            signature=lambda at: kernel.describe_call(*space.arguments(at, values))[0],
            launch=lambda at: self._launch(at, values),
        )

    def _launch(self, at: int, values: tuple[Any, ...]) -> rt.Launch:
        tuned = self._tuned
        shape = tuned._shapes[at].copy()
        for name, part in self._shape.items():
            if callable(part):
                part = part(tuned._space.named(at, values) | tuned._shapes[at])
            shape[name] = part
        if "shape" in shape:
            return tuned.kernel.over(**shape, stream=self._stream, device=self._device)
        return tuned.kernel.configure(**shape, stream=self._stream, device=self._device)

    def _geometry(self, values: tuple[Any, ...]) -> Hashable:
        """The grid and block of the first valid configuration, which represents them all."""
        for at in range(len(self._tuned.configs)):
            try:
                launch = self._launch(at, values)
            except rt.LaunchError:
                continue
            return launch.grid, launch.block
        return None

    def _device_of(self, leaves: list[Any]) -> rt.Device:
        if self._device is not None:
            return rt.device(self._device)
        if isinstance(self._stream, rt.Stream):
            return self._stream.device
        return device_of(leaves)

    def __repr__(self) -> str:
        return f"<TunedLaunch of {self._tuned.name}>"
