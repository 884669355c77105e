"""One kernel, compiled for one signature and target."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from oxide import ir
from oxide.codegen import checker, cpu, ptx
from oxide.codegen.cache import cached
from oxide.codegen.frontend.context import Options
from oxide.codegen.frontend.evaluator import Translation
from oxide.codegen.frontend.guards import Guards, places_of
from oxide.codegen.frontend.numbers.kinds import NUMPY_TYPES
from oxide.codegen.jit.node_names import spelled
from oxide.codegen.jit.shape_guards import Example, for_runtime
from oxide.codegen.llvm.checks import reported
from oxide.codegen.llvm.plan import distinct_tensor_maps, make_plan
from oxide.codegen.target import Target
from oxide.ir.analysis import ShapeGuard
from oxide.runtime import abi
from oxide.runtime.abi.signature import Compound, Fixed
from oxide.runtime.host import Geometry, Selection, compile_shape_guards
from oxide.runtime.host_stack import on_deep_stack

_SEPARATOR = b"\0"


class Specialization:
    """A compiled variant of a kernel, with each stage of its compilation as text."""

    def __init__(
        self, translation: Translation, target: Target, options: Options, example: Example
    ) -> None:
        kernel = translation.kernel
        self._example, self._arguments = example, translation.arguments
        self._shape_guards = [ShapeGuard(*p) for p in kernel.attributes.get("shape_guards", ())]
        self._launch_guards = for_runtime(self._shape_guards, translation.params)
        self._test_shapes = compile_shape_guards(self._launch_guards)
        self._rebuilds: list[Specialization] = []
        """The same source and names, compiled for launches that broke the shape guards."""
        slots = abi.parameter_slots(translation.params, len(distinct_tensor_maps(kernel)))
        plan = on_deep_stack(make_plan, kernel, target, slots)
        back_end = ptx if target.is_gpu else checker if target.is_checked else cpu
        if target.is_checked:
            plan = checker.with_plain_spins_polling(plan)

        def emit() -> bytes:
            output = on_deep_stack(back_end.emit, plan)
            return _SEPARATOR.join([output.llvm.encode(), output.code])

        self._llvm, _, code = cached(back_end.identity(plan) + plan.text, emit).partition(
            _SEPARATOR
        )
        self._code = code
        cubin = on_deep_stack(ptx.link_libraries, plan, code, translation.libraries)
        templates = ptx.templates(kernel)
        self._text, self._target, self._result_type = plan.text, target, translation.result_type
        self._pinned = translation.guards.pinned
        self._pinned_at = self._pinned_in([argument.node for argument in self._arguments])
        self._image = abi.KernelImage(
            name=kernel.name,
            symbol=plan.symbol,
            format="cubin" if cubin else "ptx" if target.is_gpu else "object",
            code=cubin or code,
            params=translation.params,
            tensor_maps=tuple(_tensor_map(translation, *identity) for identity in plan.tensor_maps),
            contract=abi.LaunchContract(
                block=options.block,
                cluster=translation.cluster,
                index_dims=plan.requirements.index_dims,
                max_blocks=options.max_blocks,
                shared_bytes=plan.shared.size,
                cooperative=plan.requirements.cooperative,
                early_start=plan.requirements.early_start,
                grid_barrier=plan.requirements.grid_barrier,
            ),
            sites=tuple(_site(translation, op) for op in plan.sites),
            key=plan.key,
            print_log=translation.print_log,
            instrumentation=on_deep_stack(checker.instrumentation, plan)
            if target.is_checked
            else None,
            explain=partial(ptx.refusal, code, templates) if templates else None,
        )
        self._follow_names(translation.guards, translation.hidden)

    def _follow_names(self, guards: Guards, named_arrays: Sequence[Any]) -> None:
        """Set the guards on the names that the kernel read, and the arrays among their values."""
        self._guards = guards
        # An argument guard compares strings by `==`, which a kernel that used `is` cannot allow.
        is_reusable = not self._pinned_at
        self._selection = Selection(
            self._image, named_arrays, self._launch_guards, guards.hold, is_reusable
        )

    def _suits(self, leaves: Sequence[Any], geometry: Geometry) -> bool:
        """Whether a launch passes the shape guards, and has a grid that the code can count."""
        fits = self._example.is_large or not geometry.is_large
        return fits and self._test_shapes(leaves, geometry)

    def _pinned_in(self, nodes: Sequence[Any]) -> tuple[int, ...]:
        """Where arguments hold the very strings that the kernel compared by `is`."""
        if not self._pinned:
            return ()
        places = places_of(self._pinned, tuple(map(_keys, nodes)))
        return tuple(at for at, found in enumerate(places) if found)

    def _is_current(self, signature: Sequence[Any]) -> bool:
        """Whether it suits the names as they are now, and a signature that equals its own."""
        if (
            self._pinned_at
            and self._pinned_in(signature[: len(self._arguments)]) != self._pinned_at
        ):
            return False
        return self._guards.hold()

    def _covers(self, example: Example) -> bool:
        """Whether it suits every launch that agrees with what is known."""
        holds = all(guard.holds(example.quantities) for guard in self._shape_guards)
        return holds and (self._example.is_large or not example.is_large)

    @property
    def target(self) -> str:
        """The name of what it was compiled for, such as `sm_90a` or `cpu:sm_90a`."""
        return self._target.name

    @property
    def ir(self) -> str:
        """Oxide's IR, after its passes."""
        return self._text

    @cached_property
    def llvm(self) -> str:
        """LLVM's IR, after optimisation."""
        return self._llvm.decode()

    @property
    def ptx(self) -> str:
        """The PTX. Raises `ValueError` if the target is the CPU device."""
        if not self._target.is_gpu:
            chip = self._target.architecture.name
            raise ValueError(f"{self.target} has no PTX; compile with target={chip!r}")
        return self._code.decode()

    @property
    def shared_bytes(self) -> int:
        """The shared memory that each block needs, apart from what its launch adds."""
        return self._image.contract.shared_bytes

    def __repr__(self) -> str:
        arguments = ", ".join(f"{one.name}: {spelled(one.node)}" for one in self._arguments)
        return f"<Specialization of {self._image.name}({arguments}) for {self.target}>"


def _keys(node: Any) -> Any:
    if isinstance(node, Compound):
        return tuple(map(_keys, node.parts))
    return node.key if isinstance(node, Fixed) else None


def _tensor_map(translation: Translation, pointer: Any, *layout: Any) -> abi.TensorMapParam:
    return abi.TensorMapParam(translation.pointers[pointer], *layout)


def _site(translation: Translation, op: ir.Op) -> abi.FaultSite:
    assert op.location is not None
    place = op.location.for_user()
    arguments = None
    if op.name == "index":
        axis = op.attributes["axis"]
        extent = "length {}" if axis is None else f"axis {axis} with length {{}}"
        exception: type[BaseException] = IndexError
        message = f"index {{}} is out of bounds for {extent}"
    elif "exception" in op.attributes:
        (exception, arguments), message = (
            translation.exceptions[op.attributes["exception"]],
            op.attributes["message"],
        )
    else:
        return abi.FaultSite(place.file, place.line, place.function)
    dtypes = tuple(np.dtype(NUMPY_TYPES[value.type]) for value in reported(op))
    return abi.FaultSite(
        place.file, place.line, place.function, exception, message, dtypes, arguments
    )
