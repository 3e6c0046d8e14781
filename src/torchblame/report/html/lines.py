"""The page's source lines, their details, and the text of their files."""

from collections import Counter
from collections.abc import Iterable
from pathlib import PureWindowsPath

import polars as pl

from torchblame.analysis.model.run import Run
from torchblame.analysis.model.stacks import gather
from torchblame.analysis.time.costs import total
from torchblame.analysis.time.lines import source_of
from torchblame.analysis.time.timeline import TASK_PREFIX
from torchblame.report.html.figures import Row, brief, rounded, rows, shortened

PLACE = ["file", "line"]
DEVICE_MS = pl.col("device_ms") + pl.col("device_backward_ms")

_PER_STEP = [
    "op_ms",
    "backward_ms",
    "python_ms",
    "total_ms",
    "inclusive_ms",
    "estimated_ms",
    "alloc_bytes",
]
_ENTRIES = 10  # in each of a line's lists
_CONTEXT = 12  # lines kept around a blamed one, where the whole file doesn't fit


class LineIndex:
    """Chooses the lines that the page lists, and numbers them."""

    def __init__(self, run: Run, limit: int, pointed_at: Iterable[tuple[str, int]]) -> None:
        self._run = run
        self.cost = DEVICE_MS if is_device_bound(run) else pl.col("total_ms")
        # A helper thread that waits for work has all of the step as its Python time.
        helper = ~pl.col("beside").str.contains(r"(^| )(loop|worker)( |$)").fill_null(True)
        working = pl.col("total_ms") - pl.col("python_ms") * helper
        order = [self.cost, working] if is_device_bound(run) else [working]
        lines = _merged(run).sort(*order, "inclusive_ms", *PLACE, descending=True, nulls_last=True)
        schema = {key: lines.schema[key] for key in PLACE}
        wanted = pl.DataFrame(list(pointed_at), schema, orient="row").drop_nulls()
        leading = pl.any_horizontal(
            figure.rank("ordinal", descending=True) <= count
            for figure, count in [
                (self.cost, limit),
                (pl.col("total_ms"), limit // 2),
                (pl.col("inclusive_ms"), limit // 4),
                (pl.col("peak_bytes"), limit // 4),
            ]
        )
        chosen = pl.concat([lines.filter(leading).select(PLACE), wanted]).unique(
            maintain_order=True
        )
        self.table = chosen.join(lines, on=PLACE, how="left", maintain_order="left")
        self.left_out = lines.join(chosen, on=PLACE, how="anti").height
        self._ids = {place: id for id, place in enumerate(chosen.iter_rows())}

    def id(self, file: str | None, line: int | None) -> int | None:
        return self._ids.get((file, line))

    def ids(self, table: pl.DataFrame) -> pl.Series:
        """For the rows of a table with `file` and `line`."""
        found = map(self._ids.get, table.select(PLACE).iter_rows())
        return pl.Series("line", found, pl.Int64)

    def lines(self) -> list[Row]:
        run, table = self._run, self.table
        lines = rows(
            table.select(
                pl.col("file").replace_strict(self._files(), return_dtype=pl.Int64),
                "line",
                pl.col("function").fill_null(""),
                shortened(pl.lit(source_of(table, run.sources))).fill_null(""),
                "beside",
                pl.col(_PER_STEP) / run.summary.divisor,
                "peak_bytes",
                "growth_bytes",
                device_ms=DEVICE_MS / run.summary.divisor,
            )
        )
        for key, entries in self._details().items():
            for line in lines:
                line[key] = []
            for entry in self._costliest(entries).iter_rows(named=True):
                lines[entry.pop("owner")][key].append(entry)
        return lines

    def files(self, room: int) -> list[Row]:
        """The costliest files are whole while there is `room`; the others are cut to excerpts."""
        paths = list(self._files())
        names, files = short_names(paths), []
        for path in paths:
            text = self._run.sources.get(path) or ""
            if len(text) <= room:
                room -= len(text)
                stretches = [(1, text.removesuffix("\n"))] if text else []
            else:
                stretches = _excerpts(text, self.table.filter(file=path)["line"].sort())
            files.append({"path": path, "name": names[path], "text": stretches})
        return files

    def _files(self) -> dict[str, int]:
        return {path: id for id, path in enumerate(self.table["file"].unique(maintain_order=True))}

    def _details(self) -> dict[str, pl.DataFrame]:
        """Each has the `file` and `line` that it belongs to, the keys of an entry, and `ms`."""
        run = self._run
        costs = run.costs.drop_nulls("file").with_columns(ms=self.cost)
        callers = gather(run.stacks.select("caller"), costs["stack"])["caller"]
        calling = gather(run.stacks.select(PLACE), callers)
        backward = pl.col("backward_ms") + pl.col("device_backward_ms").fill_null(0) > 0
        kernels = pl.DataFrame(schema=costs.select(*PLACE, name="op", calls="ms", ms="ms").schema)
        if run.device:
            kernels = run.device.work.select(*PLACE, "name", "calls", ms="total_ms")
        # The panel is narrow, and the engine's long prefix would hide which node it is.
        ops = costs.drop_nulls("op").with_columns(pl.col("op").str.replace(TASK_PREFIX, "engine: "))
        return {
            "ops": ops.select(*PLACE, "calls", name="op", backward=backward, ms="self_ms"),
            "shapes": ops.drop_nulls("shapes").select(
                *PLACE, "calls", "shapes", name="op", ms="self_ms"
            ),
            "kernels": kernels,
            "modules": costs.drop_nulls("root").select(*PLACE, "ms", name=module_name()),
            "callers": costs.select(*PLACE, "ms", other=self.ids(calling)).drop_nulls("other"),
            "callees": self._callees(costs),
        }

    def _callees(self, costs: pl.DataFrame) -> pl.DataFrame:
        """The lines that each line leads to, with the cost of all that is below them."""
        stacks = self._run.stacks.select("caller", *PLACE)
        below = costs.group_by("stack").agg(pl.sum("ms")).with_columns(origin="stack")
        edges: list[pl.DataFrame] = []
        while not edges or below.height:
            inner = gather(stacks, below["stack"])
            outer = gather(stacks.select(PLACE), inner["caller"])
            edges.append(outer.with_columns(below["origin", "ms"], other=self.ids(inner)))
            below = below.with_columns(stack=inner["caller"]).filter(pl.col("stack") >= 0)
        # Recursion passes along the same edge many times.
        return pl.concat(edges).drop_nulls().unique().drop("origin")

    def _costliest(self, entries: pl.DataFrame) -> pl.DataFrame:
        entries = entries.with_columns(owner=self.ids(entries)).drop(PLACE).drop_nulls("owner")
        sums = [column for column in ("ms", "calls") if column in entries.columns]
        keys = [column for column in entries.columns if column not in sums]
        summed = entries.group_by(keys).agg(pl.col(sums).sum() / self._run.summary.divisor)
        ordered = summed.filter(pl.col("ms") > 0).sort(-pl.col("ms").round(9), *keys)
        return brief(ordered.filter(pl.int_range(pl.len()).over("owner") < _ENTRIES))


def is_device_bound(run: Run) -> bool:
    return run.device is not None and run.device.bound == "device"


def module_name() -> pl.Expr:
    return pl.when(pl.col("path") == "").then("root").otherwise("path")


def unblamed(run: Run) -> list[Row]:
    """The loop's time, and the kernels, that belong to no line."""
    rest = run.lines.filter("loop", pl.col("file").is_null(), process="main")
    return [
        {
            "name": name,
            "ms": rounded(ms / run.summary.divisor),
            "device_ms": rounded(device_ms and device_ms / run.summary.divisor),
        }
        for name, ms, device_ms in rest.select("function", "total_ms", DEVICE_MS).iter_rows()
    ]


def short_names(paths: list[str]) -> dict[str, str]:
    """The shortest ending of each path that tells it from the others."""
    # A Windows path splits at both kinds of slash.
    parts = {path: PureWindowsPath(path).parts or (path,) for path in paths}
    names: dict[str, str] = {}
    for length in range(1, 5):
        endings = {path: "/".join(parts[path][-length:]) for path in paths}
        counts = Counter(endings.values())
        for path, ending in endings.items():
            if counts[ending] == 1 and ending != "__init__.py":
                names.setdefault(path, ending if length < len(parts[path]) else path)
    return {path: names.get(path, path) for path in paths}


def _merged(run: Run) -> pl.DataFrame:
    """One row for each line, whichever threads and processes ran it."""
    where = (
        pl.when(pl.col("process") == "worker")
        .then(pl.lit("worker"))
        .when("loop")
        .then(pl.lit("loop"))
        .otherwise("thread")
    )
    active = (pl.col("total_ms") > 0) | (pl.col("total_ms").max() == 0)
    places = where.filter(active).unique().sort().head(3).str.join(" + ")
    figures = [*_PER_STEP, "device_ms", "device_backward_ms", "peak_bytes", "growth_bytes"]
    lines = run.lines.drop_nulls("file").group_by(PLACE)
    merged = lines.agg(pl.first("function"), total(figures), beside=places)
    return merged.with_columns(pl.col("beside").replace(["loop", ""], None))


def _excerpts(text: str, numbers: Iterable[int]) -> list[tuple[int, str]]:
    lines = text.split("\n")
    ranges: list[list[int]] = []
    for number in numbers:
        if ranges and number - _CONTEXT <= ranges[-1][1] + 1:
            ranges[-1][1] = number + _CONTEXT
        else:
            ranges.append([max(number - _CONTEXT, 1), number + _CONTEXT])
    return [
        (first, "\n".join(line[:400] for line in lines[first - 1 : last]))
        for first, last in ranges
        if first <= len(lines)
    ]
