"""Each rule on a real program that has its fault, on the fixed twin, and on well-written ones."""

import sys

import pytest
from harness import ROOT, Project, line_of

import torchblame

EXAMPLES = ROOT / "examples" / "findings"
# `straggler` needs several ranks, and has a test of its own.
RULES = sorted({path.stem.replace("_", "-") for path in EXAMPLES.glob("*.py")} - {"straggler"})

# One process for all of them: importing torch takes longer than most of the programs.
EACH_EXAMPLE = """
    import runpy, sys
    import torchblame

    for path in sys.argv[1:]:
        for flags in ([], ["--fixed"]):
            sys.argv = [path, *flags]
            with torchblame.profile(out=path.rpartition("/")[2][:-3] + "".join(flags)):
                runpy.run_path(path, run_name="__main__")
"""

WELL_WRITTEN = """
    import torch, torchblame
    from torch import nn, optim
    from torch.utils.data import DataLoader, TensorDataset

    def train(name, model, make_optimizer, inputs, batch_size):
        data = TensorDataset(inputs, torch.randint(10, (len(inputs),)))
        with torchblame.profile(out=name):
            optimizer, losses = make_optimizer(model.parameters()), []
            for epoch in range(2):
                for x, y in DataLoader(data, batch_size, shuffle=True):
                    loss = nn.functional.cross_entropy(model(x), y)
                    optimizer.zero_grad()
                    loss.backward()
                    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                    optimizer.step()
                    losses.append(loss.detach())
                    print(loss.item())

    class Transformer(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Embedding(2000, 64), nn.Linear(64, 10)
            layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
            self.encoder = nn.TransformerEncoder(layer, 4)

        def forward(self, tokens):
            return self.head(self.encoder(self.embed(tokens))[:, 0])

    mlp = nn.Sequential(nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 10))
    train("mlp", mlp, optim.Adam, torch.randn(1280, 784), 128)
    tiny = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 10))
    train("tiny", tiny, optim.Adam, torch.randn(3200, 8), 64)
    cnn = nn.Sequential(
        nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2),
        nn.Conv2d(16, 16, 3, groups=16), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10),
    )
    train("cnn", cnn, lambda p: optim.SGD(p, 0.1, momentum=0.9), torch.randn(160, 3, 32, 32), 16)
    train("transformer", Transformer(), optim.AdamW, torch.randint(2000, (64, 32)), 8)
"""


def example(rule):
    return EXAMPLES / f"{rule.replace('-', '_')}.py"


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("examples"), "native")
    project.python(project.write(EACH_EXAMPLE), *map(example, RULES))
    return project.folder


@pytest.fixture(scope="module")
def well_written(tmp_path_factory, recorder):
    project = Project(tmp_path_factory.mktemp("well-written"), recorder)
    project.python(project.write(WELL_WRITTEN))
    return project.folder


@pytest.mark.parametrize("rule", RULES)
def test_the_fault_is_found_on_its_line(examples, rule):
    [found] = torchblame.load(examples / example(rule).stem).findings.filter(id=rule).to_dicts()
    assert found["file"] == str(example(rule))
    # The sampler may see more of the loop's header than of its one line.
    planted = line_of(example(rule).read_text(), "planted")
    assert found["line"] in ([planted - 1, planted] if rule == "python-hot-line" else [planted])
    if rule == "memory-leak":
        assert found["saving_bytes"] == 256 * 1024 * 4
    else:
        assert found["saving_ms"] > 1
    words = {"many-small-ops": "1,280", "recompiles": "name == 'epoch", "step-spikes": "every 6"}
    assert words.get(rule, "") in found["evidence"]


@pytest.mark.parametrize("rule", RULES)
def test_the_fixed_twin_is_not_reported(examples, rule):
    run = torchblame.load(examples / f"{example(rule).stem}--fixed")
    assert run.summary.recorded >= 5
    assert rule not in run.findings["id"]


@pytest.mark.parametrize("name", ["mlp", "tiny", "cnn", "transformer"])
def test_a_well_written_script_gets_no_finding(well_written, name):
    run = torchblame.load(well_written / name)
    assert run.summary.recorded >= 5
    assert run.findings["message"].to_list() == []


def test_the_slow_rank_is_named_with_its_line(project):
    script = example("straggler")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    project.torchblame("run", "--out", project.out, "--", *torchrun, script)
    first, *others = project.report()["findings"]
    assert (first["id"], first["rank"]) == ("straggler", 1)
    assert first["line"] == line_of(script.read_text(), "planted")
    assert 40 < first["saving_ms"] < 160
    assert "python-hot-line" not in [finding["id"] for finding in others]

    project.torchblame("run", "--out", "fixed", "--", *torchrun, script, "--fixed")
    assert "straggler" not in project.report(path="fixed").ids("findings")


def test_slow_collation_comes_first_live_and_imported(project):
    source = """
        import time, torch
        from torch.utils.data import DataLoader, default_collate

        def collate(samples):
            time.sleep(0.03)  # planted
            return default_collate(samples)

        def train(after_step):
            for batch in DataLoader(torch.randn(48, 8), 4, collate_fn=collate):
                model(batch).sum().backward()
                optimizer.step()
                after_step()

        model = torch.nn.Linear(8, 8)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        import torchblame
        with torchblame.profile(out="out"):
            train(lambda: None)
        schedule = torch.profiler.schedule(wait=1, warmup=1, active=5, repeat=1)
        with torch.profiler.profile(schedule=schedule, with_stack=True) as profiler:
            train(profiler.step)
        profiler.export_chrome_trace("trace.json")
    """
    project.python(project.write(source))
    planted = line_of(project.source, "planted")
    for path, line in (("out", planted), ("trace.json", planted - 1)):
        first = torchblame.load(project.folder / path).findings.row(0, named=True)
        assert (first["id"], first["line"]) == ("data-starved", line)
        assert 20 < first["saving_ms"] < 60


def test_the_demo_shows_several_findings(project):
    done = project.torchblame("demo", "--out", project.out, "--html", "demo.html")
    found = {finding["id"]: finding for finding in project.report()["findings"]}
    assert {"data-starved", "slow-backward", "memory-leak"} <= set(found)
    assert found["slow-backward"]["file"].endswith("torchblame/demo/train.py")
    assert "frame = features[:, t]" in done.stderr.partition("Findings")[2].partition("Step")[0]
    assert max(map(len, done.stderr.partition("Findings")[2].splitlines()[:20])) <= 80
    assert "slow-backward" in (project.folder / "demo.html").read_text()
