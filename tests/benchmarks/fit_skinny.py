"""Refits the constants of `matmul/skinny_model.py`, as `fit_matmul.py` does the sm90 ones.

It times each skinny variant on drawn products, which needs a GPU and PyTorch.
"""

import argparse
import itertools
import random
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np

import oxide.runtime as rt
from drawn_products import products
from fit_matmul import TIMEOUT, device_info, least_squares, problem_of, run_variants
from oxide.kernels.matmul import skinny
from oxide.kernels.matmul.skinny_model import COSTS, Costs, Shape, describe, times
from workers import Worker

PRIOR = 0.15
"""The model has many constants, and few timings tell some of them apart."""


class Samples(NamedTuple):
    """The variants of one product, as the model takes them."""

    shape: Shape
    tilings: np.ndarray
    tiles_per_sm: np.ndarray
    nanoseconds: list[float]


def measure(
    count: int, seed: int, workers: Sequence[Worker]
) -> tuple[list[Samples], rt.DeviceInfo]:
    """The workers compile side by side, and then take turns."""
    device = workers[0].call(TIMEOUT, device_info)
    listed = ((p, [*skinny.options(problem_of(p, device))]) for p in products(random.Random(seed)))
    chosen = list(itertools.islice((each for each in listed if each[1]), count))

    def run(is_timed: bool, at: int) -> list[Samples]:
        found = []
        for product, options in chosen[at :: len(workers)]:
            _, names, shapes, configs = zip(*options, strict=True)
            tilings = [describe(c.micro, np.array(c.limits, float)[:, None]) for c in configs]
            splits = np.array([config.tiles_per_sm for config in configs])
            measured = workers[at].call(TIMEOUT, run_variants, product, names, is_timed)
            found.append(Samples(shapes[0], np.hstack(tilings), splits, measured))
        return found

    with ThreadPoolExecutor(len(workers)) as threads:
        list(threads.map(partial(run, False), range(len(workers))))
    return [each for at in range(len(workers)) for each in run(True, at)], device


def predict(samples: Sequence[Samples], device: rt.DeviceInfo, costs: Costs) -> np.ndarray:
    return np.concatenate([times(*each[:3], device, costs) for each in samples])


def report(samples: Sequence[Samples], device: rt.DeviceInfo) -> None:
    measured = np.concatenate([each.nanoseconds for each in samples])
    fitted = least_squares(partial(predict, samples, device), COSTS, measured, PRIOR)
    for name, old, new in zip(Costs._fields, COSTS, fitted, strict=True):
        print(f"{name}: float = {new:.3g}  # was {old:g}")
    for label, costs in ("present", COSTS), ("fitted", fitted):
        error = np.sqrt(np.mean(np.log(predict(samples, device, costs) / measured) ** 2))
        print(f"{label}: error {error:.1%} on {len(measured)} timings")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", type=int, default=100, help="how many to draw")
    parser.add_argument("--seed", type=int, default=100, help="any but the benchmark's own")
    parser.add_argument("--workers", type=int, default=12)
    options = parser.parse_args()
    workers = [Worker() for _ in range(options.workers)]
    try:
        measured = measure(options.shapes, options.seed, workers)
    finally:
        for worker in workers:
            worker.stop()
    report(*measured)


if __name__ == "__main__":
    main()
