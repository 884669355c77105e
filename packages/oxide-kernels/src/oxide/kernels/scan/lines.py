"""A scan of many lines, or of a few short ones: a warp walks each, and waits for no other."""

import oxide.lang as ox
from oxide.kernels.dispatch.indexing import count_parts, part
from oxide.kernels.scan import runs, tuning
from oxide.kernels.scan.rules import Rule
from oxide.kernels.scan.runs import Arrays


@ox.kernel(block=tuning.LINE_THREADS, negative_indices=False)
def scan_lines(
    rule: Rule, inputs: Arrays, results: Arrays, exclusive: ox.Const[bool], width: ox.Const[int]
) -> None:
    """Scans the last axis, in runs of `width`."""
    line, leading, row = ox.warp.index(), inputs[0].ndim - 1, ox.warp.size * width
    if line >= count_parts(inputs[0], leading):
        return
    sources = tuple(part(x, line, leading) for x in inputs)
    targets = tuple(part(out, line, leading) for out in results)
    length, carry = len(sources[0]), rule.identity
    for first in range(0, length, tuning.LINE_ROWS * row):
        starts = [first + n * row + ox.warp.rank * width for n in range(tuning.LINE_ROWS)]
        loaded = [runs.load(sources, start, width) for start in starts]
        for n, start in ox.unroll(enumerate(starts)):
            if first + n * row < length:
                run = runs.terms(rule, loaded[n], length - start)
                values, carry = runs.scan_row(rule, run, carry, exclusive)
                runs.store(targets, start, values)
