"""`torchblame run` is invisible to the program."""

import os
import signal
import subprocess
import sys

import pytest
from harness import TORCHBLAME, Project

INTROSPECTING = """
import atexit, multiprocessing, os, pickle, sys
os.environ["OMP_NUM_THREADS"] = "2"
print("torch" in sys.modules, "numpy" in sys.modules)
import torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)
        self.relu = torch.nn.ReLU(inplace=True)

    def forward(self, x):
        out = self.relu(self.first(x))
        out = self.second(torch.nn.functional.dropout(out))
        out += x
        return out

class Numbers(torch.utils.data.Dataset):
    def __len__(self):
        return 48

    def __getitem__(self, index):
        return torch.randn(8) + index

if __name__ == "__main__":
    main = sys.modules["__main__"]
    print(sys.argv, sys.path, __file__, __spec__ and __spec__.name, __package__)
    print(vars(main) is globals(), sorted(globals()), sys.stdin.read(), torch.get_num_threads())
    multiprocessing.set_start_method("spawn")
    torch.manual_seed(0)
    model = Net()
    atexit.register(lambda: print(type(pickle.loads(pickle.dumps(model))).__name__))
    optimizer = torch.optim.Adam(model.parameters())
    for batch in torch.utils.data.DataLoader(Numbers(), 4, shuffle=True, num_workers=1):
        optimizer.zero_grad()
        loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
        print(loss.item().hex(), model.first.weight.grad.sum().item().hex())
    print([(m._forward_hooks, m._forward_pre_hooks, len(vars(m))) for m in model.modules()])
    print("polars" in sys.modules, torch.cuda.is_initialized())
    sys.exit(7)
"""

FAILING = """
import torch

class Broken(torch.utils.data.Dataset):
    def __len__(self):
        return 9

    def __getitem__(self, index):
        return torch.ones(4) / {8: None}.get(index, 1)

model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for batch in torch.utils.data.DataLoader(Broken()):
    model(batch).sum().backward()  # model
    optimizer.step()
"""

WAITING = """
import time, torch
model = torch.nn.Linear(4, 4)
for step in range(9):
    model(torch.ones(4)).sum().backward()
    model.zero_grad()
print("ready", flush=True)
time.sleep(300)
"""

ARGUMENTS = ["--out", "x", "-m", "--", "a b", "--help"]


@pytest.fixture(scope="module")
def introspected(tmp_path_factory):
    """The script's folder, and what it prints there with no profiler."""
    project = Project(tmp_path_factory.mktemp("script"), "native")
    project.write(INTROSPECTING)
    return project.folder, project.python("train.py", *ARGUMENTS, input="typed", status=7).stdout


def test_a_script_sees_and_computes_the_same(introspected, recorder):
    folder, printed = introspected
    project = Project(folder, recorder)
    project.out = folder / recorder
    report = project.record(INTROSPECTING, args=ARGUMENTS, input="typed", status=7)
    assert report.process.stdout == printed
    assert report["recorder"] == recorder
    assert report["steps"]["seen"] == 12
    assert "train.py" in report.process.stderr


def test_a_module_sees_the_same(project):
    project.write("", "package/__init__.py")
    source = "import sys, torch\nprint(sys.argv, sys.path, __spec__.name, sys.flags, torch.ones(2))"
    project.write(source, "package/tool.py")
    plain = project.python("-O", "-m", "package.tool", "-x")
    launched = project.python("-O", "-m", "torchblame", "run", "-m", "package.tool", "-x")
    assert launched.stdout == plain.stdout
    [recording] = (project.folder / "torchblame-runs").iterdir()
    assert project.report(path=recording).named("ops", "aten::ones")["calls"] == 1


@pytest.mark.preloaded("portable")
def test_an_exception_keeps_its_traceback_and_gives_the_report(either):
    either.write(FAILING)
    plain = Project(either.folder, "native", preloaded=True).python("train.py", status=1)
    report = either.record(FAILING, status=1)
    assert plain.stderr in report.process.stderr
    assert report["steps"]["seen"] == 8
    assert report.line("model")["backward_ms"] > 0


