"""Random kernels with shared memory and barriers, and no races."""

import numpy as np

from .both_ways import View

_PARAMETERS = "a: ox.Array, b: ox.Array, out: ox.Disjoint, board: ox.Mut, counts, m"
_SIDE = 16
"""No block is longer along any axis."""


class BlockProgram:
    """The source of a kernel `main`, whose phases write and then read its shared arrays in turn."""

    def __init__(self, chance):
        self.chance = chance
        self.block = chance.choice([(16, 16), (8, 4), (8, 8), (16, 2), (5, 3)])
        self.dtypes = {name: chance.choice(["f32", "f32", "f64", "f16"]) for name in "pqs"}
        shape = self.block[1], self.block[0] + chance.choice([0, 0, 1])
        lines = [f"{name} = ox.shared({shape}, ox.{dtype})" for name, dtype in self.dtypes.items()]
        lines += [
            "r, c = ox.index_2d()",
            "x, y = ox.thread_idx.x, ox.thread_idx.y",
            "total, t = ox.f32(0), 0",
            "p[y, x] = q[y, x] = s[y, x] = 1",
            "ox.block.sync()",
        ]
        if chance.random() < 0.15:
            lines += ["if ox.block_idx.x > m + 1:", "    return"]
        bounds = chance.choice(["0, a.shape[1], 4", "0, a.shape[1], 16", "m", "2", "1, m + 2"])
        lines += [f"for t in range({bounds}):", *self.indented(self.phases())]
        lines += ["t = 0", *self.phases()] * (chance.random() < 0.3)
        lines += ["if r < out.shape[0] and c < out.shape[1]:", "    out[r, c] = total"]
        lines += ["ox.atomic.add(counts, 0, 1)"] * (chance.random() < 0.3)
        self.source = "\n".join([f"def main({_PARAMETERS}):", *self.indented(lines), ""])

    def indented(self, lines):
        return ["    " + line for line in lines]

    def element(self, array, row, column):
        text = f"{array}[{row}, {column}]"
        if self.chance.random() < 0.02:
            return text
        return f"({text} if {row} < {array}.shape[0] and {column} < {array}.shape[1] else 2)"

    def phases(self):
        choose, (width, height) = self.chance.choice, self.block
        own = choose(["total % 7", "ox.block_idx.x", "ox.block_idx.y", "x", "t % 5", "p[y, x] + 1"])
        values = {
            "p": self.element("a", "r", "t + x"),
            "q": self.element("b", "t + y", "c"),
            "s": choose([own, self.element("a", "r", "c"), self.element("b", "y", "x")]),
        }
        lines = []
        for name, value in values.items():
            store = f"{name}[y, x] = ox.{self.dtypes[name]}(ox.f32({value}))"
            test = choose([*[None] * 6, "x < 3", "t % 2 == 0", "r < m + 9", "c % 3 == 0"])
            if name == "s" and self.chance.random() < 0.2:
                lines += [
                    "if y == 0:",
                    f"    for j in range(min(max(m, 0), 1), {height}, {choose([1, 2])}):",
                ]
                lines += [f"        s[j, x] = {self.element('b', 'j', 'c')}", "ox.block.sync()"]
            lines += [f"if {test}:", f"    {store}"] if test else [store]
            lines += [f"{name}[y, x] = {name}[y, x] // 2"] * (self.chance.random() < 0.15)
        reads = []
        if self.chance.random() < 0.25:
            inside = "r < board.shape[0] and {} < board.shape[1]"
            lines += [f"if {inside.format('c')}:", "    board[r, c] += total % 3"]
            reads += ["first = ox.block_idx.x * ox.block_dim.x", f"if {inside.format('first')}:"]
            reads += ["    total += board[r, first]"]
        count = choose([min(self.block), min(self.block), f"min(m, {min(self.block)})"])
        product = choose(
            ["{p} * {q}", "{p} * {q}", "{p} * {s}", "abs({q} - {s})", "{p} + {q} * {s}"]
        )
        terms = {"p": "p[y, k]", "q": "q[k, x]", "s": choose(["s[k, k]", f"s[y, {width - 1} - x]"])}
        term = product.format(**{name: f"ox.f32({text})" for name, text in terms.items()})
        update = choose(["total += {}", "total += {}", "total = min(total + 1, {})"]).format(term)
        reads += [f"for k in range({count}):", f"    {update}"]
        return [*lines, "ox.block.sync()", *reads, "ox.block.sync()"]

    def launches(self, count):
        """The arrays may reach beyond the grid, where no block of a tile may write."""
        chance = self.chance
        for _ in range(count):
            random = np.random.default_rng(chance.getrandbits(32))
            grid = chance.randint(1, 9), chance.randint(1, 9)
            cols, rows = (
                max(blocks * length + chance.choice([0, -1, -3, 2 * _SIDE]), 1)
                for blocks, length in zip(grid, self.block, strict=True)
            )
            depth = chance.choice([1, 4, 16, 21])

            def array(*shape, random=random):
                whole = (random.random((shape[0], 256)) * 9).astype("f4")
                return View(whole, (..., slice(shape[1])))

            inputs = array(rows, depth), array(depth, cols)
            outputs = array(rows, cols), array(rows, cols), np.zeros(1, "i4")
            yield [grid, self.block], [*inputs, *outputs, chance.choice([0, 1, 3, 20])]
