"""A path tracer, in NumPy's vectors: `python path_tracer.py [--plot path_tracer.png]`.

A thread owns one pixel, and follows random paths of light from it until each reaches the sky. Every
vector here is a NumPy array of three numbers, which the thread keeps in registers.
"""

import argparse
import os

import numpy as np

import oxide.lang as ox
import oxide.runtime as rt

BOUNCES = 8
CLEARANCE = 1e-3  # So that rounding cannot make a ray hit the surface that it is leaving.

# `shine` is the share of the light that a sphere reflects as a mirror does.
SPHERE = np.dtype(
    [("centre", "f4", 3), ("radius", "f4"), ("colour", "f4", 3), ("shine", "f4"), ("glow", "f4", 3)]
)
GROUND = (0, -100, 0), 100, (0.6, 0.55, 0.5), 0, 0
SCENE = [
    GROUND,
    ((0, 1, 0), 1, (0.9, 0.9, 0.9), 1, 0),
    ((-2, 0.78, 0.6), 0.8, (0.8, 0.15, 0.1), 0.06, 0),
    ((1.9, 0.68, 0.7), 0.7, (0.1, 0.3, 0.8), 0.06, 0),
    ((-0.7, 0.33, 2), 0.35, (1, 0.75, 0.3), 0.8, 0),
    ((0.8, 0.28, 1.9), 0.3, 0, 0, (6, 4, 2)),
    ((-6, 8, 5), 3, 0, 0, (6, 5.6, 5)),
]


def unit(v):
    return v / np.linalg.norm(v)


def first_hit(spheres, origin, direction):
    """The index of the first sphere that a ray enters, or `None`, and the distance to it."""
    first, nearest = None, np.float32(np.inf)
    for k, sphere in enumerate(spheres):
        offset = sphere["centre"] - origin
        along = offset @ direction
        across = offset - along * direction
        gap = sphere["radius"] ** 2 - across @ across
        if gap > 0 and CLEARANCE < along - np.sqrt(gap) < nearest:
            first, nearest = k, along - np.sqrt(gap)
    return first, nearest


def incoming_light(spheres, sky, origin, direction, random):
    """The light that arrives at `origin` along one random path."""
    light, tint = np.zeros(3, np.float32), np.ones(3, np.float32)
    for _ in range(BOUNCES):
        hit, distance = first_hit(spheres, origin, direction)
        if hit is None:
            return light + tint * sky
        sphere = spheres[hit]
        light += tint * sphere["glow"]
        tint *= sphere["colour"]
        if not tint.any():
            break
        origin = origin + distance * direction
        normal = unit(origin - sphere["centre"])
        if random.uniform() < sphere["shine"]:
            direction = direction - 2 * (direction @ normal) * normal
        else:  # A normal plus a random unit vector is distributed by Lambert's cosine law.
            direction = unit(normal + unit(np.array([random.normal() for _ in range(3)])))
    return light


@ox.kernel
def render(spheres: ox.Array, sky, eye, target, zoom: ox.f32, samples: int, image: ox.Disjoint):
    row, col = ox.index_2d()
    height, width, _ = image.shape
    if row < height and col < width:
        forward = unit(target - eye)
        right = unit(np.cross(forward, np.array([0, 1, 0], np.float32)))
        axes = np.stack((right, np.cross(forward, right)))
        corner = np.array([col - width / 2, row - height / 2], np.float32)
        random = ox.random.Philox(seed=1, stream=row * width + col)
        total = np.zeros(3, np.float32)
        for _ in range(samples):
            spot = corner + np.array([random.uniform(), random.uniform()])
            direction = unit(zoom * width * forward + spot @ axes)
            total += incoming_light(spheres, sky, eye, direction, random)
        image[row, col] = total / samples


def photograph(scene, sky, eye, target, zoom, shape, samples):
    image = np.empty((*shape, 3), np.float32)
    vectors = np.array([sky, eye, target], np.float32)
    render.over(shape)(np.array(scene, SPHERE), *vectors, zoom, samples, image)
    return image


def check_one_lamp():
    """The ground under a round lamp has a brightness that is known in closed form."""
    centre, radius, glow = np.array([1, 2, 0]), 1.5, 10
    scene = [GROUND, (centre, radius, 0, 0, glow)]
    close_up = photograph(scene, (0, 0, 0), (-3, 1, 0), (0, 0, 0), 1e4, (16, 16), samples=32)
    exact = np.array(GROUND[2]) * glow * radius**2 * centre[1] / np.linalg.norm(centre) ** 3
    np.testing.assert_allclose(close_up.mean((0, 1)), exact, rtol=0.05)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", metavar="FILE", help="save the picture here, with matplotlib")
    options = parser.parse_args()

    height, samples = 720 if rt.default_device().is_gpu else 240, 256
    if os.environ.get("OXIDE_CHECK"):
        height, samples = 16, 2
    check_one_lamp()
    camera = (0, 1.8, 7), (0, 0.7, 0.5), 0.95
    image = photograph(SCENE, (0.15, 0.22, 0.4), *camera, (height, 2 * height), samples)
    assert np.isfinite(image).all()
    print(f"traced {image[..., 0].size * samples:,} paths; a lamp's light matches its formula")
    if options.plot:
        from matplotlib.image import imsave

        imsave(options.plot, np.clip(image, 0, 1) ** (1 / 2.2))
