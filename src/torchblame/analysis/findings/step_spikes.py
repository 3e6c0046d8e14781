"""Rare slow steps. Chance makes them too, so they need a cause, a rhythm or a great size."""

import math
from collections import Counter
from collections.abc import Iterator

import polars as pl

from torchblame.analysis.findings import data_starved
from torchblame.analysis.findings.facts import LINE, Facts, Finding, typical
from torchblame.analysis.findings.program import lines_with
from torchblame.analysis.findings.remedies import (
    for_occasional_work,
    persistent_workers,
    restarts_workers,
)
from torchblame.analysis.findings.spike_lines import causes, shared_cause
from torchblame.analysis.model.wording import duration, listed

ID = "step-spikes"

_FEWEST_STEPS = 8
_NEIGHBOURS = 20  # on either side, that a step is judged against: a run's speed drifts
_LEAST_EXCESS_MS = 20.0  # and at least a usual step
_LEAST_SHARE = 0.05  # of the run
_FEWEST_BEATS, _GREATEST_CHANCE = 3, 0.002
_HUGE_MS, _HUGE_STEPS, _HUGE_SPREADS = 150.0, 4, 10
_LONE_MS = 500.0  # a machine rarely stalls for as long without making the loop wait for a core

_USUAL_CAUSES = "Look for logging, checkpoints or evaluation in those steps, and do less of it."

Place = tuple[str, int]


def find(facts: Facts) -> Iterator[Finding]:
    steps = _steps(facts)
    if steps.height < _FEWEST_STEPS or not steps["slow"].any():
        return
    slow = steps.filter("slow").join(causes(facts.run, steps), on="step", how="left").sort("step")
    collects = pl.col("gc_ms") >= pl.col("excess_ms") / 2
    found = []
    if (collecting := slow.filter(collects)).height > 1:
        rare = collecting.filter("rare").select(LINE).head(1).rows()
        cause = ", for a full garbage collection"
        found.append(
            _finding(facts, collecting, cause, _collect_less(facts), rare[0] if rare else None)
        )
    # Starved workers deliver in bursts, which is one fault and not two.
    if not (facts.found[data_starved.ID] and len(facts.run.metas) > facts.run.ranks.height):
        found += _by_line(facts, steps, slow.filter(~collects))
    costly = (f for f in found if facts.share_of_run(f.saving_ms or 0) >= _LEAST_SHARE)
    yield from sorted(costly, key=lambda finding: -(finding.saving_ms or 0))


def _collect_less(facts: Facts) -> str:
    if not lines_with(facts.run, r"gc\.freeze\("):
        return "Call `gc.freeze()` once before the loop, and drop any `gc.collect()` inside it."
    return "Drop any `gc.collect()` in the loop, and keep fewer Python objects from step to step."


def _by_line(facts: Facts, steps: pl.DataFrame, slow: pl.DataFrame) -> Iterator[Finding]:
    period = _period(steps, slow)
    beyond_chance = _huge(steps, slow)["step"]
    if period:
        beyond_chance.append(_beats(slow, period)["step"])
    spikes = slow.filter(pl.col("rare") | pl.col("step").is_in(beyond_chance.implode()))
    # One line fills most of a rhythm's steps, so those that have no counts of their own join it.
    if period and (known := _beats(spikes, period).drop_nulls("file")).height:
        joins = pl.col("file").is_null() & pl.col("step").is_in(
            _beats(slow, period)["step"].implode()
        )
        usual = known.select(pl.struct(*LINE, "rare").mode().min()).item()
        spikes = spikes.with_columns(
            pl.when(joins).then(pl.lit(value)).otherwise(key).alias(key)
            for key, value in usual.items()
        )
    for group in spikes.partition_by(LINE):
        file, line, is_rare = group.select(*LINE, "rare").row(0)
        is_long = file is not None and group["excess_ms"][0] >= _LONE_MS
        if group.height == 1 and not is_rare and not is_long:
            continue
        at = (
            (file, line)
            if file
            else shared_cause(facts.run, steps, float(group["excess_ms"].sum()))
        )
        beat = _period(steps, group)
        cause = f", once every {beat} steps" if beat else ""
        if at:
            them = "them" if group.height > 1 else "it"
            cause += (
                f"; this line runs only in {them}" if is_rare else "; most of that is this line"
            )
            fix = for_occasional_work(facts, *at)
        elif group["new_epoch"].sum() > group.height / 2 and restarts_workers(facts):
            fix = persistent_workers(facts)
        else:
            fix = _USUAL_CAUSES
        yield _finding(facts, group, cause, fix, at)


