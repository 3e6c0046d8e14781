"""What a change would gain, on literal recordings whose answers are known."""

import functools
import json

import pytest
from click.testing import CliRunner
from harness import line_of
from kineto_events import call, kernel, launch, op, step, wait, write
from scenes import Scene, by_key, by_line, training, training_step

import torchblame
from torchblame.analysis.merge import merge
from torchblame.analysis.reduce import reduce
from torchblame.analysis.replay.drafting import choosing
from torchblame.cli.report import command
from torchblame.errors import TorchblameError
from torchblame.report.terminal.what_if import remarks
from torchblame.store.schema import SpanKind

QUEUE = "lib/queue.py:180:Queue.get"
C10D = "torch/distributed/distributed_c10d.py:9:all_reduce"


def after(run, changes):
    result = run.what_if(changes)
    return round(result.after_ms, 1), result.limited_by


def critical(run, process="main"):
    """By line, in a step."""
    found = by_line(run, "critical_ms", process).items()
    rounded = {line: round(ms / run.summary.recorded, 1) for line, ms in found}
    return {line: ms for line, ms in rounded.items() if ms}


@functools.cache
def plain():
    return training(3).run()


@pytest.mark.parametrize(
    ("changes", "step_ms"),
    [
        ({"train.py:10": 1}, 20),
        ({"train.py:10": 0.5}, 19),
        ({"train.py:11": 0}, 4),  # with what it calls, and their backward
        ({"layers.1": 2}, 28),
        ({"layers": 0.5}, 12),
        ({"1": 2}, 28),  # the end of a path
        ({"Net.layers.*": 0.5}, 12),
        ({"backward": 0, "optimizer": 0.5}, 9),
        ({"layers.0": 0.5, "backward": 0.5}, 12.25),
    ],
)
def test_on_one_thread_all_work_counts(changes, step_ms):
    result = plain().what_if(changes)
    assert (result.before_ms, result.after_ms) == pytest.approx((20, step_ms))


def test_on_one_thread_all_time_is_critical():
    assert by_line(plain(), "critical_ms") == by_line(plain())
    assert by_key(plain().modules, "path", "critical_ms") == by_key(
        plain().modules, "path", "total_ms"
    )


def test_a_few_steps_stand_for_many(monkeypatch):
    monkeypatch.setattr(choosing, "_ON_CPU", 2)
    scene, now = Scene(), 0
    for index in range(12):
        training_step(scene, now, slow=index)
        if index == 0:
            scene.op("aten::sum", now + 20, now + 20.5, "14")
        scene.step(now, now := now + 20 + max(index, 0.5))
    run = scene.run()
    assert len(run.replay.steps) == 2
    assert by_line(run, "critical_ms")[10] == by_line(run)[10]
    assert run.lines.filter(line=14)["critical_ms"].to_list() == [None]


@pytest.mark.parametrize(
    ("target", "nearest"),
    [("train.py:9", "train.py:10"), ("layer.1", "layers.1"), ("backwards", "backward")],
)
def test_an_unknown_target_gets_the_nearest_names(target, nearest):
    with pytest.raises(TorchblameError, match=f"The nearest: {nearest},") as error:
        plain().what_if({target: 0.5})
    assert error.value.id == "unknown-target"


def with_workers(*batches_ms):
    """The loop computes for 10 ms, and waits 40 ms in every second step for two workers."""
    scene = Scene(loaders=[{"num_workers": 2, "dataset": "Data", "persistent_workers": True}])
    worker = Scene(id="worker", role="worker", parent="main")
    for index, ms in enumerate(batches_ms):
        worker.span("Data", 100 * index, 100 * index + ms, SpanKind.FETCH, key=7)
        worker.python(100 * index, 100 * index + ms, "3")
    now = 0
    for waited in (40, 0) * 3:
        scene.span("Data", now, now + waited + 0.001, SpanKind.FETCH, "10", key=7)
        scene.python(now, now + waited, f"10 {QUEUE}")
        scene.op("aten::mm", now + waited + 0.001, now + waited + 10, "11")
        scene.step(now, now := now + waited + 10)
    return scene.run([worker])


def test_workers_limit_the_step_until_the_loop_does():
    run = with_workers(60)
    assert after(run, {"train.py:11": 0}) == after(run, {"train.py:10": 0}) == (30, "workers")
    assert after(run, {"train.py:3": 0.5}) == (15, "workers")
    assert after(run, {"train.py:3": 0.1}) == after(run, {"train.py:3": 0}) == (10, "host")
    assert (critical(run), critical(run, "worker")) == ({}, {3: 30})
    assert "If it waits" in remarks(run.what_if({"train.py:10": 0}))[0]
    assert run.replay.path(0)["lane"].to_list() == ["worker"]


def test_a_workers_first_batches_do_not_set_its_pace():
    run = with_workers(100, 90, 60, 60)
    assert after(run, {"train.py:3": 0.5}) == (15, "workers")


