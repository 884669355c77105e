"""The back end learns what PTX does from its traits, whether it is the language's or a user's."""

import operator

import pytest

import oxide.lang as ox
from oxide import ir
from oxide.codegen.frontend.primitives.assembly import facts_from_text

MATRIX, LINE = ox.spec(ox.f16, 2, order="C"), ox.spec(ox.f32, order="C")


def test_the_language_declares_every_trait_that_its_text_shows():
    @ox.kernel(block=128, cluster=2)
    def everything(matrix: ox.Mut, line: ox.Mut):
        tile, vector = ox.Tiles(1, (64, 64), ox.f16)[0], ox.shared(64, ox.f32)
        barrier, total = ox.MBarriers(1)[0], ox.Accumulator(64)
        ox.tma.prefetch(matrix, (0, 0), tile)
        ox.tma.load(tile, matrix, (0, 0), barrier)
        ox.tma.load_run(vector, line[:64], barrier)
        ox.tma.load_run(vector, line[:64], barrier, multicast=True)
        ox.tma.send_run(vector, vector, barrier, 1)
        total.multiply(tile, tile)
        total.wait()
        ox.tma.store(matrix, (0, 0), tile)
        ox.tma.reduce_run(operator.add, line[:64], vector)
        ox.tma.commit()
        ox.tma.wait()

    kernel = ir.parse(everything.compile(MATRIX, LINE, target="sm_90a").ir)
    seen = set()
    for op in (op for op in kernel.body.walk() if op.name == "target.asm"):
        shown = set(facts_from_text(op.attributes["template"])["traits"])
        assert shown <= set(op.attributes.get("traits", ())), op.attributes["template"]
        seen |= shown
    assert seen == {"async_mma", "mma_commit", "bulk_copy"}


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("cp.async.bulk.commit_group;", "DELAY:"),
        ("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [$0], [$1], 16;", "DELAY:"),
        ("barrier.cluster.arrive; barrier.cluster.wait;", "barrier.cluster.arrive"),
        (
            ".reg .f32 d<4>; .reg .b64 at; wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16"
            " {d0, d1, d2, d3}, at, at, 1, 1, 1, 0, 0;",
            "wgmma.wait_group.sync.aligned 0;",
        ),
    ],
    ids=["bulk copy", "bulk reduction", "cluster barrier", "wgmma"],
)
def test_a_faulted_kernel_finishes_what_a_users_ptx_started(template, expected):
    @ox.kernel(block=128)
    def start(x: ox.Mut, count: int, text: ox.Const[str]):
        barrier = ox.MBarriers(1)[0]
        ox.ptx(text, x, ox.shared(4, ox.f32), writes=x)
        assert count > 0
        barrier.wait(0)

    def occurrences(text):
        return start.compile(LINE, 1, text, target="sm_90a").ptx.count(expected)

    assert occurrences(template) > template.count(expected)
    assert occurrences(f"membar.cta; // {template}") == 0
