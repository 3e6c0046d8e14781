"""Works out one window's nesting, backward links, blame and phases."""

from dataclasses import replace

import numpy as np
import polars as pl

from torchblame.analysis.link import python_time
from torchblame.analysis.link.backward import Backward
from torchblame.analysis.link.blame import Blame, Blamed
from torchblame.analysis.link.compiled import Compiled, Shares
from torchblame.analysis.link.events import Events, ints
from torchblame.analysis.link.phases import find_phases
from torchblame.analysis.link.regions import Regions
from torchblame.analysis.link.script_graphs import ScriptGraphs
from torchblame.analysis.link.steps import Steps
from torchblame.analysis.model.intervals import LONG_NS, Flags, Intervals, Ints, at, cut
from torchblame.analysis.model.stages import Carried, Kind, Linked, Outline
from torchblame.store.schema import NONE
from torchblame.store.tables import Process


class WindowLinker:
    def __init__(
        self,
        process: Process,
        events: Events,
        steps: Steps,
        shares: Shares,
        earlier: pl.DataFrame | None,
    ) -> None:
        """`earlier` is `Forwards.claims`."""
        self.process, self.events, self.axis, self.steps = process, events, events.axis, steps
        self.backward = Backward(events, steps.at(ints(events.ops.rows, "start_ns")), earlier)
        self.compiled = compiled = Compiled(events, process, shares)
        self.script_graphs = graphs = ScriptGraphs(events, self.backward, shares)
        self.blame = Blame(events, self.backward, compiled, graphs, steps.loop_thread, earlier)
        gaps = python_time.Gaps(events, self.backward, steps)
        seen = gaps.sightings()
        self.phases = find_phases(
            events, self.backward, steps, seen.when, at(events.samples.stack, seen.sample)
        )
        self.regions = Regions(events, self.backward.engine_threads, steps.loop_thread)
        self.between_ops = gaps.pieces(self.phases)
        self.short = gaps.short(self.phases)

    def linked(self, outline: Outline, start_ns: int, end_ns: int, carried: Carried) -> Linked:
        ops = self._ops()
        python, blamed_ns = self._python(ops)
        short_gaps = self._short_gaps()
        own = replace(
            outline,
            process=self.process,
            windows=self.steps.windows,
            warnings=self.compiled.warnings() + self.script_graphs.warnings(),
        )
        return Linked(
            **vars(own),
            start_ns=start_ns,
            end_ns=end_ns,
            carried=carried,
            ops=ops.with_columns(blamed_ns=blamed_ns + self.backward.handover_ns),
            python=python,
            short_gaps=short_gaps,
            gap_samples=self._gap_samples(short_gaps),
            phases=self._loop_phases(),
            locate=self.locate,
        )

    def forwards(self, linked: Linked) -> tuple[pl.DataFrame, Ints]:
        """The arguments of `Forwards.add`."""
        backward, claims = self.backward, self.backward.claims
        used = np.zeros(len(claims) + 1, dtype=bool)
        used[backward.used_claims] = True
        blamed = linked.ops.select("stack", "owner")[claims["op"]]
        claims = claims.select("thread", "start_ns", "seq", "seq_thread", *blamed, used=used[:-1])
        earlier = backward.earlier_origin
        return claims.filter(linked.owns(pl.col("start_ns"))), earlier[earlier >= 0]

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
        backward = self.backward
        linked = at((backward.origin >= 0) | (backward.earlier_origin >= 0), backward.task, False)
        linkable = linked | at(backward.has_number, backward.task, False)
        return rows.select(
            "thread",
            "name",
            "shapes",
            "values",
            "dtypes",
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
            origin=at(backward.origin, backward.task).astype(np.int32),
            linked=pl.when(pl.Series(linkable)).then(pl.Series(linked)),
        )

    def _python(self, ops: pl.DataFrame) -> tuple[pl.DataFrame, Ints]:
        """`Linked.python`, and each operator's self time less the Python that it ran."""
        events = self.events
        inside, op = python_time.inside_ops(events, self.steps)
        pieces = python_time.join(self.between_ops, inside)
        op = np.r_[np.full(len(self.between_ops.start), NONE), op]
        blamed, busy = self._blame_python(op, pieces.start, pieces.sample)
        op_stack = ints(ops, "stack")
        keep = np.where(op < 0, busy, blamed.stack != at(op_stack, op))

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
                "thread": self.axis.thread(pieces.start),
                "start_ns": start_ns,
                "dur_ns": pieces.dur_ns,
                "placed": pieces.placed,
                **self._blame_columns(pieces.start, start_ns, op, blamed),
            }
        )
        return python.filter(keep), blamed_ns

    def _blame_python(self, op: Ints, places: Ints, sample: Ints) -> tuple[Blamed, Flags]:
        """Also whether each thread was busy: one that runs none of the user's code is waiting."""
        events, samples = self.events, self.events.samples
        thread, own = self.axis.thread(places), at(samples.stack, sample)
        blamed = self.blame.of(op, own, thread)
        blamed.kind[blamed.kind == Kind.FORWARD] = Kind.PYTHON
        stored = at(ints(samples.rows, "stack"), sample)
        blamed.kind[events.stacks.ends_in_torchblame(stored)] = Kind.OWN
        return blamed, (thread == self.steps.loop_thread) | at(events.stacks.has_user, own, False)

    def _short_gaps(self) -> pl.DataFrame:
        short, start = self.short, self.short.gaps.start
        return pl.DataFrame(
            {
                "thread": self.axis.thread(start),
                "phase": self.phases.at(start).astype(np.int8),
                "before": short.before,
                "after": short.after,
                "region": self.regions.at(start).astype(np.int32),
                "step": self.steps.at(self.axis.time(start)).astype(np.int32),
                "dur_ns": short.gaps.length,
            }
        )

    def _gap_samples(self, short_gaps: pl.DataFrame) -> pl.DataFrame:
        sample = self.short.sample
        when = self.events.samples.when.pick(sample)
        blamed, busy = self._blame_python(np.full(len(sample), NONE), when.start, sample)
        return short_gaps.drop("dur_ns")[self.short.gap_of_sample].with_columns(
            **blamed._asdict(), weight=when.length.clip(1, LONG_NS), counted=busy
        )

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
