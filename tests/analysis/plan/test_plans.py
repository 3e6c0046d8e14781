"""Plans from one small recording, against real runs of what they predict."""

import functools
import shutil

import pytest
from click.testing import CliRunner
from forking import record_each
from harness import Project, line_of, strict_json

import torchblame
from torchblame.analysis.plan.advice import advice
from torchblame.cli.plan import command

MODELS = """
    import functools, torch
    from torch import nn
    from torch.nn import functional as F
    from torch.utils.checkpoint import checkpoint

    def train(model, loss, batches=range(4)):
        optimizer = torch.optim.Adam(model.parameters())
        for batch in batches:
            loss(batch).backward()
            optimizer.step()
            optimizer.zero_grad()

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = nn.Linear(64, 256), nn.Linear(256, 64)

        def forward(self, x):
            return x + self.down(F.gelu(self.up(x)))  # wide

    def blocks(batch, checkpointed=(), last=None):
        model = nn.ModuleDict({"blocks": nn.Sequential(*(Block() for _ in range(4)))})
        for block in map(model.blocks.__getitem__, checkpointed):
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
        sizes = [batch] * 3 + [last or batch]
        train(model, lambda size: model.blocks(torch.ones(size, 64)).sum(), sizes)

    def loaded(batch):
        model = nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 4096))
        loader = torch.utils.data.DataLoader(torch.ones(20_000, 16), batch_size=batch)
        train(model, lambda x: model(x).tanh().sum(), (x for _, x in zip(range(4), loader)))

    def attention(batch):
        model = nn.TransformerEncoderLayer(32, 2, 128, batch_first=True)
        x = torch.ones(batch, 48, 32)
        train(model, lambda _: model(x).sum())

    def pairs(batch):
        model = nn.Linear(20, 24)
        embed = lambda: model(torch.ones(batch, 20))
        train(model, lambda _: F.cross_entropy(embed() @ embed().T, torch.arange(batch)))

    def predict(batch):
        model = Block()
        with torch.no_grad():
            for _ in range(6):
                model(torch.ones(batch, 64))

    def graph(nodes):
        model, edges = nn.Linear(32, 32), torch.zeros(nodes * 7 + 3, dtype=torch.long)
        train(model, lambda _: model(torch.ones(nodes, 32))[edges].tanh().sum())  # edges
"""
PROGRAMS = {
    "blocks": "blocks(32)",
    "portable": "blocks(32)",
    "blocks_8": "blocks(256)",
    "checkpointed": "blocks(256, range(4))",
    "two_checkpointed": "blocks(256, range(2))",
    "loaded": "loaded(16)",
    "loaded_8": "loaded(128)",
    "attention": "attention(1)",
    "attention_8": "attention(8)",
    "pairs": "pairs(50)",
    "pairs_8": "pairs(400)",
    "predict": "predict(100)",
    "predict_8": "predict(800)",
    "graph": "graph(100)",
    "graph_2": "graph(200)",
    "graph_8": "graph(800)",
    "no_memory": "blocks(32)",
}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("plans"), "native", preloaded=True)
    project.models = project.write(MODELS, "models.py").read_text()
    options = {"portable": {"recorder": "portable"}, "no_memory": {"memory": False}}
    record_each(project, PROGRAMS, "from models import *\n", options=options)
    return project


@pytest.fixture(scope="module")
def run(project):
    return functools.cache(lambda name: torchblame.load(project.folder / name))


@pytest.fixture(scope="module")
def true_peak(run):
    return lambda name: run(name).memory.devices["cpu"].peak_bytes


def plan(project, *arguments):
    arguments = [str(project.folder / a) if a in PROGRAMS else a for a in arguments]
    return CliRunner().invoke(command, arguments, catch_exceptions=False).stdout


@pytest.mark.parametrize(
    ("small", "large", "batch", "found_by"),
    [
        ("blocks", "blocks_8", 32, "shapes"),
        ("portable", "blocks_8", 32, "shapes"),
        # The batch is as large as a layer is wide, and so as the data set.
        ("loaded", "loaded_8", 16, "loader"),
        ("attention", "attention_8", 1, "shapes"),
        ("pairs", "pairs_8", 50, "shapes"),
        ("predict", "predict_8", 100, "shapes"),
    ],
)
def test_the_peak_at_eight_times_the_batch(run, true_peak, small, large, batch, found_by):
    found = run(small).plan(batch=8 * batch)
    assert (found.recorded_batch, found.batch_found_by) == (batch, found_by)
    assert found.predicted.peak_bytes == pytest.approx(true_peak(large), rel=0.03)
    assert true_peak(large) > 1.5 * found.recorded.peak_bytes


def test_the_peak_moves_from_the_optimizer_to_backward(project):
    found = strict_json(plan(project, "blocks", "--batch", "256", "--json"))
    recorded, predicted = found["recorded"], found["predicted"]
    assert (recorded["phase"], predicted["phase"]) == ("optimizer", "backward")
    assert predicted["parameters_bytes"] == 4 * 4 * (2 * 64 * 256 + 256 + 64)
    assert sum(line["bytes"] for line in predicted["lines"]) == predicted["peak_bytes"]
    top = predicted["lines"][0]
    assert (top["line"], top["part"]) == (line_of(project.models, "wide"), "activations")


