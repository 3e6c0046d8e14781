"""Recognises two runs of the same work, between which only the machine's speed can have changed."""

import polars as pl

from torchblame.analysis.model.run import Run


def is_same_work(before: Run, after: Run, change_ms: float) -> bool:
    """The same source and arguments ran the same operators on as many bytes, on the CPU.

    Time outside operators can't be checked like that, so it must not explain the change.
    """
    runs = before, after
    if any(run.device or not run.costs["alloc_bytes"].sum() or not run.sources for run in runs):
        return False
    python_ms = [float(_in_loop(run)["python_ms"].sum()) / run.summary.divisor for run in runs]
    return (
        _program(before) == _program(after)
        and _work(before) == _work(after)
        and (python_ms[1] - python_ms[0]) / change_ms < 1 / 3
    )


def _in_loop(run: Run) -> pl.DataFrame:
    return run.costs.filter("loop", process="main")


def _program(run: Run) -> tuple[object, ...]:
    """Files in which only a sample fell come and go, so of libraries, those with operators."""
    files = {*run.stacks.filter("user")["frame_file"], *run.costs.filter(pl.col("ops") > 0)["file"]}
    return run.metas[0].argv[1:], {run.sources.get(file) for file in files}


def _work(run: Run) -> set[tuple[object, ...]]:
    sums = run.costs.drop_nulls("op").group_by("process", "op").agg(pl.sum("calls", "alloc_bytes"))
    per_step = (pl.col("calls", "alloc_bytes") / run.summary.divisor).round(3)
    return set(sums.with_columns(per_step).rows())
