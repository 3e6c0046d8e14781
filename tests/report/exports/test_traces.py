"""Chrome traces: what viewers need of them, and that they read back to the same totals."""

import gzip
import json
import textwrap
from collections import defaultdict

import kineto_events as kineto
import polars as pl
import pytest
from exporting import export
from harness import Project, line_of, strict_json
from polars.testing import assert_frame_equal
from scenes import Scene, ns, training, training_step

import torchblame
from torchblame.analysis.link import cuts
from torchblame.errors import TorchblameError
from torchblame.store.schema import SpanKind

PROGRAM = textwrap.dedent(
    """
    import time

    import torch
    import torchblame


    class Slow(torch.utils.data.Dataset):
        def __len__(self):
            return 24

        def __getitem__(self, index):
            time.sleep(0.004)
            return torch.ones(64) * index


    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 3))
    optimizer = torch.optim.Adam(model.parameters())
    for batch in torch.utils.data.DataLoader(Slow(), 2, num_workers=1):
        with torchblame.region('say "hi"\\n\\\\'):
            loss = model(batch).sum()  # forward
            time.sleep(0.01)
        loss.backward()
        optimizer.step()
    """
)

TOTALS = {
    "lines": "file line process op_ms backward_ms python_ms device_ms ops alloc_bytes",
    "modules": "root path calls forward_ms backward_ms device_ms",
    "ops": "name calls self_ms total_ms device_ms flops bytes",
    "phases": "name total_ms device_ms",
    "regions": "name calls total_ms",
    "kernels": "name calls total_ms",
    "ranks": "rank wait_ms device_busy_ms comm_ms",
}


def assert_same_totals(run, back):
    assert back.recorder == "kineto"
    assert back.complete
    assert back.summary.recorded == run.summary.recorded
    assert back.summary.recorded_ms == pytest.approx(run.summary.recorded_ms)
    for name, columns in TOTALS.items():
        if getattr(run, name) is not None:
            tables = [getattr(each, name).select(columns.split()) for each in (run, back)]
            if name == "lines":  # some lines only hold memory from before the recorded steps
                timed = pl.sum_horizontal("^.*_ms$") > 0
                tables = [table.filter(timed) for table in tables]
            assert_frame_equal(*tables, check_row_order=False)


def events_of(path):
    data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    return strict_json(data)["traceEvents"]


def assert_slices_nest(events):
    tracks = defaultdict(list)
    for event in events:
        if event["ph"] == "X":
            start = round(event["ts"] * 1000)
            tracks[event["pid"], event["tid"]].append((start, start + round(event["dur"] * 1000)))
    for track in tracks.values():
        ends = []
        for start, end in sorted(track, key=lambda span: (span[0], -span[1])):
            ends = [other for other in ends if other > start]
            assert all(end <= other for other in ends)
            ends.append(end)


def flows(events, category):
    """For each flow, the innermost slices that start at its two ends."""
    by_length = sorted((e for e in events if e["ph"] == "X"), key=lambda e: -e["dur"])
    starting = {(e["pid"], e["tid"], e["ts"]): e for e in by_length}
    ends = defaultdict(dict)
    for event in events:
        if event.get("cat") == category:
            assert event["ph"] not in ends[event["id"]]
            ends[event["id"]][event["ph"]] = starting[event["pid"], event["tid"], event["ts"]]
    return [(flow["s"], flow["f"]) for flow in ends.values()]


def in_tensorboard(path):
    from torch_tb_profiler.consts import WORKER_PATTERN
    from torch_tb_profiler.profiler.data import RunProfileData
    from torch_tb_profiler.profiler.run_generator import RunGenerator

    worker = WORKER_PATTERN.match(path.name)[1]
    data = RunProfileData.parse(worker, None, str(path), str(path.parent))
    return data, RunGenerator(worker, None, data).generate_run_profile()


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("traces"), "native", preloaded=True)
    project.write(PROGRAM)
    project.torchblame("run", "--out", project.out, "--shapes", "train.py")
    return project.out


