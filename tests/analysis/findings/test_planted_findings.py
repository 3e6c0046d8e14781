"""Each rule on a real program that has its fault, on the fixed twin, and on well-written ones."""

import linecache

import pytest
from harness import ROOT, Project, line_of

import torchblame

EXAMPLES = ROOT / "examples" / "findings"
ON_RANKS = ["straggler", "sync-every-batch"]
RULES = sorted({path.stem.replace("_", "-") for path in EXAMPLES.glob("*.py")} - {*ON_RANKS})
SLOW_TO_FIX = "fusable-chain"  # it compiles, so only `bench.advice` runs it fixed
WORDS = {
    "evaluation-graph": "600 nodes in each predict step",
    "fusable-chain": "Chains of about 8 elementwise",
    "many-small-ops": "1,280",
    "no-kv-cache": "on 202, 203 and 204 tokens",
    "padding-waste": "80% of these batches",
    "recompiles": "name == 'epoch",
    "step-spikes": "every 6",
    "unfused-attention": "2 × 4 × 512 × 512",
    "worker-restarts": "`persistent_workers=True` to the DataLoader at worker_restarts.py:18",
}
SYMPTOMS = {
    "anomaly-mode": ["python-hot-line", "slow-backward"],
    "too-many-threads": ["slow-backward"],
    "worker-restarts": ["step-spikes", "outside-steps", "data-starved"],
}

# One process for all of them: importing torch takes longer than most of the programs.
EACH_EXAMPLE = """
    import runpy, sys
    import torch, torchblame
    import torch.distributed as dist

    if dist.is_torchelastic_launched():  # a process can't join the job twice
        dist.init_process_group("gloo")
        dist.init_process_group = dist.destroy_process_group = lambda *_: 0
    for path in sys.argv[1:]:
        for flags in ([], ["--fixed"])[: 1 if path.endswith("fusable_chain.py") else 2]:
            sys.argv = [path, *flags]
            torch.set_num_threads(1)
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
    with torchblame.profile(out="frozen"):  # gradients are on, but nothing needs one
        for x in DataLoader(torch.randn(20, 128, 784), None):
            nn.Sequential(*mlp.requires_grad_(False), nn.Tanh(), nn.Softmax(-1))(x)
    with torchblame.profile(out="validates"):
        optimizer = optim.SGD(mlp.requires_grad_().parameters(), 0.1)
        for epoch in range(2):
            for x in DataLoader(torch.randn(8, 128, 784), None):
                mlp(x).sum().backward()
                optimizer.step()
            for x in DataLoader(torch.randn(16, 128, 784), None):
                mlp(x).argmax(-1)  # with gradients
"""


def example(rule):
    return EXAMPLES / f"{rule.replace('-', '_')}.py"


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("examples"), "native")
    project.python(project.write(EACH_EXAMPLE), *map(example, RULES))
    return project.folder


@pytest.fixture(scope="module")
def on_ranks(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("ranks"), "native")
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    project.python(*torchrun, project.write(EACH_EXAMPLE), *map(example, ON_RANKS))
    return project.folder


@pytest.fixture(scope="module")
def well_written(tmp_path_factory, recorder):
    project = Project(tmp_path_factory.mktemp("well-written"), recorder, preloaded=True)
    project.python(project.write(WELL_WRITTEN))
    return project.folder


@pytest.mark.parametrize("rule", RULES)
def test_the_fault_is_found_on_its_line(examples, rule):
    findings = torchblame.load(examples / example(rule).stem).findings
    [found] = findings.filter(id=rule).to_dicts()
    assert not set(SYMPTOMS.get(rule, ())) & set(findings["id"])
    assert found["file"] == str(example(rule))
    # The sampler may see more of the loop's header than of its one line.
    planted = line_of(example(rule).read_text(), "planted")
    assert found["line"] in ([planted - 1, planted] if rule == "python-hot-line" else [planted])
    if rule == "memory-leak":
        assert found["saving_bytes"] == 256 * 1024 * 4
    else:
        assert found["saving_ms"] > (0.3 if rule in ("anomaly-mode", "evaluation-graph") else 1)
    assert WORDS.get(rule, "") in found["message"]


@pytest.mark.parametrize("rule", [rule for rule in RULES if rule != SLOW_TO_FIX])
def test_the_fixed_twin_is_not_reported(examples, rule):
    run = torchblame.load(examples / f"{example(rule).stem}--fixed")
    assert run.summary.recorded >= 5
    assert rule not in run.findings["id"]


@pytest.mark.parametrize("name", ["mlp", "tiny", "cnn", "transformer", "frozen"])
def test_a_well_written_script_gets_no_finding(well_written, name):
    run = torchblame.load(well_written / name)
    assert run.summary.recorded >= 5
    assert run.findings["message"].to_list() == []


def test_validation_with_gradients_is_found_from_the_training_report(well_written):
    run = torchblame.load(well_written / "validates")
    [found] = run.findings.filter(id="evaluation-graph").to_dicts()
    assert (run.stage, found["line"]) == ("train", line_of(WELL_WRITTEN, "with gradients"))


def test_the_slow_rank_is_named_with_its_line(on_ranks):
    first, *others = torchblame.load(on_ranks / "straggler").findings.to_dicts()
    assert (first["id"], first["rank"]) == ("straggler", 1)
    assert first["line"] == line_of(example("straggler").read_text(), "planted")
    assert 40 < first["saving_ms"] < 160
    assert "python-hot-line" not in [finding["id"] for finding in others]


def test_an_all_reduce_in_every_batch_is_named_at_the_backward_call(on_ranks):
    findings = torchblame.load(on_ranks / "sync_every_batch").findings
    [found] = findings.filter(id="sync-every-batch").to_dicts()
    assert found["line"] == line_of(example("sync-every-batch").read_text(), "planted")
    assert "in 4 backward passes" in found["evidence"]
    assert "exposed-comm" not in findings["id"]


@pytest.mark.parametrize("rule", ON_RANKS)
def test_the_fixed_twin_on_ranks_is_not_reported(on_ranks, rule):
    run = torchblame.load(on_ranks / f"{example(rule).stem}--fixed")
    assert run.ranks.height == 2
    # A busy machine may slow one rank, but not on this line.
    planted = line_of(example(rule).read_text(), "planted")
    assert run.findings.filter(id=rule, line=planted).is_empty()


@pytest.mark.preloaded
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
    sources = {
        id: linecache.getline(row["file"] or "", row["line"] or 0) for id, row in found.items()
    }
    assert "frame = features[:, t]" in sources["slow-backward"]
    # Only the first few are shown with their source, and a busy machine changes the order.
    shown = done.stderr.partition("Findings")[2].partition("Step")[0]
    assert "slow-backward" in shown
    assert any(sources[id].strip()[:25] in shown for id in ("slow-backward", "data-starved"))
    assert max(map(len, done.stderr.partition("Findings")[2].splitlines()[:20])) <= 80
    assert "slow-backward" in (project.folder / "demo.html").read_text()
