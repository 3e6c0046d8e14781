"""Catalyst needs an old accelerate, so its programs run in an environment of their own."""

import os

import pytest
from framework_parts import (
    PARTS,
    calls,
    check_crash,
    check_evaluation,
    check_training,
    cost,
    run_scenes,
)
from harness import ROOT, Project

import torchblame

PYTHON = os.environ.get("TORCHBLAME_CATALYST_PYTHON")
pytestmark = pytest.mark.skipif(not PYTHON, reason="TORCHBLAME_CATALYST_PYTHON is not set")

MODEL = f"""{PARTS}
from catalyst import dl

class Plain(dl.SupervisedRunner):
    def handle_batch(self, batch):
        self.batch["logits"] = self.model(batch["x"])

class Loss(torch.nn.Module):
    def forward(self, logits, labels):
        return logits.sin()

def train(kind, callbacks=(), fail_at=None, valid=False, **options):
    model, runner = Net(), kind(target_key="labels")
    model.fail_at = fail_at
    loaders = {{"train": DataLoader(Rows(8))}}
    if valid:
        loaders["valid"] = DataLoader(Rows(2, slow=True))
    runner.train(
        model=model, criterion=Loss(), optimizer=torch.optim.SGD(model.parameters(), lr=0.01),
        loaders=loaders, callbacks=list(callbacks), cpu=True, **options,
    )
    return runner
"""

PROGRAM = f"""{MODEL}
import pickle
import torchblame
from torchblame.integrations.catalyst import BlameCallback, ProfilerMixin

class Runner(ProfilerMixin, Plain):
    pass

def torchs(name):
    return torch.profiler.profile(
        schedule=torch.profiler.schedule(wait=1, warmup=1, active=3, repeat=1),
        on_trace_ready=torch.profiler.tensorboard_trace_handler(name),
    )

scene("callback")
callback = pickle.loads(pickle.dumps(BlameCallback(out="callback", schedule="all")))
accumulate = dl.OptimizerCallback(metric_key="loss", accumulation_steps=4)
train(Plain, [callback, accumulate], valid=True)

scene("mixin")
train(Runner, profiler=True, logdir="true")
assert train(Runner).profiler is None
assert train(Runner, profiler=torchblame.profile("ours", schedule="all")).profiler.step_num == 8
assert train(Runner, profiler=torchs("torchs")).profiler.step_num == 8

scene("crash")
for kind, options in (
    (Plain, dict(callbacks=[BlameCallback("callback-crash", schedule="all")])),
    (Runner, dict(profiler=torchblame.profile("ours-crash", schedule="all"))),
    (Runner, dict(profiler=torchs("torchs-crash"))),
):
    try:
        train(kind, fail_at=4, **options)
    except KeyError:
        print("closed", not torch.autograd._profiler_enabled(), file=sys.stderr)

scene("refused")
def refuse(profiler):
    try:
        train(Runner, fail_at=1, profiler=profiler)
    except (TypeError, ValueError) as error:
        print("REFUSED", error, file=sys.stderr)
refuse("pytorch")
for started in (torchblame.profile("started"), torchs("waiting"), torch.profiler.profile()):
    with started:
        refuse(started)
"""


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("catalyst"), "native")
    return run_scenes(project, PROGRAM, ROOT / PYTHON)


def test_loss_backward_and_optimizer_are_in_the_step_and_loaders_are_apart(ran):
    run = ran.load("callback")
    check_training(run, steps=2, batches=8)
    assert calls(run, "aten::sin") == 8
    check_evaluation(ran.load("callback", stage="validate"), batches=2)


def test_train_takes_true_or_our_profiler(ran):
    summary = ran.load("true").summary
    assert (summary.seen, summary.recorded) == (8, 5)
    check_training(ran.load("ours"), steps=8, batches=8)


def test_torchs_profiler_is_stepped_once_a_batch_with_backward_inside(ran):
    run = ran.load("torchs")
    assert run.summary.seen == calls(run, "aten::tanh") == calls(run, "TanhBackward0") == 3


def test_each_kind_is_closed_on_an_exception(ran):
    assert ran.said["crash"].count("closed True") == 3
    check_crash(ran.load("callback-crash"), steps=3)
    check_crash(ran.load("ours-crash"), steps=3)
    assert calls(ran.load("torchs-crash"), "aten::tanh") == 1


def test_a_wrong_or_started_profiler_is_refused_before_training(ran):
    wrong, *started = ran.said["refused"].split("REFUSED ")[1:]
    assert wrong.startswith("profiler must be")
    assert [text.startswith("profiler is already started") for text in started] == [True] * 3


def test_under_the_launcher_steps_count_once_with_or_without_the_callback(project):
    project.write(
        MODEL + "train(Plain, valid=True, num_epochs=2)\n"
        "from torchblame.integrations.catalyst import BlameCallback\n"
        "train(Plain, [BlameCallback('own')])"
    )
    launcher = [ROOT / PYTHON, "-m", "torchblame", "run", "--out", "out", "--all-steps"]
    project.call(*launcher, "train.py")
    run = torchblame.load(project.out)
    assert (run.summary.seen, calls(run, "aten::tanh"), cost(run, "slow fetch")) == (24, 24, 0)
    check_training(torchblame.load(project.folder / "own"), steps=8, batches=8)
    assert torchblame.load(project.out, stage="validate").summary.seen == 4
