"""Rare slow steps. Chance makes them too, so they need a cause, a rhythm or a great size."""

import math
from collections import Counter
from collections.abc import Iterator

import polars as pl

from torchblame.analysis.findings import data_starved
from torchblame.analysis.findings.facts import LINE, Facts, Finding, typical
from torchblame.analysis.model.wording import duration, listed

ID = "step-spikes"

_FEWEST_STEPS = 8
_NEIGHBOURS = 41  # a step is judged against those around it: a run's speed drifts
_LEAST_EXCESS_MS = 20.0  # and at least a usual step
_LEAST_SHARE = 0.05  # of the run
_FEWEST_BEATS, _GREATEST_CHANCE = 3, 0.002
_HUGE_MS, _HUGE_STEPS, _HUGE_SPREADS = 150.0, 4, 10

_LESS_OFTEN = "Do that work less often, or in a background thread."


def find(facts: Facts) -> Iterator[Finding]:
    steps = _steps(facts)
    if steps.height < _FEWEST_STEPS:
        return
    slow = steps.filter("slow")

    def finding(spikes: pl.DataFrame, cause: str, fix: str, at: tuple[str, int] | None) -> Finding:
        usual_ms, longest_ms = spikes.select(pl.median("usual_ms"), pl.max("total_ms")).row(0)
        subject = f"Steps {listed(spikes['step'].to_list())} take up to"
        if spikes.height == 1:
            subject = f"Step {spikes['step'][0]} takes"
        evidence = f"{subject} {duration(longest_ms)}, against a usual {duration(usual_ms)}{cause}."
        saving_ms = float(spikes["excess_ms"].sum()) / steps.height
        file, line = at or (None, None)
        return Finding(evidence, fix, file, line, saving_ms=saving_ms)

    def costly(spikes: pl.DataFrame) -> bool:
        return float(spikes["excess_ms"].sum()) >= _LEAST_SHARE * float(steps["total_ms"].sum())

    collecting = slow.filter(pl.col("gc_ms") >= pl.col("excess_ms") / 2)
    slow = slow.join(collecting, on="step", how="anti")
    if collecting.height > 1 and costly(collecting):
        yield finding(
            collecting,
            ", for a full garbage collection",
            "Call `gc.freeze()` once before the loop, and drop any `gc.collect()` inside it.",
            _rare_line(facts, steps, collecting) or _guess(facts, _period(steps, collecting)),
        )
    if facts.found[data_starved.ID] and len(facts.run.metas) > facts.run.ranks.height:
        return  # starved workers deliver in bursts

    period = _period(steps, slow)
    spikes = _beats(slow, period) if period else _huge(steps, slow)
    at = _rare_line(facts, steps, spikes if spikes.height else slow)
    if at and spikes.is_empty():
        spikes = slow.filter("recorded")
    if not costly(spikes) or not (at or spikes.height > 1):
        return
    cause = f", once every {period} steps" if period else ""
    if spikes["new_epoch"].sum() > spikes.height / 2:
        fix = "They begin an epoch: pass `persistent_workers=True` to the DataLoader."
        yield finding(spikes, cause, fix, at)
    elif at:
        yield finding(spikes, f"{cause}; this line runs only in them", _LESS_OFTEN, at)
    elif guess := _guess(facts, period):
        cause += "; none was recorded, but this line runs at that interval"
        yield finding(spikes, cause, _LESS_OFTEN, guess)
    else:
        yield finding(spikes, cause, _how_to_look(facts, spikes), None)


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
    usual = total.rolling_quantile(1 / 3, "lower", _NEIGHBOURS, min_samples=1, center=True)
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
    usual = pl.max_horizontal(usual, typical(total).over("observed") * pl.col("observed"))
    steps = steps.with_columns(usual_ms=usual, excess_ms=total - usual)
    # A step that is slow only for want of a core is no spike of this program's.
    own = total - pl.col("queued_ms").fill_null(0)
    usual = own.rolling_quantile(1 / 3, "lower", _NEIGHBOURS, min_samples=1, center=True)
    usual = pl.max_horizontal(usual, typical(own).over("observed") * pl.col("observed"))
    return steps.with_columns(slow=own - usual >= usual.clip(_LEAST_EXCESS_MS))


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


def _rare_line(facts: Facts, steps: pl.DataFrame, spikes: pl.DataFrame) -> tuple[str, int] | None:
    """A line that fills the recorded spikes, and that the other recorded steps never run."""
    recorded = spikes.filter("recorded")
    calm = steps.filter("recorded", ~pl.col("slow"))["step"].implode()
    times = facts.run.step_lines.filter(process="main").drop_nulls("file")
    ms, step = pl.col("total_ms"), pl.col("step")
    lines = times.group_by(LINE).agg(
        spike_ms=ms.filter(step.is_in(recorded["step"].implode())).sum(),
        calm=step.is_in(calm).any(),
    )
    excess_ms = float(recorded["excess_ms"].sum())
    rare = lines.filter(~pl.col("calm"), pl.col("spike_ms") >= excess_ms / 3)
    if not excess_ms or rare.is_empty() or float(rare["spike_ms"].sum()) < excess_ms / 2:
        return None
    file, line = rare.sort("spike_ms", *LINE).select(LINE).row(-1)
    return file, line


def _guess(facts: Facts, period: int | None) -> tuple[str, int] | None:
    """The one `if step % period` in the user's code."""
    if period is None:
        return None
    files = facts.run.stacks.filter("user")["frame_file"].unique()
    places = [(file, line) for file in files for line in facts.loops.every(period, file)]
    return places[0] if len(places) == 1 else None


def _how_to_look(facts: Facts, spikes: pl.DataFrame) -> str:
    usual = "Logging, checkpoints and evaluation are the usual causes."
    if not facts.run.whole_run or spikes["recorded"].any():
        return f"{usual} The HTML report's timeline shows what those steps ran."
    wait = max(spikes["step"][0] - 2, 0)
    return (
        f"{usual} To see the line, record one: `--schedule wait={wait},warmup=1,active=3,repeat=1`."
    )
