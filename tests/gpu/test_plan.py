"""Plans against the caching allocator's own count, and the advice after it runs out."""

import re

import pytest
from harness import Project

import torchblame
from torchblame.analysis.plan.advice import advice

PROGRAM = """
    import functools, torch, torchblame
    from torch import nn
    from torch.utils.checkpoint import checkpoint

    def train(name, sizes, checkpointed=False):
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        try:
            with torchblame.profile(name):
                block = lambda: nn.Sequential(nn.Linear(512, 2048), nn.GELU(), nn.Linear(2048, 512))
                model = nn.Sequential(*(block() for _ in range(6))).cuda()
                for one in model if checkpointed else ():
                    one.forward = functools.partial(checkpoint, one.forward, use_reentrant=False)
                optimizer = torch.optim.Adam(model.parameters())
                for size in sizes:
                    optimizer.zero_grad()
                    model(torch.empty(size, 512, device="cuda")).sum().backward()
                    optimizer.step()
        except torch.OutOfMemoryError:
            pass
        print(torch.cuda.max_memory_allocated())

    train("large", [2400] * 2)
    train("grown", [300] * 4 + [4800])
    train("second", [2900] * 2)
    train("first", [8000])
    train("checkpointed", [4800] * 2, checkpointed=True)
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory, simulator):
    project = Project(tmp_path_factory.mktemp("plan"), "native")
    project.write(PROGRAM)
    printed = project.python("train.py", env={"SIMGPU_MIB": "512"}).stdout
    project.peaks = [*map(int, printed.split())]
    return project


def test_the_peak_at_another_batch_and_with_checkpoints(project):
    run = torchblame.load(project.folder / "grown")
    assert run.plan(batch=2400).predicted.peak_bytes == pytest.approx(project.peaks[0], rel=0.05)
    found = run.plan(batch=4800, checkpoint="[0-5]").predicted
    assert found.peak_bytes == pytest.approx(project.peaks[-1], rel=0.1)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("grown", r"1[56]\.\d times as large.* is 2,\d+.* checkpoint Sequential"),
        ("second", r"[89]\d% of the batch fits"),
        ("first", r"torchblame plan --memory 512MiB"),
    ],
)
def test_advice(project, name, expected):
    assert re.search(expected, advice(torchblame.load(project.folder / name)))
