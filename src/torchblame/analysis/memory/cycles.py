"""Finds lines whose tensors wait in reference cycles: they go only when the collector runs."""

import numpy as np
import polars as pl

from torchblame.analysis.link.events import ints
from torchblame.analysis.memory.ledger import Ledger
from torchblame.analysis.memory.results import CYCLES
from torchblame.analysis.model.intervals import Ints
from torchblame.store.schema import NONE

_SHORTEST_WAIT = 3  # steps
_LEAST_SHARE, _FEWEST_COLLECTIONS, _MOST_SHARE_OF_STEPS = 0.8, 2, 1 / 3
_MOST_LINES = 5


def find_cycles(ledger: Ledger, steps: pl.DataFrame) -> pl.DataFrame:
    """As `results.CYCLES`. `steps` are those of the stage, with their levels."""
    collections = ledger.process.table("collections").sort("time_ns")
    if collections.height < _FEWEST_COLLECTIONS or steps.is_empty():
        return pl.DataFrame(schema=CYCLES)
    ends = ints(steps, "end_ns")
    first, last = np.searchsorted(ends, ints(collections, "time_ns")[[0, -1]])
    oldest = np.full(len(ends) + 1, NONE)
    collections = collections.filter(pl.col("time_ns").is_in(steps["end_ns"].implode()))
    at = np.searchsorted(ends, ints(collections, "time_ns"))
    np.maximum.at(oldest, at, ints(collections, "generation"))

    blocks = ledger.blocks.filter(role=NONE)
    born, died = (np.searchsorted(ends, ints(blocks, end)) for end in ("born_ns", "died_ns"))
    blocks = ledger.process.with_lines(blocks.with_columns(born=born, died=died))
    rows = []
    for waiting in _waiting(blocks, steps):
        size = int(waiting["bytes"].sum()) // waiting["born"].n_unique()
        released = _released(ledger, blocks, waiting, steps)[first + 1 : last + 1]
        if _only_in_collections(released, oldest[first + 1 : first + 1 + len(released)]):
            place = waiting.select("file", "line", "function").row(0)
            rows.append((*place, size, int(released.max())))
    return pl.DataFrame(rows, CYCLES, orient="row")


def _waiting(blocks: pl.DataFrame, steps: pl.DataFrame) -> list[pl.DataFrame]:
    """For each line, its blocks from observed steps that the next step didn't free."""
    observed = steps["observed"].arg_true().cast(pl.Int64)
    judged = observed.filter(observed.is_in((observed - 1).implode()) & (observed > 0))
    lasting = blocks.filter(
        "seen", pl.col("born").is_in(judged.implode()), pl.col("died") > pl.col("born") + 1
    )
    lines = [each for each in lasting.partition_by("file", "line") if each["born"].n_unique() >= 3]
    steady = [each for each in lines if each["born"].n_unique() >= len(judged) / 3]
    return sorted(steady, key=lambda each: -each["bytes"].sum())[:_MOST_LINES]


def _released(
    ledger: Ledger, blocks: pl.DataFrame, waiting: pl.DataFrame, steps: pl.DataFrame
) -> Ints:
    """For each step, the bytes that it freed of those that had waited."""
    if ledger.has_totals and steps["live_bytes"].count() > steps["observed"].sum():
        drops = -steps["live_bytes"].diff().fill_null(0).to_numpy()
        size = int(waiting["bytes"].sum()) // waiting["born"].n_unique()
        return np.where(drops >= _SHORTEST_WAIT * size, drops, 0)
    file, line = waiting.select("file", "line").row(0)
    own = pl.col("file").eq_missing(file) & pl.col("line").eq_missing(line)
    old = own & (pl.col("died") - pl.col("born") >= _SHORTEST_WAIT)
    # A block that is older than its window is known only by its size.
    alike = ~pl.col("seen") & pl.col("bytes").is_in(waiting["bytes"].unique().implode())
    freed = blocks.filter("freed", old | (alike & (pl.len().over("died", "seen", "bytes") > 8)))
    sums = np.bincount(ints(freed, "died"), ints(freed, "bytes"), steps.height + 1)
    return sums[: steps.height].astype(np.int64)


def _only_in_collections(released: Ints, oldest: Ints) -> bool:
    """Young collections may come in every step, and then only the older ones prove anything."""
    for generation in range(3):
        collected = oldest >= generation
        if (
            collected.sum() <= _MOST_SHARE_OF_STEPS * len(oldest)
            and np.count_nonzero(released[collected]) >= _FEWEST_COLLECTIONS
            and released[collected].sum() >= _LEAST_SHARE * released.sum()
        ):
            return True
    return False
