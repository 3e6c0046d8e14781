import csv
import re
import sys

import pytest
from framework_parts import (
    PARTS,
    SLOW_MS,
    calls,
    check_crash,
    check_evaluation,
    check_training,
    cost,
    loopback,
    run_scenes,
)
from harness import Project, line_of, strict_json

import torchblame

MODEL = f"""{PARTS}
import PACKAGE as pl

class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()
    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        return batch["x"].cosh()
    def training_step(self, batch):
        return self.net(batch)
    validation_step = test_step = predict_step = training_step
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)

def trainer(profiler=None, **options):
    quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False,
                 enable_model_summary=False, num_sanity_val_steps=0, max_epochs=1)
    return pl.Trainer(profiler=profiler, accelerator="cpu", **{{**quiet, **options}})
"""

PROGRAM = (
    MODEL.replace("PACKAGE", "lightning.pytorch")
    + """
import copy, pickle, threading
import torchblame
from torchblame.integrations.lightning import BlameProfiler

def recorder_only(name, **options):
    profiler = BlameProfiler(name, schedule="all", export_to_chrome=False, **options)
    profiler.summary = lambda: ""
    return profiler

scene("stages")
class SlowSave(Model):
    def on_save_checkpoint(self, checkpoint):
        torch.ones(1).sinh()
        assert pickle.loads(pickle.dumps(self.trainer.profiler)).filename == "perf"
        copy.deepcopy(self)

profiler = BlameProfiler(
    "stages", "perf", schedule=None, group_by_input_shapes=True, row_limit=3, sort_by_key="count",
    table_kwargs={"header": "MY TABLE", "time_unit": "us"}, with_stack=True, profile_memory=True,
    activities=[torch.profiler.ProfilerActivity.CPU],
)
profiler.start("early"), profiler.stop("early")
saver = pl.callbacks.ModelCheckpoint("checkpoints", every_n_train_steps=1)
one = trainer(profiler, accumulate_grad_batches=4, val_check_interval=4, num_sanity_val_steps=1,
              enable_checkpointing=True, callbacks=[saver])
model = SlowSave()
one.fit(model, DataLoader(Rows(8)), DataLoader(Rows(1, slow=True)))
for run in (one.validate, one.test, one.predict):
    run(model, DataLoader(Rows(3)))
profiler.teardown("predict"), profiler.teardown("predict")

scene("logged")
logger = pl.loggers.CSVLogger("logged")
trainer(recorder_only("logged", log=True), logger=logger).fit(Model(), DataLoader(Rows(8)))

scene("manual")
class Manual(Model):
    automatic_optimization = False
    def training_step(self, batch):
        self.manual_backward(self.net(batch))
        for optimizer in self.optimizers():
            optimizer.step()
        together = threading.Barrier(2)
        def work(seconds):
            with self.trainer.profiler.profile("shared"):
                together.wait()
                time.sleep(seconds)
        threads = [threading.Thread(target=work, args=(s,)) for s in (0.01, 0.1)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
    def configure_optimizers(self):
        return [torch.optim.SGD([p], lr=0.01) for p in self.parameters()]

profiler = BlameProfiler(
    filename="perf", schedule="all", record_functions={"shared", "training_step"},
    record_module_names=False, sort_by_key="cpu_memory_usage", export_to_chrome=False,
)
loader = DataLoader(Rows(3), num_workers=2, multiprocessing_context="fork")
trainer(profiler, max_epochs=2, default_root_dir="manual").fit(Manual(), loader)

scene("crash")
model, crashing = Model(), trainer(recorder_only("crash"))
model.net.fail_at = 4
try:
    crashing.fit(model, DataLoader(Rows(8)))
except KeyError:
    assert not crashing.profiler.profiler.running and crashing.callbacks == []

scene("iterator")
class OwnFetch(Model):
    def training_step(self, dataloader_iter):
        return self.net(next(dataloader_iter)[0]["x"])
trainer(recorder_only("iterator")).fit(OwnFetch(), DataLoader(Rows(3)))

scene("second")
with torchblame.profile("outer", schedule="all"):
    trainer(BlameProfiler("second", "perf")).fit(Model(), DataLoader(Rows(3)))

scene("unwritable")
trainer(BlameProfiler("train.py/out", "perf")).fit(Model(), DataLoader(Rows(3)))

scene("refused")
for name, value in dict(
    sort_by_key="speed", row_limit=0, table_kwargs={"sort_by": "count"}, record_functions="a",
    schedule=3, activities="cpu", with_stack="yes", execution_trace_observer=None,
    dirpath="train.py",
).items():
    try:
        BlameProfiler(**{name: value})
    except (TypeError, ValueError) as error:
        print(name, name in str(error), file=sys.stderr)
"""
)


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("lightning"), "native")
    return run_scenes(project, PROGRAM, sys.executable)


def test_accumulated_batches_are_one_step_with_their_transfers_and_no_checkpoint(ran):
    run = ran.load("stages")
    check_training(run, steps=2, batches=8)
    assert calls(run, "aten::cosh") == 8
    assert calls(run, "aten::sinh") == 0
    assert "torchblame" not in ran.said["stages"]


def test_evaluation_is_apart_and_the_sanity_check_is_no_step(ran):
    [fit, *_] = sorted((ran.folder / "stages").glob("main-*"))
    check_evaluation(torchblame.load(fit, stage="validate"), batches=2)
    for stage in ("test", "predict"):
        run = ran.load("stages", stage=stage)
        assert run.summary.seen == calls(run, "aten::tanh") == calls(run, "aten::cosh") == 3


