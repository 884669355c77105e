"""Static analysis of every configuration's IR, before any of them is run.

It finds which arrays are written, and each configuration's *preconditions*: its asserts on the
arguments alone. If one of those fails, the configuration does not fit the call, and is skipped.
Any other assert depends on data or on the thread, so its failure is a fault of the kernel.
"""

import dataclasses
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from oxide import ir
from oxide.codegen.errors import CompileError
from oxide.codegen.frontend.evaluator import Translation
from oxide.codegen.frontend.guards import Guards
from oxide.codegen.jit.dispatcher import Kernel
from oxide.codegen.jit.examples import lengths_of
from oxide.codegen.jit.specialization import array_spec, compiling, translate, without_frames
from oxide.codegen.llvm.plan import check_memory
from oxide.codegen.target import Target
from oxide.runtime import view
from oxide.runtime.abi import ArrayParam
from oxide.runtime.host import ArrayView

_GEOMETRY = ("block_dim", "grid_dim")


class Preconditions(NamedTuple):
    """The asserts on the arguments, and what they read."""

    places: frozenset[str]
    """The source location of each assert, as a fault's message gives it."""
    parameters: frozenset[ir.Value]
    reads_geometry: bool
    refusal: str | None
    """The message of an assert that fails for all arguments, if there is one."""

    def is_failure(self, error: AssertionError) -> bool:
        """Whether one of these asserts raised `error`."""
        return any(place in str(error) for place in self.places)


def find_preconditions(kernel: ir.Kernel) -> Preconditions:
    """Find the asserts whose conditions, and enclosing control flow, depend only on arguments."""
    known: set[ir.Value] = {one for one in kernel.parameters if not one.type.is_pointer}
    statements: list[list[ir.Op]] = []
    for op in kernel.body.ops:
        ops = list(ir.Region(ops=[op]).walk())
        own = {v for one in ops for v in one.results}
        own |= {v for one in ops for region in one.regions for v in region.arguments}
        operands = {v for one in ops for v in one.operands if not isinstance(v, ir.Constant)}
        if operands - own <= known and all(map(_is_predictable, ops)):
            known.update(op.results)
            statements.append(ops)

    asserts: list[ir.Op] = []
    needed: set[ir.Value] = set()
    reads_geometry = False
    for ops in reversed(statements):
        found = [op for op in ops if _is_assert(op)]
        if found or needed.intersection(ops[0].results):
            asserts += found
            needed.update(value for op in ops for value in op.operands)
            reads_geometry |= any(op.name == "gpu.position" for op in ops)
    certain = [op for op in asserts if op.name == "raise" and op in kernel.body.ops]
    # A fault reports only its line, so a line that also asserts on data is no precondition.
    others = [op for op in kernel.body.walk() if _is_assert(op) and op not in asserts]
    return Preconditions(
        _places(asserts) - _places(others),
        frozenset(needed.intersection(kernel.parameters)),
        reads_geometry,
        certain[0].attributes["message"].format(*"?" * 8) if certain else None,
    )


def _is_assert(op: ir.Op) -> bool:
    return op.attributes.get("exception") == "AssertionError"


def _places(ops: list[ir.Op]) -> frozenset[str]:
    places = (op.location.for_user() for op in ops if op.location)
    return frozenset(f"{place.file}:{place.line} in {place.function}," for place in places)


def _is_predictable(op: ir.Op) -> bool:
    if op.name == "gpu.position":
        return op.attributes["name"] in _GEOMETRY
    if any(result.type.is_pointer for result in op.results):
        return False
    return not op.results or not op.name.startswith(("gpu.", "target."))


_NO_PRECONDITIONS = Preconditions(frozenset(), frozenset(), False, None)


class ConfigAnalysis:
    """The configurations of one kernel, for one signature and target.

    A call has the same leaves under every configuration. The sets here hold positions of leaves.

    Attributes:
        guards: Staleness guards on the names that any configuration read.
        names: Of the leaves, such as `x` and `state.mass`.
        named_arrays: The arrays that are reached by name.
        written: The arrays that any configuration may write; `read` likewise.
        tested: The leaves that any precondition reads.
        unfit: The error of each configuration that no arguments would suit.
    """

    def __init__(self, kernel: Kernel, target: str, leaves: Sequence[Any]) -> None:
        self._kernel, self._target, self._leaves = kernel, Target.named(target), len(leaves)
        self._lengths = lengths_of(leaves)
        self._digest = hashlib.sha256()
        self.guards = Guards()
        self.names: Sequence[str] = ()
        self.named_arrays: list[ArrayView] = []
        self.written: set[int] = set()
        self.read: set[int] = set()
        self.tested: set[int] = set()
        self.preconditions: list[Preconditions] = []
        self.unfit: dict[int, Exception] = {}
        self.reads_geometry = self.prints = False

    @property
    def code(self) -> str:
        """A digest of the code, which moving a line or a file does not change."""
        return self._digest.hexdigest()

    def add(self, signature: Any) -> None:
        """Translate the next configuration. Raises `CompileError` for a mistake in the source."""
        translation, at = self._translate(signature), len(self.preconditions)
        code = translation.kernel
        self._digest.update(ir.to_text(code, locations=False).encode(errors="surrogatepass"))
        for _, content in translation.libraries.values():
            self._digest.update(content)
        self.guards.include(translation.guards)
        self.names = [param.name for param in translation.params[: self._leaves]]
        self.preconditions.append(_NO_PRECONDITIONS)
        preconditions = find_preconditions(code)
        if preconditions.refusal is not None:
            self.unfit[at] = AssertionError(f"{preconditions.refusal} (kernel {code.name})")
            return
        try:
            check_memory(list(code.body.walk()), ir.analysis.shared_layout(code), self._target)
        except CompileError as error:
            self.unfit[at] = CompileError(*error.args)
            return
        self.preconditions[at] = preconditions
        self.reads_geometry |= preconditions.reads_geometry
        self.prints |= translation.print_log is not None
        self.named_arrays += map(view, translation.hidden)
        written, read = ir.analysis.written_parameters(code), ir.analysis.read_parameters(code)
        for parameter, leaf in zip(
            code.parameters, self._leaves_of_parameters(translation), strict=False
        ):
            for found, leaves in ((written, self.written), (read, self.read)):
                if parameter in found:
                    leaves.add(leaf)
            if parameter in preconditions.parameters:
                self.tested.add(leaf)

    def _translate(self, signature: Any) -> Translation:
        # With no example and no limit on the grid, the IR is the same for every size.
        kernel = self._kernel
        options = dataclasses.replace(kernel._options, max_blocks=None, may_use_host=False)
        arguments = kernel._parameters.arguments(signature)
        try:
            with compiling():
                return translate(
                    kernel._function, arguments, self._target, options, array_spec, self._lengths
                )
        except CompileError as error:
            raise without_frames(error) from None

    def _leaves_of_parameters(self, translation: Translation) -> Iterator[int]:
        """The leaf of each of the IR's parameters: an array has an address, lengths and strides."""
        for leaf, param in enumerate(translation.params[: self._leaves]):
            yield from [leaf] * (1 + 2 * param.spec.ndim if isinstance(param, ArrayParam) else 1)
