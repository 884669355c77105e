"""Random kernels full of indices, and what CPython makes of them."""

SCALARS = ("m", "n")
LENGTHS = ("len(x)", "len(y)", "len(at)", "grid.shape[0]", "grid.shape[1]")
_COMPARISONS = ("<", "<=", ">", ">=", "==", "!=", "<", ">=")


class Program:
    """The source of `main(x, y, at, grid, out, m, n, thread)`. Only `out` is written."""

    def __init__(self, chance):
        self.chance, self.count = chance, 0
        body = self.block(["thread", *SCALARS], [], depth=0)
        head = ["def main(x, y, at, grid, out, m, n, thread):", "    total = 0"]
        self.source = "\n".join([*head, *body, "    out[thread, 0] += total", ""])

    def fresh(self):
        self.count += 1
        return f"v{self.count}"

    def atom(self, names):
        pick = self.chance.random()
        if pick < 0.65:
            return self.chance.choice(names[-3:] if pick < 0.45 else names)
        return self.chance.choice(LENGTHS) if pick < 0.85 else str(self.chance.randint(0, 4))

    def number(self, names, depth=2):
        choose = self.chance.choice
        if depth == 0 or self.chance.random() < 0.35:
            return self.atom(names)
        a, b, small = self.number(names, depth - 1), self.atom(names), self.chance.randint(1, 3)
        return choose(
            [
                *[f"({a} {choose('+-')} {small})", f"({a} {choose('+-')} {b})"] * 3,
                *[f"({a} * {b})", f"({a} * {small})", f"({a} // {small + 1})", f"({a} % {b})"],
                *[f"({a} // {b})", f"({a} % {small + 1})", f"min({a}, {b})", f"max({a}, {b})"],
                *[f"({a} & {2**small - 1})", f"({a} >> {small})", f"({a} << {small})", f"(-{b})"],
                *[f"({small} << ({a} & 3))", f"({a} {choose('|^')} {b})", f"abs({a})"],
                *[f"Int(at[{a}])", f"Int(at[{b}])", f"({a} if {self.test(names, 0)} else {b})"],
            ]
        )

    def test(self, names, depth=1):
        choose = self.chance.choice
        if depth and self.chance.random() < 0.3:
            return f"({self.test(names, 0)} {choose(['and', 'or', '&'])} {self.test(names, 0)})"
        left = self.number(names, depth)
        if self.chance.random() < 0.4:
            return f"(0 <= {left} < {choose(LENGTHS)})"
        return f"({left} {choose(_COMPARISONS)} {self.number(names, depth)})"

    def element(self, names):
        first, second = self.number(names, self.chance.randint(0, 2)), self.number(names, 1)
        view = f"x[{self.atom(names)} :][{first}]"
        return self.chance.choice(
            [*[f"x[{first}]", f"y[{first}]"] * 2, f"grid[{first}, {second}]", view]
        )

    def block(self, names, loops, depth):
        lines = []
        for _ in range(self.chance.randint(1, 3 - (depth > 1))):
            lines += self.statement(names := list(names), loops, depth)
        return ["    " + line for line in lines]

    def statement(self, names, loops, depth):
        pick = self.chance.random()
        if depth < 3 and pick < (0.5, 0.3, 0.15)[depth]:
            return self.loop(names, loops, depth)
        if depth < 3 and pick < 0.55:
            lines = [f"if {self.test(names)}:", *self.block(names, loops, depth + 1)]
            return lines + ["else:", *self.block(names, loops, depth + 1)] * (pick > 0.5)
        if pick < 0.63:
            value = self.number(names)
            names.append(self.fresh())
            return [f"{names[-1]} = {value}"]
        if pick < 0.68:
            jumps = ["return", *["break", "continue"] * 2 * bool(loops)]
            return [f"if {self.test(names)}:", "    " + self.chance.choice(jumps)]
        if pick < 0.71:
            return [f"assert {self.test(names)}"]
        if pick < 0.77:
            return [f"out[thread, {self.number(names, 1)}] += 1"]
        return [f"total = (total * 3 + Int({self.element(names)}) + {self.atom(names)}) & 0xFFFF"]

    def loop(self, names, loops, depth):
        choose, name = self.chance.choice, self.fresh()
        limit, start = (
            choose([*LENGTHS, "min(m, 9)", "3", "Int(at[thread])"]),
            choose(["0", "1", "thread"]),
        )
        body = self.block([*names, name], [*loops, name], depth + 1)
        if self.chance.random() < 0.25:
            step = choose([f"{name} += 1", f"{name} = 2 * {name} + 1", f"{name} += thread + 1"])
            return [f"{name} = {start}", f"while {name} < {limit}:", f"    {step}", *body]
        either_way = choose(["1", "1 - (n & 2)"])
        bounds = choose(
            [
                *[limit] * 3,
                *[f"{start}, {limit} - 1", f"{start}, {limit}, 2", f"{start}, {limit}, thread + 1"],
                *[f"{limit} - 1, -1, -1", f"{limit}, {start}, -3", f"-2, {limit}"],
                f"max(-3, min({self.number(names, 1)}, 9)), {limit}, {either_way}",
            ]
        )
        carried = self.fresh()
        if self.chance.random() < 0.3:
            body = self.block([*names, name, carried], [*loops, name], depth + 1)
            body.append(f"    {carried} = {self.number([*names, name, carried])}")
        return [f"{carried} = {start}", f"for {name} in range({bounds}):", *body]


class Overflow(Exception):
    """The program's integers left 64 bits, beyond which a kernel's differ from CPython's."""


class Int(int):
    """On the host, an `int` that watches for that."""

    def _watch(name):
        def apply(*operands):
            result = getattr(int, name)(*operands)
            if not -(2**63) <= result < 2**63:
                raise Overflow
            return Int(result)

        return apply

    for _name in [
        *["add", "sub", "mul", "floordiv", "mod", "lshift", "rshift", "and", "or", "xor"]
    ]:
        vars()[f"__{_name}__"], vars()[f"__r{_name}__"] = (
            _watch(f"__{_name}__"),
            _watch(f"__r{_name}__"),
        )
    __neg__, __abs__ = _watch("__neg__"), _watch("__abs__")
