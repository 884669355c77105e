"""Evaluates annotations that are strings."""

import inspect
from types import FunctionType
from typing import Any

from oxide.codegen.errors import CompileError
from oxide.ir import Location


def evaluated(function: FunctionType, name: str, annotation: Any, scope: dict[str, Any]) -> Any:
    """The annotation of `name`, which may have been a string."""
    function = inspect.unwrap(function)
    generics = {
        variable.__name__: variable for variable in getattr(function, "__type_params__", ())
    }
    try:
        while isinstance(annotation, str):
            annotation = eval(annotation, function.__globals__, scope | generics)
    except Exception as error:
        code = function.__code__
        raise CompileError(
            f"the annotation `{name}: {annotation}` cannot be evaluated: {error}",
            "a kernel's annotations are read when it runs, so import their names for real",
            Location(code.co_filename, code.co_firstlineno, 0, code.co_name),
        ) from None
    return annotation
