import pytest
from scenes import BACKWARD, Scene, by_key, by_line

CALL = f"20 {BACKWARD}"
CHECKPOINT = "torch/utils/checkpoint.py"
ENGINE = 2


def test_of_operators_that_claim_a_node_the_last_one_made_it():
    scene = Scene(recorder="kineto", lines="none")
    scene.op("aten::to", 0, 1, "1", makes=5)
    scene.op("aten::mm", 1, 2, "2", makes=5)
    scene.node("MmBackward0", 2, 6, CALL, seq=5)
    scene.op("aten::mm", 3, 5, CALL)
    scene.node("AccumulateGrad", 6, 7, CALL)
    scene.step(0, 7, found_by="trace")
    run = scene.run()
    assert by_line(run, "backward_ms") == {2: 5}
    assert run.summary.backward_linked == 1


@pytest.mark.parametrize("recorder", ["native", "kineto"])
def test_each_thread_numbers_its_own_nodes(recorder):
    scene = Scene(recorder=recorder)
    scene.op("aten::mm", 0, 1, "1", makes=0)
    scene.op("aten::mm", 1, 2, "1", makes=1)
    scene.op("aten::mm", 2, 3, "2", makes=1, thread=7)
    scene.op("aten::mm", 3, 4, "2", makes=2, thread=7)
    for start, seq, by in ((4, 2, 7), (5, 1, 7), (6, 1, 1), (7, 0, 1)):
        scene.node("MmBackward0", start, start + 1, CALL, seq=seq, by=by)
    scene.rows["threads"].append((7, "helper"))
    scene.step(0, 8)
    lines = scene.run().lines.filter(backward_ms=2)
    assert sorted(lines.select("line", "thread").rows()) == [(1, "MainThread"), (2, "helper")]


def test_unlinked_backward_stays_on_its_call_and_says_so():
    scene = Scene()
    scene.op("aten::mm", 0, 1, "1", makes=5)
    scene.node("MmBackward0", 1, 2, CALL, seq=5)
    scene.node("MmBackward0", 2, 4, CALL, seq=4)
    scene.node("AccumulateGrad", 4, 5, CALL)
    scene.step(0, 5)
    run = scene.run()
    assert by_line(run, "backward_ms") == {1: 1, 20: 3}
    assert run.summary.backward_linked == 0.25
    assert run.warnings["id"].to_list() == ["backward-unlinked"]


def test_a_double_backward_reaches_a_forward_in_an_unrecorded_step():
    scene = Scene()
    scene.op("aten::mm", 0, 1, "1 @fc", makes=0)
    scene.step(0, 1, recorded=0)
    scene.node("MmBackward0", 1, 3, f"19 {BACKWARD}", seq=0)
    scene.op("aten::mm", 1, 2, f"19 {BACKWARD}", makes=1)
    scene.node("MmBackward0", 3, 7, CALL, seq=1)
    scene.step(1, 7)
    run = scene.run()
    assert by_line(run) == by_line(run, "backward_ms") == {1: 6}
    assert by_key(run.modules, "path", "backward_ms") == {"": 6, "fc": 6}


@pytest.mark.parametrize("lines", ["sampled", "traced"])
def test_a_custom_function_goes_to_its_apply_and_a_hook_to_itself(lines):
    scene = Scene(lines=lines)
    scene.op("Slow", 0, 5, "1", makes=0)
    scene.python(1, 4, "1 30")
    scene.node("SlowBackward", 15, 25, CALL, seq=0, task=(5, 25))
    scene.python(6, 12, f"{CALL} 40")
    scene.op("aten::mul", 12, 14, f"{CALL} 41")
    scene.python(16, 22, f"{CALL} 35")
    scene.op("aten::mul", 22, 24, f"{CALL} 36")
    scene.step(0, 25)
    run = scene.run()
    assert by_line(run, "op_ms") == {1: 2, 41: 2}
    assert by_line(run, "python_ms") == {30: 3, 40: 6}
    assert by_line(run, "backward_ms") == {1: 12}


@pytest.mark.parametrize("reentrant", [True, False])
def test_recomputation_is_charged_once_to_the_forward_line_and_its_parents(reentrant):
    scene = Scene()
    site, block = f"1 @ 3 {CHECKPOINT}:500:checkpoint", "@block 7 @block.fc"
    if reentrant:
        forward, again = f"{site} {CHECKPOINT}:260:forward", f"{CALL} {CHECKPOINT}:300:backward"
        scene.op("CheckpointFunction", 0, 2, site, makes=0)
        scene.op("aten::mm", 0, 2, f"{forward} {block}")
        scene.node("CheckpointFunctionBackward", 2, 9, CALL, seq=0)
        scene.node("MmBackward0", 5, 9, f"{CALL} {CHECKPOINT}:320:backward {BACKWARD}", seq=1)
    else:
        forward, again = site, f"{CALL} {CHECKPOINT}:1100:unpack_hook {CHECKPOINT}:1500:recompute"
        scene.op("aten::mm", 0, 2, f"{forward} {block}", makes=0)
        scene.node("MmBackward0", 2, 9, CALL, seq=0)
    scene.op("aten::mm", 2, 5, f"{again} {block}", makes=1)
    scene.call(0, f"{forward} @block")
    scene.call(2, f"{again} @block")
    scene.step(0, 9)
    run = scene.run()
    assert (by_line(run), by_line(run, "recompute_ms")) == ({7: 9}, {7: 3})
    assert by_key(run.modules, "path", "backward_ms") == {"": 7, "block": 7, "block.fc": 7}
    assert by_key(run.modules, "path", "calls") == {"block": 1}
    assert by_key(run.phases, "name", "total_ms") == {"forward": 2, "backward": 7}
    assert run.costs.filter(op="aten::mm")["stack"].n_unique() == 1


@pytest.mark.parametrize("lines", ["sampled", "traced"])
def test_the_wait_for_autograds_own_thread_is_not_python_time(lines):
    scene = Scene(lines=lines)
    scene.op("aten::mm", 0, 2, "1", makes=0)
    scene.op("aten::mm", 2, 3, "2", makes=1)
    scene.python(3, 20, CALL)
    scene.node("MmBackward0", 6, 10, seq=1, thread=ENGINE)
    scene.node("MmBackward0", 10.5, 17, seq=0, thread=ENGINE)
    for start in (17, 18, 19):
        scene.op("aten::copy_", start, start + 1, thread=ENGINE)
    scene.step(0, 20)
    run = scene.run()
    assert by_line(run, "python_ms") == {20: 3}
    assert by_line(run) == {1: 8.5, 2: 5.5, 20: 6}
    assert run.lines["loop"].all()
    assert by_key(run.phases, "name", "total_ms") == {"forward": 3, "backward": 17}


def test_autograds_own_thread_is_idle_during_the_next_forward():
    scene = Scene(recorder="kineto", lines="none")
    for seq in (0, 1):
        scene.op("aten::mm", 2 * seq, 2 * seq + 1, makes=seq)
        scene.node("MmBackward0", 2 * seq + 1, 2 * seq + 2, seq=seq, thread=ENGINE)
    scene.step(0, 4, found_by="run")
    assert by_key(scene.run().phases, "name", "total_ms") == {"forward": 2, "backward": 2}
