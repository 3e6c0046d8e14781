"""The parts that follow every recording. They hear of each event in this order."""

from torchblame.record.memory.levels import MemoryLevels
from torchblame.record.parts import Part, PartContext, PartMaker, Step
from torchblame.record.program.thread_names import ThreadNames
from torchblame.record.regions import RegionSwitch
from torchblame.record.steps.cpu_levels import CpuLevels


class _MemoryLevels(Part):
    def __init__(self, context: PartContext) -> None:
        self._levels = MemoryLevels(context.observer, context.rows)

    def step_may_end(self, now_ns: int) -> None:
        self._levels.read(now_ns)

    def step_ended(self, step: Step) -> None:
        self._levels.end_step(step.end_ns)

    def close(self) -> None:
        self._levels.close()


PARTS: list[PartMaker] = [
    CpuLevels,
    lambda context: _MemoryLevels(context) if context.settings.memory else None,
    RegionSwitch,
    ThreadNames,
]
