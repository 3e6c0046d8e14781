"""A process is reduced a window at a time, and must give the figures that it gives in one piece."""

from pathlib import Path

import polars as pl
import pytest
from kineto_events import BASE, call, event, kernel, launch, op, step, write
from polars.testing import assert_frame_equal
from scenes import BACKWARD, Scene, by_key, by_line, training_step

import torchblame
from torchblame.analysis.link import cuts, window
from torchblame.analysis.memory import memory_json

FIXTURES = Path(__file__).parents[1] / "fixtures"
TIMES = "op_ms", "backward_ms", "python_ms", "device_ms", "device_backward_ms"


@pytest.fixture
def in_windows(monkeypatch):
    """Reads a run whole and in small windows, checks that the two agree, and returns both."""

    def read(path, rows, margin_ns=None):
        whole = torchblame.load(path)
        monkeypatch.setattr(cuts, "WINDOW_ROWS", rows)
        if margin_ns:
            monkeypatch.setattr(window, "_MARGIN_NS", margin_ns)
        cut = torchblame.load(path)
        assert sum(1 for _ in next(cut.outlines()).linker.windows()) > 2
        assert vars(cut.summary) == pytest.approx(vars(whole.summary))
        assert_same(cut.ops, whole.ops, "name", "calls", "self_ms", "total_ms", "device_ms")
        assert_same(cut.regions, whole.regions, "name", "calls", "total_ms")
        assert_same(cut.ranks, whole.ranks, "rank", "device_busy_ms", "comm_ms", "comm_overlap_ms")
        assert_same(cut.lines, whole.lines, "line", *TIMES, "ops", "alloc_bytes", "peak_bytes")
        assert memory_json(cut.memory) == memory_json(whole.memory)
        return whole, cut

    return read


def assert_same(first, second, key, *figures):
    sums = (rows.group_by(key).agg(pl.sum(*figures)).sort(key) for rows in (first, second))
    assert_frame_equal(*sums, check_dtypes=False, abs_tol=1e-4)


@pytest.mark.parametrize("fixture", ["format-1", "format-2"])
def test_a_real_recording(in_windows, fixture):
    whole, cut = in_windows(FIXTURES / fixture, 300)
    assert_same(cut.phases, whole.phases, "name", "total_ms")
    assert_same(cut.modules, whole.modules, "path", "calls", "forward_ms", "backward_ms")
    assert_same(cut.step_lines, whole.step_lines, "step", "total_ms", "calls")
    assert_frame_equal(cut.memory.leaks, whole.memory.leaks)
    assert_frame_equal(*(run.memory.devices["cpu"].step_curve for run in (cut, whole)))


def test_a_backward_that_comes_steps_after_its_forward(in_windows, tmp_path):
    scene = Scene()
    for n in range(9):
        scene.op("aten::mm", 100 * n, 100 * n + 30, str(n + 1), makes=n)
        if n >= 3:
            scene.node("MmBackward0", 100 * n + 40, 100 * n + 40 + n, f"20 {BACKWARD}", seq=n - 3)
            scene.node("AccumulateGrad", 100 * n + 50, 100 * n + 51, f"20 {BACKWARD}")
        scene.step(100 * n, 100 * n + 100)
    _, cut = in_windows(scene.save(tmp_path), 8)
    assert by_line(cut, "backward_ms") == {n - 2: n + 1 for n in range(3, 9)}


def test_short_gaps_are_pooled_over_all_windows(in_windows, tmp_path):
    """Line 2 runs between the operators for half a millisecond, and only one sample sees it."""
    scene = Scene()
    for start in range(0, 200, 20):
        scene.op("aten::mm", start, start + 10, "1")
        scene.op("aten::add", start + 10.5, start + 20, "3")
        scene.step(start, start + 20)
    scene.sample(190.25, "2")
    _, cut = in_windows(scene.save(tmp_path), 6)
    assert by_line(cut, "python_ms") == {2: 5}


def test_one_huge_step_is_cut_between_its_operators(in_windows, tmp_path):
    scene = Scene()
    for n in range(12):
        scene.op("aten::linear", 10 * n, 10 * n + 10, f"1 @ {2 + n % 2}", makes=n)
        scene.op("aten::mm", 10 * n + 1, 10 * n + 9, f"1 @ {2 + n % 2}")
        scene.node("MmBackward0", 230 - 10 * n, 240 - 10 * n, f"5 {BACKWARD}", seq=n)
    scene.step(0, 240)
    _, cut = in_windows(scene.save(tmp_path), 12)
    assert by_line(cut, "backward_ms") == {2: 60, 3: 60}
    assert by_key(cut.phases, "name", "total_ms") == {"forward": 120, "backward": 120}


