"""Traces as torch and other tools really write them, and files that are none."""

import codecs
import gzip
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from kineto_events import BASE, call, event, kernel, launch, op, step, text

from torchblame.errors import TorchblameError
from torchblame.importers.kineto import read_traces
from torchblame.importers.parsing import scanner

OPS = [op(f"aten::op{n}", 10 * n, 5) for n in range(40)]
NAMES = [entry["name"] for entry in OPS]


@pytest.fixture(params=[512, scanner.PIECE_BYTES], ids=["many-pieces", "one-piece"])
def read(request, tmp_path, monkeypatch):
    monkeypatch.setattr(scanner, "PIECE_BYTES", request.param)

    def read(data):
        path = tmp_path / "any name"
        path.write_bytes(data.encode() if isinstance(data, str) else data)
        [process] = read_traces([path])
        return process

    return read


def column(process, table, name):
    return process.tables[table][name].to_pylist()


def names(process, table="ops"):
    texts = column(process, "names", "text")
    return [texts[id] for id in column(process, table, "name")]


def notes(process):
    return dict(zip(*process.tables["notes"].to_pydict().values(), strict=True))


def error_id(read, data):
    with pytest.raises(TorchblameError) as caught:
        read(data)
    return caught.value.id


FORMS = {
    "minified": lambda: json.dumps({"traceEvents": OPS}, separators=(",", ":")),
    "tabs and CRLF": lambda: text(OPS, indent="\t").replace("\n", "\r\n"),
    "sorted keys": lambda: json.dumps({"traceEvents": OPS}, sort_keys=True),
    "bare list": lambda: json.dumps(OPS),
    "trailing comma": lambda: json.dumps(OPS)[:-1] + ",]",
    "byte-order mark": lambda: codecs.BOM_UTF8 + text(OPS).encode(),
    "UTF-16": lambda: text(OPS).encode("utf-16"),
    "gzip": lambda: gzip.compress(text(OPS).encode()),
    "gzip in two members": lambda: b"".join(
        gzip.compress(part.encode()) for part in (text(OPS)[:999], text(OPS)[999:])
    ),
    "objects after": lambda: json.dumps({"traceEvents": OPS, "x": [{"id": 0}, {"id": 1}] * 99}),
    "namesake key": lambda: text(OPS, metadata={"traceEvents": [op("aten::no", 0, 1)]}),
    "numbers as text": lambda: text([{**e, "ts": str(e["ts"]), "dur": "5"} for e in OPS]),
    "exponents": lambda: text(OPS).replace(f'"ts": {BASE},', '"ts": 1.7e15,'),
    "objects in args": lambda: text([{**e, "args": {"a": [{"id": 1}, {"ph": 2}]}} for e in OPS]),
    "no categories": lambda: json.dumps(
        [{k: v for k, v in e.items() if k != "cat"} | {"pid": "CPU functions"} for e in OPS]
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_the_same(read, form):
    process = read(FORMS[form]())
    assert names(process) == NAMES
    assert column(process, "ops", "start_ns") == [10_000 * n for n in range(40)]
    assert column(process, "ops", "dur_ns") == [5_000] * 40
    assert process.meta.complete
    assert notes(process) == {}


def test_nanoseconds_survive_in_unix_time(read):
    process = read(text(OPS[:2]).replace(f"{BASE + 10},", f"{BASE + 10}.007,"))
    assert column(process, "ops", "start_ns") == [0, 10_007]
    assert process.meta.epoch_offset_ns == BASE * 1000


@pytest.mark.parametrize("name", ["trace.json", r"C:\users\trace.json"])
def test_keys_after_the_events_count(read, name):
    after = f'"traceName": "{name}", "distributedInfo": {{"rank": 3}}, "baseTimeNanoseconds": 5.0'
    process = read(f'{{"traceEvents": {json.dumps(OPS)}, {after}}}')
    assert (process.meta.rank, process.meta.epoch_offset_ns) == (3, BASE * 1000 + 5)
    assert process.meta.complete


@pytest.mark.parametrize("file", [r"src\nets\unet.py", r"src\nets\train.py"])
def test_bare_windows_backslashes(read, file):
    process = read(text([*OPS, call("@(7): forward", 0, 9), *OPS]).replace("@", file))
    [frame] = process.tables["frames"].to_pylist()
    assert (frame["file"], frame["line"], frame["function"]) == (file, 7, "forward")


@pytest.mark.parametrize("name", ['say "hi" {a}', 'odd " quote', '{"a": "b"}, {"c": 1}', "dir\\"])
@pytest.mark.parametrize("place", [0, 20, 39])
def test_bare_quotes_spoil_no_event(read, name, place):
    process = read(text(OPS).replace(f'op{place}"', f'{name}"'))
    assert names(process) == [*NAMES[:place], f"aten::{name}", *NAMES[place + 1 :]]
    assert "repaired 1 event " in notes(process)["trace-repaired"]
    assert process.meta.complete


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_garbage_bytes_change_only_their_name(read, pack):
    data = text(OPS).encode().replace(b'op5"', b'\xff\x01"').replace(b'op6"', 'слой"'.encode())
    assert names(read(pack(data))) == [*NAMES[:5], "aten::\ufffd\x01", "aten::слой", *NAMES[7:]]


@pytest.mark.parametrize("value", ["inf", "-inf", "nan", "-nan(ind)", "NaN", "Infinity"])
def test_bare_infinities_become_unknown(read, value):
    copy = kernel("inference", 9, 3, 2, cat="gpu_memcpy", bandwidth="@", bytes=64)
    process = read(text([*OPS, copy, op("aten::lost", 0, "@"), *OPS]).replace('"@"', value))
    [row] = process.tables["kernels"].to_pylist()
    assert (row["dur_ns"], row["correlation"], row["bytes"], row["stream"]) == (2000, 9, 64, 7)
    assert names(process, "kernels") == ["inference"]
    assert "dropped 1 event " in notes(process)["trace-bad-times"]


def test_a_repaired_operator_keeps_its_arguments(read):
    args = {"Concrete Inputs": ["@"], "Input Dims": [[2, 3], []], "Sequence number": 4}
    process = read(text([event("cpu_op", "aten::x", 0, 1, args=args)]).replace("@", 'a"b'))
    assert column(process, "ops", "seq") == [4]
    assert column(process, "names", "text")[column(process, "ops", "shapes")[0]] == "[[2,3],[]]"


def test_a_cut_anywhere_keeps_the_whole_events(read):
    events = [kernel("k", n, 10 * n, 12345) for n in range(4)]
    data = json.dumps({"traceEvents": events, "baseTimeNanoseconds": 12345})
    ends = [data.index(json.dumps(entry)) + len(json.dumps(entry)) for entry in events]
    for size in [*range(ends[2] - 45, ends[2] + 8), *range(ends[3] - 3, len(data), 2)]:
        process = read(data[:size])
        assert column(process, "kernels", "dur_ns") == [12_345_000] * sum(e <= size for e in ends)
        assert not process.meta.complete
        assert process.meta.epoch_offset_ns == BASE * 1000
        assert "trace-truncated" in notes(process)


def test_a_gzip_stream_cut_short(read):
    events = [op(f"aten::op{n}", 10 * n, 5) for n in range(3000)]
    packed = gzip.compress(text(events).encode())
    process = read(packed[: len(packed) // 2])
    assert 1300 < len(names(process)) < 1700
    assert names(process) == [entry["name"] for entry in events[: len(names(process))]]
    assert not process.meta.complete


def test_lost_bytes_never_mix_two_events(read):
    data = text(OPS)
    process = read(data[: data.index(f"{BASE + 70}") + 9] + data[data.index("op9") :])
    found = dict(zip(names(process), column(process, "ops", "start_ns"), strict=True))
    assert found == {f"aten::op{n}": 10_000 * n for n in range(40) if n not in (7, 8, 9)}
    assert "trace-events-dropped" in notes(process)


def test_a_second_trace_in_the_file_is_not_passed_over_in_silence(read):
    process = read(text(OPS) + text(OPS))
    assert names(process) == NAMES
    assert "trace-extra-text" in notes(process)


def test_unstamped_and_negative_events_change_nothing(read):
    good = [*OPS, kernel("good", 1, 5, 10)]
    bad = [kernel("zero", 2, -BASE, 10), kernel("old", 3, -BASE - 5, 10), kernel("neg", 4, 5, -3)]
    process = read(text([*good, *bad, kernel("wild", 5, 10**14, 1)]))
    assert names(process, "kernels") == ["good"]
    assert process.meta.end_ns == 395_000
    assert "dropped 4 events" in notes(process)["trace-bad-times"]


def test_a_clock_that_starts_at_zero_is_valid(read):
    process = read(text([{**entry, "ts": entry["ts"] - BASE - 10} for entry in OPS]))
    assert (names(process), notes(process)) == (NAMES, {})


def test_old_and_new_categories_agree_and_unknown_ones_are_counted(read):
    new = [launch(1, 0), kernel("k", 1, 9, 4), kernel("copy", 2, 20, 4, cat="gpu_memcpy")]
    old = [
        {**entry, "cat": cat, "tid": tid}
        for entry, cat, tid in zip(
            new, ["Runtime", "Kernel", "Memcpy"], ["100", "stream 7", "stream 7"], strict=True
        )
    ]
    first, second = read(text(new)), read(text([*old, event("novel", "x", 0, 1)]))
    assert all(first.tables[table] == second.tables[table] for table in ("kernels", "launches"))
    assert "novel (1)" in notes(second)["trace-unknown-events"]


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b" \n",
        b"hello",
        b"\x89PNG\r\n",
        b"{}",
        b"[]",
        b"[1, 2]",
        b'[{"a": 1}]',
        b"\x1f\x8bno",
        b'{"traceEvents": 3}',
        b'{"traceEvents": []}',
        b'{"lr": 0.1}',
        b"[" * 100_000,
    ],
    ids=lambda data: repr(data[:20]),
)
def test_what_is_not_a_trace(read, data):
    assert error_id(read, data) == "not-a-trace"


@pytest.mark.parametrize("opening", ["[", '{"a":'])
@pytest.mark.parametrize("depth", [scanner.MAX_NESTING + 1, 1_000_000])
def test_deep_nesting_is_refused(read, opening, depth):
    nested = opening * depth + "1" + ("]" if opening == "[" else "}") * depth
    deep = event("cpu_op", "aten::deep", 0, 1, args={"x": "@"})
    assert error_id(read, text([*OPS, deep, *OPS]).replace('"@"', nested)) == "trace-too-deep"


def test_the_size_of_one_event_is_limited(read, monkeypatch):
    monkeypatch.setattr(scanner, "MAX_EVENT_BYTES", 1 << 20)
    assert len(names(read(text([*OPS, op("x" * 1_000_000, 0, 1), *OPS])))) == 81
    assert error_id(read, text([*OPS, op("x" * 1_100_000, 0, 1)])) == "trace-event-too-large"


quick = settings(
    max_examples=40,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
awkward = st.lists(st.sampled_from([*'{}[]",:\\ é\n', '"ph":', "},{", "x" * 200])).map("".join)


@quick
@given(st.lists(awkward, min_size=1, max_size=30), st.sampled_from([None, 0, 2]))
def test_valid_json_is_never_misread(read, labels, indent):
    process = read(text([op(label, n, 1) for n, label in enumerate(labels)], indent=indent))
    assert (names(process), notes(process)) == (labels, {})


@quick
@given(st.integers(30, 6000), st.integers(0, 60), st.binary(max_size=8) | awkward.map(str.encode))
def test_damage_in_one_place_is_survived(read, place, lost, junk):
    data = text([*OPS, step(1, 0, 400), *OPS]).encode()
    process = read(data[: place + 10] + junk[:50] + data[place + 10 + lost :])
    assert len(names(process)) >= 77 or not process.meta.complete
