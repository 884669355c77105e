"""ok.conv2d against cuDNN, on each of ResNet-50's layers, in f16 with the channels last."""

from functools import partial

import torch
from torch.nn.functional import conv2d

import oxide.kernels as ok
from harness import Baseline, Case

IMAGES = 128
MEDIAN_TARGETS = {"cuDNN": 0.8}


def _layers() -> list[tuple[int, int, int, int, int]]:
    """The image's side, the channels, the filters, the taps on a side, and the stride."""
    layers, side, channels = [(224, 3, 64, 7, 2)], 56, 64
    for width, stride in ((64, 1), (128, 2), (256, 2), (512, 2)):
        layers += [(side, channels, width, 1, 1), (side, channels, 4 * width, 1, stride)]
        layers += [(side, width, width, 3, stride)]
        side, channels = side // stride, 4 * width
        layers += [(side, width, channels, 1, 1), (side, channels, width, 1, 1)]
        layers += [(side, width, width, 3, 1)]
    return list(dict.fromkeys(layers))


LAYERS = _layers()


def _random(*shape: int) -> torch.Tensor:
    values = torch.randn(shape, device="cuda", dtype=torch.float16)
    return values.contiguous(memory_format=torch.channels_last)


def layer(side: int, channels: int, filters: int, taps: int, stride: int) -> Case:
    torch.backends.cudnn.benchmark = True  # It tries its kernels, and keeps the fastest.
    x, w = _random(IMAGES, channels, side, side), _random(filters, channels, taps, taps)
    options = {"stride": stride, "padding": taps // 2}
    # cuDNN would spend time on trials, and might choose a less exact algorithm.
    with torch.backends.cudnn.flags(enabled=False):
        expected = conv2d(x.float(), w.float(), **options)
    out, theirs = _random(*expected.shape), partial(conv2d, x, w, **options)
    conv2d(x[:1], w, **options)  # Loads cuDNN's kernels, but settles nothing for the whole batch.
    return Case(
        name=f"{taps} x {taps} by {stride} of {side} x {side}, {channels} to {filters} channels",
        work=2 * out.numel() * w[0].numel(),
        unit="TFLOP/s",
        oxide=lambda: ok.conv2d(x, w, out=out, **options),
        baselines=[Baseline("cuDNN", theirs, None, allocates=True, tunes=True)],
        inputs=[x, w],
        out=out,
        expected=expected,
        rtol=2**-10,
        atol=2**-13 * w[0].numel() ** 0.5,
    )


CASES = [partial(layer, *each) for each in LAYERS]
