"""Sorts a trace's events by kind and packs them into columns, a batch at a time."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from operator import attrgetter
from typing import TypeVar

import polars as pl

from torchblame.importers.events import Event, Id
from torchblame.store.schema import NONE, KernelKind

BATCH_EVENTS = 40_000
MAX_DURATION_US = 3 * 86_400 * 10**6  # no profiling window lasts three days

_KINDS = {
    "cpu_op": "ops",
    "operator": "untyped",  # 2021: operators and `record_function` ranges alike
    "": "untyped",
    "user_annotation": "annotations",
    "python_function": "python",
    **dict.fromkeys(("runtime", "cuda_runtime", "cuda_driver"), "launches"),
    **dict.fromkeys(("xpu_runtime", "xpu_driver", "privateuse1_runtime"), "launches"),
    **dict.fromkeys(("privateuse1_driver", "mtia_runtime"), "launches"),
    "kernel": "kernels",
    **dict.fromkeys(("memcpy", "gpu_memcpy"), "copies"),
    **dict.fromkeys(("memset", "gpu_memset"), "fills"),
    **dict.fromkeys(("trace", "gpu_user_annotation", "cuda_sync", "overhead"), "no_work"),
}
_KERNEL_KINDS = {"kernels": KernelKind.KERNEL, "copies": KernelKind.COPY, "fills": KernelKind.FILL}
_INSTANTS = {"[memory]": "allocs", "[OutOfMemory]": "ooms"}
# c10::DeviceType
_DEVICE_TYPES = {0: "cpu", 1: "cuda", 6: "cuda", 9: "xla", 12: "xpu", 13: "mps", 15: "hpu"}

Key = TypeVar("Key", bound=Hashable)


class Interned(dict[Key, int]):
    """Numbers its keys in the order they are first looked up."""

    def __missing__(self, key: Key) -> int:
        number = self[key] = len(self)
        return number

    def column(self, keys: Iterable[Key]) -> pl.Series:
        return pl.Series(list(map(self.__getitem__, keys)), dtype=pl.Int32)


class Threads(dict[tuple[Id, Id], int]):
    """One number for each host thread: its own id where that is a number and unique."""

    def __init__(self) -> None:
        super().__init__()
        self.pids: dict[int, str] = {}
        self._known: dict[tuple[str, str], int] = {}

    def __missing__(self, key: tuple[Id, Id]) -> int:
        # In 2021 the same thread is "5555" on operators and 5555 on memory events.
        pid, tid = spelled = str(key[0]), str(key[1])
        if spelled not in self._known:
            number = int(tid) if tid.isascii() and tid.isdigit() and len(tid) < 16 else None
            if number is None or number in self.pids:
                number = 10**15 + len(self.pids)
            self._known[spelled] = number
            self.pids[number] = pid
        self[key] = self._known[spelled]
        return self[key]


class Vocabulary:
    """The numbering that all windows of one process share."""

    def __init__(self) -> None:
        self.names = Interned[str]()
        self.functions = Interned[str]()
        self.call_stacks = Interned[str]()
        self.inputs = Interned[bytes]()
        self.threads = Threads()
        self.thread_names: dict[tuple[str, str], str] = {}
        self.streams = Interned[Id]()


class Collector:
    """The events of one file. Times are still on the file's own clock."""

    def __init__(self, words: Vocabulary) -> None:
        self.words = words
        self.unknown = Counter[str]()
        self.bad_times = 0
        self._parts: dict[str, list[pl.DataFrame]] = defaultdict(list)
        self._complete: dict[str, list[Event]] = defaultdict(list)
        self._instants: dict[str, list[Event]] = defaultdict(list)
        self._waiting = 0

    def add(self, events: list[Event]) -> None:
        complete = self._complete
        for event in events:
            phase = event.ph
            if phase == "X":
                complete[event.cat].append(event)
            elif phase != "f" and phase != "s":  # flows only repeat the correlation ids
                self._add_other(event)
        self._waiting += len(events)
        if self._waiting >= BATCH_EVENTS:
            self._pack()

    def finish(self) -> dict[str, pl.DataFrame]:
        """ops, annotations, python, launches, kernels, allocs and ooms, empty ones included."""
        self._pack()
        empty = {
            "ops": self._ops([], typed=True),
            "annotations": self._host([], self.words.names),
            "python": self._host([], self.words.functions),
            "launches": self._launches([]),
            "kernels": self._kernels([], KernelKind.KERNEL),
            "allocs": self._allocs([]),
            "ooms": self._allocs([]),
        }
        return {
            kind: pl.concat(self._parts.pop(kind, [frame]), rechunk=False)
            for kind, frame in empty.items()
        }

    def _add_other(self, event: Event) -> None:
        if event.ph in ("i", "I") and event.name in _INSTANTS:
            self._instants[_INSTANTS[event.name]].append(event)
        elif event.ph == "M" and event.name == "thread_name":
            self.words.thread_names[str(event.pid), str(event.tid)] = event.args.name
        elif event.ph in ("B", "E"):
            self.unknown["begin and end pairs"] += 1
        elif not event.ph:
            self.unknown["no phase"] += 1

    def _pack(self) -> None:
        for category, events in self._complete.items():
            kind = _KINDS.get(category.lower())
            if kind in ("ops", "untyped"):
                self._keep("ops", self._ops(events, typed=kind == "ops"))
            elif kind == "annotations":
                self._keep(kind, self._host(events, self.words.names))
            elif kind == "python":
                # C functions have no line of their own, and are half of all events.
                events = [event for event in events if not event.name.startswith("<built-in ")]
                self._keep(kind, self._host(events, self.words.functions))
            elif kind == "launches":
                self._keep(kind, self._launches(events))
            elif kind in _KERNEL_KINDS:
                self._keep("kernels", self._kernels(events, _KERNEL_KINDS[kind]))
            elif kind is None:
                self.unknown[category] += len(events)
        for kind, events in self._instants.items():
            self._keep(kind, self._allocs(events))
        self._complete.clear()
        self._instants.clear()
        self._waiting = 0

    def _keep(self, kind: str, frame: pl.DataFrame) -> None:
        timed = frame.drop_nulls() if any(column.has_nulls() for column in frame) else frame
        self.bad_times += frame.height - timed.height
        self._parts[kind].append(timed)

    def _host(self, events: list[Event], names: Interned[str]) -> pl.DataFrame:
        return pl.DataFrame(
            {
                "thread": self._threads(events),
                "name": names.column([event.name for event in events]),
                "start_ns": _starts(events),
                "dur_ns": _durations(events),
            }
        )

    def _threads(self, events: list[Event]) -> pl.Series:
        threads = self.words.threads
        return pl.Series([threads[event.pid, event.tid] for event in events], dtype=pl.Int64)

    def _ops(self, events: list[Event], typed: bool) -> pl.DataFrame:
        args = [event.args for event in events]
        stacks = [arg.call_stack for arg in args]
        return self._host(events, self.words.names).with_columns(
            seq=_integers([arg.seq for arg in args]),
            forward_thread=_integers([arg.forward_thread for arg in args], pl.Int32),
            call_stack=self.words.call_stacks.column(stacks) if any(stacks) else _none(),
            dims=self._inputs(events, "args.dims"),
            values=self._inputs(events, "args.values"),
            typed=pl.lit(typed),
        )

    def _inputs(self, events: list[Event], field: str) -> pl.Series | pl.Expr:
        texts = list(map(attrgetter(field), events))
        return self.words.inputs.column(map(bytes, texts)) if any(texts) else _none()

    def _launches(self, events: list[Event]) -> pl.DataFrame:
        correlations = _integers([event.args.correlation for event in events])
        return self._host(events, self.words.names).with_columns(correlation=correlations)

    def _kernels(self, events: list[Event], kind: KernelKind) -> pl.DataFrame:
        devices = [e.pid if e.args.device is None else e.args.device for e in events]
        streams = [e.tid if e.args.stream is None else e.args.stream for e in events]
        return pl.DataFrame(
            {
                "device": self._numbers(devices).cast(pl.Int32, strict=False).fill_null(0),
                "stream": self._numbers(streams),
                "kind": pl.repeat(int(kind), len(events), dtype=pl.Int8, eager=True),
                "name": self.words.names.column([event.name for event in events]),
                "start_ns": _starts(events),
                "dur_ns": _durations(events),
                "correlation": _integers([event.args.correlation for event in events]),
                "bytes": _integers([event.args.copied_bytes for event in events]),
            }
        )

    def _numbers(self, ids: list[Id]) -> pl.Series:
        """Devices and streams are 7, "7" or "stream 7"."""
        numbers = {}
        for spelled in dict.fromkeys(ids):
            last = str(spelled).rpartition(" ")[2]
            plain = last.isascii() and last.isdigit() and len(last) < 19
            numbers[spelled] = int(last) if plain else 10**6 + self.words.streams[spelled]
        return pl.Series(list(map(numbers.__getitem__, ids)), dtype=pl.Int64)

    def _allocs(self, events: list[Event]) -> pl.DataFrame:
        args = [event.args for event in events]
        places = [(arg.device_type, arg.device_id) for arg in args]
        devices = {place: self.words.names[_device_name(*place)] for place in dict.fromkeys(places)}
        return pl.DataFrame(
            {
                "thread": self._threads(events),
                "start_ns": _starts(events),
                "device": pl.Series(list(map(devices.__getitem__, places)), dtype=pl.Int32),
                "address": _integers([arg.address for arg in args]),
                "bytes": _integers([arg.bytes for arg in args], fallback=0),
                "total_bytes": _integers([arg.total_bytes for arg in args]),
                "reserved_bytes": _integers([arg.reserved_bytes for arg in args]),
            }
        )


