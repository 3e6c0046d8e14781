"""Where each rank and worker of a stalled job is."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from rich.text import Text

from torchblame.analysis.model.wording import listed
from torchblame.analysis.stalls.results import Stall, Stalled
from torchblame.analysis.stalls.wording import doing, name, span
from torchblame.report.terminal import text
from torchblame.report.terminal.console import Section
from torchblame.report.terminal.text import Column, grid, heading, plain

_MOST_ROWS = 10
_COLUMNS = [
    Column(left=True),
    Column("steps"),
    Column("at", left=True, keep_end=True),
    Column(left=True),
]


def section(
    stall: Stall | None, width: int, source: Callable[[str, int], str] = lambda file, line: ""
) -> Section:
    """Those that are in the same state share a row. `source` gives a line's text."""
    if stall is None:
        return []
    alike: dict[tuple[object, ...], list[Stalled]] = defaultdict(list)
    for member in stall.members:
        if member.awaited or doing(member) != "idle":
            alike[member.awaited, member.role, member.place, doing(member)].append(member)
    groups = sorted(alike.values(), key=lambda members: not members[0].awaited)
    shown = groups[:_MOST_ROWS]
    titles, *rows = grid(_COLUMNS, map(_row, shown), width)
    length = span(stall.since_ms)
    out = [heading("Stalled", f"for {length}; › marks what holds the job up")]
    out.append(titles)
    for members, row in zip(shown, rows, strict=True):
        out.append(row)
        if (place := members[0].place) and (code := source(place.file, place.line)):
            out.append(text.shorten(plain(f"      {code}", "cyan"), width))
    if len(groups) > _MOST_ROWS:
        out.append(plain(f"  and {len(groups) - _MOST_ROWS} more, in report --json", "dim"))
    return out


def _row(members: Sequence[Stalled]) -> list[str | Text]:
    first = members[0]
    who = name(first).removeprefix("DataLoader ")
    if len(members) > 1 and first.role == "main":
        who = f"ranks {listed([member.rank for member in members], most=3)}"
    elif len(members) > 1:
        who += f" +{len(members) - 1}"
    steps = {member.step for member in members if member.step is not None}
    ends = dict.fromkeys((min(steps), max(steps))) if steps else ()
    file, line, _ = first.place or ("", 0, "")
    return [
        plain(f"› {who}", "bold red") if first.awaited else f"  {who}",
        "–".join(f"{step:,}" for step in ends),
        plain(text.place(file, line), "green") if file else "",
        doing(first),
    ]
