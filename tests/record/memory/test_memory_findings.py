"""Each rule about memory on a program that has its fault, and on programs that only seem to."""

import functools
import sys
import textwrap

import pytest
from harness import ROOT, Project, line_of

import torchblame
from torchblame.analysis.findings.memory import MEMORY_IDS
from torchblame.report.terminal.memory import out_of_memory_section

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

KIB, MIB = 2**10, 2**20
EXAMPLES = ROOT / "examples" / "findings" / "memory"
SAVINGS = {
    "host-memory-leak": MIB,
    "reference-cycle": 512 * KIB,
    "worker-copies": 24_000 * 4_064,
    "stale-outputs": 24 * MIB,
    "stale-gradients": 24 * MIB,
    "large-logits": 42 * MIB,
}
# The healthy programs below stand in for the others' fixed twins.
TWINS = ["worker-copies", "stale-outputs", "stale-gradients", "large-logits"]

# One import of torch for all. Each gets a fork, so that none inherits another's freed memory.
EACH = """
    import os, runpy, sys, traceback
    import torch, torchblame

    torch.optim.SGD([torch.zeros(1)])
    for command in sys.argv[1:]:
        sys.argv = command.split()
        if not os.fork():
            try:
                with torchblame.profile(out=os.path.basename("".join(sys.argv)).replace(".py", "")):
                    runpy.run_path(sys.argv[0], run_name="__main__")
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        assert os.wait()[1] == 9 * command.endswith("killed.py"), command
"""

LOOP = """
import collections, numpy, torch

model = torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range({layers})))
optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
{before}
for step in range({steps}):
    loss = model(torch.ones(4, 16)).square().mean()
    loss.backward()
    optimizer.step()
{body}
"""


def loop(before, body, steps=200, layers=1):
    body = textwrap.indent(textwrap.dedent(body).strip(), "    ")
    return LOOP.format(before=textwrap.dedent(before), body=body, steps=steps, layers=layers)


METER = """
    class Meter:
        average = 0.0

        def update(self, value):
            self.average = 0.9 * self.average + 0.1 * value  # planted

    meter = Meter()
"""
# Threads allocate, change what is being read, and fork, while the hooks go on and off.
BUSY = """
    import os, threading, tracemalloc
    log, queue, done = [], collections.deque(maxlen=500), threading.Event()

    def churn():
        while not done.wait(0.002):
            queue.extend({"array": numpy.ones(300).cumsum()} for _ in range(20))

    threads = [threading.Thread(target=churn) for _ in range(2)]
    for thread in threads:
        thread.start()
"""
BUSY_STEP = """
    log.append(numpy.ones(2**16))  # planted
    if step % 20 == 0:
        if not (child := os.fork()):
            os._exit(len([str(n) for n in range(1000)]) + int(numpy.ones(2000).sum()) - 3000)
        assert os.waitpid(child, 0)[1] == 0
    if step == 20:
        tracemalloc.start()
    if step == 40:
        assert tracemalloc.get_object_traceback(bytes(10**5))
        assert tracemalloc.get_traced_memory()[0] > 19 * 2**19
        done.set()
        for thread in threads:
            thread.join()
        tracemalloc.stop()
"""
LEAKING = {
    "strings": loop(
        "texts = []",
        """
        scratch = [f"{n:0975d}" for n in range(256)]
        texts.append([f"{n:0975d}" for n in range(256)])  # planted
        """,
    ),
    "average": loop(METER, "meter.update(loss)", steps=500, layers=32),
    "small": loop(
        "history = []",
        """
        block = torch.ones(15 * 1024)  # planted
        history.append(block)  # keeps
        """,
        steps=300,
    ),
    "busy": loop(BUSY, BUSY_STEP),
    "beside": loop(
        "log, tensors = [], collections.deque(maxlen=30)",
        """
        log.append(numpy.ones(2**16))  # planted
        tensors.append(torch.ones(2**16))
        """,
    ),
    # Its last step is in the default schedule's second window.
    "ends": loop("log = []", "log.append(torch.ones(2**20))  # planted", steps=69),
}
HEALTHY = {
    "bounded": loop(
        """
        cache, arrays, tensors = {}, collections.deque(maxlen=80), collections.deque(maxlen=80)
        with open("data.bin", "wb") as file:
            for _ in range(200):
                file.write(bytes(2**18))
        mapped = numpy.memmap("data.bin", mode="r", shape=(200, 2**18))
        """,
        """
        cache.setdefault(step % 70, numpy.ones(2**16))
        arrays.append(numpy.ones(2**15))
        tensors.append(torch.ones(2**16))
        mapped[step].max()
        """,
    ),
    "epochs": loop(
        "import gc; arrays, tensors = [], []",
        """
        arrays.append(numpy.ones(2**15))
        tensors.append(torch.ones(2**17))
        if step % 45 == 44:
            arrays.clear(), tensors.clear(), gc.collect(0)
        """,
    ),
}
KILLED = loop(
    """
    import os, time

    def own():
        _, resident, of_files = map(int, open("/proc/self/statm").read().split()[:3])
        return (resident - of_files) * os.sysconf("SC_PAGE_SIZE")

    log, limit = [], own() + 150 * 2**20
    os.environ["TORCHBLAME_MEMORY_LIMIT"] = str(limit)
    """,
    """
    log.append(numpy.ones(2**17))  # planted
    time.sleep(0.02)
    if own() > limit:
        os.kill(os.getpid(), 9)  # as the kernel does
    """,
    steps=10_000,
)


