"""`try`'s results, for a reader."""

import textwrap

from rich.text import Text

from torchblame.report.terminal.console import Section
from torchblame.report.terminal.text import ms, place, plain, plural
from torchblame.trial.evidence import CONFIDENCE
from torchblame.trial.results import Trial, Trials

_STATUSES = {
    "already": "already there",
    "not-applicable": "does not apply",
    "changes-data": "changes the data",
    "breaks-training": "breaks training",
    "crashed": "crashed",
    "hung": "hung",
}
_COLOURS = {"faster": "green", "slower": "red", "same": "", "unclear": "yellow"}


def sections(result: Trials, width: int) -> list[Section]:
    closing = []
    if not result.trials:
        found = f" ({', '.join(result.findings)})" if result.findings else ""
        closing.append(f"No finding{found} suggests a fix to try unasked. Name one with --fix.")
    if result.untried:
        options = " ".join(f"--fix {name}" for name in result.untried)
        closing.append(f"Suggested, but not tried unasked, as numerics would change: {options}")
    return [*(_section(trial, width) for trial in result.trials), [*map(plain, closing)]]


def change_with_interval(trial: Trial) -> str:
    if trial.interval is None:
        return f"{_percent(trial.change or 0)}, no interval yet"
    low, high = map(_percent, trial.interval)
    return f"{_percent(trial.change or 0)}, {CONFIDENCE:.0%} interval {low} to {high}"


def _section(trial: Trial, width: int) -> Section:
    outcome = plain(_STATUSES.get(trial.status, trial.verdict), f"bold {_COLOURS[trial.verdict]}")
    title = Text.assemble(plain(trial.fix, "bold"), "  ", outcome)
    lines = []
    if trial.status == "measured":
        title.append(f"  {change_with_interval(trial)}")
        epochs = f" ({plural(trial.epochs, 'epoch')})" if trial.epochs else ""
        steps = plural(trial.steps or 0, f"{trial.stage} step")
        lines += [
            f"{ms(trial.before_ms)} a step without it, {ms(trial.after_ms)} with {trial.setting}",
            f"{plural(trial.pairs, 'pair')} of runs, each timed over {steps}{epochs}",
            f"Losses: {trial.losses or 'none seen'}",
        ]
    lines += filter(None, [trial.note])
    for change in trial.changes:
        where = f"{place(change.site.file, change.site.line)}  " if change.site else ""
        lines.append(f"{where}{change.text}")
    wrapped = (part for line in lines for part in textwrap.wrap(line, width - 2))
    return [title, *(plain(f"  {part}") for part in wrapped)]


def _percent(fraction: float) -> str:
    return f"{fraction:+.1%}".replace("-", "−")
