"""The `steps` table of a trace, whose sums run over all of it."""

from collections.abc import Sequence
from typing import Any

import polars as pl


def step_rows(
    marks: pl.DataFrame, windows: Sequence[tuple[int, int]], thread: int, device: bool
) -> list[tuple[Any, ...]]:
    """Rows that tile each window: its `ProfilerStep` ranges, and "edge" rows around them."""
    pieces: list[tuple[int, int, str]] = []
    for start, end in windows:
        inside = marks.filter(pl.col("start_ns").is_between(start, end)).sort("start_ns")
        starts, reached = inside["start_ns"].to_list(), start
        for begin, duration, limit in zip(
            starts, inside["dur_ns"], [*starts[1:], end], strict=False
        ):
            if begin > reached:
                pieces.append((reached, begin, "edge"))
            reached = min(begin + duration, limit)
            pieces.append((begin, reached, "trace"))
        if end > reached:
            pieces.append((reached, end, "edge" if marks.height else "run"))

    rows, number = [], 0
    for start, end, found_by in pieces:
        rows.append(("train", number, thread, start, end, found_by, 0, 0, 1, 1, int(device)))
        number += found_by != "edge"
    return rows


def loop_thread(marks: pl.DataFrame, *busy: pl.DataFrame) -> int:
    """The thread that marks the steps, if it does any work; else the one that does most."""
    marking = marks["thread"].unique().to_list()
    for events in busy:
        counts = events["thread"].value_counts().sort("count", "thread", descending=[True, False])
        if threads := counts["thread"].to_list():
            return int(next((thread for thread in threads if thread in marking), threads[0]))
    return int(min(marking, default=0))
