"""The one session that a process may have open."""

import atexit
import functools
import os
import threading

from torchblame.errors import TorchblameError
from torchblame.record import regions
from torchblame.record.hooking.shield import suppress
from torchblame.record.session.forked_exit import skip_parents_destructors
from torchblame.record.session.session import Session, WindowHandler
from torchblame.record.settings import Settings
from torchblame.record.steps.schedule import Plan
from torchblame.record.workers.link import at_worker_start

_lock = threading.Lock()
_session: Session | None = None
_opened_by_program = False
_launcher_settings: Settings | None = None
# What runs before and after the program's own profiler is worth keeping only if it has steps.
_program_has_recorded = False


def open_for_launcher(settings: Settings, startup_ns: int) -> None:
    global _session, _launcher_settings
    with _lock:
        _launcher_settings = settings
        if _session is None:
            _session = Session(settings, startup_ns, keep_if_idle=os.getpid() == settings.root_pid)


def open_for_program(settings: Settings, plan: Plan | None, on_window: WindowHandler) -> Session:
    """Takes over from the launcher's session, so that nothing is recorded twice."""
    global _session, _opened_by_program, _program_has_recorded
    with _lock:
        if _opened_by_program:
            raise TorchblameError(
                "already-recording",
                "another torchblame profiler is running in this process. Stop it first; "
                "one profiler covers all threads.",
            )
        if _session:
            _session.finish(None, only_with_steps=True)
            _session = None
        _session = Session(settings, plan=plan, on_window=on_window, adopt_older_tensors=True)
        _opened_by_program = _program_has_recorded = True
        return _session


def close_for_program(session: Session, error: BaseException | None) -> None:
    global _session, _opened_by_program
    if session is not _session:  # it was finished at exit, or belongs to the parent of a fork
        return
    try:
        session.finish(error)
    finally:
        _session, _opened_by_program = None, False
    if _launcher_settings and error is None:
        _session = Session(_launcher_settings, keep_if_idle=False)


def finish(error: BaseException | None) -> bool:
    """Returns whether writing had failed, of which the user has been told."""
    global _session, _opened_by_program, _launcher_settings
    only_with_steps = _program_has_recorded and not _opened_by_program
    session, _session, _opened_by_program, _launcher_settings = _session, None, False, None
    if session:
        session.finish(error, only_with_steps)
    return session is not None and session.sink.failed


def abandon(forked: bool = False) -> None:
    """Stop without writing: in a forked child, what is buffered is the parent's."""
    global _lock, _session, _opened_by_program
    session, _session, _opened_by_program, _lock = _session, None, False, threading.Lock()
    regions.stop_sending()
    if session:
        session.close(forked)
    if forked:
        skip_parents_destructors()


def _note_script_end() -> None:
    if _session:
        _session.note_script_end()


# Python calls this, waits for the program's threads, and then runs exit handlers, the latest first.
with suppress(KeyError, RuntimeError):
    vars(threading)["_register_atexit"](atexit.register, _note_script_end)
at_worker_start.append(abandon)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=functools.partial(abandon, forked=True))
