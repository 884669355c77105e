"""What every launch guarantees about positions and parameters, and what one may be held to."""

from collections.abc import Mapping

from oxide.ir.analysis.integers.findings import Finding, Quantity, ShapeGuard
from oxide.ir.analysis.integers.linear import Interval, Linear
from oxide.ir.analysis.integers.state import State
from oxide.ir.nodes import Kernel, Op, Value
from oxide.ir.types import I32, I64

_LONGEST = {"block_dim": (1024, 1024, 64), "grid_dim": (2**31 - 1, 65535, 65535)}
_LENGTHS = {"thread_idx": "block_dim", "block_idx": "grid_dim"}
_ARITHMETIC = ("add", "sub", "mul", "floordiv", "mod", "min", "max")
_COUNTING = ("compare", "index", "for")


class LaunchFacts:
    """Beyond `index_dims` axes, the launch is refused unless it is 1 wide."""

    def __init__(
        self, kernel: Kernel, state: State, index_dims: int, example: Mapping[Quantity, int]
    ) -> None:
        self.state, self.example = state, example
        self.quantities: dict[int, Quantity] = {}
        """By the numbers of their unknowns, which are the oldest."""
        self.forms: dict[tuple[str, int], Linear] = {}
        self._define_parameters(kernel)
        index_dims = 1 if index_dims > 1 and self._assume_one_axis(kernel) else index_dims
        for length in _LONGEST:
            for axis in range(3):
                size = Interval(1, _LONGEST[length][axis] if axis < index_dims else 1)
                if length == "grid_dim":
                    size = size.meet((1, kernel.attributes.get("max_blocks") or size.high))
                elif declared := kernel.attributes.get("block"):
                    size = Interval(declared[axis], declared[axis])
                self.forms[length, axis] = self._name(state.unknown(size), (length, axis))
        for index, length in _LENGTHS.items():
            for axis in range(3):
                count = self.forms[length, axis]
                position = state.unknown(Interval(0, state.bounds(count).high - 1))
                state.order(position, count, 1)
                self.forms[index, axis] = position

    def _define_parameters(self, kernel: Kernel) -> None:
        counts = _counts(kernel) if self.example else set()
        for position, parameter in enumerate(kernel.parameters):
            if not parameter.type.is_integer:
                continue
            bounds = parameter.attributes.get("range")
            if bounds is None and parameter in counts and parameter.type is I64:
                low, high = I32.bounds
                narrow = [ShapeGuard(((position, 1),), -low), ShapeGuard(((position, -1),), high)]
                if all(guard.holds(self.example) for guard in narrow):
                    self.state.ranges.shape_guards += narrow
                    bounds = low, high
            self._name(self.state.define(parameter, bounds and Interval(*bounds)), position)

    def _assume_one_axis(self, kernel: Kernel) -> bool:
        """That makes a rank in the block or in the grid a single coordinate."""
        flat = ShapeGuard(tuple(((name, axis), -1) for name in _LONGEST for axis in (1, 2)), 4)
        positions = (op for op in kernel.body.walk() if op.name == "gpu.position")
        if flat.holds(self.example) and any(op.attributes["axis"] == 2 for op in positions):
            self.state.ranges.shape_guards.append(flat)
            return True
        return False

    def _name(self, form: Linear, quantity: Quantity) -> Linear:
        self.quantities.update((unknown, quantity) for unknown, _ in form.terms)
        return form

    def define(self, op: Op) -> None:
        """Define the result of a `gpu.position`."""
        self.state.equate(op.result, self.forms[op.attributes["name"], op.attributes["axis"]])

    def assume(self, form: Linear, finding: Finding) -> bool:
        """Whether `form` is not negative, given something that is true of the example."""

        def grant(needed: Linear) -> bool:
            if needed.terms[0][0] not in self.quantities:
                return False
            terms = tuple((self.quantities[unknown], c) for unknown, c in needed.terms)
            guard = ShapeGuard(terms, needed.constant)
            if guard.holds(self.example):
                finding.shape_guards += (guard,)
            return guard.holds(self.example)

        return bool(self.example) and self.state.proves(form, grant)


def _counts(kernel: Kernel) -> set[Value]:
    """The values that indices and limits are made of, as opposed to data such as a seed."""
    counts: set[Value] = set()
    for op in reversed(list(kernel.body.walk())):
        if op.name in _COUNTING or (op.name in _ARITHMETIC and op.result in counts):
            counts.update(op.operands)
    return counts
