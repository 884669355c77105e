"""How types, constants and strings are spelled in LLVM's text."""

import struct

from oxide import ir

_FLOATS = {ir.F32: "float", ir.F64: "double"}


def scalar_type(type: ir.Type) -> str:
    """Narrow floats travel as their bits, so neither back end depends on LLVM's support of them."""
    return _FLOATS.get(type) or f"i{type.bits}"


def suffix(type: ir.Type) -> str:
    """The type as the name of an overloaded intrinsic spells it."""
    return type.name if type in _FLOATS else f"i{type.bits}"


def number(type: ir.Type, value: int | float) -> str:
    if type is ir.F32:
        (value,) = struct.unpack("f", struct.pack("f", value))
    if type in _FLOATS:
        return "0x" + struct.pack(">d", value).hex()
    if type is ir.BOOL:
        return "true" if value else "false"
    return str(int(value))


def string(text: str) -> str:
    plain = (chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:02X}" for b in text.encode())
    return f'"{"".join(plain)}"'
