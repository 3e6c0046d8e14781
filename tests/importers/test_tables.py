"""What the events of a trace become."""

import pytest
from kineto_events import BASE, PID, call, event, op, step, write

from torchblame.importers.kineto import read_traces
from torchblame.importers.stacks import package_of
from torchblame.store.schema import NONE, FrameKind, OpKind, SpanKind


@pytest.fixture
def tables(tmp_path):
    def read(events):
        [process] = read_traces([write(tmp_path / "trace.json", events)])
        return {name: table.to_pylist() for name, table in process.tables.items()}

    return read


def path(found, stack):
    if stack == NONE:
        return []
    row = found["stacks"][stack]
    return [*path(found, row["parent"]), found["frames"][row["frame"]]["function"]]


def test_python_calls_become_disjoint_intervals(tables):
    found = tables(
        [
            call("train.py(9): inner", 20, 85),  # outlasts its parent
            call("<built-in function len>", 30, 5),
            call("train.py(1): outer", 0, 100),
            call("train.py(5): first", 0, 10),
            call("other.py(1): elsewhere", 5, 1, tid=2),
        ]
    )
    assert [(s["start_ns"], s["dur_ns"], path(found, s["stack"])) for s in found["samples"]] == [
        (5_000, 1_000, ["elsewhere"]),
        (0, 10_000, ["outer", "first"]),
        (10_000, 10_000, ["outer"]),
        (20_000, 80_000, ["outer", "inner"]),
    ]
    assert [note["id"] for note in found["notes"]] == ["function-lines"]


def test_a_recomputed_module_keeps_its_place(tables):
    found = tables(
        [
            call("nn.Module: Block_0", 200, 10, tid=2),
            call("nn.Module: Linear_0", 201, 5, tid=2),
            call("nn.Module: Net_0", 0, 100),
            call("nn.Module: Block_0", 10, 50),
            call("nn.Module: Linear_0", 20, 5),
        ]
    )
    assert sorted((m["root"], m["path"], m["class"]) for m in found["modules"]) == [
        ("Net", "", "Net"),
        ("Net", "Block_0", "Block"),
        ("Net", "Block_0.Linear_0", "Linear"),
    ]
    assert len(found["module_calls"]) == 5


def test_2021_call_stacks_have_exact_lines(tables):
    args = {"Call stack": "net.py(12): forward;train.py(40): <module>"}
    found = tables(
        [
            event("Operator", "aten::mm", 1, 1, args=args),
            event("Operator", "my range", 0, 5),
            event("Operator", "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", 6, 1),
        ]
    )
    [row] = found["ops"]
    assert path(found, row["stack"]) == ["<module>", "forward"]
    assert {(f["line"], f["kind"]) for f in found["frames"]} == {
        (12, FrameKind.PYTHON),
        (40, FrameKind.PYTHON),
    }
    assert [span["kind"] for span in found["spans"]] == [SpanKind.ANNOTATION, SpanKind.FETCH]
    assert found["notes"] == []


def test_backward_nodes_are_told_by_their_arguments(tables):
    found = tables(
        [
            op("aten::mm", 0, 1, seq=7),
            op("autograd::engine::evaluate_function: CppNode<X>", 10, 9, seq=7, backward=True),
            op("CppNode<X>", 11, 5, seq=7, backward=True),
            op("torch::autograd::AccumulateGrad", 30, 1),
        ]
    )
    assert [(o["kind"], o["seq"], o["seq_count"]) for o in found["ops"]] == [
        (OpKind.OPERATOR, 7, 1),
        (OpKind.BACKWARD_TASK, NONE, 0),
        (OpKind.BACKWARD_NODE, 7, 0),
        (OpKind.BACKWARD_NODE, NONE, 0),
    ]


def test_inputs_take_the_form_of_a_recording(tables):
    args = {"Input Dims": [[2, 3], [[1], [2]], [], [], []]}
    args["Concrete Inputs"] = ["", "", "[1, 1]", "False", "1."]
    found = tables([event("cpu_op", "aten::x", 0, 1, args=args)])
    [row] = found["ops"]
    assert found["names"][row["shapes"]]["text"] == "[[2,3],[],[],[],[]]"
    assert found["names"][row["values"]]["text"] == "[null,null,[1,1],false,1.0]"


def test_steps_tile_the_trace_and_only_the_hosts_count(tables):
    repeat = {**step(1, 15, 10), "cat": "gpu_user_annotation"}
    found = tables([op("aten::x", 0, 100), step(2, 50, 30, tid=9), step(1, 10, 45, tid=9), repeat])
    assert [(s["start_ns"], s["end_ns"], s["found_by"], s["thread"]) for s in found["steps"]] == [
        (0, 10_000, "edge", PID),
        (10_000, 50_000, "trace", PID),
        (50_000, 80_000, "trace", PID),
        (80_000, 100_000, "edge", PID),
    ]


def test_memory_events_share_their_operators_thread(tables):
    memory = {"ph": "i", "name": "[memory]", "pid": PID, "tid": 5555, "ts": BASE + 1}
    args = {"Device Type": 1, "Device Id": 2, "Bytes": -512}
    found = tables([op("aten::x", 0, 5, tid="5555"), {**memory, "args": args}])
    [row] = found["allocs"]
    assert (row["thread"], row["bytes"], row["address"]) == (5555, -512, NONE)
    assert found["ops"][0]["thread"] == 5555
    assert found["names"][row["device"]]["text"] == "cuda:2"


@pytest.mark.parametrize(
    ("file", "package"),
    [
        ("train.py", ""),
        ("code/model.py", ""),
        ("/home/me/net.py", ""),
        ("torch/nn/modules/linear.py", "torch"),
        (r"torch\nn\functional.py", "torch"),
        ("/env/lib/python3.7/site-packages/novel/x.py", "novel"),
        ("/env/lib/python3.7/queue.py", "stdlib"),
        ("threading.py", "stdlib"),
        ("logging/__init__.py", "stdlib"),
        ("<frozen os>", "stdlib"),
    ],
)
def test_packages(file, package):
    assert package_of(file) == package
