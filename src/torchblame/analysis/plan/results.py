"""What `torchblame plan` answers. The fields are the keys of its JSON."""

from dataclasses import asdict, dataclass, field
from typing import Any

from torchblame.analysis.memory.results import PARTS
from torchblame.analysis.model.stages import Notice


@dataclass(frozen=True)
class Holder:
    file: str | None
    line: int | None
    function: str | None
    source: str | None
    part: str
    bytes: int


@dataclass(frozen=True)
class Peak:
    batch: int | None
    peak_bytes: int | None  # None where it can't be told; it is then between the next two
    least_bytes: int
    most_bytes: int
    phase: str | None
    file: str | None  # the allocation that reaches it
    line: int | None
    parts: dict[str, int] | None
    lines: list[Holder]  # without `peak_bytes`, what is in doubt
    checkpointed: list[str] = field(default_factory=list)
    patterns: list[str] = field(default_factory=list)  # the same modules in short
    added_ms: float | None = None  # to a step at this batch size, by recomputing
    added_share: float | None = None

    def as_json(self) -> dict[str, Any]:
        fields = asdict(self)
        parts = fields.pop("parts") or dict.fromkeys(PARTS)
        return fields | {f"{part}_bytes": size for part, size in parts.items()}


@dataclass(frozen=True)
class Plan:
    device: str
    rank: int
    stage: str
    step: int  # the one that was replayed
    recorded_batch: int | None
    batch_found_by: str | None  # "loader", "shapes" or "option"
    recorded_batches: list[int]  # of every recording that was given
    recorded: Peak
    predicted: Peak
    memory_bytes: int | None
    fits: bool | None  # whether `predicted` does
    max_batch: int | None  # 0 if none fits
    spare_batch: int | None  # the largest that leaves a tenth of the memory free
    suggested: Peak | None  # the cheapest checkpoints that make it fit, or else the closest
    warnings: list[Notice]

    def as_json(self) -> dict[str, Any]:
        peaks = {name: getattr(self, name) for name in ("recorded", "predicted", "suggested")}
        return {
            **vars(self),
            **{name: peak and peak.as_json() for name, peak in peaks.items()},
            "warnings": [notice._asdict() for notice in self.warnings],
        }
