"""The IR verifier: checks SSA dominance, terminators, jump targets and typing rules."""

from oxide.ir.dialects import DEFINITIONS
from oxide.ir.dialects.control import falls_through
from oxide.ir.dialects.definition import require
from oxide.ir.nodes import Constant, InvalidIRError, Kernel, Op, Region, Value


def verify(kernel: Kernel) -> None:
    """Raise `InvalidIRError`, naming the operation and its line, at the first broken rule."""
    _Verifier(kernel).region(kernel.body)
    require(not falls_through(kernel.body), "the kernel must end with a terminator")


class _Verifier:
    def __init__(self, kernel: Kernel) -> None:
        self.visible: set[Value] = set(kernel.parameters)
        self.defined = set(self.visible)
        self.enclosing: set[Op] = set()

    def region(self, region: Region) -> None:
        own = list(region.arguments)
        self._define(own)
        for op in region.ops:
            try:
                self._op(op, last=op is region.ops[-1])
            except InvalidIRError as error:
                where = f" at {op.location.file}:{op.location.line}" if op.location else ""
                raise InvalidIRError(f"{op.name}{where}: {error}") from None
            if op.regions:
                self.enclosing.add(op)
                for nested in op.regions:
                    self.region(nested)
                self.enclosing.remove(op)
            self._define(op.results)
            own += op.results
        self.visible.difference_update(own)

    def _define(self, values: list[Value]) -> None:
        for value in values:
            require(value not in self.defined, "a value is defined twice")
            self.defined.add(value)
            self.visible.add(value)

    def _op(self, op: Op, last: bool) -> None:
        require(op.name in DEFINITIONS, "no such operation")
        definition = DEFINITIONS[op.name]
        for operand in op.operands:
            if isinstance(operand, Constant):
                _verify_constant(operand)
            else:
                require(operand in self.visible, "an operand is not defined here")
        for attribute in definition.attributes:
            require(attribute in op.attributes, f"needs the attribute {attribute}")
        require(len(op.regions) == definition.regions, f"needs {definition.regions} regions")
        require(last or not definition.terminator, "a terminator must end its region")
        if definition.jumps_to:
            require(
                op.target in self.enclosing and op.target.name in definition.jumps_to,
                f"must name an enclosing {' or '.join(definition.jumps_to)}",
            )
        else:
            require(op.target is None, "is not a jump")
        definition.rule(op)


def _verify_constant(constant: Constant) -> None:
    type, value = constant.type, constant.value
    if not (isinstance(value, float) if type.is_float else type.holds(int(value))):
        raise InvalidIRError(f"{value!r} is not a value of {type}")
