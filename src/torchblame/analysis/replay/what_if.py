"""`report --what-if`."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import polars as pl

from torchblame.analysis.replay.changes import Change
from torchblame.analysis.replay.model import Outcome, Replay
from torchblame.analysis.replay.targets import Targets
from torchblame.analysis.time.sums import PLACE
from torchblame.errors import TorchblameError

Factors = Mapping[str, float] | Iterable[tuple[str, float]]  # by target

_LARGEST_FACTOR = 1e6
_LIMITS = {"loop": "host", "worker": "workers"}
_TOP_LINES = 5


@dataclass(frozen=True)
class Scaled:
    target: str
    kind: str  # line, module, kernel, phase or comm
    factor: float
    work_ms: float  # of it in a step, as it is: on the host, in workers and on devices together


@dataclass(frozen=True)
class WhatIf:
    """Times are of the mean step, without what recording added to it."""

    changes: list[Scaled]
    before_ms: float
    after_ms: float
    # What has the most of the critical path: host, thread, workers, device or comm.
    limited_by: str
    limited_before_by: str
    rank: int | None  # which has the most of it, where several are replayed
    lines: pl.DataFrame  # that path's costliest: file, line, function, lane, critical_ms


def parse_changes(texts: Iterable[str]) -> list[tuple[str, float]]:
    """Each is TARGET=FACTOR."""
    changes = []
    for text in texts:
        target, _, factor = text.rpartition("=")
        try:
            changes.append(_checked(target.strip(), float(factor)))
        except ValueError:
            raise _bad_change(text) from None
    return changes


def _checked(target: str, factor: float) -> tuple[str, float]:
    if not target or not 0 <= factor <= _LARGEST_FACTOR:
        raise _bad_change(f"{target}={factor:g}")
    return target, float(factor)


def _bad_change(text: str) -> TorchblameError:
    return TorchblameError(
        "bad-what-if",
        f"--what-if {text!r} is not TARGET=FACTOR with a factor from 0 to {_LARGEST_FACTOR:,.0f}. "
        "For a line that takes half as long, write train.py:12=0.5.",
    )


def what_if(
    replay: Replay,
    stacks: pl.DataFrame,
    kernels: pl.DataFrame | None,
    factors: Factors,
) -> WhatIf:
    pairs = [_checked(*p) for p in (factors.items() if isinstance(factors, Mapping) else factors)]
    if not replay.steps:
        raise TorchblameError(
            "no-replay", "there is no recorded step to replay. Record more steps, or another stage."
        )
    if replay.is_blind:
        raise TorchblameError(
            "no-replay",
            "the work ran on a device whose kernels were not captured, so there is no telling what "
            "a change would gain. Record again with device activity.",
        )
    names = [] if kernels is None else kernels["name"].drop_nulls().unique().sort().to_list()
    targets = Targets(stacks, names)
    found = [(target, *targets.find(target), factor) for target, factor in pairs]
    outcome = replay.changed([Change(work, factor) for _, _, work, factor in found])
    path = _path(replay, outcome)
    return WhatIf(
        changes=[
            Scaled(name, kind, factor, replay.work_ms(work)) for name, kind, work, factor in found
        ],
        before_ms=replay.step_ms(replay.unchanged),
        after_ms=replay.step_ms(outcome),
        limited_by=_limit(path),
        limited_before_by=_limit(_path(replay, replay.unchanged)),
        rank=_sums(path, "rank")["rank"][0] if len(replay.ranks) > 1 and path.height else None,
        lines=_sums(path.drop_nulls("file"), *PLACE, "lane").head(_TOP_LINES),
    )


def _path(replay: Replay, outcome: Outcome) -> pl.DataFrame:
    return replay.critical(outcome).with_columns(pl.col("lane").replace(_LIMITS))


def _sums(path: pl.DataFrame, *keys: str) -> pl.DataFrame:
    sums = path.group_by(keys).agg(pl.sum("critical_ms")).sort(keys)
    return sums.sort("critical_ms", descending=True, maintain_order=True)


def _limit(path: pl.DataFrame) -> str:
    return str(_sums(path, "lane")["lane"].first() or _LIMITS["loop"])
