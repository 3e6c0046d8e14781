"""Makes the steps of a very long run an even sample of it, so that every figure on steps is fair.

The recorder kept more of the early steps than of the late ones; see `store.step_sample`.
"""

import polars as pl
import pyarrow as pa

from torchblame.store.step_sample import ALL_KEPT, LASTING_NS, is_sampled, kept_share
from torchblame.store.tables import Process, batch_from_rows

# Observed steps are slower than the rest, so they must not outweigh them.
_MOST_OBSERVED = 750


def with_even_sample(process: Process, asked_for: int | None) -> Process:
    """`asked_for` is the number of a step that must stay."""
    tables = process.tables
    if tables["steps"].num_rows < ALL_KEPT:
        return process
    steps = pl.DataFrame(tables["steps"]).with_row_index("row")
    memory = pl.DataFrame(tables["step_memory"])
    peaks = memory.group_by("device").agg(pl.col("time_ns").sort_by("peak_bytes").last())
    number, kept, notes = pl.col("step"), [], []
    for (stage,), rows in steps.partition_by("stage", as_dict=True).items():
        last = rows.select(number.max()).item()
        if last >= ALL_KEPT and rows.height <= last:
            observed_share = _MOST_OBSERVED / max(float(rows["observed"].sum()), 1)
            rows = rows.filter(
                is_sampled(number, kept_share(last))
                | ((pl.col("observed") == 1) & is_sampled(number, observed_share))
                | (pl.col("end_ns") - pl.col("start_ns") >= LASTING_NS)
                | pl.col("end_ns").is_in(peaks["time_ns"].implode())
                | number.is_in([last, asked_for])
            )
            message = (
                f"figures on steps come from {rows.height:,} of the {last + 1:,} {stage} steps, "
                "spread evenly over the run. The budget covers all of them."
            )
            notes.append(("steps-sampled", message))
        kept.append(rows["row"])
    noted = pa.Table.from_batches([batch_from_rows("notes", notes)])
    sampled = {
        "steps": tables["steps"].take(pl.concat(kept).sort().to_arrow()),
        "notes": pa.concat_tables([tables["notes"], noted]),
    }
    return Process(process.meta, tables | sampled)


def steps_left_out(steps: pl.DataFrame) -> int:
    """Of one stage's rows, in order."""
    count: int = steps["step"][-1] + 1 if steps.height else 0
    return max(count - steps.height, 0) if count > ALL_KEPT else 0
