"""Process groups and transfers, on literal tables."""

import json

import pytest

from torchblame.analysis.merge import merge
from torchblame.analysis.reduce import reduce
from torchblame.analysis.waits.verdict import waiting_lines
from torchblame.store.meta import ProcessMeta
from torchblame.store.schema import NONE, KernelKind, OpKind, SpanKind
from torchblame.store.tables import process_from_rows

MS = 10**6
STEPS, STEP_MS = 5, 100
WAIT = 8  # in place of a line of work: a functional collective's wait


def run_of(timelines, groups, device=False, described=range(STEPS)):
    """Each rank's step is a list of work (line, start, end) and calls (name, group, peer, start,
    end), in milliseconds."""
    return merge(
        [
            reduce(_process(rank, events, len(timelines), groups, device, described))
            for rank, events in enumerate(timelines)
        ]
    )


def _process(rank, events, world, groups, device, described):
    rows = {name: [] for name in ("ops", "spans", "steps", "collectives", "launches", "kernels")}
    names = {}

    def name(text):
        return names.setdefault(text, len(names))

    for step in range(STEPS):
        origin = step * STEP_MS * MS
        for number, (*what, start, end) in enumerate(events):
            when = origin + start * MS, (end - start) * MS
            is_work = len(what) == 1
            issued = origin + 10 * number + 5 if device else when[0]
            if device:
                correlation = len(rows["launches"])
                rows["launches"].append((1, name("cudaLaunchKernel"), issued, 1, correlation))
                kernel = name("gemm" if is_work else "ncclDevKernel_Generic")
                rows["kernels"].append((0, 7, KernelKind.KERNEL, kernel, *when, correlation, NONE))
                when = issued - 1, 3
            if is_work:
                text = "_c10d_functional::wait_tensor" if what[0] == WAIT else "aten::mm"
                op = 1, name(text), OpKind.OPERATOR, *when, what[0], NONE, 0
                rows["ops"].append((*op, *[NONE] * 4))
                continue
            kind, group, peer = what
            if not device:
                span = SpanKind.ANNOTATION, name(f"gloo:{kind}"), *when, NONE, NONE
                rows["spans"].append((2, *span))
            if step in described:
                row = name(kind.replace("_", "")), name(group), step, peer, 4
                rows["collectives"].append((1, issued, *row))
        end_ns = origin + STEP_MS * MS
        rows["steps"].append(("train", step, 1, origin, end_ns, "optimizer", 0, 0, 1, 1, device))
    rows["groups"] = [(key, "gloo", json.dumps(ranks)) for key, ranks in groups.items()]
    rows["names"] = [(number, text) for text, number in names.items()]
    rows["sources"] = [("/job/train.py", "", "")]
    rows["frames"] = [(line, "/job/train.py", "main", line, 0) for line in range(9)]
    rows["stacks"] = [(line, NONE, line, NONE) for line in range(9)]
    meta = ProcessMeta(
        id=str(rank), recorder="native", rank=rank, world_size=world, lines="sampled"
    )
    return process_from_rows(meta, rows)


def waits(run):
    return [ms and ms / STEPS for ms in run.ranks["wait_ms"]]


PAIRS = {"a": [0, 1], "b": [2, 3]}
# The first pair's transfer is large, and nobody waits in it. In the second, rank 3 is 40 ms late.
TWO_PAIRS = [
    *[[(1, 0, 10), ("all_reduce", "a", NONE, 10, 70)]] * 2,
    [(1, 0, 10), ("all_reduce", "b", NONE, 10, 52)],
    [(1, 0, 10), (2, 10, 50), ("all_reduce", "b", NONE, 50, 52)],
]


@pytest.mark.parametrize("device", [False, True])
def test_a_collective_is_compared_only_within_its_group(device):
    run = run_of(TWO_PAIRS, PAIRS, device)
    assert waits(run) == pytest.approx([0, 0, 40, 0])
    straggler = run.rank_comparison.straggler
    assert (straggler.rank, straggler.loss_ms) == (3, pytest.approx(40))
    assert run.verdict.startswith("Waiting for rank 3 takes 40% of the others' step")


def test_a_wait_inside_an_operator_is_no_work():
    inside = [(1, 0, 55), ("all_reduce", "b", NONE, 10, 52), (WAIT, 10, 52)]
    run = run_of([*TWO_PAIRS[:2], inside, TWO_PAIRS[3]], PAIRS)
    assert waits(run)[2] == pytest.approx(40)
    assert waiting_lines(run) == {("/job/train.py", WAIT)}


def test_collectives_of_unknown_groups_give_no_figure():
    assert waits(run_of(TWO_PAIRS, PAIRS, described=())) == [None] * 4


def test_the_steps_whose_groups_are_known_stand_for_the_rest():
    assert waits(run_of(TWO_PAIRS, PAIRS, described=(3, 4))) == pytest.approx([0, 0, 40, 0])


@pytest.mark.parametrize("device", [False, True])
def test_each_stage_of_a_pipeline_waits_for_the_slow_one(device):
    run = run_of(
        [
            [(1, 0, 5), ("send", "0", 1, 5, 6), ("recv", "0", 2, 6, 73)],
            [("recv", "0", 0, 0, 6), (2, 6, 66), ("send", "0", 2, 66, 67)],
            [("recv", "0", 1, 0, 67), (3, 67, 72), ("send", "0", 0, 72, 73)],
        ],
        {"0": [0, 1, 2]},
        device,
    )
    assert waits(run) == pytest.approx([66, 5, 66])
    straggler = run.rank_comparison.straggler
    assert straggler.rank == 1
    assert straggler.line == 2
