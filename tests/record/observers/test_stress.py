"""What would crash a careless observer. `make asan` runs these under AddressSanitizer."""

import pytest

pytestmark = pytest.mark.preloaded("portable")

PROGRAM = """
import os, threading, time, torch, weakref
from torch import nn

w = torch.ones(8, 8, requires_grad=True)
optimizer = torch.optim.SGD([w], lr=0)

def recurse(depth):
    return recurse(depth - 1) if depth else (w @ w).sum()  # deep

def transformed(x):
    reference = weakref.ref(x + 1)
    assert reference() is None
    return x * 2

def busy():
    layer = nn.Linear(8, 8)
    while not done.is_set():
        layer(torch.ones(4096, 8))
        time.sleep(0.001)

done = threading.Event()
for _ in range(2):
    threading.Thread(target=busy).start()

for step in range(4):
    recurse(900).backward()
    for number in range(600):
        # Each takes the address that the one before has just given up.
        exec(compile("\\nw.sin()" if number % 2 else "w.cos()", f"made{number % 2}.py", "exec"))
        (nn.Tanh() if number % 2 else nn.Sigmoid())(w)  # short-lived modules
    for _ in range(5):
        child = os.fork()
        if not child:
            torch.ones(100_000)
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
    for _ in range(20):
        thread = threading.Thread(target=lambda: w.detach().neg())
        thread.start()
        thread.join()
    layer = nn.Linear(8, 8)
    activation = layer(w)
    references = list(map(weakref.ref, [layer, activation, activation.untyped_storage()]))
    del layer, activation
    assert [reference() for reference in references] == [None] * 3
    torch.func.jvp(transformed, (w.detach(),), (w.detach(),))
    optimizer.step()
done.set()
print("survived")
"""


@pytest.fixture(scope="module")
def report(record_once):
    return record_once(PROGRAM, "--all-steps", "--shapes")


def test_forks_and_threads_leave_the_program_whole(report):
    assert report.process.stdout == "survived\n"
    assert report["steps"]["seen"] == 4


def test_a_stack_900_frames_deep(report):
    assert report.line("deep")["ops"] == 8
    assert report.line("deep")["backward_ms"] > 0


def test_reused_code_addresses_keep_their_own_lines(report):
    for name, place in [("aten::cos", ("made0.py", 1)), ("aten::sin", ("made1.py", 2))]:
        [line] = report.named("ops", name)["lines"]
        assert (line["file"], line["line"]) == place


def test_reused_module_addresses_keep_their_own_names(report):
    for root in ("Tanh", "Sigmoid"):
        assert report.module("", root)["calls"] == 4 * 300


@pytest.mark.preloaded(False)
def test_exit_with_daemon_threads_alive(either):
    report = either.record(
        """
        import threading, time, torch

        def allocate():
            torch.ones(100_000)
            while True:
                sorted(range(1000))

        for _ in range(2):
            threading.Thread(target=allocate, daemon=True).start()
        torch.ones(2)  # main
        time.sleep(0.2)
        """
    )
    assert report["complete"]
    assert report.line("main")["ops"] == 1