@pytest.mark.parametrize("pattern", ["blocks.*", "Block", "[0-3]"])
def test_the_peak_with_checkpoints(run, true_peak, pattern):
    found = run("blocks").plan(batch=256, checkpoint=pattern).predicted
    assert (len(found.checkpointed), found.patterns) == (4, ["blocks.*"])
    assert found.peak_bytes == pytest.approx(true_peak("checkpointed"), rel=0.03)
    assert found.peak_bytes < 0.8 * true_peak("blocks_8")
    assert found.added_ms > 0 and 0 < found.added_share < 1


def test_a_program_that_checkpoints_already(run):
    recorded, predicted = (
        run("checkpointed").plan(batch=512),
        run("blocks").plan(batch=512, checkpoint="Block"),
    )
    assert recorded.predicted.peak_bytes == pytest.approx(predicted.predicted.peak_bytes, rel=0.03)


def test_the_largest_batch_that_fits(run, true_peak):
    limit = true_peak("blocks_8") + 2048
    found = run("blocks").plan(memory=limit)
    assert (found.max_batch, found.predicted.batch, found.fits) == (256, 256, True)
    assert run("blocks").plan(batch=257, memory=limit).fits is False
    assert run("blocks").plan(memory="1KiB").max_batch == 0


def test_no_more_is_checkpointed_than_is_needed(project, run, true_peak):
    limit = int(1.02 * true_peak("two_checkpointed"))
    found = run("blocks").plan(batch=256, memory=limit)
    assert (found.fits, found.suggested.checkpointed) == (False, ["blocks.0", "blocks.1"])
    text = " ".join(plan(project, "blocks", "--batch=256", f"--memory={limit}B").split())
    assert "To fit a batch of 256, checkpoint blocks.0 and blocks.1" in text
    assert "No checkpointing makes" in plan(project, "blocks", "--batch=256", "--memory=1MiB")


def test_the_recorded_batch_can_be_corrected(run, true_peak):
    found = run("blocks").plan(batch=64, recorded_batch=8)  # four crops of each sample
    assert found.predicted.peak_bytes == pytest.approx(true_peak("blocks_8"), rel=0.02)


def test_what_one_recording_cannot_tell_a_second_settles(project, run, true_peak):
    alone = run("graph").plan(batch=800, memory="1MiB")
    assert (alone.predicted.peak_bytes, alone.fits, alone.max_batch) == (None, None, None)
    assert alone.predicted.least_bytes < true_peak("graph_8") / 2
    assert alone.predicted.most_bytes == pytest.approx(true_peak("graph_8"), rel=0.03)
    assert alone.predicted.lines[0].line == line_of(project.models, "edges")
    assert "second recording" in dict(alone.warnings)["plan-unsure"]
    both = strict_json(plan(project, "graph", "graph_2", "--batch=800", "--json"))
    assert both["predicted"]["peak_bytes"] == pytest.approx(true_peak("graph_8"), rel=0.02)
    assert (both["recorded_batches"], both["warnings"]) == ([100, 200], [])


def test_advice_after_running_out_of_memory(project, run):
    script = project.write("from models import *\nblocks(32, last=2**50)", "failed.py")
    project.torchblame("run", "--out", "failed", script, status=1)
    assert advice(run("blocks")) is None
    assert "with a batch of 32" in advice(run("failed"))


def test_it_needs_neither_torch_nor_the_program(project, tmp_path):
    shutil.copytree(project.folder / "blocks", tmp_path / "torchblame-runs" / "one")
    (tmp_path / "torch.py").write_text("raise ImportError")
    shown = Project(tmp_path, "native").torchblame("plan", "--memory", "1GB").stdout
    assert "batch 32" in shown and "The largest batch that fits in 954 MiB is" in shown


@pytest.mark.parametrize(
    ("arguments", "id", "hint"),
    [
        ("blocks --checkpoint layers.*", "plan-no-module", "'blocks.*'"),
        ("blocks --memory 24", "bad-size", "24GiB"),
        ("blocks --memory 0GiB", "bad-size", "above 0"),
        ("blocks --batch 0", "bad-option", "from 1"),
        ("blocks --recorded-batch 4,8", "bad-option", "one for each"),
        ("blocks --recorded-batch many", "bad-option", "whole numbers"),
        ("blocks portable", "plan-same-batch", "another size"),
        ("blocks graph", "plan-other-program", "same program"),
        ("no_memory", "plan-no-memory", "--no-memory"),
    ],
)
def test_bad_input(project, arguments, id, hint):
    with pytest.raises(torchblame.TorchblameError) as raised:
        plan(project, *arguments.split())
    assert raised.value.id == id and hint in raised.value.message
