"""One kernel, compiled for one signature, target and `Example`."""

import contextlib
import gc
import reprlib
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from oxide import ir
from oxide.codegen.cache import cached, stamp
from oxide.codegen.errors import CompileError
from oxide.codegen.frontend import evaluator
from oxide.codegen.frontend.context import Options
from oxide.codegen.frontend.evaluator import Translation
from oxide.codegen.frontend.guards import Guards, places_of, reader
from oxide.codegen.frontend.kinds import kind_of_class, numpy_type, type_of_dtype
from oxide.codegen.frontend.signature import Argument
from oxide.codegen.jit.examples import (
    Example,
    for_runtime,
    is_length,
    named_lengths,
    runtime_quantities,
)
from oxide.codegen.target import Target
from oxide.ir.shape_guards import ShapeGuard
from oxide.runtime import abi, process_locks
from oxide.runtime.abi import ArraySpec
from oxide.runtime.abi.signature import Compound, Fixed, Node
from oxide.runtime.host import (
    Geometry,
    Selection,
    SizeClass,
    compile_shape_guards,
    try_view,
)
from oxide.runtime.host_stack import on_deep_stack


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Hold the compiler's lock, and pause garbage collection, which would find little to free."""
    with process_locks.compiler:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_enabled:
                gc.enable()


def translate(*arguments: Any) -> evaluator.Translation:
    """Run the frontend, on another thread if this one's stack is too small."""
    caller = threading.get_ident()

    def attempt() -> tuple[evaluator.Translation, bool]:
        return evaluator.translate(*arguments), threading.get_ident() == caller

    translation, was_here = on_deep_stack(attempt)
    # That thread saw its own values in any `threading.local`. If that matters, compile here.
    return translation if was_here or translation.guards.hold() else attempt()[0]


def without_frames(error: CompileError) -> CompileError:
    """A copy of the error without the compiler's traceback, which would bury the message."""
    return CompileError(error.problem, error.hint, error.location)


@reader
def array_spec(value: Any) -> ArraySpec | None:
    """Describes an array that a kernel reaches by name; `None` for any other object."""
    described = try_view(value)
    return None if described is None else described.spec


class Obstacle(NamedTuple):
    """Why a kernel is not coarsened, and the line that prevents it if there is one."""

    reason: str
    file: str | None = None
    line: int | None = None


def _obstacle(kernel: ir.Kernel, target: Target, options: Options, example: Example) -> Obstacle:
    if options.coarsen is False:
        return Obstacle("it has coarsen=False")
    if target.is_checked:
        return Obstacle("the checker runs every thread by itself")
    found = kernel.attributes.get("not_coarsened")
    if found and (example.size is not None or kernel.attributes.get("never_coarsened")):
        return Obstacle(*found)
    if example.size is not None:
        return Obstacle("there is nothing to gain")
    return Obstacle(example.obstacle or "the launch is too small to gain")


_REPORTED = ("coarsening", "short_axes", "aggregated_atomics")
_SEPARATOR = b"\0"
_STORED_APART = ("_image", "_code", "_stages", "_result_type")


