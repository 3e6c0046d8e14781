"""Watches whether memory climbs from step to step, and then looks closely for a few steps."""

from collections import deque

from torchblame.record.memory import keepers, system
from torchblame.record.memory.collector import CollectorWatch
from torchblame.record.memory.heap import HeapProbe
from torchblame.record.memory.levels import bytes_on_gpus, next_node_number
from torchblame.record.parts import Part, PartContext, Step
from torchblame.store.schema import NONE
from torchblame.store.schema.memory import Growth

_SHORTEST_STRETCH, _STRETCHES_IN_RUN, _READINGS_IN_STRETCH = 4, 16, 4
# Our own tables grow too, by less.
_LEAST_RISE_BYTES, _LEAST_RISE_BYTES_A_STEP = 256 * 2**10, 4 * 2**10
_MOST_PROBES, _PROBES_APART = 8, 3  # the run is this many times as long by the next
_SHORTEST_INTERVAL, _LONGEST_INTERVAL = 4, 20  # a probe has three


class GrowthWatch(Part):
    def __init__(self, context: PartContext) -> None:
        self._context = context
        self._steps = self._reading_due = self._stretch_began = self._probe_due = 0
        self._lowest: tuple[int, int] | None = None  # in this stretch: ours, and on the GPUs
        self._floors: deque[tuple[int, int]] = deque(maxlen=3)
        self._probes_left = _MOST_PROBES
        self._probe: _Probe | None = None
        self._is_wanted = self._in_window = False
        self._collector: CollectorWatch | None = None
        self._last_end_ns = 0

    def step_ended(self, step: Step) -> None:
        self._steps += 1
        if self._steps >= self._reading_due:
            self._read(step.end_ns)
        if self._collector:  # memory has climbed
            self._collector.step_ended(step.end_ns)
            self._advance_probe(step.end_ns)

    def window_opened(self) -> None:
        """A probe adds a little to Python's time, so none begins in a short window."""
        self._in_window = self._context.settings.schedule == "default"

    def window_closed(self) -> None:
        self._in_window = False

    def run_ended(self, end_ns: int, error: BaseException | None) -> None:
        self._end_stretch()
        if self._collector:
            self._collector.stop()

    def recording_stopped(self) -> None:
        self.close()

    def close(self) -> None:
        if self._probe:
            self._probe.stop()
            self._probe = None

    def _read(self, end_ns: int) -> None:
        length = max(_SHORTEST_STRETCH, self._stretch_began // _STRETCHES_IN_RUN)
        self._reading_due = self._steps + length // _READINGS_IN_STRETCH
        own, on_gpus = system.own_bytes() or NONE, bytes_on_gpus()
        lowest = self._lowest or (own, on_gpus)
        self._lowest, self._last_end_ns = (min(own, lowest[0]), min(on_gpus, lowest[1])), end_ns
        if self._steps - self._stretch_began < length:
            return
        self._floors.append(self._lowest)
        self._end_stretch()
        least = max(_LEAST_RISE_BYTES, length * _LEAST_RISE_BYTES_A_STEP)
        if len(self._floors) == 3 and self._steps >= self._probe_due and self._probes_left:
            for first, middle, last in zip(*self._floors, strict=True):
                if min(middle - first, last - middle) >= least:
                    self._is_wanted = True
                    self._collector = self._collector or CollectorWatch(self._context, end_ns)

    def _end_stretch(self) -> None:
        if self._lowest and self._lowest[0] != NONE:
            row = (self._last_end_ns, self._steps, self._lowest[0])
            self._context.rows["memory_floors"].append(row)
        self._lowest, self._stretch_began = None, self._steps

    def _advance_probe(self, end_ns: int) -> None:
        if self._probe and self._probe.step_ended(end_ns):
            self.close()
            self._is_wanted, self._probe_due = False, self._steps * _PROBES_APART
            self._probes_left -= 1
            self._context.write_soon()
        elif self._is_wanted and not self._probe and not self._in_window:
            interval = min(max(self._steps // 8, _SHORTEST_INTERVAL), _LONGEST_INTERVAL)
            self._probe = _Probe(self._context, interval)


class _Probe:
    """Three readings, an interval apart. What lives only a few steps has settled by the first."""

    def __init__(self, context: PartContext, interval: int) -> None:
        self._interval = interval
        self._context = context
        self._steps = 0
        self._lengths: list[dict[keepers.Key, int]] = []
        self._node_numbers: list[int] = []
        self._heap = HeapProbe() if context.meta.recorder == "native" else None

    def step_ended(self, end_ns: int) -> bool:
        """Returns whether it has finished."""
        self._steps += 1
        if self._steps % self._interval:
            return False
        if self._heap:
            self._heap.read()
        if self._steps < 3 * self._interval:
            self._lengths.append(keepers.lengths())
            self._node_numbers.append(next_node_number())
            return False
        self.stop()
        if len(self._node_numbers) == 2:  # unless the program's exception cut a reading short
            self._write(end_ns)
        return True

    def stop(self) -> None:
        if self._heap:
            self._heap.stop()

    def _write(self, end_ns: int) -> None:
        naming, rows = self._context.observer, self._context.rows["growth"]
        probe = end_ns, 2 * self._interval
        for kind, stack, size in self._heap.growth(naming) if self._heap else ():
            rows.append((*probe, kind, stack, size, NONE, "", NONE, NONE, 0))
        first, middle = self._lengths[-2:]
        for kept in keepers.find_keepers(first, middle, range(*self._node_numbers)):
            stack = naming.child_stack(NONE, *kept.place, NONE) if kept.place else NONE
            kind, size = (
                (Growth.GRAPH, NONE) if kept.bytes is None else (Growth.CONTAINER, kept.bytes)
            )
            where = (
                (naming.name(kept.storage[0]), kept.storage[1]) if kept.storage else (NONE, NONE)
            )
            rows.append(
                (*probe, kind, stack, size, kept.items, kept.path, *where, kept.tensor_bytes)
            )
