"""Sorts a folder's main processes into runs. A run is one launch of a job.

Ranks that are started by hand, or on several hosts, have no id in common that a later start would
not share too. So a process states only its series, and series are joined here, by rank and time.
"""

import contextlib
import dataclasses
import itertools
import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import msgspec

from torchblame.store.layout import ELASTIC_JOB, META_FILE, WRITES_FILE, process_folders
from torchblame.store.meta import ProcessMeta
from torchblame.store.migration import upgraded

# Ranks of one run may not overlap: hosts' clocks differ, and each may record only a moment.
_MOST_APART_NS = 120 * 10**9
# A series is compared with this many of the next to start, which allows for jobs side by side.
_NEIGHBOURS = 16


class Member(NamedTuple):
    meta: ProcessMeta
    start_ns: int  # Unix time
    end_ns: int  # or its last sign of life

    @classmethod
    def of(cls, meta: ProcessMeta, folder: Path) -> "Member":
        start_ns = meta.start_ns + meta.epoch_offset_ns
        if meta.end_ns is not None:
            return cls(meta, start_ns, meta.end_ns + meta.epoch_offset_ns)
        try:
            return cls(meta, start_ns, max(start_ns, (folder / WRITES_FILE).stat().st_mtime_ns))
        except OSError:
            return cls(meta, start_ns, start_ns)


@dataclasses.dataclass(eq=False)
class RunGroup:
    """The main processes of a run, or of a part of one."""

    metas: list[ProcessMeta]
    start_ns: int
    end_ns: int
    ranks: set[int]
    world_sizes: set[int | None]
    jobs: set[str]
    hosts: set[str]
    launches: set[str]

    @classmethod
    def of(cls, members: list[Member]) -> "RunGroup":
        metas = [member.meta for member in members]
        return cls(
            metas,
            min(member.start_ns for member in members),
            max(member.end_ns for member in members),
            {meta.rank for meta in metas if meta.rank is not None},
            {meta.world_size for meta in metas if meta.rank is not None},
            {meta.job for meta in metas if meta.job},
            {meta.host for meta in metas},
            {meta.run_id for meta in metas},
        )

    def absorb(self, other: "RunGroup") -> None:
        self.metas += other.metas
        self.start_ns = min(self.start_ns, other.start_ns)
        self.end_ns = max(self.end_ns, other.end_ns)
        self.ranks |= other.ranks
        self.world_sizes |= other.world_sizes
        self.jobs |= other.jobs
        self.hosts |= other.hosts
        self.launches |= other.launches

    def has_launch(self, launch: str) -> bool:
        """The programs of a shell script extend its launch's id."""
        return any(own == launch or own.startswith(f"{launch}.") for own in self.launches)


def runs_in(recording: Path) -> list[RunGroup]:
    """Passes over processes that can't be read."""
    members = []
    for folder in process_folders(recording):
        with contextlib.suppress(OSError, msgspec.MsgspecError):
            described = msgspec.json.decode((folder / META_FILE).read_bytes(), type=dict)
            meta = msgspec.convert(upgraded(described), ProcessMeta)
            if meta.role == "main":
                members.append(Member.of(meta, folder))
    return sort_into_runs(members)


def sort_into_runs(members: Iterable[Member]) -> list[RunGroup]:
    """Oldest first."""
    ranked: list[RunGroup] = []
    alone: list[RunGroup] = []
    stepless: list[RunGroup] = []
    for group in sorted(_series(members), key=lambda group: group.start_ns):
        stepped = any(meta.stepped for meta in group.metas)
        if not group.metas[0].series:  # format 1 can't tell its runs apart
            alone.append(group)
        elif group.world_sizes - {1} or (group.ranks and stepped):
            ranked.append(group)
        else:
            (alone if stepped else stepless).append(group)
    runs = sorted(alone + _join_ranks(ranked), key=lambda run: run.start_ns)

    # A process without a step, such as one that starts the others, is no run beside them.
    latest = {launch: run for run in runs for launch in run.launches}
    for group in stepless:
        first = group.metas[0]
        run = latest.get(first.run_id)
        if run and all((meta.host, meta.pid) != (first.host, first.pid) for meta in run.metas):
            run.metas += group.metas
        else:
            latest[first.run_id] = group
            runs.append(group)
    return sorted(runs, key=lambda run: run.start_ns)


def newest_run(runs: list[RunGroup]) -> RunGroup:
    """The last to start, unless that was a side job of a program that trained before and after."""
    last = runs[-1]
    around = (
        run
        for run in runs
        if run.launches & last.launches and not last.ranks and run.end_ns >= last.end_ns
    )
    return next(around, last)


def may_be_running(meta: ProcessMeta) -> bool:
    """Only a process on this host can be known to have been killed."""
    if meta.complete:
        return False
    if os.name != "posix" or meta.host != os.uname().nodename:
        return True
    try:
        os.kill(meta.pid, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


def _series(members: Iterable[Member]) -> list[RunGroup]:
    series: dict[str, list[Member]] = defaultdict(list)
    for member in members:
        series[member.meta.series].append(member)
    groups: list[RunGroup] = []
    for name, together in series.items():
        # Copies of one profiler in processes that are not ranks, as in a sweep, stay apart.
        apart = name and all(member.meta.rank is None for member in together)
        parts: dict[object, list[Member]] = defaultdict(list)
        for member in together:
            parts[(member.meta.host, member.meta.pid) if apart else None].append(member)
        groups += map(RunGroup.of, parts.values())
    return groups


def _join_ranks(groups: list[RunGroup]) -> list[RunGroup]:
    """Join the likeliest pairs first. `groups` are in the order of their starts."""
    pairs = []
    for index, first in enumerate(groups):
        for second in groups[index + 1 : index + 1 + _NEIGHBOURS]:
            gap = max(0, second.start_ns - first.end_ns)
            if gap <= _MOST_APART_NS:
                strangers = first.launches.isdisjoint(second.launches)
                doubt = (gap > 0, strangers, gap, second.start_ns - first.start_ns)
                pairs.append((doubt, first, second))
    joined_to: dict[RunGroup, RunGroup] = {}

    def run_of(group: RunGroup) -> RunGroup:
        while group in joined_to:
            group = joined_to[group]
        return group

    for _, first, second in sorted(pairs, key=lambda pair: pair[0]):
        small, large = sorted((run_of(first), run_of(second)), key=lambda run: len(run.metas))
        if small is not large and _may_be_one_run(small, large):
            large.absorb(small)
            joined_to[small] = large
    return list(itertools.filterfalse(joined_to.__contains__, groups))


def _may_be_one_run(one: RunGroup, other: RunGroup) -> bool:
    shared_jobs = one.jobs & other.jobs
    if one.jobs and other.jobs and not shared_jobs:
        return False
    if one.ranks.isdisjoint(other.ranks) and one.world_sizes & other.world_sizes:
        return True
    return (
        any(job.startswith(ELASTIC_JOB) for job in shared_jobs)
        and one.hosts.isdisjoint(other.hosts)
        and max(one.start_ns, other.start_ns) < min(one.end_ns, other.end_ns)
    )
