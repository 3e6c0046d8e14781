import pickle

import pytest
from scenes import Scene, by_line, training
from screen_text import as_text

from torchblame.analysis.model.stages import Options
from torchblame.analysis.reduce import reduce
from torchblame.errors import TorchblameError
from torchblame.reading.loading import load, read_run
from torchblame.report.json_report import as_json
from torchblame.store.schema import TABLES


@pytest.fixture
def two_hosts(tmp_path):
    return [
        training(id=f"r{rank}", rank=rank, slow=10 * rank).save(tmp_path / f"host{rank}")
        for rank in (0, 1)
    ]


def test_ranks_give_their_mean_and_their_maximum(two_hosts):
    run = load(two_hosts)
    [fetch] = run.lines.filter(line=10).select("total_ms", "max_ms", "max_rank").rows()
    assert fetch == (14, 24, 1)
    assert (run.summary.recorded, run.summary.median_ms, run.summary.recorded_ms) == (2, 25, 50)
    assert run.step_lines.filter(line=10)["total_ms"].to_list() == [7, 7]
    assert by_line(load(two_hosts, rank=1))[10] == 24
    assert [linked.meta.id for linked in run.processes()] == ["r0", "r1"]


def test_a_parent_folder_a_process_folder_and_a_repeated_path(two_hosts):
    assert load(two_hosts[0].parent).ranks["rank"].to_list() == [0, 1]
    Scene(id="w", role="worker", parent="r1").save(two_hosts[1])
    assert [meta.id for meta in load(str(two_hosts[1] / "r1")).metas] == ["r1", "w"]
    assert load([two_hosts[0], two_hosts[0] / "r0"]).summary.seen == 2


def test_a_restarted_job_is_combined_and_says_so(tmp_path):
    training(id="first", run_id="a", complete=False).save(tmp_path)
    training(3, id="second", run_id="b").save(tmp_path)
    run = load(tmp_path)
    assert (run.summary.recorded, run.complete) == (5, False)
    assert run.warnings["id"].to_list() == ["incomplete", "several-launches"]
    assert read_run([tmp_path], Options(), process="first").warnings.is_empty()


def test_of_two_runs_the_newest_is_read_unless_one_is_chosen(tmp_path):
    training(id="first", run_id="a", series="a").save(tmp_path)
    training(3, id="second", run_id="b", series="b", epoch_offset_ns=10**12).save(tmp_path)
    newest = load(tmp_path)
    assert (newest.summary.recorded, newest.warnings["id"].to_list()) == (3, ["other-runs"])
    assert load(tmp_path, run=1).summary.recorded == 2
    assert read_run([tmp_path], Options(), run_id="a").summary.recorded == 2


def test_a_launchers_own_process_is_passed_over(tmp_path):
    launcher = Scene(id="launcher", complete=False)
    launcher.op("aten::empty", 0, 1, "1")
    launcher.step(0, 9000, found_by="run")
    launcher.save(tmp_path)
    run = load(training().save(tmp_path))
    assert (run.summary.recorded_ms, run.complete) == (40, True)


def test_with_no_path_it_is_the_newest_recording(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(TorchblameError, match="torchblame run"):
        load()
    training(3).save(tmp_path / "torchblame-runs" / "one")
    assert load().summary.seen == 3


def test_wrong_inputs_are_named(two_hosts, tmp_path):
    (tmp_path / "trace.json").write_text("[]")
    worker = Scene(id="w", role="worker", parent="gone").save(tmp_path / "lone")
    for id, arguments in {
        "no-such-path": {"path": tmp_path / "nothing"},
        "no-such-rank": {"path": two_hosts, "rank": 2},
        "no-such-stage": {"path": two_hosts, "stage": "trian"},
        "mixed-inputs": {"path": [two_hosts[0], tmp_path / "trace.json"]},
        "only-workers": {"path": worker},
    }.items():
        with pytest.raises(TorchblameError) as refusal:
            load(**arguments)
        assert refusal.value.id == id


def test_a_reduced_rank_pickles_and_does_not_grow_with_its_steps():
    few, many = (reduce(training(steps).process()) for steps in (2, 40))
    copied = pickle.loads(pickle.dumps(many))
    assert copied.on_stacks.open().costs.height == few.on_stacks.open().costs.height


def test_a_misspelt_include_is_pointed_out():
    [(id, message)] = training().run(include=("torch", "troch")).warnings.rows()
    assert (id, message.split()[1]) == ("include-unused", "troch")


@pytest.mark.parametrize("lost", [*(t for t in TABLES if t in training().rows), "everything"])
def test_a_process_that_lacks_a_table_still_reports(lost):
    scene = training(complete=False)
    for table in TABLES if lost == "everything" else [lost]:
        scene.rows.pop(table, None)
    run = scene.run()
    assert run.lines["total_ms"].sum() == pytest.approx(run.summary.recorded_ms)
    assert "warning [incomplete]" in as_text(run)
    assert b'"complete": false' in as_json(run, ["op", "line"])
