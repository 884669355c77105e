"""The `target` dialect: the operations that only one back end has.

The GPU has inline PTX and calls to and from C++. The CPU has the scheduler's primitives and the
checker's calls. `oxide.lang` writes each hardware feature twice, once over each half.
"""

from typing import get_args

from oxide.ir.dialects.definition import (
    Trait,
    define,
    has_trait,
    leading_pointer,
    require,
    require_types,
    signature,
)
from oxide.ir.nodes import Op
from oxide.ir.types import GENERIC, I64, SHARED, U32


@define(
    "target.asm",
    attributes=("template", "effects", "writes"),
    writes=lambda op: [op.operands[position] for position in op.attributes["writes"]],
    traits=("memory",),
)
def _asm(op: Op) -> None:
    """Inline PTX, in whose `template` `$0`, `$1`... name the results and then the operands.

    No pass reads the template: the attributes say what it does. Without `effects` it is pure, and
    may be moved. `writes` has the positions of the pointers that it stores through, and `traits`
    its other facts. The last `tied` operands share their registers with the last results. `version`
    is the PTX version that it needs. A user's PTX has a `legend` of its operands, for errors.
    """
    for trait in op.attributes.get("traits", ()):
        require(trait in get_args(Trait), f"there is no trait {trait!r}")
    require("drain" in op.attributes or not has_trait(op, "async_mma"), "needs `drain`")
    require("pending" in op.attributes or not has_trait(op, "mma_wait"), "needs `pending`")
    tied = op.attributes.get("tied", 0)
    require(tied <= min(len(op.operands), len(op.results)), "ties more values than it has")
    pairs = zip(op.operands[::-1][:tied], op.results[::-1], strict=False)
    require(all(a.type is b.type for a, b in pairs), "tied values must have one type")


@define("target.state", attributes=("name", "bytes"), removable=True)
def _state(op: Op) -> None:
    """State for the CPU's model of some hardware: zeroed memory, one piece for each block and
    `name`. With no name, this operation has a piece of its own."""
    signature(op, [], [GENERIC])


@define("target.shared_pointer", pure=True)
def _shared_pointer(op: Op) -> None:
    """The pointer to an address in the block's shared memory."""
    signature(op, [I64], [SHARED])


@define("target.wait", traits=("yields",))
def _wait(op: Op) -> None:
    """Lets other threads run until the word at the pointer differs from the second operand."""
    signature(op, [leading_pointer(op), U32], [])


@define("target.rendezvous", traits=("yields",))
def _rendezvous(op: Op) -> None:
    """A shuffle and a ballot in one. It takes a lane mask, a value and a source lane, and waits for
    the mask's lanes that have not exited. It gives the source's value, and the mask of the lanes
    whose value is not zero."""
    signature(op, [U32, U32, U32], [U32, U32])


@define("target.other_block", pure=True)
def _other_block(op: Op) -> None:
    """Maps a shared or model-state pointer into the block a given number of ranks further on."""
    pointer = leading_pointer(op)
    signature(op, [pointer, I64], [pointer])


@define("target.call", attributes=("routine", "from_kernel"))
def _call(op: Op) -> None:
    """Calls one of the checker's routines, with integers and the host's addresses of pointers.
    A call `from_kernel` passes the thread and the site first."""
    require(all(v.type is I64 or v.type.is_pointer for v in op.operands), "takes i64s and pointers")
    require_types(op.results, [I64], "results")


@define("target.result")
def _result(op: Op) -> None:
    """Sets the return value of one of the checker's routines."""
    signature(op, [I64], [])


@define("target.host_pointer", pure=True)
def _host_pointer(op: Op) -> None:
    """The pointer to one of the host's addresses."""
    signature(op, [I64], [GENERIC])


@define("target.unwatched", pure=True)
def _unwatched(op: Op) -> None:
    """The same address, as a pointer whose loads and stores the checker ignores."""
    signature(op, [leading_pointer(op)], [GENERIC])


@define("target.touch", attributes=("bytes", "writes"))
def _touch(op: Op) -> None:
    """Records a load or a store with the checker, without accessing memory."""
    signature(op, [SHARED], [])


@define(
    "target.extern",
    attributes=("symbol", "libraries", "writes"),
    writes=lambda op: [op.operands[position] for position in op.attributes["writes"]],
    traits=("memory",),
)
def _extern(op: Op) -> None:
    """Calls a C++ device function. `libraries` has the digests of those that may define it."""
    require(len(op.results) <= 1, "a C function has at most one result")
    require(not any(result.type.is_pointer for result in op.results), "cannot give a pointer")


@define("target.give")
def _give(op: Op) -> None:
    """Sets the return value of an exported function."""
    require(len(op.operands) == 1 and not op.results, "takes one value, and has no result")
