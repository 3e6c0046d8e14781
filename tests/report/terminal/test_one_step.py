"""`report --step N` and `--by function`."""

import pytest
from harness import strict_json
from literal_budget import step, whole_run
from scenes import Scene, training_step

from torchblame.analysis.breakdowns.one_step import one_step
from torchblame.errors import TorchblameError
from torchblame.report.json_report import as_json
from torchblame.report.terminal import console, screen


@pytest.fixture(scope="module")
def spiky():
    return whole_run([step({30: 400} if number == 20 else None) for number in range(5, 40)])


def shown(run, chosen=None, by=()):
    text = console.render(screen.sections(run, by, step=chosen))
    return [" ".join(line.split()) for line in text.splitlines()]


def test_a_recorded_step_alone(project):
    scene, now = Scene(), 0
    for slow in (0, 50, 0):
        training_step(scene, now, slow)
        scene.step(now, now + 20 + slow)
        now += 20 + slow
    scene.save(project.folder / "a")
    report = strict_json(project.torchblame("report", "a", "--step", "1", "--json").stdout)
    assert report["verdict"].startswith("Step 1 took 70 ms, against a usual 20 ms")
    assert (report["lines"][0]["line"], report["lines"][0]["total_ms"]) == (10, 52)
    assert report["step"] == {"step": 1, "total_ms": 70, "sampled_lines": None}


def test_a_long_step_that_was_not_recorded_has_its_samples(spiky):
    run, chosen = one_step(spiky, 20)
    assert "95% 400 train.py:30 line_30()" in shown(run, chosen)
    assert strict_json(as_json(run, step=chosen))["step"]["sampled_lines"][0]["total_ms"] == 400


@pytest.mark.parametrize(("number", "words"), [(19, "are 2, 3, 4 and 20"), (40, "steps 0 to 39")])
def test_any_other_step_gets_those_that_would_do(spiky, number, words):
    with pytest.raises(TorchblameError, match=words):
        one_step(spiky, number)


def test_by_function_sums_its_lines():
    scene = Scene()
    for start, frame in enumerate(["train.py:3:load", "train.py:4:load", "train.py:9:fit"]):
        scene.op("aten::mm", start, start + 1, frame)
    scene.step(0, 3)
    assert shown(scene.run(), by=["function"])[-2:] == [
        "2.00 2.00 0 0 load train.py",
        "1.00 1.00 0 0 fit train.py",
    ]
