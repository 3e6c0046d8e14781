"""What a page or an export may replace, and who may read it."""

import importlib
import json
import os
import stat
import subprocess

import polars as pl
import pytest
from click.testing import CliRunner
from harness import TORCHBLAME
from scenes import training

from torchblame.errors import TorchblameError

WRITERS = {
    "page": "report rec --html",
    "diff": "diff rec rec --html",
    **{
        form: f"export rec --format {form} --out"
        for form in ("perfetto", "speedscope", "folded", "tensorboard", "parquet")
    },
}
FILE_WRITERS = ["page", "diff", "perfetto", "speedscope", "folded"]
OWN_FILES = {
    "train.py": "import torch\n",
    "index.html": "<!doctype html>\n<html><title>torchblame notes</title></html>",
    "results.json": '{"traceEvents": []}',
    "losses.txt": "epoch 1\nepoch 2\n",
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    training(id="main").save(tmp_path / "rec")
    umask = os.umask(0o022)
    yield tmp_path
    os.umask(umask)


def call(line):
    verb, *arguments = line.split()
    command = importlib.import_module(f"torchblame.cli.{verb}").command
    return CliRunner().invoke(command, arguments)


def write(line):
    result = call(line)
    assert result.exit_code == 0, result.exception


def refusal(folder, line):
    """The message's id. Nothing may have been printed or changed."""
    before = {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}
    result = call(line)
    assert isinstance(result.exception, TorchblameError), result.output
    assert result.stdout == ""
    assert {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")} == before
    return result.exception.id


def mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


@pytest.mark.parametrize("writer", FILE_WRITERS)
def test_a_users_own_file_is_left_alone(folder, writer):
    for name, text in OWN_FILES.items():
        (folder / name).write_text(text)
        assert refusal(folder, f"{WRITERS[writer]} {name}") == "output-exists"


@pytest.mark.parametrize("writer", WRITERS)
def test_a_recordings_files_are_left_alone_through_any_link(folder, writer):
    (folder / "soft").symlink_to("rec/main/process.json")
    (folder / "hard").hardlink_to(folder / "rec/main/process.json")
    for name in ("rec/main/process.json", "soft", "hard"):
        refusal(folder, f"{WRITERS[writer]} {name}")
    assert refusal(folder, f"{WRITERS[writer]} rec/main/new") == "output-is-input"


@pytest.mark.parametrize("writer", FILE_WRITERS)
def test_an_earlier_output_is_replaced_and_keeps_its_mode(folder, writer):
    target = folder / "rec/out.gz"  # beside the processes, which is no part of any
    target.touch(0o640)
    for _ in range(2):
        inode = target.stat().st_ino
        write(f"{WRITERS[writer]} {target}")
        assert target.stat().st_size and target.stat().st_ino != inode
        assert mode(target) == 0o640
    other = "perfetto" if writer != "perfetto" else "page"
    assert refusal(folder, f"{WRITERS[other]} {target}") == "output-exists"


def test_a_trace_that_is_being_read_is_left_alone(folder):
    write("export rec --format tensorboard --out traces")
    [trace] = (folder / "traces").iterdir()
    (folder / "hard.json").hardlink_to(trace)
    for line in (
        f"export {trace} --format perfetto --out {trace}",
        f"export traces --format perfetto --out {trace}",
        "export traces --format perfetto --out hard.json",
        "export traces --format tensorboard --out traces",
        f"report traces --html {trace}",
    ):
        assert refusal(folder, line) == "output-is-input"


def test_a_folder_format_replaces_only_its_own_files(folder):
    for _ in range(2):
        write(f"{WRITERS['parquet']} tables")
        write(f"{WRITERS['tensorboard']} logs")
    pl.DataFrame({"step": [1], "loss": [0.5]}).write_parquet(folder / "tables/steps.parquet")
    assert refusal(folder, f"{WRITERS['parquet']} tables") == "output-exists"
    [trace] = (folder / "logs").iterdir()
    trace.write_text(OWN_FILES["results.json"])
    assert refusal(folder, f"{WRITERS['tensorboard']} logs") == "output-exists"


@pytest.mark.parametrize("writer", WRITERS)
def test_a_new_output_is_no_more_readable_than_the_sources(folder, writer):
    write(f"{WRITERS[writer]} open")
    assert mode("open") & 0o044 == 0o044
    description = training(id="main").save(folder / "private") / "main/process.json"
    description.write_text(json.dumps(json.loads(description.read_text()) | {"mode": 0o600}))
    write(f"{WRITERS[writer].replace('rec', 'private', 1)} shut")
    assert {mode(path) & 0o077 for path in [folder / "shut", *folder.glob("shut/*")]} == {0}
    assert os.umask(0o022) == 0o022


def test_stdout_is_written_to_wherever_it_leads(folder):
    log = folder / "log"
    log.write_text("before\n")
    with log.open("ab") as stdout:
        arguments = [*WRITERS["speedscope"].split(), "/dev/stdout"]
        subprocess.run([*TORCHBLAME, *arguments], stdout=stdout, check=True)
    before, written = log.read_text().split("\n", 1)
    assert before == "before"
    assert json.loads(written)["profiles"]
