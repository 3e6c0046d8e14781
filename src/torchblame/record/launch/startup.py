"""The life of a process under `torchblame run`: wait for torch, record, finish at exit."""

import atexit
import contextlib
import os
import sys
import time

from torchblame.errors import TorchblameError, say
from torchblame.record.hooking.import_watch import after_import
from torchblame.record.launch import standby
from torchblame.record.program.job import rank_from_environment
from torchblame.record.settings import Settings

# Newer Pythons clear atexit in a forked child, and multiprocessing keeps only a weak reference.
_launches: list["_Launch"] = []


def arm() -> None:
    settings = Settings.inherited()
    if settings and not any("compile_worker" in word for word in sys.orig_argv):
        if os.getpid() == settings.root_pid:
            standby.pass_on_exec(settings.standby, False)
        launch = _Launch(settings)
        _launches.append(launch)
        # The first handler registered runs last, after the program's own.
        atexit.register(launch.exit)
        after_import("torch", launch.begin)


class _Launch:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._start_ns = time.perf_counter_ns()
        self._began = self._write_failed = False
        self._place = rank_from_environment()

    def begin(self) -> None:
        import multiprocessing.util

        if self._place and not self._settings.records_rank(self._place[0]):
            return
        self._began = True
        multiprocessing.util.register_after_fork(self, _Launch._begin_in_child)
        if multiprocessing.parent_process():
            self._finish_with_child()
        self._open()

    def _open(self) -> None:
        startup_ns = time.perf_counter_ns() - self._start_ns
        try:
            from torchblame.record.session import current

            current.open_for_launcher(self._settings, startup_ns)
        except Exception as error:
            if isinstance(error, TorchblameError) and self._settings.recorder != "auto":
                # The user asked for this recorder, and the program has done nothing yet.
                say(f"error [{error.id}]: {error.message}")
                os._exit(2)
            say(f"warning [recorder-failed]: not recording: {error}")

    def _begin_in_child(self) -> None:
        import multiprocessing

        from torchblame.record.workers.link import WorkerLoop

        if not isinstance(getattr(multiprocessing.current_process(), "_target", None), WorkerLoop):
            self._finish_with_child()
            self._start_ns = time.perf_counter_ns()
            self._open()

    def _finish_with_child(self) -> None:
        """A forked child of multiprocessing leaves through `os._exit`, past atexit."""
        import multiprocessing.util

        multiprocessing.util.Finalize(None, self._finish, exitpriority=-100)

    def _finish(self) -> None:
        current = sys.modules.get("torchblame.record.session.current")
        if self._began and current:
            self._write_failed |= current.finish(
                sys.exception() or getattr(sys, "last_value", None)
            )

    def exit(self) -> None:
        with contextlib.suppress(KeyboardInterrupt):
            self._finish()
            if os.getpid() == self._settings.root_pid and not (self._place and self._place[0]):
                from torchblame.record.launch.summary import print_summary, wait_for_other_ranks

                for stream in (sys.stdout, sys.stderr):
                    with contextlib.suppress(Exception):
                        stream.flush()
                wait_for_other_ranks(self._settings, failed=hasattr(sys, "last_value"))
                print_summary(self._settings, self._write_failed)
