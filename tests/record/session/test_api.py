import gzip
import json
import pickle
import sys

import pytest
import torch.profiler
from harness import TORCHBLAME, Project, line_of, strict_json

import torchblame

PROGRAM = """\
import copy, gc, json, multiprocessing, pickle, sys, threading
import torch, torchblame
from torch.optim import optimizer as optimizers
from torch.utils.data import DataLoader, dataloader
from torch.utils.data._utils import worker

model = torch.nn.Linear(32, 32)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
x = torch.ones(8, 32)
seen = {}

def train(steps, after=lambda: None):
    for _ in range(steps):
        loss = model(x).tanh().sum()  # forward
        loss.backward()
        optimizer.step()
        after()

def scene(name):
    print("SCENE", name, file=sys.stderr)

def hooks():
    return [
        dataloader._BaseDataLoaderIter.__next__, DataLoader._get_iterator, worker._worker_loop,
        dict(optimizers._global_optimizer_post_hooks), dict(optimizers._global_optimizer_pre_hooks),
        dict(torch.nn.modules.module._global_forward_hooks), list(gc.callbacks),
        dict(torch.nn.modules.module._global_forward_pre_hooks), torch.nn.Module._call_impl,
        sys.gettrace(), sys.getprofile(), threading.gettrace(), threading.getprofile(),
        torch.autograd._profiler_enabled(), threading.enumerate(),
    ]

train(1)
before = hooks()

scene("windows")
handler = torch.profiler.tensorboard_trace_handler("traces", use_gzip=True)
schedule = torch.profiler.schedule(wait=1, warmup=1, active=2, repeat=2)
with torchblame.profile("windows", schedule=schedule, on_trace_ready=handler) as p:
    train(10, p.step)
    seen["copies"] = [copy.deepcopy(p).running, pickle.loads(pickle.dumps(p)).running, p.running]
    copy.deepcopy(model)
p.export_chrome_trace("all.json")
seen["summary"] = p.summary("--by", "op")

scene("grid")
seen["grid"] = []
for index, (wait, warmup, active, repeat, skip) in enumerate(GRID):
    for manual in (True, False):
        ends = []
        schedule = torchblame.schedule(
            wait=wait, warmup=warmup, active=active, repeat=repeat, skip_first=skip
        )
        with torchblame.profile(
            f"grid-{index}-{manual}", schedule=schedule,
            on_trace_ready=lambda p: ends.append(p.step_num),
        ) as p:
            train(12, p.step if manual else lambda: None)
        seen["grid"].append(ends)

scene("stages")
ends = seen["stages"] = []
schedule = torchblame.schedule(warmup=1, active=3, repeat=1)
handler = lambda p: ends.append(p.step_num)
with torchblame.profile("stages", schedule=schedule, on_trace_ready=handler) as p:
    for stage, steps in (("train", 2), ("validate", 4), ("train", 2)):
        p.begin_step(stage)
        train(steps, p.step)

scene("thrice")
p = torchblame.profile(schedule="all")
for run in range(3):
    p.out = f"thrice-{run}"
    try:
        with p:
            train(3)
            if run == 1:
                raise KeyError("planted")
    except KeyError:
        seen["raised"] = run

scene("threads")
first, second = torchblame.profile("first", schedule="all"), torchblame.profile("second")
def start_second():
    try:
        second.start()
    except torchblame.TorchblameError as error:
        seen["refused"] = error.id
with first:
    thread = threading.Thread(target=start_second)
    thread.start(), thread.join()
    second.stop()
    train(3)

for name, steps in (("before", 2), ("inside", 5)):
    scene(name)
    with torchblame.profile(name, schedule=torchblame.schedule(wait=2, warmup=1, active=5)):
        train(steps)

scene("export")
every = torchblame.schedule(active=1, repeat=2)
handler = lambda p: p.export_chrome_trace("train.py/x")
with torchblame.profile("export", schedule=every, on_trace_ready=handler) as p:
    train(3, p.step)

scene("unwritable")
with torchblame.profile("train.py/out") as p:
    train(8, p.step)

scene("stopped")
every = torchblame.schedule(active=3)
with torchblame.profile("stopped", schedule=every, on_trace_ready=lambda p: p.stop()) as p:
    train(8)
    seen["stopped"] = not p.running

scene("forked")
def forgetful():
    torchblame.profile("forked", schedule="all").start()
    train(3)
child = multiprocessing.get_context("fork").Process(target=forgetful)
child.start(), child.join()

seen["clean"] = hooks() == before
print(json.dumps(seen))

scene("crash")
torchblame.profile("crash", schedule="all").start()
train(3)
raise ValueError("the end")
"""
GRID = [(0, 0, 1, 0, 0), (1, 1, 2, 0, 0), (2, 0, 3, 1, 1), (0, 2, 2, 2, 3)]
PROGRAM = PROGRAM.replace("GRID", repr(GRID))


