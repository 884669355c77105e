"""What the IR of every configuration says, before any of them is run."""

import dataclasses
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

from oxide import ir
from oxide.codegen.errors import CompileError
from oxide.codegen.frontend.evaluator import Translation
from oxide.codegen.frontend.guards import Guards
from oxide.codegen.jit.compilation import array_spec, compiling, translate, without_frames
from oxide.codegen.jit.tuning.preconditions import Preconditions, find_preconditions
from oxide.codegen.jit.variants import Kernel
from oxide.codegen.llvm.plan import check_memory
from oxide.codegen.target import Target
from oxide.runtime import view
from oxide.runtime.abi import ArrayParam
from oxide.runtime.host import ArrayView

_NO_PRECONDITIONS = Preconditions(frozenset(), frozenset(), False, None)


class Survey:
    """The configurations of one kernel, for one signature and target.

    The leaves of a call are the same under each, and sets of numbers here are positions in them.

    Attributes:
        guards: The names that any configuration read.
        names: Of the leaves, such as `x` and `state.mass`.
        hidden: The arrays that are reached by name.
        written: The arrays that any configuration may write; `read` likewise.
        tested: The leaves that any precondition reads.
        unfit: The error of each configuration that no arguments would suit.
    """

    def __init__(self, kernel: Kernel, target: str, leaves: int) -> None:
        self._kernel, self._target, self._leaves = kernel, Target.named(target), leaves
        self._digest = hashlib.sha256()
        self.guards = Guards()
        self.names: Sequence[str] = ()
        self.hidden: list[ArrayView] = []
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
        self.hidden += map(view, translation.hidden)
        written, read = ir.analysis.written_parameters(code), ir.analysis.read_parameters(code)
        for parameter, leaf in zip(code.parameters, self._owners(translation), strict=False):
            for found, leaves in ((written, self.written), (read, self.read)):
                if parameter in found:
                    leaves.add(leaf)
            if parameter in preconditions.parameters:
                self.tested.add(leaf)

    def _translate(self, signature: Any) -> Translation:
        # With no example and no limit on the grid, the IR is the same for every size.
        kernel = self._kernel
        options = dataclasses.replace(kernel._options, max_blocks=None)
        arguments = kernel._parameters.arguments(signature)
        try:
            with compiling():
                return translate(kernel._function, arguments, self._target, options, array_spec)
        except CompileError as error:
            raise without_frames(error) from None

    def _owners(self, translation: Translation) -> Iterator[int]:
        """The leaf of each of the IR's parameters: an array has an address, lengths and strides."""
        for leaf, param in enumerate(translation.params[: self._leaves]):
            yield from [leaf] * (1 + 2 * param.spec.ndim if isinstance(param, ArrayParam) else 1)