class Specialization:
    """A kernel compiled for one signature and target, with the text of each compilation stage."""

    def __init__(
        self, translation: Translation, target: Target, options: Options, example: Example
    ) -> None:
        from oxide.codegen.llvm.plan import distinct_tensor_maps, make_plan

        kernel, back_end = translation.kernel, on_deep_stack(back_end_of, target)
        self._shape_guards = [ShapeGuard(*p) for p in kernel.attributes.get("shape_guards", ())]
        tile = kernel.attributes.get("tile")
        self._tiling = abi.Tiling(tile, kernel.attributes["block"]) if tile else None
        self._has_short_axes = "short_axes" in kernel.attributes
        self._is_never_coarsened = bool(kernel.attributes.get("never_coarsened"))
        self._obstacle = None if tile else _obstacle(kernel, target, options, example)
        self._notes = tuple(note for name in _REPORTED for note in kernel.attributes.get(name, ()))
        self._outline, self._warnings = translation.outline, translation.warnings
        hidden = _host_values(translation)
        if hidden:
            self._notes += (f"the host computes {len(hidden)} of its values from the arguments",)
        hidden += abi.LOGICAL_GEOMETRY if tile else ()
        slots = abi.parameter_slots(translation.params, len(distinct_tensor_maps(kernel)), hidden)
        plan = on_deep_stack(make_plan, kernel, target, slots)
        if target.is_checked:
            plan = back_end.with_plain_spins_polling(plan)

        def emit() -> bytes:
            output = on_deep_stack(back_end.emit, plan)
            return _SEPARATOR.join([output.llvm.encode(), output.code])

        llvm, _, code = cached(back_end.identity(plan) + plan.text, emit).partition(_SEPARATOR)
        stages = _SEPARATOR.join([llvm, plan.text.encode(errors="surrogatepass")])
        self._stages: Callable[[], bytes] = lambda: stages
        self._code, self._result_type, cubin = code, translation.result_type, None
        self._templates: tuple[Any, ...] = ()
        if target.is_gpu:
            cubin = on_deep_stack(back_end.link_libraries, plan, code, translation.libraries)
            self._templates = tuple(map(tuple, back_end.templates(kernel)))
            for path in back_end.files_read(plan):
                translation.guards.note(stamp, path)
        wrapping = {op.result.type for op in kernel.body.walk() if _may_wrap(op)}
        self._wrapping = tuple(np.dtype(numpy_type(each)) for each in wrapping)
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
                tiling=self._tiling,
            ),
            sites=tuple(_site(translation, op) for op in plan.sites),
            key=plan.key,
            hidden=hidden,
            print_log=translation.print_log,
            instrumentation=on_deep_stack(back_end.instrumentation, plan)
            if target.is_checked
            else None,
            explain=self._explainer(),
        )
        self._facts = [name for name in vars(self) if name not in _STORED_APART]
        """The attributes that a warm start stores as they are: all that have been set so far."""
        self._attach(translation.arguments, target, example, translation.guards, translation.hidden)

    def _explainer(self) -> Callable[[str], CompileError | None] | None:
        return partial(_refusal, self._code, self._templates) if self._templates else None

    def _attach(
        self,
        arguments: Sequence[Argument],
        target: Target,
        example: Example,
        guards: Guards,
        named_arrays: Sequence[Any],
    ) -> None:
        """Tie the code to a call, the names that the kernel read, and the arrays among those."""
        self._arguments, self._target, self._example = arguments, target, example
        self._launch_guards = for_runtime(self._shape_guards, self._image.params)
        self._suits = compile_shape_guards(self._launch_guards, example.is_large)
        """Whether a launch's leaves and geometry pass the shape guards."""
        if named_arrays:
            self._suits = partial(_suits_with_named, self._suits, named_arrays)
        self._rebuilds: list[Specialization] = []
        """Builds of the same source and names, for other size classes and shape guards."""
        self._is_shared = False
        """Whether it is the build of an earlier copy of an unpickled function."""
        self._guards, self._names_hold, self._pinned = guards, guards.compiled(), guards.pinned
        self._pinned_at = self._pinned_in([argument.node for argument in arguments])
        # An argument guard compares strings by `==`, which a kernel that used `is` cannot allow.
        is_reusable = not self._pinned_at
        self._selection = Selection(
            self._image, named_arrays, self._launch_guards, self._names_hold, is_reusable
        )

    def _pinned_in(self, nodes: Sequence[Any]) -> tuple[int, ...]:
        """Where the constants hold the string objects that the kernel compared by `is`."""
        if not self._pinned:
            return ()
        places = places_of(self._pinned, tuple(map(_keys, nodes)))
        return tuple(at for at, found in enumerate(places) if found)

    def _is_current(self, signature: Sequence[Any]) -> bool:
        """Whether its staleness guards hold, and this signature has the same pinned strings."""
        if (
            self._pinned_at
            and self._pinned_in(signature[: len(self._arguments)]) != self._pinned_at
        ):
            return False
        return self._names_hold()

    def _serves(self, size: SizeClass | None) -> bool:
        """Whether compiling for this size class would coarsen the kernel no differently."""
        if size == self._example.size:
            return True
        return self._tiling is None and (size is None or self._is_never_coarsened)

    def _covers(self, example: Example) -> bool:
        """Whether it suits every launch that agrees with `example`."""
        if not self._serves(example.size):
            return False
        return self._guards_hold(example) and (self._example.is_large or not example.is_large)

    def _guards_hold(self, example: Example) -> bool:
        """Whether `example`, and the arrays that are reached by name, pass the shape guards."""
        known = example.quantities | named_lengths(self._image.params, self._selection.named_arrays)
        return all(guard.holds(known) for guard in self._shape_guards)

    def _has_lengths_of(self, example: Example) -> bool:
        """Whether the small arrays that it was compiled for have the example's shapes."""
        on_lengths = (one for one in self._shape_guards if is_length(one.terms[0][0]))
        return all(guard.holds(example.quantities) for guard in on_lengths)

    @property
    def target(self) -> str:
        """The name of what it was compiled for, such as `sm_90a` or `cpu:sm_90a`."""
        return self._target.name

    @cached_property
    def ir(self) -> str:
        """Oxide's IR, after its passes."""
        return self._stages().partition(_SEPARATOR)[2].decode(errors="surrogatepass")

    @cached_property
    def llvm(self) -> str:
        """LLVM's IR, after optimisation."""
        return self._stages().partition(_SEPARATOR)[0].decode()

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

    @property
    def tile(self) -> tuple[int, int, int] | None:
        """How many of the kernel's threads one GPU thread runs, along x, y and z.

        `None` if the code is not coarsened, and then `not_coarsened` says why.
        """
        return self._tiling and self._tiling.tile

    @property
    def physical_block(self) -> tuple[int, int, int] | None:
        """The block that coarsened code runs in, whatever block its launch names; else `None`."""
        return self._tiling and self._tiling.block

    @property
    def not_coarsened(self) -> str | None:
        """Why the code is not coarsened, with any line that prevents it; `None` if it is."""
        if self._obstacle is None:
            return None
        reason, file, line = self._obstacle
        return f"{reason} ({file}:{line})" if file else reason

    @property
    def optimizations(self) -> tuple[str, ...]:
        """A sentence on each thing that was done for this launch, such as merging loads."""
        return self._notes

    @property
    def wrapping_dtypes(self) -> set[np.dtype[Any]]:
        """The integer dtypes of up to 32 bits in which some `+`, `-`, `*` or `<<` may wrap round.

        An operation does not count if the compiler has proved that its result fits.
        """
        return set(self._wrapping)

    def __repr__(self) -> str:
        arguments = ", ".join(f"{one.name}: {format_node(one.node)}" for one in self._arguments)
        return f"<Specialization of {self._image.name}({arguments}) for {self.target}>"


