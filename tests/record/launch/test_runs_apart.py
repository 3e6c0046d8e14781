"""Real launches into one folder are told apart. Children are forked, to import torch only once."""

import pytest
from harness import Project, loopback

import torchblame
from torchblame.errors import TorchblameError

TRAINING = """
import multiprocessing, os, torch, torch.distributed as dist
import torchblame
forking = multiprocessing.get_context("fork")

def train(steps):
    model = torch.nn.Linear(4, 4)
    for step in range(steps):
        model(torch.ones(4)).sum().backward()
        model.zero_grad()

def together(work, *arguments):
    children = [forking.Process(target=work, args=one) for one in arguments]
    [child.start() for child in children], [child.join() for child in children]
"""

THROUGH_THE_API = f"""{TRAINING}
def by_hand(rank, steps):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_PORT="29500")
    with torchblame.profile("by-hand"):
        train(steps)

def spawned(rank, steps):
    with torchblame.profile():
        store = f"file://{{os.getcwd()}}/store-{{steps}}"
        dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
        train(steps)
        dist.barrier()

for steps in (4, 6):
    together(by_hand, (0, steps), (1, steps))
    torch.multiprocessing.start_processes(spawned, (steps,), 2, start_method="fork")

kept = torchblame.profile("same-object")
for steps in (4, 6):
    with torchblame.profile("cell"):
        train(steps)
    with kept:
        train(steps)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("runs"), "native", preloaded=True)
    project.python(project.write(THROUGH_THE_API), env=loopback())
    return project.folder


@pytest.mark.parametrize(
    ("name", "ranks"),
    [("cell", [None]), ("same-object", [None]), ("by-hand", [0, 1]), ("torchblame-runs", [0, 1])],
)
def test_a_second_start_is_a_second_run_with_all_its_ranks(folder, name, ranks):
    for number, steps in ((1, 4), (2, 6), (None, 6)):
        run = torchblame.load(folder / name, run=number)
        assert ([meta.rank for meta in run.metas], run.summary.seen) == (ranks, steps)
        [notice] = run.warnings.filter(id="other-runs")["message"]
        assert f"run {number or 2} of 2" in notice
    with pytest.raises(TorchblameError, match=r"no run 3 in this recording\. Choose from 1 to 2"):
        torchblame.load(folder / name, run=3)


def test_spawned_ranks_agree_on_the_default_folder(folder):
    assert len(list((folder / "torchblame-runs").iterdir())) == 1


def test_diff_and_export_pick_runs(folder):
    project = Project(folder, "native")
    printed = project.torchblame("diff", "cell", "cell", "--run", "1").stderr
    assert "before: this is run 1 of 2" in printed and "after: this is run 2 of 2" in printed
    arguments = ["cell", "--run", "1", "--format", "folded", "--out", "/dev/null"]
    assert "run 1 of 2" in project.torchblame("export", *arguments).stderr


def test_the_trials_of_a_sweep_stay_apart(project):
    report = project.record(f"{TRAINING}\ntogether(train, (4,))\ntogether(train, (6,))")
    assert report["steps"]["seen"] == 6
    assert "run 2 of 2" in report.process.stderr
    assert project.report("--run", 1)["steps"]["seen"] == 4
