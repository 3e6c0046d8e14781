"""What a further analysis is. `analysis.analyses` lists them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, cast

import polars as pl

from torchblame.analysis.model.packed import Packed, RankCosts
from torchblame.analysis.model.stages import Linked, Notice, Outline, Part, Reduced

OfWindow = TypeVar("OfWindow")
OfProcess = TypeVar("OfProcess")
OfRun = TypeVar("OfRun")

Stacked = dict[str, Packed[pl.DataFrame]]  # each analysis's `Part.stacked`


@dataclass(frozen=True)
class Job:
    """What is known when the processes are merged."""

    processes: list[Reduced]  # the main ones that are reported, by rank and then by start
    rank_costs: RankCosts  # `Run.rank_costs`
    stacks: pl.DataFrame  # `Run.stacks`
    stacked: list[Stacked]  # for each process


@dataclass(frozen=True, kw_only=True)
class Analysis(Generic[OfWindow, OfProcess, OfRun]):
    """Three steps, each of which makes something smaller of many.

    `reduce` sees each window of a process in time order, and may have nothing to say of one. An
    analysis of the small tables alone, such as the steps, leaves it out. `gather` then sees the
    process and what its windows gave; its detail must pickle. `merge` gets one detail for each of
    `Job.processes`, and `Run.results` holds what it returns.
    """

    name: str
    reduce: Callable[[Linked], Part[OfWindow] | None] | None = None
    gather: Callable[[Outline, list[OfWindow]], Part[OfProcess]]
    merge: Callable[[Job, list[OfProcess]], OfRun]
    warnings: Callable[[OfRun], list[Notice]] | None = None
    # Whether DataLoader workers are reduced and gathered too. Only their charges are kept.
    charges_workers: bool = False


class Results:
    """What each analysis merges to. `results[ANALYSIS]` has that analysis's type."""

    def __init__(self, job: Job, analyses: Iterable[Analysis[Any, Any, Any]]) -> None:
        self._merged: dict[str, object] = {}
        self.warnings: list[Notice] = []
        for analysis in analyses:
            details = [process.details[analysis.name].open() for process in job.processes]
            merged = self._merged[analysis.name] = analysis.merge(job, details)
            self.warnings += analysis.warnings(merged) if analysis.warnings else []

    def __getitem__(self, analysis: Analysis[Any, Any, OfRun]) -> OfRun:
        return cast(OfRun, self._merged[analysis.name])
