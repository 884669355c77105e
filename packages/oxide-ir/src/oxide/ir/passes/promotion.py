"""Promotes per-thread arrays to SSA values (mem2reg), if every access is at a constant offset.

LLVM would do so too, but only after the other passes. They fuse multiplies with adds, coarsen and
analyse ranges, and so must see arithmetic on small arrays just as they see it on numbers.
"""

from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple

from oxide.ir.dialects.control import falls_through
from oxide.ir.nodes import Constant, Kernel, Op, Region, Value
from oxide.ir.passes.cleanup import remove_dead_code
from oxide.ir.types import LOCAL, Type


class _Cell(NamedTuple):
    """One number of an array."""

    array: Value
    offset: int
    type: Type


_State = dict[_Cell, Value]


def promote_locals(kernel: Kernel) -> None:
    """Replace the loads and stores of each such array by values, phis and loop-carried values.

    A kernel with the attribute `keep_locals` is left as it is.
    """
    if kernel.attributes.get("keep_locals"):
        return
    if not any(op.name == "local" for op in kernel.body.walk()):
        return
    accesses = _Accesses(kernel)
    if accesses.cells:
        _Promotion(accesses).region(kernel.body, {})
        remove_dead_code(kernel)


class _Accesses:
    """Finds the arrays that can be promoted.

    Attributes:
        cells: What each of their loads and stores accesses.
        stored: For each scope or loop, the cells of older arrays that it stores to, in order.
    """

    def __init__(self, kernel: Kernel) -> None:
        self.cells: dict[Op, _Cell] = {}
        self.stored: dict[Op, dict[_Cell, None]] = defaultdict(dict)
        self._places: dict[Value, tuple[Value, int]] = {}
        self._depths: dict[Value, int] = {}
        self._in_memory: set[Value] = set()
        self._region(kernel.body, [])
        layouts: dict[Value, set[tuple[int, Type]]] = defaultdict(set)
        for array, offset, type in self.cells.values():
            layouts[array].add((offset, type))
        for array, layout in layouts.items():
            ordered = sorted((offset, offset + type.size) for offset, type in layout)
            if any(first[1] > second[0] for first, second in pairwise(ordered)):
                self._in_memory.add(array)
        self.cells = {op: c for op, c in self.cells.items() if c.array not in self._in_memory}
        for op, cells in self.stored.items():
            self.stored[op] = {cell: None for cell in cells if cell.array not in self._in_memory}

    def _region(self, region: Region, around: list[tuple[Op, Region]]) -> None:
        for op in region.ops:
            if op.name == "local":
                self._places[op.result], self._depths[op.result] = (op.result, 0), len(around)
            for at, operand in enumerate(op.operands):
                place = self._places.get(operand) if operand.type is LOCAL else None
                if place is not None and not (at == 0 and self._follows(op, *place, around)):
                    self._in_memory.add(place[0])
            for nested in op.regions:
                self._region(nested, [*around, (op, nested)])

    def _follows(self, op: Op, array: Value, offset: int, around: list[tuple[Op, Region]]) -> bool:
        """Record a use of a pointer into `array`, and say whether it allows promotion."""
        if op.name == "offset" and isinstance(step := op.operands[1], Constant):
            self._places[op.result] = array, offset + int(step.value)
            return True
        numbers = op.results if op.name == "load" else op.operands[1:]
        if op.name not in ("load", "store") or len(numbers) != 1:
            return False
        cell = self.cells[op] = _Cell(array, offset, numbers[0].type)
        for outer, region in around[self._depths[array] :] if op.name == "store" else ():
            # Neither has a place for a phi.
            if outer.name == "recursion" or (outer.name == "if" and falls_through(region)):
                return False
            self.stored[outer][cell] = None
        return True


class _Promotion:
    def __init__(self, accesses: _Accesses) -> None:
        self._cells, self._stored = accesses.cells, accesses.stored
        self._loaded: dict[Value, Value] = {}
        self._exits: dict[Op, list[tuple[Op, _State]]] = defaultdict(list)

    def region(self, region: Region, state: _State) -> None:
        """Rewrite a region. `state` has the value of each cell, and is kept up to date."""
        kept, loaded = [], self._loaded
        for op in region.ops:
            op.operands = [loaded.get(operand, operand) for operand in op.operands]
            if (cell := self._cells.get(op)) is None:
                kept.append(op)
                if op.regions or op.target:
                    self._control(op, state)
            elif op.name == "load":
                loaded[op.result] = _value(state, cell)
            else:
                state[cell] = op.operands[1]
        region.ops = kept

    def _control(self, op: Op, state: _State) -> None:
        cells = self._stored.get(op.target or op, {})
        if op.name == "exit" and op.target is not None:
            self._exits[op.target].append((op, {cell: _value(state, cell) for cell in cells}))
        elif op.name == "continue":
            op.operands += [_value(state, cell) for cell in cells]
        elif op.name in ("loop", "for"):
            op.operands += [_value(state, cell) for cell in cells]
            op.body.arguments += _renew(state, cells)
            self.region(op.body, state.copy())
            if op.name == "for":
                op.results += _renew(state, cells)
        else:
            for nested in op.regions:
                self.region(nested, state.copy())
            exits = self._exits.pop(op, [])
            changed = [c for c in cells if any(end[c] is not state.get(c) for _, end in exits)]
            for jump, end in exits:
                jump.operands += [end[cell] for cell in changed]
            op.results += _renew(state, dict.fromkeys(changed))


def _value(state: _State, cell: _Cell) -> Value:
    """A cell that nothing has stored to reads as 0."""
    return state.get(cell) or Constant(cell.type, 0.0 if cell.type.is_float else 0)


def _renew(state: _State, cells: dict[_Cell, None]) -> list[Value]:
    """Give each of these cells a new value, for a phi."""
    values = [Value(cell.type) for cell in cells]
    state.update(zip(cells, values, strict=True))
    return values
