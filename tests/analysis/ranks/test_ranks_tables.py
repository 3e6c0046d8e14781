"""The comparison of ranks on literal tables, where every figure is exact."""

import pytest

from torchblame.analysis.merge import merge
from torchblame.analysis.model.stages import Options
from torchblame.analysis.reduce import reduce
from torchblame.store.meta import ProcessMeta
from torchblame.store.schema import NONE, KernelKind, OpKind, SpanKind
from torchblame.store.tables import process_from_rows

MS = 10**6
HOUR = 3_600_000 * MS
NAMES = [
    "aten::mm",
    "gloo:all_reduce",
    "cudaLaunchKernel",
    "gemm",
    "ncclKernel_AllReduce_RING",
    "c10d::allreduce_",
]
MATMUL, ALL_REDUCE, LAUNCH, GEMM, NCCL, ENQUEUE = range(6)
TRANSFER = 2


def rank_of(rank, work, *, clock=0, steps=None, device=False, folder="/job", started=0):
    """`work[rank][step]` are the milliseconds of lines 1, 2, …, each followed by an all-reduce.

    As in DDP, the next line runs while the all-reduce is under way, and the step waits for the
    last one. On a device, the lines are kernels.
    """
    rows = {name: [] for name in ("ops", "spans", "steps", "launches", "kernels")}
    start = clock

    def add(name, line, begin, end):
        if device:
            correlation = len(rows["launches"])
            launch = start + 10 * line + (name == ALL_REDUCE)
            op = MATMUL if name == MATMUL else ENQUEUE
            rows["ops"].append((1, op, OpKind.OPERATOR, launch, 1, line, NONE, 0, *[NONE] * 3))
            rows["launches"].append((1, LAUNCH, launch, 1, correlation))
            kernel = (name, KernelKind.KERNEL, GEMM if name == MATMUL else NCCL)
            rows["kernels"].append((0, *kernel, begin, end - begin, correlation, NONE))
        elif name == MATMUL:
            when = (begin, end - begin)
            rows["ops"].append((1, name, OpKind.OPERATOR, *when, line, NONE, 0, *[NONE] * 3))
        else:
            rows["spans"].append((2, SpanKind.ANNOTATION, name, begin, end - begin, NONE, NONE))

    for step, lines in enumerate(work[rank][:steps]):
        for line in range(1, len(lines) + 1):
            ready = start + sum(lines[:line]) * MS
            end = start + (max(sum(w[step][:line]) for w in work) + TRANSFER) * MS
            add(MATMUL, line, ready - lines[line - 1] * MS, ready)
            add(ALL_REDUCE, line, ready, end)
        rows["steps"].append(("train", step, 1, start, end, "optimizer", 0, 0, 1, 1, device))
        start = end
    rows["names"] = list(enumerate(NAMES))
    rows["sources"] = [(f"{folder}/train.py", "", "")]
    rows["frames"] = [(line, f"{folder}/train.py", "main", line, 0) for line in range(9)]
    rows["stacks"] = [(line, NONE, line, NONE) for line in range(9)]
    meta = ProcessMeta(
        id=f"rank{rank}-{started}",
        recorder="native",
        rank=rank,
        world_size=len(work),
        complete=steps is None,
        lines="sampled",
        start_ns=clock,
        epoch_offset_ns=started,
    )
    return reduce(process_from_rows(meta, rows), [], Options())


def compare(work, **options):
    return merge([rank_of(rank, work, **options) for rank in range(len(work))]).rank_comparison


def column(ranks, name):
    return ranks.table[name].to_list()


USUAL, SLOW = [[50, 50, 50]] * 5, [[80, 50, 50]] * 5


