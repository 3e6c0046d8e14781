"""`Run.roofline`: the work of each line, module and operator against the processor's peak."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import cached_property

import polars as pl

from torchblame.analysis.model.run import Run
from torchblame.analysis.model.stacks import gather
from torchblame.analysis.roofline.analysis import WORK
from torchblame.analysis.roofline.peaks import GivenPeak, Peak, peak_of
from torchblame.analysis.time.costs import total
from torchblame.analysis.time.lines import source_of
from torchblame.analysis.time.modules import with_children
from torchblame.analysis.time.sums import MODULE, PLACE, by_cost, whole_counts

# In FLOPs a byte. Processors' roofs bend between these, so outside them no peak is needed.
_LOWEST_RIDGE, _HIGHEST_RIDGE = 2, 600
_HIGHEST_CPU_RIDGE = 25  # in 32 or 64 bits, which its matrix units don't take
_MOST_UNCOUNTED = 0.05  # of the products' time, for an MFU
_MS, _FLOPS, _BYTES = pl.col("total_ms"), pl.col("flops"), pl.col("bytes")
_COUNTED = _FLOPS.is_not_null()


@dataclass(frozen=True, repr=False, eq=False)
class Roofline:
    """Times and counts are sums over the recorded steps, and the mean over ranks."""

    processor: str  # the device's name, or the CPU's
    on_device: bool  # then times are those of kernels, and the host's own work is left out
    peak: Peak | None
    _work: pl.DataFrame
    _steps_ms: float  # what the recorded steps take at the run's mean pace
    _devices: float  # that each rank uses
    _stacks: pl.DataFrame
    _sources: dict[str, str]

    def with_peak(self, given: GivenPeak) -> "Roofline":
        return replace(self, peak=given.over(self.peak, self.processor))

    def of_one_step(self, step_ms: float) -> "Roofline":
        return replace(self, _steps_ms=step_ms)

    @property
    def _span_ms(self) -> float:
        return self._steps_ms * self._devices

    @cached_property
    def work(self) -> pl.DataFrame:
        """A row for each place, operator and input.

        rank, stack, file, line, function, root, path, phase, backward, in_step;
        op, shapes, kind, dtype: null for work that has no formula;
        calls, flops, bytes, repeated_flops (done before, in forward), total_ms;
        limited_by, and least_ms: its time at the peak.
        """
        rows, peak = self._work, self.peak or Peak("", {}, None)
        # Only products run on tensor cores.
        plain = pl.when(pl.col("dtype") == "float64").then("dtype").otherwise(pl.lit("float32"))
        unit = rows.select(pl.when("multiplies").then("dtype").otherwise(plain)).to_series()
        rates = {dtype: peak.of(dtype) for dtype in unit.unique()}
        rate = pl.Series([rates[dtype] for dtype in unit], dtype=pl.Float64)
        computing = _FLOPS * 1e3 / rate
        moving = _BYTES * 1e3 / pl.lit(peak.bytes_per_s, pl.Float64)
        wide = pl.col("dtype").is_in(["float32", "float64"]) & (not self.on_device)
        ridge = pl.when(wide).then(_HIGHEST_CPU_RIDGE).otherwise(_HIGHEST_RIDGE)
        far_left = ~pl.col("multiplies") | (_FLOPS < _LOWEST_RIDGE * _BYTES)
        by_memory = pl.coalesce(
            moving > computing,
            pl.when(far_left).then(True).when(ridge * _BYTES < _FLOPS).then(False),
        )
        limit = pl.when(by_memory).then(pl.lit("memory")).when(~by_memory).then(pl.lit("compute"))
        return rows.with_columns(
            *gather(self._stacks.select(*PLACE, *MODULE), rows["stack"]),
            limited_by=pl.when(_COUNTED).then(limit),
            least_ms=pl.when(by_memory).then(moving).when(~by_memory).then(computing),
        )

    @cached_property
    def lines(self) -> pl.DataFrame:
        rows = _summed(self._terms.drop_nulls("file"), list(PLACE))
        return rows.insert_column(len(PLACE), source_of(rows, self._sources))

    @cached_property
    def modules(self) -> pl.DataFrame:
        """With their children."""
        terms = self._terms.drop_nulls("root")
        return _summed(with_children(terms, self._stacks), list(MODULE))

    @cached_property
    def ops(self) -> pl.DataFrame:
        return _summed(self._terms.rename({"op": "name"}), ["name", "kind", "dtype"])

    @cached_property
    def model_flops(self) -> float | None:
        """Of the steps' products, convolutions and attention, less what was computed again.

        None if more than a little of such work has no count.
        """
        rows = self._products
        unknown_ms, all_ms = rows.select(_MS.filter(~_COUNTED).sum(), all=_MS.sum()).row(0)
        unseen = rows.filter(~_COUNTED, _MS.is_null()).height
        if unseen or unknown_ms > _MOST_UNCOUNTED * all_ms:
            return None
        return float(rows["model_flops"].sum()) or None

    @property
    def flops_per_s(self) -> float | None:
        """`model_flops` over the whole of the steps' time, for one device."""
        known = self.model_flops and self._span_ms
        return (self.model_flops or 0) * 1e3 / self._span_ms if known else None

    @property
    def dtypes(self) -> list[str]:
        """Those of `model_flops`, the one with most first."""
        return list(filter(None, self._flops_by_dtype))

    @property
    def dtype(self) -> str | None:
        return next(iter(self.dtypes), None)

    @cached_property
    def mfu(self) -> float | None:
        """The share of the steps' time that `model_flops` would take, each dtype at its peak."""
        if self.peak is None or self.flops_per_s is None:
            return None
        least_ms = 0.0
        for dtype, flops in self._flops_by_dtype.items():
            if not (rate := self.peak.of(dtype)):
                return None
            least_ms += flops * 1e3 / rate
        return least_ms / self._span_ms

    @cached_property
    def _products(self) -> pl.DataFrame:
        rows = self._work.filter("multiplies", "in_step")
        return rows.with_columns(model_flops=_FLOPS - pl.col("repeated_flops"))

    @cached_property
    def _flops_by_dtype(self) -> dict[str | None, float]:
        sums = self._products.group_by("dtype").agg(pl.sum("model_flops"))
        sums = by_cost(sums, "model_flops", ["dtype"])
        return {dtype: flops for dtype, flops in sums.iter_rows() if flops}

    @cached_property
    def _terms(self) -> pl.DataFrame:
        """Columns that add up. Each rate has its own time: that of the work that it counts."""

        def timed(figure: pl.Expr) -> pl.Expr:
            return pl.when(_MS.is_not_null()).then(figure)

        def time_of(condition: pl.Expr) -> pl.Expr:
            return pl.when(condition).then(_MS)

        return self.work.select(
            *("rank", "stack", *PLACE, *MODULE, "op", "kind", "dtype", "flops", "bytes"),
            total_ms=time_of(_COUNTED),
            uncounted_ms=time_of(~_COUNTED),
            timed_flops=timed(_FLOPS),
            timed_bytes=timed(_BYTES),
            bytes_ms=time_of(_BYTES.is_not_null()),
            moved_flops=pl.when(_BYTES.is_not_null()).then(_FLOPS),
            least_ms=timed(pl.col("least_ms")),
            judged_ms=time_of(pl.col("least_ms").is_not_null()),
            compute_ms=time_of(pl.col("limited_by") == "compute"),
            memory_ms=time_of(pl.col("limited_by") == "memory"),
        )


