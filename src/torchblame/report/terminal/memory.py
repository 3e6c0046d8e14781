"""The terminal report's memory section."""

import textwrap

import polars as pl
from rich.text import Text

from torchblame.analysis.breakdowns.memory import all_leaks, memory_by_line
from torchblame.analysis.memory.results import DeviceMemory, Moment, OutOfMemory, Snapshot
from torchblame.analysis.model.run import Run
from torchblame.analysis.plan.advice import advice
from torchblame.analysis.time.lines import source_of
from torchblame.errors import printable
from torchblame.report.terminal import host_memory
from torchblame.report.terminal.text import (
    PLAIN,
    Column,
    bar,
    grid,
    heading,
    place,
    plain,
    share,
    shorten,
    size,
)

_TOP_LINES, _TOP_HOLDERS, _PARTS_IN_A_ROW = 3, 5, 4
_BAR_WIDTH = 24
_LEVELS = "▁▂▃▄▅▆▇█"
_CURVE_WIDTH = 32
_WORTH_SAYING = 1.02  # a curve that differs by less is the same news
_NO_LINE = "memory-mapped, or older than the window"
_LINE_COLUMNS = [Column("line", left=True, keep_end=True), Column("", left=True)]


def section(run: Run, width: int, limit: int | None = None, brief: bool = False) -> list[Text]:
    """`brief` has the peaks and the leaks alone."""
    if run.memory is None:
        return []
    devices = [device for device in run.memory.devices.values() if device.peak_bytes]
    # Beside a GPU, the little that the CPU holds is no news.
    largest = max(map(_highest, devices), default=0)
    devices = [d for d in devices if d.device != "cpu" or _highest(d) >= largest / 10]
    # With a GPU for each rank, the fullest stands for all.
    if run.ranks.height > 1:
        gpus = sorted((d for d in devices if d.device != "cpu"), key=_highest)
        devices = [d for d in devices if d.device == "cpu"] + gpus[-1:]
    if brief and len(devices) > 1:
        devices = [d for d in devices if d.device != "cpu"]
    lines = [line for device in devices for line in _device(run, device, width, brief)]
    if not lines:
        return []
    lines += [] if brief else _top_lines(run, width, limit or _TOP_LINES)
    lines += _leaks(run, all_leaks(run.memory).head(limit or _TOP_LINES), width)
    for host in [] if brief else run.memory.hosts[:1]:
        lines += sentence(host_memory.summary(host, run.ranks.height > 1), width)
    if any(meta.role == "worker" and meta.ledger == "none" for meta in run.metas):
        lines += sentence("DataLoader workers' memory is not covered by line.", width, "dim")
    return lines


def _highest(device: DeviceMemory) -> int:
    return device.peak_bytes or 0


def out_of_memory_section(run: Run, width: int) -> list[Text]:
    failures: list[OutOfMemory] = run.memory.out_of_memory if run.memory else []
    if run.memory and not failures and run.memory.hosts and run.memory.hosts[0].killed:
        return host_memory.killed_section(run, run.memory, run.memory.hosts[0], width)
    if not failures:
        return []
    return _failure(run, failures, width) + sentence(advice(run) or "", width)


def _failure(run: Run, failures: list[OutOfMemory], width: int) -> list[Text]:
    failure, at = failures[0], failures[0].at
    asked = f" asked for {size(failure.requested_bytes)}" if failure.requested_bytes else ""
    lines = [
        Text.assemble(
            ("Out of memory", "bold red"), plain(f"  on {failure.device}, {_when(run, at)}")
        ),
        shorten(
            plain(f"  {place(at.file, at.line)}{asked}  {source(run, at.file, at.line)}"), width
        ),
    ]
    if failure.count > 1:
        lines += sentence(f"This is the last of {failure.count} failed allocations.", width)
    if others := sorted({other.at.rank for other in failures} - {at.rank}):
        lines += sentence(f"Other ranks ran out too: {', '.join(map(str, others))}.", width)
    if failure.live is None:
        why = "What held the memory is known only in recorded steps: run again with --all-steps."
        return lines + sentence(why, width)
    lines += sentence(f"{size(failure.live.bytes)} of tensors were live:", width)
    rows = [
        (size(held), _label(part), place(file, line), source(run, file, line))
        for file, line, _, part, held, _ in failure.live.holders.head(_TOP_HOLDERS).iter_rows()
    ]
    return (
        lines + grid([Column("held"), Column("as", left=True), *_LINE_COLUMNS], rows, width)
        if rows
        else lines
    )


def source(run: Run, file: str | None, line: int | None) -> str:
    return source_of(pl.DataFrame({"file": [file], "line": [line]}), run.sources).item() or ""


def sentence(text: str, width: int, style: str = "") -> list[Text]:
    wrapped = textwrap.wrap(printable(text), max(width - 2, 10), break_on_hyphens=False)
    return [plain(f"  {line}", style) for line in wrapped]


def _label(part: str) -> str:
    return part.replace("_", " ")


