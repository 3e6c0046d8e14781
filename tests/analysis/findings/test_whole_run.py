"""The verdict, the findings and the gate, on time that no recorded step shows."""

import pytest
from literal_budget import between, step, whole_run
from scenes import BACKWARD, Scene

from torchblame.analysis.diff import compare, judge


def only(run):
    [finding] = run.findings.to_dicts()
    return finding


def steps(count, spikes=None):
    """Numbered from 5, after the recorded ones."""
    return [step((spikes or {}).get(number)) for number in range(5, count)]


def epochs(pause, count=4):
    return [*steps(30), pause] * count + steps(10)


def test_usual_steps_have_no_finding_and_lead_the_verdict():
    run = whole_run(steps(100))
    assert run.findings.is_empty()
    assert run.verdict == "Backward takes 50% of the step; the costliest line is train.py:4 (80%)."


def test_a_long_start_up_is_said_after_the_steady_state():
    verdict = whole_run(steps(50), start_up_ms=9000).verdict
    assert verdict.startswith("Backward takes 50% of the step")
    assert verdict.endswith("Start-up, paid once, took 9 s: 90% of this run.")


@pytest.mark.parametrize("stage", [None, "validate"])
def test_time_between_steps_leads_when_it_is_most_of_the_run(stage):
    run = whole_run(epochs(between({30: 1650}, stage)))
    assert run.verdict.startswith(
        "Work outside the train steps takes 75% of the time after warm-up, led by train.py:30 (75%)"
    )
    found = only(run)
    assert (found["id"], found["line"], found["saving_ms"]) == ("outside-steps", 30, 60)
    assert found["run_share"] == 0.75


def test_long_steps_count_by_their_excess_and_apart_from_the_time_between_steps():
    run = whole_run([*steps(100, {37: {30: 2000}}), between({31: 1000}), *steps(6)])
    assert run.budget.steady_ms == pytest.approx(5020)
    assert "long steps lose 40% of the time after warm-up, led by train.py:30." in run.verdict
    run = whole_run([*steps(100, {37: {30: 1000}}), between({31: 2000}), *steps(6)])
    assert "the train steps takes 40% of the time after warm-up, led by train.py:31" in run.verdict


def test_an_evaluation_with_no_costly_line_is_named_by_its_stage():
    run = whole_run(epochs(between(dict.fromkeys(range(30, 40), 165), "validate")))
    assert "75% of the time after warm-up, led by the validate steps (75%)." in run.verdict


def test_some_evaluation_is_no_finding():
    assert whole_run(epochs(between({30: 100}, "validate"))).findings.is_empty()


@pytest.mark.parametrize(("workers", "fix"), [(2, "persistent_workers"), (0, "less often")])
def test_a_wait_for_the_first_batch_is_put_down_to_new_workers(workers, fix):
    loaders = [{"num_workers": workers, "persistent_workers": False}]
    assert fix in only(whole_run(epochs(between({10: 1000})), loaders=loaders))["fix"]


@pytest.mark.parametrize(("line", "ms"), [(30, 200), (4, 900)])
def test_one_unrecorded_spike_has_its_line(line, ms):
    found = only(whole_run(steps(100, {37: {line: ms}})))
    assert (found["id"], found["line"]) == ("step-spikes", line)
    assert found["saving_ms"] == pytest.approx(ms / 100)
    assert found["evidence"].startswith(f"Step 37 takes {ms + 20} ms, against a usual 20 ms")


def test_one_short_stall_on_a_usual_line_is_chance():
    assert whole_run(steps(100, {37: {4: 200}})).findings.is_empty()
    assert "long steps" not in whole_run(steps(30, {17: {4: 400}})).verdict


def test_spikes_of_two_lines_are_two_findings():
    run = whole_run(steps(100, {11: {30: 300}, 37: {31: 900}, 80: {30: 200}}))
    assert run.findings["line", "saving_ms"].rows() == [(31, 9), (30, 5)]


def test_spikes_too_small_for_counts_of_their_own_share_a_line():
    found = only(whole_run(steps(100, {n: {30: 40} for n in range(10, 100, 10)})))
    assert found["line"] == 30
    assert "once every 10 steps" in found["evidence"]


def test_a_new_pace_is_neither_a_spike_nor_a_slowdown():
    assert whole_run(steps(90, {n: {4: 900} for n in range(20, 90)})).findings.is_empty()


def test_growth_in_unrecorded_steps_has_its_line():
    run = whole_run(steps(125, {n: {13: (n - 5) / 4} for n in range(125)}))
    assert "grow ever longer lose 36% of the time after warm-up, led by train.py:13" in run.verdict
    found = only(run)
    assert (found["id"], found["line"]) == ("slowing-down", 13)
    assert "from 22.4 ms (steps 5–24) to 47.4 ms (105–124), 2.1 times" in found["evidence"]


@pytest.mark.parametrize(("backward", "fix"), [(True, "detach()"), (False, "hook")])
def test_growing_calls_are_counted_and_name_the_remedy(backward, fix):
    scene, now = Scene(), 0
    for index in range(30):
        scene.op("aten::mm", now, now + 1, "11", makes=index)
        for earlier in range(index + 1):
            when = now + 1 + earlier, now + 2 + earlier
            if backward:
                scene.node("MmBackward0", *when, f"12 {BACKWARD}", seq=earlier)
            else:
                scene.op("aten::abs", *when, "11")
        scene.step(now, now + 2 + index)
        now += 2 + index
    found = only(scene.run())
    assert (found["id"], found["line"]) == ("slowing-down", 11)
    assert "from 3 ms to 28 ms a step, and from 3 to 28 operators" in found["evidence"]
    assert fix in found["fix"]


def test_a_graph_kept_from_unrecorded_steps_is_traced_to_the_line_that_extends_it():
    scene, now = Scene(), 0
    for index in range(60):
        recorded = index in (2, 3, 4, 55, 56, 57)
        if recorded:
            scene.op("aten::mm", now, now + 1, "11", makes=index)
            for earlier in range(index + 1):
                when = now + 1 + earlier, now + 2 + earlier
                scene.node("MmBackward0", *when, f"12 {BACKWARD}", seq=earlier)
        scene.step(now, now + 2 + index, observed=recorded, recorded=recorded)
        now += 2 + index
    found = only(run := scene.run())
    assert (found["id"], found["line"]) == ("slowing-down", 11)
    assert "detach()" in found["fix"]
    assert "train.py:12" not in run.verdict


def test_the_gate_names_a_line_that_no_recorded_step_ran():
    diff = compare(*(whole_run(epochs(between({30: ms}))) for ms in (550, 1650)))
    assert (diff.step.change, diff.total.change) == (0, pytest.approx(1))
    top = diff.lines.row(0, named=True)
    assert (top["line"], top["before_ms"], top["after_ms"], top["whole_run"]) == (30, 20, 60, True)
    fails, message = judge(diff, 0.05)
    assert fails
    assert message.endswith("The largest change is train.py:30 (+40 ms).")
