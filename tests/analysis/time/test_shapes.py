"""Sums by shape, and FLOPs, where only the first steps have shapes."""

import pytest
from scenes import Scene

SMALL, LARGE = "[[10,10],[10,10]]", "[[30,10],[10,10]]"


def four_steps(extra=lambda scene, start, shaped: None, slower=1):
    scene = Scene()
    for step in range(4):
        start, shaped = step * 100, step < 1
        length = 1 if shaped else slower
        scene.step(start, start + 100)
        scene.op("aten::mm", start, start + length, "1", shapes=SMALL if shaped else None)
        scene.op(
            "aten::mm", start + 10, start + 10 + 3 * length, "1", shapes=LARGE if shaped else None
        )
        extra(scene, start, shaped)
    return {op["name"]: op for op in scene.run().ops.to_dicts()}


def test_later_steps_are_shared_among_the_first_ones_shapes():
    mm = four_steps()["aten::mm"]
    assert (mm["calls"], mm["flops"]) == (8, 4 * (2000 + 6000))
    rows = {row["inputs"]: (row["calls"], row["self_ms"], row["flops"]) for row in mm["shapes"]}
    assert rows == {SMALL: (4, pytest.approx(4), 8000), LARGE: (4, pytest.approx(12), 24000)}


def test_a_rate_is_that_of_the_calls_whose_shapes_are_known():
    mm = four_steps(slower=5)["aten::mm"]
    assert mm["self_ms"] == pytest.approx(4 + 3 * 20)
    assert mm["flops_per_s"] == pytest.approx(8000 / 4e-3)


def test_an_operator_that_somewhere_never_had_shapes_has_no_count():
    def extra(scene, start, shaped):
        shapes = "[[2,10,10],[2,10,10]]" if shaped else None
        scene.op("aten::bmm", start + 50, start + 51, "2", shapes=shapes)
        if not shaped:
            scene.op("aten::mm", start + 60, start + 61, "3")

    ops = four_steps(extra)
    assert (ops["aten::mm"]["calls"], ops["aten::mm"]["flops"]) == (11, None)
    assert ops["aten::bmm"]["flops"] == 4 * 4000


def test_counts_are_weighed_once_as_calls_are():
    scene, now = Scene(), 0
    for number in range(20):
        length, recorded = 100 if number % 10 == 1 else 20, int(number < 4)
        scene.step(now, now + length, observed=recorded, recorded=recorded)
        for start in range(now, now + length * recorded, 10):
            scene.op("aten::mm", start, start + 2, "1", shapes=SMALL if number < 2 else None)
        now += length
    [mm] = scene.run().ops.to_dicts()
    weighed_calls = 4 * (0.1 * 10 + 0.9 * 2)
    assert (mm["flops"], mm["flops_per_s"]) == pytest.approx((weighed_calls * 2000, 1e6))
