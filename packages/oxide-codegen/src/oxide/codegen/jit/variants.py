"""A kernel, which compiles a variant of its function for each signature and keeps them."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

from oxide.codegen.errors import CompileError
from oxide.codegen.frontend.context import Options
from oxide.codegen.frontend.source.finder import remember_source
from oxide.codegen.jit import twins
from oxide.codegen.jit.arguments import Spec
from oxide.codegen.jit.compilation import array_spec, compiling, translate, without_frames
from oxide.codegen.jit.current_parameters import CurrentParameters
from oxide.codegen.jit.decorated import Decorated
from oxide.codegen.jit.nesting import refuse_in_kernels
from oxide.codegen.jit.parameters import Parameters
from oxide.codegen.jit.pickling import Picklable
from oxide.codegen.jit.shape_guards import Example, example_of
from oxide.codegen.jit.specialization import Specialization
from oxide.codegen.target import Target
from oxide.runtime import Device, default_device, process_locks
from oxide.runtime.host import ArgumentGuards, Geometry, Launchable, Selection, guard_call

_KEPT_PER_SIGNATURE = 8
_WARN_AT_RECOMPILES = 16

_compiling = process_locks.compiler

observers: list[Callable[["Kernel", Any, Specialization], None]] = []
"""Each is called with the kernel, the signature and the result of every compilation."""


class Kernel(Picklable, Decorated, Launchable):
    """A Python function that runs on a device, compiled once for each signature it is called with.

    Launch it with `k.over(n)(...)`, `k[grid, block](...)` or `k.configure(...)(...)`. It pickles
    and copies as a function does.
    """

    def __init__(
        self, function: Callable[..., None], options: Options, scope: dict[str, Any]
    ) -> None:
        if type(function) is not FunctionType:
            raise TypeError(f"`kernel` decorates a plain function, not {type(function).__name__}")
        functools.update_wrapper(self, function, updated=())
        remember_source(function)
        self.name, self.block, self.cluster = function.__name__, options.block, options.cluster
        self._function, self._options = function, options
        self._declared = CurrentParameters(function, scope)
        self._variants: dict[tuple[Any, str], list[Specialization]] = {}
        self._recompiles = 0
        Picklable.__init__(self, function, options, scope)
        Decorated.__init__(self)

    @property
    def _parameters(self) -> Parameters:
        """As the function has them now: its code and its defaults can be replaced."""
        return self._declared.get()

    @property
    def specializations(self) -> tuple[Specialization, ...]:
        """The variants compiled so far."""
        return tuple(variant for variants in list(self._variants.values()) for variant in variants)

    def compile(self, /, *args: Any, target: str | None = None, **kwargs: Any) -> Specialization:
        """Compile for these arguments without launching, which needs no GPU.

        `ox.spec(...)` may stand for an array, and a class such as `ox.f32` for a number whose
        parameter is annotated as one. `target` is by default the default device's.

        Raises:
            CompileError: The source cannot be compiled.
            TypeError: The arguments do not suit the parameters.
            ValueError: There is no such target.
        """
        chosen = Target.named(target or default_device().target)
        signature, leaves = self._parameters.describe(args, kwargs)
        example = example_of(leaves, None, any_shape=False)
        return self._build(self._known(signature, chosen.name), signature, chosen.name, example)

    def describe_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, list[Any]]:
        signature, leaves = self._parameters.describe(args, kwargs)
        if Spec in map(type, leaves):
            raise TypeError(f"a launch of {self.name} needs real arguments, not a spec or a type")
        return signature, leaves

    def select_image(
        self,
        signature: Any,
        leaves: Sequence[Any],
        device: Device,
        geometry: Geometry,
        any_shape: bool,
    ) -> Selection:
        variant = self._known(signature, device.target)
        if variant is not None and not any_shape:
            for build in (variant, *variant._rebuilds):
                if build._suits(leaves, geometry):
                    return build._selection
        example = example_of(leaves, geometry, any_shape)
        return self._build(variant, signature, device.target, example)._selection

    def select_checked_image(self, signature: Any, device: Device) -> Selection:
        target, any_launch = f"check:{device.arch}", Example({}, is_large=True)
        return self._build(self._known(signature, target), signature, target, any_launch)._selection

    def guard_arguments(
        self, signature: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> ArgumentGuards | None:
        unchanged, parameters = self._declared.guarded()
        guards = guard_call(parameters, parameters.signature, signature, args, kwargs)
        return (
            guards._replace(conditions=[unchanged.hold]) if guards and guards.defaults else guards
        )

    def _known(self, signature: Any, target: str) -> Specialization | None:
        for variant in self._variants.get((signature, target), ()):
            if variant._is_current(signature) if variant._pinned_at else variant._guards.hold():
                return variant
        return None

    def _build(
        self, variant: Specialization | None, signature: Any, target: str, example: Example
    ) -> Specialization:
        """The variant, or a rebuild of it whose shape guards `example` meets."""
        variant = variant or self._new_variant(signature, target, example)
        for build in (variant, *variant._rebuilds):
            if build._covers(example):
                return build
        with _compiling:
            for build in variant._rebuilds:  # Another thread may have made it by now.
                if build._covers(example):
                    return build
            # Assuming nothing the second time puts an end to rebuilding.
            example = Example({}, example.is_large) if variant._rebuilds else example
            build = self._compile(signature, Target.named(target), example)
            variant._rebuilds.append(build)
        return build

    def _new_variant(self, signature: Any, target: str, example: Example) -> Specialization:
        with _compiling:
            known = self._variants.get((signature, target), [])
            if known and known[0]._is_current(signature):
                return known[0]
            variant = self._compile(signature, Target.named(target), example)
            self._variants[signature, target] = [variant, *known[: _KEPT_PER_SIGNATURE - 1]]
            twins.forget_old_copies(self._variants)
            self._recompiles += bool(known) and not twins.is_borrowed(variant)
            for observe in observers:
                observe(self, signature, variant)
        if known and self._recompiles == _WARN_AT_RECOMPILES:
            warnings.warn(
                f"kernel {self.name} keeps recompiling, because a name that it reads keeps"
                " changing; pass that value as an argument",
                RuntimeWarning,
                stacklevel=6,
            )
        return variant

    def _compile(self, signature: Any, target: Target, example: Example) -> Specialization:
        arguments, options = self._parameters.arguments(signature), self._options
        if example.is_large:
            options = dataclasses.replace(options, max_blocks=None)

        def build() -> Specialization:
            translation = translate(
                self._function, arguments, target, options, array_spec, example.quantities
            )
            return Specialization(translation, target, options, example)

        try:
            with compiling():
                subject = (self._function, tuple(arguments), target.name, options)
                return twins.build_or_borrow(subject, example, build)
        except CompileError as error:
            raise without_frames(error) from None

    def __repr__(self) -> str:
        return f"<kernel {self.name}({', '.join(self._parameters.signature.parameters)})>"


refuse_in_kernels(Kernel)
