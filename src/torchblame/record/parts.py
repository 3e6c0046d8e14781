"""The one way to follow a recording: subclass `Part`, and list it in `session/part_list.py`."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from torchblame.record.hooking.wrapping import Guard
from torchblame.record.protocols import Observer
from torchblame.record.rows import Rows
from torchblame.record.settings import Settings
from torchblame.store.meta import ProcessMeta

Clock = Callable[[], int]  # nanoseconds, as `time.perf_counter_ns`


class Step(NamedTuple):
    """A row of the table `steps`, which explains the fields."""

    stage: str
    number: int
    thread: int
    start_ns: int
    end_ns: int
    found_by: str
    open_start: bool
    warmup: bool
    observed: bool
    recorded: bool
    device: bool


class Part:
    """Override what you need. Calls come on the loop's thread, unless said.

    An exception ends the recording, never the training. The program's own (see
    `hooking/shield.py`) can cut any call short, and the next call must still work.
    """

    def step_may_end(self, now_ns: int) -> None:
        """Whether a step ends here may be known only later, so read what must be read now."""

    def step_ended(self, step: Step) -> None:
        """At every step, so keep it short. Its `end_ns` was given to `step_may_end`."""

    def stage_changed(self, stage: str | None, at_ns: int) -> None:
        """From `at_ns` on, which may be past, steps are of `stage`. None: between stages.

        Before the first call the program is starting up.
        """

    def loop_moved(self, thread: int) -> None:
        """The loop now runs on the thread with this native id."""

    def window_opened(self) -> None: ...

    def window_closed(self) -> None:
        """From the writer's thread too, when a step has captured too much."""

    def awaits_events(self) -> bool:
        """Whether a window's events have yet to arrive. Its steps are written only after them."""
        return False

    def tick(self, now_ns: int) -> None:
        """From the writer's thread, every few seconds at least, whether or not it writes."""

    def before_write(self) -> None:
        """From the writer's thread, or the loop's for the last write: add rows now."""

    def run_ended(self, end_ns: int, error: BaseException | None) -> None:
        """The last step has ended. The observer is stopped next, and the last write follows."""

    def recording_stopped(self) -> None:
        """After a fault, a failed write or --ranks, no more steps will be told. `close` follows."""

    def close(self) -> None:
        """Undo everything. Also after a fault, in which case `run_ended` was left out."""

    def forked(self) -> None:
        """In a forked child, instead of `close`. Other threads are gone: wait for none."""
        self.close()


class WindowRequest(Protocol):
    def __call__(self, steps: int = ...) -> bool:
        """From any thread: record `steps` more steps on this rank, starting within two steps.

        Even with 0 steps, it says that the run has changed, so the usual windows come closer again.
        Refused, with False, under a schedule of the user's and past the size limit.
        """


@dataclasses.dataclass(frozen=True)
class PartContext:
    """What a part is made from."""

    settings: Settings
    meta: ProcessMeta
    folder: Path  # this process's, made at the first write
    rows: Rows
    observer: Observer
    clock: Clock
    request_window: WindowRequest
    write_soon: Callable[[], None]  # from any thread
    graph_replayed: Callable[[Hashable], None]  # with the graph and its line: it may be a step
    guarded: Guard  # for a part's own hooks: a fault there is then handled as in its methods


PartMaker = Callable[[PartContext], Part | None]  # None: not wanted in this recording


class Parts:
    """For each event, the methods of the parts that follow it. The others cost nothing."""

    def __init__(self) -> None:
        self.step_may_end: list[Callable[[int], None]] = []
        self.step_ended: list[Callable[[Step], None]] = []
        self.stage_changed: list[Callable[[str | None, int], None]] = []
        self.loop_moved: list[Callable[[int], None]] = []
        self.window_opened: list[Callable[[], None]] = []
        self.window_closed: list[Callable[[], None]] = []
        self.awaits_events: list[Callable[[], bool]] = []
        self.tick: list[Callable[[int], None]] = []
        self.before_write: list[Callable[[], None]] = []
        self.run_ended: list[Callable[[int, BaseException | None], None]] = []
        self.recording_stopped: list[Callable[[], None]] = []
        self._attached: list[Part] = []

    def attach(self, part: Part) -> None:
        for event, followers in vars(self).items():
            if hasattr(Part, event) and getattr(type(part), event) is not getattr(Part, event):
                followers.append(getattr(part, event))
        self._attached.append(part)

    def detach(self, forked: bool) -> None:
        while self._attached:
            part = self._attached.pop()
            (part.forked if forked else part.close)()


def tell(followers: Iterable[Callable[..., None]], *arguments: Any) -> None:
    for follower in followers:
        follower(*arguments)
