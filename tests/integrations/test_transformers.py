import sys

import pytest
from framework_parts import (
    PARTS,
    calls,
    check_crash,
    check_training,
    cost,
    loopback,
    run_scenes,
)
from harness import Project
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import torchblame

MODEL = f"""{PARTS}
from transformers import Trainer, TrainerCallback, TrainingArguments

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = Net()
    def forward(self, x, labels):
        return {{"loss": self.net(x)}}

class Planted(Trainer):
    def _prepare_inputs(self, inputs):
        inputs["x"].cosh()
        return super()._prepare_inputs(inputs)
    def _save_checkpoint(self, *args, **kwargs):
        torch.ones(1).sinh()
        super()._save_checkpoint(*args, **kwargs)

def trainer(callbacks, rows=8, evaluation=None, **options):
    quiet = dict(
        use_cpu=True, per_device_train_batch_size=1, per_device_eval_batch_size=1,
        num_train_epochs=1, save_strategy="no", report_to=[], disable_tqdm=True,
    )
    arguments = TrainingArguments("checkpoints", **{{**quiet, **options}})
    return Planted(
        Model(), arguments, train_dataset=Rows(rows), eval_dataset=evaluation, callbacks=callbacks
    )
"""

PROGRAM = f"""{MODEL}
import pickle
from torchblame.integrations.transformers import BlameCallback

def blame(out):
    return pickle.loads(pickle.dumps(BlameCallback(out=out, schedule="all")))

scene("steps")
trainer(
    [blame("steps")], evaluation=Rows(2, slow=True), gradient_accumulation_steps=4,
    eval_strategy="steps", eval_steps=1, save_strategy="steps", save_steps=1, logging_steps=1,
).train()

scene("logged")
from transformers.integrations import TensorBoardCallback
callbacks = [TensorBoardCallback(), BlameCallback("logged", schedule="all", log=True)]
trainer(callbacks).train()

scene("epochs")
trainer(
    [blame("epochs")], rows=3, evaluation={{"a": Rows(2, slow=True), "b": Rows(2, slow=True)}},
    num_train_epochs=2, eval_strategy="epoch", save_strategy="epoch",
).train()

scene("unannounced")
class Evaluates(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 2:
            one.evaluate()
one = trainer([Evaluates(), blame("unannounced")], rows=4, evaluation=Rows(2, slow=True))
one.train()

scene("crash")
one = trainer([blame("crash")])
one.model.net.fail_at = 4
try:
    one.train()
except KeyError:
    trainer([blame("retry")], rows=3).train()

scene("alone")
one = trainer([blame("alone")])
one.evaluate(Rows(4))
one.predict(Rows(5))

scene("uncaught")
one = trainer([blame("uncaught")])
one.model.net.fail_at = 4
one.train()
"""


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("transformers"), "native")
    return run_scenes(project, PROGRAM, sys.executable, status=1)


@pytest.mark.parametrize(
    ("scene", "steps", "batches"), [("steps", 2, 8), ("epochs", 6, 6), ("unannounced", 4, 4)]
)
def test_steps_hold_their_fetches_and_neither_evaluation_nor_saving(ran, scene, steps, batches):
    run = ran.load(scene)
    check_training(run, steps, batches)
    assert calls(run, "aten::cosh") == batches
    assert calls(run, "aten::sinh") == 0
    assert "torchblame" not in ran.said[scene]


# The first batch of a loop that no hook announces is not a step.
@pytest.mark.parametrize(("scene", "steps"), [("steps", 4), ("epochs", 6), ("unannounced", 1)])
def test_evaluation_is_a_stage_of_its_own(ran, scene, steps):
    run = ran.load(scene, stage="validate")
    assert run.summary.seen == calls(run, "aten::tanh") == steps
    assert calls(run, "TanhBackward0") == calls(run, "aten::sinh") == cost(run, "fetch") == 0


def test_evaluate_and_predict_without_training(ran):
    assert ran.load("alone", stage="validate").summary.seen == 3
    assert ran.load("alone", stage="predict").summary.seen == 4


def test_the_recording_survives_an_exception(ran):
    check_crash(ran.load("uncaught"), steps=3)


def test_a_failed_run_does_not_block_the_next(ran):
    assert ran.load("crash").summary.seen == 3
    check_training(ran.load("retry"), steps=3, batches=3)


def test_under_accelerate_launch_steps_count_once_with_or_without_the_callback(project):
    project.write(
        MODEL + "trainer([], rows=16, evaluation=Rows(4, slow=True), eval_strategy='steps', "
        "eval_steps=2, gradient_accumulation_steps=2, ddp_backend='gloo').train()\n"
        "from torchblame.integrations.transformers import BlameCallback\n"
        "trainer([BlameCallback('own')], rows=6, ddp_backend='gloo').train()"
    )
    place = loopback()
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu"]
    launch += ["--num_processes", "2", "--main_process_ip", place["MASTER_ADDR"]]
    launch += ["--main_process_port", place["MASTER_PORT"], "train.py"]
    done = project.torchblame("run", "--out", "out", "--all-steps", "--", *launch)
    assert "mean of 2 ranks" in done.stderr
    run = torchblame.load(project.out)
    assert (run.summary.seen, calls(run, "aten::tanh"), cost(run, "slow fetch")) == (7, 11, 0)
    check_training(torchblame.load(project.folder / "own"), steps=3, batches=3)


def test_the_headline_figures_reach_the_trainers_logger(ran):
    [file] = ran.folder.rglob("events.out.tfevents.*")
    [logged] = EventAccumulator(str(file)).Reload().Scalars("train/torchblame/step_ms")
    assert logged.value == pytest.approx(ran.load("logged").summary.median_ms)