def test_the_workers_queue_evens_out_long_and_short_steps():
    scene = Scene(loaders=[{"num_workers": 1, "dataset": "Data", "persistent_workers": True}])
    worker = Scene(id="worker", role="worker", parent="main")
    worker.span("Data", 0, 25, SpanKind.FETCH, key=7)
    worker.python(0, 25, "3")
    now = 0
    for length in (50, 10) * 2:
        scene.span("Data", now, now + 0.001, SpanKind.FETCH, "10", key=7)
        scene.op("aten::mm", now + 0.001, now + length, "11")
        scene.step(now, now := now + length)
    result = scene.run([worker]).what_if({"train.py:3": 0})
    assert (result.before_ms, result.after_ms) == pytest.approx((30, 30))


def test_a_wait_that_the_workers_do_not_explain_stays_on_its_line():
    run = with_workers(4)
    assert after(run, {"train.py:3": 0}) == (30, "host")
    assert after(run, {"train.py:10": 0}) == (10, "host")


def test_a_thread_counts_only_while_the_loop_waits_for_it():
    scene = Scene()
    for start in range(0, 150, 50):
        scene.op("aten::conv2d", start, start + 40, "5", thread=2)
        scene.op("aten::mm", start, start + 20, "11")
        scene.python(start + 20, start + 40, f"12 {QUEUE}")
        scene.op("aten::add_", start + 40, start + 50, "13")
        scene.step(start, start + 50)
    run = scene.run()
    assert critical(run) == {5: 40, 13: 10}
    assert after(run, {"train.py:11": 0, "train.py:12": 0}) == (50, "thread")
    assert after(run, {"train.py:5": 0}) == (30, "host")


def ranks(compute_ms, noted_late_ms=0):
    """Rank n computes on line 20 + n, and then all take 5 ms to reduce."""
    processes, length = [], max(compute_ms) + 15
    for rank, ms in enumerate(compute_ms):
        scene = Scene(id=f"rank{rank}", rank=rank, world_size=len(compute_ms))
        for start in range(0, 3 * length, length):
            done = start + length - 10
            scene.op("aten::mm", start, start + ms, str(20 + rank))
            scene.span("gloo:all_reduce", start + ms, done + noted_late_ms * (rank == 0), thread=2)
            scene.python(start + ms, done, f"12 {C10D}")
            scene.op("aten::add_", done, done + 10, "13")
            scene.step(start, start + length)
        processes.append(reduce(scene.process()))
    return merge(processes)


def test_the_slowest_rank_limits_the_step_until_the_next_does():
    run = ranks([10, 50, 30, 10])
    assert critical(run) == {21: 50, 12: 5, 13: 10}
    assert after(run, {"train.py:20": 0}) == (65, "host")
    assert after(run, {"comm": 0}) == (60, "host")
    result = run.what_if({"train.py:21": 0})
    assert (result.after_ms, result.rank) == (pytest.approx(45), 2)
    [straggler] = run.findings.filter(id="straggler").to_dicts()
    assert straggler["saving_ms"] == pytest.approx(20)  # though most ranks wait 40 ms for it


def test_a_collective_whose_end_is_noted_late_is_still_waited_for():
    assert after(ranks([10, 50], noted_late_ms=4), {"train.py:21": 0.2})[0] == 25


def trace(folder, reads, in_python=False):
    """10 ms on the host, then 20 ms on one stream beside 8 ms on another, and `reads` waits."""
    events, length = [], 30_100 if reads else 20_010
    for n in range(4):
        start, id = n * (length if reads else 10_100), 10 * n + 1
        begins = n * length + 10_020
        events += [step(n, start, length if reads else 10_100)]
        events += [op("aten::stack", start, 10 if in_python else 10_000)]
        events += [call("train.py(1): prepare", start, 10_000)]
        events += [launch(id, start + 10_000), kernel("big_gemm", id, begins, 20_000)]
        events += [launch(id + 1, start + 10_010), kernel("side", id + 1, begins + 10, 8000, 9)]
        joins = {"wait_on_stream": 9, "wait_on_cuda_event_record_corr_id": id + 2}
        events += [launch(id + 3, start + 10_020, name="cudaStreamWaitEvent")]
        events += [wait("Stream Wait Event", id + 3, start + 10_021, 1, **joins)]
        events += [launch(id + 4, start + 10_030), kernel("last", id + 4, begins + 20_000, 10)]
        for read, (since, until) in enumerate([(10_040, 30_040), (30_050, 30_070)][:reads]):
            events += [call(f"train.py({read + 2}): read{read}", start + since, until - since)]
            events += [op("aten::item", start + since, until - since)]
            name = "cudaStreamSynchronize"
            events += [launch(id + 5 + read, start + since + 1, until - since - 2, name)]
    return torchblame.load(write(folder / "trace.json", events))


