"""What is peculiar to the portable recorder. The behavioural tests run on both."""

import json
import math

import pytest
from harness import Project

from torchblame.record.device.kineto.clock import Clock
from torchblame.record.observers.portable.operators import (
    BACKWARD_SCOPE,
    SCRIPT_SCOPE,
    Event,
    ScriptPlace,
    count_nodes,
)
from torchblame.record.observers.portable.script import realign


@pytest.fixture
def portable(tmp_path):
    return Project(tmp_path, "portable", preloaded=True)


PROGRAM = """
import json, os, sys, time, torch
from torch.profiler import record_function

@torch.jit.script
def scripted(x):
    with record_function("scripted"):
        return x + 1

w = torch.ones(4, requires_grad=True)
optimizer = torch.optim.SGD([w], lr=0)
old, traced = [], []
data = torch.ones(130, 4)
loader = torch.utils.data.DataLoader(data, num_workers=1, multiprocessing_context="fork")
for batch in loader:
    old = [torch.ones(1) for _ in range(600)]  # replaced
    with record_function("around the step's end"):
        (scripted(batch) * w).sum().backward()
        optimizer.step()
        time.sleep(0.005)
    traced.append(torch.autograd._profiler_enabled() or bool(sys.gettrace() or sys.getprofile()))
print(json.dumps({"traced": traced, "variables": list(os.environ)}))
"""


@pytest.fixture(scope="module")
def fallen_back(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("run"), "auto")
    no_compiler = {"CXX": "no-such-compiler", "TORCHBLAME_CACHE": "cache"}
    return project.record(PROGRAM, env={**no_compiler, "TMPDIR": str(project.folder)})


def test_without_a_compiler_it_takes_over_with_one_warning(fallen_back):
    assert fallen_back["recorder"] == "portable"
    [warning] = [w for w in fallen_back["warnings"] if w["id"] == "portable-recorder"]
    assert "no-such-compiler" in warning["message"]
    assert fallen_back.process.stderr.count("[portable-recorder]") == 1


def test_torch_logs_nothing_on_our_account(fallen_back):
    assert fallen_back["steps"]["recorded"] >= 8
    for noise in ("unknown size", "USDT", "STAGE", ".cpp"):
        assert noise not in fallen_back.process.stderr


def test_nothing_runs_between_windows(fallen_back):
    seen = json.loads(fallen_back.process.stdout)
    assert all(seen["traced"][:6])
    recorded = fallen_back["steps"]["recorded"]
    later_windows = math.ceil((recorded - 5) / 3)
    assert sum(seen["traced"]) <= 2 + recorded + 2 * later_windows < 40
    assert "KINETO_LOG_LEVEL" not in seen["variables"]


def test_a_range_keeps_its_length_across_the_profilers_restart(fallen_back):
    region = fallen_back.named("regions", "around the step's end")
    recorded = fallen_back["steps"]["recorded"]
    assert region["calls"] == pytest.approx(recorded, abs=3)  # each window's edge cuts one
    assert region["total_ms"] > 5 * (recorded - 3)


def test_frees_of_blocks_from_between_windows_are_not_believed(fallen_back):
    assert fallen_back.per_step("replaced", "alloc_bytes") == 600 * 4
    assert not fallen_back.line("replaced")["growth_bytes"]


def test_one_long_step_is_taken_in_pieces_and_loses_nothing(portable):
    report = portable.record(
        """
        import time, torch
        from torchblame.record.observers.portable import observer, profilers
        observer._PIECE_MOVES = 500
        pulse_ns, observer._PULSE_NS = observer._PULSE_NS, 0
        time.sleep(2 * pulse_ns / 1e9)  # the first check was set with the usual pulse
        pieces, finish = [], profilers.KinetoRun.finish
        profilers.KinetoRun.finish = lambda run: pieces.append(finish(run)) or pieces[-1]

        class Double(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x * 2)
            backward = staticmethod(lambda ctx, gradient: gradient * 2)

        w = torch.ones(1, requires_grad=True)
        total = w
        for _ in range(1500):
            total = total + Double.apply(w)  # forward
        total.backward()  # backward
        print(len(pieces), sorted(len(piece.events) for piece in pieces)[-2])  # backward is whole
        """,
        "--all-steps",
    )
    pieces, largest = map(int, report.process.stdout.split())
    assert pieces > 10
    assert largest < 4000
    assert report.named("ops", "Double")["calls"] == 1500
    assert report.line("backward")["backward_ms"] < 0.02 * report.line("forward")["backward_ms"]


