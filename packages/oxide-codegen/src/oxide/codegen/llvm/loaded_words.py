"""Finds the results of scopes that a vector load gave together, in one 32-bit word."""

from collections import defaultdict

from oxide import ir

WORD_BYTES = 4

Word = dict[int, int]
"""The position among a scope's results of what each lane of one word holds."""


def loaded_words(kernel: ir.Kernel) -> dict[ir.Op, list[Word]]:
    """The words of each scope that some path leaves with narrow elements of a vector load."""
    # The load or scope that gives a value, which of its words that is in, and the lane there.
    places: dict[ir.Value, tuple[ir.Op, int, int]] = {}
    words: dict[ir.Op, list[Word]] = defaultdict(list)
    for op in kernel.body.walk():
        if op.name == "load" and _is_of_words(op):
            for position, value in enumerate(op.results):
                places[value] = op, *divmod(position, WORD_BYTES // value.type.size)
        elif op.name == "exit" and (scope := op.target):
            found: dict[tuple[ir.Op, int], Word] = defaultdict(dict)
            for position, value in enumerate(op.operands):
                if value in places and scope.results[position] not in places:
                    source, number, lane = places[value]
                    found[source, number][lane] = position
            for word in found.values():
                for lane, position in word.items():
                    places[scope.results[position]] = scope, len(words[scope]), lane
                words[scope].append(word)
    return dict(words)


def _is_of_words(load: ir.Op) -> bool:
    type = load.results[0].type
    if load.operands[0].type is ir.LOCAL or type.is_pointer or type.size >= WORD_BYTES:
        return False
    size = len(load.results) * type.size
    return bool(load.attributes["align"] >= WORD_BYTES and size % WORD_BYTES == 0)
