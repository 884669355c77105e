"""Monte Carlo prices of three call options: `python option_pricer.py`.

Each thread follows one possible year of a share's price, with its own stream of random numbers.
What an option pays for that year is a plain function, which is compiled into the kernel.
"""

import math
import os
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

import oxide.kernels as ok
import oxide.lang as ox
import oxide.runtime as rt

WEEKS = 52


class Market(NamedTuple):
    spot: float
    rate: float
    volatility: float


def weekly_prices(market, generator):
    """A year of geometric Brownian motion, in f32."""
    spot, rate, volatility = map(ox.f32, market)
    drift, spread = (rate - volatility**2 / 2) / WEEKS, volatility / math.sqrt(WEEKS)
    growth = 0.0
    for _ in range(WEEKS):
        growth += drift + spread * generator.normal()
        yield spot * math.exp(growth)


def last(prices):
    final = 0.0
    for price in prices:
        final = price
    return final


def geometric_mean(prices):
    return math.exp(sum(math.log(price) for price in prices) / WEEKS)


def mean(prices):
    return sum(prices) / WEEKS


@ox.kernel
def simulate(market: Market, settle, strike: ox.f32, seed: int, payoffs: ox.Disjoint):
    i = ox.index()
    if i < len(payoffs):
        prices = weekly_prices(market, ox.random.Philox(seed, stream=i))
        payoffs[i] = max(settle(prices) - strike, 0)


def estimate(market, settle, strike, paths, seed=0):
    """The price of a call on `settle(prices)`, and its standard error."""
    payoffs, discount = rt.empty(paths, ox.f32), math.exp(-market.rate)
    simulate.over(paths)(market, settle, strike, seed, payoffs)
    return discount * ok.mean(payoffs).item(), discount * math.sqrt(ok.var(payoffs).item() / paths)


def closed_form(market, strike, times):
    """Black and Scholes's formula, for a call on the geometric mean of the prices at `times`."""
    spot, rate, volatility = market
    centre = math.log(spot) + (rate - volatility**2 / 2) * np.mean(times)
    width = volatility * math.sqrt(np.minimum.outer(times, times).mean())
    margin, cdf = (centre - math.log(strike)) / width, NormalDist().cdf
    expected = math.exp(centre + width**2 / 2) * cdf(margin + width) - strike * cdf(margin)
    return math.exp(-rate) * expected


if __name__ == "__main__":
    full_size = rt.default_device().is_gpu and not os.environ.get("OXIDE_CHECK")
    paths = 2**22 if full_size else 2**14
    market, strike = Market(spot=100.0, rate=0.05, volatility=0.2), 100.0
    every_week = np.arange(1, WEEKS + 1) / WEEKS

    for name, settle, times in [
        ("European", last, [1.0]),
        ("geometric Asian", geometric_mean, every_week),
    ]:
        price, error = estimate(market, settle, strike, paths)
        exact = closed_form(market, strike, times)
        np.testing.assert_allclose(price, exact, atol=4 * error)
        print(f"{name}: {price:.3f} +- {error:.3f}, which matches the formula's {exact:.3f}")
    price, error = estimate(market, mean, strike, paths)
    print(f"arithmetic Asian: {price:.3f} +- {error:.3f}, for which there is no formula")
