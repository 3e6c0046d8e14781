"""Runs the user's program once under the probe, and gathers what it reports."""

import dataclasses
import json
import os
import signal
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal

from torchblame.errors import TorchblameError
from torchblame.masking import mask_text
from torchblame.trial.brief import ENVIRONMENT_KEY, EVENTS_SUFFIX, Brief, Event
from torchblame.trial.confine.sandbox import Confined, Sandbox

_BOOT_FOLDER = str(Path(__file__).parent / "inside" / "boot")
_POLL_S = 0.1
_LONGEST_LAST_WORDS = 400

Ending = Literal["enough", "exited", "crashed", "hung", "out-of-time"]


class Run:
    """The events of each process so far, and then how it ended."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.processes: dict[int, list[Event]] = {}
        self.ending: Ending = "enough"
        self.last_words = ""
        self.longest_silence_s = 0.0
        self._read: dict[Path, int] = {}
        self._ranks: dict[int, int] = {}  # of the processes that have made a step

    @property
    def ranks(self) -> int:
        return len(self._ranks)

    @property
    def events(self) -> list[Event]:
        """Those of the first rank. The others wait for it, or it for them."""
        first = min(self._ranks, key=lambda pid: (self._ranks[pid], pid), default=None)
        return [] if first is None else self.processes[first]

    def all(self, kind: str) -> list[Event]:
        return [event for event in self.events if event["kind"] == kind]

    def has_timed(self, rank: int) -> bool:
        return rank in self._ranks.values() and bool(self.all("timed"))

    def in_any_process(self, kind: str) -> list[Event]:
        return [e for events in self.processes.values() for e in events if e["kind"] == kind]

    def read_events(self) -> bool:
        """Returns whether there were new ones."""
        any_new = False
        for path in self.folder.glob(f"*{EVENTS_SUFFIX}"):
            with open(path, "rb") as file:
                file.seek(self._read.get(path, 0))
                whole = b"".join(file.read().rpartition(b"\n")[:2])
            self._read[path] = self._read.get(path, 0) + len(whole)
            for event in map(json.loads, whole.splitlines()):
                any_new = True
                self.processes.setdefault(int(path.stem), []).append(event)
                if event["kind"] == "loop":
                    self._ranks[int(path.stem)] = event["rank"]
        return any_new


@dataclasses.dataclass(frozen=True)
class Program:
    command: Sequence[str]
    sandbox: Sandbox
    step_at: str | None = None

    def run(
        self,
        brief: Brief,
        enough: Callable[[Run], bool],
        hang_after_s: float,
        deadline: float = float("inf"),
    ) -> Run:
        """It is killed once there is `enough`, so it never gets to save or upload its results."""
        folder = self.sandbox.new_folder()
        paths = filter(None, (_BOOT_FOLDER, os.environ.get("PYTHONPATH")))
        brief = dataclasses.replace(brief, folder=str(folder), step_at=self.step_at)
        environment = {
            "PYTHONPATH": os.pathsep.join(paths),
            "PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "0"),
            ENVIRONMENT_KEY: brief.encode(),
        }
        with self.sandbox.run(self.command, folder, environment) as confined:
            return follow(confined, enough, hang_after_s, deadline)


def follow(
    confined: Confined, enough: Callable[[Run], bool], hang_after_s: float, deadline: float
) -> Run:
    run, heard = Run(confined.folder), time.monotonic()
    while True:
        status, now = confined.wait(_POLL_S), time.monotonic()
        if run.read_events():
            run.longest_silence_s, heard = max(run.longest_silence_s, now - heard), now
            if enough(run):
                return run
        if status is not None:
            run.ending = "crashed" if status else "exited"
            run.last_words = _last_words(run, confined.output(), status)
            return run
        if now - heard > hang_after_s:
            run.ending, run.last_words = "hung", f"no step in {hang_after_s:.0f} s"
            return run
        if now > deadline:
            run.ending = "out-of-time"
            return run
        if confined.fills_the_disk():
            raise TorchblameError(
                "scratch-full",
                f"a trial took half of the free space under {confined.folder.parents[2]}, so it "
                "was ended. Set TMPDIR to a larger disk.",
            )


def _last_words(run: Run, output: str, status: int) -> str:
    if not status:
        return "it ended"
    failures = {
        pid: event["text"]
        for pid, events in run.processes.items()
        for event in events
        if event["kind"] == "failure"
    }
    if failures:
        # Of the last to start: torchrun's own error says only that a rank has failed.
        lines = failures[max(failures)].strip().splitlines()
        text = lines[0] if len(lines) == 1 else f"{lines[0]} … {lines[-1]}"
    elif status - 128 in signal.valid_signals():
        text = signal.strsignal(status - 128) or f"signal {status - 128}"
    else:
        last_line = output.strip().rpartition("\n")[2]
        text = f"exit status {status}" + (f", after: {last_line}" if last_line else "")
    return mask_text(text)[:_LONGEST_LAST_WORDS]
