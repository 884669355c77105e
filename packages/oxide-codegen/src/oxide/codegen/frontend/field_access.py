"""Finds the access that a class declares for each field: in its body, or in its methods."""

import ast
import dataclasses
import dis
import inspect
import sys
from collections.abc import Collection, Iterator
from types import FunctionType
from typing import Any

from oxide.codegen.errors import CompileError
from oxide.codegen.frontend.declarations import Declared, all_of, declared_by
from oxide.codegen.frontend.guards import is_trusted
from oxide.codegen.frontend.source.definition import Definition
from oxide.codegen.frontend.source.finder import find_definition

_METADATA = ("shape", "ndim", "size", "dtype", "itemsize", "strides", "device")
_STORE_ATTR = dis.opmap["STORE_ATTR"]


def declared_fields(cls: Any, fields: Collection[Any]) -> dict[Any, Declared]:
    """What is declared of an instance with these fields.

    A field's own annotation comes first. One that has none takes the annotations of the parameters
    that may have been stored in it.
    """
    own: dict[Any, Declared] = {}
    stored: dict[Any, list[Declared]] = {}
    for base in cls.__mro__[:-1] if isinstance(cls, type) else ():
        scope = getattr(sys.modules.get(base.__module__), "__dict__", {})
        for name, annotation in inspect.get_annotations(base).items():
            if declared := declared_by(annotation, scope):
                own.setdefault(name, declared)
        for method in () if is_trusted(base.__module__) else _setters(base):
            for field, declared, is_own in _assignments(method, cls, fields):
                if is_own:
                    own.setdefault(field, declared)
                else:
                    stored.setdefault(field, []).append(declared)
    inferred = {f: found[0] if len({*found}) == 1 else all_of(found) for f, found in stored.items()}
    return {field: declared for field, declared in (inferred | own).items() if declared}


def _setters(cls: type) -> Iterator[FunctionType]:
    for name, member in vars(cls).items():
        method = member.fset if isinstance(member, property) else member
        method = inspect.unwrap(method) if isinstance(method, FunctionType) else None
        if isinstance(method, FunctionType) and method.__code__.co_argcount:
            stores = _STORE_ATTR in method.__code__.co_code[::2]
            if stores or name == "__init__":
                yield method


def _assignments(
    method: FunctionType, cls: type, fields: Collection[Any]
) -> Iterator[tuple[Any, Declared, bool]]:
    """Fields with what may apply to them, and whether that is the field's own annotation."""
    scope = method.__globals__
    parameters = {
        name: declared
        for name, annotation in inspect.get_annotations(method).items()
        if name != "return" and (declared := declared_by(annotation, scope))
    }
    code, escaped = method.__code__, set(parameters)
    is_generated = dataclasses.is_dataclass(cls) and code.co_filename == "<string>"
    if is_generated:  # Only an `InitVar` is not stored under its own name.
        escaped -= {field.name for field in dataclasses.fields(cls)}
    elif (definition := _definition(method)) is not None:
        escaped = set()
        for statement in _statements(definition.body):
            targets = _fields_assigned(statement, definition)
            if isinstance(statement, ast.AnnAssign):
                declared = declared_by(statement.annotation, scope)
                yield from ((field, declared, True) for field, _ in targets if declared)
            for field, value in targets:
                for name in parameters.keys() & _arrays_used(value):
                    whole = Declared(parameters[name].accesses)
                    yield field, parameters[name] if isinstance(value, ast.Name) else whole, False
            if not targets:
                escaped |= parameters.keys() & _arrays_used(statement)
    for name in escaped if code.co_name == "__init__" else ():
        namesakes = [field for field in fields if field in (name, f"_{name}")]
        for field in namesakes or fields:
            yield (
                field,
                parameters[name] if namesakes else Declared(parameters[name].accesses),
                False,
            )


def _definition(method: FunctionType) -> Definition | None:
    try:
        return find_definition(method.__code__, method.__globals__)
    except CompileError:  # A class need not have been written for kernels, nor have source.
        return None


def _statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """The simple statements that may store an array, at any depth."""
    storing = ast.Assign | ast.AnnAssign | ast.AugAssign | ast.Expr
    return (node for top in body for node in ast.walk(top) if isinstance(node, storing))


def _fields_assigned(statement: ast.stmt, method: Definition) -> list[tuple[str, ast.expr | None]]:
    """Each field of `self` with its value, if the statement assigns nothing else."""
    if not isinstance(statement, ast.Assign | ast.AnnAssign):
        return []
    targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
    pending, found = [(target, statement.value) for target in targets], []
    while pending:
        match pending.pop():
            case ast.Attribute(ast.Name(owner), name), value if owner == method.positional[0]:
                found.append((method.mangle(name), value))
            case ast.Tuple(parts), ast.Tuple(values) if len(parts) == len(values):
                pending += zip(parts, values, strict=True)
            case ast.Tuple(parts), value:
                pending += [(part, value and ast.Starred(value)) for part in parts]
            case _:
                return []
    return found


def _arrays_used(node: ast.AST | None) -> set[str]:
    """The names whose memory a result may share. A length or an array made alike shares none."""
    match node:
        case None:
            return set()
        case ast.Name(name):
            return {name}
        case ast.Attribute(attr=name) if name in _METADATA:
            return set()
        case ast.Call(ast.Name(name) | ast.Attribute(attr=name)) if name in (
            "len",
            "copy",
            "clone",
        ) or name.endswith("_like"):
            return set()
    return set().union(*map(_arrays_used, ast.iter_child_nodes(node)))
