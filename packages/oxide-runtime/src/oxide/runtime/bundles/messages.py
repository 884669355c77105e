"""What a kernel raises and prints, in the manifest."""

import re
import string
from collections.abc import Sequence
from typing import Any

import numpy as np

from oxide.runtime.abi import FaultSite, PrintFormat
from oxide.runtime.abi.fault_record import MAX_VALUES
from oxide.runtime.abi.image import ReportedArgument
from oxide.runtime.bundles.constants import read_constant, write_constant
from oxide.runtime.bundles.dtypes import read_number_type
from oxide.runtime.bundles.exceptions import read_exception, write_exception
from oxide.runtime.bundles.fields import Field
from oxide.runtime.calls.numbers import number_type

# A nested field, or a width or a precision that could exhaust memory.
_UNSAFE_SPEC = re.compile(r"[{}]|\d{5}")


def write_site(site: FaultSite) -> dict[str, Any]:
    try:
        arguments = site.arguments and [(k, _write_argument(part)) for k, part in site.arguments]
    except TypeError:
        arguments = None  # The class is still raised, with the arguments as its text.
    return {
        "file": site.file,
        "line": site.line,
        "function": site.function,
        "exception": site.exception and write_exception(site.exception),
        "message": site.message,
        "values": [dtype.name for dtype in site.values],
        "arguments": arguments,
    }


def read_site(field: Field) -> FaultSite:
    exception, is_real = field["exception"].optional(read_exception) or (None, False)
    numbers = [read_number_type(item, real=True) for item in field["values"].items(most=MAX_VALUES)]
    samples = [number.dtype.type(0) for number in numbers]

    def read_arguments(arguments: Field) -> tuple[tuple[str | None, Any], ...]:
        rows = (item.row(2) for item in arguments.items())
        return tuple((k.optional(Field.text), _read_argument(part, samples)) for k, part in rows)

    arguments = field["arguments"].optional(read_arguments)
    return FaultSite(
        file=field["file"].text(),
        line=field["line"].integer(),
        function=field["function"].text(),
        exception=exception,
        message=_read_template(field["message"], samples),
        values=tuple(number.dtype for number in numbers),
        arguments=arguments if is_real else None,
    )


def write_format(format: PrintFormat) -> dict[str, Any]:
    names = [number.name for number in map(number_type, format.values) if number]
    return {"template": format.template, "values": names, "to_stderr": format.to_stderr}


def read_format(field: Field) -> PrintFormat:
    classes = tuple(read_number_type(item).cls for item in field["values"].items())
    template = _read_template(field["template"], [cls(0) for cls in classes])
    return PrintFormat(template, classes, field["to_stderr"].flag())


def _write_argument(argument: Any) -> tuple[Any, ...]:
    if type(argument) is tuple:
        return "tuple", [_write_argument(item) for item in argument]
    if isinstance(argument, ReportedArgument):
        at = argument.positions
        return "reported", at.start, at.stop, argument.template, argument.is_python
    return "constant", write_constant(argument, objects=False)


def _read_argument(field: Field, samples: Sequence[np.generic]) -> Any:
    tag = field.items(1)[0].choice(("tuple", "reported", "constant"))
    if tag == "tuple":
        return tuple(_read_argument(item, samples) for item in field.row(2)[1].items())
    if tag == "constant":
        return read_constant(field.row(2)[1])
    _, first, last, text, is_python = field.row(5)
    start = first.integer(0, len(samples))
    stop = last.integer(start, len(samples))
    template = text.optional(lambda given: _read_template(given, samples[start:stop]))
    field.require(template is not None or stop == start + 1, "must report one value")
    return ReportedArgument(range(start, stop), template, is_python.flag())


def _read_template(field: Field, samples: Sequence[Any]) -> str:
    """A template that formats such values in turn, and reaches none of their attributes."""
    template = field.text()
    try:
        for _, name, spec, _ in string.Formatter().parse(template):
            if name or _UNSAFE_SPEC.search(spec or ""):
                raise ValueError("a field has a name, or a width or a precision over 4 digits")
        template.format(*samples)
    except (TypeError, ValueError, IndexError) as error:
        raise field.error(f"cannot format its values: {error}") from None
    return template
