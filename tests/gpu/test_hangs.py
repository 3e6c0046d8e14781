"""An NCCL hang, in which the host blocks long after the collective."""

from hanging import hung, ranks
from harness import line_of

SKIPS_ONE = """
import os, time, torch, torch.distributed as dist
rank = int(os.environ["RANK"])
torch.cuda.set_device(rank)
dist.init_process_group("nccl")
weight = torch.ones(4, device="cuda", requires_grad=True)
optimizer = torch.optim.SGD([weight], lr=0)
for step in range(100):
    if (rank, step) == (1, 12):
        time.sleep(1000)  # absent
    loss = weight.sum()
    loss.backward()
    dist.all_reduce(weight.grad)  # collective
    optimizer.step()
    if step % 10 == 9:
        loss.item()  # sync
"""


def test_the_first_unfinished_collective_its_line_and_the_absent_rank(simulator, project):
    with hung(project, SKIPS_ONE, *ranks(2)) as job:
        job.wait_until(lambda stall: stall.members[0].unfinished)
        report = project.report()
    blocked, absent = report["stalls"]
    assert (blocked["line"], blocked["step"]) == (line_of(SKIPS_ONE, "sync"), 20)
    first = blocked["collective"]
    assert (first["name"], first["sequence"], first["bytes"]) == ("allreduce", 13, 16)
    assert (first["line"], first["absent"]) == (line_of(SKIPS_ONE, "collective"), [1])
    assert (absent["awaited"], absent["line"]) == (True, line_of(SKIPS_ONE, "absent"))
    assert report["findings"][0]["id"] == "stalled"
