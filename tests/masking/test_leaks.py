"""No file that torchblame writes holds a credential of the program's."""

import gzip
import json
import stat

import pyarrow as pa
import pytest
from click.testing import CliRunner
from harness import Project
from scenes import training

import torchblame
from torchblame.cli import export, report
from torchblame.store import writer

SECRET = "Zq3xV9mK2pLw7RtB"
PROGRAM = f"""
import torch, torchblame
model = torch.nn.Linear(8, 8)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
def loss(api_key, key):
    return model(torch.ones(8)).sum()
for _ in range(8):
    with torchblame.region("fetch https://ann:{SECRET}@example.org"):
        loss(api_key="{SECRET}", key="loss").backward()  # call
    optimizer.step()
raise RuntimeError("refused: token={SECRET}")
"""


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("run"), "native")
    project.write(PROGRAM).chmod(0o600)
    arguments = ["--token", SECRET, "--max-tokens", "512"]
    project.torchblame("run", "--out", "out", "train.py", *arguments, status=1)
    return project


def text_of(file):
    data = file.read_bytes()
    if file.suffix == ".arrows":
        return str(pa.ipc.open_stream(data).read_all().to_pydict())
    return (gzip.decompress(data) if file.suffix == ".gz" else data).decode(errors="replace")


def files_in(path):
    return [path] if path.is_file() else [file for file in path.rglob("*") if file.is_file()]


def test_the_recording_is_masked_and_as_private_as_the_script(recorded):
    files = files_in(recorded.out)
    assert [file.name for file in files if SECRET in text_of(file)] == []
    assert {stat.S_IMODE(file.stat().st_mode) for file in files} == {0o600}
    run = torchblame.load(recorded.out)
    assert run.metas[0].argv == ["train.py", "--token", "*" * len(SECRET), "--max-tokens", "512"]
    assert run.sources[str(recorded.folder / "train.py")].count('**", key="loss").backward()') == 1


@pytest.mark.parametrize("form", ["perfetto", "speedscope", "tensorboard", "folded"])
def test_an_export_has_no_command_line_and_stays_private(recorded, tmp_path, form):
    arguments = [str(recorded.out), "--format", form, "--out", str(tmp_path / "export")]
    assert CliRunner().invoke(export.command, arguments).exit_code == 0
    files = files_in(tmp_path / "export")
    assert {stat.S_IMODE(file.stat().st_mode) for file in files} == {0o600}
    assert [word for word in (SECRET, "max-tokens") if word in "".join(map(text_of, files))] == []


def test_an_unmasked_recording_is_masked_when_read(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "masked_rows", lambda table, rows: rows)
    monkeypatch.setattr(writer, "masked_meta", lambda meta: meta)
    scene = training(argv=["train.py", f"--password={SECRET}"], error=f"api_key={SECRET}")
    scene.texts["train.py"] = f"run(token='{SECRET}')\n" * 20
    folder = scene.save(tmp_path)
    [meta] = folder.rglob("process.json")
    meta.write_text(json.dumps(json.loads(meta.read_text()) | {"masked": False}))
    assert sum(SECRET in text_of(file) for file in files_in(folder)) == 2
    run = torchblame.load(folder)
    assert SECRET not in repr((run.sources, run.metas))
    printed = CliRunner().invoke(report.command, [str(folder), "--json"]).stdout
    assert SECRET not in printed
    assert f"run(token='{'*' * len(SECRET)}')" in printed
