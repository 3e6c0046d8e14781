"""Stalls, on literal heartbeats and an injected clock."""

import pytest

from torchblame.analysis.stalls.detection import find_stall
from torchblame.analysis.stalls.results import Place
from torchblame.analysis.stalls.wording import details, headline
from torchblame.store.group_state import Call, Group, GroupState, Transfers
from torchblame.store.heartbeat import Frame, Heartbeat, Identity, Thread
from torchblame.store.live import Live
from torchblame.store.meta import ProcessMeta

S = 10**9
NOW = 1_800_000_000 * S
TORCH = "/env/lib/site-packages/torch"
ALL_REDUCE = (f"{TORCH}/distributed/distributed_c10d.py", "all_reduce")
BACKWARD = (f"{TORCH}/autograd/graph.py", "_engine_run_backward")
LOADER = (f"{TORCH}/utils/data/dataloader.py", "_MultiProcessingDataLoaderIter._get_data")
COMPILER = (f"{TORCH}/_dynamo/convert_frame.py", "_compile")
FUTURE = ("/env/lib/concurrent/futures/_base.py", "Future.result")
POLL = ("/env/lib/selectors.py", "select")


def stack(line, still, *inner):
    frames = [Frame("/job/train.py", line, "main", int(still * S))]
    return frames + [Frame(file, 1, function, int(still * S)) for file, function in inner]


def beat(frames, since=20, steps=30, rank=None, at=0, pause=0.1, host="a", others=(), **more):
    stage = more.pop("stage", "train")
    who = Identity(
        **{"id": f"main{rank}", "run_id": "r", "role": "main", "recorder": "native", **more},
        rank=rank,
        world_size=None,
        host=host,
        pid=1,
        stdlib="/env/lib",
        thread_names={2: "uploader"},
    )
    threads = [Thread(1, 0, frames), *(Thread(2, 0, other) for other in others)] if frames else []
    return Heartbeat(
        process=who,
        wall_ns=NOW + int(at * S),
        stage=stage,
        steps=steps,
        last_step_wall_ns=NOW + int((at - since) * S) if steps else None,
        longest_pause_ns=int(pause * S) if steps > 1 else None,
        resident_bytes=None,
        loop_thread=1,
        threads=threads,
    )


def live(frames, groups=None, workers=(), alive=None, written=0, started=0, **options):
    heartbeat = beat(frames, **options)
    meta = ProcessMeta(id="m", recorder="native", rank=heartbeat.process.rank, start_ns=started)
    state = groups and GroupState(at_rest=True, groups=groups)
    return Live(meta, heartbeat, NOW + written * S, alive, state, list(workers))


def ended(rank, error=None, started=0):
    meta = ProcessMeta(id="e", recorder="native", rank=rank, error=error, start_ns=started)
    meta.complete = True
    return Live(meta)


def worker(number, frames, stage, **options):
    return beat(frames, role="worker", worker=number, stage=stage, **options)


def group(started, *unfinished, name="0", ranks=(0, 1), line=None, **more):
    """Each of `unfinished` is a name and a number."""
    frames = stack(line, 0, ALL_REDUCE) if line else []
    calls = [Call(name=kind, sequence=n, bytes=1024, stack=frames) for kind, n in unfinished]
    more.setdefault("finished", calls[0].sequence - 1 if calls else started)
    return Group(
        name=name, backend="nccl", ranks=[*ranks], started=started, unfinished=calls, **more
    )


def awaited(stall):
    return [(m.rank, m.role, m.place and m.place.line) for m in stall.awaited]


def test_a_lock_is_named_and_reads_the_same_a_year_later():
    job = [live(stack(7, 14), since=14.2)]
    assert headline(find_stall(job, NOW)) == (
        "No step for 14 s: the loop stands still at train.py:7 after 30 steps."
    )
    later = find_stall(job, NOW + 365 * 86400 * S)
    assert (later.since_ms, later.ongoing) == (pytest.approx(14_200), False)
    assert headline(later).startswith("No step for 14 s when the job was last seen: ")


