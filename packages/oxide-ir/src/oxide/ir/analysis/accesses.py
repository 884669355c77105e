"""Which of its arrays a kernel may write, and which it may read."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from oxide.ir.analysis.reachability import reachable
from oxide.ir.dialects import DEFINITIONS
from oxide.ir.dialects.control import flows
from oxide.ir.nodes import Kernel, Op, Parameter, Value


def written_parameters(kernel: Kernel) -> set[Parameter]:
    """The pointer parameters from which some written pointer may derive."""
    return _origins(kernel, lambda op: DEFINITIONS[op.name].writes(op))


def read_parameters(kernel: Kernel) -> set[Parameter]:
    """The pointer parameters whose memory may decide what the kernel does."""
    return _origins(kernel, _reads)


def _reads(op: Op) -> Sequence[Value]:
    definition = DEFINITIONS[op.name]
    if definition.pure or op.regions or definition.terminator:
        return ()
    is_blind = not op.results and op.name in ("store", "target.asm")
    written = definition.writes(op) if is_blind else ()
    return [value for value in op.operands if value.type.is_pointer and value not in written]


def _origins(kernel: Kernel, accessed: Callable[[Op], Sequence[Value]]) -> set[Parameter]:
    sources: dict[Value, list[Value]] = defaultdict(list)
    pointers: list[Value] = []
    for op in kernel.body.walk():
        pointers += accessed(op)
        if op.regions or op.target:
            for source, receiver in flows(op):
                sources[receiver].append(source)
        elif op.results and op.results[0].type.is_pointer:
            sources[op.results[0]] += [value for value in op.operands if value.type.is_pointer]
    return set(kernel.parameters) & reachable(pointers, sources)
