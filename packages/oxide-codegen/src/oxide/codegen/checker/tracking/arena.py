"""Hands out the memory that the host gave the launch, and frees all at once with it."""

from oxide.codegen.checker.native.structs import WORD, Words
from oxide.codegen.checker.tracking.reports import report
from oxide.codegen.checker.tracking.state import Checker
from oxide.runtime.abi.checking import Problem


def reserve(checker: Checker, size: int) -> int:
    """Zeroed memory. Past the limit the launch stops, and a reserve lasts until it has."""
    at = checker.top
    checker.top = at + size
    if at + size > checker.limit:
        report(checker, Problem.EXHAUSTED, 0, 0, 0)
    return at


def take(checker: Checker, size: int) -> int:
    """A small piece with any contents."""
    at = checker.free[size // WORD]
    if not at:
        return reserve(checker, size)
    checker.free[size // WORD] = Words(at)[0]
    return at


def give_back(checker: Checker, at: int, size: int) -> None:
    Words(at)[0] = checker.free[size // WORD]
    checker.free[size // WORD] = at