def _when(run: Run, at: Moment) -> str:
    stage = "" if at.stage == run.stage else f"{at.stage} "
    step = "outside the steps" if at.step is None else f"in {stage}step {at.step}"
    return f"{step} of rank {at.rank}" if run.ranks.height > 1 or at.rank else step


def _where(run: Run, at: Moment) -> str:
    return _when(run, at) + (f" at {place(at.file, at.line)}" if at.file else "")


def _device(run: Run, device: DeviceMemory, width: int, brief: bool) -> list[Text]:
    at, live = device.peak_at, device.peak
    sign = "at least " if device.peak_is_floor else "~" if live and live.estimated_bytes else ""
    aside = f" ({size(device.reserved_bytes)} reserved)" if device.reserved_bytes else ""
    if not device.covers_run and not (live and live.estimated_bytes):
        aside += " (recorded steps)"
    peak = plain(f"  {sign}{size(device.peak_bytes)} peak on {device.device}{aside}")
    title = Text.assemble(heading("Memory"), peak)
    where = plain(f"  {_where(run, at)}" if at else "", "dim")
    lines = [title + where] if title.cell_len + where.cell_len <= width else [title, where]
    if brief:
        return lines + (_split_in_a_row(live, width) if live else [])
    if live is None and device.recorded_peak and device.recorded_peak_at:
        recorded = f"{size(device.recorded_peak.bytes)} {_where(run, device.recorded_peak_at)}"
        lines += sentence(f"That was not recorded. The recorded steps reach {recorded}:", width)
    if shown := device.fullest_seen:
        lines += _split(shown, width)
    return lines + _curve(device.run_curve, width) * (not live or not live.estimated_bytes)


def _parts(peak: Snapshot) -> list[tuple[str, int]]:
    unknown = any(held is None for held in peak.parts.values())
    return [
        ("other, with weights" if unknown and part == "other" else _label(part), held)
        for part, held in peak.parts.items()
        if held
    ]


def _split(peak: Snapshot, width: int) -> list[Text]:
    rows = [
        (name, size(held), share(held, peak.bytes), bar([(held, PLAIN)], peak.bytes, _BAR_WIDTH))
        for name, held in _parts(peak)
    ]
    return grid([Column(left=True), Column(), Column(), Column(left=True)], rows, width)


def _split_in_a_row(peak: Snapshot, width: int) -> list[Text]:
    largest = sorted(_parts(peak), key=lambda part: -part[1])[:_PARTS_IN_A_ROW]
    return sentence(
        " · ".join(f"{name} {share(held, peak.bytes)}" for name, held in largest), width
    )


def _curve(steps: pl.DataFrame, width: int) -> list[Text]:
    """What each step leaves live, where that changes. The first step only sets things up."""
    live = steps["live_bytes"].slice(1).drop_nulls().to_list()
    if len(live) < 3 or max(live) <= _WORTH_SAYING * min(live):
        return []
    cells = min(len(live), _CURVE_WIDTH)
    edges = [len(live) * cell // cells for cell in range(cells + 1)]
    tops = [max(live[edges[cell] : edges[cell + 1]]) for cell in range(cells)]
    low, span = min(live), max(live) - min(live)
    drawn = "".join(_LEVELS[(top - low) * (len(_LEVELS) - 1) // span] for top in tops)
    row = ("after each step", size(live[0]), plain(drawn, PLAIN[1]), size(live[-1]))
    return grid([Column(left=True), Column(), Column(left=True), Column()], [row], width)


def _top_lines(run: Run, width: int, limit: int) -> list[Text]:
    """Those that hold the most at the peak, and those that allocate the most."""
    lines = memory_by_line(run)
    if not lines["file"].count():
        return []
    shown = pl.concat(
        lines.filter(pl.col(key) > 0).sort(key, descending=True, maintain_order=True).head(count)
        for key, count in (("peak_bytes", limit), ("alloc_bytes", -(-limit // _TOP_LINES)))
    ).unique(maintain_order=True)
    rows = [
        (
            size(peak),
            size(allocated),
            place(file, line),
            (text or "") if file else plain("no stack is known" if allocated else _NO_LINE, "dim"),
        )
        for file, line, text, peak, allocated in shown.iter_rows()
    ]
    columns = [Column("at peak"), Column("alloc/step"), *_LINE_COLUMNS]
    return grid(columns, rows, width) if rows else []


def _leaks(run: Run, leaks: pl.DataFrame, width: int) -> list[Text]:
    rows = [
        (
            plain("leak" if leak["confirmed"] else "leak?", "bold red"),
            f"+{size(leak['growth_bytes'])} a step",
            place(leak["file"], leak["line"]),
            source(run, leak["file"], leak["line"]) or leak["kind"],
        )
        for leak in leaks.iter_rows(named=True)
    ]
    lines = grid(
        [Column(), Column(), Column(left=True, keep_end=True), Column(left=True)], rows, width
    )
    if not leaks["confirmed"].all():
        note = "? It grew in the recorded steps, and could not be followed after them."
        lines += sentence(note, width, "dim")
    return lines
