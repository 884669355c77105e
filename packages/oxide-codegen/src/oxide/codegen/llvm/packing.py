"""Keeps the narrow elements of a vector load in their 32-bit words where paths meet.

To unpack them on the load's own path would wait for the load there, before the next could start.
"""

from collections.abc import Sequence

from oxide import ir
from oxide.codegen.llvm.loaded_words import WORD_BYTES, Word
from oxide.codegen.llvm.lowering import Lowering
from oxide.codegen.llvm.writer import Operand


class Packing:
    """How one scope's results cross to its end: the words first, and then all that is in none."""

    def __init__(self, lowering: Lowering, scope: ir.Op) -> None:
        words = lowering.loaded_words.get(scope, [])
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
