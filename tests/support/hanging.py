"""Starts a job that hangs, and reads it while it does."""

import contextlib
import os
import signal
import subprocess
import time

import pytest
from harness import GLOO

from torchblame.analysis.stalls import detection
from torchblame.errors import TorchblameError
from torchblame.reading.finding import folders_at, group_families
from torchblame.reading.live import live_processes

_PATIENCE_S = 150


def ranks(count):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", count]
    return [*launcher, "--standalone", "--local-addr", "127.0.0.1"]


class HungJob:
    def __init__(self, project, process):
        self.project, self.process = project, process

    def processes(self):
        with contextlib.suppress(TorchblameError):
            if folders := folders_at(self.project.out):
                return live_processes(group_families(folders))
        return []

    def wait_until(self, is_ready):
        """`is_ready` takes the stall."""
        deadline = time.monotonic() + _PATIENCE_S
        while time.monotonic() < deadline and self.process.poll() is None:
            stall = detection.find_stall(self.processes(), time.time_ns())
            if stall and is_ready(stall):
                return
            time.sleep(0.3)
        pytest.fail((self.project.folder / "log").read_text() or "no stall was found")

    def kill(self):
        """torchrun gives each rank a session of its own."""
        for live in self.processes():
            if live.alive and live.meta.pid != self.process.pid:
                os.kill(live.meta.pid, signal.SIGKILL)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


@contextlib.contextmanager
def hung(project, source, *launcher):
    """Inside, a few seconds count as a stall, in start-up too."""
    project.write(source)
    command = [*project.interpreter, *launcher, "-m", "torchblame", "run", "--out", project.out]
    with (project.folder / "log").open("w") as log, pytest.MonkeyPatch.context() as patch:
        for limit in ("LEAST_PAUSE_NS", "LEAST_SLOW_PAUSE_NS"):
            patch.setattr(detection, limit, 3 * 10**9)
        process = subprocess.Popen(
            [*map(str, command), "train.py"],
            cwd=project.folder,
            env=project.environment(GLOO),
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        job = HungJob(project, process)
        try:
            yield job
        finally:
            job.kill()
