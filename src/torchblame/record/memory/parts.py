"""The parts that follow memory."""

import sys

from torchblame.record.memory.collector import CollectorWatch
from torchblame.record.memory.copies import WorkerCopies
from torchblame.record.memory.growth import GrowthWatch
from torchblame.record.memory.headroom import Headroom
from torchblame.record.memory.levels import StepMemory
from torchblame.record.memory.spikes import GraphSizes, PeakSteering
from torchblame.record.parts import PartMaker


def _unless_turned_off(make: PartMaker) -> PartMaker:
    return lambda context: make(context) if context.settings.memory else None


_EVERYWHERE: list[PartMaker] = [StepMemory, GraphSizes, PeakSteering, GrowthWatch, CollectorWatch]
_ON_LINUX: list[PartMaker] = [Headroom, WorkerCopies] if sys.platform == "linux" else []
MEMORY_PARTS = [_unless_turned_off(make) for make in _EVERYWHERE + _ON_LINUX]