def test_a_recording_reads_back_with_its_lines_modules_and_workers(recording, tmp_path):
    trace = export(recording, "perfetto", tmp_path / "new" / "trace.json.gz")
    run = torchblame.load(recording)
    assert "worker" in run.lines["process"]
    assert_same_totals(run, torchblame.load(trace))

    events = events_of(trace)
    assert_slices_nest(events)
    assert 'say "hi"\n\\' in {event["name"] for event in events}
    addmm = [pair for pair in flows(events, "fwdbwd") if pair[1]["name"] == "AddmmBackward0"]
    assert len(addmm) == 2 * run.summary.recorded
    for forward, backward in addmm:
        assert forward["args"]["line"].endswith(f"train.py:{line_of(PROGRAM, 'forward')}")
        assert backward["args"]["line"] == forward["args"]["line"]
        assert backward["args"]["module"] == forward["args"]["module"]


def test_tensorboards_plugin_reads_a_recording(recording, tmp_path):
    [path] = export(recording, "tensorboard", tmp_path).iterdir()
    data, profile = in_tensorboard(path)
    run = torchblame.load(recording)
    assert data.steps_names == [str(step) for step in run.steps.filter("recorded")["step"]]
    assert {view.name for view in profile.views} >= {"overall", "operator", "trace", "memory"}
    [addmm] = [op for op in profile.operation_table_by_name["data"] if op["name"] == "aten::addmm"]
    assert (addmm["calls"], addmm["has_call_stack"]) == (2 * run.summary.recorded, True)
    assert not [event for event in data.events if "__getitem__" in event.args.get("Call stack", "")]


@pytest.mark.parametrize(
    ("case", "form"),
    [
        ("rocm_mi300_train_stack", "perfetto"),
        ("dlrm_8rank_nccl/rank[17]*", "perfetto"),
        ("legacy_2021_tiny", "tensorboard"),
        ("rocm_vllm_graph_decode", "perfetto"),
    ],
)
def test_gpu_traces_read_back(corpus, tmp_path, case, form):
    first, *others = sorted(corpus.glob(case))
    target = export(first, form, tmp_path / "out", *others)
    assert_same_totals(torchblame.load([first, *others]), torchblame.load(target))
    assert_slices_nest(events_of(target if target.is_file() else next(target.iterdir())))


def gpu_trace(path, steps=1):
    events = []
    for step in range(steps):
        start = 1_000 * step
        events += [
            kineto.step(step, start, 900),
            kineto.call("train.py(3): main", start, 900),
            kineto.op("aten::mm", start + 10, 50),
            kineto.launch(step + 1, start + 20),
            kineto.kernel("gemm", step + 1, start + 100, 300),
        ]
    return kineto.write(path, events)


@pytest.mark.filterwarnings("ignore:The copy keyword")  # the plugin's use of pandas
def test_a_flow_leads_from_launch_to_kernel(tmp_path):
    source = gpu_trace(tmp_path / "in.json")
    [(launch, kernel)] = flows(events_of(export(source, "perfetto", tmp_path / "out")), "ac2g")
    assert (launch["name"], kernel["name"]) == ("cudaLaunchKernel", "gemm")
    assert kernel["args"]["line"] == "train.py:3"

    _, profile = in_tensorboard(export(source, "tensorboard", tmp_path / "w.pt.trace.json"))
    [mm] = profile.operation_table_by_name["data"]
    assert (mm["name"], mm["device_self_duration"]) == ("aten::mm", 300)


def test_a_trace_that_is_read_in_windows_is_written_as_one(tmp_path, monkeypatch):
    source = gpu_trace(tmp_path / "in.json", steps=12)
    whole = torchblame.load(source)
    with monkeypatch.context() as patch:
        patch.setattr(cuts, "WINDOW_ROWS", 10)
        trace = export(source, "perfetto", tmp_path / "out.json")
    events = events_of(trace)
    assert sum("meta" in e["args"]["torchblame"] for e in events if e["name"] == "torchblame") > 1
    assert len({event["pid"] for event in events}) == 2
    assert len(flows(events, "ac2g")) == 12
    assert_same_totals(whole, torchblame.load(trace))


