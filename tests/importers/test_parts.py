"""A large file is read in parts by several processes, and must give the tables of one pass."""

import contextlib
import itertools
import json
import subprocess
import sys
from pathlib import Path

import pytest
from kineto_events import BASE, call, event, kernel, launch, text

import torchblame
from torchblame.importers import reading
from torchblame.importers.discovery import TraceGroup
from torchblame.importers.kineto import read_group
from torchblame.importers.parsing import files


def events():
    for n in range(60):
        args = {"Input Dims": [[n % 7]], "Concrete Inputs": [str(n % 5)], "Sequence number": n}
        yield event("cpu_op", f"aten::op{n % 11}", 10 * n, 5, tid=f"thread {n // 25}", args=args)
        yield call(f"train.py({n // 9}): f", 10 * n, 8)
        yield launch(n, 10 * n + 1, 2)
        yield kernel(f"k{n // 8}", n, 10 * n + 5, 3, stream=f"queue-{n // 40}")
        memory = {"Device Type": 1, "Device Id": n // 30, "Bytes": n}
        yield {"ph": "i", "name": "[memory]", "ts": BASE + 10 * n, "args": memory}


def spelled_out(process):
    """Ids follow the order of reading."""
    names = [*process.tables["names"]["text"].to_pylist(), None]
    threads = dict(zip(*process.tables["threads"].to_pydict().values(), strict=True))
    lookups = {"name": names, "shapes": names, "values": names, "thread": threads}
    tables = {"meta": process.meta, "notes": process.tables["notes"].to_pylist()}
    for table in ("ops", "launches", "kernels", "allocs", "samples", "frames"):
        known = lookups | ({"device": names} if table == "allocs" else {})
        tables[table] = [
            {key: known[key][value] if key in known else value for key, value in row.items()}
            for row in process.tables[table].to_pylist()
        ]
    return tables


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "PART_BYTES", 4000)

    def read(data, cores):
        (path := tmp_path / "trace.json").write_text(data)
        assert len(files._excerpts(path, 0)) >= files.FEWEST_PARTS
        [process] = read_group(TraceGroup([path]), cores=cores)
        return spelled_out(process)

    return read


@pytest.fixture
def no_pool(monkeypatch):
    def here(function, calls, _workers):
        return contextlib.nullcontext(itertools.starmap(function, calls))

    monkeypatch.setattr(files, "results_from_pool", here)


def test_parts_agree_with_one_pass(read):
    data = text([*events()]).replace("op3", 'o"p')[:-1] + ', "distributedInfo": {"rank": 4}}'
    assert read(data, cores=2) == read(data, cores=1)


def test_a_file_that_was_begun_ahead(read, no_pool, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_LEAST_BYTES_AHEAD", 0)
    monkeypatch.setattr(files, "count_cores", lambda: 2)
    whole, path = read(text([*events()]), cores=1), tmp_path / "trace.json"
    with files.parsing_ahead([path]):
        monkeypatch.setattr(reading, "parse", None)  # so that no single pass can stand in
        [process] = read_group(TraceGroup([path]))
    assert spelled_out(process) == whole


def test_the_command_reads_a_large_trace_as_load_does(tmp_path):
    padded = [{**entry, "padding": "x" * 60_000} for entry in events()]
    (path := tmp_path / "trace.json").write_text(text(padded))
    assert len(files._excerpts(path, 0)) == 2
    command = [sys.executable, "-m", "torchblame", "report", path, "--json"]
    done = subprocess.run(command, capture_output=True, check=True)
    calls = {op["name"]: op["calls"] for op in json.loads(done.stdout)["ops"]}
    assert calls == dict(torchblame.load(path).ops["name", "calls"].rows())
    assert sum(calls.values()) == 60
    assert done.stderr == b""


@pytest.mark.skipif(sys.platform != "linux", reason="names a descriptor")
def test_a_file_that_is_given_as_a_descriptor(read, tmp_path):
    whole = read(text([*events()]), cores=1)
    with open(tmp_path / "trace.json") as file:
        [process] = read_group(TraceGroup([Path(f"/dev/fd/{file.fileno()}")]), cores=2)
    assert spelled_out(process)["ops"] == whole["ops"]


def test_a_file_cut_short(read, no_pool):
    data = text([*events()])[:-700]
    assert read(data, cores=2) == read(data, cores=1)


@pytest.mark.parametrize("decoys", [[{"ph": "X"}] * 40, '}, {"ph": ' * 40])
def test_cuts_that_fall_inside_events(read, no_pool, decoys):
    data = text([{**entry, "decoys": decoys} for entry in [*events()][:100]])
    assert read(data, cores=2) == read(data, cores=1)
