"""The terminal report's sections on GPUs: busy and idle time, kernels, and who waits for whom."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import polars as pl
from rich.text import Text

from torchblame.analysis.breakdowns.device import device_parts, work_by
from torchblame.analysis.device import Device
from torchblame.analysis.device.merge import SITE
from torchblame.analysis.model.run import Run
from torchblame.report.terminal import text
from torchblame.report.terminal.text import (
    Column,
    count,
    figure,
    grid,
    heading,
    ms,
    plain,
    share,
    size,
)

_TOP_KERNELS, _TOP_SITES = 6, 3
_WORTH_SHOWING = 0.01  # of the wall time
_BAR_WIDTH = 24
_NOISE = re.compile(r"^void |\(anonymous namespace\)::|\b(?:at::native|at|c10|std)::")
_SITE = [Column("where", left=True, keep_end=True), Column("", left=True)]


def sections(
    run: Run, width: int, limit: int | None = None, tables: int | None = None
) -> list[list[Text]]:
    """For the first screen: what is too small to matter is left out."""
    if run.device is None:
        return []
    view = _View(run, run.device, width, _WORTH_SHOWING)
    sites = limit or _TOP_SITES
    drawings: list[Callable[[], list[Text]]] = [
        view.time,
        partial(view.kernels, limit or _TOP_KERNELS),
        partial(view.gaps, sites) if run.device.bound == "host" else list,
        *(partial(table, sites) for table in (view.syncs, view.collectives, view.copies)),
    ]
    return [draw() for draw in drawings[:tables]]


def kernel_sections(run: Run, width: int, limit: int | None = None) -> list[list[Text]]:
    """`--by kernel`: every table, however small its figures."""
    if run.device is None:
        return []
    view = _View(run, run.device, width, 0)
    tables = view.kernels, view.launches, view.gaps, view.syncs, view.waits
    return [view.time(), *(table(limit) for table in (*tables, view.collectives, view.copies))]


def kernel_label(name: str) -> str:
    """Without the namespaces and arguments that push a C++ name's point off the screen."""
    label = _NOISE.sub("", name)
    if label.endswith(")") and not label.startswith(("Memcpy", "Memset")):
        depth = 0
        for index in range(len(label) - 1, 0, -1):
            depth += (label[index] == ")") - (label[index] == "(")
            if depth == 0:
                return label[:index].rstrip()
    return label


