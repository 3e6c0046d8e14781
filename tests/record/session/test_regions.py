import asyncio
import inspect
import json
import weakref

import pytest
from harness import Project

import torchblame

PROGRAM = """\
import asyncio, json, threading, time
import torch, torchblame
from torch.utils.data import DataLoader, Dataset

spent = {}

def nap(name, seconds):
    start = time.perf_counter()
    time.sleep(seconds)
    spent[name] = spent.get(name, 0) + (time.perf_counter() - start) * 1000

def interleave(name, enter):
    '''A starts, B starts, A stops, B stops.'''
    turn = threading.Barrier(2)
    def a():
        stop = enter()
        nap(name, 0.1)
        turn.wait()
        turn.wait()
        stop()
        turn.wait()
    def b():
        turn.wait()
        stop = enter()
        turn.wait()
        turn.wait()
        nap(name, 0.3)
        stop()
    threads = [threading.Thread(target=a, name="a"), threading.Thread(target=b, name="b")]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]

shared = torchblame.region("shared")

def enter_shared():
    shared.__enter__()
    return lambda: shared.__exit__(None, None, None)

@torchblame.region("generator")
def batches():
    for _ in range(2):
        nap("generator", 0.02)
        yield

@torchblame.region("recursive")
def countdown(n):
    return n and countdown(n - 1)

async def task(seconds, region=torchblame.region("task")):
    with region:
        await asyncio.sleep(seconds)

async def tasks():
    await asyncio.gather(task(0.02), task(0.2))

class Slow(Dataset):
    def __len__(self):
        return 4
    def __getitem__(self, index):
        with torchblame.region("decode"):
            time.sleep(0.02)
        return index

def graphs(function):
    torch._dynamo.reset()
    sizes = []
    def backend(graph, inputs):
        sizes.append(len(graph.graph.nodes))
        return graph
    compiled = torch.compile(function, backend=backend)
    for _ in range(2):
        assert torch.equal(compiled(torch.ones(2)), function(torch.ones(2)))
    return sizes

def compile_all(pause):
    def plain(x):
        x = x + 1
        pause()
        return x * 2
    def block(x):
        with torchblame.region("traced"):
            x = x + 1
            pause()
            return x * 2
    def handle(x):
        span = torchblame.region("traced").start()
        x = x + 1
        pause()
        span.stop()
        return x * 2
    decorated = torchblame.region("traced")(plain)
    return [graphs(f) for f in (plain, block, handle, decorated, lambda x: decorated(x))]

import torch._dynamo
with torchblame.region("unrecorded"):
    pass
with torchblame.profile("out", schedule="all") as p:
    interleave("handle", lambda: torchblame.region("handle").start().stop)
    interleave("shared", enter_shared)
    span = torchblame.region("handed over").start()
    stopper = threading.Thread(target=span.stop)
    stopper.start(), stopper.join(), span.stop()
    for _ in batches():
        time.sleep(0.3)
    countdown(2)
    asyncio.run(tasks())
    with torch.profiler.record_function("torch's"):
        nap("torch's", 0.02)
    try:
        with torchblame.region("[bold]failed\\x1b"):
            raise KeyError
    except KeyError:
        pass
    p.step()
    late = torchblame.region("late").start()
late.stop()

with torchblame.profile("workers", schedule="all") as p:
    for _ in DataLoader(Slow(), num_workers=2, multiprocessing_context="fork"):
        p.step()

with torchblame.profile("long", schedule=torchblame.schedule(wait=3, active=2, repeat=1)) as p:
    p.step()
    with torchblame.region("epoch"):
        for _ in range(6):
            time.sleep(0.01)
            p.step()

with torchblame.profile("compiled", schedule="all"):
    whole, broken = compile_all(lambda: None), compile_all(torch._dynamo.graph_break)
print(json.dumps({"spent": spent, "whole": whole, "broken": broken}))
"""


@pytest.fixture(scope="module")
def ran(tmp_path_factory, recorder):
    project = Project(tmp_path_factory.mktemp("regions"), recorder, preloaded=True)
    project.printed = json.loads(project.python(project.write(PROGRAM)).stdout)
    project.run = torchblame.load(project.out)
    return project


def row(run, name):
    [found] = run.regions.filter(name=name).to_dicts()
    return found


@pytest.mark.parametrize("name", ["handle", "shared"])
def test_one_name_in_two_threads_gives_two_right_durations(ran, name):
    linked = next(ran.run.processes())
    spans = linked.table("spans")
    spans = spans.filter(linked.text(spans["name"]) == name).sort("start_ns")
    a, b = spans.to_dicts()
    assert a["thread"] != b["thread"]
    assert a["start_ns"] + 0.1e9 <= b["start_ns"] <= a["start_ns"] + a["dur_ns"]
    assert a["start_ns"] + a["dur_ns"] + 0.3e9 <= b["start_ns"] + b["dur_ns"]
    assert row(ran.run, name)["calls"] == 2


def test_any_thread_may_stop_a_handle_and_only_the_first_stop_counts(ran):
    assert row(ran.run, "handed over")["calls"] == 1


@pytest.mark.parametrize("name", ["generator", "torch's"])
def test_a_region_has_its_own_time_and_not_that_of_a_generators_consumer(ran, name):
    spent = ran.printed["spent"][name]
    assert spent <= row(ran.run, name)["total_ms"] < spent + 200


def test_recursion_and_tasks_are_counted_apart(ran):
    assert row(ran.run, "recursive")["calls"] == 3
    assert row(ran.run, "task")["calls"] == 2
    assert row(ran.run, "task")["total_ms"] >= 220


def test_report_by_region_shows_names_as_text(ran):
    text = ran.screen("--by", "region")
    assert "[bold]failed\\x1b" in text
    assert "unrecorded" not in text


def test_regions_in_workers(ran):
    decode = row(torchblame.load(ran.folder / "workers"), "decode")
    assert decode["calls"] == 4
    assert decode["total_ms"] >= 80


def test_a_region_around_a_whole_window_has_the_windows_time(ran):
    run = torchblame.load(ran.folder / "long")
    assert row(run, "epoch")["total_ms"] == pytest.approx(run.summary.recorded_ms, rel=0.01)


def test_regions_leave_compiled_graphs_as_they_are(ran):
    assert ran.printed["whole"] == [[4]] * 5
    assert ran.printed["broken"] == [[3, 3]] * 5


def test_a_decorated_generator_keeps_its_protocol():
    closed = []

    @torchblame.region("echo")
    def echo():
        try:
            try:
                yield (yield 1)
            except KeyError:
                yield "caught"
            return "done"
        finally:
            closed.append(True)

    assert inspect.isgeneratorfunction(echo)
    generator = echo()
    assert [next(generator), generator.send(2), generator.throw(KeyError())] == [1, 2, "caught"]
    with pytest.raises(StopIteration, match="done"):
        next(generator)
    next(generator := echo())
    generator.close()
    assert closed == [True, True]


def test_a_decorated_generator_does_not_keep_what_it_yielded():
    @torchblame.region("batches")
    def batches():
        yield {1}

    generator = batches()
    batch = weakref.ref(next(generator))
    assert batch() is None


def test_decorated_async_functions_stay_async():
    @torchblame.region("stream")
    async def stream():
        yield 1
        yield 2

    @torchblame.region("collect")
    async def collect():
        return [item async for item in stream()]

    assert inspect.isasyncgenfunction(stream) and inspect.iscoroutinefunction(collect)
    assert asyncio.run(collect()) == [1, 2]


def test_a_region_without_its_name_is_refused():
    with pytest.raises(TypeError, match="name must be a string"):
        torchblame.region(len)
