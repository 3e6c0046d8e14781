"""The pids, tids and flow ids of one Chrome trace, which its processes must not share."""

from collections.abc import Iterator
from itertools import count

from torchblame.report.exports.trace_json import event
from torchblame.store.meta import ProcessMeta
from torchblame.store.schema import NONE

_MADE_UP_IDS = 1 << 30  # above the systems' own ids, and still within the viewers' 32 bits


class Tracks:
    """Ids are the real ones where those are free and fit."""

    def __init__(self, labels: dict[str, str]) -> None:
        """`labels` names each process, by its id."""
        self._labels = labels
        self._ids: dict[tuple[object, ...], int] = {}
        self._taken: set[tuple[str, int]] = set()
        self._spare = count(_MADE_UP_IDS)
        self._names: list[bytes] = []
        self._next_serial = 1

    def host(self, meta: ProcessMeta) -> int:
        return self._pid((meta.id,), meta.pid or NONE, self._labels[meta.id])

    def device(self, meta: ProcessMeta, device: int) -> int:
        return self._pid((meta.id, device), device, f"{self._labels[meta.id]}: GPU {device}")

    def thread(self, pid: int, own: int, name: str, beside: str = "") -> int:
        """The track of a thread or stream, or of one `beside` it."""
        key = pid, own, beside
        if key not in self._ids:
            # Perfetto takes equal tids for one thread, even in different processes.
            tid = self._ids[key] = self._claim("tid", NONE if beside else own)
            args = {"name": f"{name}: {beside}" if beside else name}
            self._names.append(event(ph="M", name="thread_name", pid=pid, tid=tid, args=args))
        return self._ids[key]

    def serials(self, amount: int) -> int:
        """The first of that many unused numbers, for flows and operators."""
        self._next_serial += amount
        return self._next_serial - amount

    def names(self) -> Iterator[bytes]:
        return iter(self._names)

    def _pid(self, key: tuple[object, ...], wanted: int, name: str) -> int:
        if key not in self._ids:
            pid = self._ids[key] = self._claim("pid", wanted)
            args = {"name": name}
            self._names.append(event(ph="M", name="process_name", pid=pid, tid=0, args=args))
        return self._ids[key]

    def _claim(self, kind: str, wanted: int) -> int:
        usable = 0 <= wanted < _MADE_UP_IDS and (kind, wanted) not in self._taken
        number = wanted if usable else next(self._spare)
        self._taken.add((kind, number))
        return number