@pytest.mark.parametrize(
    ("process", "stalled"),
    [
        (live(stack(7, 9), since=9), False),
        (live(stack(7, 0.01), since=900), False),
        (live(stack(7, 70), since=70, pause=40), False),
        (live(stack(7, 90), since=90, pause=40), True),
        (live(stack(7, 50), steps=0), False),
        (live(stack(7, 61), steps=0), True),
        (live(stack(7, 40, COMPILER), since=40), False),
        (live(stack(7, 70, COMPILER), since=70), True),
        (live([], since=40), False),
        (live([], since=70), True),
        (live([], steps=0), False),
        (live(stack(7, 0.3), since=0.3, at=-3600, alive=False), False),
        (live(stack(7, 0.3), since=0.3, at=-3600), False),
        (live(stack(7, 0.3), since=0.3, at=-15, alive=True), True),
    ],
    ids=[
        "brief",
        "still moving",
        "like an earlier pause",
        "beyond earlier pauses",
        "starting up",
        "stuck in start-up",
        "waiting for a compiler",
        "stuck in the compiler",
        "no stacks, brief",
        "no stacks, long",
        "no stacks or steps",
        "killed in good health",
        "copied in good health",
        "alive with no heartbeat",
    ],
)
def test_what_counts_as_a_stall(process, stalled):
    assert bool(find_stall([process], NOW)) == stalled


def test_ranks_that_wait_for_an_evaluation_have_not_stalled():
    waiting = live(stack(9, 300, ALL_REDUCE), since=300, rank=0)
    assert find_stall([waiting, live(stack(5, 0.02), since=300, rank=1)], NOW) is None
    for skew in (-3600, 3600):
        stepping = live(stack(5, 0.1), since=0.1, steps=900, rank=1, host="b", at=skew)
        assert find_stall([waiting, stepping], NOW) is None


def test_a_stuck_worker_is_named_though_the_loop_polls():
    loop = [*stack(3, 20, LOADER), Frame(POLL[0], 1, POLL[1], S)]
    idle = worker(0, stack(3, 1, POLL), "waiting")
    leftover = worker(1, stack(99, 1), "fetching", at=-500)
    stuck = worker(1, stack(12, 21), "fetching")
    stall = find_stall([live(loop, workers=[idle, leftover, stuck])], NOW)
    assert headline(stall) == (
        "No step for 20 s: the loop waits for DataLoader worker 1, which stands still at "
        "train.py:12."
    )
    assert len(stall.members) == 3
    slow = worker(1, stack(12, 0.1), "fetching")
    assert find_stall([live(loop, workers=[idle, slow])], NOW) is None


def test_a_future_leads_to_its_thread():
    stall = find_stall([live(stack(3, 20, FUTURE), others=[stack(40, 20)])], NOW)
    assert awaited(stall) == [(None, "thread", 40)]
    assert "thread uploader" in headline(stall)
    assert find_stall([live(stack(3, 20, FUTURE), others=[stack(40, 0.01)])], NOW) is None
    # A busy thread beside a loop that waits for something else changes nothing.
    assert awaited(find_stall([live(stack(3, 20), others=[stack(40, 0.01)])], NOW))[0][2] == 3


@pytest.mark.parametrize("skew", [0, -3600, 3600])
def test_a_rank_that_fell_silent_is_what_the_others_wait_for(skew):
    waiting = live(stack(9, 20, ALL_REDUCE), rank=0)
    gone = live(stack(5, 0.1), since=0.2, rank=1, host="b", at=skew - 20)
    stall = find_stall([waiting, gone], NOW)
    assert [(m.rank, m.state) for m in stall.awaited] == [(1, "silent")]
    assert stall.since_ms == 20_000
    dead = live(stack(5, 0.1), since=0.2, rank=1, at=-20, alive=False)
    assert "rank 1, which has died" in headline(find_stall([waiting, dead], NOW))


