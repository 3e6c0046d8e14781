"""Says which part of the run each stored stretch is in.

The recorder could not say so for the unplaced ones. They are divided by the steps, whose true
beginnings are known by now, and a piece of a step joins the stretch that has the rest of it.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import polars as pl

from torchblame.analysis.budget.results import (
    BETWEEN,
    EXIT,
    OWN_WORK,
    START_UP,
    STEPLESS,
    UNFINISHED,
)
from torchblame.store.schema import NONE
from torchblame.store.schema.pulse import StretchKind

_SCHEMA = {
    "part": pl.String,
    "stage": pl.String,
    "kind": pl.Int8,
    **dict.fromkeys(("start_ns", "total_ns", "first_step", "last_step", "steps"), pl.Int64),
    "usual_ns": pl.Int64,
}


class Placed(NamedTuple):
    # Row i is stretch i: part, stage, kind, start_ns, total_ns, first_step, last_step, steps,
    # usual_ns, and `steady`: whether it is after the reported stage's warm-up and among the steps.
    stretches: pl.DataFrame
    shares: pl.DataFrame  # stored (a stretch's id), thread, stretch, total_ns: what goes where


@dataclass
class _Stretch:
    part: str
    stage: str | None
    kind: int
    start_ns: int
    total_ns: int = 0
    first_step: int | None = None
    last_step: int | None = None
    steps: int = 0
    usual_ns: int | None = None


def place(stored: pl.DataFrame, steps: pl.DataFrame, stage: str, complete: bool) -> Placed:
    """`steps` are those of every stage, in time order, as in `Linked.steps`."""
    placer = _Placer(steps, complete)
    stored = stored.sort("start_ns", "id")
    for row in stored.filter(pl.col("kind") != StretchKind.UNPLACED).iter_rows(named=True):
        placer.add_placed(row)
    placer.add_unplaced(stored.filter(pl.col("kind") == StretchKind.UNPLACED))
    rows = pl.DataFrame([vars(stretch) for stretch in placer.stretches], _SCHEMA)
    shares = [(*key, total_ns) for key, total_ns in placer.shares.items()]
    columns = dict.fromkeys(("stored", "thread", "stretch", "total_ns"), pl.Int64)
    return Placed(
        rows.with_columns(steady=_is_steady(placer.steps, stage)),
        pl.DataFrame(shares, columns, orient="row"),
    )


def _is_steady(steps: pl.DataFrame, stage: str) -> pl.Expr:
    own = steps.filter(pl.col("stage") == stage)
    first = own["warmup"].not_().arg_true().head(1).to_list()
    if not first:
        return pl.lit(False)
    from_ns: int = own["end_ns"][first[0] - 1] if first[0] else own["start_ns"][0]
    warms_up = (pl.col("kind") == StretchKind.WARMUP) & (pl.col("stage") == stage)
    among_steps = pl.col("stage").is_not_null() | (pl.col("part") == BETWEEN)
    # A stretch takes in the moment before its first step, so it is judged by where it would end.
    return among_steps & ~warms_up & (pl.col("start_ns") + pl.col("total_ns") > from_ns)


class _Placer:
    def __init__(self, steps: pl.DataFrame, complete: bool) -> None:
        self.stretches: list[_Stretch] = []
        self.shares: dict[tuple[int, int, int], int] = defaultdict(int)
        self.steps = steps.filter(pl.col("found_by") != "run")
        self._starts: list[int] = self.steps["start_ns"].to_list()
        self._ends: list[int] = self.steps["end_ns"].to_list()
        self._last_part = EXIT if complete else UNFINISHED
        self._first_ns: int | None = steps["start_ns"][0] if steps.height else None
        self._made: dict[tuple[object, ...], int] = {}
        self._counted: set[int] = set()

    def add_placed(self, row: dict[str, Any]) -> None:
        kind, start_ns = row["kind"], row["start_ns"]
        if row["steps"]:
            numbers = row["first_step"], row["last_step"], row["steps"]
            usual_ns = None if row["usual_ns"] == NONE else row["usual_ns"]
            stretch = _Stretch(row["stage"], row["stage"], kind, start_ns, 0, *numbers, usual_ns)
        elif kind == StretchKind.SET_UP:
            stretch = _Stretch(OWN_WORK, None, kind, start_ns)
        else:
            stretch = _Stretch(self._outside_steps(start_ns), None, kind, start_ns)
        self.stretches.append(stretch)
        self._give(row, len(self.stretches) - 1, start_ns, row["total_ns"])

    def add_unplaced(self, rows: pl.DataFrame) -> None:
        starts, ends = rows["start_ns"].to_list(), rows["end_ns"].to_list()
        for row in rows.iter_rows(named=True):
            for start_ns, end_ns, step in self._pieces(row["start_ns"], row["end_ns"]):
                if step is None:
                    part = self._outside_steps(start_ns)
                    key = part, row["id"] if part == BETWEEN else None
                    target = self._make(key, _Stretch(part, None, StretchKind.BETWEEN, start_ns))
                else:
                    last = bisect_left(ends, self._ends[step])
                    ends_unplaced = last < len(ends) and starts[last] < self._ends[step]
                    target = self._stretch_of(step, last if ends_unplaced else None)
                self._give(row, target, start_ns, end_ns - start_ns)

    def _pieces(self, start_ns: int, end_ns: int) -> Iterator[tuple[int, int, int | None]]:
        """The span cut at the steps' edges, with the row of each piece's step."""
        while start_ns < end_ns:
            step = bisect_right(self._ends, start_ns)
            inside = step < len(self._ends) and self._starts[step] <= start_ns
            edges = [*(self._ends if inside else self._starts)[step : step + 1], end_ns]
            if self._first_ns is not None and start_ns < self._first_ns:
                edges.append(self._first_ns)
            yield start_ns, min(edges), step if inside else None
            start_ns = min(edges)

    def _outside_steps(self, time_ns: int) -> str:
        if self._first_ns is None or time_ns < self._first_ns:
            return START_UP
        if not self._ends:
            return STEPLESS
        return BETWEEN if time_ns < self._ends[-1] else self._last_part

    def _stretch_of(self, row: int, ends_in: int | None) -> int:
        """`ends_in` numbers the unplaced stretch in which the step ends, if it does in one."""
        step = self.steps.row(row, named=True)
        stage, number = step["stage"], step["step"]
        kind = StretchKind.OBSERVED if step["observed"] else StretchKind.USUAL
        kind = StretchKind.WARMUP if step["warmup"] else kind
        if ends_in is None:
            spanning = [
                (stretch.usual_ns is None, stretch.kind != kind, index)
                for index, stretch in enumerate(self.stretches)
                if stretch.stage == stage
                and (stretch.first_step or 0) <= number <= (stretch.last_step or 0)
            ]
            if spanning:
                return min(spanning)[2]
        fresh = _Stretch(stage, stage, kind, step["start_ns"], first_step=number)
        index = self._make((stage, kind, ends_in), fresh)
        if row not in self._counted:
            self._counted.add(row)
            self.stretches[index].last_step = number
            self.stretches[index].steps += 1
        return index

    def _make(self, key: tuple[object, ...], fresh: _Stretch) -> int:
        if key not in self._made:
            self._made[key] = len(self.stretches)
            self.stretches.append(fresh)
        return self._made[key]

    def _give(self, stored: dict[str, Any], index: int, start_ns: int, total_ns: int) -> None:
        stretch = self.stretches[index]
        stretch.start_ns = min(stretch.start_ns, start_ns)
        stretch.total_ns += total_ns
        self.shares[stored["id"], stored["thread"], index] += total_ns