def test_a_gpu_hides_the_host_and_its_other_streams(tmp_path):
    run = trace(tmp_path, reads=0)
    assert after(run, {"train.py:1": 0}) == after(run, {"side": 0}) == (20, "device")
    assert after(run, {"gemm": 0.75}) == (15, "device")
    assert after(run, {"big_gemm": 0}) == (10.1, "host")
    assert after(run, {"side": 4}) == (32, "device")
    assert run.replay.path(1).select("lane", "track").unique().rows() == [("device", 7)]


def test_a_collectives_kernel_waits_for_the_slowest_gpu(tmp_path):
    for rank, compute in enumerate((10_000, 30_000)):
        events = []
        for n in range(3):
            start, id = n * 35_000, 10 * n + 1
            events += [step(n, start, 35_000), launch(id, start)]
            events += [kernel(f"gemm{rank}", id, start + 10, compute), launch(id + 1, start + 20)]
            events += [
                kernel("ncclKernel_AllReduce", id + 1, start + 10 + compute, 34_990 - compute)
            ]
            events += [op("aten::item", start + 30, 34_970)]
            events += [launch(id + 2, start + 31, 34_969, "cudaStreamSynchronize")]
        write(tmp_path / f"{rank}.json", events, distributedInfo={"rank": rank, "world_size": 2})
    run = torchblame.load(tmp_path)
    assert after(run, {"gemm0": 0}) == (35, "device")
    assert after(run, {"gemm1": 0}) == (15, "device")
    assert after(run, {"comm": 0}) == (30, "device")


def test_a_wait_for_the_gpu_puts_the_host_before_it(tmp_path):
    run = trace(tmp_path, reads=1)
    assert after(run, {"train.py:1": 0.5})[0] == 25.1
    assert after(run, {"train.py:2": 0}) == (20, "device")


def test_waits_that_gain_only_together_are_one_finding(tmp_path):
    run = trace(tmp_path, reads=2)
    assert after(run, {"train.py:2": 0})[0] == pytest.approx(30, abs=0.15)
    [finding] = run.findings.filter(id="host-sync").to_dicts()
    assert (finding["line"], finding["saving_ms"]) == (2, pytest.approx(10.1, abs=0.1))
    assert "train.py:3" in finding["evidence"]


def test_savings_that_overlap_do_not_add_up(tmp_path):
    run = trace(tmp_path, reads=1, in_python=True)
    savings = by_key(run.findings, "id", "saving_ms")
    assert savings == pytest.approx({"host-sync": 10, "python-hot-line": 10}, abs=0.15)
    assert run.saving_together_ms == pytest.approx(10, abs=0.15)


def test_savings_that_follow_each_other_add_up():
    scene = Scene()
    for start in range(0, 180, 60):
        scene.op("aten::conv2d", start, start + 30, "5", thread=2)
        scene.op("aten::mm", start, start + 4, "11")
        scene.python(start + 4, start + 30, f"12 {QUEUE}")
        scene.python(start + 30, start + 60, "15")
        scene.step(start, start + 60)
    run = scene.run()
    assert run.findings["line", "saving_ms"].rows() == [(15, 30), (5, 26)]
    assert run.saving_together_ms == pytest.approx(56)


def report(recording, *arguments):
    return CliRunner().invoke(command, [str(recording), *arguments], catch_exceptions=False).stdout


def test_the_answer_is_in_each_view(tmp_path):
    recording, asked = training(3).save(tmp_path), ("--what-if", "layers.0=0.5")
    answer = json.loads(report(recording, *asked, "--json"))["what_if"]
    assert [answer[key] for key in ("before_ms", "after_ms", "limited_by")] == [20, 16, "host"]
    assert answer["changes"] == [
        {"target": "layers.0", "kind": "module", "factor": 0.5, "work_ms": 8}
    ]
    for view in ((), ("--markdown",)):
        assert "from 20.0 ms to 16.0 ms" in report(recording, *asked, *view)


@pytest.mark.parametrize("text", ["forward", "=0.5", "forward=-1", "forward=nan", "forward=half"])
def test_a_bad_change_is_refused_before_anything_is_read(tmp_path, text):
    with pytest.raises(TorchblameError) as error:
        report(tmp_path / "missing", "--what-if", text)
    assert error.value.id == "bad-what-if"


STARVED = """
import time, torch
class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 12
    def __getitem__(self, index):
        time.sleep(0.2)  # load
        return torch.ones(4)
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for batch in torch.utils.data.DataLoader(Slow(), num_workers=2, multiprocessing_context="fork"):
    time.sleep(0.02)  # compute
    model(batch).sum().backward()
    optimizer.step()
"""


def test_a_real_loop_behind_its_workers(project):
    project.record(STARVED, "--all-steps")
    run = torchblame.load(project.out)
    hidden, faster = (
        run.what_if({f"train.py:{line_of(STARVED, marker)}": 0}) for marker in ("compute", "load")
    )
    assert (hidden.limited_by, faster.limited_before_by) == ("workers", "workers")
    assert hidden.before_ms == pytest.approx(100, rel=0.3)
    assert hidden.after_ms == pytest.approx(hidden.before_ms, rel=0.1)
    assert 20 <= faster.after_ms < 0.7 * faster.before_ms
