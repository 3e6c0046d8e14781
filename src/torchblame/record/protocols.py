"""What a session needs of a recorder, job by job. Ask for the narrowest that will do."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import torch

from torchblame.store.tables import Column

# Where torch.compile's compiler is entered: the end of a file's name, the start of a function's.
COMPILER_ENTRIES = (
    ("_dynamo/convert_frame.py", ""),
    ("_dynamo/backends/common.py", "AotAutograd.__call__.<locals>"),
    ("_inductor/compile_fx.py", "compile_fx"),
)


class WindowControl(Protocol):
    """Turns the capture of operators and Python time on and off, on the loop's thread."""

    def want_shapes(self, wanted: bool) -> None:
        """Whether to record operators' inputs from the next step on, even without `--shapes`."""

    def start(self, device: bool) -> bool:
        """Begin a window, or go on with it. Returns whether device activity is being collected."""

    def stop(self) -> None:
        """Also called after a `start` or `stop` that an exception cut short."""

    def halt(self) -> None:
        """From any thread: capture no more, as soon as that is possible."""

    def end_startup(self) -> None:
        """The first step has ended. Until then, Python time under an import is the import's."""

    def end_optimizer_range(self) -> None:
        """A step may end here, inside torch's range around `Optimizer.step`: close that now."""

    def end_step(self, more_to_come: bool) -> bool:
        """An observed step has ended. Returns whether `drain` can give all events so far."""

    def lost_events(self) -> bool:
        """Whether any were dropped since the last call."""

    def covers(self, start_ns: int, end_ns: int) -> bool:
        """False if another tool had displaced it in that time; it has then said so."""


class MemoryLedger(Protocol):
    """Follows CPU tensors. Called on the loop's thread."""

    def memory_level(self) -> tuple[int, int, int] | None:
        """Bytes now, their peak since the last call, and that peak's stack."""

    def adopt(self, storage: torch.UntypedStorage) -> None:
        """Count a storage that is older than the recording."""

    def catch_up(self) -> None:
        """Bring the ledger up to date, outside a window."""


class Naming(Protocol):
    """Gives the ids by which rows refer to texts, stacks and modules."""

    def name(self, text: str) -> int:
        """From any thread."""

    def stack(self) -> int:
        """From any thread: the caller's."""

    def child_stack(self, parent: int, file: str, function: str, line: int, module: int) -> int: ...

    def module_id(self, module: torch.nn.Module) -> int: ...

    def modules(self) -> Sequence[tuple[torch.nn.Module, int]]:
        """The live modules that have names."""


class EventBuffer(Protocol):
    """Holds what was captured until the writer's thread takes it."""

    def captured_bytes(self) -> int:
        """From any thread: roughly how much has been captured, drained or not."""

    def ignore_this_thread(self) -> None: ...

    def drain(self) -> Mapping[str, Sequence[Column]]:
        """Each table's new rows, as columns in the schema's order."""


class Observer(WindowControl, MemoryLedger, Naming, EventBuffer, Protocol):
    """A whole recorder: the native or the portable one."""

    def close(self) -> None:
        """Undo everything. Also called in a forked child, which must not wait for any thread."""
