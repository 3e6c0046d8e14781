"""Watches whether memory climbs from step to step, and then looks closely for a few steps."""

from collections import deque

from torchblame.record.memory import keepers, system
from torchblame.record.memory.heap import HeapProbe
from torchblame.record.memory.levels import bytes_on_gpus, next_node_number
from torchblame.record.memory.malloc import FreeRoom
from torchblame.record.parts import Part, PartContext, Step
from torchblame.store.schema import NONE
from torchblame.store.schema.memory import Growth

_SHORTEST_STRETCH, _STRETCHES_IN_RUN, _READINGS_IN_STRETCH = 4, 16, 4
# Our own tables grow too, by less.
_LEAST_RISE_BYTES, _LEAST_RISE_BYTES_A_STEP = 256 * 2**10, 4 * 2**10
_HELD_PER_CAPTURED = 2  # events wait in buffers, and are copied to be written
_MOST_PROBES, _PROBES_APART = 8, 3  # the run is this many times as long by the next
_SHORTEST_INTERVAL, _LONGEST_INTERVAL = 2, 20  # a probe has three
# The hooks come off once no step has ended for this long, and for this many usual steps.
_LONGEST_PAUSE_NS, _LONGEST_PAUSE_STEPS = 5 * 10**9, 10


class GrowthWatch(Part):
    def __init__(self, context: PartContext) -> None:
        self._context = context
        self._steps = self._reading_due = self._stretch_began = self._probe_due = 0
        self._lowest: tuple[int, int] | None = None  # in this stretch: the process's, and the GPUs'
        self._floors: deque[tuple[int, int, int]] = deque(maxlen=3)  # those, and the held bytes
        self._probes_left = _MOST_PROBES
        self._probe: _Probe | None = None
        self._is_wanted = self._in_window = False
        self._last_end_ns = self._mapped_bytes = 0
        self._size = system.OwnSize()
        self._free_room = FreeRoom(context.meta.start_ns)

    def step_ended(self, step: Step) -> None:
        self._steps += 1
        if self._steps >= self._reading_due:
            self._read(step.end_ns)
        if self._is_wanted:
            self._advance_probe(step)

    def tick(self, now_ns: int) -> None:
        if (probe := self._probe) and now_ns > probe.deadline_ns:
            probe.stop()

    def window_opened(self) -> None:
        """A probe adds a little to Python's time, so none begins in a short window."""
        self._in_window = self._context.settings.schedule == "default"

    def window_closed(self) -> None:
        self._in_window = False

    def run_ended(self, end_ns: int, error: BaseException | None) -> None:
        self._end_stretch(NONE)  # the program may have let go of everything by now

    def recording_stopped(self) -> None:
        self._end_probe()

    def close(self) -> None:
        self._end_probe()
        self._size.close()

    def _end_probe(self) -> None:
        if self._probe:
            self._probe.stop()
            self._probe = None

    def _read(self, end_ns: int) -> None:
        length = max(_SHORTEST_STRETCH, self._stretch_began // _STRETCHES_IN_RUN)
        self._reading_due = self._steps + length // _READINGS_IN_STRETCH
        own, self._mapped_bytes = self._size.read_with_mapped() or (NONE, 0)
        on_gpus = bytes_on_gpus()
        lowest = self._lowest or (own, on_gpus)
        self._lowest, self._last_end_ns = (min(own, lowest[0]), min(on_gpus, lowest[1])), end_ns
        if self._steps - self._stretch_began < length:
            return
        ours = _HELD_PER_CAPTURED * self._context.observer.captured_bytes()
        free = self._free_room.read(end_ns)
        lowest_own, lowest_on_gpus = self._lowest
        held = lowest_own if free is None else own - free
        self._floors.append((lowest_own - ours, lowest_on_gpus, held - ours))
        self._end_stretch(NONE if free is None else held)
        least = max(_LEAST_RISE_BYTES, length * _LEAST_RISE_BYTES_A_STEP)
        if len(self._floors) == 3 and self._steps >= self._probe_due and self._probes_left:
            own_climbs, gpus_climb, held_climbs = [
                min(middle - first, last - middle) >= least
                for first, middle, last in zip(*self._floors, strict=True)
            ]
            self._is_wanted |= gpus_climb or (own_climbs and held_climbs)

    def _end_stretch(self, held: int) -> None:
        if self._lowest and self._lowest[0] != NONE:
            row = (self._last_end_ns, self._steps, self._lowest[0], self._mapped_bytes, held)
            self._context.rows["memory_floors"].append(row)
        self._lowest, self._stretch_began = None, self._steps

    def _advance_probe(self, step: Step) -> None:
        if self._probe and self._probe.step_ended(step):
            self._end_probe()
            self._is_wanted, self._probe_due = False, self._steps * _PROBES_APART
            self._probes_left -= 1
            self._context.write_soon()
        elif not self._probe and not self._in_window:
            interval = min(max(self._steps // 8, _SHORTEST_INTERVAL), _LONGEST_INTERVAL)
            self._probe = _Probe(self._context, interval, step)


def _deadline_after(step: Step) -> int:
    length_ns = step.end_ns - step.start_ns
    return step.end_ns + max(_LONGEST_PAUSE_NS, _LONGEST_PAUSE_STEPS * length_ns)


class _Probe:
    """Three readings, an interval apart. What lives only a few steps has settled by the first."""

    def __init__(self, context: PartContext, interval: int, after: Step) -> None:
        self.deadline_ns = _deadline_after(after)
        self._interval = interval
        self._context = context
        self._steps = 0
        self._lengths: list[dict[keepers.Key, int]] = []
        self._node_numbers: list[int] = []
        self._heap = HeapProbe() if context.meta.recorder == "native" else None

    def step_ended(self, step: Step) -> bool:
        """Returns whether it has finished."""
        self.deadline_ns = _deadline_after(step)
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
            self._write(step.end_ns)
        return True

    def stop(self) -> None:
        if self._heap:
            self._heap.stop()

    def _write(self, end_ns: int) -> None:
        naming = self._context.observer
        rows: list[tuple[object, ...]] = []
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
        # What an earlier probe saw has then stopped.
        nothing = (*probe, Growth.NOTHING, NONE, NONE, NONE, "", NONE, NONE, 0)
        self._context.rows["growth"].extend(rows or [nothing])
