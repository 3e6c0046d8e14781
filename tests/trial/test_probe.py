"""Each fix takes effect in real torch. One import of it serves them all, by forking."""

import json

import pytest

PROGRAM = """
import functools, gc, json, os, sys
import torch, torch._dynamo
from torch.utils.data import DataLoader
from torchblame.trial.brief import Brief, Window
from torchblame.trial.inside.outbox import Outbox
from torchblame.trial.inside.probe import Probe

def train():
    torch.set_num_threads(3)
    torch.autograd.set_detect_anomaly(True)
    model, products = torch.nn.Sequential(torch.nn.Linear(4, 4)), []
    graphs = []
    # Inductor would take half a minute.
    torch.compile = functools.partial(torch.compile, backend=lambda g, _: graphs.append(g) or g)
    model[0].register_forward_hook(lambda _, given, out: products.append(out.dtype))
    optimizer = torch.optim.AdamW(model.parameters(), 0.1, foreach=False)
    loader = DataLoader(torch.randn(8, 4), 2, False, None, None, 0)
    frozen = gc.get_freeze_count()
    for x in torch.randn(6, 2, 4):
        torch.nn.functional.mse_loss(model(x), x).backward()
        optimizer.step()
    return {
        "workers": loader.num_workers,
        "pinned-memory": loader.pin_memory,
        "fused-optimizer": optimizer.defaults["fused"],
        "threads": torch.get_num_threads(),
        "gc-freeze": gc.get_freeze_count() > frozen,
        "anomaly-off": torch.is_anomaly_enabled(),
        "tf32": torch.get_float32_matmul_precision(),
        "autocast": str(products[-1]),
        "compile": bool(graphs),
    }

for fix in sys.argv[1:]:
    if not os.fork():
        os.mkdir(fix)
        Probe(Brief(window=Window("train", 2, 6), fix=fix, value=2, watch_models=True), Outbox(fix))
        print(json.dumps(train()), flush=True)
        os._exit(0)
    os.wait()
"""
EFFECTS = {
    "workers": 2,
    "pinned-memory": True,
    "fused-optimizer": True,
    "threads": 2,
    "gc-freeze": True,
    "anomaly-off": False,
    "tf32": "high",
    "autocast": "torch.bfloat16",
    "compile": True,
}


def test_each_fix_changes_its_setting_and_no_other(project):
    project.write(PROGRAM)
    done = project.python("train.py", "none", *EFFECTS)
    plain, *fixed = map(json.loads, done.stdout.splitlines())
    assert all(plain[fix] != effect for fix, effect in EFFECTS.items())
    assert fixed == [plain | {fix: effect} for fix, effect in EFFECTS.items()], done.stderr

    def losses(fix):
        [file] = (project.folder / fix).iterdir()
        events = {event["kind"]: event for event in map(json.loads, file.read_text().splitlines())}
        assert ("applied" in events) == (fix != "none")
        return events["timed"]["losses"]

    assert len(losses("none")) == 6
    assert losses("gc-freeze") == losses("none") != losses("autocast")
    assert losses("fused-optimizer") == pytest.approx(losses("none"), rel=1e-4)
