"""The page's source lines, their details, and the text of their files."""

from collections.abc import Iterable

import polars as pl

from torchblame.analysis.breakdowns.lines import (
    DEVICE_MS,
    HOST_FIGURES,
    PLACE,
    LineDetails,
    limiting_ms,
    merged_lines,
)
from torchblame.analysis.model.run import Run
from torchblame.analysis.time.lines import source_of
from torchblame.analysis.time.timeline import TASK_PREFIX
from torchblame.report.file_names import short_names
from torchblame.report.html.figures import Row, brief, rows, shortened

_ENTRIES = 10  # in each of a line's lists
_CONTEXT = 12  # lines kept around a blamed one, where the whole file doesn't fit


class LineIndex:
    """Chooses the lines that the page lists, and numbers them."""

    def __init__(self, run: Run, limit: int, pointed_at: Iterable[tuple[str, int]]) -> None:
        self._run = run
        lines = merged_lines(run)
        schema = {key: lines.schema[key] for key in PLACE}
        wanted = pl.DataFrame(list(pointed_at), schema, orient="row").drop_nulls()
        leading = pl.any_horizontal(
            figure.rank("ordinal", descending=True) <= count
            for figure, count in [
                (limiting_ms(run), limit),
                (pl.col("total_ms"), limit // 2),
                (pl.col("beside_ms"), limit // 4),
                (pl.col("critical_ms"), limit // 4),
                (pl.col("inclusive_ms"), limit // 4),
                (pl.col("peak_bytes"), limit // 4),
            ]
        )
        chosen = pl.concat([lines.filter(leading).select(PLACE), wanted]).unique(
            maintain_order=True
        )
        self.table = chosen.join(lines, on=PLACE, how="left", maintain_order="left")
        recorded = lines.drop_nulls("working_ms")
        self.left_out = recorded.join(chosen, on=PLACE, how="anti").height
        self._ids = {place: id for id, place in enumerate(chosen.iter_rows())}

    def id(self, file: str | None, line: int | None) -> int | None:
        return self._ids.get((file, line))

    def ids(self, table: pl.DataFrame) -> pl.Series:
        """For the rows of a table with `file` and `line`."""
        found = map(self._ids.get, table.select(PLACE).iter_rows())
        return pl.Series("line", found, pl.Int64)

    def lines(self, details: LineDetails) -> list[Row]:
        run, table = self._run, self.table
        lines = rows(
            table.select(
                pl.col("file").replace_strict(self._files(), return_dtype=pl.Int64),
                "line",
                pl.col("function").fill_null(""),
                shortened(pl.lit(source_of(table, run.sources))).fill_null(""),
                "beside",
                *HOST_FIGURES,
                "beside_ms",
                "critical_ms",
                "alloc_bytes",
                "peak_bytes",
                "growth_bytes",
                "run_ms",
                device_ms=DEVICE_MS,
            )
        )
        for key, entries in vars(details).items():
            for line in lines:
                line[key] = []
            for entry in self._listed(entries).iter_rows(named=True):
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

    def _listed(self, entries: pl.DataFrame) -> pl.DataFrame:
        """The first entries of each line that the page has, which is their `owner`."""
        entries = entries.with_columns(owner=self.ids(entries)).drop(PLACE)
        if "other_file" in entries.columns:
            others = entries.select(file="other_file", line="other_line")
            entries = entries.select("owner", "ms", other=self.ids(others))
        else:  # the panel is narrow, and the engine's long prefix would hide which node it is
            entries = entries.with_columns(pl.col("name").str.replace(TASK_PREFIX, "engine: "))
        return brief(entries.drop_nulls().filter(pl.int_range(pl.len()).over("owner") < _ENTRIES))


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
