"""The screen of `torchblame watch`."""

import io
import os
import statistics
from typing import Any, TextIO

import polars as pl
from rich.text import Text

from torchblame.analysis.budget.results import OWN_WORK
from torchblame.analysis.glance import Glance, Moment
from torchblame.analysis.stalls.places import Stack
from torchblame.analysis.stalls.wording import details, headline, span
from torchblame.report.terminal import console, stalls, text
from torchblame.report.terminal.console import Section
from torchblame.report.terminal.text import Column, grid, heading, ms, plain, plural, size
from torchblame.store.live import Live

_MOST_RANKS, _MOST_PARTS = 8, 6
_SMALLEST_PART = 0.01  # of the run
_NOTABLE_PAUSE_MS = 3000


def sections(moment: Moment, width: int) -> list[Section]:
    glance, stall = moment.glance, moment.stall

    def source(file: str, line: int) -> str:
        lines = (glance.sources if glance else {}).get(file, "").split("\n")
        return lines[line - 1].strip() if 0 < line <= len(lines) else ""

    alarm = [plain(headline(stall), "bold red"), plain(" ".join(details(stall)))] if stall else []
    return [
        [text.shorten(_title(moment), width), text.shorten(_pace(moment), width)],
        [part for part in alarm if part],
        stalls.section(stall, width, source) or _ranks(moment, width),
        _budget(moment, width),
        _memory(moment, width),
    ]


def draw(moment: Moment, stream: TextIO) -> None:
    """Over the last screen, without clearing it first, which would flicker."""
    screen = _Screen(stream)
    console.show(sections(moment, console.width_of(stream)), screen)
    height = os.get_terminal_size(stream.fileno()).lines or 24
    stream.write(
        "\x1b[H" + "\x1b[K\n".join(screen.getvalue().splitlines()[:height]) + "\x1b[0m\x1b[J"
    )
    stream.flush()


class _Screen(io.StringIO):
    """Collects what would go to a terminal."""

    def __init__(self, terminal: TextIO) -> None:
        super().__init__()
        self._terminal = terminal

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return self._terminal.encoding

    def isatty(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._terminal.fileno()


def log_line(moment: Moment, time: str) -> Text:
    resident = [live.beat.resident_bytes or 0 for live in moment.processes if live.beat]
    facts = [_pace(moment).plain.removeprefix("Pace  ")]
    if any(resident):
        facts.append(f"{size(max(resident))} resident")
    return plain(f"{time}  {'stalled · ' * bool(moment.stall)}{' · '.join(facts)}")


def _title(moment: Moment) -> Text:
    metas = [live.meta for live in moment.processes]
    first, world = metas[0], metas[0].world_size or 1
    state = "stalled" if moment.stall else "running"
    if not moment.running:
        state = "ended" if all(meta.complete for meta in metas) else "killed, or out of reach"
        state = "failed" if any(meta.error for meta in metas) else state
    ranks = plural(world, "rank") if len(metas) >= world else f"{len(metas)} of {world} ranks"
    program = first.argv[0].replace("\\", "/").rpartition("/")[2] if first.argv else ""
    return heading(
        "torchblame watch", " · ".join(filter(None, [program, ranks * (world > 1), state]))
    )


def _pace(moment: Moment) -> Text:
    beats = [live.beat for live in moment.processes if live.beat]
    glance, facts = moment.glance, []
    if beats:
        ahead = max(beats, key=lambda beat: beat.steps)
        facts.append(plural(ahead.steps, "step") if ahead.steps else "starting up")
        if ahead.stage:
            facts.append("between stages" if ahead.stage == "between" else ahead.stage)
    pauses = [pause for live in moment.processes if (pause := _pause_ms(live)) is not None]
    pace_ms = statistics.median(moment.step_ms.values()) if moment.step_ms else None
    if pauses and min(pauses) > max(_NOTABLE_PAUSE_MS, 3 * (pace_ms or 0)):
        facts.append(f"no step for {span(min(pauses))}")
    elif pace_ms:
        facts.append(f"{ms(pace_ms)} a step now")
    if glance and glance.recent_step_ms:
        facts.append(f"{ms(glance.recent_step_ms)} median")
    return Text.assemble(("Pace", "bold"), plain(f"  {' · '.join(facts) or 'no steps'}"))


def _pause_ms(live: Live) -> float | None:
    if live.beat and live.beat.last_step_wall_ns:
        return (live.beat.wall_ns - live.beat.last_step_wall_ns) / 1e6
    return None


def _ranks(moment: Moment, width: int) -> Section:
    if not any(live.beat for live in moment.processes):
        return []
    behind_first = sorted(moment.processes, key=lambda live: live.beat.steps if live.beat else -1)
    shown = sorted(behind_first[:_MOST_RANKS], key=lambda live: live.rank or 0)
    titles = ("rank", "steps", "ms a step", "resident", "workers")
    columns = [*map(Column, titles), Column("at", left=True)]
    several = len(shown) < len(moment.processes)
    note = f"the {len(shown)} furthest behind, of {len(moment.processes)}" * several
    return [heading("Ranks", note), *grid(columns, [_rank(moment, live) for live in shown], width)]


def _rank(moment: Moment, live: Live) -> list[str | Text]:
    rank, beat = text.UNKNOWN if live.rank is None else str(live.rank), live.beat
    if beat is None:
        return [rank, *[""] * 4, "failed" if live.meta.error else "ended"]
    place = Stack.of(beat.loop, beat.process.stdlib).place
    where = plain(f"{text.place(place.file, place.line)}" if place else "", "green")
    busy = sum(worker.stage == "fetching" for worker in live.workers)
    return [
        rank,
        f"{beat.steps:,}",
        text.figure(moment.step_ms.get(live.meta.id)),
        size(beat.resident_bytes),
        f"{busy} of {len(live.workers)} busy" if live.workers else text.UNKNOWN,
        plain("died", "red") if live.alive is False else where,
    ]


def _of_rank(moment: Moment, glance: Glance) -> str:
    return f"rank {glance.rank or 0}, " * (len(moment.processes) > 1)


def _budget(moment: Moment, width: int) -> Section:
    glance = moment.glance
    if glance is None or glance.parts is None:
        return []
    whole_ms = float(glance.parts["total_ms"].sum())
    parts = glance.parts.filter(pl.col("total_ms") >= _SMALLEST_PART * whole_ms)
    rows = [
        [row["part"], ms(row["total_ms"]), text.share(row["total_ms"], whole_ms), *_line(row)]
        for row in parts.head(_MOST_PARTS).iter_rows(named=True)
    ]
    columns = [Column(left=True), Column(), Column(), Column(), Column(left=True)]
    note = f"{_of_rank(moment, glance)}the {ms(whole_ms)} written" + " so far" * moment.running
    return [heading("Whole run", note), *grid(columns, rows, width)]


def _line(row: dict[str, Any]) -> list[str | Text]:
    if row["file"] is None or row["part"] == OWN_WORK:
        return ["", ""]
    where = plain(text.place(row["file"], row["line"]), "green")
    return [ms(row["line_ms"]), Text.assemble(where, plain(f"  {row['source'] or ''}"))]


def _memory(moment: Moment, width: int) -> Section:
    glance = moment.glance
    if glance is None or not glance.tensors:
        return []
    rows = [[device, size(now), size(peak)] for device, now, peak in glance.tensors]
    columns = [Column(left=True), Column("last step"), Column("peak")]
    return [heading("Memory", f"{_of_rank(moment, glance)}in tensors"), *grid(columns, rows, width)]
