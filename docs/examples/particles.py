"""A small crystal that is shot into a large one: `python particles.py [--plot particles.png]`.

This is molecular dynamics with Lennard-Jones forces. A thread owns one atom, and computes with its
rows of the arrays as NumPy's vectors. The same kernels work in three dimensions, given such rows.
"""

import argparse
import os

import numpy as np

import oxide.lang as ox
import oxide.runtime as rt

SPACING = 2 ** (1 / 6)  # Two atoms at this distance neither attract nor repel.
REACH = 3.0  # Beyond this distance the force is negligible.
SPEED = 5.0
TIME_STEP = 0.004


def shortest(apart, box):
    """The box wraps round, so this is the way to the nearest copy of the other atom."""
    return apart - box * np.round(apart / box)


@ox.kernel
def kick(positions: ox.Array, box: ox.f32, velocities: ox.Disjoint):
    i = ox.index()
    if i < len(velocities):
        force = np.zeros_like(positions[i])
        for other in positions:
            apart = shortest(positions[i] - other, box)
            squared = apart @ apart
            if 0 < squared < REACH**2:
                sixth = 1 / (squared * squared * squared)
                force += 24 * sixth * (2 * sixth - 1) / squared * apart
        velocities[i] += TIME_STEP * force


@ox.kernel
def drift(positions: ox.Disjoint, box: ox.f32, velocities: ox.Array):
    i = ox.index()
    if i < len(positions):
        positions[i] = shortest(positions[i] + TIME_STEP / 2 * velocities[i], box)


def advance(positions, velocities, box, steps):
    """The atoms after some steps of leapfrog integration."""
    positions, velocities = rt.asarray(positions).copy(), rt.asarray(velocities).copy()
    for _ in range(steps):
        for kernel in (drift, kick, drift):
            kernel.over(len(positions))(positions, box, velocities)
    return positions.to_numpy(), velocities.to_numpy()


def crystal(radius):
    """A disc of a triangular lattice."""
    span = np.arange(-2 * radius, 2 * radius + 1)
    points = np.stack(np.meshgrid(span, span), -1).reshape(-1, 2) @ [[1, 0], [0.5, 0.75**0.5]]
    return SPACING * points[np.linalg.norm(points, axis=1) <= radius + 0.01]


def collision(radius):
    target, bullet = crystal(radius), crystal(radius // 3)
    start = SPACING * np.array([-(radius + radius // 3 + 1.5), 0.3 * radius])
    velocities = np.zeros((len(target) + len(bullet), 2), np.float32)
    velocities[len(target) :, 0] = SPEED
    return np.concatenate((target, bullet + start)).astype(np.float32), velocities


def energies(positions, velocities, box):
    """The kinetic and the potential energy, by NumPy on the host."""
    potential = 0.0
    for i, atom in enumerate(positions.astype(float)):
        sixths = (
            np.minimum(np.linalg.norm(shortest(positions[:i] - atom, box), axis=1), REACH) ** -6
        )
        potential += 4 * np.sum(sixths**2 - sixths - (REACH**-12 - REACH**-6))
    return np.square(velocities, dtype=float).sum() / 2, potential


def plot(states, box, steps_between, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 2.1), layout="constrained")
    for number, axes in enumerate(figure.subplots(1, len(states))):
        positions, velocities = states[number]
        speeds = np.linalg.norm(velocities, axis=1)
        dots = axes.scatter(*positions.T, (130 / box) ** 2, speeds, lw=0, vmin=0, vmax=SPEED)
        axes.set(xlim=(-box / 2, box / 2), ylim=(-box / 2, box / 2), xticks=[], yticks=[])
        axes.set(title=f"step {number * steps_between}", aspect=1)
    figure.colorbar(dots, label="speed")
    figure.savefig(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", metavar="FILE", help="draw the atoms here, with matplotlib")
    options = parser.parse_args()

    radius = 3 if os.environ.get("OXIDE_CHECK") else 36 if rt.default_device().is_gpu else 12
    box, steps = 5.0 * radius, 25 * radius
    states = [collision(radius)]
    for _ in range(3):
        positions, velocities = states[-1]
        states.append(advance(positions, velocities, box, steps))
    (kinetic, potential), (remaining, raised) = (energies(p, v, box) for p, v in states[::3])
    assert remaining < 0.9 * kinetic, "the impact should have broken bonds"
    np.testing.assert_allclose(raised - potential, kinetic - remaining, rtol=0.01)
    print(f"{len(states[0][0])} atoms lost kinetic energy that matches what broke their bonds")
    if options.plot:
        plot(states, box, steps, options.plot)
