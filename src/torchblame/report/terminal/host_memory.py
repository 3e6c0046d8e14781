"""The process's size against its limit, and what grew before the kernel killed it."""

from rich.text import Text

from torchblame.analysis.breakdowns.memory import all_leaks
from torchblame.analysis.memory.results import HostMemory, Memory
from torchblame.analysis.model.run import Run
from torchblame.report.terminal.text import Column, grid, place, plain, share, size

_LIMITS = {"machine": "the machine's", "cgroup": "the cgroup's", "setting": "the stated"}
_SPANS = (("days", 86_400), ("h", 3_600), ("min", 60), ("s", 1))
_LEAST_GROWTH_BYTES = 8 * 2**10
_MOST_ROWS = 5


def summary(host: HostMemory, several_ranks: bool) -> str:
    fullest = int(host.totals.arg_max() or 0)
    own, workers = host.curve.select("own_bytes", "workers_bytes").row(fullest)
    whose = f"Rank {host.rank}" if several_ranks else "The process"
    text = f"{whose} holds up to {size(own)}"
    text += f" and its workers {size(workers)}" * bool(workers)
    text += f", of {_LIMITS.get(host.limit_of, 'a')} {size(host.limit_bytes)}."
    growth = host.growth_bytes or 0
    if host.runs_out_ms is None or host.killed or 0 < growth < _LEAST_GROWTH_BYTES:
        return text
    if not growth:
        return f"{text} At the workers' pace, that runs out in {_span(host.runs_out_ms)}."
    steps = f"{host.available_bytes // growth:,} more steps"
    return (
        f"{text} At +{size(growth)} a step, that runs out in {steps} ({_span(host.runs_out_ms)})."
    )


def _span(ms: float) -> str:
    unit, seconds = next((span for span in _SPANS if ms >= 2_000 * span[1]), _SPANS[-1])
    return f"{ms / 1_000 / seconds:,.0f} {unit}"


def killed_section(run: Run, memory: Memory, host: HostMemory, width: int) -> list[Text]:
    used, rank = (
        host.limit_bytes - host.available_bytes,
        f"rank {host.rank} " * (run.ranks.height > 1),
    )
    limit = f"{_LIMITS.get(host.limit_of, 'a')} {size(host.limit_bytes)}"
    title = Text.assemble(
        ("Killed, most likely for memory", "bold red"),
        plain(f"  {rank}at {share(used, host.limit_bytes)} of {limit}"),
    )
    leaks = all_leaks(memory).filter(device="cpu").head(_MOST_ROWS).to_dicts()
    rows = [
        (f"+{size(leak['growth_bytes'])} a step", leak["kind"], place(leak["file"], leak["line"]))
        for leak in leaks
    ]
    if copy := host.worker_copy:
        rows.append((f"+{size(copy.bytes)}", "copies in a worker", place(copy.file, copy.line)))
    for column, whose in (("own_bytes", "the process"), ("workers_bytes", "its workers")):
        first, last = host.curve[column][0], host.curve[column][-1]
        if last:
            rows.append((f"{size(first)} to {size(last)}", whose, ""))
    columns = [Column("grew"), Column(left=True), Column(left=True, keep_end=True)]
    return [title, *grid(columns, rows, width)]
