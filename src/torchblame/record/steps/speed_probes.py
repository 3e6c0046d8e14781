"""Times a fixed piece of work now and then, to tell a slower machine from a slower program."""

from torchblame.record.parts import Part, PartContext, Step

# A short run needs them close together. In a long one they would add up to a cost.
_EARLY_PROBES, _EARLY_GAP_NS, _LATER_GAP_NS = 250, 20_000_000, 100_000_000


class SpeedProbes(Part):
    def __init__(self, context: PartContext) -> None:
        self._rows = context.rows["speed_probes"]
        self._clock = context.clock
        self._due_ns = self._probes = 0

    def step_ended(self, step: Step) -> None:
        if step.end_ns >= self._due_ns:
            self._probes += 1
            gap_ns = _EARLY_GAP_NS if self._probes < _EARLY_PROBES else _LATER_GAP_NS
            self._due_ns = step.end_ns + gap_ns
            sum(range(200))  # warms the caches
            start_ns = self._clock()
            sum(range(600))
            self._rows.append((step.end_ns, self._clock() - start_ns))
