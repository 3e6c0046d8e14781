"""Sorts a trace's events by kind, and takes from each the columns of its table."""

from collections import Counter, defaultdict

import numpy as np

from torchblame.importers.parsing.collectives import NOT_COLLECTIVES, collective_row
from torchblame.importers.parsing.events import Event
from torchblame.importers.parsing.numbers import natural
from torchblame.importers.parsing.rows import Batch, Rows
from torchblame.importers.parsing.vocabulary import Interned, Vocabulary, plain_id
from torchblame.store.schema import NONE, KernelKind, WaitKind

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
    "cuda_sync": "waits",
    **dict.fromkeys(("trace", "gpu_user_annotation", "overhead"), "no_work"),
}
_KERNEL_KINDS = {"kernels": KernelKind.KERNEL, "copies": KernelKind.COPY, "fills": KernelKind.FILL}
_WAIT_KINDS = {
    "Stream Wait Event": WaitKind.STREAM_FOR_EVENT,
    "Event Sync": WaitKind.HOST_FOR_EVENT,
    "Stream Sync": WaitKind.HOST_FOR_STREAM,
    "Context Sync": WaitKind.HOST_FOR_DEVICE,
}
_NO_STREAM = 2**32 - 1
_INSTANTS = {"[memory]": "allocs", "[OutOfMemory]": "ooms"}
# c10::DeviceType
_DEVICE_TYPES = {0: "cpu", 1: "cuda", 6: "cuda", 9: "xla", 12: "xpu", 13: "mps", 15: "hpu"}

Columns = dict[str, type[np.signedinteger]]
_HOST: Columns = {"thread": np.int64, "name": np.int32}
_OP: Columns = {"seq": np.int64, "forward_thread": np.int32, "typed": np.int8}
_OP |= dict.fromkeys(("call_stack", "dims", "values", "types"), np.int32)
_KERNEL: Columns = {"device": np.int32, "stream": np.int64, "kind": np.int8, "name": np.int32}
_WAIT: Columns = {"device": np.int32, "stream": np.int64, "kind": np.int8}
_WAIT |= dict.fromkeys(("correlation", "event_stream", "event_correlation"), np.int64)
_COLLECTIVE: Columns = {"group": np.int32, "sequence": np.int64, "peer": np.int32}
_ALLOC: Columns = {"thread": np.int64, "device": np.int32}
_ALLOC |= dict.fromkeys(("address", "bytes", "total_bytes", "reserved_bytes"), np.int64)


def kind_of(category: str) -> str | None:
    return _KINDS.get(category.lower())


