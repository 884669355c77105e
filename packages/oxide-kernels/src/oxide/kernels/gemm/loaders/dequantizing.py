"""The loader of the SIMT kernel for quantised operands, of any codes, blocks and strides."""

from typing import NamedTuple, Protocol

import oxide.lang as ox
from oxide.kernels.collective.tiles import Number, Vector
from oxide.kernels.dispatch.dtypes import DType
from oxide.kernels.dispatch.indexing import ceil_div
from oxide.kernels.gemm.config import Operands
from oxide.kernels.gemm.loaders import CooperativeLoader
from oxide.kernels.gemm.loaders.scaled import Scales, slice_length, slice_start
from oxide.kernels.gemm.loaders.strided import SIMT_K, SIMT_VECTOR, simt_stages
from oxide.kernels.gemm.schedulers import WorkTile


class CodeFormat(Protocol):
    """How codes are stored."""

    @property
    def codes_per_byte(self) -> int: ...

    def decode(self, stored: Vector) -> Vector:
        """Stored codes as f32s."""


class Encoding(NamedTuple):
    """How an operand's bytes stand for numbers."""

    format: ox.Const[CodeFormat]
    scales: Scales


class DequantizingLoader(CooperativeLoader[ox.Mut]):
    """Multiplies each code by its scale in f32. An operand with no encoding is a plain array."""

    def __init__(
        self,
        encodings: tuple[Encoding | None, Encoding | None],
        k: int,
        dtype: DType,
        operands: Operands,
        stages: int,
    ) -> None:
        a, b, self.c, config = operands
        self.lines, self.encodings, self.k = (a, b.T), encodings, k
        self.a_stages, self.b_stages = (simt_stages(stages, n, dtype) for n in (config.m, config.n))
        self.line, self.at = divmod(ox.block.rank * SIMT_VECTOR, SIMT_K)
        self.pitch = ox.block.size * SIMT_VECTOR // SIMT_K
        self.widths = config.m, config.n

    @property
    def k_tiles(self) -> int:
        return slice_length(self.c, ceil_div(self.k, SIMT_K))

    def seek(self, work: WorkTile) -> None:
        self.firsts, self.k_first = (work.m, work.n), slice_start(work)

    def start(self, k: int) -> None:
        k += self.k_first
        self.vectors = tuple(
            tuple(
                self._load(lines, encoding, first + skipped + self.line, k * SIMT_K + self.at)
                for skipped in range(0, width, self.pitch)
            )
            for lines, encoding, first, width in zip(
                self.lines, self.encodings, self.firsts, self.widths, strict=True
            )
        )

    def finish(self, k: int) -> None:
        for stages, vectors in ox.unroll(
            zip((self.a_stages, self.b_stages), self.vectors, strict=True)
        ):
            for n, vector in ox.unroll(enumerate(vectors)):
                for i, value in ox.unroll(enumerate(vector)):
                    stages[k % len(stages), self.at + i, n * self.pitch + self.line] = value

    def _load(
        self, lines: ox.Array, encoding: Encoding | None, line: int, k: int
    ) -> tuple[Number, ...]:
        kind = self.a_stages.dtype.type
        if not (0 <= line < len(lines) and 0 <= k < self.k):
            return (kind(0),) * SIMT_VECTOR
        if encoding is None:
            return tuple(map(kind, ox.load_vector(lines[line], k, SIMT_VECTOR, fill=0)))
        (format, scales), packed = encoding, encoding.format.codes_per_byte
        codes = format.decode(
            ox.load_vector(lines[line], k // packed, SIMT_VECTOR // packed, fill=0)
        )
        row = scales.values[line]
        return tuple(
            kind(code * row[scales.block_at(k + i)] if k + i < self.k else ox.f32(0))
            for i, code in enumerate(codes)
        )
