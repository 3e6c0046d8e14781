"""The life of a process under `torchblame run`: wait for torch, record, finish at exit."""

import atexit
import contextlib
import dataclasses
import os
import sys
import time
from collections.abc import Callable

from torchblame.errors import TorchblameError, say
from torchblame.record import job
from torchblame.record.hooking.import_watch import after_import
from torchblame.record.hooking.shield import pass_on
from torchblame.record.launch.ending import ending_error, keep_exit_status
from torchblame.record.launch.exec_watch import before_exec
from torchblame.record.program.sources import keep_sources
from torchblame.record.pulse import early
from torchblame.record.settings import ENVIRONMENT_KEY, Settings
from torchblame.store.layout import unique_name

# Newer Pythons clear atexit in a forked child, and multiprocessing keeps only a weak reference.
_launches: list["_Launch"] = []


def arm() -> None:
    settings = Settings.inherited()
    if settings and not any("compile_worker" in word for word in sys.orig_argv):
        if settings.reporter_pid is None:
            settings = _as_outermost_python(settings)
        keep_sources()
        early.start()
        launch = _Launch(settings)
        _launches.append(launch)
        # The first handler registered runs last, after the program's own.
        atexit.register(launch.exit)
        before_exec(launch.exit_by_exec)
        after_import("torch", launch.begin)


def _as_outermost_python(settings: Settings) -> Settings:
    """This process will summarise itself and all that it starts."""
    launch = settings.run_id
    if os.getpid() != settings.command_pid:  # a shell, say, which may start other programs too
        launch += f".{job.shared_launch_id() or unique_name()}"
    settings = dataclasses.replace(settings, run_id=launch, reporter_pid=os.getpid())
    os.environ[ENVIRONMENT_KEY] = settings.encode()
    return settings


class _Launch:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._start_ns = time.perf_counter_ns()
        self._began = self._write_failed = False
        self._opened_in: int | None = None
        self._place = job.rank_from_environment()
        self._first_rank = job.is_first_rank()

    def begin(self) -> None:
        import multiprocessing.util

        if self._place and not self._settings.records_rank(self._place[0]):
            early.stop()
            return
        self._began = True
        multiprocessing.util.register_after_fork(self, _Launch._begin_in_child)
        if multiprocessing.parent_process():
            self._finish_with_child()
        self._open()

    def exit(self) -> None:
        early.stop()
        with contextlib.suppress(KeyboardInterrupt):
            self._finish(ending_error())
            self._summarise(last=True)
        keep_exit_status()

    def exit_by_exec(self, still_recorded: bool) -> Callable[[], None]:
        early.stop()
        self._finish(None)
        if not still_recorded:
            self._summarise(last=False)
        # A child that was forked only to exec has no recording to go on with.
        return self._open_afresh if self._opened_in == os.getpid() else lambda: None

    def _open(self) -> None:
        self._opened_in = os.getpid()
        startup_ns = time.perf_counter_ns() - self._start_ns
        try:
            from torchblame.record.session import current

            current.open_for_launcher(self._settings.for_this_process(), startup_ns)
        except Exception as error:
            early.stop()
            pass_on(error)
            if isinstance(error, TorchblameError) and self._settings.recorder != "auto":
                # The user asked for this recorder, and the program has done nothing yet.
                say(f"error [{error.id}]: {error.message}")
                self._dismiss_watcher()
                os._exit(2)
            say(f"warning [recorder-failed]: not recording: {error}")

    def _open_afresh(self) -> None:
        self._start_ns = time.perf_counter_ns()
        self._open()

    def _begin_in_child(self) -> None:
        import multiprocessing

        from torchblame.record.workers.link import WorkerLoop

        if not isinstance(getattr(multiprocessing.current_process(), "_target", None), WorkerLoop):
            self._finish_with_child()
            self._open_afresh()

    def _finish_with_child(self) -> None:
        """A forked child of multiprocessing leaves through `os._exit`, past atexit."""
        import multiprocessing.util

        multiprocessing.util.Finalize(
            None, lambda: self._finish(sys.exception()), exitpriority=-100
        )

    def _finish(self, error: BaseException | None) -> None:
        current = sys.modules.get("torchblame.record.session.current")
        if self._began and current:
            self._write_failed |= current.finish(error)

    def _summarise(self, last: bool) -> None:
        """`last` says that no other program will follow in this process."""
        settings = self._settings
        if os.getpid() != settings.reporter_pid or not self._first_rank:
            return
        from torchblame.record.launch import summary

        metas = summary.recorded_processes(settings)
        aloud = True
        if os.getpid() not in (settings.root_pid, settings.command_pid):
            # One program of a script, which may be capturing what it prints. mpirun and srun
            # give a rank another stderr, but pass it on.
            aloud = bool(self._place) or summary.stderr_identity() == settings.stderr
            if not (any(meta.stepped for meta in metas) and (aloud or settings.html)):
                return
        elif not metas and not last:
            return
        if aloud:
            self._dismiss_watcher()
        if metas or not self._write_failed:
            for stream in (sys.stdout, sys.stderr) if last else ():  # an exec drops what is unsent
                with contextlib.suppress(Exception):
                    stream.flush()
            summary.print_summary(settings, ending_error() is not None, aloud)

    def _dismiss_watcher(self) -> None:
        from torchblame.record.launch import watcher

        watcher.dismiss(self._settings)
