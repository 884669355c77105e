"""What any group of one warp's lanes can find out about its members."""

from abc import ABC, abstractmethod
from typing import Any

from oxide.codegen.checker import hooks
from oxide.codegen.frontend.primitives import asm, expect, model_state, rendezvous
from oxide.lang.dtypes import Integer, u32
from oxide.lang.groups import ranks
from oxide.lang.groups.ranks import MAX_WARPS, WARP_SIZE
from oxide.lang.groups.words import words_of
from oxide.lang.hardware import target
from oxide.runtime.errors import DeadlockError


class Voters(ABC):
    """Lanes that wait for each other and vote. Those that have returned have no say."""

    def sync(self) -> None:
        """Wait for the group, and see its members' writes to memory."""
        if target.is_gpu:
            asm("bar.warp.sync $0;", self._mask())
        else:
            rendezvous(self._mask(), 0, 0)
            self._note_sync()

    def ballot(self, predicate: Any) -> int:
        """An `int` whose bit `r` is set if `predicate` is true in the member of rank `r`."""
        return self._by_rank(self._vote(predicate))

    def any(self, predicate: Any) -> bool:
        """Whether `predicate` is true in some member."""
        return bool(self._vote(predicate) != 0)

    def all(self, predicate: Any) -> bool:
        """Whether `predicate` is true in every member."""
        return bool(self._vote(not predicate) == 0)

    def match_any(self, value: Any) -> int:
        """An `int` whose bit `r` is set if the member of rank `r` has the same bits in `value`."""
        words = words_of(value)
        alike = self._mask() if words else self._vote(True)
        for word in words:
            alike &= self._match(word)
        return self._by_rank(alike)

    def match_all(self, value: Any) -> bool:
        """Whether every member has the same bits in `value`."""
        is_alike = True
        for word in words_of(value):
            if target.is_gpu:
                template = "{ .reg .b32 lanes; match.all.sync.b32 lanes|$0, $1, $2; }"
                is_alike &= bool(asm(template, word, self._mask(), returns=bool))
            else:
                is_alike &= bool(self._match(word) == self._vote(True))
        return is_alike

    def elect(self) -> bool:
        """Wait for the group, and give `True` in one member: the same one for the same members."""
        if target.is_gpu and target.has("cluster"):
            return bool(asm("elect.sync _|$0, $1;", self._mask(), returns=bool))
        present = self._vote(True)
        return bool(present & -present == u32(1) << u32(ranks.lane()))

    @abstractmethod
    def _mask(self) -> u32:
        """The members, as a bit for each lane of the warp."""

    @abstractmethod
    def _by_rank(self, lanes: u32) -> int:
        """Some members' bits, moved from their lanes to their ranks."""

    @abstractmethod
    def _note_sync(self) -> None:
        """Tell the checker."""

    @abstractmethod
    def _note_exchange(self) -> Any:
        """Tell the checker, which gives the lanes that have returned."""

    def _vote(self, predicate: Any) -> u32:
        votes: u32
        if target.is_gpu:
            template = "vote.sync.ballot.b32 $0, $1, $2;"
            votes = asm(template, bool(predicate), self._mask(), returns=u32)
        else:
            votes = self._modelled(u32(bool(predicate)), ranks.lane())[1]
        return u32(votes & self._mask())

    def _match(self, word: u32) -> Any:
        if target.is_gpu:
            return asm("match.any.sync.b32 $0, $1, $2;", word, self._mask(), returns=u32)
        warps = model_state("matched words", (MAX_WARPS, WARP_SIZE), u32)
        offers = warps[ranks.thread_rank() // WARP_SIZE]
        offers[ranks.lane()] = word
        present, alike = self._vote(True), u32(0)
        for lane in range(WARP_SIZE):
            alike |= u32(offers[lane] == word) << u32(lane)
        # Nobody may offer another word until all have compared this one.
        return alike & present & self._vote(True)

    def _modelled(self, word: u32, lane: Integer) -> Any:
        """A shuffle and a vote in one. Unlike `sync`, they promise nothing about writes."""
        results = rendezvous(self._mask(), word, lane)
        absent = self._note_exchange()
        if hooks.is_checking():
            expect(
                absent >> lane & 1 == 0,
                DeadlockError,
                f"lane {lane} of the warp has returned, so a shuffle from it gives any value",
            )
        return results
