"""Collectives' sizes and bus bandwidth."""

import pytest
from kineto_events import event, kernel, launch, step, write

import torchblame

MILLION = 1_000_000


def collective(number, name, group, start, end):
    args = {"Collective name": name, "In msg nelems": MILLION, "dtype": "Float"}
    args |= {"Process Group Name": group}
    return [
        event("cpu_op", "record_param_comms", 10 * number, 8, args=args),
        launch(number, 10 * number + 1),
        kernel("ncclDevKernel_Generic", number, start, end - start, stream=20),
    ]


@pytest.fixture
def traces(tmp_path):
    """Four ranks, of which the last is 500 µs late for the first collective."""
    for rank in range(4):
        pair = [rank // 2 * 2, rank // 2 * 2 + 1]
        groups = {"0": [0, 1, 2, 3], f"pair{pair[0]}": pair}
        events = [
            step(1, 0, 5000),
            *collective(1, "allreduce", "0", 600 if rank == 3 else 100, 700),
            *collective(2, "_allgather_base", "0", 1000, 1400),
            *collective(3, "_reduce_scatter_base", f"pair{pair[0]}", 2000, 2050),
        ]
        config = [{"pg_name": name, "ranks": ranks} for name, ranks in groups.items()]
        info = {"backend": "nccl", "rank": rank, "world_size": 4, "pg_config": config}
        write(tmp_path / f"rank{rank}.json", events, distributedInfo=info)
    return tmp_path


def test_bus_bandwidth_is_by_group_and_leaves_out_waiting(traces):
    rows = torchblame.load(traces).collectives
    assert rows["group", "ranks", "name", "calls", "bytes", "includes_waiting"].rows() == [
        ("0", 4, "_allgather_base", 1, 16 * MILLION, False),
        ("0", 4, "allreduce", 1, 4 * MILLION, False),
        ("pair0", 2, "_reduce_scatter_base", 1, 4 * MILLION, False),
        ("pair2", 2, "_reduce_scatter_base", 1, 4 * MILLION, False),
    ]
    assert rows["bus_bytes_per_s"].to_list() == pytest.approx([30e9, 60e9, 40e9, 40e9])


def test_one_rank_alone_may_have_waited(traces):
    [row] = torchblame.load(traces, rank=0).collectives.filter(name="allreduce").to_dicts()
    assert (row["bus_bytes_per_s"], row["includes_waiting"]) == (pytest.approx(10e9), True)
