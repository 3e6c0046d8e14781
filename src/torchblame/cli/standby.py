"""The reader that `torchblame run` keeps ready (`record/standby.py`). Its stdin is a socket."""

import contextlib
import gc
import importlib
import io
import json
import os
import socket
import sys

from torchblame.cli import main, prepare_to_read

# A longer run won't miss the second that this saves, and may want the memory.
_PATIENCE_S = 60
_LIBRARIES = ("cli.report", "loading", "report.terminal", "report.console")


def _serve(line: socket.socket) -> None:
    prepare_to_read()
    gc.disable()
    for name in _LIBRARIES:
        importlib.import_module(f"torchblame.{name}")
    line.settimeout(_PATIENCE_S)
    request, [stderr], _, _ = socket.recv_fds(line, 1 << 16, 1)
    os.dup2(stderr, sys.stdout.fileno())
    sys.argv[1:] = json.loads(request)
    with contextlib.redirect_stderr(io.StringIO()) as messages:
        try:
            main()
        except SystemExit as end:
            if end.code:
                return
    line.sendall(json.dumps(messages.getvalue()).encode())
    # Before exiting, which takes a while after a large recording.
    for descriptor in (stderr, sys.stdout.fileno()):
        os.close(descriptor)
    line.shutdown(socket.SHUT_WR)


if __name__ == "__main__":
    try:
        _serve(socket.socket(fileno=0))
    finally:
        os._exit(0)  # the program learns of a failure from the missing answer