def test_a_recording_written_in_windows_reads_back_with_its_weights(tmp_path, monkeypatch):
    scene, now = Scene(), 0
    for n in range(20):
        slow, recorded = 80 * (n % 10 == 1), int(n < 4)
        if recorded:
            training_step(scene, now, slow)
        scene.step(now, now + 20 + slow, observed=recorded, recorded=recorded)
        now += 20 + slow
    source = scene.save(tmp_path / "recording")
    run = torchblame.load(source)
    monkeypatch.setattr(cuts, "WINDOW_ROWS", 12)
    trace = export(source, "perfetto", tmp_path / "out.json")
    monkeypatch.undo()
    steps = [e["name"] for e in events_of(trace) if e["name"].startswith("ProfilerStep")]
    assert steps == [f"ProfilerStep#{n}" for n in range(4)]
    back = torchblame.load(trace)
    assert_same_totals(run, back)
    assert back.outside_steps_ms == 0


@pytest.mark.parametrize("form", ["perfetto", "tensorboard", "speedscope", "folded"])
def test_an_export_carries_no_command_line(tmp_path, form):
    source = training(argv=["/home/me/train.py", "--data", "s3://private"]).save(tmp_path / "in")
    text = export(source, form, tmp_path / "out.pt.trace.json").read_text()
    assert "train.py" in text
    assert "--data" not in text and "private" not in text


def test_other_readers_get_the_operators_without_our_metadata(tmp_path):
    recording = training().save(tmp_path / "run")
    events = events_of(export(recording, "perfetto", tmp_path / "trace.json"))
    plain = kineto.write(tmp_path / "plain.json", [e for e in events if e.get("cat") != "line"])
    run, back = torchblame.load(recording), torchblame.load(plain)
    columns = ["name", "calls", "self_ms"]
    assert_frame_equal(run.ops[columns], back.ops[columns], check_row_order=False)
    assert (back.summary.seen, back.summary.backward_linked) == (2, 1)


def test_regions_that_overlap_get_tracks_of_their_own(tmp_path):
    scene = training()
    for name, start, end in [("a", 0, 5), ("b", 2, 8), ("cuts op", 3, 6), ("cuts step", 18, 22)]:
        scene.span(name, start, end, SpanKind.REGION)
    recording = scene.save(tmp_path / "run")
    trace = export(recording, "perfetto", tmp_path / "trace.json")
    assert_slices_nest(events_of(trace))
    assert {"a", "b", "cuts op", "cuts step"} <= {event["name"] for event in events_of(trace)}
    assert_same_totals(torchblame.load(recording), torchblame.load(trace))


def test_windows_exported_one_by_one_add_up(tmp_path):
    recording = training(steps=5).save(tmp_path / "run")
    training(id="other", rank=1).save(recording)
    for start, end in [(0, 40), (40, 100)]:
        target = tmp_path / "windows" / f"w.{start}.pt.trace.json"
        export(recording, "perfetto", target, "--process", "main", "--between", ns(start), ns(end))
    steps = [e["name"] for e in events_of(target) if e["name"].startswith("ProfilerStep")]
    assert steps == ["ProfilerStep#2", "ProfilerStep#3", "ProfilerStep#4"]
    assert_same_totals(torchblame.load(recording, rank=0), torchblame.load(target.parent))


def test_a_run_with_nothing_recorded_is_still_valid_json(tmp_path):
    scene = Scene()
    scene.step(0, 10, observed=0, recorded=0)
    trace = export(scene.save(tmp_path / "run"), "perfetto", tmp_path / "trace.json")
    assert {event["ph"] for event in events_of(trace)} == {"M"}


def test_a_cut_or_edited_export_is_reported_as_such(tmp_path):
    trace = export(training().save(tmp_path / "run"), "perfetto", tmp_path / "trace.json")
    text = trace.read_text()
    trace.write_text(text[: text.rindex('"cpu_op"')])
    assert not torchblame.load(trace).complete

    document = json.loads(text)
    next(e for e in document["traceEvents"] if e.get("cat") == "cpu_op")["args"]["torchblame"] = [1]
    trace.write_text(json.dumps(document, indent=2))
    with pytest.raises(TorchblameError, match="Export it again"):
        torchblame.load(trace)
