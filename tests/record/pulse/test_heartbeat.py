"""A job that hangs, and is then killed."""

import os
import signal
import subprocess
import sys
import time

import pytest
from harness import TORCHBLAME, Project, line_of

from torchblame.store.live import meta_from_heartbeat, read_live

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc, and kills a group")

PROGRAM = """\
import ctypes, sys, threading, time, torch

class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 100
    def __getitem__(self, index):
        if index == 13:
            time.sleep(600)  # worker
        return torch.ones(4)

def turn():
    while True:
        time.sleep(0.03)
        time.sleep(0.03)

weight = torch.ones(4, requires_grad=True)
optimizer = torch.optim.SGD([weight], lr=0)
loader = torch.utils.data.DataLoader(Data(), num_workers=1, multiprocessing_context="fork")
for step, batch in enumerate(loader):
    time.sleep(0.5 if step == 8 else 0)
    if step == 12:
        threading.Thread(target=turn, daemon=True).start()
        time.sleep(0.1)
        # A call through PyDLL keeps the GIL.
        (ctypes.PyDLL if sys.argv[1] == "native" else ctypes.CDLL)(None).sleep(600)  # stuck
    (weight * batch).sum().backward()
    optimizer.step()
"""


def read_heartbeats(recording):
    """The rank's, and then its workers'."""
    for folder in recording.glob("main-*"):
        if meta := meta_from_heartbeat(folder):
            live = read_live(folder, meta)
            return [live.beat, *live.workers]
    return []


@pytest.fixture(scope="module")
def heartbeats(tmp_path_factory, recorder):
    project = Project(tmp_path_factory.mktemp("run"), recorder)
    project.write(PROGRAM)
    command = [*TORCHBLAME, "run", "--out", project.out, "train.py", recorder]
    options = {"cwd": project.folder, "env": project.environment(), "start_new_session": True}
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, **options) as job:
        try:
            deadline = time.monotonic() + 60
            while time.monotonic() < deadline and job.poll() is None:
                beats = read_heartbeats(project.out)
                still = [b.steps >= 12 and b.loop and b.loop.unchanged_ns > 1e9 for b in beats]
                if still == [True, True]:
                    break
                time.sleep(0.2)
        finally:
            os.killpg(job.pid, signal.SIGKILL)
    return read_heartbeats(project.out)


def test_the_rank_says_where_it_is_stuck_and_how_far_it_came(heartbeats):
    main = heartbeats[0]
    assert (main.process.role, main.stage, main.steps) == ("main", "train", 12)
    frame = main.loop.stack[-1]
    assert (os.path.basename(frame.file), frame.line) == ("train.py", line_of(PROGRAM, "stuck"))
    assert 1e9 < frame.unchanged_ns <= main.wall_ns - main.last_step_wall_ns + 1e8
    assert main.longest_pause_ns >= 0.5e9
    assert main.resident_bytes > 50 << 20
    assert abs(main.wall_ns - time.time_ns()) < 200e9


def test_another_thread_is_seen_to_move_only_if_it_can(heartbeats):
    main = heartbeats[0]
    [turning] = [t for t in main.threads if any(frame.function == "turn" for frame in t.stack)]
    assert (turning.unchanged_ns > 0.9e9) == (main.process.recorder == "native")
    assert turning.stack[0].unchanged_ns > 0.9e9


def test_the_worker_says_where_it_is_stuck(heartbeats):
    main, worker = heartbeats
    assert (worker.process.id, worker.process.worker) == (main.process.id, 0)
    assert (worker.stage, worker.steps) == ("fetching", 13)
    assert worker.loop.stack[-1].line == line_of(PROGRAM, "worker")
