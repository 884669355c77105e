"""Makes random Python programs, for which a kernel must give exactly CPython's values and types.

Variables of the types "integral" and "real" take another type on each path. The programs avoid only
what a kernel may do otherwise: dividing a float by 0, casting one to a NumPy integer out of range,
and keeping more than an f32's digits of what `math` gives for one.
"""

import contextlib
import itertools
import math
import textwrap

import numpy as np

INTEGERS = {
    "int": int,
    "i8": np.int8,
    "i32": np.int32,
    "i64": np.int64,
    "u8": np.uint8,
    "u32": np.uint32,
}
FLOATS = {"float": float, "f16": np.float16, "f32": np.float32, "f64": np.float64}
NUMBERS = INTEGERS | FLOATS
TYPES = NUMBERS | {"bool": bool}
MIXED = ("integral", "real")
EXTREME_INTS = [-1, 150, 255, 256, -129, 100_000, 2**31, 2**32 - 1, 2**53 + 1, 2**62, -(2**63)]
EXTREME_FLOATS = [-0.0, 1e-12, 1e-60, 1e-310, 1e5, 1.7e9, 2.0**63, -(2.0**63), 1e39, -1.7e308]
EXTREME_FLOATS += [math.inf, -math.inf, math.nan]
MASKS = [" & 0xFF", " & 0xFFFF_FFFF", " % 2**31", " % 2**63", " & 2**64 - 1", " % 2**64"]
PAIRS = {
    name: [(a, b) for a in NUMBERS for b in NUMBERS if type(NUMBERS[a](1) + NUMBERS[b](1)) is cls]
    for name, cls in NUMBERS.items()
}
"""For each type, the operand types whose sum has it."""

PREAMBLE = """\
import dataclasses
import functools
import math
import typing
from math import inf, nan

import numpy as np

from oxide.lang import f16, f32, f64, i8, i32, i64, u8, u32


def whole(x):
    return int(x) if -100 < x < 100 else 7


class Pair(typing.NamedTuple):
    first: object
    second: object


@dataclasses.dataclass(frozen=True)
class Plus:
    amount: int

    def apply(self, n):
        return n + self.amount


@dataclasses.dataclass(frozen=True)
class Blend:
    weight: float
    shift: int = 1

    def apply(self, n):
        return whole(n * self.weight) - self.shift


class Meter:
    def __init__(self, start):
        self.value, self.exits = start, 0

    def bump(self, by):
        self.value = (self.value * 3 + by) % 101
        return self.value

    def __enter__(self):
        return self.bump(1)

    def __exit__(self, *error):
        self.exits += 1


"""


def operands(random, extreme):
    """Arguments for any program's `main`. Each number is an extreme one with that probability."""

    def integer(cls):
        limits = np.iinfo(cls)
        if random.random() >= extreme:
            return cls(random.randint(max(limits.min, -20), 100))
        edges = [limits.min, limits.max, random.randint(limits.min, limits.max), *EXTREME_INTS]
        return cls(random.choice([n for n in edges if limits.min <= n <= limits.max]))

    def real(cls):
        limits = np.finfo(cls)
        usual = [0.0, 1.0, random.uniform(-9, 9), random.uniform(-1e3, 1e3)]
        edges = [limits.max, limits.smallest_subnormal, *EXTREME_FLOATS]
        with np.errstate(over="ignore"):
            return cls(random.choice(edges if random.random() < extreme else usual))

    data = np.array([random.randint(-9, 9) for _ in range(random.randint(3, 6))], np.int32)
    numbers = *map(integer, INTEGERS.values()), *map(real, FLOATS.values())
    return (*numbers, random.random() < 0.5, data)