def test_start_up_is_trimmed_off_a_huge_first_step(in_windows, tmp_path):
    scene = Scene()
    for n in range(60):
        scene.op("aten::mm", 20 * n, 20 * n + 20, 1 if n < 25 else 2 + (n % 15 > 11))
    scene.step(0, 900, open_start=1)
    scene.step(900, 1200)
    _, cut = in_windows(scene.save(tmp_path), 6)
    assert (cut.summary.startup_ms, cut.summary.recorded_ms) == (500, 700)


def test_a_late_step_that_changes_the_blamed_line(in_windows, tmp_path):
    """Only the last step runs wholly under line 1, which moves the blame into the library."""
    scene = Scene()
    for n in range(8):
        scene.op("aten::mm", 100 * n, 100 * n + 50, "1 lib/loop.py:7:fit")
        scene.op("aten::add", 100 * n + 50, 100 * n + 100, "2" if n < 7 else "1 lib/loop.py:8:fit")
        scene.step(100 * n, 100 * n + 100)
    whole, cut = in_windows(scene.save(tmp_path), 4)
    assert by_line(cut)["lib/loop.py:7"] == 400
    assert_same(cut.step_lines, whole.step_lines, "line", "total_ms")


def test_a_recorded_step_stands_for_the_steps_like_it():
    """One of the two recorded steps is slow, but only one step in ten is."""
    scene, now = Scene(), 0
    for n in range(20):
        slow, recorded = 80 * (n % 10 == 1), int(n < 2)
        if recorded:
            training_step(scene, now, slow)
        scene.step(now, now + 20 + slow, observed=recorded, recorded=recorded)
        now += 20 + slow
    run = scene.run()
    assert run.summary.mean_ms == pytest.approx(28)
    assert run.summary.recorded_ms == pytest.approx(2 * 28)
    assert by_line(run)[10] == by_key(run.phases, "name", "total_ms")["data"] == 2 * 10
    assert by_line(scene.run(step=1))[10] == 82


def lagging_device(steps):
    """The device lags by more than a step, and communication crosses the steps' ends."""
    events = [call("train.py(1): main", 0, 12_000), event("user_annotation", "epoch", 0, 12_000)]
    for n in range(12):
        t, id = 1000 * n, 10 * n
        events += [step(n, t, 990)] * steps + [
            call("net.py(5): forward", t + 10, 200),
            op("aten::mm", t + 20, 100, seq=n),
            launch(id + 1, t + 30),
            op("MmBackward0", t + 400, 200, seq=n, backward=True, tid=7),
            launch(id + 2, t + 410, tid=7),
            launch(id + 3, t + 450, tid=7),
            launch(id + 4, t + 900, 50, "cudaDeviceSynchronize"),
            kernel("gemm", id + 1, t + 1500, 300),
            kernel("gemm", id + 2, t + 1850, 200),
            kernel("ncclAllReduce", id + 3, t + 2000, 600, stream=20),
        ]
    return [{**e, "ts": BASE + 10 * (e["ts"] - BASE), "dur": 10 * e["dur"]} for e in events]


def assert_same_device(whole, cut):
    assert_same(cut.kernels, whole.kernels, "name", "calls", "total_ms")
    assert_same(cut.device.syncs, whole.device.syncs, "line", "wait_ms", "calls")
    if whole.summary.seen:
        assert_same(cut.phases, whole.phases, "name", "device_ms")
    for figure in ("span_ms", "idle_ms", "starved_ms", "unattributed_calls"):
        assert getattr(cut.device, figure) == pytest.approx(getattr(whole.device, figure))


@pytest.mark.parametrize("steps", [True, False])
def test_kernels_stay_with_their_launches(in_windows, tmp_path, monkeypatch, steps):
    monkeypatch.setattr(window, "_BLOCK_ROWS", 2)
    trace = write(tmp_path / "trace.json", lagging_device(steps))
    whole, cut = in_windows(trace, 36, margin_ns=1000)
    assert_same_device(whole, cut)
    if steps:
        assert_same(cut.phases, whole.phases, "name", "total_ms")


def test_a_real_trace(in_windows, corpus):
    """One step is cut too. Each part then shares its own wait for the GPU among the phases."""
    assert_same_device(*in_windows(corpus / "rocm_mi300_train_stack", 10_000))
