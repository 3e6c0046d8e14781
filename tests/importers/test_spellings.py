"""A trace that another tool has saved again reads like the original."""

import json

import pytest
from kineto_events import event, everything
from scenes import training

import torchblame
from torchblame.importers.kineto import read_traces
from torchblame.report.exports.chrome import write_perfetto


def with_numbers(value, spell):
    if isinstance(value, dict):
        return {key: with_numbers(item, spell) for key, item in value.items()}
    if isinstance(value, list):
        return [with_numbers(item, spell) for item in value]
    # A float cannot hold a time in nanoseconds since 1970.
    return spell(value) if type(value) in (int, float) and abs(value) < 2**53 else value


def with_events(trace, change):
    return json.dumps({**trace, "traceEvents": [change(event) for event in trace["traceEvents"]]})


def with_args(trace, **changes):
    def change(event):
        args = event["args"].items()
        return event | {
            "args": {k: changes.get(k.replace(" ", "_"), lambda x: x)(v) for k, v in args}
        }

    return with_events(trace, change)


NULLS = dict.fromkeys(["cat", "dur", "ts"])
ANY_TRACE = {
    "whole numbers with a point": lambda trace: json.dumps(with_numbers(trace, float)),
    "numbers as text": lambda trace: json.dumps(with_numbers(trace, str)),
    "sorted keys": lambda trace: json.dumps(trace, sort_keys=True, indent=2),
    "code fence": lambda trace: f"```json\n{json.dumps(trace)}\n```\n",
    "comments": lambda trace: f"// run 3\r\n/* {{the slow one}} */\n# [x]\n{json.dumps(trace)}",
    "null for what is absent": lambda trace: with_events(
        trace,
        lambda event: NULLS | event | {"args": event.get("args") or None},
    ),
}
KINETO = {
    "floats as text": lambda trace: json.dumps(with_numbers(trace, lambda n: str(float(n)))),
    "lists as text": lambda trace: with_args(trace, Input_Dims=json.dumps, Input_type=json.dumps),
    "values as numbers": lambda trace: with_args(trace, Concrete_Inputs=lambda _: [None, "", 2.0]),
    "the first key for shapes": lambda trace: json.dumps(trace).replace("Input Dims", "Input dims"),
    "null arguments": lambda trace: with_events(
        trace, lambda event: event | {"args": {"correlation": None, "Bytes": None} | event["args"]}
    ),
}


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "trace.json").write_text(text)
        [process] = read_traces([tmp_path / "trace.json"])
        return process.meta, {name: table.to_pylist() for name, table in process.tables.items()}

    return read


@pytest.mark.parametrize("form", ANY_TRACE | KINETO)
def test_a_trace_reads_like_its_original(read, form):
    meta, tables = read((ANY_TRACE | KINETO)[form](everything()))
    assert (meta, tables) == read(json.dumps(everything()))
    assert (meta.rank, meta.devices, meta.complete) == (1, {"cuda:0": "NVIDIA A100"}, True)
    assert tables["names"][tables["ops"][0]["shapes"]]["text"] == "[[12,1024],[1024,8],[]]"


@pytest.mark.parametrize("form", ANY_TRACE)
def test_an_export_reads_like_its_original(read, tmp_path, form):
    run = torchblame.load(training().save(tmp_path / "recording"))
    write_perfetto(run.processes(), run.metas, lambda meta: 0, tmp_path / "export.json")
    text = (tmp_path / "export.json").read_text()
    meta, tables = read(ANY_TRACE[form](json.loads(text)))
    assert (meta, tables) == read(text)
    assert tables["sources"][-1]["text"].startswith("line_1()")


def test_a_value_that_cannot_be_read_is_counted(read):
    _, tables = read(with_args(everything(), Sequence_number=lambda _: "n/a"))
    assert "repaired 2 events" in tables["notes"][0]["message"]
    assert tables["names"][tables["ops"][0]["shapes"]]["text"] == "[[12,1024],[1024,8],[]]"


def test_credentials_are_masked_as_they_come_in(read):
    secret, trace = "hunter2hunter2", everything()
    trace |= {"argv": ["train.py", "--token", secret], "environment": {"API_KEY": secret}}
    trace["traceEvents"].append(event("user_annotation", f"get s3://me:{secret}@bucket/x", 5, 1))
    assert "@bucket/x" in (found := repr(read(json.dumps(trace))))
    assert secret not in found

    meta = {"format": 1, "id": "main", "recorder": "kineto", "argv": ["x.py", "--token", secret]}
    sources = {"table": "sources", "rows": [["x.py", f'password = "{secret}"', ""]]}
    notes = [{"meta": meta, "pids": [1]}, sources]
    export = [{"ph": "M", "pid": 1, "args": {"torchblame": note}} for note in notes]
    found = repr(read(json.dumps({"torchblame": {"format": 1}, "traceEvents": export})))
    assert ("password = " in found, "--token" in found, secret in found) == (True, True, False)
