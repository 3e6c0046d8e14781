"""A wait is blamed on the line that it waits for, in real programs."""

import pytest
from harness import line_of

from torchblame.store.layout import process_folders
from torchblame.store.reader import read_process

pytestmark = pytest.mark.preloaded

PIPELINE = """
import time, torch, torch.distributed as dist
dist.init_process_group("gloo")
weight = torch.ones(8, requires_grad=True)
optimizer = torch.optim.SGD([weight], lr=0.01)
for _ in range(10):
    buffer = torch.zeros(8)
    if dist.get_rank() == 0:
        time.sleep(0.1)  # slow
        dist.send(buffer, 1)
        dist.recv(buffer, 1)
    else:
        dist.irecv(buffer, 0).wait()
        dist.send(buffer, 0)
    weight.sum().backward()
    optimizer.step()
dist.destroy_process_group()
"""

FUTURE = """
import time, torch
from concurrent.futures import ThreadPoolExecutor
def reward():
    time.sleep(0.05)  # work
    return 1.0
pool = ThreadPoolExecutor(2)
weight = torch.ones(8, requires_grad=True)
optimizer = torch.optim.SGD([weight], lr=0.01)
waits = []
for _ in range(10):
    began = time.perf_counter()
    (weight.sum() * pool.submit(reward).result()).backward()  # wait
    waits.append(1000 * (time.perf_counter() - began))
    optimizer.step()
print(max(waits[2:]))
"""


def test_a_receive_leads_to_the_senders_line(either):
    either.write(PIPELINE)
    command = ["-m", "torchblame", "run", "--out", either.out, "train.py"]
    either.ranks(2, *command)
    report, slow = either.report(), line_of(PIPELINE, "slow")
    [finding] = report["findings"]
    assert (finding["id"], finding["rank"], finding["line"]) == ("straggler", 0, slow)
    assert finding["saving_ms"] == pytest.approx(100, rel=0.3)
    assert report["verdict"].startswith("Waiting for rank 0")
    assert f"train.py:{slow}" in report["verdict"]
    for process in map(read_process, process_folders(either.out)):
        rows = process.tables["collectives"].to_pylist()
        transfers = {(row["peer"], row["bytes"]) for row in rows if row["peer"] >= 0}
        assert transfers == {(1 - process.meta.rank, 32)}


def test_a_future_leads_to_its_threads_line(either):
    report, work = either.record(FUTURE), line_of(FUTURE, "work")
    [finding] = report["findings"]
    assert (finding["id"], finding["line"]) == ("thread-wait", work)
    assert 0.7 * 50 < finding["saving_ms"] < 1.3 * float(report.process.stdout)
    assert f"at train.py:{line_of(FUTURE, 'wait')}" in finding["evidence"]
    assert f"the costliest line there is train.py:{work}" in report["verdict"]
