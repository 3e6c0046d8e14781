"""Real ranks on gloo, with one of them slowed on a known line."""

import json
import shutil

import pytest
from harness import GLOO, Project, line_of, loopback

from torchblame.reading.loading import load
from torchblame.store.layout import META_FILE, process_folders

DELAY_MS = 150
# A straggler is late in nine steps of ten, so a busy machine may spoil one of these.
TEN_STEPS = ("--schedule", "warmup=2,active=10")

JOB = """
import os, sys, time
import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("gloo")
rank, mode = dist.get_rank(), sys.argv[1]

class Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        time.sleep(0.15 if rank == 1 and mode == "backward" else 0)
        return gradient

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(64, 64), nn.Linear(64, 64)

    def forward(self, x):
        x = Gate.apply(self.first(x))  # gate
        time.sleep(0.15 if rank == 0 and mode in ("forward", "sharded") else 0)  # pause
        return self.last(x)

model = Net()
if mode == "sharded":
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    for module in (model.first, model.last, model):
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
else:
    model = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.01)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

for step in range(8 if mode in ("fails", "dies") else 12):
    if rank == 1 and (mode, step) == ("fails", 2):
        torch.ones(16 * 2**20)  # brief
        raise torch.cuda.OutOfMemoryError("out of memory, as planned")  # raises
    if rank == 1 and (mode, step) == ("dies", 7):
        time.sleep(1)
        os._exit(9)
    time.sleep(0.25 if mode == "dies" else 0.05)  # both
    optimizer.zero_grad()
    model(torch.ones(8, 64)).sum().backward()
    optimizer.step()
dist.destroy_process_group()
"""


def run_job(project, mode, *flags, status=0):
    """Under torchrun, unless the project is preloaded."""
    project.write(JOB)
    program = ["-m", "torchblame", "run", "--out", project.out, *flags, "train.py", mode]
    if project.preloaded:
        done = project.ranks(2, *program, status=status)[-1]
    else:
        torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", 2]
        torchrun += ["--master-addr", "127.0.0.1", "--master-port", loopback()["MASTER_PORT"]]
        done = project.python(*torchrun, *program, env=GLOO, status=status)
    report = project.report()
    report.process = done
    return report


def assert_straggler(run, rank, marker, phase):
    straggler = run.rank_comparison.straggler
    assert (straggler.rank, straggler.line, straggler.phase) == (rank, line_of(JOB, marker), phase)
    assert straggler.loss_ms == pytest.approx(DELAY_MS, rel=0.4)
    assert straggler.line_ms == pytest.approx(DELAY_MS, rel=0.4)


@pytest.mark.preloaded("portable")
def test_a_rank_slow_in_backward_is_named_while_the_other_waits(either):
    report = run_job(either, "backward", *TEN_STEPS)
    waits, slow = report["ranks"]
    assert waits["median_ms"] == pytest.approx(slow["median_ms"], rel=0.2)
    assert (waits["wait_ms"] - slow["wait_ms"]) / 10 == pytest.approx(DELAY_MS, rel=0.4)
    assert waits["comm_ms"] is None
    assert_straggler(load(either.out), 1, "gate", "backward")
    summary = either.screen() if either.preloaded else report.process.stderr
    assert summary.count("Ranks  ms a step") == 1


@pytest.fixture(scope="module")
def slow_forward(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("ranks"), "native", preloaded=True)
    run_job(project, "forward", *TEN_STEPS)
    return project


def test_a_rank_slow_in_forward_makes_the_other_wait_in_backward(slow_forward):
    run = load(slow_forward.out)
    assert_straggler(run, 0, "pause", "forward")
    longest = run.rank_comparison.phases.sort("wait_ms").row(-1, named=True)
    assert (longest["rank"], longest["name"]) == (1, "backward")


def test_folders_of_hosts_whose_clocks_differ_give_the_same_result(slow_forward, tmp_path):
    hosts = []
    for folder in process_folders(slow_forward.out):
        meta = json.loads((folder / META_FILE).read_text())
        meta["host"] = f"host{meta['rank']}"
        meta["epoch_offset_ns"] += meta["rank"] * 100 * 10**9  # two minutes would part them
        hosts.append(tmp_path / meta["host"])
        copy = shutil.copytree(folder, hosts[-1] / folder.name)
        (copy / META_FILE).write_text(json.dumps(meta))
    apart, together = load(hosts).rank_comparison, load(slow_forward.out).rank_comparison
    assert apart.table.to_dicts() == [pytest.approx(row) for row in together.table.to_dicts()]
    # The ranks really shared one clock, and the collectives show it.
    first, second = apart.clock_offsets_ns.values()
    assert abs(first - second) < 50 * 10**6


@pytest.mark.skipif(
    not hasattr(pytest.importorskip("torch.distributed.fsdp"), "fully_shard"),
    reason="this torch has no fully_shard",
)
@pytest.mark.preloaded
def test_a_sharded_model_has_its_straggler_and_half_of_its_parameters(project):
    report = run_job(project, "sharded", *TEN_STEPS)
    assert_straggler(load(project.out), 0, "pause", "forward")
    assert report["memory"]["cpu"]["parameters_bytes"] == 4 * 64 * 65


def test_a_balanced_job_names_nobody_and_survives_a_dead_rank(project):
    report = run_job(project, "dies", status=1)
    assert not report["complete"]
    assert [rank["rank"] for rank in report["ranks"]] == [0, 1]
    assert all(rank["wait_ms"] is not None for rank in report["ranks"])
    assert load(project.out).rank_comparison.straggler is None


@pytest.mark.preloaded
def test_one_ranks_brief_peak_and_failure_are_in_the_partial_report(project):
    report = run_job(project, "fails", status=1)
    assert "OutOfMemoryError: out of memory, as planned" in report.process.stderr
    memory = report["memory"]["cpu"]
    assert memory["peak_bytes"] == pytest.approx(64 * 2**20, rel=0.01)
    for at, marker in ((memory["peak_at"], "brief"), (memory["out_of_memory"][0], "raises")):
        assert (at["rank"], at["step"], at["line"]) == (1, 2, line_of(JOB, marker))


@pytest.mark.preloaded
def test_with_one_rank_recorded_its_wait_is_unknown(project):
    report = run_job(project, "forward", "--ranks", "1")
    assert [(rank["rank"], rank["wait_ms"]) for rank in report["ranks"]] == [(1, None)]
    assert "ranks-missing" in report.ids("warnings")


def test_eight_imported_ranks(corpus):
    run = load(corpus / "dlrm_8rank_nccl")
    # From the files: each kernel's duration less the shortest of the same collective, summed.
    waits = [5.581, 11.119, 3.275, 9.557, 6.37, 6.034, 3.341, 1.529]
    assert run.ranks["wait_ms"].to_list() == pytest.approx(waits, abs=0.001)
    assert run.rank_comparison.straggler.rank == 7
    # They ran on one host, so their clocks agree.
    offsets = run.rank_comparison.clock_offsets_ns
    assert max(abs(offsets[meta.id] - meta.epoch_offset_ns) for meta in run.metas) < 10_000
