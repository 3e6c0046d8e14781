"""`torchblame.profile`: recording from inside a program."""

import atexit
import contextlib
import dataclasses
import itertools
import multiprocessing.util
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal, Self

from torchblame.errors import TorchblameError, say
from torchblame.masking import mask_text
from torchblame.record.hooking import shield
from torchblame.record.job import rank_from_environment, torchrun_agent
from torchblame.record.launch.ending import ending_error, keep_exit_status
from torchblame.record.launch.exec_watch import before_exec
from torchblame.record.launch.launcher import choose_place
from torchblame.record.output.reader_process import read_in_child
from torchblame.record.session.trace_handler import picklable
from torchblame.record.settings import RECORDERS, Settings
from torchblame.record.steps.schedule import Plan, describe_schedule, schedule_from_torch
from torchblame.store.layout import META_FILE, link_process, unique_name

if TYPE_CHECKING:
    from torchblame.record.session.session import Session

Handler = Callable[["profile"], object]
Stage = Literal["train", "validate", "test", "predict"]

_STAGES = ("train", "validate", "test", "predict")
_series_numbers = itertools.count()


class profile:
    """Records the code between `start()` and `stop()`, or inside a `with` block.

    `schedule` is `torchblame.schedule(…)`, `torch.profiler.schedule(…)` or "all".
    `on_trace_ready` is called with this object after each window.
    """

    def __init__(
        self,
        out: str | os.PathLike[str] | None = None,
        *,
        schedule: Plan | Literal["all"] | None = None,
        on_trace_ready: Handler | None = None,
        recorder: Literal["auto", "native", "portable"] | None = None,
        stacks: bool = True,
        shapes: bool = False,
        memory: bool = True,
        device: bool = True,
        emit_nvtx: bool = False,
        compile_lines: bool = False,
    ) -> None:
        if out is not None:
            _check_out(out)
        if on_trace_ready is not None and not callable(on_trace_ready):
            raise TypeError(f"on_trace_ready must be callable, not {on_trace_ready!r}")
        chosen = recorder or os.environ.get("TORCHBLAME_RECORDER") or "auto"
        if chosen not in RECORDERS:
            raise ValueError(f"recorder must be one of {', '.join(RECORDERS)}, not {chosen!r}")
        switches = {"stacks": stacks, "shapes": shapes, "memory": memory, "device": device}
        switches |= {"emit_nvtx": emit_nvtx, "compile_lines": compile_lines}
        for name, value in switches.items():
            if not isinstance(value, bool):
                raise TypeError(f"{name} must be True or False, not {value!r}")

        schedule = schedule_from_torch(schedule) or schedule
        folder, launch = choose_place(out)
        self._settings = Settings(
            out=folder,
            run_id=launch,
            series=_new_series(),
            schedule=describe_schedule(schedule),
            recorder=chosen,
            stacks=stacks,
            shapes=shapes,
            memory=memory,
            device=device,
            nvtx=emit_nvtx,
            compile_lines=compile_lines,
        )
        self._named_out = bool(out)
        self._made_in = os.getpid()
        self._plan = schedule if callable(schedule) else None
        self._on_trace_ready = picklable(on_trace_ready)
        self._running = False
        self._session: Session | None = None  # the latest, running or not
        self._window: tuple[int, int, str] | None = None
        self._child_exit: multiprocessing.util.Finalize[None] | None = None
        self._end_exec_watch: Callable[[], None] | None = None
        self._handler_failed = False

    @property
    def out(self) -> Path:
        """The recording's folder. A new one holds from the next `start()`."""
        return Path(self._settings.out)

    @out.setter
    def out(self, folder: str | os.PathLike[str]) -> None:
        _check_out(folder)
        self._settings = dataclasses.replace(self._settings, out=os.path.abspath(folder))
        self._named_out = True

    @property
    def running(self) -> bool:
        return self._running

    @property
    def step_num(self) -> int:
        """The number of steps that have ended since `start()`."""
        return self._session.steps_ended if self._session else 0

    def start(self, *, same_run: bool = False) -> None:
        """Begin a new run in `out`, or with `same_run` add to this profiler's last."""
        from torchblame.record.session import current

        if self._running:
            raise TorchblameError("already-recording", "this profiler is running. Stop it first.")
        if not same_run:
            self._settings = dataclasses.replace(self._settings, series=_new_series())
        settings = self._settings.under_launcher()
        if same_run and os.getpid() != self._made_in:  # each stage may have its own processes
            settings = dataclasses.replace(settings, series=self._settings.series)
        place = rank_from_environment()
        session = None
        if not place or settings.records_rank(place[0]):
            try:
                session = current.open_for_program(settings, self._plan, self._window_ended)
            except TorchblameError:
                if not self._running:  # an earlier run's must not pass for this one's
                    self._session = None
                raise
            except Exception as error:
                shield.pass_on(error)
                say(f"warning [recorder-failed]: not recording: {error}")
        self._session, self._running = session, True
        atexit.register(self._stop_at_exit)
        self._end_exec_watch = before_exec(self._stop_for_exec)
        if multiprocessing.parent_process():  # a forked child leaves past atexit
            self._child_exit = multiprocessing.util.Finalize(
                None, self._stop_at_exit, exitpriority=-99
            )

    def step(self) -> None:
        """End a step here. From the first call on, steps are no longer found automatically."""
        if self._session:
            self._session.end_step()

    def begin_step(self, stage: Stage | None) -> None:
        """Begin a step of `stage` here: the time since the last step is in no step.

        With None, no step is open until the next call. Steps then end only at `step()`.
        """
        if stage is not None and stage not in _STAGES:
            raise ValueError(f"stage must be None or one of {', '.join(_STAGES)}, not {stage!r}")
        if self._session:
            self._session.begin_step(stage)

    def stop(self, error: BaseException | None = None) -> None:
        """Safe to call twice. `error` is the exception that ended training, for the report."""
        from torchblame.record.session import current

        if not self._running:
            return
        self._running = False
        atexit.unregister(self._stop_at_exit)
        if self._end_exec_watch:
            self._end_exec_watch()
        if self._child_exit:
            self._child_exit.cancel()
        if (session := self._session) and session.meta.pid == os.getpid():
            current.close_for_program(session, error)
            self._link_from_own_folder(session)
            if not self._named_out and not Settings.inherited() and not session.meta.rank:
                say(f"recorded in {self.out}; `torchblame report` reads it")

    def export_chrome_trace(
        self, path: str | os.PathLike[str], use_python_export: bool = False
    ) -> None:
        """The window that has just ended, inside `on_trace_ready`; elsewhere, all windows.

        A path ending in .gz is compressed. `use_python_export` is for torch's handler, and ignored.
        """
        session = self._flushed_session()
        arguments = ["export", session.settings.out, "--format", "perfetto"]
        arguments += ["--out", os.path.abspath(path), "--process", session.meta.id]
        if self._window:
            start_ns, end_ns, stage = self._window
            arguments += ["--between", str(start_ns), str(end_ns), "--stage", stage]
        read_in_child(arguments, "export-failed")

    def summary(self, *options: str) -> str:
        """What `torchblame report` prints for this process, with its options: `"--by", "op"`."""
        session = self._flushed_session()
        arguments = ["report", session.settings.out, "--process", session.meta.id, *options]
        return read_in_child(arguments, "summary-failed").stdout

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.stop(error)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the same folder and settings, and is not running."""
        live = dict.fromkeys(("_session", "_window", "_child_exit", "_end_exec_watch"))
        return {**vars(self), **live, "_running": False}

    def _stop_at_exit(self) -> None:
        self.stop(ending_error())
        keep_exit_status()

    def _stop_for_exec(self, _still_recorded: bool) -> Callable[[], None]:
        if not (self._running and self._session and self._session.meta.pid == os.getpid()):
            return lambda: None
        self.stop()
        return lambda: self.start(same_run=True)

    def _link_from_own_folder(self, session: "Session") -> None:
        if os.path.realpath(session.settings.out) == os.path.realpath(self.out):
            return
        if not self._named_out:
            self._settings = dataclasses.replace(self._settings, out=session.settings.out)
            return
        with shield.suppress(OSError):
            link_process(Path(session.settings.out), session.meta.id, self.out)

    def _window_ended(self, start_ns: int, end_ns: int, stage: str) -> None:
        if self._on_trace_ready is None:
            return
        self._window = start_ns, end_ns, stage
        try:
            self._on_trace_ready(self)
        except Exception as error:
            shield.pass_on(error)
            if not self._handler_failed:
                cause = mask_text(repr(error))
                say(f"warning [handler-failed]: on_trace_ready raised {cause}. Training goes on.")
            self._handler_failed = True
        finally:
            self._window = None

    def _flushed_session(self) -> "Session":
        session = self._session
        if session is None or not session.settings.records_rank(session.meta.rank):
            raise TorchblameError(
                "nothing-recorded",
                "this profiler has recorded nothing in this process. Call start() first, "
                "on a rank that --ranks names.",
            )
        session.sink.flush()
        if session.sink.failed and not session.sink.folder.is_dir():
            raise TorchblameError(
                "nothing-recorded",
                f"nothing could be written to {session.settings.out}. Choose another folder.",
            )
        return session


@contextlib.contextmanager
def warning_only(id: str, consequence: str) -> Iterator[None]:
    """For adapters: a failure to write a result must not end someone's training."""
    try:
        yield
    except Exception as error:
        shield.pass_on(error)
        # Whatever kept this process from recording has been said already, or was asked for.
        if not (isinstance(error, TorchblameError) and error.id == "nothing-recorded"):
            say(f"warning [{id}]: {consequence}: {mask_text(str(error))}")


def mode_for_reports(profiler: profile) -> int:
    """For adapters: the most that a new file may allow if it quotes the recorded sources."""
    return (profiler._flushed_session().sink.folder / META_FILE).stat().st_mode & 0o666


def _new_series() -> str:
    """When torchrun restarts a program, its nth run continues the nth of the last attempt."""
    agent = torchrun_agent()
    return f"{agent}-{next(_series_numbers)}" if agent else unique_name()


def _check_out(out: object) -> None:
    if not isinstance(out, str | os.PathLike):
        raise TypeError(f"out must be a folder's path, not {out!r}")
    if os.path.exists(out) and not os.path.isdir(out):
        raise ValueError(f"out must be a folder, and {os.fspath(out)} is a file")
