import pytest
from scenes import BACKWARD, Scene, by_key, by_line, training, training_step

from torchblame.errors import TorchblameError
from torchblame.store.schema import SpanKind


def phases(scene):
    run = scene.run()
    assert run.phases["total_ms"].sum() == pytest.approx(run.summary.recorded_ms)
    assert run.lines.filter("loop")["total_ms"].sum() == pytest.approx(run.summary.recorded_ms)
    return by_key(run.phases, "name", "total_ms")


def test_a_plain_step():
    assert phases(training(1)) == {"data": 2, "forward": 6, "backward": 10, "optimizer": 2}


def test_python_inside_or_between_forward_work_is_forward_and_after_it_is_not():
    scene = Scene()
    scene.python(0, 3, "1")
    scene.python(3, 7, "2 @ 7")
    scene.op("aten::mm", 7, 8, "2 @ 8")
    scene.python(8, 12, "3")
    scene.op("aten::sum", 12, 13, "4", makes=0)
    scene.python(13, 18, "5")
    scene.node("SumBackward0", 18, 19, f"6 {BACKWARD}", seq=0)
    scene.python(19, 22, f"6 {BACKWARD}")
    scene.op("aten::item", 22, 23, "7")
    scene.step(0, 23)
    assert phases(scene) == {"forward": 10, "backward": 4, "other": 9}


def test_a_closure_is_taken_out_of_the_optimizer_even_with_no_stacks():
    scene = Scene(lines="none")
    scene.span("Optimizer.step#LBFGS.step", 0, 30)
    for seq, start in enumerate((2, 15)):
        scene.op("aten::mm", start, start + 3, makes=seq)
        scene.node("MmBackward0", start + 3, start + 8, seq=seq)
        scene.op("aten::dot", start + 9, start + 10)
    scene.step(0, 30)
    assert phases(scene) == {"forward": 6, "backward": 10, "optimizer": 12, "other": 2}
    assert scene.run().warnings["id"].to_list() == ["no-stacks"]


def test_inference_with_no_modules_is_forward():
    scene = Scene()
    scene.span("Data", 0, 2, SpanKind.FETCH)
    for start in (1, 3, 6):
        scene.op("aten::mm", start, start + 1, "1")
    scene.step(0, 8, stage="predict", found_by="batch")
    assert phases(scene) == {"data": 2, "forward": 4, "other": 2}


def test_start_up_and_warm_up_are_shown_apart():
    scene = Scene()
    scene.op("aten::randn", 500, 600, "1")
    training_step(scene, 1000, slow=80)
    scene.step(0, 1100, open_start=1, warmup=1, recorded=0)
    training_step(scene, 1100, slow=5)
    scene.step(1100, 1125)
    for start in range(1125, 1205, 20):
        scene.step(start, start + 20, observed=0, recorded=0)
    scene.step(1205, 1206, found_by="error")
    summary = scene.run().summary
    assert (summary.seen, summary.recorded, summary.recorded_ms) == (6, 1, 25)
    assert (summary.startup_ms, summary.warmup_ms, summary.median_ms) == (1000, 100, 20)
    assert summary.overhead == 0.25


def test_a_run_that_ends_in_its_warm_up_is_still_reported():
    scene = Scene()
    training_step(scene)
    scene.step(0, 20, warmup=1, recorded=0)
    run = scene.run()
    assert (run.summary.recorded, run.summary.median_ms) == (1, 20)
    assert run.warnings["id"].to_list() == ["short-run"]


def test_with_no_steps_each_call_of_the_outermost_module_is_one():
    scene = Scene(schedule="default")
    scene.op("aten::randn", 0, 50, "1")
    for start in range(100, 150, 10):
        scene.op("aten::rand", start, start + 2, "2")
        scene.call(start + 2, "3 @")
        scene.op("aten::mm", start + 2, start + 7, "3 @ 7")
        for time in (start + 7, start + 8):
            scene.call(time, "4 @decoder")
        scene.op("aten::argmax", start + 9, start + 10, "5")
    scene.op("aten::save", 160, 300, "6")
    scene.step(0, 400, found_by="run", open_start=1)
    run = scene.run()
    assert (run.stage, run.summary.seen, run.summary.recorded) == ("predict", 5, 3)
    assert by_line(run, "op_ms") == {2: 6, 7: 15, 5: 3}
    assert run.summary.recorded_ms == pytest.approx(30)


@pytest.mark.parametrize("passes", [1, 3])
def test_the_calls_that_one_backward_covers_are_one_step(passes):
    scene = Scene()
    for start in range(0, 10 * passes, 10):
        for time in range(start, start + 4):
            scene.call(time, "2 @")
            scene.op("aten::mm", time, time + 1, "2 @ 7", makes=time)
        scene.node("MmBackward0", start + 4, start + 10, f"3 {BACKWARD}", seq=start)
    scene.step(0, 10 * passes, found_by="run")
    run = scene.run()
    assert (run.stage, run.steps["total_ms"].to_list()) == ("train", [10] * passes)
    assert by_line(run, "backward_ms") == {7: 6 * passes}


def test_one_stage_is_reported_at_a_time():
    scene = Scene()
    scene.op("aten::mm", 0, 3, "1")
    scene.step(0, 3, stage="validate")
    scene.op("aten::mm", 3, 5, "2")
    scene.step(3, 5)
    assert by_line(scene.run()) == {2: 2}
    assert by_line(scene.run(stage="validate")) == {1: 3}
    with pytest.raises(TorchblameError, match="Choose from: validate, train"):
        scene.run(stage="test")


def test_a_traces_sums_cover_the_time_around_its_steps():
    scene = Scene(recorder="kineto", lines="none")
    for start, found_by in ((0, "edge"), (4, "trace"), (8, "edge")):
        scene.op("aten::mm", start, start + 1)
        scene.step(start, start + 4, found_by=found_by)
    run = scene.run()
    assert (run.summary.seen, run.summary.median_ms, run.summary.recorded_ms) == (1, 4, 12)
    assert run.ops["calls"].to_list() == [3]


def test_a_region_counts_for_its_time_in_recorded_steps():
    scene = Scene()
    scene.span("epoch", 0, 30, SpanKind.REGION)
    scene.span("early", 1, 2, SpanKind.REGION)
    for start in (0, 10, 20):
        scene.step(start, start + 10, recorded=start == 10)
    assert scene.run().regions.rows() == [("epoch", 1, 10)]
