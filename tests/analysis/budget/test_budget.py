"""The budget, and the check of traced time, on literal recordings."""

import pytest
from scenes import BACKWARD, LOOP, Scene, by_key, by_line, ns, training, training_step

from torchblame.analysis.merge import merge
from torchblame.analysis.reduce import reduce
from torchblame.report.terminal import budget as terminal
from torchblame.store.schema import NONE
from torchblame.store.schema.pulse import StretchKind

UNOBSERVED = {"observed": 0, "recorded": 0}


def stretch(scene, kind, start, end, lines, steps=range(0), stage="train", usual=None, tick=10):
    """`lines` has each stack's milliseconds. All its samples are scattered."""
    number = len(scene.rows["stretches"])
    numbers = (steps[0], steps[-1], len(steps)) if steps else (NONE, NONE, 0)
    times = ns(start), ns(end), ns(end - start), ns(usual) if usual else NONE
    scene.rows["stretches"].append((number, kind, stage if steps else "", LOOP, *numbers, *times))
    for stack, ms in lines.items():
        samples = round(ms / tick)
        row = number, LOOP, scene.stack(stack), ns(ms), samples, samples
        scene.rows["pulse_counts"].append(row)


def costs(lines, column="total_ms"):
    rows = lines.select("line", "function", column).iter_rows()
    return {line or function: round(ms) for line, function, ms in rows if round(ms)}


def whole_run(**meta):
    """Start-up, two recorded steps, a hundred more, a long one, a pause, validation and exit."""
    scene = Scene(**meta)
    stretch(scene, StretchKind.UNPLACED, 0, 1000, {1: 1000})
    for start in (1000, 1020):
        training_step(scene, start)
        scene.step(start, start + 20, warmup=start == 1000, recorded=start > 1000)
    stretch(scene, StretchKind.WARMUP, 1000, 1020, {11: 20}, range(1))
    stretch(scene, StretchKind.OBSERVED, 1020, 1040, {11: 20}, range(1, 2))
    for start in range(1040, 3040, 20):
        scene.step(start, start + 20, **UNOBSERVED)
    stretch(scene, StretchKind.USUAL, 1040, 3040, {11: 1000, f"12 {BACKWARD}": 1000}, range(2, 102))
    scene.step(3040, 7040, **UNOBSERVED)
    stretch(scene, StretchKind.UNPLACED, 3040, 6040, {20: 3000})
    stretch(scene, StretchKind.LONG, 6040, 7040, {20: 1000}, range(102, 103), usual=20)
    stretch(scene, StretchKind.BETWEEN, 7040, 7540, {30: 250})
    scene.step(7540, 7840, "validate", "batch", **UNOBSERVED)
    stretch(scene, StretchKind.USUAL, 7540, 7840, {40: 300}, range(1), "validate")
    stretch(scene, StretchKind.UNPLACED, 7840, 8000, {})
    return scene


def test_each_part_has_its_time_and_its_lines():
    budget = whole_run().run().budget
    assert budget.parts.rows() == [
        ("start-up", 1000),
        ("train", 6040),
        ("validate", 300),
        ("between stages", 500),
        ("exit", 160),
    ]
    # Samples only divide a stretch's time, which is known; backward goes to the forward's line.
    expected = {20: 4000, 11: 1040, 1: 1000, 4: 1000, 30: 500, 40: 300, "(unexplained)": 160}
    assert costs(budget.lines) == expected
    assert costs(budget.lines, "backward_ms") == {4: 1000}
    assert budget.lines.filter(line=30).select("part", "source").rows() == [
        ("between stages", "line_30()")
    ]


def test_steady_time_runs_from_warm_up_to_the_last_step():
    budget = whole_run().run().budget
    assert (budget.steady_ms, budget.steady_steps) == (6820, 102)
    assert costs(budget.steady_lines) == {20: 4000, 11: 1020, 4: 1000, 30: 500, 40: 300}
    assert budget.stretches["kind"].to_list() == ["observed", "usual", "long", "between", "usual"]


def test_a_long_step_gets_back_what_was_written_before_it_ended():
    budget = whole_run().run().budget
    [step] = budget.long_steps.to_dicts()
    assert (step["step"], step["total_ms"], step["usual_ms"]) == (102, 4000, 20)
    assert costs(budget.stretch_lines.filter(stretch=step["stretch"])) == {20: 4000}


def test_a_figure_from_few_scattered_samples_is_rough():
    lines = whole_run().run().budget.lines
    assert lines.filter(line=11)["rough"].item()
    assert lines.filter(line=11)["error_ms"].item() == pytest.approx(71, abs=5)  # binomial
    assert not lines.filter(line=20)["rough"].item()


