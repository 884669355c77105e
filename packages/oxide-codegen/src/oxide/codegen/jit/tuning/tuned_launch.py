"""A tuned kernel with the part of its geometry that the caller gives."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

import oxide.runtime as rt
from oxide.codegen.jit.tuning.results import Tuning
from oxide.codegen.jit.tuning.trials import Call, none_fits
from oxide.codegen.jit.tuning.tuner import Choice, Tuner
from oxide.runtime.host import ArrayView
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
        return self._choose(self._tuned._current_space().values(args, kwargs)).tuning

    def _with_best(self, act: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        space, errors = self._tuned._current_space(), dict[int, Exception]()
        values = space.values(args, kwargs)
        # One size in a bucket may pass a limit that another is within. Nothing has run by then.
        for at in self._choose(values).order:
            args, kwargs = space.arguments(at, values)
            try:
                return act(self._launch(at, values), *args, **kwargs)
            except rt.LaunchError as error:
                if type(error) is not rt.LaunchError:
                    raise
                errors[at] = error
        raise none_fits(space.configs, errors)

    def _choose(self, values: tuple[Any, ...]) -> Choice:
        tuned = self._tuned
        is_usual = self._device is None and self._stream is None and tuned._space.is_plain
        if is_usual and (choice := tuned._recall.find(values)):
            return choice
        args, kwargs = tuned._space.arguments(0, values)
        signature, leaves = tuned.kernel._describe(args, kwargs)
        device = self._device_of(leaves)
        tuner = tuned._tuners.get((signature, device))
        if tuner is None or not tuner.survey.guards.hold():
            fresh = Tuner(self._call(values, leaves, device), tuned.key)
            tuner = tuned._adopt((signature, device), fresh, tuner)
        facts = tuner.facts(leaves, self._geometry(values) if tuner.survey.reads_geometry else None)
        if (choice := tuner.choices.get(facts)) is None:
            return tuner.choose(self._call(values, leaves, device), facts)
        if is_usual:
            tuned._recall.learn(values, signature, tuner, choice)
        return choice

    def _call(self, values: tuple[Any, ...], leaves: list[Any], device: rt.Device) -> Call:
        kernel, space = self._tuned.kernel, self._tuned._space
        return Call(
            *(kernel, space.configs, leaves, device, as_stream(self._stream)),
            signature=lambda at: kernel._describe(*space.arguments(at, values))[0],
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
        for leaf in leaves:
            if type(leaf) is ArrayView and (device := leaf.device) is not None:
                return device
        return rt.current_device()

    def __repr__(self) -> str:
        return f"<TunedLaunch of {self._tuned.name}>"
