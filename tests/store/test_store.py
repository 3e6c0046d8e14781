"""The reader and the writer, across versions and damage."""

import json
import stat

import pyarrow as pa
import pytest
from scenes import ns, training

from torchblame.store import tables, writer
from torchblame.store.meta import ProcessMeta
from torchblame.store.reader import Stored, read_process
from torchblame.store.schema import NONE, TABLES
from torchblame.store.tables import batch_from_rows
from torchblame.store.writer import ProcessWriter

META = ProcessMeta(id="main", recorder="native")


def write_seconds(folder, seconds):
    """One write for each second, with a sample that lasts half of it."""
    out = ProcessWriter(folder)
    step = training(1).rows["steps"]
    for second in range(seconds):
        rows = {"samples": [(1, ns(1000 * second), ns(500), second)], "steps": step}
        out.write(out.encode({t: [batch_from_rows(t, r)] for t, r in rows.items()}), META)
    return out


def stacks_between(folder, start_ms, end_ms):
    chunks = Stored(folder).chunks("samples", ns(start_ms), ns(end_ms))
    return pa.concat_tables(chunks)["stack"].to_pylist()


def test_a_stretch_of_time_is_read_without_the_rest(tmp_path):
    write_seconds(tmp_path, 10)
    assert stacks_between(tmp_path, 3400, 5100) == [3, 4, 5]
    assert Stored(tmp_path).extent("samples") == (10, 0, ns(9500))


def test_a_log_without_an_index_gives_the_same_stretch(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(writer, "EVENT_TABLES", {})
        write_seconds(tmp_path, 10)
    assert stacks_between(tmp_path, 3400, 5100) == [3, 4, 5]


@pytest.mark.parametrize(
    ("sound", "damaged"), [("3000000000", "3000000001"), ("samples", "simple")]
)
def test_a_damaged_line_of_the_log_ends_the_recording(tmp_path, sound, damaged):
    write_seconds(tmp_path, 10)
    lines = (tmp_path / "writes.jsonl").read_text().splitlines(keepends=True)
    lines[3] = lines[3].replace(sound, damaged)
    (tmp_path / "writes.jsonl").write_text("".join(lines))
    found = read_process(tmp_path).tables
    assert found["samples"]["stack"].to_pylist() == [0, 1, 2]
    assert found["notes"]["id"].to_pylist() == ["recording-damaged"]


def test_other_versions_tables_and_columns(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(TABLES, "weather", {"degrees": "int32"})
        patch.setitem(TABLES, "modules", {"colour": "string", "path": "string"})
        patch.setattr(tables, "arrow_schema", tables.arrow_schema.__wrapped__)
        patch.setattr(writer, "arrow_schema", tables.arrow_schema)
        rows = {"weather": [(20,)], "modules": [("red", "head")]}
        out = ProcessWriter(tmp_path)
        out.write(out.encode({t: [batch_from_rows(t, r)] for t, r in rows.items()}), META)
    meta = json.loads((tmp_path / "process.json").read_text())
    (tmp_path / "process.json").write_text(json.dumps(meta | {"mood": "fine"}))
    found = read_process(tmp_path).tables
    assert found["modules"].to_pylist() == [{"id": NONE, "root": "", "path": "head", "class": ""}]
    assert "weather" not in found and not found["notes"].num_rows


def test_restricting_reaches_present_and_future_files(tmp_path):
    out = write_seconds(tmp_path, 1)
    out.restrict(0o440)
    out.restrict(0o400)
    out.restrict(0o644)
    out.write(out.encode({"notes": [batch_from_rows("notes", [("id", "text")])]}), META)
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()} == {0o600}
    assert read_process(tmp_path).meta.mode == 0o600


@pytest.mark.parametrize("masks_when_writing", [True, False])
def test_credentials_are_masked_at_the_latest_when_read(tmp_path, monkeypatch, masks_when_writing):
    scene = training(argv=["train.py", "--token", "hunter2hunter2"])
    scene.texts["train.py"] = 'password = "hunter2hunter2"\n'
    if not masks_when_writing:
        monkeypatch.setattr(writer, "masked_rows", lambda table, rows: rows)
        monkeypatch.setattr(writer, "masked_meta", lambda meta: meta)
    folder = scene.save(tmp_path) / "main"
    meta = json.loads((folder / "process.json").read_text())
    (folder / "process.json").write_text(json.dumps(meta | {"masked": masks_when_writing}))
    stored = pa.ipc.open_stream(folder / "sources.arrows").read_all().to_pylist()
    assert ("hunter2" in str(meta), "hunter2" in str(stored)) == (not masks_when_writing,) * 2
    read = read_process(folder)
    assert "hunter2" not in str([read.meta, read.tables["sources"].to_pylist()])
