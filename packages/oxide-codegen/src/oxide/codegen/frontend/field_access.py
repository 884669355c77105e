"""Reads `ox.Array` and `ox.Disjoint` on the fields of an object that is passed to a kernel."""

import inspect
import sys
import typing
from types import UnionType
from typing import Annotated, Any

from oxide.codegen.frontend.markers import ACCESS, strictest
from oxide.runtime.abi import Access


def field_access(cls: Any, field: Any, outer: Access) -> Access:
    """What a kernel may do with the arrays in a field, which is no more than `outer` allows."""
    for base in cls.__mro__ if isinstance(cls, type) else ():
        annotations = inspect.get_annotations(base)
        if field in annotations:
            scope = getattr(sys.modules.get(base.__module__), "__dict__", {})
            return strictest([outer, _access(annotations[field], scope)])
    return outer


def _access(annotation: Any, scope: dict[str, Any]) -> Access:
    annotation = getattr(annotation, "__forward_arg__", annotation)
    if isinstance(annotation, str):
        try:
            return _access(eval(annotation, scope), scope)
        except Exception:
            # A class need not have been written for kernels: its names may exist only for mypy.
            return "mut"
    origin, details = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if origin in (typing.Union, UnionType, Annotated):
        options = details[:1] if origin is Annotated else details
        return strictest(_access(option, scope) for option in options)
    return ACCESS.get(origin, "mut") if isinstance(origin, type) else "mut"
