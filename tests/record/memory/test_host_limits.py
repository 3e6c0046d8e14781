"""The host's limit from literal system files, and growth from literal readings."""

import platform
from itertools import count

import numpy as np
import pytest

from torchblame.analysis.memory.host import steady_slope
from torchblame.record.memory.malloc import FreeRoom
from torchblame.record.memory.system import LIMIT_KEY, Limit, tightest_limit

MIB, GIB = 2**20, 2**30
MACHINE = {"proc/meminfo": f"MemTotal: {64 * MIB} kB\nMemAvailable: {40 * MIB} kB\n"}
V2 = {
    "proc/self/cgroup": "0::/job/task\n",
    "sys/fs/cgroup/job/task/memory.max": "max\n",
    "sys/fs/cgroup/job/task/memory.current": "1\n",
    "sys/fs/cgroup/job/memory.max": f"{8 * GIB}\n",
    "sys/fs/cgroup/job/memory.current": f"{7 * GIB}\n",
    "sys/fs/cgroup/job/memory.stat": f"anon 5\nactive_file {GIB}\ninactive_file {GIB}\n",
}
V1_IN_A_CONTAINER = {
    "proc/self/cgroup": "5:cpu:/docker/1\n4:memory:/docker/1\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": f"{4 * GIB}\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": f"{GIB}\n",
}


@pytest.mark.parametrize(
    ("files", "stated", "limit"),
    [
        ({}, "", None),
        (MACHINE, "plenty", Limit(64 * GIB, 40 * GIB, "machine")),
        (MACHINE | V2, "", Limit(8 * GIB, 3 * GIB, "cgroup")),
        (MACHINE | V1_IN_A_CONTAINER, "", Limit(4 * GIB, 3 * GIB, "cgroup")),
        (MACHINE | V2, "2.5GiB", Limit(5 * GIB // 2, GIB // 2, "setting")),
    ],
)
def test_the_limit_is_the_one_with_the_least_left(tmp_path, monkeypatch, files, stated, limit):
    monkeypatch.setenv(LIMIT_KEY, stated)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert tightest_limit(2 * GIB, tmp_path) == limit


STEPS = np.arange(0, 801, 10)


@pytest.mark.parametrize(
    ("mebibytes", "slope"),
    [
        (STEPS, 1),
        (STEPS - 60 * (STEPS > 480), 1),  # the allocator gives some back, once
        (STEPS + 900 * (STEPS > 480), 1),
        (STEPS.clip(max=700), 0),  # a cache that fills
        (STEPS % 270, 0),  # cleared each epoch
        (STEPS % 410, 0),  # and there are only two
        ((STEPS - 380).clip(0), 1),  # a leak that begins late
        (900 * (STEPS > 750), 0),
    ],
)
def test_only_growth_that_lasts_has_a_slope(mebibytes, slope):
    assert steady_slope(STEPS, mebibytes * MIB) == pytest.approx(slope * MIB, rel=0.01)


def test_a_slow_count_of_free_room_gets_a_thousandth_of_the_run():
    room = FreeRoom(0, count=lambda: MIB, clock=count(step=10**8).__next__)  # 0.1 s each
    assert [second for second in range(300) if room.read(second * 10**9)] == [0, 80, 180, 280]


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="asks glibc")
def test_holes_in_the_heap_are_free_room(project):
    program = """
        from torchblame.record.memory.malloc import FreeRoom

        blocks = [bytes(4096) for _ in range(8192)]
        before = FreeRoom(0).read(0)
        del blocks[::2]
        print(FreeRoom(0).read(0) - before)
    """
    done = project.python(project.write(program), env={"LD_PRELOAD": ""})
    assert int(done.stdout) == pytest.approx(16 * MIB, rel=0.05)
