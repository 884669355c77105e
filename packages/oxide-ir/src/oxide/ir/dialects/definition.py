"""How an operation declares its facts, once, for the verifier and the passes to ask."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from oxide.ir.nodes import InvalidIRError, Op, Value
from oxide.ir.types import Type

Rule = Callable[[Op], None]

Trait = Literal[
    # It may read or write memory through its pointer operands.
    "memory",
    # On the CPU device it suspends the thread, so that others can run.
    "yields",
    # Its outcome depends on other threads, as a barrier's, a shuffle's or a vote's does.
    "communicates",
    # It cannot finish if another thread that takes part has exited: an mbarrier wait, an MMA.
    "needs_peers",
    # It waits for other blocks of the cluster, or lets the thread access their shared memory.
    "cluster",
    # It starts, commits or waits for bulk (TMA) copies, which must land before the block exits.
    "bulk_copy",
    # It starts an asynchronous MMA. The attribute `drain` is the PTX that waits for all of those.
    "async_mma",
    # It closes a commit group of asynchronous MMAs.
    "mma_commit",
    # It waits until at most `pending` (an attribute) of those groups are unfinished.
    "mma_wait",
]
"""A fact about an operation that generic code asks for with `has_trait`."""


@dataclass(frozen=True)
class Definition:
    """The facts about one kind of operation."""

    rule: Rule
    """Raises `InvalidIRError` if the operation's types are wrong. Its docstring is the meaning."""
    attributes: tuple[str, ...] = ()
    regions: int = 0
    pure: bool = False
    """The results depend on the operands alone, and nothing else happens."""
    removable: bool = False
    """It is not pure, but may be deleted if its results are unused."""
    terminator: bool = False
    jumps_to: tuple[str, ...] = ()
    faults: bool = False
    """It can raise an exception in the thread that runs it."""
    writes: Callable[[Op], Sequence[Value]] = lambda op: ()
    """The pointers that it may write through."""
    traits: tuple[Trait, ...] = ()
    """The traits of every such operation. One may list more in its attribute `traits`."""


DEFINITIONS: dict[str, Definition] = {}


def define(*names: str, **facts: Any) -> Callable[[Rule], Rule]:
    """Register the decorated typing rule as the definition of `names`."""

    def register(rule: Rule) -> Rule:
        for name in names:
            DEFINITIONS[name] = Definition(rule, **facts)
        return rule

    return register


def has_trait(op: Op, trait: Trait) -> bool:
    """Whether `op` has `trait`, by its definition or by its own attribute `traits`."""
    return trait in DEFINITIONS[op.name].traits or trait in op.attributes.get("traits", ())


def require(condition: object, problem: str) -> None:
    if not condition:
        raise InvalidIRError(problem)


def types_of(values: Sequence[Value]) -> list[Type]:
    return [value.type for value in values]


def require_types(values: Sequence[Value], expected: Sequence[Type], what: str) -> None:
    if types_of(values) != list(expected):
        raise InvalidIRError(f"{what} must be {list(expected)}, not {types_of(values)}")


def signature(op: Op, operands: Sequence[Type], results: Sequence[Type]) -> None:
    require_types(op.operands, operands, "operands")
    require_types(op.results, results, "results")


def leading_type(values: Sequence[Value], what: str) -> Type:
    require(values, f"{what} are missing")
    return values[0].type


def leading_pointer(op: Op) -> Type:
    pointer = leading_type(op.operands, "operands")
    require(pointer.is_pointer, f"the first operand must be a pointer, not {pointer}")
    return pointer


def one_of(op: Op, attribute: str, choices: Sequence[object]) -> None:
    value = op.attributes[attribute]
    require(value in choices, f"{attribute} must be one of {list(choices)}, not {value!r}")
