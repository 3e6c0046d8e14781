"""Real jobs that hang on a known line."""

import pytest
import torch
from click.testing import CliRunner
from hanging import hung, ranks
from harness import line_of

from torchblame.analysis.stalls import detection
from torchblame.cli.watch import command as watch
from torchblame.store.layout import process_folders
from torchblame.store.reader import read_process

UNEVEN = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
other = dist.new_group()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(30 + dist.get_rank()):
    model(torch.randn(8, 64)).sum().backward()  # backward
    optimizer.step()
dist.barrier(other)  # barrier
"""

FIRST_BATCH = """
import threading, torch
class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 8
    def __getitem__(self, index):
        if index == 0:
            threading.Event().wait()  # stuck
        return index
loader = torch.utils.data.DataLoader(Data(), num_workers=2, multiprocessing_context="fork")
for batch in loader:  # loop
    pass
"""

HOLDS_THE_GIL = """
import ctypes, torch
weight = torch.ones(4, requires_grad=True)
optimizer = torch.optim.SGD([weight], lr=0.1)
for step in range(20):
    weight.sum().backward()
    optimizer.step()
ctypes.PyDLL(None).sleep(1000)  # stuck
"""


def collectives_of(folder):
    tables = read_process(folder).tables
    names = dict(zip(*tables["names"].to_pydict().values(), strict=True))
    rows = tables["collectives"].sort_by("time_ns").to_pylist()
    return [(names[row["name"]], row["bytes"], row["sequence"]) for row in rows]


def test_uneven_batches_are_named_while_they_hang_and_after_the_job_is_killed(project):
    if not hasattr(torch._C._distributed_c10d, "_dump_fr_trace"):
        pytest.skip("this torch has no flight recorder for gloo")
    with hung(project, UNEVEN, *ranks(2)) as job:
        job.wait_until(lambda stall: stall.circular)
        screen = CliRunner().invoke(watch, [str(project.out), "--once"]).output
        live = project.report()
        job.kill()
        for report in (live, project.report()):
            left, waiting = report["stalls"]
            assert (left["line"], left["step"]) == (line_of(UNEVEN, "barrier"), 30)
            assert (waiting["line"], waiting["step"]) == (line_of(UNEVEN, "backward"), 30)
            assert (left["collective"]["name"], left["collective"]["absent"]) == ("barrier", [1])
            assert (waiting["collective"]["bytes"], waiting["waits_for_ranks"]) == (
                4 * 64 * 65,
                [0],
            )
            finding = report["findings"][0]
            assert (finding["id"], finding["rank"], finding["line"]) == ("stalled", 0, left["line"])
            assert "Rank 0 has left the loop" in finding["evidence"]
    assert "ranks 0 and 1 wait for each other" in live["verdict"]
    assert "in barrier #1, for rank 1" in screen

    # DDP's own collectives, which no Python issues, are in the tables under the same numbers.
    first, second = (collectives_of(folder) for folder in process_folders(project.out))
    assert first == second
    assert [size for name, size, _ in first[-5:] if name == "allreduce"] == [4 * 64 * 65] * 5


@pytest.mark.preloaded("portable")
def test_a_worker_that_is_stuck_before_the_first_step(either):
    with hung(either, FIRST_BATCH) as job:
        job.wait_until(lambda stall: any(member.role == "worker" for member in stall.awaited))
        report = either.report()
    loop, stuck, idle = report["stalls"]
    assert (loop["line"], loop["waits_for"]) == (line_of(FIRST_BATCH, "loop"), "worker")
    assert (stuck["worker"], stuck["line"]) == (0, line_of(FIRST_BATCH, "stuck"))
    assert (stuck["awaited"], idle["awaited"], idle["doing"]) == (True, False, "idle")
    assert report["findings"][0]["line"] == stuck["line"]
    assert report["verdict"].startswith("No step yet")

    # The same, had it hung before it wrote any table.
    for path in either.out.glob("*/*"):
        if not path.name.startswith("heartbeat"):
            path.unlink()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(detection, "LEAST_SLOW_PAUSE_NS", 10**9)
        bare = either.report()
    assert [member["line"] for member in bare["stalls"]] == [m["line"] for m in report["stalls"]]
    assert bare.ids("findings") == ["stalled"]


@pytest.mark.preloaded
def test_a_thread_that_holds_the_gil(project):
    with hung(project, HOLDS_THE_GIL) as job:
        job.wait_until(lambda stall: stall.started)
        [loop] = project.report()["stalls"]
    assert (loop["line"], loop["step"]) == (line_of(HOLDS_THE_GIL, "stuck"), 20)