def test_the_others_wait_for_the_slow_rank_once_however_many_buckets_overlap():
    ranks = compare([USUAL, SLOW, USUAL])
    assert column(ranks, "median_ms") == [182] * 3
    assert column(ranks, "wait_ms") == pytest.approx([150, 0, 150])
    straggler = ranks.straggler
    assert (straggler.rank, straggler.line, straggler.late_steps) == (1, 1, 5)
    assert (straggler.loss_ms, straggler.line_ms) == pytest.approx((30, 30))
    by_rank = ranks.phases.drop("name").group_by("rank", maintain_order=True).sum()
    assert by_rank["total_ms"].to_list() == pytest.approx([182] * 3)
    assert by_rank["wait_ms"].to_list() == pytest.approx([30, 0, 30])


def test_a_gpu_waits_in_every_bucket_but_loses_the_time_once():
    ranks = compare([USUAL, SLOW], device=True)
    assert column(ranks, "wait_ms") == pytest.approx([5 * 3 * 30, 0])
    assert column(ranks, "comm_ms") == pytest.approx([5 * 3 * 32, 5 * 3 * 2])
    assert (ranks.straggler.rank, ranks.straggler.line) == (1, 1)
    assert ranks.straggler.loss_ms == pytest.approx(30)


@pytest.mark.parametrize(
    "other",
    [
        USUAL,
        [[53, 50, 50]] * 5,
        [[55, 50, 50], [62, 50, 50]] * 2 + [[62, 50, 50]],
        [[50, 50, 50]] * 4 + [[900, 50, 50]],
        [[90, 50, 50], [10, 50, 50]] * 2 + [[90, 50, 50]],
    ],
    ids=["equal", "slightly slower", "a little, unsteadily", "one spike", "taking turns"],
)
def test_a_balanced_run_names_nobody(other):
    assert compare([USUAL, other]).straggler is None


def test_a_small_loss_counts_when_it_is_steady():
    assert compare([USUAL, [[50, 58, 50]] * 5]).straggler.line == 2


def test_a_rank_that_is_slower_everywhere_has_no_line():
    straggler = compare([[[20] * 6] * 5, [[30] * 6] * 5]).straggler
    assert (straggler.rank, straggler.line) == (1, None)


def test_hosts_with_other_clocks_and_folders_are_aligned_on_collectives():
    work = [USUAL, [[50, 80, 50]] * 5]
    here = rank_of(0, work, clock=5 * MS, started=77)
    there = rank_of(1, work, clock=9 * HOUR, folder="/mnt/job", started=-HOUR)
    ranks = merge([there, here]).rank_comparison
    assert column(ranks, "wait_ms") == pytest.approx([150, 0])
    assert (ranks.straggler.file, ranks.straggler.line) == ("/mnt/job/train.py", 2)
    offsets = ranks.clock_offsets_ns
    assert 5 * MS + offsets[here.meta.id] == 9 * HOUR + offsets[there.meta.id] == 5 * MS + 77


def test_a_dead_rank_is_compared_while_it_lived():
    work = [USUAL, SLOW]
    ranks = merge([rank_of(0, work), rank_of(1, work, steps=3)]).rank_comparison
    assert column(ranks, "wait_ms") == pytest.approx([90, 0])
    assert ranks.straggler.line_ms == pytest.approx(30)


def test_a_restart_repeats_step_numbers_without_mixing_them():
    first, second = [USUAL, SLOW], [USUAL, [[70, 50, 50]] * 5]
    processes = [
        rank_of(rank, work, started=started)
        for work, started in [(first, 0), (second, HOUR)]
        for rank in (0, 1)
    ]
    assert column(merge(processes).rank_comparison, "wait_ms") == pytest.approx([250, 0])


def test_waiting_is_unknown_without_another_rank_to_compare():
    ranks = merge([rank_of(0, [USUAL, SLOW])]).rank_comparison
    assert (column(ranks, "wait_ms"), ranks.straggler) == ([None], None)
    assert [notice.id for notice in ranks.warnings] == ["ranks-missing"]


def test_different_numbers_of_collectives_are_not_paired_up():
    ranks = merge([rank_of(0, [USUAL] * 2), rank_of(1, [[[50, 90]] * 5] * 2)]).rank_comparison
    assert column(ranks, "wait_ms") == [None, None]
    assert [notice.id for notice in ranks.warnings] == ["ranks-unmatched"]
