"""What must hold of every real trace, and the right figures of those that once read wrong."""

import functools
import gzip
import json
import os
from pathlib import Path

import polars as pl
import pytest

import torchblame

FOLDER = os.environ.get("TORCHBLAME_TRACE_CORPUS")
CASES = list(json.loads(Path(FOLDER, "expected.json").read_text())["cases"]) if FOLDER else []
HOST_FIXES = ["host-sync", "launch-bound", "python-hot-line", "many-small-ops", "data-starved"]

load = functools.cache(torchblame.load)


def without(corpus, tmp_path, case, unwanted):
    trace = json.loads(gzip.decompress(next((corpus / case).iterdir()).read_bytes()))
    trace["traceEvents"] = [event for event in trace["traceEvents"] if not unwanted(event)]
    (tmp_path / "trace.json").write_text(json.dumps(trace))
    return torchblame.load(tmp_path / "trace.json")


@pytest.mark.parametrize("case", CASES)
def test_no_saving_exceeds_the_step_or_a_host_fix_the_idle_time(corpus, case):
    run = load(corpus / case)
    step_ms = run.summary.median_ms or run.summary.recorded_ms
    assert run.findings.filter(pl.col("saving_ms") > step_ms).is_empty()
    on_host = run.findings.filter(pl.col("id").is_in(HOST_FIXES))
    assert on_host["saving_ms"].sum() <= run.device.step.idle_ms
    caused_ms = run.device.syncs["idle_ms"].sum() / run.summary.divisor
    assert on_host.filter(id="host-sync")["saving_ms"].sum() <= caused_ms


@pytest.mark.parametrize("case", CASES)
def test_the_unchanged_replay_gives_the_measured_step(corpus, case):
    run = load(corpus / case)
    replayed_ms = run.what_if({"forward": 1}).after_ms
    if run.ranks.height > 1:  # they began its one step up to 7.5 ms apart, and ended it together
        assert run.ranks["median_ms"].min() <= replayed_ms <= run.replay.measured_ms
    else:
        assert replayed_ms == pytest.approx(run.replay.measured_ms, rel=0.03)
    assert run.lines["critical_ms"].sum() == pytest.approx(
        replayed_ms * run.summary.divisor, rel=0.01
    )


@pytest.mark.parametrize("case", CASES)
def test_what_is_ranked_first_is_what_limits_the_step(corpus, case):
    run = load(corpus / case)
    on_device = run.device.bound == "device"
    assert on_device == (run.device.step.starved_ms <= run.device.step.wall_ms / 3)
    lines = run.lines.drop_nulls("file").with_columns(
        device_ms=pl.col("device_ms") + pl.col("device_backward_ms")
    )
    for rows, on_host in ((run.ops, "self_ms"), (lines, "total_ms"), (run.modules, "total_ms")):
        costs = rows["device_ms" if on_device else on_host]
        assert costs.first() == costs.max()
    assert "backward-unlinked" not in run.warnings["id"]


def test_the_step_is_the_gpus_where_it_lags(corpus):
    summary = load(corpus / "rocm_mi300_train_stack").summary
    assert (summary.median_ms, summary.host_median_ms) == pytest.approx((18.98, 15.95), abs=0.01)


def test_an_empty_last_step_does_not_halve_the_figures(corpus):
    summary = load(corpus / "rocm_mi250_tiny_train").summary
    assert (summary.recorded, summary.median_ms) == (1, pytest.approx(9.288, abs=0.001))


def test_the_drivers_synchronisations_are_kept(corpus):
    assert load(corpus / "sync_alexnet_a100").device.waits["calls"].sum() == 41


def test_the_optimizer_stands_in_for_the_profilers_steps(corpus, tmp_path):
    def is_step(event):
        return event.get("name", "").startswith("ProfilerStep#")

    run = without(corpus, tmp_path, "ddp_a100_nccl_meta", is_step)
    assert (run.summary.seen, run.device.bound) == (3, "host")
    assert run.summary.median_ms == pytest.approx(222.4, rel=0.02)


@pytest.mark.parametrize("launches", [(), ("cuda_runtime",)])
def test_a_trace_of_the_host_alone_has_no_rates_and_no_host_verdict(corpus, tmp_path, launches):
    def on_device(event):
        return event.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset", *launches)

    run = without(corpus, tmp_path, "rocm_mi250_tiny_train", on_device)
    assert {"aten::addmm", "aten::mm"} <= set(run.ops.drop_nulls("flops")["name"])
    assert run.ops["flops_per_s"].count() == run.ops["bytes_per_s"].count() == 0
    assert run.verdict.startswith("It is not known what limits the step")


def test_backward_with_no_nodes_is_not_said_to_lack_its_forward(corpus, tmp_path):
    def is_node(event):
        return event.get("args", {}).get("Fwd thread id", 0) > 0

    run = without(corpus, tmp_path, "rocm_mi250_tiny_train", is_node)
    assert "backward-unlinked" not in run.warnings["id"]
