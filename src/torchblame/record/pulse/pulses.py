"""The two samplers that also write a heartbeat, behind one protocol."""

import contextlib
import os
import time
from array import array
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import msgspec

from torchblame.record.observers.native import core
from torchblame.record.protocols import COMPILER_ENTRIES
from torchblame.record.pulse.resident import resident_bytes
from torchblame.record.pulse.samples import Taken
from torchblame.record.pulse.thread_sampler import ThreadSampler, Watched
from torchblame.store import heartbeat
from torchblame.store.heartbeat import Heartbeat, Identity
from torchblame.store.meta import ProcessMeta

_FIRST_BEAT_NS = 10**9
_MOST_FRAMES_SHOWN = 200
_WORKER_TICK_S, _STACKLESS_TICK_S = 0.1, 0.5
# Tracing slows Python, so the portable recorder's figures are checked against untraced steps.
_CLOSE_LOOK_NS = 3 * 10**9
# Each of its samples stops the loop, so they thin out once there are many.
_TICK_SHARE_OF_RUN, _LONGEST_TICK_S = 0.002, 0.07


class Pulse(Protocol):
    @property
    def note_step(self) -> Callable[[int, int], None]:
        """Takes the loop's thread and the step's end."""

    def set_stage(self, stage: str) -> None: ...

    def set_identity(self, identity: Identity) -> None: ...

    def set_observed(self, observed: bool) -> None:
        """After the first step: whether a window is open."""

    def misses_short_python(self, last: bool) -> bool:
        """Whether other threads have kept it from seeing Python that runs between operators."""

    def take(self) -> Taken: ...

    def stop(self, forked: bool = False) -> None: ...


def identity_of(meta: ProcessMeta) -> Identity:
    return Identity(
        id=meta.id,
        run_id=meta.run_id,
        series=meta.series,
        job=meta.job,
        start_wall_ns=meta.start_ns + meta.epoch_offset_ns,
        role="main",
        recorder=meta.recorder,
        rank=meta.rank,
        world_size=meta.world_size,
        host=meta.host,
        pid=os.getpid(),
        stdlib=_as_text(os.path.dirname(os.__file__)),
    )


def start_pulse(
    path: Path, identity: Identity, with_stacks: bool, begin: Callable[[], None] = lambda: None
) -> Pulse:
    """A worker's gives no samples. `begin` is called on the pulse's thread, if that runs Python."""
    if identity.recorder == "native":
        return NativePulse(path, identity, with_stacks)
    return PortablePulse(path, identity, with_stacks, begin)


class NativePulse:
    def __init__(self, path: Path, identity: Identity, with_stacks: bool) -> None:
        from torchblame.record.observers.native.library import samples_through_pipe

        self.note_step = core.note_step
        described, counts = msgspec.json.encode(identity), identity.role == "main"
        core.start_pulse(os.fsencode(path), described, counts, with_stacks, samples_through_pipe())

    def set_stage(self, stage: str) -> None:
        core.set_stage(_as_text(stage).encode())

    def set_identity(self, identity: Identity) -> None:
        core.set_identity(msgspec.json.encode(identity))

    def set_observed(self, observed: bool) -> None:
        pass

    def misses_short_python(self, last: bool) -> bool:
        return False

    def take(self) -> Taken:
        if not (taken := core.take_pulse()):
            return Taken()
        columns, (parents, files, functions, lines) = taken
        times, weights, threads, stacks = (array("q", column) for column in columns)
        places = zip(files, functions, array("q", lines), strict=True)
        return Taken(
            zip(times, weights, threads, stacks, strict=True),
            zip(array("q", parents), places, strict=True),
        )

    def stop(self, forked: bool = False) -> None:
        core.stop_pulse()


class PortablePulse:
    def __init__(
        self, path: Path, identity: Identity, with_stacks: bool, begin: Callable[[], None]
    ) -> None:
        self._path = path
        self._identity = identity
        self._stage: str | None = None
        self._steps = self._last_step_ns = self._longest_pause_ns = 0
        self._start_ns = time.perf_counter_ns()
        self._next_beat_ns = self._start_ns + _FIRST_BEAT_NS
        self._has_folder = False
        self._sampler = sampler = ThreadSampler(identity.role == "main", COMPILER_ENTRIES)
        if not with_stacks or identity.role == "worker":
            sampler.tick_s = _WORKER_TICK_S if with_stacks else _STACKLESS_TICK_S
        else:
            sampler.close_look_ns = _CLOSE_LOOK_NS
        sampler.start(begin, self._beat_if_due, with_stacks)

    def note_step(self, thread: int, end_ns: int) -> None:
        if not self._steps:
            self._sampler.folds_imports = False
        elif end_ns - self._last_step_ns > self._longest_pause_ns:
            self._longest_pause_ns = end_ns - self._last_step_ns
        self._steps += 1
        self._last_step_ns, self._sampler.loop_thread = end_ns, thread

    def set_stage(self, stage: str) -> None:
        self._stage = _as_text(stage)

    def set_identity(self, identity: Identity) -> None:
        self._identity = identity

    def set_observed(self, observed: bool) -> None:
        self._sampler.may_look_closely = not observed

    def misses_short_python(self, last: bool) -> bool:
        sampler = self._sampler
        looked_ns = _CLOSE_LOOK_NS - sampler.close_look_ns if last else _CLOSE_LOOK_NS
        return sampler.crowded_ns > looked_ns and 2 * sampler.close_look_ns > _CLOSE_LOOK_NS

    def take(self) -> Taken:
        return self._sampler.take()

    def stop(self, forked: bool = False) -> None:
        self._sampler.stop(forked)

    def _beat_if_due(self, now_ns: int) -> None:
        if now_ns < self._next_beat_ns:
            return
        self._next_beat_ns = now_ns + heartbeat.BEAT_NS
        tick_s = min((now_ns - self._start_ns) / 1e9 * _TICK_SHARE_OF_RUN, _LONGEST_TICK_S)
        self._sampler.tick_s = max(self._sampler.tick_s, tick_s)
        offset_ns = time.time_ns() - time.perf_counter_ns()
        beat = Heartbeat(
            process=self._identity,
            wall_ns=now_ns + offset_ns,
            stage=self._stage,
            steps=self._steps,
            last_step_wall_ns=self._last_step_ns + offset_ns if self._steps else None,
            longest_pause_ns=self._longest_pause_ns if self._steps > 1 else None,
            resident_bytes=resident_bytes(),
            loop_thread=self._sampler.loop_thread,
            threads=[_describe(*thread, now_ns) for thread in self._sampler.watched.items()],
        )
        with contextlib.suppress(OSError):  # left for the recording's own writer to report
            if not self._has_folder:
                self._has_folder = True
                self._path.parent.mkdir(parents=True, exist_ok=True)
            heartbeat.write_heartbeat(self._path, beat)


def _describe(native_id: int, thread: Watched, now_ns: int) -> heartbeat.Thread:
    frames = [
        heartbeat.Frame(_as_text(file), line or 0, _as_text(function), now_ns - since_ns)
        for (file, function, line), since_ns in zip(thread.places, thread.since_ns, strict=True)
    ]
    cpu_ns = None
    with contextlib.suppress(OSError), open(f"/proc/self/task/{native_id}/schedstat") as counts:
        cpu_ns = int(counts.read().split()[0])
    return heartbeat.Thread(native_id, cpu_ns, frames[-_MOST_FRAMES_SHOWN:])


def _as_text(text: str) -> str:
    return text.encode("utf-8", "backslashreplace").decode()
