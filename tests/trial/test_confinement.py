"""What a confined program can and cannot do, to files, sockets and processes of the test's own."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
from harness import ROOT, TORCHBLAME

pytestmark = pytest.mark.usefixtures("namespaces")

DRIVER = """
import sys
from torchblame.trial.confine.sandbox import Sandbox
with Sandbox(network=sys.argv[1] == "network") as sandbox:
    for _ in range(2):  # the second must not see what the first wrote
        with sandbox.run([sys.executable, *sys.argv[2:]], sandbox.new_folder(), {}) as run:
            run.wait(60)
            output = run.output()
print(output)
"""
PROGRAM = """
import json, os, signal, socket, sys
from multiprocessing import Lock
from pathlib import Path

def works(action, *arguments):
    try:
        action(*arguments)
    except OSError:
        return False
    return True

port, pid, shared_memory = int(sys.argv[1]), int(sys.argv[2]), Path("/dev/shm", sys.argv[3])
far = Path(__file__).parents[1] / "team" / "mine" / "far.pt"  # in no argument or variable
seen = {"before": [path.read_text() for path in (Path("last.pt"), far, shared_memory)]}
for path in (Path("last.pt"), far, shared_memory):
    path.write_text("trial")
seen["after"] = [path.read_text() for path in (Path("last.pt"), far, shared_memory)]
os.remove("log.txt")
os.makedirs("new/folder")
Lock()
own = socket.create_server(("127.0.0.1", 0))
seen |= {
    "user": os.geteuid(),
    "interfaces": [name for _, name in socket.if_nameindex()],
    "own port": works(socket.create_connection, own.getsockname()),
    "outer port": works(socket.create_connection, ("127.0.0.1", port)),
    "outer socket": works(socket.socket(socket.AF_UNIX).connect, "daemon.sock"),
    "outer process": works(os.kill, pid, 0),
    "tracker": os.environ["WANDB_MODE"],
}
print(json.dumps(seen))
"""
ORDINARY_USER = 54321
TUNNELS = ("tunl0", "sit0", "gre0", "gretap0", "erspan0", "vti0", "tnl0")


def python_for(user):
    """One that this user may run: the test's own is often under root's home."""
    for python in (sys.executable, "/usr/bin/python3"):
        check = [python, "-c", "import torchblame.trial.confine.keeper"]
        try:
            if not subprocess.run(check, capture_output=True, **as_user(user)).returncode:
                return python
        except OSError:
            continue
    pytest.skip("an ordinary user can run no Python here that can read the source")


def as_user(user):
    other = {"user": user, "group": user, "extra_groups": []} if user != os.geteuid() else {}
    return other | {"env": {"PYTHONPATH": str(ROOT / "src"), "PYTHONDONTWRITEBYTECODE": "1"}}


@pytest.fixture
def open_folder():
    """pytest's own are closed to other users."""
    folder = Path(tempfile.mkdtemp())
    folder.chmod(0o755)
    yield folder
    shutil.rmtree(folder)


@pytest.mark.parametrize(
    ("user", "mode"), [(None, "confined"), (ORDINARY_USER, "confined"), (None, "network")]
)
def test_a_program_changes_and_reaches_nothing(open_folder, user, mode):
    if user and os.geteuid():
        pytest.skip("the other cases have run as an ordinary user")
    user = user or os.geteuid()
    python, project, mine = python_for(user), open_folder / "a, b:c", open_folder / "team/mine"
    with (
        tempfile.NamedTemporaryFile(dir="/dev/shm") as memory,
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.socket(socket.AF_UNIX) as daemon,
        subprocess.Popen(["/bin/cat"], stdin=subprocess.PIPE, **as_user(user)) as real_run,
    ):
        project.mkdir()
        mine.mkdir(parents=True)
        files = [project / "last.pt", project / "log.txt", mine / "far.pt", Path(memory.name)]
        for file in files:
            file.write_text("real")
        daemon.bind(str(project / "daemon.sock"))
        daemon.listen()
        for path in (project, mine, project / "daemon.sock", *files):
            os.chown(path, user, user if user == ORDINARY_USER else -1)
        (project / "train.py").write_text(PROGRAM)
        arguments = [listener.getsockname()[1], real_run.pid, Path(memory.name).name]
        command = [python, "-c", DRIVER, mode, "train.py", *map(str, arguments)]
        done = subprocess.run(command, cwd=project, capture_output=True, text=True, **as_user(user))
        assert done.stdout.startswith("{"), done.stdout + done.stderr
        assert [file.read_text() for file in files] == ["real"] * 4
    assert not (project / "new").exists()
    seen = json.loads(done.stdout)
    if mode == "confined":  # a kernel may give every namespace its idle tunnels too
        assert [name for name in seen["interfaces"] if not name.endswith(TUNNELS)] == ["lo"]
    del seen["interfaces"]
    assert seen == {
        "before": ["real"] * 3,
        "after": ["trial"] * 3,
        "user": user,
        "own port": True,
        "outer port": mode == "network",
        "outer socket": False,
        "outer process": False,
        "tracker": "disabled",
    }


STUBBORN = """
import os, signal, time
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
    signal.signal(number, signal.SIG_IGN)
if not os.fork():
    os.setsid()
    os.fork()
time.sleep(100)
"""


def processes_in(folder):
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if f"TMPDIR={folder}\0".encode() in (process / "environ").read_bytes():
                found.append((process / "cmdline").read_bytes())
        except OSError:
            continue
    return found


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize(
    ("number", "options"),
    [(signal.SIGINT, []), (signal.SIGKILL, []), (signal.SIGKILL, ["--unconfined"])],
)
def test_nothing_is_left_when_try_is_ended(project, number, options):
    project.write(STUBBORN)
    (scratch := project.folder / "scratch").mkdir()
    with subprocess.Popen(
        [*TORCHBLAME, "try", *options, "train.py"],
        cwd=project.folder,
        env=project.environment({"TMPDIR": str(scratch)}),
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            wait_until(lambda: sum(b"train.py" in line for line in processes_in(scratch)) == 4)
        finally:
            os.killpg(process.pid, number)
    if number == signal.SIGKILL:
        wait_until(lambda: not processes_in(scratch))
    else:
        assert process.returncode == 130
    assert processes_in(scratch) == list(scratch.iterdir()) == []


def test_it_refuses_where_namespaces_are_forbidden(project):
    project.write("open('ran', 'w')")
    # The limit is that of a namespace of this test's own.
    forbid = 'echo 0 > /proc/sys/user/max_user_namespaces && exec "$@"'
    command = ["unshare", "-Ur", "sh", "-c", forbid, "-", *TORCHBLAME, "try"]
    assert "[cannot-confine]" in project.call(*command, "train.py", status=2).stderr
    assert not (project.folder / "ran").exists()
    project.call(*command, "--unconfined", "train.py", status=2)
    assert (project.folder / "ran").exists()


def test_a_run_that_fills_the_disk_is_ended(project):
    project.write("import time; open('big', 'wb').write(bytes(30 << 20)); time.sleep(99)")
    (project.folder / "disk").mkdir()
    (project.folder / "code").mkdir()
    small_disk = 'mount -t tmpfs -o size=40m none disk && cd code && exec "$@"'
    command = ["unshare", "-Urm", "sh", "-c", small_disk, "-", *TORCHBLAME, "try", "../train.py"]
    done = project.call(*command, env={"TMPDIR": str(project.folder / "disk")}, status=2)
    assert "[scratch-full]" in done.stderr
    assert not list((project.folder / "code").iterdir())
