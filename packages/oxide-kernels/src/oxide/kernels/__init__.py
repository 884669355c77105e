"""Tuned kernels behind NumPy's names: `import oxide.kernels as ok`.

Each family is imported when one of its names is first used. Only matmul is imported at once: most
programs call it, and conv and attention are built on its parts.
"""

import importlib
from typing import TYPE_CHECKING

import oxide.runtime as rt
from oxide.kernels.dispatch.frame import variants
from oxide.kernels.matmul.api import matmul

__all__ = [
    "Quantized",
    "all",
    "any",
    "argmax",
    "argmin",
    "argsort",
    "attention",
    "bincount",
    "block_sort",
    "conv2d",
    "cumprod",
    "cumsum",
    "dequantize",
    "grouped_matmul",
    "histogram",
    "layer_norm",
    "map",
    "matmul",
    "max",
    "mean",
    "min",
    "nonzero",
    "prod",
    "quantize",
    "random",
    "reduce",
    "rms_norm",
    "scan",
    "searchsorted",
    "segmented_reduce",
    "select",
    "softmax",
    "sort",
    "sum",
    "take",
    "topk",
    "unique",
    "var",
    "variants",
]

_IMPORTED_ON_USE = {
    "attention.api": ("attention",),
    "collective.merge_sort": ("block_sort",),
    "conv.api": ("conv2d",),
    "elementwise.api": ("map",),
    "histograms.api": ("bincount", "histogram"),
    "matmul.grouped": ("grouped_matmul",),
    "norms.api": ("layer_norm", "rms_norm", "softmax"),
    "quantizing.api": ("dequantize", "quantize"),
    "quantizing.record": ("Quantized",),
    "random": ("random",),
    "reduction.api": (
        *("all", "any", "argmax", "argmin", "max", "mean"),
        *("min", "prod", "reduce", "segmented_reduce", "sum", "var"),
    ),
    "scan.api": ("cumprod", "cumsum", "scan"),
    "selection.api": ("nonzero", "searchsorted", "select", "take", "unique"),
    "sorting.api": ("argsort", "sort"),
    "top_k.api": ("topk",),
}
_HOMES = {name: home for home, names in _IMPORTED_ON_USE.items() for name in names}

if TYPE_CHECKING:
    from oxide.kernels import random
    from oxide.kernels.attention.api import attention
    from oxide.kernels.collective.merge_sort import block_sort
    from oxide.kernels.conv.api import conv2d
    from oxide.kernels.elementwise.api import map
    from oxide.kernels.histograms.api import bincount, histogram
    from oxide.kernels.matmul.grouped import grouped_matmul
    from oxide.kernels.norms.api import layer_norm, rms_norm, softmax
    from oxide.kernels.quantizing.api import dequantize, quantize
    from oxide.kernels.quantizing.record import Quantized
    from oxide.kernels.reduction.api import (
        all,
        any,
        argmax,
        argmin,
        max,
        mean,
        min,
        prod,
        reduce,
        segmented_reduce,
        sum,
        var,
    )
    from oxide.kernels.scan.api import cumprod, cumsum, scan
    from oxide.kernels.selection.api import nonzero, searchsorted, select, take, unique
    from oxide.kernels.sorting.api import argsort, sort
    from oxide.kernels.top_k.api import topk
else:
    # The first import of a package binds its name here, which would hide a function of that name.
    for _name in ("attention", "scan"):
        importlib.import_module(f"{__name__}.{_name}")
        globals().pop(_name, None)

    @rt.untraced
    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        home = importlib.import_module(f"{__name__}.{_HOMES[name]}")
        value = home if name == _HOMES[name] else getattr(home, name)
        return globals().setdefault(name, rt.untraced(value))


def __dir__() -> list[str]:
    return [*{*globals(), *__all__}]


for _name in {*__all__} - {*_HOMES}:
    rt.untraced(globals()[_name])
