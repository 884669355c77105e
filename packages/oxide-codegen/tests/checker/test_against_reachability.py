"""Random programs get the verdict that plain sets of earlier accesses give."""

import numpy as np
import pytest

import oxide.lang as ox
import oxide.runtime as rt

BLOCKS, SIZE, CELLS, STEPS = 3, 72, 3, 24
THREADS = BLOCKS * SIZE
NOTHING, READ, WRITE, ADD = range(4)
GROUPS = (1, 4, 32, 1024)


@ox.kernel(block=SIZE)
def interpret(
    actions: ox.Array, groups: ox.Array, messages: ox.Array, cells: ox.Mut, flags: ox.Mut
):
    ox.grid.require_resident()
    me, total = ox.index(), 0
    for step in range(len(actions)):
        action, cell = actions[step, me]
        if action == READ:
            total += cells[cell]
        elif action == WRITE:
            cells[cell] = 1
        elif action == ADD:
            ox.atomic.add(cells, cell, 1)
        for size in ox.unroll(GROUPS):
            if groups[step, ox.block_idx.x] == size:
                (ox.block if size > 32 else ox.warp.tile(size)).sync()
        for number, (sender, receiver) in enumerate(messages[step]):
            if me == sender:
                ox.atomic.store(flags, (step, number), 1, "release")
            while me == receiver and not ox.atomic.load(flags, (step, number), "acquire"):
                pass
    cells[CELLS + me] = total


class Program:
    """Grows step by step. `before[t]` has a bit for each access that is ordered before thread t."""

    def __init__(self, random):
        self.random, self.before, self.made = random, [0] * THREADS, {}
        self.count, self.racing = 0, []
        self.actions = np.zeros((STEPS, THREADS, 2), int)
        self.groups = random.choice(GROUPS, (STEPS, BLOCKS))
        self.messages = random.integers(THREADS, size=(STEPS, 4, 2))
        for step in range(STEPS):
            self.act(step)
            self.synchronize(step)

    def act(self, step):
        """Only accesses that do not race are made. Those that would are noted."""
        favourite = self.random.choice([READ, WRITE, ADD], p=[0.5, 0.3, 0.2])
        for thread in self.random.permutation(THREADS)[: self.random.choice([2, 20, THREADS])]:
            cell = self.random.integers(CELLS)
            others = [a for a in (READ, WRITE, ADD) if a != favourite or a == WRITE]
            rivals = sum(self.made.get((a, cell), 0) for a in others)
            if unordered := (rivals & ~self.before[thread]).bit_count():
                self.racing.append((unordered, step, thread, favourite, cell))
                continue
            bit, self.count = 1 << self.count, self.count + 1
            self.made[favourite, cell] = self.made.get((favourite, cell), 0) | bit
            self.before[thread] |= bit
            self.actions[step, thread] = favourite, cell

    def synchronize(self, step):
        for block, size in enumerate(self.groups[step]):
            for first in range(0, SIZE, size):
                members = range(block * SIZE + first, block * SIZE + min(first + size, SIZE))
                joined = 0
                for member in members:
                    joined |= self.before[member]
                self.before[members.start : members.stop] = [joined] * len(members)
        for sender, receiver in self.messages[step]:
            self.before[receiver] |= self.before[sender]

    def run(self, actions):
        cells, flags = np.zeros(CELLS + THREADS, int), np.zeros((STEPS, 4), np.int32)
        with rt.check():
            interpret[BLOCKS, SIZE](actions, self.groups, self.messages, cells, flags)


@pytest.mark.parametrize("seed", range(4))
def test_a_race_is_reported_exactly_if_two_accesses_are_unordered(seed):
    random, found = np.random.default_rng(seed), 0
    for _ in range(10):
        program = Program(random)
        program.run(program.actions)
        # The hardest to find are those that race with the fewest others.
        for _, step, thread, action, cell in sorted(program.racing)[:200:10]:
            actions = program.actions.copy()
            actions[step, thread] = action, cell
            with pytest.raises(rt.RaceError, match=rf"cells\[{cell}\]"):
                program.run(actions)
            found += 1
    assert found > 100
