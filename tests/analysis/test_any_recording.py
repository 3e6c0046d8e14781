"""Whatever a recording holds, the report's sums keep their promises."""

import random

import pytest
from harness import strict_json
from scenes import BACKWARD, Scene
from screen_text import as_text

from torchblame.report.json_report import as_json
from torchblame.store.schema import SpanKind

STACKS = [
    None,
    "1",
    "1 7",
    "2 @ 4 @a",
    "2 @ 4 @a 8 @a.b",
    "2 @ torch/utils/checkpoint.py:1:checkpoint @a 8",
    f"3 {BACKWARD}",
    f"3 {BACKWARD} 9",
    f"3 {BACKWARD} torch/utils/checkpoint.py:2:backward @a 8",
    "lib/loop.py:1:run",
    "1 torchblame/record/hooks.py:1:hook",
]


def jumble(seed):
    """Events that overlap, contradict each other and lie outside the steps."""
    pick = random.Random(seed)
    recorder, lines = pick.choice(
        [("native", "sampled"), ("portable", "traced"), ("kineto", "none")]
    )
    scene = Scene(recorder=recorder, lines=lines)

    def when():
        start = pick.randrange(120) / 2
        return start, start + pick.choice([0, 0.5, 0.5, 1, 3, 12])

    for _ in range(pick.choice([0, 3, 25])):
        thread, seq = pick.choice([1, 1, 1, 2]), pick.randrange(-1, 4)
        name = pick.choice(["aten::mm", "aten::add", "Torch-Compiled Region: 0/0"])
        scene.op(name, *when(), pick.choice(STACKS), makes=pick.choice([None, seq]), thread=thread)
        if pick.random() < 0.4:
            scene.node("Node", *when(), pick.choice(STACKS), seq=seq, thread=pick.choice([1, 3]))
        if pick.random() < 0.3:
            name = pick.choice(["Optimizer.step#SGD.step", "io"])
            scene.span(name, *when(), pick.choice(list(SpanKind)), thread=thread)
        scene.call(when()[0], pick.choice(STACKS))
    for start in range(0, 60, 3) if lines != "none" else ():
        for thread in (1, 2):
            scene.python(start, start + pick.randrange(4), pick.choice(STACKS), thread)
    count = pick.choice([1, 3])
    for index in range(count):
        flags = {"open_start": index == 0, "recorded": pick.random() < 0.8}
        scene.step(20 * index, 20 * index + 20, found_by="run" if count == 1 else "trace", **flags)
    return scene


@pytest.mark.parametrize("seed", range(12))
def test_phases_add_up_and_no_time_is_negative(seed):
    run = jumble(seed).run()
    report = strict_json(as_json(run, ["line", "module"]))
    whole = report["steps"]["recorded_ms"]
    assert sum(phase["total_ms"] for phase in report["phases"]) == pytest.approx(whole)
    for line in report["lines"]:
        assert min(line[key] for key in ("op_ms", "backward_ms", "python_ms")) >= 0
        assert line["inclusive_ms"] >= line["total_ms"] - 1e-5
    assert all(0 <= op["self_ms"] <= op["total_ms"] + 1e-5 for op in report["ops"])
    assert max(map(len, as_text(run).splitlines())) <= 80