class Program:
    """`source` defines `main`. Each random choice spends some of `size`."""

    def __init__(self, random, size):
        self.random, self.budget = random, size
        self.names = (f"v{n}" for n in itertools.count())
        self.variables = {f"a_{name}": name for name in TYPES}
        parameters = ", ".join([*self.variables, "data"])
        # Few types meet in one program, or else each operator would be compiled for them all.
        integral = ["int", random.choice(list(INTEGERS)), *["bool"] * (random.random() < 0.2)]
        self.palettes = {"integral": integral, "real": random.sample(list(TYPES), 2)}
        self.palettes["real"].append(random.choice(list(FLOATS)))
        state = [f"{name[0]}{n} = {self.leaf(name)}" for name in MIXED for n in range(2)]
        self.variables |= {f"{name[0]}{n}": name for name in MIXED for n in range(2)}
        self.assignable = dict(self.variables)
        self.functions, self.generators = [], []
        self.returns, self.in_loop, self.may_yield = None, False, False
        self.depth = 0
        state += [
            "meter = Meter(a_int)",
            "items = [a_int, 1, 2]",
            "scratch = np.zeros(4, f32)",
            "maybe = None",
            "shape = Plus(1)",
        ]
        body = []
        while self.budget > 0:
            body += self.statement()
        results = ", ".join(
            [*self.variables, "meter.value, meter.exits, items, tuple(scratch), maybe, shape"]
        )
        self.source = PREAMBLE + "\n".join(
            [f"def main({parameters}):", *indent([*state, *body, f"return {results}"]), ""]
        )

    def choose(self, *makers):
        self.budget -= 1
        return self.random.choice(makers)()

    def number(self):
        return self.random.choice(list(NUMBERS))

    def mixed(self):
        return self.random.choice(MIXED)

    @contextlib.contextmanager
    def scope(self, readable=(), **changes):
        """Names defined inside are forgotten after it."""
        kept = ("variables", "assignable", "functions", "generators")
        before = {name: getattr(self, name) for name in (*kept, "depth", *changes)}
        for name in kept:
            setattr(self, name, before[name].copy())
        vars(self).update(changes, depth=self.depth + 1)
        self.variables.update(readable)
        yield
        vars(self).update(before)

    # Expressions.

    def leaf(self, type):
        names = [name for name, its in self.variables.items() if its == type]
        if type in MIXED and (not names or self.random.random() < 0.6):
            if self.random.random() < 0.6:
                return self.leaf(self.random.choice(self.palettes[type]))
            extreme = [*EXTREME_INTS, *EXTREME_FLOATS * (type == "real")]
            usual = [0, 1, 3, *[0.0, 0.1, 1.0, 2.5] * (type == "real")]
            return f"({self.random.choice(extreme if self.random.random() < 0.3 else usual)!r})"
        if type in MIXED or self.random.random() < 0.75:
            return self.random.choice(names)
        value = self.random.choice(
            [0.5, -1.25, 3.0, 0.1] if type in FLOATS else [0, 1, 2, 3, 7, 100]
        )
        return (
            f"({TYPES[type](value)!r})" if type in ("int", "float", "bool") else f"{type}({value})"
        )

    def expression(self, type, depth=3):
        if depth == 0 or self.random.random() < 0.2:
            return self.leaf(type)

        def of(inner):
            return self.expression(inner, depth - 1)

        general = [
            lambda: f"({of(type)} if {of('bool')} else {of(type)})",
            lambda: f"{self.random.choice(['min', 'max'])}({of(type)}, {of(type)})",
            lambda: f"({of(type)} {self.random.choice(['and', 'or'])} {of(type)})",
            lambda: f"Pair({of(type)}, {of(type)})[{of('int')} % 2]",
            lambda: f"(lambda p, q={of(type)}: q if p else {of(type)})({of('bool')})",
            *[
                lambda f=f: f"{f[0]}({', '.join(map(of, f[1]))})"
                for f in self.functions
                if f[2] == type
            ],
        ]
        makers = {"bool": self.truths, "integral": self.integrals, "real": self.reals}
        special = makers[type](of) if type in makers else self.arithmetic(type, of)
        return self.choose(*general, *special)

    def truths(self, of):
        def compare():
            return self.random.choice(["<", "<=", "==", "!=", ">", ">="])

        return [
            lambda: f"bool({of(self.number())} {compare()} {of(self.number())})",
            lambda: f"bool({of('int')} {compare()} {of(self.number())} {compare()} {of('float')})",
            lambda: f"(not {of(self.number())})",
            lambda: f"bool({of(self.mixed())} {compare()} {of(self.mixed())})",
            lambda: f"isinstance({of(self.mixed())}, {self.random.choice(['int', 'float'])})",
            lambda: f"math.{self.random.choice(['isnan', 'isinf'])}({of('real')})",
            lambda: f"({of('bool')} ^ {of('bool')})",
            lambda: f"({of('int')} in items)",
            lambda: f"bool(({of('int')}, {of('f32')}) < ({of('int')}, 1.5))",
            lambda: "(maybe is None)",
            lambda: f"{self.random.choice(['any', 'all'])}(e > {self.leaf('int')} for e in data)",
        ]

    def integrals(self, of):
        def any_type():
            return of("integral")

        def operator(*symbols):
            return f"({any_type()} {self.random.choice(symbols)} {any_type()})"

        return [
            lambda: operator("+", "-", "*"),
            lambda: operator("+", "-", "*", "&", "|", "^"),
            lambda: f"({any_type()} {self.random.choice(['//', '%'])} ({any_type()} | 1))",
            lambda: f"({any_type()} {self.random.choice(['<<', '>>'])} {of('int')} % 70)",
            lambda: f"({any_type()} ** ({of('int')} % 5))",
            lambda: f"({self.random.choice(['-', 'abs', 'int'])}({any_type()}))",
            lambda: f"np.{self.random.choice(['minimum', 'add'])}({any_type()}, {of('i32')})",
            lambda: f"{self.random.choice(['int', 'round', 'math.floor'])}(float({of('real')}))",
            lambda: f"int({of('real')})",
            lambda: self.hashed(of),
        ]

    def hashed(self, of):
        factor = self.random.choice([of("int"), "0x100000001B3", "0x9E3779B97F4A7C15"])
        word = f"(({of('int')} * {factor} + int({of('integral')})){self.random.choice(MASKS)})"
        word = self.random.choice([word, word, f"({word} ^ {of('int')})"])
        return self.random.choice(
            [word, f"({word} >> {of('int')} % 64)", f"({word} % ({of('int')} | 1))"]
        )

    def reals(self, of):
        def any_type():
            return of("real")

        def operator(*symbols):
            return f"({any_type()} {self.random.choice(symbols)} {any_type()})"

        def divided():
            symbol = self.random.choice(["/", "/", "//", "%"])
            return f"({any_type()} {symbol} (abs({any_type()}) + 0.5))"

        return [
            lambda: operator("+", "-", "*"),
            lambda: operator("+", "-", "*"),
            divided,
            lambda: f"({of('integral')} / ({of('integral')} | 1))",
            lambda: f"({self.random.choice(['-', 'abs', 'float', 'f16', 'f32'])}({any_type()}))",
            lambda: f"f32(math.sqrt(math.fabs({any_type()})))",
            lambda: f"np.maximum({any_type()}, {of(self.random.choice(list(FLOATS)))})",
            lambda: f"sum(({any_type()}, {of('f32')}))",
        ]

    def arithmetic(self, type, of):
        def binary():
            a, b = self.random.choice(PAIRS[type])
            symbol = self.random.choice(
                ["+", "-", "*", "//", "%", *(["/"] if type in FLOATS else ["&", "|", "^"])]
            )
            right = of(b)
            if symbol in ("/", "//", "%"):
                right = f"(abs({right}) + 0.5)" if b in FLOATS else f"({right} | 1)"
            result = f"({of(a)} {symbol} {right})"
            is_reduced = type == "int" and symbol in "+-*" and self.random.random() < 0.8
            return f"({result} % 211 - 50)" if is_reduced else result

        def cast():
            source = self.random.choice([*NUMBERS, *MIXED, *MIXED])
            if type in INTEGERS and (source in (*FLOATS, "real") or type == "int"):
                return f"{type}(abs(whole({of(source)})))"
            return f"{type}({of(source)})"

        makers = [binary] * 5 + [cast, cast, lambda: f"(-{of(type)})", lambda: f"abs({of(type)})"]
        if type in INTEGERS:
            makers += [lambda: f"(~{of(type)})", lambda: f"({of(type)} >> ({of('int')} % 9))"]
        return makers + {
            "int": [
                lambda: f"({of('int')} // {of('int')})",
                lambda: f"meter.bump({of('int')})",
                lambda: f"items[{of('int')} % 6 - 3]",
                lambda: f"(maybe if maybe is not None else {of('int')})",
                lambda: f"(shape.apply({of('int')}) % 97)",
                lambda: f"len(data[{of('int')} % 9 - 4 :: {self.random.choice([1, 2, -1])}])",
                lambda: f"(sum(k * {self.leaf('int')} for k in {self.counting(of)} if k % 3) % 89)",
                lambda: f"max([{self.leaf('int')} + k for k in range(3)])",
            ],
            "i32": [lambda: f"data[{of('int')} % 7 - 3]"],
            "f32": [
                lambda: f"scratch[{of('int')} % 4]",
                lambda: f"functools.reduce(min, scratch, {of('f32')})",
            ],
        }.get(type, [])

    def counting(self, of):
        """Something that gives a few `int`s."""
        return self.choose(
            lambda: f"range({of('int')} % 5)",
            lambda: f"range({self.random.randint(0, 4)})",
            lambda: f"range({of('int')} % 7, -1, -({of('int')} % 3 + 1))",
            lambda: f"reversed(range({of('int')} % 4))",
            lambda: f"({of('int')}, 2)",
            *[lambda g=g: f"{g}({of('int')})" for g in self.generators * 2],
        )

    # Statements.

    def block(self, readable=(), **changes):
        with self.scope(readable, **changes):
            lines = [line for _ in range(self.random.randint(1, 3)) for line in self.statement()]
        return indent(lines)

    def statement(self):
        simple = [self.assignment] * 4 + [self.declaration, self.mutation, self.mutation, self.jump]
        compound = [self.branch, self.branch, self.for_loop, self.for_loop, self.while_loop]
        compound += [self.match, self.with_block, self.function, self.generator]
        return self.choose(*simple, *compound * (self.depth < 4 and self.budget > 0))

    def assignment(self):
        choices = [pair for pair in self.assignable.items() for _ in range(3 ** (pair[1] in MIXED))]
        name, type = self.random.choice(choices)
        other, its = self.random.choice(list(self.assignable.items()))
        value = self.expression(type)
        return self.choose(
            lambda: [f"{name} = {value}"],
            lambda: [f"{name}, {other} = {value}, {self.expression(its, 1)}"],
            lambda: [f"{name} {'^=' if type in ('int', 'bool') else '+='} {value}"],
        )

    def declaration(self):
        name, type = next(self.names), self.random.choice([*TYPES, *MIXED])
        line = f"{name} = {self.expression(type)}"
        self.variables[name] = self.assignable[name] = type
        return [line]

    def mutation(self):
        def of(type):
            return self.expression(type, 2)

        return [
            self.choose(
                lambda: f"items[{of('int')} % 3] = {of('int')}",
                lambda: f"items[0], items[2] = items[2], {of('int')}",
                lambda: f"scratch[{of('int')} % 8 - 4] += {of('f32')}",
                lambda: f"scratch[{of('int')} % 4] = {of('real')}",
                lambda: f"meter.bump({of('int')})",
                lambda: f"maybe = {of('int')} if {of('bool')} else None",
                lambda: f"shape = Plus({of('int')}) if {of('bool')} else Blend({of('float')})",
            )
        ]

    def jump(self):
        jumps = ["break", "continue"] * self.in_loop + [f"yield {self.expression('int', 1)}"] * (
            2 * self.may_yield
        )
        if self.returns:
            jumps.append(f"return {self.expression(self.returns, 1)}")
        if not jumps:
            return [f"assert {self.expression('int', 1)} != 13"]
        return [f"if {self.expression('bool', 2)}:", *indent([self.random.choice(jumps)])]

    def otherwise(self):
        return ["else:", *self.block()] if self.random.random() < 0.4 else []

    def branch(self):
        lines = [
            f"if {self.expression(self.random.choice(['bool', 'bool', 'int', 'f32']), 2)}:",
            *self.block(),
        ]
        if self.random.random() < 0.3:
            lines += [f"elif {self.expression('bool', 2)}:", *self.block()]
        return lines + self.otherwise()

    def for_loop(self):
        a, b = next(self.names), next(self.names)
        counting = self.counting(lambda type: self.expression(type, 1))
        head, types = self.choose(
            lambda: (f"{a} in {counting}", {a: "int"}),
            lambda: (f"{a} in {counting}", {a: "int"}),
            lambda: (f"{a}, {b} in enumerate({counting})", {a: "int", b: "int"}),
            lambda: (f"{a}, {b} in zip({counting}, data)", {a: "int", b: "i32"}),
            lambda: (f"{a} in data[::2]", {a: "i32"}),
        )
        return [f"for {head}:", *self.block(types, in_loop=True), *self.otherwise()]

    def while_loop(self):
        fuel = next(self.names)
        head = f"while ({fuel} := {fuel} - 1) > 0 and {self.expression('bool', 1)}:"
        start = f"{fuel} = {self.random.choice(['4', self.leaf('int') + ' % 5'])}"
        return [start, head, *self.block({fuel: "int"}, in_loop=True), *self.otherwise()]

    def match(self):
        a, b = next(self.names), next(self.names)
        cases = [
            (f"Plus({a}), 0 | 1", {a: "int"}),
            (f"Blend(weight={b}), {a} if {b} > 0", {a: "int", b: "float"}),
            (f"[_, {a}] if {self.expression('bool', 1)}", {a: "int"}),
        ]
        chosen = self.random.sample(cases, self.random.randint(1, 3))
        lines = [
            line for pattern, names in chosen for line in (f"case {pattern}:", *self.block(names))
        ]
        return [f"match shape, {self.expression('int', 1)} % 3:", *indent(lines)]

    def with_block(self):
        if self.may_yield:
            return self.branch()
        name = next(self.names)
        return [f"with meter as {name}:", *self.block({name: "int"})]

    def definition(self, name, parameters, last, **changes):
        shared = dict(self.random.sample(list(self.assignable.items()), 2))
        with self.scope(parameters, in_loop=False, assignable=shared | parameters, **changes):
            body = [line for _ in range(self.random.randint(1, 2)) for line in self.statement()]
            body.append(last())
        outer = f"nonlocal {', '.join([*shared, 'maybe', 'shape'])}"
        return [f"def {name}({', '.join(parameters)}):", *indent([outer, *body])]

    def function(self):
        name, result = next(self.names), self.random.choice([*TYPES, *MIXED, *MIXED])
        parameters = {next(self.names): self.number() for _ in range(self.random.randint(0, 2))}
        lines = self.definition(
            name,
            parameters,
            lambda: f"return {self.expression(result, 2)}",
            returns=result,
            may_yield=False,
        )
        self.functions.append((name, list(parameters.values()), result))
        return lines

    def generator(self):
        name, parameter = next(self.names), next(self.names)

        def last():
            return f"yield from {self.counting(self.leaf)}"

        lines = self.definition(name, {parameter: "int"}, last, returns=None, may_yield=True)
        self.generators.append(name)
        return lines


def indent(lines):
    return [textwrap.indent(line, "    ") for line in lines]
