"""Refits the constants of the matmul's cost model: `python fit_matmul.py [--json FILE]`.

It times every wgmma variant on drawn bf16 shapes, which needs a Hopper GPU and PyTorch, and prints
the constants for `Costs` in `matmul/cost_model.py`. `--load FILE` fits saved timings with no GPU.
"""

import argparse
import itertools
import json
import random
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import oxide.kernels as ok
import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.gemm.config import GemmConfig
from oxide.kernels.matmul.cost_model import COSTS, CostModel, Costs, Shape
from oxide.kernels.matmul.problem import Problem
from oxide.kernels.matmul.sm90 import Sm90Option, sm90_options
from rotation import rotated, sets_needed
from workers import Worker

TIMEOUT = 300
SECONDS = 0.01
"""For one worker's variants of one shape. Each still gets the timer's least number of rounds."""
PRIOR = 0.01
"""The pull towards the first guess, which holds any constant that the timings say nothing about."""


class Product(NamedTuple):
    """`a @ b`, where `b` is column-major if `is_transposed`."""

    m: int
    k: int
    n: int
    is_transposed: bool


class Sample(NamedTuple):
    """One variant's time on one product, with what the model knows of the two."""

    product: Product
    config: GemmConfig
    splits: int
    shape: Shape
    nanoseconds: float


def options_for(product: Product, device: rt.DeviceInfo) -> list[Sm90Option]:
    m, k, n, is_transposed = product
    b = rt.placeholder((n, k), ox.bf16).T if is_transposed else rt.placeholder((k, n), ox.bf16)
    return sm90_options(Problem.of(device, rt.placeholder((m, k), ox.bf16), b, 1, np.dtype(ox.f32)))


def predictor(samples: Sequence[Sample], sm_count: int):
    """A function from `Costs` to the model's time for each sample."""
    _, configs, splits, shapes, _ = zip(*samples, strict=True)
    shape = Shape(*(np.array(field).T for field in zip(*shapes, strict=True)))
    return partial(CostModel(configs, sm_count).times, shape, np.array(splits, float))


def fit(samples: Sequence[Sample], sm_count: int, guess: Costs = COSTS) -> Costs:
    """Least squares on the logarithms of the times, by Levenberg-Marquardt.

    The unknowns are logarithms too, which keeps the constants positive and on one scale.
    """
    predict, start = predictor(samples, sm_count), np.log(guess)
    measured = np.array([sample.nanoseconds for sample in samples])

    def residuals(x: np.ndarray) -> np.ndarray:
        return np.concatenate([np.log(predict(Costs(*np.exp(x))) / measured), PRIOR * (x - start)])

    x, damping, identity, h = start, 1.0, np.eye(len(start)), 1e-6
    for _ in range(100):
        errors = residuals(x)
        jacobian = np.array([(residuals(x + h * unit) - errors) / h for unit in identity]).T
        step = -np.linalg.solve(jacobian.T @ jacobian + damping * identity, jacobian.T @ errors)
        step /= max(np.abs(step).max(), 1)  # A longer one could overflow the p-norms.
        if np.linalg.norm(residuals(x + step)) < np.linalg.norm(errors):
            x, damping = x + step, damping / 3
        else:
            damping *= 4
    return Costs(*np.exp(x).tolist())


def quality(samples: Sequence[Sample], sm_count: int, costs: Costs) -> tuple[float, float]:
    """The RMS relative error, and the mean time lost by taking the variant predicted fastest."""
    predicted = predictor(samples, sm_count)(costs)
    measured = np.array([sample.nanoseconds for sample in samples])
    losses = []
    for product in {sample.product for sample in samples}:
        mine = np.array([sample.product == product for sample in samples])
        losses.append(measured[mine][predicted[mine].argmin()] / measured[mine].min() - 1)
    return float(np.sqrt(np.mean(np.log(predicted / measured) ** 2))), float(np.mean(losses))


