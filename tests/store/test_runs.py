"""Which processes of a folder are one run."""

import random

import pytest

from torchblame.store.meta import ProcessMeta
from torchblame.store.runs import Member, newest_run, sort_into_runs


def process(id, start, end, rank=None, size=2, **given):
    """Times are seconds. Unless told otherwise, it shares nothing with any other."""
    facts = {"series": id, "run_id": id, "stepped": True, "pid": hash(id), "host": "a"} | given
    world_size = None if rank is None else size
    meta = ProcessMeta(id=id, recorder="native", rank=rank, world_size=world_size, **facts)
    return Member(meta, int(start * 1e9), int(end * 1e9))


def names(run):
    return " ".join(sorted(meta.id for meta in run.metas))


BY_HAND = {"run_id": "same-port", "job": "29500"}
ELASTIC = {"job": "elastic-1"}
CASES = {
    "a second run": ([process("a", 0, 5), process("b", 6, 9)], ["a", "b"]),
    "a restart by hand, whose rank 0 starts just after the last rank 1": (
        [
            process("a0", 0, 25, 0, **BY_HAND),
            process("a1", 20, 25, 1, **BY_HAND),
            process("b0", 26, 60, 0, **BY_HAND),
            process("b1", 46, 60, 1, **BY_HAND),
        ],
        ["a0 a1", "b0 b1"],
    ),
    "a restart after a rank wrote nothing": (
        [
            process("a0", 0, 5, 0, **BY_HAND),
            process("b1", 6, 20, 1, **BY_HAND),
            process("b0", 9, 20, 0, **BY_HAND),
        ],
        ["a0", "b0 b1"],
    ),
    "hosts whose clocks differ, with no rank variables": (
        [process("a0", 0, 5, 0), process("a1", 30, 35, 1, host="b")],
        ["a0 a1"],
    ),
    "single ranks an hour apart": (
        [process("a0", 0, 5, 0), process("b1", 3600, 3605, 1)],
        ["a0", "b1"],
    ),
    "jobs of different sizes": (
        [process("a0", 0, 5, 0), process("b1", 1, 5, 1, size=4)],
        ["a0", "b1"],
    ),
    "two jobs side by side, on their own ports": (
        [
            process("a0", 0, 9, 0, job="1"),
            process("b1", 1, 9, 1, job="2"),
            process("b0", 4, 9, 0, job="2"),
            process("a1", 5, 9, 1, job="1"),
        ],
        ["a0 a1", "b0 b1"],
    ),
    "two launches of mp.spawn side by side": (
        [
            process("a0", 0, 9, 0, run_id="a"),
            process("b1", 1, 9, 1, run_id="b"),
            process("b0", 4, 9, 0, run_id="b"),
            process("a1", 5, 9, 1, run_id="a"),
        ],
        ["a0 a1", "b0 b1"],
    ),
    "torchrun's restart on two hosts": (
        [
            process("a0", 0, 5, 0, series="agent"),
            process("a1", 0, 5, 1, series="other", host="b"),
            process("b0", 900, 950, 0, series="agent"),
            process("b1", 900, 950, 1, series="other", host="b"),
        ],
        ["a0 a1 b0 b1"],
    ),
    "an elastic restart that swaps the ranks": (
        [
            process("a0", 0, 5, 0, series="agent", **ELASTIC),
            process("a1", 0, 5, 1, series="other", host="b", **ELASTIC),
            process("b1", 9, 15, 1, series="agent", **ELASTIC),
            process("b0", 9, 15, 0, series="other", host="b", **ELASTIC),
        ],
        ["a0 a1 b0 b1"],
    ),
    "a Trainer's stages": (
        [process("fit", 0, 5, series="t", pid=1), process("test", 900, 905, series="t", pid=1)],
        ["fit test"],
    ),
    "a sweep, whose parent only starts the trials": (
        [
            process("parent", 0, 20, run_id="l", stepped=False),
            process("x", 1, 9, run_id="l"),
            process("y", 2, 19, run_id="l"),
        ],
        ["x", "parent y"],
    ),
    "copies of one profiler in a pool": (
        [process("x", 1, 9, series="p"), process("y", 2, 9, series="p")],
        ["x", "y"],
    ),
    "a block without steps, profiled twice": (
        [
            process("a", 0, 1, run_id="p", pid=1, stepped=False),
            process("b", 2, 3, run_id="p", pid=1, stepped=False),
        ],
        ["a", "b"],
    ),
    "format 1, which stays whole": (
        [process("a", 0, 5, 0, series=""), process("b", 999, 1000, 0, series="")],
        ["a b"],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_processes_are_sorted_into_runs(case):
    members, expected = CASES[case]
    for order in (members, members[::-1]):
        assert [names(run) for run in sort_into_runs(order)] == expected


def test_three_launches_of_a_thousand_ranks():
    chance = random.Random(0)
    members = [
        process(f"{launch}-{rank}", at + chance.random() * 20, at + 99, rank, 1000, **BY_HAND)
        for launch, at in enumerate((0, 100, 200))
        for rank in range(1000)
    ]
    runs = sort_into_runs(members)
    assert [{meta.id[0] for meta in run.metas} for run in runs] == [{"0"}, {"1"}, {"2"}]


def test_a_side_job_does_not_hide_the_training_around_it():
    members = [
        process("earlier", 0, 5),
        process("training", 10, 90, run_id="l"),
        process("evaluator", 50, 60, run_id="l"),
    ]
    assert names(newest_run(sort_into_runs(members))) == "training"
    assert names(newest_run(sort_into_runs([*members, process("later", 70, 80)]))) == "later"
