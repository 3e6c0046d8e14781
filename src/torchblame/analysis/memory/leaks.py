"""Finds lines whose blocks pile up from step to step.

Survival alone proves nothing: a replay buffer, a list that is cleared each epoch and a value kept
for the next step all have survivors. A line leaks when its survivors are older than any block of
that line ever got before it was freed, and when it still adds to them at the end.
"""

from itertools import pairwise

import numpy as np
import polars as pl

from torchblame.analysis.link.events import ints
from torchblame.analysis.memory.held import held_readings, late_change
from torchblame.analysis.memory.keepers import growth_without_tensors
from torchblame.analysis.memory.ledger import Ledger
from torchblame.store.schema import LARGE_BLOCK_BYTES, NONE, Role

_MEANT_TO_STAY = [Role.PARAMETER, Role.OPTIMIZER_STATE, Role.BUFFER]
_MIN_STEPS = 3  # with survivors, before it counts as a pattern
_RESIDENT_NOISE_BYTES = 2**20  # malloc's free lists can hide this much growth
_MOST_REUSED_BYTES = 16 * 2**20  # and this much, after a large temporary


def find_leaks(ledger: Ledger, steps: pl.DataFrame) -> tuple[pl.DataFrame, bool]:
    """Each leak's `stack`, `owner`, `growth_bytes` and `confirmed`, and whether any could show.

    `steps` are those of the stage, with the device's `live_bytes` and `own_bytes`.
    """
    whole = ledger.whole
    if whole and not ledger.process.meta.complete:
        # The ledger catches up at each window and at exit, which this run has not reached.
        steps = steps.filter(pl.col("observed").cum_max(reverse=True))
    between = steps.filter(~pl.col("observed"))["live_bytes"]
    if len(ledger.edges) > 2 and len(between) and not between.count():
        steps = steps.with_columns(live_bytes=None)  # each window's count starts afresh
    followed = pl.col("observed") | whole
    steps = steps.with_columns(
        index=pl.int_range(pl.len()), window=ledger.edges.search_sorted(steps["end_ns"])
    ).with_columns(horizon=pl.col("index").filter(followed).max().over("window"))
    can_tell = (
        steps.filter(followed).height >= _MIN_STEPS + 2 and NONE not in ledger.allocs["address"]
    )

    candidates = _candidates(ledger, steps) if can_tell else []
    steps = steps.with_columns(most_growth=_most_growth(ledger, steps) if candidates else np.inf)

    rows = []
    for carried in candidates:
        watched = steps.filter(pl.col("observed") | carried["large"][0])
        if leak := _leak(carried, watched, steps, whole):
            rows.append(leak)
    schema = {"stack": pl.Int64, "owner": pl.Int64, "growth_bytes": pl.Int64}
    leaks = pl.DataFrame(rows, {**schema, "confirmed": pl.Boolean}, orient="row")
    # One true leak would otherwise vouch for every full buffer beside it.
    if not whole and leaks.height > 1:
        together = _grows(steps.slice(1), int(leaks["growth_bytes"].sum()), share=0.8)
        leaks = leaks.with_columns(pl.col("confirmed") & bool(together))
    return leaks.sort("growth_bytes", "stack", descending=[True, False]), can_tell


def _candidates(ledger: Ledger, steps: pl.DataFrame) -> list[pl.DataFrame]:
    """The blocks that outlived their step, for each line with survivors from several steps."""
    blocks, ends = ledger.blocks, ints(steps, "end_ns")
    born, died = (np.searchsorted(ends, ints(blocks, end)) for end in ("born_ns", "died_ns"))
    carried = blocks.with_columns(born=born, died=died).filter(
        died > born, "seen", ~pl.col("role").is_in(_MEANT_TO_STAY)
    )
    # Between windows, a whole ledger has only the large blocks, so those are judged apart.
    line = ["file", "line", "large"]
    return (
        ledger.process.with_lines(carried)
        .join(steps.select("horizon", born="index"), on="born")
        .with_columns(
            large=(pl.col("bytes") >= LARGE_BLOCK_BYTES) & ledger.whole,
            survives=~pl.col("freed") | (pl.col("died") > pl.col("horizon")),
        )
        .filter(pl.col("born").filter("survives").n_unique().over(line) >= _MIN_STEPS)
        .partition_by(line)
    )


