"""Removing speckle from a video, with copies and compute overlapped: `python async_pipeline.py`.

Three asyncio tasks take clips in turn, each on a stream of its own. So one clip can be filtered
while the next goes to the GPU and the last comes back, and the event loop stays free meanwhile.
"""

import asyncio
import os

import numpy as np

import oxide.lang as ox
import oxide.runtime as rt

WORKERS = 3
WINDOW = [(down, across) for down in range(3) for across in range(3)]


@ox.kernel
def median_filter(clip: ox.Array, out: ox.Disjoint):
    frame, row, col = ox.index_3d()
    if frame < out.shape[0] and row < out.shape[1] and col < out.shape[2]:
        pixels = [clip[frame, row + down, col + across] for down, across in WINDOW]
        out[frame, row, col] = sorted(pixels)[len(pixels) // 2]


async def worker(jobs):
    with rt.Stream():  # It is current in this task alone.
        for source, target in jobs:
            clip, out = rt.empty(source.shape, source.dtype), rt.empty(target.shape, target.dtype)
            rt.copy_async(clip, source)
            median_filter.over(out.shape)(clip, out)
            await rt.copy_async(target, out)  # The only wait: the stream keeps the three in order.


async def despeckle(clips):
    """The filtered clips, less a border of one pixel. `clips` should be in pinned memory."""
    *counts, height, width = clips.shape
    results = rt.empty_pinned((*counts, height - 2, width - 2), clips.dtype)
    jobs = zip(clips, results, strict=True)  # One iterator, which the workers share.
    await asyncio.gather(*(worker(jobs) for _ in range(WORKERS)))
    return results


def is_median(result, clip):
    """Whether most of each window is at most the result, and most of it at least the result."""
    _, height, width = result.shape
    shifted = [clip[:, down : down + height, across : across + width] for down, across in WINDOW]
    below = sum((pixels <= result).view(np.uint8) for pixels in shifted)
    above = sum((pixels >= result).view(np.uint8) for pixels in shifted)
    return min(np.min(below), np.min(above)) > len(WINDOW) // 2


if __name__ == "__main__":
    full_size = rt.default_device().is_gpu and not os.environ.get("OXIDE_CHECK")
    shape = (12, 16, 1080, 1920) if full_size else (7, 2, 18, 32)
    # Only pinned memory can be copied while the host carries on. A decoder would write here.
    clips = rt.empty_pinned(shape, np.uint8)
    clips[...] = np.random.default_rng(0).integers(0, 256, shape, np.uint8)

    results = asyncio.run(despeckle(clips))
    assert all(map(is_median, results, clips))
    print(f"each pixel of {shape[0] * shape[1]} frames matches the median of its window")