def _summed(terms: pl.DataFrame, keys: list[str]) -> pl.DataFrame:
    def ratio(above: str, below: str) -> pl.Expr:
        return pl.when(pl.col(below) > 0).then(pl.col(above) / pl.col(below))

    def most_of(column: str) -> pl.Expr:
        return pl.col(column) > _MS / 2

    figures = [column for column, kind in terms.schema.items() if kind == pl.Float64]
    rows = terms.group_by(keys).agg(total(figures)).filter(_COUNTED)
    rows = rows.select(
        *keys,
        "total_ms",
        pl.col("uncounted_ms").fill_null(_MS * 0),
        "flops",
        "bytes",
        flops_per_s=ratio("timed_flops", "total_ms") * 1e3,
        bytes_per_s=ratio("timed_bytes", "bytes_ms") * 1e3,
        intensity=ratio("moved_flops", "bytes"),
        limited_by=pl.when(most_of("compute_ms"))
        .then(pl.lit("compute"))
        .when(most_of("memory_ms"))
        .then(pl.lit("memory")),
        share_of_peak=pl.when(most_of("judged_ms")).then(ratio("least_ms", "judged_ms")),
    )
    return by_cost(whole_counts(rows), "total_ms", keys)


def roofline_json(roofline: Roofline | None, as_rows: Callable[[pl.DataFrame], object]) -> object:
    if roofline is None:
        return None
    figures = ("processor", "on_device", "dtype", "model_flops", "flops_per_s", "mfu")
    return {
        **{name: getattr(roofline, name) for name in figures},
        "peak": roofline.peak and asdict(roofline.peak),
        **{name: as_rows(getattr(roofline, name)) for name in ("lines", "modules", "ops")},
    }


def find_roofline(run: Run) -> Roofline | None:
    """None where no call with a formula had its shapes recorded."""
    work = run.results[WORK]
    if work is None or not work["flops"].count():
        return None
    meta, summary, on_device = run.metas[0], run.summary, bool(work["on_device"].any())
    names = {name for one in run.metas for name in one.devices.values()} if on_device else set()
    name = ", ".join(sorted(names)) or ("GPU" if on_device else meta.cpu or "CPU")
    steps_ms = summary.mean_ms * summary.recorded if summary.mean_ms else summary.recorded_ms
    if not summary.recorded:  # a trace that marks no steps
        work = work.with_columns(in_step=True)
    used = work.drop_nulls("device").select("rank", "device").unique()
    devices = max(used.height / work["rank"].n_unique(), 1)
    peak = peak_of(name) if len(names) == 1 else None
    work = work.drop("on_device", "device")
    return Roofline(name, on_device, peak, work, steps_ms, devices, run.stacks, run.sources)
