"""How the tensor cores spread a matrix over the registers of a warp, or of a warpgroup."""

from collections.abc import Iterable
from dataclasses import dataclass

from oxide.codegen.checker import hooks
from oxide.codegen.frontend.markers import unroll
from oxide.codegen.frontend.primitives import call_number, expect, is_whole
from oxide.lang.dtypes import low_word
from oxide.lang.groups.lanes import warp
from oxide.lang.groups.ranks import WARP_SIZE, WHOLE_WARP, block_size
from oxide.lang.groups.warpgroup import warpgroup
from oxide.lang.hardware import target
from oxide.runtime.errors import DeadlockError, RaceError

SQUARE_LINES = 8
LANES_PER_LINE = 4


@dataclass(frozen=True)
class Spread:
    """Each warp has a band of `lines`, cut into *squares* of 8 lines. Four adjacent lanes share a
    line of a square, each with a `run` of adjacent elements. Squares are counted down the band."""

    warps: int
    lines: int
    length: int
    run: int

    @property
    def down(self) -> int:
        """Squares from a band's top to its bottom."""
        return self.lines // SQUARE_LINES

    @property
    def across(self) -> int:
        return self.length // self.square_length

    @property
    def square_length(self) -> int:
        return LANES_PER_LINE * self.run

    @property
    def count(self) -> int:
        """The elements that each thread has."""
        return self.down * self.across * self.run

    @property
    def first_line(self) -> int:
        """Where this warp's band starts."""
        return warpgroup.rank // warp.size * self.lines if self.warps > 1 else 0

    def square(self, down: int, across: int) -> int:
        return across * self.down + down

    def place(self, number: int) -> tuple[int, int]:
        """The line of one of this thread's elements, and its position along that."""
        across, down = divmod(number // self.run, self.down)
        line, part = divmod(warp.rank, LANES_PER_LINE)
        along = across * self.square_length + part * self.run + number % self.run
        return self.first_line + down * SQUARE_LINES + line, along


def each(count: int) -> Iterable[int]:
    """Registers have no addresses. The CPU has no such limit, and compiles a loop faster."""
    return unroll(range(count)) if target.is_gpu else range(count)


def warp_is_whole() -> bool:
    """Raises `DeadlockError` if not. A thread that goes on must then skip the warp's instruction,
    which is undefined with a lane missing."""
    if is_whole(lanes=WARP_SIZE) and block_size() % WARP_SIZE == 0:
        return True
    lanes = warp.ballot(True)
    expect(
        lanes == WHOLE_WARP,
        DeadlockError,
        f"the tensor cores need all 32 lanes of a warp, and had only {lanes:#010x}",
    )
    expect_one_instruction()
    return lanes == WHOLE_WARP


def expect_one_instruction() -> None:
    """For the checker: the tensor cores need a warp's lanes at one place, in one pass of a loop."""
    if hooks.is_checking():
        here = low_word(call_number() ^ hooks.current_pass())
        expect(
            warp.shuffle(here, 0) == here,
            RaceError,
            "divergent use of the tensor cores: a warp's lanes are at different calls, or in"
            " different passes of a loop",
        )
