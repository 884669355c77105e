"""The lanes of a warp that happen to be running together."""

from dataclasses import dataclass
from typing import Any, TypeVar

from oxide.codegen.checker import hooks
from oxide.codegen.frontend.markers import unroll
from oxide.codegen.frontend.primitives import asm, model_state, wait_while
from oxide.lang.dtypes import Integer, low_word, u32
from oxide.lang.groups import ranks
from oxide.lang.groups.ranks import MAX_WARPS, WARP_SIZE
from oxide.lang.groups.shuffles import LaneGroup
from oxide.lang.groups.words import by_words
from oxide.lang.hardware import target
from oxide.lang.maths import popcount

T = TypeVar("T")


def converged_lanes() -> Any:
    """A bit for each lane that runs this call with this one.

    In the model, they are those that come here before the first of them runs again.
    """
    if target.is_gpu:
        return asm("activemask.b32 $0;", returns=u32)
    warp, lane = ranks.thread_rank() // WARP_SIZE, ranks.lane()
    here = model_state(None, (MAX_WARPS,), u32)
    answers = model_state("converged lanes", (MAX_WARPS, WARP_SIZE), u32)[warp]
    here[warp] |= u32(1) << u32(lane)
    answers[lane] = 0
    wait_while(model_state("zero", (), u32), 1)
    if not answers[lane]:
        for other in range(WARP_SIZE):
            if here[warp] >> u32(other) & 1:
                answers[other] = here[warp]
        here[warp] = 0
    return answers[lane]


@dataclass(frozen=True)
class ActiveLanes(LaneGroup):
    """What `ox.warp.active()` gives. Its members stay the same wherever they go."""

    _lanes: u32

    @property
    def rank(self) -> int:
        """The number of members in lower lanes."""
        return self._below(u32(ranks.lane()))

    @property
    def size(self) -> int:
        """The number of members."""
        return popcount(self._lanes)

    def _below(self, lane: u32) -> int:
        return popcount(self._lanes & (u32(1) << lane) - u32(1))

    def _members(self) -> int:
        return self.size

    def _mask(self) -> u32:
        return self._lanes

    def _span(self) -> int:
        return WARP_SIZE

    def _distances(self) -> tuple[int, ...]:
        return 1, 2, 4, 8, 16

    def _by_rank(self, lanes: u32) -> int:
        bits = u32(0)
        while lanes:
            lower = (lanes & -lanes) - u32(1)
            bits |= u32(1) << u32(popcount(self._lanes & lower))
            lanes &= lanes - u32(1)
        return int(bits)

    def _note_sync(self) -> None:
        hooks.synced_with_lanes(int(self._lanes))

    def _note_exchange(self) -> Any:
        return hooks.exchanged_with_lanes(int(self._lanes))

    def _prefers_redux(self) -> bool:
        return True

    def _lane_of(self, rank: int) -> u32:
        """The highest lane with no more than `rank` members below it."""
        lane = u32(0)
        for step in unroll(reversed(self._distances())):
            if self._below(lane + u32(step)) <= rank:
                lane += u32(step)
        return lane

    def _exchange(self, value: T, mode: str, operand: Integer, source: int) -> T:
        lane = self._lane_of(source) if 0 <= source < self.size else low_word(ranks.lane())

        def move(word: u32) -> Any:
            if not target.is_gpu:
                return self._modelled(word, int(lane))[0]
            template = f"shfl.sync.idx.b32 $0, $1, $2, {WARP_SIZE - 1}, $3;"
            return asm(template, word, lane, self._lanes, returns=u32)

        return by_words(move, value)
