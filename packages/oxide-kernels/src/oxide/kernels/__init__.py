"""Tuned kernels behind NumPy's names: `import oxide.kernels as ok`."""

from oxide.kernels.calling import variants
from oxide.kernels.matmul.dispatch import matmul
from oxide.kernels.reduction.custom import reduce
from oxide.kernels.reduction.functions import (
    all,
    any,
    argmax,
    argmin,
    max,
    mean,
    min,
    prod,
    sum,
    var,
)
from oxide.kernels.scan.dispatch import cumprod, cumsum, scan

__all__ = [
    "all",
    "any",
    "argmax",
    "argmin",
    "cumprod",
    "cumsum",
    "matmul",
    "max",
    "mean",
    "min",
    "prod",
    "reduce",
    "scan",
    "sum",
    "var",
    "variants",
]
