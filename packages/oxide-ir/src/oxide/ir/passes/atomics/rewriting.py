"""Emits the aggregated kernel: the bins' initialisation, the body, and the flush at its end."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from oxide.ir.analysis import requirements
from oxide.ir.builder import TRUE, Builder, compare, conjunction, wrapped
from oxide.ir.dialects import DEFINITIONS
from oxide.ir.dialects.control import falls_through
from oxide.ir.dialects.gpu import WARP_SIZE
from oxide.ir.nodes import Constant, Kernel, Op, Parameter, Region, Value
from oxide.ir.passes.atomics.planning import Accumulator, Plan, Variation, axes_of
from oxide.ir.passes.atomics.reductions import Reduction, apply, cast, join_words, split_words, when
from oxide.ir.passes.versioning import clone
from oxide.ir.types import BOOL, I32, I64, SHARED, U32, U64

_ZERO, _ONE = Constant(I64, 0), Constant(I64, 1)
_TRUSTED = {"axis": None, "wrap": False, "trusted": True}
"""The attributes of an `index` that only tells range analysis of a bound."""

Partials = dict[Accumulator, Value]
Span = tuple[Value, Value]
"""A range of bytes: its start and its end."""


def rewrite(kernel: Kernel, plan: Plan) -> None:
    """Carry out a plan that has at least one accumulator, or bins."""
    _Rewriter(kernel, plan).run()


class _Table(NamedTuple):
    """Partial results in shared memory, for `length` adjacent numbers at an array's `start`."""

    reduction: Reduction
    memory: Value
    start: Value
    length: Value


