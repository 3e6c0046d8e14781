"""The replay as an `Analysis`: merges all processes' graphs."""

from collections import defaultdict

import numpy as np
import polars as pl

from torchblame.analysis.device.limits import on_device
from torchblame.analysis.link.events import ints
from torchblame.analysis.model.analysis import Analysis, Job
from torchblame.analysis.model.intervals import Ints
from torchblame.analysis.model.stacks import gather
from torchblame.analysis.model.stages import Reduced
from torchblame.analysis.ranks.collectives import intervals_of
from torchblame.analysis.replay.drafting.process import ProcessGraphs, draft_window, gather_process
from torchblame.analysis.replay.graph import Lane, StepGraph
from torchblame.analysis.replay.joining import Beside, JoinedStep, Member
from torchblame.analysis.replay.model import Recording, Replay
from torchblame.analysis.time.sums import MODULE, PLACE

_NAME = "replay"
# The slowest ranks set the pace, so a large job is replayed with those and one ordinary rank.
_MOST_RANKS = 8
_FEWEST_PLAIN_STEPS = 3
_STEPS_TO_DRAIN = 4  # for each worker: by then, most batches were not made ahead
_LEAST_OF_WAIT = 0.25  # batches come in bursts, so a few steps may wait far more than most
_ACTIVITIES = pl.Schema(
    {
        **dict.fromkeys(["activity", "rank", "stack"], pl.Int64),
        **dict.fromkeys(["lane", "kind", "phase", "op", "kernel"], pl.String),
        **dict.fromkeys(["process", "thread", "label"], pl.String),
        "loop": pl.Boolean,
        "share": pl.Float64,
    }
)


def _merge(job: Job, details: list[ProcessGraphs]) -> Replay:
    tables, first = [pl.DataFrame(schema=_ACTIVITIES)], 0
    by_step: dict[int, dict[int, list[Member]]] = defaultdict(lambda: defaultdict(list))
    chosen = _chosen(job, details)
    for index in chosen:
        process, own = job.processes[index], job.stacked[index][_NAME].open()
        own = own.with_columns(pl.col("lane").replace_strict(Lane.names()), rank=process.rank)
        count = int(own["activity"].to_numpy().max()) + 1
        in_workers, beside = _workers(job, process, details[index].workers, first + count)
        queued = own.filter(lane="queue")["activity"].implode()
        # Where the workers' pace explains the loop's wait for them, it takes that wait's place.
        explained = any(_explains(one, details[index].graphs, queued) for one in beside)
        own = own.with_columns(
            pl.col("activity") + first, lane=pl.col("lane").replace("queue", "loop")
        )
        for graph in details[index].graphs:
            work = graph.work.filter(~pl.col("activity").is_in(queued)) if explained else graph.work
            by_step[graph.step][index].append(Member(process.meta, graph, work, first, beside))
        tables += [
            rows.select(_ACTIVITIES.names()).cast(_ACTIVITIES) for rows in (own, *in_workers)
        ]
        first += count + sum(rows.height for rows in in_workers)
    activities = pl.concat(tables)
    activities = activities.with_columns(
        gather(job.stacks.select(*PLACE, *MODULE), activities["stack"])
    )
    activities = activities.with_columns(pl.col("function").fill_null(pl.col("label")))
    processes = [job.processes[index] for index in chosen]
    is_blind = any(on_device(p.meta) for p in processes) and "device" not in activities["lane"]
    return Replay(_joined(by_step), activities.drop("label"), _recording(processes), is_blind)


REPLAY = Analysis(name=_NAME, reduce=draft_window, gather=gather_process, merge=_merge)


