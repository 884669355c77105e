"""Kernel images in a manifest, with the exceptions that they raise and the text that they print.

A launch trusts an image, so each is validated in full here. Finding an exception's class imports
nothing, and runs none of its code.
"""

import builtins
import inspect
import math
import re
import string
import sys
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from oxide.runtime.abi import (
    LOGICAL_GEOMETRY,
    MAX_THREADS,
    ArrayParam,
    ArraySpec,
    Dim3,
    Expression,
    FaultSite,
    HiddenParam,
    KernelImage,
    LaunchContract,
    ListParam,
    Param,
    PrintFormat,
    PrintLog,
    Quantity,
    ScalarParam,
    ShapeGuard,
    TensorMapParam,
    Tiling,
    parameter_slots,
)
from oxide.runtime.abi.fault_record import MAX_VALUES
from oxide.runtime.abi.image import ReportedArgument
from oxide.runtime.bundles.values import (
    MAX_AXES,
    Field,
    read_constant,
    read_dtype,
    read_number_type,
    write_constant,
    write_dtype,
)
from oxide.runtime.calls.numbers import number_type
from oxide.runtime.launching.expressions import OPERATIONS

_MAX_PARAMS = 1024
_MAX_TERMS = 64
_MAX_FACTOR = 2**256
_SYMBOL = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_LOG_SPEC = ArraySpec(np.dtype(np.uint64), 1, unit_axis=0)


def write_image(image: KernelImage) -> dict[str, Any]:
    """All of an image but its name and its code."""
    log, tiling = image.print_log, image.contract.tiling
    slots = parameter_slots(image.params, len(image.tensor_maps), image.hidden)
    return {
        "format": image.format,
        "symbol": image.symbol,
        "key": f"{image.key:016x}",
        "params": [_write_param(param) for param in image.params],
        "tensor_maps": [request._asdict() for request in image.tensor_maps],
        "hidden": [{"dtype": param.dtype.name, "value": param.value} for param in image.hidden],
        "slots": slots,
        "contract": image.contract._asdict() | {"tiling": tiling and tiling._asdict()},
        "sites": [write_site(site) for site in image.sites],
        "print_log": log
        and {"position": log.position, "formats": [write_format(each) for each in log.formats]},
    }


def read_image(field: Field, name: str, code: bytes) -> KernelImage:
    symbol, key = field["symbol"], field["key"]
    symbol.require(_SYMBOL.fullmatch(symbol.text()), "must be an identifier")
    key.require(re.fullmatch("[0-9a-f]{16}", key.text()), "must be 16 hexadecimal digits")
    params = tuple(_read_param(item) for item in field["params"].items(most=_MAX_PARAMS))
    maps = tuple(_read_map(item, params) for item in field["tensor_maps"].items(most=_MAX_PARAMS))
    contract = _read_contract(field["contract"])
    hidden = _read_hidden(field.get("hidden", []), params, contract.tiling is not None)
    slots = [list(slot) for slot in parameter_slots(params, len(maps), hidden)]
    field["slots"].require(field["slots"].value == slots, "must be those of the parameters")
    return KernelImage(
        name=name,
        symbol=symbol.text(),
        format=field["format"].choice(("ptx", "cubin", "object")),
        code=code,
        params=params,
        tensor_maps=maps,
        contract=contract,
        sites=tuple(read_site(item) for item in field["sites"].items()),
        key=int(key.text(), 16),
        hidden=hidden,
        print_log=field["print_log"].optional(lambda log: _read_log(log, params)),
    )


def read_dim3(field: Field) -> Dim3:
    x, y, z = (length.integer(1, MAX_THREADS) for length in field.row(3))
    return x, y, z


def _write_param(param: Param) -> dict[str, Any]:
    if isinstance(param, ScalarParam):
        return {"name": param.name, "kind": "scalar", "dtype": param.dtype.name}
    spec = param.spec._asdict() | {"dtype": write_dtype(param.spec.dtype)}
    use = {"access": param.access, "written": param.written}
    return {
        "name": param.name,
        "kind": "list" if isinstance(param, ListParam) else "array",
        **spec,
        **use,
    }


def _read_param(field: Field) -> Param:
    name = field["name"].text()
    if (kind := field["kind"].choice(("scalar", "array", "list"))) == "scalar":
        return ScalarParam(name, read_number_type(field["dtype"], real=True).dtype)
    ndim = field["ndim"].integer(0, MAX_AXES)
    spec = ArraySpec(
        read_dtype(field["dtype"]),
        ndim,
        field["unit_axis"].optional(lambda axis: axis.integer(0, ndim - 1)),
        field["aligned"].flag(),
        field["narrow"].flag(),
    )
    access = field["access"].choice(("read", "mut", "disjoint"))
    return (ListParam if kind == "list" else ArrayParam)(
        name, spec, access, field["written"].flag()
    )


