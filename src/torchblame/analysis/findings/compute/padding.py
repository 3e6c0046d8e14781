"""Batches of tokens that are mostly padding."""

from collections.abc import Iterator

import polars as pl

from torchblame.analysis.findings.compute.work import shrunk, token_lookups
from torchblame.analysis.findings.facts import Facts, Finding
from torchblame.analysis.findings.program import line_with, lines_with, runs_through, users_line
from torchblame.analysis.findings.remedies import for_framework
from torchblame.analysis.model.wording import number
from torchblame.analysis.patterns import PATTERNS
from torchblame.analysis.replay.changes import in_phases

ID = "padding-waste"

_LEAST_WASTE = 0.5
_FEWEST_BATCHES = 3
_TOO_WIDE = 0.75  # the longest row's share of the width, up to which the width is the fault
_LEFT_WHEN_GROUPED = 1.1  # of the tokens
_PADS_TO_A_LENGTH = r"""padding\s*=\s*["']max_length"""


def find(facts: Facts) -> Iterator[Finding]:
    run = facts.run
    batches = run.results[PATTERNS].padding
    if batches.height < _FEWEST_BATCHES or not _reach_the_model(facts, batches):
        return
    rows = pl.col("rows")
    slots, tokens, needed = batches.select(
        (rows * pl.col("width")).sum(), pl.sum("tokens"), needed=(rows * pl.col("longest")).sum()
    ).row(0)
    if tokens > (1 - _LEAST_WASTE) * slots:
        return
    is_too_wide = needed <= _TOO_WIDE * slots
    left = needed if is_too_wide else _LEFT_WHEN_GROUPED * tokens
    change = shrunk(facts, in_phases("forward", "backward"), left / slots)
    if not facts.matters(saving_ms := facts.saving(change)):
        return
    count = int(batches["rows"].sum())
    evidence = (
        f"{1 - tokens / slots:.0%} of these batches is padding: a row has {number(tokens / count)} "
        f"tokens in {number(slots / count)} places, and a batch's longest has "
        f"{number(needed / count)}."
    )
    place = (is_too_wide and line_with(run, _PADS_TO_A_LENGTH)) or users_line(
        run, batches["stack"][-1]
    )
    fix = _pad_less(facts) if is_too_wide else _group(facts)
    yield Finding(evidence, fix, *place, saving_ms=saving_ms, changes=(change,))


def _reach_the_model(facts: Facts, batches: pl.DataFrame) -> bool:
    """As they are: labels end in zeros too, and some models drop or pack the padding."""
    if facts.costs["op"].str.contains("_pack_padded_sequence|nested|varlen").any():
        return False
    # A language model's input may lack the batch's last column.
    given = {
        (rows, width - cut) for rows, width in batches["rows", "width"].rows() for cut in (0, 1)
    }
    return any(
        tuple(shape) in given or tuple(shape[::-1]) in given for _, shape, _ in token_lookups(facts)
    )


def _pad_less(facts: Facts) -> str:
    if lines_with(facts.run, r"DataCollator(WithPadding|ForSeq2Seq)\("):
        return "Tokenize without padding: the collator pads each batch to its longest row."
    collator = "`DataCollatorWithPadding(tokenizer)`"
    plain = (
        "Pad in `collate_fn`, to each batch's longest row: `pad_sequence(rows, batch_first=True)`."
    )
    if runs_through(facts.run, r"(^|/)transformers/"):
        plain = f"Tokenize without padding, and give the DataLoader {collator} as its `collate_fn`."
    in_trainer = f"Tokenize without padding, and give `Trainer` {collator} as its `data_collator`."
    return for_framework(facts, plain, transformers=in_trainer)


def _group(facts: Facts) -> str:
    trainers = (text for file, text in facts.run.sources.items() if file.endswith("trainer.py"))
    is_new = any("train_sampling_strategy" in text for text in trainers)
    setting = 'train_sampling_strategy="group_by_length"' if is_new else "group_by_length=True"
    return for_framework(
        facts,
        "Batch rows of like length: sort them by length in chunks, and give the DataLoader those "
        "batches as its `batch_sampler`.",
        transformers=f"Pass `{setting}` to `TrainingArguments`.",
    )
