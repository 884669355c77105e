"""`@kernel`, and the `Kernel` that compiles and caches a specialisation for each signature."""

import functools
import importlib
import math
import operator
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, TypedDict, Unpack, overload

from oxide.codegen.errors import CompileError
from oxide.codegen.frontend.context import Options
from oxide.codegen.frontend.evaluator import Outline, outline_of
from oxide.codegen.frontend.source.finder import remember_source
from oxide.codegen.jit import breakpoints, warm_start  # noqa: F401
from oxide.codegen.jit.arguments import Spec
from oxide.codegen.jit.decorators import Method, refuse_in_kernels
from oxide.codegen.jit.examples import (
    Example,
    example_of,
    expected_example,
    is_length,
    lengths_of,
    named_lengths,
    options_for,
    size_of,
)
from oxide.codegen.jit.list_forms import ListForms
from oxide.codegen.jit.parameters import CurrentParameters, Parameters
from oxide.codegen.jit.pickling import Picklable
from oxide.codegen.jit.specialization import (
    Specialization,
    array_spec,
    compiling,
    translate,
    without_frames,
)
from oxide.codegen.target import Target
from oxide.runtime import BoundedCache, Device, default_device, process_locks
from oxide.runtime.abi import MAX_THREADS, Dim3
from oxide.runtime.backend import PROFILE_FOLDER
from oxide.runtime.calls.array_lists import ArrayList, with_members
from oxide.runtime.host import (
    ArgumentGuards,
    Geometry,
    Launchable,
    Selection,
    guard_call,
    start_loading,
    why_untiled,
)
from oxide.runtime.host_stack import on_deep_stack
from oxide.runtime.launching.provider import Interpreter
from oxide.runtime.symbolic import TRACER

_KEPT_PER_SIGNATURE = 8
_KEPT_INTERPRETERS = 64
_WARN_AT_RECOMPILES = 16
_SHORT_AXIS_BUILDS = 4
"""Only this many of a size class's first builds may be specialised on short axes."""

_compiling = process_locks.compiler

observers: list[Callable[["Kernel", Any, Specialization], None]] = []
"""Each is called with the kernel, the signature and the first build for each size class."""


