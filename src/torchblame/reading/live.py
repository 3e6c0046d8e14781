"""Follows a running job, reading as little as it can."""

import contextlib
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from torchblame.analysis.glance import Glance, Moment, glance_at
from torchblame.analysis.link.linker import open_process
from torchblame.analysis.stalls.detection import SILENCE_NS, current_processes, find_stall
from torchblame.analysis.stalls.results import Stall
from torchblame.errors import TorchblameError
from torchblame.reading.finding import Family, folders_at, group_families, select_families
from torchblame.store.layout import WRITES_FILE
from torchblame.store.live import Live, read_live
from torchblame.store.reader import Stored, read_meta
from torchblame.store.runs import may_be_running

# Listing the folders, and reading the tables, each take at most this share of the time.
_SHARE_OF_TIME = 0.02
# A job on another host that has stopped beating for this long has gone.
_GONE_NS = 60 * 10**9
_PACE_SPAN_NS = 10 * 10**9


def live_processes(families: Sequence[Family]) -> list[Live]:
    return [read_live(family.folder, family.meta) for family in families]


def stall_of(path: Path, process: str) -> tuple[Stall | None, list[Live]]:
    """Of the run that the main process with this id is in."""
    families = select_families(group_families(folders_at(path)), None, None, None, member=process)
    processes = current_processes(live_processes(families))
    return find_stall(processes, time.time_ns()), processes


class Follower:
    """Keeps to the run that was the newest at first."""

    def __init__(self, path: Path, run: int | None, clock: Callable[[], int] = time.time_ns):
        self._path, self._clock = path, clock
        self._families = self._list(run, None)
        self._list_due_ns = self._glance_due_ns = 0
        self._glance: Glance | None = None
        self._glanced_at: tuple[str, int] | None = None
        self._marks: dict[str, list[tuple[int, int]]] = {}  # steps, and when the last one ended
        self._last_change: tuple[list[int], int] | None = None

    def look(self) -> Moment:
        processes = self._read()
        if not self._is_running(processes):  # a restart may have taken over
            self._list_due_ns = self._glance_due_ns = 0
            processes = self._read()
        running = self._is_running(processes)
        stall = find_stall(processes, self._clock())
        self._renew_glance(processes[0])
        paces = {live.meta.id: ms for live in processes if (ms := self._pace(live))}
        return Moment(processes, paces, stall, self._glance, running)

    def _list(self, run: int | None, member: str | None) -> list[Family]:
        if not (folders := folders_at(self._path)):
            raise TorchblameError(
                "not-a-recording",
                f"{self._path} holds no recording. Give the job's --out folder, once the job has "
                "begun.",
            )
        return select_families(group_families(folders), None, None, None, run, member)

    def _read(self) -> list[Live]:
        if (now_ns := self._clock()) >= self._list_due_ns:
            known = [family for family in self._families if family.folder.exists()]
            # Those that were there at first may only have started the others, and left nothing.
            with contextlib.suppress(TorchblameError):
                alone = all(f.meta.rank is None and not f.meta.stepped for f in known)
                self._families = self._list(None, None if alone else known[-1].meta.id)
            self._list_due_ns = now_ns + int((self._clock() - now_ns) / _SHARE_OF_TIME)
        else:
            self._families = [_renewed(family) for family in self._families]
        return current_processes(live_processes(self._families))

    def _is_running(self, processes: list[Live]) -> bool:
        """By whether heartbeats change, where this host can't see the processes."""
        now_ns, beats = self._clock(), [live.beat.wall_ns for live in processes if live.beat]
        if self._last_change is None:
            written_ns = max(live.written_ns for live in processes)
            self._last_change = beats, max(min(written_ns, now_ns), now_ns - _GONE_NS + SILENCE_NS)
        elif beats != self._last_change[0]:
            self._last_change = beats, now_ns
        quiet_ns = now_ns - self._last_change[1]
        return any(
            live.alive or (live.alive is None and quiet_ns < _GONE_NS)
            if live.beat
            else quiet_ns < SILENCE_NS and may_be_running(live.meta)
            for live in processes
        )

    def _pace(self, live: Live) -> float | None:
        if not (live.beat and live.beat.last_step_wall_ns):
            return None
        marks = self._marks.setdefault(live.meta.id, [])
        if not marks or marks[-1][0] != live.beat.steps:
            marks.append((live.beat.steps, live.beat.last_step_wall_ns))
        while len(marks) > 2 and marks[-1][1] - marks[1][1] > _PACE_SPAN_NS:
            del marks[0]
        steps, length_ns = (last - first for first, last in zip(marks[0], marks[-1], strict=True))
        return length_ns / steps / 1e6 if steps > 0 else None

    def _renew_glance(self, first: Live) -> None:
        folder = next(family.folder for family in self._families if family.meta.id == first.meta.id)
        if (now_ns := self._clock()) < self._glance_due_ns:
            return
        with contextlib.suppress(OSError, TorchblameError):  # nothing is written yet
            written = first.meta.id, (folder / WRITES_FILE).stat().st_size
            if written != self._glanced_at:
                self._glance, self._glanced_at = glance_at(open_process(Stored(folder))), written
                self._glance_due_ns = now_ns + int((self._clock() - now_ns) / _SHARE_OF_TIME)


def _renewed(family: Family) -> Family:
    with contextlib.suppress(TorchblameError):  # it ended with nothing to keep
        return family._replace(meta=read_meta(family.folder))
    return family