@pytest.fixture(scope="module")
def ran(tmp_path_factory, recorder):
    project = Project(tmp_path_factory.mktemp("api"), recorder, preloaded=recorder == "portable")
    done = project.python(project.write(PROGRAM), status=1)
    assert done.stderr.rstrip().endswith("ValueError: the end"), done.stderr
    project.seen = json.loads(done.stdout)
    project.said = dict(part.split("\n", 1) for part in done.stderr.split("SCENE ")[1:])
    project.load = lambda name, **options: torchblame.load(project.folder / name, **options)
    return project


def calls(run, op="aten::tanh"):
    return run.ops.filter(name=op)["calls"].sum()


def events(text, name):
    return [event for event in strict_json(text)["traceEvents"] if event.get("name") == name]


def test_torchs_schedule_and_handler_write_one_trace_a_window(ran):
    traces = sorted((ran.folder / "traces").glob("*.pt.trace.json.gz"))
    texts = [gzip.decompress(trace.read_bytes()) for trace in traces]
    assert [len(events(text, "aten::tanh")) for text in texts] == [2, 2]
    assert [len(events(text, "ProfilerStep#6")) for text in texts] == [0, 1]
    assert ran.said["windows"] == ""


def test_a_trace_has_lines_and_flows_from_forward_to_backward(ran):
    text = (ran.folder / "all.json").read_text()
    forward, backward = events(text, "aten::tanh"), events(text, "TanhBackward0")
    assert len(forward) == len(backward) == 4
    assert f"train.py:{line_of(PROGRAM, 'forward')}" in str(forward[0]["args"])

    def flows(phase, event):
        return {
            flow["id"]
            for flow in strict_json(text)["traceEvents"]
            if flow["ph"] == phase and event["ts"] <= flow["ts"] <= event["ts"] + event["dur"]
        }

    assert flows("s", forward[0]) & flows("f", backward[0])


def test_summary_is_the_report(ran):
    assert "4 of 10 train steps recorded" in ran.seen["summary"]
    assert "aten::tanh" in ran.seen["summary"]


def test_a_copy_made_in_mid_run_is_not_running(ran):
    assert ran.seen["copies"] == [False, False, True]


@pytest.mark.parametrize("manual", [True, False])
@pytest.mark.parametrize("index", range(len(GRID)))
def test_no_cycle_is_lost_or_miscounted(ran, index, manual):
    names = ("wait", "warmup", "active", "repeat", "skip_first")
    schedule = torchblame.schedule(**dict(zip(names, GRID[index], strict=True)))
    actions = [schedule(step).name for step in range(12)]
    recorded = [step for step, action in enumerate(actions) if action.startswith("RECORD")]
    run = ran.load(f"grid-{index}-{manual}")
    assert run.steps.filter("recorded")["step"].to_list() == recorded
    assert calls(run) == len(recorded)
    assert len(ran.seen["grid"][2 * index + (not manual)]) == actions.count("RECORD_AND_SAVE")


def test_validation_does_not_end_trainings_window(ran):
    assert ran.seen["stages"] == [6, 8]
    assert calls(ran.load("stages")) == calls(ran.load("stages", stage="validate")) == 3


def test_three_runs_count_alike_and_leave_nothing_behind(ran):
    first, third = (ran.load(f"thrice-{run}").ops["name", "calls"].sort("name") for run in (0, 2))
    assert first.equals(third)
    assert calls(ran.load("thrice-1")) == 3
    assert ran.seen["raised"] == 1
    assert ran.seen["clean"]


def test_a_second_profiler_is_refused_and_the_first_goes_on(ran):
    assert ran.seen["refused"] == "already-recording"
    assert calls(ran.load("first")) == 3
    assert not (ran.folder / "second").exists()


