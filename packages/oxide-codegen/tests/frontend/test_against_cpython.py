"""Random programs give what CPython gives, in value and in type, or raise what it raises.

A kernel may also raise `OverflowError`, but only if CPython's own run shows why. It may refuse only
a total that NumPy would accumulate in a narrow type, and a division by a constant beyond 64 bits.

`OXIDE_FUZZ_PROGRAMS` sets how many to try, and `OXIDE_FUZZ_SEED` which.
"""

import ast
import collections
import contextlib
import functools
import hashlib
import os
import random
import re
import warnings

import numpy as np
import pytest

import oxide.lang as ox

from .oracle import agrees
from .programs import Program, operands

PROGRAMS = int(os.environ.get("OXIDE_FUZZ_PROGRAMS", "96"))
SEED = int(os.environ.get("OXIDE_FUZZ_SEED", "0"))
SHARDS = 16
SIZES = [4, 8, 8, 16, 16, 32, 32, 64, 128]
SHARES_OF_EXTREMES = [0, 0, 0.15, 0.15, 0.4, 0.4, 0.8, 1]
REFUSALS = ("NumPy would accumulate", "does not fit the 64 signed bits of a run-time int")
MODULAR = (ast.Add, ast.Sub, ast.Mult, ast.BitXor, ast.BitOr, ast.LShift)


class TooLong(Exception):
    """An `int` grows so fast that CPython might never finish."""


class Watching(ast.NodeTransformer):
    """Passes each result to `watch`, but for those of which a mask takes only the low bits."""

    def visit_BinOp(self, node, is_masked=False):
        is_mask = isinstance(node.op, ast.BitAnd | ast.Mod)
        is_mask &= bool(re.fullmatch(r"2 \*\* \d+( - 1)?|255|4294967295", ast.unparse(node.right)))
        for side in ("left", "right")[: 1 if is_mask else 2]:
            operand = getattr(node, side)
            is_modular = isinstance(operand, ast.BinOp) and isinstance(operand.op, MODULAR)
            if is_modular and (is_mask or is_masked):
                self.visit_BinOp(operand, is_masked=True)
            else:
                setattr(node, side, self.visit(operand))
        return self.watched(node)

    def visit_AugAssign(self, node):
        target = ast.parse(ast.unparse(node.target), mode="eval").body
        is_name = isinstance(target, ast.Name)
        return [self.generic_visit(node), *[ast.Expr(self.watched(target))] * is_name]

    def visit_Call(self, node):
        return self.watched(self.generic_visit(node))

    visit_UnaryOp = visit_Call

    def watched(self, node):
        return ast.Call(ast.Name("watch", ast.Load()), [node], [])


@functools.lru_cache(maxsize=1)
def watching(source):
    tree = Watching().visit(ast.parse(source))
    return compile(ast.fix_missing_locations(tree), "<watched>", "exec")


def excuses(source, arguments):
    """The texts of the `OverflowError`s that a kernel may raise where CPython does not."""
    found = set()

    def watch(value):
        if type(value) is int and not -(2**63) <= value < 2**63:
            found.update(["an int overflowed", "does not fit the 64 bits", "out of bounds for i64"])
            if value.bit_length() > 1000:
                raise TooLong
        return value

    def add_up(items):
        return functools.reduce(lambda total, item: watch(total + item), items, 0)

    namespace = {"__name__": "__main__", "watch": watch, "sum": add_up}
    exec(watching(source), namespace)
    with (
        np.errstate(all="ignore", over="warn"),
        warnings.catch_warnings(record=True, action="always") as caught,
        contextlib.suppress(ArithmeticError, AssertionError, IndexError, ValueError),
    ):
        namespace["main"](*arguments)
    if any("overflow encountered in scalar" in str(warning.message) for warning in caught):
        found.add("while this index was computed")
    return found


def load(path):
    namespace = {"__name__": "__main__"}
    exec(compile(path.read_text(), path, "exec"), namespace)
    return namespace


def run_program(seed, folder):
    """Gives how each run ended, where that is allowed."""
    source_of_chance = random.Random(seed)
    source = Program(source_of_chance, source_of_chance.choice(SIZES)).source
    path = folder / f"program_{hashlib.sha256(source.encode()).hexdigest()[:16]}.py"
    path.write_text(source)
    main = load(path)["main"]
    for share in SHARES_OF_EXTREMES:
        arguments, allowed = operands(source_of_chance, share), ()
        try:
            allowed = excuses(source, arguments)
            agrees(main, arguments)
        except TooLong:
            yield "too long for CPython"
        except BaseException as error:
            if isinstance(error, ox.CompileError) and any(t in str(error) for t in REFUSALS):
                yield "refused"
                break
            if not (isinstance(error, OverflowError) and any(t in str(error) for t in allowed)):
                error.add_note(f"the program is {path}, from the seed {seed!r}, with {arguments}")
                raise
            yield "overflowed"
        else:
            yield "agreed"
    path.unlink()


@pytest.mark.timeout(0)
@pytest.mark.parametrize("shard", range(SHARDS))
@pytest.mark.slow
def test_random_programs(shard, tmp_path):
    seeds = [f"{SEED} {number}" for number in range(shard, max(PROGRAMS, 4 * SHARDS), SHARDS)]
    outcomes = collections.Counter(end for seed in seeds for end in run_program(seed, tmp_path))
    print(dict(outcomes))
    assert outcomes["agreed"] > outcomes.total() / 2
