import pytest
from scenes import Scene, by_key, by_line

from torchblame.store.schema import SpanKind


def test_a_long_gap_is_divided_among_its_samples_and_clipped_at_its_edges():
    scene = Scene()
    scene.op("aten::mm", 0, 10, "1")
    scene.sample(19, "2", since=19)
    scene.sample(31, "3", since=12)
    scene.op("aten::mm", 40, 41, "4")
    scene.step(0, 46)
    assert by_line(scene.run(), "python_ms") == {2: 15, 3: 15, "(unexplained)": 5}


def test_short_gaps_share_their_exact_total():
    scene = Scene()
    for index in range(40):
        scene.op("aten::add", index, index + 0.75, "1")
    for index, line in enumerate("2223"):
        scene.sample(index + 0.9, line)
    scene.step(0, 40)
    lines = by_line(scene.run())
    assert lines.pop("(unexplained)") == 0.25  # after the last operator
    assert lines == pytest.approx({1: 30, 2: 7.3125, 3: 2.4375}, abs=0.001)


def test_uneven_sampling_moves_no_time_between_distant_lines():
    scene = Scene()
    for start in range(0, 40, 4):
        scene.op("aten::add", start, start + 1, "1")
        scene.op("aten::add", start + 2, start + 3, "3")
        scene.sample(start + 1.5, "2")
    scene.sample(3.5, "4")
    scene.op("aten::add", 40, 41, "1")
    scene.step(0, 41)
    assert by_line(scene.run(), "python_ms") == {2: 10, 4: 10}


def test_one_sample_in_short_operators_stands_for_them_all_but_takes_no_more_than_they_have():
    scene = Scene()
    for index in range(20):
        scene.op("Custom", index / 10, (index + 1) / 10, "1")
    scene.sample(0.05, "1 2")
    scene.step(0, 2)
    assert by_line(scene.run()) == {1: 1, 2: 1}
    scene.sample(1.05, "1 2", since=5)
    assert by_line(scene.run()) == {2: 2}


def test_traced_intervals_are_exact_and_give_operators_their_stacks():
    scene = Scene(lines="traced")
    scene.python(0, 0.7, "1")
    scene.python(0.7, 1, "2")
    scene.op("aten::mm", 0.1, 0.6)
    scene.step(0, 1.5)
    run = scene.run()
    assert by_line(run, "op_ms") == {1: 0.5}
    assert by_line(run, "python_ms") == {1: 0.2, 2: 0.3, "(unexplained)": 0.5}


def test_other_threads_count_while_they_live_and_idle_helpers_not_at_all():
    scene = Scene()
    scene.python(0, 50, "1")
    scene.python(10, 20, "2", thread=5)
    scene.python(0, 50, "tqdm/monitor.py:1:run", thread=6)
    scene.rows["threads"].append((5, "writer"))
    scene.step(0, 50)
    rows = scene.run().lines.select("line", "thread", "loop", "python_ms").rows()
    assert rows == [(1, "MainThread", True, 50), (2, "writer", False, 10)]


def test_a_short_lived_thread_is_not_charged_for_the_rest_of_the_step():
    scene = Scene()
    scene.span("work", 1, 2.5, SpanKind.REGION, thread=5)
    scene.sample(1.5, "2", thread=5)
    scene.step(0, 100)
    assert scene.run().lines.filter(loop=False)["line", "total_ms"].rows() == [(2, 1.5)]


def test_threads_that_are_made_anew_share_their_rows():
    scene = Scene()
    for thread in (5, 6):
        scene.op("aten::mm", thread, thread + 1, "2", thread=thread)
        scene.rows["threads"].append((thread, f"Thread-{thread} (load)"))
    scene.step(0, 10)
    assert scene.run().lines.filter(line=2)["thread", "op_ms"].rows() == [("Thread (load)", 2)]


def test_compiling_and_our_own_work_are_on_no_line():
    scene = Scene()
    scene.op("Torch-Compiled Region: 0/0", 0, 10, "1")
    scene.span("compile", 2, 9, SpanKind.COMPILE, "1")
    scene.span("census", 10, 13, SpanKind.OWN)
    scene.op("aten::detach", 11, 12, "2")
    scene.python(13, 17, "3 torch/_dynamo/convert_frame.py:1:__call__")
    scene.python(17, 19, "3 torchblame/record/session.py:1:step")
    scene.step(0, 19)
    run = scene.run()
    assert by_line(run) == {1: 3, "(compiling)": 11, "(profiler)": 5}
    assert run.ops["name"].to_list() == ["Torch-Compiled Region: 0/0"]
    assert by_key(run.phases, "name", "total_ms") == {"forward": 3, "other": 16}


def worker(id, key, batches, ms):
    scene = Scene(id=id, role="worker", parent="main")
    forked = "10 torch/utils/data/_utils/worker.py:1:_worker_loop"
    for start in range(1000, 1000 + 100 * batches, 100):
        scene.span("Data", start, start + ms, SpanKind.FETCH, key=key)
        scene.span("decode", start, start + 2, SpanKind.REGION)
        scene.python(start, start + ms, f"{forked} 30")
        scene.python(start + ms, start + 100, f"{forked} stdlib/queue.py:1:get")
    return scene


@pytest.mark.parametrize("key", [7, 8])
def test_the_workers_mean_batch_stands_for_each_batch_that_the_loop_fetched(key):
    scene = Scene()
    for start in (0, 10, 20):
        scene.span("", start, start + 1, SpanKind.FETCH, key=7)
        scene.span("Data", start + 1, start + 10, SpanKind.FETCH, key=7)
        scene.step(start, start + 10, recorded=start > 0)
    run = scene.run([worker("a", key, batches=3, ms=10), worker("b", key, batches=1, ms=30)])
    assert by_line(run, "inclusive_ms", "worker") == {30: 2 * 15}
    assert run.verdict.endswith("the workers' costliest line is train.py:30.")
    assert run.regions.rows() == [("decode", 2, 4)]
    assert run.warnings.is_empty()
    assert scene.run().warnings["id"].to_list() == ["workers-silent"]
