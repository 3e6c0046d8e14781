"""The time that the program waits for DataLoaders, as spans."""

import threading
from time import perf_counter_ns
from typing import Any

from torchblame.record.observers.protocols import Naming
from torchblame.record.rows import Rows
from torchblame.store.schema import NONE, SpanKind


def note_fetch(observer: Naming, rows: Rows, start_ns: int, iterator: Any = None) -> None:
    """`iterator` is the one that gave a batch. Its seed is what its workers are known by."""
    length_ns = perf_counter_ns() - start_ns
    name, key = "", NONE
    if iterator is not None:
        name = type(iterator._dataset).__name__
        key = iterator._base_seed if iterator._num_workers else NONE
    thread, text, stack = threading.get_native_id(), observer.name(name), observer.stack()
    rows["spans"].append((thread, SpanKind.FETCH, text, start_ns, length_ns, stack, key))
