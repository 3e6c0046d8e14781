"""Folders of traces: windows, ranks, engines, and what the installed torch writes."""

import importlib.util
import shutil

import pytest
from harness import strict_json
from kineto_events import kernel, launch, op, step, write

import torchblame
from torchblame.analysis.model.stages import Options
from torchblame.errors import TorchblameError
from torchblame.reading import engines
from torchblame.reading.loading import read_run


def one_step(start=0, kernel_us=100, pid=100):
    host = [step(1, start, 1000), op("aten::mm", start + 10, 50), launch(start + 1, start + 20)]
    return [*({**e, "pid": pid} for e in host), kernel("gemm", start + 1, start + 30, kernel_us)]


@pytest.fixture
def ranks(tmp_path):
    """Three ranks of two windows each, a minute apart, all with the same pid."""
    for rank in range(3):
        for window in range(2):
            events = one_step(window * 60_000_000, 100 * (rank + 1))
            path = tmp_path / "traces" / f"{window}-{2 - rank}.pt.trace.json"
            write(path, events, distributedInfo={"rank": rank, "world_size": 3})
    return tmp_path / "traces"


def test_windows_add_up_and_ranks_are_averaged(ranks):
    run = torchblame.load(ranks)
    assert (run.summary.seen, run.summary.median_ms) == (2, 1)
    assert run.summary.recorded_ms == pytest.approx(2, abs=1e-3)
    assert run.kernels.rows() == [("gemm", 2, pytest.approx(0.4))]
    assert run.ranks.sort("rank")["device_busy_ms"].to_list() == pytest.approx([0.2, 0.4, 0.6])


def test_one_rank(ranks):
    assert torchblame.load(ranks, rank=2).kernels["total_ms"][0] == pytest.approx(0.6)
    with pytest.raises(TorchblameError, match="Choose from: 0, 1, 2"):
        torchblame.load(ranks, rank=7)


def test_other_files_in_a_folder_are_skipped_but_not_when_named(ranks):
    (ranks / "config.json").write_text('{"lr": 0.1}')
    (ranks / "events.out.tfevents.1").write_bytes(b"\x18\0\0")
    run = torchblame.load(ranks.parent)
    assert run.ranks.height == 3
    assert run.warnings["id"].to_list().count("trace-skipped") == 1
    with pytest.raises(TorchblameError, match=r"config\.json is not a torch\.profiler trace"):
        torchblame.load(sorted(ranks.glob("*.json")))


def test_a_rank_with_nothing_in_it_costs_only_itself(ranks):
    write(ranks / "9.json", [{**op("aten::x", 0, -1)}], distributedInfo={"rank": 9})
    run = torchblame.load(ranks)
    assert run.ranks.height == 3
    assert "trace-skipped" in run.warnings["id"]


def test_a_copy_of_a_trace_is_not_counted_twice(tmp_path):
    shutil.copy(write(tmp_path / "a.json", one_step()), tmp_path / "b.json")
    run = torchblame.load(tmp_path)
    assert run.kernels.rows() == [("gemm", 1, 0.1)]
    assert "trace-overlap" in run.warnings["id"]


def test_processes_that_name_no_rank(tmp_path):
    for worker in (3, 5):
        write(tmp_path / f"worker{worker}.17.pt.trace.json", one_step(pid=worker))
    assert sorted(torchblame.load(tmp_path).ranks["rank"]) == [3, 5]


def test_a_folder_without_traces(tmp_path):
    with pytest.raises(TorchblameError, match="neither a recording nor"):
        torchblame.load(tmp_path)


def test_the_pool_agrees_with_one_process(ranks, monkeypatch):
    monkeypatch.setattr(engines, "POOL_BYTES", 0)
    monkeypatch.setattr(engines, "count_cores", lambda: 2)
    pooled, alone = (read_run([ranks], Options(), engine=name) for name in ("process", "serial"))
    for table in ("ops", "phases", "kernels", "ranks"):
        assert getattr(pooled, table).equals(getattr(alone, table))


@pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="Ray is not installed")
def test_ray_agrees_with_the_pool(project, ranks):
    local = {"RAY_ADDRESS": "local"}
    on_ray = project.torchblame("report", "traces", "--json", "--engine", "ray", env=local)
    assert strict_json(on_ray.stdout) == project.report(path="traces")


TRAIN = """\
import time
import torch
from torch import nn
from torch.profiler import profile, record_function, schedule, tensorboard_trace_handler
from torch.utils.data import DataLoader, default_collate

class Light(nn.Linear):
    def forward(self, x):
        return super().forward(x)

class Heavy(nn.Sequential):
    def forward(self, x):  # heavy
        return super().forward(x)

def collate(rows):  # collate
    time.sleep(0.03)
    return default_collate(rows)

heavy = Heavy(nn.Linear(8, 1024), nn.Linear(1024, 1024))
model = nn.Sequential(Light(8, 8), heavy)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
with profile(
    schedule=schedule(wait=1, warmup=1, active=2, repeat=2),
    on_trace_ready=tensorboard_trace_handler("out", use_gzip=True),
    with_stack=True, profile_memory=True, record_shapes=True,
) as profiler:
    for batch in DataLoader(torch.randn(8 * 256, 8), 256, collate_fn=collate):
        with record_function('say "when"'):
            loss = model(batch).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        profiler.step()
"""


@pytest.mark.preloaded
def test_what_the_installed_torch_writes(project):
    project.python(project.write(TRAIN))
    report = project.report()
    assert (report["recorder"], report["complete"], report["steps"]["seen"]) == ("kineto", True, 4)
    assert "function-lines" in report.ids("warnings")
    assert report.named("regions", 'say "when"')["calls"] == 4
    assert report.named("ops", "aten::addmm")["calls"] == 12
    assert report.named("phases", "data")["total_ms"] >= 120
    assert report.line("collate")["python_ms"] >= 120
    assert max(report["lines"], key=lambda row: row["backward_ms"] or 0) == report.line("heavy")
    assert report.line("heavy")["alloc_bytes"] >= 4 * 2 * 256 * 1024 * 4
    assert report.module("Heavy_0")["calls"] == 4
    assert report.module("Heavy_0")["backward_ms"] > report.module("Light_0")["backward_ms"] > 0
