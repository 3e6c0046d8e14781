"""The pool's processes give their results in order, and never outlast or hold up their parent."""

import os
import signal
import subprocess
import sys

import pytest

from torchblame.errors import TorchblameError
from torchblame.importers.pool import results_from_pool

# Once a result has come, the first worker sleeps and the second is halfway through sending one.
PROGRAM = """\
import multiprocessing, sys, time
from torchblame.errors import TorchblameError
from torchblame.importers.pool import results_from_pool

calls = [("0",), ("bytes(10**7)",), ("__import__('time').sleep(600)",)]
try:
    with results_from_pool(eval, calls, 2) as results:
        next(results)
        time.sleep(0.3)
        print(*(child.pid for child in multiprocessing.active_children()), flush=True)
        sys.stdin.read()
        list(results)
except (KeyboardInterrupt, TorchblameError) as error:
    print(getattr(error, "id", "interrupted"))
"""


def test_results_and_errors_come_in_order():
    with results_from_pool(int, [("1",), ("2",), ("3",), ("four",)], 2) as results:
        assert [next(results) for _ in range(3)] == [1, 2, 3]
        with pytest.raises(ValueError, match="four"):
            next(results)


def test_a_worker_that_dies_gets_one_message():
    with results_from_pool(os._exit, [(1,)], 1) as results, pytest.raises(TorchblameError) as died:
        next(results)
    assert died.value.id == "worker-died"


@pytest.mark.skipif(sys.platform != "linux", reason="signals a group")
@pytest.mark.parametrize(
    ("mishap", "said"), [("ctrl-c", "interrupted"), ("killed", ""), ("no memory", "worker-died")]
)
def test_no_process_is_left_and_none_hangs(mishap, said):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-c", PROGRAM]
    with subprocess.Popen(command, text=True, start_new_session=True, **pipes) as parent:
        workers = list(map(int, parent.stdout.readline().split()))
        assert len(workers) == 2
        if mishap == "ctrl-c":
            os.killpg(parent.pid, signal.SIGINT)
        else:
            for pid in [parent.pid] if mishap == "killed" else workers:
                os.kill(pid, signal.SIGKILL)
        out, errors = parent.communicate(timeout=60)  # the workers hold these pipes too
    assert (out.strip(), errors) == (said, "")
