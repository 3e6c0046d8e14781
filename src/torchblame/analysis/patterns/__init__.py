"""What the findings need to know beyond sums: the order of operators, and the program's set-up."""

from dataclasses import dataclass

import polars as pl

from torchblame.analysis.model.analysis import Analysis, Job
from torchblame.analysis.model.stacks import gather
from torchblame.analysis.model.stages import Linked, Outline, Part
from torchblame.analysis.patterns import operators, setup

_NAME = "patterns"
_KIND = "pattern"


@dataclass(frozen=True)
class Patterns:
    """Of the first rank, since all run one program. Each frame has `stack`, `file` and `line`."""

    # Runs of elementwise operators: each member's stack, with its `calls` in such runs and their
    # summed `length`.
    chains: pl.DataFrame
    # The autograd `nodes` built in a step of a `stage` that runs no backward, and its `steps`.
    idle_graphs: pl.DataFrame
    # DDP's all-reduces: the mean number of backward `passes` that each update has them in.
    reductions: pl.DataFrame
    setting_calls: pl.DataFrame  # setting; the latest last
    # As stored, for the starts after warm-up that were not a dataset's first. `init_file` and
    # `init_line` are where `worker_init_fn` begins.
    restarts: pl.DataFrame
    padding: pl.DataFrame  # as stored, for the reported stage


def _reduce(linked: Linked) -> Part[operators.Seen]:
    return Part(operators.look_at(linked))


def _gather(process: Outline, windows: list[operators.Seen]) -> Part[dict[str, list[str]]]:
    """The tables travel as one, so that their stacks get the run's ids."""
    tables = operators.summed(process, windows) | setup.tables(process)
    rows = (
        table.with_columns(pl.col("stack").cast(pl.Int64), pl.lit(name).alias(_KIND))
        for name, table in tables.items()
    )
    columns = {name: table.columns for name, table in tables.items()}
    return Part(columns, stacked=pl.concat(rows, how="diagonal_relaxed"))


def _merge(job: Job, details: list[dict[str, list[str]]]) -> Patterns:
    rows = job.stacked[0][_NAME].open()
    rows = rows.with_columns(gather(job.stacks.select("file", "line"), rows["stack"]))
    return Patterns(
        **{
            name: rows.filter(pl.col(_KIND) == name).select(*columns, "file", "line")
            for name, columns in details[0].items()
        }
    )


PATTERNS = Analysis(name=_NAME, reduce=_reduce, gather=_gather, merge=_merge)