class Collector:
    """The events of one file. Times are still on the file's own clock.

    The loops here run once an event, while the decoded piece is still in the cache.
    """

    def __init__(self, words: Vocabulary) -> None:
        self.words = words
        self.unknown = Counter[str]()
        self._devices: dict[tuple[int, int], int] = {}
        self._rows = {
            "ops": Rows(_HOST | _OP),
            "annotations": Rows(_HOST),
            "python": Rows(_HOST),
            "launches": Rows(_HOST | {"correlation": np.int64}),
            "kernels": Rows(_KERNEL | {"correlation": np.int64, "bytes": np.int64}),
            "waits": Rows(_WAIT),
            "collectives": Rows(_HOST | _COLLECTIVE | {"bytes": np.int64}),
            "allocs": Rows(_ALLOC, instants=True),
            "ooms": Rows(_ALLOC, instants=True),
        }

    def add(self, events: list[Event]) -> None:
        complete, instants = defaultdict(list), defaultdict(list)
        for event in events:
            phase = event.ph
            if phase == "X":
                complete[event.cat].append(event)
            elif phase == "i" or phase == "I":
                instants[event.name].append(event)
            elif phase != "f" and phase != "s":  # flows only repeat the correlation ids
                self._add_other(event)
        for category, alike in complete.items():
            self._add_complete(category, alike)
        for name, kind in _INSTANTS.items():
            self._add_memory(kind, instants[name])

    def finish(self) -> dict[str, list[Batch]]:
        """Each kind of event has one batch at least."""
        return {kind: rows.finish() for kind, rows in self._rows.items()}

    def _add_other(self, event: Event) -> None:
        if event.ph == "M" and event.name == "thread_name":
            thread = plain_id(event.pid), plain_id(event.tid)
            self.words.thread_names[thread] = str(event.args.name or "")
        elif event.ph in ("B", "E"):
            self.unknown["begin and end pairs"] += 1
        elif not event.ph:
            self.unknown["no phase"] += 1

    def _add_complete(self, category: str, events: list[Event]) -> None:
        kind = kind_of(category)
        if kind in ("ops", "untyped"):
            self._add_ops(events, typed=kind == "ops")
        elif kind == "annotations":
            self._add_named(kind, events, self.words.names)
        elif kind == "python":
            # C functions have no line of their own, and are half of all events.
            events = [event for event in events if not event.name.startswith("<built-in ")]
            self._add_named(kind, events, self.words.functions)
        elif kind == "launches":
            self._add_launches(events)
        elif kind == "waits":
            self._add_waits([event for event in events if event.name in _WAIT_KINDS])
        elif kind in _KERNEL_KINDS:
            self._add_kernels(events, int(_KERNEL_KINDS[kind]))
        elif kind is None:
            self.unknown[category] += len(events)

    def _add_named(self, kind: str, events: list[Event], names: Interned[str]) -> None:
        threads = self.words.threads
        row: list[int] = []
        for e in events:
            row += threads[e.pid, e.tid], names[e.name]
        self._rows[kind].add(events, row)

    def _add_ops(self, events: list[Event], typed: int) -> None:
        words = self.words
        threads, names, stacks, inputs = words.threads, words.names, words.call_stacks, words.inputs
        row: list[int] = []
        for e in events:
            args = e.args
            dims = args.dims or args.old_dims
            row += (
                threads[e.pid, e.tid],
                names[e.name],
                args.seq,
                args.forward_thread,
                typed,
                stacks[args.call_stack] if args.call_stack else NONE,
                inputs[bytes(dims)] if dims else NONE,
                inputs[bytes(args.values)] if args.values else NONE,
                inputs[bytes(args.types)] if args.types else NONE,
            )
            if args.collective and args.collective not in NOT_COLLECTIVES:
                described = [threads[e.pid, e.tid], *collective_row(args, words)]
                self._rows["collectives"].add([e], described)
        self._rows["ops"].add(events, row)

    def _add_launches(self, events: list[Event]) -> None:
        threads, names = self.words.threads, self.words.names
        row: list[int] = []
        for e in events:
            row += threads[e.pid, e.tid], names[e.name], e.args.correlation
        self._rows["launches"].add(events, row)

    def _add_kernels(self, events: list[Event], kind: int) -> None:
        numbers, names = self.words.streams, self.words.names
        row: list[int] = []
        for e in events:
            args = e.args
            device = numbers[e.pid if args.device is None else args.device]
            stream = numbers[e.tid if args.stream is None else args.stream]
            row += device, stream, kind, names[e.name], args.correlation, args.copied_bytes
        self._rows["kernels"].add(events, row)

    def _add_waits(self, events: list[Event]) -> None:
        row: list[int] = []
        for e in events:
            args = e.args
            stream = natural(e.tid if args.stream is None else args.stream, _NO_STREAM)
            row += (
                self.words.streams[e.pid if args.device is None else args.device],
                NONE if stream is None else stream,
                _WAIT_KINDS[e.name],
                args.correlation,
                args.event_stream if args.event_stream < _NO_STREAM else NONE,
                args.event_correlation,
            )
        self._rows["waits"].add(events, row)

    def _add_memory(self, kind: str, events: list[Event]) -> None:
        threads, devices = self.words.threads, self._devices
        row: list[int] = []
        for e in events:
            args = e.args
            place = args.device_type, args.device_id
            if place not in devices:
                devices[place] = self.words.names[_device_name(*place)]
            row += (
                threads[e.pid, e.tid],
                devices[place],
                args.address,
                args.bytes,
                args.total_bytes,
                args.reserved_bytes,
            )
        self._rows[kind].add(events, row)


def _device_name(kind: int, index: int) -> str:
    return "cpu" if kind == 0 else f"{_DEVICE_TYPES.get(kind, 'device')}:{max(index, 0)}"