def test_a_host_blocked_at_a_later_sync_names_the_first_unfinished_collective():
    ahead = [group(44, ("allreduce", 41), ("allreduce", 42), line=11, ranks=range(3))]
    job = [
        live(stack(15, 20), ahead, rank=0),
        live(stack(6, 20), [group(40, ranks=range(3))], rank=1),
        live(stack(15, 20), ahead, rank=2),
    ]
    stall = find_stall(job, NOW)
    assert "ranks 0 and 2 wait for rank 1, which stands still at train.py:6" in headline(stall)
    assert details(stall) == [
        "Ranks 0 and 2 wait at train.py:15 after 30 steps: allreduce #41 of group 0 (1 KiB, issued "
        "at train.py:11) has not finished; rank 1 never joined it."
    ]


def test_a_collective_of_autograds_thread_is_on_the_call_of_backward():
    job = [live(stack(15, 20), [group(41, ("allreduce", 41))], rank=0), ended(1)]
    stall = find_stall(job, NOW, Place("/job/train.py", 13, "main"))
    assert stall.members[0].unfinished.place.line == 13
    assert "rank 1, which has ended" in headline(stall)


def test_the_counts_alone_name_the_absent_rank():
    job = [live(stack(9, 20), [group(n, finished=None)], rank=r) for r, n in enumerate((47, 40))]
    first = find_stall(job, NOW).members[0].unfinished
    assert (first.name, first.sequence, first.absent) == (None, 41, (1,))


def test_waits_are_followed_through_groups_to_their_end():
    def rank(number, *groups):
        return live(stack(number + 1, 20), [*groups], rank=number)

    job = [
        rank(0, group(8, ("allreduce", 8), name="data", ranks=(0, 2))),
        rank(2, group(7, name="data", ranks=(0, 2)), group(5, ("all_gather", 5), ranks=(2, 3))),
        rank(3, group(4, ranks=(2, 3))),
    ]
    assert awaited(find_stall(job, NOW)) == [(3, "main", 4)]


def test_mismatched_collectives_wait_for_each_other():
    job = [
        live(stack(9, 20, ALL_REDUCE), [group(5, (name, 5))], rank=rank)
        for rank, name in enumerate(("allreduce", "broadcast"))
    ]
    stall = find_stall(job, NOW)
    assert headline(stall) == "No step for 20 s: ranks 0 and 1 wait for each other."
    assert "rank 1 issued a different one in its place" in details(stall)[0]


def test_a_receive_waits_for_its_sender():
    def transfers(peer, name, count):
        return [Transfers(peer, [Call(name=name, sequence=count)])]

    job = [
        live(stack(4, 20), [group(0, sends=transfers(1, "send", 30))], rank=0),
        live(stack(9, 20, ALL_REDUCE), [group(0, receives=transfers(0, "recv", 31))], rank=1),
    ]
    stall = find_stall(job, NOW)
    assert awaited(stall) == [(0, "main", 4)]
    assert "recv #31 of group 0 has not finished; rank 0 never sent it" in details(stall)[0]


def test_a_finished_receive_is_not_blamed_on_a_sender_that_has_ended():
    done = [group(0, receives=[Transfers(0, [Call(name="recv", sequence=30)])])]
    assert awaited(find_stall([ended(0), live(stack(6, 20), done, rank=1)], NOW)) == [
        (1, "main", 6)
    ]
    receiving = live(stack(9, 20, ALL_REDUCE), done, rank=1)
    assert awaited(find_stall([ended(0), receiving], NOW)) == [(0, "main", None)]


def test_a_rank_that_is_not_recorded_is_not_blamed_on_the_recorded_one():
    stall = find_stall([live(stack(9, 20), [group(5, ("allreduce", 5))], rank=0)], NOW)
    assert not stall.awaited
    assert "rank 1, not in this recording" in headline(stall)


def test_a_rank_that_timed_out_is_no_culprit():
    stall = find_stall([ended(0, "RuntimeError: timed out"), live(stack(6, 20), rank=1)], NOW)
    assert awaited(stall) == [(1, "main", 6)]


def test_a_restart_withdraws_the_stall_and_a_launcher_makes_none():
    stuck = live(stack(6, 20), rank=0)
    assert find_stall([stuck, ended(0, started=1)], NOW) is None
    assert find_stall([stuck, live(stack(6, 0.1), since=0.1, rank=0, started=1)], NOW) is None
    assert find_stall([live(stack(2, 500), steps=0), ended(0)], NOW) is None