def test_backward_that_no_window_saw_stays_on_its_own_line():
    scene = training()
    scene.step(40, 1040, **UNOBSERVED)
    stretch(scene, StretchKind.LONG, 40, 1040, {f"12 {BACKWARD}": 1000}, range(2, 3), usual=20)
    assert costs(scene.run().budget.lines) == {12: 985, 4: 15}


def test_a_killed_run_has_no_exit():
    parts = whole_run(complete=False).run().budget.parts
    assert parts.row(-1) == ("since the last step", 160)


def test_ranks_give_their_mean():
    ranks = [whole_run(id=f"main-{rank}", rank=rank, world_size=2) for rank in (0, 1)]
    stretch(ranks[1], StretchKind.UNPLACED, 8000, 9000, {50: 1000})
    budget = merge([reduce(scene.process()) for scene in ranks]).budget
    assert (budget.total_ms, costs(budget.lines)[50]) == (8500, 500)
    assert budget.long_steps["rank"].to_list() == [0, 1]


def test_a_recording_without_a_pulse_has_no_budget():
    assert training().run().budget is None


def test_the_terminal_shows_each_part_with_its_costliest_lines():
    shown = [" ".join(row.plain.split()) for row in terminal.section(whole_run().run().budget, 80)]
    assert shown == [
        "Since the profiler started 8.00 s ~ is rough",
        "start-up 1.00 s 12% 1.00 s train.py:1 line_1()",
        "train 6.04 s 76% 4.00 s train.py:20 line_20()",
        "~1.04 s train.py:11 line_11()",
        "~1.00 s train.py:4 line_4()",
        "validate 300 ms 4% ~300 ms train.py:40 line_40()",
        "between stages 500 ms 6% ~500 ms train.py:30 line_30()",
        "exit 160 ms 2%",
    ]


def test_only_a_run_that_was_watched_from_its_launch_is_called_whole():
    scene = whole_run()
    stretch(scene, StretchKind.SET_UP, -20, 0, {})
    budget = scene.run().budget
    assert (
        terminal.section(budget, 80)[0].plain
        == "Whole run  8.02 s   ~ is rough · torchblame 20.0 ms"
    )
    assert terminal.section(budget, 45)[0].plain == "Whole run  8.02 s   ~ is rough"


def test_setting_up_a_profiler_is_no_part_of_the_block_that_it_records():
    scene = Scene(start_ns=ns(90))
    scene.op("aten::mm", 90, 92, "4")
    scene.step(90, 92, found_by="run")
    stretch(
        scene, StretchKind.UNPLACED, 0, 92, {"3 torchblame/api.py:1:profile.start os.py:1:f": 90}
    )
    budget = scene.run().budget
    assert budget.parts.rows() == [("without steps", 2)]
    assert budget.lines["line"].count() == 0


def test_the_terminal_names_a_cost_that_has_no_line():
    scene = training()
    stretch(scene, StretchKind.UNPLACED, 40, 1000, {"9 torch/_dynamo/convert_frame.py:1:f": 960})
    assert terminal.section(scene.run().budget, 80)[1].plain.endswith("(compiling)")


def traced_loop(untraced_steps):
    """Lines 5 and 6 are a loop of 2 ms that tracing makes 20; 7 sleeps 8 ms; 8 is an operator."""
    scene = Scene(recorder="portable", lines="traced")
    for start in (0, 68):
        for index in range(1000):
            scene.python(start + index * 0.02, start + (index + 1) * 0.02, 5 + index % 2)
        scene.python(start + 20, start + 28, 7)
        scene.python(start + 28, start + 68, 8)
        scene.op("aten::mm", start + 28, start + 68, 8)
        scene.step(start, start + 68)
    if count := untraced_steps:
        for start in range(136, 136 + 50 * count, 50):
            scene.step(start, start + 50, **UNOBSERVED)
        # The sampler sees a loop only on its last line.
        lines = {6: 2 * count, 7: 8 * count, 8: 40 * count}
        stretch(scene, StretchKind.USUAL, 136, 136 + 50 * count, lines, range(2, 2 + count), tick=1)
    return scene.run()


def test_a_traced_loop_is_as_long_as_the_pulse_saw_it():
    run = traced_loop(untraced_steps=40)
    assert by_line(run) == pytest.approx({5: 2, 6: 2, 7: 16, 8: 80}, rel=0.03)
    assert sum(by_key(run.phases, "name", "total_ms").values()) == pytest.approx(100, rel=0.01)
    assert run.summary.recorded_ms == pytest.approx(100, rel=0.01)


def test_without_untraced_steps_the_tracers_least_cost_is_taken_out():
    lines = by_line(traced_loop(untraced_steps=0))
    assert lines == pytest.approx({5: 0.4, 6: 0.4, 7: 16, 8: 80})
