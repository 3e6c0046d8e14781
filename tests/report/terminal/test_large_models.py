"""Models far deeper than Python's recursion limit allows a view to follow."""

import pytest
from harness import strict_json
from scenes import Scene
from screen_text import as_text

from torchblame.analysis.diff import compare
from torchblame.report.html.payload import report_payload
from torchblame.report.json_report import as_json

DEPTH = 1_100


@pytest.fixture(scope="module")
def deep():
    scene = Scene()
    frames = " ".join(f"4 @{'.'.join('a' * depth)}" for depth in range(DEPTH))
    scene.op("aten::mm", 0, 3, f"11 {frames} 5")
    scene.op("aten::add", 3, 4, "11 4 @ 6")
    scene.step(0, 4)
    return scene.run()


def test_each_enclosing_module_has_the_cost_once(deep):
    modules = strict_json(as_json(deep))["modules"]
    assert [module["total_ms"] for module in modules] == [4] + [3] * (DEPTH - 1)
    assert compare(deep, deep).modules.height == DEPTH


def test_the_terminal_shows_them(deep):
    assert f"{DEPTH - 8:,} more modules" in as_text(deep)
    rows = [row.split()[:2] for row in as_text(deep, ["module"]).splitlines()]
    assert rows.count(["3.00", "3.00"]) == DEPTH - 1  # in all, and forward
    assert f"from train.py:4 main ×{DEPTH:,}" in as_text(deep, ["stack"])


def test_the_page_shows_them(deep):
    payload = report_payload(deep)
    assert [module["parent"] for module in payload["modules"]] == [None, *range(DEPTH - 1)]
    assert {payload["lines"][module["line"]]["line"] for module in payload["modules"]} == {5}