def test_a_loop_on_another_thread_and_a_forked_trainer(portable):
    report = portable.record(
        """
        import multiprocessing, sys, threading, torch

        def train():
            w = torch.ones(4, 4, requires_grad=True)
            optimizer = torch.optim.SGD([w], lr=0)
            for _ in range(10):
                torch.mm(w, w).sum().backward()  # product
                optimizer.step()

        def child():
            thread = threading.Thread(target=train)
            thread.start()
            thread.join()
            for _ in range(3):
                pass
            sys.exit(torch.autograd._profiler_enabled())

        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join()
        sys.exit(process.exitcode)
        """
    )
    assert report.named("ops", "MmBackward0")["calls"] == 5
    assert report.line("product")["backward_ms"] > 0
    assert "Leaked" not in report.process.stderr


def test_it_needs_no_fork_proc_or_signal(tmp_path):
    project = Project(tmp_path, "auto")
    project.write(
        """
        import os, signal, sys, sysconfig, torch, torch._dynamo, pyarrow, msgspec
        sysconfig.get_config_vars()
        for name in "fork register_at_fork sched_getaffinity sysconf geteuid pread".split():
            delattr(os, name)
        for name in ("SIGUSR1", "SIGKILL", "SIGCHLD", "SIGHUP", "pthread_sigmask"):
            delattr(signal, name)
        sys.modules.update(fcntl=None, resource=None, pwd=None, grp=None)
        sys.platform = "darwin"

        def refuse_proc(event, arguments):
            if event == "open" and str(arguments[0]).startswith("/proc"):
                raise FileNotFoundError(arguments[0])

        sys.addaudithook(refuse_proc)
        import torchblame
        older = torch.ones(1 << 20)
        w = torch.ones(4, 4, requires_grad=True)
        optimizer = torch.optim.SGD([w], lr=0)
        with torchblame.profile("out", shapes=True):
            for _ in range(8):
                torch.mm(w, w).sum().backward()  # product
                optimizer.step()
        """
    )
    assert "Linux only" in project.python("train.py").stderr
    report = project.report()
    assert report.line("product")["backward_ms"] > 0
    assert report.named("ops", "aten::mm")["flops"] == 5 * 3 * 2 * 4**3
    assert report["memory"]["cpu"]["peak_bytes"] == pytest.approx(4 << 20, abs=1000)


def event(name, start, end, seq=-1, scope=0):
    return Event(name, scope, 1, start, end, seq, 1)


def test_the_last_operator_to_carry_a_number_made_that_node():
    events = [
        event("needs no gradient", 0, 1, seq=5),
        event("makes two nodes", 2, 3, seq=5),
        event("needs none either", 4, 5, seq=7),
        event("forward", 6, 10, scope=SCRIPT_SCOPE),
        event("in the graph", 7, 8, seq=8),
        event("sum", 11, 12, seq=8),
        event("DifferentiableGraphBackward", 13, 14, seq=7, scope=BACKWARD_SCOPE),
    ]
    count_nodes(events, thread=1, next_seq=9)
    made = {e.name: (e.seq, e.seq_count) for e in events if e.seq_count}
    assert made == {"makes two nodes": (5, 2), "forward": (7, 1), "sum": (8, 1)}


@pytest.mark.parametrize(("given", "expected"), [(1, 2), (2, 2), (3, None)])
def test_script_frames_go_to_the_operator_inside_the_script_or_nowhere(given, expected):
    events = [
        event("node", 0, 1, scope=BACKWARD_SCOPE),
        event("forward", 2, 5, scope=SCRIPT_SCOPE),
        event("inside", 3, 4),
        event("after", 6, 7),
    ]
    place = events[given].script = ScriptPlace(("a.py(1): forward",), "")
    realign(events)
    assert [e.script for e in events] == [place if i == expected else None for i in range(4)]


def test_the_clock_trusts_the_narrowest_probes():
    ranges = [(0, 900), (1000, 1010), (1100, 1500), (5000, 5400), (5500, 5900), (6000, 6010)]
    clock = Clock.from_probes(ranges, [0, 50, 0, 0, 0, 10_050])
    assert [clock(1005), clock(2005), clock(6005)] == [50, 2050, 10_050]
