"""ok.conv2d in f32 against cuDNN without tf32, on common layers and on layers drawn at random.

`OXIDE_FUZZ_SEED` draws others.
"""

import itertools
import math
import os
import random
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch.nn.functional import conv2d

import oxide.kernels as ok
from harness import DEVICE, Baseline, Case

DRAWN, SEED = 6, 9137
FORMATS = {"NCHW": torch.contiguous_format, "NHWC": torch.channels_last}
PRODUCTS, MAX_ELEMENTS = (2**24, 2**34), 2**26


class Layer(NamedTuple):
    format: str
    images: int
    side: int
    channels: int
    filters: int
    taps: int
    stride: int = 1
    dilation: int = 1

    @property
    def pixels(self) -> int:
        """On a side of the output."""
        return (self.side - 1) // self.stride + 1

    def __str__(self) -> str:
        dilated = f", dilated by {self.dilation}" * (self.dilation > 1)
        return (
            f"{self.format}, {self.taps} x {self.taps} by {self.stride}{dilated} of {self.images} x"
            f" {self.side} x {self.side}, {self.channels} to {self.filters} channels"
        )


def layers(chance: random.Random) -> Iterator[Layer]:
    """Each length is uniform in its logarithm. Half have their channels in multiples of 8."""

    def length(least: int, most: int, unit: int = 1) -> int:
        n = 2 ** chance.uniform(math.log2(least), math.log2(most))
        return round(n / unit) * unit if n > unit else round(n)

    while True:
        unit, taps = chance.choice([1, 8]), chance.choice([1, 3, 3, 3, 5, 7])
        lengths = length(1, 256), length(7, 1024), length(1, 1024, unit), length(1, 1024, unit)
        stride, dilation = chance.choice([(1, 1), (1, 1), (1, 1), (2, 1), (2, 1), (1, 2)])
        layer = Layer(chance.choice([*FORMATS]), *lengths, taps, stride, dilation)
        outputs = layer.images * layer.pixels**2 * layer.filters
        fits = max(outputs, layer.images * layer.side**2 * layer.channels) <= MAX_ELEMENTS
        if fits and PRODUCTS[0] <= outputs * layer.channels * taps**2 <= PRODUCTS[1]:
            yield layer


def case(layer: Layer) -> Case:
    torch.backends.cudnn.benchmark = True  # It tries its kernels, and keeps the fastest.
    torch.backends.cudnn.allow_tf32 = False

    def normal(count: int, channels: int, side: int) -> torch.Tensor:
        values = torch.randn(count, channels, side, side, device=DEVICE)
        return values.contiguous(memory_format=FORMATS[layer.format])

    _, images, side, channels, filters, taps, stride, dilation = layer
    x, w = normal(images, channels, side), normal(filters, channels, taps)
    out = normal(images, filters, layer.pixels)
    options = {"stride": stride, "padding": taps // 2 * dilation, "dilation": dilation}

    def reference() -> tuple[torch.Tensor, float]:
        # cuDNN would spend time on trials. The tolerance has room for its Winograd and its FFT.
        with torch.backends.cudnn.flags(enabled=False):
            return conv2d(x.double(), w.double(), **options), 2**-12 * w[0].numel() ** 0.5

    return Case(
        name=str(layer),
        work=2 * out.numel() * w[0].numel(),
        unit="TFLOP/s",
        oxide=lambda: ok.conv2d(x, w, out=out, **options),
        baselines=[
            Baseline("cuDNN", partial(conv2d, x, w, **options), 1.0, allocates=True, tunes=True)
        ],
        inputs=[x, w],
        out=out,
        expected=reference,
        seconds=0.05,
        device_only=True,
    )


LAYERS = [
    Layer("NCHW", 16, 1024, 1, 1, 3),
    Layer("NCHW", 64, 224, 3, 64, 7, 2),
    Layer("NCHW", 64, 56, 64, 64, 3),
    Layer("NHWC", 64, 28, 128, 128, 3),
    Layer("NHWC", 64, 28, 256, 256, 3, 2),
    Layer("NCHW", 64, 14, 1024, 256, 1),
]
_chance = random.Random(int(os.environ.get("OXIDE_FUZZ_SEED", SEED)))
CASES = [partial(case, each) for each in [*LAYERS, *itertools.islice(layers(_chance), DRAWN)]]
