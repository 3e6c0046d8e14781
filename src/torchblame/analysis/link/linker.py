"""Works out one process's nesting, backward links, blame, phases and steps."""

import numpy as np
import polars as pl

from torchblame.analysis.link import python_time
from torchblame.analysis.link.backward import Backward
from torchblame.analysis.link.blame import Blame, Blamed
from torchblame.analysis.link.compiled import Compiled
from torchblame.analysis.link.events import Events, ints
from torchblame.analysis.link.phases import find_phases
from torchblame.analysis.link.regions import Regions
from torchblame.analysis.link.steps import choose_steps
from torchblame.analysis.model.intervals import LONG_NS, Intervals, Ints, at, cut
from torchblame.analysis.model.stacks import Stacks
from torchblame.analysis.model.stages import Kind, Linked, Notice, Options
from torchblame.store.schema import NONE, OpKind, SpanKind
from torchblame.store.tables import Process

_MAIN_THREAD = "MainThread"


def link(process: Process, options: Options | None = None) -> Linked:
    return _Linker(process, options or Options()).linked


class _Linker:
    def __init__(self, process: Process, options: Options) -> None:
        self.events = events = Events(process, Stacks(process, options.include))
        self.axis = events.axis
        self.steps = steps = choose_steps(
            events, pl.DataFrame(process.tables["steps"]), options.stage
        )
        self.op_step = steps.at(ints(events.ops.rows, "start_ns"))
        self.backward = Backward(events, self.op_step)
        compiled = Compiled(events, process)
        self.blame = Blame(events, self.backward, compiled, steps.loop_thread)
        gaps = python_time.Gaps(events, self.backward, steps)
        seen = gaps.sightings()
        self.phases = find_phases(
            events, self.backward, steps, seen.when, at(events.samples.stack, seen.sample)
        )
        self.regions = Regions(events, self.backward.engine_threads, steps.loop_thread)
        self.between_ops = gaps.pieces(self.phases)
        ops = self._ops()
        python, blamed_ns = self._python(ops)
        self.loop_stacks = self._loop_stacks()
        notes = pl.DataFrame(process.tables["notes"]).unique(maintain_order=True)
        self.linked = Linked(
            process=process,
            stage=steps.stage,
            loop_thread=steps.loop_thread,
            threads=self._thread_labels(process),
            names=events.names,
            stacks=events.stacks.table(self.loop_stacks),
            modules=_modules(process),
            steps=steps.rows,
            windows=steps.windows,
            ops=ops.with_columns(blamed_ns=blamed_ns + self.backward.handover_ns),
            python=python,
            phases=self._loop_phases(),
            locate=self.locate,
            shares=compiled.shares,
            warnings=[*map(Notice._make, notes.iter_rows()), *steps.warnings, *compiled.warnings()],
        )

    def locate(self, points: pl.DataFrame) -> pl.DataFrame:
        events, thread = self.events, ints(points, "thread")
        places = self.axis.place(thread, ints(points, "time_ns"))
        op = events.innermost_op(places)
        own = np.full(len(points), NONE)
        if "stack" in points.columns:
            own = events.stacks.known(ints(points.select(pl.col("stack").fill_null(NONE)), "stack"))
        unknown = np.flatnonzero(own < 0)
        own[unknown] = self._stack_at(places[unknown], op[unknown])
        blamed = self.blame.of(op, own, thread)
        if len(events.stacks.parent) > len(self.linked.stacks):
            self.linked.stacks = events.stacks.table(self.loop_stacks)
        columns = self._blame_columns(places, ints(points, "time_ns"), op, blamed)
        return points.with_columns(**columns)

    def _stack_at(self, places: Ints, op: Ints) -> Ints:
        events = self.events
        stack = events.traced_stack(places)
        stack = np.where(stack >= 0, stack, at(events.ops.stack, op))
        if events.meta.lines != "sampled" or not (op < 0).any():
            return stack
        placed = self.between_ops.pick(self.between_ops.placed & (self.between_ops.sample >= 0))
        sampled = at(events.samples.stack, at(placed.sample, placed.when.covering(places)))
        # In a gap too short to be sampled, the thread is on its way to the next operator.
        following = np.searchsorted(events.ops.when.start, places)
        wait = np.r_[events.ops.when.start, np.iinfo(np.int64).max][following] - places
        next_op = np.where(wait < LONG_NS, following, NONE)
        sampled = np.where(sampled >= 0, sampled, at(events.ops.stack, next_op))
        return np.where(op >= 0, stack, sampled)

    def _blame_columns(
        self, places: Ints, time_ns: Ints, op: Ints, blamed: Blamed
    ) -> dict[str, np.ndarray]:
        return {
            "op": op.astype(np.int32),
            "stack": blamed.stack.astype(np.int32),
            "owner": blamed.owner,
            "kind": blamed.kind.astype(np.int8),
            "phase": self.phases.at(places).astype(np.int8),
            "region": self.regions.at(places).astype(np.int32),
            "step": self.steps.at(time_ns).astype(np.int32),
            "recorded": self.steps.recorded_at(time_ns),
        }

    def _ops(self) -> pl.DataFrame:
        events, parent = self.events, self.events.parent
        rows, when = events.ops.rows, events.ops.when
        op = np.arange(len(rows))
        blamed = self.blame.of_ops(op)
        name = ints(rows, "name")
        children = np.bincount(parent + 1, minlength=len(op) + 1)
        repeats_parent = (at(name, parent) == name) & (children[parent + 1] == 1) & (parent >= 0)
        return rows.select(
            "thread",
            "name",
            "shapes",
            "values",
            "seq",
            "seq_count",
            "seq_thread",
            "start_ns",
            op_kind="kind",
        ).with_columns(
            **self._blame_columns(when.start, ints(rows, "start_ns"), op, blamed),
            dur_ns=when.length,
            self_ns=events.self_ns,
            parent=parent.astype(np.int32),
            depth=events.depth,
            own_stack=events.ops.stack.astype(np.int32),
            outermost=(parent < 0) | (blamed.stack != at(blamed.stack, parent)),
            counted=~repeats_parent & (events.op_kind != NONE),
            origin=at(self.backward.origin, self.backward.task).astype(np.int32),
        )

    def _python(self, ops: pl.DataFrame) -> tuple[pl.DataFrame, Ints]:
        """`Linked.python`, and each operator's self time less the Python that it ran."""
        events, samples = self.events, self.events.samples
        inside, op = python_time.inside_ops(events, self.steps)
        pieces = python_time.join(self.between_ops, inside)
        op = np.r_[np.full(len(self.between_ops.start), NONE), op]
        thread, own = self.axis.thread(pieces.start), at(samples.stack, pieces.sample)
        blamed = self.blame.of(op, own, thread)
        op_stack = ints(ops, "stack")

        busy = (thread == self.steps.loop_thread) | at(events.has_user, own, False)
        keep = np.where(op < 0, busy, blamed.stack != at(op_stack, op))
        blamed.kind[blamed.kind == Kind.FORWARD] = Kind.PYTHON
        stored = at(ints(samples.rows, "stack"), pieces.sample)
        blamed.kind[events.stacks.ends_in_torchblame(stored)] = Kind.OWN

        carved = keep & (op >= 0)
        payers = np.flatnonzero(
            np.isin(op_stack, op_stack[op[carved]]) & ops["recorded"].to_numpy()
        )
        payers = np.union1d(payers, op[carved])
        blamed_ns = events.self_ns.copy()
        pieces.dur_ns[carved], blamed_ns[payers] = python_time.carve(
            pieces.pick(carved),
            np.searchsorted(payers, op[carved]),
            blamed_ns[payers],
            alike=op_stack[payers] << 32 | ops["name"].to_numpy()[payers].view(np.uint32),
        )
        start_ns = self.axis.time(pieces.start)
        python = pl.DataFrame(
            {
                "thread": thread,
                "start_ns": start_ns,
                "dur_ns": pieces.dur_ns,
                "placed": pieces.placed,
                **self._blame_columns(pieces.start, start_ns, op, blamed),
            }
        )
        return python.filter(keep), blamed_ns

    def _loop_phases(self) -> pl.DataFrame:
        windows, loop = self.steps.windows, self.steps.loop_thread
        when = Intervals(*(self.axis.place(loop, ints(windows, e)) for e in ("start_ns", "end_ns")))
        changes = self.phases.edges[np.diff(self.phases.phase, prepend=NONE) != 0]
        start, end = cut(when, changes)
        return pl.DataFrame(
            {
                "start_ns": self.axis.time(start),
                "end_ns": self.axis.time(end),
                "phase": self.phases.at(start).astype(np.int8),
                "step": ints(windows, "step")[when.covering(start)].astype(np.int32),
            }
        )

    def _loop_stacks(self) -> set[int]:
        """The stacks that stay on the loop's thread from a step's start to its end."""
        events = self.events
        if events.meta.role == "worker":
            return set()
        top = (events.parent < 0) & (events.op_kind != OpKind.BACKWARD_TASK)
        fetches = events.spans_of(SpanKind.FETCH)
        start, stack = (
            np.concatenate([ops[top], spans[fetches], samples])
            for ops, spans, samples in (
                [part.when.start for part in (events.ops, events.spans, events.samples)],
                [part.stack for part in (events.ops, events.spans, events.samples)],
            )
        )
        step = self.steps.at(self.axis.time(start))
        ours = (self.axis.thread(start) == self.steps.loop_thread) & (stack >= 0)
        ours &= at(self.steps.rows["recorded"].to_numpy(), step, False)
        return events.stacks.shared(step[ours], stack[ours])

    def _thread_labels(self, process: Process) -> dict[int, str]:
        named = dict(pl.DataFrame(process.tables["threads"]).iter_rows())
        labels = {t: named.get(t) or f"thread {t}" for t in {*self.axis.threads.tolist(), *named}}
        loop = self.steps.loop_thread
        # A trace names threads by their ids, which differ from rank to rank.
        if not process.meta.whole_run or not named.get(loop):
            labels[loop] = _MAIN_THREAD
        return labels


def _modules(process: Process) -> pl.DataFrame:
    stored = pl.DataFrame(process.tables["modules"]).unique("id", keep="last")
    ids = pl.DataFrame({"id": np.arange(ints(stored, "id").max(initial=NONE) + 1, dtype=np.int32)})
    return ids.join(stored, on="id", how="left", maintain_order="left").drop("id")
