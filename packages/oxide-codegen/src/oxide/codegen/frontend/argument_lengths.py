"""The lengths of the arrays in the launch that is being compiled, and the guards on those that the
kernel is specialised on. See `data.lengths`."""

from collections.abc import Iterable, Mapping
from typing import Any

from oxide import ir
from oxide.codegen.frontend.guards import Guards, reader
from oxide.codegen.frontend.values import Array
from oxide.ir.shape_guards import Quantity, ShapeGuard


class ArgumentLengths:
    """`named` has each array that the kernel has reached by name so far, with its value."""

    def __init__(
        self,
        kernel: ir.Kernel,
        guards: Guards,
        example: Mapping[Quantity, int],
        named: Iterable[tuple[Any, Array]],
    ) -> None:
        self._kernel, self._guards, self._example, self._named = kernel, guards, example, named
        self._constants: dict[ir.Value, ir.Value] = {}

    def of(self, parameter: ir.Parameter) -> int | None:
        """Its value in this launch, if it is an array's length and is known."""
        if named := self._named_axis(parameter):
            shape = shape_of(named[0])
            return None if shape is None else shape[named[1]]
        return self._example.get(("length", self._kernel.parameters.index(parameter)))

    def assume(self, parameter: ir.Parameter, least: int, most: int | None) -> bool:
        """Guard a length. Returns whether every launch tests that it is exactly so."""
        position, attributes = self._kernel.parameters.index(parameter), self._kernel.attributes
        if named := self._named_axis(parameter):
            self._guards.read(shape_of, named[0])
        else:
            quantity = "length", position
            guards = [ShapeGuard(((quantity, 1),), -least)]
            guards += [] if most is None else [ShapeGuard(((quantity, -1),), most)]
            earlier = attributes.get("shape_guards", ())
            attributes["shape_guards"] = tuple(dict.fromkeys([*earlier, *map(tuple, guards)]))
        # An example lacks the parameter itself if its launches test no guard on lengths.
        if least == most and (named or position in self._example):
            self._constants[parameter] = ir.Constant(ir.I64, least)
        return parameter in self._constants

    def substitute(self) -> None:
        """Replace each length that every launch must have by its constant."""
        for op in self._kernel.body.walk() if self._constants else ():
            op.operands = [self._constants.get(operand, operand) for operand in op.operands]

    def _named_axis(self, parameter: ir.Parameter) -> tuple[Any, int] | None:
        """The array that is reached by name, and the axis, whose length this is."""
        for host, array in self._named:
            for axis, length in enumerate(array.shape):
                if length.value is parameter:
                    return host, axis
        return None


@reader
def shape_of(array: Any) -> tuple[int, ...] | None:
    return tuple(map(int, array.shape)) if hasattr(array, "shape") else None
