"""A kernel made ready for the interpreter, for one signature."""

import dataclasses
import threading
from collections.abc import Sequence
from functools import partial
from typing import Any

from oxide.codegen.debugger.arrays import KernelArray, array_class, over_view
from oxide.codegen.debugger.names import StandIns
from oxide.codegen.debugger.primitives import PrimitiveLaunch
from oxide.codegen.debugger.survey import Survey
from oxide.codegen.frontend.source.instrumentation import unobserved
from oxide.codegen.jit.dispatcher import Kernel
from oxide.codegen.jit.examples import Example, lengths_of, named_lengths
from oxide.codegen.jit.specialization import Specialization, array_spec, compiling, translate
from oxide.codegen.target import Target
from oxide.lang.memory import arrays_read
from oxide.runtime import Device, LaunchError
from oxide.runtime.abi import ArrayParam, ListParam, Param
from oxide.runtime.host import Geometry, Selection
from oxide.runtime.launching.provider import Interpreter

_KEPT_PER_SIGNATURE = 8

_one_launch = threading.RLock()
"""A launch swaps the names that its kernel reads, so host threads take turns."""


def select_interpreter(
    kernel: Kernel, signature: Any, leaves: Sequence[Any], device: Device
) -> tuple[Selection, Interpreter]:
    """Raises `CompileError` as a launch on `device` would."""
    key, example = (signature, device.target), Example(lengths_of(leaves), is_large=True)
    with _one_launch:
        known = [
            one for one in kernel._interpreters.get(key, ()) if one.build._is_current(signature)
        ]
        chosen = next((one for one in known if one.build._covers(example)), None)
        if chosen is None:
            chosen = _Interpreter(kernel, signature, example, device)
            kernel._interpreters.put(key, [chosen, *known[: _KEPT_PER_SIGNATURE - 1]])
    return chosen.build._selection, chosen


class _Interpreter:
    """The build is never run. It has what a launch must satisfy, and the names that it reads."""

    def __init__(self, kernel: Kernel, signature: Any, example: Example, device: Device) -> None:
        self._function, self._survey = kernel._function, Survey()
        self._arguments = kernel._parameters.arguments(signature)
        target = Target.named(device.target)
        self._options = dataclasses.replace(
            kernel._options, coarsen=False, max_blocks=None, may_use_host=False, is_interpreted=True
        )
        subject = self._function, self._arguments, target, self._options, array_spec
        with compiling():
            translation = translate(
                *subject, example.quantities, named_lengths, self._survey.observe
            )
            self._survey.finish()
            self.build = Specialization(translation, target, self._options, example)
        if arrays_read in self._survey.cx.closures:
            raise LaunchError(f"the debugger cannot run `ox.arrays_read`, in kernel {kernel.name}")
        self._readings = list(translation.guards.readings.values())

    def __call__(self, leaves: Sequence[Any], geometry: Geometry) -> None:
        image, named = self.build._image, self.build._selection.named_arrays
        if image.print_log is not None:  # Python's own `print` runs.
            leaves = [leaf for at, leaf in enumerate(leaves) if at != image.print_log.position]
        params = image.params_without_log
        values, members = [*map(self._value, params, leaves)], iter(leaves[len(params) :])
        for at, param in enumerate(params):
            if isinstance(param, ListParam):
                count = leaves[at + 2]
                values[at] = [self._value(param.member(n), next(members)) for n in range(count)]
        written = [
            array
            for param, value in zip(params, values, strict=True)
            if isinstance(param, ArrayParam | ListParam) and param.written
            for array in (value if isinstance(param, ListParam) else [value])
        ]
        arrays = dict(zip(map(id, named), values[len(values) - len(named) :], strict=True))
        stand_ins = StandIns(arrays, self._survey.codes)
        args, kwargs = stand_ins.call(self._arguments, iter(values))
        launch = PrimitiveLaunch(image, self._survey, geometry, written)
        with _one_launch, stand_ins.in_place(self._readings):
            launch.run(partial(unobserved(self._function), *args, **kwargs))

    def _value(self, param: Param, leaf: Any) -> KernelArray | Any:
        if not isinstance(param, ArrayParam):
            return leaf
        cls = array_class(leaf.dtype, self._options.negative_indices)
        return over_view(leaf, cls, param.access != "read" and not leaf._storage.readonly)
