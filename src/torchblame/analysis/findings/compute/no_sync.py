"""DDP's all-reduce in every accumulated batch, where only the last one needs it."""

from collections.abc import Iterator

import polars as pl

from torchblame.analysis.findings.facts import Facts, Finding
from torchblame.analysis.findings.program import NOWHERE, lines_with, runs_through
from torchblame.analysis.findings.remedies import for_framework
from torchblame.analysis.model.wording import number
from torchblame.analysis.patterns import PATTERNS
from torchblame.analysis.replay.changes import COMM, Change, in_phases

ID = "sync-every-batch"

_LEAST_SHARE = 0.03
_FEWEST_PASSES = 1.5
_BUCKETING = pl.col("op").str.contains("reducer::|^c10d::allreduce_")


def find(facts: Facts) -> Iterator[Finding]:
    run = facts.run
    passes = run.results[PATTERNS].reductions.select(pl.median("passes")).item()
    if passes is None or passes < _FEWEST_PASSES:
        return
    change = Change((COMM | _BUCKETING) & in_phases("backward"), 1 / passes)
    if not facts.matters(saving_ms := facts.saving(change), _LEAST_SHARE):
        return
    calls = run.stacks.filter(frame_function="_engine_run_backward").drop_nulls("file")
    file, line = calls["file", "line"].row(0) if calls.height else NOWHERE
    yield Finding(
        f"DDP all-reduces the gradients in {number(passes)} backward passes for each update. Only "
        "the last needs it.",
        _fix(facts),
        file,
        line,
        saving_ms=saving_ms,
        changes=(change,),
    )


def _fix(facts: Facts) -> str:
    plain = "Run forward and backward of all but the last batch under `with model.no_sync():`."
    if lines_with(facts.run, r"\.no_sync\b"):
        plain = (
            "The program's `no_sync()` has no effect here: both forward and backward of all but "
            "the last batch must run inside it."
        )
    elif runs_through(facts.run, r"(^|/)accelerate/accelerator\.py$"):
        plain = "Run each batch under `with accelerator.accumulate(model):`."
    return for_framework(
        facts,
        plain,
        lightning="Pass `accumulate_grad_batches` to Lightning's `Trainer`; with manual "
        "optimization, run all but the last batch under "
        "`with self.trainer.strategy.block_backward_sync():`.",
        transformers="Set `sync_each_batch` to `False` in the `gradient_accumulation_kwargs` of "
        "`TrainingArguments(accelerator_config=…)`.",
    )
