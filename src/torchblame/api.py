"""`torchblame.profile`: recording from inside a program."""

import atexit
import contextlib
import dataclasses
import os
import subprocess
from collections.abc import Callable, Sequence
from enum import Enum
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal, Self

from torchblame.errors import TorchblameError, say
from torchblame.record.job import rank_from_environment
from torchblame.record.launcher import choose_place
from torchblame.record.schedule import Plan, Schedule
from torchblame.record.settings import RECORDERS, Settings
from torchblame.record.summary import failure_cause, run_torchblame

if TYPE_CHECKING:
    from torchblame.record.session import Session

_STAGES = ("train", "validate", "test", "predict")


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
        on_trace_ready: Callable[["profile"], object] | None = None,
        recorder: Literal["auto", "native", "portable"] | None = None,
        stacks: bool = True,
        shapes: bool = False,
        memory: bool = True,
        device: bool = True,
        emit_nvtx: bool = False,
    ) -> None:
        if not isinstance(out, str | os.PathLike | None):
            raise TypeError(f"out must be a folder's path, not {out!r}")
        if out and os.path.exists(out) and not os.path.isdir(out):
            raise ValueError(f"out must be a folder, and {os.fspath(out)} is a file")
        if on_trace_ready is not None and not callable(on_trace_ready):
            raise TypeError(f"on_trace_ready must be callable, not {on_trace_ready!r}")
        chosen = recorder or os.environ.get("TORCHBLAME_RECORDER") or "auto"
        if chosen not in RECORDERS:
            raise ValueError(f"recorder must be one of {', '.join(RECORDERS)}, not {chosen!r}")
        switches = {"stacks": stacks, "shapes": shapes, "memory": memory, "device": device}
        for name, value in {**switches, "emit_nvtx": emit_nvtx}.items():
            if not isinstance(value, bool):
                raise TypeError(f"{name} must be True or False, not {value!r}")

        folder, launch = choose_place(out)
        self._settings = Settings(
            out=folder,
            launch=launch,
            schedule=_describe_schedule(schedule),
            recorder=chosen,
            stacks=stacks,
            shapes=shapes,
            memory=memory,
            device=device,
            nvtx=emit_nvtx,
        )
        self._named_out = bool(out)
        self._plan = schedule if callable(schedule) else None
        self._on_trace_ready = on_trace_ready
        self._running = False
        self._session: Session | None = None  # the latest, running or not
        self._window: tuple[int, int] | None = None
        self._handler_failed = False

    @property
    def out(self) -> Path:
        """The recording's folder."""
        return Path(self._settings.out)

    @property
    def running(self) -> bool:
        return self._running

    @property
    def step_num(self) -> int:
        """The number of steps that have ended since `start()`."""
        return self._session.steps_ended if self._session else 0

    def start(self) -> None:
        from torchblame.record import current

        if self._running:
            raise TorchblameError("already-recording", "this profiler is running. Stop it first.")
        settings = self._merged_with_launcher()
        place = rank_from_environment()
        self._session = self._window = None
        if not place or settings.records_rank(place[0]):
            try:
                self._session = current.open_for_program(settings, self._plan, self._window_ended)
            except TorchblameError:
                raise
            except Exception as error:
                say(f"warning [recorder-failed]: not recording: {error}")
        self._running = True
        atexit.register(self.stop)

    def step(self) -> None:
        """End a step here. From the first call on, steps are no longer found automatically."""
        if self._session:
            self._session.end_step()

    def begin_step(self, stage: Literal["train", "validate", "test", "predict"] | None) -> None:
        """Begin a step of `stage` here: the time since the last step is in no step.

        With None, no step is open until the next call. Steps then end only at `step()`.
        """
        if stage is not None and stage not in _STAGES:
            raise ValueError(f"stage must be None or one of {', '.join(_STAGES)}, not {stage!r}")
        if self._session:
            self._session.begin_step(stage)

    def stop(self, error: BaseException | None = None) -> None:
        """Safe to call twice. `error` is the exception that ended training, for the report."""
        from torchblame.record import current

        if not self._running:
            return
        self._running = False
        atexit.unregister(self.stop)
        if session := self._session:
            current.close_for_program(session, error)
            self._link_from_own_folder(session)
            if not self._named_out and not Settings.inherited() and not session.meta.rank:
                say(f"recorded in {self.out}; `torchblame report` reads it")

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """The window that has just ended, inside `on_trace_ready`; elsewhere, all windows."""
        session = self._flushed_session()
        arguments = ["export", session.settings.out, "--format", "perfetto"]
        arguments += ["--out", os.path.abspath(path), "--process", session.meta.id]
        if self._window:
            arguments += ["--between", *map(str, self._window)]
        _read_in_child(arguments)

    def summary(self, *options: str) -> str:
        """What `torchblame report` prints for this process, with its options: `"--by", "op"`."""
        session = self._flushed_session()
        return _read_in_child(
            ["report", session.settings.out, "--process", session.meta.id, *options]
        )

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
        return {**vars(self), "_running": False, "_session": None, "_window": None}

    def _merged_with_launcher(self) -> Settings:
        """Under `torchblame run` there is one recording, the launcher's, with both's wishes."""
        ours, launcher = self._settings, Settings.inherited()
        if launcher is None:
            return ours
        return dataclasses.replace(
            launcher,
            schedule=launcher.schedule if ours.schedule == "default" else ours.schedule,
            recorder=launcher.recorder if ours.recorder == "auto" else ours.recorder,
            stacks=ours.stacks and launcher.stacks,
            shapes=ours.shapes or launcher.shapes,
            memory=ours.memory and launcher.memory,
            device=ours.device and launcher.device,
            nvtx=ours.nvtx or launcher.nvtx,
        )

    def _link_from_own_folder(self, session: "Session") -> None:
        from torchblame.store.layout import link_process

        if os.path.realpath(session.settings.out) == os.path.realpath(self.out):
            return
        if not self._named_out:
            self._settings = dataclasses.replace(self._settings, out=session.settings.out)
            return
        with contextlib.suppress(OSError):
            link_process(Path(session.settings.out), session.meta.id, self.out)

    def _window_ended(self, start_ns: int, end_ns: int) -> None:
        if self._on_trace_ready is None:
            return
        self._window = start_ns, end_ns
        try:
            self._on_trace_ready(self)
        except Exception as error:
            if not self._handler_failed:
                say(f"warning [handler-failed]: on_trace_ready raised {error!r}. Training goes on.")
            self._handler_failed = True
        finally:
            self._window = None

    def _flushed_session(self) -> "Session":
        if self._session is None:
            raise TorchblameError(
                "nothing-recorded", "nothing is recorded yet. Call start() first."
            )
        self._session.sink.flush()
        return self._session


def _describe_schedule(schedule: object) -> str:
    if schedule is None or schedule == "all":
        return "all" if schedule else "default"
    if isinstance(schedule, Schedule):
        return str(schedule)
    if callable(schedule) and isinstance(schedule(0), Enum):
        return "custom"
    raise (ValueError if isinstance(schedule, str) else TypeError)(
        'schedule must be "all", torchblame.schedule(…) or torch.profiler.schedule(…), '
        f"not {schedule!r}"
    )


def _read_in_child(arguments: Sequence[str]) -> str:
    done = run_torchblame(arguments, stdout=subprocess.PIPE)
    if done.returncode:
        raise TorchblameError("summary-failed", failure_cause(done))
    return done.stdout
