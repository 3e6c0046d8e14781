"""The parts that follow every recording. They hear of each event in this order."""

from torchblame.record.memory.levels import MemoryLevels
from torchblame.record.parts import Part, PartContext, PartMaker, Step
from torchblame.record.program.sources import keep_sources
from torchblame.record.program.thread_names import ThreadNames
from torchblame.record.regions import RegionSwitch
from torchblame.record.settings import Settings
from torchblame.record.steps.cpu_levels import CpuLevels
from torchblame.record.steps.speed_probes import SpeedProbes


class _MemoryLevels(Part):
    def __init__(self, context: PartContext) -> None:
        self._levels = MemoryLevels(context.observer, context.rows)

    def step_may_end(self, now_ns: int) -> None:
        self._levels.read(now_ns)

    def step_ended(self, step: Step) -> None:
        self._levels.end_step(step.end_ns)

    def close(self) -> None:
        self._levels.close()


class _KeptSources(Part):
    """Under the launcher they have been kept since Python started."""

    def __init__(self) -> None:
        self._undo = keep_sources()

    def close(self) -> None:
        self._undo()


PARTS: list[PartMaker] = [
    CpuLevels,
    SpeedProbes,
    lambda context: _MemoryLevels(context) if context.settings.memory else None,
    RegionSwitch,
    ThreadNames,
    lambda context: None if Settings.inherited() else _KeptSources(),
]
