"""The parts that follow every recording. They hear of each event in this order."""

from torchblame.record.communication.part import make_communication
from torchblame.record.device.part import DevicePart
from torchblame.record.memory.parts import MEMORY_PARTS
from torchblame.record.parts import Part, PartMaker
from torchblame.record.program.sources import keep_sources
from torchblame.record.pulse.part import PulsePart
from torchblame.record.pulse.thinning import StepThinning
from torchblame.record.regions import RegionSwitch
from torchblame.record.session.setting_calls import SettingCalls
from torchblame.record.session.thread_names import ThreadNames
from torchblame.record.settings import Settings
from torchblame.record.stall_notice import StallNotice
from torchblame.record.steps.cpu_levels import CpuLevels
from torchblame.record.steps.speed_probes import SpeedProbes


class _KeptSources(Part):
    """Under the launcher they have been kept since Python started."""

    def __init__(self) -> None:
        self._undo = keep_sources()

    def close(self) -> None:
        self._undo()


PARTS: list[PartMaker] = [
    DevicePart,  # first, so that it marks a step's end on the device at once
    CpuLevels,
    SpeedProbes,
    PulsePart,
    *MEMORY_PARTS,
    RegionSwitch,
    ThreadNames,
    SettingCalls,
    make_communication,
    StallNotice,
    lambda context: None if Settings.inherited() else _KeptSources(),
    StepThinning,  # last, so that it sees the rows of the others
]
