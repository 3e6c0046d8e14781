"""One process's share of the budget."""

from dataclasses import dataclass

import polars as pl

from torchblame.analysis.budget.backward import backward_sums, share_backward
from torchblame.analysis.budget.results import BETWEEN, EXIT, OWN_WORK
from torchblame.analysis.budget.sightings import find_sightings
from torchblame.analysis.device.budget import charge_waits, line_sums
from torchblame.analysis.model.stages import Linked, Outline, Part
from torchblame.analysis.time.costs import PROFILER
from torchblame.analysis.time.lines import source_of
from torchblame.analysis.time.sums import PLACE

_MOST_LINES_OF_A_STRETCH = 100
_MOST_LINES_WITH_FILES = 200


@dataclass
class WindowSums:
    """What the recorded steps say about time that the pulse sees elsewhere than it belongs."""

    backward: pl.DataFrame
    device: pl.DataFrame | None


@dataclass
class ProcessBudget:
    """A *sum* is the columns total_ns, backward_ns and `variance`, that of the sampling."""

    stretches: pl.DataFrame  # `Placed.stretches`, with `stretch`, and starts since the program's
    lines: pl.DataFrame  # part, steady, the place, source, a sum
    stretch_lines: pl.DataFrame  # of the steady stretches: stretch, the place, a sum
    resident: pl.DataFrame
    sources: dict[str, str]
    recorded_steps: int


def reduce_budget(window: Linked) -> Part[WindowSums] | None:
    if not window.process.tables["stretches"].num_rows:
        return None
    return Part(WindowSums(backward_sums(window), line_sums(window)))


def gather_budget(process: Outline, windows: list[WindowSums]) -> Part[ProcessBudget | None]:
    seen = find_sightings(process)
    if seen is None:
        return Part(None)
    stretches = seen.stretches.with_row_index("stretch").cast({"stretch": pl.Int64})
    rows = share_backward(process, stretches, seen.rows, [sums.backward for sums in windows])
    on_device = [sums.device for sums in windows if sums.device is not None]
    seen_lines = _by_line(process, rows)
    stretches, by_stretch = charge_waits(process, stretches, seen_lines, on_device)
    by_stretch = by_stretch.join(stretches.select("stretch", "part", "steady"), on="stretch")
    sums = pl.col("total_ns", "backward_ns", "variance")
    is_ours = (pl.col("function") == PROFILER) & pl.col("part").is_in([BETWEEN, EXIT])
    part = pl.when(is_ours).then(pl.lit(OWN_WORK)).otherwise("part").alias("part")
    lines = by_stretch.group_by(part, "steady", *PLACE).agg(sums.sum())
    sources = dict(process.table("sources").select("file", "text").iter_rows())
    place_in_stretch = pl.col("total_ns").rank("ordinal", descending=True).over("stretch")
    costliest = by_stretch.filter("steady", place_in_stretch <= _MOST_LINES_OF_A_STRETCH)
    files = set(lines.top_k(_MOST_LINES_WITH_FILES, by="total_ns")["file"])
    start_ns = process.meta.start_ns
    return Part(
        ProcessBudget(
            stretches.with_columns(pl.col("start_ns") - start_ns),
            lines.with_columns(source_of(lines, sources)),
            costliest.drop("part", "steady"),
            process.table("resident").with_columns(pl.col("time_ns") - start_ns),
            {file: text for file, text in sources.items() if file in files},
            process.recorded_steps,
        )
    )


def _by_line(process: Outline, rows: pl.DataFrame) -> pl.DataFrame:
    has_line = pl.col("label").is_null()
    rows = process.with_lines(rows.filter(pl.col("total_ns") > 0)).with_columns(
        pl.when(has_line).then("file"),
        pl.when(has_line).then(pl.col("line").cast(pl.Int64)),
        function=pl.coalesce("label", "function"),
    )
    lines = rows.group_by("stretch", *PLACE).agg(
        pl.sum("total_ns", "backward_ns", "samples", "visits")
    )
    # A visit's length is known to about a tick. The stretch's own length is exact, so a line that
    # has nearly all of it cannot be far off.
    whole_ns, samples = (pl.sum(column).over("stretch") for column in ("total_ns", "samples"))
    tick_ns, rest = whole_ns / samples.clip(1), 1 - pl.col("total_ns") / whole_ns
    variance = pl.col("visits") * tick_ns**2 * (rest + 1 / samples.clip(1))
    return lines.select("stretch", *PLACE, "total_ns", "backward_ns", variance=variance)
