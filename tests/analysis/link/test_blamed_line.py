import pytest
from scenes import Scene, by_key, by_line

GPT = "5 @ lib/gpt.py:90:Model.forward @mlp lib/gpt.py:40:MLP.forward"
LEAF = f"{GPT} @mlp.fc lib/utils.py:7:Conv1D.forward"


def blamed(*stacks, **options):
    """One millisecond under each stack, and a user's line beside them."""
    scene = Scene()
    for start, stack in enumerate([*stacks, "99"]):
        scene.op("aten::mm", start, start + 1, stack)
    scene.step(0, len(stacks) + 1)
    lines = by_line(scene.run(**options))
    assert lines.pop(99) == 1
    return lines


@pytest.mark.parametrize(
    ("stack", "line"),
    [
        ("5 @ 7 @fc torch/nn/modules/linear.py:125:Linear.forward", 7),
        (LEAF, "lib/gpt.py:40"),
        ("5 @fc lib/utils.py:7:Conv1D.forward", 5),
        ("5 numpy/linalg.py:3:svd", 5),
        ("5 <string>:1:<module> <eval_with_key>.0:4:forward", 5),
        ("5 torchblame/record/hooks.py:9:wrapper", 5),
        ("5 torchblame/torchblame/demo/train.py:9:main", "torchblame/torchblame/demo/train.py:9"),
        ("<ipython-input-3>:2:<module>", "<ipython-input-3>:2"),
        (None, "(unexplained)"),
    ],
)
def test_the_line_worth_opening(stack, line):
    assert blamed(stack) == {line: 1}


@pytest.mark.parametrize("package", ["lib", "lib.utils"])
def test_an_included_package_counts_as_the_users(package):
    assert blamed(LEAF, include=(package,)) == {"lib/utils.py:7": 1}


def test_a_framework_that_runs_the_whole_step_gets_its_innermost_line():
    scene, fit = Scene(), "50 fw/trainer.py:1:fit"
    scene.op("aten::mm", 0, 1, f"{fit} fw/loop.py:2:run 7")
    scene.op("aten::add_", 1, 3, f"{fit} fw/loop.py:3:run fw/step.py:4:step torch/sgd.py:5:sgd")
    scene.python(3, 7, f"{fit} fw/loop.py:6:run tqdm/std.py:7:update")
    scene.step(0, 7)
    run = scene.run()
    assert by_line(run) == {7: 1, "fw/step.py:4": 2, "fw/loop.py:6": 4}
    assert by_line(run, "inclusive_ms")[50] == 7


def test_a_line_with_a_comprehension_is_one_row():
    scene = Scene()
    scene.op("aten::mm", 0, 1, "1 7 train.py:7:main.<locals>.<listcomp>")
    scene.op("aten::stack", 1, 2, "1 7")
    scene.step(0, 2)
    [line] = scene.run().lines.filter(line=7).to_dicts()
    assert (line["function"], line["total_ms"], line["inclusive_ms"]) == ("main", 2, 2)
    assert [(caller["line"], caller["total_ms"]) for caller in line["callers"]] == [(1, 2)]


def test_a_library_model_is_known_by_its_calls_where_a_trace_names_no_modules():
    call = "torch/nn/modules/module.py:889:_call_impl"
    assert blamed(f"5 {call} lib/resnet.py:70:forward {call}") == {"lib/resnet.py:70": 1}


def test_the_launchers_frames_are_in_no_stack():
    scene = Scene()
    launcher = "bin.py:8:<module> click/core.py:1:main torchblame/launcher.py:2:run"
    scene.op("aten::mm", 0, 1, f"{launcher} train.py:3:<module>")
    scene.step(0, 1)
    assert scene.run().stacks["frame_file"].to_list() == ["train.py"]


def test_a_line_splits_by_module_and_caller_and_recursion_counts_once():
    scene = Scene()
    scene.op("aten::mm", 0, 1, "1 @a 7")
    scene.op("aten::mm", 1, 4, "2 @b 7")
    scene.op("aten::mm", 4, 9, "2 @b 8 @b 8 @b 7")
    scene.step(0, 9)
    run = scene.run()
    [line] = run.lines.filter(line=7).to_dicts()
    assert [(m["path"], m["total_ms"]) for m in line["modules"]] == [("b", 8), ("a", 1)]
    assert [(c["line"], c["total_ms"]) for c in line["callers"]] == [(8, 5), (2, 3), (1, 1)]
    assert line["source"] == "line_7()"
    assert by_line(run, "inclusive_ms") == {7: 9, 2: 8, 8: 5, 1: 1}
    assert by_key(run.modules, "path", "forward_ms") == {"": 9, "b": 8, "a": 1}


def test_a_shared_layer_counts_for_the_parent_that_called_it():
    scene = Scene()
    for start, end, parent in ((0, 1, "a"), (1, 4, "list.0")):
        for stack in (f"1 @{parent}", f"1 @{parent} 7 @a.shared"):
            scene.call(start, stack)
        scene.op("aten::mm", start, end, f"1 @{parent} 7 @a.shared")
    scene.call(3, "2 @identity")
    scene.step(0, 4)
    modules = scene.run().modules
    expected = {"": 4, "a": 1, "a.shared": 4, "list": 3, "list.0": 3}
    assert by_key(modules, "path", "forward_ms") == expected
    assert by_key(modules, "path", "calls") == {"a": 1, "a.shared": 2, "list.0": 1, "identity": 1}


def test_operators_are_counted_as_torch_profiler_counts_them():
    scene = Scene()
    scene.op("aten::sum", 0, 4, "1")
    scene.op("aten::sum", 1, 3, "1")
    scene.op("aten::div", 4, 10, "2")
    scene.op("aten::to", 4, 5, "2")
    scene.op("aten::div", 6, 9, "2")
    scene.step(0, 10)
    run = scene.run()
    rows = run.ops.select("name", "calls", "self_ms", "total_ms").rows()
    assert rows == [("aten::div", 2, 5, 6), ("aten::sum", 1, 4, 4), ("aten::to", 1, 1, 1)]
    assert by_line(run, "ops") == {1: 1, 2: 1}


def test_a_compiled_graph_goes_to_its_call_site_and_a_graph_break_to_its_own_line():
    scene = Scene()
    graph = "5 7 torch/_inductor/output_code.py:1:__call__ torchinductor_u/c.py:9:call"
    scene.op("Torch-Compiled Region: 0/0", 0, 10, "5")
    scene.op("CompiledFunction", 0, 5, "5 7 torch/_functorch/_aot_autograd/a.py:1:f", makes=3)
    scene.op("aten::mm", 1, 2, graph)
    scene.python(2, 5, graph)
    scene.python(6, 9, "5 9")
    scene.node("CompiledFunctionBackward", 10, 14, "6", seq=3)
    scene.step(0, 14)
    run = scene.run()
    assert by_line(run, "op_ms") == {5: 7}
    assert by_line(run, "python_ms") == {9: 3}
    assert by_line(run, "backward_ms") == {5: 4}
