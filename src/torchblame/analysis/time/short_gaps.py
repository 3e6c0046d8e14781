"""Shares out the gaps between operators that are too short to hold a sample each.

Such gaps are pooled over the whole process, and each pool's time goes to the samples that fell in
it. Gaps between the same two operator calls are a pool if together they are long, so that uneven
sampling can't move time between distant lines. The rest go by thread and phase.
"""

import polars as pl

from torchblame.analysis.model.intervals import LONG_NS
from torchblame.analysis.model.stages import Kind, Linked
from torchblame.store.schema import NONE

_GENERAL = ["thread", "phase"]
_ALIKE = [*_GENERAL, "before", "after"]
_BLAME = ["step", "owner", "stack", "kind", "phase", "region"]


class ShortGaps:
    def __init__(self) -> None:
        self._gaps: list[pl.DataFrame] = []
        self._gaps_by_step: list[pl.DataFrame] = []
        self._samples: list[pl.DataFrame] = []

    def add_window(self, linked: Linked) -> None:
        gaps = linked.short_gaps
        if gaps.height:
            alike = pl.concat([*self._gaps, gaps.drop("step")])
            self._gaps = [alike.group_by(*_ALIKE, "region").sum()]
            on_loop = gaps.filter(thread=linked.loop_thread)
            self._gaps_by_step.append(
                on_loop.group_by(*_GENERAL, "region", "step").agg(pl.sum("dur_ns"))
            )
            self._samples.append(linked.gap_samples)

    def shared_out(self) -> pl.DataFrame | None:
        """Rows like those of `Linked.python`."""
        if not self._gaps:
            return None
        long = pl.sum("dur_ns").over(_ALIKE) >= LONG_NS
        pool = pl.struct(*_GENERAL, pl.when(long).then(pl.struct(_ALIKE)).alias("alike"))
        gaps = self._gaps[0].with_columns(pool=pool).with_columns(pl.col("pool").rank("dense"))
        gaps = gaps.with_columns(pool_ns=pl.sum("dur_ns").over("pool"))
        pools = gaps.select(*_ALIKE, "pool", "pool_ns").unique()
        samples = pl.concat(self._samples).join(pools, on=_ALIKE)
        share = pl.col("pool_ns") * pl.col("weight") / pl.sum("weight").over("pool")
        seen = samples.with_columns(dur_ns=share).filter("counted").select(*_BLAME, "dur_ns")
        unsampled = ~pl.col("pool").is_in(samples["pool"].implode())
        rows = [seen, self._unexplained(gaps.with_columns(unsampled=unsampled))]
        return pl.concat(rows, how="vertical_relaxed").with_columns(
            pl.col("dur_ns").round().cast(pl.Int64)
        )

    def _unexplained(self, gaps: pl.DataFrame) -> pl.DataFrame:
        """The loop's pools that no sample fell in, spread over the steps as their like are."""
        keys, time = [*_GENERAL, "region"], pl.col("dur_ns")
        shares = gaps.group_by(keys).agg(share=time.filter("unsampled").sum() / time.sum().clip(1))
        rows = pl.concat(self._gaps_by_step).join(shares.filter(pl.col("share") > 0), on=keys)
        rows = rows.with_columns(owner="thread", stack=NONE, kind=int(Kind.PYTHON))
        return rows.select(*_BLAME, time * pl.col("share"))
