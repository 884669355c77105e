"""Refits the constants of the matmul's cost model: `python fit_matmul.py [--json FILE]`.

It times the sm90 kernel's variants on drawn shapes, which needs a Hopper GPU and PyTorch, and
prints the constants for `Costs` in `matmul/sm90_costs.py`. `--load FILE` fits saved timings.
"""

import argparse
import itertools
import json
import random
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import oxide.kernels as ok
import oxide.lang as ox
import oxide.runtime as rt
from drawn_products import Product, products
from oxide.kernels.dispatch.dtypes import accumulator_dtype
from oxide.kernels.gemm.config import GemmConfig
from oxide.kernels.gemm.layouts import oriented, transposed
from oxide.kernels.matmul.cost_model import CostModel, OperandShape, Shape
from oxide.kernels.matmul.problem import Problem
from oxide.kernels.matmul.sm90 import Sm90Option, sm90_options
from oxide.kernels.matmul.sm90_costs import COSTS, Costs
from rotation import rotated, sets_needed
from workers import Worker

TIMEOUT = 300
SECONDS = 0.01
"""For one worker's variants of one shape. Each still gets the timer's least number of rounds."""
MIN_LENGTH = 16
"""Other kernels have the products with a shorter one."""
DTYPES = "f16", "bf16", "f64"
PRIOR = 0.01
"""The pull towards the first guess, which holds any constant that the timings say nothing about."""


class Sample(NamedTuple):
    """One variant's time on one product, with what the model knows of the two."""

    product: Product
    config: GemmConfig
    splits: int
    shape: Shape
    nanoseconds: float


def problem_of(product: Product, device: rt.DeviceInfo) -> Problem:
    name, layout, batch, m, k, n = product
    dtype = np.dtype(getattr(ox, name))

    def operand(order: str, *shape: int) -> rt.ArrayView:
        x = rt.placeholder((*[batch] * (batch > 1), *oriented(order, *shape)), dtype)
        return x if order == "C" else transposed(x)

    a, b = operand(layout[0], m, k), operand(layout[1], k, n)
    return Problem.of(device, a, b, batch, accumulator_dtype(dtype))


def options_for(product: Product, device: rt.DeviceInfo) -> list[Sm90Option]:
    return sm90_options(problem_of(product, device))


def columns(rows: Sequence[tuple]) -> tuple:
    """Named tuples as one, with an array for each number."""
    fields = zip(*rows, strict=True)
    return type(rows[0])(*(columns(x) if isinstance(x[0], tuple) else np.array(x) for x in fields))


def predictor(samples: Sequence[Sample], sm_count: int):
    """A function from `Costs` to the model's time for each sample."""
    _, configs, splits, shapes, _ = zip(*samples, strict=True)
    return partial(CostModel(configs, sm_count).times, columns(shapes), np.array(splits, float))


def fit(samples: Sequence[Sample], sm_count: int, guess: Costs = COSTS) -> Costs:
    measured = np.array([sample.nanoseconds for sample in samples])
    return least_squares(predictor(samples, sm_count), guess, measured)


def least_squares(predict: Callable, guess: tuple, measured: np.ndarray, prior: float = PRIOR):
    """Constants like `guess` that fit the logarithms of the times, by Levenberg-Marquardt.

    The unknowns are logarithms too, which keeps the constants positive and on one scale.
    """
    costs, start = type(guess), np.log(guess)

    def residuals(x: np.ndarray) -> np.ndarray:
        return np.concatenate([np.log(predict(costs(*np.exp(x))) / measured), prior * (x - start)])

    x, damping, identity, h = start, 1.0, np.eye(len(start)), 1e-6
    for _ in range(100):
        errors = residuals(x)
        jacobian = np.array([(residuals(x + h * unit) - errors) / h for unit in identity]).T
        step = -np.linalg.solve(jacobian.T @ jacobian + damping * identity, jacobian.T @ errors)
        step /= max(np.abs(step).max(), 1)  # A longer one could overflow the p-norms.
        if np.abs(step).max() < 1e-4:
            break
        if np.linalg.norm(residuals(x + step)) < np.linalg.norm(errors):
            x, damping = x + step, damping / 3
        else:
            damping *= 4
    return costs(*np.exp(x).tolist())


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
    rows = [sample._replace(config=asdict(sample.config)) for sample in samples]
    path.write_text(json.dumps({"sm_count": sm_count, "samples": rows}), encoding="utf-8")


def load(path: Path) -> tuple[list[Sample], int]:
    saved = json.loads(path.read_text(encoding="utf-8"))

    def shape(fields: list) -> Shape:
        return Shape(*(OperandShape(*x) if isinstance(x, list) else x for x in fields))

    return [
        Sample(Product(*product), GemmConfig(**config), splits, shape(fields), nanoseconds)
        for product, config, splits, fields, nanoseconds in saved["samples"]
    ], saved["sm_count"]


def drawn(count: int, seed: int) -> list[Product]:
    """As the `matmul_drawn` benchmark draws them, but only those that suit the sm90 kernel."""
    all_kinds = products(random.Random(seed))
    suited = (x for x in all_kinds if x.dtype in DTYPES and min(x.m, x.k, x.n) >= MIN_LENGTH)
    return list(itertools.islice(suited, count))


def device_info() -> rt.DeviceInfo:
    """In a worker."""
    return rt.default_device().info


def run_variants(product: Product, names: Sequence[str], is_timed: bool) -> list[float]:
    """In a worker: compile the variants, or give the nanoseconds of each."""
    import torch

    from bench_matmul_drawn import operands
    from timing import MAX_BATCH, interleave

    sets = [operands(product)]
    if is_timed:
        (a, b, c), l2_bytes = sets[0], torch.cuda.get_device_properties(0).L2_cache_size
        count = min(sets_needed(a.nbytes + b.nbytes, c.nbytes, l2_bytes), MAX_BATCH)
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
    chosen, device = drawn(count, seed), workers[0].call(TIMEOUT, device_info)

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
        list(threads.map(lambda at: [run(at, p, False) for p in chosen], range(len(workers))))
    turns = itertools.product(chosen, range(len(workers)))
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
