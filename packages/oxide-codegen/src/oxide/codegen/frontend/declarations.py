"""Parses access annotations (`ox.Array`, `ox.Disjoint` and `ox.Mut`), wherever they are written.

`signature` applies the results to a kernel's parameters, and `permissions` inside the kernel.
"""

import ast
import builtins
import collections.abc
import dataclasses
import dis
import inspect
import re
import sys
import typing
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from types import FunctionType, UnionType
from typing import Annotated, Any, NamedTuple

import numpy as np

from oxide.codegen.errors import CompileError
from oxide.codegen.frontend.guards import is_trusted, reader
from oxide.codegen.frontend.markers import ACCESS, strictest
from oxide.codegen.frontend.source.definition import Definition
from oxide.codegen.frontend.source.finder import find_definition
from oxide.runtime.abi import Access, from_torch

Scope = Mapping[str, Any]

_MAX_DEPTH = 16
"""Stops the expansion of a recursive type alias."""
_MARKERS = {marker.__name__: marker for marker in ACCESS}
_UNIONS = (typing.Union, typing.Optional, UnionType)
_QUALIFIERS = (typing.Final, typing.ClassVar, typing.Required, typing.NotRequired)
_NOT_CONTAINERS = (typing.Literal, type)


class Declared(NamedTuple):
    """A parsed annotation that mentions at least one access mode."""

    accesses: frozenset[Access]
    """Several for a union. They apply to the inner arrays that `parts` and `each` omit."""
    dtype: np.dtype[Any] | None = None
    parts: tuple[tuple[Any, "Declared | None"], ...] = ()
    """The declarations of a tuple's items by position, or a `TypedDict`'s or protocol's by name."""
    each: "Declared | None" = None
    """The declaration of every item of a collection."""

    @property
    def access(self) -> Access:
        return strictest(self.accesses)

    def part(self, label: Any, position: int) -> "Declared | None":
        """What is declared of one item or field of the value."""
        parts = dict(self.parts)
        whole = Declared(self.accesses, self.dtype)
        return self.each or parts.get(label, parts.get(position, whole))


def declared_by(annotation: Any, scope: Scope, depth: int = 0) -> Declared | None:
    """Parse an annotation (an object, a string or an AST node) without running any of it."""
    if depth > _MAX_DEPTH:
        return None
    origin, details = _origin_and_args(annotation, scope)

    def read(inner: Any) -> Declared | None:
        return declared_by(inner, scope, depth + 1)

    if not isinstance(origin, collections.abc.Hashable) or origin in _NOT_CONTAINERS:
        return None
    if origin is collections.abc.Callable:
        # Any array that the function captures may be the one that it returns.
        result = read(details[-1]) if details else None
        return all_of([result]) if result and result.access == "read" else None
    if isinstance(origin, type) and origin in ACCESS:
        element = _origin_and_args(details[0], scope)[0] if details else None
        return Declared(frozenset({ACCESS[origin]}), _dtype(element))
    if origin in _UNIONS or origin is Annotated or origin in _QUALIFIERS:
        # A string in the metadata of `Annotated` is only text.
        kept = [
            d for at, d in enumerate(details) if origin is not Annotated or not at or _is_code(d)
        ]
        return _any_of(map(read, kept))
    if (meanings := _expansions(origin)) is not None:
        home = getattr(sys.modules.get(getattr(origin, "__module__", "")), "__dict__", scope)
        meant = _any_of(declared_by(meaning, home, depth + 1) for meaning in meanings)
        return all_of([meant, *map(read, details)]) if any(map(read, details)) else meant
    # The value is not an instance of such a class, so `declared_fields` would not find these.
    is_protocol = isinstance(origin, type) and typing.Protocol in origin.__bases__
    if typing.is_typeddict(origin) or (is_protocol and not any(map(read, details))):
        home = getattr(sys.modules.get(origin.__module__), "__dict__", scope)
        bases = typing.cast(type, origin).__mro__[::-1]
        fields = [pair for base in bases for pair in inspect.get_annotations(base).items()]
        return _with_parts({key: declared_by(inner, home, depth + 1) for key, inner in fields})
    return _of_generic(origin, details, [*map(read, details)])


def _of_generic(
    origin: Any, details: Sequence[Any], found: list[Declared | None]
) -> Declared | None:
    if (whole := all_of(found)) is None or any(map(_is_starred, details)):
        return whole
    if origin is tuple and getattr(details[-1], "value", details[-1]) is not ...:
        return _with_parts(dict(enumerate(found)))
    is_standard = str(getattr(origin, "__module__", "")).startswith(("builtins", "collections"))
    if is_standard and isinstance(origin, type) and issubclass(origin, Iterable):
        return whole._replace(each=found[-1 if issubclass(origin, Mapping) else 0])
    return whole


def all_of(found: Iterable[Declared | None]) -> Declared | None:
    """The strictest of several declarations, for when it is not known which applies to an array."""
    accesses = [declared.access for declared in found if declared]
    return Declared(frozenset({strictest(accesses)})) if accesses else None


