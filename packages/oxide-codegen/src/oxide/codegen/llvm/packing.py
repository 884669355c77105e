"""Keeps the narrow elements of a vector load in their 32-bit words where paths meet.

To unpack them on the load's own path would wait for the load there, before the next could start.
"""

from collections import defaultdict
from collections.abc import Sequence

from oxide import ir
from oxide.codegen.llvm.lowering import Lowering
from oxide.codegen.llvm.writer import Operand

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


class Packing:
    """How one scope's results cross to its end: the words first, and then all that is in none."""

    def __init__(self, lowering: Lowering, scope: ir.Op) -> None:
        words = lowering.analysis(loaded_words).get(scope, []) if lowering.has_vector_memory else []
        self._lowering, self._results, self._words = lowering, scope.results, words
        packed = {position for word in words for position in word.values()}
        self._loose = [at for at in range(len(scope.results)) if at not in packed]
        self.types = [f"<{count} x {type}>" for count, type in map(self._lanes, words)]
        self.types += lowering.types([scope.results[position] for position in self._loose])

    def pack(self, values: Sequence[Operand]) -> list[Operand]:
        lowering, vectors = self._lowering, []
        for word in self._words:
            count, type = self._lanes(word)
            lanes = [Operand(type, "poison")] * count
            for lane, position in word.items():
                lanes[lane] = lowering.as_loaded(values[position])
            vectors.append(lowering.vector(lanes))
        return [*vectors, *[values[position] for position in self._loose]]

    def unpack(self, phis: Sequence[Operand]) -> list[Operand]:
        lowering = self._lowering
        values = dict(zip(self._loose, phis[len(self._words) :], strict=True))
        for word, vector in zip(self._words, phis, strict=False):
            for lane, position in word.items():
                element = lowering.out.element(vector, lane)
                values[position] = lowering.from_memory(element, self._results[position].type)
        return [values[position] for position in range(len(values))]

    def _lanes(self, word: Word) -> tuple[int, str]:
        size = self._results[next(iter(word.values()))].type.size
        return WORD_BYTES // size, f"i{8 * size}"