def save(path: Path, samples: Sequence[Sample], sm_count: int) -> None:
    rows = [sample._replace(config=astuple(sample.config)) for sample in samples]
    path.write_text(json.dumps({"sm_count": sm_count, "samples": rows}), encoding="utf-8")


def load(path: Path) -> tuple[list[Sample], int]:
    saved = json.loads(path.read_text(encoding="utf-8"))
    return [
        Sample(Product(*product), GemmConfig(*config), splits, Shape(*shape), nanoseconds)
        for product, config, splits, shape, nanoseconds in saved["samples"]
    ], saved["sm_count"]


def draw(count: int, seed: int) -> tuple[list[Product], rt.DeviceInfo]:
    """In a worker: products as the `matmul_drawn` benchmark draws them, and the GPU."""
    from bench_matmul_drawn import shapes

    chance = random.Random(seed)
    drawn = itertools.islice(shapes(chance), count)
    return [Product(*shape, chance.random() < 0.5) for shape in drawn], rt.default_device().info


def run_variants(product: Product, names: Sequence[str], is_timed: bool) -> list[float]:
    """In a worker: compile the variants, or give the nanoseconds of each."""
    import torch

    from bench_matmul import operands
    from timing import interleave

    sets = [operands(product[:3], product.is_transposed, torch.bfloat16)]
    if is_timed:
        (a, b, c), l2_bytes = sets[0], torch.cuda.get_device_properties(0).L2_cache_size
        count = sets_needed(a.nbytes + b.nbytes, c.nbytes, l2_bytes)
        sets += ([x.clone() for x in sets[0]] for _ in range(count - 1))
    calls = [
        rotated([partial(ok.matmul, a, b, out=c, variant=name) for a, b, c in sets])
        for name in names
    ]
    for call in calls * len(sets):
        call()
    rt.synchronize()
    return [timing.seconds * 1e9 for timing in interleave(calls, SECONDS)] if is_timed else []


def measure(count: int, seed: int, workers: Sequence[Worker]) -> tuple[list[Sample], int]:
    """Each worker compiles its own share of the variants. They then take turns on each product."""
    products, device = workers[0].call(TIMEOUT, draw, count, seed)

    def run(at: int, product: Product, is_timed: bool) -> list[Sample]:
        mine = [
            option
            for option in options_for(product, device)
            if zlib.crc32(option.name.encode()) % len(workers) == at
        ]
        names = [option.name for option in mine]
        times = workers[at].call(TIMEOUT, run_variants, product, names, is_timed) if mine else []
        return [
            Sample(product, option.config, option.splits, option.shape, time)
            for option, time in zip(mine, times, strict=False)
        ]

    with ThreadPoolExecutor(len(workers)) as threads:
        list(threads.map(lambda at: [run(at, p, False) for p in products], range(len(workers))))
    turns = itertools.product(products, range(len(workers)))
    return [sample for product, at in turns for sample in run(at, product, True)], device.sm_count


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", type=int, default=40, help="how many to draw")
    parser.add_argument("--seed", type=int, default=1, help="the benchmark's own is 0")
    parser.add_argument("--workers", type=int, default=12)
    parser.add_argument("--json", type=Path, help="save the timings here")
    parser.add_argument("--load", type=Path, help="fit these saved timings")
    options = parser.parse_args(argv)
    workers = [Worker() for _ in range(options.workers)]
    try:
        if options.load:
            samples, sm_count = load(options.load)
        else:
            samples, sm_count = measure(options.shapes, options.seed, workers)
    finally:
        for worker in workers:
            worker.stop()
    if options.json:
        save(options.json, samples, sm_count)
    fitted = fit(samples, sm_count)
    for name, old, new in zip(Costs._fields, COSTS, fitted, strict=True):
        print(f"{name}: float = {new:.4g}  # was {old:g}")
    for label, costs in ("present", COSTS), ("fitted", fitted):
        error, loss = quality(samples, sm_count, costs)
        print(f"{label}: error {error:.1%} on {len(samples)} timings, choices lose {loss:.1%}")


if __name__ == "__main__":
    main()
