"""Random data-parallel kernels with no races, and arguments that take them to every edge."""

import numpy as np

from .both_ways import View

DTYPES = ("f4", "f4", "f4", "f8", "f2", "u1", "i2", "i4")
_OWN = {1: ["c"], 2: ["r", "c"], 3: ["z", "r", "c"]}
_PARAMETERS = (
    "a: ox.Array, b: ox.Array, rows: ox.Array, table: ox.Array, at: ox.Array,"
    " out: ox.Disjoint, first, second, counts, m, s, parts"
)


def clamped(i, n):
    if i < 0:
        return 0
    return n - 1 if i >= n else i


def reflected(i, n):
    return abs(i) if abs(i) < n else 2 * n - 2 - abs(i)


BOUNDARY_CONDITIONS = (
    clamped,
    reflected,
    lambda i, n: min(max(i, 0), n - 1),
    lambda i, n: max(1, min(n - 3, i)),
    lambda i, n: i % n,
    lambda i, n: (i + n) % n,
    lambda i, n: i if 0 < i <= n - 1 else 2,
)


class Program:
    """The source of a kernel `main`.

    `a`, `b`, `at` and the outputs have the launch's rank. `first` and `second` may be one array.
    """

    def __init__(self, chance):
        self.chance, self.count = chance, 0
        self.rank = chance.choice([1, 1, 2, 2, 2, 3])
        self.own = _OWN[self.rank]
        self.here = ", ".join(self.own)
        self.is_strided = self.rank == 1 and chance.random() < 0.3
        self.dtypes = [chance.choice(DTYPES), chance.choice(DTYPES), chance.choice(DTYPES[:5])]
        self.care = chance.choice([0.9, 0.97, 1, 1])
        body = self.block([], ["s"], 0, False, chance.randint(1, 4))
        body += self.indented([f"out[{self.here}] = {self.value([], ['total'], 1)}"])
        if chance.random() < 0.3:
            values = ", ".join(self.value([], ["total"], 1) for _ in range(3))
            body += self.indented([f"parts[{self.here}] = {values}"])
        if self.is_strided:
            lines = ["total = ox.f32(0)", "for c in ox.grid_stride(len(out)):", *body]
            lines += [chance.choice(["ox.block.sync()", "ox.fence()"])] * (chance.random() < 0.4)
            lines += ["ox.atomic.add(counts, 0, int(total > 9))"] * chance.randint(0, 1)
        else:
            lines = [self.position(), "total = ox.f32(0)", *self.guarded(body)]
        self.source = "\n".join([f"def main({_PARAMETERS}):", *self.indented(lines), ""])

    def position(self):
        return f"{self.here} = ox.index{['', '_2d', '_3d'][self.rank - 1]}()"

    def guarded(self, body):
        edge = self.chance.choice([0, 0, 0, 1, 2])
        bounds = [(name, f"out.shape[{axis}] - {edge}") for axis, name in enumerate(self.own)]
        if self.chance.random() < 0.25:
            outside = " or ".join(f"{name} >= {end} or {name} < {edge}" for name, end in bounds)
            return [f"if {outside}:", "    return", *(line[4:] for line in body)]
        return [f"if {' and '.join(f'{edge} <= {name} < {end}' for name, end in bounds)}:", *body]

    def indented(self, lines):
        return ["    " + line for line in lines]

    def fresh(self, prefix):
        self.count += 1
        return f"{prefix}{self.count}"

    def subscript(self, name, length, counters):
        """Near `name`. Mostly it is made safe, in one of the usual ways."""
        choose = self.chance.choice
        shift = choose([*counters * 3, "1", "2", "3", "4", "m"])
        near = choose([name, name, f"{name} + {shift}", f"{name} - {shift}", f"{name} // 2"])
        near = choose([near] * 8 + [f"2 * {name}", f"{length} - 1 - {name}", shift, "0"])
        if near == name or self.chance.random() > self.care:
            return near, None
        return choose(
            [
                *[(near, f"0 <= {near} < {length}")] * 3,
                (f"min(max({near}, 0), {length} - 1)", None),
                (f"max(0, min({length} - 1, {near}))", None),
                (f"({near}) % {length}", None),
                (f"max({near}, 0) % {length}", None),
                *[(f"edges[{choose(range(7))}]({near}, out.shape[-1])", None)] * (name == "c"),
                (f"min({near}, out.shape[-1] - 1)", f"0 <= {near} and out.shape[-1] <= {length}"),
            ]
        )

    def element(self, counters):
        choose = self.chance.choice
        array = choose(["a", "a", "a", "b", "b", "rows", "table", "gather", "own", "own"])
        if array == "own":
            return f"ox.f32({choose(['out', 'first', 'second', 'a', 'b'])}[{self.here}])"
        if array == "gather":
            return f"ox.f32(table[at[{self.here}]])"
        if array == "rows":
            return f"ox.f32(rows[{choose(self.own)}, {choose([*counters, '0', '1', '2'])} % 3])"
        names = [choose([*counters, "c", "1"])] if array == "table" else list(self.own)
        if self.chance.random() < 0.15:
            names.reverse()
        pairs = [self.subscript(n, f"{array}.shape[{k}]", counters) for k, n in enumerate(names)]
        text = f"ox.f32({array}[{', '.join(subscript for subscript, _ in pairs)}])"
        tests = " and ".join(test for _, test in pairs if test)
        return f"({text} if {tests} else ox.f32(1))" if tests else text

    def value(self, counters, names, depth=2):
        choose = self.chance.choice
        if depth == 0 or self.chance.random() < 0.3:
            return self.element(counters) if self.chance.random() < 0.7 else choose(names)
        x, y = (self.value(counters, names, depth - 1) for _ in range(2))
        geometry = choose(["thread_idx.x", "block_idx.x", "grid_dim.x", "thread_idx.y"])
        return choose(
            [
                *[f"({x} {choose('+-*')} {y})"] * 6,
                *[f"({x} * {y} + {choose(names)})", f"max({x}, {y})", f"math.sqrt(abs({x}))"],
                *[f"({x} if {self.test(counters, names)} else {y})", f"({x} + ox.{geometry})"],
                f"({x} + {choose(self.own)} // (at[{self.here}] + {choose([0, 1, 2, 2, 2])}))",
            ]
        )

    def test(self, counters, names):
        choose, name = self.chance.choice, self.chance.choice([*self.own, *counters])
        data = f"{self.element(counters)} {choose('<>')} {choose(names)}"
        simple = [
            data,
            data,
            f"{name} % 3 == 1",
            f"{name} > {choose(['m', '5', self.own[0]])}",
            "m > 1",
        ]
        return choose([*simple, f"({choose(simple)} {choose(['and', 'or'])} {choose(simple)})"])

    def block(self, counters, names, depth, in_loop, count=None):
        lines, names = [], list(names)
        for _ in range(count or self.chance.randint(1, 2)):
            lines += self.statement(counters, names, depth, in_loop)
        return self.indented(lines)

    def statement(self, counters, names, depth, in_loop):
        choose, pick = self.chance.choice, self.chance.random()
        if depth < 2 and pick < 0.02:
            return self.iteration(counters, names)
        if depth < 2 and pick < 0.2:
            return self.loop(counters, names, depth)
        if depth < 2 and pick < 0.35:
            lines = [f"if {self.test(counters, names)}:"]
            lines += self.block(counters, names, depth + 1, in_loop)
            other = ["else:", *self.block(counters, names, depth + 1, in_loop)]
            return lines + other * choose([0, 1])
        if pick < 0.4:
            jumps = ["continue"] if self.is_strided else ["return"]
            jump = choose([*jumps, *["break", "continue"] * 2 * in_loop])
            return [f"if {self.test(counters, names)}:", f"    {jump}"]
        if pick < 0.42:
            return [f"assert {self.element(counters)} != 8 or {choose(self.own)} % 16 != 7"]
        value = self.value(counters, [*names, "total"])
        if pick < 0.55:
            names.append(self.fresh("v"))
            return [f"{names[-1]} = ox.f32({value})"]
        if pick < 0.72:
            return [f"{choose(['out', 'first', 'second'])}[{self.here}] = {value}"]
        if pick < 0.77:
            return [f"ox.atomic.add(counts, {choose(['1', f'at[{self.here}]'])}, 1)"]
        if pick < 0.85:
            return [f"total = {choose(['min', 'max', 'np.fmin'])}(total, ox.f32({value}))"]
        return [f"total += {value}"]

    def iteration(self, counters, names):
        """A loop of arithmetic alone, which threads leave at different times."""
        choose, count = self.chance.choice, self.fresh("n")
        limit = choose(["m * 20", "70", "m + 15"])
        step = choose(["w * 1.25 + s", "w * w / 8 + 1", "w + 1 if w < s else w * 1.125"])
        test, check = f"w < {choose([20, 900])}", choose([*["pass"] * 5, "assert w != 31"])
        lines = [f"w, {count} = ox.f32({self.element(counters)}), 0"]
        if self.chance.random() < 0.5:
            lines += [f"while {count} < {limit} and {test}:", f"    {count} += 1"]
        else:
            lines += [f"for {count} in range({limit}):", f"    if not {test}:", "        break"]
        return [*lines, f"    w = ox.f32({step})", f"    {check}", f"total += w + {count}"]

    def loop(self, counters, names, depth):
        choose, counter = self.chance.choice, self.fresh("k")
        name = choose(self.own)
        bounds = choose(
            [
                *["3", "-1, 2", "4", "2, -1, -1", f"{name} - 1, {name} + 2", "len(table)"],
                *["len(table)", "m", "1, len(table), 2", f"{name}, {name} + m", f"{name}, 20, 8"],
                *[f"max({name} - 2, 0), min({name} + 2, len(out))", f"{name}, min(m, {name} + 3)"],
                f"at[{self.here}], len(table)",
            ]
        )
        body = self.block([*counters, counter], names, depth + 1, True)
        last = choose(["total += {}", "total += {}", "total = min(total, {})"])
        body += self.indented([last.format(f"table[{counter} % 2]")])
        return [f"for {counter} in range({bounds}):", *body]

    def launches(self, count):
        """Geometries and arguments. They keep their layouts, so that few builds serve them all."""
        chance = self.chance
        layouts = [
            chance.choice(["dense"] * 4 + ["padded", "shifted", "transposed"]) for _ in range(5)
        ]
        is_whole, is_aliased = chance.random() < 0.6, chance.random() < 0.3
        for _ in range(count):
            random = np.random.default_rng(chance.getrandbits(32))
            longest = {1: 5000, 2: 70, 3: 20}[self.rank]
            shape = [chance.randint(3, chance.choice([longest, 9])) for _ in self.own]
            shape[-1] += 300 * (self.rank == 2 and chance.random() < 0.3)  # For whole warps.
            shape[-1] += -shape[-1] % 16 * (is_whole and self.rank > 1)
            table = chance.choice([2, 5, 16, 19, 70])

            def array(dtype, layout, shape=shape, high=9, random=random):
                lengths = [max(n + chance.choice([0] * 40 + [1, -1, -n]), 0) for n in shape]
                if layout == "transposed":
                    lengths.reverse()
                start = int(layout == "shifted")
                padding = 0 if layout in ("dense", "transposed") else 16 + -lengths[-1] % 16
                whole = random.random((*lengths[:-1], lengths[-1] + padding)) * high
                key = (..., slice(start, start + lengths[-1]))
                return View(whole.astype(dtype), key, layout == "transposed")

            a, b = array(self.dtypes[0], layouts[0]), array(self.dtypes[1], layouts[1])
            at = array("i4", layouts[2], high=table + (chance.random() < 0.1) * 0.01)
            out, first, second = (array(d, layouts[3]) for d in (self.dtypes[2], "f4", "f4"))
            arguments = [
                *(
                    a,
                    b,
                    array("f4", "dense", (max(shape), 3)),
                    array("f4", layouts[4], (table,)),
                    at,
                ),
                *(out, first, first if is_aliased else second, np.zeros(80, "i4")),
                *(chance.choice([-1, 0, 1, 2, 4, 5]), np.float32(chance.random() * 9)),
                np.zeros((*shape, 3), "f4"),
            ]
            yield self.geometry(shape), arguments

    def geometry(self, shape):
        choose = self.chance.choice
        if self.is_strided:
            return [choose([1, 3, 8]), choose([64, 64, 256, 50])]
        if self.chance.random() < 0.7:
            return tuple(shape)
        block = (choose([32, 16, 7]), choose([1, 4, 3]), choose([1, 2]))[: self.rank]
        extra = choose([0, 0, 1, -1])
        grid = [max(-(-n // size) + extra, 1) for n, size in zip(shape[::-1], block, strict=True)]
        return [tuple(grid), block]