@pytest.mark.parametrize(("name", "steps", "kept"), [("before", 2, 1), ("inside", 5, 2)])
def test_a_run_that_ends_early_says_so_and_keeps_what_it_has(ran, name, steps, kept):
    assert "[schedule-unfinished]" in ran.said[name]
    assert f"after {steps} steps, {name}" in ran.said[name]
    run = ran.load(name)
    assert run.summary.seen == steps
    assert calls(run) == run.summary.recorded >= kept


@pytest.mark.parametrize(
    ("scene", "id"), [("export", "handler-failed"), ("unwritable", "write-failed")]
)
def test_a_failed_write_is_one_warning_with_its_cause(ran, scene, id):
    [warning] = ran.said[scene].splitlines()
    assert f"[{id}]" in warning and "train.py" in warning


def test_the_handler_may_stop_the_profiler(ran):
    assert ran.seen["stopped"] and ran.said["stopped"] == ""
    assert calls(ran.load("stopped")) == 3


@pytest.mark.parametrize("name", ["forked", "crash"])
def test_a_profiler_that_is_never_stopped_is_stopped_at_exit(ran, name):
    run = ran.load(name)
    assert run.complete and calls(run) == 3
    assert ("the end" in (run.metas[0].error or "")) == (name == "crash")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("out", 3),
        ("out", __file__),
        ("schedule", "every"),
        ("schedule", 5),
        ("schedule", torchblame.schedule),
        ("schedule", lambda step: True),
        ("on_trace_ready", "traces"),
        ("recorder", "kineto"),
        ("shapes", "yes"),
        ("emit_nvtx", 1),
        ("with_stack", True),
    ],
)
def test_a_bad_argument_is_named_at_construction(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        torchblame.profile(**{name: value})


def test_nothing_can_be_read_before_the_start(tmp_path):
    unstarted = pickle.loads(
        pickle.dumps(
            torchblame.profile(
                tmp_path,
                schedule=torch.profiler.schedule(wait=1, warmup=1, active=1),
                on_trace_ready=torch.profiler.tensorboard_trace_handler(tmp_path),
            )
        )
    )
    unstarted.step()
    with pytest.raises(torchblame.TorchblameError, match="start"):
        unstarted.summary()


BOTH = """\
import torch, torchblame
torch.distributed.init_process_group("gloo")
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
torch.ones(4).tanh()
with torchblame.profile("own", schedule="all"):
    for _ in range(4):
        model(torch.ones(4)).tanh().sum().backward()
        optimizer.step()
torch.ones(4).tanh()
torch.distributed.destroy_process_group()
"""


def test_under_the_launcher_it_records_once(project):
    place = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    project.write(BOTH)
    done = project.call(*TORCHBLAME, "run", "--out", "out", "train.py", env=place)
    assert "4 of 4 train steps recorded" in done.stderr
    for name in ("out", "own"):
        run = torchblame.load(project.folder / name)
        assert (len(run.metas), run.summary.seen, calls(run)) == (1, 4, 4)


CELLS = [
    """\
import torch, torchblame
weight = torch.ones(400, 400, requires_grad=True)
def forward():
    return (weight @ weight).sum()  # planted
""",
    """\
with torchblame.profile("out", schedule="all") as p:
    for _ in range(3):
        forward().backward()
        p.step()
torchblame.load("out")
""",
]


def test_in_a_notebook_cells_are_the_source(project):
    manager = pytest.importorskip("jupyter_client").KernelManager(ip="127.0.0.1")
    manager.kernel_spec.argv[0] = sys.executable
    home = {"IPYTHONDIR": str(project.folder / "ipython")}
    manager.start_kernel(cwd=project.folder, env=project.environment(home))
    client, outputs = manager.client(), []
    try:
        client.start_channels()
        client.wait_for_ready(300)
        for cell in CELLS:
            reply = client.execute_interactive(cell, output_hook=outputs.append, timeout=300)
            assert reply["content"]["status"] == "ok", reply["content"]
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)

    [shown] = [out["content"]["data"] for out in outputs if out["msg_type"] == "execute_result"]
    assert "<iframe" in shown["text/html"]
    top = torchblame.load(project.out).lines.sort("backward_ms").row(-1, named=True)
    assert top["line"] == line_of(CELLS[0], "planted")
    assert top["source"] == "return (weight @ weight).sum()  # planted"