def _none() -> pl.Expr:
    return pl.lit(NONE, pl.Int32)


def _device_name(kind: int, index: int) -> str:
    return "cpu" if kind == 0 else f"{_DEVICE_TYPES.get(kind, 'device')}:{max(index, 0)}"


def _integers(
    values: list[int], dtype: type[pl.DataType] = pl.Int64, fallback: int = NONE
) -> pl.Series:
    try:
        return pl.Series(values, dtype=dtype)
    except (OverflowError, TypeError):
        limit = 2**63 if dtype == pl.Int64 else 2**31
        return pl.Series([v if -limit <= v < limit else fallback for v in values], dtype=dtype)


def _durations(events: list[Event]) -> pl.Series:
    micros = pl.Series([event.dur for event in events], dtype=pl.Float64)
    nanos = (micros * 1000).round().cast(pl.Int64, strict=False)
    usable = micros.is_between(0, MAX_DURATION_US)
    return nanos if usable.all() else nanos.set(~usable, None)


def _starts(events: list[Event]) -> pl.Series:
    """Exact nanoseconds; null for what is not a time."""
    if not events:
        return pl.Series(dtype=pl.Int64)
    joined = b"\0".join([event.ts for event in events]).decode(errors="replace")
    texts = pl.Series([joined.replace('"', "")]).str.split("\0").explode()
    if len(texts) != len(events):  # a salvaged time can hold any byte
        texts = pl.Series([bytes(event.ts).decode(errors="replace") for event in events])
    nanos = texts.cast(pl.Decimal(19, 3), strict=False).to_physical()
    usable = nanos.abs() < 2**61
    return (nanos if usable.all() else nanos.set(~usable.fill_null(False), None)).cast(pl.Int64)