class Kernel(Picklable, Method, Launchable):
    """A Python function that runs on a device, compiled once for each signature it is called with.

    Launch it with `k.over(n)(...)`, `k[grid, block](...)` or `k.configure(...)(...)`. It pickles
    and copies as a function does. In a class, one whose first parameter is `self` or `cls` is a
    method.
    """

    def __init__(
        self, function: Callable[..., None], options: Options, scope: dict[str, Any]
    ) -> None:
        if isinstance(function, staticmethod | classmethod):
            function = function.__func__
        if type(function) is not FunctionType:
            raise TypeError(f"`kernel` decorates a plain function, not {type(function).__name__}")
        functools.update_wrapper(self, function, updated=())
        remember_source(function)
        self.name, self.block, self.cluster = function.__name__, options.block, options.cluster
        self._function, self._options = function, options
        self._declared = CurrentParameters(function, scope)
        self._specializations: dict[tuple[Any, str], list[Specialization]] = {}
        """For each signature and target, a primary build for each recent state of the names."""
        self._recompiles = 0
        self._is_interpretable = not str(function.__globals__.get("__name__")).startswith("oxide.")
        self._interpreters = BoundedCache[tuple[Any, str], Any](_KEPT_INTERPRETERS)
        self._lists = ListForms()
        Picklable.__init__(self, function, options, scope)
        Method.__init__(self, function)
        Launchable.__init__(self)

    @property
    def _parameters(self) -> Parameters:
        """Read afresh if the function's code or defaults have been replaced."""
        return self._declared.get()

    @property
    def specializations(self) -> tuple[Specialization, ...]:
        """The specialisations compiled so far."""
        return tuple(one for known in list(self._specializations.values()) for one in known)

    def compile(self, /, *args: Any, target: str | None = None, **kwargs: Any) -> Specialization:
        """Compile for these arguments without launching, which needs no GPU.

        The result is what `over` would launch on the shape of the largest output, cut to the axes
        that the kernel takes its index along. A spec with open lengths counts as a large array.
        `ox.spec(...)` may stand for an array, and a class such as `ox.f32` for a number whose
        parameter is annotated as one. `target` is by default the default device's.

        Raises:
            CompileError: The source cannot be compiled.
            TypeError: The arguments do not suit the parameters.
            ValueError: There is no such target.
        """
        if tracer := TRACER.get():
            tracer.refuse(f"call `{self.name}.compile`", "launching the kernel is enough")
        chosen = Target.named(target or default_device().target)
        try:
            signature, leaves = self._parameters.describe(args, kwargs, self._lists.shortest)
            primary = self._lookup(signature, chosen.name)
            outline = functools.partial(self._outline, primary, signature, chosen, leaves)
            example = expected_example(leaves, self._options, outline)
            return self._build(primary, signature, chosen.name, example)
        except CompileError as error:
            if (retry := self._retry_for(error, args, kwargs)) is None:
                raise without_frames(error) from None
        return retry(lambda: self.compile(*args, target=target, **kwargs))  # type: ignore[no-any-return]

    def describe_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, list[Any]]:
        return self._real(*self._parameters.describe(args, kwargs))

    def _describe_launch(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, list[Any]]:
        return self._real(*self._parameters.describe(args, kwargs, self._lists.shortest))

    def _real(self, signature: Any, leaves: list[Any]) -> tuple[Any, list[Any]]:
        classes = {*map(type, leaves)}
        if Spec in (map(type, with_members(leaves)) if ArrayList in classes else classes):
            raise TypeError(f"a launch of {self.name} needs real arguments, not a spec or a type")
        return signature, leaves

    def _retry_for(
        self, error: Exception, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Callable[[Callable[[], Any]], Any] | None:
        return self._lists.retry_for(
            error, functools.partial(self._parameters.describe, args, kwargs)
        )

    def select_image(
        self,
        signature: Any,
        leaves: Sequence[Any],
        device: Device,
        geometry: Geometry,
        any_shape: bool,
    ) -> Selection:
        try:
            build = self._select(signature, leaves, device, geometry, any_shape, None)
            if build._tiling is not None and (obstacle := why_untiled(geometry, build._tiling)):
                build = self._select(signature, leaves, device, geometry, any_shape, obstacle)
        except CompileError as error:
            raise without_frames(error) from None
        return build._selection

    def select_checked_image(self, signature: Any, device: Device) -> Selection:
        return self._select_checked(signature, (), device)

    def _select_checked(self, signature: Any, leaves: Sequence[Any], device: Device) -> Selection:
        target, any_launch = f"check:{device.arch}", Example(lengths_of(leaves), is_large=True)
        primary = self._lookup(signature, target)
        try:
            return self._build(primary, signature, target, any_launch)._selection
        except CompileError as error:
            raise without_frames(error) from None

    def _select_interpreter(
        self, signature: Any, leaves: Sequence[Any], device: Device
    ) -> tuple[Selection, Interpreter]:
        # By name, since the debugger is built on the whole language, which imports this module.
        debugger = importlib.import_module("oxide.codegen.debugger")
        try:
            return debugger.select_interpreter(self, signature, leaves, device)  # type: ignore[no-any-return]
        except CompileError as error:
            raise without_frames(error) from None

    def guard_arguments(
        self, signature: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> ArgumentGuards | None:
        unchanged, parameters = self._declared.guarded()
        guards = guard_call(parameters, parameters.signature, signature, args, kwargs)
        if guards is not None and guards.defaults:  # A function's defaults can be replaced.
            return guards._replace(conditions=[unchanged.compiled()])
        return guards

    def _select(
        self,
        signature: Any,
        leaves: Sequence[Any],
        device: Device,
        geometry: Geometry,
        any_shape: bool,
        obstacle: str | None,
    ) -> Specialization:
        """The build for a launch. With an `obstacle`, that is one that is not coarsened."""
        size = None if obstacle else size_of(geometry, self._options)
        primary = self._lookup(signature, device.target)
        if primary is not None and not any_shape:
            for build in (primary, *primary._rebuilds):
                if build._serves(size) and build._suits(leaves, geometry):
                    return build
        example = example_of(leaves, geometry, self._options, any_shape)
        example = example._replace(size=None, obstacle=obstacle) if obstacle else example
        return self._build(primary, signature, device.target, example, device)

    def _outline(
        self, primary: Specialization | None, signature: Any, target: Target, leaves: Sequence[Any]
    ) -> Outline:
        if primary is not None:
            return primary._outline
        arguments = tuple(self._parameters.arguments(signature))
        subject = warm_start.Subject(self._function, arguments, target, self._options)
        with compiling():
            return warm_start.find_outline(
                subject, lambda: on_deep_stack(outline_of, *subject, array_spec, lengths_of(leaves))
            )

    def _lookup(self, signature: Any, target: str) -> Specialization | None:
        for primary in self._specializations.get((signature, target), ()):
            if primary._is_current(signature) if primary._pinned_at else primary._names_hold():
                return primary
        return None

    def _covering(self, primary: Specialization | None, example: Example) -> Specialization | None:
        builds = (primary, *primary._rebuilds) if primary else ()
        return next((build for build in builds if build._covers(example)), None)

    def _build(
        self,
        primary: Specialization | None,
        signature: Any,
        target: str,
        example: Example,
        device: Device | None = None,
    ) -> Specialization:
        """The signature's primary build, or else a rebuild of it, that suits `example`.

        Any `device` starts to load new code while that is stored, and its garbage is collected.
        """
        primary = primary or self._specialize(signature, target, example, device)
        if build := self._covering(primary, example):
            return build
        with _compiling:
            if build := self._covering(primary, example):  # Another thread may have made it by now.
                return build
            earlier = [
                build
                for build in (primary, *primary._rebuilds)
                if (build._example.size == example.size or build._is_never_coarsened)
                and build._has_lengths_of(example)
            ]
            example = example._replace(any_axes=len(earlier) >= _SHORT_AXIS_BUILDS)
            # Assuming nothing the third time puts an end to rebuilding for this size class.
            if sum(not build._has_short_axes for build in earlier) > 1:
                lengths = {name: n for name, n in example.quantities.items() if is_length(name)}
                example = example._replace(quantities=lengths)
            build = self._compile(signature, Target.named(target), example, device)
            primary._rebuilds.append(build)
            for observe in () if earlier else observers:
                observe(self, signature, build)
        return build

    def _specialize(
        self, signature: Any, target: str, example: Example, device: Device | None
    ) -> Specialization:
        with _compiling:
            known = self._specializations.get((signature, target), [])
            if known and known[0]._is_current(signature):
                return known[0]
            primary = self._compile(signature, Target.named(target), example, device)
            self._specializations[signature, target] = [primary, *known[: _KEPT_PER_SIGNATURE - 1]]
            warm_start.forget_old_copies(self._specializations)
            self._recompiles += bool(known) and not primary._is_shared
            for observe in observers:
                observe(self, signature, primary)
        if known and self._recompiles == _WARN_AT_RECOMPILES:
            warnings.warn(
                f"kernel {self.name} keeps recompiling, because a name that it reads keeps"
                " changing; pass that value as an argument",
                RuntimeWarning,
                stacklevel=7,
            )
        return primary

    def _compile(
        self,
        signature: Any,
        target: Target,
        example: Example,
        device: Device | None = None,
        spec_of: Any = array_spec,
    ) -> Specialization:
        """`spec_of` says what the code may assume of an array that it reaches by name."""
        arguments = self._parameters.arguments(signature)
        options = options_for(self._options, example)
        lengths = named_lengths if spec_of is array_spec else None

        def build() -> Specialization:
            translation = translate(
                self._function, arguments, target, options, spec_of, example.quantities, lengths
            )
            built = Specialization(translation, target, options, example)
            if device is not None:
                start_loading(built._image, device)
            return built

        with compiling():
            subject = warm_start.Subject(self._function, tuple(arguments), target, options)
            started = time.perf_counter()
            found = warm_start.find_or_build(subject, example, build, spec_of.__name__)
        if PROFILE_FOLDER:
            from oxide.runtime.profiling import record_compile

            record_compile(found._image, self._function, time.perf_counter() - started)
        return found

    def __repr__(self) -> str:
        return f"<kernel {self.name}({', '.join(self._parameters.signature.parameters)})>"


refuse_in_kernels(Kernel)


class _Settings(TypedDict, total=False):
    block: int | Sequence[int] | None
    cluster: int | Sequence[int] | None
    min_blocks: int | None
    checks: bool
    negative_indices: bool
    fma: bool
    fast_math: bool
    coarsen: bool | None


@overload
def kernel(function: Callable[..., None], /, **settings: Unpack[_Settings]) -> Kernel: ...
@overload
def kernel(**settings: Unpack[_Settings]) -> Callable[[Callable[..., None]], Kernel]: ...
def kernel(function: Callable[..., None] | None = None, /, **settings: Any) -> Any:
    """Make a function a `Kernel`, as `@kernel` or `@kernel(block=256, ...)`.

    Args:
        block: The only block shape that it may be launched with, in (x, y, z) order.
        cluster: Likewise, the only cluster shape.
        min_blocks: How many blocks must fit on one multiprocessor, which limits registers.
        checks: Whether to check indices, divisors, conversions and `assert`s. True by default.
        negative_indices: Whether they count from the end of an array, or raise. True by default.
        fma: Whether `a * b + c` may round once. True by default.
        fast_math: Whether f32 division and `math` functions may be approximate on a GPU.
        coarsen: Whether one GPU thread may run several of the kernel's, which changes no result.
            By default the compiler decides. True coarsens wherever it can, even a small launch.

    Raises:
        TypeError: A setting is unknown, or `coarsen` is not a bool or `None`.
        ValueError: No GPU could launch the block or the cluster.
    """
    if unknown := settings.keys() - _Settings.__annotations__.keys():
        choices = ", ".join(_Settings.__annotations__)
        raise TypeError(f"`kernel` has no setting {min(unknown)!r}; it has {choices}")
    shapes = {name: _dim3(name, settings.get(name)) for name in ("block", "cluster")}
    settings.update(shapes)
    options = Options(**settings)
    if not isinstance(options.coarsen, bool | None):
        raise TypeError(f"`coarsen` is True, False or None, not {options.coarsen!r}")
    if options.min_blocks is not None and (
        operator.index(options.min_blocks) < 1 or not options.block
    ):
        raise ValueError("`min_blocks` must be positive, and needs `block` to be declared too")
    # Annotations that are strings may name the locals of the function around the kernel.
    scope = dict(sys._getframe(1).f_locals)
    if function is None:
        return lambda decorated: Kernel(decorated, options, scope)
    return Kernel(function, options, scope)


def _dim3(what: str, shape: Any) -> Dim3 | None:
    if shape is None:
        return None
    lengths = [operator.index(n) for n in (shape if isinstance(shape, Sequence) else [shape])]
    if not 1 <= len(lengths) <= 3 or min(lengths) < 1 or math.prod(lengths) > MAX_THREADS:
        raise ValueError(
            f"{what}={shape} must be 1 to 3 positive lengths, with a product up to {MAX_THREADS}"
        )
    x, y, z, *_ = (*lengths, 1, 1)
    return x, y, z
