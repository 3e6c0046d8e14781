"""A long trace is analysed in slices, and must give the sums that it gives in one piece."""

import pytest
from kineto_events import BASE, call, event, kernel, launch, op, step, write
from polars.testing import assert_frame_equal

import torchblame
from torchblame.importers import read_traces, slices


def training(steps):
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


def assert_same_in_slices(path, rows, monkeypatch):
    whole = torchblame.load(path)
    monkeypatch.setattr(slices, "SLICE_ROWS", rows)
    assert len(list(slices.slices(*read_traces([path])))) > 2
    sliced = torchblame.load(path)

    def check(first, second, *columns):
        first, second = (table.select(columns).sort(columns[0]) for table in (first, second))
        assert_frame_equal(first, second, check_dtypes=False)

    assert (sliced.summary.seen, sliced.summary.median_ms, sliced.summary.recorded_ms) == (
        pytest.approx((whole.summary.seen, whole.summary.median_ms, whole.summary.recorded_ms))
    )
    check(sliced.ops, whole.ops, "name", "calls", "self_ms", "total_ms", "device_ms")
    check(sliced.regions, whole.regions, "name", "calls", "total_ms")
    check(sliced.kernels, whole.kernels, "name", "calls", "total_ms")
    check(sliced.ranks, whole.ranks, "rank", "device_busy_ms", "comm_ms", "comm_overlap_ms")
    check(
        *(run.device.syncs.select("wait_ms", "calls").sum() for run in (sliced, whole)),
        "wait_ms",
        "calls",
    )
    if whole.summary.seen:
        check(sliced.phases, whole.phases, "name", "total_ms", "device_ms")
    figures = "op_ms", "backward_ms", "python_ms", "device_ms", "device_backward_ms"
    by_line = [run.lines.select("line", *figures).group_by("line").sum() for run in (sliced, whole)]
    check(*by_line, "line", *figures)
    for figure in ("span_ms", "idle_ms", "starved_ms", "unattributed_calls"):
        assert getattr(sliced.device, figure) == pytest.approx(getattr(whole.device, figure))


@pytest.mark.parametrize("steps", [True, False])
def test_sums_do_not_depend_on_the_slices(tmp_path, monkeypatch, steps):
    assert_same_in_slices(write(tmp_path / "trace.json", training(steps)), 24, monkeypatch)


def test_nor_on_a_real_trace(corpus, monkeypatch):
    assert_same_in_slices(corpus / "rocm_mi300_train_stack", 10_000, monkeypatch)