class _View:
    def __init__(self, run: Run, device: Device, width: int, least_share: float) -> None:
        self._device = device
        self._width, self._steps = width, run.summary.divisor
        self._least_share = least_share
        self._least_ms = least_share * self._device.step.wall_ms * self._steps
        self._several_devices = self._device.devices.height > 1 and run.ranks.height == 1
        self._unit = "ms per step" if run.summary.recorded else "ms"

    def time(self) -> list[Text]:
        device = self._device
        kinds = text.FORWARD, text.BACKWARD, text.PYTHON, text.PYTHON
        parts = device_parts(device)
        whole = sum(parts.values())
        rows: list[list[str | Text]] = [
            [name, ms(part), share(part, whole), text.bar([(part, kind)], whole, _BAR_WIDTH)]
            for (name, part), kind in zip(parts.items(), kinds, strict=True)
            if part > max(1e-6, self._least_share * whole)
        ]
        columns = [Column(left=True), Column(), Column(), Column(left=True)]
        title = heading("GPU", ", ".join(device.names))
        lines = [text.shorten(title, self._width), *grid(columns, rows, self._width)]
        if self._several_devices:
            busy = (f"{name} {ms(total / self._steps)}" for name, _, total in device.devices.rows())
            lines.append(text.shorten(plain(f"  Busy: {', '.join(busy)}", "dim"), self._width))
        return lines

    def kernels(self, limit: int | None) -> list[Text]:
        device = self._device
        kernels = work_by(
            self._device, ["compute", "communication"], ["name"], ["total_ms", "calls"]
        )
        whole = float(kernels["total_ms"].sum())
        rows = [
            [self._ms(total_ms), share(total_ms, whole), self._count(calls), kernel_label(name)]
            for name, total_ms, calls in _head(kernels, limit).iter_rows()
        ]
        columns = [Column("total"), Column(), Column("calls"), Column("kernel", left=True)]
        lines = self._table("Kernels", "", columns, rows)
        if device.unattributed_calls:
            whole = float(device.kernels["total_ms"].sum())
            note = (
                f"  Unattributed: {count(device.unattributed_calls)} of "
                f"{count(float(device.kernels['calls'].sum()))} kernels "
                f"({share(device.unattributed_ms, whole)} of their time) have no launch here."
            )
            lines.append(plain(note, "dim"))
        return lines

    def launches(self, limit: int | None) -> list[Text]:
        rows = [
            [
                self._count(row["launches"]),
                self._ms(row["launch_ms"]),
                self._ms(row["device_ms"]),
                figure(row["delay_ms"]),
                *_site(row),
            ]
            for row in _head(self._device.launches, limit).to_dicts()
        ]
        columns = [*map(Column, ("calls", "host", "GPU", "delay")), *_SITE]
        median = f"a kernel starts {ms(self._device.launch_delay_ms)} after its launch (median)"
        return self._table("Launches", median, columns, rows)

    def gaps(self, limit: int | None) -> list[Text]:
        rows = [
            [self._ms(row["idle_ms"]), self._count(row["gaps"]), *_site(row)]
            for row in self._notable(self._device.gaps, "idle_ms", limit)
        ]
        columns = [Column("idle"), Column("gaps"), *_SITE]
        return self._table("GPU waits for the host", "what the host was running", columns, rows)

    def syncs(self, limit: int | None) -> list[Text]:
        rows = [
            [self._ms(r["wait_ms"]), self._ms(r["idle_ms"]), self._count(r["calls"]), *_site(r)]
            for r in self._notable(self._device.syncs, "wait_ms", limit)
        ]
        columns = [Column("wait"), Column("GPU idle after"), Column("syncs"), *_SITE]
        return self._table("Host waits for the GPU", "", columns, rows)

    def collectives(self, limit: int | None) -> list[Text]:
        device = self._device
        sums = work_by(
            self._device, ["communication"], ["name", *SITE], ["exposed_ms", "total_ms", "calls"]
        )
        rows = [
            [self._ms(r["exposed_ms"]), self._ms(r["total_ms"]), self._count(r["calls"]), *_site(r)]
            for r in self._notable(sums, "total_ms", limit)
        ]
        columns = [Column("exposed"), Column("total"), Column("calls"), *_SITE]
        hidden = f"compute hides {share(device.comm_overlap_ms, device.comm_ms)}"
        return self._table("Communication", hidden, columns, rows)

    def copies(self, limit: int | None) -> list[Text]:
        copies = work_by(self._device, ["copy"], ["name", *SITE], ["total_ms", "bytes"])
        rows = [
            [
                self._ms(row["total_ms"]),
                size(row["bytes"] / self._steps or None),
                row["name"].removeprefix("Memcpy "),
                " ".join(filter(None, _site(row)[: 1 if row["file"] else 2])),
            ]
            for row in self._notable(copies, "total_ms", limit)
        ]
        columns = [Column("total"), Column("size"), Column("kind", left=True), _SITE[0]]
        return self._table("Copies", "", columns, rows)

    def waits(self, limit: int | None) -> list[Text]:
        rows = [
            [self._ms(row["total_ms"]), self._count(row["calls"]), row["wait"] or "", *_site(row)]
            for row in _head(self._device.waits, limit).to_dicts()
        ]
        columns = [Column("total"), Column("calls"), Column("kind", left=True), *_SITE]
        return self._table("Waits", "as the driver saw them", columns, rows)

    def _notable(self, rows: pl.DataFrame, by: str, limit: int | None) -> list[dict[str, Any]]:
        return _head(rows.filter(pl.col(by) >= self._least_ms), limit).to_dicts()

    def _table(
        self, title: str, detail: str, columns: list[Column], rows: Sequence[Sequence[str]]
    ) -> list[Text]:
        top = heading(title, " · ".join(filter(None, (self._unit, detail))))
        return [text.shorten(top, self._width), *grid(columns, rows, self._width)] if rows else []

    def _ms(self, total: float) -> str:
        return figure(total / self._steps)

    def _count(self, total: float) -> str:
        return count(total / self._steps)


def _head(rows: pl.DataFrame, limit: int | None) -> pl.DataFrame:
    return rows if limit is None else rows.head(limit)


def _site(row: dict[str, Any]) -> tuple[str, str]:
    """The line and the operator; without stacks, the phase stands in for the line."""
    if row["phase"] is None:
        return "(unattributed)", ""
    if row["file"] is None:
        return f"({row['phase']})", row["op"] or "outside operators"
    what = (row["op"] or row["function"]).removeprefix("torch::autograd::")
    in_backward = row["phase"] == "backward" and "Backward" not in what
    return text.place(row["file"], row["line"]), what + " (backward)" * in_backward