def _read_map(field: Field, params: Sequence[Param]) -> TensorMapParam:
    source = field["source"].integer(0, len(params) - 1)
    array = params[source]
    if not isinstance(array, ArrayParam):
        raise field["source"].error("must be the position of an array")
    ndim = array.spec.ndim
    axes = tuple(axis.integer(0, ndim - 1) for axis in field["axes"].row(ndim))
    box = tuple(length.integer() for length in field["box"].row(ndim))
    return TensorMapParam(source, axes, box, field["swizzle"].integer())


def _read_contract(field: Field) -> LaunchContract:
    return LaunchContract(
        block=field["block"].optional(read_dim3),
        cluster=field["cluster"].optional(read_dim3),
        index_dims=field["index_dims"].integer(0, 3),
        max_blocks=field["max_blocks"].optional(Field.integer),
        shared_bytes=field["shared_bytes"].integer(),
        cooperative=field["cooperative"].flag(),
        early_start=field["early_start"].flag(),
        grid_barrier=field["grid_barrier"].flag(),
        tiling=field.get("tiling", None).optional(_read_tiling),
    )


def _read_tiling(field: Field) -> Tiling:
    block = read_dim3(field["block"])
    field["block"].require(math.prod(block) <= MAX_THREADS, "has too many threads")
    return Tiling(read_dim3(field["tile"]), block)


_TYPES = {"float32": "f", "float64": "f", "bool": "b"}
_OPERAND_TYPES = {"float64": "f", "bool": "b"}
_I64 = -(2**63), 2**63 - 1


def _read_hidden(field: Field, params: Sequence[Param], is_tiled: bool) -> tuple[HiddenParam, ...]:
    geometry = LOGICAL_GEOMETRY if is_tiled else ()
    items = field.items(len(geometry), _MAX_PARAMS)
    count = len(items) - len(geometry)
    hidden = []
    for item in items[:count]:
        dtype = item["dtype"].choice(_TYPES)
        value, found = _read_expression(item["value"], params)
        item["value"].require(found == _TYPES[dtype], f"must give a {dtype}")
        hidden.append(HiddenParam(np.dtype(dtype), value))
    for item, param in zip(items[count:], geometry, strict=True):
        is_same = item["dtype"].value == "int64" and item["value"].value == list(param.value)
        item.require(is_same, "must be the logical geometry's")
    return *hidden, *geometry


def _read_expression(field: Field, params: Sequence[Param]) -> tuple[Expression, str]:
    """The expression, and its type as `Operation.types` spells that."""
    name = field.items(1)[0].choice(
        ("value", "length", "stride", "f64", "i64", "bool", *OPERATIONS)
    )
    if name == "f64":
        try:
            return (name, float.fromhex(field.row(2)[1].text()).hex()), "f"
        except (ValueError, OverflowError):
            raise field.error("must hold a float in hexadecimal") from None
    if name in ("i64", "bool"):
        return (name, field.row(2)[1].integer(*(_I64 if name == "i64" else (0, 1)))), name[0]
    if name not in OPERATIONS:
        quantity = _read_quantity(field, params)
        param = params[quantity.leaf]
        if isinstance(param, ArrayParam) or param.dtype.kind in "iu":
            return quantity, "i"
        field.require(param.dtype.name in _OPERAND_TYPES, "must be an integer, a bool or an f64")
        return quantity, _OPERAND_TYPES[param.dtype.name]
    types = OPERATIONS[name].types
    operands, found = zip(
        *(_read_expression(x, params) for x in field.row(len(types))[1:]), strict=True
    )
    if "T" in types:
        types = types.replace("T", found[types.index("T")])
    field.require("".join(found) == types[:-1], "has operands of the wrong types")
    return (name, *operands), types[-1]


def _read_quantity(field: Field, params: Sequence[Param]) -> Quantity:
    name, leaf, axis = field.row(3)
    kind = name.choice(
        ("value", "length", "stride", "pitch_alignment", "misalignment", "grid", "block")
    )
    if kind in ("grid", "block"):
        return Quantity(kind, leaf.integer(0, 0), axis.integer(0, 2))
    param = params[leaf.integer(0, len(params) - 1)]
    leaf.require(isinstance(param, ScalarParam) == (kind == "value"), f"has no {kind}")
    last = param.spec.ndim - 1 if isinstance(param, ArrayParam) and kind != "misalignment" else 0
    return Quantity(kind, leaf.value, axis.integer(0, last))


