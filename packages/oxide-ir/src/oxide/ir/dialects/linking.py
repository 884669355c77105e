"""The part of the `target` dialect by which GPU code calls C++, and is called from it."""

from oxide.ir.dialects.definition import define, require
from oxide.ir.nodes import Op


@define(
    "target.extern",
    attributes=("symbol", "libraries", "writes"),
    writes=lambda op: [op.operands[position] for position in op.attributes["writes"]],
)
def _extern(op: Op) -> None:
    """Calls a device function, which is in one of the libraries that have those digests."""
    require(len(op.results) <= 1, "a C function has at most one result")
    require(not any(result.type.is_pointer for result in op.results), "cannot give a pointer")


@define("target.give")
def _give(op: Op) -> None:
    """Sets what an exported function gives when it returns."""
    require(len(op.operands) == 1 and not op.results, "takes one value, and has no result")
