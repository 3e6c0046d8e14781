"""Counts each process's work, over all its recorded steps.

Usually only the first steps have shapes, and only some have kernels. The calls of an operator at
one place are taken to be like those of them that were seen, so a rate is always that of real calls.
"""

import polars as pl

from torchblame.analysis.link.compiled import share_out
from torchblame.analysis.model.analysis import Analysis, Job
from torchblame.analysis.model.stages import PHASES, Kind, Outline, Part
from torchblame.analysis.roofline.formulas import KIND_OF, MATRIX_KINDS, Work, call_work
from torchblame.analysis.roofline.timing import FACTS, INPUTS, PLACE, Where, time_calls
from torchblame.store.schema import NONE

_NAME = "work"
_SUMS = ["calls", "time_ns"]
_COUNTS = ["flops", "bytes", "repeated_flops"]
_WORK = {"flops": pl.Float64, "bytes": pl.Float64, "dtype": pl.String, "repeated_flops": pl.Float64}
_WHERE = pl.col("where")


def _gather(process: Outline, windows: list[pl.DataFrame]) -> Part[None]:
    if not any((window["shapes"] != NONE).any() for window in windows):
        return Part(None)
    rows = pl.concat(windows).group_by(*PLACE, *INPUTS, *FACTS).sum()
    rows = _standing_for_all(rows, pl.col("shapes") != NONE, PLACE)
    rows = _standing_for_all(rows, _WHERE != Where.UNKNOWN, [*PLACE, *INPUTS])
    rows = _with_counts(process, rows)
    return Part(None, _charges(rows.drop_nulls("op")), stacked=_work(process, rows))


def _standing_for_all(rows: pl.DataFrame, seen: pl.Expr, keys: list[str]) -> pl.DataFrame:
    """Among rows with equal keys, those that were `seen` take the place of the others."""
    calls = pl.col("calls")
    rows = rows.with_columns(all=calls.sum().over(keys), seen=(calls * seen).sum().over(keys))
    growth = pl.when(pl.col("seen") > 0).then(pl.col("all") / pl.col("seen")).otherwise(1)
    rows = rows.filter(seen | (pl.col("seen") == 0)).with_columns(pl.col(_SUMS) * growth)
    return rows.drop("all", "seen")


def _with_counts(process: Outline, rows: pl.DataFrame) -> pl.DataFrame:
    texts = pl.DataFrame([process.text(rows[column]) for column in ("name", *INPUTS)])
    unknown = (None,) * len(Work._fields)
    found = [call_work(*call) or unknown for call in texts.iter_rows()]
    return rows.with_columns(pl.DataFrame(found, _WORK, orient="row").fill_nan(None)).with_columns(
        pl.col(_COUNTS) * pl.col("calls"), op=texts["name"], inputs=texts["shapes"]
    )


def _charges(rows: pl.DataFrame) -> pl.DataFrame:
    """An operator that has no count somewhere has none anywhere: the rest would pass for all."""
    counts = pl.col("flops", "bytes")
    rows = rows.with_columns(pl.when(counts.is_not_null().all().over("name")).then(counts))
    is_copy = pl.col("op").is_in([name for name, kind in KIND_OF.items() if kind == "copy"])
    rows = rows.with_columns(flops=pl.when(~is_copy).then("flops"))
    timed = (_WHERE != Where.UNKNOWN) & (_WHERE.max().over("name") == _WHERE)
    timed &= pl.any_horizontal(counts.is_not_null())
    return rows.select(
        *PLACE,
        "shapes",
        counts,
        pl.when(timed).then(counts).name.prefix("timed_"),
        timed_ns=pl.when(timed).then("time_ns"),
    )


def _work(process: Outline, rows: pl.DataFrame) -> pl.DataFrame:
    """`Roofline.work`, but for its lines. With a device, it is only the device's."""
    on_host = rows.select((_WHERE == Where.HOST).all()).item()
    if not on_host:
        rows = rows.filter(_WHERE.is_in([Where.DEVICE, Where.UNKNOWN]))
    kind = pl.col("op").replace_strict(KIND_OF, default=None, return_dtype=pl.String)
    precision = process.meta.torch_settings.get("float32_matmul_precision", "highest")
    allowed = (kind == "product") & (precision != "highest" and not on_host)
    tf32 = kind.is_in(MATRIX_KINDS) & ((pl.col("tf32") > 0) | allowed)
    dtype = pl.col("dtype")
    again = pl.when(pl.col("kind") == Kind.RECOMPUTE).then("flops").otherwise("repeated_flops")
    rows = rows.select(
        "stack",
        pl.col("phase").replace_strict(dict(enumerate(PHASES)), return_dtype=pl.String),
        "op",
        *("calls", "flops", "bytes"),
        backward=pl.col("kind").is_in([Kind.BACKWARD, Kind.RECOMPUTE]),
        in_step=pl.col("in_step") > 0,
        shapes="inputs",
        kind=kind,
        dtype=pl.when(tf32, dtype == "float32").then(pl.lit("tf32")).when(dtype != "").then(dtype),
        multiplies=kind.is_in(MATRIX_KINDS).fill_null(pl.col("multiplies") > 0),
        on_device=pl.lit(not on_host),
        device=pl.when(_WHERE == Where.DEVICE).then("device"),
        repeated_flops=again,
        total_ms=pl.when(_WHERE != Where.UNKNOWN).then(pl.col("time_ns") / 1e6),
    )
    return share_out(process, rows, ["calls", *_COUNTS, "total_ms"]).drop("share")


def _merge(job: Job, details: list[None]) -> pl.DataFrame | None:
    """As the mean over the ranks that have shapes."""
    tables = [
        stacked[_NAME].open().with_columns(rank=pl.lit(process.rank, pl.Int64))
        for process, stacked in zip(job.processes, job.stacked, strict=True)
        if _NAME in stacked
    ]
    if not tables:
        return None
    sums = pl.col("calls", *_COUNTS, "total_ms")
    return pl.concat(tables).with_columns(sums / pl.col("rank").n_unique())


WORK: Analysis[pl.DataFrame, None, pl.DataFrame | None] = Analysis(
    name=_NAME, reduce=time_calls, gather=_gather, merge=_merge, charges_workers=True
)
