"""`report --roofline`, and the first screen's line of it."""

from collections.abc import Callable
from typing import Any

import polars as pl
from rich.text import Text

from torchblame.analysis.model.run import Run
from torchblame.analysis.roofline.results import Roofline
from torchblame.report.terminal.console import Section
from torchblame.report.terminal.lines import per_step
from torchblame.report.terminal.text import (
    UNKNOWN,
    Column,
    count,
    figure,
    grid,
    heading,
    place,
    plain,
    share,
    shorten,
    size,
)

_TOP = 12
_NO_SHAPES = "No shapes in these steps. Use `run --shapes`, or record_shapes=True."


def headline(run: Run, width: int) -> Section:
    """Only where there is a peak to hold the run against."""
    roofline = run.roofline
    if roofline is None or roofline.mfu is None:
        return []
    line = Text.assemble(plain(f"  {_utilisation(roofline)}"), plain(" · see --roofline", "dim"))
    return [shorten(line, width)]


def sections(run: Run, width: int, limit: int | None = None) -> list[Section]:
    roofline, traffic = run.roofline, _collectives(run, width, limit or _TOP)
    if roofline is None:
        return [[heading("Roofline"), plain(f"  {_NO_SHAPES}")], traffic]

    def table(title: str, rows: pl.DataFrame, label: Callable[[dict[str, Any]], Text]) -> Section:
        return _table(run, roofline, title, rows.head(limit or _TOP), label, width)

    return [
        _summary(run, roofline),
        table("Lines", roofline.lines, _line),
        table("Modules", roofline.modules, lambda row: plain(row["path"] or row["root"])),
        table("Operators", roofline.ops, _operator),
        traffic,
    ]


def _with_prefix(value: float, unit: str) -> str:
    for power, prefix in ((15, "P"), (12, "T"), (9, "G"), (6, "M"), (3, "k")):
        if value >= 10**power:
            return f"{figure(value / 10**power)} {prefix}{unit}"
    return f"{figure(value)} {unit}"


def _utilisation(roofline: Roofline) -> str:
    # With several dtypes, the peak is that of their mixture.
    peak = roofline.mfu and (roofline.flops_per_s or 0) / roofline.mfu
    reached, most = (_with_prefix(rate or 0, "FLOP/s") for rate in (roofline.flops_per_s, peak))
    dtype = f" in {' and '.join(roofline.dtypes)}" if roofline.dtypes else ""
    return f"MFU {figure(100 * (roofline.mfu or 0))}%: {reached} of {most}{dtype}"


def _summary(run: Run, roofline: Roofline) -> Section:
    peak, notes = roofline.peak, []
    if roofline.model_flops and roofline.flops_per_s:
        flops = _with_prefix(roofline.model_flops / run.summary.divisor, "FLOP")
        notes.append(
            f"The model's products: {flops}{' a step' * bool(run.summary.recorded)}"
            f", {_with_prefix(roofline.flops_per_s, 'FLOP/s')} over all of its time."
        )
    elif roofline.work["multiplies"].any():
        notes.append("No MFU: some products have no count, as in a CUDA graph.")
    if roofline.mfu is not None:
        notes.append(f"{_utilisation(roofline)}.")
    if peak and peak.bytes_per_s:
        notes.append(f"Memory moves at most {_with_prefix(peak.bytes_per_s, 'B/s')}.")
    missing = {
        "--peak-tflops": not peak or not all(map(peak.of, roofline.dtypes or ["float32"])),
        "--peak-bandwidth": not peak or not peak.bytes_per_s,
    }
    if options := " and ".join(option for option, wanted in missing.items() if wanted):
        notes.append(f"Its peak is not known: give {options}.")
    if not roofline.work["total_ms"].count():
        notes.append("There are no rates, since the device's kernels were not captured.")
    title = heading("Roofline", roofline.processor + " · peak as given" * bool(peak and peak.given))
    return [title, *(plain(f"  {note}") for note in notes)]


def _table(
    run: Run,
    roofline: Roofline,
    title: str,
    rows: pl.DataFrame,
    label: Callable[[dict[str, Any]], Text],
    width: int,
) -> Section:
    def scaled(unit: float) -> Callable[[float | None], str]:
        return lambda value: figure(value / unit) if value else UNKNOWN

    if not rows["total_ms"].count():
        return []
    steps = run.summary.divisor
    flops = ("TFLOP/s", scaled(1e12)) if roofline.on_device else ("GFLOP/s", scaled(1e9))
    cells: dict[str, tuple[str, Callable[[Any], str]]] = {
        "total_ms": ("counted", scaled(steps)),
        "uncounted_ms": ("other", scaled(steps)),
        "flops_per_s": flops,
        "bytes_per_s": ("GB/s", scaled(1e9)),
        "intensity": ("FLOP/B", scaled(1)),
        "limited_by": ("limit", lambda limit: limit or UNKNOWN),
        "share_of_peak": ("of peak", lambda part: share(part, 1)),
    }
    cells = {key: cell for key, cell in cells.items() if rows[key].cast(pl.String).count()}
    if not rows["uncounted_ms"].sum():
        del cells["uncounted_ms"]
    body: list[list[str | Text]] = [
        [*(show(row[key]) for key, (_, show) in cells.items()), label(row)]
        for row in rows.iter_rows(named=True)
    ]
    columns = [*(Column(name) for name, _ in cells.values()), Column(left=True)]
    detail = per_step(run) + ", on the GPU" * roofline.on_device
    return [heading(title, detail), *grid(columns, body, width)]


def _line(row: dict[str, Any]) -> Text:
    where = plain(place(row["file"], row["line"]), "green")
    return Text.assemble(where, plain(f"  {row['source'] or row['function']}"))


def _operator(row: dict[str, Any]) -> Text:
    return Text.assemble(plain(row["name"]), plain(f"  {row['dtype'] or ''}", "dim"))


def _collectives(run: Run, width: int, limit: int) -> Section:
    rows, steps = run.collectives.head(limit), run.summary.divisor
    if rows.is_empty():
        return []
    body = [
        [
            figure(row["total_ms"] / steps),
            count(row["calls"] / steps),
            size(row["bytes"] and row["bytes"] / max(row["calls"], 1)),
            ("≥" * row["includes_waiting"] + figure(row["bus_bytes_per_s"] / 1e9))
            if row["bus_bytes_per_s"]
            else UNKNOWN,
            count(row["ranks"]),
            row["group"] or UNKNOWN,
            row["name"],
        ]
        for row in rows.iter_rows(named=True)
    ]
    titles = ("total", "calls", "size", "bus GB/s", "ranks")
    columns = [*map(Column, titles), Column("group", left=True), Column(left=True)]
    table = [heading("Collectives", per_step(run)), *grid(columns, body, width)]
    if rows.drop_nulls("bus_bytes_per_s")["includes_waiting"].any():
        table.append(plain("  ≥ The time may include waiting for other ranks.", "dim"))
    return table
