"""What the portable recorder keeps for each thread, and when a thread may restart its profiler."""

import sys
import threading
from collections.abc import Callable
from time import perf_counter_ns
from types import FrameType
from typing import Any

from torchblame.record.hooking.compat import never_compile, outside_compiler
from torchblame.record.observers.portable.profilers import KinetoRun, LegacyRun
from torchblame.record.observers.portable.ranges import RANGE_CODES, Ranges
from torchblame.record.observers.portable.trail import Trail
from torchblame.store.schema import NONE

# Under these files of torch, Python runs inside an operator or a compiled region.
_OPERATOR_FILES = (
    *("/torch/_dynamo/eval_frame.py", "/torch/autograd/function.py", "/torch/_ops.py"),
    *("/torch/_library/custom_ops.py",),
)
_WAITS = frozenset(
    {"lock.acquire", "RLock.acquire", "sleep", "select", "poll.poll", "epoll.poll", "read"}
    | {"SimpleQueue.get", "socket.recv", "socket.recv_into", "socket._accept", "waitpid"}
)


def inside_operator() -> bool:
    """As far as the Python stack shows. One that is open must not outlive its profiler's run."""
    frame: FrameType | None = sys._getframe()
    while frame:
        code = frame.f_code
        if code.co_name == "__torch_dispatch__":
            return True
        in_torch = code.co_filename.replace("\\", "/").endswith(_OPERATOR_FILES)
        if in_torch and not code.co_qualname.startswith("DisableContext."):
            return True
        frame = frame.f_back
    return False


class Lane(Trail):
    """One thread. Only that thread can start or stop its profiler."""

    def __init__(self, ident: int, thread: int) -> None:
        super().__init__(thread)
        self.ident = ident
        self.run: KinetoRun | LegacyRun | None = None
        self.blocked = False  # its last run ended inside an operator, which may still be open
        self.lost_kineto = False  # the program's profiler has taken it, from another thread
        # While its profiler is started or stopped, and afterwards if an exception cut that short:
        # since when events are at stake.
        self.switching_ns = 0
        self.ignored = False
        self.busy = False
        self.calls_seen = 0
        self._hook: Callable[..., None] | None = None

    @property
    def hooked(self) -> bool:
        return self._hook is not None and sys.getprofile() is self._hook

    def hook_calls(
        self, attend: Callable[[], None], rest: Callable[[], None] | None, ranges: Ranges | None
    ) -> bool:
        """Attend from the thread's calls, where its line events do not come or may cease.

        `rest` is called before the thread waits or ends. Returns False beside another profiler.
        """
        if sys.getprofile() is not None and not self.hooked:
            return False
        attend = outside_compiler(attend)
        rest = rest and outside_compiler(rest)
        note_range = ranges and outside_compiler(ranges.note)
        entering, leaving = RANGE_CODES

        @never_compile
        def on_call(frame: FrameType, event: str, callee: Any) -> None:
            if event == "call":
                self.calls_seen += 1
                if note_range and (frame.f_code is entering or frame.f_code is leaving):
                    note_range(frame, NONE)
                elif perf_counter_ns() >= self.due_ns:
                    attend()
            elif event == "c_call":
                self.calls_seen += 1
                if rest and callee.__qualname__ in _WAITS:
                    rest()
                elif perf_counter_ns() >= self.due_ns:
                    attend()
            elif event == "c_return" and not self.due_ns:
                attend()
            elif rest and event == "return" and frame.f_back is None:
                rest()

        self._hook = on_call
        sys.setprofile(on_call)
        return True

    def unhook(self) -> None:
        if self.hooked:
            sys.setprofile(None)
        self._hook = None


class Lanes(dict[int, Lane]):
    """By the system's id for the thread."""

    def own(self) -> Lane:
        thread = threading.get_native_id()
        return self.of(threading.get_ident(), thread)

    def of(self, ident: int, thread: int) -> Lane:
        lane = self.get(thread)
        if lane is None or lane.ident != ident:
            lane = self[thread] = Lane(ident, thread)
        return lane
