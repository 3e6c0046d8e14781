"""What is known of a stall."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

# "silent": its heartbeat has stopped, and whether the process is there can't be seen from here.
State = Literal["standing", "silent", "frozen", "dead", "ended"]
Wait = Literal["collective", "send", "recv", "ranks", "worker", "thread", "backward"]


class Place(NamedTuple):
    file: str
    line: int
    function: str


@dataclass(frozen=True)
class Unfinished:
    """A collective, send or receive that cannot finish as things stand."""

    name: str | None  # None where torch has no flight recorder
    group: str
    sequence: int
    bytes: int | None
    place: Place | None  # that issued it
    absent: tuple[int, ...]  # the members that have not issued it
    differing: tuple[int, ...] = ()  # those that issued something else under its number
    unseen: tuple[int, ...] = ()  # those of which this recording knows nothing

    @property
    def awaited(self) -> tuple[int, ...]:
        return self.absent + self.differing or self.unseen


@dataclass
class Stalled:
    """A rank's loop, one of its DataLoader workers, or a thread that it may be waiting for."""

    rank: int | None
    role: Literal["main", "worker", "thread"]
    host: str
    pid: int
    state: State
    step: int | None  # steps ended, in all stages; for a worker, batches made
    since_ms: float | None  # since the last of them; before the first, how long it has stood still
    worker: int | None = None
    thread: str | None = None
    stage: str | None = None
    place: Place | None = None
    inside: Place | None = None  # the call that `place` is in, if that has Python frames
    stack: list[Place] = field(default_factory=list)  # outermost first
    wait: Wait | None = None
    unfinished: Unfinished | None = None
    error: str | None = None  # that ended it
    awaited: bool = False  # the others wait for it, or it holds up the job by itself


@dataclass(frozen=True)
class Stall:
    since_ms: float
    longest_pause_ms: float | None  # that the job has come back from
    started: bool  # a step has ended
    ongoing: bool  # False if the job was not seen to be alive when this was read
    circular: bool  # the awaited ranks wait for each other
    members: list[Stalled]  # by rank: the loop, then its threads and workers

    @property
    def awaited(self) -> list[Stalled]:
        return [member for member in self.members if member.awaited]
