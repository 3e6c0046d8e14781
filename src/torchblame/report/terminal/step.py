"""The terminal report's step: its length, and its phases."""

from collections.abc import Iterator

from rich.text import Text

from torchblame.analysis.breakdowns.one_step import OneStep
from torchblame.analysis.breakdowns.steps import phases_ms, phases_per_step
from torchblame.analysis.device.limits import on_device
from torchblame.analysis.model.run import Run
from torchblame.report.terminal import text
from torchblame.report.terminal.console import Section
from torchblame.report.terminal.memory import sentence
from torchblame.report.terminal.text import Column, figure, grid, ms, plain, plural

_NOTABLE_CHANGE, _NOTABLE_GAP = 0.05, 0.1
_SHADES = {"forward": text.FORWARD, "backward": text.BACKWARD}


def section(run: Run, width: int, alone: OneStep | None = None, brief: bool = False) -> Section:
    if alone:
        title = Text.assemble((f"Step {alone.step}", "bold"), f"  {ms(alone.total_ms)}")
        return [title, *_phases(run, width)]
    if not run.summary.recorded_ms:
        return _title(run, width)
    notes = (plain(f"  {note}", "dim") for note in _notes(run))
    return [*_title(run, width), *(_phases_in_a_row if brief else _phases)(run, width), *notes]


def _title(run: Run, width: int) -> list[Text]:
    summary, usual = run.summary, run.summary.median_ms
    if usual is None:
        title = Text.assemble(("Span", "bold"), f"  {ms(summary.recorded_ms)}")
    else:
        title = Text.assemble(("Step", "bold"), f"  {ms(usual)} median")
        for name, value in (("mean", summary.mean_ms), ("on the host", summary.host_median_ms)):
            if value is not None and abs(value - usual) > _NOTABLE_GAP * usual:
                title.append(f", {ms(value)} {name}")
    apart = {
        "start-up": None if run.budget else summary.startup_ms,
        plural(summary.warmup, "warm-up step"): summary.warmup_ms,
        "compiling": summary.compile_ms,
    }
    facts = " · ".join(f"{name} {ms(value)}" for name, value in apart.items() if value)
    if not facts:
        return [title]
    together = Text.assemble(title, plain(f"   {facts}", "dim"))
    return [together] if together.cell_len <= width else [title, plain(f"  {facts}", "dim")]


def _phases(run: Run, width: int) -> list[Text]:
    phases, whole = phases_per_step(run), phases_ms(run)
    largest = max(phases["ms"])
    rows = [
        [
            name,
            f"{figure(took)} ms",
            text.share(took, whole),
            *([f"GPU {figure(device_ms):>5} ms"] if device_ms is not None else []),
            text.bar([(took, _SHADES.get(name, text.PLAIN))], largest, width // 2 - 4),
        ]
        for name, device_ms, took in phases.iter_rows()
    ]
    columns = [Column(left=True), *[Column()] * (len(rows[0]) - 2), Column(left=True)]
    return grid(columns, rows, width)


def _phases_in_a_row(run: Run, width: int) -> list[Text]:
    phases = phases_per_step(run).select("name", "ms").rows()
    return sentence(" · ".join(f"{name} {figure(took)}" for name, took in phases) + " ms", width)


def _notes(run: Run) -> Iterator[str]:
    """Why the phases don't add up to the median."""
    summary, whole = run.summary, phases_ms(run)
    differs = summary.median_ms and abs(whole / summary.median_ms - 1) >= _NOTABLE_CHANGE
    outside = run.outside_steps_ms / summary.divisor
    add_up = f"These add up to {ms(whole)}"
    if differs and on_device(run.metas[0]) and not run.device:
        yield f"{add_up}, the host's part of a recorded step."
    elif (summary.overhead or 0) >= _NOTABLE_CHANGE:
        yield f"Recorded steps ran {summary.overhead:.0%} slower than the unrecorded ones nearby."
        if run.whole_run and run.metas[0].lines == "traced":
            yield "The cost of tracing is taken out of these figures."
    elif differs and outside >= _NOTABLE_CHANGE * whole:
        yield f"{add_up}, of which {ms(outside)} is from outside the steps."
    elif differs:
        yield f"{add_up}, the mean recorded step."
