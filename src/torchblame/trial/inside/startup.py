"""Waits for torch's import. Until then it only notes what might explain a failure."""

import errno
import ipaddress
import socket
import sys
from types import TracebackType
from typing import Any

from torchblame.record.hooking.import_watch import after_import
from torchblame.trial.brief import Brief
from torchblame.trial.inside.outbox import Outbox

# The hub's own ways of saying that a file isn't cached and can't be fetched.
_OFFLINE_ERRORS = ("OfflineModeIsEnabled", "LocalEntryNotFoundError")


def arm() -> None:
    brief = Brief.inherited()
    if brief is None or any("compile_worker" in word for word in sys.orig_argv):
        return
    outbox = Outbox(brief.folder)
    _watch_failure(outbox)
    if brief.window is None:  # an audit hook slows the program a little, so not when it is timed
        _watch_network(outbox)

    def begin() -> None:
        from torchblame.trial.inside.probe import Probe

        Probe(brief, outbox)

    after_import("torch", begin)


def is_remote(host: object) -> bool:
    name = host.decode(errors="replace") if isinstance(host, bytes) else host
    if not isinstance(name, str) or name in ("", "localhost", socket.gethostname()):
        return False
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        return True
    return not (address.is_loopback or address.is_unspecified)


def lacks_network(error: BaseException | None) -> bool:
    """Whether it, or what led to it, is how a confined program finds that it has no network."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        if (
            isinstance(error, socket.gaierror | ConnectionRefusedError)
            or (isinstance(error, OSError) and error.errno == errno.ENETUNREACH)
            or any(kind.__name__ in _OFFLINE_ERRORS for kind in type(error).__mro__)
        ):
            return True
        error = error.__cause__ or error.__context__
    return False


def _watch_failure(outbox: Outbox) -> None:
    print_error = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        outbox.send("failure", text=f"{kind.__name__}: {error}", network=lacks_network(error))
        print_error(kind, error, trace)

    sys.excepthook = hook


def _watch_network(outbox: Outbox) -> None:
    told = set()

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event in ("socket.getaddrinfo", "socket.gethostbyname"):
            host = arguments[0]
        elif event == "socket.connect" and isinstance(arguments[1], tuple):
            host = arguments[1][0]
        else:
            return
        if is_remote(host) and host not in told:
            told.add(host)
            outbox.send("remote", host=str(host))

    sys.addaudithook(hook)