def _any_of(found: Iterable[Declared | None]) -> Declared | None:
    options = [declared for declared in found if declared]
    if len(options) < 2:
        return options[0] if options else None
    return Declared(frozenset().union(*(option.accesses for option in options)))


def _with_parts(parts: dict[Any, Declared | None]) -> Declared | None:
    whole = all_of(parts.values())
    return whole and whole._replace(parts=tuple(parts.items()))


def _expansions(name: Any) -> Sequence[Any] | None:
    """The types that an alias, a `NewType`, a `TypeVar` or an `InitVar` expands to; else `None`."""
    if type(name).__name__ == "TypeAliasType":  # What the `type` statement makes.
        try:
            return [name.__value__]
        except NameError:
            return []
    if isinstance(name, typing.TypeVar):
        return [name.__bound__, *name.__constraints__]
    if isinstance(name, dataclasses.InitVar):
        return [name.type]
    return [name.__supertype__] if isinstance(name, typing.NewType) else None


def _origin_and_args(annotation: Any, scope: Scope) -> tuple[Any, Sequence[Any]]:
    """Split `origin[arguments]` into those two, as `typing.get_origin` and `get_args` do."""
    match annotation:
        case str() | typing.ForwardRef():
            text = annotation if isinstance(annotation, str) else annotation.__forward_arg__
            try:
                return _origin_and_args(ast.parse(text.strip(), mode="eval").body, scope)
            except (SyntaxError, ValueError):
                return None, ()
        case ast.Constant(value) | ast.Starred(value):
            return _origin_and_args(value, scope)
        case ast.BinOp(left, ast.BitOr(), right):
            return UnionType, (left, right)
        case ast.Subscript(value, key):
            origin, given = _origin_and_args(value, scope)
            details = key.elts if isinstance(key, ast.Tuple) else [key]
            # A generic alias is treated as an unknown generic class.
            is_alias = given and origin not in ACCESS
            return (None, (*given, *details)) if is_alias else (origin, details)
        case ast.Name() | ast.Attribute():
            if isinstance(found := _resolve(annotation, scope), str):
                return typing.Union, (found,)  # Read one level deeper, since it may name itself.
            return _origin_and_args(found, scope)
    return typing.get_origin(annotation) or annotation, typing.get_args(annotation)


def _resolve(node: ast.expr, scope: Scope) -> Any:
    """Resolve a name. One that is not in scope, because it is imported only for mypy or was local
    to a function that has returned, is recognised by its spelling."""
    if isinstance(node, ast.Name):
        return scope.get(node.id, getattr(builtins, node.id, _MARKERS.get(node.id)))
    if isinstance(node, ast.Attribute):
        owner = _resolve(node.value, scope)
        return _MARKERS.get(node.attr) if owner is None else getattr(owner, node.attr, None)
    return None


def _is_code(detail: Any) -> bool:
    return not isinstance(detail, str | ast.Constant)


def _is_starred(detail: Any) -> bool:
    is_unpack = typing.get_origin(detail) is typing.Unpack
    return is_unpack or isinstance(detail, ast.Starred) or getattr(detail, "__unpacked__", False)


def _dtype(element: Any) -> np.dtype[Any] | None:
    element = from_torch(element)
    if isinstance(element, type) and issubclass(element, np.generic | int | float | complex):
        try:
            return np.dtype(element)
        except TypeError:  # An abstract class, such as `np.floating`.
            return None
    return element if isinstance(element, np.dtype) else None


_METADATA = ("shape", "ndim", "size", "dtype", "itemsize", "strides", "device")
_UNALIASED = re.compile(r"len|copy|clone|.*_like")
_STORE_ATTR = dis.opmap["STORE_ATTR"]


@reader
def declared_fields(cls: type, fields: Collection[Any]) -> tuple[tuple[Any, Declared], ...]:
    """The declaration of each of these fields of an instance of `cls`.

    A field's own annotation wins. A field with none takes the annotations of the method parameters
    that may have been stored in it.
    """
    own: dict[Any, Declared] = {}
    stored: dict[Any, list[Declared]] = {}
    for base in cls.__mro__[:-1]:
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
    known = {field: declared for field, declared in (inferred | own).items() if declared}
    return tuple(sorted(known.items(), key=lambda pair: repr(pair[0])))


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
    """For each field that `method` may assign: its name, a declaration that may apply to it, and
    whether that is the field's own annotation."""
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
            whole = Declared(parameters[name].accesses)
            yield field, parameters[name] if namesakes else whole, False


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
    """Each field of `self` that the statement assigns, with its value; empty if it assigns anything
    else."""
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
    """The variables that a result may alias: none for `len(a)`, a copy or `zeros_like(a)`."""
    match node:
        case None:
            return set()
        case ast.Name(name):
            return {name}
        case ast.Attribute(attr=name) if name in _METADATA:
            return set()
        case ast.Call(ast.Name(name) | ast.Attribute(attr=name)) if _UNALIASED.fullmatch(name):
            return set()
    return set().union(*map(_arrays_used, ast.iter_child_nodes(node)))
