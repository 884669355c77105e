"""A cloud of stars that collapses under its own gravity: `python nbody.py`.

Every star pulls on every other. A block fetches the stars into shared memory a batch at a time,
and a generator hides that, so each kernel is a plain loop over the stars.
"""

import os
from dataclasses import dataclass

import numpy as np

import oxide.lang as ox
import oxide.runtime as rt

BLOCK = 256
SOFTENING = 0.1  # Stars are blurred over this distance, so a close pass stays finite.


@dataclass(frozen=True)
class Vector:
    x: ox.f32
    y: ox.f32
    z: ox.f32

    def __iter__(self):
        yield from (self.x, self.y, self.z)

    def __add__(self, other):
        return Vector(self.x + other.x, self.y + other.y, self.z + other.z)

    def __sub__(self, other):
        return Vector(self.x - other.x, self.y - other.y, self.z - other.z)

    def __mul__(self, factor):
        return Vector(self.x * factor, self.y * factor, self.z * factor)


def vector(row):
    return Vector(row[0], row[1], row[2])


def closeness(apart):
    """One over the softened distance."""
    return ox.rsqrt(SOFTENING**2 + apart.x**2 + apart.y**2 + apart.z**2)


def every_star(positions, masses):
    """Each position and mass. The whole block must loop over them together."""
    places, weights = ox.shared(BLOCK, Vector), ox.shared(BLOCK, ox.f32)
    for first in range(0, len(masses), BLOCK):
        mine = first + ox.block.rank
        exists = mine < len(masses)  # The last batch is filled up with stars of no mass.
        places[ox.block.rank] = vector(positions[mine if exists else 0])
        weights[ox.block.rank] = masses[mine] if exists else 0
        ox.block.sync()
        for k in range(BLOCK):
            yield places[k], weights[k]
        ox.block.sync()


@ox.kernel(block=BLOCK)
def kick(positions: ox.Array, masses: ox.Array, velocities: ox.Disjoint, time: ox.f32):
    i = ox.index()
    here = vector(positions[min(i, len(masses) - 1)])  # A spare thread still helps to fetch.
    pull = Vector(ox.f32(0), ox.f32(0), ox.f32(0))
    for there, mass in every_star(positions, masses):
        near = closeness(there - here)
        pull += (there - here) * (mass * near * near * near)
    if i < len(masses):
        velocities[i] = tuple(vector(velocities[i]) + pull * time)


@ox.kernel
def drift(positions: ox.Disjoint, velocities: ox.Array, time: ox.f32):
    i = ox.index()
    if i < len(positions):
        positions[i] = tuple(vector(positions[i]) + vector(velocities[i]) * time)


@ox.kernel(block=BLOCK)
def potential(positions: ox.Array, masses: ox.Array, out: ox.Disjoint):
    i = ox.index()
    here = vector(positions[min(i, len(masses) - 1)])
    depth = sum(mass * closeness(there - here) for there, mass in every_star(positions, masses))
    if i < len(masses):
        out[i] = masses[i] / SOFTENING - depth  # Less the star's own part.


def advance(stars, steps, time_step):
    """Leapfrog integration. The host's arrays stay on the device until the last step."""
    with rt.lend(stars) as (positions, velocities, masses):
        for _ in range(steps):
            drift.over(len(masses))(positions, velocities, time_step / 2)
            kick.over(len(masses))(positions, masses, velocities, time_step)
            drift.over(len(masses))(positions, velocities, time_step / 2)


def energies(stars):
    """The kinetic and the potential energy."""
    positions, velocities, masses = stars
    potentials = np.empty_like(masses)
    potential.over(len(masses))(positions, masses, potentials)
    return np.array([np.square(velocities).sum(axis=1), potentials], np.float64) @ masses / 2


if __name__ == "__main__":
    full_size = rt.default_device().is_gpu and not os.environ.get("OXIDE_CHECK")
    count, steps = (100_000, 200) if full_size else (300, 20)
    rng = np.random.default_rng(0)
    positions = rng.normal(0, 0.5, (count, 3)).astype(np.float32)
    masses = rng.uniform(0, 2 / count, count).astype(np.float32)
    stars = positions, np.zeros_like(positions), masses

    _, at_rest = energies(stars)
    advance(stars, steps, time_step=0.5 / steps)
    gained, remaining = energies(stars)
    assert gained > 0.01, "the stars should be falling"
    np.testing.assert_allclose(gained, at_rest - remaining, rtol=1e-3)
    print(f"{count} stars gained {gained:.4f} of kinetic energy, which matches the potential lost")