def read_shape_guard(field: Field, params: Sequence[Param]) -> ShapeGuard:
    """`params` are those of the call's own leaves."""
    terms = []
    for term in field["terms"].items(most=_MAX_TERMS):
        what, coefficient = term.row(2)
        quantity = _read_quantity(what, params)
        number: Any = params[quantity.leaf] if quantity.kind == "value" else None
        what.require(number is None or number.dtype.kind in "iu", "must be an integer")
        terms.append((quantity, coefficient.integer(-_MAX_FACTOR, _MAX_FACTOR)))
    return ShapeGuard(tuple(terms), field["constant"].integer(-_MAX_FACTOR, _MAX_FACTOR))


def _read_log(field: Field, params: Sequence[Param]) -> PrintLog:
    position = field["position"].integer(0, len(params) - 1)
    log = params[position]
    is_log = isinstance(log, ArrayParam) and log.spec == _LOG_SPEC
    field["position"].require(is_log, "must be that of an array of 64-bit words")
    return PrintLog(position, tuple(read_format(item) for item in field["formats"].items()))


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


_ARRAY_TEXT = "text"


def write_format(format: PrintFormat) -> dict[str, Any]:
    names = [number.name if number else _ARRAY_TEXT for number in map(number_type, format.values)]
    array = {} if format.array is None else {"array": write_dtype(format.array)}
    return {"template": format.template, "values": names, "to_stderr": format.to_stderr} | array


def read_format(field: Field) -> PrintFormat:
    items = field["values"].items()
    classes = tuple(
        str if item.value == _ARRAY_TEXT else read_number_type(item).cls for item in items
    )
    if (dtype := field.get("array", None).optional(read_dtype)) is not None:
        field["values"].require({*classes} <= {int}, "must be an array's lengths")
        template = field["template"].choice(("{!s}", "{!r}", "{!a}"))
        return PrintFormat(template, classes, array=dtype)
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
    """A format string for values like `samples`, checked to access none of their attributes."""
    template = field.text()
    try:
        for _, name, spec, _ in string.Formatter().parse(template):
            if name or _UNSAFE_SPEC.search(spec or ""):
                raise ValueError("a field has a name, or a width or a precision over 4 digits")
        template.format(*samples)
    except (TypeError, ValueError, IndexError) as error:
        raise field.error(f"cannot format its values: {error}") from None
    return template


_BUILTINS = {
    name: cls
    for name, cls in vars(builtins).items()
    if isinstance(cls, type) and issubclass(cls, BaseException)
}


def write_exception(cls: type[BaseException]) -> dict[str, Any]:
    known = [base for base in cls.__mro__ if _BUILTINS.get(base.__name__) is base]
    nearest = [base for base in known if sum(issubclass(other, base) for other in known) == 1]
    bases = [base.__name__ for base in nearest]
    return {"module": cls.__module__, "name": cls.__qualname__, "bases": bases}


def imported_class(module: str, name: str) -> type | None:
    """The class of that name, if its module has been imported."""
    found: Any = sys.modules.get(module)
    for part in name.split(".", 16):
        # Unlike `getattr`, this does not wake a lazy module.
        found = inspect.getattr_static(found, part, None)
    return found if issubclass(type(found), type) else None


def read_exception(field: Field) -> tuple[type[BaseException], bool]:
    """The class, and whether it is the real one rather than a stand-in."""
    module, name = field["module"].text(), field["name"].text()
    bases: Any = tuple(_BUILTINS[base.choice(_BUILTINS)] for base in field["bases"].items(1, 8))
    found: Any = imported_class(module, name)
    if found is not None and all(issubclass(found, base) for base in bases):
        return found, True
    try:
        return _stand_in(module, name, bases), False
    except (TypeError, ValueError) as error:
        raise field.error(f"is not an exception class: {error}") from None


@cache
def _stand_in(module: str, name: str, bases: Any) -> type[BaseException]:
    members = {
        "__module__": module,
        "__qualname__": name,
        # Pickling would otherwise import the module, to find the class by its name.
        "__reduce__": lambda self: (_unpickled, (module, name, bases, self.args)),
    }
    return type(name.rpartition(".")[2], bases, members)


def _unpickled(module: str, name: str, bases: Any, args: tuple[Any, ...]) -> BaseException:
    cls = _stand_in(module, name, bases)
    error = cls.__new__(cls)
    error.args = args
    return error
