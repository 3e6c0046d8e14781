"""Reads a thread's stack: the line to name, what kind of wait it is in, and whether it moves."""

import re
from collections.abc import Sequence

from torchblame.analysis.stalls.results import Place, Wait
from torchblame.store.heartbeat import Frame, Thread

_OWN = re.compile(r"/torchblame/(record/|cli/|integrations/|api\.py$|__main__\.py$)")
_INSTALLED = re.compile(r"/(site|dist)-packages/")
_TORCH = re.compile(r"/torch/(?!.*/torch/)(.*\.py)$")
_WAITING_MODULES = re.compile(r"/(threading|queue|selectors)\.py$|/(concurrent|multiprocessing)/")
_COMPILER = ("_dynamo/convert_frame.py", "_inductor/compile_fx.py", "_inductor/async_compile.py")
_POOLS = ("/concurrent/futures/thread.py", "/multiprocessing/pool.py")
_LOADER = "utils/data/dataloader.py"
_LOADER_WAITS = ("_try_get_data", "_get_data", "_shutdown_workers")
_RANK_WAITS = tuple(
    f"distributed/{name}.py"
    for name in ("distributed_c10d", "rendezvous", "_functional_collectives")
)


class Stack:
    """A thread's frames, less torchblame's own."""

    def __init__(self, frames: Sequence[Frame], stdlib: str) -> None:
        self._stdlib = stdlib.replace("\\", "/") + "/"
        self._frames = [frame for frame in frames if not _OWN.search(_path(frame))]
        # What comes before the launcher's last frame only started the program.
        launched = [
            i for i, frame in enumerate(frames) if "/record/launch/launcher" in _path(frame)
        ]
        if launched:
            self._frames = [f for f in frames[launched[-1] :] if not _OWN.search(_path(f))]

    @classmethod
    def of(cls, thread: Thread | None, stdlib: str) -> "Stack":
        return cls(thread.stack if thread else [], stdlib)

    @property
    def places(self) -> list[Place]:
        return [Place(frame.file, frame.line, frame.function) for frame in self._frames]

    @property
    def has_own_code(self) -> bool:
        return any(map(self._is_users, self._frames))

    @property
    def does_the_programs_work(self) -> bool:
        """Unlike a logger's or a progress bar's thread."""
        in_a_pool = any(_path(frame).endswith(_POOLS) for frame in self._frames)
        return self.has_own_code or in_a_pool

    @property
    def place(self) -> Place | None:
        """The innermost line of the program's; else of a library's; else any."""
        return self.places[self._blamed()] if self._frames else None

    @property
    def inside(self) -> Place | None:
        """The innermost frame, unless that is `place`. Of a wait, the call that began it."""
        if self._blamed() + 1 >= len(self._frames):
            return None
        return self.places[min(max(self._wait_begins(), self._blamed() + 1), len(self._frames) - 1)]

    @property
    def still_ns(self) -> int | None:
        """How long it has stood. Polling inside a library's wait is no movement."""
        return self._frames[max(self._wait_begins() - 1, 0)].unchanged_ns if self._frames else None

    @property
    def compiles(self) -> bool:
        return any(_in_torch(frame) in _COMPILER for frame in self._frames)

    @property
    def wait(self) -> Wait | None:
        """None where nothing shows: a sleep, a lock, I/O, a device and a long C call look alike."""
        if not self._frames:
            return None
        inner = self._frames[self._blamed() :]
        if any(_waits_for_worker(frame) for frame in inner):
            return "worker"
        if any(_in_torch(frame) in _RANK_WAITS for frame in inner):
            return "ranks"
        if inner[-1].function == "_engine_run_backward":
            return "backward"
        return "thread" if self._wait_begins() < len(self._frames) else None

    def _blamed(self) -> int:
        ranking = [
            (self._is_users(frame), not (self._is_stdlib(frame) or _in_torch(frame)), index)
            for index, frame in enumerate(self._frames)
        ]
        return max(ranking, default=(False, False, 0))[2]

    def _wait_begins(self) -> int:
        """The first of the innermost frames that only wait; their number if there are none."""
        index = len(self._frames)
        while index and (
            _waits_for_worker(frame := self._frames[index - 1])
            or (self._is_stdlib(frame) and _WAITING_MODULES.search(_path(frame)))
        ):
            index -= 1
        return index

    def _is_stdlib(self, frame: Frame) -> bool:
        path = _path(frame)
        inside = path.startswith(self._stdlib) and not _INSTALLED.search(path)
        return inside or frame.file.startswith("<frozen")

    def _is_users(self, frame: Frame) -> bool:
        generated = frame.file.startswith(("<string", "<eval_with_key"))
        installed = _INSTALLED.search(_path(frame)) or "/torchinductor_" in _path(frame)
        return not (generated or installed or self._is_stdlib(frame))


def _path(frame: Frame) -> str:
    return frame.file.replace("\\", "/")


def _in_torch(frame: Frame) -> str:
    found = _TORCH.search(_path(frame))
    return found[1] if found else ""


def _waits_for_worker(frame: Frame) -> bool:
    return _in_torch(frame) == _LOADER and frame.function.endswith(_LOADER_WAITS)
