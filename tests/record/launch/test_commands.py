"""`torchblame run -- COMMAND` leaves signals, the terminal and the exit status to the command."""

import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from harness import TORCHBLAME

# The wakeup descriptor gets a byte for each signal, where the handler may run once for two.
COUNTING = """
import os, signal, sys, time
near, far = os.pipe()
os.set_blocking(far, False)
signal.set_wakeup_fd(far)
for number in (signal.SIGTERM, signal.SIGINT):
    signal.signal(number, lambda *_: None)
print("ready", os.getpid(), flush=True)
arrived = os.read(near, 1)
time.sleep(0.3)
os.write(far, b"\\0")
print("arrived", list(arrived + os.read(near, 99))[:-1], input(), flush=True)
sys.exit(5)
"""

# An optimizer would import Dynamo, which takes as long as torch.
TRAINING = """
import os, sys, torch
model = torch.nn.Linear(4, 4)
def train(steps):
    for step in range(steps):
        model(torch.ones(4)).sum().backward()
        model.zero_grad()
train(9)
"""

COMMAND = [*TORCHBLAME, "run", "--out", "out", "--", sys.executable, "train.py"]


def processes_in(folder):
    """All that the job has started, as a scheduler would find them by their control group."""
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if (process / "cwd").readlink() == folder:
                yield int(process.name)
        except OSError:
            continue


@pytest.mark.parametrize("to", ["the pid", "the group", "every process"])
def test_a_signal_arrives_once(project, to):
    project.write(COUNTING)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(
        COMMAND, cwd=project.folder, text=True, start_new_session=True, **pipes
    ) as job:
        assert job.stdout.readline() == f"ready {job.pid}\n"
        targets = {"the pid": [job.pid], "the group": [-job.pid]}
        for pid in targets.get(to) or list(processes_in(project.folder)):
            os.kill(pid, signal.SIGTERM)
        printed, errors = job.communicate("typed\n", timeout=100)
    assert (printed, job.returncode) == (f"arrived [{signal.SIGTERM:d}] typed\n", 5)
    assert errors.count("[nothing-recorded]") == 1


def test_a_terminal_gives_its_ctrl_c_once_and_its_input(project):
    project.write(COUNTING)
    terminal, line = pty.openpty()
    with subprocess.Popen(
        COMMAND, cwd=project.folder, preexec_fn=lambda: os.login_tty(line)
    ) as job:
        os.close(line)
        with open(terminal, "r+b", buffering=0) as screen:
            assert screen.readline().startswith(b"ready")
            screen.write(b"\x03")
            screen.write(b"typed\n")
            while b"arrived" not in (shown := screen.readline()):
                pass
            assert b"arrived [2] typed" in shown
            assert job.wait(100) == 5


def test_the_command_inherits_nothing_of_ours(project):
    script = "grep -E '^Sig(Ign|Blk)' /proc/self/status; ls /proc/self/fd; wait; exit 3"
    plain = project.call("sh", "-c", script, status=3)
    done = project.torchblame("run", "--out", "out", "--", "sh", "-c", script, status=3)
    assert done.stdout == plain.stdout
    assert done.stderr.count("[nothing-recorded]") == 1
    assert list(project.out.iterdir()) == []


def test_a_killed_command_still_gets_its_summary(project):
    waiting = "while not glob.glob('out/*/process.json'): time.sleep(0.05)"
    project.write(f"{TRAINING}import glob, time\n{waiting}\nos.kill(os.getpid(), 9)")
    done = project.call(*COMMAND, status=-signal.SIGKILL)
    assert done.stderr.count("warning [incomplete]") == 1


def test_in_a_shell_script_the_summary_and_the_page_follow_the_training(project):
    project.write(TRAINING)
    script = f"{sys.executable} -c pass; {sys.executable} train.py; ls page.html >&2"
    done = project.torchblame("run", "--html", "page.html", "--", "sh", "-c", script)
    assert done.stderr.count("of 9 train steps") == 1
    assert done.stderr.splitlines()[-1] == "page.html"


def test_an_exec_ends_the_recording_and_a_failed_one_does_not(project):
    ending = """
open("broken", "w").close(), os.chmod("broken", 0o755)
try:
    os.execv("broken", ["broken"])
except OSError as error:
    print(error.strerror, error.__traceback__.tb_next, flush=True)
train(3)
os.execlp("echo", "echo", "replaced")
"""
    report = project.record(TRAINING + ending)
    assert report.process.stdout == "Exec format error None\nreplaced\n"
    assert (report["complete"], report["steps"]["seen"]) == (True, 12)
    assert "of 12 train steps" in report.process.stderr
    assert "[incomplete]" not in report.process.stderr


def test_a_program_that_starts_itself_again_is_summarised_once(project):
    again = "if len(sys.argv) == 1: os.execv(sys.executable, [sys.executable, 'train.py', 'again'])"
    report = project.record(TRAINING + again)
    assert (report["complete"], report["steps"]["seen"]) == (True, 18)
    assert report.process.stderr.count("train steps recorded") == 1
