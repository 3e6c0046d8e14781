"""Real DataLoader workers, under every start method."""

import pytest

from torchblame.store.reader import read_process
from torchblame.store.schema import SpanKind

pytestmark = pytest.mark.preloaded

PROGRAM = """
import sys, time, torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

def transform(x):
    time.sleep(0.002)  # transform
    return x * 2  # operator

def load(index):
    time.sleep(0.008)  # load
    return transform(torch.full((4,), float(index)))

class Mapped(Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        return load(index)

class Streamed(IterableDataset):
    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        for index in range(worker.id, 16, worker.num_workers):
            yield load(index)

def collate(items):
    time.sleep(0.03)  # collate
    return torch.stack(items)

if __name__ == "__main__":
    method, dataset, persistent = sys.argv[1:]
    workers = dict(num_workers=2, multiprocessing_context=method)
    workers["persistent_workers"] = persistent == "1"
    loader = DataLoader(globals()[dataset](), 4, collate_fn=collate, **(workers if method else {}))
    w = torch.ones(4, requires_grad=True)
    optimizer = torch.optim.SGD([w], lr=0)
    seen = []
    for epoch in range(2):
        for batch in loader:  # wait
            (batch * w).sum().backward()
            optimizer.step()
            seen += batch[:, 0].tolist()
    assert sorted(seen) == sorted([2.0 * index for index in range(16)] * 2), seen
"""


@pytest.mark.parametrize(
    ("recorder", "method", "dataset", "persistent"),
    [
        ("native", "fork", "Mapped", "0"),
        ("native", "fork", "Streamed", "1"),
        ("native", "forkserver", "Streamed", "0"),
        ("portable", "fork", "Streamed", "0"),
        ("portable", "spawn", "Mapped", "1"),
        pytest.param("native", "spawn", "Mapped", "1", marks=pytest.mark.preloaded(False)),
    ],
)
def test_the_wait_is_tied_to_the_workers_lines(either, method, dataset, persistent):
    report = either.record(PROGRAM, args=[method, dataset, persistent])
    assert (report["steps"]["seen"], report["steps"]["recorded"]) == (8, 5)
    for marker, planted_ms in [("load", 32), ("collate", 30), ("transform", 8)]:
        assert report.line(marker)["process"] == "worker"
        assert 0.6 * planted_ms < report.per_step(marker, "python_ms") < 4 * planted_ms
    assert report.per_step("operator", "ops") == pytest.approx(4)
    assert report.line("wait")["process"] == "main"
    assert report.named("phases", "data")["total_ms"] > 0.5 * report["steps"]["recorded_ms"]
    assert "time.sleep(0.008)" in either.screen()


def test_without_workers_the_lines_are_the_main_processs(either):
    report = either.record(PROGRAM, args=["", "Mapped", "0"])
    assert report.line("collate")["process"] == "main"
    assert 27 < report.per_step("collate", "python_ms") < 90
    assert report.named("phases", "data")["total_ms"] > 5 * 65


def test_workers_do_nothing_between_windows_and_may_be_killed(either):
    report = either.record(
        """
        import os, signal, sys, time, torch

        class Items(torch.utils.data.Dataset):
            def __len__(self):
                return 10_000

            def __getitem__(self, index):
                time.sleep(0.004)  # load
                return torch.ones(1)

        w = torch.ones(1, requires_grad=True)
        optimizer = torch.optim.SGD([w], lr=0)
        forked = dict(num_workers=1, multiprocessing_context="fork")
        batches = iter(torch.utils.data.DataLoader(Items(), **forked))
        for step in range(60):
            (next(batches) * w).sum().backward()
            optimizer.step()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        batches._workers[0].kill()
        """
    )
    assert 2.5 < report.per_step("load", "python_ms") < 20
    assert report["complete"]

    [folder] = either.out.glob("worker-*")
    kinds = read_process(folder).tables["spans"]["kind"].to_pylist()
    assert 5 <= kinds.count(SpanKind.FETCH) <= 12
