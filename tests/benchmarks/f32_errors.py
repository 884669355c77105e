"""Prints the table of docs/f32-matmul.md: the errors of ok.matmul and of cuBLAS's SGEMM."""

import argparse

import numpy as np
import torch

import oxide.kernels as ok
from f32_data import KINDS, errors, operands


def products(a: np.ndarray, b: np.ndarray) -> list[np.ndarray]:
    torch.set_float32_matmul_precision("highest")
    there = torch.from_numpy(a).cuda(), torch.from_numpy(b).cuda()
    return [matmul(*there).cpu().numpy() for matmul in (ok.matmul, torch.matmul)]


def _shown(error: float) -> str:
    return f"{float(f'{error:.3g}'):,g}"


def table(side: int, depths: list[int]) -> str:
    heads = [f"{whose}, K = {k:,}" for k in depths for whose in ("Oxide", "SGEMM")]
    rows = [["Data", *heads], ["---"] * (1 + len(heads))]
    for kind in KINDS:
        rows.append([kind])
        for k in depths:
            a, b = operands(kind, side, k, side)
            rows[-1] += [
                f"{_shown(rms)} ({_shown(most)})" for rms, most in errors(a, b, *products(a, b))
            ]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=1024, help="M and N")
    parser.add_argument("--depths", type=int, nargs="+", default=[64, 2048], help="each an even K")
    arguments = parser.parse_args()
    print(table(arguments.side, arguments.depths))
