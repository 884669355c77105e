"""Works round a fault of the assembler in CUDA 13.0, and so in the drivers of that time.

A store from a wider register should write its low bits. If a float instruction filled that
register, the assembler converts the float to an integer instead. Masking the register first hides
its origin. LLVM folds any such mask that it is given, so this edits the finished PTX.
"""

import re

_STORE = re.compile(
    r"^\t(?P<head>(?:@\S+\s+)?st\.[\w.:]*\.[bus](?P<bits>\d+)\s+\[[^\]]*\],)(?P<sources>[^;]*);",
    re.M,
)
_REGISTER = re.compile(r"%(rs|rd|r)\d+")
_WIDTHS = {"rs": 16, "r": 32, "rd": 64}


def mask_narrow_stores(ptx: str) -> str:
    return _STORE.sub(_masked, ptx)


def _masked(store: re.Match[str]) -> str:
    bits = int(store["bits"])
    masks: list[str] = []

    def low_bits(register: re.Match[str]) -> str:
        width, name = _WIDTHS[register[1]], f"low{len(masks)}"
        if width <= bits:
            return register[0]
        masks.append(
            f".reg .b{width} {name}; and.b{width} {name}, {register[0]}, {(1 << bits) - 1};"
        )
        return name

    sources = _REGISTER.sub(low_bits, store["sources"])
    return f"\t{{ {' '.join(masks)} {store['head']}{sources}; }}" if masks else store[0]
