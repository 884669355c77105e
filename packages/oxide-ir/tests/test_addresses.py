"""What address analysis says of random integer code holds when that code is evaluated."""

import operator
import random

from oxide import ir
from oxide.ir.analysis.addresses import Addresses

TYPES = (ir.U8, ir.I16, ir.I32, ir.U32, ir.I64, ir.U64)
OPERATIONS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
SHIFTS = {"shl": operator.lshift, "shr": operator.rshift}


def wrapped(number, type):
    low, _ = type.bounds
    return (number - low) % 2**type.bits + low


def random_code(rng):
    """A kernel, and the number that each of its values is for one choice of arguments."""
    parameters = [ir.Parameter(ir.I64), ir.Parameter(ir.I64, {"multiple_of": 16})]
    kernel = ir.Kernel("k", parameters)
    size = 2 ** rng.choice((4, 8, 31, 58))
    plain, multiple = parameters
    numbers = {plain: size - rng.randrange(3), multiple: 16 * (size - rng.randrange(3))}
    builder = ir.Builder(kernel.body)
    for _ in range(40):
        left = rng.choice(list(numbers))
        name, type = rng.choice([*OPERATIONS, *SHIFTS, "cast", "cast"]), left.type
        if name == "cast":
            type, operands, exact = rng.choice(TYPES), [left], numbers[left]
        else:
            right = rng.choice([value for value in numbers if value.type is type])
            if name in SHIFTS or rng.random() < 0.7:
                right = ir.Constant(type, rng.choice((0, 1, 2, 3, 4, 8)))
            number = right.value if isinstance(right, ir.Constant) else numbers[right]
            operands, exact = [left, right], (OPERATIONS | SHIFTS)[name](numbers[left], number)
        promise = {"exact": True} if name != "cast" and type.holds(exact) else {}
        numbers[builder.value(name, operands, type, **promise)] = wrapped(exact, type)
    return kernel, numbers


def test_alignments_and_distances_hold():
    rng, aligned, related = random.Random(0), 0, 0
    for _ in range(500):
        kernel, numbers = random_code(rng)
        addresses, seen = Addresses(kernel), {}
        for value, number in numbers.items():
            found = addresses.of(value)
            assert number % addresses.alignment(found) == 0
            other, its_number = seen.setdefault(found.terms, (found, number))
            error = number - its_number - (found.constant - other.constant)
            assert error % 2 ** min(found.bits, other.bits) == 0
            aligned += addresses.alignment(found) > 1
            related += found.constant != other.constant
    assert min(aligned, related) > 1000
