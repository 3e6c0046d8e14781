"""Where the pulse saw the loop's thread in each stretch."""

from typing import NamedTuple

import numpy as np
import polars as pl

from torchblame.analysis.budget.placing import place
from torchblame.analysis.budget.results import BETWEEN, OWN_WORK
from torchblame.analysis.device.budget import WAITING
from torchblame.analysis.link.events import ints
from torchblame.analysis.model.frames import Author, describe
from torchblame.analysis.model.intervals import Flags, at
from torchblame.analysis.model.stacks import gather
from torchblame.analysis.model.stages import Outline
from torchblame.analysis.time.costs import COMPILING, PROFILER, UNEXPLAINED
from torchblame.analysis.time.lines import source_of
from torchblame.store.schema import NONE
from torchblame.store.schema.pulse import StretchKind

_OWN_THROUGHOUT = ("read_in_child", "profile.start")  # with all that they call
_SYNCS = r"\.(item|tolist|cpu|cuda|to|synchronize)\("


class Sightings(NamedTuple):
    stretches: pl.DataFrame  # `Placed.stretches`
    # stretch, stack, total_ns, samples, visits, in_backward, and a `label` where no line is to
    # blame. Each stretch's rows add up to its time, which is known exactly.
    rows: pl.DataFrame


def find_sightings(process: Outline) -> Sightings | None:
    """None without a pulse."""
    stored = process.table("stretches")
    if stored.is_empty():
        return None
    if not (stored["kind"] == StretchKind.SET_UP).any():
        # The program started the profiler, and the pulse began while that was being set up.
        early_ns = (process.meta.start_ns - pl.col("start_ns")).clip(0, pl.col("total_ns"))
        early_ns *= pl.col("steps") == 0
        stored = stored.with_columns(pl.col("start_ns") + early_ns, pl.col("total_ns") - early_ns)
    stretches, shares = place(stored, process.steps, process.stage, process.meta.complete)
    counts = process.table("pulse_counts").cast(pl.Int64)
    counts = counts.rename({"stretch": "stored", "total_ns": "weight"})
    counts = counts.filter(pl.col("weight") > 0).join(
        shares.select("stored", "thread").unique(), on=["stored", "thread"]
    )
    counts = counts.with_columns(weight=pl.col("weight") / pl.sum("weight").over("stored"))
    shares = shares.with_columns(piece=pl.col("total_ns") / pl.sum("total_ns").over("stored"))
    rows = shares.filter(pl.col("total_ns") > 0).join(counts, on=["stored", "thread"], how="left")
    rows = rows.select(
        "stretch",
        pl.col("stack").fill_null(NONE),
        pl.col("total_ns") * pl.col("weight").fill_null(1),
        pl.col("samples", "visits").fill_null(0) * pl.col("piece"),
    )
    return Sightings(stretches, _labelled(process, rows, stretches))


def _labelled(process: Outline, rows: pl.DataFrame, stretches: pl.DataFrame) -> pl.DataFrame:
    own, called_by_us, in_backward, compiling = (
        pl.Series(at(flags, ints(rows, "stack"), False)) for flags in _flags_by_stack(process)
    )
    part = stretches["part"].gather(rows["stretch"])
    # Inside a step, our wrappers also call the program's own work, such as a DataLoader's.
    own |= (part == OWN_WORK) | (called_by_us & (part == BETWEEN))
    label = (
        pl.when(own)
        .then(pl.lit(PROFILER))
        .when(compiling)
        .then(pl.lit(COMPILING))
        .when(_waits_in_another_stage(process, rows, stretches))
        .then(pl.lit(WAITING))
        .when(process.with_lines(rows)["file"].is_null())
        .then(pl.lit(UNEXPLAINED))
    )
    return rows.with_columns(label=label, in_backward=in_backward & ~compiling)


def _waits_in_another_stage(
    process: Outline, rows: pl.DataFrame, stretches: pl.DataFrame
) -> pl.Series | bool:
    """Only the reported stage's kernels are known, but another's `.item()` is no work either."""
    elsewhere = (stretches["stage"] != process.stage).fill_null(False).gather(rows["stretch"])
    if process.table("step_device").is_empty() or not elsewhere.any():
        return False
    places = gather(process.stacks["file", "line", "frame_file"], rows["stack"])
    sources = dict(process.table("sources").select("file", "text").iter_rows())
    # Not in anything that the line calls, such as the model.
    on_the_line = places["file"] == places["frame_file"]
    waits = on_the_line & source_of(places, sources).str.contains(_SYNCS)
    return elsewhere & (waits | places["frame_file"].str.ends_with("grad_scaler.py"))


def _flags_by_stack(process: Outline) -> Flags:
    """Four rows, by stored id.

    It ends in torchblame, or in its start or a report; it has none of the user's code below
    torchblame's; it is under `.backward()`; it is in the compiler.
    """
    packages = dict(process.table("sources").select("file", "package").iter_rows())
    frames = {
        number: describe(file, function, line, kind, packages.get(file, ""), ())
        for number, file, function, line, kind in process.table("frames").iter_rows()
    }
    stacks = process.table("stacks").filter(pl.col("id") >= 0).sort("id")
    # The last answers for NONE.
    flags = [(False, False, False, False)] * (stacks["id"][-1] + 2 if stacks.height else 1)
    own_throughout: set[int] = set()
    for stack, parent, number in stacks.select("id", "parent", "frame").iter_rows():
        if (frame := frames.get(number)) and NONE <= parent < stack:
            _, called_by_us, in_backward, compiling = flags[parent]
            own = frame.author is Author.TORCHBLAME
            if parent in own_throughout or (own and frame.function in _OWN_THROUGHOUT):
                own_throughout.add(stack)
            flags[stack] = (
                own or stack in own_throughout,
                own or (called_by_us and frame.author is not Author.USER),
                in_backward or frame.starts_backward,
                compiling or frame.compiles,
            )
    return np.array(flags, dtype=bool).T