def _most_growth(ledger: Ledger, steps: pl.DataFrame) -> float:
    """How much of the resident size's rise a step can be tensors, at the run's end."""
    held = held_readings(ledger.process, steps)
    # A leak of arrays would otherwise vouch for a full buffer of tensors beside it.
    return min(late_change(held), late_change(held, growth_without_tensors(ledger.process)))


def _leak(
    carried: pl.DataFrame, watched: pl.DataFrame, steps: pl.DataFrame, whole: bool
) -> tuple[int, int, int, bool] | None:
    """`watched` are the steps in which the ledger would have seen such a block."""
    released = carried.filter(~pl.col("survives")).select(
        "died", life=pl.col("died") - pl.col("born")
    )
    longest = max(released["life"], default=0)
    # Blocks born after the line last let old ones go have not been passed over yet.
    last_release = max(released.filter(pl.col("life") > 1)["died"], default=steps.height)
    judged = watched.filter(
        pl.col("index") > 0,  # the first step sets things up
        pl.col("index") < last_release,
        # What the last step made has had no chance to be freed.
        pl.col("horizon") - pl.col("index") >= max(1, longest + longest // 4),
    ).with_row_index("position")
    kept = carried.filter("survives").join(
        judged.select("position", "observed", born="index"), on="born"
    )
    positions = sorted(set(kept["position"]))
    if len(positions) < _MIN_STEPS:
        return None
    if judged.height - 1 - positions[-1] >= max(b - a for a, b in pairwise(positions)):
        return None  # it has stopped: a cache or buffer that is full
    interval = (positions[-1] - positions[0]) / (len(positions) - 1)
    growth = int(kept["bytes"].sum()) / len(positions) / interval

    since = min(kept["born"])
    if whole:
        # Blocks that live and die between windows are not in the ledger, so their line would
        # seem never to free any.
        confirmed = kept["observed"].any() or _grows(steps.slice(since), growth)
        if not carried["large"][0] and _stopped_unseen(steps, growth):
            return None
    else:
        confirmed = _grows(steps.slice(since), growth)
    if confirmed is False:
        return None
    # Only in an observed step does backward's block have its forward line.
    stack, owner = kept.sort("observed", "bytes", "born").select("stack", "owner").row(-1)
    return stack, owner, max(1, round(growth)), bool(confirmed)


def _stopped_unseen(steps: pl.DataFrame, growth: float) -> bool:
    """Whether the resident size shows that small blocks stopped piling up after the last window."""
    later = steps.filter(~pl.col("observed").cum_max(reverse=True)).drop_nulls("own_bytes")
    later = later.tail(later.height // 2)
    if later.is_empty():
        return False
    expected = growth * (later["step"][-1] - later["step"][0])
    rise = later["own_bytes"][-1] - later["own_bytes"][0]
    return bool(expected >= _MOST_REUSED_BYTES and rise < expected / 10)


def _grows(steps: pl.DataFrame, growth: float, share: float = 0.5) -> bool | None:
    """Whether the device's figure keeps rising by this share of `growth`; None if it can't tell."""
    for column, noise in (("live_bytes", 0), ("own_bytes", _RESIDENT_NOISE_BYTES)):
        known = steps.drop_nulls(column)
        if known.height < _MIN_STEPS or known["index"][-1] != steps["index"][-1]:
            continue
        # The floor that memory never returns below, which a list cleared each epoch doesn't raise.
        floor, index = known[column].cum_min(reverse=True), known["index"]
        marks = sorted({round(part * (known.height - 1) / 3) for part in range(4)})
        expected = [share * growth * (index[b] - index[a]) for a, b in pairwise(marks)]
        if min(expected) >= noise:
            if column == "own_bytes" and steps["most_growth"][-1] < growth / 4:
                return False
            rises = [floor[b] - floor[a] for a, b in pairwise(marks)]
            return all(rise >= least for rise, least in zip(rises, expected, strict=True))
    return None
