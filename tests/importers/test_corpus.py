"""Real CUDA and ROCm traces, against the reference values that come with them."""

import json
import os
from pathlib import Path

import polars as pl
import pytest

import torchblame
from torchblame.store.schema import NONE, OpKind


def reference_values():
    folder = os.environ.get("TORCHBLAME_TRACE_CORPUS")
    cases = json.loads(Path(folder, "expected.json").read_text())["cases"] if folder else {}
    return {
        f"{case}/{name}": entry["expected"]
        for case, about in cases.items()
        for name, entry in about["files"].items()
    }


EXPECTED = reference_values()


def micros(ms):
    return round(ms * 1000, 3)


@pytest.mark.parametrize("file", EXPECTED)
def test_reference_values(corpus, file):
    run = torchblame.load(corpus / file)
    [rank], [linked] = run.ranks.to_dicts(), run.processes()
    nodes = linked.ops.filter(pl.col("seq") != NONE, op_kind=OpKind.BACKWARD_NODE)
    found = {
        "rank": run.metas[0].rank,
        "steps": run.summary.seen,
        "kernel_count": run.kernels["calls"].sum(),
        "kernel_sum_us": micros(run.kernels["total_ms"].sum()),
        "top_kernels": [
            {"name": row["name"], "calls": row["calls"], "total_us": micros(row["total_ms"])}
            for row in run.kernels.head(3).to_dicts()
        ],
        "device_busy_us": micros(rank["device_busy_ms"]),
        "device_span_us": micros(run.device.span_ms),
        "comm_us": micros(rank["comm_ms"]),
        "comm_overlap_us": micros(rank["comm_overlap_ms"]),
        "kernels_with_launch": run.kernels["calls"].sum() - run.device.unattributed_calls,
        "backward_ops": nodes.height,
        "backward_linked": (nodes["origin"] != NONE).sum(),
    }
    assert found == EXPECTED[file]

    assert run.complete
    assert set(run.warnings["id"]).isdisjoint({"trace-repaired", "kernel-overrun"})
    device, span = run.device, pytest.approx(run.summary.recorded_ms, abs=1e-3)
    assert run.phases["total_ms"].sum() == span
    assert device.busy_ms + device.idle_ms == span
    assert device.gaps["idle_ms"].sum() == pytest.approx(device.starved_ms)
    assert run.phases["device_ms"].sum() == pytest.approx(device.work["total_ms"].sum())


def test_backward_kernels_reach_the_models_source(corpus):
    run = torchblame.load(corpus / "rocm_mi300_train_stack")
    lines, reduced = run.lines, run.device.collectives.filter(phase="backward")
    in_model = lines.filter(pl.col("file") == "torchvision/models/resnet.py")
    computed = lines["device_backward_ms"].sum() - reduced["total_ms"].sum()
    assert in_model["device_backward_ms"].sum() == pytest.approx(computed, rel=0.01)
    assert reduced.select("function", "op").rows() == [("train_step", "c10d::allreduce_")]
