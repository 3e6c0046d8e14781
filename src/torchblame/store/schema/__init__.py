"""The tables of one process, as recorders and importers produce them.

The tables hold raw facts. Nesting, backward links, blame and phases are worked out when reading.
Ids are local to the process, and `NONE` stands for a missing id or number. Times are integer
nanoseconds on the process's own monotonic clock. Rows come in no particular order.
"""

from torchblame.store.schema import (
    communication,
    compiling,
    device,
    events,
    ids,
    memory,
    pulse,
    setup,
    steps,
)
from torchblame.store.schema.compiling import COMPILED_MODULE_MARKER, RESUMED_FUNCTION
from torchblame.store.schema.device import KernelKind, WaitKind
from torchblame.store.schema.events import OpKind, SpanKind
from torchblame.store.schema.ids import FrameKind
from torchblame.store.schema.memory import LARGE_BLOCK_BYTES, Role

__all__ = [
    "COMPILED_MODULE_MARKER",
    "LARGE_BLOCK_BYTES",
    "NONE",
    "RESUMED_FUNCTION",
    "TABLES",
    "FrameKind",
    "KernelKind",
    "OpKind",
    "Role",
    "SpanKind",
    "WaitKind",
]

NONE = -1

# Ids come before the tables that use them, and steps last. A step's row is never written before
# its events.
_SUBJECTS = (ids, events, compiling, device, communication, memory, pulse, setup, steps)
TABLES: dict[str, dict[str, str]] = {
    table: columns for subject in _SUBJECTS for table, columns in subject.TABLES.items()
}
