"""Finds lines whose tensors wait in reference cycles: they go only when the collector runs."""

import numpy as np
import polars as pl

from torchblame.analysis.link.events import ints
from torchblame.analysis.memory.ledger import PLACE, Ledger
from torchblame.analysis.memory.results import CYCLES
from torchblame.analysis.model.intervals import Ints
from torchblame.store.schema import NONE

_FEWEST_STEPS, _FEWEST_COLLECTIONS, _MOST_LINES = 3, 2, 5
_LEAST_SHARE = 0.7  # of what waits, that collections must account for
_CLOCKS_DIFFER_NS = 50_000


def find_cycles(ledger: Ledger, steps: pl.DataFrame) -> pl.DataFrame:
    """As `results.CYCLES`. `steps` are those of the stage, with their levels."""
    collections = collections_in(ledger, steps)
    if collections.height < _FEWEST_COLLECTIONS:
        return pl.DataFrame(schema=CYCLES)
    ends, numbers = ints(steps, "end_ns"), ints(steps, "step")
    blocks = ledger.blocks.filter("seen", role=NONE)
    born, died = (np.searchsorted(ends, ints(blocks, end)) for end in ("born_ns", "died_ns"))
    lines = _waiting(ledger, blocks.with_columns(born=born, died=died), steps)
    rows = []
    for waiting in lines[:_MOST_LINES]:
        later = collections.filter(pl.col("time_ns") > waiting["born_ns"].min())
        if later.height < _FEWEST_COLLECTIONS:
            continue
        at = np.searchsorted(ends, ints(later, "time_ns"))
        span = int(numbers[at[-1]] - numbers[ints(waiting, "born").min()]) + 1
        tensors = ints(later, "tensors")
        # Without a whole ledger, which tensors went is unknown, so the collections must account
        # for every line that waits.
        if ledger.whole:
            is_cycle = _freed_by(later, waiting)
        elif ledger.has_totals:
            all_bytes = sum(map(_step_bytes, lines))
            expected = _LEAST_SHARE * all_bytes * max(span - len(at), 1)
            is_cycle = _drops(steps, at) >= expected and tensors.sum() >= _LEAST_SHARE * span
        else:
            all_blocks = sum(each.height / each["born"].n_unique() for each in lines)
            is_cycle = tensors.sum() >= _LEAST_SHARE * all_blocks * span
        if is_cycle:
            size, longest_wait = _step_bytes(waiting), span * tensors.max() / tensors.sum()
            rows.append((*waiting.select(*PLACE, "stack").row(0), size, round(size * longest_wait)))
    return pl.DataFrame(rows, CYCLES, orient="row")


def collections_in(ledger: Ledger, steps: pl.DataFrame) -> pl.DataFrame:
    """Those before the last step's end. A later one may free a whole trainer, leak and all."""
    last_ns = max(steps["end_ns"].tail(1), default=NONE)
    return ledger.process.table("collections").filter(pl.col("time_ns") < last_ns).sort("time_ns")


def _step_bytes(waiting: pl.DataFrame) -> int:
    return int(waiting["bytes"].sum()) // waiting["born"].n_unique()


def _waiting(ledger: Ledger, blocks: pl.DataFrame, steps: pl.DataFrame) -> list[pl.DataFrame]:
    """For each line, its blocks from observed steps that the next step didn't free."""
    observed = steps["observed"].arg_true().cast(pl.Int64)
    # Where frees are seen only in windows, the next step must be in one too.
    judged = observed.filter((observed > 0) & observed.is_in((observed - 1).implode()))
    lasting = blocks.filter(
        pl.col("born").is_in(judged.implode()), pl.col("died") > pl.col("born") + 1
    )
    if not ledger.whole:  # there, an unfreed block ends with its window
        unfreed = blocks.filter(pl.col("born").is_in(judged.implode()), ~pl.col("freed"))
        lasting = pl.concat([lasting.filter("freed"), unfreed])
    lines = ledger.process.with_lines(lasting).partition_by("file", "line")
    least = max(_FEWEST_STEPS, len(judged) / 3)
    steady = [each for each in lines if each["born"].n_unique() >= least]
    return sorted(steady, key=lambda each: -each["bytes"].sum())


def _freed_by(collections: pl.DataFrame, waiting: pl.DataFrame) -> bool:
    starts = ints(collections, "time_ns") - _CLOCKS_DIFFER_NS
    ends = ints(collections, "end_ns") + _CLOCKS_DIFFER_NS
    # Later blocks have met no collection yet.
    died = ints(waiting.filter(pl.col("born_ns") < starts[-1]), "died_ns")
    latest = np.searchsorted(starts, died) - 1
    collected = int(((latest >= 0) & (died <= ends[latest])).sum())
    return collected >= max(_FEWEST_STEPS, _LEAST_SHARE * len(died))


def _drops(steps: pl.DataFrame, at: Ints) -> int:
    """The fall of the total in and beside those steps: a collection may straddle a reading."""
    falls = -steps["live_bytes"].diff().fill_null(0).to_numpy()
    near = np.unique(np.r_[at - 1, at, at + 1].clip(0, len(falls) - 1))
    return int(falls[near].clip(0).sum())
