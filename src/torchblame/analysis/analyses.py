"""The further analyses. To add one, define an `Analysis` in its own folder and list it here."""

from itertools import chain
from typing import Any

import polars as pl

from torchblame.analysis.budget.analysis import BUDGET
from torchblame.analysis.device import Device, DeviceDetail, merge_devices, reduce_device
from torchblame.analysis.memory import MEMORY
from torchblame.analysis.model.analysis import Analysis
from torchblame.analysis.model.stages import Part
from torchblame.analysis.patterns import PATTERNS
from torchblame.analysis.ranks import RANKS
from torchblame.analysis.replay.analysis import REPLAY
from torchblame.analysis.roofline.analysis import WORK
from torchblame.analysis.time.generation import GENERATION
from torchblame.analysis.time.pauses import find_pauses

DEVICE: Analysis[DeviceDetail | None, list[DeviceDetail | None], Device | None] = Analysis(
    name="device",
    reduce=reduce_device,
    gather=lambda process, windows: Part(windows),
    merge=lambda job, details: merge_devices([*chain(*details)]),
)
PAUSES: Analysis[None, pl.DataFrame, pl.DataFrame] = Analysis(
    name="pauses",
    gather=lambda process, windows: Part(find_pauses(process)),
    merge=lambda job, details: pl.concat(details),
)

ANALYSES: tuple[Analysis[Any, Any, Any], ...] = (
    DEVICE,
    MEMORY,
    RANKS,
    PAUSES,
    BUDGET,
    GENERATION,
    WORK,
    REPLAY,
    PATTERNS,
)