class _Rewriter:
    def __init__(self, kernel: Kernel, plan: Plan) -> None:
        self.kernel, self.plan, self.builder = kernel, plan, Builder(Region())
        self.accumulators = {site.op: each for each in plan.accumulators for site in each.sites}
        self.binned = {site.op: (r, site) for r, bins in plan.bins.items() for site in bins.sites}
        self.location = [*self.accumulators, *self.binned][0].location
        self.axes = 3 if kernel.attributes.get("block") else requirements(kernel).index_dims
        self.tables: dict[Reduction | Accumulator, _Table] = {}
        self.carried: dict[Op, list[Accumulator]] = {}
        """For a scope or a loop, the accumulators that change in it, which its jumps pass on."""

    def run(self) -> None:
        builder, plan = self.builder, self.plan
        builder.location = self.location
        body = _returning_to_its_end(self.kernel.body)
        if plan.blocks > 1:
            body = self._persistent(body)
        self.kernel.body = builder.region
        if plan.distinct_arrays or plan.distinct_elements:
            self._run_if_aliased(body)
        self._allocate()
        partials = self._append([body], {one: one.reduction.identity for one in plan.accumulators})
        builder.location = self.location
        for accumulator, partial in partials.items():
            self._flush_accumulator(accumulator, partial)
        self._flush_tables()
        builder.emit("return")

    def _persistent(self, body: Op) -> Op:
        """A loop that runs `body` for each of several consecutive blocks along x."""
        builder, attributes, blocks = self.builder, self.kernel.attributes, self.plan.blocks
        # A coarsened kernel's last six parameters are its logical grid and block.
        threads = apply(builder, "mul", self.kernel.parameters[-6], self.kernel.parameters[-3])
        threads = builder.value("index", [threads, Constant(I64, I32.bounds[1])], I64, **_TRUSTED)
        width = attributes["tile"][0] * attributes["block"][0]
        total = apply(builder, "floordiv", apply(builder, "add", threads, width - 1), width)
        first = apply(builder, "mul", self._position("block_idx", 0), blocks)
        first = builder.value("index", [first, total], I64, **_TRUSTED)
        stop = apply(builder, "min", apply(builder, "add", first, blocks), total)
        attributes["tile"] = (attributes["tile"][0] * blocks, *attributes["tile"][1:])

        block, limit = Value(I64), Constant(I64, attributes.get("max_blocks") or I32.bounds[1])
        for op in body.body.walk():
            if op.name == "gpu.position" and op.attributes == {"name": "block_idx", "axis": 0}:
                self.plan.definitions[op.result] = replace(op)  # For use outside the loop.
                # Range analysis still needs the bound that it had for the block's index.
                op.name, op.operands, op.attributes = "index", [block, limit], dict(_TRUSTED)
        loop = Op(
            "for", [first, stop, _ONE], [], {}, [Region([block], [body])], None, self.location
        )
        Builder(loop.body).emit("continue", target=loop)
        return loop

    def _run_if_aliased(self, body: Op) -> None:
        """Emit a copy of the kernel as it was written, for a launch whose arrays overlap."""
        builder, plan = self.builder, self.plan
        # The two copies share each thread's arrays.
        for region in [region for op in Region(ops=[body]).walk() for region in op.regions]:
            builder.region.ops += [op for op in region.ops if op.name == "local"]
            region.ops = [op for op in region.ops if op.name != "local"]
        addresses = functools.cache(self._addresses)
        pairs = [(addresses(first), addresses(second)) for first, second in plan.distinct_arrays]
        pairs += [(self._element(a), self._element(b)) for a, b in plan.distinct_elements]
        are_apart = []
        for first, second in pairs:
            orders = [
                compare(builder, "le", a[1], b[0]) for a, b in ((first, second), (second, first))
            ]
            are_apart.append(builder.value("or", orders, BOOL))
        aliased = Region(ops=[clone(body, {}, {})])
        Builder(aliased).emit("return")
        builder.emit(
            "if", [conjunction(builder, are_apart)], regions=[Region(), aliased], likely=True
        )

    def _span(self, array: Parameter) -> Span:
        """The offsets between which the array's elements lie."""
        builder, parameters = self.builder, self.kernel.parameters
        start: Value = _ZERO
        end: Value = Constant(I64, array.attributes["itemsize"])
        for length, stride in axes_of(self.kernel, array):
            last = apply(builder, "max", apply(builder, "sub", parameters[length], 1), 0)
            reach = apply(builder, "mul", last, parameters[stride])
            start = apply(builder, "add", start, apply(builder, "min", reach, 0))
            end = apply(builder, "add", end, apply(builder, "max", reach, 0))
        return start, end

    def _addresses(self, array: Parameter) -> Span:
        builder = self.builder
        address = cast(builder, builder.value("address", [array], U64), I64)
        start, end = (apply(builder, "add", address, offset) for offset in self._span(array))
        return start, end

    def _element(self, accumulator: Accumulator) -> Span:
        start = self._offset(accumulator)
        return start, apply(self.builder, "add", start, accumulator.reduction.type.size)

    def _offset(self, accumulator: Accumulator) -> Value:
        """Compute the accumulator's offset again, with none of the checks and promises that held
        where its atomics were. It means nothing in a thread that ran none of them."""
        builder, needed = self.builder, set(accumulator.sites[0].offsets)
        for value, op in reversed(self.plan.definitions.items()):
            if value in needed:
                needed.update(op.operands)
        copies: dict[Value, Value] = {}
        for value, op in self.plan.definitions.items():
            if value not in needed:
                continue
            operands = [copies.get(operand, operand) for operand in op.operands]
            if op.name == "index":
                copies[value] = (
                    wrapped(builder, *operands) if op.attributes["wrap"] else operands[0]
                )
            else:
                facts = {name: op.attributes[name] for name in DEFINITIONS[op.name].attributes}
                copies[value] = builder.value(op.name, operands, value.type, **facts)
        return self._sum([copies.get(part, part) for part in accumulator.sites[0].offsets])

    def _sum(self, offsets: Sequence[Value]) -> Value:
        total: Value = _ZERO
        for offset in offsets:
            total = apply(self.builder, "add", total, offset)
        return total

    def _position(self, name: str, axis: int) -> Value:
        block = self.kernel.attributes.get("block")
        if block and name == "block_dim":
            return Constant(I64, block[axis])
        if block and name == "thread_idx" and block[axis] == 1:
            return _ZERO
        return self.builder.value("gpu.position", [], I64, name=name, axis=axis)

    def _rank_and_size(self) -> tuple[Value, Value]:
        """The thread's flat position in its block, and the block's number of threads."""
        builder = self.builder
        rank, size = self._position("thread_idx", 0), self._position("block_dim", 0)
        for axis in range(1, self.axes):
            before = apply(builder, "mul", self._position("thread_idx", axis), size)
            rank = apply(builder, "add", rank, before)
            size = apply(builder, "mul", size, self._position("block_dim", axis))
        return rank, size

    def _allocate(self) -> None:
        """Fill the bins with identities, and likewise a place for each block-wide accumulator."""
        builder = self.builder

        def table(reduction: Reduction, size: int, start: Value, length: Value) -> _Table:
            align = reduction.partial_type.size
            memory = builder.value("gpu.shared", [], SHARED, bytes=size, align=align)
            return _Table(reduction, memory, start, length)

        for reduction, bins in self.plan.bins.items():
            length = apply(builder, "floordiv", self._span(reduction.array)[1], reduction.type.size)
            # The shape guards ensure this, but range analysis does not read them.
            length = apply(builder, "min", length, bins.capacity // reduction.partial_type.size)
            self.tables[reduction] = table(reduction, bins.capacity, _ZERO, length)
        for each in self.plan.accumulators:
            if each.variation is Variation.NONE:
                size = each.reduction.partial_type.size
                self.tables[each] = table(each.reduction, size, self._offset(each), _ONE)
        for filled in self.tables.values():
            identity = filled.reduction.identity
            with self._each_place(filled) as (pointer, _):
                builder.emit("store", [pointer, identity], align=identity.type.size)
        if self.tables:
            builder.emit("gpu.barrier", aligned=True)

    @contextmanager
    def _each_place(self, table: _Table) -> Iterator[tuple[Value, Value]]:
        """Share a table's places among the block. Gives each one's pointer and array offset."""
        builder, (rank, size) = self.builder, self._rank_and_size()
        loop = None
        if table.length is _ONE:
            place: Value = _ZERO
            body = when(builder, compare(builder, "eq", rank, 0))
        else:
            place = Value(I64)
            loop = builder.emit("for", [rank, table.length, size], regions=[Region([place])])
            body = loop.body
        with builder.inside(body):
            distance = apply(builder, "mul", place, table.reduction.partial_type.size)
            offset = apply(builder, "mul", place, table.reduction.type.size)
            pointer = builder.value("offset", [table.memory, distance], SHARED)
            yield pointer, apply(builder, "add", table.start, offset)
            if loop:
                builder.emit("continue", target=loop)

    def _append(self, ops: list[Op], partials: Partials) -> Partials:
        """Emit `ops` with their atomics replaced, and give the accumulators' values after them."""
        builder, partials = self.builder, dict(partials)
        for op in ops:
            builder.location = op.location
            if accumulator := self.accumulators.get(op):
                reduction, partial = accumulator.reduction, partials[accumulator]
                partials[accumulator] = reduction.accumulate(builder, partial, op.operands[1])
            elif op in self.binned:
                reduction, site = self.binned[op]
                partial = reduction.accumulate(builder, reduction.identity, op.operands[1])
                self._update(reduction, self._sum(site.offsets), partial)
            elif op.regions:
                partials |= self._append_nested(op, partials)
            else:
                if op.target:
                    op.operands += [partials[each] for each in self.carried[op.target]]
                builder.region.ops.append(op)
        return partials

    def _append_nested(self, op: Op, partials: Partials) -> Partials:
        """Emit a branch, a scope or a loop, and give the new values of what changes in it."""
        inner = (self.accumulators.get(nested) for nested in Region(ops=[op]).walk())
        changed = list(dict.fromkeys(filter(None, inner)))
        if op.name == "if" and changed and any(map(falls_through, op.regions)):
            # A value leaves a region only on a jump.
            branch, op = op, Op("scope", [], [], {}, [Region(ops=[op])], None, op.location)
            for region in filter(falls_through, branch.regions):
                Builder(region).emit("exit", target=op)
        self.carried[op] = changed

        def fresh() -> Partials:
            return {each: Value(each.reduction.partial_type) for each in changed}

        arguments = fresh() if op.name in ("for", "loop") else {}
        results = fresh() if op.name in ("for", "scope") else {}
        op.operands += [partials[each] for each in arguments]
        op.results += results.values()
        for region in op.regions:
            region.arguments += arguments.values()
            ops, region.ops = region.ops, []
            with self.builder.inside(region):
                self._append(ops, partials | arguments)
        self.builder.region.ops.append(op)
        return results

    def _update(self, reduction: Reduction, offset: Value, partial: Value) -> None:
        """Apply a partial result to the array's bins, or to the array if it has none."""
        builder, table = self.builder, self.tables.get(reduction)
        if table is None:
            reduction.update_array(builder, offset, partial)
            return
        distance = apply(builder, "mul", offset, partial.type.size // reduction.type.size)
        reduction.update_shared(
            builder, builder.value("offset", [table.memory, distance], SHARED), partial
        )

    def _flush_accumulator(self, accumulator: Accumulator, partial: Value) -> None:
        builder, reduction = self.builder, accumulator.reduction
        table, conditions = self.tables.get(accumulator), []
        offset = table.start if table else self._offset(accumulator)
        # ptxas itself reduces a warp's 32-bit integers, if it can see that they have one address.
        is_native = table and partial.type in (I32, U32)
        if accumulator.variation <= Variation.RUNS and not is_native:
            partial, is_first = self._reduce_runs(reduction, partial, None if table else offset)
            conditions.append(is_first)
        conditions.append(reduction.differs_from_identity(builder, partial))
        with builder.inside(when(builder, conjunction(builder, conditions))):
            if table:
                reduction.update_shared(builder, table.memory, partial)
            else:
                self._update(reduction, offset, partial)

    def _reduce_runs(
        self, reduction: Reduction, partial: Value, offset: Value | None
    ) -> tuple[Value, Value]:
        """A segmented reduction of the warp's runs of adjacent lanes that have the same `offset`.

        Gives the total, and whether this is the run's first lane, which alone has it. A lane that
        has faulted, or that the block lacks, ends a run, so nothing is taken from it.
        """
        builder = self.builder

        def shuffled(value: Value, distance: int) -> Value:
            words = [
                builder.value("gpu.shuffle_down", [word], U32, distance=distance)
                for word in split_words(builder, value)
            ]
            return join_words(builder, words, value.type)

        present = builder.value("gpu.ballot", [TRUE], U32)
        # A lane's bit says that the next lane is in its run.
        links = apply(builder, "and", present, apply(builder, "shr", present, 1))
        if offset is not None:
            is_same = compare(builder, "eq", offset, shuffled(offset, 1))
            links = apply(builder, "and", links, builder.value("gpu.ballot", [is_same], U32))
        lane = apply(builder, "and", cast(builder, self._rank_and_size()[0], U32), WARP_SIZE - 1)
        ahead = apply(builder, "shr", links, lane)
        for distance in (1, 2, 4, 8, 16):
            mask = (1 << distance) - 1
            is_in_run = compare(builder, "eq", apply(builder, "and", ahead, mask), mask)
            total = reduction.combine(builder, partial, shuffled(partial, distance))
            partial = builder.value("select", [is_in_run, total, partial], partial.type)
        behind = apply(builder, "shr", apply(builder, "shl", links, 1), lane)
        return partial, compare(builder, "eq", apply(builder, "and", behind, 1), 0)

    def _flush_tables(self) -> None:
        builder = self.builder
        if self.tables:
            # Not `aligned`, since a thread that has faulted has exited.
            builder.emit("gpu.barrier")
        for table in self.tables.values():
            reduction, type = table.reduction, table.reduction.partial_type
            with self._each_place(table) as (pointer, offset):
                partial = builder.value("load", [pointer], type, align=type.size)
                with builder.inside(
                    when(builder, reduction.differs_from_identity(builder, partial))
                ):
                    reduction.update_array(builder, offset, partial)


def _returning_to_its_end(body: Region) -> Op:
    """A kernel's body as a scope, which each `return` exits."""
    scope = Op("scope", [], [], {}, [body])
    for op in body.walk():
        if op.name == "return" and "unreachable" not in op.attributes:
            op.name, op.target = "exit", scope
    return scope