def example(rule):
    return EXAMPLES / f"{rule.replace('-', '_')}.py"


# The rest work alike on both recorders.
ON_PORTABLE = {
    "host_memory_leak",
    "reference_cycle",
    "strings",
    "small",
    "bounded",
    "beside",
    "ends",
}


@pytest.fixture(scope="module")
def recordings(tmp_path_factory, recorder):
    project = Project(tmp_path_factory.mktemp("memory"), recorder)
    texts = {**LEAKING, **HEALTHY, "killed": KILLED}
    programs = [project.write(text, f"{name}.py") for name, text in texts.items()]
    programs += map(example, SAVINGS)
    if recorder == "native":
        programs += [f"{example(rule)} --fixed" for rule in TWINS]
    else:
        programs = [path for path in programs if path.stem in ON_PORTABLE]
    project.python(project.write(EACH), *programs)

    @functools.cache
    def load(name):
        if recorder != "native" and name not in ON_PORTABLE:
            pytest.skip("the native recorder's run covers it")
        return torchblame.load(project.folder / name)

    return load


def found_in(run):
    assert "recorder-failed" not in run.warnings["id"]
    return [finding for finding in run.findings.to_dicts() if finding["id"] in MEMORY_IDS]


@pytest.mark.parametrize("rule", SAVINGS)
def test_an_example_gets_one_finding_with_its_line_and_bytes(recordings, recorder, rule):
    [found] = found_in(recordings(example(rule).stem))
    # The portable recorder sees where an array is kept, and not where it was made.
    marker = "keeps" if (rule, recorder) == ("host-memory-leak", "portable") else "planted"
    assert (found["id"], found["line"]) == (rule, line_of(example(rule).read_text(), marker))
    assert found["saving_bytes"] == pytest.approx(SAVINGS[rule], rel=0.25)
    if recorder == "native" and rule in TWINS:
        assert found_in(recordings(f"{example(rule).stem}--fixed")) == []


@pytest.mark.parametrize(
    ("name", "size"), [("strings", 258 * KIB), ("busy", 512 * KIB), ("beside", 512 * KIB)]
)
def test_objects_and_arrays_that_pile_up_are_on_their_line(recordings, name, size):
    [found] = found_in(recordings(name))
    assert (found["id"], found["line"]) == ("host-memory-leak", line_of(LEAKING[name], "planted"))
    assert found["saving_bytes"] == pytest.approx(size, rel=0.1)


def test_a_leak_is_found_in_a_run_that_ends_inside_a_window(recordings):
    [found] = found_in(recordings("ends"))
    assert (found["id"], found["line"]) == ("memory-leak", line_of(LEAKING["ends"], "planted"))
    assert found["saving_bytes"] == 4 * MIB


def test_a_workers_copies_are_in_the_hosts_curve(recordings):
    [host] = recordings("worker_copies").memory.hosts
    assert host.curve["workers_bytes"].max() == pytest.approx(SAVINGS["worker-copies"], rel=0.3)


def test_a_running_average_keeps_the_graphs(recordings):
    [found] = found_in(recordings("average"))
    assert found["line"] == line_of(LEAKING["average"], "planted")
    assert "autograd graph" in found["evidence"]
    assert "`meter.average`" in found["evidence"]


def test_small_tensors_make_the_peak_and_have_their_keeper(recordings):
    [found] = found_in(recordings("small"))
    assert (found["id"], found["line"]) == ("memory-leak", line_of(LEAKING["small"], "planted"))
    keeps = line_of(LEAKING["small"], "keeps")
    assert f"small.py:{keeps} keeps it, in `history`" in found["evidence"]
    memory = recordings("small").memory.devices["cpu"]
    assert memory.peak_bytes == pytest.approx(300 * 60 * KIB, rel=0.1)
    assert memory.peak_at.step > 270


@pytest.mark.parametrize("name", HEALTHY)
def test_what_fills_and_stops_is_not_reported(recordings, name):
    assert found_in(recordings(name)) == []


def test_after_a_kill_near_the_limit_the_report_says_what_grew(recordings):
    run, planted = recordings("killed"), line_of(KILLED, "planted")
    [host] = run.memory.hosts
    assert host.killed
    assert host.leaks.select("line", "kind").rows() == [(planted, "numpy")]
    shown = "\n".join(line.plain for line in out_of_memory_section(run, 80))
    assert "Killed, most likely for memory" in shown
    assert f"NumPy arrays  killed.py:{planted}" in shown
