"""Notes on a shared array's operation, by which the checker's reports name its elements."""

import ast

from oxide.codegen.frontend.context import Context, Frame

_MAKERS = ("shared", "dynamic_shared", "__init__")
"""The functions of the language whose result is what they allocate."""


def label_shared(
    cx: Context, itemsize: int, shape: tuple[int, ...] | None, tile_order: str | None = None
) -> None:
    """Describe the allocation that was just emitted, if the kernel is for the checker."""
    if cx.target.is_checked:
        facts = {"itemsize": itemsize, "shape": shape, "tile_order": tile_order}
        cx.builder.region.ops[-1].attributes |= {"name": _name(cx), **facts}


def label_shared_bytes(cx: Context) -> None:
    """Describe dynamic shared memory that is cut into arrays, of which any could be meant."""
    label_shared(cx, 1, None)
    if cx.target.is_checked:
        cx.builder.region.ops[-1].attributes["name"] = "<bytes of dynamic shared memory>"


def _name(cx: Context) -> str:
    """What the user's code assigns the array to."""
    frame: Frame = cx.frame
    called = "shared"
    while frame.function.definition.internal and frame.parent is not None:
        called, frame = frame.function.definition.name, frame.parent
    assert cx.location is not None
    place = cx.location.for_user()
    for node in ast.walk(frame.function.definition.node):
        for target, value in _assignments(node):
            if called in _MAKERS and (value.lineno, value.col_offset) == (place.line, place.column):
                return ast.unparse(target)
    return "<shared>" if called in _MAKERS else f"<scratch of {called}>"


def _assignments(node: ast.AST) -> list[tuple[ast.expr, ast.expr]]:
    match node:
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
            return list(zip(targets, values, strict=False))
        case ast.Assign([target, *_], value) | ast.AnnAssign(target, _, ast.expr() as value):
            return [(target, value)]
    return []
