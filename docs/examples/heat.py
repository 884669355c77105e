"""Heat spreading through a plate whose edges are kept cold: `python heat.py [--plot heat.png]`.

A thread owns one cell, and moves it towards its four neighbours. The steps from one snapshot to
the next are recorded once as a graph, so Python launches nothing while they run.
"""

import argparse
import os

import numpy as np

import oxide.lang as ox
import oxide.runtime as rt

RATE = 1 / 6  # The time step over a cell's area. Above 1/4 the scheme is unstable.


@ox.kernel
def step(now: ox.Array, after: ox.Disjoint):
    row, col = ox.index_2d()
    if 0 < row < now.shape[0] - 1 and 0 < col < now.shape[1] - 1:
        around = now[row - 1, col] + now[row + 1, col] + now[row, col - 1] + now[row, col + 1]
        after[row, col] = now[row, col] + RATE * (around - 4 * now[row, col])


def snapshots(start, count, steps_between):
    """The plate after each of `count` runs of an even number of steps."""
    plate, spare = rt.asarray(start).copy(), rt.asarray(start).copy()
    with rt.capture() as run:
        for _ in range(steps_between // 2):
            step.over(plate.shape)(plate, spare)
            step.over(plate.shape)(spare, plate)
    for _ in range(count):
        run.replay()
        yield plate.to_numpy()


def ring_and_cross(size):
    y, x = np.meshgrid(*2 * [np.linspace(-1, 1, size)], indexing="ij")
    ring = abs(np.hypot(x, y) - 0.7) < 0.1
    cross = (abs(abs(x) - abs(y)) < 0.08) & (np.hypot(x, y) < 0.45)
    return (ring | cross).astype(np.float32)


def by_fourier_series(start, steps):
    """The exact solution: each sine wave fades by itself, and the short ones fade fastest."""
    cells = np.arange(len(start))
    frequencies = np.pi * cells / cells[-1]
    waves = np.sin(np.outer(cells, frequencies))
    blur = waves * np.exp(-RATE * steps * frequencies**2) @ waves.T * 2 / cells[-1]
    return blur @ start @ blur.T


def plot(plates, steps_between, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 2.1), layout="constrained")
    for number, axes in enumerate(figure.subplots(1, len(plates))):
        image = axes.imshow(plates[number], cmap="inferno", vmin=0, vmax=1)
        axes.set(title=f"step {number * steps_between}", xticks=[], yticks=[])
    figure.colorbar(image, label="temperature")
    figure.savefig(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", metavar="FILE", help="draw the plate here, with matplotlib")
    options = parser.parse_args()

    full_size = rt.default_device().is_gpu and not os.environ.get("OXIDE_CHECK")
    size, steps = (1024, 2048) if full_size else (128, 32)
    start = ring_and_cross(size)
    plates = [start, *snapshots(start, 3, steps)]
    for number, plate in enumerate(plates[1:], 1):
        np.testing.assert_allclose(plate, by_fourier_series(start, number * steps), atol=2e-3)
    print(f"after {3 * steps} steps, the {size} x {size} plate matches the Fourier series")
    if options.plot:
        plot(plates, steps, options.plot)
