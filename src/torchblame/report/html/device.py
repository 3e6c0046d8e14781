"""The page's view of the GPU, as `Device` in web/src/payload.ts."""

from collections.abc import Iterator

import polars as pl

from torchblame.analysis.breakdowns.device import device_parts, device_sites, kernels_per_step
from torchblame.analysis.breakdowns.lines import PLACE
from torchblame.analysis.model.run import Run
from torchblame.report.html.figures import Row, rounded, rows, shortened
from torchblame.report.html.lines import LineIndex
from torchblame.report.terminal.device import kernel_label

_SITES = 50  # in each table


def device_lines(run: Run) -> Iterator[tuple[str, int]]:
    """The lines that the view points at."""
    for sites in device_sites(run, run.device).values() if run.device else ():
        yield from sites.head(_SITES).select(PLACE).iter_rows()


def kernel_rows(run: Run, limit: int) -> list[Row]:
    kernels = kernels_per_step(run).head(limit)
    labels = pl.Series("label", map(kernel_label, kernels["name"]), pl.String)
    return rows(kernels.with_columns(labels).with_columns(shortened(pl.col("label"))))


def device_view(run: Run, index: LineIndex) -> Row | None:
    if (device := run.device) is None:
        return None
    tables = {name: sites.head(_SITES) for name, sites in device_sites(run, device).items()}
    return {
        "names": device.names,
        "verdict": device.verdict,
        "busy_share": rounded(device.busy_share),
        "busy_ms": rounded(device.step.busy_ms),
        "parts": [{"name": name, "ms": rounded(ms)} for name, ms in device_parts(device).items()],
        **{
            name: rows(sites.select(pl.exclude(*PLACE, "function"), index.ids(sites)))
            for name, sites in tables.items()
        },
    }