def _finding(facts: Facts, spikes: pl.DataFrame, cause: str, fix: str, at: Place | None) -> Finding:
    usual_ms, longest_ms = spikes.select(pl.median("usual_ms"), pl.max("total_ms")).row(0)
    subject = f"Steps {listed(spikes['step'].to_list())} take up to"
    if spikes.height == 1:
        subject = f"Step {spikes['step'][0]} takes"
    file, line = at or (None, None)
    return Finding(
        f"{subject} {duration(longest_ms)}, against a usual {duration(usual_ms)}{cause}.",
        fix,
        file,
        line,
        saving_ms=float(spikes["excess_ms"].sum()) / facts.steady["step"].n_unique(),
    )


def _steps(facts: Facts) -> pl.DataFrame:
    """The steady steps, at the pace of the slowest rank. Compiling has a rule of its own."""
    cause = pl.col("cause")
    pauses = facts.run.pauses.group_by("step").agg(
        gc_ms=pl.col("ms").filter(cause == "gc").max(),
        queued_ms=pl.col("ms").filter(cause == "queued").max(),
        compiling=(cause == "compile").any(),
        new_epoch=(cause == "epoch").any(),
    )
    total = pl.col("total_ms")
    steps = (
        facts.run.steps.filter(~pl.col("warmup"))
        .group_by("step")
        .agg(total.max(), pl.col("observed", "recorded").any())
        .join(pauses, on="step", how="left")
        .with_columns(
            pl.col("gc_ms").fill_null(0), pl.col("compiling", "new_epoch").fill_null(False)
        )
        .filter(~pl.col("compiling"))
        .sort("step")
    )
    steps = steps.with_columns(usual_ms=_usual(total), excess_ms=total - _usual(total))
    # A step that is slow only for want of a core is no spike of this program's.
    own = total - pl.col("queued_ms").fill_null(0)
    return steps.with_columns(slow=own - _usual(own) >= _usual(own).clip(_LEAST_EXCESS_MS))


def _usual(times: pl.Expr) -> pl.Expr:
    """Of the steps before or of those after, whichever are slower: a new pace is no spike."""

    def before(times: pl.Expr) -> pl.Expr:
        return times.shift().rolling_quantile(1 / 3, "lower", _NEIGHBOURS, min_samples=3)

    recorded = typical(times).over("observed") * pl.col("observed")
    return pl.max_horizontal(before(times), before(times.reverse()).reverse(), recorded)


def _beats(slow: pl.DataFrame, period: int) -> pl.DataFrame:
    beat = pl.col("step") % period
    return slow.filter(beat == beat.mode().min())


def _period(steps: pl.DataFrame, slow: pl.DataFrame) -> int | None:
    """The interval at which slow steps recur through the run, if chance wouldn't do that."""
    slowest = slow.top_k(12, by="excess_ms")["step"].sort().to_list()
    gaps = Counter(slow["step"].diff().drop_nulls().to_list())
    gaps.update(later - step for i, step in enumerate(slowest) for later in slowest[i + 1 :])
    best, least = None, math.log(_GREATEST_CHANCE)
    for period, _ in gaps.most_common(12):
        beats = _beats(slow, period)
        due = int((steps["step"] % period == beats["step"][0] % period).sum())
        if period < 2 or beats.height < max(_FEWEST_BEATS, 0.8 * due):
            continue
        # That so many due steps are all among the run's slowest, at any offset.
        rivals = int((steps["excess_ms"] >= beats["excess_ms"].min()).sum())
        chance = math.log(period) + _log_ways(due, beats.height)
        chance += _log_ways(rivals, beats.height) - _log_ways(steps.height, beats.height)
        if chance < least:
            best, least = period, chance
    return best


def _log_ways(among: int, chosen: int) -> float:
    return math.lgamma(among + 1) - math.lgamma(chosen + 1) - math.lgamma(among - chosen + 1)


def _huge(steps: pl.DataFrame, slow: pl.DataFrame) -> pl.DataFrame:
    """Far beyond what the other steps stray by. Neighbours share one stall of the machine."""
    excess, step = pl.col("excess_ms"), pl.col("step")
    spread_ms = steps.select(excess.quantile(0.8, "lower")).item()
    least_ms = max(_HUGE_MS, _HUGE_SPREADS * spread_ms)
    huge = slow.filter(excess >= (_HUGE_STEPS * pl.col("usual_ms")).clip(least_ms))
    return huge.filter(step.diff().fill_null(3) > 2)
