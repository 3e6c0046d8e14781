"""Imports torch once, and forks a child for each program that fork_client.py asks for.

It runs `SCRIPT ARGS…` and `-m torchblame run FLAGS… SCRIPT ARGS…`. The child has the client's
streams, folder and environment. It prints no summary and leaves out Python's own shutdown, so tests
of the launcher, of imports and of the exit need a Python of their own.
"""

import atexit
import contextlib
import dataclasses
import functools
import json
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import types
from pathlib import Path

_RUN = ["-m", "torchblame", "run"]


def preloaded_python():
    """A command to use in place of `sys.executable`."""
    client = Path(__file__).with_name("fork_client.py")
    return [sys.executable, "-I", "-S", str(client), _address(os.environ.get("LD_PRELOAD"))]


@functools.cache
def _address(preloaded_libraries):
    """Starts a server, which ends when this process does and so closes its input."""
    folder = tempfile.TemporaryDirectory()
    address = os.path.join(folder.name, "socket")
    with socket.create_server(address, family=socket.AF_UNIX) as listener:
        server = subprocess.Popen(
            [sys.executable, __file__, str(listener.fileno())],
            env={**os.environ, "OMP_NUM_THREADS": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
        )
    atexit.register(lambda: (server.communicate(), folder.cleanup()))
    return address


def _preload():
    import torch._dynamo  # noqa: F401 (the first optimizer imports it)

    import torchblame.api
    import torchblame.cli.run
    import torchblame.record.launch.startup
    import torchblame.record.observers.native.observer
    import torchblame.record.observers.portable.observer
    import torchblame.record.session.current
    import torchblame.store.writer  # noqa: F401


def _serve(listener):
    """Returns only in a program's process, with its arguments."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        with listener.accept()[0] as client:
            if os.fork():
                continue
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            streams = socket.recv_fds(client, 1, 3)[1]
            with client.makefile() as request:
                arguments, folder, environment = json.loads(request.readline())
            if program := os.fork():
                _stand_by(client, program)
        os.setsid()
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
            os.close(stream)
        os.chdir(folder)
        os.environ.clear()
        os.environ.update(environment)
        return arguments
    os._exit(0)


def _stand_by(client, program):
    """Tells the client how the program ended, or ends the program if the client is killed."""

    def kill_when_abandoned():
        with contextlib.suppress(OSError):
            client.recv(1)
            os.killpg(program, signal.SIGKILL)

    try:
        threading.Thread(target=kill_when_abandoned, daemon=True).start()
        client.sendall(b"%d" % os.waitstatus_to_exitcode(os.waitpid(program, 0)[1]))
    finally:
        os._exit(0)


def _launch(flags):
    """All that `torchblame run` does, but for starting Python again."""
    from torchblame.cli.run import command
    from torchblame.record.launch import launcher, startup

    launches = []
    launcher.become_python = lambda *launch: launches.append(launch)
    command.main(flags, standalone_mode=False)
    [(program, settings)] = launches
    settings = dataclasses.replace(settings, root_pid=os.getpid(), reporter_pid=os.getppid())
    os.environ.update(launcher._environment(settings))
    sys.argv = program
    startup.arm()


def _run(arguments):
    """Returns the exit status."""
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    sys.argv = arguments
    if arguments[: len(_RUN)] == _RUN:
        _launch(arguments[len(_RUN) :])
    main.__file__ = os.path.abspath(sys.argv[0])
    sys.path[0] = os.path.dirname(main.__file__)
    try:
        exec(compile(Path(main.__file__).read_bytes(), main.__file__, "exec"), vars(main))
    except SystemExit as stop:
        return int(stop.code or 0)
    except BaseException as error:
        sys.last_value = error.with_traceback(error.__traceback__.tb_next)
        sys.excepthook(type(error), error, error.__traceback__)
        return 1
    return 0


if __name__ == "__main__":
    _preload()
    status = _run(_serve(socket.socket(fileno=int(sys.argv[1]))))
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    os._exit(status)
