"""A tuned kernel with the part of its geometry that the caller gives."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, cast

import oxide.runtime as rt
from oxide.codegen.jit.tuning.results import Tuning
from oxide.codegen.jit.tuning.trials import Call, none_fits
from oxide.codegen.jit.tuning.tuner import Choice, Tuner
from oxide.runtime.host import ArgumentGuards, ArrayView, guard_call
from oxide.runtime.launching.launch import call_outline, device_of
from oxide.runtime.launching.plan import plan_choice
from oxide.runtime.streams import as_stream

if TYPE_CHECKING:
    from oxide.codegen.jit.tuning.tuned_kernel import TunedKernel


@rt.untraced
class TunedLaunch:
    """A reusable launch, from `over(...)`, `[...]` or `configure(...)` of a tuned kernel."""

    __slots__ = ("_device", "_shape", "_stream", "_tuned")

    def __init__(self, tuned: TunedKernel, shape: dict[str, Any], stream: Any, device: Any) -> None:
        self._tuned, self._shape, self._stream, self._device = tuned, shape, stream, device

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        """Run the fastest configuration, after trials if no like call has been tuned.

        Raises as an untuned launch does. That includes a trial's fault, and the first
        configuration's error if none fits.
        """
        self._with_best(rt.Launch.__call__, args, kwargs)

    def bind(self, /, *args: Any, **kwargs: Any) -> Callable[[], None]:
        """Tune as a call would, and bind the result as `rt.Launch.bind` does. Raises as a call."""
        bound: Callable[[], None] = self._with_best(rt.Launch.bind, args, kwargs)
        return bound

    def tune(self, /, *args: Any, **kwargs: Any) -> Tuning | None:
        """Return the tuning that a call would use, making it if need be, and write no argument.

        It is `None` where there is none and nothing can be timed. Raises as a call does.
        """
        return self._choose(args, kwargs, self._tuned._current_space().values(args, kwargs)).tuning

    def _with_best(self, act: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        space, errors = self._tuned._current_space(), dict[int, Exception]()
        values = space.values(args, kwargs)
        # One size in a bucket may pass a limit that another is within. Nothing has run by then.
        for at in self._choose(args, kwargs, values).order:
            args, kwargs = space.arguments(at, values)
            try:
                return act(self._launch(at, values), *args, **kwargs)
            except rt.LaunchError as error:
                if type(error) is not rt.LaunchError:
                    raise
                errors[at] = error
        raise none_fits(space.configs, errors)

    def _choose(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], values: tuple[Any, ...]
    ) -> Choice:
        tuned = self._tuned
        has_plans = self._device is None and self._stream is None
        if has_plans:
            for fast_path in tuned._plans.get(key := tuned._plan_key(values), ()):
                if (planned := fast_path(args, kwargs)) is not None:
                    return cast(Choice, planned)
        signature, leaves = tuned.kernel.describe_call(*tuned._space.arguments(0, values))
        device = self._device_of(leaves)
        tuner = tuned._tuners.get((signature, device))
        if tuner is None or not tuner.survey.guards.hold():
            fresh = Tuner(self._call(values, leaves, device), tuned.key)
            tuner = tuned._adopt((signature, device), fresh, tuner)
        facts = tuner.facts(leaves, self._geometry(values) if tuner.survey.reads_geometry else None)
        choice = tuner.choices.get(facts) or tuner.choose(self._call(values, leaves, device), facts)
        # A choice that the tuner has not kept, such as one made in a capture, is provisional.
        if has_plans and facts in tuner.choices and not tuner.survey.reads_geometry:
            call = key, id(choice), *call_outline(args, kwargs, leaves)
            if tuned._plans.is_worth_planning(call):
                guards = self._guards(tuner, signature, args, kwargs, leaves)
                plan = guards and plan_choice(guards, leaves, choice)
                tuned._plans.add(tuned._plan_key(values), call, plan)
        return choice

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
        tuned._keyed |= {at for at, one in enumerate(guards.args.parts) if one.kind == "equal"}
        return guards._replace(conditions=[tuner.survey.guards.hold])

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
        """That of one configuration stands for them all."""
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
