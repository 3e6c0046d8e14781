"""The formats that hold sums: folded stacks, speedscope and Parquet."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import jsonschema
import kineto_events as kineto
import pyarrow.parquet as parquet
import pytest
from browser import chromium
from exporting import export
from harness import ROOT, strict_json
from scenes import training

from torchblame.errors import TorchblameError
from torchblame.report.output import write_chunks

SPEEDSCOPE = ROOT / "web/node_modules/speedscope/dist/release"
LAYER = "main (train.py:11);nn.Module: Net;main (train.py:4);nn.Module: Net.layers.0"


@pytest.fixture
def recording(tmp_path):
    return training().save(tmp_path / "run")


def folded(path):
    rows = [line.rsplit(" ", 1) for line in path.read_text(encoding="utf-8").splitlines()]
    return {stack: int(micros) for stack, micros in rows}


def test_folded_stacks_hang_backward_under_its_forward(recording, tmp_path):
    stacks = folded(export(recording, "folded", tmp_path / "out"))
    assert stacks[f"{LAYER};aten::mm"] == 6_000
    assert stacks[f"{LAYER};backward;MmBackward0"] == 10_000
    assert stacks["main (train.py:10)"] == 4_000
    assert sum(stacks.values()) == 40_000


def test_folded_device_time_with_names_that_would_break_the_format(tmp_path):
    events = [kineto.op("a;b\nc 5", 0, 50), kineto.launch(1, 10), kineto.kernel("k", 1, 60, 300)]
    trace = kineto.write(tmp_path / "trace.json", events)
    [(stack, micros)] = folded(export(trace, "folded", tmp_path / "out", "--device")).items()
    assert (stack.split(";")[-1], micros) == ("a,b\\nc 5", 300)


def test_flamegraph_pl_draws_the_folded_stacks(recording, tmp_path):
    # Debian ships it in libdevel-nytprof-perl.
    script = Path(shutil.which("flamegraph.pl") or "/usr/share/perl5/Devel/NYTProf/flamegraph.pl")
    if not script.exists():
        pytest.skip("flamegraph.pl is not installed")
    stacks = export(recording, "folded", tmp_path / "out")
    done = subprocess.run(["perl", script, stacks], capture_output=True, text=True, check=True)
    assert "Ignored" not in done.stderr
    assert "main (train.py:4) (32,000 samples, 80.00%)" in done.stdout


def test_speedscope_gets_the_same_totals(recording, tmp_path):
    document = strict_json(export(recording, "speedscope", tmp_path / "out.json").read_text())
    [profile], frames = document["profiles"], document["shared"]["frames"]
    line = frames.index({"name": "main (train.py:4)", "file": "train.py", "line": 4})
    samples = zip(profile["samples"], profile["weights"], strict=True)
    assert sum(weight for stack, weight in samples if line in stack) == 32
    assert profile["endValue"] == sum(profile["weights"]) == 40


@pytest.mark.skipif(not SPEEDSCOPE.exists(), reason="run `npm ci` in web/")
def test_speedscope_itself_opens_it(recording, tmp_path):
    from playwright.sync_api import expect

    path = export(recording, "speedscope", tmp_path / "out.json")
    schema = json.loads((SPEEDSCOPE / "file-format-schema.json").read_text())
    jsonschema.validate(json.loads(path.read_text()), schema)
    with chromium() as browser:
        page = browser.new_page(offline=True)
        page.goto((SPEEDSCOPE / "index.html").as_uri())
        page.locator("input[type=file]").set_input_files(path)
        page.get_by_text("Sandwich").click()
        expect(page.locator("tr", has_text="main (train.py:4)")).to_contain_text("32.00ms (80%)")


def test_parquet_has_the_documented_schema_and_the_reports_figures(recording, tmp_path):
    folder = export(recording, "parquet", tmp_path / "tables")
    tables = {path.stem: parquet.read_table(path) for path in folder.iterdir()}
    manual = (ROOT / "docs/export.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| `(\w+)\.parquet` \|.*\| (.*) \|$", manual, re.MULTILINE)
    documented = {name: re.findall(r"`(\w+)`", columns) for name, columns in rows}
    assert documented == {name: table.column_names for name, table in tables.items()}

    top = tables["lines"].to_pylist()[0]
    assert (top["line"], top["op_ms"], top["backward_ms"], top["device_ms"]) == (4, 12, 20, None)
    assert sum(tables["costs"]["total_ms"].to_pylist()) == pytest.approx(40)
    assert tables["summary"].to_pylist()[0]["recorded_ms"] == 40


@pytest.mark.parametrize(
    ("form", "target", "options", "id"),
    [
        ("folded", "out", ["--device"], "no-device-time"),
        ("perfetto", "trace.json", [], "output-is-input"),
        ("speedscope", ".", [], "cannot-write"),
        ("parquet", "trace.json/tables", [], "cannot-write"),
    ],
)
def test_a_bad_request_is_one_message_and_destroys_nothing(project, form, target, options, id):
    trace = kineto.write(project.folder / "trace.json", [kineto.op("aten::mm", 0, 50)])
    before = trace.read_bytes()
    with pytest.raises(TorchblameError) as raised:
        export(trace, form, project.folder / target, *options)
    assert raised.value.id == id
    assert (os.listdir(project.folder), trace.read_bytes()) == (["trace.json"], before)


def test_a_failure_half_way_keeps_the_old_file(tmp_path):
    def chunks():
        yield b"new"
        raise KeyboardInterrupt

    (tmp_path / "out").write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write_chunks(chunks(), tmp_path / "out")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_the_command_imports_no_torch(project, recording):
    arguments = ["export", recording, "--format", "perfetto", "--out", "trace.json"]
    done = project.python("-X", "importtime", "-m", "torchblame", *arguments)
    assert "wrote trace.json" in done.stderr
    assert not re.search(r"\| +torch$", done.stderr, re.MULTILINE)
