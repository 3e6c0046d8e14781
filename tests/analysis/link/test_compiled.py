"""Blame inside torch.compile regions, on literal recordings."""

import pytest
from scenes import BACKWARD, LOOP, Scene, by_key, by_line, ns

from torchblame.analysis.time.groups import group
from torchblame.store.schema import COMPILED_MODULE_MARKER, NONE, FrameKind, KernelKind

REGION = "Torch-Compiled Region: 0/0"
ENTRY = "torch/_dynamo/eval_frame.py:1:compile_wrapper"
GENERATED = "/tmp/torchinductor_me/ab/graph.py"


def covers(scene, generated_line, weight, line, module=None):
    stack = scene.stack(line)
    if module:
        marker = scene._intern("frames", COMPILED_MODULE_MARKER, module, 0, FrameKind.PYTHON)
        stack = scene._intern("stacks", stack, marker, NONE)
    scene.rows["graph_lines"].append((GENERATED, generated_line, stack, weight))


def test_a_fused_kernel_is_shared_by_weight_forward_and_backward():
    scene = Scene()
    for generated_line in (5, 6):
        covers(scene, generated_line, 300, 21)
        covers(scene, generated_line, 100, 22)
    scene.op(REGION, 0, 9, f"3 {ENTRY}", makes=1)
    scene.op("fused", 1, 9, f"3 {ENTRY} {GENERATED}:5:call")
    scene.node("CompiledFunctionBackward", 10, 30, f"4 {BACKWARD}", seq=1)
    scene.op("fused_backward", 10.5, 26.5, f"4 {BACKWARD} {GENERATED}:6:call")
    scene.step(0, 30)
    run = scene.run()
    for column, expected in {
        "op_ms": {3: 1, 21: 6, 22: 2},
        "backward_ms": {3: 4, 21: 12, 22: 4},
        "estimated_ms": {3: 0, 21: 18, 22: 6},
    }.items():
        found = by_line(run, column)
        assert {line: found.get(line, 0) for line in expected} == pytest.approx(expected)
    assert by_key(run.ops, "name", "calls")["fused"] == 1


def test_a_gpu_kernel_is_shared_in_the_same_way():
    scene = Scene()
    covers(scene, 5, 300, 21)
    covers(scene, 5, 100, 22)
    scene.op(REGION, 0, 3, f"3 {ENTRY}")
    scene.op("triton_fused", 1, 2, f"3 {ENTRY} {GENERATED}:5:call")
    scene.rows["launches"].append((LOOP, scene.name("cuLaunchKernel"), ns(1.2), ns(0.5), 7))
    kernel = (0, 1, KernelKind.KERNEL, scene.name("triton_fused"), ns(2), ns(8), 7, NONE)
    scene.rows["kernels"].append(kernel)
    scene.step(0, 10, device=1)
    run = scene.run()
    assert [by_line(run, "device_ms")[line] for line in (21, 22)] == pytest.approx([6, 2])
    assert by_key(group(run, ["kernel", "line"]), "line", "total_ms") == {21: 6, 22: 2}
    assert run.kernels.select("calls", "total_ms").rows() == [(1, 8)]


def test_one_graph_serves_each_like_module_that_calls_it():
    scene = Scene()
    covers(scene, 5, 1, 21, "Layer L['self'].fc")
    for path, start, end in (("a", 0, 2), ("b", 2, 8)):
        scene.stack(f"@{path}.fc")
        scene.op(REGION, start, end, f"3 @ @{path}")
        scene.op("aten::mm", start + 0.5, end, f"3 @ @{path} {GENERATED}:5:call")
    scene.step(0, 8)
    forward_ms = by_key(scene.run().modules, "path", "forward_ms")
    assert (forward_ms["a.fc"], forward_ms["b.fc"]) == pytest.approx((1.5, 5.5))


def test_the_rest_of_a_function_after_a_break_is_not_blamed_on_the_break():
    scene = Scene()
    resumed = f"3 {ENTRY} 12 train.py:13:torch_dynamo_resume_in_main_at_12"
    scene.op(REGION, 0, 10, f"3 {ENTRY}")
    scene.op(REGION, 1, 10, f"3 {ENTRY} 12")
    scene.op("aten::mm", 2, 5, resumed)
    scene.op(REGION, 6, 10, f"{resumed} @")
    scene.step(0, 10)
    run = scene.run()
    assert by_line(run) == pytest.approx({3: 3, 13: 7})
    assert run.lines.filter(line=13)["function"].to_list() == ["main"]


def test_python_at_a_break_keeps_its_line():
    scene = Scene()
    scene.op(REGION, 0, 10, f"3 {ENTRY}")
    scene.op(REGION, 1, 10, f"3 {ENTRY} 12")
    scene.python(2, 8, f"3 {ENTRY} 12 train.py:13:torch_dynamo_resume_in_main_at_12")
    scene.step(0, 10)
    assert by_line(scene.run()) == {3: 4, 13: 6}


@pytest.mark.parametrize(("recorded", "expected"), [(0, {3: 10}), (1, {3: 14, 14: 16})])
def test_a_step_that_ends_inside_a_region_takes_only_its_own_part(recorded, expected):
    scene = Scene()
    scene.op(REGION, 0, 30, f"3 {ENTRY}")
    scene.op(REGION, 10, 14, f"3 {ENTRY} 13")
    scene.python(14, 30, f"3 {ENTRY} 14")
    scene.step(0, 10)
    scene.step(10, 30, recorded=recorded, observed=recorded)
    assert by_line(scene.run()) == expected


def test_a_function_called_at_a_break_is_blamed_on_that_call():
    scene = Scene()
    scene.op(REGION, 0, 10, f"3 {ENTRY}")
    scene.op(REGION, 1, 10, f"3 {ENTRY} 12")
    scene.op("aten::mm", 2, 5, f"3 {ENTRY} 12 train.py:30:helper {GENERATED}:5:call")
    scene.step(0, 10)
    assert by_line(scene.run()) == {3: 1, 12: 9}
