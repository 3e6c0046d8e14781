"""A Python loop of operators so small that calling them costs more than their work."""

from collections.abc import Iterator

import polars as pl

from torchblame.analysis.findings import slowing_down
from torchblame.analysis.findings.facts import Facts, Finding, largest
from torchblame.analysis.findings.loops import Loop
from torchblame.analysis.findings.program import compiles
from torchblame.analysis.model.wording import duration, number
from torchblame.analysis.replay.changes import ON_LOOP, PYTHON, Change, in_phases, on_lines

ID = "many-small-ops"

# A deep model runs many operators too, but each from its own stack, since its modules differ.
_FEWEST_REPEATS = 16
_FEWEST_OPS = 128
_SMALL_MS = 0.025
_LEAST_SHARE = 0.15
_CALL_MS = 0.01  # an operator that takes no longer than this is all overhead
# A call's Python and its backward, as multiples of it. Beyond these, the cause is another.
_MOST_PYTHON, _MOST_BACKWARD = 3, 5
_KEPT = 0.1  # of the overhead, by the few large operators that replace the loop


def find(facts: Facts) -> Iterator[Finding]:
    costs = facts.costs.filter(pl.col("phase").is_in(["data", "optimizer"]).not_())
    repeats = costs.drop_nulls("file").group_by("stack", "op").agg(pl.sum("ops"))
    repeated = repeats.filter(pl.col("ops") >= _FEWEST_REPEATS)["stack"].unique().sort()
    if facts.device_bound or repeated.is_empty():
        return
    found = []
    growing = facts.lines_named_by(slowing_down.ID)
    for loop, stacks in _by_loop(facts, repeated.to_list()).items():
        # Python between the operators is sampled on the same lines, but not on the same stacks.
        places = costs.filter(pl.col("stack").is_in(stacks)).select("file", "line").unique()
        is_inside = pl.col("stack").is_in(stacks) | pl.col("op").is_null()
        lines = facts.by_line(costs.filter(is_inside).join(places, on=["file", "line"]))
        finding = _judge(facts, loop, lines)
        if finding and (finding.file, finding.line) not in growing:
            found.append(finding)
    yield from sorted(found, key=lambda finding: -(finding.saving_ms or 0))


def _judge(facts: Facts, loop: Loop | None, lines: pl.DataFrame) -> Finding | None:
    ops, forward, backward = pl.col("ops"), pl.col("op_ms"), pl.col("backward_ms")
    total = forward + backward + pl.col("python_ms")
    steady = (1 - pl.col("stray_ms") / total).clip(0, 1)
    around = pl.min_horizontal("python_ms", _MOST_PYTHON * forward)
    around += pl.min_horizontal(backward, _MOST_BACKWARD * forward)
    overhead = (forward + around) * pl.min_horizontal(steady, ops * _CALL_MS / forward)
    small = lines.filter(forward > 0, forward * steady <= ops * _SMALL_MS)
    small = small.with_columns(overhead=overhead)
    count, calls_ms = float(small["ops"].sum()), float(small["overhead"].sum()) * (1 - _KEPT)
    if count < _FEWEST_OPS:
        return None
    changes = [Change(ON_LOOP & on_lines(small["file", "line"].iter_rows()), less_ms=calls_ms)]
    if small["backward_ms"].sum():
        # Autograd's own time between nodes is on the `.backward()` line, and goes with the nodes.
        engine_ms = float(facts.costs.filter(phase="backward")["python_ms"].sum())
        engine_ms = min(engine_ms * count / float(facts.costs["ops"].sum()), calls_ms / 2)
        changes.append(Change(ON_LOOP & PYTHON & in_phases("backward"), less_ms=engine_ms))
    if not facts.matters(saving_ms := facts.saving(*changes), _LEAST_SHARE):
        return None
    top = largest(small, "ops")[0]
    each_ms = small.select((forward * steady).sum()).item() / count
    evidence = f"This line calls {number(top['ops'])} operators a step"
    if small.height > 1:
        subject = (
            f"the loop on line {loop.first}" if loop and loop.file == top["file"] else "its loop"
        )
        evidence += f", and {subject} {number(count)} in all"
    return Finding(
        f"{evidence}, of about {duration(each_ms)} each: the time goes in calling them.",
        "Replace the loop with operators on the whole tensor, or with a built-in layer"
        + ("." if compiles(facts.run) else "; if each pass needs the last, try `torch.compile`."),
        top["file"],
        top["line"],
        facts.module_of(top["file"], top["line"]),
        saving_ms=saving_ms,
        changes=tuple(changes),
    )


def _by_loop(facts: Facts, repeated: list[int]) -> dict[Loop | None, list[int]]:
    """By the innermost loop of the blamed line or its callers; None where there is no source."""
    stacks = facts.run.stacks
    files, lines, blamed, caller = (
        stacks[c].to_list() for c in ("file", "line", "blamed", "caller")
    )
    groups: dict[Loop | None, list[int]] = {}
    for stack in repeated:
        above, loops = blamed[stack], list[Loop]()
        while above >= 0 and not (loops := facts.loops.around(files[above], lines[above])):
            above = caller[above]
        groups.setdefault(loops[0] if loops else None, []).append(stack)
    return groups
