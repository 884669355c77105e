"""Three kernels, each written with NumPy's vectors and again in scalars."""

import math

import numpy as np

import oxide.lang as ox

SOFTENING = 0.01
FAR = 100.0


@ox.kernel
def nbody(positions: ox.Array, masses: ox.Array, out: ox.Disjoint):
    i = ox.index()
    if i < len(out):
        pull = np.zeros(3, np.float32)
        for j in range(len(masses)):
            apart = positions[j] - positions[i]
            near = ox.rsqrt(np.dot(apart, apart) + SOFTENING)
            pull += apart * (masses[j] * near * near * near)
        out[i] = pull


@ox.kernel
def nbody_in_scalars(positions: ox.Array, masses: ox.Array, out: ox.Disjoint):
    i = ox.index()
    if i < len(out):
        x, y, z = positions[i, 0], positions[i, 1], positions[i, 2]
        ax = ay = az = np.float32(0)
        for j in range(len(masses)):
            dx, dy, dz = positions[j, 0] - x, positions[j, 1] - y, positions[j, 2] - z
            near = ox.rsqrt(dx * dx + dy * dy + dz * dz + SOFTENING)
            strength = masses[j] * near * near * near
            ax, ay, az = ax + dx * strength, ay + dy * strength, az + dz * strength
        out[i, 0], out[i, 1], out[i, 2] = ax, ay, az


@ox.kernel
def rays(origins: ox.Array, directions: ox.Array, spheres: ox.Array, out: ox.Disjoint):
    """Where each ray first enters a sphere, which is a centre and a radius."""
    i = ox.index()
    if i < len(out):
        origin, direction, nearest = origins[i], directions[i], np.float32(FAR)
        for sphere in spheres:
            offset = sphere[:3] - origin
            along = offset @ direction
            gap = along * along - offset @ offset + sphere[3] * sphere[3]
            if gap > 0:
                distance = along - math.sqrt(gap)
                if 0 < distance < nearest:
                    nearest = distance
        out[i] = origin + nearest * direction


@ox.kernel
def rays_in_scalars(origins: ox.Array, directions: ox.Array, spheres: ox.Array, out: ox.Disjoint):
    i = ox.index()
    if i < len(out):
        x, y, z = origins[i, 0], origins[i, 1], origins[i, 2]
        dx, dy, dz = directions[i, 0], directions[i, 1], directions[i, 2]
        nearest = np.float32(FAR)
        for k in range(len(spheres)):
            sx, sy, sz = spheres[k, 0] - x, spheres[k, 1] - y, spheres[k, 2] - z
            along = sx * dx + sy * dy + sz * dz
            gap = along * along - (sx * sx + sy * sy + sz * sz) + spheres[k, 3] * spheres[k, 3]
            if gap > 0:
                distance = along - math.sqrt(gap)
                if 0 < distance < nearest:
                    nearest = distance
        out[i, 0], out[i, 1], out[i, 2] = x + nearest * dx, y + nearest * dy, z + nearest * dz


@ox.kernel
def solve(a: ox.Array, b: ox.Array, out: ox.Disjoint):
    i = ox.index()
    if i < len(out):
        out[i] = np.linalg.solve(a[i], b[i])


def less(x, factor, y):
    """A difference that is only rounding error counts as zero, as in `np.linalg.solve` here."""
    rest = x - factor * y
    return type(x)(0) if abs(rest) < abs(x) * (4 * np.finfo(type(x)).eps) else rest


@ox.kernel
def solve_in_scalars(a: ox.Array, b: ox.Array, out: ox.Disjoint):
    """Gaussian elimination with partial pivoting, on the rows p, q and r."""
    i = ox.index()
    if i < len(out):
        p0, p1, p2, p3 = a[i, 0, 0], a[i, 0, 1], a[i, 0, 2], b[i, 0]
        q0, q1, q2, q3 = a[i, 1, 0], a[i, 1, 1], a[i, 1, 2], b[i, 1]
        r0, r1, r2, r3 = a[i, 2, 0], a[i, 2, 1], a[i, 2, 2], b[i, 2]
        if abs(q0) > abs(p0):
            p0, p1, p2, p3, q0, q1, q2, q3 = q0, q1, q2, q3, p0, p1, p2, p3
        if abs(r0) > abs(p0):
            p0, p1, p2, p3, r0, r1, r2, r3 = r0, r1, r2, r3, p0, p1, p2, p3
        f, g = q0 / p0, r0 / p0
        q1, q2, q3 = less(q1, f, p1), less(q2, f, p2), q3 - f * p3
        r1, r2, r3 = less(r1, g, p1), less(r2, g, p2), r3 - g * p3
        if abs(r1) > abs(q1):
            q1, q2, q3, r1, r2, r3 = r1, r2, r3, q1, q2, q3
        h = r1 / q1
        r2, r3 = less(r2, h, q2), r3 - h * q3
        assert (p0 != 0) & (q1 != 0) & (r2 != 0), "singular matrix"
        z = r3 / r2
        y = (q3 - q2 * z) / q1
        out[i, 0], out[i, 1], out[i, 2] = (p3 - p1 * y - p2 * z) / p0, y, z
