"""Times a fixed piece of work now and then, to tell a slower machine from a slower program."""

from torchblame.record.parts import Part, PartContext, Step

_LEAST_GAP_NS = 20_000_000


class SpeedProbes(Part):
    def __init__(self, context: PartContext) -> None:
        self._rows = context.rows["speed_probes"]
        self._clock = context.clock
        self._due_ns = 0

    def step_ended(self, step: Step) -> None:
        if step.end_ns >= self._due_ns:
            self._due_ns = step.end_ns + _LEAST_GAP_NS
            sum(range(200))  # warms the caches
            start_ns = self._clock()
            sum(range(600))
            self._rows.append((step.end_ns, self._clock() - start_ns))
