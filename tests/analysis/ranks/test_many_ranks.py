"""A job of more ranks than are summed at once, in which late ranks differ."""

import polars as pl
import pytest
from scenes import LOOP, Scene, by_line, ns

from torchblame.analysis.merge import merge
from torchblame.analysis.model.wording import duration
from torchblame.analysis.reduce import reduce
from torchblame.analysis.time.groups import group
from torchblame.report.terminal.text import figure
from torchblame.store.schema import NONE

RANKS, SLOW, LARGE, MIB = 70, 40, 69, 2**20


def rank_of(rank):
    scene = Scene(id=f"rank{rank}", rank=rank, world_size=RANKS, ledger="whole")
    scene.op("aten::mm", 0, 80 if rank == SLOW else 10, "1 @ @a 2")
    size = (8 if rank == LARGE else 1) * MIB
    for ms, change in ((1, size), (2, -size)):
        made = LOOP, ns(ms), scene.name("cpu"), 1, change, scene.stack("1 @ @a 2"), NONE, NONE
        scene.rows["allocs"].append(made)
    if rank == LARGE:
        scene.op("aten::sort", 80, 87, "1 @ @b 3")
    scene.step(0, 100)
    return reduce(scene.process())


@pytest.fixture(scope="module")
def run():
    return merge([rank_of(rank) for rank in range(RANKS)])


def test_lines_and_modules_have_the_mean_the_slowest_rank_and_the_highest_peak(run):
    figures = ["total_ms", "max_ms", "max_rank", "peak_bytes"]
    for row in (run.lines.filter(line=2), run.modules.filter(path="a")):
        assert row.select(figures).row(0) == pytest.approx((11, 80, SLOW, 8 * MIB))
    for row in (run.lines.filter(line=3), run.modules.filter(path="b")):
        assert row.select(figures).row(0) == pytest.approx((0.1, 7, LARGE, 0))
    assert by_line(run, "inclusive_ms")[1] == 11.1


def test_operators_and_groups_count_every_rank(run):
    assert dict(run.ops.select("name", "self_ms").rows()) == pytest.approx(
        {"aten::mm": 11, "aten::sort": 0.1}
    )
    modules = group(run, ["module"]).filter(path="a")
    assert modules.select("total_ms", "peak_bytes").row(0) == pytest.approx((11, 8 * MIB))


def test_each_ranks_costs_are_kept_apart_from_their_sum(run):
    assert run.costs.filter(op="aten::mm").height == 1
    assert pl.concat(run.rank_costs).filter(op="aten::mm")["rank"].to_list() == [*range(RANKS)]
    assert run.rank_costs.of(SLOW)["op_ms"].sum() * RANKS == pytest.approx(80)


def test_the_order_of_adding_does_not_decide_how_a_tie_is_shown():
    above, below = 3.275 + 1e-14, 3.275 - 1e-14
    assert (figure(above), duration(above)) == (figure(below), duration(below))
