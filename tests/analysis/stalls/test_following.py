"""`watch`, and the job's own notice, on heartbeat files that the test writes."""

import time
from types import SimpleNamespace

import msgspec
import pytest
from click.testing import CliRunner

from torchblame.cli import watch
from torchblame.errors import TorchblameError
from torchblame.reading.live import Follower
from torchblame.record.stall_notice import FIRST_LOOK_NS, StallNotice
from torchblame.store.heartbeat import Frame, Heartbeat, Identity, Thread, heartbeat_path
from torchblame.store.meta import ProcessMeta

S = 10**9


def write_beat(out, rank, steps, wall_ns, since_s=0, file="/job/train.py"):
    who = Identity(
        id=f"main-{rank}",
        run_id="launch",
        series="job",
        role="main",
        recorder="native",
        rank=rank,
        world_size=2,
        host="elsewhere",
        pid=rank,
        stdlib="/env/lib",
    )
    beat = Heartbeat(
        process=who,
        wall_ns=wall_ns,
        stage="train",
        steps=steps,
        last_step_wall_ns=wall_ns - since_s * S,
        longest_pause_ns=S // 2,
        resident_bytes=2**30,
        loop_thread=1,
        threads=[Thread(1, 0, [Frame(file, 7, "main", since_s * S)])],
    )
    (out / who.id).mkdir(exist_ok=True)
    heartbeat_path(out / who.id).write_bytes(msgspec.json.encode(beat))


def test_the_pace_a_stall_its_withdrawal_and_the_end_of_a_job_on_another_host(tmp_path):
    start_ns = now_ns = time.time_ns()

    def look_after(seconds, *progress):
        nonlocal now_ns
        now_ns = start_ns + seconds * S
        for rank in (0, 1) if progress else ():
            write_beat(tmp_path, rank, progress[0], now_ns, *progress[1:])
        return follower.look()

    write_beat(tmp_path, 0, 1, now_ns)
    follower = Follower(tmp_path, None, lambda: now_ns)
    assert len(look_after(0, 1).processes) == 2
    assert look_after(5, 21).step_ms == {"main-0": 250, "main-1": 250}
    assert look_after(25, 21, 20).stall.since_ms == 20_000
    resumed = look_after(26, 22)
    assert (resumed.stall, resumed.running) == (None, True)
    assert not look_after(100).running


def test_a_pipe_gets_plain_lines_until_the_job_ends(tmp_path, monkeypatch):
    def beat(steps, since_s=0):
        for rank in (0, 1):
            write_beat(tmp_path, rank, steps, time.time_ns(), since_s, "/job/\x1b[2Jtrain.py")

    def end():
        for rank in (0, 1):
            meta = ProcessMeta(id=f"main-{rank}", recorder="native", rank=rank, series="job")
            meta.complete, meta.world_size = True, 2
            (tmp_path / meta.id / "process.json").write_bytes(msgspec.json.encode(meta))

    beat(5)
    events = iter([lambda: beat(5, 30), lambda: beat(5, 31), lambda: beat(6), end])
    monkeypatch.setattr(watch.time, "sleep", lambda seconds: next(events)())
    output = CliRunner().invoke(watch.command, [str(tmp_path)], catch_exceptions=False).output
    assert "\x1b" not in output
    assert output.splitlines()[0].endswith("5 steps · train · 1.00 GiB resident")
    assert output.count("Stalled  for") == 1
    assert output.index("No step for 30 s") < output.index("6 steps") < output.index("ended")


def test_a_folder_with_no_job_is_refused(tmp_path):
    with pytest.raises(TorchblameError) as refusal:
        Follower(tmp_path, None)
    assert refusal.value.id == "not-a-recording"


def test_one_rank_says_a_long_stall_once(tmp_path, capsys):
    looks = []

    def notice_of(rank):
        write_beat(tmp_path, rank, 30, time.time_ns(), since_s=130)
        meta = ProcessMeta(id=f"main-{rank}", recorder="native", rank=rank)
        context = SimpleNamespace(meta=meta, folder=tmp_path / meta.id, clock=lambda: 0)
        return StallNotice(context, lambda look: looks.append(look()))

    notices = [notice_of(0), notice_of(1)]
    for now_ns in (FIRST_LOOK_NS - S, FIRST_LOOK_NS + 10 * S, 100 * FIRST_LOOK_NS):
        for notice in notices:
            notice.tick(now_ns)
        assert len(looks) == 2 * (now_ns > FIRST_LOOK_NS)
    [said] = capsys.readouterr().err.splitlines()
    assert said.startswith("torchblame: warning [stalled]: No step for 2 min: ranks 0 and 1 stand")
    assert "train.py:7" in said
