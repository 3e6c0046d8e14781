"""A line that takes much of the run between the steps: saving, evaluation, rollouts."""

from collections.abc import Iterator

import polars as pl

from torchblame.analysis.findings.facts import Facts, Finding
from torchblame.analysis.findings.remedies import for_occasional_work
from torchblame.analysis.findings.whole_run import on_the_busiest_rank, outside_steps, stretch_lines
from torchblame.analysis.link.steps import first_stage
from torchblame.analysis.model.wording import duration

ID = "outside-steps"

_LEAST_MS = 250.0  # a dozen samples or more
# Of the time after warm-up. Some evaluation is meant to be there.
_LEAST_SHARE_BETWEEN, _LEAST_SHARE_IN_A_STAGE = 0.1, 0.25
_IN_A_STAGE = "Run that stage less often or on fewer samples, or make this line cheaper."


def find(facts: Facts) -> Iterator[Finding]:
    run = facts.run
    # Seen from validation, training lies outside the steps, and is no fault.
    if run.budget is None or not facts.has_steps or run.stage != first_stage(run.stages):
        return
    lines = stretch_lines(run, outside_steps(run))
    stages = on_the_busiest_rank(lines, "stage")
    for rank, file, line, ms in on_the_busiest_rank(lines).filter(pl.col("ms") >= _LEAST_MS).rows():
        stage = stages.filter(file=file, line=line)["stage"][0]
        share = min(ms / facts.steady_ms, 1)
        if share < (_LEAST_SHARE_IN_A_STAGE if stage else _LEAST_SHARE_BETWEEN):
            continue
        where = f"in {stage} steps" if stage else "between steps"
        is_alone = lines.filter(file=file, line=line)["rank"].n_unique() == 1 < run.ranks.height
        yield Finding(
            f"This line takes {duration(ms)} {where}: {share:.0%} of the time after warm-up.",
            _IN_A_STAGE if stage else for_occasional_work(facts, file, line),
            file,
            line,
            rank=rank if is_alone else None,
            saving_ms=ms / facts.steady_steps,
        )
