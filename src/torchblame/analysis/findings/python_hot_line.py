"""Time outside operators: Python, NumPy, I/O or sleeping."""

import re
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import polars as pl

from torchblame.analysis.findings import slowing_down, straggler
from torchblame.analysis.findings.facts import LINE, Facts, Finding, Row
from torchblame.analysis.findings.loops import Loop
from torchblame.analysis.findings.whole_run import source_line, waits_for_ranks
from torchblame.analysis.model.stacks import gather
from torchblame.analysis.model.wording import duration
from torchblame.analysis.replay.changes import ON_LOOP, PYTHON, Change, on_lines
from torchblame.analysis.time.tree import ancestors
from torchblame.analysis.waits.threads import is_waiting

ID = "python-hot-line"

_LEAST_MS = 2.0  # two ticks of the sampler
_LEAST_SHARE, _LEAST_SHARE_TRACED = 0.1, 0.25  # torch.profiler's tracer slows Python severalfold
_DISPATCH_MS = 0.01  # the Python that it takes to call one operator, generously
# Elsewhere in torch, Python time is dispatch, or a wait for autograd, the GPU or other ranks.
_TORCH_WORK = r"^(serialization|utils/tensorboard/)"
_FIXES = {
    r"sleep\(": "Remove the wait, or move it to a background thread.",
    r"save|dump|write|flush|print\(|log|open\(|fsync": (
        "Write less often (every 100th step, say), or from a background thread."
    ),
    r"gc\.collect": "Drop the collection, or run it far less often.",
}
_USUAL_FIX = "Compute it once before the loop, do it with tensor operators, or run it less often."


def find(facts: Facts) -> Iterator[Finding]:
    is_work = pl.col("in_torch").is_null() | pl.col("in_torch").str.contains(_TORCH_WORK)
    costs = facts.costs.filter(~is_waiting(facts.run, facts.costs["stack"]))
    lines = facts.by_line(costs.filter(pl.col("phase") != "data", is_work))
    for_ranks = facts.run.rank_comparison.wait_lines.cast({"line": lines["line"].dtype})
    lines = lines.join(for_ranks, on=LINE, how="left", maintain_order="left")
    hot_ms = pl.col("python_ms") - pl.col("stray_ms") - _DISPATCH_MS * pl.col("ops")
    hot_ms -= pl.col("wait_ms").fill_null(0)
    lines = lines.with_columns(hot_ms=hot_ms).filter(pl.col("hot_ms") > 0)
    least = _LEAST_SHARE_TRACED if not facts.run.whole_run else _LEAST_SHARE
    if not facts.matters(float(lines["hot_ms"].sum()), least, _LEAST_MS):
        return
    taken = facts.lines_named_by(straggler.ID, slowing_down.ID)
    for loop, rows in _by_loop(facts, lines):
        top = max(rows, key=lambda row: row["hot_ms"])
        file, line = top["file"], top["line"]
        source = source_line(facts.run, file, line)
        total_ms = sum(row["hot_ms"] for row in rows)
        waits = waits_for_ranks(facts.run, file, line)
        if waits or (file, line) in taken or not facts.matters(total_ms, least, _LEAST_MS):
            continue
        places = on_lines((row["file"], row["line"]) for row in rows)
        change = Change(ON_LOOP & PYTHON & places, less_ms=total_ms)
        if not facts.matters(saving_ms := facts.saving(change), least, _LEAST_MS):
            continue
        subject = "This line" if facts.run.exact_lines else "This function"
        if len(rows) > 1:
            subject = f"The loop on lines {loop.first}–{loop.last}"
        yield Finding(
            f"{subject} spends about {duration(total_ms)} a step outside operators: "
            "in Python, NumPy, I/O or waiting.",
            next((fix for sign, fix in _FIXES.items() if re.search(sign, source)), _USUAL_FIX),
            file,
            line,
            facts.module_of(file, line),
            saving_ms=saving_ms,
            changes=(change,),
        )


def _by_loop(facts: Facts, lines: pl.DataFrame) -> list[tuple[Loop, list[Row]]]:
    """A loop that runs no operator is one piece of work, however many lines share its time."""
    stacks = facts.run.stacks
    with_ops = facts.costs.filter(pl.col("ops") > 0)["stack"]
    above = ancestors(stacks, with_ops, np.ones(stacks.height, dtype=bool))["above"].unique()
    busy = set(gather(stacks.select("frame_file", "frame_line"), above).iter_rows())
    groups = defaultdict(list)
    for row in lines.iter_rows(named=True):
        file, line = row["file"], row["line"]
        group = Loop(file, line, line)
        for loop in facts.loops.around(file, line):
            if any((file, inside) in busy for inside in range(loop.first, loop.last + 1)):
                break
            group = loop
        groups[group].append(row)
    return sorted(groups.items(), key=lambda group: -sum(row["hot_ms"] for row in group[1]))
