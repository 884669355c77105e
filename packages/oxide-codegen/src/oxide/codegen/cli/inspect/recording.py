"""Collects the kernels that a script compiles, each compiled again for one GPU target."""

from collections.abc import Collection
from types import CodeType
from typing import Any, NamedTuple, Self

from oxide.codegen.errors import CompileError
from oxide.codegen.jit.node_names import spelled
from oxide.codegen.jit.specialization import Specialization
from oxide.codegen.jit.variants import Kernel, observers
from oxide.codegen.target import Target
from oxide.runtime import default_device


class Variant(NamedTuple):
    """A kernel with one signature, and what came of compiling it for the target."""

    name: str
    code: CodeType
    arguments: dict[str, str]
    target: str
    outcome: Specialization | CompileError


class Recording:
    """Within a `with` block, records the kernels called one of `wanted`, or all if it is empty."""

    def __init__(self, target: str | None, wanted: Collection[str]) -> None:
        self._target, self._wanted = target, wanted
        self._variants: dict[object, Variant] = {}
        self.names: set[str] = set()
        """Of every kernel that was compiled, wanted or not."""

    @property
    def variants(self) -> list[Variant]:
        """In the order of their first use."""
        return list(self._variants.values())

    def __enter__(self) -> Self:
        observers.append(self._observe)
        return self

    def __exit__(self, *exception: object) -> None:
        observers.remove(self._observe)

    def _observe(self, kernel: Kernel, signature: Any, compiled: Specialization) -> None:
        self.names.add(kernel.name)
        if self._wanted and kernel.name not in self._wanted:
            return
        # Asked only now, so that the script can choose its device first.
        target = self._target or default_device().arch
        outcome: Specialization | CompileError = compiled
        if compiled.target != target:
            # This cannot wait for the script's end, by when the names that it reads may differ.
            try:
                outcome = kernel._compile(signature, Target.named(target), compiled._example)
            except CompileError as error:
                outcome = error
        arguments = {a.name: spelled(a.node) for a in kernel._parameters.arguments(signature)}
        variant = Variant(kernel.name, kernel._function.__code__, arguments, target, outcome)
        text = outcome.ir if isinstance(outcome, Specialization) else str(outcome)
        self._variants.setdefault((text, *arguments.items()), variant)
