"""What to record, and how that reaches other processes."""

import dataclasses
import json
import os

from torchblame.record import job

ENVIRONMENT_KEY = "TORCHBLAME_SETTINGS"
RECORDERS = ("auto", "native", "portable")
DEFAULT_MAX_BYTES = 100 * 10**6


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    out: str  # absolute, since the program may change its directory
    run_id: str
    series: str = ""  # as in `ProcessMeta`
    schedule: str = "default"  # as in `ProcessMeta`
    recorder: str = "auto"
    stacks: bool = True
    shapes: bool = False
    memory: bool = True
    device: bool = True
    nvtx: bool = False
    compile_lines: bool = False
    ranks: list[int] | None = None
    max_bytes: int = DEFAULT_MAX_BYTES
    step_at: str | None = None  # "FILE:LINE", with an absolute path
    phases: list[str] | None = None  # "NAME=FILE:FUNCTION", likewise
    stop_after: int | None = None
    html: str | None = None
    launched_ns: int = 0  # Unix time
    root_pid: int | None = None  # `torchblame run` became this script or module,
    command_pid: int | None = None  # or this command,
    stderr: list[int] | None = None  # whose stderr has this device and inode
    reporter_pid: int | None = None  # the outermost Python, which prints the summary

    def encode(self) -> str:
        return json.dumps(vars(self))

    @classmethod
    def inherited(cls) -> "Settings | None":
        """The settings of the `torchblame run` that this process is under."""
        text = os.environ.get(ENVIRONMENT_KEY)
        return cls(**json.loads(text)) if text else None

    def for_this_process(self) -> "Settings":
        """The launcher's settings, with the series of this one of its processes."""
        return dataclasses.replace(self, series=job.process_series(self.series))

    def under_launcher(self) -> "Settings":
        """Under `torchblame run` there is one recording, the launcher's, with both's wishes."""
        launcher = Settings.inherited()
        if launcher is None:
            return self
        return dataclasses.replace(
            launcher.for_this_process(),
            schedule=launcher.schedule if self.schedule == "default" else self.schedule,
            recorder=launcher.recorder if self.recorder == "auto" else self.recorder,
            stacks=self.stacks and launcher.stacks,
            shapes=self.shapes or launcher.shapes,
            compile_lines=self.compile_lines or launcher.compile_lines,
            memory=self.memory and launcher.memory,
            device=self.device and launcher.device,
            nvtx=self.nvtx or launcher.nvtx,
        )

    def records_rank(self, rank: int | None) -> bool:
        return self.ranks is None or (rank or 0) in self.ranks
