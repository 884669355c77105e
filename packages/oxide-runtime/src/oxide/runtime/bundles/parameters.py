"""A prebuilt kernel's Python parameters: their names, defaults and annotations."""

import inspect
from typing import Any

from oxide.runtime.bundles.constants import StoredMember, as_object, read_constant, write_constant
from oxide.runtime.bundles.dtypes import read_dtype, read_number_type, write_dtype
from oxide.runtime.bundles.fields import Field
from oxide.runtime.calls.numbers import number_type
from oxide.runtime.calls.reader import CallReader, Declaration, Parts, take_apart

_KINDS = {
    "positional_only": inspect.Parameter.POSITIONAL_ONLY,
    "positional_or_keyword": inspect.Parameter.POSITIONAL_OR_KEYWORD,
    "var_positional": inspect.Parameter.VAR_POSITIONAL,
    "keyword_only": inspect.Parameter.KEYWORD_ONLY,
    "var_keyword": inspect.Parameter.VAR_KEYWORD,
}
_MAX_PARAMETERS = 1024


class StoredParameters(CallReader):
    """Knows a dataclass or a named tuple by its class's name, and a bundle's stand-ins too."""

    constant_types = (*CallReader.constant_types, StoredMember)

    def take_apart(self, value: Any) -> Parts:
        found = as_object(value)
        return take_apart(value) if found is None else ("record", *found)


def write_parameters(reader: CallReader) -> list[dict[str, Any]]:
    """Raises `TypeError`, naming the parameter, for a default that is not data."""
    written = []
    for at, parameter in enumerate(reader.parameters):
        declared, has_default = reader.declarations[at], parameter.default is not parameter.empty
        try:
            default = write_constant(parameter.default) if has_default else None
        except TypeError as error:
            raise reader.blame(at, TypeError(f"{error}, which is its default")) from None
        identity = {"name": parameter.name, "kind": parameter.kind.name.lower(), "default": default}
        written.append(identity | declared._asdict() | {"type": _write_type(declared)})
    return written


def read_parameters(field: Field, kernel: str) -> StoredParameters:
    items = field.items(most=_MAX_PARAMETERS)
    try:
        signature = inspect.Signature([_read_parameter(item) for item in items])
    except ValueError as error:
        raise field.error(f"are not a function's: {error}") from None
    return StoredParameters(kernel, signature, [_read_declaration(item) for item in items])


def _write_type(declared: Declaration) -> Any:
    if declared.type is None:
        return None
    if declared.form == "array":
        return write_dtype(declared.type)
    number = number_type(declared.type)
    return number and number.name


def _read_parameter(field: Field) -> inspect.Parameter:
    name, default = field["name"], field["default"]
    name.require(name.text().isidentifier(), "must be an identifier")
    return inspect.Parameter(
        name.text(),
        _KINDS[field["kind"].choice(_KINDS)],
        default=inspect.Parameter.empty if default.value is None else read_constant(default),
    )


def _read_declaration(field: Field) -> Declaration:
    form, demanded = field["form"].choice(("any", "array", "number", "constant")), field["type"]
    type: Any = None
    if form == "array":
        type = demanded.optional(read_dtype)
    elif form == "number" or demanded.value is not None:
        type = read_number_type(demanded, real=True).cls
    return Declaration(form, type, field["optional"].flag(), field["variable"].optional(Field.text))