def _chosen(job: Job, details: list[ProcessGraphs]) -> list[int]:
    """One process for each rank, which may have been restarted."""
    indexes = [index for index, detail in enumerate(details) if detail.graphs]
    by_rank = {
        job.processes[i].rank: i for i in sorted(indexes, key=lambda i: len(details[i].graphs))
    }
    if len(by_rank) <= _MOST_RANKS:
        return sorted(by_rank.values())

    def waits_ns(index: int) -> float:
        calls = [graph.collectives for graph in details[index].graphs]
        return sum(int(intervals_of(rows).length.sum()) for rows in calls) / len(calls)

    slowest = sorted(by_rank.values(), key=waits_ns)
    return sorted([*slowest[: _MOST_RANKS - 1], slowest[max(len(slowest) // 2, _MOST_RANKS)]])


def _joined(by_step: dict[int, dict[int, list[Member]]]) -> list[JoinedStep]:
    """The steps that the most ranks have."""
    most = max(map(len, by_step.values()), default=0)
    steps = []
    for _, members in sorted(by_step.items()):
        if len(members) == most:
            parts = list(members.values())
            if len({len(own) for own in parts}) > 1:  # their windows cut it differently
                parts = parts[:1]
            steps += [JoinedStep(list(together)) for together in zip(*parts, strict=True)]
    return steps


def _workers(
    job: Job, process: Reduced, workers: int, first: int
) -> tuple[list[pl.DataFrame], list[Beside]]:
    """What they did for the batches of one step."""
    if not workers:
        return [], []
    rows = job.rank_costs.of(process.rank).filter("loop", pl.col("total_ms") > 0, process="worker")
    if rows.is_empty():
        return [], []
    ranks = len({other.rank for other in job.processes})  # `costs` is divided by them
    steps = sum(int(p.steps["recorded"].sum()) for p in job.processes if p.rank == process.rank)
    total_ns = pl.col("total_ms") * 1e6
    own_ns = (total_ns - pl.col("calls") * process.meta.op_overhead_ns[0]).clip(total_ns / 2)
    rows = rows.with_row_index("activity", first).with_columns(
        lane=pl.lit("worker"),
        kind=pl.when(pl.col("op").is_null()).then(pl.lit("python")).otherwise(pl.lit("forward")),
        phase=pl.lit("data"),
        kernel=None,
        label="function",
        share=1.0,
        ns=own_ns * ranks / max(steps, 1),
    )
    ns = rows["ns"].to_numpy()
    # Their first batches are slow ones, and in the long run they can't be slower than the loop.
    steady = process.steps.filter(~pl.col("warmup"))
    if steady.height >= _STEPS_TO_DRAIN * workers:
        pace_ns = steady.select((pl.col("finish_ns") - pl.col("begin_ns")).mean()).item()
        ns = ns * min(pace_ns * workers / ns.sum(), 1)
    return [rows], [Beside(workers, ints(rows, "activity"), ns)]


def _explains(workers: Beside, graphs: list[StepGraph], queued: pl.Series) -> bool:
    """If not, the time goes in something that was not recorded, such as handing batches over."""
    weights = np.array([graph.weight for graph in graphs])
    weights /= weights @ [graph.share for graph in graphs]
    waits = [graph.work.filter(pl.col("activity").is_in(queued))["ns"].sum() for graph in graphs]
    step_ns, wait_ns = weights @ [graph.measured_ns for graph in graphs], weights @ np.array(waits)
    return bool(workers.ns.sum() / workers.workers >= step_ns - (1 - _LEAST_OF_WAIT) * wait_ns)


def _recording(processes: list[Reduced]) -> Recording:
    added, least, most = [], 0, 0
    for process in processes:
        steps = process.steps.filter(~pl.col("warmup"))
        length = (steps["finish_ns"] - steps["begin_ns"]).to_numpy()
        plain, recorded = (
            length[~steps["observed"].to_numpy()],
            length[steps["recorded"].to_numpy()],
        )
        if len(plain) >= _FEWEST_PLAIN_STEPS and len(recorded):
            added.append(max(_typical(recorded) - _typical(plain), 0))
            usual, most = process.meta.op_overhead_ns
            least = usual * on_device(process.meta)  # a device may hide it
    return Recording((least, most), float(np.mean(added or [0])))


def _typical(lengths: Ints) -> int:
    """Below the median, since chance only ever makes a step slower."""
    return int(np.quantile(lengths, 1 / 3, method="lower"))
