"""What goes into the page, and that it stays small."""

import os

import kineto_events as kineto
import pytest
from scenes import Scene, training, training_step

import torchblame
from torchblame.analysis.merge import merge
from torchblame.analysis.reduce import reduce
from torchblame.errors import TorchblameError
from torchblame.report.file_names import short_names
from torchblame.report.html import write_html
from torchblame.report.html.document import document
from torchblame.report.html.payload import report_payload


def test_ten_thousand_steps_are_thinned_without_losing_a_spike():
    scene, start = Scene(), 0
    training_step(scene)
    for step in range(10_000):
        length = {6_543: 500, 7_001: 1}.get(step, 20)
        scene.step(start, start + length, observed=step == 0, recorded=step == 0)
        start += length
    history = report_payload(scene.run())["history"]
    times = dict(zip(history["step"], history["ms"], strict=True))
    assert (times[6_543], times[7_001], times[9_999]) == (500, 1, 20)
    assert len(times) < 2_000


def test_a_huge_program_fits_and_keeps_its_costliest_parts(tmp_path):
    scene, count = Scene(), 30_000
    for file in range(30):
        scene.texts[f"f{file}.py"] = f"call({'x, ' * 60})\n" * 1_000
    for index in range(count):
        stack = f"f{index % 30}.py:{index // 30 + 1}:main @layer{index % 7_000}"
        scene.op(f"op{index % 3_000}_{'n' * 200}", index, index + 0.5, stack)
    scene.op("planted", count, count + 100, "7")
    scene.step(0, count + 100)
    payload = report_payload(torchblame.load(scene.save(tmp_path)))

    assert len(document(payload).encode()) < 5_000_000
    top = payload["lines"][0]
    assert (payload["files"][top["file"]]["name"], top["line"]) == ("train.py", 7)
    assert "planted" in payload["timeline"]["names"]
    assert payload["timeline"]["left_out"] > 0
    assert "page-trimmed" in [warning["id"] for warning in payload["warnings"]]
    flame = payload["flame"]
    assert flame["ms"][0] == pytest.approx(count + 100, rel=1e-4)
    assert all(0 <= parent < id for id, parent in enumerate(flame["parent"]) if id)
    for line in payload["lines"]:
        stretches = payload["files"][line["file"]]["text"]
        assert any(0 <= line["line"] - first <= text.count("\n") for first, text in stretches)


def test_the_largest_corpus_trace_fits(corpus):
    payload = report_payload(torchblame.load(corpus / "ddp_v100_memory"))
    assert len(document(payload).encode()) < 5_000_000
    assert payload["memory"][0]["device"] == "cuda:1"
    assert any(track["stream"] for track in payload["timeline"]["tracks"])


def test_a_callee_counts_all_below_it_once():
    scene = Scene()
    scene.op("aten::mm", 0, 4, "1 2 3")
    scene.op("aten::mm", 4, 6, "1 2 2 2 3")
    scene.op("aten::mm", 6, 7, "1 2")
    scene.step(0, 7)
    lines = report_payload(scene.run())["lines"]
    callees = {
        line["line"]: {lines[each["other"]]["line"]: each["ms"] for each in line["callees"]}
        for line in lines
    }
    assert callees == {1: {2: 7}, 2: {3: 6, 2: 2}, 3: {}}


def test_an_idle_helper_thread_is_not_the_first_line():
    scene = training()
    scene.python(0, 40, "50", thread=2)
    lines = report_payload(scene.run())["lines"]
    assert lines[0]["line"] == 4
    [idle] = [line for line in lines if line["line"] == 50]
    assert idle["beside"] and idle["beside_ms"] > lines[0]["total_ms"]
    assert idle["total_ms"] is None


def test_a_page_never_replaces_the_trace_that_it_is_of(project):
    trace = kineto.write(project.folder / "trace.json", [kineto.op("aten::mm", 0, 50)])
    done = project.torchblame("report", trace, "--html", "trace.json", status=2)
    assert "[output-is-input]" in done.stderr
    assert "traceEvents" in trace.read_text()


def test_the_timeline_is_of_the_median_step_on_every_rank(tmp_path):
    for rank in (0, 1):
        scene, start = Scene(id=f"r{rank}", rank=rank, epoch_offset_ns=rank * 1_000_000), 0
        for slow in (9, 0, 4):
            training_step(scene, start, slow)
            scene.step(start, start + 20 + slow)
            start += 20 + slow
        scene.save(tmp_path)
    timeline = report_payload(torchblame.load(tmp_path))["timeline"]
    assert (timeline["step"], timeline["ms"]) == (2, 25)
    assert {track["group"] for track in timeline["tracks"]} == {"Rank 0", "Rank 1"}


def test_an_input_that_cannot_be_read_again_loses_only_the_timeline():
    def gone():
        raise TorchblameError("not-a-trace", "it is empty")

    payload = report_payload(merge([reduce(training().process())], gone))
    assert payload["timeline"] is None
    assert payload["lines"][0]["total_ms"] == 16


def test_files_of_one_name_are_told_apart():
    paths = ["/a/net/model.py", "/a/head/model.py", "C:\\b\\train.py", "/a/net/__init__.py"]
    names = ["net/model.py", "head/model.py", "train.py", "net/__init__.py"]
    assert short_names(paths) == dict(zip(paths, names, strict=True))


def test_a_page_that_cannot_be_written_is_one_message(tmp_path):
    with pytest.raises(TorchblameError, match="Choose another path") as raised:
        write_html(training().run(), tmp_path)
    assert raised.value.id == "output-exists"
    assert os.listdir(tmp_path) == []


def test_a_long_recorded_step_names_the_line_that_made_it_so():
    scene, start = Scene(), 0
    for slow in (0, 0, 90, 0, 0):
        training_step(scene, start, slow)
        scene.step(start, start + 20 + slow)
        start += 20 + slow
    payload = report_payload(scene.run())
    [spike] = payload["history"]["spikes"]
    assert (spike["step"], spike["line_ms"], payload["lines"][spike["line"]]["line"]) == (2, 92, 10)


def test_the_timeline_names_the_ranks_that_it_has_no_room_for(tmp_path, monkeypatch):
    monkeypatch.setattr("torchblame.analysis.time.timeline.MOST_PROCESSES", 2)
    for rank in range(3):
        training(steps=1, id=f"r{rank}", rank=rank).save(tmp_path)
    assert report_payload(torchblame.load(tmp_path))["timeline"]["ranks_left_out"] == [2]
