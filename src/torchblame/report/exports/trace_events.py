"""One process as Chrome trace events, named and categorised as torch.profiler does."""

from collections.abc import Iterator

import msgspec
import polars as pl

from torchblame.analysis.device import join_kernels
from torchblame.analysis.memory.totals import running_totals
from torchblame.analysis.model.stacks import gather
from torchblame.analysis.model.stages import Linked
from torchblame.analysis.time.lines import source_of
from torchblame.analysis.time.timeline import free_rows, line_stretches
from torchblame.report.exports.trace_json import Fields, Raw, events, integers, micros
from torchblame.report.exports.trace_ranges import FETCH_PREFIX, ranges
from torchblame.report.exports.trace_tables import in_windows, table_events
from torchblame.report.exports.trace_tracks import Tracks
from torchblame.report.terminal.text import place
from torchblame.store.schema import NONE, TABLES, KernelKind, OpKind

_KERNEL_CATEGORIES = {
    KernelKind.KERNEL: "kernel",
    KernelKind.COPY: "gpu_memcpy",
    KernelKind.FILL: "gpu_memset",
}
_DEVICE_TYPES = {"cpu": 0, "cuda": 1, "xla": 9, "xpu": 12, "mps": 13, "hpu": 15}  # c10::DeviceType


class ProcessEvents:
    """One window of a process. `shift_ns` takes the process's times to the trace's.

    TensorBoard's plugin knows only the categories of 2021 for launches and for the ranges that it
    reads, and shows a `Call stack`; `tensorboard` writes those.
    """

    def __init__(self, linked: Linked, shift_ns: int, tracks: Tracks, tensorboard: bool) -> None:
        self._linked, self._shift_ns, self._tracks = linked, shift_ns, tracks
        self._tensorboard = tensorboard
        # Other tools would add a worker's operators, fetches and memory to the loop's own.
        self._is_worker = linked.meta.role == "worker"
        self._pid = tracks.host(linked.meta)
        devices = linked.table("kernels")["device"].unique().sort()
        self._device_pids = {device: tracks.device(linked.meta, device) for device in devices}
        self._first_op = tracks.serials(linked.ops.height)
        self._places = self._describe_stacks()

    def all(self) -> Iterator[bytes]:
        pids = [self._pid, *self._device_pids.values()]
        yield from table_events(self._linked, pids, self._shift_ns)
        yield from self._ranges()
        yield from self._operators()
        yield from self._launches()
        yield from self._kernels()
        yield from self._memory()
        if not self._tensorboard:
            yield from self._lines()

    def _ranges(self) -> Iterator[bytes]:
        rows = ranges(self._linked)
        beside = pl.when(pl.col("row") > 0).then(pl.format("ranges {}", "row"))
        rows = self._blamed(self._on_threads(rows, beside))
        name = pl.col("name")
        read = name.str.starts_with(FETCH_PREFIX) | name.str.starts_with("Optimizer.")
        category = pl.when(read & (self._tensorboard and not self._is_worker)).then(
            pl.lit("Operator")
        )
        fields = self._slice(category.otherwise(pl.lit("user_annotation")), name)
        yield from events(rows, fields, self._blame())

    def _operators(self) -> Iterator[bytes]:
        linked = self._linked
        ops = linked.ops.with_row_index("row").filter("recorded", pl.col("op_kind") != NONE)
        ops = self._named(self._blamed(self._on_threads(ops)))
        ops = ops.with_columns(stack="own_stack", kind="op_kind")
        is_node = pl.col("kind") == OpKind.BACKWARD_NODE
        numbered = (pl.col("seq") >= 0) & (is_node | (pl.col("seq_count") > 0))
        args: Fields = {
            **self._blame(),
            "External id": pl.col("row").cast(pl.Int64) + self._first_op,
            "Sequence number": pl.when(numbered).then("seq"),
            "Fwd thread id": pl.when(numbered).then(pl.col("seq_thread").clip(1) * is_node),
            "Input Dims": Raw(self._dimensions(ops["shapes"])),
            "torchblame": _stored("ops"),
        }
        category = pl.lit("worker_op" if self._is_worker else "cpu_op")
        yield from events(ops, self._slice(category, pl.col("text")), args)
        makers = ops.select("pid", "tid", "start_ns", origin=pl.col("row").cast(pl.Int32))
        pairs = ops.filter(is_node, numbered).join(
            makers, on="origin", suffix="_from", maintain_order="left"
        )
        yield from self._flows(pairs, "fwdbwd")

    def _launches(self) -> Iterator[bytes]:
        calls = in_windows(self._linked, self._linked.table("launches"))
        calls = calls.filter(self._linked.owns(pl.col("start_ns")))
        middle = pl.col("start_ns") + pl.col("dur_ns") // 2
        calls = self._linked.locate(calls.with_columns(time_ns=middle))
        calls = self._named(self._blamed(self._on_threads(calls)))
        category = pl.lit("Runtime" if self._tensorboard else "cuda_runtime")
        args = {**self._blame(), **self._launch_ids(), "torchblame": _stored("launches")}
        yield from events(calls, self._slice(category, pl.col("text")), args)

    def _kernels(self) -> Iterator[bytes]:
        if not self._device_pids:
            return
        kernels = self._named(self._blamed(join_kernels(self._linked).filter("recorded")))
        kernels = kernels.with_columns(
            kind="activity", dur_ns=pl.col("end_ns") - pl.col("start_ns")
        )
        category = pl.col("kind").replace_strict(_KERNEL_CATEGORIES, default="kernel")
        args: Fields = {
            **self._blame(),
            **self._launch_ids(),
            "device": pl.col("device"),
            "stream": pl.col("stream"),
            "bytes": _known("bytes"),
            "torchblame": _stored("kernels"),
        }
        for (device, stream), rows in kernels.group_by("device", "stream", maintain_order=True):
            # Viewers drop a slice that overlaps another, as those of one stream sometimes do.
            pid, row = self._device_pids[device], free_rows(rows)
            tids = {
                n: self._tracks.thread(
                    pid, stream, f"stream {stream}", f"overlapping {n}" if n else ""
                )
                for n in row.unique().sort()
            }
            rows = rows.with_columns(pid=pid, tid=row.replace_strict(tids))
            yield from events(rows, self._slice(category, pl.col("text")), args)
            launches = self._on_threads(rows.drop_nulls("launch_ns").select("thread", "launch_ns"))
            pairs = rows.drop_nulls("launch_ns").with_columns(
                pid_from=launches["pid"], tid_from=launches["tid"], start_ns_from="launch_ns"
            )
            yield from self._flows(pairs, "ac2g")

    def _memory(self) -> Iterator[bytes]:
        linked = self._linked
        allocs = in_windows(linked, running_totals(linked))
        blamed = self._blamed(linked.locate(allocs.select("thread", "time_ns", "stack")))
        thread = pl.col("thread").replace(NONE, linked.loop_thread)
        tracks = self._on_threads(allocs.select(thread))
        allocs = allocs.with_columns(*tracks["pid", "tid"], *blamed[self._places.columns])
        kind, index = (pl.col("text").str.splitn(":", 2).struct[part] for part in (0, 1))
        moment: Fields = {"pid": pl.col("pid"), "tid": pl.col("tid"), "ts": self._time("time_ns")}
        fields: Fields = {"ph": pl.lit("i"), "cat": pl.lit("cpu_instant_event"), "s": pl.lit("t")}
        args: Fields = {
            "line": pl.when(pl.col("bytes") > 0).then("where"),
            "Device Type": kind.replace_strict(_DEVICE_TYPES, default=1),
            "Device Id": index.cast(pl.Int64, strict=False).fill_null(NONE),
            "Addr": _known("address"),
            "Bytes": pl.col("bytes"),
            "Total Allocated": pl.col("live"),
            "Total Reserved": pl.col("reserved"),
            "torchblame": _stored("allocs"),
        }
        name = pl.lit("[worker memory]" if self._is_worker else "[memory]")
        yield from events(allocs, {**fields, "name": name, **moment}, args)
        counter: Fields = {"ph": pl.lit("C"), "name": "memory on " + pl.col("text"), **moment}
        yield from events(allocs.drop_nulls("live"), counter, {"bytes": pl.col("live")})

    def _lines(self) -> Iterator[bytes]:
        """Beside each thread, a track of the line that it is working for."""
        rows = line_stretches(self._linked, pl.col("recorded"))
        lines = rows.select("file", "line").unique()
        lines = lines.with_columns(
            source_of(lines, self._sources()),
            name=pl.Series(
                [place(file, line) for file, line in lines.iter_rows()], dtype=pl.String
            ),
        )
        rows = rows.join(lines, on=["file", "line"], maintain_order="left")
        backward = pl.when("backward").then(pl.lit("backward of"))
        name = pl.concat_str(backward, "name", "source", separator=" ", ignore_nulls=True)
        fields = self._slice(pl.lit("line"), name)
        where = pl.format("{}:{}", "file", "line")
        yield from events(self._on_threads(rows, pl.lit("lines")), fields, {"line": where})

    def _flows(self, pairs: pl.DataFrame, name: str) -> Iterator[bytes]:
        pairs = pairs.with_row_index("flow")
        first = self._tracks.serials(pairs.height)
        both: Fields = {
            "cat": pl.lit(name),
            "name": pl.lit(name),
            "id": pl.col("flow").cast(pl.Int64) + first,
        }
        for phase, suffix in (("s", "_from"), ("f", "")):
            track = {key: pl.col(key + suffix) for key in ("pid", "tid")}
            fields = {"ph": pl.lit(phase), **both, **track, "ts": self._time(f"start_ns{suffix}")}
            yield from events(pairs, fields | ({"bp": pl.lit("e")} if phase == "f" else {}))

    def _slice(self, category: pl.Expr, name: pl.Expr) -> Fields:
        return {
            "ph": pl.lit("X"),
            "cat": category,
            "name": name,
            "pid": pl.col("pid"),
            "tid": pl.col("tid"),
            "ts": self._time("start_ns"),
            "dur": micros(pl.col("dur_ns").clip(0)),
        }

    def _time(self, column: str) -> Raw:
        return micros(pl.col(column) + self._shift_ns)

    def _on_threads(self, rows: pl.DataFrame, beside: pl.Expr | None = None) -> pl.DataFrame:
        """Add `pid` and `tid`."""
        rows = rows.with_columns(beside=pl.lit("") if beside is None else beside.fill_null(""))
        tracks, names = (
            rows.select("thread", "beside").unique(maintain_order=True),
            self._linked.threads,
        )
        tids = [
            self._tracks.thread(self._pid, thread, names.get(thread, f"thread {thread}"), side)
            for thread, side in tracks.iter_rows()
        ]
        tracks = tracks.with_columns(pid=self._pid, tid=pl.Series(tids, dtype=pl.Int64))
        return rows.join(tracks, on=["thread", "beside"], maintain_order="left")

    def _named(self, rows: pl.DataFrame) -> pl.DataFrame:
        return rows.with_columns(text=self._linked.text(rows["name"]).fill_null("unknown"))

    def _blamed(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Add the columns that `_blame` reads."""
        if self._places.height < self._linked.stacks.height:  # `locate` can add stacks
            self._places = self._describe_stacks()
        return rows.with_columns(gather(self._places, rows["stack"]))

    def _blame(self) -> Fields:
        fields: Fields = {"line": pl.col("where"), "source": pl.col("source")}
        fields["module"] = pl.col("module")
        return fields | ({"Call stack": pl.col("frame")} if self._tensorboard else {})

    def _launch_ids(self) -> Fields:
        return {"External id": _known("op") + self._first_op, "correlation": _known("correlation")}

    def _describe_stacks(self) -> pl.DataFrame:
        stacks = self._linked.stacks
        path = pl.when(pl.col("path") == "").then("root").otherwise("path")
        return stacks.select(
            source_of(stacks, self._sources()),
            gather(self._linked.modules.select(module=path), stacks["module"])["module"],
            where=pl.format("{}:{}", "file", "line"),
            frame=pl.format("{}({}): {}", "file", "line", "function"),
        )

    def _sources(self) -> dict[str, str]:
        return dict(self._linked.table("sources").select("file", "text").iter_rows())

    def _dimensions(self, shapes: pl.Series) -> pl.Expr:
        """The stored JSON, unless damage has made it something else."""
        ids = shapes.unique()
        texts = dict(zip(ids, map(_strict_json, self._linked.text(ids)), strict=True))
        return pl.col("shapes").replace_strict(texts, default=None, return_dtype=pl.String)


def _strict_json(text: str | None) -> str | None:
    try:
        return msgspec.json.encode(msgspec.json.decode(text or "")).decode()
    except (msgspec.DecodeError, RecursionError):
        return None


def _known(column: str) -> pl.Expr:
    return pl.when(pl.col(column) != NONE).then(column)


def _stored(table: str) -> Raw:
    """The event's row less its times, which `importers.own` reads back."""
    return integers(*(column for column in TABLES[table] if not column.endswith("_ns")))
