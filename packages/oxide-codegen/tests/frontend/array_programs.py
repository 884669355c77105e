"""Writes random programs on small arrays: arithmetic, views, aliases, branches and loops.

Each has a function `main(a, b, m, out, k)`. `a` and `b` are `(4, 3)`, `m` is `(4, 3, 3)`, `out` is
`(12, 3)`, and `k` holds four small integers. `a` is read-only.
"""

import numpy as np

PRELUDE = """\
import dataclasses

import numpy as np

G = np.array([2, 1, 3], {dtype})


@dataclasses.dataclass
class Body:
    p: object
    n: int


@dataclasses.dataclass(frozen=True)
class Pair:
    first: object
    second: object


def pick(flag, x, y):
    if flag:
        return x
    return y


def bump(x):
    x += 1
    return x


def step(body, x):
    return Body(body.p + x, body.n + 1)


def main(a, b, m, out, k):
    u, v, w = a[0] + 1, np.ones(3, {dtype}), {third}
    q, body, row = m[0] * 1, Body(np.zeros(3, {dtype}), 0), [k[0], k[1]]
    other, spare, pair = Body(a[2] * 2, 5), [1, 2], Pair(a[3] - 1, -a[1])
"""
DTYPES = ["float32", "float32", "float64", "int32", "int64", "uint8", "int16", "complex64"]
VECTORS = ["u", "v", "w"]


def operands(chance, dtype, threads):
    """Small whole numbers, whose sums and products are exact in any order, for each thread."""
    generator = np.random.default_rng(chance.getrandbits(32))
    shapes = (4, 3), (4, 3), (4, 3, 3), (12, 3)
    arrays = [generator.integers(-3, 4, (threads, *shape)).astype(dtype) for shape in shapes]
    return (*arrays, generator.integers(0, 3, (threads, 4)))


