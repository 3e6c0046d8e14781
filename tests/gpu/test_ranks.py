"""Ranks that talk through NCCL."""

import sys

import pytest

RANKS = """
import os, sys, torch, torch.distributed as dist
rank = int(os.environ["RANK"])
torch.cuda.set_device(rank)
dist.init_process_group("nccl")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64).cuda())
optimizer = torch.optim.SGD(model.parameters(), lr=0)
x = torch.randn(64, 64, device="cuda")
for step in range(20):
    torch.cuda._sleep(10**7 * (1 + 2 * rank))  # kernel
    model(x).sum().backward()
    optimizer.step()
torch.cuda.synchronize()
dist.destroy_process_group()
"""

# Rank 1 never joins rank 0's last collectives, which lie inside a window.
ABANDONED = """
import os, time, torch, torch.distributed as dist, torchblame
rank = int(os.environ["RANK"])
torch.cuda.set_device(rank)
dist.init_process_group("nccl")
w = torch.ones(4, device="cuda", requires_grad=True)
optimizer = torch.optim.SGD([w], lr=0)
with torchblame.profile("out"):
    for step in range(4 if rank else 12):
        w.sum().backward()
        dist.all_reduce(w.grad)
        optimizer.step()
    ended = time.monotonic()
print(rank, torch.cuda.current_stream().query(), time.monotonic() - ended < 10, flush=True)
os._exit(0)
"""


def two_ranks():
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    return [*launcher, "--standalone", "--local-addr", "127.0.0.1", "train.py"]


def test_every_rank_has_the_slowest_ones_pace_and_its_own_device(simulator, project):
    project.write(RANKS)
    project.torchblame("run", "--out", project.out, "--", *two_ranks())
    for rank, kernel_ms in enumerate((10, 30)):
        report = project.report("--rank", rank)
        assert report["steps"]["median_ms"] == pytest.approx(30, rel=0.05)
        assert report.per_step("kernel", "device_ms") == pytest.approx(kernel_ms, rel=0.05)
        assert set(report["memory"]) == {"cpu", f"cuda:{rank}"}
        assert report.named("kernels", "ncclDevKernel_AllReduce")["calls"] == 5
    [reduced] = project.report()["collectives"]
    size = 4 * 65 * 64
    assert (reduced["name"], reduced["ranks"], reduced["bytes"]) == ("allreduce", 2, 5 * size)
    assert reduced["bus_bytes_per_s"] == pytest.approx(size / (10e-6 + size / 10e9), rel=0.05)


@pytest.mark.preloaded
def test_neither_a_windows_end_nor_the_exit_waits_for_a_collective_that_hangs(simulator, either):
    either.write(ABANDONED)
    ranks = either.ranks(2, "train.py", timeout=120)
    assert [done.stdout for done in ranks] == ["0 False True\n", "1 True True\n"]
    assert either.report("--rank", 0)["steps"]["seen"] == 12