@pytest.mark.parametrize("through", [["train.py"], ["--", sys.executable, "train.py"]])
def test_ctrl_c_ends_the_program_and_gives_the_report(project, through):
    project.write(WAITING)
    with subprocess.Popen(
        [*TORCHBLAME, "run", "--out", project.out, *through],
        cwd=project.folder,
        env=project.environment(),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        # A test runner started in the background ignores SIGINT, and so would the program.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as job:
        assert job.stdout.readline() == "ready\n"
        job.send_signal(signal.SIGINT)
        _, errors = job.communicate(timeout=200)
    assert job.returncode == -signal.SIGINT
    assert "train.py:5" in errors.partition("KeyboardInterrupt\n")[2]
    assert project.report()["steps"]["seen"] == 9


@pytest.mark.parametrize("through", [["train.py"], ["--", sys.executable, "train.py"]])
def test_the_program_has_no_child_or_descriptor_of_ours(project, through):
    project.write("import os\nprint(os.listdir('/proc/self/fd'))\nos.waitpid(-1, os.WNOHANG)")
    done = project.torchblame("run", *through, status=1)
    assert done.stdout == project.python("train.py", status=1).stdout
    assert "ChildProcessError" in done.stderr


def test_without_stderr_the_summary_stays_out_of_the_programs_files(project):
    project.write("log = open('log', 'w')\nimport torch\nprint(log.fileno(), torch.ones(1))")
    done = project.torchblame("run", "--out", "out", "train.py", preexec_fn=lambda: os.close(2))
    assert done.stdout == "2 tensor([1.])\n"
    assert (project.folder / "log").read_text() == ""
    assert project.report().named("ops", "aten::ones")["calls"] == 1


def test_the_environments_own_sitecustomize_still_runs(project):
    project.write("import builtins; builtins.customised = True", "site/sitecustomize.py")
    project.write("import sitecustomize; print(customised, sitecustomize.__file__)")
    site = os.pathsep.join([str(project.folder / "site"), *sys.path])
    done = project.torchblame("run", "train.py", env={"PYTHONPATH": site})
    assert done.stdout.split() == ["True", str(project.folder / "site/sitecustomize.py")]
    assert "[nothing-recorded]" in done.stderr


def test_out_adds_to_a_folder_and_destroys_nothing(project):
    keepsake = project.write("precious", "out/notes.txt")
    project.write("import torch; torch.ones(2)")
    Project(project.folder, "native", preloaded=True).torchblame("run", "--out", "out", "train.py")
    before = {path: path.read_bytes() for path in project.out.rglob("*") if path.is_file()}
    project.write("import torch; torch.ones(2), torch.ones(2), torch.ones(2)")
    done = project.torchblame("run", "--out", "out", "train.py")
    assert keepsake in before
    assert {path: path.read_bytes() for path in before} == before
    assert "run 2 of 2" in done.stderr
    assert project.report().named("ops", "aten::ones")["calls"] == 3
    assert project.report("--run", 1).named("ops", "aten::ones")["calls"] == 1


@pytest.mark.preloaded("portable")
def test_a_child_process_that_trains_is_recorded(either):
    report = either.record(
        """
        import multiprocessing, torch

        def train():
            model = torch.nn.Linear(4, 4)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            for _ in range(8):
                model(torch.ones(4)).sum().backward()  # model
                optimizer.step()

        child = multiprocessing.get_context("fork").Process(target=train)
        child.start()
        child.join()
        """
    )
    assert report["steps"]["seen"] == 8
    assert report["complete"]
    assert report.line("model")["backward_ms"] > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "nothing to run"),
        (["missing.py"], "there is no script missing.py"),
        (["--", "no-such-program"], "there is no such program"),
        (["--schedule", "wait=2,activ=3", "train.py"], "'activ' is not one of"),
        (["--schedule", "wait=2", "train.py"], "active is missing"),
        (["--schedule", "active=0", "train.py"], "active must be at least 1"),
        (["--schedule", "active=1", "--all-steps", "train.py"], "conflict"),
        (["--ranks", "a", "train.py"], "whole numbers"),
        (["--max-size", "big", "train.py"], "KB, MB or GB"),
        (["--out", "train.py", "train.py"], "cannot write a recording"),
        (["--html", "train.py", "train.py"], "train.py is the file being read"),
        (["--html", "train.py", "-m", "train"], "is not a page of torchblame's"),
        (["--html", ".", "train.py"], "cannot write ."),
        (["--html", "train.py/page.html", "train.py"], "is not a folder"),
    ],
)
def test_a_mistake_gets_one_message_before_anything_runs(project, arguments, message):
    project.write("print('ran')")
    done = project.torchblame("run", *arguments, status=2)
    assert message in done.stderr
    assert len(done.stderr.splitlines()) == 1
    assert done.stdout == ""