class ArrayProgram:
    def __init__(self, chance, size):
        self.chance, self.budget, self.counters = chance, size, []
        self.dtype = chance.choice(DTYPES)
        self.is_real, self.is_integer = "complex" not in self.dtype, "int" in self.dtype
        self.writes = chance.choice([0, 0.15, 0.3, 0.6])
        self.mixes = chance.random() < 0.3
        third = chance.choice(["b[1]", "b[1] * 1", *["a[1]"] * (not self.writes)])
        lines = [line for _ in range(size) if self.budget > 0 for line in self.statement(0)]
        results = [*VECTORS, "q[0]", "q[1]", "q[2]", "body.p", "other.p", "pair.first"]
        results += ["np.array([body.n, other.n, row[0]])", "np.array([row[1], *spare])"]
        # A result that is left out may be a stale alias, which a kernel must allow.
        share = chance.choice([0.2, 0.5, 1])
        lines += [f"out[{at}] = {one}" for at, one in enumerate(results) if chance.random() < share]
        head = PRELUDE.format(dtype=f"np.{self.dtype}", third=third)
        self.source = head + "".join(f"    {line}\n" for line in lines)

    def one(self, *options):
        chosen = self.chance.choice(options)
        return chosen() if callable(chosen) else chosen

    def index(self):
        return self.one("0", "1", "-1", "2", f"k[{self.chance.randrange(4)}]", *self.counters)

    def place(self):
        """A vector that may be written."""
        return self.one(
            *VECTORS,
            *VECTORS,
            *("body.p", "other.p", "pair.first", "pair.second", "q[:, 1]"),
            lambda: f"b[{self.index()}]",
            lambda: f"q[{self.index()}]",
            lambda: f"q.T[{self.index()}]",
            lambda: f"m[{self.index()}, :, {self.index()}]",
            lambda: f"{self.one(*VECTORS)}[::-1]",
            lambda: "b[{0}:{0} + 3, 1]".format(self.one("k[0] % 2", "0", "1")),
        )

    def number(self, depth=0):
        return self.one(
            "2",
            lambda: f"{self.place()}[{self.index()}]",
            lambda: f"a[{self.index()}, {self.index()}]",
            lambda: f"({self.vector(depth + 1)} @ {self.vector(depth + 1)})",
            *(["np.int8(1)", "np.int64(2)"] if self.mixes else []),
            # A float that is stored in an integer saturates, where NumPy's result is undefined.
            *(["np.float64(2)", "0.5"] if self.mixes and not self.is_integer else []),
        )

    def vector(self, depth=0):
        if depth > 1 or self.chance.random() < 0.3:
            return self.one(self.place, self.place, self.place, "G", f"a[{self.index()}]")

        def inner():
            return self.vector(depth + 1)

        operator = self.one("+", "-", "+", "-", "*", *(["^", "&"] if self.is_integer else []))
        real = [
            lambda: f"np.{self.one('maximum', 'minimum')}({inner()}, {inner()})",
            lambda: f"np.where({inner()} {self.one('<', '>=', '==')} 1, {inner()}, {inner()})",
            lambda: f"({inner()} * ({inner()} > {inner()}))",
            lambda: f"({inner()} {self.one('//', '%')} 3)",
            lambda: f"abs({inner()})",
        ]
        return self.one(
            lambda: f"({inner()} {operator} {inner()})",
            lambda: f"({inner()} {operator} {inner()})",
            lambda: f"({inner()} * {self.number(depth)})",
            lambda: f"({self.number(depth)} - {inner()})",
            lambda: f"(-{inner()})",
            lambda: f"({self.matrix(depth + 1)} @ {inner()})",
            lambda: f"({inner()} @ {self.matrix(depth + 1)})",
            lambda: f"{self.matrix(depth + 1)}[{self.index()}]",
            lambda: f"({inner()} if {self.condition()} else {inner()})",
            lambda: f"pick({self.condition()}, {inner()}, {inner()})",
            lambda: f"np.array([x * 2 for x in {inner()}])",
            lambda: f"({inner()} + {inner()}[:1])",
            lambda: f"{inner()}[[{self.index()}, 2, {self.index()}]]",
            *(real if self.is_real else []),
            *([lambda: f"({inner()} + (1, 2, 3))"] if self.mixes else []),
        )

    def matrix(self, depth=0):
        plain = ["q", "q.T", f"m[{self.index()}]", "a[1:]", "b[:3]", "q[::-1]"]
        if depth > 1:
            return self.one(*plain)
        return self.one(
            *plain,
            lambda: f"({self.matrix(depth + 1)} + {self.vector(depth + 1)})",
            lambda: f"({self.vector(depth + 1)}[:, None] * {self.vector(depth + 1)})",
            lambda: f"({self.matrix(depth + 1)} @ {self.matrix(depth + 1)})",
        )

    def condition(self):
        return self.one(
            f"k[{self.chance.randrange(4)}] > {self.chance.randrange(2)}",
            lambda: f"{self.place()}[{self.index()}].real > 0",
            *(f"{counter} == 1" for counter in self.counters),
        )

    def rebinding(self):
        name, second = self.chance.sample(VECTORS, 2)
        return self.one(
            *[lambda: f"{name} = {self.vector()}"] * 4,
            lambda: f"{name} = {name} + {self.vector(1)}",
            lambda: f"{name} = {self.place()}",
            lambda: f"{name} = {second} = {self.vector()}",
            lambda: f"{name}, {second} = {second}, {self.one(name, self.vector)}",
            lambda: f"{name}, _, {second} = {self.matrix()}",
            lambda: f"q = {self.matrix()}",
            lambda: f"pair = Pair({self.vector(1)}, {self.vector(1)})",
            lambda: f"body = step({self.one('body', 'other')}, {self.vector(1)})",
            lambda: self.one("other = body", "body, other = other, body", "body = Body(u, 1)"),
            lambda: self.one("row = [row[1], row[0] + 1]", "spare = row", "row = spare[::-1]"),
        )

    def mutation(self):
        operator = self.one("+=", "-=", "*=")
        return self.one(
            lambda: f"{self.one(*VECTORS, 'q')} {operator} {self.one(self.vector, self.number)}",
            lambda: f"{self.one(*VECTORS)} {operator} {self.vector(1)}",
            lambda: f"b[{self.index()}] {self.one('=', operator)} {self.vector()}",
            lambda: f"{self.place()}[:] = {self.one(self.vector, self.place, self.number)}",
            lambda: f"{self.place()}[{self.index()}] {self.one('=', operator)} {self.number()}",
            lambda: f"{self.place()}[1:] {self.one('=', operator)} {self.place()}[:-1]",
            lambda: f"{self.one('q[...]', 'm[1]')} {self.one('=', operator)} {self.matrix()}",
            lambda: f"{self.place()}[{self.vector(1)}.real > 0] {self.one('=', operator)} 2",
            lambda: f"{self.one('q', 'b')}[[0, {self.index()}]] = {self.matrix(1)}[1:]",
            lambda: f"np.add({self.vector(1)}, {self.vector(1)}, out={self.place()})",
            lambda: f"{self.one(*VECTORS)} = bump({self.place()})",
            lambda: f"{self.one('body', 'other')}.p {self.one('=', operator)} {self.vector(1)}",
            lambda: self.one("body.n += 1", "other.n += 2", "row[0] += 1", "spare[1] += 3"),
        )

    def block(self, depth):
        count = self.chance.randint(1, 3)
        return [f"    {line}" for _ in range(count) for line in self.statement(depth + 1)]

    def statement(self, depth):
        self.budget -= 1
        draw = self.chance.random() if depth < 3 and self.budget > 0 else 1
        if draw < 0.2:
            otherwise = ["else:", *self.block(depth)] if self.chance.random() < 0.4 else []
            return [f"if {self.condition()}:", *self.block(depth), *otherwise]
        if draw < 0.4:
            counter, count = f"j{depth}", self.one("2", f"k[{self.chance.randrange(4)}]", "3")
            self.counters.append(counter)
            body = self.block(depth)
            if self.chance.random() < 0.3:
                jump = [f"    if {self.condition()}:", f"        {self.one('break', 'continue')}"]
                body += jump + self.block(depth)
            self.counters.pop()
            if self.chance.random() < 0.75:
                return [f"for {counter} in range({count}):", *body]
            head = [f"{counter} = -1", f"while {counter} < {count} - 1:", f"    {counter} += 1"]
            return head + body
        return [self.mutation() if self.chance.random() < self.writes else self.rebinding()]