def back_end_of(target: Target) -> ModuleType:
    """Imported only now, since a warm start needs neither it nor LLVM."""
    if target.is_gpu:
        from oxide.codegen import ptx

        return ptx
    from oxide.codegen.checker import emit as checker
    from oxide.codegen.cpu import emit as cpu

    return checker if target.is_checked else cpu


def _suits_with_named(
    suits: Callable[[Sequence[Any], Geometry], bool],
    named: Sequence[Any],
    leaves: Sequence[Any],
    geometry: Geometry,
) -> bool:
    return suits([*leaves, *map(try_view, named)], geometry)


def _refusal(code: bytes, templates: Sequence[Any], log: str) -> CompileError | None:
    from oxide.codegen import ptx

    return ptx.refusal(code, [ptx.Template(*template) for template in templates], log)


def _keys(node: Any) -> Any:
    if isinstance(node, Compound):
        return tuple(map(_keys, node.parts))
    return node.key if isinstance(node, Fixed) else None


def _host_values(translation: Translation) -> tuple[abi.HiddenParam, ...]:
    """The hidden parameters that `move_arithmetic_to_host` has put after the declared ones."""
    kernel = translation.kernel
    if not (trees := kernel.attributes.get("host_values")):
        return ()
    quantities = runtime_quantities(translation.params)

    def convert(tree: abi.Expression) -> abi.Expression:
        if tree[0] == "parameter":
            return quantities[tree[1]]
        return tuple(convert(part) if type(part) is tuple else part for part in tree)

    added = [each for at, each in enumerate(kernel.parameters) if at not in quantities]
    return tuple(
        abi.HiddenParam(np.dtype(numpy_type(parameter.type)), convert(tree))
        for parameter, tree in zip(added, trees, strict=False)
    )


def _tensor_map(translation: Translation, pointer: Any, *layout: Any) -> abi.TensorMapParam:
    return abi.TensorMapParam(translation.pointers[pointer], *layout)


def _may_wrap(op: ir.Op) -> bool:
    is_exact = op.attributes.get("exact") or op.attributes.get("low_word")
    if op.name not in ("add", "sub", "mul", "shl") or is_exact:
        return False
    return op.result.type.is_integer and op.result.type.bits <= 32


def _site(translation: Translation, op: ir.Op) -> abi.FaultSite:
    from oxide.codegen.llvm.checks import reported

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
    dtypes = tuple(np.dtype(numpy_type(value.type)) for value in reported(op))
    return abi.FaultSite(
        place.file, place.line, place.function, exception, message, dtypes, arguments
    )


def format_node(node: Node) -> str:
    """As in `f32[:, ::1] aligned` for an array, `int` for a number, and `64` for a constant."""
    if isinstance(node, ArraySpec):
        axes = ", ".join("::1" if axis == node.unit_axis else ":" for axis in range(node.ndim))
        return f"{type_of_dtype(node.dtype) or node.dtype}[{axes}]{' aligned' * node.aligned}"
    if isinstance(node, abi.ListSpec):
        return f"{node.cls.__name__}[{format_node(node.member)}]"
    if isinstance(node, Fixed):
        return str(getattr(node.value, "__name__", None) or reprlib.repr(node.value))
    if isinstance(node, Compound):
        if node.form == "function":
            name = node.facts[0].object.co_name
        else:
            name = node.facts.__name__ if node.facts else node.form
        return f"{name}({', '.join(map(format_node, node.parts))})"
    assert isinstance(node, type)
    return str(kind_of_class(node) or node.__name__)
