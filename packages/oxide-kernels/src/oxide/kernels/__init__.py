"""Tuned kernels behind NumPy's names: `import oxide.kernels as ok`."""

import sys

import oxide.runtime as rt
from oxide.kernels import random
from oxide.kernels.attention.api import attention
from oxide.kernels.conv.api import conv2d
from oxide.kernels.dispatch.frame import variants
from oxide.kernels.elementwise.api import map
from oxide.kernels.matmul.api import matmul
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
    sum,
    var,
)
from oxide.kernels.scan.api import cumprod, cumsum, scan

__all__ = [
    "Quantized",
    "all",
    "any",
    "argmax",
    "argmin",
    "attention",
    "conv2d",
    "cumprod",
    "cumsum",
    "dequantize",
    "layer_norm",
    "map",
    "matmul",
    "max",
    "mean",
    "min",
    "prod",
    "quantize",
    "random",
    "reduce",
    "rms_norm",
    "scan",
    "softmax",
    "sum",
    "var",
    "variants",
]

rt.untraced(sys.modules[__name__])