@pytest.mark.parametrize("stage", ["fit", "validate", "test", "predict"])
def test_each_stage_has_a_report_and_a_trace_under_lightnings_names(ran, stage):
    text = (ran.folder / "stages" / f"{stage}-perf.txt").read_text()
    assert text.startswith(f"{stage.upper()} Profiler Report")
    assert ("Profile stats for: train" in text) == (stage == "fit")
    assert "train.py:" in text and "net" in text
    [trace] = (ran.folder / "stages").glob(f"{stage}-perf.*.pt.trace.json")
    assert any(e["name"] == "aten::tanh" for e in strict_json(trace.read_text())["traceEvents"])


def test_the_table_arguments_shape_the_table(ran):
    text = (ran.folder / "stages" / "test-perf.txt").read_text()
    title, columns, *rows = text.split("MY TABLE\n")[1].strip().splitlines()
    assert title.startswith("Operators by count")
    assert "total us" in columns and "input shapes" in columns
    counts = [int(row.split()[0]) for row in rows]
    assert len(counts) == 3 and counts == sorted(counts, reverse=True)


def test_manual_optimisation_with_workers(ran):
    run = ran.load("manual")
    assert run.summary.seen == calls(run, "TanhBackward0") == 6
    assert cost(run, "fetch") > 0
    assert "worker" in run.lines.filter(line=line_of(PARTS, "fetch"))["process"]
    text = (ran.folder / "manual" / "fit-perf.txt").read_text()
    assert "Modules" not in text
    assert re.search(r"allocated bytes.*\n.*train\.py:\d+", text)


def test_record_functions_become_regions_also_from_two_threads_at_once(ran):
    regions = {name: rest for name, *rest in ran.load("manual").regions.iter_rows()}
    assert [name for name in regions if name.startswith("[")] == [
        "[Strategy]SingleDeviceStrategy.training_step"
    ]
    assert regions["shared"][0] == 12 and regions["shared"][1] >= 6 * 110


def test_the_recording_survives_an_exception(ran):
    check_crash(ran.load("crash"), steps=3)


def test_a_step_that_fetches_for_itself(ran):
    check_training(ran.load("iterator"), steps=3, batches=3)


def test_beside_another_profiler_it_declines_and_training_goes_on(ran):
    assert ran.said["second"].count("torchblame:") == 1
    assert "[already-recording]" in ran.said["second"]
    assert ran.load("outer").summary.seen == 3


def test_an_unwritable_folder_is_one_warning(ran):
    assert ran.said["unwritable"].count("torchblame:") == 1


def test_a_bad_argument_is_refused_by_name(ran):
    answers = [line.split()[1] for line in ran.said["refused"].splitlines()]
    assert answers == ["True"] * 9


RANKS = (
    MODEL.replace("PACKAGE", "pytorch_lightning")
    + """
from torchblame.integrations.lightning import BlameProfiler

if __name__ == "__main__":
    schedule = torch.profiler.schedule(wait=0, warmup=1, active=3, repeat=1)
    handler = torch.profiler.tensorboard_trace_handler("traces")
    profiler = BlameProfiler("own", "perf", schedule=schedule, on_trace_ready=handler)
    one, model = trainer(profiler, strategy=sys.argv[1], devices=2), Model()
    one.fit(model, DataLoader(Rows(10)))
    profiler.profiler._on_trace_ready, profiler.summary = None, str  # spare the readers
    one.test(model, DataLoader(Rows(4)))
"""
)


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_two_ranks_record_once_each(project, strategy):
    project.write(RANKS)
    # `ddp` runs the script again for the second rank; here it is under the launcher as well.
    launcher = ["-m", "torchblame", "run", "--out", "out"] if strategy == "ddp" else []
    project.python(*launcher, "train.py", strategy, env=loopback())
    for folder in ["own", "out"] if launcher else ["own"]:
        run = torchblame.load(project.folder / folder)
        assert [meta.rank for meta in run.metas] == [0, 1]
        assert set(run.stages) == {"train", "test"}
        assert "other-runs" not in run.warnings["id"]
        assert (run.summary.seen, run.summary.recorded, calls(run, "aten::tanh")) == (5, 3, 3)
    for rank in (0, 1):
        text = (project.folder / "own" / f"fit-perf-{rank}.txt").read_text()
        assert f"rank {rank}" in text and "net.heavy" in text
    assert len(list((project.folder / "traces").glob("*.pt.trace.json"))) == 2


def test_an_unchanged_ddp_script_under_the_launcher(project):
    source = MODEL.replace("PACKAGE", "lightning") + (
        'trainer(strategy="ddp", devices=2, accumulate_grad_batches=2, max_epochs=2, '
        "num_sanity_val_steps=2).fit(Model(), DataLoader(Rows(8)), DataLoader(Rows(4, slow=True)))"
    )
    report = project.record(source, "--all-steps", env=loopback())
    assert "mean of 2 ranks" in report.process.stderr
    assert report["steps"]["seen"] == 4
    assert report.named("ops", "aten::tanh")["calls"] == 8
    assert report.rows("slow fetch") == []
    validation = project.report("--stage", "validate")
    assert validation.per_step("slow fetch", "total_ms") > SLOW_MS / 2


def test_the_headline_figures_reach_the_trainers_logger(ran):
    [file] = (ran.folder / "logged").rglob("metrics.csv")
    [logged] = csv.DictReader(file.read_text().splitlines())
    run = ran.load("logged")
    assert float(logged["torchblame/step_ms"]) == pytest.approx(run.summary.median_ms)
    assert float(logged["torchblame/peak_bytes_cpu"]) > 0
    # The wait for them, which starts another Python, is not charged to the program.
    parts = dict(run.budget.parts.iter_rows())
    assert parts["torchblame"] > parts.get("exit", 0)
