"""Which of its arrays a kernel may write."""

from collections import defaultdict

from oxide.ir.dialects import DEFINITIONS
from oxide.ir.dialects.control import flows
from oxide.ir.nodes import Kernel, Parameter, Value


def written_parameters(kernel: Kernel) -> set[Parameter]:
    """The pointer parameters from which some written pointer may derive."""
    sources: dict[Value, list[Value]] = defaultdict(list)
    pending: list[Value] = []
    for op in kernel.body.walk():
        pending += DEFINITIONS[op.name].writes(op)
        if op.regions or op.target:
            for source, receiver in flows(op):
                sources[receiver].append(source)
        elif op.results and op.results[0].type.is_pointer:
            sources[op.results[0]] += [value for value in op.operands if value.type.is_pointer]
    written = set(pending)
    while pending:
        fresh = set(sources[pending.pop()]) - written
        written |= fresh
        pending += fresh
    return {parameter for parameter in kernel.parameters if parameter in written}
